"""The drivers that let one blocking implementation serve sync and async callers.

The loop, the router and the backends are plain blocking generators. A sync caller iterates them
directly. An async caller iterates them in a thread of their own, through `aiterate`.

Blocking code meets a coroutine (an async tool, say) through `wait`, which picks the loop:

- under `aiterate`, the caller's loop, where the coroutine's resources live;
- otherwise a background loop that lasts as long as the process, so those resources survive from
  one run to the next and a notebook's running loop is never needed;
- for a sync call made from inside such a coroutine, which blocks that loop, the next loop down.

All threads are daemons: a hung tool must not keep the process alive.
"""

from __future__ import annotations

import contextvars
import inspect
import math
import os
import queue
import threading
import time
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator, Sequence
from concurrent import futures
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

# asyncio is slow to import, and a sync program with sync tools never needs it.
if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")
In = TypeVar("In")
Out = TypeVar("Out")

_IO_DEPTH = -1
_LOCK_POLL_SECONDS = 0.05
_WIND_DOWN_SECONDS = 0.25
SIGNAL_POLL_SECONDS = 0.2
_CLEAN_UP_SECONDS = 1.0


@dataclass(frozen=True)
class _Scope:
    loop: asyncio.AbstractEventLoop | None = None
    depth: int = 0
    cancelled: futures.Future[None] = field(default_factory=futures.Future)


_scope: contextvars.ContextVar[_Scope | None] = contextvars.ContextVar("tercel", default=None)
_loops: dict[tuple[int, int], asyncio.AbstractEventLoop] = {}
_loops_lock = threading.Lock()
# Each is held while its future's coroutine runs, which outlasts the future's cancellation.
_busy: weakref.WeakKeyDictionary[futures.Future[Any], threading.Lock] = weakref.WeakKeyDictionary()


def _current() -> _Scope:
    return _scope.get() or _Scope()


def _background_loop(depth: int) -> asyncio.AbstractEventLoop:
    import asyncio

    key = (os.getpid(), depth)  # A forked child inherits the loop but not its thread.
    with _loops_lock:
        if key not in _loops:
            _loops[key] = loop = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=(loop,), name="tercel-loop", daemon=True).start()
        return _loops[key]


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    # One tool that stops the loop, or leaves a task that exits, must not strand all later ones.
    while not loop.is_closed():
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


def cancel_when(done: futures.Future[None]) -> None:
    """Have blocking code in this context stop once `done` is, as if its async caller had gone."""
    _scope.set(_Scope(cancelled=done))


def check_cancelled() -> None:
    """Raise `asyncio.CancelledError` if the async caller has gone."""
    if (scope := _scope.get()) and scope.cancelled.done():
        import asyncio

        raise asyncio.CancelledError


def spawn(function: Callable[[], T]) -> futures.Future[T]:
    """Start `function` in a new thread, with the current context variables."""
    future: futures.Future[T] = futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(run,), name="tercel", daemon=True).start()
    return future


def submit(awaitable: Awaitable[T], *, io: bool = False) -> futures.Future[T]:
    """Start `awaitable` on a loop. `io` picks the one that never runs users' code."""
    import asyncio

    scope = _current()
    loop = _background_loop(_IO_DEPTH) if io else scope.loop or _background_loop(scope.depth)
    busy = threading.Lock()

    async def run() -> T:
        _scope.set(_Scope(depth=scope.depth + 1))
        with busy:
            return await awaitable

    future = asyncio.run_coroutine_threadsafe(run(), loop)
    _busy[future] = busy
    return future


def settle(
    future: futures.Future[Any], timeout_seconds: float | None = None, *, runs_on: bool = False
) -> bool:
    """Block until `future` is done, and say whether it is.

    The future is cancelled with the caller, by Ctrl-C and, unless it `runs_on`, at the timeout.
    After Ctrl-C the process may exit, so a coroutine is first given a moment to clean up.
    """
    # `futures.wait` misses a future that was cancelled without an executor; a callback does not.
    done: futures.Future[None] = futures.Future()
    future.add_done_callback(lambda _: done.set_result(None))
    try:
        wait_for_any((done, _current().cancelled), timeout_seconds)
        if not future.done():
            check_cancelled()
    except BaseException as stop:
        future.cancel()
        busy = _busy.get(future) if isinstance(stop, KeyboardInterrupt) else None
        if busy and busy.acquire(timeout=_CLEAN_UP_SECONDS):
            busy.release()
        raise
    if not (is_done := future.done()) and not runs_on:
        future.cancel()
    return is_done


