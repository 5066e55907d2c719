import asyncio
import re
from dataclasses import replace
from datetime import datetime

import httpx2
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from starlette.testclient import TestClient

from tercel import Agent, Atom, BackendError, Injected, TercelConfigError, Verdict, orbital, tool
from tercel.agent._agent import NativeConnector
from tercel.daemon import create_app
from tercel.testing import ScriptedBackend
from tercel.wire.hawk import duration
from tests.daemon.support import AUTH, KEY, LOOK, add, chat, down, messages, refusal

ADD = "[add(a=1, b=2)]"


class Narrow(ScriptedBackend):
    """Refuses a prompt in which "filler" stands too often, and cuts its reply just before that."""

    def generate(self, request):
        count = self.render(request.messages).count("filler")
        if count > 12:
            raise BackendError("E_CONTEXT_OVERFLOW", "the prompt is too long.")
        for chunk in super().generate(request):
            yield replace(chunk, finish="length") if chunk.finish and count == 12 else chunk


def test_a_turn_is_answered_and_stored(serve, database_url, tmp_path):
    client = serve([ADD, "Three.", "Welcome."], database=database_url)

    body = {"prompt": "One  plus\ntwo?", "cwd": str(tmp_path), "agent": "sums"}
    response = client.post("/v1/chat", json=body)

    reply, session_id = response.json(), response.headers["X-Hawk-Session-ID"]
    assert re.fullmatch(r"daemon-[0-9a-f]{32}", session_id)
    assert (reply["session_id"], reply["response"], reply["status"]) == (
        session_id,
        "Three.",
        "final",
    )
    assert (reply["turns_taken"], reply["tokens_out"], reply["finish_reason"]) == (2, 3, "stop")
    (call,) = reply["calls"]
    assert (call["name"], call["result"], call["error"]) == ("add", 3, None)
    _, asked, result, last = messages(client, session_id)
    assert asked["tool_use"] == [{"id": call["id"], "name": "add", "arguments": {"a": 1, "b": 2}}]
    answer = {"tool_use_id": call["id"], "content": "3", "is_error": False}
    assert result["tool_results"] == result["tool_result"] == [answer]
    assert (last["content"], last["status"], last["calls"]) == ("Three.", "final", [call])

    chat(client, "Thanks", session_id=session_id)
    assert "Three." in client.model.prompts[-1]
    session = client.get(f"/v1/sessions/{session_id}").json()
    assert (session["name"], session["cwd"], session["agent"]) == (
        "One plus two?",
        str(tmp_path),
        "sums",
    )
    assert (session["message_count"], session["tool_calls"], session["model"]) == (6, 1, "scripted")
    assert datetime.fromisoformat(session["updated_at"]).tzinfo
    stats = client.get("/v1/stats?days=soon").json()
    assert [stats[f"total_{name}"] for name in ("sessions", "messages", "tool_calls")] == [1, 6, 1]
    assert stats["models"] == [{"model": "scripted", "requests": 2, "cost_usd": 0}]
    assert sum(day["tokens_out"] for day in stats["days"]) == 4


def test_nul_is_kept_and_a_lone_surrogate_is_repaired(serve, database_url):
    client = serve(["a\0b \udc80"], database=database_url)

    reply = client.post("/v1/chat", content=rb'{"prompt": "x\u0000y \ud800 \ud83e\udd85"}').json()

    texts = [message["content"] for message in messages(client, reply["session_id"])]
    assert texts == ["x\0y \ufffd 🦅", "a\0b \ufffd"]
    assert client.get("/v1/sessions").json()[0]["name"] == texts[0]
    assert refusal(client.get("/v1/sessions/%00")) == (404, "not_found")


def test_sessions_are_made_listed_paged_and_deleted(serve):
    client = serve(["Hi."])
    made = [client.post("/v1/sessions", json={"name": name}).json()["id"] for name in "abc"]
    chat(client, session_id=made[0])

    assert [one["name"] for one in client.get("/v1/sessions").json()] == ["a", "c", "b"]
    page = client.get("/v1/sessions?offset=1&limit=1").json()
    assert (page["data"][0]["id"], page["total"], page["has_more"]) == (made[2], 3, True)
    page = client.get(f"/v1/sessions/{made[0]}/messages?offset=-1&limit=many").json()
    assert (page["offset"], page["limit"], page["total"], page["has_more"]) == (0, 50, 2, False)
    assert client.get(f"/v1/sessions?offset={10**30}&limit={10**30}").json()["limit"] == 10_000
    assert client.delete(f"/v1/sessions/{made[0]}").status_code == 204
    assert refusal(client.delete(f"/v1/sessions/{made[0]}")) == (404, "not_found")
    assert refusal(client.delete("/v1/sessions/a b")) == (400, "invalid_id")
    assert client.post("/v1/sessions").status_code == 200


