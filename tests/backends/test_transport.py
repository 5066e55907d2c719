"""What the three server backends share, against a stub."""

import asyncio
import gc
import gzip
import itertools
import json
import pickle
import time
import traceback
from urllib.parse import quote

import pytest

from tercel import Agent, BackendError, TercelConfigError
from tercel._runtime import acall
from tercel.backends import OllamaBackend, Request
from tercel.models import GENERIC
from tests.backends.stub import KINDS, PATIENCE_SECONDS, Raw, Reply, lines, whole

PROMPT = 'My PIN is 4821,\nfor "Zbigniew" of Łódź 曇り 🦅; the vault-code follows'
PRIVATE = ["PIN", "4821", "bigniew", "Ł", "曇", "🦅", "vault", "follows", "Tr0ub4", "horse"]
KEY = "sk-Tr0ub4dor-horse"


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


@pytest.fixture
def fail(stub, kind):
    """The error that a completion raises, when the server gives these replies."""

    def run(*replies, **options):
        stub.on(kind.route, *replies)
        with kind.make(stub.url, **options) as backend, pytest.raises(BackendError) as raised:
            backend.complete(PROMPT, max_tokens=8)
        assert raised.value.hint
        assert len(raised.value.detail) <= 200
        assert raised.value.detail.isprintable()
        return raised.value

    return run


def dripping(first, drop):
    yield first
    while True:
        time.sleep(0.01)
        yield drop


def test_completion_reports_text_counts_and_latency(stub, kind):
    stub.on(kind.route, kind.says("Łó", "dź"))

    completion = kind.make(stub.url).complete(PROMPT, max_tokens=8)

    assert completion.text == "Łódź"
    assert (completion.prompt_tokens, completion.completion_tokens) == (7, 3)
    assert completion.latency_ms > 0
    (seen,) = stub.posted
    assert seen.headers["Content-Type"] == "application/json"
    assert "曇り 🦅".encode() in seen.data
    assert "Authorization" not in seen.headers


def test_lone_surrogates_are_replaced_both_ways(stub, kind):
    reply = kind.says("@")
    reply.chunks = [chunk.replace(b"@", rb"\ud83d") for chunk in reply.chunks]
    stub.on(kind.route, reply)

    assert kind.make(stub.url).complete("a\udc80", max_tokens=8).text == "\ufffd"
    assert stub.posted[0].body["prompt"] == "a\ufffd"


