"""The two clients. To add a route, write it in `AsyncHawkClient` and name it in `HawkClient`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Self, Unpack

from tercel._settings import DEFAULT_LIMITS, require_count, require_type
from tercel.client._connection import Call, Connection, RetryConfig, Transport
from tercel.client._discovery import find_address, find_key, loopback
from tercel.client._errors import NotFoundError
from tercel.client._replies import M, read, read_page
from tercel.client._requests import (
    DEFAULT_MAX_ROUNDS,
    ChatOptions,
    ToolLoop,
    TurnOptions,
    approval_call,
    build,
    chat_call,
    chat_request,
    require_id,
    require_label,
)
from tercel.client._stream import Reader, blocking_stream, opening, reader_of
from tercel.client._twins import blocking
from tercel.tools import ToolLike
from tercel.wire import DEFAULT_MAX_REPLY_BYTES, hawk
from tercel.wire.hawk import Approval, ChatRequest, ChatResponse, SessionSummary

# A chat may queue behind others, and then take several passes of a model on a CPU.
_DEFAULT_TIMEOUT_SECONDS = 600.0


class _Client:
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
        require_type("retry_config", retry_config, RetryConfig | None, "a RetryConfig")
        address, _ = find_address(base_url) or (loopback(), None)
        key = partial(find_key, address, base_url, api_key)
        self.base_url = str(address)  # Less any credentials.
        self.retry_config = retry_config or RetryConfig()
        self._connection = Connection(
            address, key, self.retry_config, timeout, transport, max_reply_bytes, self._is_async
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.base_url}>"

    async def _fetch(self, kind: type[M], call: Call) -> M:
        return read(kind, (await self._connection.send(call)).json())

    async def _get(self, path: str, **query: Any) -> Any:
        return (await self._connection.send(Call("GET", path, query=_checked(**query)))).json()

    async def _delete(self, path: str, **query: Any) -> None:
        await self._connection.send(Call("DELETE", path, query=_checked(**query)))

    async def _chat(self, call: Call) -> ChatResponse:
        return (await self._connection.send(call)).chat()


class AsyncHawkClient(_Client):
    """`HawkClient` for asyncio. The tasks of one event loop can share one."""

    _is_async = True

    async def health(self) -> hawk.HealthResponse:
        """Ask whether the daemon is up, and what it is."""
        return await self._connection.health()

    async def ready(self) -> hawk.ReadyResponse:
        """Ask whether the daemon can take a chat now. A no is an answer, not an error."""
        return await self._fetch(hawk.ReadyResponse, Call("GET", "/v1/ready", accepted=503))

    async def chat(
        self,
        prompt: str | ChatRequest = "",
        *,
        idempotency_key: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> ChatResponse:
        """Take one turn, in a new session unless `session_id` is given.

        Args:
            idempotency_key: names this turn, so that even a later process can ask for it again
                without running it twice. By default each call has its own.
            options: the fields of `ChatRequest`. Those not set are not sent.
        """
        return await self._chat(chat_call(chat_request(prompt, options), idempotency_key))

    @opening
    async def chat_stream(
        self,
        prompt: str | ChatRequest = "",
        *,
        idempotency_key: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> Reader:
        """Take one turn as `chat` does, and return a reader as soon as the reply begins."""
        call = chat_call(chat_request(prompt, options), idempotency_key, stream=True)
        return reader_of(await self._connection.send(call))

    async def chat_with_tools(
        self,
        prompt: str | ChatRequest | ChatResponse,
        tools: Iterable[ToolLike],
        max_rounds: int = DEFAULT_MAX_ROUNDS,
        *,
        context: Mapping[str, Any] | None = None,
        max_result_chars: int = DEFAULT_LIMITS.max_result_chars,
        **options: Unpack[TurnOptions],
    ) -> ChatResponse:
        """Take one turn with `tools` that run in this process, and return its last reply.

        A tool's failure goes to the model, and is not raised. A reply with the status `approval` is
        returned too: pass the reply of `answer_approval` as `prompt` to go on.

        Args:
            prompt: what to ask, or a reply whose `tool_calls` are still to be run.
            max_rounds: the most replies to take; `ToolLoopError` if the last still has calls.
            context: the values of `Injected` parameters.
            max_result_chars: where a result is cut, with a mark.
        """
        request = chat_request("" if isinstance(prompt, ChatResponse) else prompt, options)
        loop = ToolLoop(self._connection, request, tools, context, max_rounds, max_result_chars)
        if not isinstance(prompt, ChatResponse):
            prompt = await self._chat(chat_call(loop.request))
        return await loop.finish(prompt)

    async def cancel(self, session_id: str) -> bool:
        """Stop the session's running turn, and say whether there was one."""
        body = hawk.CancelRequest(session_id=require_id("session_id", session_id))
        try:
            answer = await self._fetch(hawk.CancelResponse, Call("POST", "/v1/cancel", body))
        except NotFoundError:
            return False
        return answer.cancelled

    async def approvals(self, session_id: str | None = None) -> list[Approval]:
        """List the turns that wait for approval, in one session or in all."""
        return read_page(Approval, await self._get("/v1/approvals", session_id=session_id)).data

    async def answer_approval(
        self,
        approval_id: str,
        approved: bool | Iterable[str],
        *,
        idempotency_key: str | None = None,
    ) -> ChatResponse:
        """Let a paused turn go on, with all its calls, with none, or with those of the ids."""
        return await self._chat(approval_call(approval_id, approved, idempotency_key))

    @opening
    async def answer_approval_stream(
        self,
        approval_id: str,
        approved: bool | Iterable[str],
        *,
        idempotency_key: str | None = None,
    ) -> Reader:
        """Answer as `answer_approval` does, and return a reader as soon as the reply begins."""
        call = approval_call(approval_id, approved, idempotency_key, stream=True)
        return reader_of(await self._connection.send(call))

    async def sessions(self, offset: int = 0, limit: int | None = None) -> list[SessionSummary]:
        """List the sessions from `offset` on: all of them, or at most `limit`."""
        require_count("offset", offset, 0)
        if limit is not None:
            require_count("limit", limit)
        found: list[SessionSummary] = []
        while True:
            query = {"offset": offset + len(found) or None, "limit": limit and limit - len(found)}
            page = read_page(SessionSummary, data := await self._get("/v1/sessions", **query))
            if not isinstance(data, dict):  # The original daemon ignores the query.
                return page.data[offset:][:limit]
            if found and page.data[:1] == found[:1]:  # Such a daemon's pages would never end.
                return found
            found += page.data
            if not (page.has_more and page.data) or (limit and len(found) >= limit):
                return found[:limit]

    async def create_session(
        self,
        *,
        model: str | None = None,
        cwd: str | None = None,
        name: str | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> SessionSummary:
        """Start an empty session. A chat with no `session_id` starts one by itself."""
        body = build(hawk.CreateSessionRequest, model=model, cwd=cwd, name=name, metadata=metadata)
        for key, value in (body.metadata or {}).items():
            require_label(f"metadata[{key!r}]", value)
        return await self._fetch(SessionSummary, Call("POST", "/v1/sessions", body))

    async def session(self, session_id: str) -> hawk.SessionDetail:
        """Describe one session."""
        return read(hawk.SessionDetail, await self._get(_session_path(session_id)))

    async def update_session(
        self, session_id: str, *, name: str | None = None, autonomy: str | None = None
    ) -> hawk.SessionDetail:
        """Rename a session, or set the `autonomy` of all its turns."""
        body = build(hawk.UpdateSessionRequest, name=name, autonomy=autonomy)
        return await self._fetch(hawk.SessionDetail, Call("PATCH", _session_path(session_id), body))

    async def mark(
        self,
        session_id: str,
        position: int,
        calls: str | Sequence[Mapping[str, Any]] | None = None,
        *,
        tools: Iterable[ToolLike] | None = None,
    ) -> list[hawk.ToolCall]:
        """Store the turn at a reply's `position` as a case, with the right `calls` or its own."""
        case = {"calls": calls, "tools": chat_request("", {"tools": tools}).tools}
        body = build(hawk.MarkRequest, session_id=session_id, position=position, **case)
        reply = await self._connection.send(Call("POST", "/v1/marks", body))
        return [read(hawk.ToolCall, one) for one in reply.json()]

    async def messages(
        self, session_id: str, offset: int = 0, limit: int = 50
    ) -> hawk.PaginatedResponse[hawk.Message]:
        """Fetch one page of a session's messages, oldest first."""
        path, limit = f"{_session_path(session_id)}/messages", require_count("limit", limit)
        return read_page(hawk.Message, await self._get(path, offset=offset, limit=limit))

    async def delete_session(self, session_id: str) -> None:
        """Delete a session and its messages."""
        await self._delete(_session_path(session_id))

    async def stats(self, days: int | None = None) -> hawk.StatsResponse:
        """Sum up the use over the last `days`, which the daemon takes to be 30."""
        return read(hawk.StatsResponse, await self._get("/v1/stats", days=days))

    async def models(self) -> list[str]:
        """Name the models that the daemon serves."""
        return [model.id for model in read_page(_Model, await self._get("/v1/models")).data]

    async def metrics(self) -> str:
        """Fetch the daemon's metrics in Prometheus's text format."""
        return (await self._connection.send(Call("GET", "/v1/metrics"))).whole().text

    async def remember(
        self,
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
    ) -> hawk.MemoryNode:
        """Store a fact in the daemon's memory. `supersedes` is the id of the one it replaces."""
        fact = {"content": content, "summary": summary, "tags": tags, "supersedes": supersedes}
        labels = _checked(type=type, project=project, scope=scope)
        body = build(hawk.RememberRequest, **fact, **labels, session=session, agent=agent)
        return await self._fetch(hawk.MemoryNode, Call("POST", "/v1/memory/remember", body))

    async def recall(
        self,
        query: str,
        *,
        limit: int | None = None,
        depth: int | None = None,
        type: str | None = None,
        project: str | None = None,
        scope: str | None = None,
    ) -> hawk.MemoryGraph:
        """Fetch the current facts that fit `query`, the best first."""
        fields = _checked(limit=limit, depth=depth, type=type, project=project, scope=scope)
        body = build(hawk.RecallRequest, query=query, **fields)
        call = Call("POST", "/v1/memory/recall", body, repeatable=True)
        return await self._fetch(hawk.MemoryGraph, call)

    async def link(
        self, from_id: str, to_id: str, type: str | None = None, *, scope: str | None = None
    ) -> hawk.MemoryEdge:
        """Add an edge between two facts, or fetch the one that is there."""
        labels = _checked(type=type, scope=scope)
        body = build(hawk.LinkRequest, from_id=from_id, to_id=to_id, **labels)
        call = Call("POST", "/v1/memory/link", body, repeatable=True)
        return await self._fetch(hawk.MemoryEdge, call)

    async def unlink(self, id: str, *, scope: str | None = None) -> None:
        """Remove the edge with this id."""
        await self._delete(_memory_path("link", id), scope=scope)

    async def subgraph(
        self,
        id: str,
        depth: int | None = None,
        *,
        limit: int | None = None,
        scope: str | None = None,
    ) -> hawk.MemoryGraph:
        """Fetch a fact, then those within `depth` edges of it."""
        data = await self._get(_memory_path("subgraph", id), depth=depth, limit=limit, scope=scope)
        return read(hawk.MemoryGraph, data)

    async def forget(
        self, id: str, *, erase: bool = False, turns: bool = False, scope: str | None = None
    ) -> None:
        """Forget a fact for good. `erase` removes its text too, and `turns` that of its traces."""
        path = _memory_path("forget", id)
        await self._delete(path, scope=scope, erase=erase or None, turns=turns or None)

    async def traces(self, id: str, *, scope: str | None = None) -> hawk.MemoryTraces:
        """Fetch a fact's earlier versions, and the turns that told it."""
        return read(hawk.MemoryTraces, await self._get(_memory_path("traces", id), scope=scope))

    async def browse(
        self,
        *,
        limit: int | None = None,
        offset: int | None = None,
        type: str | None = None,
        project: str | None = None,
        scope: str | None = None,
    ) -> hawk.MemoryGraph:
        """Fetch the latest facts, and the edges between them."""
        query = {"limit": limit, "offset": offset, "type": type, "project": project, "scope": scope}
        return read(hawk.MemoryGraph, await self._get("/v1/memory/graph", **query))

    async def close(self) -> None:
        """Close every connection, those of open streams too."""
        await self._connection.close()

    aclose = close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class HawkClient(_Client):
    """A client for a daemon that speaks the Hawk protocol. Threads can share one."""

    _is_async = False

    health = blocking(AsyncHawkClient.health)
    ready = blocking(AsyncHawkClient.ready)
    chat = blocking(AsyncHawkClient.chat)
    chat_stream = blocking_stream(AsyncHawkClient.chat_stream)
    chat_with_tools = blocking(AsyncHawkClient.chat_with_tools)
    cancel = blocking(AsyncHawkClient.cancel)
    approvals = blocking(AsyncHawkClient.approvals)
    answer_approval = blocking(AsyncHawkClient.answer_approval)
    answer_approval_stream = blocking_stream(AsyncHawkClient.answer_approval_stream)
    sessions = blocking(AsyncHawkClient.sessions)
    create_session = blocking(AsyncHawkClient.create_session)
    session = blocking(AsyncHawkClient.session)
    update_session = blocking(AsyncHawkClient.update_session)
    mark = blocking(AsyncHawkClient.mark)
    messages = blocking(AsyncHawkClient.messages)
    delete_session = blocking(AsyncHawkClient.delete_session)
    stats = blocking(AsyncHawkClient.stats)
    models = blocking(AsyncHawkClient.models)
    metrics = blocking(AsyncHawkClient.metrics)
    remember = blocking(AsyncHawkClient.remember)
    recall = blocking(AsyncHawkClient.recall)
    link = blocking(AsyncHawkClient.link)
    unlink = blocking(AsyncHawkClient.unlink)
    subgraph = blocking(AsyncHawkClient.subgraph)
    forget = blocking(AsyncHawkClient.forget)
    traces = blocking(AsyncHawkClient.traces)
    browse = blocking(AsyncHawkClient.browse)
    close = blocking(AsyncHawkClient.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Model(hawk.WireModel):
    id: str


def _checked(**fields: Any) -> dict[str, Any]:
    """The `fields` that are set. A name means the same on every route, and so has one check."""
    given = {name: value for name, value in fields.items() if value is not None}
    for name, value in given.items():
        if name in ("offset", "limit", "depth", "days"):
            require_count(name, value, 1 if name == "days" else 0)
        elif name in ("erase", "turns"):
            require_type(name, value, bool, "True or False")
        else:
            (require_id if name == "session_id" else require_label)(name, value)
    return given


def _session_path(session_id: str) -> str:
    return f"/v1/sessions/{require_id('session_id', session_id)}"


def _memory_path(route: str, key: str) -> str:
    return f"/v1/memory/{route}/{require_id('id', key)}"
