"""The two clients. Each route is written once, as a flow, so that they cannot drift apart.

To add one, write its flow and name it in both classes.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self, Unpack

from tercel._settings import require_count, require_type
from tercel.client._connection import Call, Connection, Transport
from tercel.client._endpoint import find_address, given_key, loopback
from tercel.client._errors import NotFoundError
from tercel.client._flow import Flow, awaiting, blocking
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
from tercel.client._retry import RetryConfig, _read_config
from tercel.client._stream import Stream, awaiting_stream, blocking_stream
from tercel.client._tool_loop import DEFAULT_MAX_RESULT_CHARS, DEFAULT_MAX_ROUNDS, ToolLoop
from tercel.tools import ToolLike
from tercel.wire import DEFAULT_MAX_REPLY_BYTES
from tercel.wire.hawk import (
    Approval,
    CancelRequest,
    CancelResponse,
    ChatRequest,
    ChatResponse,
    CreateSessionRequest,
    HealthResponse,
    LinkRequest,
    MarkRequest,
    MemoryEdge,
    MemoryGraph,
    MemoryNode,
    MemoryTraces,
    Message,
    PaginatedResponse,
    ReadyResponse,
    RecallRequest,
    RememberRequest,
    SessionDetail,
    SessionSummary,
    StatsResponse,
    ToolCall,
    UpdateSessionRequest,
    WireModel,
)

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


def update_session(
    self: BaseClient, session_id: str, *, name: str | None = None, autonomy: str | None = None
) -> Flow[SessionDetail]:
    """Rename a session, or set the `autonomy` of all its turns."""
    body = build(UpdateSessionRequest, name=name, autonomy=autonomy)
    call = Call("PATCH", _session_path(session_id), body)
    return read(SessionDetail, (yield from self._json(call)))


def mark(
    self: BaseClient,
    session_id: str,
    position: int,
    calls: str | Sequence[Mapping[str, Any]] | None = None,
    *,
    tools: Iterable[ToolLike] | None = None,
) -> Flow[list[ToolCall]]:
    """Store the turn at a reply's `position` as a case, with the right `calls` or else its own."""
    offered = chat_request("", {"tools": tools}).tools
    body = build(MarkRequest, session_id=session_id, position=position, calls=calls, tools=offered)
    return [read(ToolCall, one) for one in (yield from self._json(Call("POST", "/v1/marks", body)))]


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


class _Model(WireModel):
    id: str


def models(self: BaseClient) -> Flow[list[str]]:
    """Name the models that the daemon serves."""
    listed = read_page(_Model, (yield from self._json(Call("GET", "/v1/models"))))
    return [model.id for model in listed.data]


def metrics(self: BaseClient) -> Flow[str]:
    """Fetch the daemon's metrics in Prometheus's text format."""
    return (yield from self._connection.send(Call("GET", "/v1/metrics"))).whole().text


def _session_path(session_id: str) -> str:
    return f"/v1/sessions/{require_id('session_id', session_id)}"


def remember(
    self: BaseClient,
    content: str,
    type: str | None = None,
    *,
    summary: str | None = None,
    tags: str | Sequence[str] | None = None,
    project: str | None = None,
    session: str | None = None,
    agent: str | None = None,
    supersedes: str | None = None,
    scope: str | None = None,
) -> Flow[MemoryNode]:
    """Store a fact in the daemon's memory. `supersedes` is the id of the node that it replaces."""
    body = build(
        RememberRequest,
        content=content,
        summary=summary,
        tags=tags,
        session=session,
        agent=agent,
        supersedes=supersedes,
        **_labels(type=type, project=project, scope=scope),
    )
    return read(MemoryNode, (yield from self._json(Call("POST", "/v1/memory/remember", body))))


def recall(
    self: BaseClient,
    query: str,
    *,
    limit: int | None = None,
    depth: int | None = None,
    type: str | None = None,
    project: str | None = None,
    scope: str | None = None,
) -> Flow[MemoryGraph]:
    """Fetch the current facts that fit `query`, the best first."""
    labels = _labels(type=type, project=project, scope=scope)
    body = build(RecallRequest, query=query, limit=limit, depth=depth, **labels)
    return _graph(self, Call("POST", "/v1/memory/recall", body, repeatable=True))


def link(
    self: BaseClient, from_id: str, to_id: str, type: str | None = None, *, scope: str | None = None
) -> Flow[MemoryEdge]:
    """Add an edge between two facts, or fetch the one that is there."""
    body = build(LinkRequest, from_id=from_id, to_id=to_id, **_labels(type=type, scope=scope))
    call = Call("POST", "/v1/memory/link", body, repeatable=True)
    return read(MemoryEdge, (yield from self._json(call)))


