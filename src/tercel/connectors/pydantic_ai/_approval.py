"""A turn's calls: their check, the pause for approval, and their results.

A step is checked as a whole before Pydantic AI begins on it. Its tool hooks then only carry out
what was decided, since they run call by call and could not hold one back for the sake of another.
What outlasts a run is kept in the metadata of its responses, which no model reads.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError
from pydantic_ai import (
    CallToolsNode,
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
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    ToolCallPart,
    ToolReturn,
    ToolReturnPart,
)

from tercel.connectors import _refusals as refusals
from tercel.connectors._turn import GuardedTurn, distinct_ids
from tercel.connectors.pydantic_ai._messages import (
    describe,
    offer,
    read_messages,
    require_text,
    tail_start,
    text_of,
    to_call,
    user_prompts,
)
from tercel.errors import TercelConfigError
from tercel.guards import Step, read_call, read_saved, write_call
from tercel.messages import CallResult, ToolCall
from tercel.tools import injected_values, jsonable

_KEY = "tercel"
_TAINT_KEY = "tercel_untrusted"
_FORMAT_VERSION = 1
Handler = Callable[[Any], Awaitable[Any]]
Failure = ModelRetry | ToolFailed | ToolRetryError | ToolFailedError


@dataclass(frozen=True)
class Paused:
    """What a step needs in order to go on.

    Attributes:
        turn: from `TurnState.save`.
        proposed: the calls as the model made them.
        schemas: their tools' parameters. A resumed run checks its calls before it has its tools.
    """

    turn: dict[str, Any]
    proposed: list[ToolCall]
    schemas: dict[str, Any]


def write_paused(response: ModelResponse, history: Sequence[ModelMessage], paused: Paused) -> None:
    response.metadata = (response.metadata or {}) | {
        _KEY: {
            "version": _FORMAT_VERSION,
            "turn": paused.turn,
            "proposed": [write_call(call) for call in paused.proposed],
            "schemas": paused.schemas,
            # Tools can add these, and they must not be taken for a new message of the user.
            "prompts": len(user_prompts(history[tail_start(history) :])),
        }
    }


def read_paused(history: Sequence[ModelMessage]) -> Paused | None:
    """The turn that `history` ends on, unless the user has spoken since."""
    start = tail_start(history)
    if not start or (saved := (history[start - 1].metadata or {}).get(_KEY)) is None:
        return None

    def read(saved: Any) -> Paused | None:
        calls = [read_call(call) for call in saved["proposed"]]
        schemas = {call.name: dict(saved["schemas"][call.name]) for call in calls}
        paused = Paused(dict(saved["turn"]), calls, schemas)
        return None if len(user_prompts(history[start:])) > saved["prompts"] else paused

    return read_saved("the paused run", saved, _FORMAT_VERSION, read)


def without_paused(history: Sequence[ModelMessage]) -> list[ModelMessage]:
    """`history` with a copy of the waiting response, so that the caller's own stays as it is."""
    messages, index = list(history), tail_start(history) - 1
    rest = {key: value for key, value in (messages[index].metadata or {}).items() if key != _KEY}
    messages[index] = replace(messages[index], metadata=rest or None)
    return messages


def with_taint(response: ModelResponse) -> ModelResponse:
    """Every response after an untrusted result says so, since a processor may drop that result."""
    return replace(response, metadata=(response.metadata or {}) | {_TAINT_KEY: True})


def has_taint(history: Sequence[ModelMessage]) -> bool:
    return any((message.metadata or {}).get(_TAINT_KEY) for message in history)


