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
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

from tercel import _effects, _runtime
from tercel.errors import ErrorInfo, TercelError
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
    arguments, value, error = call.arguments, None, None
    try:
        arguments, values = tool._validate(call.arguments, _MAX_DEPTH)
        value = _run(tool, values, {} if context is None else context)
    except TercelError as failure:
        error = failure.info
    took_ms = (time.perf_counter() - started) * 1000
    return CallResult(call.name, arguments, call.id, result=value, error=error, latency_ms=took_ms)


def held_back(call: ToolCall, failed: ToolCall) -> ErrorInfo:
    message = f'tool "{call.name}" was not run, because "{failed.name}" did not succeed before it.'
    return ErrorInfo("E_NOT_RUN", message)


def _run(tool: Tool, values: dict[str, Any], context: Mapping[str, Any]) -> Any:
    what = f'tool "{tool.name}"'
    if tool.function is None or tool._binding is None:
        raise no_function(tool)
    if missing := [name for name in tool.injected if name not in context]:
        message = f"{what} needs {show_all(missing)} from the context."
        raise TercelError(message, code="E_CONFIG", hint=f'pass context={{"{missing[0]}": ...}}.')
    if tool.side_effects:
        _effects.wait_for_abandoned(what, tool.timeout)
    _runtime.check_cancelled()
    outcome = _Attempt(tool, what).run(tool._binding.bind(tool.function, values, context))
    if outcome is None:
        message = f"{what} did not finish within {tool.timeout:g} s."
        if tool.side_effects:
            message += " Its effect is unknown: it may have happened, or may still happen."
        hint = "to allow longer, raise the tool's timeout."
        raise TercelError(message, code="E_TOOL_TIMEOUT", hint=hint)
    if outcome.raised is None:
        return outcome.value
    if isinstance(outcome.raised, KeyboardInterrupt):
        raise outcome.raised
    _runtime.check_cancelled()
    _log.debug("tool %s raised", tool.name, exc_info=outcome.raised)
    raise TercelError(
        f"{what} raised {describe_exception(outcome.raised)}", code="E_TOOL_EXCEPTION"
    )


class _Attempt:
    """One call and all that it leaves to await or iterate, under one deadline.

    The kind of a tool shows only in what it returns: a decorator may hide a coroutine function
    behind a plain one. So every call starts in a thread, and moves to a loop if it needs one.
    """

    def __init__(self, tool: Tool, what: str) -> None:
        self._what = what
        self._deadline = time.monotonic() + (tool.timeout or math.inf)
        self._abandoned = threading.Event()
        self._runs_on = tool.side_effects and not hasattr(tool.function, CANCEL_AT_TIMEOUT)
        effect = partial(_effects.side_effect, what, self._abandoned)
        self._under_way: Callable[..., Any] = effect if tool.side_effects else nullcontext

    def run(self, function: Callable[[], Any]) -> _Outcome | None:
        """Return how the call ended, or `None` if the time ran out."""
        try:
            outcome = self._wait(_runtime.spawn(lambda: self._call(function)))
            while outcome and (rest := self._resume(outcome.value)):
                outcome = self._wait(rest)
            return outcome
        finally:
            self._abandoned.set()

    def _resume(self, value: Any) -> futures.Future[_Outcome] | None:
        """Start on what is left to await or iterate in `value`, if anything is."""
        if isinstance(value, Awaitable | AsyncIterator):
            work = self._await(value)
            work = _effects.outlast_shutdown(self._what, work) if self._runs_on else work
            return _runtime.submit(work)
        return _runtime.spawn(lambda: self._call(lambda: value)) if _is_lazy(value) else None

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

    def _keep(self, items: list[Any], item: Any) -> bool:
        """Add a yielded item, and say whether to ask for the next."""
        if len(items) >= _MAX_YIELDED_ITEMS:
            raise OverflowError(f"it yielded more than {_MAX_YIELDED_ITEMS:,} items")
        items.append(item)
        return self._runs_on or not self._abandoned.is_set()


def _is_lazy(value: object) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase | Awaitable)
