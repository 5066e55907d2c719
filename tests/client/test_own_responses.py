"""The readers, given a response that the caller fetched, with httpx2 or with plain httpx."""

import asyncio
import json

import pytest

from tercel import TercelConfigError
from tercel.client import (
    AsyncStreamReader,
    NotFoundError,
    RateLimitError,
    StreamError,
    StreamReader,
    parse_error,
)
from tests.client.support import CHAT, DONE, Chunks


@pytest.fixture(params=["httpx2", "httpx"])
def http(request):
    return pytest.importorskip(request.param)


@pytest.fixture
def respond(http):
    class Body(http.SyncByteStream, http.AsyncByteStream):
        def __init__(self, chunks):
            self._chunks = Chunks(chunks)

        def __iter__(self):
            return iter(self._chunks)

        def __aiter__(self):
            return aiter(self._chunks)

    def respond(status, *chunks, kind="text/event-stream", **headers):
        return http.Response(status, stream=Body(chunks), headers={"Content-Type": kind, **headers})

    return respond


@pytest.fixture(params=["sync", "async"])
def text_of(request):
    if request.param == "sync":
        return lambda response: StreamReader(response).collect_text()
    return lambda response: asyncio.run(AsyncStreamReader(response).collect_text())


def test_events_and_a_whole_reply_are_both_read(respond, text_of):
    assert text_of(respond(200, "data: Hi\n\n", DONE)) == "Hi"
    assert text_of(respond(200, json.dumps(CHAT), kind="application/json")) == CHAT["response"]


def test_a_refusal_raises_its_own_error(http, respond, text_of):
    busy = respond(429, '{"error": "busy", ', '"code": "overloaded"}', **{"Retry-After": "7"})

    with pytest.raises(RateLimitError) as caught:
        text_of(busy)
    assert (caught.value.code, caught.value.retry_after, busy.is_closed) == ("overloaded", 7, True)
    with pytest.raises(NotFoundError, match="no such session"):
        text_of(http.Response(404, json={"error": "no such session"}))
    with pytest.raises(NotFoundError):
        text_of(respond(404, http.ReadError("reset")))


def test_an_unread_refusal_can_be_parsed(respond):
    assert type(parse_error(respond(404, "{}"))) is NotFoundError


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ("ReadError", "E_DAEMON_STREAM"),
        ("RemoteProtocolError", "E_DAEMON_STREAM"),
        ("DecodingError", "E_DAEMON_STREAM"),
        ("ReadTimeout", "E_DAEMON_TIMEOUT"),
    ],
)
def test_a_broken_stream_is_a_stream_error(http, respond, text_of, fault, code):
    with pytest.raises(StreamError) as caught:
        text_of(respond(200, "data: High\n\n", getattr(http, fault)("no")))

    assert (caught.value.code, caught.value.text) == (code, "High")


def test_a_response_that_cannot_be_read_is_explained(http, respond, text_of):
    (closed := respond(200, DONE)).close()

    with pytest.raises(TercelConfigError, match="was closed"):
        text_of(closed)
    with pytest.raises(TercelConfigError, match="a response of httpx2 or httpx, not str"):
        text_of(DONE)
    with pytest.raises(TercelConfigError, match="AsyncStreamReader cannot read"):
        AsyncStreamReader(http.Response(200, content=iter([DONE.encode()])))
