"""Tools for MCP clients, behind an agent's guards."""

from __future__ import annotations

import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TextIO

import anyio
from mcp import MCPError, stdio_server, types
from mcp.server import Server, ServerRequestContext
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from tercel import __version__
from tercel._effects import effects_of
from tercel._runtime import acall, wait
from tercel._settings import DEFAULT_LIMITS
from tercel.agent import Agent
from tercel.errors import CallError, ErrorInfo
from tercel.guards import (
    Atom,
    BlockingTurn,
    CallBudgetOrbital,
    Engine,
    ResultDecision,
    TurnState,
    is_built_in,
    new_id,
)
from tercel.messages import Message, ToolCall
from tercel.models import DEFAULT_MODEL
from tercel.routing import format_call
from tercel.tools import Tool, ToolLike, cut, jsonable, read_context

Request = ServerRequestContext["Conversation", Any]

_ANSWER_KEY = "approval"
# Some clients accept a form with no required field without showing it to anyone.
_YES_OR_NO: dict[str, Any] = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Allow this call"}},
    "required": ["approve"],
}
_NOBODY_TO_ASK = "The call needs approval, which this client cannot ask for, so it was not made."
_STALE = "That approval is not for this call, or has been used, so the call was not made."
_CALLS_KEPT_WHOLE = 100
_CALLS_FOR_OWN_ORBITALS = 1000
_MAX_WAITING = 256


def create_server(
    source: Agent | Atom[Any] | Iterable[ToolLike],
    *,
    name: str = "tercel",
    context: Mapping[str, Any] | None = None,
) -> Server[Any]:
    """Make the SDK's server for some tools, or for those of an agent or an atom. No model is used.

    Each call passes the call and result orbitals, and the rule for untrusted results. Approval is
    asked of the client if it supports elicitation, and else of `approve`; with neither, the call
    is refused.

    Args:
        name: what clients call the server.
        context: the values of the tools' `Injected` parameters, by name.
    """
    service = _Service(source, context)
    return Server(
        name,
        version=__version__,
        lifespan=service.connect,
        on_list_tools=service.list_tools,
        on_call_tool=service.call_tool,
    )


def serve_stdio(server: Server[Any], *, stdout: TextIO | None = None) -> None:
    """Serve one client on stdin and stdout until it hangs up. What tools print goes to stderr.

    Args:
        stdout: a UTF-8 stream to answer on, for a program that has already set stdout aside.
    """

    async def serve() -> None:
        async with stdio_server(stdout=anyio.wrap_file(stdout) if stdout else None) as streams:
            # The SDK diverts the descriptor, but a buffered print could outlast that.
            with redirect_stdout(sys.stderr):
                await server.run(streams[0], streams[1], server.create_initialization_options())

    wait(serve())  # On a loop in this thread, Ctrl-C would wait for the next line of stdin.


