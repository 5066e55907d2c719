"""One turn in Pydantic AI: its calls, the pause for approval, and its replies.

A step is checked as a whole before Pydantic AI begins on it. Its tool hooks then only carry out
what was decided, since they run call by call and could not hold one back for the sake of another.
What outlasts a run is kept in the metadata of its responses, which no model reads.
No word of the model reaches a stream or the history before its verdict.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import pydantic_ai as pai
from pydantic import ValidationError
from pydantic_ai.exceptions import ToolFailedError, ToolRetryError
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel

from tercel.connectors import _refusals as refusals
from tercel.connectors._turn import (
    Attempt,
    Draft,
    Drafting,
    GuardedTurn,
    Saved,
    distinct_ids,
    last_of,
)
from tercel.connectors.pydantic_ai._internals import Writing, stream
from tercel.connectors.pydantic_ai._model import (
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
from tercel.guards import Step, render_guidance
from tercel.messages import CallResult, ToolCall
from tercel.tools import injected_values, jsonable

_KEY = "tercel"
_TAINT_KEY = "tercel_untrusted"
# The model's own words in forms that an orbital is not shown.
_UNREAD = (pai.ThinkingPart, pai.FilePart, pai.SpeechPart)
Results = pai.DeferredToolResults
Handler = Callable[[Any], Awaitable[Any]]
Failure = pai.ModelRetry | pai.ToolFailed | ToolRetryError | ToolFailedError


@dataclass(frozen=True)
class Paused(Saved):
    """What a step needs in order to go on.

    Attributes:
        turn: from `TurnState.save`.
        proposed: the calls as the model made them.
        schemas: their tools' parameters. A resumed run checks its calls before it has its tools.
        prompts: how many follow the response. Tools can add them, and they are no new message.
    """

    turn: dict[str, Any]
    proposed: list[ToolCall]
    schemas: dict[str, dict[str, Any]]
    prompts: int


def read_paused(history: Sequence[pai.ModelMessage]) -> Paused | None:
    """The turn that `history` ends on, unless the user has spoken since."""
    start = tail_start(history)
    if not start or (saved := (history[start - 1].metadata or {}).get(_KEY)) is None:
        return None
    paused = Paused.load(saved)
    return None if len(user_prompts(history[start:])) > paused.prompts else paused


def without_paused(history: Sequence[pai.ModelMessage]) -> list[pai.ModelMessage]:
    """`history` with a copy of the waiting response, so that the caller's own stays as it is."""
    messages, index = list(history), tail_start(history) - 1
    rest = {key: value for key, value in (messages[index].metadata or {}).items() if key != _KEY}
    messages[index] = replace(messages[index], metadata=rest or None)
    return messages


def with_taint(response: pai.ModelResponse) -> pai.ModelResponse:
    """Every response after an untrusted result says so, since a processor may drop that result."""
    return replace(response, metadata=(response.metadata or {}) | {_TAINT_KEY: True})


def has_taint(history: Sequence[pai.ModelMessage]) -> bool:
    return any((message.metadata or {}).get(_TAINT_KEY) for message in history)


