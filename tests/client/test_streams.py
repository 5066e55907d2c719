import asyncio
import json

import httpx2
import pytest

from tercel import TercelConfigError
from tercel.client import (
    AsyncHawkClient,
    HawkAPIError,
    HawkClient,
    NotFoundError,
    StreamError,
    StreamReader,
)
from tests.backends.stub import PATIENCE_SECONDS, Reply
from tests.client.support import CHAT, DONE, frame, refusal, sse

TEXTS = {
    "every name": ("data: a\n\nevent: content\ndata: b\n\nevent: delta\ndata: c\n\n", "abc"),
    "newlines": ("data: \ndata: \ndata: a\ndata: \n\n", "\n\na\n"),
    "spaces": ("data:  a \n\ndata:  \n\n", " a  "),
    "other line ends": ("data: a\u2028b\u2029c\x85d\n\n", "a\u2028b\u2029c\x85d"),
    "euro": ("data: €5\n\n", "€5"),
    "crlf and no space": ("data:a\r\ndata:b\r\n\r\ndata:c\r\r", "a\nbc"),
    "byte order mark": ("\ufeffdata: a\n\n", "a"),
    "comments and others": (": hi\n\nretry: 5\n\nevent: usage\ndata: 7\n\ndata: a\n\n", "a"),
    "json stays text": ('data: {"content": "a"}\n\n', '{"content": "a"}'),
}


@pytest.mark.parametrize(("body", "text"), TEXTS.values(), ids=TEXTS)
def test_text_is_the_same_whole_or_byte_by_byte(client, daemon, body, text):
    data = (body + DONE).encode()
    daemon.says(sse(data), sse(*(bytes([byte]) for byte in data)))

    assert client.chat_stream("Hi").collect_text() == text
    assert "".join(event.text for event in client.chat_stream("Hi").events()) == text
    assert daemon.seen[0].headers["Accept"] == "text/event-stream"


@pytest.mark.parametrize(
    "end", [DONE, "event: complete\ndata: {}\n\n", "event: done\n\n", "event: done\ndata: {}"]
)
def test_an_old_daemons_ending_still_gives_a_reply(client, daemon, end):
    daemon.says(sse("data: Hi\n\n", end, headers={"X-Hawk-Session-ID": "h"}))

    stream = client.chat_stream("Hi")

    assert (stream.session_id, stream.response) == ("h", None)
    assert [event.event for event in stream.events()] == ["content", "done"]
    assert (stream.response.session_id, stream.response.response) == ("h", "Hi")


def test_our_events_carry_their_calls(client, daemon):
    call = {"id": "c", "name": "add", "arguments": {"a": 7300000000000000011}}
    done = CHAT | {"status": "tool", "calls": [call | {"result": 42}]}
    daemon.says(
        sse(
            frame("call_started", call),
            frame("call_finished", done["calls"][0]),
            frame("done", done),
        )
    )

    stream = client.chat_stream("Hi")
    started, finished, last = stream.events()

    assert started.call.arguments == {"a": 7300000000000000011}
    assert (finished.call.result, last.text) == (42, CHAT["response"])
    assert (stream.session_id, stream.collect().calls) == ("s1", [finished.call])


def test_fragments_of_calls_are_joined_by_id(client, daemon):
    daemon.says(
        sse(
            frame("tool_call", {"id": "a", "name": "f", "arguments": '{"n"'}),
            frame("tool_call_delta", {"id": "b", "name": "g", "arguments": '{"n":'}),
            frame("tool_call_delta", {"id": "a", "arguments": ":1"}),
            frame("tool_call_delta", {"arguments": "}"}),
            frame("tool_call_delta", {"id": "b", "arguments": "2}"}),
            "data: Wait.\n\n",
            frame("tool_call", {"name": "h", "arguments": ""}),
            frame("tool_call", {"id": "", "name": "h", "arguments": {"n": 3}}),
            DONE,
        )
    )

    stream = client.chat_stream("Hi")
    calls = stream.collect_tool_calls()

    found = [(call.name, call.arguments) for call in calls]
    assert found == [("f", {"n": 1}), ("g", {"n": 2}), ("h", {}), ("h", {"n": 3})]
    assert len({call.id for call in calls}) == 4
    assert stream.collect_text() == "Wait."


