"""One turn in the SDK: its calls, the pause for approval, and its replies.

A paused turn rides in the SDK's `RunState` as an input guardrail's result, which the SDK serialises
and shows to no model.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import agents as sdk
from agents.items import TResponseOutputItem
from agents.models.fake_id import FAKE_RESPONSES_ID
from agents.retry import ModelRetryAdvice, ModelRetryAdviceRequest
from agents.run_config import ToolExecutionConfig
from agents.tool_context import ToolContext
from openai.types.responses import ResponseOutputMessage

from tercel.connectors import _refusals as refusals
from tercel.connectors._turn import Draft, Drafting, GuardedTurn, Saved, distinct_ids, with_guidance
from tercel.connectors.openai_agents import _internals as internals
from tercel.connectors.openai_agents._model import (
    ModelRequest,
    StreamingModel,
    Writing,
    as_items,
    read_messages,
    read_text,
    read_usage,
    signature_of,
    write_message,
)
from tercel.errors import CallError, TercelConfigError
from tercel.guards import as_json
from tercel.messages import ToolCall, new_call_id
from tercel.tools import Signature, Tool, injected_values, jsonable

_NAME = "tercel.paused"
_FAILURES = ("response.incomplete", "response.failed", "response.error", "error")


@dataclass(frozen=True)
class Proposal:
    """A call as the model wrote it. `arguments` need not be JSON."""

    id: str
    name: str
    arguments: str


@dataclass(eq=False, repr=False, kw_only=True)
class Turn(GuardedTurn):
    """What the runner, the model and the tools of a run share.

    Attributes:
        execution: the run's own copy of the SDK's settings for tools.
        context: the SDK's wrapper for the run, known from its first step on.
        proposals: the calls of the latest step.
    """

    agent: object
    execution: ToolExecutionConfig
    context: sdk.RunContextWrapper[Any] | None = None
    proposals: list[Proposal] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._concurrency = self.execution.max_function_tool_concurrency

    async def check_step(
        self, proposals: list[Proposal], tools: Iterable[Any], answers: Mapping[str, bool]
    ) -> None:
        """A call to a tool that is not among `tools` gets no decision, and the SDK reports it."""
        invokers: dict[str, Invoker] = {tool.name: tool.on_invoke_tool for tool in tools}

        def read(proposal: Proposal) -> ToolCall:
            arguments: Any = proposal.arguments  # If it is no JSON, the engine says so.
            with suppress(CallError, KeyError):  # Orbitals must see the defaults that it gets.
                signature = invokers[proposal.name].signature
                arguments = signature.complete(signature.tool.coerce(arguments))
            return ToolCall(proposal.name, arguments, proposal.id)

        def complete(call: ToolCall) -> ToolCall:
            signature, is_read = invokers[call.name].signature, isinstance(call.arguments, dict)
            return replace(call, arguments=signature.complete(call.arguments) if is_read else {})

        async def ask(call: ToolCall) -> str | None:
            answer: Any = (native := invokers[call.name].native) and native.needs_approval
            if callable(answer):
                answer = answer(self.context, jsonable(complete(call).arguments), call.id)
            return (
                refusals.TOOL_ASKS
                if (await answer if inspect.isawaitable(answer) else answer)
                else None
            )

        step = await self.check(
            list(map(read, proposals)),
            self.history,
            answers=answers,
            tools={name: one.signature.tool for name, one in invokers.items()},
            ask=ask,
            unusable=[one.id for one in proposals if one.name not in invokers],
        )
        for key, decision in step.decisions.items():
            step.decisions[key] = replace(decision, call=complete(decision.call))
        self.proposals = proposals
        self.execution.max_function_tool_concurrency = 1 if step.has_effects else self._concurrency

    async def check_again(
        self, paused: Paused, answers: Mapping[str, bool], run: sdk.RunState[Any], tools: list[Any]
    ) -> None:
        """Take up the paused step of `run`."""
        step, items = {one.id for one in paused.proposals}, internals.items_of(run)
        while items and items[-1].get("call_id") in step:
            items.pop()
        self.history = read_messages(items)
        await self.check_step(paused.proposals, tools, answers)
        if self.step.asked and (context := internals.context_of(run)):
            internals.withdraw_approvals(context, answers)

    def keep_pause(self, result: internals.Result) -> None:
        """Leave in `result` what the turn needs to go on, and only the calls that really ask."""
        reasons = {one["id"]: one["reason"] for one in self.step.pending}
        result.interruptions = [item for item in result.interruptions if item.call_id in reasons]
        result.new_items = [
            item
            for item in result.new_items
            if item.type != "tool_approval_item" or item.call_id in reasons
        ]
        kept = [one for one in result.input_guardrail_results if one.guardrail.get_name() != _NAME]
        if result.interruptions:
            saved = Paused(self.save(), self.proposals, reasons).dump()
            output = sdk.GuardrailFunctionOutput(saved, False)
            kept.append(
                sdk.InputGuardrailResult(sdk.InputGuardrail(lambda *_: output, _NAME), output)
            )
        result.input_guardrail_results = kept


def current_turn(agent: object = None) -> Turn:
    """The turn that the runner opened, which must be that of `agent` if one is named."""
    turn: Turn | None = internals.active_turn.get()
    if turn is None or (agent is not None and turn.agent is not agent):
        raise TercelConfigError(
            "a guarded agent or its tool was reached in a run that its guards did not start.",
            hint="pass the agent to Runner.run or use agent.as_tool(), not a handoff; and build "
            "it after any call of set_default_agent_runner.",
        )
    return turn


@dataclass(frozen=True, eq=False)
class Invoker:
    """The `on_invoke_tool` of a guarded tool. `native` is `None` for one of the atom's."""

    signature: Signature
    native: sdk.FunctionTool | None = None

    async def __call__(self, context: ToolContext[Any], _arguments: str) -> Any:
        turn, call_id = current_turn(context.agent), context.tool_call_id
        if call_id not in turn.step.decisions or turn.step.asked:
            raise standing_answer(context.tool_name)
        decision = await turn.start_call(call_id)
        if self.native is None or decision.kind == "skip":
            values = injected([self.signature.tool], context.context)
            return (await turn.perform(call_id, values)).text
        value, has_failed = await internals.invoke(
            self.native, context, as_json(decision.call.arguments)
        )
        is_enforced, judged = turn.engine.enforces("result"), value
        assert context.tool_call is not None
        parts: Any = sdk.ItemHelpers.tool_call_output_item(context.tool_call, value)["output"]
        if not isinstance(parts, str):
            judged = read_text(parts, "result orbitals" if is_enforced else None)
        if has_failed:
            checked = await turn.result(call_id, failure=str(judged))
        else:
            checked = await turn.result(call_id, judged)
        # The SDK shows the model `str(value)`, which may hold more than the text that was judged.
        return checked.text if is_enforced else value