@dataclass(eq=False, repr=False)
class Turn(GuardedTurn):
    """`proposed` has, by id, the step's calls that are yet to run, as the model made them."""

    proposed: dict[str, ToolCall] = field(default_factory=dict)
    answered_by: dict[str, str] = field(default_factory=dict)
    _tools: dict[str, ToolDefinition] = field(default_factory=dict)
    _outputs: Sequence[str] = ()
    _answers: dict[str, ToolApproved | ToolDenied] = field(default_factory=dict)

    def toolset(self) -> FunctionToolset[Any]:
        return FunctionToolset([offer(tool, self._perform) for tool in self.engine.tools])

    def injected(self, ctx: RunContext[Any]) -> dict[str, Any]:
        return injected_values(self.engine.tools, ctx.deps, how='deps={"NAME": ...}')

    def new_step(self, tools: Iterable[ToolDefinition], outputs: Sequence[str] = ()) -> None:
        self._outputs = outputs
        self._tools, self.step = {tool.name: tool for tool in tools}, Step()
        self.proposed, self._answers, self.answered_by = {}, {}, {}

    def paused(self) -> Paused:
        calls = list(self.proposed.values())
        schemas = {call.name: self._tools[call.name].parameters_json_schema for call in calls}
        return Paused(self.save(), calls, schemas)

    def take_up(self, paused: Paused, results: DeferredToolResults | None) -> None:
        self.new_step(
            ToolDefinition(name=name, parameters_json_schema=schema)
            for name, schema in paused.schemas.items()
        )
        self.proposed = {call.id: call for call in paused.proposed}
        if results is not None and self.state.pending:
            self._answer(results)
        elif results is not None:
            read_answers(results)

    async def check_step(
        self, ctx: RunContext[Any], node: CallToolsNode[Any, Any], *, is_new: bool
    ) -> DeferredToolRequests | None:
        """Decide the step's calls, and return those that still wait for a person."""
        assert ctx.root_capability is not None
        calls = (
            self._propose(node.model_response.tool_calls) if is_new else [*self.proposed.values()]
        )
        await self._check(ctx, calls)
        if self.step.asked and (
            results := await ctx.root_capability.handle_deferred_tool_calls(
                ctx, requests=self._requests()
            )
        ):
            self._answer(results)
            await self._check(
                ctx, [self.proposed[one.call.id] for one in self.step.asked], more=True
            )
        if self.step.asked:
            return self._requests()
        # The history, and any approval that a tool itself asks for, show what will run.
        node.model_response.parts = [
            self._rewritten(part) if isinstance(part, ToolCallPart) else part
            for part in node.model_response.parts
        ]
        node.tool_call_answered_by = self.answered_by | (node.tool_call_answered_by or {})
        return None

    def _propose(self, parts: Sequence[ToolCallPart]) -> list[ToolCall]:
        for part, call_id in zip(parts, distinct_ids(p.tool_call_id for p in parts), strict=True):
            part.tool_call_id = call_id
            if tool := self._tools.get(part.tool_name):
                with suppress(ModelRetry):  # `validate` raises it again, where the model hears it.
                    self.proposed[call_id] = _read(part, tool)
        return [
            self.proposed.get(part.tool_call_id) or ToolCall(part.tool_name, {}, part.tool_call_id)
            for part in parts
            if part.tool_name not in self._outputs
        ]

    async def _check(
        self, ctx: RunContext[Any], calls: Sequence[ToolCall], *, more: bool = False
    ) -> None:
        await self.check(
            calls,
            read_messages(ctx.messages),
            answers={key: isinstance(one, ToolApproved) for key, one in self._answers.items()},
            tools={c.name: describe(self._tools[c.name]) for c in calls if c.name in self._tools},
            unusable=[call.id for call in calls if call.id not in self.proposed],
            more=more,
        )

    def _requests(self) -> DeferredToolRequests:
        asked = DeferredToolRequests()
        for one in self.step.pending:
            asked.approvals.append(ToolCallPart(one["name"], one["arguments"], one["id"]))
            asked.validated_args[one["id"]] = one["arguments"]
            asked.metadata[one["id"]] = {"reason": one["reason"]}
        return asked

    def _answer(self, results: DeferredToolResults) -> None:
        waiting = {call.id for call in self.state.pending}
        for call_id, answer in read_answers(results).items():
            if call_id not in waiting:
                raise TercelConfigError(f'no call with the id "{call_id}" waits for approval.')
            self._answers[call_id] = answer
        self.answered_by |= results.answered_by

    def _rewritten(self, part: ToolCallPart) -> ToolCallPart:
        decision = self.step.decisions.get(part.tool_call_id)
        if decision is None or decision.call.arguments == part.args_as_dict():
            return part
        # Given the item's id, a provider replays its own copy of the call.
        return replace(part, args=jsonable(decision.call.arguments), id=None)

    async def validate(
        self, ctx: RunContext[Any], part: ToolCallPart, tool: ToolDefinition, handler: Handler
    ) -> Any:
        # A call is new here if `run_stream` ended on the text beside it, or if a tool made it.
        if (key := part.tool_call_id) not in self.proposed:
            self.proposed[key], self._tools[tool.name] = _read(part, tool), tool
            await self._check(ctx, [self.proposed[key]], more=True)
        decision = self.step.decisions[key]
        if decision.kind == "ask":
            why = "it has streamed its reply, or is inside a tool"
            raise refusals.cannot_pause(tool.name, why, "use run or run_stream_events")
        if decision.result is None:
            try:
                return await handler(decision.call.arguments)
            except (ModelRetry, ValidationError):
                self.state.fail(decision.call)
                raise
        if (error := decision.result.error) and error.code != "E_BLOCKED":
            raise ModelRetry(error.message)
        if error and tool.defer:  # Nobody should be asked about a call that cannot run.
            raise ToolFailed(error.message)
        return {}

    async def execute(self, part: ToolCallPart, arguments: Any, handler: Handler) -> Any:
        """Pydantic AI keeps the order, since each tool with side effects is `sequential`."""
        call_id = part.tool_call_id
        if skipped := (await self.start_call(call_id)).result:
            self.proposed.pop(call_id)
            if isinstance(answer := self._answers.get(call_id), ToolDenied):
                return answer
            if skipped.error and skipped.error.code == "E_BLOCKED":
                return ToolDenied(skipped.error.message)
            return _returned(skipped)
        try:
            value = await handler(arguments)
        except SkipToolExecution as skip:
            value = skip.result
        except (ModelRetry, ToolFailed, ToolRetryError, ToolFailedError) as failure:
            if replaced := await self._replacement(call_id, None, _message_of(failure)):
                return _returned(replaced)
            raise
        replaced = await self._replacement(call_id, self._readable(part, value))
        return _returned(replaced) if replaced else value

    async def _perform(self, ctx: RunContext[Any], /, **_arguments: Any) -> Any:
        assert ctx.tool_call_id is not None
        self.proposed.pop(ctx.tool_call_id)
        return _returned((await self.perform(ctx.tool_call_id, self.injected(ctx))).result)

    async def _replacement(
        self, call_id: str, value: Any, failure: str | None = None
    ) -> CallResult | None:
        """What must take the place of a tool's outcome, if anything."""
        if self.proposed.pop(call_id, None) is None:  # `_perform` has checked it.
            return None
        decision = await self.result(call_id, value, failure=failure)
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


def external_call(name: str) -> TercelConfigError:
    return refusals.unguardable(
        f'the tool "{name}"',
        "it runs outside the agent",
        "make it a function that returns its result.",
    )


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
