import pytest

from tercel import CallError, Message, Router, TercelConfigError, TextDelta, ToolCall
from tercel.routing._chat import ChatRequest, chat
from tercel.testing import ScriptedBackend

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"name": "ping"}, {"name": "pong"}]
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def reply(replies, messages=HI, **fields):
    router = Router(ScriptedBackend(replies), max_repairs=0)
    *deltas, decision = chat(router, ChatRequest(messages, **fields))
    assert all(isinstance(delta, TextDelta) for delta in deltas)
    assert "".join(delta.text for delta in deltas) == decision.text
    return decision


def test_without_parallel_calls_only_the_first_is_kept():
    assert [c.name for c in reply(["[pong(), ping()]"], tools=TOOLS, parallel=False).calls] == [
        "pong"
    ]


def test_a_named_tool_is_the_only_one_offered():
    with pytest.raises(CallError, match="E_UNKNOWN_TOOL"):
        reply(["[ping()]"], tools=TOOLS, only="pong")
    with pytest.raises(TercelConfigError, match="not among"):
        reply([], tools=TOOLS, only="pang")


@pytest.mark.parametrize(
    ("schema", "written", "text"),
    [
        (COUNT, 'Here: {"n": "3"}', '{"n": 3}'),
        ({"type": "array"}, "[1]", "[1]"),
        ({"type": "object"}, '{"a": 1}', '{"a": 1}'),
    ],
)
def test_a_schema_gives_valid_json(schema, written, text):
    assert reply([written], schema=schema).text == text


def test_a_value_that_misses_the_schema_is_an_error():
    with pytest.raises(CallError, match="E_MISSING_ARG"):
        reply(["{}"], schema=COUNT)


def test_a_call_comes_before_the_structured_answer():
    assert reply(["[ping()]"], tools=TOOLS, schema=COUNT).kind == "calls"


@pytest.mark.parametrize(("asked", "used"), [(7, 7), (10**6, 512), (None, 512)])
def test_max_tokens_is_clamped(asked, used):
    class Counting(ScriptedBackend):
        def generate(self, request):
            self.cap = request.max_tokens
            return super().generate(request)

    list(chat(Router(backend := Counting(["Hello."])), ChatRequest(HI, max_tokens=asked)))
    assert backend.cap == used


PINGED = [*HI, Message("assistant", calls=[ToolCall("ping")]), Message("tool", "ok")]


def names(decision):
    return [call.name for call in decision.calls]


def test_a_model_that_only_repeats_a_call_is_made_to_answer():
    decision = reply(["[ping()]", "Done."], PINGED, tools=TOOLS)
    assert (decision.text, decision.calls, decision.usage.model_calls) == ("Done.", (), 2)
    assert reply(["[ping()]", '{"n": 1}'], PINGED, tools=TOOLS, schema=COUNT).text == '{"n": 1}'


@pytest.mark.parametrize(
    ("written", "messages", "fields", "expected"),
    [
        ("[ping(), pong()]", PINGED, {"parallel": False}, ["pong"]),
        ("[ping()]", [*PINGED, *HI], {}, ["ping"]),
        ("[ping()]", PINGED, {"choice": "required"}, ["ping"]),
    ],
)
def test_a_repeat_is_dropped_unless_it_is_asked_for(written, messages, fields, expected):
    assert names(reply([written], messages, tools=TOOLS, **fields)) == expected


def test_only_the_allowed_tools_are_offered():
    with pytest.raises(CallError, match="E_UNKNOWN_TOOL"):
        reply(["[ping()]"], tools=TOOLS, allowed=["pong", "gone"])
    with pytest.raises(TercelConfigError, match="not among"):
        reply([], tools=TOOLS, allowed=["gone"])


@pytest.mark.parametrize(
    ("outputs", "written"),
    [
        ({"count": COUNT}, '{"n": "3"}'),
        ({"any": {"type": "object"}, "count": COUNT}, '{"output": {"count": {"n": "3"}}}'),
    ],
)
def test_an_answer_may_come_as_a_call_to_an_output_tool(outputs, written):
    (call,) = reply([written], outputs=outputs).calls
    assert (call.name, call.arguments) == ("count", {"n": 3})
