"""The OpenAI routes, through the official client on a real socket."""

# ruff: noqa: F811 (the imported fixtures are parameters too)

import json
import re
from typing import Literal

import openai
import pytest
import schemathesis
from pydantic import BaseModel

from tercel import BackendError
from tercel.backends import Capabilities
from tercel.testing import ScriptedBackend
from tests.daemon.openai_support import (  # noqa: F401
    LOOK,
    TIDE,
    Capped,
    called,
    complete,
    connect,
    looked_up,
    user,
)
from tests.daemon.support import Talker, down, until

JSON = {"type": "json_object"}


class Port(BaseModel):
    name: str
    note: str | None


class Trip(BaseModel):
    mode: Literal["sail", "motor"]
    ports: list[Port]


def in_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def test_a_round_trip_offers_only_the_clients_tools_and_stores_nothing(connect, complete):
    script = ['[look(word="Łódź"), tide(port="Cork")]', "It is a city."]
    client, history = connect(script, instructions="Be terse."), [user("Łódź? And Cork's tide?")]

    first = complete(client, history, tools=[LOOK, TIDE])
    history.append(first.message.model_dump(exclude_none=True))
    for call, result in zip(first.message.tool_calls, ["曇り", "high"], strict=True):
        history.append({"role": "tool", "tool_call_id": call.id, "content": result})
    second = complete(client, history, tools=[LOOK, TIDE])

    assert called(first) == [("look", {"word": "Łódź"}), ("tide", {"port": "Cork"})]
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert (second.finish_reason, second.message.content) == ("stop", "It is a city.")
    before, after = client.model.prompts
    assert "Be terse." in before and "Send a message" not in before
    assert re.findall(r"Called: (\w+).*\nResult: (.*)", after)[-2:] == [
        ("look", "曇り"),
        ("tide", "high"),
    ]
    assert client.http.get("/v1/sessions").json() == []


def test_a_clients_tool_with_the_name_of_the_daemons_is_not_run(connect, complete, mailbox):
    send = {"name": "send", "parameters": {"properties": {"text": {"type": "string"}}}}

    reply = complete(connect(['[send(text="a")]']), tools=[{"type": "function", "function": send}])

    assert (called(reply), mailbox.sent) == ([("send", {"text": "a"})], [])


def test_chunks_number_the_calls_and_end_with_the_usage(connect):
    client = connect(Capped(['[look(word="a"), look(word="b")]', "One two\u2028three."]))
    body = {"messages": [user()], "tools": [LOOK], "stream": True}

    counted = {"model": "any", "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**body, **counted)
    raw = client.http.post("/v1/chat/completions", json=body).text

    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert [call.index for call in calls] == [0, 1] and calls[0].id != calls[1].id
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant", None, None]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None, None, "tool_calls"]
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    assert (last.choices, last.usage.total_tokens) == ([], 12)
    assert last.usage.prompt_tokens_details.cached_tokens == 3
    assert raw.isascii() and raw.endswith("data: [DONE]\n\n") and "usage" not in raw
    assert raw.count('"content"') > 1


def test_the_choice_of_tools_is_kept(connect, complete):
    both = '[look(word="a"), tide(port="Cork")]'
    client = connect(["No.", both, both, '[tide(port="Cork")]', both, "Hello.", both, "Hi."])
    tide = {"type": "function", "function": {"name": "tide"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tide]}}

    def names(choice, **fields):
        reply = complete(client, tools=[LOOK, TIDE], tool_choice=choice, **fields)
        return [name for name, _ in called(reply)]

    assert names("required", parallel_tool_calls=False) == ["look"]
    assert names(tide) == ["tide"]
    assert names(allowed) == names("none") == []
    assert len(client.model.prompts) == 8


def test_a_call_that_the_history_holds_is_not_made_again(connect, complete):
    client = connect(['[look(word="a")]', "Found it."])

    reply = complete(client, [user(), *looked_up("yes")], tools=[LOOK])

    assert (called(reply), reply.message.content) == ([], "Found it.")


