"""The converted SmolLM2-135M-Instruct on the real engine, against its publisher's files."""

import json
import random
import secrets

import httpx2
import pytest

from tercel.messages import Message
from tercel.models import fetch_model, find_profile, render_chat

pytestmark = pytest.mark.model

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
]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    from huggingface_hub import snapshot_download
    from xllamacpp import CommonParams, Server

    # From the folder, so that this is our conversion even where the hub serves a GGUF.
    folder = snapshot_download(REPO, allow_patterns=["*.json", "model.safetensors"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TERCEL_CACHE", str(tmp_path_factory.mktemp("cache")))
        path = fetch_model(folder)

    key = secrets.token_hex()
    params = CommonParams()
    params.model.path = str(path)
    params.n_ctx = 256
    params.verbosity = -1  # It holds for every engine in the process, and until the exit.
    params.api_keys = [key]
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = 1
    server = Server(params)
    with httpx2.Client(
        base_url=server.listening_address,
        headers={"Authorization": f"Bearer {key}"},
        timeout=120,
        trust_env=False,
    ) as client:
        yield client


@pytest.fixture(scope="module")
def publishers_tokenizer():
    from tokenizers import Tokenizer

    return Tokenizer.from_pretrained(REPO).compile()


def tokenize(engine, text):
    reply = engine.post("/tokenize", json={"content": text, "add_special": True})
    return reply.raise_for_status().json()["tokens"]


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_the_converted_model_tokenises_as_the_publisher_does(engine, publishers_tokenizer, text):
    assert tokenize(engine, text) == publishers_tokenizer.encode(text).ids


def test_it_tokenises_random_splices_as_the_publisher_does(engine, publishers_tokenizer):
    rng, source = random.Random(0), "".join(TEXTS)
    for _ in range(100):
        starts = rng.choices(range(len(source)), k=20)
        text = "".join(source[start : start + rng.randint(1, 6)] for start in starts)

        assert tokenize(engine, text) == publishers_tokenizer.encode(text).ids, json.dumps(text)


def test_our_template_writes_the_publishers_prompt(engine):
    chat = [Message("system", "S"), Message("user", "U"), Message("assistant", "A")]
    chat.append(Message("user", "V"))
    properties = engine.get("/props").json()

    ours = find_profile(properties["model_path"]).template

    assert render_chat(ours, chat) == render_chat(properties["chat_template"], chat)


def test_the_converted_model_answers_and_stops(engine):
    question = Message("user", "What is the capital of France?")
    prompt = render_chat(engine.get("/props").json()["chat_template"], [question])

    reply = engine.post("/completion", json={"prompt": prompt, "n_predict": 100, "temperature": 0})

    assert "Paris" in reply.json()["content"]
    assert reply.json()["stop_type"] == "eos"
