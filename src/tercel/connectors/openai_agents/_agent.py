"""An atom as an agent of the SDK, and one guarded run of it, from its input to its one report.

The user's message is checked before the SDK sees it, since the SDK stores it at once. A paused turn
rides in the SDK's `RunState` as an input guardrail's result, which the SDK serialises and shows to
no model.
"""

from __future__ import annotations

import asyncio
import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import agents as sdk
from agents.memory import is_openai_responses_compaction_aware_session
from agents.retry import ModelRetryAdvice, ModelRetryAdviceRequest
from agents.run_config import ToolExecutionConfig
from agents.tool_context import ToolContext

from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import AnyModel, Arrival, FrameworkConnector, as_model, read_role
from tercel.connectors._turn import (
    Draft,
    Drafting,
    GuardedTurn,
    Saved,
    aborting,
    converted,
    distinct_ids,
    with_guidance,
)
from tercel.connectors.openai_agents import _internals as internals
from tercel.connectors.openai_agents._model import (
    ModelRequest,
    StreamingModel,
    TercelModel,
    Writing,
    as_items,
    ask_model,
    only_passed,
    read_draft,
    read_messages,
    read_text,
    signature_of,
    write_message,
)
from tercel.errors import CallError, TercelConfigError
from tercel.guards import Atom, Engine, ModelT, as_json
from tercel.messages import ToolCall, new_call_id
from tercel.tools import Signature, Tool, injected_values, jsonable

_OPTIONS = {one.name for one in fields(sdk.Agent)} - {"name", "instructions", "model"}
_SERVER_HISTORY = ("conversation_id", "previous_response_id", "auto_previous_response_id")
_ALL_ITEMS = 1_000_000
_NAME = "tercel.paused"
_INJECT = 'context={"NAME": ...}'


class OpenAIAgentsConnector(FrameworkConnector[sdk.Agent[Any]]):
    """Builds an `agents.Agent` that is guarded under `Runner.run`, `run_sync` and `run_streamed`.

    Args:
        model: one of the SDK's models or its name, or whatever `TercelModel` takes.
        options: other keywords of `Agent`. Its `tools` are guarded and join the atom's.
    """

    def __init__(self, model: sdk.Model | AnyModel = None, **options: Any) -> None:
        super().__init__(model, options, _OPTIONS)
        self._tools = list(options.pop("tools", None) or ())
        self.tool_names = [one.name for one in self._tools if isinstance(one, sdk.FunctionTool)]
        self.finds_more_tools = bool(options.get("mcp_servers"))

    def build(self, atom: Atom[Any], engine: Engine) -> sdk.Agent[Any]:
        internals.install_runner()
        return GuardedAgent(
            name=atom.name,
            instructions=atom.system_prompt,
            model=self.model,
            tools=[*map(offer, engine.tools), *self._tools],
            engine=engine,
            **self._options,
        )

    def _as_model(self, model: Any) -> sdk.Model | str:
        return model if isinstance(model, sdk.Model) else as_model(model, TercelModel)

    async def _generate(self, model: Any, system: str, prompt: str, schema: type[ModelT]) -> ModelT:
        try:
            output = sdk.AgentOutputSchema(schema)
        except sdk.UserError:  # Not every schema has a strict form.
            output = sdk.AgentOutputSchema(schema, strict_json_schema=False)
        agent = sdk.Agent[Any]("tercel", instructions=system, model=model, output_type=output)
        result = await sdk.Runner.run(agent, prompt, run_config={"tracing_disabled": True})
        return result.final_output_as(schema)


class _Tripwire(sdk.ModelSettings):
    """Stops a run that came round tercel's runner.

    Resolving the settings is all that the SDK asks of an agent before it stores the raw input.
    """

    def resolve(self, override: sdk.ModelSettings | dict[str, Any] | None) -> sdk.ModelSettings:
        current_turn()
        return sdk.ModelSettings(**vars(super().resolve(override)))


