"""What a session holds, however its turns end."""

import os
import sqlite3
from contextlib import closing

import pytest

from tercel import BackendError, guards, tool
from tercel.client import HawkClient, MemoryConfig, RemoteAgent
from tests.daemon.support import (
    KEY,
    ONCE,
    SEND,
    Talker,
    chat,
    down,
    messages,
    new_session,
    post,
    refusal,
    until,
)


@pytest.fixture
def crash(tmp_path):
    """Copy the database as a kill would leave it now, once the holds have lapsed."""

    def crash():
        with (
            closing(sqlite3.connect(tmp_path / "data/tercel.db")) as live,
            closing(sqlite3.connect(crash.left, isolation_level=None)) as left,
        ):
            live.backup(left)
            left.execute("UPDATE tercel_sessions SET held_until = 1")

    crash.left = tmp_path / "left.db"
    return crash


@pytest.fixture
def killed_in_the_call(serve, crash, mailbox):
    """A daemon that is restarted after a kill during `send`, and the session of that turn."""

    def kill(*replies, approved=False):
        def send(text: str) -> str:
            """Send a message."""
            crash()
            return "sent"

        client = serve([SEND, "Sent."], tools=[send])
        reply = chat(client, headers=ONCE, **{"autonomy": "supervised"} if approved else {})
        if approved:
            answer(client, reply["approval_id"])
        return serve(replies, database=crash.left), reply

    return kill


def answer(client, approval_id, approved=True):
    return client.post(f"/v1/approvals/{approval_id}", json={"approved": approved})


def error_codes(client, session_id):
    calls = [call for one in messages(client, session_id) for call in one.get("calls", ())]
    return [call["error"] and call["error"]["code"] for call in calls]


@pytest.mark.parametrize("approved", [True, False], ids=["approved", "unasked"])
@pytest.mark.parametrize("again", [True, False])
def test_after_a_kill_a_call_may_have_run_and_only_a_person_repeats_it(
    killed_in_the_call, mailbox, approved, again
):
    client, first = killed_in_the_call("Done.", approved=approved)
    session_id = first["session_id"]

    assert error_codes(client, session_id) == ["E_INTERRUPTED"]
    assert messages(client, session_id)[-1]["status"] == "interrupted"
    if approved:
        assert refusal(answer(client, first["approval_id"])) == (404, "approval_not_found")
    else:
        assert refusal(post(client, ONCE)) == (409, "idempotency_incomplete")
    (question,) = client.get("/v1/approvals").json()
    assert "may have had its effect" in question["calls"][0]["reason"]

    assert answer(client, question["id"], again).json()["response"] == "Done."
    assert mailbox.sent == ["a"] * again
    assert error_codes(client, session_id) == ["E_INTERRUPTED", *[None] * again]


def test_a_new_prompt_does_not_repeat_such_a_call_unasked(killed_in_the_call, mailbox):
    client, first = killed_in_the_call(SEND)

    reply = chat(client, "What happened?", session_id=first["session_id"])

    assert (reply["status"], mailbox.sent) == ("approval", [])


def test_a_repeat_goes_on_after_the_calls_that_had_finished(serve, crash, mailbox):
    chat(serve(lambda _: crash() or "Sent." if mailbox.sent else SEND), headers=ONCE)
    client = serve(["It is sent."], database=crash.left)

    reply = chat(client, headers=ONCE)

    assert (reply["response"], reply["calls"][0]["result"]) == ("It is sent.", "sent")
    assert (chat(client, headers=ONCE), mailbox.sent) == (reply, ["a"])
    assert error_codes(client, reply["session_id"]) == [None]
    assert client.model.prompts[0].count("User: Go") == 1


def test_a_repeat_starts_anew_if_no_effect_had_started(serve, crash, mailbox):
    first = chat(serve(lambda _: crash() or "Hi."), headers=ONCE)
    client = serve([SEND, "Sent."], database=crash.left)
    assert messages(client, first["session_id"])[0]["content"] == "Go"

    reply = chat(client, headers=ONCE)

    assert (reply["session_id"], mailbox.sent) == (first["session_id"], ["a"])


def test_the_disk_is_synced_before_an_effect_and_before_each_acknowledgement(serve, monkeypatch):
    def pay() -> str:
        """Pay."""
        steps.append("pay")
        return "paid"

    client, steps, fsync = serve(["[pay()]", "Paid."], tools=[pay]), [], os.fsync
    memory = client.app.state.daemon.memory
    monkeypatch.setattr(memory._vectors, "add", lambda *_: None)
    monkeypatch.setattr("os.fsync", lambda file: steps.append("sync") or fsync(file))

    chat(client)
    assert steps == ["sync", "pay", "sync", "sync"]
    node = client.post("/v1/memory/remember", json={"content": "Bay 7"}).json()
    assert len(steps) == 5
    client.delete(f"/v1/memory/forget/{node['id']}")
    assert len(steps) == 6


def test_a_stopped_turn_keeps_its_prompt_and_withdraws_the_approval(serve, pool):
    client = serve(Talker([SEND, "..."]))
    session_id = chat(client, autonomy="supervised")["session_id"]
    running = pool.submit(post, client, prompt="Wait", session_id=session_id)
    until(lambda: client.model.talking)
    assert client.get(f"/v1/sessions/{session_id}").json()["running"]
    assert messages(client, session_id)[-2]["content"] == "Wait"

    client.post("/v1/cancel", json={"session_id": session_id})

    assert refusal(running.result()) == (409, "cancelled")
    prompt, ending = messages(client, session_id)[-2:]
    assert (prompt["content"], ending["status"]) == ("Wait", "cancelled")
    assert client.get("/v1/approvals").json() == []
    assert not client.get(f"/v1/sessions/{session_id}").json()["running"]


