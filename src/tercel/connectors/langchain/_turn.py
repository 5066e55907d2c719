"""One turn in LangChain: its calls, the pause for approval, and its replies.

The request and the answer have the form of LangChain's `HumanInTheLoopMiddleware`. A run is one
call of `invoke` or `stream`, and ends in one report. A turn that pauses spans several, so it is
kept in the graph's state.
"""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NotRequired

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain.agents.middleware.types import AgentState, PrivateStateAttr, ToolCallRequest
from langchain_core import messages as lc
from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import agenerate_from_stream
from langchain_core.messages.ai import UsageMetadata, add_usage
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.tools import StructuredTool
from langgraph.config import get_config
from langgraph.types import Command, StateSnapshot, interrupt
from pydantic import BaseModel, Field, create_model

from tercel._runtime import wait
from tercel.connectors import _refusals as refusals
from tercel.connectors._turn import (
    FORMAT_VERSION,
    Draft,
    Drafting,
    GuardedTurn,
    claim,
    distinct_ids,
    last_of,
    pause_id,
)
from tercel.connectors.langchain._internals import Tap, mute_tool, muted
from tercel.connectors.langchain._model import (
    from_call,
    last_chunk,
    last_step,
    read_messages,
    require_text,
    text_chunk,
    text_of,
    to_call,
    unanswered,
)
from tercel.errors import ErrorInfo
from tercel.guards import CallDecision, Engine, as_json, read_call, read_saved, write_call
from tercel.messages import CallResult, ToolCall
from tercel.tools import Tool, injected_values, render_result

Request = ModelRequest[Any]
Response = ModelResponse[Any]
State = Mapping[str, Any]
Update = dict[str, Any] | None
Outcome = lc.ToolMessage | Command[Any]
ToolHandler = Callable[[ToolCallRequest], Awaitable[Outcome]]
Handler = Callable[[Request], Awaitable[Response]]
Drafted = Draft[Response]

SAVED_KEY = "tercel_turn"
UNTRUSTED_KEY = "tercel_untrusted"

# Anything else may give a draft away: its tokens' odds, or the id of the provider's copy of it.
_KEPT_METADATA = ("model_name", "model_provider", "finish_reason", "stop_reason", "confidence")
_UNFINISHED = "error: the call was left unfinished."
_MAY_HAVE_RUN = ErrorInfo(
    "E_INTERRUPTED", "The call was started before and did not finish. It may have had its effect."
)


class GuardedState(AgentState[Any]):
    """The unfinished turn, and whether the thread has ever held an untrusted result."""

    tercel_turn: NotRequired[Annotated[dict[str, Any] | None, PrivateStateAttr]]
    tercel_untrusted: NotRequired[Annotated[bool, PrivateStateAttr]]


class Answer(BaseModel):
    type: Literal["approve", "reject"]
    message: str | None = None


@dataclass(eq=False, repr=False, kw_only=True)
class Turn(GuardedTurn):
    """What the graph and its middleware share.

    Attributes:
        natives: the schemas of the agent's LangChain tools.
        stored: what the thread held when this run took the turn up.
        rendered_guidance: for the model call that is under way.
        unchecked: messages with calls as the model made them, reasoning included, by the id of
            what was stored for them. Only the model sees them again.
    """

    natives: Mapping[str, Tool]
    has_checkpointer: bool
    stored: StateSnapshot | None = None
    has_ended: bool = False
    rendered_guidance: str = ""
    unchecked: dict[str | None, lc.AIMessage] = field(default_factory=dict)
    _performed: dict[str, CallResult] = field(default_factory=dict)
    _restoring: asyncio.Lock = field(default_factory=asyncio.Lock)

    @classmethod
    def take_up(cls, engine: Engine, stored: StateSnapshot, **fields: Any) -> Turn | None:
        """The thread's unfinished turn, if it has one."""
        if not (stored.tasks and (saved := _saved_in(stored))):
            return None
        turn = read_saved("the paused run", saved, FORMAT_VERSION, lambda saved: saved["turn"])
        return cls.resume(engine, turn, stored=stored, **fields)

    def injected(self, context: object) -> dict[str, Any]:
        return injected_values(self.engine.tools, context, how='context={"NAME": ...}')

    def update(self, **step: Any) -> dict[str, Any]:
        """The update of the state that lets another run go on with the turn.

        A turn whose message was blocked is not kept: its annotations may quote that message.
        """
        if self.state.is_refusing or self.reply is not None:
            return {SAVED_KEY: None}
        return {SAVED_KEY: {"version": FORMAT_VERSION, "turn": self.save(), **step}}

    async def check_step(self, state: State) -> Update:
        """Clear the calls, or store them for `answer_step`: a node that pauses stores nothing."""
        calls = [to_call(call) for call in unanswered(state["messages"])]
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
        with muted():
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
                mute_tool(request)
                with muted():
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
        if call.id in self._performed:
            return outcome
        message = _message_in(outcome, call)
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
            self._performed[key] = outcome.result
        return _message(self._performed[key])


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


