"""The guards on calls: a whole step is checked first, and then each call is carried out."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from copy import copy, deepcopy
from typing import Any

import agent_framework as af

from tercel.connectors._shared import perform
from tercel.connectors.maf._messages import read_call, text_of
from tercel.connectors.maf._run import Next, Run
from tercel.connectors.maf._tools import PERFORM, AtomTool, describe
from tercel.errors import CallError, ErrorInfo, TercelConfigError
from tercel.guards import CallDecision
from tercel.messages import CallResult, Message, ToolCall
from tercel.tools import jsonable, render_result
from tercel.tools._render import describe_exception

_ALWAYS_ASKS = "the tool always needs approval"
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
            await self._decide(read_call(one, one.id), offered[one.name], history, answers)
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

    async def _decide(
        self,
        call: ToolCall,
        tool: af.FunctionTool,
        history: Sequence[Message],
        answers: Mapping[str, bool],
    ) -> CallDecision:
        engine, turn, answer = self._run.engine, self._run.turn, answers.get(call.id)
        if not isinstance(tool, AtomTool):
            try:  # Orbitals must judge the values that the tool gets.
                call = ToolCall(call.name, describe(tool).coerce(call.arguments), call.id)
            except CallError as invalid:
                result = CallResult(call.name, call.arguments, call.id, error=invalid.info)
                return CallDecision("skip", call, result)
        decision = await engine.run_call(turn, call=call, history=history, approved=answer)
        if decision.kind == "run" and answer is None and call.name in self._always_asking:
            turn._asked[call.id] = decision.call
            turn._answers.pop(call.id, None)
            return CallDecision("ask", decision.call, reason=_ALWAYS_ASKS)
        return decision

    async def process(self, context: af.FunctionInvocationContext, call_next: Next) -> None:
        decision = self._decisions.pop(context.metadata.get("function_call_occurrence_id"), None)
        if decision is None:
            raise _failure(f'a call of "{context.function.name}" did not pass the call orbitals.')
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
            await self._check_result(context, decision.call, passed, started)
            raise
        except Exception as error:
            message = f'tool "{decision.call.name}" raised {describe_exception(error)}'
            failure = ErrorInfo("E_TOOL_EXCEPTION", message)
            if (text := await self._replacement(decision.call, None, failure, started)) is None:
                raise
            context.result = text
        else:
            await self._check_result(context, decision.call, passed, started)
        finally:
            if run.enforces("result"):
                # An MCP tool leaves a copy of its whole result here, for the history to store.
                context.metadata.pop("_function_result_carrier", None)

    async def _check_result(
        self,
        context: af.FunctionInvocationContext,
        call: ToolCall,
        passed: set[str],
        started: float,
    ) -> None:
        """`passed` are the texts that the result orbitals have already seen."""
        parts = af.FunctionTool.parse_result(context.result)
        if any(part.user_input_request for part in parts):
            raise _own_pause(context)
        text = text_of(parts, "\n")
        if self._run.enforces("result"):
            unread = [
                f'[a part of type "{one.type}" is withheld]' for one in parts if one.type != "text"
            ]
            context.result = text = "\n".join(filter(None, [text, *unread]))
        if text not in passed:
            replacement = await self._replacement(call, text, None, started)
            context.result = context.result if replacement is None else replacement

    async def _replacement(
        self, call: ToolCall, value: str | None, error: ErrorInfo | None, started: float
    ) -> str | None:
        latency_ms = (time.perf_counter() - started) * 1000
        result = CallResult(call.name, call.arguments, call.id, value, error, latency_ms)
        run = self._run
        decision = await run.engine.run_result(run.turn, result=result, history=self._history)
        return decision.text if decision.kind == "replace" else None


class SameArguments(af.FunctionMiddleware):
    """Stands behind the user's middleware, so that what runs is what the orbitals passed."""

    async def process(self, context: af.FunctionInvocationContext, call_next: Next) -> None:
        if jsonable(context.arguments) != jsonable(context.metadata[_ARGUMENTS]):
            raise _failure(
                f'middleware changed the arguments of "{context.function.name}" after their check.',
                "change them in a call orbital, with Verdict.rewrite.",
            )
        await call_next()


class GuardFailure(af.MiddlewareFailure):
    """Carries `error` out of the framework's loop, which makes any other exception a result."""

    def __init__(self, error: TercelConfigError) -> None:
        super().__init__(error.message)
        self.error = error


def _failure(message: str, hint: str | None = None) -> GuardFailure:
    return GuardFailure(TercelConfigError(message, hint=hint))


def _own_pause(context: af.FunctionInvocationContext) -> GuardFailure:
    return _failure(
        f'the call of "{context.function.name}" asked for input after its step had begun.',
        "ask before the step, in a call orbital, with Verdict.ask.",
    )


def _request(content: af.Content, decision: CallDecision) -> af.Content:
    call = decision.call
    shown = af.Content.from_function_call(
        content.call_id or call.id, call.name, arguments=jsonable(call.arguments), id=call.id
    )
    return af.Content.from_function_approval_request(
        call.id, shown, additional_properties={"reason": decision.reason}
    )
