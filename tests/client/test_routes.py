import gzip
import json
import pickle
from contextlib import closing
from datetime import UTC, datetime

import httpx2
import pytest

import tercel.client as sdk
from tercel import TercelConfigError, TercelError
from tercel.client import ChatRequest, HawkAPIError, parse_error
from tests.backends.stub import Reply, Stub, whole
from tests.client.support import CHAT, HEALTH, Chunks, refusal

SESSIONS = [{"id": f"s{n}", "last_used": "2030-01-02T03:04:05.123456789Z"} for n in range(5)]


def ids(sessions):
    return [session.id for session in sessions]


def test_a_plain_chat_sends_nothing_that_the_original_daemon_rejects(client, daemon):
    daemon.says(CHAT | {"news": 1, "tool_calls": None})

    reply = client.chat("Łódź?", session_id="", model=None, tools=[], messages=[], dry_run=False)

    assert daemon.seen[0].content == '{"prompt": "Łódź?"}'.encode()
    assert daemon.routes == ["POST /v1/chat"]
    assert reply.model_dump(include=set(CHAT)) == CHAT
    assert (reply.status, reply.calls, reply.tool_calls) == (None, [], [])
    assert daemon.seen[0].headers["Authorization"] == "Bearer sesame"
    assert daemon.seen[0].headers["X-Tercel-Extensions"] == "1"


def test_options_win_over_a_request_and_leave_it_as_it_was(client, daemon):
    daemon.says(CHAT)
    request = ChatRequest(prompt="Hi", model="a", top_p=0.5)

    client.chat(request, model="b", temperature=0, parallel_tool_calls=False)

    options = {"model": "b", "temperature": 0, "top_p": 0.5, "parallel_tool_calls": False}
    assert daemon.bodies == [{"prompt": "Hi", **options}]
    assert request == ChatRequest(prompt="Hi", model="a", top_p=0.5)


def test_half_a_surrogate_pair_is_replaced(client, daemon):
    daemon.says(CHAT)

    client.chat("a\ud83db")

    assert daemon.bodies == [{"prompt": "a\ufffdb"}]


@pytest.mark.parametrize("header", ["X-Hawk-Session-ID", "X-Rho-Session-ID"])
def test_the_session_comes_from_the_body_or_else_a_header(client, daemon, header):
    bodies = [{"response": "a"}, CHAT]
    daemon.says(*(httpx2.Response(200, json=body, headers={header: "h"}) for body in bodies))

    assert [client.chat("Hi").session_id for _ in bodies] == ["h", "s1"]


def test_a_late_or_compressed_reply_is_read(client, daemon):
    body = Chunks([gzip.compress(b"  \n " + json.dumps(CHAT).encode())])
    daemon.says(httpx2.Response(200, stream=body, headers={"Content-Encoding": "gzip"}))

    assert client.chat("Hi").response == CHAT["response"]


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ({"error": "the model failed"}, "the model failed"),
        ({}, 'no "response"'),
        ([], "not a JSON object"),
        (CHAT | {"tokens_in": "private"}, 'no valid "tokens_in"'),
        (b"<html>private</html>", "not JSON"),
    ],
)
def test_a_200_that_is_no_reply_is_an_error(client, daemon, reply, words):
    daemon.says(httpx2.Response(200, content=reply) if isinstance(reply, bytes) else reply)

    with pytest.raises(HawkAPIError, match=words) as caught:
        client.chat("Hi")

    assert "private" not in str(caught.value)
    assert not caught.value.safe_to_repeat


