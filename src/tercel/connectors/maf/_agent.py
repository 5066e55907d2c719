"""An atom as an agent of the Agent Framework, with the guards as its outermost middleware.

A pause is kept in the session's state, as plain JSON that no model reads.
"""

from __future__ import annotations

import inspect
import uuid
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing
from copy import copy, deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

import agent_framework as af
from pydantic import PlainSerializer, PlainValidator, StrictBool

from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import AnyModel, Arrival, FrameworkConnector, as_model
from tercel.connectors._turn import Drafting, GuardedTurn, Saved, aborting, raised, with_guidance
from tercel.connectors.maf._internals import Next, call_inside, drop_raw_result, is_agent
from tercel.connectors.maf._model import (
    PERFORM,
    AtomTool,
    TercelModel,
    Updates,
    calls_in,
    closing_update,
    collector,
    contents_of,
    describe,
    only_passed,
    read_draft,
    read_messages,
    require_text,
    role_of,
    text_of,
    to_call,
)
from tercel.errors import TercelConfigError
from tercel.guards import Atom, CallDecision, Engine, ModelT
from tercel.messages import Message, ToolCall
from tercel.routing import model_shape
from tercel.tools import injected_values, jsonable, render_result

Client = af.SupportsChatGetResponse[Any]
_Items = AsyncGenerator[af.AgentResponseUpdate | af.AgentResponse[Any], None]
_OPTIONS = set(inspect.signature(af.Agent).parameters) - {"client", "name", "instructions"}
_KEY = "tercel"
_ANSWER = "function_approval_response"
_SERVICE_OPTIONS = ("store", "conversation_id", "continuation_token", "background")
_SavedContent = Annotated[
    af.Content,
    PlainValidator(lambda saved: af.Content.from_dict(deepcopy(saved))),
    PlainSerializer(lambda content: content.to_dict()),
]


class MAFConnector(FrameworkConnector[af.Agent[Any]]):
    """Builds an agent of the Microsoft Agent Framework.

    Args:
        model: a chat client, or whatever `TercelModel` takes.
        options: keywords of `Agent`, such as `tools`, `middleware` and `context_providers`.
            The name and the instructions are the atom's.
    """

    def __init__(self, model: Client | AnyModel = None, **options: Any) -> None:
        super().__init__(model, options, _OPTIONS)
        if taken := {"instructions", "tools"} & set(options.get("default_options") or ()):
            raise TercelConfigError(
                f'"{min(taken)}" in default_options would replace the atom\'s.',
                hint="give instructions to the atom, and tools to the atom or the connector.",
            )
        self._tools = af.normalize_tools(options.pop("tools", None))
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

    def _as_model(self, model: Any) -> Any:
        chosen = model if hasattr(model, "get_response") else as_model(model, TercelModel)
        # The framework knows no model by its name, so any text is a spec.
        return TercelModel(chosen) if isinstance(chosen, str) else chosen

    async def _generate(self, model: Any, system: str, prompt: str, schema: type[ModelT]) -> ModelT:
        messages = [af.Message("system", [system]), af.Message("user", [prompt])]
        options = _unstored(model, {"response_format": schema})
        return model_shape(schema).read((await model.get_response(messages, options=options)).text)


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
        resumed = with_answers(kept.pause, engine.atom.name, context.messages)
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
            ours = StepGuard(turn), turn.guard_call
            context.client_kwargs["middleware"] = [*ours, *inner, turn.check_arguments]
            try:
                result = await call_inside(context, call_next) or af.AgentResponse()
                if isinstance(result, af.ResponseStream):
                    async with result as stream:
                        async for update in stream:
                            yield _for_caller(turn, update)
                        result = await stream.get_final_response()
            except af.MiddlewareFailure as failure:
                if isinstance(failure.__cause__, TercelConfigError):
                    raise failure.__cause__ from None
                raise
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
    # The framework loads the history only after middleware and telemetry have seen the input.
    stored: list[af.Message] = []
    for provider in agent.context_providers if turn.engine.atom.input_orbitals else ():
        if turn.session and isinstance(provider, af.HistoryProvider) and provider.load_messages:
            state = turn.session.state.setdefault(provider.source_id, {})
            stored += await provider.get_messages(turn.session.session_id, state=state)
    passed = await turn.admit(text, read_messages([*stored, *arrival.others]))
    return list(messages) if passed == text else arrival.replaced(af.Message("user", [passed]))


