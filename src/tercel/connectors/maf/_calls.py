"""The guards on calls: a whole step is checked first, and then each call is carried out."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from copy import copy, deepcopy
from typing import Any

import agent_framework as af

from tercel.connectors._shared import TOOL_ASKS, perform, raised, refusals, result_of
from tercel.connectors.maf._messages import require_text, text_of, to_call
from tercel.connectors.maf._run import Next, Run
from tercel.connectors.maf._tools import PERFORM, describe
from tercel.errors import TercelConfigError
from tercel.guards import CallDecision
from tercel.messages import Message
from tercel.tools import jsonable, render_result

_ARGUMENTS = "tercel_arguments"


class CallGuard(af.FunctionMiddleware):
    """The outermost function middleware of one run.

    A call is known by its content's `id`, since providers repeat their own `call_id`.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._history: Sequence[Message] = ()
        self._decisions: dict[str | None, CallDecision] = {}
        self._always_asking: set[str] = set()

    async def check(
        self,
        calls: Sequence[af.Content],
        tools: list[Any],
        history: Sequence[Message],
        answers: Mapping[str, bool],
    ) -> list[af.Content]:
        """Return the step's requests for approval. If there are none, the step is ready to run."""
        self._take_over_approval(tools)
        offered = {tool.name: tool for tool in tools}
        # The framework itself tells the model of a tool that does not exist.
        known = [content for content in calls if content.name in offered]
        decisions = [
            await self._run.engine.run_call(
                self._run.turn,
                call=to_call(one, one.id),
                history=history,
                approved=answers.get(one.id or ""),
                tool=describe(offered[one.name]),
                ask=TOOL_ASKS if one.name in self._always_asking else None,
            )
            for one in known
        ]
        pairs = list(zip(known, decisions, strict=True))
        if requests := [_request(content, one) for content, one in pairs if one.kind == "ask"]:
            return requests
        for content, decision in pairs:
            if decision.call.arguments != content.parse_arguments():
                content.arguments = jsonable(decision.call.arguments)
                content.raw_representation = None
        self._history, self._decisions = history, {one.call.id: one for one in decisions}
        return []

    def _take_over_approval(self, tools: list[Any]) -> None:
        """Left to the framework, a tool that always asks would run on resumption unchecked."""
        for index, tool in enumerate(tools):
            if tool.approval_mode == "always_require":
                self._always_asking.add(tool.name)
                tools[index] = stand_in = copy(tool)
                # The original keeps the count for `max_invocations`.
                stand_in.approval_mode, stand_in.invoke = "never_require", tool.invoke

    async def process(self, context: af.FunctionInvocationContext, call_next: Next) -> None:
        decision = self._decisions.pop(context.metadata.get("function_call_occurrence_id"), None)
        if decision is None:
            raise GuardFailure(refusals.changed_call(context.function.name))
        if decision.result is not None:
            context.result = render_result(decision.result, None)
            return
        run, passed = self._run, set[str]()

        async def carry_out(values: Mapping[str, Any]) -> str:
            outcome = await perform(run.engine, run.turn, decision, self._history, values)
            passed.add(outcome.text)
            return outcome.text

        context.arguments = deepcopy(decision.call.arguments)
        context.metadata.update({PERFORM: carry_out, _ARGUMENTS: decision.call.arguments})
        started = time.perf_counter()
        try:
            await call_next()
        except af.MiddlewareFailure:
            raise
        except af.UserInputRequiredException as error:
            raise _own_pause(context) from error
        except af.MiddlewareTermination as stop:
            context.result = stop.result if context.result is None else context.result
            await self._check_result(context, decision, passed, started)
            raise
        except Exception as error:
            failure = raised(decision.call.name, error)
            if (text := await self._replacement(decision, None, failure, started)) is None:
                raise
            context.result = text
        else:
            await self._check_result(context, decision, passed, started)
        finally:
            if run.engine.enforces("result"):
                # An MCP tool leaves a copy of its whole result here, for the history to store.
                context.metadata.pop("_function_result_carrier", None)

    async def _check_result(
        self,
        context: af.FunctionInvocationContext,
        cleared: CallDecision,
        passed: set[str],
        started: float,
    ) -> None:
        """`passed` are the texts that the result orbitals have already seen."""
        parts = af.FunctionTool.parse_result(context.result)
        if any(part.user_input_request for part in parts):
            raise _own_pause(context)
        text = text_of(parts, "\n")
        if self._run.engine.enforces("result"):
            try:
                require_text("result orbitals", parts)
            except TercelConfigError as error:
                raise GuardFailure(error) from None
            context.result = text
        if text not in passed:
            replacement = await self._replacement(cleared, text, None, started)
            context.result = context.result if replacement is None else replacement

    async def _replacement(
        self, cleared: CallDecision, value: str | None, failure: str | None, started: float
    ) -> str | None:
        run, result = self._run, result_of(cleared.call, started, value, failure)
        decision = await run.engine.run_result(
            run.turn, result=result, history=self._history, tool=cleared.tool
        )
        return decision.text if decision.kind == "replace" else None


class SameArguments(af.FunctionMiddleware):
    """Stands behind the user's middleware, so that what runs is what the orbitals passed."""

    async def process(self, context: af.FunctionInvocationContext, call_next: Next) -> None:
        if jsonable(context.arguments) != jsonable(context.metadata[_ARGUMENTS]):
            raise GuardFailure(refusals.changed_call(context.function.name))
        await call_next()


class GuardFailure(af.MiddlewareFailure):
    """Carries `error` out of the framework's loop, which makes any other exception a result."""

    def __init__(self, error: TercelConfigError) -> None:
        super().__init__(error.message)
        self.error = error


def _own_pause(context: af.FunctionInvocationContext) -> GuardFailure:
    return GuardFailure(
        refusals.unguardable(
            f'the call to "{context.function.name}"',
            "it asked for input after its step had begun",
            "ask before the step, in a call orbital, with Verdict.ask.",
        )
    )


def _request(content: af.Content, decision: CallDecision) -> af.Content:
    call = decision.call
    shown = af.Content.from_function_call(
        content.call_id or call.id, call.name, arguments=jsonable(call.arguments), id=call.id
    )
    return af.Content.from_function_approval_request(
        call.id, shown, additional_properties={"reason": decision.reason}
    )
