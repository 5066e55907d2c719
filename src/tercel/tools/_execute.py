"""Run one call: once, with valid arguments, and for no longer than the tool's timeout."""

from __future__ import annotations

import inspect
import io
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent import futures
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from tercel import _effects, _runtime
from tercel.errors import CallError, ErrorInfo, TercelError
from tercel.messages import CallResult, ToolCall
from tercel.tools._json import describe_exception, show_all
from tercel.tools._tool import Tool, no_function

UNKNOWN_EFFECT = ("E_TOOL_TIMEOUT", "E_INTERRUPTED")
"""The codes of a call that may or may not have had its effect."""

CANCEL_AT_TIMEOUT = "__tercel_cancel_at_timeout__"
"""Set on an async function that only waits for a side effect that another process makes."""

# The caller's own limit on depth was applied when the call was decided; it may exceed the default.
_MAX_DEPTH = 200
_MAX_YIELDED_ITEMS = 1_000_000

_log = logging.getLogger("tercel.tools")


class _Outcome(NamedTuple):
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

    Only the caller's cancellation and `KeyboardInterrupt` propagate. At the timeout a tool with
    side effects runs on, and the process's exit waits for it. Any other is cancelled if it can be.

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
    took_ms = (time.perf_counter() - started) * 1000
    return CallResult(call.name, arguments, call.id, result=value, error=error, latency_ms=took_ms)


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
        self._deadline = time.monotonic() + (tool.timeout or math.inf)
        self._abandoned = threading.Event()
        self._runs_on = tool.side_effects and not hasattr(tool.function, CANCEL_AT_TIMEOUT)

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
        if isinstance(value, Awaitable | AsyncIterator):
            work, what = self._await(value), f'tool "{self._tool.name}"'
            return _runtime.submit(_effects.uncut(what, work) if self._runs_on else work)
        return _runtime.spawn(lambda: self._call(lambda: value))

    def _wait(self, future: futures.Future[_Outcome]) -> _Outcome | None:
        seconds = max(self._deadline - time.monotonic(), 0)
        if not _runtime.settle(future, seconds, runs_on=self._runs_on):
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
                    if not self._keep(items, item):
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
                if isinstance(value, Awaitable):
                    return _Outcome(await value)
                items: list[Any] = []
                async for item in value:
                    if not self._keep(items, item):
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

    def _keep(self, items: list[Any], item: Any) -> bool:
        """Add a yielded item, and say whether to ask for the next."""
        if len(items) >= _MAX_YIELDED_ITEMS:
            raise OverflowError(f"it yielded more than {_MAX_YIELDED_ITEMS:,} items")
        items.append(item)
        return self._runs_on or not self._abandoned.is_set()


def _is_lazy(value: object) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase | Awaitable)


def _is_unfinished(value: object) -> bool:
    return isinstance(value, Awaitable | AsyncIterator) or _is_lazy(value)
