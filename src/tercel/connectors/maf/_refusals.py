"""What would get past the guards. Each is refused at build, or in the run that brings it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import agent_framework as af

from tercel.connectors._shared import refusals
from tercel.errors import TercelConfigError

_SERVICE_OPTIONS = ("store", "conversation_id", "continuation_token", "background")
_DRAFT_PARTS = (
    "text",
    "text_reasoning",
    "function_call",
    "usage",
    "data",
    "uri",
    "error",
    "hosted_file",
)


def check_client(client: Any) -> None:
    layers = (af.FunctionInvocationLayer, af.ChatMiddlewareLayer)
    if tuple(kind for kind in type(client).__mro__ if kind in layers) != layers:
        raise TercelConfigError(
            f"{type(client).__name__} does not run middleware for each model call and tool call.",
            hint="inherit FunctionInvocationLayer, ChatMiddlewareLayer and BaseChatClient, "
            "in that order.",
        )
    if client.chat_middleware or client.function_middleware:
        raise refusals.unguardable(
            "the chat client's own middleware",
            "it would run outside the orbitals",
            "move it to MAFConnector(client, middleware=[...]).",
        )
    settings = client.function_invocation_configuration
    if not settings.get("enabled", True) or settings.get("additional_tools"):
        raise refusals.unguardable(
            "a chat client that leaves calls to its caller",
            "no orbital would see the results",
            "remove enabled=False and additional_tools from its function_invocation_configuration.",
        )


def check_agent(agent: Any, run_middleware: Iterable[object] = ()) -> None:
    check_client(agent.client)
    if agent.require_per_service_call_history_persistence:
        raise refusals.unguardable(
            "require_per_service_call_history_persistence",
            "it would store drafts before their check",
            "leave it off; the history is then stored when a run ends.",
        )
    for one in [*agent.middleware, *run_middleware]:
        if isinstance(one, af.MessageInjectionMiddleware):
            raise refusals.unguardable(
                "MessageInjectionMiddleware",
                "it adds messages that no input orbital sees",
                "send each message with agent.run.",
            )
        if isinstance(one, af.ToolApprovalMiddleware):
            raise TercelConfigError(
                "ToolApprovalMiddleware cannot answer an atom's requests for approval.",
                hint="use Atom(approve=...).",
            )


def check_options(client: Any, options: Mapping[str, Any]) -> None:
    for name in (*_SERVICE_OPTIONS, *getattr(client, "SERVICE_CONTINUATION_OPTION_NAMES", ())):
        if options.get(name):
            raise refusals.server_history(name)
    for tool in af.normalize_tools(options.get("tools")):
        _check_tool(tool)


def _check_tool(tool: object) -> None:
    if not isinstance(tool, af.FunctionTool):
        kind = tool.get("type") if isinstance(tool, Mapping) else type(tool).__name__
        raise refusals.hosted_tool(kind)
    if tool.declaration_only:
        why = "it is only declared, so no orbital would see its result"
        raise refusals.unguardable(f'tool "{tool.name}"', why, "give it a function.")
    if getattr(tool, "_wrapped_agent", None) is not None:
        raise refusals.other_agent(f'tool "{tool.name}"')


def check_draft(contents: Iterable[af.Content]) -> None:
    """Some providers turn hosted tools on by options of their own, so only the reply tells."""
    for content in contents:
        if content.type not in _DRAFT_PARTS or content.hosted or content.informational_only:
            raise refusals.hosted_tool(content.type)
