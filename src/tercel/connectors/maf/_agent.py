"""The connector, the outermost middleware of its agent, and what would get past that."""

from __future__ import annotations

import inspect
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from copy import copy
from typing import Any

import agent_framework as af

from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import AnyModel, Arrival, as_model, limits_of
from tercel.connectors._turn import aborting
from tercel.connectors.maf._internals import Next, call_inside
from tercel.connectors.maf._model import (
    AtomTool,
    TercelModel,
    contents_of,
    read_messages,
    require_text,
    role_of,
    text_of,
)
from tercel.connectors.maf._turn import GuardFailure, SessionState, Turn, answered, check_options
from tercel.errors import TercelConfigError
from tercel.guards import Atom, Connector, Engine, ModelT
from tercel.routing import model_shape
from tercel.tools import injected_values

_Model = af.SupportsChatGetResponse[Any] | AnyModel

_OPTIONS = set(inspect.signature(af.Agent).parameters) - {"client", "name", "instructions"}
_Items = AsyncGenerator[af.AgentResponseUpdate | af.AgentResponse[Any], None]


class MAFConnector(Connector[af.Agent[Any]]):
    """Builds an agent of the Microsoft Agent Framework.

    Args:
        model: a chat client, or whatever `TercelModel` takes.
        options: keywords of `Agent`, such as `tools`, `middleware` and `context_providers`.
            The name and the instructions are the atom's.
    """

    def __init__(self, model: _Model = None, **options: Any) -> None:
        refusals.check_options(options, _OPTIONS)
        if taken := {"instructions", "tools"} & set(options.get("default_options") or ()):
            raise TercelConfigError(
                f'"{min(taken)}" in default_options would replace the atom\'s.',
                hint="give instructions to the atom, and tools to the atom or the connector.",
            )
        self.model = _as_client(model)
        self.limits = limits_of(self.model)
        self._tools = af.normalize_tools(options.pop("tools", None))
        self._options = options
        self.tool_names = [one.name for one in self._tools if isinstance(one, af.FunctionTool)]
        providers = options.get("context_providers") or ()
        self.finds_more_tools = len(self.tool_names) < len(self._tools) or not all(
            isinstance(one, af.HistoryProvider) for one in providers
        )

    def build(self, atom: Atom[Any], engine: Engine) -> af.Agent[Any]:
        check_client(self.model)
        options = dict(self._options)
        providers = list(options.pop("context_providers", None) or ())
        if not any(isinstance(one, af.HistoryProvider) and one.load_messages for one in providers):
            # The framework would add it too late for the first run's input orbitals.
            providers.insert(0, af.InMemoryHistoryProvider())
        defaults = _unstored(self.model, options.pop("default_options", None) or {})
        middleware = [TurnGuard(engine), *(options.pop("middleware", None) or ())]
        agent: af.Agent[Any] = af.Agent(
            self.model,
            atom.system_prompt or None,
            name=atom.name,
            tools=[*map(AtomTool, engine.tools), *self._tools],
            default_options=defaults,
            context_providers=providers,
            middleware=middleware,
            **options,
        )
        check_agent(agent)
        check_options(self.model, agent.default_options)
        return agent

    async def generate_structured(
        self, model: _Model, *, system: str, prompt: str, schema: type[ModelT]
    ) -> ModelT:
        shape, client = model_shape(schema), self.model if model is None else _as_client(model)
        messages = [af.Message("system", [system]), af.Message("user", [prompt])]
        options = _unstored(client, {"response_format": schema})
        response = await client.get_response(messages, options=options)
        return shape.read(response.text)


def _as_client(model: Any) -> Any:
    if hasattr(model, "get_response"):
        return model
    # The framework knows no model by its name, so any text is a spec.
    chosen = as_model(model, TercelModel)
    return TercelModel(chosen) if isinstance(chosen, str) else chosen


