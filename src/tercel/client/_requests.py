"""From a caller's arguments to requests, and a turn whose tools run in this process.

A mistake raises before anything is sent.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypedDict

from pydantic import ValidationError

from tercel._effects import effects_of
from tercel._runtime import acall
from tercel._settings import DEFAULT_LIMITS, require_count, require_names, require_type
from tercel.client._connection import Call, Connection
from tercel.client._replies import HawkAPIError, M, Reply, ToolLoopError
from tercel.errors import CallError, TercelConfigError
from tercel.messages import CallResult, ToolCall, well_formed
from tercel.tools import (
    Registry,
    ToolLike,
    as_tool,
    execute,
    no_function,
    read_context,
    render_result,
)
from tercel.wire import hawk, require_header
from tercel.wire.hawk import ChatRequest, ChatResponse, Message, ToolResult, ToolSchema

DEFAULT_MAX_ROUNDS = 10


class TurnOptions(TypedDict, total=False):
    session_id: str | None
    model: str | None
    agent: str | None
    max_turns: int | None
    autonomy: str | None
    cwd: str | None
    messages: Sequence[Message | Mapping[str, Any]] | None
    system_prompt: str | None
    temperature: float | None
    top_p: float | None
    tool_choice: str | None
    parallel_tool_calls: bool | None
    dry_run: bool | None
    answer: bool | None


class ChatOptions(TurnOptions, total=False):
    """The fields of `ChatRequest`, as keywords."""

    tools: Iterable[ToolSchema | ToolLike] | None
    tool_results: Sequence[ToolResult | Mapping[str, Any]] | None


def build(kind: type[M], **fields: Any) -> M:
    try:
        return kind(**fields)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise TercelConfigError(f"{place} is not valid: {fault['msg']}.") from None


def chat_request(prompt: str | ChatRequest, options: Mapping[str, Any]) -> ChatRequest:
    """The request for `prompt`. Those of the `options` that are set win over a request's own."""
    require_type("prompt", prompt, str | ChatRequest, "text or a ChatRequest")
    # The daemon's types ignore a field that they do not know, which would hide a misspelling.
    if unknown := sorted(options.keys() - ChatOptions.__annotations__.keys()):
        raise TercelConfigError(
            f'a chat has no option "{unknown[0]}".',
            hint=f"the options are {', '.join(ChatOptions.__annotations__)}.",
        )
    fields: dict[str, Any] = {"prompt": prompt} if isinstance(prompt, str) else dict(prompt)
    fields |= {name: value for name, value in options.items() if value is not None}
    if (tools := fields.get("tools")) is not None:
        if isinstance(tools, str | Mapping | ToolSchema) or not isinstance(tools, Iterable):
            raise TercelConfigError(f"tools must be a list, not a {type(tools).__name__}.")
        fields["tools"] = list(map(_schema, tools))
    request = build(ChatRequest, **fields)
    # The original daemon rejects a field that it does not know even when that is empty.
    for name in ("session_id", "tool_results", "messages", "dry_run"):
        setattr(request, name, getattr(request, name) or None)
    if not request.dry_run:  # There, absent tools stand for the daemon's own.
        request.tools = request.tools or None
    return request


def chat_call(request: ChatRequest, key: str | None = None, *, stream: bool = False) -> Call:
    if request.dry_run:
        return Call("POST", "/v1/chat", request, repeatable=True, stream=stream)
    return Call("POST", "/v1/chat", request, idempotency_key=_key(key), stream=stream)


def approval_call(
    approval_id: str, approved: bool | Iterable[str], key: str | None, *, stream: bool = False
) -> Call:
    answer = approved if isinstance(approved, bool) else list(require_names("approved", approved))
    path = f"/v1/approvals/{require_id('approval_id', approval_id)}"
    body = hawk.ApprovalRequest(approved=answer)
    return Call("POST", path, body, idempotency_key=_key(key), stream=stream)


def require_id(name: str, value: str) -> str:
    """Return `value` if it is an id. Anything else could lead a path to another route."""
    if not hawk.is_valid_id(value):
        raise TercelConfigError(
            f"{name} cannot be {value!r}.",
            hint="an id has 1 to 128 letters, digits, dots, dashes and underscores.",
        )
    return value


