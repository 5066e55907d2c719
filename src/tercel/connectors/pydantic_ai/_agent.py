"""An atom as a Pydantic AI agent. Every way to run that agent goes through `iter`.

The input is checked there, ahead of the run, since no hook comes before Pydantic AI has put the
prompt in its context and its spans. The guard is added to each run rather than to the agent, where
`override(capabilities=...)` would remove it.

A step is checked as a whole before Pydantic AI begins on it. Its tool hooks then only carry out
what was decided, since they run call by call and could not hold one back for the sake of another.
What outlasts a run is kept in the metadata of its responses, which no model reads.
"""

from __future__ import annotations

import asyncio
import inspect
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from types import UnionType
from typing import Any, NoReturn, Union, get_args, get_origin

import pydantic_ai as pai
from pydantic import ValidationError
from pydantic_ai.capabilities import (
    AbstractCapability,
    AgentNode,
    CapabilityOrdering,
    Instrumentation,
    NodeResult,
)
from pydantic_ai.exceptions import ToolFailedError, ToolRetryError
from pydantic_ai.models import Model
from pydantic_ai.native_tools import AbstractNativeTool
from pydantic_ai.result import FinalResult
from pydantic_graph import End

from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import AnyModel, Arrival, FrameworkConnector, as_model, listed
from tercel.connectors._turn import GuardedTurn, Saved, aborting, distinct_ids
from tercel.connectors.pydantic_ai._internals import no_banner
from tercel.connectors.pydantic_ai._model import (
    GuardedModel,
    Prompt,
    Replies,
    TercelModel,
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
from tercel.guards import Atom, Engine, ModelT, Step
from tercel.messages import CallResult, ToolCall
from tercel.tools import injected_values, jsonable

_OPTIONS = set(inspect.signature(pai.Agent.__init__).parameters) - {"self", "model"}
_KEY = "tercel"
_TAINT_KEY = "tercel_untrusted"

History = list[pai.ModelMessage]
Results = pai.DeferredToolResults
Handler = Callable[[Any], Awaitable[Any]]


class PydanticAIConnector(FrameworkConnector[pai.Agent[Any, Any]]):
    """Builds a `pydantic_ai.Agent`.

    Args:
        model: a Pydantic AI model or its name, or whatever `TercelModel` takes.
        options: keywords of `pydantic_ai.Agent`. `instructions` follow the atom's.
    """

    def __init__(self, model: Model | AnyModel = None, **options: Any) -> None:
        super().__init__(model, options, _OPTIONS)
        tools = options["tools"] = list(options.get("tools") or ())
        self.tool_names = [one.name if isinstance(one, pai.Tool) else one.__name__ for one in tools]
        self.finds_more_tools = bool(options.get("toolsets") or options.get("capabilities"))

    def build(self, atom: Atom[Any], engine: Engine) -> pai.Agent[Any, Any]:
        options = {"name": atom.name, **self._options}
        more = listed(options.get("instructions"))
        options["instructions"] = [one for one in (atom.system_prompt, *more) if one]
        options["output_type"] = [options.get("output_type", str), pai.DeferredToolRequests]
        return GuardedAgent(engine, self.model, **options)

    def _as_model(self, model: Any) -> Model | str:
        return model if isinstance(model, Model) else as_model(model, TercelModel, owns_openai=True)

    async def _generate(self, model: Any, system: str, prompt: str, schema: type[ModelT]) -> ModelT:
        agent = pai.Agent(model, name="tercel", instructions=system, output_type=schema)
        # The prompt may yet be blocked, so it must reach no span and no capture of the caller's.
        agent.instrument = False
        with no_banner(), pai.capture_run_messages(), pai.capture_run_conversation():
            return (await agent.run(prompt)).output


class GuardedAgent(pai.Agent[Any, Any]):
    """A Pydantic AI agent whose every run is one turn of `engine`."""

    def __init__(self, engine: Engine, model: Any, **options: Any) -> None:
        super().__init__(model, **options)
        check_output_type(engine, self.output_type)
        check_native_tools(self.root_capability.get_native_tools())
        self._engine = engine

    @asynccontextmanager
    async def iter(
        self, user_prompt: Prompt | None = None, **options: Any
    ) -> AsyncGenerator[pai.AgentRun[Any, Any], None]:
        engine, conversation = self._engine, options.get("conversation")
        given = conversation.messages if conversation else options.get("message_history")
        history, results = list(given or ()), options.get("deferred_tool_results")
        if (output_type := options.get("output_type")) is not None:
            check_output_type(engine, output_type)
        if paused := None if user_prompt is not None else _take_pause(history):
            turn = Turn.resume(engine, paused.turn)
        else:
            prompts = self._new_prompts(history, user_prompt, results)
            tainted = any((one.metadata or {}).get(_TAINT_KEY) for one in history)
            turn = Turn.start(engine, _settle_conversation_id(options, history), tainted=tainted)
        async with aborting(engine, turn.state):
            if paused:
                options["deferred_tool_results"] = turn.take_up(paused, results)
            else:
                earlier, text = _without_new_prompts(history), Arrival.join(map(text_of, prompts))
                if (passed := await turn.admit(text, read_messages(earlier))) != text:
                    user_prompt, history = passed, earlier
            if conversation:
                options["conversation"] = replace(conversation, messages=history)
            elif given:
                options["message_history"] = history
            guard = Guard(turn, Replies(turn, []))
            options["capabilities"] = [guard, *(options.get("capabilities") or ())]
            with no_banner():
                async with super().iter(user_prompt, **options) as run:
                    yield run
            if (result := run.result) is None or result.response.state == "interrupted":
                left = asyncio.CancelledError("the caller left the run.")
                await engine.abort_turn(turn.state, left)
            else:
                is_paused = isinstance(result.output, pai.DeferredToolRequests)
                await engine.finish_turn(turn.state, ending="paused" if is_paused else "answered")

    def realtime(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise refusals.unguardable("a realtime session", "it has no turns", "use run_stream.")

    def _new_prompts(self, history: History, prompt: Prompt | None, results: Any) -> list[Prompt]:
        """All that the user has said since the last response. UI adapters put it in the history."""
        if results is not None:
            raise TercelConfigError(
                "answers need the history of the paused run, and no new message beside them.",
                hint="pass its all_messages() with their metadata; send the message afterwards.",
            )
        prompts = user_prompts(history[tail_start(history) :])
        prompts += [] if prompt is None else [prompt]
        if not prompts:
            raise refusals.no_message("pass a prompt, or the history of a paused run.")
        if self._engine.enforces("input"):
            require_text("input orbitals", prompts)
        return prompts


def _take_pause(history: History) -> Paused | None:
    """Take out of `history` the turn that it ends on, unless the user has spoken since."""
    index = tail_start(history) - 1
    rest = dict(history[index].metadata or {}) if index >= 0 else {}
    if (saved := rest.pop(_KEY, None)) is None:
        return None
    if len(user_prompts(history[index + 1 :])) > (paused := Paused.load(saved)).prompts:
        return None
    history[index] = replace(history[index], metadata=rest or None)  # The caller's stays as it is.
    return paused


def _without_new_prompts(history: History) -> History:
    start = tail_start(history)
    kept = history[:start]
    for request in history[start:]:
        parts: Any = [part for part in request.parts if not isinstance(part, pai.UserPromptPart)]
        if parts or not request.parts:
            kept.append(replace(request, parts=parts))
    return kept


def _settle_conversation_id(options: dict[str, Any], history: History) -> str:
    """The id that the run will have. The turn needs it first, so a new one is made here."""
    if (conversation := options.get("conversation")) is not None:
        return str(conversation.conversation_id)
    earlier = (one.conversation_id for one in reversed(history) if one.conversation_id)
    chosen = options.get("conversation_id") or next(earlier, "new")
    options["conversation_id"] = chosen = str(uuid.uuid4()) if chosen == "new" else chosen
    return chosen


@dataclass
class Guard(AbstractCapability[Any]):
    """Ties one turn to the hooks of one run."""

    turn: Turn
    replies: Replies

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering:
        # Spans are stored too, so they must see only what has been checked.
        return CapabilityOrdering(position="outermost", wrapped_by=[Instrumentation])

    def get_toolset(self) -> pai.FunctionToolset[Any]:
        return pai.FunctionToolset([offer(t, self.turn.run_own) for t in self.turn.engine.tools])

    def get_wrapper_model(self, model: Model) -> Model:
        return GuardedModel(model, self.replies)

    async def before_run(self, ctx: pai.RunContext[Any]) -> None:
        self.turn.injected(ctx)

    async def prepare_tools(
        self, ctx: pai.RunContext[Any], tool_defs: list[pai.ToolDefinition]
    ) -> list[pai.ToolDefinition]:
        """A tool with side effects runs alone, so that effects keep their order."""
        engine = self.turn.engine
        reads = {*engine.atom.read_only, *(t.name for t in engine.tools if not t.side_effects)}
        return [one if one.name in reads else replace(one, sequential=True) for one in tool_defs]

    async def wrap_output_process(
        self, ctx: pai.RunContext[Any], *, output_context: Any, output: Any, handler: Handler
    ) -> Any:
        """Output validators and `TextOutput` may reword a reply that has passed."""
        final = await handler(output)
        if not (isinstance(final, str) and self.turn.engine.enforces("output")) or final == output:
            return final
        return output if ctx.partial_output else await self.turn.screen(final)

    async def wrap_model_request(
        self,
        ctx: pai.RunContext[Any],
        *,
        request_context: pai.ModelRequestContext,
        handler: Handler,
    ) -> pai.ModelResponse:
        self._check_queue(ctx)
        if self.turn.reply is not None:
            response = pai.ModelResponse([pai.TextPart(self.turn.reply)], finish_reason="stop")
        else:
            offered = request_context.model_request_parameters
            self.turn.new_step(offered.function_tools, [one.name for one in offered.output_tools])
            self.replies.history, self.replies.passed = ctx.messages, None
            response = await self.replies.ensure_checked(await handler(request_context))
        if self.turn.state.is_tainted:  # Each response says so, as a processor may drop the result.
            return replace(response, metadata=(response.metadata or {}) | {_TAINT_KEY: True})
        return response

    async def prepare_model_request(
        self, ctx: pai.RunContext[Any], request_context: pai.ModelRequestContext
    ) -> pai.ModelRequestContext:
        parameters = request_context.model_request_parameters
        check_native_tools(parameters.native_tools)
        if external := [tool for tool in parameters.function_tools if tool.kind == "external"]:
            raise external_call(external[0].name)
        if self.turn.state.is_refusing and parameters.function_tools:
            settings = request_context.model_settings or {}
            return replace(request_context, model_settings={**settings, "tool_choice": "none"})
        return request_context

    async def after_node_run(
        self, ctx: pai.RunContext[Any], *, node: AgentNode[Any], result: NodeResult[Any]
    ) -> NodeResult[Any]:
        # Not `before_node_run`: a caller who streams a node runs its tools ahead of that hook.
        self._check_queue(ctx)
        is_open = not self.turn.state.is_settled and self.turn.engine.enforces("output")
        is_unchecked = is_open and isinstance(result, End)
        if isinstance(result, pai.CallToolsNode) and result.model_response.tool_calls:
            is_new = isinstance(node, pai.ModelRequestNode)  # Otherwise they come from the pause.
            if asked := await self.turn.check_step(ctx, result, is_new=is_new):
                self.turn.pause_on(result.model_response, ctx.messages)
                return End(FinalResult(asked))
        elif isinstance(result, End) and isinstance(result.data.output, pai.DeferredToolRequests):
            responses = [one for one in ctx.messages if isinstance(one, pai.ModelResponse)]
            self.turn.pause_on(responses[-1], ctx.messages)
        elif is_unchecked and isinstance(node, pai.ModelRequestNode | pai.CallToolsNode):
            raise refusals.unguardable(
                "an output that a tool or a hook submits",
                "it would skip the output orbitals",
                "return the value from the tool, and let the model reply.",
            )
        return result

    async def handle_deferred_tool_calls(
        self, ctx: pai.RunContext[Any], *, requests: pai.DeferredToolRequests
    ) -> None:
        """Having this hook also keeps `run_stream` from ending on a call before it is checked."""
        if requests.calls:
            raise external_call(requests.calls[0].tool_name)

    async def wrap_tool_validate(self, ctx: pai.RunContext[Any], **hook: Any) -> Any:
        return await self.turn.validate(ctx, **hook)

    async def wrap_tool_execute(self, ctx: pai.RunContext[Any], **hook: Any) -> Any:
        return await self.turn.execute(hook["call"], hook["args"], hook["handler"])

    def _check_queue(self, ctx: pai.RunContext[Any]) -> None:
        queued = [message for one in ctx.pending_messages or () for message in one.messages]
        if user_prompts(queued) and self.turn.engine.enforces("input"):
            raise refusals.unguardable(
                "a user's message that is enqueued during a run",
                "it would skip the input orbitals",
                "send it as the next run's prompt.",
            )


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


@dataclass(eq=False, repr=False)
class Turn(GuardedTurn):
    """`proposed` has, by id, the step's calls that are yet to run, as the model made them."""

    proposed: dict[str, ToolCall] = field(default_factory=dict)
    answered_by: dict[str, str] = field(default_factory=dict)
    _tools: dict[str, pai.ToolDefinition] = field(default_factory=dict)
    _outputs: Sequence[str] = ()
    _answers: dict[str, pai.ToolApproved | pai.ToolDenied] = field(default_factory=dict)

    def injected(self, ctx: pai.RunContext[Any]) -> dict[str, Any]:
        return injected_values(self.engine.tools, ctx.deps, how='deps={"NAME": ...}')

    def new_step(self, tools: Iterable[pai.ToolDefinition], outputs: Sequence[str] = ()) -> None:
        self._outputs = outputs
        self._tools, self.step = {tool.name: tool for tool in tools}, Step()
        self.proposed, self._answers, self.answered_by = {}, {}, {}

    def pause_on(self, response: pai.ModelResponse, history: History) -> None:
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
                with suppress(pai.ModelRetry):  # `validate` raises it where the model hears it.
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

    async def validate(self, ctx: pai.RunContext[Any], handler: Handler, **hook: Any) -> Any:
        part, tool = hook["call"], hook["tool_def"]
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

    async def run_own(self, ctx: pai.RunContext[Any], /, **_arguments: Any) -> Any:
        assert ctx.tool_call_id is not None
        self.proposed.pop(ctx.tool_call_id)
        return _returned((await self.perform(ctx.tool_call_id, self.injected(ctx))).result)

    async def _replacement(
        self, call_id: str, value: Any, failure: str | None = None
    ) -> CallResult | None:
        """What must take the place of a tool's outcome, if anything."""
        if self.proposed.pop(call_id, None) is None:  # `run_own` has checked it.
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
    hint = "make it a function that returns its result."
    return refusals.unguardable(f'the tool "{name}"', "it runs outside the agent", hint)


def read_answers(results: Results) -> dict[str, pai.ToolApproved | pai.ToolDenied]:
    if results.calls:
        raise refusals.unguardable(
            "a result from outside the agent",
            "it would skip the result orbitals",
            "answer in `approvals` only.",
        )
    answers: dict[str, Any] = results.to_tool_call_results()
    if any(getattr(one, "override_args", None) is not None for one in answers.values()):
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


def _message_of(failure: pai.ModelRetry | pai.ToolFailed | ToolRetryError | ToolFailedError) -> str:
    if isinstance(failure, pai.ModelRetry | pai.ToolFailed):
        return failure.message
    part = failure.tool_retry if isinstance(failure, ToolRetryError) else failure.tool_failed
    return str(part.content)


def check_output_type(engine: Engine, output_type: object) -> None:
    for one in _members(output_type):
        if one is str or one is pai.DeferredToolRequests or isinstance(one, pai.TextOutput):
            continue
        if inspect.isroutine(one):
            raise refusals.unguardable(
                f'the output function "{one.__name__}"',
                "it would run without the call orbitals",
                "make it a tool.",
            )
        if engine.enforces("input") or engine.enforces("output"):
            raise refusals.unguardable(
                "an output_type other than str",
                "input and output orbitals read and reply in text",
                "drop it, or keep only call and result orbitals.",
            )


def check_native_tools(tools: Iterable[object]) -> None:
    for tool in tools:
        # Every agent has the tool search, which only reveals tools whose calls are then checked.
        if isinstance(tool, AbstractNativeTool) and tool.kind != "tool_search":
            raise refusals.hosted_tool(tool.kind)


def _members(spec: Any) -> Iterator[object]:
    if isinstance(spec, pai.ToolOutput | pai.NativeOutput | pai.PromptedOutput):
        yield spec  # Even `ToolOutput(str)` is a structure.
        yield from _members(spec.output if isinstance(spec, pai.ToolOutput) else spec.outputs)
    elif isinstance(spec, list | tuple) or get_origin(spec) in (Union, UnionType):
        for member in spec if isinstance(spec, Sequence) else get_args(spec):
            yield from _members(member)
    else:
        yield spec