@dataclass
class GuardedAgent(internals.BaseAgent):
    """An `Agent` whose runs go through `engine`. So do those of its clones."""

    engine: Engine = field(kw_only=True, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[no-untyped-call]
        self.model_settings = _Tripwire(**vars(self.model_settings))
        self.tools = guard_all(self.tools)
        self.refuse_unguardable()

    def guarded_run(self, input: Any, options: dict[str, Any]) -> GuardedRun:
        return GuardedRun(self, input, options)

    def refuse_unguardable(self) -> None:
        """An agent can be changed at any time, so each run asks again."""
        if self.handoffs:
            raise refusals.other_agent("handoffs")
        if self.prompt is not None:
            hint = "put its text in the atom's instructions."
            raise refusals.unguardable("a stored prompt", "it may bring hosted tools", hint)
        if not self.engine.enforces("output"):
            return
        if self.output_type not in (None, str):
            raise refusals.unguardable(
                "output_type",
                "output orbitals read and reply in text",
                "validate the structure in its type instead.",
            )
        if self.tool_use_behavior != "run_llm_again":
            raise refusals.unguardable(
                "tool_use_behavior",
                "a tool's result would be a reply that skips the output orbitals",
                "leave it out, or use result orbitals instead.",
            )

    async def get_all_tools(self, run_context: sdk.RunContextWrapper[Any]) -> list[sdk.Tool]:
        """With those of the MCP servers, and any that were added since the build, guarded too."""
        if (turn := internals.active_turn.get()) and turn.agent is self:
            turn.context = run_context
        return guard_all(await super().get_all_tools(run_context))

    async def get_system_prompt(self, run_context: sdk.RunContextWrapper[Any]) -> str | None:
        current_turn(self)  # The SDK asks before each model call, also after a handoff.
        return await super().get_system_prompt(run_context)


class GuardedRun:
    """Takes the arguments of `Runner.run`, and raises at once for any that cannot be guarded."""

    def __init__(self, agent: GuardedAgent, input: Any, options: dict[str, Any]) -> None:
        self._agent, self._input, self._options = agent, input, options
        given = options.get("run_config")
        self._config = given if isinstance(given, sdk.RunConfig) else sdk.RunConfig(**(given or {}))
        self._owns_provider = given is not self._config and "model_provider" not in (given or {})
        self._session = options.get("session")
        self._pause = read_pause(input) if isinstance(input, sdk.RunState) else None
        context: Any = options.get("context")
        if context is None and self._pause:
            context = internals.context_of(input)
        if not isinstance(context, sdk.RunContextWrapper):
            context = sdk.RunContextWrapper(context)
        self.context: sdk.RunContextWrapper[Any] = context
        agent.refuse_unguardable()
        if name := next((name for name in _SERVER_HISTORY if options.get(name)), None):
            raise refusals.server_history(name)
        if is_openai_responses_compaction_aware_session(self._session):
            raise refusals.server_history("a compacting session")
        injected_values(agent.engine.tools, context.context, how=_INJECT)

    async def run(self, start: internals.Start[internals.ResultT]) -> internals.ResultT:
        engine, stored = self._agent.engine, None
        execution = replace(self._config.tool_execution or ToolExecutionConfig())
        fields: Any = {"agent": self._agent, "execution": execution}
        if self._pause:
            turn = Turn.resume(engine, self._pause[0].turn, **fields)
        else:
            if self._session is not None:
                stored = await _read_session(self._session, self.context)
            conversation = getattr(self._session, "session_id", None) or self._config.group_id
            turn = Turn.start(engine, conversation, **fields)
        state = turn.state
        token = internals.active_turn.set(turn)
        try:
            async with aborting(engine, state):
                input = self._input
                if self._pause:
                    tools = await self._agent.get_all_tools(self.context)
                    await turn.check_again(*self._pause, input, tools)
                else:
                    input = await _check_input(turn, input, stored)
                try:
                    result = await start(input, self._guarded_options(turn))
                except sdk.ModelRefusalError:  # It is how the SDK hands over this kind of reply.
                    if state.is_settled:
                        await engine.finish_turn(state)
                    raise
                await self._end(turn, result)
                return result
        finally:
            internals.active_turn.reset(token)
            if self._owns_provider:
                await self._config.model_provider.aclose()

    def _guarded_options(self, turn: Turn) -> dict[str, Any]:
        model = self._config.model or self._agent.model
        if not isinstance(model, sdk.Model):
            model = self._config.model_provider.get_model(model)
        config = replace(
            self._config,
            model=GuardedModel(model, turn),
            tracing_disabled=True,
            tool_execution=turn.execution,
        )
        handlers = self._options.get("error_handlers") or {}
        screened = {kind: partial(_screened, turn, one) for kind, one in handlers.items() if one}
        return self._options | {"run_config": config, "error_handlers": screened}

    async def _end(self, turn: Turn, result: internals.Result) -> None:
        turn.keep_pause(result)
        state, stops_at_tools = turn.state, self._agent.tool_use_behavior != "run_llm_again"
        on_result = stops_at_tools and result.final_output is not None and state.can_finish
        if state.is_settled or result.interruptions or on_result:
            await turn.engine.finish_turn(state)
        elif internals.was_cancelled(result):
            await turn.engine.abort_turn(state, asyncio.CancelledError())
        else:  # A stream raises this only to its reader, and a handler keeps it from the caller.
            await turn.engine.abort_turn(state, sdk.MaxTurnsExceeded("the run had no step left"))


async def _screened(turn: Turn, handler: Callable[[Any], Any], given: Any) -> Any:
    """What an error handler gives, in any of its three forms, past the output orbitals."""
    match answer := await _resolved(handler(given)):
        case str():
            return await turn.screen(answer)
        case sdk.RunErrorHandlerResult(final_output=str(text)):
            return replace(answer, final_output=await turn.screen(text))
        case {"final_output": str(text)}:
            return {**answer, "final_output": await turn.screen(text)}
    return answer


async def _read_session(session: sdk.Session, context: sdk.RunContextWrapper[Any]) -> list[Any]:
    """All of it. An untrusted result counts even after it has left the model's window."""
    options: dict[str, Any] = {}
    if getattr(getattr(session, "session_settings", None), "limit", None) is not None:
        options["limit"] = _ALL_ITEMS
    if "wrapper" in inspect.signature(session.get_items).parameters:
        options["wrapper"] = context
    return as_items(await session.get_items(**options))


async def _check_input(turn: Turn, input: Any, stored: list[Any] | None) -> Any:
    """Return what the SDK may have in the place of `input`. `stored` is the session's history."""
    arrival = Arrival(as_items(input), _role_of, is_stored=stored is not None)
    if not arrival.new:
        raise refusals.no_message("add one; to go on after an approval, pass the run's state.")
    reader: refusals.Reader | None = "input orbitals" if turn.engine.enforces("input") else None
    kinds = {item.get("type") for item in arrival.items if "role" not in item}
    if reader and kinds & {None, "item_reference"}:  # A reference may leave its type out.
        raise refusals.unreadable(reader, "item_reference")
    message = Arrival.join(read_text(item.get("content"), reader) for item in arrival.new)
    history = read_messages([*(stored or ()), *arrival.others])
    passed = await turn.admit(message, history)
    if isinstance(input, str):
        return passed
    stand_in = {"role": "user", "content": passed}
    return arrival.items if passed == message else arrival.replaced(stand_in)


def _role_of(item: Any) -> str | None:
    return read_role(role) if (role := item.get("role")) else None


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

    async def check_response(self, response: sdk.ModelResponse, tools: Any) -> sdk.ModelResponse:
        """The history, and a person who is asked, see each call as it will run."""
        output = [item.model_copy() for item in response.output]
        calls = [item for item in output if item.type == "function_call"]
        # The SDK keeps its approvals by id, for the whole run.
        ids = distinct_ids((call.call_id for call in calls), self.history)
        proposals = [Proposal(key, c.name, c.arguments) for c, key in zip(calls, ids, strict=True)]
        await self.check_step(proposals, tools, {})
        for call, key in zip(calls, ids, strict=True):
            call.call_id = key
            if decision := self.step.decisions.get(key):
                call.arguments = as_json(decision.call.arguments)
        return replace(response, output=output)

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
            return refusals.TOOL_ASKS if await _resolved(answer) else None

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
            carrier = sdk.InputGuardrail[Any](lambda *_: output, _NAME)
            kept.append(sdk.InputGuardrailResult(carrier, output))
        result.input_guardrail_results = kept


async def _resolved(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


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
            values = injected_values([self.signature.tool], context.context, how=_INJECT)
            return (await turn.perform(call_id, values)).text
        value, has_failed = await internals.invoke(
            self.native, context, as_json(decision.call.arguments)
        )
        is_enforced, judged = turn.engine.enforces("result"), value
        assert context.tool_call is not None
        parts: Any = sdk.ItemHelpers.tool_call_output_item(context.tool_call, value)["output"]
        if not isinstance(parts, str):
            judged = read_text(parts, "result orbitals" if is_enforced else None)
        outcome = {"failure": str(judged)} if has_failed else {"value": judged}
        checked = await turn.result(call_id, **outcome)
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
    parts = tool.name, tool.description, tool.to_dict()["parameters"], Invoker(Signature(tool))
    return sdk.FunctionTool(*parts, strict_json_schema=False, needs_approval=_needs_approval)


def guard_all(tools: Sequence[object]) -> list[sdk.Tool]:
    guarded: dict[str, sdk.Tool] = {}
    for tool in map(guard, tools):
        if tool.name in guarded:
            raise TercelConfigError(f'two tools are named "{tool.name}".', hint="rename one.")
        guarded[tool.name] = tool
    return list(guarded.values())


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

        def draft(response: sdk.ModelResponse) -> Draft[sdk.ModelResponse]:
            usage.add(response.usage)
            return read_draft(response)

        def attempt(guidance: str) -> Drafting[sdk.ModelResponse]:
            system = with_guidance(request.system_instructions, guidance)
            guided = replace(request, system_instructions=system or None)
            return converted(ask_model(self.inner, guided, streamed), draft)

        steps = turn.respond(read_messages(as_items(request.input)), attempt)
        async with aclosing(steps) as pieces:
            async for piece in pieces:
                if isinstance(piece, str):
                    yield piece
                    continue
                response = replace(piece.response, usage=usage)
                is_refusal = is_typed and turn.state.is_refusing
                if is_refusal or turn.engine.enforces("output"):
                    response = only_passed(piece.text, response, is_refusal)
                yield await turn.check_response(response, request.tools)
