import json

import pytest

from tercel import Agent, BackendError, Message, Router, TercelConfigError, ToolCall
from tercel.backends import Capabilities, OpenAIBackend, Request
from tests.backends.stub import openai_says, whole

CHAT = "/v1/chat/completions"
HI = (Message("user", "Hi"),)
REFUSED = whole({"error": {"message": "not supported"}}, 400)


class FlatEncoder:
    """Finds every tool as near as can be, and needs no download."""

    name = "flat"

    def encode(self, texts):
        import numpy

        return numpy.ones((len(texts), 1), "float32")


def get_tide(port: str) -> str:
    """Get the tide at a port."""
    return port


def piece(name=None, arguments=None, **fields):
    return {"tool_calls": [{**fields, "function": {"name": name, "arguments": arguments}}]}


def ask(stub, max_tokens=9, **fields):
    backend = OpenAIBackend("m", stub.url, seed=7)
    return list(backend.stream(Request(messages=HI, max_tokens=max_tokens, **fields)))


def server(*, schemas, tools):
    """A server that takes `any` schema, only an `object`, `ignores` them, or takes `none`."""

    def reply(seen):
        if form := seen.body.get("response_format"):
            is_object = form["json_schema"]["schema"]["type"] == "object"
            if schemas == "none" or (schemas == "object" and not is_object):
                return REFUSED
            if schemas != "ignores":
                return openai_says('{"value": ["zq"]}' if is_object else '[ "zq" ]')
        if "tools" in seen.body and tools != "ignores":
            return openai_says(piece("ping", "{}")) if tools else REFUSED
        return openai_says("Hello")

    return reply


def test_chat_request_is_greedy_seeded_and_counted(stub):
    stub.on(CHAT, openai_says({"reasoning_content": "hm"}, "a"))

    chunks = ask(stub, stop=("!",))

    assert [chunk.text for chunk in chunks] == ["a", ""]
    assert stub.seen[0].body == {
        "model": "m",
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 9,
        "stop": ["!"],
        "temperature": 0,
        "top_p": 1,
        "top_k": 1,
        "repeat_penalty": 1.0,
        "repetition_penalty": 1.0,
        "seed": 7,
        "stream": True,
        "stream_options": {"include_usage": True},
        "chat_template_kwargs": {"enable_thinking": False},
    }


@pytest.mark.parametrize(
    ("schemas", "tools", "expected"),
    [
        ("any", True, Capabilities(schema=True)),
        ("object", True, Capabilities(schema=True)),
        ("ignores", True, Capabilities(tools=True)),
        ("none", True, Capabilities(tools=True)),
        ("none", "ignores", Capabilities()),
        ("none", False, Capabilities()),
    ],
)
def test_best_mode_is_found_once(stub, schemas, tools, expected):
    stub.on(CHAT, server(schemas=schemas, tools=tools))
    backend = OpenAIBackend("m", stub.url)

    assert backend.capabilities == expected
    stub.seen.clear()
    assert (backend.capabilities, stub.seen) == (expected, [])


@pytest.mark.parametrize("status", [401, 500])
def test_failing_server_is_not_taken_for_a_plain_one(stub, status):
    stub.on(CHAT, whole({"error": "no"}, status))
    backend = OpenAIBackend("m", stub.url)

    with pytest.raises(BackendError, match=f"HTTP {status}"):
        _ = backend.capabilities

    stub.on(CHAT, server(schemas="any", tools=True))
    assert backend.capabilities.schema


def test_chosen_mode_needs_no_trial(silent_url, monkeypatch):
    monkeypatch.setenv("TERCEL_OPENAI_MODE", "tools")

    assert OpenAIBackend("m", silent_url).capabilities == Capabilities(tools=True)
    assert OpenAIBackend("m", silent_url, mode="text").capabilities == Capabilities()
    with pytest.raises(TercelConfigError, match="auto, schema, tools, text"):
        OpenAIBackend("m", silent_url, mode="json")


