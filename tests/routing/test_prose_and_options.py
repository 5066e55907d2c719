import pytest

from tercel import Agent, BackendError, Message, Router, TercelConfigError
from tercel.messages import TextDelta, ToolCall
from tercel.testing import ScriptedBackend
from tests.routing.doubles import TOOLS


def streamed(*replies):
    *events, last = Agent(TOOLS, model=ScriptedBackend(replies)).stream("Go")
    return "".join(event.text for event in events if isinstance(event, TextDelta)), last.result


def test_the_mark_on_a_control_token_never_reaches_prose():
    text, result = streamed("It ends in <\u2060|im_end|> or [\u2060INST] here.")

    assert text == result.text == "It ends in <|im_end|> or [INST] here."


def test_the_prose_of_a_failed_attempt_is_set_apart_from_the_repair():
    text, result = streamed('Let me see. <tool_call>{"name": "fly"}</tool_call>', "I cannot fly.")

    assert [part.strip() for part in text.split("\n\n")] == ["Let me see.", "I cannot fly."]
    assert result.text == "I cannot fly."


def test_a_call_id_that_is_used_again_labels_each_result_with_its_own_tool():
    model, history = ScriptedBackend(["Done."]), []
    for name, result in (("set_timer", "ticking"), ("get_weather", "sunny")):
        call = Message("assistant", calls=(ToolCall(name, id="call_0"),))
        history += [Message("user", "Go"), call, Message("tool", result, call_id="call_0")]

    Router(model).decide(history, TOOLS)

    assert "set_timer()\nResult: ticking" in model.prompts[0]
    assert "get_weather()\nResult: sunny" in model.prompts[0]


def test_a_recording_without_prose_is_not_replayed_as_an_empty_answer(tmp_path):
    path = tmp_path / "run.jsonl"
    Router(ScriptedBackend(["[]"]), record=path).decide("Hi", TOOLS, answer=False)
    replay = Router(f"replay:{path}")

    assert replay.decide("Hi", TOOLS, answer=False).kind == "answer"
    with pytest.raises(BackendError, match="no reply"):
        replay.decide("Hi", TOOLS)


@pytest.mark.parametrize("build", [Router, Agent])
@pytest.mark.parametrize(
    "option",
    [
        {"instructions": ["Be brief."]},
        {"grounding": "no"},
        {"encoder": "a name"},
        {"limits": {"max_calls": 1}},
        {"record": 3},
        {"fallback": 3},
        {"max_repairs": "1"},
        *({"min_confidence": bar} for bar in ("0.5", True, 1.5, float("nan"))),
    ],
    ids=str,
)
def test_an_option_of_the_wrong_type_is_the_callers_mistake(build, option):
    with pytest.raises(TercelConfigError):
        build(model=ScriptedBackend([]), **option)