def standing_answer(name: str) -> TercelConfigError:
    return TercelConfigError(
        f'"{name}" has a standing answer, but a guarded call is approved only as it was shown.',
        hint="leave out always_approve and always_reject; the atom's approve= can answer by rule.",
    )


async def _needs_approval(_context: sdk.RunContextWrapper[Any], _arguments: Any, _id: str) -> bool:
    """True for every call of a step in which one asks: the SDK would run the others at once."""
    return bool(current_turn().step.asked)


def offer(tool: Tool) -> sdk.FunctionTool:
    """One of the atom's tools, for the SDK."""
    return sdk.FunctionTool(
        tool.name,
        tool.description,
        tool.to_dict()["parameters"],
        Invoker(Signature(tool)),
        strict_json_schema=False,
        needs_approval=_needs_approval,
    )


def guard(tool: object) -> sdk.FunctionTool:
    """A guarded copy of one of the SDK's tools; a guarded tool is returned as it is."""
    name = getattr(tool, "name", None) or getattr(tool, "__name__", type(tool).__name__)
    if not isinstance(tool, sdk.FunctionTool):
        raise refusals.unguardable(
            f'tool "{name}"',
            "it is not a FunctionTool",
            "hosted, shell and computer tools escape the orbitals; plain functions go in "
            "the atom's tools.",
        )
    if isinstance(tool.on_invoke_tool, Invoker):
        return tool
    if internals.is_agent(tool):
        raise refusals.other_agent(f'tool "{name}"')
    if tool.qualified_name != name or tool.defer_loading:
        raise refusals.unguardable(f'tool "{name}"', "it has a namespace or is deferred")
    if tool.output_json_schema is not None:
        why = "a guard's words would not fit its output schema"
        raise refusals.unguardable(f'tool "{name}"', why)
    guarded = copy.copy(tool)
    guarded.on_invoke_tool = Invoker(signature_of(tool), tool)
    guarded.needs_approval = _needs_approval
    guarded.timeout_seconds = None  # The original keeps it; orbitals have their own.
    return guarded


