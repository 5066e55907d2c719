"""The two clients, and the search for a daemon that answers them.

To add a route, write it in `AsyncHawkClient` and name it in `HawkClient`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self, Unpack

from tercel._settings import DEFAULT_LIMITS, require_count, require_type
from tercel.client._connection import (
    PORT,
    Call,
    Connection,
    RetryConfig,
    Source,
    Transport,
    blocking,
    find_address,
    find_key,
    loopback,
    run,
)
from tercel.client._replies import HawkAPIError, M, NotFoundError, read, read_page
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
from tercel.client._stream import OpeningStream, blocking_stream
from tercel.tools import ToolLike
from tercel.wire import hawk
from tercel.wire.hawk import Approval, ChatRequest, ChatResponse, SessionSummary

_SESSIONS_PER_PAGE = 1000


class _Client(Connection):
    async def _fetch(self, kind: type[M], call: Call) -> M:
        return read(kind, (await self._send(call)).json())

    async def _get(self, path: str, **query: Any) -> Any:
        return (await self._send(Call("GET", path, query=_checked(**query)))).json()


class AsyncHawkClient(_Client):
    """`HawkClient` for asyncio. The tasks of one event loop can share one."""

    _is_async = True

    async def health(self) -> hawk.HealthResponse:
        """Ask whether the daemon is up, and what it is."""
        health = read(hawk.HealthResponse, await self._get("/v1/health"))
        self._features = health.features
        return health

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
        return (await self._send(chat_call(chat_request(prompt, options), idempotency_key))).chat()

    def chat_stream(
        self,
        prompt: str | ChatRequest = "",
        *,
        idempotency_key: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> OpeningStream:
        """Take one turn as `chat` does, and return a reader as soon as the reply begins."""
        call = chat_call(chat_request(prompt, options), idempotency_key, stream=True)
        return OpeningStream(lambda: self._send(call))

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
        loop = ToolLoop(self, request, tools, context, max_rounds, max_result_chars)
        if not isinstance(prompt, ChatResponse):
            prompt = (await self._send(chat_call(loop.request))).chat()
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
        return (await self._send(approval_call(approval_id, approved, idempotency_key))).chat()

    def answer_approval_stream(
        self,
        approval_id: str,
        approved: bool | Iterable[str],
        *,
        idempotency_key: str | None = None,
    ) -> OpeningStream:
        """Answer as `answer_approval` does, and return a reader as soon as the reply begins."""
        call = approval_call(approval_id, approved, idempotency_key, stream=True)
        return OpeningStream(lambda: self._send(call))

    async def sessions(self, offset: int = 0, limit: int | None = None) -> list[SessionSummary]:
        """List the sessions from `offset` on: all of them, or at most `limit`."""
        require_count("offset", offset, 0)
        if limit is not None:
            require_count("limit", limit)
        found: list[SessionSummary] = []
        while True:
            # Always a page: asked for none, tercel's daemon lists only its latest sessions.
            size = limit - len(found) if limit else _SESSIONS_PER_PAGE
            query = {"offset": offset + len(found) or None, "limit": size}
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
        reply = await self._send(Call("POST", "/v1/marks", body))
        return read_page(hawk.ToolCall, reply.json()).data

    async def messages(
        self, session_id: str, offset: int = 0, limit: int = 50
    ) -> hawk.PaginatedResponse[hawk.Message]:
        """Fetch one page of a session's messages, oldest first."""
        path, limit = f"{_session_path(session_id)}/messages", require_count("limit", limit)
        return read_page(hawk.Message, await self._get(path, offset=offset, limit=limit))

    async def delete_session(self, session_id: str) -> None:
        """Delete a session and its messages."""
        await self._send(Call("DELETE", _session_path(session_id)))

    async def stats(self, days: int | None = None) -> hawk.StatsResponse:
        """Sum up the use over the last `days`, which the daemon takes to be 30."""
        return read(hawk.StatsResponse, await self._get("/v1/stats", days=days))

    async def models(self) -> list[str]:
        """Name the models that the daemon serves."""
        return [model.id for model in read_page(_Model, await self._get("/v1/models")).data]

    async def metrics(self) -> str:
        """Fetch the daemon's metrics in Prometheus's text format."""
        return (await self._send(Call("GET", "/v1/metrics"))).response.text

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
        await self._send(Call("DELETE", _memory_path("link", id), query=_checked(scope=scope)))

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
        query = _checked(scope=scope, erase=erase or None, turns=turns or None)
        await self._send(Call("DELETE", _memory_path("forget", id), query=query))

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
        await self._http.aclose() if self._is_async else self._http.close()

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


@dataclass(frozen=True)
class DaemonInfo:
    """A daemon that answered. `base_url` leaves out any credentials, so it is safe to show."""

    base_url: str
    _: KW_ONLY
    api_key: str | None = field(repr=False)
    source: Source
    health: hawk.HealthResponse


def discover(
    base_url: str | None = None,
    api_key: str | None = None,
    *,
    ports: Iterable[int] = (PORT,),
    timeout: float = 2.0,
    transport: Transport | None = None,
) -> DaemonInfo | None:
    """Return the first daemon whose health is good, or `None`. No key is sent on the way.

    An address in `base_url`, or else in `HAWK_BASE_URL`, is the only one tried: prompts meant for
    one daemon must not go to another. Without one, the run file's is tried, then each of `ports`
    on 127.0.0.1, for `timeout` seconds each.
    """
    return run(
        _discover(HawkClient, base_url, api_key, ports, timeout=timeout, transport=transport)
    )


async def adiscover(
    base_url: str | None = None,
    api_key: str | None = None,
    *,
    ports: Iterable[int] = (PORT,),
    timeout: float = 2.0,
    transport: Transport | None = None,
) -> DaemonInfo | None:
    """`discover` for asyncio."""
    return await _discover(
        AsyncHawkClient, base_url, api_key, ports, timeout=timeout, transport=transport
    )


async def _discover(
    kind: type[Any], base_url: str | None, api_key: str | None, ports: Iterable[int], **options: Any
) -> DaemonInfo | None:
    require_type("ports", ports, Iterable, "a list of ports")
    guesses, found = list(map(loopback, ports)), find_address(base_url)
    candidates = dict([found] if found else [])
    for address in guesses if found is None or found[1] == "run_file" else ():
        candidates.setdefault(address, "port")
    for address, source in candidates.items():
        key, once = find_key(address, base_url, api_key), RetryConfig(0)
        client = kind(str(address) if source == "port" else base_url, "", once, **options)
        try:
            health = await AsyncHawkClient.health(client)
        except HawkAPIError:
            continue
        finally:
            if options["transport"] is None:  # The caller's own stays open.
                await AsyncHawkClient.close(client)
        # Many servers say {"status": "ok"}. On a port that is only a guess, that is not enough.
        is_daemon = source != "port" or health.model_fields_set & {"uptime", "active_sessions"}
        if health.status == "ok" and is_daemon:
            return DaemonInfo(str(address), api_key=key, source=source, health=health)
    return None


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