@dataclass
class Paused:
    """A step that waits for a person.

    Attributes:
        turn: from `TurnState.save`.
        step: the model's calls as it made them, and the reasoning that belongs to them.
        requests: those that the person was shown. Each has the id of its call.
        answers: those given so far, by that id.
    """

    atom: str
    turn: dict[str, Any]
    step: list[_SavedContent]
    requests: list[_SavedContent]
    answers: dict[str, StrictBool] = field(default_factory=dict)

    @property
    def unanswered(self) -> list[af.Content]:
        return [request for request in self.requests if request.id not in self.answers]


@dataclass
class SessionState(Saved):
    """`tainted` outlives the untrusted result, which compaction may turn into a summary."""

    tainted: bool
    pause: Paused | None

    @classmethod
    def of(cls, session: af.AgentSession | None) -> SessionState:
        if session is None or (saved := session.state.get(_KEY)) is None:
            return cls(False, None)
        return cls.load(saved, f'the session\'s state "{_KEY}"')

    def save(self, session: af.AgentSession | None) -> None:
        if session is not None:
            session.state[_KEY] = self.dump()


def with_answers(pause: Paused | None, atom: str, messages: Sequence[af.Message]) -> Paused | None:
    """`pause` with the answers that `messages` give, or `None` if they begin a new turn."""
    contents = contents_of(messages)
    if not (answers := [content for content in contents if content.type == _ANSWER]):
        return None
    if any(content.type not in (_ANSWER, "function_approval_request") for content in contents):
        raise TercelConfigError(
            "answers to requests for approval came with other content.",
            hint="send the answers alone; the session holds the conversation.",
        )
    waiting = {request.id for request in pause.requests} if pause and pause.atom == atom else ()
    if pause is None or any(answer.id not in waiting for answer in answers):
        raise TercelConfigError(
            "an answer is to a request for approval that is not waiting in this session.",
            hint="pass the session of the run that paused. A request is answered once, "
            "and a new message withdraws it.",
        )
    pause.answers |= {str(answer.id): answer.approved is True for answer in answers}
    return pause