def test_bad_requests_name_their_fault(serve):
    client = serve()
    cases = [
        ({}, 400, '"prompt" is empty'),
        ({"prompt": 5}, 400, '"prompt" is not valid'),
        ({"prompt": "x", "max_turns": "some"}, 400, "max_turns"),
        ({"prompt": "x", "session_id": ".."}, 400, "invalid_session_id"),
        ({"prompt": "x", "session_id": "gone"}, 404, "session_not_found"),
        ({"prompt": "x", "cwd": "/no/such\0"}, 400, "invalid_cwd"),
        ({"prompt": "x", "tool_choice": "fly"}, 400, "fly"),
        ({"prompt": "x", "tools": [LOOK, LOOK]}, 400, "E_TOOL_DEFINITION"),
        ({"prompt": "x", "messages": [{"role": "king"}]}, 400, "king"),
        ({"prompt": "x" * 2**20}, 413, "E_LIMIT"),
    ]
    for body, status, words in cases:
        response = client.post("/v1/chat", json=body)
        assert (
            response.status_code,
            words in response.json()["code"] + response.json()["error"],
        ) == (status, True)
    for body in (b"{", b"[]", b'{"top_p": NaN}', b'{"prompt": "\xff"}'):
        assert refusal(client.post("/v1/chat", content=body)) == (400, "invalid_json")
    for body in (b"[" * 100_000, iter([b" " * 2**19] * 3)):
        assert refusal(client.post("/v1/chat", content=body)) == (413, "E_LIMIT")
    assert (client.model.prompts, client.get("/v1/sessions").json()) == ([], [])


def test_all_that_the_sdks_send_is_accepted_and_loads_nothing(serve):
    client = serve(["Hi."])
    fields = {"model": "hf:someone/else", "autonomy": 3, "temperature": 0.7, "top_p": None}
    fields |= {"tools": [], "tool_results": [], "messages": [], "session_id": "", "novel": 1}

    reply = chat(client, headers={"Content-Type": "text/plain"}, system_prompt="Rhyme.", **fields)

    assert "Rhyme." in client.model.prompts[0]
    assert client.get(f"/v1/sessions/{reply['session_id']}").json()["model"] == "scripted"


def test_max_turns_lowers_the_steps_and_cannot_raise_them(serve):
    assert chat(serve([ADD]), max_turns=1)["response"] == "3"
    client = serve([ADD, "Fine."], max_steps=1)
    reply = chat(client, max_turns=9)

    last = messages(client, reply["session_id"])[-1]
    assert (last["role"], last["content"], last["status"]) == ("assistant", "3", "tool")
    chat(client, session_id=reply["session_id"])
    assert "assistant: 3" not in client.model.prompts[-1]


def test_tool_choice_and_parallel_calls_steer_the_turn(serve):
    client = serve(["[add(a=1, b=2), add(a=3, b=4)]", "Three.", "No calls."])

    reply = chat(client, tool_choice="add", parallel_tool_calls=False)
    chat(client, tool_choice="none")

    assert [call["result"] for call in reply["calls"]] == [3]
    assert ["send(" in prompt for prompt in client.model.prompts] == [False, True, False]


def test_a_models_fault_is_a_5xx_and_leaves_no_turn(serve):
    client = serve(down)

    response = client.post("/v1/chat", json={"prompt": "Hi"})

    assert refusal(response) == (503, "E_BACKEND_UNREACHABLE")
    assert response.json()["details"] == "start it."
    assert "X-Hawk-Session-ID" not in response.headers
    assert client.get("/v1/sessions").json() == []
    assert refusal(serve(["", ""]).post("/v1/chat", json={"prompt": "Hi"})) == (
        502,
        "E_RETRY_EXHAUSTED",
    )


def test_a_turn_whose_tool_ran_is_stored_although_the_model_failed(serve):
    client = serve(['[send(text="hi")]'])

    response = client.post("/v1/chat", json={"prompt": "Send hi"})

    assert refusal(response) == (502, "E_BACKEND_PROTOCOL")
    last = messages(client, response.headers["X-Hawk-Session-ID"])[-1]
    assert (last["status"], last["calls"][0]["result"]) == ("error", "sent")


def test_a_failed_tool_is_a_200(serve):
    def crash() -> str:
        """Fail."""
        raise OSError("no disk")

    client = serve(["[crash()]"], tools=[crash], max_steps=1)
    reply = chat(client)

    assert (reply["status"], reply["calls"][0]["error"]["code"]) == ("error", "E_TOOL_EXCEPTION")
    assert "no disk" in reply["response"]
    assert messages(client, reply["session_id"])[2]["tool_results"][0]["is_error"]


