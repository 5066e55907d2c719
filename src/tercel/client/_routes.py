"""The daemon's routes, each written once as a flow.

To add one, write its flow here and name it in both classes of `client.py`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Unpack

from tercel._settings import require_count
from tercel.client._connection import Call, Connection, Transport
from tercel.client._endpoint import find_address, given_key, loopback
from tercel.client._flow import Flow
from tercel.client._replies import read, read_page
from tercel.client._requests import (
    ChatOptions,
    TurnOptions,
    approval_call,
    build,
    chat_call,
    chat_request,
    require_id,
    require_label,
)
from tercel.client._stream import Stream
from tercel.client._tool_loop import DEFAULT_MAX_RESULT_CHARS, DEFAULT_MAX_ROUNDS, ToolLoop
from tercel.client.errors import NotFoundError
from tercel.client.retry import RetryConfig, _read_config
from tercel.tools import ToolLike
from tercel.wire._hawk import (
    Approval,
    CancelRequest,
    CancelResponse,
    ChatRequest,
    ChatResponse,
    CreateSessionRequest,
    HealthResponse,
    Message,
    PaginatedResponse,
    ReadyResponse,
    SessionDetail,
    SessionSummary,
    StatsResponse,
)
from tercel.wire._http import DEFAULT_MAX_REPLY_BYTES

# A chat may queue behind others, and then take several passes of a model on a CPU.
_DEFAULT_TIMEOUT_SECONDS = 600.0


class BaseClient:
    _is_async: ClassVar[bool]

    def __init__(
        self,
        base_url: str | None = None,
        api_key: str | None = None,
        retry_config: RetryConfig | None = None,
        *,
        timeout: float | None = _DEFAULT_TIMEOUT_SECONDS,
        transport: Transport | None = None,
        max_reply_bytes: int = DEFAULT_MAX_REPLY_BYTES,
    ) -> None:
        """Prepare a client. Nothing is sent until a method is called.

        Args:
            base_url: by default `HAWK_BASE_URL`, then the run file's, then port 4590 on loopback.
                The link that `tercel serve` prints gives both the address and the key.
            api_key: by default `HAWK_API_KEY`, then the run file's if the address is that file's.
            timeout: the seconds for which the daemon may be silent; `None` for no limit.
            transport: an httpx2 transport, to set certificates, use a Unix socket or play a daemon.
            max_reply_bytes: the size of the largest reply, or event of a stream.
        """
        found = find_address(base_url)
        self._connection = Connection(
            found[0] if found else loopback(),
            is_async=self._is_async,
            api_key=given_key(api_key, base_url),
            retry=_read_config("retry_config", retry_config),
            timeout=timeout,
            transport=transport,
            max_reply_bytes=max_reply_bytes,
        )

    @property
    def base_url(self) -> str:
        """The daemon's address, less any credentials."""
        return str(self._connection.address)

    @property
    def retry_config(self) -> RetryConfig:
        return self._connection.retry

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.base_url}>"

    def _json(self, call: Call) -> Flow[Any]:
        return (yield from self._connection.send(call)).json()

    def _chat(self, call: Call) -> Flow[ChatResponse]:
        return (yield from self._connection.send(call)).chat()

    def _stream(self, call: Call, loop: ToolLoop | None = None) -> Flow[Stream]:
        reply = yield from self._connection.send(call)
        return Stream(reply, self._connection.max_reply_bytes, loop)


def close(self: BaseClient) -> Flow[None]:
    """Close every connection, those of open streams too."""
    return self._connection.close()


def health(self: BaseClient) -> Flow[HealthResponse]:
    """Ask whether the daemon is up, and what it is."""
    return self._connection.health()


def ready(self: BaseClient) -> Flow[ReadyResponse]:
    """Ask whether the daemon can take a chat now. A no is an answer, not an error."""
    return read(ReadyResponse, (yield from self._json(Call("GET", "/v1/ready", accepted=(503,)))))


def chat(
    self: BaseClient,
    prompt: str | ChatRequest = "",
    *,
    idempotency_key: str | None = None,
    **options: Unpack[ChatOptions],
) -> Flow[ChatResponse]:
    """Take one turn, in a new session unless `session_id` is given.

    Args:
        idempotency_key: names this turn, so that even a later process can ask for it again without
            running it twice. By default each call has its own.
        options: the fields of `ChatRequest`. Those not set are not sent.
    """
    return self._chat(chat_call(chat_request(prompt, options), idempotency_key))


def chat_stream(
    self: BaseClient,
    prompt: str | ChatRequest = "",
    *,
    idempotency_key: str | None = None,
    **options: Unpack[ChatOptions],
) -> Flow[Stream]:
    """Take one turn as `chat` does, and return a reader as soon as the reply begins."""
    return self._stream(chat_call(chat_request(prompt, options), idempotency_key, stream=True))


