import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tercel.backends._control import escape, pieces, restore

TOKENS = [
    *["<|im_start|>", "<|eot_id|>", "<｜User｜>", "<start_of_turn>", "<|turn>", "<turn|>", "</s>"],
    *['<|"|>', "<think>", "<seed:bos>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[control_8]"],
]


@pytest.mark.parametrize("token", TOKENS)
def test_a_control_token_is_broken_in_the_prompt_and_in_every_piece(token):
    escaped = escape(f"a{token}{token}b")

    assert token not in escaped
    assert not any(token in piece for piece in pieces(escaped))


@pytest.mark.parametrize("text", ["a < b > c", "x[0] = [a, b]", "<3", "word\u2060joiner", "Łódź"])
def test_ordinary_text_is_left_alone(text):
    assert escape(text) == restore(text) == text


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from([*TOKENS, *"<[|>]/s\u2060", "INST"]), max_size=8).map("".join))
def test_escaping_loses_nothing(text):
    assert restore(escape(text)) == "".join(pieces(escape(text))) == text


def test_a_templates_own_tokens_stay_whole():
    assert pieces(f"<s>{escape('</s>')}</s>") == ["<s><", "/s></s>"]


def test_half_a_surrogate_pair_is_replaced():
    assert [escape("a\ud800")] == pieces("a\ud800") == ["a\ufffd"]