class _Service:
    def __init__(
        self, source: Agent | Atom[Any] | Iterable[ToolLike], context: Mapping[str, Any] | None
    ) -> None:
        tools = source.tools if isinstance(source, Agent | Atom) else source
        # An agent checks that tools can be run. Naming a model keeps TERCEL_MODEL out of it.
        plain = Agent(tools, model=DEFAULT_MODEL)
        self._context = read_context(plain.tools, context)
        if isinstance(source, Atom):
            self._engine = source.create_engine()
        else:
            self._engine = (source if isinstance(source, Agent) else plain).engine
        self._pausing_engine = Engine(replace(self._engine.atom, approve=None))
        self._listed = [_describe(tool) for tool in self._engine.tools]
        self._sessions: dict[str, Conversation] = {}

    @asynccontextmanager
    async def connect(self, _: object) -> AsyncIterator[Conversation]:
        yield Conversation(self._context)

    async def list_tools(self, request: Request, _: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=self._listed)

    async def call_tool(
        self, request: Request, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        try:
            self._engine.tools.get(params.name)
        except CallError as error:
            raise MCPError(types.INVALID_PARAMS, error.message) from None
        call = ToolCall(params.name, params.arguments or {})
        conversation, can_ask = self._conversation(request), _can_elicit(request)
        engine = self._pausing_engine if can_ask else self._engine
        if params.request_state is None:
            outcome = await acall(partial(conversation.call, engine, call))
        elif pause := conversation.redeem(params.request_state, call):
            approved = _is_yes((params.input_responses or {}).get(_ANSWER_KEY))
            outcome = await acall(partial(conversation.answer, engine, pause, approved))
        else:
            return _failure(ErrorInfo("E_APPROVAL", _STALE))
        while isinstance(outcome, Pause):
            if not can_ask:
                return _failure(ErrorInfo("E_APPROVAL", _NOBODY_TO_ASK))
            if request.protocol_version in MODERN_PROTOCOL_VERSIONS:
                return _question(outcome, conversation.hold(outcome))
            approved = await _elicit(request, outcome)
            outcome = await acall(partial(conversation.answer, engine, outcome, approved))
        return _result(outcome)

    def _conversation(self, request: Request) -> Conversation:
        """The SDK's lifespan is a connection's, but for streamable HTTP, where it is the app's.

        There a session stands for the connection. Clients with none cannot be told apart, so they
        share one conversation: that asks too often, where one for each request would never ask.
        """
        headers = getattr(request.request, "headers", {})
        key, handshake = headers.get("mcp-session-id"), request.session.client_params
        if not key or not handshake or request.protocol_version in MODERN_PROTOCOL_VERSIONS:
            return request.lifespan_context
        if (conversation := self._sessions.get(key)) is None:
            conversation = self._sessions[key] = Conversation(self._context)
            weakref.finalize(handshake, self._sessions.pop, key, None)  # It ends with the session.
        return conversation


def _describe(tool: Tool) -> types.Tool:
    return types.Tool(
        name=tool.name,
        description=tool.description,
        input_schema=tool.to_dict()["parameters"],
        annotations=types.ToolAnnotations(
            read_only_hint=not tool.side_effects, destructive_hint=tool.side_effects
        ),
    )


def _can_elicit(request: Request) -> bool:
    capabilities = request.session.client_capabilities
    modes = capabilities.elicitation if capabilities else None
    if modes is None or (modes.form is None and modes.url is not None):
        return False
    return request.protocol_version in MODERN_PROTOCOL_VERSIONS or request.session.can_send_request


def _question(pause: Pause, ticket: str) -> types.InputRequiredResult:
    """The newer protocol has the client ask, and then repeat its request with the answer."""
    form = types.ElicitRequestFormParams(message=pause.question, requested_schema=_YES_OR_NO)
    return types.InputRequiredResult(
        input_requests={_ANSWER_KEY: types.ElicitRequest(params=form)}, request_state=ticket
    )


async def _elicit(request: Request, pause: Pause) -> bool:
    try:
        answer = await request.session.elicit_form(pause.question, _YES_OR_NO, request.request_id)
    except (MCPError, ValidationError):
        return False
    return _is_yes(answer)


def _is_yes(answer: object) -> bool:
    if not isinstance(answer, types.ElicitResult) or answer.action != "accept":
        return False
    return (answer.content or {}).get("approve") is True


def _result(decision: ResultDecision) -> types.CallToolResult:
    if decision.result.error:
        return _failure(decision.result.error)
    value = jsonable(decision.result.result)
    return types.CallToolResult(
        content=[types.TextContent(text=jsonable(decision.text))],
        structured_content=value if isinstance(value, dict) else None,
    )


def _failure(error: ErrorInfo) -> types.CallToolResult:
    text = jsonable(str(replace(error, hint=None)))  # Hints are for whoever wrote the tool.
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)


@dataclass(frozen=True)
class Pause:
    """A `call`, as the client made it, that waits for the answer to `question`."""

    call: ToolCall
    question: str
    turn: Mapping[str, Any]


