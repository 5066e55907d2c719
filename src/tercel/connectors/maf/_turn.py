"""One turn in the Agent Framework: its calls, the pause for approval, and its replies.

A pause is kept in the session's state, as plain JSON that no model reads.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, contextmanager
from copy import copy, deepcopy
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Annotated, Any

import agent_framework as af
from pydantic import PlainSerializer, PlainValidator, StrictBool

from tercel.connectors import _refusals as refusals
from tercel.connectors._turn import Draft, Drafting, GuardedTurn, Saved, raised
from tercel.connectors.maf._internals import Next, call_inside, drop_raw_result, is_agent
from tercel.connectors.maf._model import (
    PERFORM,
    Updates,
    calls_in,
    collector,
    contents_of,
    describe,
    read_messages,
    require_text,
    text_of,
    to_call,
)
from tercel.errors import CallError, TercelConfigError
from tercel.guards import CallDecision
from tercel.messages import Message, ToolCall, new_call_id
from tercel.tools import jsonable, render_result

_KEY = "tercel"
_ANSWER = "function_approval_response"
_ARGUMENTS = "tercel_arguments"
_SERVICE_OPTIONS = ("store", "conversation_id", "continuation_token", "background")
_MEDIA = ("data", "uri", "hosted_file")
_DRAFT_PARTS = ("text", "text_reasoning", "function_call", "usage", "error", *_MEDIA)

_SavedContent = Annotated[
    af.Content,
    PlainValidator(lambda saved: af.Content.from_dict(deepcopy(saved))),
    PlainSerializer(lambda content: content.to_dict()),
]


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


def answered(pause: Paused | None, atom: str, messages: Sequence[af.Message]) -> Paused | None:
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

    def middleware(self, inner: Iterable[object]) -> list[object]:
        """The run's chat and function middleware, with the guards round the user's `inner`."""
        return [StepGuard(self), CallGuard(self), *inner, SameArguments()]

    def remember(self) -> None:
        SessionState(self.state.is_tainted, self.paused).save(self.session)

    async def clear(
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


class CallGuard(af.FunctionMiddleware):
    """The outermost function middleware of one run."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    async def process(self, context: af.FunctionInvocationContext, call_next: Next) -> None:
        key = context.metadata.get("function_call_occurrence_id", "")
        async with AsyncExitStack() as stack:
            with _failing_the_run():
                running = self._turn.running(ToolCall(context.function.name, {}, key))
                decision = await stack.enter_async_context(running)
            if decision.result is not None:
                context.result = render_result(decision.result, None)
                return
            if self._turn.engine.enforces("result"):
                stack.callback(drop_raw_result, context)
            await self._run(context, call_next, decision.call)

    async def _run(
        self, context: af.FunctionInvocationContext, call_next: Next, call: ToolCall
    ) -> None:
        passed = set[str]()

        async def carry_out(values: Mapping[str, Any]) -> str:
            passed.add(text := (await self._turn.perform(call.id, values)).text)
            return text

        context.arguments = deepcopy(call.arguments)
        context.metadata.update({PERFORM: carry_out, _ARGUMENTS: call.arguments})
        try:
            await call_next()
        except af.MiddlewareFailure:
            raise
        except af.UserInputRequiredException as error:
            raise _own_pause(context) from error
        except af.MiddlewareTermination as stop:
            context.result = stop.result if context.result is None else context.result
            await self._check_result(context, call, passed)
            raise
        except Exception as error:
            checked = await self._turn.result(call.id, failure=raised(call.name, error))
            if checked.kind == "accept":
                raise
            context.result = checked.text
        else:
            await self._check_result(context, call, passed)

    async def _check_result(
        self, context: af.FunctionInvocationContext, call: ToolCall, passed: set[str]
    ) -> None:
        """`passed` are the texts that the result orbitals have already seen."""
        parts = af.FunctionTool.parse_result(context.result)
        if any(part.user_input_request for part in parts):
            raise _own_pause(context)
        text = text_of(parts, "\n")
        if self._turn.engine.enforces("result"):
            with _failing_the_run():
                require_text("result orbitals", parts)
            context.result = text
        checked = None if text in passed else await self._turn.result(call.id, text)
        if checked and checked.kind != "accept":
            context.result = checked.text


