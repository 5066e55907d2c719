"""Past a limit, a request is refused before it waits. Below it, work grows only with the job."""

import json
import re
import sys
import threading
from collections import Counter

import pytest
import sqlalchemy as sa

from tercel import guards
from tercel.storage import TurnRecord
from tests.daemon.support import (
    EXTENDED,
    LOOK,
    SEND,
    STREAM,
    Talker,
    chat,
    new_session,
    post,
    until,
)

CHAT, COMPLETIONS = "/v1/chat", "/v1/chat/completions"
HELLO = {"role": "user", "content": "Hello"}


def nested(levels, wrap=lambda inner: {"a": inner}):
    return wrap(nested(levels - 1, wrap)) if levels else {"type": "string"}


def schema(levels):
    return nested(levels, lambda inner: {"type": "object", "properties": {"a": inner}})


def offering(tools):
    functions = [{"type": "function", "function": one} for one in tools]
    return [
        (CHAT, {"prompt": "Go", "tools": tools}),
        (CHAT, {"prompt": "Go", "tools": tools, "dry_run": True}),
        (COMPLETIONS, {"messages": [HELLO], "tools": functions}),
    ]


def recounting(arguments):
    call = {"id": "c", "name": "look", "arguments": arguments}
    hawk = [HELLO, {"role": "assistant", "tool_use": [call]}]
    function = {"name": "look", "arguments": json.dumps(arguments)}
    asked = {"role": "assistant", "tool_calls": [{"id": "c", "function": function}]}
    return [
        (CHAT, {"prompt": "Go", "messages": hawk}),
        (CHAT, {"prompt": "Go", "messages": hawk, "dry_run": True}),
        (COMPLETIONS, {"messages": [HELLO, asked, {"role": "tool", "tool_call_id": "c"}]}),
    ]


def formatted(levels):
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema(levels)}}
    return [(COMPLETIONS, {"messages": [HELLO], "response_format": wanted})]


TOO_MUCH = {
    # The first is no valid tool, so reading it would give another error.
    "tools": offering([{"name": ""}, *({"name": f"t{number}"} for number in range(5000))]),
    "schema": offering([{"name": "deep", "parameters": schema(33)}]) + formatted(33),
    "far deeper schema": offering([{"name": "deep", "parameters": schema(70)}]) + formatted(70),
    "arguments": recounting(nested(32)),
    "far deeper arguments": recounting(nested(300)),
    "results": [(CHAT, {"tool_results": [{"tool_use_id": f"c{n}"} for n in range(17)]})],
}


def assert_over_limit(response):
    body = response.json()
    assert (response.status_code, body.get("code") or body["error"]["code"]) == (413, "E_LIMIT")


@pytest.mark.parametrize("kind", TOO_MUCH)
def test_too_much_is_refused_without_waiting_for_the_model(serve, pool, kind):
    client = serve(Talker(["..."]), options={"concurrency": 1})
    pool.submit(post, client)
    until(lambda: client.model.talking)

    try:
        for path, body in TOO_MUCH[kind]:
            streamed = pool.submit(client.post, path, json=body | {"stream": True}, headers=STREAM)
            assert_over_limit(streamed.result(60))
    finally:
        client.model.let_go.set()


def test_every_route_with_a_body_refuses_one_too_large_or_too_deep(serve):
    client = serve()
    paths = [
        path for path, ways in client.get("/openapi.json").json()["paths"].items() if "post" in ways
    ]
    assert len(paths) >= 8

    for path in paths:
        for body in (b" " * (2**20 + 1), iter([b" " * 2**20, b" "]), b'{"a":' * 100_000):
            assert_over_limit(client.post(re.sub(r"\{.*\}", "a", path), content=body))


def test_what_is_just_within_the_limits_is_taken(serve):
    client = serve(lambda _: "Fine.", tools=[])
    deepest = offering([{"name": "deep", "parameters": schema(31)}]) + recounting(nested(31))

    assert {client.post(path, json=body).status_code for path, body in deepest} == {200}
    assert client.post(CHAT, content=b'{"prompt": "Go"}'.ljust(2**20)).status_code == 200


