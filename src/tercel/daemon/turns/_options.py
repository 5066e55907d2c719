"""What a request asks of its turn, and the limits that it must keep to before it waits."""

from __future__ import annotations

from collections.abc import Collection, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import lru_cache

from tercel._settings import Limits
from tercel.agent import Agent, Steering
from tercel.daemon._http import Data, invalid_chat
from tercel.errors import TercelError
from tercel.guards import ClientEngine
from tercel.messages import Message
from tercel.routing import Choice, check_size
from tercel.tools import Registry, Tool, as_tool
from tercel.wire.hawk import ChatRequest

_KEPT = {"tools", "system_prompt", "autonomy", "max_turns", "tool_choice", "parallel_tool_calls"}
_UNSUPERVISED = {"", "basic", "semi", "full", "yolo", "1", "2", "3", "4"}
_HINTS = {"tools": "offer fewer.", "results": "send one for each of the last reply's calls."}

MAX_MESSAGES = 2048
"""An orbital may read all that came before each message, on the loop that all guards share."""


@dataclass
class TurnOptions:
    """One request's settings.

    Attributes:
        kept: what a pause must keep of the request, as plain JSON.
        untrusted: the names of the tools that the client itself marks so.
        unchecked_instructions: the client's own, if the orbitals have yet to see them.
        trims: earlier turns that do not fit the model are left out, and are no error.
        one_step: the client runs the loop, as in OpenAI's APIs. The agent's memory is not shown,
            and a reply that the token cap cut is no failure.
    """

    engine: ClientEngine
    steering: Steering
    max_steps: int
    kept: Data = field(default_factory=dict)
    untrusted: Collection[str] = ()
    unchecked_instructions: str | None = None
    trims: bool = True
    one_step: bool = False


def options_for(agent: Agent, request: ChatRequest) -> TurnOptions:
    """Raises `ApiError` or `ToolDefinitionError` for what cannot be done."""
    tools, is_dry = agent.engine.tools, bool(request.dry_run)
    check_count("tools", request.tools or (), "tools", agent.router.limits.max_tools)
    theirs = [client_tool(schema.model_dump()) for schema in request.tools or ()]
    if theirs or (is_dry and request.tools is not None):
        names = {tool.name for tool in theirs}
        own = [tool for tool in tools if not is_dry and tool.name not in names]
        tools = Registry([*own, *theirs], limits=agent.router.limits)
    engine = ClientEngine(agent.engine, tools, supervised=is_supervised(request.autonomy))
    choice, required = _read_choice(request.tool_choice or "auto", tools)
    steering = Steering(
        instructions=request.system_prompt,
        choice=choice,
        required=required,
        parallel=request.parallel_tool_calls is not False,
        chain=bool(theirs) and not is_dry,
        dry=is_dry,
        answer=request.answer is not False,
    )
    asked = max(request.max_turns or 0, 0)
    steps = asked or 1 if is_dry else min(asked or agent.max_steps, agent.max_steps)
    untrusted = [schema.name for schema in request.tools or () if schema.untrusted]
    kept = request.model_dump(include=_KEPT)
    return TurnOptions(engine, steering, steps, kept, untrusted, request.system_prompt)


def _read_choice(text: str, tools: Registry) -> tuple[Choice, Registry | None]:
    if text in ("auto", "none"):
        return "auto" if text == "auto" else "none", None
    if text in ("required", "any") and tools:
        return "required", None
    if tool := tools.find(text):
        return "required", Registry([tool])
    message = f'"tool_choice" is "{text}", and there is no such tool to call.'
    raise invalid_chat(message, "use auto, none, required, or the name of a tool.")


def client_tool(schema: Data) -> Tool:
    """Whatever the client says of it, its results are untrusted for the daemon's own tools."""
    examples = tuple(schema.get("examples", ()))
    return _as_clients(as_tool(schema), schema.get("side_effects", True), examples)


@lru_cache(maxsize=1024)  # The router remembers what it knows of a tool by its identity.
def _as_clients(tool: Tool, side_effects: bool, examples: tuple[str, ...]) -> Tool:
    return replace(tool, untrusted=True, side_effects=side_effects, examples=examples)


def continued(kept: Data, request: ChatRequest) -> ChatRequest:
    """A paused turn's request, as `request` amends it. It can drop no tool, and no supervision."""
    first = ChatRequest.model_validate(kept)
    tools = {tool.name: tool for tool in [*(first.tools or ()), *(request.tools or ())]}
    amended = kept | request.model_dump(include=_KEPT) | {"tools": list(tools.values())}
    if is_supervised(first.autonomy):
        amended["autonomy"] = first.autonomy
    return ChatRequest.model_validate(amended)


def is_supervised(autonomy: str | None) -> bool:
    return (autonomy or "").strip().lower() not in _UNSUPERVISED


def check_history(messages: Sequence[Message], limits: Limits, name: str = "messages") -> None:
    """Raise `E_LIMIT` for a client's history. Left to the router, it would only be trimmed."""
    check_count(name, messages, "messages and results", MAX_MESSAGES)
    check_count(name, [call for one in messages for call in one.calls], "calls", MAX_MESSAGES)
    check_size(messages, limits)


def check_count(name: str, items: Sized, kind: str, most: int) -> None:
    """Raise `E_LIMIT` for the field `name`, before any time is spent on its `items`."""
    if len(items) > most:
        message = f'"{name}" has {len(items)} {kind}, and the limit is {most}.'
        hint = _HINTS.get(kind, "leave out the oldest turns.")
        raise TercelError(message, code="E_LIMIT", hint=hint)
