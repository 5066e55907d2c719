"""ADK's own agent, with every event passed through the turn's guards on its way out."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing

from google.adk.agents import InvocationContext, LlmAgent
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.events import Event
from google.adk.models import BaseLlm
from pydantic import Field

from tercel.connectors._shared import refusals
from tercel.connectors.adk._messages import reply_text, saying
from tercel.connectors.adk._plugin import GuardPlugin, Run
from tercel.connectors.adk._replies import GuardedModel


class GuardedAgent(LlmAgent):
    """Runs only in the app that holds `guard`."""

    guard: GuardPlugin = Field(exclude=True, repr=False)

    async def run_async(self, parent_context: InvocationContext) -> AsyncGenerator[Event, None]:
        if self.guard.has_no_work(parent_context):
            return
        run = self.guard.run(parent_context)
        try:
            if self.sub_agents or self.parent_agent:
                raise refusals.other_agent("a tree of agents")
            if run.reply is not None:
                yield self._reply_event(parent_context, run.reply)
            else:
                async with aclosing(super().run_async(parent_context)) as events:
                    async for event in events:
                        if await self._screen(run, event):  # For the agent's own callbacks.
                            yield event
        except BaseException as error:
            await self.guard.end(parent_context, error)
            raise
        await self.guard.end(parent_context)

    async def canonical_model_async(self, ctx: ReadonlyContext) -> BaseLlm:
        # `model` stays as it was given, because ADK shapes a request by the model's class.
        inner = await super().canonical_model_async(ctx)
        return GuardedModel(model=inner.model, inner=inner, replies=self.guard.run(ctx).replies)

    async def _run_async_impl(self, ctx: InvocationContext) -> AsyncGenerator[Event, None]:
        run = self.guard.run(ctx)
        if run.pause:
            async with aclosing(run.steps.resume(ctx, self, run.pause, run.answers)) as events:
                async for event in events:
                    yield event
                    if event.is_final_response() and event.content:
                        return
        async with aclosing(super()._run_async_impl(ctx)) as events:
            async for event in events:
                if await self._screen(run, event):
                    for checked in await run.steps.follow(ctx, event):
                        yield checked
                if run.steps.is_paused:
                    return

    async def _run_live_impl(self, ctx: InvocationContext) -> AsyncGenerator[Event, None]:
        raise refusals.unguardable("live mode", "it streams both ways, with no turn to hold back")
        yield

    async def _screen(self, run: Run, event: Event) -> bool:
        may_go = await run.replies.screen(event)
        if self.output_key and self.output_key in event.actions.state_delta:
            if text := reply_text(event.content):
                event.actions.state_delta[self.output_key] = text
            elif event.get_function_calls():
                del event.actions.state_delta[self.output_key]
        return may_go

    def _reply_event(self, ctx: InvocationContext, text: str) -> Event:
        event = Event(
            invocation_id=ctx.invocation_id,
            author=self.name,
            branch=ctx.branch,
            content=saying("model", text),
        )
        if self.output_key:
            event.actions.state_delta[self.output_key] = text
        return event
