"""The side effects that are under way in this process.

A tool with side effects runs on after its timeout, and a sync one after a Ctrl-C too. Two things
wait for it then: its owner's next side effect, which might undo it or count on it, and the
process's exit, which would cut it short.
"""

from __future__ import annotations

import atexit
import contextvars
import os
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tercel._runtime import SIGNAL_POLL_SECONDS, settle, wait_for_any
from tercel.errors import TercelError

T = TypeVar("T")

_WAIT_SECONDS = 10.0


@dataclass(frozen=True, eq=False)
class _Effect:
    what: str
    owner: object
    abandoned: threading.Event
    can_end: Callable[[], bool]
    ended: futures.Future[None] = field(default_factory=futures.Future)


_owner: contextvars.ContextVar[object] = contextvars.ContextVar("tercel_owner", default=None)
_running: set[_Effect] = set()
# The class of the tasks that a side effect starts, by its loop; and that loop, once for each.
_task_class: contextvars.ContextVar[dict[object, Any]] = contextvars.ContextVar("tercel_tasks")
_sparing: list[object] = []


@contextmanager
def effects_of(owner: object) -> Iterator[None]:
    """Side effects that start in this block are `owner`'s. Without one, none waits for another."""
    token = _owner.set(owner)
    try:
        yield
    finally:
        _owner.reset(token)


@contextmanager
def side_effect(
    what: str, abandoned: threading.Event, can_end: Callable[[], bool] = lambda: True
) -> Iterator[None]:
    """Mark the block as a side effect.

    Args:
        abandoned: set once its caller no longer waits for it.
        can_end: false when it is stranded, as a coroutine is whose loop has stopped.
    """
    effect = _Effect(what, _owner.get(), abandoned, can_end)
    effect.ended.set_running_or_notify_cancel()  # So that no one who waits for it cancels it.
    _running.add(effect)
    try:
        yield
    finally:
        _running.discard(effect)
        effect.ended.set_result(None)


def wait_for_abandoned(what: str, seconds: float | None = None) -> None:
    """Wait a while for the current owner's abandoned side effects, or raise `E_NOT_RUN`."""
    deadline, owner = time.monotonic() + (seconds or _WAIT_SECONDS), _owner.get()
    for effect in _under_way() if owner is not None else ():
        is_in_the_way = effect.owner == owner and effect.abandoned.is_set()
        if is_in_the_way and not settle(effect.ended, max(deadline - time.monotonic(), 0)):
            raise TercelError(
                f"{what} was not run, because {effect.what} is still running.",
                code="E_NOT_RUN",
                hint="try again when that has finished.",
            )


def wait_for_effects() -> bool:
    """Block until no side effect is under way, and say so. False if Ctrl-C gave them up."""
    announced: set[_Effect] = set()
    try:
        while effects := _under_way():
            wait_for_any([effect.ended for effect in effects], SIGNAL_POLL_SECONDS)
            for effect in {*effects} & _running - announced:
                announced.add(effect)
                _announce(effect.what)
    except KeyboardInterrupt:
        _running.clear()
        return False
    return True


async def outlast_shutdown(what: str, work: Coroutine[Any, Any, T]) -> T:
    """Await `work` in a task that the end of `asyncio.run` waits for, and does not cancel.

    The tasks that `work` starts are spared until it ends, unless the loop has a task factory.
    """
    import asyncio

    loop = asyncio.get_running_loop()

    class SparedTask(asyncio.Task[Any]):
        def cancel(self, msg: Any = None) -> bool:
            if loop.is_running() or main.done():  # Only a loop's shutdown cancels while it stands.
                return super().cancel(msg)
            if not spared:
                _announce(what)
            spared.append(self)
            return False

    def end(_: object) -> None:
        for task in spared:
            task.cancel()
        _sparing.remove(loop)
        if loop not in _sparing and loop.get_task_factory() is _new_task:
            loop.set_task_factory(None)

    spared: list[SparedTask] = []
    _task_class.set({loop: SparedTask})
    _sparing.append(loop)
    loop.set_task_factory(loop.get_task_factory() or _new_task)
    main: asyncio.Task[T] = SparedTask(work)
    main.add_done_callback(end)
    return await main


def _new_task(loop: Any, work: Any, **options: Any) -> Any:
    import asyncio

    return _task_class.get({}).get(loop, asyncio.Task)(work, loop=loop, **options)


def _announce(what: str) -> None:
    with suppress(OSError, ValueError):  # The terminal may be gone.
        notice = f"Waiting for {what} to finish. Ctrl-C leaves it half done."
        print(notice, file=sys.stderr, flush=True)


def _under_way() -> list[_Effect]:
    return [effect for effect in _running.copy() if effect.can_end()]


# By the time of `atexit`, thread pools refuse work, which would break a tool that uses one. That
# later hook is for what the program's other threads start after its main thread has ended.
with suppress(RuntimeError):  # The main thread has ended already.
    import concurrent.futures.thread  # noqa: F401 - its own hook must be registered before ours

    threading._register_atexit(wait_for_effects)  # type: ignore[attr-defined]
atexit.register(wait_for_effects)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
