"""The Responses API, through the official client on a real socket."""

# ruff: noqa: F811 (the imported fixtures are parameters too)

import json
import re
import time

import openai
import pytest
import schemathesis
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tercel import BackendError, StorageError, Verdict, orbital, tool
from tercel.guards import (
    DEFAULT_BLOCKED_PLACEHOLDER,
    DEFAULT_REFUSAL,
    CallBudgetOrbital,
    MessageLengthOrbital,
    ask,
)
from tercel.storage import Database, Responses, StoredResponse
from tercel.testing import ScriptedBackend
from tests.daemon import openai_support
from tests.daemon.openai_support import Capped, connect, user  # noqa: F401
from tests.daemon.support import Talker, down, until

LOOK, TIDE = (
    {"type": "function", **one["function"]} for one in (openai_support.LOOK, openai_support.TIDE)
)
BOTH = '[look(word="a"), tide(port="Cork")]'
PRIVATE = "private-words"
JSON = {"format": {"type": "json_object"}}
EVENT = TypeAdapter(ResponseStreamEvent)


def on_private(verdict):
    return [orbital(lambda ctx: verdict(ctx) if PRIVATE in ctx.message else Verdict.allow())]


VETO = on_private(lambda _: Verdict.block())
MASK = on_private(lambda ctx: Verdict.rewrite(ctx.message.replace(PRIVATE, "masked")))


@pytest.fixture(params=["plain", "streamed"])
def respond(request):
    """Get a response that fits the client's own types. A stream's pieces must add up to it."""

    def respond(client, input="Go", **fields):
        fields |= {"model": "any", "input": input}
        if request.param == "plain":
            return Response.model_validate(client.responses.create(**fields).to_dict())
        stream = client.responses.create(**fields, stream=True)
        events = [EVENT.validate_python(event.to_dict()) for event in stream]
        assert [event.sequence_number for event in events] == [*range(len(events))]
        response = events[-1].response
        assert events[-1].type == f"response.{response.status}"
        assert [e.item for e in events if e.type == "response.output_item.done"] == response.output
        for item in response.output:
            deltas = [e.delta for e in events if e.type.endswith("delta") and e.item_id == item.id]
            part = item.to_dict() if item.type == "function_call" else item.content[0].to_dict()
            assert "".join(deltas) == part.get("arguments", part.get("refusal", part.get("text")))
        return response

    return respond


def called(response):
    calls = [item for item in response.output if item.type == "function_call"]
    return [(call.name, json.loads(call.arguments)) for call in calls]


def outputs(response, *texts):
    calls = [item for item in response.output if item.type == "function_call"]
    return [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(calls, texts, strict=True)
    ]


def looked_up(result):
    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": '{"word": "a"}'}
    return [call, {"type": "function_call_output", "call_id": "c", "output": result}]


def on_disk(folder):
    return b"".join(file.read_bytes() for file in folder.glob("chats.db*"))


@pytest.mark.parametrize("history", ["sent again", "stored", "referred to"])
def test_a_round_trip(connect, respond, history):
    client = connect(['[look(word="Łódź"), tide(port="Cork")]', "It is a city."])
    question = user("Łódź? And Cork's tide?")

    first = respond(client, [question], tools=[LOOK, TIDE], instructions="Be terse.")
    results = outputs(first, "曇り", [{"type": "input_text", "text": "high"}])
    if history == "stored":
        second = respond(client, results, tools=[LOOK, TIDE], previous_response_id=first.id)
    else:
        references = [{"type": "item_reference", "id": item.id} for item in first.output]
        calls = references if history == "referred to" else first.output
        second = respond(client, [question, *calls, *results], tools=[LOOK, TIDE])

    assert called(first) == [("look", {"word": "Łódź"}), ("tide", {"port": "Cork"})]
    assert (second.status, second.output_text) == ("completed", "It is a city.")
    before, after = client.model.prompts
    assert "Be terse." in before and "Send a message" not in before and "Be terse." not in after
    assert re.findall(r"Called: (\w+).*\nResult: (.*)", after)[-2:] == [
        ("look", "曇り"),
        ("tide", "high"),
    ]
    assert "Cork's tide?" in after and client.http.get("/v1/sessions").json() == []