@dataclass(eq=False, repr=False)
class ModelCall:
    """A model call under the output orbitals.

    Every stream, event and trace hears of a model through callbacks. So the real model runs muted,
    and a stand-in plays the passed text to them.

    `streams` says whether the model's tokens are the reply's: middleware may change that.
    """

    turn: Turn
    request: Request
    handler: Handler
    streams: bool
    _usage: UsageMetadata | None = None

    async def respond(self) -> Response:
        messages = _in_order([self._as_made(message) for message in self.request.messages])
        request = self.request.override(messages=messages)
        if self.turn.engine.enforces("output"):
            return await self._relay(request)
        # Nothing can be held back, so the model streams by itself, reasoning and all.
        draft: Drafted = await last_of(self._passed(request), Draft)
        return draft.response

    async def _relay(self, request: Request) -> Response:
        message_id, config = str(uuid.uuid4()), get_config()
        responses: list[Response] = []

        async def play(is_heard: bool) -> AsyncGenerator[ChatGenerationChunk, None]:
            async with aclosing(self._passed(request, is_heard and self.streams)) as items:
                async for item in items:
                    if isinstance(item, str):
                        yield text_chunk(item, message_id)
                        continue
                    message = self._stored(item, message_id)
                    responses.append(ModelResponse([message, *last_step(item.response.result)[1]]))
                    yield last_chunk(message)

        system = [request.system_message] if request.system_message else []
        relay = _Relay(play=play, name=request.model.get_name(), cache=False)
        with muted():  # An orbital's own model would be heard quoting the draft.
            await relay.ainvoke([*system, *self.request.messages], config)
        return responses[0]

    def _passed(self, request: Request, is_tapped: bool = False) -> Drafting[Any]:
        async def attempt(guidance: str) -> Drafting[Response]:
            self.turn.rendered_guidance = guidance
            if not is_tapped:
                yield self._draft(await self.handler(request))
                return
            with muted(tap := Tap()):
                task = asyncio.ensure_future(self.handler(request))
            task.add_done_callback(lambda _: tap.pieces.put_nowait(None))
            try:
                while (piece := await tap.pieces.get()) is not None:
                    yield piece
                yield self._draft(task.result())
            finally:
                task.cancel()

        return self.turn.respond(read_messages(request.state["messages"]), attempt)

    def _draft(self, response: Response) -> Drafted:
        made, _ = last_step(response.result)
        for block in made.content_blocks:
            if block["type"] == "server_tool_call":
                raise refusals.hosted_tool(block.get("name"))
        if made.usage_metadata:
            self._usage = add_usage(self._usage, made.usage_metadata)
        waiting = unanswered(response.result)
        if response.structured_response is not None and not waiting:
            return Draft(response, as_json(response.structured_response))
        # Results are matched to calls by id, across the whole history.
        ids = distinct_ids((call["id"] for call in waiting), self.turn.history)
        for call, call_id in zip(waiting, ids, strict=True):
            call["id"] = call_id
        return Draft(response, str(made.text), has_calls=bool(made.tool_calls))

    def _stored(self, draft: Drafted, message_id: str) -> lc.AIMessage:
        """A message with nothing unchecked in it: no reasoning, and no other copy of the text."""
        made, _ = last_step(draft.response.result)
        if draft.has_calls:
            self.turn.unchecked[message_id] = made
        metadata = made.response_metadata
        return lc.AIMessage(
            draft.text,
            id=message_id,
            name=made.name,
            tool_calls=made.tool_calls,
            usage_metadata=self._usage,
            response_metadata={key: metadata[key] for key in _KEPT_METADATA if key in metadata},
        )

    def _as_made(self, message: lc.AnyMessage) -> lc.AnyMessage:
        """Some providers want their signed reasoning back beside the calls that it led to."""
        if isinstance(message, lc.AIMessage) and (made := self.turn.unchecked.get(message.id)):
            return made.model_copy(update={"tool_calls": message.tool_calls})
        return message


def _in_order(messages: Sequence[lc.AnyMessage]) -> list[lc.AnyMessage]:
    """Follow each call with its result. Providers reject one that a dropped pause left open."""
    ordered: list[lc.AnyMessage] = []
    places: dict[str | None, int] = {}
    for message in messages:
        if isinstance(message, lc.ToolMessage) and message.tool_call_id in places:
            ordered[places.pop(message.tool_call_id)] = message
            continue
        ordered.append(message)
        for call in message.tool_calls if isinstance(message, lc.AIMessage) else ():
            if call["id"]:
                places[call["id"]] = len(ordered)
                ordered.append(lc.ToolMessage(_UNFINISHED, tool_call_id=call["id"], status="error"))
    return ordered


class _Relay(BaseChatModel):
    """Says what `play` yields. `play` is told whether anyone listens to the pieces."""

    play: Callable[[bool], AsyncIterator[ChatGenerationChunk]] = Field(exclude=True, repr=False)

    @property
    def _llm_type(self) -> str:
        return "tercel-guarded"

    def _astream(self, *args: Any, **kwargs: Any) -> AsyncIterator[ChatGenerationChunk]:
        return self.play(True)

    async def _agenerate(self, *args: Any, **kwargs: Any) -> ChatResult:
        return await agenerate_from_stream(self.play(False))

    def _generate(self, *args: Any, **kwargs: Any) -> ChatResult:
        return wait(self._agenerate())