def require_label(name: str, value: str | None) -> str | None:
    """Return `value` if it can be sent as it is. Mending it could make two scopes one."""
    require_type(name, value, str | None, "text")
    if value is not None and well_formed(value) != value:
        raise TercelConfigError(f"{name} holds half of a surrogate pair, which UTF-8 cannot carry.")
    return value


def _key(given: str | None) -> str:
    return require_header("idempotency_key", given or "") or secrets.token_hex(16)


def _schema(source: Any) -> Any:
    """A tool in the wire's form. Defaults are left out, for daemons that do not know them."""
    is_flat = isinstance(source, Mapping) and source.keys() <= ToolSchema.model_fields.keys()
    if is_flat or isinstance(source, ToolSchema):
        return source
    tool = as_tool(source)
    return tool.to_dict() | {
        "untrusted": tool.untrusted or None,
        "side_effects": None if tool.side_effects else False,
        "examples": list(tool.examples) or None,
    }


class ToolLoop:
    """The rounds of one turn. A round is one reply of the daemon, and the calls in it."""

    def __init__(
        self,
        connection: Connection,
        request: ChatRequest,
        tools: Iterable[ToolLike],
        context: Mapping[str, Any] | None,
        max_rounds: int,
        max_result_chars: int = DEFAULT_LIMITS.max_result_chars,
        on_reply: Callable[[ChatResponse], None] = lambda _: None,
    ) -> None:
        self._connection, self.on_reply = connection, on_reply
        self._tools = Registry(tools)
        for tool in self._tools:
            if tool.function is None:
                raise no_function(tool)
        self._context = read_context(self._tools, context)
        self._max_rounds = require_count("max_rounds", max_rounds)
        self._max_result_chars = require_count("max_result_chars", max_result_chars)
        self._rounds = 0
        self.request = chat_request(request, {"tools": self._tools})

    async def finish(self, reply: ChatResponse) -> ChatResponse:
        """Go on from `reply` to the one that asks for nothing more."""
        while answer := await self.answer(reply):
            reply = answer.chat()
        return reply

    async def answer(self, reply: ChatResponse, *, stream: bool = False) -> Reply | None:
        """Run the calls of `reply` and send their results; `None` if it ends the turn."""
        self.on_reply(reply)  # At once, since a later round may fail.
        is_over = not (reply.tool_calls and self._tools) or reply.finish_reason == "stop"
        if is_over or self.request.dry_run:
            return None
        self._rounds += 1
        if self._rounds >= self._max_rounds:  # Nobody would hear of these calls' effects.
            error = ToolLoopError(
                f"the model still wants tools after {self._rounds} rounds.",
                hint="raise max_rounds, or pass this error's response to chat_with_tools.",
            )
            error.response = reply
            raise error
        work = partial(self._run, reply)
        results = await acall(work) if self._connection._is_async else work()
        history = [
            *(self.request.messages or ()),
            Message(role="assistant", content=reply.response, tool_use=reply.tool_calls),
            Message(role="tool", tool_results=results),
        ]
        self.request = self.request.model_copy(
            update={"prompt": "", "tool_results": results, "messages": history}
        )
        try:
            return await self._connection._send(chat_call(self.request, stream=stream))
        except HawkAPIError as failure:
            failure.safe_to_repeat = False  # Starting the turn again would run its tools again.
            raise

    def _run(self, reply: ChatResponse) -> list[ToolResult]:
        made: list[CallResult] = []
        with effects_of((self._connection, reply.session_id)):
            for one in reply.tool_calls:
                try:
                    tool, call = self._tools.get(one.name), ToolCall(**dict(one))
                    made.append(execute(tool, call, context=self._context, after=made))
                except CallError as unknown:
                    made.append(CallResult(**dict(one), error=unknown.info))
        show = partial(render_result, max_chars=self._max_result_chars)
        return [ToolResult(tool_use_id=r.id, content=show(r), is_error=bool(r.error)) for r in made]
