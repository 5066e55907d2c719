"""What a request asks of its turn, and the limits that it must keep to before it waits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from tercel._settings import Limits
from tercel.agent import Agent, Steering
from tercel.daemon._http import Data, invalid_chat
from tercel.errors import TercelError
from tercel.guards import ClientEngine, Marks, TurnState
from tercel.messages import Message
from tercel.routing import Choice, check_size, check_window
from tercel.tools import Registry, Tool, as_tool
from tercel.wire.hawk import ChatRequest

_KEPT = {"tools", "system_prompt", "autonomy", "max_turns", "tool_choice", "parallel_tool_calls"}
_UNSUPERVISED = {"", "basic", "semi", "full", "yolo", "1", "2", "3", "4"}
_CHOICES: dict[str, Choice] = {
    "": "auto",
    "auto": "auto",
    "none": "none",
    "required": "required",
    "any": "required",
}

MAX_MESSAGES = 2048
"""An orbital may read all that came before each message, on the loop that all guards share."""


@dataclass(frozen=True)
class TurnOptions:
    """One request's settings.

    Attributes:
        kept: what a pause must keep of the request, as plain JSON.
        untrusted: the names of the tools that the client itself marks so.
        trims: earlier turns that do not fit the model are left out, and are no error.
        one_step: the client runs the loop, as in OpenAI's APIs. The agent's memory is not shown,
            and a reply that the token cap cut is no failure.
    """

    engine: ClientEngine
    steering: Steering
    max_steps: int
    kept: Data = field(default_factory=dict)
    untrusted: frozenset[str] = frozenset()
    trims: bool = True
    one_step: bool = False

    def with_instructions(self, text: str | None) -> TurnOptions:
        steering = replace(self.steering, instructions=text)
        return replace(self, steering=steering, kept=self.kept | {"system_prompt": text})

    def restore_marks(self, state: TurnState, about: Data) -> None:
        """Tell the turn what this request distrusts, and what `marks_to_keep` left in `about`."""
        kept = _marks_in(about)
        marks = kept._replace(untrusted=[*self.untrusted, *kept.untrusted])
        self.engine.restore_marks(state, marks)

    def marks_to_keep(self, state: TurnState, messages: Sequence[Message], about: Data) -> Data:
        """What a session must remember of untrusted results, as part of its `about`.

        A later request may lack the tool or its mark. A result that came in `messages` is not even
        stored, though the reply that it shaped is.
        """
        return self.engine.marks_after(state, messages, _marks_in(about))._asdict()


def options_for(agent: Agent, request: ChatRequest) -> TurnOptions:
    """Raises `ApiError` or `ToolDefinitionError` for what cannot be done."""
    own, is_dry = agent.engine.tools, bool(request.dry_run)
    theirs = [client_tool(schema.model_dump()) for schema in request.tools or ()]
    tools = own
    if is_dry and request.tools is not None:
        tools = Registry(theirs, limits=agent.router.limits)
    elif theirs:
        names = {tool.name for tool in theirs}
        others = [tool for tool in own if tool.name not in names]
        tools = Registry([*others, *theirs], limits=agent.router.limits)
    engine = ClientEngine(agent.engine, tools, supervised=is_supervised(request.autonomy))
    choice, required = _read_choice(request.tool_choice or "", tools)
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
    untrusted = frozenset(schema.name for schema in request.tools or () if schema.untrusted)
    return TurnOptions(engine, steering, steps, request.model_dump(include=_KEPT), untrusted)


def client_tool(schema: Data) -> Tool:
    """Whatever the client says of it, its results are untrusted for the daemon's own tools."""
    examples = tuple(schema.get("examples", ()))
    return _as_clients(as_tool(schema), schema.get("side_effects", True), examples)


def continued(kept: Data, request: ChatRequest) -> ChatRequest:
    """A paused turn's request, as `request` amends it. It can drop no tool, and no supervision."""
    first = ChatRequest.model_validate(kept)
    tools = {tool.name: tool for tool in [*(first.tools or ()), *(request.tools or ())]}
    amended = kept | request.model_dump(include=_KEPT) | {"tools": list(tools.values())}
    if is_supervised(first.autonomy):
        amended["autonomy"] = first.autonomy
    return ChatRequest.model_validate(amended)


def _marks_in(about: Data) -> Marks:
    return Marks(**{name: about[name] for name in Marks._fields if name in about})


@lru_cache(maxsize=1024)  # The router remembers what it knows of a tool by its identity.
def _as_clients(tool: Tool, side_effects: bool, examples: tuple[str, ...]) -> Tool:
    return replace(tool, untrusted=True, side_effects=side_effects, examples=examples)


def is_supervised(autonomy: str | None) -> bool:
    return (autonomy or "").strip().lower() not in _UNSUPERVISED


def _read_choice(text: str, tools: Registry) -> tuple[Choice, Registry | None]:
    if text in _CHOICES and (tools or _CHOICES[text] != "required"):
        return _CHOICES[text], None
    if tool := tools.find(text):
        return "required", Registry([tool])
    raise invalid_chat(
        f'"tool_choice" is "{text}", and there is no such tool to call.',
        "use auto, none, required, or the name of a tool.",
    )


def check_history(messages: Sequence[Message], limits: Limits, name: str = "messages") -> None:
    """Raise `E_LIMIT` for a client's history. Left to the router, it would only be trimmed."""
    calls, hint = sum(len(message.calls) for message in messages), "leave out the oldest turns."
    _check_count(name, len(messages), "messages and results", MAX_MESSAGES, hint)
    _check_count(name, calls, "calls", MAX_MESSAGES, hint)
    check_size(messages, limits)


def check_items(items: Sequence[object]) -> None:
    _check_count("input", len(items), "items", MAX_MESSAGES, "leave out the oldest turns.")


def check_prompt(prompt: str, agent: Agent) -> None:
    """Refuse one that cannot fit the model, unless an orbital may yet shorten it or answer it."""
    if not agent.engine.enforces("input"):
        check_window([Message("user", prompt)], agent.router.backend)


def check_tools(tools: Sequence[object], limits: Limits) -> None:
    """A registry counts them too, but only once each schema has been read."""
    _check_count("tools", len(tools), "tools", limits.max_tools, "offer fewer.")


def check_results(count: int, limits: Limits) -> None:
    hint = 'send one for each of the last reply\'s "tool_calls".'
    _check_count("tool_results", count, "results", limits.max_calls, hint)


def _check_count(name: str, count: int, kind: str, most: int, hint: str) -> None:
    if count > most:
        message = f'"{name}" has {count} {kind}, and the limit is {most}.'
        raise TercelError(message, code="E_LIMIT", hint=hint)
