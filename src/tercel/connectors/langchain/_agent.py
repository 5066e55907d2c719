"""An atom as the graph that `create_agent` makes, with the guards as middleware.

A run is one call of `invoke` or `stream`, and ends in one report. A turn that pauses spans several,
so it is kept in the graph's state. Requests and answers have the form of LangChain's
`HumanInTheLoopMiddleware`.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AbstractContextManager, aclosing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import Annotated, Any, Literal, NotRequired, cast

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ExtendedModelResponse, hook_config
from langchain.agents.middleware.types import AgentState, PrivateStateAttr, ToolCallRequest
from langchain.chat_models import init_chat_model
from langchain_core import messages as lc
from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool
from langchain_core.tools import tool as as_native_tool
from langchain_core.utils.function_calling import convert_to_openai_function
from langgraph.config import get_config
from langgraph.graph.message import add_messages
from langgraph.graph.state import CompiledStateGraph
from langgraph.runtime import Runtime
from langgraph.types import Command, Overwrite, StateSnapshot, interrupt
from pydantic import BaseModel, Field, create_model

from tercel._runtime import acall, wait
from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import AnyModel, Arrival, FrameworkConnector, as_model
from tercel.connectors._turn import (
    FORMAT_VERSION,
    GuardedTurn,
    aborting,
    claim,
    pause_id,
    with_guidance,
)
from tercel.connectors.langchain import _internals as internals
from tercel.connectors.langchain._model import (
    AtomTool,
    Handler,
    ModelCall,
    Request,
    Response,
    TercelModel,
    from_call,
    last_step,
    read_messages,
    require_text,
    role_of,
    text_of,
    to_call,
    unanswered,
)
from tercel.errors import CallError, ErrorInfo, TercelConfigError
from tercel.guards import (
    Atom,
    CallDecision,
    Engine,
    ModelT,
    read_call,
    read_saved,
    render_guidance,
    run_blocking,
    write_call,
)
from tercel.messages import CallResult, Message, ToolCall
from tercel.tools import Registry, Tool, injected_values, render_result

Graph = CompiledStateGraph[Any, Any, Any, Any]
State = Mapping[str, Any]
Update = dict[str, Any] | None
Extended = ExtendedModelResponse[Any]
Outcome = lc.ToolMessage | Command[Any]
SyncHandler = Callable[[Request], Response]
SyncToolHandler = Callable[[ToolCallRequest], Outcome]
ToolHandler = Callable[[ToolCallRequest], Awaitable[Outcome]]

SAVED_KEY = "tercel_turn"
UNTRUSTED_KEY = "tercel_untrusted"

_OPTIONS = set(inspect.signature(create_agent).parameters) - {"model", "system_prompt"}
_EXAMPLE = 'pass {"messages": [{"role": "user", "content": "..."}]}.'
_MAY_HAVE_RUN = ErrorInfo(
    "E_INTERRUPTED", "The call was started before and did not finish. It may have had its effect."
)


class LangChainConnector(FrameworkConnector[Graph]):
    """Builds a LangChain agent.

    Args:
        model: a chat model or a name for `init_chat_model`, or whatever `TercelModel` takes.
        options: any other keywords of `create_agent`. Its `tools` are guarded like the atom's.
    """

    def __init__(self, model: BaseChatModel | AnyModel = None, **options: Any) -> None:
        super().__init__(model, options, _OPTIONS)
        given = options.pop("tools", None) or ()  # A dict is a hosted tool, which `build` refuses.
        self._tools = [t if isinstance(t, BaseTool | dict) else as_native_tool(t) for t in given]
        self._middleware = list(options.pop("middleware", None) or ())
        added = [one for layer in self._middleware for one in getattr(layer, "tools", ())]
        self._natives = [*self._tools, *added]
        self.tool_names = [one.name for one in self._natives if isinstance(one, BaseTool)]
        self.finds_more_tools = self._wraps_model = any(
            getattr(type(layer), hook) is not getattr(AgentMiddleware, hook)
            for layer in self._middleware
            for hook in ("wrap_model_call", "awrap_model_call")
        )

    def build(self, atom: Atom[Any], engine: Engine) -> Graph:
        _require_guardable(engine, self._natives, self._options.get("response_format"))
        natives = Registry(map(convert_to_openai_function, self._natives))
        graph = create_agent(
            self.model,
            [*map(AtomTool.of, engine.tools), *self._tools],
            system_prompt=atom.system_prompt or None,
            middleware=[Approval(engine), Guard(engine), *self._middleware, Core(engine)],
            **self._options,
        )
        theirs = {one.name for one in self._middleware}
        for name, node in graph.nodes.items() if atom.output_orbitals else ():
            if (is_hook := name.rpartition(".")[0] in theirs) or name == "model":
                graph.nodes[name] = node.copy({"bound": Screened(engine, node.bound, is_hook)})
        fields = {"natives": {one.name: one for one in natives}, "streams": not self._wraps_model}
        return GuardedGraph(engine=engine, turn_fields=fields, **vars(graph))

    def _as_model(self, model: Any) -> Any:
        if isinstance(model, RunnableBinding) and model.kwargs.get("tools"):
            raise refusals.unguardable(
                "a model with tools bound to it",
                "no orbital would know of them",
                "pass the model itself, and the tools as `tools`.",
            )
        if isinstance(model, Runnable):  # Also what `bind` or `configurable_fields` makes of one.
            return model
        chosen = as_model(model, TercelModel, owns_openai=True)
        return init_chat_model(chosen) if isinstance(chosen, str) else chosen

    async def _generate(self, model: Any, system: str, prompt: str, schema: type[ModelT]) -> ModelT:
        messages = [lc.SystemMessage(system), lc.HumanMessage(prompt)]
        # The agent's callbacks would put the text that is being judged in its streams.
        value = await model.with_structured_output(schema).ainvoke(messages, {"callbacks": []})
        if value is None:
            raise CallError("E_EMPTY", f"the model gave no {schema.__name__}.")
        return schema.model_validate(value)


class GuardedGraph(Graph):
    """The agent's graph, with the input checked ahead of it and the turn reported after it.

    Middleware cannot do either: the input is in a checkpoint before any hook runs, and no hook
    hears of a run that fails or is left. `invoke`, `batch` and events all go through these streams.
    """

    def __init__(self, *, engine: Engine, turn_fields: State, **attributes: Any) -> None:
        super().__init__(**attributes)
        self.engine, self.turn_fields = engine, turn_fields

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
        fields: Any = {**self.turn_fields, "has_checkpointer": stored is not None}
        if given is None or isinstance(given, Command):
            _require_plain_resume(given or Command())
            if not (stored and stored.tasks and (saved := _saved_in(stored))):
                return None, given
            paused = read_saved("the paused run", saved, FORMAT_VERSION, itemgetter("turn"))
            return Turn.resume(engine, paused, stored=stored, **fields), given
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
    elif not (turn.has_ended or (state.is_settled and not turn.is_kept)):
        await engine.finish_turn(state, ending="paused")  # LangGraph has pauses of its own too.
    elif state.can_finish or turn.stored:  # It may have had its reply before the pause.
        await engine.finish_turn(state, ending=None if state.can_finish else "answered")
    else:
        silence = CallError("E_EMPTY", "the run ended with no reply from the model.")
        await engine.abort_turn(state, silence)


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
    try:
        arrival = Arrival(_listed(given["messages"]), _speaker)
    except (ValueError, TypeError, NotImplementedError) as error:
        why = 'the input\'s "messages" are not all messages.'
        raise TercelConfigError(why, hint=_EXAMPLE) from error
    earlier, new = arrival.others, arrival.new
    if not new:
        raise refusals.no_message(_EXAMPLE)
    if engine.enforces("input"):
        require_text("input orbitals", new)
        known = {one.id: one.content for one in stored}
        if is_kept and any(_speaker(m) == "user" and known.get(m.id) != m.content for m in earlier):
            raise TercelConfigError(
                "the input has an earlier message from the user, which would be stored unchecked.",
                hint="send only the new message; update_state gives a thread a history you trust.",
            )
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


def _speaker(message: lc.BaseMessage) -> str:
    """A removal is nobody's word, so it stands aside as the system's do."""
    return "system" if isinstance(message, lc.RemoveMessage) else role_of(message)


def _turn_if_any(engine: Engine) -> Turn | None:
    opener, turn = get_config().get("configurable", {}).get(internals.RUN_KEY, (None, None))
    if opener is not engine:
        raise TercelConfigError(
            "the agent's nodes were run outside the agent, so its input was not checked.",
            hint="call the graph that `Atom.build` returned.",
        )
    return cast("Turn | None", turn)


def _turn(engine: Engine, *, is_new: bool = False) -> Turn:
    # Where a new turn is due, a stored one is older, and this message's verdict is lost.
    if (turn := _turn_if_any(engine)) is None or (is_new and turn.stored):
        raise TercelConfigError(
            "the thread holds no checked turn to go on with.", hint="send the message again."
        )
    return turn


@dataclass(eq=False, repr=False)
class Screened(Runnable[Any, Any]):
    """A node in which the developer's middleware can write a reply.

    Streams and checkpoints get a node's update as it returns, so a later hook would be too late.
    A hook runs muted, since a model that it calls would stream too.
    """

    engine: Engine
    node: Runnable[Any, Any]
    is_hook: bool

    def invoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> Any:
        known = _said(input["messages"])
        with self._muted():
            return wait(self._checked(input, known, self.node.invoke(input, config)))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> Any:
        known = _said(input["messages"])
        with self._muted():
            return await self._checked(input, known, await self.node.ainvoke(input, config))

    def _muted(self) -> AbstractContextManager[None]:
        is_muted = self.is_hook and self.engine.enforces("output")
        return internals.muted() if is_muted else nullcontext()

    async def _checked(self, state: State, known: set[str], update: Any) -> Any:
        async def passed(message: lc.BaseMessage) -> lc.BaseMessage:
            if _said([message]) <= known:
                return message
            turn = _turn(self.engine)
            turn.history = turn.history or read_messages(state["messages"])
            with internals.muted():
                text = await turn.screen(text_of(message))
            if not self.engine.enforces("output"):
                return message
            known.add(text)
            calls = getattr(message, "tool_calls", [])
            return lc.AIMessage(text, id=message.id, name=message.name, tool_calls=calls)

        for message in state["messages"]:  # It may have been changed in place.
            if (checked := await passed(message)) is not message:
                message.content = checked.content
        if self.is_hook:
            return await _map_messages(update, passed)
        # The model's node gives the response that `Guard` has passed, then middleware's commands.
        return [update[0], *await _map_messages(update[1:], passed)]


def _said(messages: Iterable[lc.BaseMessage]) -> set[str]:
    return {str(one.content) for one in messages if role_of(one) == "assistant"}


async def _map_messages(update: Any, change: Callable[[lc.BaseMessage], Awaitable[object]]) -> Any:
    """A node's `update`, in any of its forms, with `change` applied to each message."""
    match update:
        case list() | tuple():
            return [await _map_messages(one, change) for one in update]
        case Command(update=inner) if inner:
            return replace(update, update=await _map_messages(dict(inner), change))
        case {"messages": written}:
            is_overwrite, value = internals.read_overwrite(written)
            messages = [await change(one) for one in _listed(value if is_overwrite else written)]
            return {**update, "messages": Overwrite(messages) if is_overwrite else messages}
    return update