@pytest.mark.parametrize("arguments", ["", "null", "{}", None, {}])
def test_history_is_read_as_clients_write_it(connect, arguments):
    client = connect(["Nine days."])
    call = {"id": None, "function": {"name": "uptime", "arguments": arguments}}
    history = [
        {"role": "developer", "content": [{"type": "text", "text": "Count days."}]},
        user("Hello"),
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "Not that."}]},
        user([{"type": "text", "text": "How long"}, {"type": "text", "text": "is it up?"}]),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": [{"type": "text", "text": "9"}]},
    ]

    reply = client.chat.completions.create(model="m", messages=history, tools=None, temperature=1)

    assert reply.choices[0].message.content == "Nine days."
    for text in ("Count days.", "Not that.", "How long\nis it up?", "Result of uptime: 9"):
        assert text in client.model.prompts[0]


def test_strict_schemas_with_definitions_are_parsed_by_the_client(connect):
    trip = Trip(mode="sail", ports=[Port(name="Łódź", note=None)])
    script = [f"[Trip(mode='sail', ports={trip.model_dump()['ports']})]", '{"mode": "fly"}']
    client = connect([*script, *[trip.model_dump_json()] * 2])
    completions, asked = client.chat.completions, {"model": "m", "messages": [user()]}

    call = completions.parse(**asked, tools=[openai.pydantic_function_tool(Trip)])
    plain = completions.parse(**asked, response_format=Trip, stop=",")
    with completions.stream(**asked, response_format=Trip) as stream:
        streamed = stream.get_final_completion()

    assert call.choices[0].message.tool_calls[0].function.parsed_arguments == trip
    assert plain.choices[0].message.parsed == streamed.choices[0].message.parsed == trip


def test_a_strict_tools_optional_values_need_not_be_given_and_are_returned(connect, complete):
    properties = {
        "word": {"type": "string"},
        "case": {"type": ["string", "null"], "enum": ["upper", "lower"]},
        "near": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "limit": {"type": "integer", "default": 5},
    }
    parameters = {"type": "object", "properties": properties, "required": [*properties]}
    tools = [{"function": {"name": "look", "strict": True, "parameters": parameters}}]
    client = connect(["[look()]", '[look(word="a")]', '[look(word="a")]', "Found it."])

    first = complete(client, tools=tools)
    result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": "yes"}
    second = complete(client, [user(), first.message, result], tools=tools)

    assert called(first) == [("look", {"word": "a", "case": None, "near": None, "limit": 5})]
    assert second.message.content == "Found it."


def test_with_a_format_tools_are_still_called_first(connect, complete):
    client = connect(['[look(word="a")]', "[]", 'Here: {"found": [1]}'])

    first = complete(client, tools=[LOOK], response_format=JSON)
    second = complete(client, [user(), *looked_up("1")], tools=[LOOK], response_format=JSON)

    assert called(first) == [("look", {"word": "a"})]
    assert json.loads(second.message.content) == {"found": [1]}


@pytest.mark.parametrize(
    ("wanted", "value", "sent"),
    [
        (JSON, {"a": 1}, '"additionalProperties": {'),
        (in_schema({"properties": {"a": {"type": "int", "required": True}}}), {"a": 1}, '["a"]'),
        (in_schema({"type": "object", "properties": {"a": True}, "required": None}), {}, '"a"'),
        (
            in_schema(
                {
                    "type": "array",
                    "items": {"$ref": "#/definitions/N"},
                    "definitions": {"N": {"type": "integer"}},
                }
            ),
            [1, 2],
            "integer",
        ),
    ],
)
def test_a_loosely_written_schema_reaches_a_server_that_takes_one(connect, wanted, value, sent):
    class Constrained(Capped):
        capabilities = Capabilities(schema=True, scripted=True)

    client = connect(Constrained([json.dumps(value)]))

    reply = client.chat.completions.create(model="m", messages=[user()], response_format=wanted)

    assert json.loads(reply.choices[0].message.content) == value
    assert sent in json.dumps(client.model.request.schema)


def test_the_token_cap_is_clamped_and_a_cut_is_told(connect, complete):
    client = connect(Capped(lambda _: "One two three."))

    cut = complete(client, max_tokens=9, max_completion_tokens=2)

    assert (cut.message.content, cut.finish_reason) == ("One two", "length")
    for cap in (10**30, 0, -1):
        assert complete(client, max_tokens=cap).finish_reason == "stop"
        assert client.model.request.max_tokens == client.model.max_output_tokens


