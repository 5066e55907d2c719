"""A turn in a stored session: its idempotency key, its wait for the hold, and what it stores."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace

from tercel._runtime import settle
from tercel.agent import AgentResult, read_paused
from tercel.daemon._daemon import Daemon, new_session_id
from tercel.daemon._http import RETRY_SOON, ApiError, Data, as_api_error
from tercel.daemon._jobs import Job
from tercel.daemon.turns._transcript import SessionWindow, to_stored
from tercel.daemon.turns._turn import (
    KEPT,
    StepsOf,
    Turn,
    TurnOptions,
    call_record,
    is_supervised,
    options_for,
)
from tercel.errors import StorageError
from tercel.guards import ClientEngine
from tercel.messages import Message, as_messages
from tercel.storage import Hold, HoldLostError, Key, KeyTakenError, Pause, TurnRecord
from tercel.wire.hawk import SCOPE_KEY, SESSION_HEADER, ChatRequest

STORE_SECONDS = 10.0
"""How long a turn waits for a database that fails."""

_POLL_SECONDS = 0.05
_RETRY_SECONDS = 0.25
_MAX_NAME_CHARS = 60
_NOT_RUN = ("E_BLOCKED", "E_NOT_RUN")
_ENDINGS = {"cancelled": "Stopped.", "interrupted": "The turn did not finish."}
_INTERRUPTED = ApiError(409, "interrupted", "the daemon stopped during the turn.")


@dataclass
class SessionRequest:
    """A request for a session's next turn. Its methods return the reply, once that is stored."""

    daemon: Daemon
    job: Job
    key: Key | None
    _first_session: str | None = None  # Of an unfinished request with the same key.

    def repeat(self) -> Data | None:
        """Answer a request whose key has been used; `None` if it is to be taken as a new one."""
        if not (self.key and (earlier := self.daemon.turns.recall(self.key))):
            return None
        if earlier.state == "other":
            message = "this Idempotency-Key was used for a different request."
            raise ApiError(422, "idempotency_mismatch", message, "make a new key for each request.")
        self.job.headers[SESSION_HEADER] = earlier.session_id
        message = "the first request with this Idempotency-Key is still running."
        running = ApiError(409, "idempotency_in_progress", message, headers=RETRY_SOON)
        if earlier.state == "running":
            raise running
        if earlier.state == "unfinished":
            self._first_session = earlier.session_id
            pause = self.daemon.sessions.find_pause("retry", [self.key.digest])
            return pause and self.resume(pause, lambda run: run.resume({}), running)
        if earlier.reply is None:
            raise ApiError(
                409,
                "idempotency_incomplete",
                "the first request with this Idempotency-Key left no reply.",
                "its session's messages show which calls ran, and /v1/approvals asks about one "
                "that may have. Check them before you send it again with a new key.",
            )
        if "response" not in earlier.reply:  # A reply, too, has an "error".
            raise ApiError(**earlier.reply["error"])
        self.job.accept()
        return earlier.reply

    def begin(self, request: ChatRequest, given: Sequence[Message]) -> Data:
        """Take the turn that starts with the request's prompt."""

        def take(turn: _StoredTurn) -> None:
            turn.read_history(turn.hold.session.message_count)
            turn.closing = turn.window.close_calls()
            turn.labels = request.model_dump(include={"cwd", "agent"})
            turn.begin(request.prompt, given)

        return self._in_session(request.session_id, options_for(self.daemon.agent, request), take)

    def resume(
        self, pause: Pause, steps_of: StepsOf, gone: ApiError, request: ChatRequest | None = None
    ) -> Data:
        """Go on from `pause`, which `request` may amend. Raises `gone` if another has ended it."""
        state, request = pause.state, request or ChatRequest()
        options = options_for(self.daemon.agent, _continued(state["request"], request))
        options.unchecked_instructions = request.system_prompt
        progress, saved = read_paused(state["run"], options.engine.tools)

        def take(turn: _StoredTurn) -> None:
            if not turn.hold.pause or turn.hold.pause[:4] != pause[:4]:
                raise gone
            turn.read_history(state.get("history", 0))
            # Clients send their `messages` again, but the pause has its own, which were checked.
            progress.messages[:0] = [*as_messages(state.get("given", ())), *turn.window.history]
            turn.is_new = False
            turn.replied = state["replied"] if pause.kind == "retry" else len(progress.calls)
            turn.resume(progress, saved, steps_of)

        return self._in_session(pause.session_id, options, take)

    def _in_session(
        self, session_id: str | None, options: TurnOptions, take: Callable[[_StoredTurn], None]
    ) -> Data:
        """Run `take` once the session, or with `None` a new one, is this request's alone."""
        daemon, job, known = self.daemon, self.job, session_id or self._first_session
        if known:
            job.headers[SESSION_HEADER] = daemon.session(known).id
        name = known or new_session_id()
        with suppress(KeyTakenError), daemon.jobs.queue_of(name).turn(job.accept):
            while not (hold := daemon.turns.begin(name, job.cancel, key=self.key, new=not known)):
                daemon.session(name)  # Unless it is gone, another daemon has it.
                job.accept()
                settle(Future(), _POLL_SECONDS)
            job.headers[SESSION_HEADER] = name
            job.accept()
            try:
                take(turn := _StoredTurn(daemon, job, options, hold))
                return turn.finish()
            except BaseException:
                if not hold.must_be_kept:
                    daemon.turns.release(hold)
                    if not (known or job.streams):
                        job.headers = {}  # They name a session that has nothing in it.
                raise
            finally:
                daemon.turns.abandon(hold)
        return self.repeat() or self._in_session(session_id, options, take)


