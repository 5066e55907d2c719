"""Run one call: once, with valid arguments, and for no longer than the tool's timeout."""

from __future__ import annotations

import inspect
import io
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from concurrent import futures
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from tercel import _effects, _runtime
from tercel.errors import CallError, ErrorInfo, TercelError
from tercel.messages import CallResult, ToolCall
from tercel.tools._json import show_all
from tercel.tools._render import describe_exception
from tercel.tools._tool import Tool, no_function

UNKNOWN_EFFECT = ("E_TOOL_TIMEOUT", "E_INTERRUPTED")
"""The codes of a call that may or may not have had its effect."""

# The caller's own limit on depth was applied when the call was decided; it may exceed the default.
_MAX_DEPTH = 200
_MAX_YIELDED_ITEMS = 1_000_000

_log = logging.getLogger("tercel.tools")


@dataclass(frozen=True)
class _Outcome:
    """A failure travels as a value: raised in a task, `SystemExit` would stop the event loop."""

    value: Any = None
    raised: BaseException | None = None


def execute(
    tool: Tool,
    call: ToolCall,
    *,
    context: Mapping[str, Any] | None = None,
    after: Iterable[CallResult] = (),
) -> CallResult:
    """Run `call` and block until it ends. Every failure is the result's `error`.

    Only the caller's cancellation and `KeyboardInterrupt` propagate. At the timeout an async tool
    is cancelled; a sync one cannot be, and runs on. If it has side effects, the process's exit
    waits for it.

    Args:
        after: the earlier results of its step. A side effect does not follow a failure.
    """
    if tool.side_effects and (failed := [one for one in after if one.error]):
        return CallResult(call.name, call.arguments, call.id, error=held_back(call, failed[0]))
    started = time.perf_counter()
    arguments, value = call.arguments, None
    try:
        arguments, values = tool._validate(call.arguments, _MAX_DEPTH)
    except CallError as invalid:
        error: ErrorInfo | None = invalid.info
    else:
        value, error = _run(tool, values, {} if context is None else context)
    latency_ms = (time.perf_counter() - started) * 1000
    return CallResult(
        call.name, arguments, call.id, result=value, error=error, latency_ms=latency_ms
    )


def held_back(call: ToolCall, failed: ToolCall) -> ErrorInfo:
    message = f'tool "{call.name}" was not run, because "{failed.name}" did not succeed before it.'
    return ErrorInfo("E_NOT_RUN", message)


def _run(
    tool: Tool, values: dict[str, Any], context: Mapping[str, Any]
) -> tuple[Any, ErrorInfo | None]:
    function, binding = tool.function, tool._binding
    if function is None or binding is None:
        return None, no_function(tool).info
    if missing := [name for name in tool.injected if name not in context]:
        message = f'tool "{tool.name}" needs {show_all(missing)} from the context.'
        return None, ErrorInfo("E_CONFIG", message, f'pass context={{"{missing[0]}": ...}}.')
    args, kwargs = binding.arrange(values, context)
    try:
        if tool.side_effects:
            _effects.wait_for_abandoned(f'tool "{tool.name}"', tool.timeout)
    except TercelError as error:
        return None, error.info
    _runtime.check_cancelled()
    outcome = _Attempt(tool).run(lambda: function(*args, **kwargs))
    if outcome is None:
        message = f'tool "{tool.name}" did not finish within {tool.timeout:g} s.'
        if tool.side_effects:
            message += " Its effect is unknown: it may have happened, or may still happen."
        hint = "to allow longer, raise the tool's timeout."
        return None, ErrorInfo("E_TOOL_TIMEOUT", message, hint)
    if outcome.raised is None:
        return outcome.value, None
    if isinstance(outcome.raised, KeyboardInterrupt):
        raise outcome.raised
    _runtime.check_cancelled()
    _log.debug("tool %s raised", tool.name, exc_info=outcome.raised)
    message = f'tool "{tool.name}" raised {describe_exception(outcome.raised)}'
    return None, ErrorInfo("E_TOOL_EXCEPTION", message)


class _Attempt:
    """One call and all that it leaves to await or iterate, under one deadline.

    The kind of a tool shows only in what it returns: a decorator may hide a coroutine function
    behind a plain one. So every call starts in a thread, and moves to a loop if it needs one.
    """

    def __init__(self, tool: Tool) -> None:
        self._tool = tool
        self._deadline = None if tool.timeout is None else time.monotonic() + tool.timeout
        self._abandoned = threading.Event()

    def run(self, function: Callable[[], Any]) -> _Outcome | None:
        """Return how the call ended, or `None` if the time ran out."""
        try:
            outcome = self._wait(_runtime.spawn(lambda: self._call(function)))
            while outcome and _is_unfinished(outcome.value):
                outcome = self._wait(self._resume(outcome.value))
            return outcome
        finally:
            self._abandoned.set()

    def _resume(self, value: Any) -> futures.Future[_Outcome]:
        if inspect.isawaitable(value) or isinstance(value, AsyncIterator):
            return _runtime.submit(self._await(value))
        return _runtime.spawn(lambda: self._call(lambda: value))

    def _wait(self, future: futures.Future[_Outcome]) -> _Outcome | None:
        seconds = None
        if self._deadline is not None:
            seconds = max(self._deadline - time.monotonic(), 0)
        if not _runtime.settle(future, seconds):
            return None
        try:
            return future.result()
        except futures.CancelledError as error:  # The tool cancelled its own task.
            return _Outcome(raised=error)

    def _call(self, function: Callable[[], Any]) -> _Outcome:
        try:
            with self._under_way():
                value = function()
                if not _is_lazy(value):
                    return _Outcome(value)
                items: list[Any] = []
                for item in value:
                    _keep(items, item)
                    if self._abandoned.is_set() and not self._tool.side_effects:
                        break
                return _Outcome(items)
        except BaseException as error:
            return _Outcome(raised=error)

    async def _await(self, value: Any) -> _Outcome:
        import asyncio

        # On a loop that was blocked until after the timeout, the tool must not start late.
        if self._abandoned.is_set():
            if inspect.iscoroutine(value):
                value.close()
            return _Outcome()
        try:
            with self._under_way(asyncio.get_running_loop().is_running):
                if inspect.isawaitable(value):
                    return _Outcome(await value)
                items: list[Any] = []
                async for item in value:
                    _keep(items, item)
                    if self._abandoned.is_set():
                        break
                return _Outcome(items)
        except BaseException as error:
            return _Outcome(raised=error)

    def _under_way(
        self, can_end: Callable[[], bool] = lambda: True
    ) -> AbstractContextManager[None]:
        if not self._tool.side_effects:
            return nullcontext()
        return _effects.side_effect(f'tool "{self._tool.name}"', self._abandoned, can_end)


def _keep(items: list[Any], item: Any) -> None:
    if len(items) >= _MAX_YIELDED_ITEMS:
        raise OverflowError(f"it yielded more than {_MAX_YIELDED_ITEMS:,} items")
    items.append(item)


def _is_lazy(value: object) -> bool:
    return (
        isinstance(value, Iterator)
        and not isinstance(value, io.IOBase)
        and not inspect.isawaitable(value)
    )


def _is_unfinished(value: object) -> bool:
    return inspect.isawaitable(value) or isinstance(value, AsyncIterator) or _is_lazy(value)