def test_a_turn_that_fails_before_any_call_is_undone(serve):
    client = serve(down)

    assert post(client).status_code == 503
    assert client.get("/v1/sessions").json() == []


def test_a_pause_holds_its_own_turn_and_reads_the_history_anew(serve):
    client = serve(["Noted.", SEND, "Sent."])
    session_id = chat(client, "My name is Ilse")["session_id"]
    paused = chat(client, session_id=session_id, autonomy="supervised")
    pause = client.app.state.daemon.sessions.find_pause("approval", [paused["approval_id"]])

    answer(client, pause.id)

    assert "Ilse" not in str(pause) and client.model.prompts[-1].count("Ilse") == 1


@pytest.mark.parametrize(("turns", "megabytes"), [(5, 1), (1, 3)])
def test_a_history_with_large_results_stays_readable_and_out_of_turns(
    serve, turns, megabytes, monkeypatch
):
    monkeypatch.setattr("tercel.daemon.hawk._sessions._MAX_MESSAGE_CHARS", 5 << 20)

    @tool(side_effects=False)
    def dump() -> str:
        """Dump it all."""
        return "x" * (megabytes << 20)

    http = serve(lambda _: "[dump()]", tools=[dump], max_steps=1, live=True)
    session_id = new_session(http)
    for _ in range(turns):
        chat(http, session_id=session_id)

    with HawkClient(str(http.base_url), KEY, max_reply_bytes=5 << 20) as client:
        history = RemoteAgent(client, memory=MemoryConfig(session_id=session_id)).history()

    assert len(history) == 4 * turns
    assert all(len(one.content) >= 1 << 20 <= len(one.calls[0].result) for one in history[3::4])
    read, _ = http.app.state.daemon.sessions.history(session_id, 0, 4 * turns)
    assert len(str(read)) < 10_000 * turns


def test_a_prompt_that_cannot_fit_is_not_tried_with_each_half_of_the_history(serve):
    def model(prompt):
        if len(prompt) > 30_000:
            raise BackendError("E_CONTEXT_OVERFLOW", "the prompt does not fit.")
        return "Hi."

    client = serve(model)
    session_id = new_session(client)
    for _ in range(16):
        chat(client, session_id=session_id)

    refused = post(client, prompt="word " * 20_000, session_id=session_id)

    assert (refusal(refused), len(client.model.prompts)) == ((400, "E_CONTEXT_OVERFLOW"), 16 + 2)
    assert chat(client, session_id=session_id)["trimmed"] == 0


def test_a_prompt_past_the_context_window_is_refused_before_it_waits(serve, pool):
    class Small(Talker):
        context_tokens = 100

        def count_tokens(self, text):
            return len(text.split())

    client = serve(Small(["..."]), options={"concurrency": 1})
    running = pool.submit(post, client)
    until(lambda: client.model.talking)

    assert refusal(post(client, prompt="word " * 101)) == (400, "E_CONTEXT_OVERFLOW")
    client.model.let_go.set()
    assert running.result().status_code == 200


def test_sessions_are_found_by_name_or_message(serve, database_url):
    client = serve(lambda _: "Noted.", database=database_url)
    cafe, rate = (chat(client, text)["session_id"] for text in ("Hello", 'A 5% "rate"'))
    chat(client, "The CAFE\u0301 is shut", session_id=cafe)
    client.patch(f"/v1/sessions/{cafe}", json={"name": "Ünïcode"})

    def found(text):
        return [one["id"] for one in client.get("/v1/sessions", params={"q": text}).json()]

    assert found("café") == found("üNÏ") == [cafe]
    assert found("%") == found('"RATE"') == [rate]
    assert found("_") == found("content") == found("\0") == []
    assert found("noted") == found("") == [cafe, rate]


@pytest.mark.parametrize(
    ("said", "sought"),
    [
        ("İZMİR", "İZMİR"),
        ("ΚΟΣΜΟΣ", "ΚΟΣ"),
        ("STRASSE", "Straße"),
        ("café", "CAFE\u0301"),
        ("Straße", "STRASSE"),
        ("ﬁle", "file"),
    ],
)
def test_a_search_finds_letters_whose_case_is_irregular(serve, said, sought):
    client = serve([said])
    session_id = chat(client)["session_id"]

    found = client.get("/v1/sessions", params={"q": sought}).json()

    assert [one["id"] for one in found] == [session_id]


def test_a_supervised_session_asks_whatever_the_request_says(serve, mailbox):
    client = serve(lambda _: SEND, max_steps=1)
    path = f"/v1/sessions/{(session_id := new_session(client))}"

    assert client.patch(path, json={"autonomy": "supervised"}).json()["autonomy"] == "supervised"
    assert chat(client, session_id=session_id, autonomy="full")["status"] == "approval"
    client.patch(path, json={"autonomy": ""})
    assert (chat(client, session_id=session_id)["status"], mailbox.sent) == ("tool", ["a"])
    assert refusal(client.patch("/v1/sessions/gone", json={})) == (404, "not_found")


def test_usage_counts_prompts_and_the_calls_that_ran(serve):
    client = serve(lambda _: SEND, max_steps=1, call_orbitals=[guards.ask()])
    for approved in (True, False):
        answer(client, chat(client, "word " * 50)["approval_id"], approved)

    (today,) = client.get("/v1/stats").json()["days"]

    assert (today["requests"], today["tool_calls"]) == (2, 1)
    assert client.get("/v1/sessions").json()[0]["name"].endswith("word…")