class _StoredTurn(Turn):
    """A turn that is stored as it goes, so that the history has each side effect before it starts.

    If the daemon dies, a repeat of the request starts anew if none had started, and otherwise goes
    on from the last one. Only a person can have one that may have run run again.

    Attributes:
        labels: what the request sets in the session's `about`.
        closing: results for the calls that an earlier turn left open.
        replied: how many of the turn's calls earlier replies have had.
    """

    def __init__(self, daemon: Daemon, job: Job, options: TurnOptions, hold: Hold) -> None:
        if is_supervised(hold.session.about.get("autonomy")):
            tools = options.engine.tools
            options.engine = ClientEngine(daemon.agent.engine, tools, supervised=True)
            options.kept["autonomy"] = "supervised"
        super().__init__(daemon, job, options, hold.session)
        self.hold, self.is_new, self.replied = hold, True, 0
        self.labels: Data = {}
        self.closing: Sequence[Message] = ()
        self._checkpoint: TurnRecord | None = None  # The turn as of its latest side effect.
        self._refusal: StorageError | None = None  # Why it could not be saved, and so ended.
        self._failing_since: float | None = None

    def read_history(self, end: int) -> None:
        whole = self.options.engine.needs_whole_history
        self.window = SessionWindow.read(self.daemon, self.hold.session, end, whole=whole)

    def finish(self) -> Data:
        """Store the turn, and only then give its reply or raise its failure."""
        failure, has_acted = self.failure, not self.is_new or bool(self.reply["calls"])
        is_stopped = failure is not None and failure.info.code == "cancelled"
        if failure and (self._refusal or (is_stopped and self.job.is_cut_off)):
            # Nobody wanted it to end, so it is left as a crash would leave it, to go on from.
            if self._checkpoint:
                self._commit(self._checkpoint)
                raise _not_stored(self._refusal) if self._refusal else failure
            if self._refusal or not self.is_new:
                raise failure
            has_acted = False
        if failure and self.is_new and len(self.messages) < (1 if is_stopped else 2):
            raise failure  # It came to nothing, and is undone.
        record, session = self._record(may_have_acted=has_acted), self.hold.session
        if failure:
            info = failure.info
            error = {"status": failure.status, "code": info.code, "message": info.message}
            for_repeats = None if is_stopped else {"error": error | {"hint": info.hint}}
            self._commit(replace(record, reply=for_repeats))
            raise failure
        reply = {
            "session_id": session.id,
            **self.reply,
            **_approval_of(record.pause),
            # With those that a request which died had made.
            "calls": [call_record(call) for call in self._progress.calls[self.replied :]],
            "position": session.message_count + len(self.closing),
        }
        self._commit(replace(record, reply=reply))
        return reply

    def _save(self, checkpoint: Data | None = None) -> None:
        """Store the turn as it would stand if the daemon died now."""
        progress = self.run.progress
        if checkpoint:
            progress, _ = read_paused(checkpoint, self.options.engine.tools, progress.history)
        self._account(AgentResult("error", paused=checkpoint), progress, _INTERRUPTED)
        record = self._record(may_have_acted=bool(checkpoint))
        # A call that has ended is on record as one that may have run, so its result can wait.
        can_wait = checkpoint and not checkpoint["pending"]
        try:
            self._write(self.daemon.turns.save, record, 0 if can_wait else STORE_SECONDS)
        except StorageError as error:
            if not can_wait:
                self._refusal = error
                raise
        self._checkpoint = record if checkpoint else None

    def _commit(self, record: TurnRecord) -> None:
        """If the database fails, a turn that has had effects is kept for later."""
        try:
            self._write(self.daemon.turns.commit, record, STORE_SECONDS)
        except StorageError as error:
            if not record.may_have_acted:
                raise
            self.daemon.turns.commit_later(self.hold, record)
            raise _not_stored(error) from None

    def _write(
        self, write: Callable[[Hold, TurnRecord], None], record: TurnRecord, wait_seconds: float
    ) -> None:
        """Outwait a short fault of the database, unless the turn is cancelled meanwhile."""
        while True:
            try:
                write(self.hold, record)
                self._failing_since = None
                return
            except HoldLostError:
                message = "the session was deleted or taken over, so the turn was not stored."
                raise ApiError(409, "session_lost", message) from None
            except StorageError as fault:
                self._failing_since = self._failing_since or time.monotonic()
                if time.monotonic() - self._failing_since >= wait_seconds:
                    raise
                try:
                    settle(Future(), _RETRY_SECONDS)
                except asyncio.CancelledError:
                    raise fault from None

    def _record(self, *, may_have_acted: bool) -> TurnRecord:
        daemon, engine, progress = self.daemon, self.options.engine, self._progress
        reply, earlier = self.reply, self.run.progress.history
        given = earlier[: len(earlier) - len(self.window.history)]
        # A later request may lack an untrusted tool, or its mark. A result that came in `messages`
        # is not even stored, though the reply that it shaped is. So the session remembers them.
        marks = engine.marks_after(self.run.turn.state, progress.messages, self._marks)
        about, pause = self.labels | marks._asdict(), self._pause(given)
        if not self.failure:  # One that failed may have given up the history for nothing.
            about |= {"model": daemon.model, "trimmed": 0 if given else reply["trimmed"]}
        return TurnRecord(
            messages=self._stored_messages(pause),
            about=about,
            name=_session_name(self.messages, engine.atom.blocked_placeholder),
            scope=self._context.get(SCOPE_KEY, daemon.memory.scope),
            model=daemon.model,
            is_new=self.is_new,
            tokens_in=reply["tokens_in"],
            tokens_out=reply["tokens_out"],
            tool_calls=sum(progress.errors.get(c["id"]) not in _NOT_RUN for c in reply["calls"]),
            pause=pause,
            may_have_acted=may_have_acted,
        )

    def _pause(self, given: Sequence[Message]) -> Pause | None:
        if self._paused is None:
            return None
        session, key, now = self.hold.session.id, self.hold.key, time.time()
        state = {
            "run": self._paused,
            "request": self.options.kept | {"system_prompt": self.options.steering.instructions},
            "given": [message.to_dict() for message in given],
            "history": self.window.end,
            "replied": self.replied,
        }
        if calls := self.reply["tool_calls"]:
            # Clients send the results without the session, so a call's id is what finds it.
            return Pause(calls[0]["id"], session, "client", now, calls, state)
        if calls := self._paused["pending"]:
            name = f"approval-{secrets.token_hex(16)}"
            return Pause(name, session, "approval", now, calls, state)
        return Pause(key.digest, session, "retry", now, [], state) if key else None

    def _stored_messages(self, pause: Pause | None) -> list[Data]:
        reply, max_chars = self.reply, self.daemon.limits.max_result_chars
        outcome = {name: reply[name] for name in ("status", "calls", "confidence", "guards")}
        failed = {call["id"] for call in reply["calls"] if call["error"]}
        failed |= {message.call_id for message in self.closing}
        stored = [to_stored(message, failed) for message in [*self.closing, *self.messages]]
        if reply["tool_calls"]:
            last = next(data for data in reversed(stored) if data["role"] == "assistant")
        elif stored and stored[-1]["role"] == "assistant":
            last = stored[-1]
        else:
            text = reply["response"]
            if self.failure:  # Its message may quote a draft that no output orbital saw.
                code = self.failure.info.code
                text = _ENDINGS.get(code, f"The turn failed: {code}.")
                outcome["status"] = code if code in _ENDINGS else "error"
            if len(text) > max_chars:
                outcome["content"] = text
            stored.append(last := {"role": "assistant", "content": text[:max_chars], "note": True})
        if self.failure and [one.role for one in self.messages] == ["user"]:
            stored[-2]["dropped"] = True
        last["outcome"] = outcome | _approval_of(pause)
        return stored


