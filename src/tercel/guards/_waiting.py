"""All of the guards' waiting: for an orbital, for `approve` and for `on_turn`.

The engine's steps are coroutines that await only what is here. Under `run_blocking` these block the
thread and never suspend, so one engine serves async callers and blocking ones. What a user's hook
raises is returned, so that it cannot be taken for a failure of the waiting itself.
"""

from __future__ import annotations

import copy
import inspect
import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from typing import Any, TypeVar

from tercel._runtime import call_either, drain, settle, submit, wait_for_any
from tercel.errors import TercelError
from tercel.guards._orbital import Orbital, OrbitalContext
from tercel.guards._results import TurnReport
from tercel.guards._settings import Approver, Listener
from tercel.messages import ToolCall
from tercel.tracing import Span

T = TypeVar("T")

_SLACK_SECONDS = 5

_log = logging.getLogger("tercel.guards")
_listening: set[object] = set()  # A loop holds its tasks only weakly.


class _Thread(threading.local):
    """Not a context variable, which the orbitals' own tasks would inherit."""

    blocks = False


_thread = _Thread()


def run_blocking(step: Coroutine[Any, Any, T]) -> T:
    """Take one of the engine's steps in this thread. Instant checks then need no event loop."""
    was_blocking, _thread.blocks = _thread.blocks, True
    try:
        result: T = drain(step.__await__())
        return result
    finally:
        _thread.blocks = was_blocking


async def awaited(work: Awaitable[T], seconds: float = math.inf) -> T:
    """The result of `work`, which is to end within `seconds` if its event loop runs."""
    if not _thread.blocks:
        return await work
    # An orbital's own timeout needs the loop, which a tool or an orbital may be blocking.
    if not settle(future := submit(work), seconds + _SLACK_SECONDS):
        raise TercelError(
            "the guards gave no verdict, because their event loop is blocked.",
            code="E_GUARD_TIMEOUT",
            hint="an async tool or orbital is blocking; write it as a plain function.",
        )
    return future.result()


async def consult(one: Orbital, ctx: OrbitalContext, span: Span) -> object:
    """What the orbital returns within its timeout, or its error."""
    if one._is_instant(ctx):  # A task and a timeout cost several times what a cheap check does.
        try:
            return await one.check(ctx)
        except Exception as error:
            return error
    if ctx.call:  # Arguments change only by a verdict, so what runs is what every orbital judged.
        ctx = replace(ctx, call=replace(ctx.call, arguments=copy.deepcopy(ctx.call.arguments)))
    return await awaited(_within_timeout(one, ctx, span), one.timeout or math.inf)


async def ask_approver(approve: Approver, call: ToolCall, reason: str) -> object:
    """What the atom's `approve` returns, or its error."""
    if not (_thread.blocks and threading.current_thread() is threading.main_thread()):
        return await awaited(_contained(lambda: call_either(approve, call, reason)))
    # It usually waits in `input()`. Ctrl-C reaches only the main thread, and any other would be
    # left waiting, to take the next line that is typed.
    try:
        answer = approve(call, reason)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return error
    return await awaited(_contained(lambda: answer)) if inspect.isawaitable(answer) else answer


async def notify(on_turn: Listener | None, report: TurnReport, error: BaseException | None) -> None:
    """Give `report` to `on_turn`. After an `error` it is awaited for a while, and then runs on."""
    try:
        rest = on_turn(report) if on_turn else None
    except Exception:
        _log.exception("on_turn raised")
        return
    if not inspect.isawaitable(rest):
        return
    seconds = 5.0 if isinstance(error, Exception) else 0.5  # Ctrl-C must be prompt.
    if error is None:
        await awaited(_listen(rest))
    elif _thread.blocks:  # `awaited` would cancel the listener along with its caller.
        wait_for_any([submit(_listen(rest))], seconds)
    else:
        import asyncio

        _listening.add(task := asyncio.ensure_future(_listen(rest)))
        task.add_done_callback(_listening.discard)
        await asyncio.wait([task], timeout=seconds)


async def _listen(rest: Awaitable[object]) -> None:
    if isinstance(outcome := await _contained(lambda: rest), BaseException):
        _log.error("on_turn raised", exc_info=outcome)


async def _within_timeout(one: Orbital, ctx: OrbitalContext, span: Span) -> object:
    import asyncio

    # `asyncio.timeout` would wait for an orbital that ignores its cancellation.
    started = time.monotonic()
    with span.current():
        task = asyncio.create_task(_contained(lambda: one.check(ctx)))
    try:
        await asyncio.wait([task], timeout=one.timeout)
        # One that blocked the loop is done by now, however long it took.
        if not task.done() or (one.timeout and time.monotonic() - started > one.timeout):
            return TimeoutError(f"no verdict within {one.timeout:g} s")
        return asyncio.CancelledError() if task.cancelled() else task.result()
    finally:
        task.cancel()


async def _contained(hook: Callable[[], Awaitable[object]]) -> object:
    """What a user's hook gives, or its error. Only Ctrl-C and our own cancellation get out."""
    import asyncio

    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    try:
        return await hook()
    except Exception as error:
        return error
    except BaseException as error:
        is_collected = asyncio.current_task(loop) is not task
        is_cancelled = isinstance(error, asyncio.CancelledError) and task and task.cancelling()
        if is_collected or is_cancelled or isinstance(error, KeyboardInterrupt):
            raise
        return error