def test_a_stream_has_the_apis_events_in_its_order(connect):
    client = connect(['[look(word="a")]', "One\u2028two three."])

    def kinds():
        body = {"input": "Go", "tools": [LOOK], "stream": True}
        text = client.http.post("/v1/responses", json=body).text
        assert text.isascii()
        names = [line[16:] for line in text.splitlines() if line.startswith("event: response.")]
        return " ".join(dict.fromkeys(names)), len(names)

    start, end = "created in_progress output_item.added", "output_item.done completed"
    arguments = "function_call_arguments.delta function_call_arguments.done"
    words = "content_part.added output_text.delta output_text.done content_part.done"
    assert kinds() == (f"{start} {arguments} {end}", 7)
    order, count = kinds()
    assert order == f"{start} {words} {end}" and count > 9


def test_input_is_read_as_clients_write_it(connect, respond):
    client = connect(["Nine days."])
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Count days."}]},
        {"type": "message", "role": "user", "content": "Hello"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "Not that."}]},
        user([{"type": "input_text", "text": "How long"}, {"type": "input_text", "text": "up?"}]),
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"type": "function_call", "call_id": "c", "name": "uptime", "arguments": ""},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
        {"type": "function_call_output", "call_id": "c", "output": "9"},
    ]
    ignored = {"include": ["reasoning.encrypted_content"], "reasoning": {"effort": "low"}}

    response = respond(client, items, text={"verbosity": "low"}, top_logprobs=0, **ignored)

    assert response.output_text == "Nine days."
    for text in ("Count days.", "Not that.", "How long\nup?", "Result of uptime: 9"):
        assert text in client.model.prompts[0]


def test_the_choice_of_tools_is_kept(connect, respond):
    client = connect(["No.", BOTH, BOTH, '[tide(port="Cork")]', BOTH, "Hello.", BOTH, "Hi."])
    tide = {"type": "function", "name": "tide"}

    def names(choice, **fields):
        response = respond(client, tools=[LOOK, TIDE], tool_choice=choice, **fields)
        return [name for name, _ in called(response)]

    assert names("required", parallel_tool_calls=False) == ["look"]
    assert names(tide) == ["tide"]
    assert names({"type": "allowed_tools", "mode": "auto", "tools": [tide]}) == names("none") == []


def test_structured_output_and_arguments_are_parsed_by_the_client(connect):
    class Port(BaseModel):
        name: str
        note: str | None

    port = Port(name="Łódź", note=None)
    client = connect(['[Port(name="Łódź")]', '{"name": 1}', *[port.model_dump_json()] * 2])
    asked = {"model": "m", "input": "Go"}

    call = client.responses.parse(**asked, tools=[openai.pydantic_function_tool(Port)])
    plain = client.responses.parse(**asked, text_format=Port)
    with client.responses.stream(**asked, text_format=Port) as stream:
        streamed = stream.get_final_response()

    assert call.output[0].parsed_arguments == plain.output_parsed == streamed.output_parsed == port


def test_a_cut_response_is_incomplete_and_all_are_counted(connect, respond):
    client = connect(Capped(["One two three.", '[look(word="a")]', "Found."]))

    cut = respond(client, max_output_tokens=2)
    first = respond(client, tools=[LOOK], previous_response_id=cut.id)
    respond(client, outputs(first, "x"), previous_response_id=first.id)

    assert (cut.output_text, cut.incomplete_details.reason) == ("One two", "max_output_tokens")
    assert (cut.usage.total_tokens, cut.usage.input_tokens_details.cached_tokens) == (12, 3)
    (day,) = client.http.get("/v1/stats").json()["days"]
    assert [day[key] for key in ("requests", "tokens_in", "tokens_out", "tool_calls")] == [
        2,
        30,
        4,
        1,
    ]


