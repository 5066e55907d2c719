"""Queueing, cancelling, repeating and sharing, on real sockets where a client has to leave."""

import threading
from contextlib import ExitStack
from functools import partial

import httpx2
import pytest

from tercel import BackendError
from tercel.backends import Backend, Chunk
from tests.daemon.support import (
    EXTENDED,
    ONCE,
    PATIENCE,
    SEND,
    STREAM,
    Talker,
    add,
    chat,
    events,
    messages,
    new_session,
    post,
    refusal,
    until,
)


def gauge(client, name):
    return client.get("/v1/metrics?format=json").json()[f"hawk_daemon_{name}"]


def cancel(client, session_id):
    return client.post("/v1/cancel", json={"session_id": session_id})


def test_past_the_queue_is_a_429_and_reads_still_answer(serve, pool):
    client = serve(Talker(lambda _: "..."), options={"concurrency": 1, "max_queue": 2})
    admitted = [pool.submit(post, client) for _ in range(3)]
    until(lambda: (gauge(client, "chat_queue_used"), gauge(client, "active_sessions")) == (2, 3))

    refused = post(client)

    assert (refusal(refused), refused.headers["Retry-After"]) == ((429, "overloaded"), "1")
    assert until(lambda: client.model.talking) == gauge(client, "chat_concurrency_used") == 1
    assert client.get("/v1/health").json()["active_sessions"] == 3
    assert [one["name"] for one in client.get("/v1/sessions").json()] == ["Go"]
    client.model.let_go.set()
    assert [one.result().status_code for one in admitted] == [200] * 3
    text = client.get("/v1/metrics").text
    assert 'hawk_daemon_requests_total{route="/v1/chat",status="429"} 1.0' in text
    assert 'hawk_daemon_turns_total{status="final"} 3.0' in text


@pytest.mark.parametrize("headers", [STREAM, {}], ids=["stream", "plain"])
def test_a_client_that_leaves_stops_the_model_and_its_tool_is_remembered(
    serve, headers, monkeypatch
):
    monkeypatch.setattr("tercel.daemon._jobs.QUIET_SECONDS", 0.05)
    client = serve(Talker([SEND, "..."]), live=True)

    with client.stream("POST", "/v1/chat", json={"prompt": "Go"}, headers=headers | ONCE) as reply:
        until(lambda: client.model.talking)
    until(lambda: not client.model.talking)

    until(lambda: gauge(client, "active_sessions") == 0)
    last = messages(client, reply.headers["X-Hawk-Session-ID"])[-1]
    assert (last["status"], last["calls"][0]["result"]) == ("cancelled", "sent")
    assert refusal(post(client, ONCE)) == (409, "idempotency_incomplete")


def test_a_client_that_leaves_the_queue_gives_up_its_place(serve, pool):
    client = serve(Talker(["...", "Next."]), live=True, options={"concurrency": 1})
    first = pool.submit(post, client)
    until(lambda: client.model.talking)

    with client.stream("POST", "/v1/chat", json={"prompt": "Gone"}, headers=STREAM):
        assert gauge(client, "chat_queue_used") == 1
    until(lambda: gauge(client, "chat_queue_used") == 0)

    client.model.let_go.set()
    assert (first.result().status_code, chat(client)["response"]) == (200, "Next.")


def test_a_turn_is_cancelled_through_any_daemon(serve, database_url, pool):
    one = serve(Talker(["...", "...", "Fine."]), database=database_url)
    session_id = new_session(one)
    assert refusal(cancel(one, session_id)) == (404, "not_found")

    for canceller in (one, serve(database=database_url)):
        running = pool.submit(post, one, STREAM, session_id=session_id)
        until(lambda: one.model.talking)
        assert cancel(canceller, session_id).json() == {"cancelled": True}
        assert events(running.result().text)[-1][1].startswith("error[cancelled]")

    assert [said["content"] for said in messages(one, session_id)] == ["Go", "Stopped."] * 2
    assert chat(one, "Well?", session_id=session_id)["response"] == "Fine."
    assert "User: Go" not in one.model.prompts[-1]