class Conversation:
    """What the guards know of one client's calls. Each call is a turn.

    It may last as long as the server, so its history is bounded. Old calls are dropped tool by
    tool, or harmless calls could push out an untrusted result, or the calls that spent a budget.
    """

    def __init__(self, context: Mapping[str, Any]) -> None:
        self._id, self._context = new_id(), context
        self._lock = threading.Lock()
        self._history: dict[str, tuple[Message, Message]] = {}
        self._recent: deque[str] = deque()
        self._older: defaultdict[str, deque[str]] = defaultdict(deque)  # By tool.
        self._waiting: dict[str, Pause] = {}

    def call(self, engine: Engine, call: ToolCall) -> ResultDecision | Pause:
        """Check `call` and, if it may run, run it. This blocks."""
        # There is no message from a user, so the turn starts past its input.
        return self._take_turn(engine, TurnState(new_id(), self._id).save(), call, None)

    def answer(self, engine: Engine, pause: Pause, approved: bool) -> ResultDecision | Pause:
        return self._take_turn(engine, pause.turn, pause.call, approved)

    def hold(self, pause: Pause) -> str:
        """Keep `pause` until the client comes back with the ticket that this returns."""
        self._waiting[ticket := new_id()] = pause
        if len(self._waiting) > _MAX_WAITING:
            del self._waiting[next(iter(self._waiting))]
        return ticket

    def redeem(self, ticket: str, call: ToolCall) -> Pause | None:
        """A ticket is good once, and only for the call that it was given for."""
        pause = self._waiting.pop(ticket, None)
        return pause if pause and pause.call == replace(call, id=pause.call.id) else None

    def _take_turn(
        self, engine: Engine, saved: Mapping[str, Any], call: ToolCall, approved: bool | None
    ) -> ResultDecision | Pause:
        history = self._enter(engine, call)
        turn = BlockingTurn(engine, engine.resume_turn(saved))
        outcome: ResultDecision | Pause
        try:
            decision = turn.call(call, history, approved=approved)
            if decision.kind == "ask":
                question = f"Allow {format_call(decision.call)}?\nReason: {decision.reason}"
                outcome = Pause(call, question, turn.state.save())
            else:
                with effects_of(self):
                    outcome = turn.perform(decision, history, self._context)
                self._record(call, outcome.text)
        except BaseException as error:
            turn.abort(error)
            raise
        turn.finish()
        return outcome

    def _enter(self, engine: Engine, call: ToolCall) -> list[Message]:
        """Return the other calls. This one counts from now, for those that run beside it."""
        with self._lock:
            others = [one for key, pair in self._history.items() if key != call.id for one in pair]
            if call.id not in self._history:
                untrusted = engine.tools.get(call.name).untrusted
                result = Message("tool", call_id=call.id, untrusted=untrusted)
                self._history[call.id] = Message("assistant", calls=(call,)), result
                self._recent.append(call.id)
            if len(self._recent) > _CALLS_KEPT_WHOLE:
                self._retire(engine, self._recent.popleft())
            return others

    def _retire(self, engine: Engine, call_id: str) -> None:
        """Budgets and provenance need a call, but not its arguments or its result."""
        made, result = self._history[call_id]
        bare = replace(made.calls[0], arguments={})
        self._history[call_id] = replace(made, calls=(bare,)), replace(result, content="")
        (older := self._older[bare.name]).append(call_id)
        # One to spare: a call that comes back with its approval is left out of its own history.
        if len(older) > _calls_needed(engine, bare.name) + 1:
            del self._history[older.popleft()]

    def _record(self, call: ToolCall, text: str) -> None:
        with self._lock:
            if call.id in self._recent:
                made, result = self._history[call.id]
                text = cut(text, DEFAULT_LIMITS.max_result_chars)
                self._history[call.id] = made, replace(result, content=text)


def _calls_needed(engine: Engine, tool: str) -> int:
    """How many of `tool`'s calls the guards must see. The rule for untrusted results needs one."""
    needs = [1]
    for one in (*engine.atom.call_orbitals, *engine.atom.result_orbitals):
        if isinstance(one, CallBudgetOrbital) and one.covers(tool):
            needs.append(one.per_conversation or 0)
        if not is_built_in(one):
            needs.append(_CALLS_FOR_OWN_ORBITALS)  # There is no telling what it counts.
    return max(needs)