class SameArguments(af.FunctionMiddleware):
    """Stands behind the user's middleware, so that what runs is what the orbitals passed."""

    async def process(self, context: af.FunctionInvocationContext, call_next: Next) -> None:
        if jsonable(context.arguments) != jsonable(context.metadata[_ARGUMENTS]):
            raise GuardFailure(refusals.changed_call(context.function.name))
        await call_next()


class GuardFailure(af.MiddlewareFailure):
    """Carries `error` out of the framework's loop, which makes any other exception a result."""

    def __init__(self, error: TercelConfigError) -> None:
        super().__init__(error.message)
        self.error = error


@contextmanager
def _failing_the_run() -> Iterator[None]:
    try:
        yield
    except TercelConfigError as error:
        raise GuardFailure(error) from None


def _own_pause(context: af.FunctionInvocationContext) -> GuardFailure:
    why = "it asked for input after its step had begun"
    hint = "ask before the step, in a call orbital, with Verdict.ask."
    return GuardFailure(refusals.unguardable(f'the call to "{context.function.name}"', why, hint))


def _request(content: af.Content, decision: CallDecision) -> af.Content:
    call = decision.call
    shown = af.Content.from_function_call(
        content.call_id or call.id, call.name, arguments=jsonable(call.arguments), id=call.id
    )
    return af.Content.from_function_approval_request(
        call.id, shown, additional_properties={"reason": decision.reason}
    )