@dataclass(eq=False, repr=False)
class Turn(GuardedTurn):
    """`proposed` has, by id, the step's calls that are yet to run, as the model made them."""

    proposed: dict[str, ToolCall] = field(default_factory=dict)
    answered_by: dict[str, str] = field(default_factory=dict)
    _tools: dict[str, pai.ToolDefinition] = field(default_factory=dict)
    _outputs: Sequence[str] = ()
    _answers: dict[str, pai.ToolApproved | pai.ToolDenied] = field(default_factory=dict)

    def toolset(self) -> pai.FunctionToolset[Any]:
        return pai.FunctionToolset([offer(tool, self._perform) for tool in self.engine.tools])

    def injected(self, ctx: pai.RunContext[Any]) -> dict[str, Any]:
        return injected_values(self.engine.tools, ctx.deps, how='deps={"NAME": ...}')

    def new_step(self, tools: Iterable[pai.ToolDefinition], outputs: Sequence[str] = ()) -> None:
        self._outputs = outputs
        self._tools, self.step = {tool.name: tool for tool in tools}, Step()
        self.proposed, self._answers, self.answered_by = {}, {}, {}

    def pause_on(self, response: pai.ModelResponse, history: Sequence[pai.ModelMessage]) -> None:
        calls, prompts = list(self.proposed.values()), user_prompts(history[tail_start(history) :])
        schemas = {call.name: self._tools[call.name].parameters_json_schema for call in calls}
        paused = Paused(self.save(), calls, schemas, len(prompts))
        response.metadata = (response.metadata or {}) | {_KEY: paused.dump()}

    def take_up(self, paused: Paused, results: Results | None) -> Results | None:
        """Go on with the step, and return the answers that are Pydantic AI's to act on."""
        self.new_step(
            pai.ToolDefinition(name=name, parameters_json_schema=schema)
            for name, schema in paused.schemas.items()
        )
        self.proposed = {call.id: call for call in paused.proposed}
        if results is not None and self.state.pending:
            # It would want an answer for the calls that were only held back, and would take it for
            # approval of whatever those tools ask themselves. With none, it runs the step afresh.
            self._answer(results)
            return None
        if results is not None:  # A tool asked.
            read_answers(results)
        return results

    async def check_step(
        self, ctx: pai.RunContext[Any], node: pai.CallToolsNode[Any, Any], *, is_new: bool
    ) -> pai.DeferredToolRequests | None:
        """Decide the step's calls, and return those that still wait for a person."""
        assert ctx.root_capability is not None
        made = node.model_response.tool_calls
        await self._check(ctx, self._propose(made) if is_new else [*self.proposed.values()])
        handle = ctx.root_capability.handle_deferred_tool_calls
        if self.step.asked and (results := await handle(ctx, requests=self._requests())):
            self._answer(results)
            asked = [self.proposed[one.call.id] for one in self.step.asked]
            await self._check(ctx, asked, more=True)
        if self.step.asked:
            return self._requests()
        # The history, and any approval that a tool itself asks for, show what will run.
        node.model_response.parts = [
            self._rewritten(part) if isinstance(part, pai.ToolCallPart) else part
            for part in node.model_response.parts
        ]
        node.tool_call_answered_by = self.answered_by | (node.tool_call_answered_by or {})
        return None

    def _propose(self, parts: Sequence[pai.ToolCallPart]) -> list[ToolCall]:
        for part, call_id in zip(parts, distinct_ids(p.tool_call_id for p in parts), strict=True):
            part.tool_call_id = call_id
            if tool := self._tools.get(part.tool_name):
                with suppress(
                    pai.ModelRetry
                ):  # `validate` raises it again, where the model hears it.
                    self.proposed[call_id] = _read(part, tool)
        return [
            self.proposed.get(part.tool_call_id) or ToolCall(part.tool_name, {}, part.tool_call_id)
            for part in parts
            if part.tool_name not in self._outputs
        ]

    async def _check(
        self, ctx: pai.RunContext[Any], calls: Sequence[ToolCall], *, more: bool = False
    ) -> None:
        await self.check(
            calls,
            read_messages(ctx.messages),
            answers={key: isinstance(one, pai.ToolApproved) for key, one in self._answers.items()},
            tools={c.name: describe(self._tools[c.name]) for c in calls if c.name in self._tools},
            unusable=[call.id for call in calls if call.id not in self.proposed],
            more=more,
        )

    def _requests(self) -> pai.DeferredToolRequests:
        asked = pai.DeferredToolRequests()
        for one in self.step.pending:
            asked.approvals.append(pai.ToolCallPart(one["name"], one["arguments"], one["id"]))
            asked.validated_args[one["id"]] = one["arguments"]
            asked.metadata[one["id"]] = {"reason": one["reason"]}
        return asked

    def _answer(self, results: Results) -> None:
        waiting = {call.id for call in self.state.pending}
        for call_id, answer in read_answers(results).items():
            if call_id not in waiting:
                raise TercelConfigError(f'no call with the id "{call_id}" waits for approval.')
            self._answers[call_id] = answer
        self.answered_by |= results.answered_by

    def _rewritten(self, part: pai.ToolCallPart) -> pai.ToolCallPart:
        decision = self.step.decisions.get(part.tool_call_id)
        if decision is None or decision.call.arguments == part.args_as_dict():
            return part
        # Given the item's id, a provider replays its own copy of the call.
        return replace(part, args=jsonable(decision.call.arguments), id=None)

    async def validate(
        self,
        ctx: pai.RunContext[Any],
        part: pai.ToolCallPart,
        tool: pai.ToolDefinition,
        handler: Handler,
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
            except (pai.ModelRetry, ValidationError):
                self.state.fail(decision.call)
                raise
        if (error := decision.result.error) and error.code != "E_BLOCKED":
            raise pai.ModelRetry(error.message)
        if error and tool.defer:  # Nobody should be asked about a call that cannot run.
            raise pai.ToolFailed(error.message)
        return {}

    async def execute(self, part: pai.ToolCallPart, arguments: Any, handler: Handler) -> Any:
        """Pydantic AI keeps the order, since each tool with side effects is `sequential`."""
        call_id = part.tool_call_id
        if skipped := (await self.start_call(call_id)).result:
            self.proposed.pop(call_id)
            if isinstance(answer := self._answers.get(call_id), pai.ToolDenied):
                return answer
            if skipped.error and skipped.error.code == "E_BLOCKED":
                return pai.ToolDenied(skipped.error.message)
            return _returned(skipped)
        try:
            value = await handler(arguments)
        except pai.SkipToolExecution as skip:
            value = skip.result
        except (pai.ModelRetry, pai.ToolFailed, ToolRetryError, ToolFailedError) as failure:
            if replaced := await self._replacement(call_id, None, _message_of(failure)):
                return _returned(replaced)
            raise
        replaced = await self._replacement(call_id, self._readable(part, value))
        return _returned(replaced) if replaced else value

    async def _perform(self, ctx: pai.RunContext[Any], /, **_arguments: Any) -> Any:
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

    def _readable(self, part: pai.ToolCallPart, value: Any) -> Any:
        """All that the model would be shown of `value`."""
        content: Any = None
        if isinstance(value, pai.ToolReturn):
            value, content = value.return_value, value.content
        if self.engine.enforces("result"):
            files = pai.ToolReturnPart(part.tool_name, value).files
            require_text("result orbitals", [files, content or ""])
        return [value, text_of(content)] if content else value


def external_call(name: str) -> TercelConfigError:
    return refusals.unguardable(
        f'the tool "{name}"',
        "it runs outside the agent",
        "make it a function that returns its result.",
    )


def read_answers(results: Results) -> dict[str, pai.ToolApproved | pai.ToolDenied]:
    if results.calls:
        raise refusals.unguardable(
            "a result from outside the agent",
            "it would skip the result orbitals",
            "answer in `approvals` only.",
        )
    answers: dict[str, Any] = results.to_tool_call_results()
    if any(
        isinstance(a, pai.ToolApproved) and a.override_args is not None for a in answers.values()
    ):
        raise refusals.unguardable(
            "override_args",
            "it would run a call that no orbital has checked",
            "deny the call, with a message that says what to change.",
        )
    return answers


def _read(part: pai.ToolCallPart, tool: pai.ToolDefinition) -> ToolCall:
    if tool.kind == "external":
        raise external_call(tool.name)
    try:
        return replace(to_call(part), arguments=part.args_as_dict(raise_if_invalid=True))
    except (ValueError, AssertionError) as error:
        raise pai.ModelRetry(f"the arguments are not a JSON object: {error}") from error


def _returned(result: CallResult) -> Any:
    if result.error:
        raise pai.ToolFailed(result.error.message)
    return jsonable(result.result)


def _message_of(failure: Failure) -> str:
    if isinstance(failure, pai.ModelRetry | pai.ToolFailed):
        return failure.message
    part = failure.tool_retry if isinstance(failure, ToolRetryError) else failure.tool_failed
    return str(part.content)


@dataclass
class Replies:
    """The model's responses in one turn.

    Attributes:
        history: the stored messages. What a model is sent has been reworded for it.
    """

    turn: GuardedTurn
    history: list[pai.ModelMessage]
    _passed: pai.ModelResponse | None = None

    async def write(self, attempt: Attempt[pai.ModelResponse]) -> Writing:
        items = self.turn.respond(read_messages(self.history), attempt)
        async with aclosing(items):
            async for item in items:
                if isinstance(item, Draft):
                    self._passed = self._keep(item)
                    yield self._passed
                else:
                    yield item

    async def ensure_checked(self, response: pai.ModelResponse) -> pai.ModelResponse:
        """`response` as it may be stored. A capability may have changed it, or supplied it."""
        passed, self._passed = self._passed, None
        if response.state != "complete" or (passed and _text(passed) == _text(response)):
            return response
        return self._keep(await self.turn.recheck(read_messages(self.history), _draft(response)))

    def require_verdict(self) -> None:
        """Refuse a run that ends on something other than a checked reply."""
        if not self.turn.state.is_settled and self.turn.engine.enforces("output"):
            raise refusals.unguardable(
                "an output that a tool or a hook submits",
                "it would skip the output orbitals",
                "return the value from the tool, and let the model reply.",
            )

    def _keep(self, draft: Draft[pai.ModelResponse]) -> pai.ModelResponse:
        response = draft.response
        is_whole = not any(isinstance(part, _UNREAD) for part in response.parts)
        if not self.turn.engine.enforces("output") or (is_whole and draft.text == _text(response)):
            return response
        # A provider would fetch what was dropped by these ids, and its details may spell it out.
        parts: list[pai.ModelResponsePart] = [pai.TextPart(draft.text)] if draft.text else []
        for part in response.parts:
            if not isinstance(part, (pai.TextPart, *_UNREAD)):
                parts.append(replace(part, id=None) if isinstance(part, pai.ToolCallPart) else part)
        return replace(response, parts=parts, provider_response_id=None, provider_details=None)


class GuardedModel(WrapperModel):
    """Adds the turn's guidance, and holds drafts back where output orbitals may reject them."""

    def __init__(self, wrapped: Model, replies: Replies) -> None:
        super().__init__(wrapped)
        self._replies = replies
        self._holds_back = replies.turn.engine.enforces("output")

    async def request(
        self,
        messages: list[pai.ModelMessage],
        model_settings: pai.ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> pai.ModelResponse:
        async def attempt() -> Writing:
            parameters = self._guided(model_request_parameters)
            yield await self.wrapped.request(messages, model_settings, parameters)

        writing = self._guarded(attempt) if self._holds_back else attempt()
        return await last_of(writing, pai.ModelResponse)

    def request_stream(  # type: ignore[override]
        self,
        messages: list[pai.ModelMessage],
        model_settings: pai.ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: pai.RunContext[Any] | None = None,
    ) -> AbstractAsyncContextManager[StreamedResponse]:
        def start() -> AbstractAsyncContextManager[StreamedResponse]:
            parameters = self._guided(model_request_parameters)
            return self.wrapped.request_stream(messages, model_settings, parameters, run_context)

        async def attempt() -> Writing:
            async with start() as events:
                async for event in events:
                    match event:
                        case pai.PartStartEvent(part=pai.TextPart(content=text)):
                            yield text
                        case pai.PartDeltaEvent(delta=pai.TextPartDelta(content_delta=text)):
                            yield text
            yield events.get()

        if not self._holds_back:
            return start()
        _, parameters = self.prepare_request(model_settings, model_request_parameters)
        return stream(self._guarded(attempt), self, parameters)

    def _guided(self, parameters: ModelRequestParameters) -> ModelRequestParameters:
        if not (guidance := render_guidance(self._replies.turn.state.guidance)):
            return parameters
        parts = [*(parameters.instruction_parts or ()), pai.InstructionPart(guidance, dynamic=True)]
        return replace(parameters, instruction_parts=parts)

    def _guarded(self, attempt: Callable[[], Writing]) -> Writing:
        spent = pai.RequestUsage()

        async def drafts(_guidance: str) -> Drafting[pai.ModelResponse]:
            nonlocal spent
            async with aclosing(attempt()) as items:
                async for item in items:
                    if isinstance(item, str):
                        yield item
                        continue
                    if item.state == "suspended":
                        await self.wrapped.cancel_suspended_response(item)
                        raise refusals.unguardable(
                            "a response that the provider suspended",
                            "output orbitals need the whole of it",
                            "turn off the model's background mode.",
                        )
                    spent += item.usage  # Rejected drafts were paid for too.
                    yield _draft(replace(item, usage=spent))

        return self._replies.write(drafts)


def _draft(response: pai.ModelResponse) -> Draft[pai.ModelResponse]:
    return Draft(response, _text(response), has_calls=bool(response.tool_calls))


def _text(response: pai.ModelResponse) -> str:
    """The text as the agent's output joins it. `response.text` puts breaks between parts."""
    return "".join(part.content for part in response.parts if isinstance(part, pai.TextPart))