def test_only_truncation_leaves_out_what_does_not_fit(connect, respond):
    def model(prompt):
        if "Long ago" in prompt:
            raise BackendError("E_CONTEXT_OVERFLOW", "the prompt is too long.")
        return "Hello."

    client = connect(model)
    items = [user("Long ago"), {"role": "assistant", "content": "Yes."}, user()]

    assert respond(client, items, truncation="auto").output_text == "Hello."
    with pytest.raises(openai.BadRequestError) as caught:
        respond(client, items)
    assert caught.value.code == "context_length_exceeded"


def test_what_cannot_be_honoured_is_refused_by_its_field(connect):
    client, (call, result) = connect([]), looked_up("x")
    cases = [
        ("tools[1].type", {"tools": [LOOK, {"type": "web_search"}]}),
        ("tools[0].name", {"tools": [openai_support.LOOK]}),
        ("tools[0].parameters", {"tools": [LOOK | {"parameters": 1}]}),
        ("tool_choice", {"tool_choice": {"type": "file_search"}}),
        ("tool_choice", {"tool_choice": {"type": "function", "name": "add"}}),
        ("tool_choice", {"tool_choice": "always"}),
        ("text.format", {"text": {"format": {"type": "grammar"}}}),
        ("text.format", {"text": {"format": {"type": "json_schema"}}}),
        ("background", {"background": True}),
        ("conversation", {"conversation": "conv_1"}),
        ("prompt", {"prompt": {"id": "pmpt_1"}}),
        ("top_logprobs", {"top_logprobs": 2}),
        ("include", {"include": ["message.output_text.logprobs"]}),
        ("max_output_tokens", {"max_output_tokens": 0}),
        ("previous_response_id", {"previous_response_id": "resp_\0"}),
        ("input", {"input": " "}),
        ("input", {"input": 1}),
        ("input", {"input": [user(), call]}),
        ("input", {"input": [user(), result]}),
        ("input[0].role", {"input": [{"role": "tool", "content": "x"}]}),
        ("input[0].content", {"input": [{"role": "user"}]}),
        ("input[0].content[0].type", {"input": [user([{"type": "input_image"}])]}),
        ("input[1].type", {"input": [user(), {"type": "web_search_call"}]}),
        ("input[1].arguments", {"input": [user(), call | {"arguments": "["}, result]}),
        ("input[2].call_id", {"input": [user(), call, result | {"call_id": None}]}),
    ]

    for param, fields in cases:
        with pytest.raises(openai.BadRequestError) as caught:
            client.responses.create(**{"model": "m", "input": "Go", "stream": True} | fields)
        assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")
    for items in ([user()] * 2049, [{"id": f"msg_{n:032}0"} for n in range(2049)]):
        assert client.http.post("/v1/responses", json={"input": items}).status_code == 413
    assert client.model.prompts == []


def test_a_failure_raises_before_a_stream_or_within_it_and_stores_nothing(connect, respond):
    class Breaking(ScriptedBackend):
        def generate(self, request):
            yield from list(super().generate(request))[:-1]
            down("")

    client, events = connect(Breaking(["One two three"])), []

    with pytest.raises(openai.AuthenticationError):
        respond(client.copy(api_key="wrong", default_headers={"X-API-Key": "wrong"}))
    with pytest.raises(openai.InternalServerError, match="nobody is there"):
        respond(connect(down))
    with pytest.raises(openai.APIError, match="nobody is there"):
        events += client.responses.create(model="m", input="Go", stream=True)
    assert events[-1].type == "response.output_text.delta"
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(events[0].response.id)


def test_a_client_that_leaves_stops_the_model(connect):
    client = connect(Talker(["..."]))

    with client.responses.create(model="m", input="Go", stream=True) as stream:
        assert next(stream).type == "response.created"
        until(lambda: client.model.talking)

    until(lambda: not client.model.talking)


