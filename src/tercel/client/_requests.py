"""From a caller's arguments to a request. A mistake raises before anything is sent."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar

from pydantic import ValidationError

from tercel._settings import require_names, require_type
from tercel.client._connection import Call
from tercel.client._replies import first_fault
from tercel.errors import TercelConfigError
from tercel.messages import well_formed
from tercel.tools import Tool, ToolLike, as_tool
from tercel.wire import require_header
from tercel.wire.hawk import (
    ApprovalRequest,
    ChatRequest,
    Message,
    ToolResult,
    ToolSchema,
    WireModel,
    is_valid_id,
)

M = TypeVar("M", bound=WireModel)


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
        place, fault = first_fault(error)
        raise TercelConfigError(f"{place} is not valid: {fault}.") from None


def chat_request(prompt: str | ChatRequest, options: Mapping[str, Any]) -> ChatRequest:
    """The request for `prompt`. Those of the `options` that are set win over a request's own."""
    require_type("prompt", prompt, str | ChatRequest, "text or a ChatRequest")
    # The daemon's types ignore a field that they do not know, which would hide a misspelling.
    if unknown := sorted(options.keys() - ChatOptions.__annotations__.keys()):
        raise TercelConfigError(
            f'a chat has no option "{unknown[0]}".',
            hint=f"the options are {', '.join(ChatOptions.__annotations__)}.",
        )
    fields = {"prompt": prompt} if isinstance(prompt, str) else dict(prompt)
    fields |= {name: value for name, value in options.items() if value is not None}
    request = build(ChatRequest, **(fields | {"tools": _schemas(fields.get("tools"))}))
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
    body = ApprovalRequest(approved=answer)
    return Call("POST", path, body, idempotency_key=_key(key), stream=stream)


def require_id(name: str, value: str) -> str:
    """Return `value` if it is an id. Anything else could lead a path to another route."""
    if not is_valid_id(value):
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
    chosen = "" if given is None else require_header("idempotency_key", given)
    return chosen or secrets.token_hex(16)


def _schemas(tools: Any) -> list[Any] | None:
    if tools is None:
        return None
    if isinstance(tools, str | Mapping | ToolSchema) or not isinstance(tools, Iterable):
        raise TercelConfigError(f"tools must be a list, not a {type(tools).__name__}.")
    return [tool if _is_schema(tool) else _describe(as_tool(tool)) for tool in tools]


def _describe(tool: Tool) -> dict[str, Any]:
    """Options at their defaults are left out, for daemons that do not know them."""
    return tool.to_dict() | {
        "untrusted": tool.untrusted or None,
        "side_effects": None if tool.side_effects else False,
        "examples": list(tool.examples) or None,
    }


def _is_schema(tool: object) -> bool:
    """Whether `tool` is in the wire's form already, and can go as it is."""
    if isinstance(tool, Mapping):
        return tool.keys() <= ToolSchema.model_fields.keys()
    return isinstance(tool, ToolSchema)