def test_reads_use_their_routes(client, daemon):
    old_message = {"role": "tool", "tool_result": [{"tool_call_id": "c", "content": "6"}]}
    daemon.says(
        HEALTH,
        {"id": "s1", "message_count": 4},
        {"data": [old_message], "total": 9, "offset": 2, "limit": 1, "has_more": True},
        {"total_cost_usd": 0, "models": None, "days": [{"date": "2030-01-02", "requests": 3}]},
        httpx2.Response(200, text="hawk_daemon_uptime_seconds 3\n"),
        [{"id": "a", "calls": [{"id": "c", "name": "pay", "reason": "money"}]}],
    )

    assert client.health().active_sessions == 2
    assert client.session("s1").message_count == 4
    assert client.messages("s1", 2, 1).data[0].tool_results[0].tool_use_id == "c"
    assert client.stats(7).days[0].requests == 3
    assert client.metrics() == "hawk_daemon_uptime_seconds 3\n"
    assert client.approvals("s1")[0].calls[0].reason == "money"
    assert daemon.routes == [
        "GET /v1/health",
        "GET /v1/sessions/s1",
        "GET /v1/sessions/s1/messages?offset=2&limit=1",
        "GET /v1/stats?days=7",
        "GET /v1/metrics",
        "GET /v1/approvals?session_id=s1",
    ]


def test_not_ready_and_nothing_to_cancel_are_answers(client, daemon):
    not_ready = httpx2.Response(503, json={"ready": False, "reason": "loading"})
    daemon.says(not_ready, {"cancelled": True}, refusal(404))

    assert client.ready().reason == "loading"
    assert [client.cancel("s1"), client.cancel("s1")] == [True, False]


def test_a_gateways_503_is_no_answer_about_readiness(client, daemon):
    daemon.says(*(httpx2.Response(503, text="no upstream") for _ in range(4)))

    with pytest.raises(sdk.ServiceUnavailableError, match="no upstream"):
        client.ready()


@pytest.mark.parametrize("status", [200, 204])
def test_any_success_deletes(client, daemon, status):
    daemon.says(httpx2.Response(status))

    client.delete_session("s1")

    assert daemon.routes == ["DELETE /v1/sessions/s1"]


@pytest.mark.parametrize("approved", [True, False, ["c1"], []])
def test_an_approval_is_answered_as_given(client, daemon, approved):
    daemon.says(CHAT)

    client.answer_approval("a1", approved)

    assert (daemon.routes, daemon.bodies) == (["POST /v1/approvals/a1"], [{"approved": approved}])


def test_sessions_from_a_daemon_that_ignores_the_query(client, daemon):
    daemon.says(SESSIONS, SESSIONS, None)

    every = client.sessions()

    assert every[0].last_used == datetime(2030, 1, 2, 3, 4, 5, 123456, UTC)
    assert (len(every), daemon.routes) == (5, ["GET /v1/sessions?limit=1000"])
    assert ids(client.sessions(1, 2)) == ["s1", "s2"]
    assert client.sessions() == []


def test_sessions_are_followed_through_their_pages(client, daemon):
    daemon.says({"data": SESSIONS[1:3], "has_more": True}, {"data": SESSIONS[3:]})

    assert ids(client.sessions(offset=1)) == ["s1", "s2", "s3", "s4"]
    assert daemon.routes == [f"GET /v1/sessions?offset={at}&limit=1000" for at in (1, 3)]


def test_a_page_that_comes_again_ends_the_listing(client, daemon):
    daemon.says(*[{"data": SESSIONS[:2], "has_more": True}] * 2)

    assert ids(client.sessions()) == ["s0", "s1"]


MISTAKES = {
    "sesion_id": lambda client: client.chat("Hi", sesion_id="s1"),
    "prompt must be": lambda client: client.chat(None),
    "temperature": lambda client: client.chat_stream("Hi", temperature=float("nan")),
    "tools must be a list": lambda client: client.chat("Hi", tools={"name": "a"}),
    "as JSON": lambda client: client.chat("Hi", tools=[{"name": "a", "parameters": {"b": {1}}}]),
    "idempotency_key": lambda client: client.chat("Hi", idempotency_key="a\nb"),
    "cannot be '..'": lambda client: client.delete_session(".."),
    "cannot be ''": lambda client: client.session(""),
    "cannot be 'a/messages'": lambda client: client.session("a/messages"),
    "approval_id": lambda client: client.answer_approval(None, True),
    "approved": lambda client: client.answer_approval("a1", "no"),
    "limit": lambda client: client.messages("s1", limit=0),
    "days": lambda client: client.stats(-1),
    "closed": lambda client: (client.close(), client.health()),
}