@pytest.mark.parametrize(("path", "body"), offering([LOOK]))
def test_a_step_of_over_sixteen_calls_is_refused_whole(serve, path, body):
    calls = [f'look(word="w{number}")' for number in range(17)]
    client = serve([f"[{', '.join(calls)}]", f"[{', '.join(calls[:16])}]"])

    assert_over_limit(client.post(path, json=body, headers=EXTENDED))
    assert "w15" in client.post(path, json=body).text


def work_of(client, act):
    """The queries, the rows and their characters, and the Python calls in a job, for one `act`."""
    counts, daemon = Counter(), client.app.state.daemon

    def note_row(_cursor, row):
        if threading.current_thread().name != "tercel-holds":
            counts.update(rows=1, chars=len(repr(row)))
        return row

    def note_query(_connection, cursor, *_):
        counts["queries"] += threading.current_thread().name != "tercel-holds"
        cursor.row_factory = note_row

    def note_call(_frame, event, _argument):
        counts["calls"] += event == "call"

    def profiled(*arguments, run=daemon.jobs._run):
        sys.setprofile(note_call)
        try:
            run(*arguments)
        finally:
            sys.setprofile(None)

    act()  # The first time fills caches.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(daemon.jobs, "_run", profiled)
        sa.event.listen(daemon.database.engine, "before_cursor_execute", note_query)
        act()
        sa.event.remove(daemon.database.engine, "before_cursor_execute", note_query)
    return counts.copy()


def session_of(client, turns):
    said = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi."}]
    store, session_id = client.app.state.daemon.turns, new_session(client)
    record = TurnRecord(messages=said * turns, about={}, model="scripted")
    store.commit(store.begin(session_id, lambda: None), record)
    return session_id


def assert_at_most_tenfold(small, large):
    assert large["queries"] == small["queries"] > 0
    assert small["calls"] > 0
    assert all(large[name] <= 10 * small[name] for name in small), (small, large)


@pytest.mark.parametrize(
    "orbitals", [[], [guards.MessageLengthOrbital(max_words=9)]], ids=["plain", "guarded"]
)
def test_a_turn_costs_no_more_in_a_longer_session(serve, orbitals):
    client = serve(lambda _: "Hi.", input_orbitals=orbitals)
    small, large = (
        work_of(client, lambda one=session_of(client, turns): chat(client, session_id=one))  # noqa: B008
        for turns in (200, 2000)
    )

    assert all(0 < large[name] <= 1.1 * small[name] for name in small), (small, large)


def test_an_orbital_that_counts_turns_is_given_them_all(serve):
    client = serve(lambda _: "Hi.", input_orbitals=[guards.TurnLimitOrbital(max_turns=1001)])
    session_id = session_of(client, 1000)

    replies = [chat(client, session_id=session_id) for _ in range(2)]

    assert [one["response"] == "Hi." for one in replies] == [True, False]
    assert replies[0]["trimmed"] == 2000 - 96


def test_a_longer_message_costs_no_more_than_its_length(serve):
    client = serve(lambda _: "Hi.")

    small, large = (work_of(client, lambda n=n: chat(client, "word " * n)) for n in (1000, 10_000))

    assert_at_most_tenfold(small, large)


def test_other_sessions_add_nothing_to_a_turn_or_a_page(serve):
    client, works = serve(lambda _: "Hi."), []

    def act():
        session_id = chat(client)["session_id"]
        for path in ("sessions?limit=10", f"sessions/{session_id}/messages", "stats"):
            assert client.get(f"/v1/{path}").status_code == 200

    for count in (20, 180):
        for number in range(count):
            client.app.state.daemon.sessions.create(f"{count}-{number}", {})
        works.append(work_of(client, act))

    assert len({(work["queries"], work["rows"]) for work in works}) == 1


def test_the_list_of_approvals_reads_no_conversation(serve):
    client = serve(lambda _: SEND)
    chat(client, session_id=session_of(client, 100), autonomy="supervised")

    work = work_of(client, lambda: client.get("/v1/approvals"))

    assert (work["rows"], work["chars"] < 500) == (1, True)