def injected(tools: Iterable[Tool], context: object) -> dict[str, Any]:
    return injected_values(tools, context, how='context={"NAME": ...}')


@dataclass(frozen=True)
class Paused(Saved):
    turn: dict[str, Any]
    proposals: list[Proposal]
    reasons: dict[str, str]


def approval_reasons(run: internals.Result | sdk.RunState[Any]) -> dict[str, str]:
    """Why each interruption of a guarded run asks, by its `call_id`."""
    paused = _read(run)
    return paused.reasons if paused else {}


def read_pause(state: sdk.RunState[Any]) -> tuple[Paused, dict[str, bool]]:
    """The pause and the person's answers. Raises, and leaves `state` as it is, if any lacks."""
    paused, waiting, context = _read(state), state.get_interruptions(), internals.context_of(state)
    if paused is None or context is None or {one.call_id for one in waiting} != set(paused.reasons):
        raise TercelConfigError(
            "this state is not that of a guarded run that waits for approval.",
            hint="start a new run; its session or to_input_list() has the history.",
        )
    if state.pending_input:
        raise TercelConfigError(
            "input added to a paused run would escape the input orbitals.",
            hint="call state.clear_pending_input(), and send it as the next turn.",
        )
    answers = {}
    for item in waiting:
        name, call_id = item.name or "", item.call_id or ""
        if context.is_tool_approved(name, new_call_id()) is not None:
            raise standing_answer(name)
        answer = context.get_approval_status(name, call_id, existing_pending=item)
        if answer is None:
            raise TercelConfigError(
                f'the call to "{name}" has no answer yet.',
                hint="approve or reject every interruption; no call runs until all are answered.",
            )
        answers[call_id] = answer
    return paused, answers


def _read(run: internals.Result | sdk.RunState[Any]) -> Paused | None:
    results = internals.guardrail_results(run)
    saved = next((r.output.output_info for r in results if r.guardrail.get_name() == _NAME), None)
    return None if saved is None else Paused.load(saved)


