"""Converted models on the real engines, against their publishers' files."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest

from tercel.backends import EmbeddedBackend
from tercel.messages import Message
from tercel.models import DEFAULT_MODEL, find_profile, render_chat
from tests.backends.servers import skip_unless_here
from tests.models import tiny

pytestmark = [pytest.mark.model, pytest.mark.slow]

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    '{"name": "set_timer", "arguments": {"minutes": 10, "label": ""}}',
    'weather(city="Paris", days=[1, 2.50, -3e10])',
    '": "',
    "1234567890 3.14159 1,000,000 2024-02-29T23:59 0x1F  42   7",
    "a  b   c    d\t\te \n\n\n  f \r\n g      ",
    "      ",
    "I'm sure they'll say it's Bob's; DON'T you'RE",
    "def f(x):\n    if x >= 10:\n        return {'a': x ** 2}  # note\n",
    "https://example.com/a_b?c=1&d=%20#e C:\\Users\\me",
    "naïve café Ångström Straße İstanbul e\u0301",
    "Привет, мир! Γειά σου. שלום עולם مرحبا ١٢٣ नमस्ते १२३",
    "你好，世界。こんにちは１２３ 안녕하세요 สวัสดี",
    "🦅 👩‍👩‍👧 🇫🇷 ❤️ 1️⃣ ½ ² Ⅳ €5",
    "no\u00a0break\u2003em\u200bzero\u2028line\ufeff",
    "<|im_start|>user\nHi <|im_end|>\n<|endoftext|><reponame> <|im_sta",
    "<think>\n\n</think>\n<tool_call>{}</tool_call><|eot_id|> Việt .:.:.:.: İstanbul'da",
]


@pytest.fixture(scope="module", params=[REPO, DEFAULT_MODEL.removeprefix("hf:")])
def folder(request, tmp_path_factory):
    """The publisher's tokenizer and template, on weights that are quick to convert."""
    from huggingface_hub import snapshot_download

    theirs = Path(snapshot_download(request.param, allow_patterns=["*token*.json", "*.jinja"]))
    files = {path.name: path.read_bytes() for path in theirs.glob("*token*.json")}
    files |= {path.name: path.read_bytes() for path in theirs.glob("*.jinja")}
    size = 128_256 if "SmolLM3" in request.param else 49_152
    tensors = tiny.weights() | {"model.embed_tokens.weight": np.ones((size, tiny.WIDTH), "f4")}
    ours = tiny.checkpoint(tensors, config={"vocab_size": size})
    del ours["generation_config.json"]
    name = request.param.partition("/")[2]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TERCEL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield tiny.write(tmp_path_factory.mktemp("models") / name, ours | files)


@pytest.fixture(scope="module", params=["llama.cpp", "openvino"])
def backend(request, folder):
    skip_unless_here(request.param)
    with EmbeddedBackend(folder, engine=request.param, context=64, threads=1) as made:
        yield made


@pytest.fixture(scope="module")
def publishers_tokenizer(folder):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(folder / "tokenizer.json").compile()


def tokenize(backend, text):
    return backend._load().tokenize([text])


def test_the_converted_model_tokenises_as_the_publisher_does(backend, publishers_tokenizer):
    for text in TEXTS:
        assert tokenize(backend, text) == publishers_tokenizer.encode(text).ids, json.dumps(text)


def test_it_tokenises_random_splices_as_the_publisher_does(backend, publishers_tokenizer):
    rng, source = random.Random(0), "".join(TEXTS)
    for _ in range(100):
        starts = rng.choices(range(len(source)), k=20)
        text = "".join(source[start : start + rng.randint(1, 6)] for start in starts)

        assert tokenize(backend, text) == publishers_tokenizer.encode(text).ids, json.dumps(text)


def test_the_prompt_is_the_publishers_but_for_todays_date(backend):
    chat = [Message("system", "S"), Message("user", "U"), Message("assistant", "A")]
    chat.append(Message("user", "V"))
    template = backend._load().properties["chat_template"]

    theirs = render_chat(template, chat, options={"enable_thinking": False})

    assert render_chat(find_profile(backend.name).template, chat) == theirs
    assert backend.render(chat) == re.sub(r"Today Date: .*\n", "", theirs)
