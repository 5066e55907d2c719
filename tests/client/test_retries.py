import asyncio
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import httpx2
import pytest

from tercel import TercelConfigError
from tercel.client import (
    HawkAPIError,
    HawkConnectionError,
    InternalServerError,
    NotFoundError,
    RateLimitError,
    RetryConfig,
    with_retry,
    with_retry_sync,
)
from tests.backends.stub import Raw, Reply, whole
from tests.client.support import CHAT, DONE, HEALTH, OUR_HEALTH, Chunks, refusal, sse

POST, ASK = "POST /v1/chat", "GET /v1/health"
DOUBTFUL = {
    "500": lambda: refusal(500),
    "502": lambda: refusal(502),
    "503": lambda: refusal(503),
    "504": lambda: refusal(504),
    "dropped": lambda: httpx2.ReadError("reset"),
    "cut": lambda: httpx2.Response(200, stream=Chunks(["{", httpx2.ReadError("reset")])),
}
doubtful = pytest.mark.parametrize("failure", DOUBTFUL.values(), ids=DOUBTFUL)


def keys(daemon):
    return [one.headers["Idempotency-Key"] for one in daemon.seen if one.method == "POST"]


@doubtful
def test_a_read_is_retried(client, daemon, failure):
    daemon.says(failure(), {"total_sessions": 2})

    assert client.stats().total_sessions == 2


def test_retries_run_out(client, daemon, waits):
    daemon.says(*(refusal(500) for _ in range(9)))

    with pytest.raises(InternalServerError):
        client.stats()

    assert (len(daemon.seen), len(waits)) == (4, 3)


@pytest.mark.parametrize("status", [400, 401, 403, 404, 413, 422])
def test_the_callers_fault_is_not_retried(client, daemon, status):
    daemon.says(refusal(status))

    with pytest.raises(HawkAPIError) as caught:
        client.chat("Hi")

    assert (caught.value.status_code, daemon.routes) == (status, [POST])


def test_a_chat_that_never_began_is_resent_to_any_daemon(client, daemon):
    daemon.says(refusal(429), httpx2.ConnectError("refused"), sse("data: Hi\n\n", DONE))

    assert client.chat_stream("Hi").collect_text() == "Hi"
    assert daemon.routes == [POST] * 3


@doubtful
def test_a_chat_that_may_have_run_is_not_resent_to_the_original(client, daemon, failure):
    daemon.says(failure(), HEALTH)

    with pytest.raises(HawkAPIError) as caught:
        client.chat("Pay")

    assert daemon.routes == [POST, ASK]
    assert not caught.value.safe_to_repeat


@doubtful
def test_it_is_resent_under_its_key_where_keys_are_honoured(client, daemon, failure):
    daemon.says(failure(), OUR_HEALTH, refusal(409, "idempotency_in_progress"), CHAT, CHAT)

    assert client.chat("Pay").response == CHAT["response"]
    client.chat("Pay")

    assert daemon.routes == [POST, ASK, POST, POST, POST]
    first, second, third, other = keys(daemon)
    assert first == second == third != other


def test_what_health_said_is_remembered(client, daemon):
    daemon.says(OUR_HEALTH, refusal(502), CHAT)

    client.health()
    client.answer_approval("a1", True, idempotency_key="mine")

    assert keys(daemon) == ["mine", "mine"]


def test_with_no_word_from_health_the_chats_own_error_stands(client, daemon):
    daemon.says(refusal(500), httpx2.ConnectError("refused"))

    with pytest.raises(InternalServerError):
        client.chat("Pay")

    assert daemon.routes == [POST, ASK]


@pytest.mark.parametrize(("failure", "status"), [("500", 500), ("dropped", 409)])
def test_a_run_that_died_gives_the_error_that_says_most(client, daemon, failure, status):
    daemon.says(DOUBTFUL[failure](), OUR_HEALTH, refusal(409, "idempotency_incomplete"))

    with pytest.raises(HawkAPIError) as caught:
        client.chat("Pay")

    assert (caught.value.status_code, caught.value.safe_to_repeat) == (status, False)


@pytest.mark.parametrize("code", ["cancelled", "session_lost"])
def test_a_turn_that_was_cut_short_may_have_had_its_effect(client, daemon, code):
    daemon.says(refusal(409, code))

    with pytest.raises(HawkAPIError) as caught:
        client.chat("Pay")

    assert (caught.value.code, caught.value.safe_to_repeat) == (code, False)


def test_doubt_outlasts_later_harmless_failures(client, daemon):
    daemon.says(refusal(502), OUR_HEALTH, refusal(429), refusal(429), refusal(429))

    with pytest.raises(RateLimitError) as caught:
        client.chat("Pay")

    assert not caught.value.safe_to_repeat


def test_a_post_with_no_key_is_never_resent_in_doubt(client, daemon):
    daemon.says(OUR_HEALTH, refusal(502), refusal(502))
    client.health()

    for post in (lambda: client.cancel("s1"), client.create_session):
        with pytest.raises(HawkAPIError, match="502"):
            post()

    assert daemon.routes == [ASK, "POST /v1/cancel", "POST /v1/sessions"]


