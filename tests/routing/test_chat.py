import pytest

from tercel import CallError, Router, TercelConfigError, TextDelta
from tercel.routing._chat import ChatRequest, chat
from tercel.testing import ScriptedBackend

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"name": "ping"}, {"name": "pong"}]
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def reply(replies, **fields):
    router = Router(ScriptedBackend(replies), max_repairs=0)
    *deltas, decision = chat(router, ChatRequest(HI, **fields))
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