@pytest.mark.parametrize("finishes", [True, False])
def test_a_tool_under_way_is_on_record_after_a_cancel(serve, mailbox, pool, monkeypatch, finishes):
    monkeypatch.setattr("tercel.daemon._jobs.GRACE_SECONDS", PATIENCE if finishes else 0)
    client = serve(['[send(text="a"), send(text="b")]'])
    session_id = new_session(client)
    mailbox.may_finish.clear()
    running = pool.submit(post, client, session_id=session_id)
    until(lambda: mailbox.sent)

    cancel(client, session_id)
    if finishes:
        mailbox.may_finish.set()

    assert (refusal(running.result()), mailbox.sent) == ((409, "cancelled"), ["a"])
    first, second = (m["content"] for m in messages(client, session_id) if m["role"] == "tool")
    assert first == "sent" if finishes else "may have had its effect" in first
    assert "before this call was made" in second


def test_deleting_a_session_stops_its_turn_and_nothing_comes_back(serve, pool):
    client = serve(Talker([SEND, "..."]))
    session_id = new_session(client)
    running = pool.submit(post, client, session_id=session_id)
    until(lambda: client.model.talking)

    client.delete(f"/v1/sessions/{session_id}")

    assert refusal(running.result()) == (409, "session_lost")
    assert client.get("/v1/sessions").json() == []


def test_a_slow_reply_gets_its_200_early_and_a_late_fault_breaks_it(serve, monkeypatch):
    monkeypatch.setattr("tercel.daemon._jobs.QUIET_SECONDS", 0.02)
    replies, may_answer = iter(["Late."]), threading.Semaphore(0)

    def model(_prompt):
        assert may_answer.acquire(timeout=PATIENCE)
        for reply in replies:
            return reply
        raise BackendError("E_BACKEND_TIMEOUT", "too slow.")

    client = serve(model, live=True)

    def slowly():
        with client.stream("POST", "/v1/chat", json={"prompt": "Go"}) as response:
            may_answer.release()
            assert response.read().startswith(b" ")
            return response.json()["response"]

    assert slowly() == "Late."
    with pytest.raises(httpx2.RemoteProtocolError):
        slowly()
    threading.Timer(0.2, may_answer.release).start()
    assert refusal(post(client, EXTENDED)) == (504, "E_BACKEND_TIMEOUT")


def test_a_session_can_be_used_as_soon_as_its_id_is_sent(serve, pool, monkeypatch):
    monkeypatch.setattr("tercel.daemon._jobs.QUIET_SECONDS", 0.02)
    client = serve(Talker(["...", "Second."]), live=True)

    with client.stream("POST", "/v1/chat", json={"prompt": "Go"}) as first:
        session_id = first.headers["X-Hawk-Session-ID"]
        second = pool.submit(chat, client, session_id=session_id)
        until(lambda: gauge(client, "chat_queue_used") == client.model.talking == 1)
        client.model.let_go.set()
        first.read()

    assert second.result()["response"] == messages(client, session_id)[3]["content"]


def test_two_hundred_streams_are_open_at_once(serve):
    client = serve(Talker(lambda _: "..."), live=True)

    with ExitStack() as stack:
        opening = partial(client.stream, "POST", "/v1/chat", json={"prompt": "Go"}, headers=STREAM)
        streams = [stack.enter_context(opening()) for _ in range(200)]
        client.model.let_go.set()

        assert {events(one.read().decode())[-1][0] for one in streams} == {"done"}
    assert len(client.get("/v1/sessions").json()) == 200


def test_two_daemons_take_the_turns_of_one_session_in_order(serve, database_url, pool):
    def count(prompt):
        return f"Turn {prompt.count('tick')}."

    clients = [serve(count, database=database_url) for _ in range(2)]
    session_id = chat(clients[0], "tick")["session_id"]

    list(pool.map(lambda client: chat(client, "tick", session_id=session_id), clients * 5))

    answers = [one["content"] for one in messages(clients[1], session_id)[1::2]]
    assert answers == [f"Turn {number}." for number in range(1, 12)]