def _listed(messages: Any) -> list[lc.BaseMessage]:
    return lc.convert_to_messages(messages if isinstance(messages, list) else [messages])


class GuardedState(AgentState[Any]):
    """The unfinished turn, and whether the thread has ever held an untrusted result."""

    tercel_turn: NotRequired[Annotated[dict[str, Any] | None, PrivateStateAttr]]
    tercel_untrusted: NotRequired[Annotated[bool, PrivateStateAttr]]


class _Layer(AgentMiddleware[GuardedState, Any, Any]):
    """The guards as middleware. A hook that waits is written once, and its twin only drives it.

    LangChain nests the `wrap` hooks in the order of the list, and runs the `after` hooks in
    reverse. So the agent's middleware is `Approval`, `Guard`, the developer's own, and last `Core`.
    """

    state_schema = GuardedState

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def name(self) -> str:
        return f"Tercel{type(self).__name__}"


class Approval(_Layer):
    def after_model(self, state: GuardedState, runtime: Runtime[Any]) -> Update:
        return wait(self.aafter_model(state, runtime))

    async def aafter_model(self, state: GuardedState, runtime: Runtime[Any]) -> Update:
        if not (state.get("tercel_turn") or {}).get("pending"):
            return None
        return await _turn(self._engine).answer_step(state, runtime.context)