def chat_with_tools(
    self: BaseClient,
    prompt: str | ChatRequest | ChatResponse,
    tools: Iterable[ToolLike],
    max_rounds: int = DEFAULT_MAX_ROUNDS,
    *,
    context: Mapping[str, Any] | None = None,
    max_result_chars: int = DEFAULT_MAX_RESULT_CHARS,
    **options: Unpack[TurnOptions],
) -> Flow[ChatResponse]:
    """Take one turn with `tools` that run in this process, and return its last reply.

    A tool's failure goes to the model, and is not raised. A reply with the status `approval` is
    returned too: pass the reply of `answer_approval` as `prompt` to go on.

    Args:
        prompt: what to ask, or a reply whose `tool_calls` are still to be run.
        max_rounds: the most replies to take; `ToolLoopError` if the last still has calls.
        context: the values of `Injected` parameters.
        max_result_chars: where a result is cut, with a mark.
    """
    loop = ToolLoop(
        self._connection,
        chat_request("" if isinstance(prompt, ChatResponse) else prompt, options),
        tools,
        max_rounds=max_rounds,
        context=context,
        max_result_chars=max_result_chars,
    )
    if not isinstance(prompt, ChatResponse):
        prompt = yield from self._chat(chat_call(loop.request))
    return (yield from loop.finish(prompt))


def cancel(self: BaseClient, session_id: str) -> Flow[bool]:
    """Stop the session's running turn, and say whether there was one."""
    body = CancelRequest(session_id=require_id("session_id", session_id))
    try:
        return read(
            CancelResponse, (yield from self._json(Call("POST", "/v1/cancel", body)))
        ).cancelled
    except NotFoundError:
        return False


def approvals(self: BaseClient, session_id: str | None = None) -> Flow[list[Approval]]:
    """List the turns that wait for approval, in one session or in all."""
    query = {"session_id": None if session_id is None else require_id("session_id", session_id)}
    data = yield from self._json(Call("GET", "/v1/approvals", query=query))
    return read_page(Approval, data).data


def answer_approval(
    self: BaseClient,
    approval_id: str,
    approved: bool | Iterable[str],
    *,
    idempotency_key: str | None = None,
) -> Flow[ChatResponse]:
    """Let a paused turn go on, with all its calls, with none, or with those of the listed ids."""
    return self._chat(approval_call(approval_id, approved, idempotency_key))


def answer_approval_stream(
    self: BaseClient,
    approval_id: str,
    approved: bool | Iterable[str],
    *,
    idempotency_key: str | None = None,
) -> Flow[Stream]:
    """Answer as `answer_approval` does, and return a reader as soon as the reply begins."""
    return self._stream(approval_call(approval_id, approved, idempotency_key, stream=True))


def sessions(
    self: BaseClient, offset: int = 0, limit: int | None = None
) -> Flow[list[SessionSummary]]:
    """List the sessions from `offset` on: all of them, or at most `limit`."""
    require_count("offset", offset, 0)
    if limit is not None:
        require_count("limit", limit)
    found: list[SessionSummary] = []
    while True:
        query = {"offset": offset + len(found) or None, "limit": limit and limit - len(found)}
        data = yield from self._json(Call("GET", "/v1/sessions", query=query))
        page = read_page(SessionSummary, data)
        if not isinstance(data, dict):  # The original daemon ignores the query.
            return page.data[offset:][:limit]
        if found and page.data[:1] == found[:1]:  # Such a daemon's pages would never end.
            return found
        found += page.data
        if not (page.has_more and page.data) or (limit and len(found) >= limit):
            return found[:limit]


def create_session(
    self: BaseClient,
    *,
    model: str | None = None,
    cwd: str | None = None,
    name: str | None = None,
    metadata: Mapping[str, str] | None = None,
) -> Flow[SessionSummary]:
    """Start an empty session. A chat with no `session_id` starts one by itself."""
    body = build(CreateSessionRequest, model=model, cwd=cwd, name=name, metadata=metadata)
    for key, value in (body.metadata or {}).items():
        require_label(f"metadata[{key!r}]", value)
    return read(SessionSummary, (yield from self._json(Call("POST", "/v1/sessions", body))))


def session(self: BaseClient, session_id: str) -> Flow[SessionDetail]:
    """Describe one session."""
    return read(SessionDetail, (yield from self._json(Call("GET", _session_path(session_id)))))


def messages(
    self: BaseClient, session_id: str, offset: int = 0, limit: int = 50
) -> Flow[PaginatedResponse[Message]]:
    """Fetch one page of a session's messages, oldest first."""
    query = {"offset": require_count("offset", offset, 0), "limit": require_count("limit", limit)}
    call = Call("GET", f"{_session_path(session_id)}/messages", query=query)
    return read_page(Message, (yield from self._json(call)))


def delete_session(self: BaseClient, session_id: str) -> Flow[None]:
    """Delete a session and its messages."""
    yield from self._connection.send(Call("DELETE", _session_path(session_id)))


def stats(self: BaseClient, days: int | None = None) -> Flow[StatsResponse]:
    """Sum up the use over the last `days`, which the daemon takes to be 30."""
    query = {"days": None if days is None else require_count("days", days)}
    return read(StatsResponse, (yield from self._json(Call("GET", "/v1/stats", query=query))))


def metrics(self: BaseClient) -> Flow[str]:
    """Fetch the daemon's metrics in Prometheus's text format."""
    return (yield from self._connection.send(Call("GET", "/v1/metrics"))).whole().text


def _session_path(session_id: str) -> str:
    return f"/v1/sessions/{require_id('session_id', session_id)}"
