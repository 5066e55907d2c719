"""The call and result sides, for the atom's tools and for Pydantic AI's own.

A step is checked as a whole before Pydantic AI begins on it. Its tool hooks then only carry out
what was decided, since they run call by call and could not hold one back for the sake of another.
"""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_ai import (
    DeferredToolRequests,
    DeferredToolResults,
    FunctionToolset,
    RunContext,
    ToolApproved,
    ToolDefinition,
    ToolDenied,
)
from pydantic_ai.exceptions import (
    ModelRetry,
    SkipToolExecution,
    ToolFailed,
    ToolFailedError,
    ToolRetryError,
)
from pydantic_ai.messages import ModelResponse, ToolCallPart, ToolReturn, ToolReturnPart

from tercel.connectors._shared import distinct_ids, injected_values, perform, refusals, result_of
from tercel.connectors.pydantic_ai._messages import read_messages, require_text, text_of, to_call
from tercel.connectors.pydantic_ai._paused import Paused
from tercel.connectors.pydantic_ai._refusals import external_call
from tercel.connectors.pydantic_ai._tools import describe, offer
from tercel.errors import TercelConfigError
from tercel.guards import CallDecision, Engine, TurnState
from tercel.messages import CallResult, ToolCall
from tercel.tools import jsonable

Handler = Callable[[Any], Awaitable[Any]]
Failure = ModelRetry | ToolFailed | ToolRetryError | ToolFailedError


