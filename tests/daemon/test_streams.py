import json

from hypothesis import example, given, settings
from hypothesis import strategies as st

from tercel import TextDelta
from tercel.daemon.hawk._chat import HawkFrames
from tests.daemon.support import EXTENDED, LOOK, STREAM, down, events, refusal, said


def stream(client, headers=(), **fields):
    response = client.post(
        "/v1/chat", json={"prompt": "Go", **fields}, headers=STREAM | dict(headers)
    )
    assert response.headers["content-type"] == "text/event-stream"
    assert response.headers["cache-control"] == "no-cache"
    return events(response.text), response


def framed(pieces):
    frames = HawkFrames(extended=False)
    body = "".join(frames.event(TextDelta(piece)) for piece in pieces)
    return body + frames.done({"response": "".join(pieces), "tool_calls": []})


def test_text_comes_in_pieces_and_ends_with_done(serve):
    found, response = stream(serve(["[add(a=1, b=2)]", "It is\n\nthree."]))

    assert {name for name, _ in found[:-1]} == {None} and len(found) > 2
    assert said(found) == "It is\n\nthree."
    name, done = found[-1]
    assert (name, done["session_id"]) == ("done", response.headers["X-Hawk-Session-ID"])
    assert (done["response"], done["calls"][0]["result"], done["turns_taken"]) == (
        said(found),
        3,
        2,
    )


def test_results_are_call_events_for_those_who_opt_in_and_text_for_others(serve):
    client = serve(["[add(a=1, b=2)]"] * 2, max_steps=1)
    found, _ = stream(client, EXTENDED)

    assert [name for name, _ in found] == ["call_started", "call_finished", "done"]
    assert (found[0][1]["arguments"], found[2][1]["response"]) == ({"a": 1, "b": 2}, "3")
    assert [found[1][1]] == found[2][1]["calls"]
    assert stream(client)[0][:-1] == [(None, "3")]


def test_a_request_for_approval_is_text_only_for_those_who_read_nothing_else(serve):
    client = serve(["[add(a=1, b=2)]"] * 2)

    ((name, done),), _ = stream(client, EXTENDED, autonomy="supervised")
    plain, _ = stream(client, autonomy="supervised")

    assert (name, done["status"], done["error"]) == ("done", "approval", None)
    assert said(plain) == done["response"] == "Approve add(a=1, b=2)? (the turn is supervised)"


def test_a_clients_call_is_sent_whole_with_its_arguments_as_text(serve):
    found, _ = stream(serve(['[look(word="owl")]']), tools=[LOOK])

    (name, call), (_, done) = found
    assert (name, json.loads(call["arguments"])) == ("tool_call", {"word": "owl"})
    assert (done["finish_reason"], done["tool_calls"][0]["id"]) == ("tool_calls", call["id"])


def test_a_fault_is_json_before_the_stream_and_an_event_in_it(serve):
    client = serve(down)

    early = client.post("/v1/chat", json={"prompt": "Go", "session_id": "gone"}, headers=STREAM)
    found, response = stream(client)

    assert refusal(early) == (404, "session_not_found")
    assert found == [("error", "error[E_BACKEND_UNREACHABLE]: nobody is there.\nhint: start it.")]
    again, _ = stream(serve(["Hi."]), session_id=response.headers["X-Hawk-Session-ID"])
    assert said(again) == "Hi."


@settings(max_examples=150, deadline=None, database=None)
@given(st.lists(st.text(st.sampled_from('ab \r\n{}":\u2028€'), max_size=6), max_size=6))
@example(['{"content": "x"}', " "])
@example(['{"content": "x"} \n', "y"])
def test_the_strictest_client_reads_the_text_that_was_written(pieces):
    pieces = ["a", *pieces] if pieces and not pieces[0].startswith("{") else pieces

    found = events(framed(pieces))

    assert said(found) == "".join(pieces).replace("\r\n", "\n").replace("\r", "\n")
    texts = [text.strip() for name, text in found if name is None]
    assert not any(text.startswith("{") and text.endswith("}") for text in texts)


def test_no_line_is_too_long_for_go():
    body = framed(["€" * 500_000])

    assert max(len(line.encode()) for line in body.split("\n")) < 2**20
    assert said(events(body)) == "€" * 500_000


def test_the_accept_header_is_read_with_its_weights(serve):
    client = serve(lambda _: "Hi.")
    streams = {
        "application/json, text/event-stream;q=0": False,
        "text/event-stream ; Q=0.000": False,
        "text/event-stream;q=0.5, application/json": False,
        "text/event-stream;q=0.5, */*": False,
        "text/event-stream-x": False,
        "*/*": False,
        "application/json, Text/Event-Stream": True,
        "text/event-stream;charset=utf-8;q=0.5, application/json;q=0.1, */*": True,
        "text/event-stream;q=much": True,
    }

    for accept, expected in streams.items():
        reply = client.post("/v1/chat", json={"prompt": "Go"}, headers={"Accept": accept})
        assert (reply.headers["content-type"] == "text/event-stream") == expected, accept
