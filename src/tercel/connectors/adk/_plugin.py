"""The hooks that only a plugin has: the message before it is stored, and first say on a tool."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field
from typing import Any

from google.adk.agents import InvocationContext
from google.adk.agents.callback_context import CallbackContext
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.events import Event
from google.adk.models.llm_request import LlmRequest
from google.adk.plugins import BasePlugin
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_confirmation import ToolConfirmation
from google.adk.tools.tool_context import ToolContext
from google.genai import types

from tercel.connectors._shared import aborting, raised, refusals
from tercel.connectors.adk._messages import (
    Response,
    parts_of,
    read_history,
    reply_text,
    require_text,
    saying,
    user_text,
)
from tercel.connectors.adk._paused import Paused, read_answers
from tercel.connectors.adk._refusals import check_run_config
from tercel.connectors.adk._replies import Replies
from tercel.connectors.adk._steps import Steps
from tercel.errors import CallError, TercelConfigError
from tercel.guards import Engine, TurnState

Context = InvocationContext | ReadonlyContext


@dataclass
class Run:
    """One turn, from the plugin's check of the message to the agent's last event.

    Attributes:
        reply: what an input orbital says in the model's place.
        pause: the step to take first, with `answers`.
        is_delivered: the runner has taken an event that ends the turn.
    """

    turn: TurnState
    replies: Replies
    steps: Steps
    reply: str | None = None
    pause: Paused | None = None
    answers: dict[str, ToolConfirmation] = field(default_factory=dict)
    is_delivered: bool = False


class GuardPlugin(BasePlugin):
    """Starts each turn, and keeps it for the agent until `end`."""

    def __init__(self, engine: Engine) -> None:
        super().__init__("tercel")
        self.engine = engine
        # `None` is a run that only brings some of the answers that a pause waits for.
        self._runs: dict[tuple[int, str], Run | None] = {}

    def has_no_work(self, ctx: Context) -> bool:
        return _key(ctx) in self._runs and self._runs[_key(ctx)] is None

    def run(self, ctx: Context) -> Run:
        if (run := self._runs.get(_key(ctx))) is None:
            raise refusals.unguardable(
                "this run",
                "it has no new message that came through the app's plugin",
                "give the runner the whole app, as in Runner(app=...), and pass new_message.",
            )
        return run

    async def end(self, ctx: InvocationContext, error: BaseException | None = None) -> None:
        """Report the turn, unless that is done. A caller may leave once it has the last event."""
        if (run := self._runs.pop(_key(ctx), None)) is None:
            return
        # A pause ends on calls, so it can finish too.
        if run.is_delivered and run.turn.can_finish and not isinstance(error, Exception):
            await self.engine.finish_turn(
                run.turn, ending="paused" if run.steps.is_paused else None
            )
        elif error or ctx.is_aborted:
            await self.engine.abort_turn(run.turn, error or asyncio.CancelledError())
        else:
            await self.engine.abort_turn(run.turn, CallError("E_EMPTY", "the run gave no reply."))

    async def on_user_message_callback(
        self, *, invocation_context: InvocationContext, user_message: types.Content
    ) -> types.Content | None:
        ctx, engine = invocation_context, self.engine
        if ctx.plugin_manager.plugins[0] is not self:
            raise refusals.unguardable("this app", "tercel's plugin is not its first")
        if ctx.run_config:
            check_run_config(engine, ctx.run_config)
        parts = parts_of(user_message)
        if any(part.function_response for part in parts):
            self._resume(ctx, user_message)
            return None
        if engine.enforces("input"):
            require_text("input orbitals", parts)
        text, turn = user_text(user_message), engine.start_turn(conversation_id=ctx.session.id)
        async with aborting(engine, turn):
            history = read_history(ctx.session.events)
            decision = await engine.run_input(turn, message=text, history=history)
        self._begin(ctx, turn).reply = decision.reply
        # Returning a message keeps the later plugins from seeing the one that it replaces.
        return None if decision.message == text else saying("user", decision.message)

    async def on_event_callback(
        self, *, invocation_context: InvocationContext, event: Event
    ) -> None:
        if invocation_context.is_aborted and event.error_code:
            await self.end(invocation_context)  # The only sign of a cancel before the agent starts.
        elif event.content and (run := self._runs.get(_key(invocation_context))):
            if run.reply is not None:
                event.content = saying("model", run.reply)
            elif not event.partial:  # Another plugin may reply before the agent has started.
                await run.replies.screen(event)
            run.is_delivered = event.is_final_response() and _settles(event)

    async def after_run_callback(self, *, invocation_context: InvocationContext) -> None:
        await self.end(invocation_context)

    async def on_run_error_callback(
        self, *, invocation_context: InvocationContext, error: Exception
    ) -> None:
        await self.end(invocation_context, error)

    async def before_model_callback(
        self, *, callback_context: CallbackContext, llm_request: LlmRequest
    ) -> None:
        if run := self._runs.get(_key(callback_context)):
            run.steps.tools = llm_request.tools_dict

    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext
    ) -> Response | None:
        return self.run(tool_context).steps.veto(tool_context)

    async def after_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext, result: Any
    ) -> Response | None:
        return await self.run(tool_context).steps.after_tool(result, tool_context)

    async def carry_out(self, tool_context: ToolContext) -> Response:
        return await self.run(tool_context).steps.carry_out(tool_context)

    async def last_before_tool(
        self, tool: BaseTool, args: dict[str, Any], tool_context: ToolContext
    ) -> None:
        self.run(tool_context).steps.check_arguments(args, tool_context)

    async def last_on_tool_error(
        self, tool: BaseTool, args: dict[str, Any], tool_context: ToolContext, error: Exception
    ) -> Response | None:
        """Make a failure a result. Left to ADK, its message would be stored unchecked."""
        is_unknown = type(tool) is BaseTool  # ADK's stand-in, for which it has its own words.
        if is_unknown or isinstance(error, TercelConfigError):
            return None
        return {"error": raised(tool.name, error)}

    def _resume(self, ctx: InvocationContext, message: types.Content) -> None:
        if (answered := read_answers(ctx.session.events, message)) is None:
            self._runs[_key(ctx)] = None
            return
        run = self._begin(ctx, self.engine.resume_turn(answered[0].turn))
        run.pause, run.answers = answered

    def _begin(self, ctx: InvocationContext, turn: TurnState) -> Run:
        replies = Replies(self.engine, turn, ctx.session)
        run = self._runs[_key(ctx)] = Run(turn, replies, Steps(self.engine, turn, ctx.session))
        return run


def _key(ctx: Context) -> tuple[int, str]:
    # ADK copies a run's context freely, but all the copies share its session object.
    return id(ctx.session), ctx.invocation_id


def _settles(event: Event) -> bool:
    has_calls = event.get_function_calls() or event.get_function_responses()
    return bool(has_calls or reply_text(event.content).strip())
