import itertools

import pytest

from tercel import BackendError, TercelConfigError
from tercel.testing import ScriptedBackend


def ask(model, prompt="Hi", **options):
    return model.complete(prompt, max_tokens=8, **options).text


def test_replies_come_in_order_and_prompts_are_kept():
    model = ScriptedBackend(["one", " two\n words \n"])

    assert [ask(model, "a"), ask(model, "b")] == ["one", " two\n words \n"]
    assert model.prompts == ["a", "b"]


def test_a_function_is_given_the_prompt():
    assert ask(ScriptedBackend(str.upper)) == "HI"


def test_a_script_may_be_endless():
    model = ScriptedBackend(itertools.cycle("ab"))

    assert [ask(model) for _ in range(3)] == ["a", "b", "a"]


def test_a_spent_script_fails_as_a_backend_does():
    with pytest.raises(BackendError, match="no reply left"):
        ask(ScriptedBackend([]))


def test_the_earliest_stop_word_ends_the_reply():
    assert ask(ScriptedBackend(["a;b.c"]), stop=[".", ";"]) == "a"


def test_a_word_counts_as_a_token():
    completion = ScriptedBackend(["one two three"]).complete("a b", max_tokens=8)

    assert (completion.prompt_tokens, completion.completion_tokens) == (2, 3)


@pytest.mark.parametrize("replies", ["one text", None, [{"name": "f"}], [b"bytes"]])
def test_a_script_that_is_not_texts_is_refused_at_once(replies):
    with pytest.raises(TercelConfigError):
        ScriptedBackend(replies)


def test_a_function_that_gives_no_text_is_the_callers_mistake():
    with pytest.raises(TercelConfigError, match="NoneType"):
        ask(ScriptedBackend(lambda _: None))