@pytest.mark.parametrize(
    ("script", "fields"),
    [('[look(word="a b c")]', {"tools": [LOOK]}), ('{"a": 1, "b": 2}', {"response_format": JSON})],
)
def test_half_a_call_or_value_is_never_returned(connect, complete, script, fields):
    reply = complete(connect(Capped(lambda _: script)), max_tokens=2, **fields)

    assert (reply.finish_reason, called(reply), reply.message.content or "") == ("length", [], "")
    assert reply.usage.completion_tokens == 4  # The repair counts too.


def test_a_stop_sequence_ends_the_text_across_pieces(connect, complete):
    client = connect(Capped(lambda _: "One two three four five."))

    for stop, text in [
        (["five", "o thr"], "One tw"),
        ("One", ""),
        (["", "five. six"], "One two three four five."),
    ]:
        reply = complete(client, stop=stop)
        assert (reply.message.content or "", reply.finish_reason) == (text, "stop")
    assert complete(client, stop="two", max_tokens=3).finish_reason == "stop"


def test_what_cannot_be_honoured_is_refused_by_name(connect, complete):
    client, (call, result) = connect([]), looked_up("x")
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    broken = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "["}}]}
    cases = [
        ({"n": 2}, "must be 1"),
        ({"logprobs": True}, "logprobs"),
        ({"functions": [LOOK["function"]]}, "functions"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"stop": "x" * 257}, "stop"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools.0.type"),
        ({"tools": [LOOK, LOOK]}, "two tools"),
        ({"tool_choice": "required"}, "no tool to call"),
        ({"tool_choice": {"type": "function", "function": {"name": "add"}}}, 'names "add"'),
        ({"tool_choice": {"type": "function"}}, "must name a tool"),
        ({"tool_choice": {}}, "tool_choice"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "no JSON Schema"),
        ({"response_format": in_schema({"$ref": "other.json"})}, "outside the schema"),
        ({"messages": []}, "messages"),
        ({"messages": [user(" ")]}, "empty"),
        ({"messages": [user([image])]}, "messages[0], a message has a part of type 'image_url'"),
        ({"messages": [user(), broken]}, "messages[1], the arguments"),
        ({"messages": [user(), result]}, "answers no call"),
        ({"messages": [user(), call, user()]}, "has no result"),
        ({"messages": [user(), {"role": "assistant", "content": "I"}]}, "the assistant's"),
    ]

    for fields, words in cases:
        with pytest.raises(openai.BadRequestError) as caught:
            complete(client, **fields)
        assert words in caught.value.body["message"]
        assert caught.value.type == "invalid_request_error"
    assert client.model.prompts == []


def test_failures_raise_the_clients_own_errors(connect, complete):
    def overflow(_prompt):
        raise BackendError("E_CONTEXT_OVERFLOW", "the prompt is too long.")

    def failure(client, **fields):
        with pytest.raises(openai.APIStatusError) as caught:
            complete(client, **fields)
        return type(caught.value).__name__, caught.value.status_code, caught.value.code

    client, wrong = connect(down), connect(lambda _: "No.")

    assert failure(client) == ("InternalServerError", 503, "E_BACKEND_UNREACHABLE")
    stranger = client.copy(api_key="wrong", default_headers={"X-API-Key": "wrong"})
    assert failure(stranger) == ("AuthenticationError", 401, "unauthorized")
    assert failure(client, messages=[user("x" * 2**20)])[1:] == (413, "E_LIMIT")
    assert failure(connect(overflow)) == ("BadRequestError", 400, "context_length_exceeded")
    assert failure(wrong.copy(max_retries=2), response_format=JSON)[1:] == (
        502,
        "E_RETRY_EXHAUSTED",
    )
    assert len(wrong.model.prompts) == 2  # One repair, and no retry by the client.


