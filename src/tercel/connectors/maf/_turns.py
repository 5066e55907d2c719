"""The outermost layer: it makes each `agent.run` one turn of the engine."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from copy import copy
from typing import Any

import agent_framework as af

from tercel.connectors._shared import aborting, injected_values, refusals
from tercel.connectors.maf._calls import CallGuard, GuardFailure, SameArguments
from tercel.connectors.maf._input import answered, checked_input
from tercel.connectors.maf._messages import contents_of
from tercel.connectors.maf._refusals import check_agent
from tercel.connectors.maf._run import Next, Run, call_inside
from tercel.connectors.maf._session import SessionState
from tercel.connectors.maf._steps import StepGuard
from tercel.errors import TercelConfigError
from tercel.guards import Engine

_Items = AsyncGenerator[af.AgentResponseUpdate | af.AgentResponse[Any], None]


class TurnGuard(af.AgentMiddleware):
    """It serves many runs at once, and gives each its own chat and function middleware."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def process(self, context: af.AgentContext, call_next: Next) -> None:
        self._check(context)
        response: af.AgentResponse[Any] = af.AgentResponse()

        async def updates() -> AsyncGenerator[af.AgentResponseUpdate, None]:
            nonlocal response
            async with aclosing(self._turn(context, call_next)) as items:
                async for item in items:
                    if isinstance(item, af.AgentResponse):
                        response = item
                    else:
                        yield item

        stream = af.ResponseStream(updates(), finalizer=lambda _: response)
        context.result = stream if context.stream else await stream.get_final_response()

    def _check(self, context: af.AgentContext) -> None:
        agent: Any = context.agent
        if (agent.middleware or [None])[0] is not self:
            raise TercelConfigError(
                "middleware stands before the atom's guards.",
                hint="append it to agent.middleware, or pass it to MAFConnector.",
            )
        inner = context.client_kwargs.get("middleware") or ()
        check_agent(agent, inner)
        if inner or len(agent.middleware) > 1:
            return  # Middleware may yet supply the injected values.
        values = {"session"} if context.session else set()
        values.update(context.function_invocation_kwargs)
        for options in (agent.default_options, context.options or {}):
            values.update(options.get("additional_function_arguments") or ())
        how = 'function_invocation_kwargs={"NAME": ...}'
        injected_values(self._engine.tools, dict.fromkeys(values), how=how)

    async def _turn(self, context: af.AgentContext, call_next: Next) -> _Items:
        """Yield the updates, if the run streams, and then the response."""
        engine, session = self._engine, context.session
        kept = SessionState.load(session)
        resumed = answered(kept.pause, engine.atom.name, context.messages)
        if resumed and resumed.unanswered:
            kept.save(session)
            response: af.AgentResponse[Any] = af.AgentResponse()
            yield _ask(response, resumed.unanswered)
            yield response
            return
        if resumed:
            turn = engine.resume_turn(resumed.turn)
        else:
            conversation_id = session.session_id if session else None
            turn = engine.start_turn(conversation_id=conversation_id, tainted=kept.is_tainted)
        run = Run(engine, turn, session, resumed=resumed)
        async with aborting(engine, turn):
            given = context.messages
            context.messages = [] if resumed else await checked_input(run, context.agent, given)
            _install(run, context)
            try:
                result = await call_inside(context, call_next) or af.AgentResponse()
                if isinstance(result, af.ResponseStream):
                    async with result as stream:
                        async for update in stream:
                            yield _for_caller(run, update)
                        result = await stream.get_final_response()
            except GuardFailure as failure:
                raise failure.error from None
            _require_released(run, contents_of(result.messages))
            if not turn.can_finish:  # No model has answered.
                await engine.run_output(turn, reply=result.text)
            run.remember()
            await engine.finish_turn(turn)
        if run.paused:
            yield _ask(result, run.paused.requests)
        yield result


def _install(run: Run, context: af.AgentContext) -> None:
    calls, inner = CallGuard(run), context.client_kwargs.get("middleware") or ()
    context.client_kwargs["middleware"] = [StepGuard(run, calls), calls, *inner, SameArguments()]


def _for_caller(run: Run, update: af.AgentResponseUpdate) -> af.AgentResponseUpdate:
    if update.merge_mode == "replace" and update.message_id in run.message_ids:
        # This is the message for the history. Its text has been streamed already.
        update = copy(update)
        update.merge_mode = None
        update.contents = [one for one in update.contents if one.type != "text"]
    _require_released(run, update.contents)
    return update


def _require_released(run: Run, contents: Iterable[af.Content]) -> None:
    texts = [one.text or "" for one in contents if one.type == "text"]
    # A streamed piece is the last that was released, so a stream needs no search.
    others = (text for text in texts if [text] != run.released[-1:])
    if run.engine.enforces("output") and any(text not in "".join(run.released) for text in others):
        raise refusals.unguardable(
            "text that agent middleware wrote",
            "the output orbitals have not seen it",
            "write it in chat middleware or in an orbital.",
        )


def _ask(response: af.AgentResponse[Any], requests: list[af.Content]) -> af.AgentResponseUpdate:
    """Add `requests` to the response, and return the same as an update.

    They stay out of the history, where the framework would act on their answers by itself.
    """
    spoken = [message for message in response.messages if message.contents]
    response.messages = [*spoken, af.Message("assistant", requests)]
    return af.AgentResponseUpdate(role="assistant", contents=requests)