class Guard(_Layer):
    @hook_config(can_jump_to=["end"])
    def before_agent(self, state: GuardedState, runtime: Runtime[Any]) -> Update:
        (turn := _turn(self._engine, is_new=True)).injected(runtime.context)
        update = turn.update() | ({UNTRUSTED_KEY: True} if turn.state.is_tainted else {})
        if turn.reply is None:
            return update
        stale = {"structured_response": None} if state.get("structured_response") else {}
        return {**update, **stale, "messages": [lc.AIMessage(turn.reply)], "jump_to": "end"}

    def wrap_model_call(self, request: Request, handler: SyncHandler) -> Extended:
        return wait(self.awrap_model_call(request, lambda inner: acall(partial(handler, inner))))

    async def awrap_model_call(self, request: Request, handler: Handler) -> Extended:
        turn = _turn(self._engine)
        response = await ModelCall(turn, turn.unchecked, request, handler, turn.streams).respond()
        return ExtendedModelResponse(response, Command(update=turn.update()))

    def after_model(self, state: GuardedState, runtime: object) -> Update:
        return wait(self.aafter_model(state, runtime))

    async def aafter_model(self, state: GuardedState, runtime: object) -> Update:
        calls = [to_call(call) for call in unanswered(state["messages"])]
        return await _turn(self._engine).check_step(state, calls) if calls else None

    def wrap_tool_call(self, request: ToolCallRequest, handler: SyncToolHandler) -> Outcome:
        return wait(self.awrap_tool_call(request, lambda inner: acall(partial(handler, inner))))

    async def awrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> Outcome:
        return await _turn(self._engine).carry_out(request, handler)

    def after_agent(self, state: GuardedState, runtime: object) -> Update:
        if turn := _turn_if_any(self._engine):
            turn.has_ended = True
        return {SAVED_KEY: None}