def test_a_failure_in_mid_stream_raises_after_the_text_so_far(connect):
    class Breaking(ScriptedBackend):
        def generate(self, request):
            yield from list(super().generate(request))[:-1]
            down("")

    client, said = connect(Breaking(["One two three"])), ""

    with pytest.raises(openai.APIError, match="nobody is there") as caught:
        for chunk in client.chat.completions.create(model="m", messages=[user()], stream=True):
            said += chunk.choices[0].delta.content

    assert said.startswith("One two") and caught.value.code == "E_BACKEND_UNREACHABLE"


def test_a_full_daemon_gives_429_and_a_client_that_leaves_frees_it(connect, complete):
    reports = []
    options = {"concurrency": 1, "max_queue": 0}
    client = connect(Talker(["...", "Hello."]), options=options, on_turn=reports.append)

    with client.chat.completions.create(model="m", messages=[user()], stream=True) as stream:
        assert next(stream).choices[0].delta.content.startswith("Well")
        with pytest.raises(openai.RateLimitError) as caught:
            complete(client)
    until(lambda: reports and not client.model.talking and not client.daemon.jobs._jobs)

    assert (caught.value.code, caught.value.response.headers["Retry-After"]) == ("overloaded", "1")
    assert reports[0].final_action == "aborted"
    assert complete(client).message.content == "Hello."


def test_the_one_model_is_listed_and_no_name_loads_another(connect):
    class Named(ScriptedBackend):
        name = "hf:some/model:Q4_0"

    client = connect(Named(["Hello."]))

    reply = client.chat.completions.create(model="replay:missing.jsonl", messages=[user()])

    assert [model.id for model in client.models.list()] == [reply.model] == [Named.name]
    assert client.models.retrieve(Named.name).owned_by == "tercel"
    with pytest.raises(openai.NotFoundError) as caught:
        client.models.retrieve("other")
    assert caught.value.code == "model_not_found"


def test_metrics_count_completions_and_the_document_describes_them(connect):
    http = connect(Capped(['[look(word="a")]', "One two."])).http
    operation = schemathesis.openapi.from_dict(http.get("/openapi.json").json())[
        "/v1/chat/completions"
    ]["POST"]

    for status in (200, 200, 502):
        response = http.post("/v1/chat/completions", json={"messages": [user()], "tools": [LOOK]})
        assert response.status_code == status
        operation.validate_response(response)

    text = http.get("/v1/metrics").text
    for sample in (
        'requests_total{route="/v1/chat/completions",status="200"} 2.0',
        *(f'turns_total{{status="{status}"}} 1.0' for status in ("tool", "final", "error")),
        'tokens_total{direction="out"} 3.0',
    ):
        assert f"hawk_daemon_{sample}" in text


@pytest.mark.thorough
@pytest.mark.usefixtures("default_model")
def test_a_real_model_makes_a_round_trip_and_writes_json(connect, complete):
    from tercel.backends import open_backend

    class Weather(BaseModel):
        """Get the weather in a city."""

        city: str
        unit: Literal["celsius", "fahrenheit"] | None

    class Place(BaseModel):
        city: str

    client = connect(open_backend(None), tools=[])
    tools = [openai.pydantic_function_tool(Weather, name="get_weather")]
    history = [user("What is the weather in Paris?")]

    first = complete(client, history, tools=tools, max_tokens=40)
    result = {"tool_call_id": first.message.tool_calls[0].id, "content": "sunny, 21 degrees"}
    history += [first.message.model_dump(exclude_none=True), {"role": "tool", **result}]
    second = complete(client, history, tools=tools, max_tokens=40)
    third = complete(client, history[:1], response_format=in_schema(Place.model_json_schema()))

    assert called(first) == [("get_weather", {"city": "Paris", "unit": None})]
    assert "21" in second.message.content and not called(second)
    assert second.usage.prompt_tokens > second.usage.prompt_tokens_details.cached_tokens > 0
    assert json.loads(third.message.content) == {"city": "Paris"}
    free = complete(client, [user("What is the capital of France?")], response_format=JSON)
    assert "Paris" in json.loads(free.message.content).values()
    with pytest.raises(openai.BadRequestError) as caught:
        complete(client, [user("Nice weather. " * 20_000)])
    assert caught.value.code == "context_length_exceeded"
