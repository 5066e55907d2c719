"""A turn in a stored session: its idempotency key, its wait for the hold, and what it stores."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial

from tercel._runtime import settle
from tercel.agent import Run, Steps, read_paused
from tercel.daemon._daemon import Daemon
from tercel.daemon._http import RETRY_SOON, ApiError, Data, as_api_error
from tercel.daemon._jobs import Job
from tercel.daemon.turns._options import TurnOptions, continued, is_supervised, options_for
from tercel.daemon.turns._run_turn import (
    NewTurn,
    ResumedTurn,
    TurnResult,
    call_record,
    context_of,
    run_turn,
)
from tercel.daemon.turns._transcript import SessionWindow, to_stored
from tercel.errors import StorageError
from tercel.messages import Message, as_messages
from tercel.storage import Hold, HoldLostError, Key, KeyTakenError, Pause, TurnRecord
from tercel.wire.hawk import SCOPE_KEY, SESSION_HEADER, ChatRequest

STORE_SECONDS = 10.0
"""How long a turn waits for a database that fails."""

_POLL_SECONDS = 0.05
_RETRY_SECONDS = 0.25
_MAX_NAME_CHARS = 60
_ENDINGS = {"cancelled": "Stopped.", "interrupted": "The turn did not finish."}


def new_session_id() -> str:
    return f"daemon-{secrets.token_hex(16)}"


def no_session() -> ApiError:
    hint = "leave session_id out to start one."
    return ApiError(404, "session_not_found", "there is no such session.", hint)


def _in_progress() -> ApiError:
    message = "the first request with this Idempotency-Key is still running."
    return ApiError(409, "idempotency_in_progress", message, headers=RETRY_SOON)


def _not_stored(error: StorageError) -> ApiError:
    # Not a 503, which clients repeat by themselves, and so would make the turn's calls again.
    return ApiError(
        507,
        "turn_not_stored",
        f"the turn made calls, and then {as_api_error(error).info.message}",
        "repeat it only with the same Idempotency-Key. The daemon stores it as soon as it can.",
    )


@dataclass(frozen=True)
class _Setting:
    """Where a request's part of a turn starts.

    Attributes:
        labels: what the request sets in the session's `about`.
        closing: results for the calls that an earlier turn left open.
        replied: how many of the turn's calls earlier replies have had.
        untold: the records of those after them, which a request that died had made.
    """

    hold: Hold
    window: SessionWindow
    labels: Data = field(default_factory=dict)
    closing: Sequence[Message] = ()
    replied: int = 0
    untold: Sequence[Data] = ()


class SessionTurn:
    """One request's turn.

    The turn is stored as it goes, so that the history has each side effect before it starts. If the
    daemon dies, a repeat of the request starts anew if none had started, and otherwise goes on from
    the last one. Only a person can have one that may have run run again.
    """

    def __init__(self, daemon: Daemon, job: Job, key: Key | None) -> None:
        self.daemon = daemon
        self.job = job
        self._key = key
        self._first_session: str | None = None  # Of an unfinished request with the same key.
        self._checkpoint: TurnRecord | None = None  # The turn as of its latest side effect.
        self._refusal: StorageError | None = None  # Why it could not be saved, and so ended.
        self._must_be_kept = False
        self._failing_since: float | None = None

    def repeat(self) -> Data | None:
        """Answer a request whose key has been used; `None` if it is to be taken as a new one."""
        if not (self._key and (earlier := self.daemon.turns.recall(self._key))):
            return None
        if earlier.state == "other":
            message = "this Idempotency-Key was used for a different request."
            raise ApiError(422, "idempotency_mismatch", message, "make a new key for each request.")
        self.job.headers[SESSION_HEADER] = earlier.session_id
        if earlier.state == "running":
            raise _in_progress()
        if earlier.state == "unfinished":
            self._first_session = earlier.session_id
            pause = self.daemon.sessions.find_pause("retry", [self._key.digest])
            return pause and self.resume(pause, lambda run: run.resume({}), _in_progress())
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
        asked = options_for(self.daemon.agent, request)
        start = NewTurn(prompt=request.prompt, instructions=request.system_prompt, given=given)

        def take_turn(hold: Hold) -> Data:
            options = self._options(hold, request, asked)
            window = self._window(hold, options, hold.session.message_count)
            closing = window.close_calls()
            labels = request.model_dump(include={"cwd", "agent"})
            return self._run(_Setting(hold, window, labels, closing), options, start)

        return self._in_session(request.session_id, take_turn)

    def resume(
        self,
        pause: Pause,
        steps_of: Callable[[Run], Steps],
        gone: ApiError,
        request: ChatRequest | None = None,
    ) -> Data:
        """Go on from `pause`, which `request` may amend. Raises `gone` if another has ended it."""
        state, request = pause.state, request or ChatRequest()
        amended = continued(state["request"], request)
        asked = options_for(self.daemon.agent, amended)
        progress, saved = read_paused(state["run"], asked.engine.tools)
        # Clients send their `messages` again, but the pause has its own, which were checked.
        given = as_messages(state.get("given", ()))
        start = ResumedTurn(
            progress=progress, saved=saved, steps_of=steps_of, instructions=request.system_prompt
        )

        def take_turn(hold: Hold) -> Data:
            if not hold.pause or hold.pause[:4] != pause[:4]:
                raise gone
            options = self._options(hold, amended, asked)
            window = self._window(hold, options, state.get("history", 0))
            progress.messages[:0] = [*given, *window.history]
            replied = state["replied"] if pause.kind == "retry" else len(progress.calls)
            untold = [call_record(call) for call in progress.calls[replied:]]
            return self._run(_Setting(hold, window, replied=replied, untold=untold), options, start)

        return self._in_session(pause.session_id, take_turn)

    def _options(self, hold: Hold, request: ChatRequest, asked: TurnOptions) -> TurnOptions:
        if not is_supervised(hold.session.about.get("autonomy")):
            return asked
        return options_for(self.daemon.agent, request.model_copy(update={"autonomy": "supervised"}))

    def _window(self, hold: Hold, options: TurnOptions, end: int) -> SessionWindow:
        whole = options.engine.needs_whole_history
        return SessionWindow.read(self.daemon, hold.session, end, whole=whole)

    def _in_session(self, session_id: str | None, take_turn: Callable[[Hold], Data]) -> Data:
        """Run `take_turn` once the session, or with `None` a new one, is this request's alone."""
        queues, known = self.daemon.session_queues, session_id or self._first_session
        if known and known not in queues and not self.daemon.sessions.get(known):
            raise no_session()
        if known:
            self.job.headers[SESSION_HEADER] = known
        name = known or new_session_id()
        with suppress(KeyTakenError), queues.turn(name, self.job.accept):
            hold = self._wait_for_hold(name, new=not known)
            self.job.headers[SESSION_HEADER] = name
            self.job.accept()
            try:
                return take_turn(hold)
            except BaseException:
                if not (self._must_be_kept or hold.has_acted):
                    self.daemon.turns.release(hold)
                    if not (known or self.job.streams):
                        self.job.headers = {}  # They name a session that has nothing in it.
                raise
            finally:
                self.daemon.turns.abandon(hold)
        return self.repeat() or self._in_session(session_id, take_turn)

    def _wait_for_hold(self, session_id: str, *, new: bool) -> Hold:
        begin = partial(self.daemon.turns.begin, session_id, self.job.cancel, key=self._key)
        while (hold := begin(new=new)) is None:  # Another daemon has it.
            if self.daemon.sessions.get(session_id) is None:
                raise no_session()
            self.job.accept()
            settle(Future(), _POLL_SECONDS)
        return hold

    def _run(self, setting: _Setting, options: TurnOptions, start: NewTurn | ResumedTurn) -> Data:
        """Run the turn and store it, and only then give its reply or raise its failure."""
        hold, is_new = setting.hold, isinstance(start, NewTurn)
        result = run_turn(
            self.daemon,
            self.job,
            options,
            start,
            session=hold.session,
            window=setting.window,
            save=partial(self._save, setting, is_new),
        )
        failure, has_acted = result.failure, not is_new or bool(result.reply["calls"])
        is_stopped = failure is not None and failure.info.code == "cancelled"
        if failure and (self._refusal or (is_stopped and self.job.is_cut_off)):
            # Nobody wanted it to end, so it is left as a crash would leave it, to go on from.
            if self._checkpoint:
                self._commit(hold, self._checkpoint)
                raise _not_stored(self._refusal) if self._refusal else failure
            if self._refusal or not is_new:
                raise failure
            has_acted = False
        if failure and is_new and len(result.messages) < (1 if is_stopped else 2):
            raise failure  # It came to nothing, and is undone.
        record = self._record(setting, result, is_new, may_have_acted=has_acted)
        reply = {"session_id": hold.session.id, **result.reply}
        reply["position"] = hold.session.message_count + len(setting.closing)
        reply["calls"] = [*setting.untold, *reply["calls"]]
        if record.pause and record.pause.kind == "approval":
            reply["approval_id"] = record.pause.id
        self._commit(hold, replace(record, reply=_for_repeats(failure) if failure else reply))
        if failure:
            raise failure
        return reply

    def _save(self, setting: _Setting, is_new: bool, so_far: TurnResult) -> None:
        record = self._record(setting, so_far, is_new, may_have_acted=bool(so_far.paused))
        # A call that has ended is on record as one that may have run, so its result can wait.
        can_wait = so_far.paused and not so_far.paused["pending"]
        try:
            self._store(self.daemon.turns.save, setting.hold, record, is_patient=not can_wait)
        except StorageError as error:
            if not can_wait:
                self._refusal = error
                raise
        self._checkpoint = record if so_far.paused else None

    def _commit(self, hold: Hold, record: TurnRecord) -> None:
        """If the database fails, a turn that has had effects is kept for later."""
        self._must_be_kept = record.may_have_acted
        try:
            self._store(self.daemon.turns.commit, hold, record)
        except StorageError as error:
            if not record.may_have_acted:
                raise
            self.daemon.turns.commit_later(hold, record)
            raise _not_stored(error) from None
        self._must_be_kept = True

    def _store(
        self,
        write: Callable[[Hold, TurnRecord], None],
        hold: Hold,
        record: TurnRecord,
        *,
        is_patient: bool = True,
    ) -> None:
        """Outwait a short fault of the database, unless the turn is cancelled meanwhile."""
        while True:
            try:
                write(hold, record)
            except HoldLostError:
                message = "the session was deleted or taken over, so the turn was not stored."
                raise ApiError(409, "session_lost", message) from None
            except StorageError as fault:
                self._failing_since = self._failing_since or time.monotonic()
                if not is_patient or time.monotonic() - self._failing_since >= STORE_SECONDS:
                    raise
                try:
                    settle(Future(), _RETRY_SECONDS)
                except asyncio.CancelledError:
                    raise fault from None
            else:
                self._failing_since = None
                return

    def _record(
        self, setting: _Setting, result: TurnResult, is_new: bool, *, may_have_acted: bool
    ) -> TurnRecord:
        daemon, about = self.daemon, setting.hold.session.about
        pause, changes = self._pause(setting, result), setting.labels | result.marks
        if not result.failure:  # One that failed may have given up the history for nothing.
            trimmed = 0 if result.given else result.reply["trimmed"]
            changes |= {"model": daemon.model, "trimmed": trimmed}
        return TurnRecord(
            messages=_stored(setting.closing, result, pause, daemon.limits.max_result_chars),
            about=changes,
            name=_name(result.messages, daemon.agent.engine.atom.blocked_placeholder),
            scope=context_of(daemon, about).get(SCOPE_KEY, daemon.memory.scope),
            model=daemon.model,
            is_new=is_new,
            tokens_in=result.reply["tokens_in"],
            tokens_out=result.reply["tokens_out"],
            tool_calls=result.calls_run,
            pause=pause,
            may_have_acted=may_have_acted,
        )

    def _pause(self, setting: _Setting, result: TurnResult) -> Pause | None:
        if result.paused is None:
            return None
        session, now = setting.hold.session.id, time.time()
        state = {
            "run": result.paused,
            "request": result.kept,
            "given": [message.to_dict() for message in result.given],
            "history": setting.window.end,
            "replied": setting.replied,
        }
        if calls := result.reply["tool_calls"]:
            # Clients send the results without the session, so a call's id is what finds it.
            return Pause(calls[0]["id"], session, "client", now, calls, state)
        if calls := result.paused["pending"]:
            name = f"approval-{secrets.token_hex(16)}"
            return Pause(name, session, "approval", now, calls, state)
        return Pause(self._key.digest, session, "retry", now, [], state) if self._key else None