class GuardedModel(StreamingModel, internals.WrappedModel):
    """The model of one guarded run. The SDK sees only the response that the engine has passed."""

    def __init__(self, model: sdk.Model, turn: Turn) -> None:
        self.inner, self._turn = model, turn

    def get_retry_advice(self, request: ModelRetryAdviceRequest) -> ModelRetryAdvice | None:
        return self.inner.get_retry_advice(request)

    async def _respond(self, request: ModelRequest, *, streamed: bool) -> Writing:
        turn, usage = self._turn, sdk.Usage()
        # No guard's words fit an output type, so there they are what the SDK calls a refusal.
        is_typed = request.output_schema is not None and not request.output_schema.is_plain_text()
        if turn.reply is not None:
            yield turn.reply
            yield sdk.ModelResponse([write_message(turn.reply, refusal=is_typed)], usage, None)
            return
        if turn.state.is_refusing:
            settings = replace(request.model_settings, tool_choice=None, parallel_tool_calls=None)
            request = replace(request, tools=[], output_schema=None, model_settings=settings)

        async def attempt(guidance: str) -> Drafting[sdk.ModelResponse]:
            system = with_guidance(request.system_instructions, guidance)
            guided = replace(request, system_instructions=system or None)
            async with aclosing(self._ask(guided, streamed)) as pieces:
                async for piece in pieces:
                    if isinstance(piece, str):
                        yield piece
                    else:
                        usage.add(piece.usage)
                        yield _draft(piece)

        steps = turn.respond(read_messages(as_items(request.input)), attempt)
        async with aclosing(steps) as pieces:
            async for piece in pieces:
                if isinstance(piece, str):
                    yield piece
                    continue
                response = replace(piece.response, usage=usage)
                is_refusal = is_typed and turn.state.is_refusing
                if is_refusal or turn.engine.enforces("output"):
                    response = _with_only(piece.text, response, is_refusal)
                yield await self._with_checked_calls(response, request)

    async def _ask(self, request: ModelRequest, streamed: bool) -> Writing:
        # By position and keyword as the SDK does, since a model may rename its parameters.
        *args, previous, conversation, prompt = vars(request).values()
        kwargs = {"previous_response_id": previous, "conversation_id": conversation}
        if not streamed:
            yield await self.inner.get_response(*args, **kwargs, prompt=prompt)
            return
        events: Any = self.inner.stream_response(*args, **kwargs, prompt=prompt)
        items, final = [], None
        try:
            async for event in events:
                if event.type == "response.output_text.delta":
                    yield event.delta
                elif event.type == "response.output_item.done":
                    items.append(event.item)
                elif event.type == "response.completed":
                    final = event.response
                elif event.type in _FAILURES:
                    raise sdk.ModelBehaviorError(_describe_failure(event))
        finally:
            if isinstance(events, AsyncGenerator):
                await events.aclose()
        if final is None:
            raise sdk.ModelBehaviorError("The model's stream ended without a response.")
        yield sdk.ModelResponse(final.output or items, read_usage(final.usage), final.id)

    async def _with_checked_calls(
        self, response: sdk.ModelResponse, request: ModelRequest
    ) -> sdk.ModelResponse:
        """The history, and a person who is asked, see each call as it will run."""
        output = [item.model_copy() for item in response.output]
        calls = [item for item in output if item.type == "function_call"]
        # The SDK keeps its approvals by id, for the whole run.
        ids = distinct_ids((call.call_id for call in calls), self._turn.history)
        for call, call_id in zip(calls, ids, strict=True):
            call.call_id = call_id
        proposals = [Proposal(call.call_id, call.name, call.arguments) for call in calls]
        await self._turn.check_step(proposals, request.tools, {})
        for call in calls:
            if decision := self._turn.step.decisions.get(call.call_id):
                call.arguments = as_json(decision.call.arguments)
        return replace(response, output=output)


def _describe_failure(event: Any) -> str:
    """The cause, without the event itself, which holds the unchecked draft."""
    response = getattr(event, "response", None)
    cause = (response.error or response.incomplete_details) if response else event.message
    return f"The model's stream ended with {event.type}: {cause}"


def _messages(response: sdk.ModelResponse) -> list[ResponseOutputMessage]:
    return [item for item in response.output if item.type == "message"]


def _draft(response: sdk.ModelResponse) -> Draft[sdk.ModelResponse]:
    kinds = {item.type for item in response.output}
    if others := kinds - {"message", "function_call", "reasoning"}:
        raise refusals.hosted_tool(min(others))
    parts = [part for message in _messages(response) for part in message.content]
    text = "".join(part.text if part.type == "output_text" else part.refusal for part in parts)
    return Draft(response, text, has_calls="function_call" in kinds)


def _with_only(text: str, response: sdk.ModelResponse, is_refusal: bool) -> sdk.ModelResponse:
    """`response` with `text` for all its words.

    Reasoning, citations and token odds would give the draft away. So would ids, by which a server
    finds its own copy.
    """
    messages = _messages(response)
    is_refusal |= any(part.type == "refusal" for one in messages for part in one.content)
    is_cut = any(one.status == "incomplete" for one in messages)
    output: list[TResponseOutputItem] = [
        item.model_copy(update={"id": FAKE_RESPONSES_ID})
        for item in response.output
        if item.type == "function_call"
    ]
    if text:
        output.insert(0, write_message(text, is_cut=is_cut, refusal=is_refusal))
    return replace(response, output=output, response_id=None)