def test_a_long_session_is_trimmed_for_the_model_but_not_for_the_guards(serve, mailbox):
    seen = []

    @orbital
    def count(ctx):
        seen.append(len(ctx.history))
        return Verdict.allow()

    @tool(untrusted=True, side_effects=False)
    def fetch() -> str:
        """Read a page."""
        return "foreign words"

    model = Narrow(["[fetch()]", "Read.", *["Yes."] * 5, '[send(text="x")]'])
    client = serve(model, tools=[fetch, mailbox.send], input_orbitals=[count])
    session_id = chat(client, "Fetch it")["session_id"]

    replies = [chat(client, "filler " * 5, session_id=session_id) for _ in range(5)]
    last = chat(client, "Send x", session_id=session_id)

    assert [reply["trimmed"] for reply in replies] == [0, 0, 6, 8, 10]
    assert seen == [0, 2, 4, 6, 8, 10, 12]
    assert "foreign" not in model.prompts[-1]
    assert "send(" in model.prompts[-1] and "Send x" in model.prompts[-1]
    assert (last["status"], last["trimmed"], mailbox.sent) == ("approval", 10, [])
    response = client.post("/v1/chat", json={"prompt": "filler " * 13, "session_id": session_id})
    assert refusal(response) == (400, "E_CONTEXT_OVERFLOW")


def test_a_history_that_leaves_no_room_for_the_answer_is_trimmed(serve):
    client = serve(Narrow(["Yes.", "It is", "It is so."]), tools=[])
    session_id = chat(client, "filler " * 6)["session_id"]

    reply = chat(client, "filler " * 6, session_id=session_id)

    assert (reply["response"], reply["trimmed"]) == ("It is so.", 2)


def test_a_dry_run_decides_and_neither_runs_nor_stores(serve, mailbox):
    rude = orbital(lambda ctx: Verdict.block() if "rude" in ctx.message else Verdict.allow())
    model = ['[send(text="x")]', '[look(word="owl")]', "How rude."]
    client = serve(model, input_orbitals=[rude], output_orbitals=[rude])
    history = [{"role": "user", "content": "I like owls"}, {"role": "assistant", "content": "Oh."}]

    own = chat(client, dry_run=True)
    theirs = chat(client, dry_run=True, tools=[LOOK], messages=history)

    assert (own["status"], own["tool_calls"][0]["arguments"]) == ("tool", {"text": "x"})
    assert theirs["tool_calls"][0]["name"] == "look"
    assert "I like owls" in client.model.prompts[1] and "send(" not in client.model.prompts[1]
    assert [chat(client, text, dry_run=True)["status"] for text in ("rude", "Hi")] == [
        "blocked"
    ] * 2
    assert (mailbox.sent, client.get("/v1/stats").json()["active_days"]) == ([], 0)


def test_an_atom_is_served_and_its_spans_join_the_callers_trace():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    connector = NativeConnector(ScriptedBackend(["Hi.", "Hi."]))
    atom = Atom(name="a", instructions="", connector=connector, tracer_provider=provider)
    client = TestClient(create_app(atom, api_key=KEY), headers=AUTH)

    chat(client, headers={"traceparent": f"00-{7:032x}-{9:016x}-01"})
    chat(client, headers={"traceparent": "nonsense"})

    joined, alone = (span for span in exporter.get_finished_spans() if span.name == "tercel.turn")
    assert (joined.context.trace_id, joined.parent.span_id, alone.parent) == (7, 9, None)


def test_it_works_with_no_lifespan_on_any_loop():
    async def who(user: Injected[str]) -> str:
        """Name the user."""
        return user

    agent = Agent([add, who], model=ScriptedBackend(lambda _: "[who()]"))
    with pytest.raises(TercelConfigError, match="user"):
        create_app(agent)
    app = create_app(agent, keyless=True, database="sqlite://", context={"user": "ann"})

    async def ask():
        transport = httpx2.ASGITransport(app)
        async with httpx2.AsyncClient(transport=transport, base_url="http://test") as client:
            assert (await client.get("/v1/ready")).json()["ready"]
            return (await client.post("/v1/chat", json={"prompt": "Who?"})).json()["response"]

    assert [asyncio.run(ask()), asyncio.run(ask()), chat(TestClient(app))["response"]] == [
        "ann"
    ] * 3


def test_durations_are_written_as_go_writes_them():
    seconds = (0, 0.85, 1.234, 60, 59.9996, 3723)

    assert list(map(duration, seconds)) == ["0s", "850ms", "1.234s", "1m0s", "1m0s", "1h2m3s"]