def _unstored(client: Any, options: Any) -> Any:
    """Only a client that stores by default is sent `store`, which other services may reject."""
    if getattr(client, "STORES_BY_DEFAULT", False) and options.get("store") is None:
        return {**options, "store": False}
    return options


class TurnGuard(af.AgentMiddleware):
    """Makes each `agent.run` one turn, and gives it its own chat and function middleware."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def process(self, context: af.AgentContext, call_next: Next) -> None:
        self._check(context)
        response: af.AgentResponse[Any] = af.AgentResponse()

        async def updates() -> AsyncGenerator[af.AgentResponseUpdate, None]:
            nonlocal response
            async with aclosing(self._turn(context, call_next)) as items:
                async for item in items:
                    if isinstance(item, af.AgentResponse):
                        response = item
                    else:
                        yield item

        stream = af.ResponseStream(updates(), finalizer=lambda _: response)
        context.result = stream if context.stream else await stream.get_final_response()

    def _check(self, context: af.AgentContext) -> None:
        agent: Any = context.agent
        if (agent.middleware or [None])[0] is not self:
            raise TercelConfigError(
                "middleware stands before the atom's guards.",
                hint="append it to agent.middleware, or pass it to MAFConnector.",
            )
        inner = context.client_kwargs.get("middleware") or ()
        check_agent(agent, inner)
        if inner or len(agent.middleware) > 1:
            return  # Middleware may yet supply the injected values.
        values = {"session"} if context.session else set()
        values.update(context.function_invocation_kwargs)
        for options in (agent.default_options, context.options or {}):
            values.update(options.get("additional_function_arguments") or ())
        how = 'function_invocation_kwargs={"NAME": ...}'
        injected_values(self._engine.tools, dict.fromkeys(values), how=how)

    async def _turn(self, context: af.AgentContext, call_next: Next) -> _Items:
        """Yield the updates, if the run streams, and then the response."""
        engine, session = self._engine, context.session
        kept = SessionState.of(session)
        resumed = answered(kept.pause, engine.atom.name, context.messages)
        if resumed and resumed.unanswered:
            kept.save(session)
            response: af.AgentResponse[Any] = af.AgentResponse()
            yield _ask(response, resumed.unanswered)
            yield response
            return
        if resumed:
            turn = Turn.resume(engine, resumed.turn, session=session, resumed=resumed)
        else:
            conversation_id = session.session_id if session else None
            turn = Turn.start(engine, conversation_id, tainted=kept.tainted, session=session)
        async with aborting(engine, turn.state):
            given = context.messages
            context.messages = [] if resumed else await _checked_input(turn, context.agent, given)
            inner = context.client_kwargs.get("middleware") or ()
            context.client_kwargs["middleware"] = turn.middleware(inner)
            try:
                result = await call_inside(context, call_next) or af.AgentResponse()
                if isinstance(result, af.ResponseStream):
                    async with result as stream:
                        async for update in stream:
                            yield _for_caller(turn, update)
                        result = await stream.get_final_response()
            except GuardFailure as failure:
                raise failure.error from None
            _require_released(turn, contents_of(result.messages))
            if not turn.state.can_finish:  # No model has answered.
                await engine.run_output(turn.state, reply=result.text)
            turn.remember()
            await engine.finish_turn(turn.state)
        if turn.paused:
            yield _ask(result, turn.paused.requests)
        yield result


def _for_caller(turn: Turn, update: af.AgentResponseUpdate) -> af.AgentResponseUpdate:
    if update.merge_mode == "replace" and update.message_id in turn.message_ids:
        # This is the message for the history. Its text has been streamed already.
        update = copy(update)
        update.merge_mode = None
        update.contents = [one for one in update.contents if one.type != "text"]
    _require_released(turn, update.contents)
    return update


def _require_released(turn: Turn, contents: Iterable[af.Content]) -> None:
    texts = [one.text or "" for one in contents if one.type == "text"]
    # A streamed piece is the last that was released, so a stream needs no search.
    others = (text for text in texts if [text] != turn.released[-1:])
    is_unseen = (text not in "".join(turn.released) for text in others)
    if turn.engine.enforces("output") and any(is_unseen):
        raise refusals.unguardable(
            "text that agent middleware wrote",
            "the output orbitals have not seen it",
            "write it in chat middleware or in an orbital.",
        )


def _ask(response: af.AgentResponse[Any], requests: list[af.Content]) -> af.AgentResponseUpdate:
    """Add `requests` to the response, and return the same as an update.

    They stay out of the history, where the framework would act on their answers by itself.
    """
    spoken = [message for message in response.messages if message.contents]
    response.messages = [*spoken, af.Message("assistant", requests)]
    return af.AgentResponseUpdate(role="assistant", contents=requests)


async def _checked_input(
    turn: Turn, agent: Any, messages: Sequence[af.Message]
) -> list[af.Message]:
    """Run the input orbitals, and return the only messages that may go further."""
    # The framework lets a run end on another agent's words. Any of the user's are then checked.
    is_stored = turn.session is not None or not Arrival(messages, role_of).new
    arrival = Arrival(messages, role_of, is_stored=is_stored)
    if turn.engine.enforces("input"):
        require_text("input orbitals", contents_of(arrival.new))
    text = Arrival.join(text_of(one.contents, "\n") for one in arrival.new)
    stored = await _stored(agent, turn.session) if turn.engine.atom.input_orbitals else []
    history = read_messages([*stored, *arrival.others])
    passed = await turn.admit(text, history)
    return list(messages) if passed == text else arrival.replaced(af.Message("user", [passed]))


async def _stored(agent: Any, session: af.AgentSession | None) -> list[af.Message]:
    """The framework loads the history only after middleware and telemetry have seen the input."""
    stored: list[af.Message] = []
    for provider in agent.context_providers:
        if session and isinstance(provider, af.HistoryProvider) and provider.load_messages:
            state = session.state.setdefault(provider.source_id, {})
            stored += await provider.get_messages(session.session_id, state=state)
    return stored


def check_client(client: Any) -> None:
    layers = (af.FunctionInvocationLayer, af.ChatMiddlewareLayer)
    if tuple(kind for kind in type(client).__mro__ if kind in layers) != layers:
        raise TercelConfigError(
            f"{type(client).__name__} does not run middleware for each model call and tool call.",
            hint="inherit FunctionInvocationLayer, ChatMiddlewareLayer and BaseChatClient, "
            "in that order.",
        )
    if client.chat_middleware or client.function_middleware:
        raise refusals.unguardable(
            "the chat client's own middleware",
            "it would run outside the orbitals",
            "move it to MAFConnector(client, middleware=[...]).",
        )
    settings = client.function_invocation_configuration
    if not settings.get("enabled", True) or settings.get("additional_tools"):
        raise refusals.unguardable(
            "a chat client that leaves calls to its caller",
            "no orbital would see the results",
            "remove enabled=False and additional_tools from its function_invocation_configuration.",
        )


def check_agent(agent: Any, run_middleware: Iterable[object] = ()) -> None:
    check_client(agent.client)
    if agent.require_per_service_call_history_persistence:
        raise refusals.unguardable(
            "require_per_service_call_history_persistence",
            "it would store drafts before their check",
            "leave it off; the history is then stored when a run ends.",
        )
    for one in [*agent.middleware, *run_middleware]:
        if isinstance(one, af.MessageInjectionMiddleware):
            raise refusals.unguardable(
                "MessageInjectionMiddleware",
                "it adds messages that no input orbital sees",
                "send each message with agent.run.",
            )
        if isinstance(one, af.ToolApprovalMiddleware):
            raise TercelConfigError(
                "ToolApprovalMiddleware cannot answer an atom's requests for approval.",
                hint="use Atom(approve=...).",
            )