class StepGuard(af.ChatMiddleware):
    """The outermost chat middleware of one run.

    The framework's loop gets one message a step, made here from what the guards passed. A step that
    pauses gives it no calls, so none runs and none is stored. On resumption the saved step stands
    in for the model, and the loop goes on as if the calls had just been made.
    """

    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    async def process(self, context: af.ChatContext, call_next: Next) -> None:
        check_options(context.client, {**context.kwargs, **(context.options or {})})
        collect = collector(context.options or {})
        updates = self._updates(context, call_next)
        if not context.stream:
            context.result = collect([update async for update in updates])
            return
        # The framework takes up what compaction did to the messages as soon as this returns.
        first = await anext(updates)
        context.result = af.ResponseStream(_after(first, updates), finalizer=collect)

    async def _updates(self, context: af.ChatContext, call_next: Next) -> Updates:
        turn, message_id = self._turn, uuid.uuid4().hex
        turn.message_ids.add(message_id)
        update = partial(af.ChatResponseUpdate, role="assistant", message_id=message_id)
        history, tools = read_messages(context.messages), (context.options or {}).get("tools") or []
        if turn.paused:  # Agent middleware has called again.
            yield update()
        elif turn.reply is not None:
            turn.released.append(turn.reply)
            yield update(contents=[af.Content.from_text(turn.reply)], finish_reason="stop")
        elif pause := turn.resumed:
            _require_offered(pause, context)
            contents = await turn.clear(pause.step, tools, history)
            turn.resumed = None
            turn.remember()
            yield update(contents=contents, finish_reason="tool_calls")
        else:
            responses: list[af.ChatResponse] = []
            attempt = partial(self._attempt, context, call_next, responses)
            async with aclosing(turn.respond(history, attempt)) as items:
                async for item in items:
                    text = item if isinstance(item, str) else item.text
                    turn.released.append(text)
                    if isinstance(item, str):
                        yield update(contents=[af.Content.from_text(text)])
                        continue
                    contents = await turn.clear(self._passed(item), tools, history)
                    # What was streamed may begin with a draft that was then rejected.
                    yield update(contents=contents, merge_mode="replace")
            yield self._closing(responses)

    async def _attempt(
        self, context: af.ChatContext, call_next: Next, responses: list[Any], guidance: str
    ) -> Drafting[list[af.Content]]:
        given = context.options
        context.options = options = self._options(given or {}, guidance)
        mode = (af.validate_tool_mode(options.get("tool_choice")) or {}).get("mode")
        may_call = options.get("tools") and mode != "none"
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
        check_draft(contents := contents_of(response.messages))
        text, calls = text_of(contents), calls_in(contents)
        if calls and not may_call:
            if not text.strip():
                raise CallError(
                    "E_LOOP",
                    f'the model called "{calls[0].name}" when it had to answer.',
                    hint="if the run needs more steps, raise the chat client's max_iterations.",
                )
            contents, calls = [one for one in contents if one.type != "function_call"], []
        for call in calls:
            call.id = new_call_id()
            call.call_id = call.call_id or call.id
        yield Draft(contents, text, has_calls=bool(calls))

    def _options(self, given: Mapping[str, Any], guidance: str) -> dict[str, Any]:
        options = dict(given)
        if guidance:
            options |= af.merge_chat_options(
                {"instructions": options.get("instructions")}, {"instructions": guidance}
            )
        if self._turn.state.is_refusing:
            options["tool_choice"] = "none"
        return options

    def _passed(self, draft: Draft[list[af.Content]]) -> list[af.Content]:
        """Under output orbitals: their text, the calls, and reasoning that nobody can read."""
        if not self._turn.engine.enforces("output"):
            return draft.response
        sealed = [one for one in draft.response if one.type == "text_reasoning" and not one.text]
        words = [af.Content.from_text(draft.text)] if draft.text else []
        return [*sealed, *words, *calls_in(draft.response)]

    def _closing(self, responses: Sequence[af.ChatResponse]) -> af.ChatResponseUpdate:
        """What all attempts cost, and how the last one ended. Its raw form holds the draft."""
        spent = (response.usage_details for response in responses)
        usage = reduce(af.add_usage_details, spent, af.UsageDetails())
        last, is_checked = responses[-1], self._turn.engine.enforces("output")
        return af.ChatResponseUpdate(
            contents=[af.Content.from_usage(usage)] if usage else [],
            response_id=last.response_id,
            model=last.model,
            created_at=last.created_at,
            finish_reason=last.finish_reason,
            additional_properties=None if is_checked else last.additional_properties,
        )


def _require_offered(pause: Paused, context: af.ChatContext) -> None:
    offered = {tool.name for tool in (context.options or {}).get("tools") or ()}
    for call in (request.function_call for request in pause.requests):
        if call and call.name not in offered:
            raise TercelConfigError(
                f'the paused call is of "{call.name}", which this run does not have.',
                hint="resume with the tools of the run that paused.",
            )


async def _after(first: af.ChatResponseUpdate, rest: Updates) -> Updates:
    async with aclosing(rest):
        yield first
        async for update in rest:
            yield update


def check_options(client: Any, options: Mapping[str, Any]) -> None:
    for name in (*_SERVICE_OPTIONS, *getattr(client, "SERVICE_CONTINUATION_OPTION_NAMES", ())):
        if options.get(name):
            raise refusals.server_history(name)
    for tool in af.normalize_tools(options.get("tools")):
        _check_tool(tool)


def _check_tool(tool: object) -> None:
    if not isinstance(tool, af.FunctionTool):
        kind = tool.get("type") if isinstance(tool, Mapping) else type(tool).__name__
        raise refusals.hosted_tool(kind)
    if tool.declaration_only:
        why = "it is only declared, so no orbital would see its result"
        raise refusals.unguardable(f'tool "{tool.name}"', why, "give it a function.")
    if is_agent(tool):
        raise refusals.other_agent(f'tool "{tool.name}"')


def check_draft(contents: Iterable[af.Content]) -> None:
    """Some providers turn hosted tools on by options of their own, so only the reply tells."""
    for content in contents:
        if content.type not in _DRAFT_PARTS or content.hosted or content.informational_only:
            raise refusals.hosted_tool(content.type)