@dataclass(eq=False, repr=False, kw_only=True)
class Turn(GuardedTurn):
    """One `agent.run`, as its three layers of middleware share it.

    A call is known by its content's `id`, since providers repeat their own `call_id`.

    Attributes:
        resumed: the step that a person has answered, until it is taken up.
        paused: the step on which this run stopped.
        released: each piece of text that the output orbitals have let out.
        message_ids: of the messages that hold it.
    """

    session: af.AgentSession | None
    resumed: Paused | None = None
    paused: Paused | None = None
    released: list[str] = field(default_factory=list)
    message_ids: set[str] = field(default_factory=set)
    _always_asking: set[str] = field(default_factory=set)

    def remember(self) -> None:
        SessionState(self.state.is_tainted, self.paused).save(self.session)

    async def check_step(
        self, contents: list[af.Content], tools: list[Any], history: Sequence[Message]
    ) -> list[af.Content]:
        """Check a response's calls, and return what the loop may act on: no call, if one waits."""
        self._take_over_approval(tools)
        made = {one.id or "": one for one in calls_in(contents)}
        offered = {tool.name: tool for tool in tools}

        async def ask(call: ToolCall) -> str | None:
            return refusals.TOOL_ASKS if call.name in self._always_asking else None

        calls = [to_call(one, key) for key, one in made.items()]
        step = await self.check(
            calls,
            history,
            answers=self.resumed.answers if self.resumed else None,
            tools={c.name: describe(offered[c.name]) for c in calls if c.name in offered},
            ask=ask,
            unusable=[call.id for call in calls if call.name not in offered],
        )
        if not step.asked:
            for key, decision in step.decisions.items():
                if decision.call.arguments != made[key].parse_arguments():
                    made[key].arguments = jsonable(decision.call.arguments)
                    made[key].raw_representation = None
            return contents
        if self.session is None:
            remedy = "pass session=agent.create_session()"
            raise refusals.cannot_pause(step.asked[0].call.name, "it has no session", remedy)
        requests = [_request(made[one.call.id], one) for one in step.asked]
        kept = [one for one in contents if one.type != "text"]
        self.paused = Paused(self.engine.atom.name, self.save(), kept, requests)
        return [one for one in contents if one.type == "text"]

    def _take_over_approval(self, tools: list[Any]) -> None:
        """Left to the framework, a tool that always asks would run on resumption unchecked."""
        for index, tool in enumerate(tools):
            if tool.approval_mode == "always_require":
                self._always_asking.add(tool.name)
                tools[index] = stand_in = copy(tool)
                # The original keeps the count for `max_invocations`.
                stand_in.approval_mode, stand_in.invoke = "never_require", tool.invoke

    async def guard_call(self, context: af.FunctionInvocationContext, call_next: Next) -> None:
        """The outermost function middleware."""
        try:
            async with self.running(_call_of(context)) as decision:
                if decision.result is None:
                    await self._run(context, call_next, decision.call)
                else:
                    context.result = render_result(decision.result, None)
        except TercelConfigError as error:  # The framework makes any other exception a result.
            raise af.MiddlewareFailure(error.message) from error
        finally:
            if self.engine.enforces("result"):
                drop_raw_result(context)

    async def check_arguments(self, context: af.FunctionInvocationContext, call_next: Next) -> None:
        """The innermost function middleware, so that what runs is what the orbitals passed."""
        call = self.step.decisions[_call_of(context).id].call
        if jsonable(context.arguments) != jsonable(call.arguments):
            error = refusals.changed_call(call.name)
            raise af.MiddlewareFailure(error.message) from error
        await call_next()

    async def _run(
        self, context: af.FunctionInvocationContext, call_next: Next, call: ToolCall
    ) -> None:
        passed = set[str]()  # What the result orbitals have already seen.

        async def carry_out(values: Mapping[str, Any]) -> str:
            passed.add(text := (await self.perform(call.id, values)).text)
            return text

        async def check_result() -> None:
            parts = af.FunctionTool.parse_result(context.result)
            if any(part.user_input_request for part in parts):
                raise _own_pause(call)
            text = text_of(parts, "\n")
            if self.engine.enforces("result"):
                require_text("result orbitals", parts)
                context.result = text
            if text not in passed and (said := await self.result(call.id, text)).kind != "accept":
                context.result = said.text

        context.arguments, context.metadata[PERFORM] = deepcopy(call.arguments), carry_out
        try:
            await call_next()
        except af.MiddlewareFailure:
            raise
        except af.UserInputRequiredException as error:
            raise _own_pause(call) from error
        except af.MiddlewareTermination as stop:
            context.result = stop.result if context.result is None else context.result
            await check_result()
            raise
        except Exception as error:
            checked = await self.result(call.id, failure=raised(call.name, error))
            if checked.kind == "accept":
                raise
            context.result = checked.text
        else:
            await check_result()


def _call_of(context: af.FunctionInvocationContext) -> ToolCall:
    key = context.metadata.get("function_call_occurrence_id", "")
    return ToolCall(context.function.name, {}, key)


def _own_pause(call: ToolCall) -> TercelConfigError:
    why = "it asked for input after its step had begun"
    hint = "ask before the step, in a call orbital, with Verdict.ask."
    return refusals.unguardable(f'the call to "{call.name}"', why, hint)


def _request(content: af.Content, decision: CallDecision) -> af.Content:
    call = decision.call
    shown = af.Content.from_function_call(
        content.call_id or call.id, call.name, arguments=jsonable(call.arguments), id=call.id
    )
    return af.Content.from_function_approval_request(
        call.id, shown, additional_properties={"reason": decision.reason}
    )