def test_a_response_is_read_continued_and_deleted_by_any_daemon(connect, database_url):
    client, other = (connect(lambda _: "Hello.", database_url) for _ in range(2))
    create = client.responses.create
    first = create(model="m", input=[user(word) for word in "a\0c"], metadata={"k": "v"})
    second = create(model="m", input="Second", previous_response_id=first.id)
    create(model="m", input="A branch", previous_response_id=first.id)
    unstored = other.responses.create(
        model="m", input="Go", previous_response_id=second.id, store=False
    )

    def listed(**query):
        items = other.responses.input_items.list(first.id, **query)
        return "".join(item.content[0].text for item in items)

    assert other.responses.retrieve(first.id) == first and first.metadata == {"k": "v"}
    assert (listed(), listed(order="asc", limit=2)) == ("c\0a", "a\0c")
    assert "Second" in other.model.prompts[0] and "A branch" not in other.model.prompts[0]
    other.responses.delete(first.id)
    assert client.responses.retrieve(second.id) == second
    for gone in (first, unstored):
        for use in (
            client.responses.retrieve,
            client.responses.delete,
            client.responses.input_items.list,
        ):
            with pytest.raises(openai.NotFoundError):
                use(gone.id)
        with pytest.raises(openai.NotFoundError, match="send the item itself"):
            create(model="m", input=[user(), {"id": gone.output[0].id}, user()])
    with pytest.raises(openai.BadRequestError, match=first.id) as caught:
        create(model="m", input="Go", previous_response_id=second.id)
    assert caught.value.code == "previous_response_not_found"


def test_deleted_and_unstored_text_is_not_on_disk(connect, tmp_path):
    client = connect(["Reply-one.", "Two.", "Three.", "Four."], tmp_path / "chats.db")
    create = client.responses.create
    first = create(model="m", input="Request-one", instructions="Rule-one")
    create(model="m", input="Go", previous_response_id=first.id)
    create(model="m", input=[user(), {"id": first.output[0].id}, user()])
    create(model="m", input="Unstored", store=False)
    texts = [b"Request-one", b"Rule-one", b"Reply-one"]
    assert all(text in on_disk(tmp_path) for text in texts)

    client.responses.delete(first.id)

    assert not any(text in on_disk(tmp_path) for text in [*texts, b"Unstored"])


def test_a_conversation_is_kept_for_30_days_after_its_last_response(database_url):
    with Database(database_url) as database:
        store = Responses(database)
        for name, root, days in [("new", "new", 0), ("a", "a", 40), ("b", "a", 29), ("c", "c", 31)]:
            store.add(StoredResponse(name, None, root, time.time() - days * 86400, [], {}))

        assert [name for name in "abc" if Responses(database).get(name)] == ["a", "b"]


def test_a_response_that_cannot_be_stored_is_not_acknowledged(connect, respond, monkeypatch):
    def fail(*_, **__):
        raise StorageError("the disk is full.")

    client = connect(lambda _: "Hello.")
    monkeypatch.setattr(client.daemon.database, "write", fail)

    with pytest.raises(openai.APIError, match="the disk is full"):
        respond(client)
    assert respond(client, store=False).output_text == "Hello."


def test_replies_are_as_the_document_and_the_client_say(connect):
    http = connect([BOTH]).http
    api = schemathesis.openapi.from_dict(http.get("/openapi.json").json())

    def check(method, path, name="", body=None):
        response = http.request(method, path.format(response_id=name), json=body)
        assert response.status_code == 200
        api[path][method].validate_response(response)
        return response.json()

    items = [user(), *looked_up("x"), {"role": "assistant", "content": "Yes."}, user()]
    name = check("POST", "/v1/responses", body={"input": items, "tools": [LOOK, TIDE]})["id"]
    check("GET", "/v1/responses/{response_id}", name)
    page = check("GET", "/v1/responses/{response_id}/input_items", name)
    assert len(ResponseItemList.model_validate(page).data) == 5
    assert check("DELETE", "/v1/responses/{response_id}", name)["deleted"] is True


