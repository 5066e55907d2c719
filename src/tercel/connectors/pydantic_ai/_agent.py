"""The connector, and the agent that it builds. Every way to run that agent goes through `iter`.

The input is checked there, ahead of the run, since no hook comes before Pydantic AI has put the
prompt in its context and its spans. The guard is added to each run rather than to the agent, where
`override(capabilities=...)` would remove it.
"""

from __future__ import annotations

import asyncio
import inspect
import uuid
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from types import UnionType
from typing import Any, NoReturn, Union, get_args, get_origin

import pydantic_ai as pai
from pydantic_ai.capabilities import (
    AbstractCapability,
    AgentNode,
    CapabilityOrdering,
    Instrumentation,
    NodeResult,
)
from pydantic_ai.models import Model
from pydantic_ai.native_tools import AbstractNativeTool
from pydantic_ai.result import FinalResult
from pydantic_graph import End

from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import AnyModel, Arrival, as_model, limits_of
from tercel.connectors._turn import aborting
from tercel.connectors.pydantic_ai._internals import no_banner
from tercel.connectors.pydantic_ai._model import (
    Prompt,
    TercelModel,
    read_messages,
    require_text,
    tail_start,
    text_of,
    user_prompts,
)
from tercel.connectors.pydantic_ai._turn import (
    GuardedModel,
    Handler,
    Replies,
    Turn,
    external_call,
    has_taint,
    read_paused,
    with_taint,
    without_paused,
)
from tercel.errors import TercelConfigError
from tercel.guards import Atom, Connector, Engine, ModelT

_OPTIONS = set(inspect.signature(pai.Agent.__init__).parameters) - {"self", "model"}
# The keywords of `Agent.iter`, with `user_prompt`.
Options = dict[str, Any]


class PydanticAIConnector(Connector[pai.Agent[Any, Any]]):
    """Builds a `pydantic_ai.Agent`.

    Args:
        model: a Pydantic AI model or its name, or whatever `TercelModel` takes.
        options: keywords of `pydantic_ai.Agent`. `instructions` follow the atom's.
    """

    def __init__(self, model: Model | AnyModel = None, **options: Any) -> None:
        refusals.check_options(options, _OPTIONS)
        self.model = _as_model(model)
        self.limits = limits_of(self.model)
        tools = list(options.get("tools") or ())
        self.tool_names = [one.name if isinstance(one, pai.Tool) else one.__name__ for one in tools]
        self.finds_more_tools = bool(options.get("toolsets") or options.get("capabilities"))
        self._options = options | {"tools": tools}

    def build(self, atom: Atom[Any], engine: Engine) -> pai.Agent[Any, Any]:
        options = {"name": atom.name, **self._options}
        more = options.get("instructions") or []
        more = more if isinstance(more, list | tuple) else [more]
        options["instructions"] = [one for one in (atom.system_prompt, *more) if one]
        options["output_type"] = [options.get("output_type", str), pai.DeferredToolRequests]
        return GuardedAgent(engine, self.model, **options)

    async def generate_structured(
        self, model: Model | AnyModel, *, system: str, prompt: str, schema: type[ModelT]
    ) -> ModelT:
        chosen = self.model if model is None else _as_model(model)
        agent = pai.Agent(chosen, name="tercel", instructions=system, output_type=schema)
        # The prompt may yet be blocked, so it must reach no span and no capture of the caller's.
        agent.instrument = False
        with no_banner(), pai.capture_run_messages(), pai.capture_run_conversation():
            return (await agent.run(prompt)).output