class Core(_Layer):
    """Sees what really reaches the model and the tools, after all other middleware."""

    def wrap_model_call(self, request: Request, handler: SyncHandler) -> Response:
        return handler(self._guided(request))

    async def awrap_model_call(self, request: Request, handler: Handler) -> Response:
        return await handler(self._guided(request))

    def wrap_tool_call(self, request: ToolCallRequest, handler: SyncToolHandler) -> Outcome:
        turn = _turn(self._engine)
        return wait(turn.perform_own(request)) if turn.is_own(request) else handler(request)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> Outcome:
        turn = _turn(self._engine)
        return await (turn.perform_own(request) if turn.is_own(request) else handler(request))

    def _guided(self, request: Request) -> Request:
        turn = _turn(self._engine)
        _require_guardable(self._engine, request.tools, request.response_format)
        if turn.state.is_refusing:
            request = request.override(tools=[], tool_choice=None, response_format=None)
        if not (guidance := render_guidance(turn.state.guidance)):
            return request
        system = request.system_message or lc.SystemMessage("")
        content: str | list[Any]
        if isinstance(system.content, str):
            content = with_guidance(system.content, guidance)
        else:
            content = [*system.content, {"type": "text", "text": guidance}]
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


class Answer(BaseModel):
    type: Literal["approve", "reject"]
    message: str | None = None