def unlink(self: BaseClient, id: str, *, scope: str | None = None) -> Flow[None]:
    """Remove the edge with this id."""
    yield from self._connection.send(Call("DELETE", _path("link", id), query=_labels(scope=scope)))


def subgraph(
    self: BaseClient,
    id: str,
    depth: int | None = None,
    *,
    limit: int | None = None,
    scope: str | None = None,
) -> Flow[MemoryGraph]:
    """Fetch a fact, then those within `depth` edges of it."""
    query = {**_counts(depth=depth, limit=limit), **_labels(scope=scope)}
    return _graph(self, Call("GET", _path("subgraph", id), query=query))


def forget(
    self: BaseClient, id: str, *, erase: bool = False, turns: bool = False, scope: str | None = None
) -> Flow[None]:
    """Forget a fact for good. `erase` removes its text too, and `turns` that of its `traces`."""
    query = _labels(scope=scope)
    for name, flag in {"erase": erase, "turns": turns}.items():
        require_type(name, flag, bool, "True or False")
        query[name] = "true" if flag else None
    yield from self._connection.send(Call("DELETE", _path("forget", id), query=query))


def traces(self: BaseClient, id: str, *, scope: str | None = None) -> Flow[MemoryTraces]:
    """Fetch a fact's earlier versions, and the turns that told it."""
    call = Call("GET", _path("traces", id), query=_labels(scope=scope))
    return read(MemoryTraces, (yield from self._json(call)))


def browse(
    self: BaseClient,
    *,
    limit: int | None = None,
    offset: int | None = None,
    type: str | None = None,
    project: str | None = None,
    scope: str | None = None,
) -> Flow[MemoryGraph]:
    """Fetch the latest facts, and the edges between them."""
    labels = _labels(type=type, project=project, scope=scope)
    query = {**_counts(limit=limit, offset=offset), **labels}
    return _graph(self, Call("GET", "/v1/memory/graph", query=query))


def _graph(client: BaseClient, call: Call) -> Flow[MemoryGraph]:
    return read(MemoryGraph, (yield from client._json(call)))


def _labels(**given: str | None) -> dict[str, str | None]:
    return {name: require_label(name, value) for name, value in given.items()}


def _counts(**given: int | None) -> dict[str, int]:
    return {name: require_count(name, n, 0) for name, n in given.items() if n is not None}


def _path(route: str, key: str) -> str:
    return f"/v1/memory/{route}/{require_id('id', key)}"


class HawkClient(BaseClient):
    """A client for a daemon that speaks the Hawk protocol. Threads can share one."""

    _is_async = False

    health = blocking(health)
    ready = blocking(ready)
    chat = blocking(chat)
    chat_stream = blocking_stream(chat_stream)
    chat_with_tools = blocking(chat_with_tools)
    cancel = blocking(cancel)
    approvals = blocking(approvals)
    answer_approval = blocking(answer_approval)
    answer_approval_stream = blocking_stream(answer_approval_stream)
    sessions = blocking(sessions)
    create_session = blocking(create_session)
    session = blocking(session)
    update_session = blocking(update_session)
    mark = blocking(mark)
    messages = blocking(messages)
    delete_session = blocking(delete_session)
    stats = blocking(stats)
    models = blocking(models)
    metrics = blocking(metrics)
    remember = blocking(remember)
    recall = blocking(recall)
    link = blocking(link)
    unlink = blocking(unlink)
    subgraph = blocking(subgraph)
    forget = blocking(forget)
    traces = blocking(traces)
    browse = blocking(browse)
    close = blocking(close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncHawkClient(BaseClient):
    """`HawkClient` for asyncio. The tasks of one event loop can share one."""

    _is_async = True

    health = awaiting(health)
    ready = awaiting(ready)
    chat = awaiting(chat)
    chat_stream = awaiting_stream(chat_stream)
    chat_with_tools = awaiting(chat_with_tools)
    cancel = awaiting(cancel)
    approvals = awaiting(approvals)
    answer_approval = awaiting(answer_approval)
    answer_approval_stream = awaiting_stream(answer_approval_stream)
    sessions = awaiting(sessions)
    create_session = awaiting(create_session)
    session = awaiting(session)
    update_session = awaiting(update_session)
    mark = awaiting(mark)
    messages = awaiting(messages)
    delete_session = awaiting(delete_session)
    stats = awaiting(stats)
    models = awaiting(models)
    metrics = awaiting(metrics)
    remember = awaiting(remember)
    recall = awaiting(recall)
    link = awaiting(link)
    unlink = awaiting(unlink)
    subgraph = awaiting(subgraph)
    forget = awaiting(forget)
    traces = awaiting(traces)
    browse = awaiting(browse)
    close = aclose = awaiting(close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
