"""The connector: an atom as the graph that `create_agent` makes, with the guards as middleware."""

from __future__ import annotations

import inspect
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import aclosing
from functools import partial
from typing import Any, cast

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, hook_config
from langchain.agents.middleware.types import ExtendedModelResponse, ToolCallRequest
from langchain.chat_models import init_chat_model
from langchain_core import messages as lc
from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig
from langchain_core.tools import BaseTool
from langchain_core.tools import tool as as_native_tool
from langchain_core.utils.function_calling import convert_to_openai_function
from langgraph.config import get_config
from langgraph.graph.message import add_messages
from langgraph.graph.state import CompiledStateGraph
from langgraph.runtime import Runtime
from langgraph.types import Command, StateSnapshot

from tercel._runtime import acall, wait
from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import AnyModel, Arrival, as_model, limits_of
from tercel.connectors._turn import aborting, with_guidance
from tercel.connectors.langchain import _internals as internals
from tercel.connectors.langchain._model import (
    AtomTool,
    TercelModel,
    last_step,
    read_messages,
    require_text,
    role_of,
    text_of,
    unanswered,
)
from tercel.connectors.langchain._turn import (
    SAVED_KEY,
    UNTRUSTED_KEY,
    GuardedState,
    Handler,
    ModelCall,
    Outcome,
    Request,
    Response,
    ToolHandler,
    Turn,
    Update,
)
from tercel.errors import CallError, TercelConfigError
from tercel.guards import Atom, Connector, Engine, ModelT, generate_with, run_blocking
from tercel.messages import Message
from tercel.tools import Registry, Tool

_OPTIONS = set(inspect.signature(create_agent).parameters) - {"model", "system_prompt"}
Graph = CompiledStateGraph[Any, Any, Any, Any]
_EXAMPLE = 'pass {"messages": [{"role": "user", "content": "..."}]}.'
SyncHandler = Callable[[Request], Response]
SyncToolHandler = Callable[[ToolCallRequest], Outcome]


class LangChainConnector(Connector[Graph]):
    """Builds a LangChain agent.

    Args:
        model: a chat model or a name for `init_chat_model`, or whatever `TercelModel` takes.
        options: any other keywords of `create_agent`. Its `tools` are guarded like the atom's.
    """

    def __init__(self, model: BaseChatModel | AnyModel = None, **options: Any) -> None:
        refusals.check_options(options, _OPTIONS)
        self.model = _as_chat_model(model)
        self.limits = limits_of(self.model)
        self._tools = list(map(_as_tool, options.pop("tools", None) or ()))
        self._middleware = list(options.pop("middleware", None) or ())
        self._options = options
        added = [tool for one in self._middleware for tool in getattr(one, "tools", ())]
        self._natives = [*self._tools, *added]
        self.tool_names = [tool.name for tool in self._natives if isinstance(tool, BaseTool)]
        self.finds_more_tools = _wraps_model_calls(self._middleware)

    def build(self, atom: Atom[Any], engine: Engine) -> Graph:
        _require_guardable(engine, self._natives, self._options.get("response_format"))
        natives = Registry(map(convert_to_openai_function, self._natives))
        guard = Guard(engine, streams=not _wraps_model_calls(self._middleware))
        graph = create_agent(
            self.model,
            [*map(AtomTool.of, engine.tools), *self._tools],
            system_prompt=atom.system_prompt or None,
            middleware=[Approval(engine), guard, *self._middleware, Core(engine)],
            **self._options,
        )
        return GuardedGraph(
            engine=engine, natives={one.name: one for one in natives}, **vars(graph)
        )

    async def generate_structured(
        self, model: BaseChatModel | AnyModel, *, system: str, prompt: str, schema: type[ModelT]
    ) -> ModelT:
        chosen = self.model if model is None else _as_chat_model(model)
        if isinstance(chosen, TercelModel):
            return await generate_with(chosen.router, system, prompt, schema)
        messages = [lc.SystemMessage(system), lc.HumanMessage(prompt)]
        # The agent's callbacks would put the text that is being judged in its streams.
        value = await chosen.with_structured_output(schema).ainvoke(messages, {"callbacks": []})
        if value is None:
            raise CallError("E_EMPTY", f"the model gave no {schema.__name__}.")
        return schema.model_validate(value)


def _as_chat_model(model: Any) -> BaseChatModel:
    if isinstance(model, RunnableBinding) and model.kwargs.get("tools"):
        raise refusals.unguardable(
            "a model with tools bound to it",
            "no orbital would know of them",
            "pass the model itself, and the tools as `tools`.",
        )
    # `create_agent` also takes what `bind` and `configurable_fields` make of a model.
    if isinstance(model, Runnable):
        return cast("BaseChatModel", model)
    chosen = as_model(model, TercelModel, owns_openai=True)
    return init_chat_model(chosen) if isinstance(chosen, str) else chosen