def test_a_dry_run_is_as_safe_as_a_read(client, daemon):
    daemon.says(refusal(500), CHAT)

    client.chat("Pay", dry_run=True)

    assert daemon.routes == [POST, POST]


def test_a_delete_whose_reply_was_lost_succeeds(client, daemon):
    daemon.says(httpx2.ReadError("reset"), refusal(404), refusal(429), refusal(404))

    client.delete_session("s1")
    with pytest.raises(NotFoundError):
        client.delete_session("never")


@pytest.mark.parametrize(
    ("header", "least", "most"),
    [
        ("2", 2, 2),
        ("0.5", 0.5, 0.5),
        ("0", 0, 0),
        ("86400", 30, 30),
        ("Mon, 01 Jan 2001 00:00:00 GMT", 0, 0),
        (timedelta(seconds=25), 2, 25),
        ("soon", 0, 1),
    ],
)
def test_retry_after_sets_the_wait(client, daemon, waits, header, least, most):
    if isinstance(header, timedelta):
        header = format_datetime(datetime.now(UTC) + header, usegmt=True)
    daemon.says(refusal(429, retry_after=header), refusal(503, retry_after=header), HEALTH)

    client.health()

    assert least <= waits[0] <= most
    assert least <= waits[1] <= (2 if header == "soon" else most)


@pytest.mark.parametrize(("retries", "longest"), [(0, 1), (2, 9), (3, 20), (10**6, 20)])
def test_backoff_is_a_random_share_of_a_growing_wait(retries, longest):
    config = RetryConfig(backoff_multiplier=3, max_backoff=20)

    delays = [config.delay(retries) for _ in range(500)]

    assert 0 <= min(delays) < 0.2 * longest < 0.8 * longest < max(delays) <= longest


@pytest.mark.parametrize(
    "setting",
    [{"max_retries": -1}, {"max_backoff": float("nan")}, {"retryable_statuses": 429}],
)
def test_a_bad_config_is_named(setting):
    with pytest.raises(TercelConfigError, match=next(iter(setting))):
        RetryConfig(**setting)


@pytest.fixture(params=["sync", "async"])
def retried(request, waits):
    """Run a function that raises `errors` in turn; return its outcome and the attempts made."""

    def retried(*errors, config=None):
        attempts = []

        def attempt():
            attempts.append(None)
            if len(attempts) <= len(errors):
                raise errors[len(attempts) - 1]
            return "done"

        async def later():
            return attempt()

        try:
            if request.param == "sync":
                return with_retry_sync(attempt, config), len(attempts)
            return asyncio.run(with_retry(later, config)), len(attempts)
        except Exception as error:
            return error, len(attempts)

    return retried


def test_with_retry_follows_the_config(retried, waits):
    busy, down = RateLimitError("busy", retry_after=0), HawkConnectionError("down")

    assert retried(busy, down) == ("done", 3)
    assert waits[0] == 0
    assert retried(busy, down, config=RetryConfig(max_retries=1)) == (down, 2)
    assert retried(busy, config=RetryConfig(retryable_statuses=[500])) == (busy, 1)


def test_with_retry_repeats_nothing_that_may_have_had_an_effect(retried):
    unsafe = InternalServerError("half done")
    unsafe.safe_to_repeat = False

    for error in (unsafe, NotFoundError("gone"), KeyError("bug")):
        assert retried(error) == (error, 1)


def test_with_retry_sync_refuses_an_async_function():
    with pytest.raises(TercelConfigError, match="await with_retry"):
        with_retry_sync(lambda: asyncio.sleep(0))


def test_a_refused_connection_names_the_address(connect, silent_url):
    with pytest.raises(ConnectionError, match=f"UNREACHABLE.*{silent_url}") as caught:
        connect(silent_url, retry_config=RetryConfig(1, initial_backoff=0.001)).chat("Hi")

    assert caught.value.safe_to_repeat


def test_a_real_dropped_connection_is_in_doubt(connect, stub, waits):
    stub.on("/v1/chat", Raw([]), whole(CHAT))
    stub.on("/v1/health", whole(HEALTH))

    with pytest.raises(HawkConnectionError, match="E_DAEMON_DISCONNECTED"):
        connect(stub.url).chat("Pay")

    assert len(stub.bodies("/v1/chat")) == 1


def test_a_chat_that_timed_out_is_not_resent(connect, stub, waits):
    stub.on("/v1/chat", Reply([b" "], hang=True))
    stub.on("/v1/health", whole(OUR_HEALTH))

    with pytest.raises(HawkConnectionError, match="E_DAEMON_TIMEOUT"):
        connect(stub.url, timeout=0.5).chat("Pay")

    assert {seen.path for seen in stub.seen} <= {"/v1/chat"}
    assert len(stub.seen) <= 1
