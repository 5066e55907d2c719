"""A turn in a stored session: its idempotency key, its wait for the hold, and what it stores."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict

from tercel._runtime import settle
from tercel.daemon._daemon import Daemon
from tercel.daemon._http import RETRY_SOON, ApiError, Data, as_api_error
from tercel.daemon._jobs import Job
from tercel.daemon.turns._run_turn import TurnResult, outcome_of
from tercel.daemon.turns._transcript import to_stored
from tercel.errors import StorageError
from tercel.messages import Message
from tercel.storage import Hold, HoldLostError, Key, KeyTakenError, Pause, TurnRecord
from tercel.wire.hawk import SESSION_HEADER

STORE_SECONDS = 10.0
"""How long a finished turn's client is kept waiting for a database that fails."""

_POLL_SECONDS = 0.05
_RETRY_SECONDS = 0.25
_MAX_NAME_CHARS = 60


def new_session_id() -> str:
    return f"daemon-{secrets.token_hex(16)}"


def _no_session() -> ApiError:
    hint = "leave session_id out to start one."
    return ApiError(404, "session_not_found", "there is no such session.", hint)


class SessionTurn:
    def __init__(self, daemon: Daemon, job: Job, key: Key | None) -> None:
        self.daemon = daemon
        self.job = job
        self._key = key
        self._has_acted = False

    def repeat(self) -> Data | None:
        """Answer as the first request with this key was answered; `None` if this is the first."""
        if not (earlier := self._key and self.daemon.turns.recall(self._key)):
            return None
        if earlier.state == "other":
            message = "this Idempotency-Key was used for a different request."
            raise ApiError(422, "idempotency_mismatch", message, "make a new key for each request.")
        self.job.headers[SESSION_HEADER] = earlier.session_id
        if earlier.state == "running":
            message = "the first request with this Idempotency-Key is still running."
            raise ApiError(409, "idempotency_in_progress", message, headers=RETRY_SOON)
        if earlier.reply is None:
            raise ApiError(
                409,
                "idempotency_incomplete",
                "the first request with this Idempotency-Key left no reply.",
                "its tools may have run; check before you send it again with a new key.",
            )
        if "response" not in earlier.reply:  # A reply, too, has an "error".
            raise ApiError(**earlier.reply["error"])
        self.job.accept()
        return earlier.reply

    def in_session(self, session_id: str | None, take_turn: Callable[[Hold], Data]) -> Data:
        """Run `take_turn` once the session, or with `None` a new one, is this request's alone."""
        queues = self.daemon.session_queues
        if session_id and session_id not in queues and not self.daemon.sessions.get(session_id):
            raise _no_session()
        if session_id:
            self.job.headers[SESSION_HEADER] = session_id
        name = session_id or new_session_id()
        with queues.turn(name, self.job.accept):
            hold = None
            while hold is None:
                try:
                    hold = self._try_to_hold(name, new=not session_id)
                except KeyTakenError:
                    if reply := self.repeat():
                        return reply
            self.job.headers[SESSION_HEADER] = name
            self.job.accept()
            try:
                return take_turn(hold)
            except HoldLostError:
                message = "the session was deleted or taken over, so the turn was not stored."
                raise ApiError(409, "session_lost", message) from None
            except BaseException:
                if not self._has_acted:
                    self.daemon.turns.release(hold)
                    if not (session_id or self.job.streams):
                        self.job.headers = {}  # They name a session that has nothing in it.
                raise
            finally:
                self.daemon.turns.abandon(hold)

    def consume(self, hold: Hold, pause: Pause) -> bool:
        """End `pause` for good. What was answered is then carried out, even if the client goes."""
        self.job.shield()
        self._has_acted = self.daemon.turns.consume(hold, pause)
        return self._has_acted

    def finish(
        self,
        hold: Hold,
        result: TurnResult,
        about: Data,
        *,
        closing: Sequence[Message] = (),
    ) -> Data:
        """Store the turn, and only then give its reply or raise its failure.

        Args:
            closing: results for the calls that an earlier turn left open.
        """
        failure, is_new = result.failure, not self._has_acted
        if failure and is_new and len(result.messages) < 2:
            raise failure  # It came to nothing, and must not spoil the next turn.
        reply = {"session_id": hold.session.id, **result.reply}
        pause = _pause(hold, result)
        if pause and pause.kind == "approval":
            reply["approval_id"] = pause.id
        record = TurnRecord(
            messages=_stored(closing, result, reply),
            about=about
            | result.marks
            | {"model": self.daemon.model, "name": self._name(about, result)},
            model=self.daemon.model,
            is_new=is_new,
            tokens_in=reply["tokens_in"],
            tokens_out=reply["tokens_out"],
            tool_calls=sum(len(message.calls) for message in result.messages),
            pause=pause,
            reply=_for_repeats(failure) if failure else reply,
        )
        self._has_acted |= bool(reply["calls"])
        self._store(hold, record)
        self._has_acted = True
        if failure:
            raise failure
        return reply

    def _store(self, hold: Hold, record: TurnRecord) -> None:
        """Outwait a short fault. Past that, a turn that has had effects is kept for later."""
        deadline = time.monotonic() + STORE_SECONDS
        with suppress(asyncio.CancelledError):
            while True:
                try:
                    self.daemon.turns.commit(hold, record)
                    return
                except StorageError as error:
                    fault = error
                if time.monotonic() >= deadline:
                    break
                settle(Future(), _RETRY_SECONDS)
        if not self._has_acted:
            raise fault
        self.daemon.turns.commit_later(hold, record)
        # Not a 503, which clients repeat by themselves, and so would make its calls again.
        raise ApiError(
            507,
            "turn_not_stored",
            f"the turn was taken, but {as_api_error(fault).info.message}",
            "its calls were made, so repeat it only with the same Idempotency-Key. The daemon "
            "stores it as soon as it can.",
        )

    def _try_to_hold(self, session_id: str, *, new: bool) -> Hold | None:
        hold = self.daemon.turns.begin(session_id, self.job.cancel, key=self._key, new=new)
        if hold is None:  # Another daemon has it.
            if self.daemon.sessions.get(session_id) is None:
                raise _no_session()
            self.job.accept()
            settle(Future(), _POLL_SECONDS)
        return hold

    def _name(self, about: Data, result: TurnResult) -> str:
        """The start of the first prompt that the input orbitals let through, as they left it."""
        removed = self.daemon.agent.engine.atom.blocked_placeholder
        prompts = [m.content for m in result.messages if m.role == "user" and m.content != removed]
        return about.get("name") or " ".join("".join(prompts).split())[:_MAX_NAME_CHARS]