def wait_for_any(awaited: Sequence[futures.Future[None]], seconds: float | None) -> None:
    """Block until one of `awaited` is done, or the time is up."""
    left = math.inf if seconds is None else seconds
    if threading.current_thread() is not threading.main_thread():
        futures.wait(awaited, min(left, threading.TIMEOUT_MAX), futures.FIRST_COMPLETED)
        return
    # Ctrl-C inside `futures.wait` can come out as "RuntimeError: release unlocked lock".
    ended: queue.SimpleQueue[object] = queue.SimpleQueue()
    for future in awaited:
        future.add_done_callback(ended.put)
    deadline = time.monotonic() + left
    while ended.empty() and (left := deadline - time.monotonic()) > 0:
        # Ctrl-C does not end a wait on Windows, nor elsewhere if another thread gets the signal.
        with suppress(queue.Empty):
            ended.put(ended.get(timeout=min(left, SIGNAL_POLL_SECONDS)))


def wait(awaitable: Awaitable[T], *, io: bool = False) -> T:
    """Block until `awaitable` has a result."""
    future = submit(awaitable, io=io)
    settle(future)
    return future.result()


@contextmanager
def holding(lock: threading.Lock | threading.RLock) -> Iterator[None]:
    """Hold `lock`. A caller that is cancelled while queueing for it leaves the queue."""
    while not lock.acquire(timeout=_LOCK_POLL_SECONDS):
        check_cancelled()
    try:
        yield
    finally:
        lock.release()


def relay(
    work: Generator[In, None, T], convert: Callable[[In], Out | None]
) -> Generator[Out, None, T]:
    """`yield from work`, passing each event through `convert`, which drops one by giving `None`."""
    with closing(work):
        while True:
            try:
                event = next(work)
            except StopIteration as stop:
                result: T = stop.value
                return result
            if (converted := convert(event)) is not None:
                yield converted


def drain(work: Generator[Any, None, T]) -> T:
    """Run a generator to its end, and return its result."""
    try:
        while True:
            next(work)
    except StopIteration as stop:
        result: T = stop.value
        return result


async def aiterate(generator: Generator[T, None, Any]) -> AsyncGenerator[T, None]:
    """Iterate a blocking generator without blocking the loop.

    The generator advances only when the next item is asked for, as it would for a sync caller,
    so leaving after an event prevents whatever would have followed it.
    """
    import asyncio

    loop = asyncio.get_running_loop()
    scope = _Scope(loop, _current().depth)
    demands: queue.SimpleQueue[futures.Future[tuple[T, ...]] | None] = queue.SimpleQueue()

    def pump() -> None:
        _scope.set(scope)
        with closing(generator):
            while (demand := demands.get()) and demand.set_running_or_notify_cancel():
                try:
                    demand.set_result((next(generator),))
                except StopIteration:
                    demand.set_result(())
                except BaseException as error:
                    demand.set_exception(error)

    thread = spawn(pump)
    try:
        while True:
            demand: futures.Future[tuple[T, ...]] = futures.Future()
            demands.put(demand)
            if not (item := await asyncio.wrap_future(demand)):
                return
            yield item[0]
    finally:
        scope.cancelled.set_result(None)
        demands.put(None)
        # The generator's own clean-up usually ends at once; a busy engine must not hold us.
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(thread), _WIND_DOWN_SECONDS)


async def acall(function: Callable[[], T]) -> T:
    """Call a blocking function without blocking the loop."""

    def once() -> Generator[T, None, None]:
        yield function()

    (result,) = [item async for item in aiterate(once())]
    return result


async def call_either(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function, async or not. A plain one gets a thread, since it may block."""
    import asyncio

    if inspect.iscoroutinefunction(function):
        return await function(*arguments)
    value = await asyncio.wrap_future(spawn(lambda: _not_stopping(function, arguments)))
    return await value if inspect.isawaitable(value) else value


def _not_stopping(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return function(*arguments)
    except StopIteration as error:  # An asyncio future cannot hold it.
        raise RuntimeError("the function raised StopIteration") from error