@pytest.mark.parametrize(
    ("prompt", "arguments", "error"),
    [
        (b"x", {}, TypeError),
        ("", {}, ValueError),
        ("x", {"max_tokens": 0}, ValueError),
        ("x", {"max_tokens": 513}, ValueError),
        ("x", {"max_tokens": True}, TypeError),
        ("x", {"stop": "\n"}, TypeError),
        ("x", {"stop": [1]}, TypeError),
        ("x", {"stop": [""]}, ValueError),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_sent(stub, kind, prompt, arguments, error):
    with pytest.raises(error):
        kind.make(stub.url).complete(prompt, **{"max_tokens": 8, **arguments})

    assert stub.seen == []


@pytest.mark.parametrize(
    "options",
    [
        {"timeout": 0},
        {"timeout": "5"},
        {"timeout": float("nan")},
        {"seed": -1},
        {"api_key": "two\nlines"},
        {"max_reply_bytes": 0},
        {"max_output_tokens": 0},
        {"profile": "qwen3"},
    ],
)
def test_bad_settings_are_refused_at_once(silent_url, kind, options):
    with pytest.raises(TercelConfigError):
        kind.make(silent_url, **options)


def test_requests_share_one_connection_until_close(stub, kind):
    stub.on(kind.route, kind.says("a"))
    backend = kind.make(stub.url)

    for _ in range(5):
        backend.complete("x", max_tokens=8)
    assert len({seen.port for seen in stub.seen}) == 1
    backend.close()

    assert stub.left.wait(PATIENCE_SECONDS)
    assert backend.complete("x", max_tokens=8).text == "a"


def test_forgotten_backend_closes_its_connections(stub, kind):
    stub.on(kind.route, kind.says("a"))

    kind.make(stub.url).complete("x", max_tokens=8)
    gc.collect()

    assert stub.left.wait(PATIENCE_SECONDS)


def test_connection_dropped_before_the_reply_is_tried_again(stub, kind):
    stub.on(kind.route, Raw([]), kind.says("a"))

    assert kind.make(stub.url).complete("x", max_tokens=8).text == "a"


def test_server_that_always_hangs_up_is_unreachable(fail):
    assert fail(Raw([])).code == "E_BACKEND_UNREACHABLE"


def test_absent_server_is_unreachable(silent_url, kind):
    result = Agent(model=kind.make(silent_url)).run("Hi")

    assert result.error.code == "E_BACKEND_UNREACHABLE"
    assert silent_url in result.error.message
    assert "start" in result.error.hint


@pytest.mark.parametrize("status", [301, 400, 401, 403, 422, 429, 500, 502, 503])
def test_error_status_is_an_http_error(fail, status):
    headers = {"Retry-After": "0", "Location": "/elsewhere"}

    error = fail(whole({"error": "out of cheese"}, status, headers=headers))

    assert (error.code, error.detail) == ("E_BACKEND_HTTP", f"HTTP {status}: out of cheese")
    assert pickle.loads(pickle.dumps(error)).info == error.info


@pytest.mark.parametrize(
    "body",
    [
        {"error": "out of cheese"},
        {"error": {"message": "out of cheese", "code": 500}},
        {"error": json.dumps({"error": {"message": "out of cheese"}})},
        {"object": "error", "message": "out of cheese"},
    ],
)
def test_error_under_status_200_is_an_http_error(fail, body):
    error = fail(whole(body))

    assert error.code == "E_BACKEND_HTTP"
    assert error.detail.endswith(": out of cheese")


def test_error_late_in_a_stream_is_an_http_error(fail, kind):
    reply = kind.says("a")
    prefix = b"data: " if "event-stream" in reply.content_type else b""
    reply.chunks[1:] = [prefix + b'{"error": "out of cheese"}\n\n']

    assert fail(reply).code == "E_BACKEND_HTTP"


@pytest.mark.parametrize(
    "error",
    [
        "the input length exceeds the context length",
        {"message": "too long", "type": "exceed_context_size_error"},
        "This model's maximum context length is 4096 tokens. However, you requested 6000.",
        "The number of tokens to keep from the initial prompt is greater than the context length",
    ],
)
@pytest.mark.parametrize("status", [200, 400])
def test_overflow_is_named_in_any_servers_words(fail, error, status):
    assert fail(whole({"error": error}, status)).code == "E_CONTEXT_OVERFLOW"


def test_busy_server_is_asked_again(stub, kind):
    busy = [whole(b"", status, headers={"Retry-After": "0"}) for status in (429, 503)]
    stub.on(kind.route, *busy, kind.says("a"))

    assert kind.make(stub.url).complete("x", max_tokens=8).text == "a"


def test_wait_that_would_outlast_the_timeout_is_not_begun(fail, stub):
    error = fail(whole(b"", 429, headers={"Retry-After": "25"}), timeout=20)

    assert (error.code, len(stub.posted)) == ("E_BACKEND_HTTP", 1)


@pytest.mark.parametrize(
    "reply",
    [
        lambda _: Reply([], hang=True),
        lambda _: Reply(dripping(b" ", b" ")),
        lambda _: Reply(dripping(b" ", b" "), 500),
        lambda _: Raw(dripping(b"HTTP/1.1 200 OK\r\nX-Slow: ", b"a")),
    ],
    ids=["silence", "body", "error body", "headers"],
)
def test_timeout_bounds_the_whole_call(fail, reply):
    assert fail(reply, timeout=0.1).code == "E_BACKEND_TIMEOUT"


def test_endless_reply_is_cut_off(fail, stub):
    assert fail(Reply(itertools.repeat(b"a" * 4096)), max_reply_bytes=10_000).code == "E_LIMIT"
    assert stub.left.wait(PATIENCE_SECONDS)


def test_reply_that_declares_itself_too_large_is_not_waited_for(fail):
    head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n"

    assert fail(Raw([head % ((32 << 20) + 1)])).code == "E_LIMIT"
    assert fail(Raw([head % (32 << 20)])).code == "E_BACKEND_PROTOCOL"


def test_compressed_reply_is_measured_unpacked(fail):
    reply = Reply([gzip.compress(b" " * 100_000)], headers={"Content-Encoding": "gzip"})

    assert fail(reply, max_reply_bytes=10_000).code == "E_LIMIT"


def test_closing_the_stream_closes_the_connection(stub, kind):
    reply = kind.says("a")
    stub.on(kind.route, Reply(reply.chunks[:1], 200, reply.content_type, hang=True))
    backend = kind.make(stub.url)
    chunks = backend.stream(Request(prompt="x", max_tokens=8))

    assert next(chunks).text == "a"
    chunks.close()

    assert stub.left.wait(PATIENCE_SECONDS)


def test_cancelling_the_caller_closes_the_connection(stub, kind):
    stub.on(kind.route, Reply([], hang=True))
    backend = kind.make(stub.url)

    async def cancel():
        task = asyncio.create_task(acall(lambda: backend.complete("x", max_tokens=8)))
        await asyncio.to_thread(stub.hanging.wait, PATIENCE_SECONDS)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(cancel())
    assert stub.left.wait(PATIENCE_SECONDS)


def test_reply_is_whole_at_its_end_marker_though_the_connection_stays_open(stub, kind):
    reply = kind.says("a")
    reply.hang = True
    stub.on(kind.route, reply)

    assert kind.make(stub.url, timeout=PATIENCE_SECONDS).complete("x", max_tokens=8).text == "a"


ECHOES = {
    "whole": lambda seen: f"bad prompt: {PROMPT}",
    "body": lambda seen: seen.data.decode(),
    "escaped": lambda seen: json.dumps(json.dumps(PROMPT)),
    "bytes": lambda seen: repr(PROMPT.encode()),
    "quoted": lambda seen: quote(PROMPT),
    "cut short": lambda seen: f"near '{PROMPT[8:28]}...'",
    "one word": lambda seen: "unexpected token 4821",
    "upper case": lambda seen: PROMPT.upper(),
    "key": lambda seen: f"bad header {seen.headers['Authorization']}",
    "masked key": lambda seen: "wrong key sk-Tr0ub4***horse",
}


@pytest.mark.parametrize("echo", ECHOES.values(), ids=ECHOES)
def test_error_never_repeats_the_prompt_or_the_key(fail, echo):
    replies = [
        lambda seen: whole({"error": {"message": echo(seen)}}, 400),
        lambda seen: whole({"error": echo(seen)}),
        lambda seen: whole(echo(seen).encode(), 502),
        lambda seen: whole(echo(seen).encode()),
        lambda seen: Raw([echo(seen).encode() + b"\r\n\r\n"]),
    ]
    for reply in replies:
        error = fail(reply, api_key=KEY)

        shown = "".join(traceback.format_exception(error, limit=0)) + repr(vars(error))
        assert [word for word in PRIVATE if word.lower() in shown.lower()] == []


def test_error_keeps_the_servers_own_words(fail):
    said = "the model requires more system memory (5.1 GiB) than is available"

    assert fail(whole({"error": said}, 500)).detail == f"HTTP 500: {said}"


def test_long_error_becomes_one_short_printable_line(fail):
    assert fail(whole({"error": "bad\n\x1b[2J" * 500}, 500)).detail.startswith("HTTP 500: bad ")


def test_key_goes_as_a_bearer_token(stub, kind, monkeypatch):
    monkeypatch.setenv("TERCEL_BACKEND_API_KEY", KEY)
    stub.on(kind.route, kind.says("a"))

    kind.make(stub.url).complete("x", max_tokens=8)

    assert stub.seen[0].headers["Authorization"] == f"Bearer {KEY}"


def test_password_in_the_address_is_sent_but_never_shown(stub):
    stub.on("/api/generate", lambda seen: lines({"error": f"hunter2! {seen.headers}"}))
    backend = OllamaBackend("m", stub.url.replace("//", "//me:hunter2%21@"), profile=GENERIC)

    with pytest.raises(BackendError) as raised:
        backend.complete("x", max_tokens=8)

    assert stub.seen[0].headers["Authorization"] == "Basic bWU6aHVudGVyMiE="
    assert "hunter2" not in f"{raised.value} {backend!r} {backend.base_url}"
    assert "bWU6" not in str(raised.value)


def test_importing_the_backends_loads_no_http_library(python):
    source = (
        "import sys, tercel.backends; print({'httpx2', 'httpcore2', 'asyncio'} & set(sys.modules))"
    )

    assert python(source).stdout.strip() == "set()"