def test_a_key_runs_its_tools_once_across_daemons(serve, database_url, mailbox, pool):
    one, other = (serve([SEND], database=database_url, max_steps=1) for _ in range(2))
    mailbox.may_finish.clear()
    racing = [pool.submit(post, client, ONCE | EXTENDED) for client in (one, other) * 3]
    until(lambda: sum(future.done() for future in racing) == 5)
    mailbox.may_finish.set()

    first, *rest = sorted((future.result() for future in racing), key=lambda r: r.status_code)

    assert {refusal(response) for response in rest} == {(409, "idempotency_in_progress")}
    assert post(other, ONCE).json() == first.json()
    assert events(post(one, ONCE | STREAM).text)[-1] == ("done", first.json())
    assert refusal(post(one, ONCE, prompt="Else")) == (422, "idempotency_mismatch")
    assert (mailbox.sent, len(one.get("/v1/sessions").json())) == (["a"], 1)


def test_a_failure_is_tried_again_only_if_no_tool_ran(serve, mailbox):
    assert post(serve(), ONCE).status_code == 502
    failed = post(serve([SEND]), ONCE)

    again = post(serve([SEND, "Sent."]), ONCE)

    assert (again.status_code, again.json(), mailbox.sent) == (502, failed.json(), ["a"])


def test_the_answer_to_an_approval_can_be_repeated(serve, mailbox):
    client = serve([SEND, "Sent."])
    path = f"/v1/approvals/{chat(client, autonomy='supervised')['approval_id']}"

    first, again = (client.post(path, json={"approved": True}, headers=ONCE) for _ in range(2))

    assert (again.json(), first.json()["response"], mailbox.sent) == (first.json(), "Sent.", ["a"])


def test_ready_tells_of_a_model_that_loads_fails_and_recovers(serve):
    class Slow(Backend):
        loaded, is_up = threading.Event(), False

        def generate(self, request):
            self.loaded.wait(PATIENCE)
            if not self.is_up:
                raise BackendError("E_BACKEND_UNREACHABLE", "nothing at a private address.")
            yield Chunk("Hi", finish="stop")

    client = serve(Slow(), tools=[])

    assert client.get("/v1/ready").status_code == 503
    assert client.get("/v1/ready").json()["reason"] == "the model is loading"
    Slow.loaded.set()
    until(lambda: client.get("/v1/ready").json()["reason"].endswith("E_BACKEND_UNREACHABLE"))
    Slow.is_up = True
    until(lambda: client.get("/v1/ready").status_code == 200)


@pytest.mark.model
def test_a_real_model_is_warmed_calls_a_tool_and_outlasts_its_window(serve):
    from tercel.backends import EmbeddedBackend

    model = EmbeddedBackend("hf:HuggingFaceTB/SmolLM2-135M-Instruct", context=1024, threads=1)
    client = serve(model, max_steps=1, tools=[add], grounding=False)
    until(lambda: client.get("/v1/ready").status_code == 200)
    filler = [{"role": role, "content": "Nice weather. " * 40} for role in ("user", "assistant")]

    reply = chat(client, "Add 19 and 23.", EXTENDED, messages=filler * 3)

    assert (reply["calls"][0]["result"], reply["trimmed"] > 0) == (42, True)


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_session_exists_once_an_early_200_has_named_it(serve, monkeypatch, is_deleted):
    monkeypatch.setattr("tercel.daemon._jobs.QUIET_SECONDS", 0.05)
    client, other = serve(Talker([SEND, "..."]), live=True), serve()

    with client.stream("POST", "/v1/chat", json={"prompt": "Go"}) as reply:
        path = f"/v1/sessions/{reply.headers['X-Hawk-Session-ID']}"
        assert other.get(path).status_code == 200
        until(lambda: client.model.talking)
        if is_deleted:
            assert other.delete(path).status_code == 204
            with pytest.raises(httpx2.RemoteProtocolError):
                reply.read()
        else:
            client.model.let_go.set()
            reply.read()

    assert client.get(path).json().get("message_count") == (None if is_deleted else 4)