def _pause(hold: Hold, result: TurnResult) -> Pause | None:
    if result.paused is None:
        return None
    session, now = hold.session.id, time.time()
    state = {"run": result.paused, "request": result.kept, "trimmed": result.reply["trimmed"]}
    if calls := result.reply["tool_calls"]:
        # Clients send the results without the session, so a call's id is what finds it.
        return Pause(calls[0]["id"], session, "client", now, calls, state)
    name = f"approval-{secrets.token_hex(16)}"
    return Pause(name, session, "approval", now, result.paused["pending"], state)


def _stored(closing: Sequence[Message], result: TurnResult, reply: Data) -> list[Data]:
    failed = {call["id"] for call in reply["calls"] if call["error"]}
    failed |= {message.call_id for message in closing}
    stored = [to_stored(message, failed) for message in [*closing, *result.messages]]
    if reply["tool_calls"]:
        last = next(data for data in reversed(stored) if data["role"] == "assistant")
    elif stored and stored[-1]["role"] == "assistant":
        last = stored[-1]
    else:
        # A fault's message may quote a draft that no output orbital saw.
        text = f"The turn failed: {result.failure.info.code}." if result.failure else None
        stored.append(
            last := {"role": "assistant", "content": text or reply["response"], "note": True}
        )
    last["outcome"] = outcome_of(reply)
    return stored


def _for_repeats(failure: ApiError) -> Data | None:
    if failure.info.code == "cancelled":
        return None
    info = {name: value for name, value in asdict(failure.info).items() if name != "cause"}
    return {"error": {"status": failure.status, **info}}