@pytest.mark.parametrize(
    ("end", "code", "words"),
    [
        ("event: error\ndata: it failed\n\n", "E_DAEMON_STREAM", "it failed"),
        ("event: error\ndata: error[E_LOOP]: again\ndata: hint: ask\n\n", "E_LOOP", "again"),
        ("", "E_DAEMON_STREAM", "ended before"),
        (httpx2.ReadError("reset"), "E_DAEMON_STREAM", "broke off"),
        (httpx2.ReadTimeout("slow"), "E_DAEMON_TIMEOUT", "silent"),
    ],
)
def test_a_stream_that_fails_raises_and_keeps_its_text(client, daemon, end, code, words):
    daemon.says(sse("data: High\n\n", end))
    stream = client.chat_stream("Hi")

    for _ in range(2):
        with pytest.raises(StreamError) as caught:
            stream.collect_text()
        assert (caught.value.code, caught.value.text) == (code, "High")
        assert words in caught.value.message
    assert len(daemon.seen) == 1


@pytest.mark.parametrize(
    "body",
    [
        'event: done\ndata: {"session_id": "s',
        frame("tool_call", {"id": "a", "name": "f", "arguments": '{"n":'}) + DONE,
        frame("tool_call", []) + DONE,
    ],
)
def test_a_damaged_event_is_an_error(client, daemon, body):
    daemon.says(sse(body))

    with pytest.raises(HawkAPIError, match="E_DAEMON_PROTOCOL"):
        client.chat_stream("Hi").collect()


def test_an_event_is_bounded(connect, daemon):
    daemon.says(sse("data: " + "a" * 200))
    client = connect("daemon.test", transport=httpx2.MockTransport(daemon), max_reply_bytes=100)

    with pytest.raises(StreamError, match="E_LIMIT"):
        client.chat_stream("Hi").collect()


def test_a_refusal_raises_before_there_is_a_reader(client, daemon):
    daemon.says(refusal(404, "session_not_found"))

    with pytest.raises(NotFoundError, match="session_not_found"):
        client.chat_stream("Hi", session_id="gone")


def test_a_whole_reply_reads_as_a_stream(client, daemon):
    daemon.says(CHAT)

    text, done = client.answer_approval_stream("a1", True).events()

    assert text.text == CHAT["response"]
    assert json.loads(done.data)["tokens_in"] == 7


def test_a_reader_takes_any_response():
    assert StreamReader(httpx2.Response(200, text=f"data: Hi\n\n{DONE}")).collect_text() == "Hi"


@pytest.fixture
def endless(stub):
    stub.on("/v1/chat", Reply([b"data: High\n\n"], content_type="text/event-stream", hang=True))
    return stub


def test_breaking_out_closes_the_connection(endless):
    with HawkClient(endless.url) as client:
        stream = client.chat_stream("Hi")
        for _ in stream:
            break

        assert endless.left.wait(PATIENCE_SECONDS)
        with pytest.raises(TercelConfigError, match="closed before its end"):
            stream.collect_text()


def test_leaving_the_block_closes_an_unread_stream(endless):
    with HawkClient(endless.url) as client:
        with client.chat_stream("Hi") as stream:
            pass

        assert endless.left.wait(PATIENCE_SECONDS)
        assert stream.response is None


async def break_out(client, stub):
    stream = await client.chat_stream("Hi")
    async for _ in stream:
        break
    return stream


async def leave_the_block(client, stub):
    async with client.chat_stream("Hi") as stream:
        events = stream.events()
        await anext(events)
    return events


async def be_cancelled(client, stub):
    task = asyncio.create_task((await client.chat_stream("Hi")).collect_text())
    await asyncio.sleep(0)  # A task that is cancelled before its first step runs none of its code.
    await asyncio.to_thread(stub.hanging.wait, PATIENCE_SECONDS)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    return task


async def cancel_a_plain_chat(client, stub):
    task = asyncio.create_task(client.chat("Hi"))
    await asyncio.to_thread(stub.hanging.wait, PATIENCE_SECONDS)
    task.cancel()
    return task


@pytest.mark.parametrize("leave", [break_out, leave_the_block, be_cancelled, cancel_a_plain_chat])
def test_an_async_caller_who_leaves_closes_the_connection(endless, leave, caplog):
    async def main():
        async with AsyncHawkClient(endless.url) as client:
            _held = await leave(client, endless)  # So that it is not the collector that closes it.
            return await asyncio.to_thread(endless.left.wait, PATIENCE_SECONDS)

    assert asyncio.run(main())
    assert [record.message for record in caplog.records if record.name == "asyncio"] == []
