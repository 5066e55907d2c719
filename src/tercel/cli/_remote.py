"""A conversation whose history is a session of a daemon.

Each turn comes as the events that an agent in this process would give.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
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
    after_calls,
)
from tercel.cli._conversation import Conversation, Events
from tercel.cli._options import TurnOptions, require_runnable
from tercel.cli._terminal import Terminal
from tercel.errors import CallError, ErrorInfo, TercelConfigError
from tercel.evals import as_local, is_cut_answer, read_call, read_usage
from tercel.messages import CallResult, Message, TextDelta, ToolCall, Usage
from tercel.routing import format_call
from tercel.tools import execute, render_result


@dataclass(frozen=True, kw_only=True)
class RemoteResult(AgentResult):
    session_id: str | None = None
    guards: list[sdk.GuardRecord] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        guards = [record.model_dump() for record in self.guards]
        return super().to_dict() | {"session_id": self.session_id, "guards": guards}


class RemoteConversation(Conversation):
    """Its own tools run in this process. With a `session_id`, its waiting question is put again."""

    def __init__(self, terminal: Terminal, options: TurnOptions, session_id: str | None) -> None:
        super().__init__(terminal, options, options.steps or 1)
        self._client = client = options.remote.connect()
        self._tools = require_runnable(options.registry())
        self._begin_turn()
        if session_id is None:
            return
        try:
            self.session_id = client.session(sdk.require_id("--session", session_id)).id
        except sdk.NotFoundError:
            message = f'the daemon has no session "{session_id}".'
            raise TercelConfigError(message, hint="leave out --session to start one.") from None
        for approval in client.approvals(session_id):
            self.paused = _as_paused(approval.id, approval.calls)
            for call in approval.calls:
                terminal.note(f"Approve {format_call(read_call(call))}? ({call.reason})", "yellow")

    def _begin_turn(self) -> None:
        """A turn lasts through all its replies: those that hand over calls, or pause."""
        self._reply = sdk.ChatResponse()
        self._calls: dict[str, CallResult] = {}
        self._unconfirmed: dict[str, CallResult] = {}
        self._decisions = 0
        self._steps_here: set[int] = set()
        # Set once calls that ran here have used up the steps: where in `_calls` that step starts.
        self._last_step: int | None = None

    def _mark(self, correction: str | None) -> list[ToolCall]:
        if self.session_id is None or (position := self._reply.position) is None:
            raise TercelConfigError("the last turn failed, so it cannot be marked.")
        calls = self._client.mark(self.session_id, position, correction, tools=self._tools)
        return list(map(read_call, calls))

    def _start(self, request: str) -> Events:
        self._begin_turn()
        return self._events(lambda: self._send(request))

    def _resume(self, paused: dict[str, Any], approved: bool) -> Events:
        answer = self._client.answer_approval_stream
        return self._events(lambda: answer(paused["approval_id"], approved))

    def _events(self, open_stream: Callable[[], sdk.StreamReader]) -> Events:
        started, self._usage = time.perf_counter(), Usage()
        try:
            reply = yield from self._read(open_stream())
            while reply.tool_calls:
                results = yield from self._run(reply.tool_calls)
                reply = yield from self._read(self._send(results=results))
            result = self._ending(reply)
        except sdk.HawkAPIError as error:
            result = self._failed(error)
        whole = RemoteResult(
            result.status,
            result.text,
            calls=[*self._calls.values(), *self._unconfirmed.values()],
            error=result.error,
            confidence=self._reply.confidence,
            usage=replace(self._usage, latency_ms=(time.perf_counter() - started) * 1000),
            paused=result.paused,
            session_id=self.session_id,
            guards=self._reply.guards,
        )
        if self.terminal.json:
            with suppress(sdk.HawkAPIError):  # The turn's own outcome matters more.
                memory = sdk.MemoryConfig(session_id=self.session_id)
                history = sdk.RemoteAgent(self._client, memory=memory).history()
                whole = replace(whole, messages=list(map(_read_message, history)))
        yield RunFinished(whole)
        return whole

    def _send(self, prompt: str = "", results: Sequence[sdk.ToolResult] = ()) -> sdk.StreamReader:
        return self._client.chat_stream(
            prompt,
            session_id=self.session_id,
            system_prompt=self.options.router.instructions,
            autonomy="supervised" if self.options.ask else None,
            # The daemon does not count the steps whose calls run here.
            max_turns=max(self.steps - len(self._steps_here), 1),
            tools=self._tools,
            tool_results=results,
            # It always lets the model read their results, so the most we can do is bar more calls.
            tool_choice=None if self._last_step is None else "none",
        )

    def _read(self, stream: sdk.StreamReader) -> Generator[AgentEvent, None, sdk.ChatResponse]:
        """Closing this drops the connection, which cancels the daemon's work."""
        with stream:
            try:
                for event in stream.events():
                    if event.call or event.event == "done":  # Sooner, the session may never be.
                        self.session_id = stream.session_id
                    if isinstance(event.call, sdk.CallRecord):
                        yield CallFinished(self._record(event.call))
                    elif event.call:
                        vetoed = json.loads(event.data).get("vetoed", False)
                        yield CallStarted(read_call(event.call), vetoed=vetoed)
                    elif event.event == "content" and self._last_step is None:
                        yield TextDelta(event.text)
            except sdk.StreamError as error:
                if is_cut_answer(error):
                    self.session_id = stream.session_id
                raise
            reply = self._reply = stream.collect()
        for call in reply.calls:  # A reply that is fetched again comes without its events.
            if call.id not in self._calls:
                self._record(call)
        self._usage += read_usage(reply)
        self._decisions += reply.turns_taken
        return reply

    def _run(
        self, calls: Sequence[sdk.ToolCall]
    ) -> Generator[AgentEvent, None, list[sdk.ToolResult]]:
        results, step = [], list[CallResult]()
        self._steps_here.add(self._decisions)
        if self._decisions >= self.steps and self._last_step is None:
            self._last_step = len(self._calls) if self.steps > 1 else 0
        for call in map(read_call, calls):
            yield CallStarted(call)
            try:
                tool = self._tools.get(call.name)
            except CallError as unknown:  # The turn was begun by a client with other tools.
                made = CallResult(call.name, call.arguments, call.id, error=unknown.info)
            else:
                with effects_of(self._client):
                    made = execute(tool, call, after=step)
            self._unconfirmed[call.id] = made
            step.append(made)
            results.append(
                sdk.ToolResult(tool_use_id=call.id, content=_sent(made), is_error=bool(made.error))
            )
        return results

    def _record(self, record: sdk.CallRecord) -> CallResult:
        """A result from here went out as text, cut. It is kept whole unless a guard changed it."""
        fields: dict[str, Any] = dict(record, error=_read_error(record.error))
        call = CallResult(**fields)
        made = self._unconfirmed.pop(call.id, None)
        if made and render_result(call, None) == _sent(made):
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

    def _ending(self, reply: sdk.ChatResponse) -> AgentResult:
        if name := reply.approval_id:
            waiting = self._client.approvals(reply.session_id)
            calls = [call for one in waiting if one.id == name for call in one.calls]
            return AgentResult("approval", reply.response, paused=_as_paused(name, calls))
        text, error = reply.response, _read_error(reply.error)
        if error:  # Its message ends the response, and here it belongs on stderr.
            text = text.removesuffix(error.message).removesuffix("\n")
        status = cast("Status", reply.status or "final")
        return self._last_results() or AgentResult(status, text, error=error)


def _as_paused(approval_id: str, calls: Sequence[sdk.PendingCall]) -> dict[str, Any]:
    """A result's `paused`. The run itself stays in the daemon."""
    return {"approval_id": approval_id, "pending": [call.model_dump() for call in calls]}


def _sent(made: CallResult) -> str:
    return render_result(made, DEFAULT_LIMITS.max_result_chars)


def _read_error(failure: sdk.CallFailure | None) -> ErrorInfo | None:
    return ErrorInfo(**failure.model_dump()) if failure else None


def _read_message(message: sdk.Message) -> Message:
    calls = tuple(map(read_call, message.tool_use or ()))
    call_id = message.tool_results[0].tool_use_id if message.tool_results else None
    return Message(cast("Any", message.role), message.content, calls=calls, call_id=call_id)
