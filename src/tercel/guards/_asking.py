"""A plain `approve` function, called in the main thread while its step runs on a loop.

It usually waits for a person, as in `input()`. Ctrl-C reaches only the main thread. Any other would
be left waiting, and would take the next line that is typed.
"""

from __future__ import annotations

import inspect
import queue
import threading
from collections.abc import Awaitable
from concurrent import futures
from contextlib import suppress
from typing import Any, TypeVar

from tercel._runtime import SIGNAL_POLL_SECONDS, submit, wait
from tercel.guards._turn import Approver, TurnState
from tercel.messages import ToolCall

T = TypeVar("T")
_Question = tuple[ToolCall, str, futures.Future[tuple[Any, BaseException | None]]]


def take_asking(step: Awaitable[T], turn: TurnState, approve: Approver) -> T:
    """Block until `step`, which may ask `approve`, has a result."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or inspect.iscoroutinefunction(approve):
        return wait(step)
    questions: queue.SimpleQueue[_Question | None] = queue.SimpleQueue()

    async def relay(call: ToolCall, reason: str) -> Any:
        import asyncio

        answer: futures.Future[tuple[Any, BaseException | None]] = futures.Future()
        answer.set_running_or_notify_cancel()
        questions.put((call, reason, answer))
        value, error = await asyncio.wrap_future(answer)
        if error:
            raise error
        return await value if inspect.isawaitable(value) else value

    turn._approve = relay
    future = submit(step)
    try:
        future.add_done_callback(lambda _: questions.put(None))
        while question := _next(questions):
            call, reason, answer = question
            answer.set_result(_outcome(approve, call, reason))
        return future.result()
    finally:
        future.cancel()
        turn._approve = None


def _next(questions: queue.SimpleQueue[_Question | None]) -> _Question | None:
    while True:  # On Windows, Ctrl-C does not end a wait that has no timeout.
        with suppress(queue.Empty):
            return questions.get(timeout=SIGNAL_POLL_SECONDS)


def _outcome(approve: Approver, call: ToolCall, reason: str) -> tuple[Any, BaseException | None]:
    """A failure travels as a value, since a future cannot hold every kind."""
    try:
        return approve(call, reason), None
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return None, error