def test_array_is_wrapped_for_a_server_that_needs_an_object(stub):
    stub.on(CHAT, server(schemas="object", tools=False))
    schema = {"type": "array", "items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"type": "string"}}}

    chunks = ask(stub, schema=schema)

    assert json.loads("".join(chunk.text for chunk in chunks)) == ["zq"]
    assert (
        stub.seen[-1].body["response_format"]["json_schema"]["schema"]["$defs"] == schema["$defs"]
    )


def test_fields_that_a_server_refuses_are_left_out_from_then_on(stub):
    def strict(seen):
        if "top_k" in seen.body:
            return whole({"detail": [{"loc": ["body", "top_k"], "msg": "Extra inputs"}]}, 422)
        if "max_tokens" in seen.body:
            return whole({"error": "Not 'max_tokens'. Use 'max_completion_tokens'."}, 400)
        return openai_says("a")

    stub.on("/v1/completions", strict)
    backend = OpenAIBackend("m", stub.url)

    assert [backend.complete("x", max_tokens=9).text for _ in range(2)] == ["a", "a"]
    assert len(stub.seen) == 4
    assert stub.seen[-1].body.items() >= {"max_completion_tokens": 9, "temperature": 0}.items()


def thinker(seen):
    """LM Studio with a model that thinks, unless `reasoning_effort` tells it not to."""
    if form := seen.body.get("response_format"):
        is_trial = "zq" in json.dumps(form)
        value = '["zq"]' if is_trial else '[{"name": "get_tide", "arguments": {"port": "Brest"}}]'
        return openai_says({"reasoning_content": value[:3]}, {"reasoning_content": value[3:]})
    if seen.body.get("reasoning_effort") == "none":
        return openai_says("Hello.")
    return openai_says({"reasoning_content": "Okay, so"}, finish="length")


def test_thinking_model_behind_lm_studio_calls_and_answers(stub):
    stub.on(CHAT, thinker)
    router = Router(OpenAIBackend("m", stub.url), encoder=FlatEncoder())

    (call,) = router.decide("Tide at Brest?", [get_tide], choice="required").calls

    assert (call.name, call.arguments) == ("get_tide", {"port": "Brest"})
    assert router.decide("Hi", []).text == "Hello."


@pytest.mark.parametrize(
    ("deltas", "schema", "text"),
    [
        ([{"reasoning": "[1]"}, "\n"], {}, "[1]"),
        ([{"reasoning_content": "[1]"}, "[2]"], {}, "[2]"),
        ([{"reasoning_content": "[1] is tempting"}], {}, ""),
        ([{"reasoning_content": "[1]"}, {"reasoning": {"summary": "x"}}], None, ""),
    ],
)
def test_reasoning_is_the_reply_only_if_it_is_the_value_asked_for(stub, deltas, schema, text):
    stub.on(CHAT, openai_says(*deltas))

    assert "".join(chunk.text for chunk in ask(stub, schema=schema)).strip() == text


def test_server_that_cannot_stop_thinking_is_not_told_to_again(stub):
    def reply(seen):
        if "reasoning_effort" in seen.body:
            return whole({"error": "This model only works in thinking mode."}, 400)
        return openai_says({"reasoning_content": "hm"}, "Hello.")

    stub.on(CHAT, reply)
    agent = Agent(model=OpenAIBackend("m", stub.url, mode="text"))

    assert [agent.run("Hi").text for _ in range(3)] == ["Hello."] * 3
    assert len(stub.seen) == 4


def test_reply_spent_on_thinking_names_the_setting_that_mends_it(stub, monkeypatch):
    def reply(seen):
        if seen.body["max_tokens"] < 2000:
            return openai_says({"reasoning": "Okay, so"}, finish="length")
        return openai_says({"reasoning": "Okay, so"}, "Hello.")

    stub.on(CHAT, reply)

    error = Agent(model=OpenAIBackend("m", stub.url, mode="text")).run("Hi").error

    assert (error.code, len(stub.seen)) == ("E_TRUNCATED", 1)
    assert "TERCEL_MAX_OUTPUT_TOKENS" in error.hint
    monkeypatch.setenv("TERCEL_MAX_OUTPUT_TOKENS", "2000")
    assert Agent(model=OpenAIBackend("m", stub.url, mode="text")).run("Hi").text == "Hello."


def closed(**members):
    required = [name for name in members if name != "optional"]
    rules = {"required": required, "additionalProperties": False}
    return {"type": "object", "properties": members, **rules}


@pytest.mark.parametrize(
    ("schema", "is_strict"),
    [
        (closed(), True),
        (closed(a={"$ref": "#/$defs/a"}) | {"$defs": {"a": {"type": ["string", "null"]}}}, True),
        (closed(a={"anyOf": [closed(optional={"type": "string"})]}), False),
        (closed(a={"type": "object", "additionalProperties": True}), False),
        (closed(a={"type": "array"}), False),
        (closed(a={"enum": [[1]]}), False),
        (closed(a={}), False),
    ],
)
def test_schema_is_strict_where_it_can_be(stub, schema, is_strict):
    stub.on(CHAT, openai_says("{}"))

    ask(stub, schema=schema)

    sent = stub.seen[0].body["response_format"]["json_schema"]
    assert (sent.get("strict", False), sent["schema"]) == (is_strict, schema)


def test_calls_are_strict_on_a_server_that_needs_an_object(stub):
    call = {"name": "get_tide", "arguments": {"port": "Brest"}}
    stub.on(CHAT, REFUSED, openai_says(json.dumps({"value": [call]})))
    router = Router(OpenAIBackend("m", stub.url, mode="schema"), encoder=FlatEncoder())

    assert router.decide("Tide at Brest?", [get_tide], choice="required").calls

    sent = stub.seen[1].body["response_format"]["json_schema"]
    (option,) = sent["schema"]["properties"]["value"]["items"]["anyOf"]
    assert sent["strict"] is True
    assert option["properties"]["name"] == {"type": "string", "enum": ["get_tide"]}


def test_server_that_refuses_strict_gets_the_plain_schema(stub):
    stub.on(CHAT, REFUSED, openai_says("{}"))

    assert ask(stub, schema=closed())[0].text == "{}"
    assert "strict" not in stub.seen[-1].body["response_format"]["json_schema"]


def test_complete_falls_back_to_chat_where_there_is_nothing_else(stub):
    choice = {"message": {"content": "a"}, "finish_reason": "stop"}
    stub.on(CHAT, whole({"choices": [choice]}))

    assert OpenAIBackend("m", stub.url).complete("x", max_tokens=9).text == "a"
    assert stub.bodies(CHAT)[0]["messages"] == [{"role": "user", "content": "x"}]


def test_unknown_model_points_to_the_list(stub):
    stub.on(CHAT, whole({"error": {"message": "The model `m` does not exist."}}, 404))

    with pytest.raises(BackendError) as raised:
        _ = OpenAIBackend("m", stub.url).capabilities

    assert f"{stub.url}/v1/models" in raised.value.hint


ONE, TWO = '{"n":1}', '{"n":2}'
STREAMS = {
    "interleaved": [
        piece("f", '{"n"', index=0, id="a"),
        piece("f", "", index=1, id="b"),
        piece(None, ":1}", index=0),
        piece(None, TWO, index=1),
    ],
    "one index": [piece("f", ONE, index=0, id="a"), piece("f", TWO, index=0, id="b")],
    "no ids": [piece("f", ONE, id=None), piece("f", TWO, id="")],
    "one id": [piece("f", ONE, index=0, id="a"), piece("f", TWO, index=1, id="a")],
    "repeated name": [piece("f", '{"n"'), piece("f", ":1}"), piece("f", TWO, index=1)],
    "objects": [piece("f", {"n": 1}), piece("f", {"n": 2})],
}


@pytest.mark.parametrize("pieces", STREAMS.values(), ids=STREAMS)
def test_streamed_calls_stay_apart_and_get_distinct_ids(stub, pieces):
    stub.on(CHAT, openai_says(*pieces, finish="tool_calls"))

    (last,) = ask(stub)

    assert [(call.name, call.arguments) for call in last.calls] == [
        ("f", {"n": 1}),
        ("f", {"n": 2}),
    ]
    assert len({call.id for call in last.calls} - {"", None}) == 2


@pytest.mark.parametrize("arguments", ["", "null", "{}", None])
def test_empty_arguments_are_no_arguments(stub, arguments):
    stub.on(CHAT, openai_says(piece("uptime", arguments), finish="tool_calls"))

    assert ask(stub)[-1].calls[0].arguments == {}


@pytest.mark.parametrize("arguments", ["", '{"teams":["red"'])
def test_call_that_the_cap_cut_short_is_reported_as_cut(stub, arguments):
    stub.on(CHAT, openai_says(piece("invite", arguments), finish="tool_calls"))

    assert ask(stub, max_tokens=3)[-1].finish == "length"


@pytest.mark.parametrize("broken", ['{"port": "Bre', '{"port" "Brest"', "[1]"])
def test_broken_arguments_are_the_models_fault_and_are_repaired(stub, broken):
    good = openai_says(piece("get_tide", '{"port": "Brest"}'))
    stub.on(CHAT, openai_says(piece("get_tide", broken)), good)
    router = Router(OpenAIBackend("m", stub.url, mode="tools"), encoder=FlatEncoder())

    decision = router.decide("Tide at Brest?", [get_tide], choice="required")

    assert [(call.name, call.arguments) for call in decision.calls] == [
        ("get_tide", {"port": "Brest"})
    ]
    first, second = stub.bodies(CHAT)
    assert first["tools"][0]["function"]["name"] == "get_tide"
    assert len(second["messages"]) > len(first["messages"])


@pytest.mark.parametrize(
    ("model", "text"),
    [("smollm3", '<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>'), ("qwen3", "")],
)
def test_earlier_call_is_also_text_for_a_template_that_would_drop_it(stub, model, text):
    stub.on(CHAT, openai_says("a"))
    called = Message("assistant", calls=(ToolCall("f", {"n": 1}, "c"),))
    request = Request(messages=(*HI, called, Message("tool", "2", call_id="c")), max_tokens=9)

    list(OpenAIBackend(model, stub.url).stream(request))

    sent = stub.seen[0].body["messages"][1]
    assert (sent["content"] or "", len(sent["tool_calls"])) == (text, 1)
