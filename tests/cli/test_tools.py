import zlib

import numpy as np
import pytest

from tercel import BackendError, ModelLoadError
from tercel.testing import ScriptedBackend


class WordEncoder:
    name = "words"

    def encode(self, texts):
        vectors = np.zeros((len(texts), 512), np.float32)
        for row, text in enumerate(texts):
            for word in text.lower().split():
                vectors[row, zlib.crc32(word.encode()) % 512] += 1
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


class Counting(ScriptedBackend):
    def __init__(self, count):
        super().__init__([])
        self.count_tokens = count


@pytest.fixture(autouse=True)
def encoder(monkeypatch):
    encoder = WordEncoder()
    monkeypatch.setattr("tercel.cli._tools.default_encoder", lambda: encoder)
    return encoder


def warnings(outcome):
    return [(warning["code"], *warning["tools"]) for warning in outcome.json["warnings"]]


def test_shown_text_is_what_the_model_is_sent(tercel, script):
    backend = script("Hello.")
    tercel("run", "Hello", "-t", "tools.py")
    texts = [tool["text"] for tool in tercel("tools", "-t", "tools.py", "--json").json["tools"]]
    shown = tercel("tools", "tools.py").out
    assert len(texts) == 4
    assert all(text in backend.prompts[0] and text in shown for text in texts)


def test_cost_is_the_backends_count(tercel, script):
    script(backend=Counting(lambda text: 25))
    assert "4 tools, 100 tokens" in tercel("tools", "tools.py").out
    outcome = tercel("tools", "tools.py", "--json")
    assert (outcome.json["tokens"], outcome.json["estimated"]) == (100, False)
    assert warnings(outcome) == []


def test_cost_is_estimated_when_the_backend_cannot_count(tercel):
    assert "4 tools, about " in tercel("tools", "tools.py").out
    report = tercel("tools", "tools.py", "--json").json
    assert report["estimated"]
    assert report["tokens"] == sum(tool["tokens"] for tool in report["tools"]) > 0


def test_tools_are_shown_when_the_server_and_the_encoder_are_missing(tercel, script, encoder):
    def count(text):
        raise BackendError("E_BACKEND_UNREACHABLE", "no server")

    def encode(texts):
        raise ModelLoadError("no encoder")

    script(backend=Counting(count))
    encoder.encode = encode
    outcome = tercel("tools", "tools.py")
    assert (outcome.code, "def add(" in outcome.out) == (0, True)
    assert "no server" in outcome.err
    assert "no encoder" in outcome.err


@pytest.mark.parametrize(
    ("source", "warning"),
    [
        ("def bare() -> None: ...", ("W_NO_DESCRIPTION", "bare")),
        ('def plus(a: int) -> int: "Add two whole numbers."', ("W_ALIKE", "add", "plus")),
        ('from typing import Any\ndef keep(x: Any) -> None: "Store."', ("W_ANY_TYPE", "keep")),
        (f'def wordy() -> None: "{"Very long. " * 80}"', ("W_LONG", "wordy")),
        (
            f'def wide({", ".join(f"p{n}: int" for n in range(9))}) -> None: "Store."',
            ("W_MANY_PARAMETERS", "wide"),
        ),
        (
            'import tercel\ndef who(user: tercel.Injected[str]) -> str: "Store."',
            ("W_NOT_RUNNABLE", "who"),
        ),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_doubtful_tool_gets_a_warning(tercel, folder, source, warning):
    (folder / "more.py").write_text(source)
    assert warnings(tercel("tools", "tools.py", "more.py", "--json")) == [warning]
    outcome = tercel("tools", "tools.py", "more.py")
    assert (outcome.code, f"warning[{warning[0]}]" in outcome.out) == (0, True)


def test_tools_that_crowd_the_window_get_a_warning(tercel, script):
    script(backend=Counting(lambda text: 600))
    assert ("W_WINDOW",) in warnings(tercel("tools", "tools.py", "--json"))