@dataclass
class Calls:
    """The calls of one turn's current step.

    Attributes:
        proposed: by id, those yet to run, as the model made them.
    """

    engine: Engine
    turn: TurnState
    proposed: dict[str, ToolCall] = field(default_factory=dict)
    answered_by: dict[str, str] = field(default_factory=dict)
    _tools: dict[str, ToolDefinition] = field(default_factory=dict)
    _decisions: dict[str, CallDecision] = field(default_factory=dict)
    _answers: dict[str, ToolApproved | ToolDenied] = field(default_factory=dict)

    def toolset(self) -> FunctionToolset[Any]:
        return FunctionToolset([offer(tool, self._perform) for tool in self.engine.tools])

    def injected(self, ctx: RunContext[Any]) -> dict[str, Any]:
        return injected_values(self.engine.tools, ctx.deps, how='deps={"NAME": ...}')

    def new_step(self, tools: Iterable[ToolDefinition]) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self.proposed, self._decisions, self._answers, self.answered_by = {}, {}, {}, {}

    def propose(self, parts: Sequence[ToolCallPart]) -> None:
        for part, call_id in zip(parts, distinct_ids(p.tool_call_id for p in parts), strict=True):
            part.tool_call_id = call_id
            if tool := self._tools.get(part.tool_name):
                with suppress(ModelRetry):  # `validate` raises it again, where the model hears it.
                    self.proposed[call_id] = _read(part, tool)

    def save(self) -> Paused:
        calls = list(self.proposed.values())
        schemas = {call.name: self._tools[call.name].parameters_json_schema for call in calls}
        return Paused(self.turn.save(), calls, schemas)

    def resume(self, paused: Paused) -> None:
        self.new_step(
            ToolDefinition(name=name, parameters_json_schema=schema)
            for name, schema in paused.schemas.items()
        )
        self.proposed = {call.id: call for call in paused.proposed}

    def answer(self, results: DeferredToolResults) -> None:
        """Take a person's answers to what `check` asked."""
        waiting = {call.id for call in self.turn.pending}
        for call_id, answer in read_answers(results).items():
            if call_id not in waiting:
                raise TercelConfigError(f'no call with the id "{call_id}" waits for approval.')
            self._answers[call_id] = answer
        self.answered_by |= results.answered_by

    async def check(self, ctx: RunContext[Any]) -> DeferredToolRequests | None:
        """Decide every proposed call, and return those that a person must be asked about."""
        asked = DeferredToolRequests()
        for call in self.proposed.values():
            if (decision := await self._decide(ctx, call, self._tools[call.name])).kind == "ask":
                arguments = jsonable(decision.call.arguments)
                asked.approvals.append(ToolCallPart(call.name, arguments, call.id))
                asked.validated_args[call.id] = arguments
                asked.metadata[call.id] = {"reason": decision.reason}
        return asked if asked.approvals else None

    def record_rewrites(self, response: ModelResponse) -> None:
        """Make the history, and any approval that a tool itself asks for, show what will run."""

        def rewritten(part: ToolCallPart) -> ToolCallPart:
            decision = self._decisions.get(part.tool_call_id)
            if decision is None or decision.call.arguments == part.args_as_dict():
                return part
            # Given the item's id, a provider replays its own copy of the call.
            return replace(part, args=jsonable(decision.call.arguments), id=None)

        response.parts = [
            rewritten(part) if isinstance(part, ToolCallPart) else part for part in response.parts
        ]

    async def validate(
        self, ctx: RunContext[Any], part: ToolCallPart, tool: ToolDefinition, handler: Handler
    ) -> Any:
        # A call is new here if `run_stream` ended on the text beside it, or if a tool made it.
        call = self.proposed.get(part.tool_call_id) or _read(part, tool)
        decision = await self._decide(ctx, call, tool)
        if decision.kind == "ask":
            why = "it has streamed its reply, or is inside a tool"
            raise refusals.cannot_pause(call.name, why, "use run or run_stream_events")
        if decision.result is None:
            return await handler(decision.call.arguments)
        if (error := decision.result.error) and error.code != "E_BLOCKED":
            raise ModelRetry(error.message)
        if error and tool.defer:  # Nobody should be asked about a call that cannot run.
            raise ToolFailed(error.message)
        return {}

    async def execute(
        self, ctx: RunContext[Any], part: ToolCallPart, arguments: Any, handler: Handler
    ) -> Any:
        call_id = part.tool_call_id
        if skipped := self._decisions[call_id].result:
            self._settle(call_id)
            if isinstance(answer := self._answers.get(call_id), ToolDenied):
                return answer
            return ToolDenied(skipped.error.message) if skipped.error else jsonable(skipped.result)
        started = time.perf_counter()
        try:
            value = await handler(arguments)
        except SkipToolExecution as skip:
            value = skip.result
        except (ModelRetry, ToolFailed, ToolRetryError, ToolFailedError) as failure:
            if replaced := await self._check_result(
                ctx, call_id, started, None, _message_of(failure)
            ):
                return _returned(replaced)
            raise
        replaced = await self._check_result(ctx, call_id, started, self._readable(part, value))
        return _returned(replaced) if replaced else value

    async def _decide(
        self, ctx: RunContext[Any], call: ToolCall, tool: ToolDefinition
    ) -> CallDecision:
        decision = self._decisions.get(call.id)
        if decision is None or decision.kind == "ask":
            answer = self._answers.get(call.id)
            decision = self._decisions[call.id] = await self.engine.run_call(
                self.turn,
                call=call,
                history=read_messages(ctx.messages),
                approved=None if answer is None else isinstance(answer, ToolApproved),
                tool=describe(tool),
            )
        return decision

    def _settle(self, call_id: str) -> CallDecision:
        self.proposed.pop(call_id, None)
        return self._decisions.pop(call_id)

    async def _perform(self, ctx: RunContext[Any], /, **_arguments: Any) -> Any:
        assert ctx.tool_call_id is not None
        decision, history = self._settle(ctx.tool_call_id), read_messages(ctx.messages)
        context = self.injected(ctx)
        return _returned((await perform(self.engine, self.turn, decision, history, context)).result)

    async def _check_result(
        self,
        ctx: RunContext[Any],
        call_id: str,
        started: float,
        value: Any,
        failure: str | None = None,
    ) -> CallResult | None:
        """What must take the place of a tool's outcome, if anything."""
        if call_id not in self._decisions:  # `_perform` has checked it.
            return None
        cleared = self._settle(call_id)
        result = result_of(cleared.call, started, value, failure)
        decision = await self.engine.run_result(
            self.turn, result=result, history=read_messages(ctx.messages), tool=cleared.tool
        )
        return decision.result if decision.kind == "replace" else None

    def _readable(self, part: ToolCallPart, value: Any) -> Any:
        """All that the model would be shown of `value`."""
        content: Any = None
        if isinstance(value, ToolReturn):
            value, content = value.return_value, value.content
        if self.engine.enforces("result"):
            files = ToolReturnPart(part.tool_name, value).files
            require_text("result orbitals", [files, content or ""])
        return [value, text_of(content)] if content else value


def read_answers(results: DeferredToolResults) -> dict[str, ToolApproved | ToolDenied]:
    if results.calls:
        raise refusals.unguardable(
            "a result from outside the agent",
            "it would skip the result orbitals",
            "answer in `approvals` only.",
        )
    answers: dict[str, Any] = results.to_tool_call_results()
    if any(isinstance(a, ToolApproved) and a.override_args is not None for a in answers.values()):
        raise refusals.unguardable(
            "override_args",
            "it would run a call that no orbital has checked",
            "deny the call, with a message that says what to change.",
        )
    return answers


def _read(part: ToolCallPart, tool: ToolDefinition) -> ToolCall:
    if tool.kind == "external":
        raise external_call(tool.name)
    try:
        return replace(to_call(part), arguments=part.args_as_dict(raise_if_invalid=True))
    except (ValueError, AssertionError) as error:
        raise ModelRetry(f"the arguments are not a JSON object: {error}") from error


def _returned(result: CallResult) -> Any:
    if result.error:
        raise ToolFailed(result.error.message)
    return jsonable(result.result)


def _message_of(failure: Failure) -> str:
    if isinstance(failure, ModelRetry | ToolFailed):
        return failure.message
    part = failure.tool_retry if isinstance(failure, ToolRetryError) else failure.tool_failed
    return str(part.content)