@dataclass(eq=False, repr=False, kw_only=True)
class Turn(GuardedTurn):
    """What the graph and its middleware share.

    Attributes:
        natives: the schemas of the agent's LangChain tools.
        stored: what the thread held when this run took the turn up.
        streams, unchecked: as for `ModelCall`.
    """

    natives: Mapping[str, Tool]
    streams: bool
    has_checkpointer: bool
    stored: StateSnapshot | None = None
    has_ended: bool = False
    unchecked: dict[str | None, lc.AIMessage] = field(default_factory=dict)
    _performed: dict[str, lc.ToolMessage] = field(default_factory=dict)
    _restoring: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def is_kept(self) -> bool:
        """A turn whose message was blocked is not: its annotations may quote that message."""
        return not self.state.is_refusing and self.reply is None

    def injected(self, context: object) -> dict[str, Any]:
        return injected_values(self.engine.tools, context, how='context={"NAME": ...}')

    def update(self, **step: Any) -> dict[str, Any]:
        """The update of the state that lets another run go on with the turn."""
        saved = {"version": FORMAT_VERSION, "turn": self.save(), **step}
        return {SAVED_KEY: saved if self.is_kept else None}

    async def check_step(self, state: State, calls: Sequence[ToolCall]) -> Update:
        """Clear the calls, or store them for `answer_step`: a node that pauses stores nothing."""
        await self._check(state, calls)
        if not (asked := self.step.asked):
            return self._clear(state, {})
        if not self.has_checkpointer:
            name = asked[0].call.name
            raise refusals.cannot_pause(name, "it has no checkpointer", "give the connector one")
        return self.update(proposed=list(map(write_call, calls)), pending=self.step.pending)

    async def answer_step(self, state: State, context: object) -> Update:
        """Pause for the calls that ask. LangGraph runs this again once there is an answer."""
        is_resumed = self.stored is not None and not self.step.calls
        saved = _saved_in(self.stored) if self.stored and is_resumed else state[SAVED_KEY]
        for _ in range(rounds := saved.get("rounds", 0)):
            interrupt(None)  # LangGraph hands a node all of its earlier answers again.
        answers = _ask(saved["pending"])
        self.injected(context)
        approved = {key: one.type == "approve" for key, one in answers.items()}
        await self._check(state, list(map(read_call, saved["proposed"])), answers=approved)
        if not (pending := self.step.pending):
            return self._clear(state, answers)
        # A node that pauses again cannot write to the state, so the request carries the turn.
        _ask(pending, self.update(proposed=saved["proposed"], pending=pending, rounds=rounds + 1))
        raise refusals.used_approval()  # It had that answer too, so this is a replay.

    async def _check(self, state: State, calls: Sequence[ToolCall], **options: Any) -> None:
        with internals.muted():
            await self.check(calls, read_messages(state["messages"]), tools=self.natives, **options)

    def _clear(self, state: State, answers: Mapping[str, Answer]) -> dict[str, Any]:
        """Write the calls as they will run. Those that will not are answered here, for good."""
        self.step.reserve()
        self._performed = {}
        decisions, (made, _) = self.step.decisions.values(), last_step(state["messages"])
        cleared = [one for one in decisions if one.kind == "run"]
        checked = {one.call.id: from_call(one.call) for one in decisions}
        final = [checked.get(call["id"] or "", call) for call in made.tool_calls]
        is_same = final == made.tool_calls
        rewritten = [] if is_same else [made.model_copy(update={"tool_calls": final})]
        update = self.update(
            proposed=list(map(write_call, self.step.calls)),
            cleared=[write_call(one.call) for one in cleared],
        )
        if any(one.tool and one.tool.untrusted for one in cleared):
            update[UNTRUSTED_KEY] = True
        skipped = [
            _message(one.result, answers.get(one.call.id)) for one in decisions if one.result
        ]
        return update | {"messages": [*rewritten, *skipped]}

    async def _restore(self, state: State) -> None:
        """Check again what is left of a step that a failed or halted run had cleared."""
        assert self.stored is not None
        saved, self._pause = state.get(SAVED_KEY) or {}, None
        tasks = zip(saved.get("cleared", ()), self.stored.tasks, strict=False)
        left = {call["id"] for call, task in tasks if not task.result}
        calls = [read_call(call) for call in saved.get("proposed", ()) if call["id"] in left]
        await self._check(state, calls)
        if asked := {one.call.id: False for one in self.step.asked}:  # No pause is possible here.
            denied = [one for one in calls if one.id in asked]
            await self._check(state, denied, answers=asked, more=True)
        self.step.reserve()

    async def carry_out(self, request: ToolCallRequest, handler: ToolHandler) -> Outcome:
        """Pass a cleared call to the other middleware and the tool, and check what comes back."""
        if self.stored:
            async with self._restoring:
                if not self.step.calls:
                    await self._restore(request.state)
        async with self.running(to_call(request.tool_call)) as decision:
            decision = await self._once(decision, request.state.get(SAVED_KEY))
            if decision.result:
                return _message(decision.result)
            engine, name = self.engine, decision.call.name
            is_checked = engine.enforces("result") or engine.enforces("output")
            if not (is_checked or engine.tools.find(name)):
                return await self._run(decision.call, request, handler)

            # A tool tells callbacks its raw result, and streams the text of any model that it
            # calls. So they hear of the call from a stand-in.
            async def hidden(**_: Any) -> Outcome:
                internals.mute_tool(request)
                with internals.muted():
                    return await self._run(decision.call, request, handler)

            stand_in = StructuredTool(name=name, args_schema={}, coroutine=hidden)
            outcome: Outcome = await stand_in.ainvoke(request.tool_call, request.runtime.config)
            return outcome

    async def _once(self, decision: CallDecision, saved: State | None) -> CallDecision:
        """LangGraph runs an unfinished call again, which a person's one approval does not cover."""
        if not (saved and decision.has_effects and True in saved["turn"]["answers"]):
            return decision
        tasks = self.stored.tasks if self.stored else ()
        is_own_pause = any(task.interrupts for task in tasks if task.name == "tools")
        key = f"{pause_id(saved['turn'])} {decision.call.id}"
        if is_own_pause or await claim(key):
            return decision
        return self.engine.hold(self.state, decision, _MAY_HAVE_RUN)

    async def _run(self, call: ToolCall, request: ToolCallRequest, handler: ToolHandler) -> Outcome:
        outcome = await handler(request.override(tool_call=from_call(call)))
        if (message := _message_in(outcome, call)) == self._performed.get(call.id):
            return outcome
        if self.engine.enforces("result"):
            require_text("result orbitals", [message])
        if message.status == "error":
            checked = await self.result(call.id, failure=text_of(message))
        else:
            checked = await self.result(call.id, text_of(message))
        # An artifact, or the rest of a command's update, may be another copy of the original.
        return outcome if checked.kind == "accept" else _message(checked.result)

    def is_own(self, request: ToolCallRequest) -> bool:
        """Whether a call that all middleware has passed on is of one of the atom's tools."""
        call = to_call(request.tool_call)
        if (cleared := self.step.decisions.get(call.id)) is None or cleared.call != call:
            raise refusals.changed_call(call.name)
        return self.engine.tools.find(call.name) is not None

    async def perform_own(self, request: ToolCallRequest) -> lc.ToolMessage:
        """Run one of the atom's tools: once, however often other middleware asks."""
        if (key := to_call(request.tool_call).id) not in self._performed:
            outcome = await self.perform(key, self.injected(request.runtime.context))
            self._performed[key] = _message(outcome.result)
        return self._performed[key].model_copy()


