"""A turn's calls: their check, the pause for approval, and their results.

A pause is kept in the session's state, as plain JSON that no model reads.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from copy import copy, deepcopy
from dataclasses import dataclass, field
from typing import Any

import agent_framework as af

from tercel.connectors import _refusals as refusals
from tercel.connectors._turn import TOOL_ASKS, GuardedTurn, raised
from tercel.connectors.maf._internals import Next, drop_raw_result
from tercel.connectors.maf._messages import (
    PERFORM,
    calls_in,
    contents_of,
    describe,
    require_text,
    text_of,
    to_call,
)
from tercel.errors import TercelConfigError
from tercel.guards import CallDecision, read_saved
from tercel.messages import Message, ToolCall
from tercel.tools import jsonable, render_result

_KEY = "tercel"
_FORMAT_VERSION = 1
_ANSWER = "function_approval_response"
_ARGUMENTS = "tercel_arguments"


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
    step: list[af.Content]
    requests: list[af.Content]
    answers: dict[str, bool] = field(default_factory=dict)

    @property
    def unanswered(self) -> list[af.Content]:
        return [request for request in self.requests if request.id not in self.answers]


@dataclass
class SessionState:
    """`is_tainted` outlives the untrusted result, which compaction may turn into a summary."""

    is_tainted: bool = False
    pause: Paused | None = None

    @classmethod
    def load(cls, session: af.AgentSession | None) -> SessionState:
        if session is None or (saved := session.state.get(_KEY)) is None:
            return cls()

        def read(saved: Any) -> SessionState:
            return cls(bool(saved["tainted"]), saved["pause"] and _read(deepcopy(saved["pause"])))

        return read_saved(f'the session\'s state "{_KEY}"', saved, _FORMAT_VERSION, read)

    def save(self, session: af.AgentSession | None) -> None:
        if session is not None:
            session.state[_KEY] = {
                "version": _FORMAT_VERSION,
                "tainted": self.is_tainted,
                "pause": self.pause and deepcopy(_write(self.pause)),
            }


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


def _write(pause: Paused) -> dict[str, Any]:
    return {
        "atom": pause.atom,
        "turn": pause.turn,
        "step": [content.to_dict() for content in pause.step],
        "requests": [request.to_dict() for request in pause.requests],
        "answers": dict(pause.answers),
    }


def _read(saved: dict[str, Any]) -> Paused:
    return Paused(
        str(saved["atom"]),
        dict(saved["turn"]),
        [af.Content.from_dict(content) for content in saved["step"]],
        [af.Content.from_dict(request) for request in saved["requests"]],
        {key: answer is True for key, answer in saved["answers"].items()},
    )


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

    async def clear(
        self,
        contents: list[af.Content],
        tools: list[Any],
        history: Sequence[Message],
        answers: Mapping[str, bool],
    ) -> list[af.Content]:
        """Check a response's calls, and return what the loop may act on: no call, if one waits."""
        self._take_over_approval(tools)
        made = {one.id or "": one for one in calls_in(contents)}
        offered = {tool.name: tool for tool in tools}

        async def ask(call: ToolCall) -> str | None:
            return TOOL_ASKS if call.name in self._always_asking else None

        calls = [to_call(one, key) for key, one in made.items()]
        step = await self.check(
            calls,
            history,
            answers=answers,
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
        if (
            text not in passed
            and (checked := await self._turn.result(call.id, text)).kind != "accept"
        ):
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
    return GuardFailure(
        refusals.unguardable(
            f'the call to "{context.function.name}"',
            "it asked for input after its step had begun",
            "ask before the step, in a call orbital, with Verdict.ask.",
        )
    )


def _request(content: af.Content, decision: CallDecision) -> af.Content:
    call = decision.call
    shown = af.Content.from_function_call(
        content.call_id or call.id, call.name, arguments=jsonable(call.arguments), id=call.id
    )
    return af.Content.from_function_approval_request(
        call.id, shown, additional_properties={"reason": decision.reason}
    )