@dataclass(eq=False, repr=False)
class StepGuard(af.ChatMiddleware):
    """The outermost chat middleware of one run.

    The framework's loop gets one message a step, made here from what the guards passed. A step that
    pauses gives it no calls, so none runs and none is stored. On resumption the saved step stands
    in for the model, and the loop goes on as if the calls had just been made.
    """

    turn: Turn

    async def process(self, context: af.ChatContext, call_next: Next) -> None:
        check_options(context.client, {**context.kwargs, **(context.options or {})})
        collect = collector(context.options or {})
        updates = self._updates(context, call_next)
        if not context.stream:
            context.result = collect([update async for update in updates])
            return
        # The framework takes up what compaction did to the messages as soon as this returns.
        first = await anext(updates)
        context.result = af.ResponseStream(_chained(first, updates), finalizer=collect)

    async def _updates(self, context: af.ChatContext, call_next: Next) -> Updates:
        turn, message_id = self.turn, uuid.uuid4().hex
        turn.message_ids.add(message_id)
        update = partial(af.ChatResponseUpdate, role="assistant", message_id=message_id)
        history, tools = read_messages(context.messages), (context.options or {}).get("tools") or []
        if turn.paused:  # Agent middleware has called again.
            yield update()
        elif turn.reply is not None:
            turn.released.append(turn.reply)
            yield update(contents=[af.Content.from_text(turn.reply)], finish_reason="stop")
        elif pause := turn.resumed:
            asked = {one.function_call.name for one in pause.requests if one.function_call}
            if missing := asked - {tool.name for tool in tools}:
                raise TercelConfigError(
                    f'the paused call is of "{missing.pop()}", which this run does not have.',
                    hint="resume with the tools of the run that paused.",
                )
            contents = await turn.check_step(pause.step, tools, history)
            turn.resumed = None
            turn.remember()
            yield update(contents=contents, finish_reason="tool_calls")
        else:
            responses, is_checked = list[af.ChatResponse](), turn.engine.enforces("output")
            attempt = partial(self._attempt, context, call_next, responses)
            async with aclosing(turn.respond(history, attempt)) as items:
                async for item in items:
                    text = item if isinstance(item, str) else item.text
                    turn.released.append(text)
                    if isinstance(item, str):
                        yield update(contents=[af.Content.from_text(text)])
                        continue
                    contents = only_passed(item) if is_checked else item.response
                    contents = await turn.check_step(contents, tools, history)
                    # What was streamed may begin with a draft that was then rejected.
                    yield update(contents=contents, merge_mode="replace")
            yield closing_update(responses, is_checked)

    async def _attempt(
        self, context: af.ChatContext, call_next: Next, responses: list[Any], guidance: str
    ) -> Drafting[list[af.Content]]:
        given = context.options
        context.options = options = dict(given or {})
        if guidance:
            options["instructions"] = with_guidance(options.get("instructions"), guidance)
        if self.turn.state.is_refusing:
            options["tool_choice"] = "none"
        try:
            response = await call_inside(context, call_next) or af.ChatResponse()
        finally:
            context.options = given
        if isinstance(response, af.ResponseStream):
            async with response as stream:
                async for update in stream:
                    if update.merge_mode != "replace" and (text := text_of(update.contents)):
                        yield text
                response = await stream.get_final_response()
        responses.append(response)
        yield read_draft(response, options)


async def _chained(first: af.ChatResponseUpdate, rest: Updates) -> Updates:
    async with aclosing(rest):
        yield first
        async for update in rest:
            yield update


def check_options(client: Any, options: Mapping[str, Any]) -> None:
    for name in (*_SERVICE_OPTIONS, *getattr(client, "SERVICE_CONTINUATION_OPTION_NAMES", ())):
        if options.get(name):
            raise refusals.server_history(name)
    for tool in af.normalize_tools(options.get("tools")):
        if not isinstance(tool, af.FunctionTool):
            kind = tool.get("type") if isinstance(tool, Mapping) else type(tool).__name__
            raise refusals.hosted_tool(kind)
        if tool.declaration_only:
            why = "it is only declared, so no orbital would see its result"
            raise refusals.unguardable(f'tool "{tool.name}"', why, "give it a function.")
        if is_agent(tool):
            raise refusals.other_agent(f'tool "{tool.name}"')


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