def _name(messages: Sequence[Message], removed: str) -> str:
    """The start of the prompt, if the input orbitals let it through, as they left it."""
    prompts = [one.content for one in messages if one.role == "user" and one.content != removed]
    text = " ".join("".join(prompts).split())
    return text if len(text) <= _MAX_NAME_CHARS else f"{text[: _MAX_NAME_CHARS - 1].rstrip()}…"


def _stored(
    closing: Sequence[Message], result: TurnResult, pause: Pause | None, max_chars: int
) -> list[Data]:
    reply = result.reply
    outcome = {name: reply[name] for name in ("status", "calls", "confidence", "guards")}
    if pause and pause.kind == "approval":
        outcome["approval_id"] = pause.id
    failed = {call["id"] for call in reply["calls"] if call["error"]}
    failed |= {message.call_id for message in closing}
    stored = [to_stored(message, failed) for message in [*closing, *result.messages]]
    if reply["tool_calls"]:
        last = next(data for data in reversed(stored) if data["role"] == "assistant")
    elif stored and stored[-1]["role"] == "assistant":
        last = stored[-1]
    else:
        text = reply["response"]
        if result.failure:  # Its message may quote a draft that no output orbital saw.
            code = result.failure.info.code
            text = _ENDINGS.get(code, f"The turn failed: {code}.")
            outcome["status"] = code if code in _ENDINGS else "error"
        if len(text) > max_chars:
            outcome["content"] = text
        stored.append(last := {"role": "assistant", "content": text[:max_chars], "note": True})
    if result.failure and [one.role for one in result.messages] == ["user"]:
        stored[-2]["dropped"] = True
    last["outcome"] = outcome
    return stored


def _for_repeats(failure: ApiError) -> Data | None:
    if failure.info.code == "cancelled":
        return None
    info = {name: value for name, value in asdict(failure.info).items() if name != "cause"}
    return {"error": {"status": failure.status, **info}}
