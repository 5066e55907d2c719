"""On llama.cpp, a model that cannot cut its state back to any token keeps its prefix."""

import pytest

from tercel.backends import EmbeddedBackend, Request
from tests.backends import hybrid

EXAMPLES = "An example. " * 20
PREFIXES = (EXAMPLES, EXAMPLES + "A tool. " * 70)
# The engine goes back to a checkpoint four tokens before the end of the prefix.
STEP_BACK = 4


@pytest.fixture(params=["saved", "private", "no cache"])
def keeping(request):
    return request.param


@pytest.fixture
def ask(keeping, tmp_path, monkeypatch):
    """Gives how many tokens of the prefix were read, and the odds of the next token."""
    monkeypatch.setenv("TERCEL_CACHE", str(tmp_path))
    monkeypatch.setenv("TERCEL_PREFIX_CACHE_MB", "0" if keeping == "no cache" else "100")
    fields = {"prefixes": PREFIXES, "private": PREFIXES[1:] if keeping == "private" else ()}

    def ask(text):
        request = Request(prompt=PREFIXES[1] + text, max_tokens=1, odds=1, **fields)
        chunk, last = backend.stream(request)
        return max(len(PREFIXES[1]) - last.usage.cached_tokens, 0), chunk.odds[0].logprob

    with EmbeddedBackend(hybrid.write(tmp_path / "m.gguf"), threads=1, gpu_layers=0) as backend:
        yield ask


@pytest.mark.parametrize("question", ["Hi? ", "Why " * 40], ids=["short", "long"])
def test_the_prefix_outlasts_a_reply_of_many_steps(ask, question):
    first, odds = ask("Now?")
    for _ in range(2):
        assert {ask(question + "ab" * step)[0] for step in range(1, 70)} <= {0, STEP_BACK}

        reread, odds_again = ask("Now?")

        assert reread <= STEP_BACK
        assert odds_again == pytest.approx(odds, abs=0.01)
    assert first == len(PREFIXES[1])


def test_a_prefix_that_was_pushed_out_is_restored_or_read_just_once(ask, keeping):
    _, odds = ask("Now?")
    for turn in range(1, 25):
        ask("A long turn of the conversation, which makes checkpoints of its own. " * turn)

    reread, odds_again = ask("Now?")

    assert (reread == 0) == (keeping == "saved")
    assert odds_again == pytest.approx(odds, abs=0.01)
    assert [ask(word * 40)[0] <= STEP_BACK for word in ("Why ", "How ")] == [True, True]
