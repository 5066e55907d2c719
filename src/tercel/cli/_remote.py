"""A conversation whose history is a session of a daemon.

Each turn comes as the events that an agent in this process would give.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any, cast

from tercel import client as sdk
from tercel._effects import effects_of
from tercel._settings import DEFAULT_LIMITS
from tercel.agent import (
    AgentEvent,
    AgentResult,
    CallFinished,
    CallStarted,
    RunFinished,
    Status,
    Steps,
    after_calls,
)
from tercel.cli._conversation import Conversation, Events
from tercel.cli._terminal import Terminal
from tercel.client import require_id
from tercel.errors import CallError, ErrorInfo, TercelConfigError
from tercel.evals import as_local, is_cut_answer, read_call, read_usage
from tercel.messages import CallResult, Message, TextDelta, ToolCall, Usage, as_messages
from tercel.routing import format_call
from tercel.tools import Registry, execute, render_result


@dataclass
class Session:
    """What the turns of one conversation share.

    Attributes:
        tools: those that run in this process.
        id: `None` until the daemon has stored something.
        position: that of the last turn, if it is stored.
    """

    client: sdk.HawkClient
    tools: Registry
    steps: int
    ask: bool
    instructions: str | None
    id: str | None = None
    position: int | None = None


@dataclass(frozen=True, kw_only=True)
class RemoteResult(AgentResult):
    session_id: str | None = None
    guards: list[sdk.GuardRecord] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        guards = [record.model_dump() for record in self.guards]
        return super().to_dict() | {"session_id": self.session_id, "guards": guards}


class RemoteTurn:
    """A turn through all its replies: those that hand over calls, and those that pause."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._reply = sdk.ChatResponse()
        self._usage = Usage()
        self._calls: dict[str, CallResult] = {}
        self._unconfirmed: dict[str, CallResult] = {}
        self._decisions = 0
        self._steps_here: set[int] = set()
        # Set once calls that ran here have used up the steps: where in `_calls` that step starts.
        self._last_step: int | None = None

    def begin(self, request: str) -> Steps:
        return self._events(lambda: self._send(request))

    def resume(self, approval_id: str, approved: bool) -> Steps:
        client = self._session.client
        return self._events(lambda: client.answer_approval_stream(approval_id, approved))

    def _events(self, open_stream: Callable[[], sdk.StreamReader]) -> Steps:
        started, self._usage, self._session.position = time.perf_counter(), Usage(), None
        try:
            result = yield from self._follow(open_stream())
        except sdk.HawkAPIError as error:
            result = self._failed(error)
        result = RemoteResult(
            result.status,
            result.text,
            calls=[*self._calls.values(), *self._unconfirmed.values()],
            error=result.error,
            confidence=self._reply.confidence,
            usage=replace(self._usage, latency_ms=(time.perf_counter() - started) * 1000),
            paused=result.paused,
            session_id=self._session.id,
            guards=self._reply.guards,
        )
        yield RunFinished(result)
        return result

    def _follow(self, stream: sdk.StreamReader) -> Steps:
        client = self._session.client
        while True:
            reply = yield from self._read(stream)
            if reply.tool_calls:
                stream = self._send(results=(yield from self._run(reply.tool_calls)))
            elif reply.approval_id:
                waiting = client.approvals(reply.session_id)
                calls = [c for one in waiting if one.id == reply.approval_id for c in one.calls]
                paused = as_paused(reply.approval_id, calls)
                return AgentResult("approval", reply.response, paused=paused)
            else:
                return self._last_results() or _ending(reply)

    def _send(self, prompt: str = "", results: Sequence[sdk.ToolResult] = ()) -> sdk.StreamReader:
        session = self._session
        return session.client.chat_stream(
            prompt,
            session_id=session.id,
            system_prompt=session.instructions,
            autonomy="supervised" if session.ask else None,
            # The daemon does not count the steps whose calls run here.
            max_turns=max(session.steps - len(self._steps_here), 1),
            tools=session.tools,
            tool_results=results,
            # It always lets the model read their results, so the most we can do is bar more calls.
            tool_choice=None if self._last_step is None else "none",
        )

    def _read(self, stream: sdk.StreamReader) -> Generator[AgentEvent, None, sdk.ChatResponse]:
        """Closing this drops the connection, which cancels the daemon's work."""
        session = self._session
        with stream:
            try:
                for event in stream.events():
                    if event.call or event.event == "done":  # Sooner, the session may never be.
                        session.id = stream.session_id
                    if isinstance(event.call, sdk.CallRecord):
                        yield CallFinished(self._record(event.call))
                    elif event.call:
                        vetoed = json.loads(event.data).get("vetoed", False)
                        yield CallStarted(read_call(event.call), vetoed=vetoed)
                    elif event.event == "content" and self._last_step is None:
                        yield TextDelta(event.text)
            except sdk.StreamError as error:
                if is_cut_answer(error):
                    session.id = stream.session_id
                raise
            reply = self._reply = stream.collect()
        session.position = reply.position
        for call in reply.calls:  # A reply that is fetched again comes without its events.
            if call.id not in self._calls:
                self._record(call)
        self._usage += read_usage(reply)
        self._decisions += reply.turns_taken
        return reply

    def _run(
        self, calls: Sequence[sdk.ToolCall]
    ) -> Generator[AgentEvent, None, list[sdk.ToolResult]]:
        session, results, step = self._session, [], list[CallResult]()
        self._steps_here.add(self._decisions)
        if self._decisions >= session.steps and self._last_step is None:
            self._last_step = len(self._calls) if session.steps > 1 else 0
        for call in map(read_call, calls):
            yield CallStarted(call)
            try:
                tool = session.tools.get(call.name)
            except CallError as unknown:  # The turn was begun by a client with other tools.
                made = CallResult(call.name, call.arguments, call.id, error=unknown.info)
            else:
                with effects_of(self._session.client):
                    made = execute(tool, call, after=step)
            self._unconfirmed[call.id] = made
            step.append(made)
            results.append(
                sdk.ToolResult(tool_use_id=call.id, content=_sent(made), is_error=bool(made.error))
            )
        return results

    def _record(self, record: sdk.CallRecord) -> CallResult:
        """A result from here went out as text, cut. It is kept whole unless a guard changed it."""
        call = _read_result(record)
        if (made := self._unconfirmed.pop(call.id, None)) and (
            render_result(call, None) == _sent(made)
        ):
            call = made
        self._calls[call.id] = call
        return call

    def _last_results(self) -> AgentResult | None:
        if self._last_step is None or self._unconfirmed:
            return None
        calls = list(self._calls.values())[self._last_step :]
        return after_calls(calls, [render_result(call, None) for call in calls])

    def _failed(self, failure: sdk.HawkAPIError) -> AgentResult:
        error, results = as_local(failure), self._last_results()
        if isinstance(error, TercelConfigError):
            raise error from None
        if results and (isinstance(error, CallError) or error.code == "E_CONTEXT_OVERFLOW"):
            return results  # What failed is an answer that would not have been shown.
        if error.code == "session_not_found":
            error.hint = "it was deleted; /clear starts a new one."
        text = results.text if results else ""
        if isinstance(failure, sdk.StreamError) and is_cut_answer(failure):
            text = failure.text
        return AgentResult("error", text, error=error.info)