@pytest.mark.parametrize("guard", [VETO, MASK])
@pytest.mark.parametrize("last", [[user()], [user(PRIVATE), user(), *looked_up(PRIVATE)]])
def test_stopped_text_reaches_neither_the_model_nor_the_disk(connect, tmp_path, guard, last):
    guards = dict.fromkeys(("input_orbitals", "result_orbitals", "output_orbitals"), guard)
    client = connect(lambda _: f"It is {PRIVATE}.", tmp_path / "chats.db", **guards)
    said = [{"role": role, "content": PRIVATE} for role in ("system", "user", "assistant")]
    items = [*said, *looked_up(PRIVATE), *last]

    first = client.responses.create(model="m", input=items, instructions=PRIVATE)
    client.responses.create(model="m", input="Go", previous_response_id=first.id)

    stand_in = "masked" if guard is MASK else DEFAULT_BLOCKED_PLACEHOLDER
    assert stand_in in client.model.prompts[-1] and stand_in.encode() in on_disk(tmp_path)
    assert PRIVATE not in "".join(client.model.prompts) + first.to_json()
    assert PRIVATE.encode() not in on_disk(tmp_path)


def test_a_guards_words_are_told_from_an_answer(connect, respond):
    client = connect([json.dumps({"a": PRIVATE})], input_orbitals=VETO, output_orbitals=VETO)

    blocked, refused = respond(client, PRIVATE), respond(client, text=JSON)

    assert blocked.output_text == refused.output[0].content[0].refusal == DEFAULT_REFUSAL
    assert blocked.incomplete_details.reason == "content_filter"
    assert blocked.tercel["status"] == refused.tercel["status"] == "blocked"


def test_a_call_that_needs_approval_is_not_returned(connect, respond):
    response = respond(connect([BOTH], call_orbitals=[ask("look")]), tools=[LOOK, TIDE])

    assert called(response) == [("tide", {"port": "Cork"})]
    assert "a person's approval" in response.output_text


def test_what_is_stored_is_rewritten_only_once(connect):
    def stamp(name):
        return [orbital(lambda ctx: Verdict.rewrite(f"{name}:{ctx.message}"), name=name)]

    script = ['[look(word="a")]', '[look(word="b")]', "Found.", "Yes."]
    client = connect(script, input_orbitals=stamp("in"), result_orbitals=stamp("res"))
    response = client.responses.create(model="m", input="Go", tools=[LOOK])

    for texts in (["one"], ["two"], []):
        items, previous = outputs(response, *texts) or "More", response.id
        response = client.responses.create(
            model="m", input=items, tools=[LOOK], previous_response_id=previous
        )

    assert all(text in client.model.prompts[-1] for text in ("in:Go", "res:one", "res:two"))
    assert not any(text in "".join(client.model.prompts) for text in ("in:in", "res:res", "in:Fo"))


def test_a_reply_that_is_referred_to_is_known_after_a_restart(connect, tmp_path):
    limit = {"input_orbitals": [MessageLengthOrbital(max_words=2)]}
    client, other = (connect(["One two three."], tmp_path / "a.db", **limit) for _ in range(2))
    first = client.responses.create(model="m", input="Go")

    other.responses.create(model="m", input=[user(), {"id": first.output[0].id}, user()])

    assert "One two three." in other.model.prompts[0]


def test_a_budget_counts_the_calls_of_stored_responses(connect, respond):
    script = [f'[look(word="{word}")]' for word in "abc"]
    client = connect(script, call_orbitals=[CallBudgetOrbital(per_turn=2)])
    last = respond(client, tools=[LOOK])

    for _ in range(2):
        last = respond(client, outputs(last, "x"), tools=[LOOK], previous_response_id=last.id)

    assert (called(last), last.tercel["status"]) == ([], "blocked")


def test_a_stored_result_stays_untrusted(connect, respond):
    @tool(untrusted=True)
    def look(word: str) -> str:
        """Look a word up."""

    client = connect(["Found.", '[tide(port="Cork")]'], tools=[look])
    first = respond(client, [user(), *looked_up("x")])

    second = respond(client, tools=[TIDE], previous_response_id=first.id)

    assert called(second) == [] and "untrusted" in second.output_text