def _saved_in(stored: StateSnapshot) -> Any:
    values = [one.value for one in stored.interrupts if isinstance(one.value, Mapping)]
    return next((one[SAVED_KEY] for one in [*values, stored.values] if SAVED_KEY in one), None)


def _ask(pending: Sequence[Mapping[str, Any]], extra: Update = None) -> dict[str, Answer]:
    request = {
        "action_requests": [
            {"name": call["name"], "args": call["arguments"], "description": call["reason"]}
            for call in pending
        ],
        "review_configs": [
            {"action_name": call["name"], "allowed_decisions": ["approve", "reject"]}
            for call in pending
        ],
    }
    # LangGraph keeps only an answer that fits the schema, so a wrong one can be given again.
    one_each = Annotated[list[Answer], Field(min_length=len(pending), max_length=len(pending))]
    schema: Any = create_model("Answers", decisions=(one_each, ...))
    answers = interrupt(request | (extra or {}), response_schema=schema).decisions
    return {call["id"]: answer for call, answer in zip(pending, answers, strict=True)}


def _message(result: CallResult, answer: Answer | None = None) -> lc.ToolMessage:
    if answer and answer.message and (error := result.error):
        result = replace(result, error=replace(error, message=f"{error.message} {answer.message}"))
    return lc.ToolMessage(
        render_result(result, None),
        name=result.name,
        tool_call_id=result.id,
        status="error" if result.error else "success",
    )


def _message_in(outcome: object, call: ToolCall) -> lc.ToolMessage:
    match outcome:
        case lc.ToolMessage():
            return outcome
        case Command(graph=None, goto=() | [], update={"messages": [one]}):
            (message,) = lc.convert_to_messages([one])
            if isinstance(message, lc.ToolMessage):
                return message
    raise refusals.unguardable(
        f'tool "{call.name}"',
        "it returned a handoff or further messages",
        "return a value, or a Command whose update has one ToolMessage.",
    )