def _as_model(model: object) -> Model | str:
    return model if isinstance(model, Model) else as_model(model, TercelModel, owns_openai=True)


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
        engine, history = self._engine, _history(options)
        options["user_prompt"] = user_prompt
        if (output_type := options.get("output_type")) is not None:
            check_output_type(engine, output_type)
        if paused := None if user_prompt is not None else read_paused(history):
            turn = Turn.resume(engine, paused.turn)
        else:
            prompts = self._new_prompts(options)
            turn = Turn.start(engine, _settle_conversation_id(options), tainted=has_taint(history))
        async with aborting(engine, turn.state):
            if paused:
                _set_history(options, without_paused(history))
                answers = turn.take_up(paused, options.get("deferred_tool_results"))
                options["deferred_tool_results"] = answers
            else:
                await _admit(turn, prompts, options)
            guard = Guard(turn, Replies(turn, []))
            options["capabilities"] = [guard, *(options.get("capabilities") or ())]
            with no_banner():
                async with super().iter(**options) as run:
                    yield run
            if (result := run.result) is None or result.response.state == "interrupted":
                left = asyncio.CancelledError("the caller left the run.")
                await engine.abort_turn(turn.state, left)
            else:
                is_paused = isinstance(result.output, pai.DeferredToolRequests)
                await engine.finish_turn(turn.state, ending="paused" if is_paused else "answered")

    def realtime(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise refusals.unguardable(
            "a realtime session", "it has no turns", "use run or run_stream."
        )

    def _new_prompts(self, options: Options) -> list[Prompt]:
        """All that the user has said since the last response. UI adapters put it in the history."""
        if options.get("deferred_tool_results") is not None:
            raise TercelConfigError(
                "answers need the history of the paused run, and no new message beside them.",
                hint="pass its all_messages() with their metadata; send the message afterwards.",
            )
        history = _history(options)
        prompts = user_prompts(history[tail_start(history) :])
        if options["user_prompt"] is not None:
            prompts.append(options["user_prompt"])
        if not prompts:
            raise refusals.no_message("pass a prompt, or the history of a paused run.")
        if self._engine.enforces("input"):
            require_text("input orbitals", prompts)
        return prompts


async def _admit(turn: Turn, prompts: list[Prompt], options: Options) -> None:
    """Check the prompts as one message. If it is changed, that one takes the place of all."""
    earlier, text = _without_new_prompts(_history(options)), Arrival.join(map(text_of, prompts))
    if (passed := await turn.admit(text, read_messages(earlier))) != text:
        options["user_prompt"] = passed
        _set_history(options, earlier)


def _history(options: Options) -> list[pai.ModelMessage]:
    if (conversation := options.get("conversation")) is not None:
        return list(conversation.messages)
    return list(options.get("message_history") or ())


def _set_history(options: Options, history: list[pai.ModelMessage]) -> None:
    if (conversation := options.get("conversation")) is not None:
        options["conversation"] = replace(conversation, messages=history)
    else:
        options["message_history"] = history


def _without_new_prompts(history: list[pai.ModelMessage]) -> list[pai.ModelMessage]:
    start = tail_start(history)
    kept = history[:start]
    for request in history[start:]:
        parts: Any = [part for part in request.parts if not isinstance(part, pai.UserPromptPart)]
        if parts or not request.parts:
            kept.append(replace(request, parts=parts))
    return kept


def _settle_conversation_id(options: Options) -> str:
    """The id that the run will have. The turn needs it first, so a new one is made here."""
    if (conversation := options.get("conversation")) is not None:
        return str(conversation.conversation_id)
    earlier = (one.conversation_id for one in reversed(_history(options)) if one.conversation_id)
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
        return self.turn.toolset()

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
            self.replies.history = ctx.messages
            response = await self.replies.ensure_checked(await handler(request_context))
        return with_taint(response) if self.turn.state.is_tainted else response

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
        if isinstance(result, pai.CallToolsNode) and result.model_response.tool_calls:
            is_new = isinstance(node, pai.ModelRequestNode)  # Otherwise they come from the pause.
            if asked := await self.turn.check_step(ctx, result, is_new=is_new):
                self.turn.pause_on(result.model_response, ctx.messages)
                return End(FinalResult(asked))
        elif isinstance(result, End) and isinstance(result.data.output, pai.DeferredToolRequests):
            responses = [one for one in ctx.messages if isinstance(one, pai.ModelResponse)]
            self.turn.pause_on(responses[-1], ctx.messages)
        elif isinstance(result, End) and isinstance(node, pai.ModelRequestNode | pai.CallToolsNode):
            self.replies.require_verdict()
        return result

    async def handle_deferred_tool_calls(
        self, ctx: pai.RunContext[Any], *, requests: pai.DeferredToolRequests
    ) -> None:
        """Having this hook also keeps `run_stream` from ending on a call before it is checked."""
        if requests.calls:
            raise external_call(requests.calls[0].tool_name)

    async def wrap_tool_validate(self, ctx: pai.RunContext[Any], **hook: Any) -> Any:
        return await self.turn.validate(ctx, hook["call"], hook["tool_def"], hook["handler"])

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