def _continued(kept: Data, request: ChatRequest) -> ChatRequest:
    """A paused turn's request, as `request` amends it. It can drop no tool, and no supervision."""
    first = ChatRequest.model_validate(kept)
    tools = {tool.name: tool for tool in [*(first.tools or ()), *(request.tools or ())]}
    amended = kept | request.model_dump(include=KEPT) | {"tools": list(tools.values())}
    if is_supervised(first.autonomy):
        amended["autonomy"] = first.autonomy
    return ChatRequest.model_validate(amended)


def _approval_of(pause: Pause | None) -> Data:
    return {"approval_id": pause.id} if pause and pause.kind == "approval" else {}


def _session_name(messages: Sequence[Message], removed: str) -> str:
    """The start of the prompt, if the input orbitals let it through, as they left it."""
    prompts = [one.content for one in messages if one.role == "user" and one.content != removed]
    text = " ".join("".join(prompts).split())
    return text if len(text) <= _MAX_NAME_CHARS else f"{text[: _MAX_NAME_CHARS - 1].rstrip()}…"


def _not_stored(error: StorageError) -> ApiError:
    # Not a 503, which clients repeat by themselves, and so would make the turn's calls again.
    message = f"the turn made calls, and then {as_api_error(error).info.message}"
    hint = "repeat it only with the same Idempotency-Key. The daemon stores it as soon as it can."
    return ApiError(507, "turn_not_stored", message, hint)
