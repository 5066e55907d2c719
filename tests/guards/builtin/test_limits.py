import pytest

from tercel import Agent, TercelConfigError
from tercel.guards import MessageLengthOrbital, TurnLimitOrbital, check
from tercel.testing import ScriptedBackend


@pytest.mark.parametrize(
    ("limits", "is_allowed"),
    [
        ({"max_words": 3}, True),
        ({"max_words": 2}, False),
        ({"max_chars": 14}, True),
        ({"max_words": 3, "max_chars": 13}, False),
    ],
)
def test_a_message_may_reach_its_limits_and_not_pass_them(limits, is_allowed):
    result = check("one  two\nthree", MessageLengthOrbital(reply="Shorter.", **limits))

    assert result.allowed is is_allowed
    assert result.results[0].annotations == {"words": 3, "chars": 14}
    assert is_allowed or (result.text, result.reason) == ("Shorter.", "message_too_long")


def test_a_long_draft_is_written_again_with_the_limit_as_guidance():
    model = ScriptedBackend(["Far too many words here.", "Short."])

    result = Agent(model=model, output_orbitals=[MessageLengthOrbital(max_words=2)]).run("Hi")

    assert result.text == "Short."
    assert "at most 2 words" in model.prompts[1]
    assert result.report.output[0].results[0].reason == "reply_too_long"


def test_the_turn_limit_warns_and_then_answers_without_the_model():
    model = ScriptedBackend(["One.", "Two."])
    limit = TurnLimitOrbital(max_turns=2, warn_before=1, warning="Wrap up.", reply="Done.")
    agent, history, said = Agent(model=model, input_orbitals=[limit]), [], []
    for _ in range(3):
        result = agent.run("Hi", history=history)
        history = result.messages
        said.append((result.text, result.report.input[0].reason))

    assert said == [("One.", None), ("Two.", "turn_limit_warning"), ("Done.", "turn_limit")]
    assert ["Wrap up." in prompt for prompt in model.prompts] == [False, True]


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        (MessageLengthOrbital, {}, "max_words"),
        (MessageLengthOrbital, {"max_chars": 0}, "max_chars"),
        (MessageLengthOrbital, {"max_words": 1, "guidance": " "}, "guidance"),
        (TurnLimitOrbital, {"max_turns": True}, "max_turns"),
        (TurnLimitOrbital, {"max_turns": 1, "reply": ""}, "reply"),
        (TurnLimitOrbital, {"max_turns": 1, "warning": 3}, "warning"),
    ],
)
def test_a_bad_setting_is_named(kind, settings, cause):
    with pytest.raises(TercelConfigError, match=cause):
        kind(**settings)