def as_paused(approval_id: str, calls: Sequence[sdk.PendingCall]) -> dict[str, Any]:
    """A result's `paused`. The run itself stays in the daemon."""
    return {"approval_id": approval_id, "pending": [call.model_dump() for call in calls]}


def _ending(reply: sdk.ChatResponse) -> AgentResult:
    text, error = reply.response, _read_error(reply.error)
    if error:  # Its message ends the response, and here it belongs on stderr.
        text = text.removesuffix(error.message).removesuffix("\n")
    return AgentResult(cast("Status", reply.status or "final"), text, error=error)


def _sent(made: CallResult) -> str:
    return render_result(made, DEFAULT_LIMITS.max_result_chars)


def _read_error(failure: sdk.CallFailure | None) -> ErrorInfo | None:
    return ErrorInfo(**failure.model_dump()) if failure else None


def _read_result(record: sdk.CallRecord) -> CallResult:
    error = _read_error(record.error)
    return CallResult(
        record.name,
        record.arguments,
        record.id,
        result=record.result,
        error=error,
        latency_ms=record.latency_ms,
    )


class RemoteConversation(Conversation):
    def __init__(self, terminal: Terminal, session: Session) -> None:
        super().__init__(terminal, session.steps)
        self._session = session
        self._turn = RemoteTurn(session)

    @property
    def session_id(self) -> str | None:
        return self._session.id

    def go_on_with(self, session_id: str) -> None:
        """Take up a stored session, and put again the question that it waits on."""
        session = self._session
        session.id = require_id("--session", session_id)
        try:
            session.client.session(session_id)
        except sdk.NotFoundError:
            raise TercelConfigError(
                f'the daemon has no session "{session_id}".',
                hint="leave out --session to start one.",
            ) from None
        for approval in session.client.approvals(session_id):
            self._paused = as_paused(approval.id, approval.calls)
            for call in approval.calls:
                question = f"Approve {format_call(read_call(call))}? ({call.reason})"
                self.terminal.note(question, "yellow")

    def forget(self) -> None:
        super().forget()
        self._session.id = None

    def _mark(self, correction: str | None) -> list[ToolCall]:
        session = self._session
        if session.id is None or session.position is None:
            raise TercelConfigError("the last turn failed, so it cannot be marked.")
        calls = session.client.mark(session.id, session.position, correction, tools=session.tools)
        return list(map(read_call, calls))

    def _start(self, request: str) -> Events:
        self._turn = RemoteTurn(self._session)
        return self._with_history(self._turn.begin(request))

    def _resume(self, paused: dict[str, Any], approved: bool) -> Events:
        return self._with_history(self._turn.resume(paused["approval_id"], approved))

    def _with_history(self, events: Steps) -> Generator[AgentEvent, None, None]:
        """Fetch the result's `messages`, if they are to be printed."""
        with closing(events):
            for event in events:
                shown = event
                if isinstance(event, RunFinished) and self.terminal.json:
                    with suppress(sdk.HawkAPIError):  # The turn's own outcome matters more.
                        shown = RunFinished(replace(event.result, messages=self._history()))
                yield shown

    def _history(self) -> list[Message]:
        memory = sdk.MemoryConfig(session_id=self._session.id)
        return _read_messages(sdk.RemoteAgent(self._session.client, memory=memory).history())


def _read_messages(stored: Iterable[sdk.Message]) -> list[Message]:
    return as_messages(
        {
            "role": message.role,
            "content": message.content,
            "tool_calls": [call.model_dump() for call in message.tool_use or ()],
            "tool_call_id": message.tool_results[0].tool_use_id if message.tool_results else None,
        }
        for message in stored
    )