def test_a_mistake_is_named_and_nothing_is_sent(client, daemon):
    for words, mistake in MISTAKES.items():
        with pytest.raises(TercelConfigError, match=words):
            mistake(client)

    assert daemon.seen == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("base_url", url) for url in ("", "http://", "ftp://a", "no url", "http://a:port", 7)],
        *[("api_key", "a\nb"), ("timeout", 0), ("retry_config", 3), ("transport", "unix")],
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(TercelConfigError, match=name):
        sdk.HawkClient(**{"base_url": "http://daemon.test", name: value})


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (400, sdk.BadRequestError),
        (401, sdk.AuthenticationError),
        (403, sdk.ForbiddenError),
        (404, sdk.NotFoundError),
        (429, sdk.RateLimitError),
        (500, sdk.InternalServerError),
        (503, sdk.ServiceUnavailableError),
        (413, HawkAPIError),
        (302, HawkAPIError),
    ],
)
def test_each_status_has_its_error(status, kind):
    body = {"error": "no", "code": "why", "details": "more"}

    error = parse_error(httpx2.Response(status, json=body, headers={"Retry-After": "0"}))
    error = pickle.loads(pickle.dumps(error))

    assert type(error) is kind
    assert isinstance(error, TercelError)
    assert (error.status_code, error.message, error.retry_after) == (status, "no", 0)
    assert str(error) == f"error[why]: no (HTTP {status})\ndetails: more"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"upstream down\n", "upstream down"),
        (b"", "Bad Gateway"),
        (b"\xff", "\ufffd"),
        (b"[1]", "[1]"),
        (b'{"error": {"message": "nested"}}', "nested"),
        pytest.param(b"[" * 100_000, "[" * 4096, id="huge"),
    ],
)
def test_any_body_gives_a_message(body, message):
    assert parse_error(httpx2.Response(502, content=body)).message == message


def test_an_endless_reply_is_refused(connect, stub):
    stub.on("/v1/stats", Reply(iter(lambda: b" " * 1000, None)))

    with pytest.raises(HawkAPIError, match=r"E_LIMIT.*5000 bytes"):
        connect(stub.url, max_reply_bytes=5000).stats()


def test_loopback_is_reached_past_a_proxy(connect, stub, monkeypatch):
    stub.on("/hawk/v1/health", whole(HEALTH))
    with closing(Stub()) as proxy:
        for name in ("HTTP_PROXY", "ALL_PROXY", "http_proxy", "all_proxy"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)

        assert connect(f"{stub.url}/hawk/v1/").health().status == "ok"
        assert proxy.seen == []


def test_a_password_for_a_gateway_travels_beside_the_key(connect, daemon):
    daemon.says(HEALTH)
    client = connect("http://ann:pw@daemon.test", "sesame", transport=httpx2.MockTransport(daemon))

    client.health()

    headers = daemon.seen[0].headers
    assert (headers["Authorization"], headers["X-API-Key"]) == ("Basic YW5uOnB3", "sesame")
    assert repr(client.target).endswith("HawkClient http://daemon.test>")


def test_requests_carry_the_current_trace(client, daemon):
    from opentelemetry import trace

    daemon.says(CHAT, CHAT)
    context = trace.SpanContext(0xAB, 0xCD, is_remote=False, trace_flags=trace.TraceFlags(1))

    async def traced():
        with trace.use_span(trace.NonRecordingSpan(context)):
            reply = client.target.chat("Hi")
            return reply if isinstance(reply, sdk.ChatResponse) else await reply

    client.settle(traced())
    client.chat("Hi")

    parents = [request.headers.get("traceparent") for request in daemon.seen]
    assert parents == [f"00-{0xAB:032x}-{0xCD:016x}-01", None]