def _as_tool(tool: Any) -> Any:
    """A dict is a hosted tool, which `build` refuses."""
    return tool if isinstance(tool, BaseTool | dict) else as_native_tool(tool)


def _wraps_model_calls(middleware: Sequence[AgentMiddleware[Any, Any, Any]]) -> bool:
    hooks = ("wrap_model_call", "awrap_model_call")
    return any(
        getattr(type(one), hook) is not getattr(AgentMiddleware, hook)
        for one in middleware
        for hook in hooks
    )


class GuardedGraph(Graph):
    """The agent's graph, with the input checked ahead of it and the turn reported after it.

    Middleware cannot do either: the input is in a checkpoint before any hook runs, and no hook
    hears of a run that fails or is left. `invoke`, `batch` and events all go through these streams.
    """

    def __init__(self, *, engine: Engine, natives: Mapping[str, Tool], **attributes: Any) -> None:
        super().__init__(**attributes)
        self.engine, self.natives = engine, natives

    def stream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> Iterator[Any]:
        whole, is_kept = self._check_config(config)
        turn, input = wait(self._open(input, whole, self.get_state(whole) if is_kept else None))
        config = internals.patch_configurable(config, {internals.RUN_KEY: (self.engine, turn)})
        try:
            yield from super().stream(input, config, **options)
        except BaseException as error:
            run_blocking(_end(turn, error))
            raise
        run_blocking(_end(turn))

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> AsyncIterator[Any]:
        whole, is_kept = self._check_config(config)
        stored = await self.aget_state(whole) if is_kept else None
        turn, input = await self._open(input, whole, stored)
        config = internals.patch_configurable(config, {internals.RUN_KEY: (self.engine, turn)})
        try:
            chunks = super().astream(input, config, **options)
            async with aclosing(cast("AsyncGenerator[Any, None]", chunks)):
                async for chunk in chunks:
                    yield chunk
        except BaseException as error:
            await _end(turn, error)
            raise
        await _end(turn)

    def astream_events(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> Any:
        events = super().astream_events(input, config, **options)
        return _without_input(events, input) if isinstance(events, AsyncGenerator) else events

    def _check_config(self, config: RunnableConfig | None) -> tuple[RunnableConfig, bool]:
        """`config` with what the graph and any enclosing run add, and whether state is kept."""
        whole = internals.ensure_config(self.config, config)
        if whole["configurable"].get("checkpoint_ns"):
            raise refusals.unguardable(
                "an agent that is a subgraph",
                "the outer graph would store its input",
                'call it from the node with {"configurable": {"thread_id": ...}} of its own.',
            )
        is_kept = internals.has_checkpointer(self, whole)
        if is_kept and whole["configurable"].get("thread_id") is None:
            raise TercelConfigError(
                "an agent with a checkpointer needs a thread.",
                hint='pass {"configurable": {"thread_id": ...}} as the config.',
            )
        return whole, is_kept

    async def _open(
        self, given: Any, config: RunnableConfig, stored: StateSnapshot | None
    ) -> tuple[Turn | None, Any]:
        """Start a turn, or go on with the thread's. The input comes back with only checked text."""
        engine, state = self.engine, stored.values if stored else {}
        fields: Any = {"natives": self.natives, "has_checkpointer": stored is not None}
        if given is None or isinstance(given, Command):
            if given is not None:
                _require_plain_resume(given)
            return Turn.take_up(engine, stored, **fields) if stored else None, given
        arrival, history = _read_input(given, state.get("messages", ()), engine, stored is not None)
        thread = config["configurable"].get("thread_id")
        # Middleware that sums up the history drops the result, and may keep what it planted.
        tainted = bool(state.get(UNTRUSTED_KEY))
        name = None if thread is None else str(thread)
        turn = Turn.start(engine, name, tainted=tainted, **fields)
        text = Arrival.join(map(text_of, arrival.new))
        async with aborting(engine, turn.state):
            passed = await turn.admit(text, history)
        stand_in = lc.HumanMessage(passed, id=arrival.new[0].id)
        changed = {} if passed == text else {"messages": arrival.replaced(stand_in)}
        return turn, {**given, **changed}


async def _end(turn: Turn | None, error: BaseException | None = None) -> None:
    """Report the turn, now that the graph has stopped."""
    if turn is None:
        return
    engine, state = turn.engine, turn.state
    is_left_at_its_end = isinstance(error, GeneratorExit) and (turn.has_ended or state.pending)
    if error is not None and not is_left_at_its_end:
        await engine.abort_turn(state, error)
    elif turn.has_ended and not state.can_finish:
        silence = CallError("E_EMPTY", "the run ended with no reply from the model.")
        await engine.abort_turn(state, silence)
    else:  # LangGraph has pauses of its own, which leave a graph short of its end.
        is_over = turn.has_ended or state.is_settled
        await engine.finish_turn(state, ending=None if is_over else "paused")


async def _without_input(events: AsyncGenerator[Any, None], given: object) -> AsyncIterator[Any]:
    """LangChain puts the caller's own input, which is unchecked, in the first event."""
    async with aclosing(events):
        async for event in events:
            if event["data"].get("input") is given:
                event["data"].pop("input", None)
            yield event


def _read_input(
    given: object, stored: Sequence[lc.BaseMessage], engine: Engine, is_kept: bool
) -> tuple[Arrival[lc.BaseMessage], list[Message]]:
    """A caller's messages, and the history that comes before the new ones."""
    if not isinstance(given, Mapping) or "messages" not in given:
        raise TercelConfigError('the input must be a dict with "messages".', hint=_EXAMPLE)
    arrival = Arrival(_read_messages(given["messages"]), _speaker)
    earlier, new = arrival.others, arrival.new
    if not new:
        raise refusals.no_message(_EXAMPLE)
    if engine.enforces("input"):
        require_text("input orbitals", new)
        if is_kept:
            _require_stored(earlier, stored)
    both: tuple[Any, Any] = list(stored), earlier
    merged: Any = add_messages(*both)
    replaced = {message.id for message in new}
    return arrival, read_messages(one for one in merged if one.id not in replaced)


def _require_plain_resume(command: Command[Any]) -> None:
    """Refuse a command that would write messages or run nodes round the guards."""
    update = {} if command.update is None else command.update
    guarded = {"messages", "jump_to", SAVED_KEY, UNTRUSTED_KEY}
    if command.goto or not isinstance(update, Mapping) or guarded & update.keys():
        raise refusals.unguardable(
            "a Command that adds messages or goes to a node",
            "it would go round the orbitals",
            "send Command(resume=...), and new messages as an input of their own.",
        )


def _read_messages(given: Any) -> list[lc.BaseMessage]:
    try:
        return lc.convert_to_messages(given if isinstance(given, list) else [given])
    except (ValueError, TypeError, NotImplementedError) as error:
        raise TercelConfigError(
            'the input\'s "messages" are not all messages.', hint=_EXAMPLE
        ) from error


def _speaker(message: lc.BaseMessage) -> str:
    """A removal is nobody's word, so it stands aside as the system's do."""
    return "system" if isinstance(message, lc.RemoveMessage) else role_of(message)


def _require_stored(earlier: Sequence[lc.BaseMessage], stored: Sequence[lc.BaseMessage]) -> None:
    known = {message.id: message.content for message in stored}
    if any(_speaker(one) == "user" and known.get(one.id) != one.content for one in earlier):
        raise TercelConfigError(
            "the input has an earlier message from the user, which would be stored unchecked.",
            hint="send only the new message; update_state gives a thread a history that you trust.",
        )


class _Layer(AgentMiddleware[GuardedState, Any, Any]):
    """The guards as middleware. Each hook is written once, and its twin only drives it.

    LangChain nests the `wrap` hooks in the order of the list, and runs the `after` hooks in
    reverse. So the agent's middleware is `Approval`, `Guard`, the developer's own, and last `Core`.
    """

    state_schema = GuardedState

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def name(self) -> str:
        return f"Tercel{type(self).__name__}"

    def _turn_if_any(self) -> Turn | None:
        engine, turn = get_config().get("configurable", {}).get(internals.RUN_KEY, (None, None))
        if engine is not self._engine:
            raise TercelConfigError(
                "the agent's nodes were run outside the agent, so its input was not checked.",
                hint="call the graph that `Atom.build` returned.",
            )
        return cast("Turn | None", turn)

    def _turn(self, *, is_new: bool = False) -> Turn:
        # Where a new turn is due, a stored one is older, and this message's verdict is lost.
        if (turn := self._turn_if_any()) is None or (is_new and turn.stored):
            raise TercelConfigError(
                "the thread holds no checked turn to go on with.", hint="send the message again."
            )
        return turn


class Approval(_Layer):
    def after_model(self, state: GuardedState, runtime: Runtime[Any]) -> Update:
        return wait(self.aafter_model(state, runtime))

    async def aafter_model(self, state: GuardedState, runtime: Runtime[Any]) -> Update:
        if not (state.get("tercel_turn") or {}).get("pending"):
            return None
        return await self._turn().answer_step(state, runtime.context)


class Guard(_Layer):
    """`streams` is false where other middleware may change or repeat the model's response."""

    def __init__(self, engine: Engine, *, streams: bool) -> None:
        super().__init__(engine)
        self._streams = streams

    @hook_config(can_jump_to=["end"])
    def before_agent(self, state: GuardedState, runtime: Runtime[Any]) -> Update:
        (turn := self._turn(is_new=True)).injected(runtime.context)
        update = turn.update() | ({UNTRUSTED_KEY: True} if turn.state.is_tainted else {})
        if turn.reply is None:
            return update
        stale = {"structured_response": None} if state.get("structured_response") else {}
        return {**update, **stale, "messages": [lc.AIMessage(turn.reply)], "jump_to": "end"}

    async def abefore_agent(self, state: GuardedState, runtime: Runtime[Any]) -> Update:
        return self.before_agent(state, runtime)

    def wrap_model_call(self, request: Request, handler: SyncHandler) -> ExtendedModelResponse[Any]:
        return wait(self.awrap_model_call(request, lambda inner: acall(partial(handler, inner))))

    async def awrap_model_call(
        self, request: Request, handler: Handler
    ) -> ExtendedModelResponse[Any]:
        turn = self._turn()
        response = await ModelCall(turn, request, handler, self._streams).respond()
        goes_on = response.structured_response is None and last_step(response.result)[0].tool_calls
        update = turn.update() if goes_on else {SAVED_KEY: None}
        return ExtendedModelResponse(response, Command(update=update))

    def after_model(self, state: GuardedState, runtime: object) -> Update:
        return wait(self.aafter_model(state, runtime))

    async def aafter_model(self, state: GuardedState, runtime: object) -> Update:
        return await self._turn().check_step(state) if unanswered(state["messages"]) else None

    def wrap_tool_call(self, request: ToolCallRequest, handler: SyncToolHandler) -> Outcome:
        return wait(self.awrap_tool_call(request, lambda inner: acall(partial(handler, inner))))

    async def awrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> Outcome:
        return await self._turn().carry_out(request, handler)

    def after_agent(self, state: GuardedState, runtime: object) -> Update:
        return wait(self.aafter_agent(state, runtime))

    async def aafter_agent(self, state: GuardedState, runtime: object) -> Update:
        """Other middleware's hooks may have written the reply, or reworded it."""
        if (turn := self._turn_if_any()) is None:
            return None
        turn.has_ended = True
        if not (state["messages"] and isinstance(last := state["messages"][-1], lc.AIMessage)):
            return None
        with internals.muted():
            text = await turn.screen(str(last.text))
        return None if text == last.text else {"messages": [lc.AIMessage(text, id=last.id)]}


class Core(_Layer):
    """Sees what really reaches the model and the tools, after all other middleware."""

    def wrap_model_call(self, request: Request, handler: SyncHandler) -> Response:
        return handler(self._guided(request))

    async def awrap_model_call(self, request: Request, handler: Handler) -> Response:
        return await handler(self._guided(request))

    def wrap_tool_call(self, request: ToolCallRequest, handler: SyncToolHandler) -> Outcome:
        turn = self._turn()
        return wait(turn.perform_own(request)) if turn.is_own(request) else handler(request)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> Outcome:
        turn = self._turn()
        return await (turn.perform_own(request) if turn.is_own(request) else handler(request))

    def _guided(self, request: Request) -> Request:
        turn = self._turn()
        _require_guardable(self._engine, request.tools, request.response_format)
        if turn.state.is_refusing:
            request = request.override(tools=[], tool_choice=None, response_format=None)
        if not turn.rendered_guidance:
            return request
        system = request.system_message or lc.SystemMessage("")
        content: str | list[Any]
        if isinstance(system.content, str):
            content = with_guidance(system.content, turn.rendered_guidance)
        else:
            content = [*system.content, {"type": "text", "text": turn.rendered_guidance}]
        return request.override(system_message=system.model_copy(update={"content": content}))


def _require_guardable(engine: Engine, tools: Iterable[object], response_format: object) -> None:
    """Refuse what would get round the guards: at build, and again at each model call."""
    checks_replies = engine.enforces("output")
    for tool in tools:
        if isinstance(tool, Mapping):
            raise refusals.hosted_tool(tool.get("name") or tool.get("type"))
        if checks_replies and getattr(tool, "return_direct", False):
            raise refusals.unguardable(
                f'return_direct on tool "{getattr(tool, "name", tool)}"',
                "its result would be a reply that skips the output orbitals",
                "let the model answer from the result.",
            )
    if checks_replies and response_format is not None:
        raise refusals.unguardable(
            "response_format", "it would skip the output orbitals", "use one or the other."
        )
