"""Tools for MCP clients, behind an agent's guards."""

from __future__ import annotations

import sys
import weakref
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Any, TextIO

import anyio
from mcp import MCPError, stdio_server, types
from mcp.server import Server, ServerRequestContext
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from tercel import __version__
from tercel._runtime import acall, wait
from tercel.agent import Agent
from tercel.errors import CallError, ErrorInfo
from tercel.guards import Atom, Engine, ResultDecision
from tercel.mcp._conversation import Conversation, Pause
from tercel.messages import ToolCall
from tercel.models import DEFAULT_MODEL
from tercel.tools import Tool, ToolLike, jsonable, read_context

Request = ServerRequestContext[Conversation, Any]

_ANSWER_KEY = "approval"
# Some clients accept a form with no required field without showing it to anyone.
_YES_OR_NO: dict[str, Any] = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Allow this call"}},
    "required": ["approve"],
}
_NOBODY_TO_ASK = "The call needs approval, which this client cannot ask for, so it was not made."
_STALE = "That approval is not for this call, or has been used, so the call was not made."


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
