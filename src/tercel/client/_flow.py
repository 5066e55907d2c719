"""How the blocking client and the async one share their code.

Logic is written as a flow: a generator that does no I/O. Where it needs some, it yields both ways
to do it, and gets back the outcome of the one that its driver chose.
"""

from __future__ import annotations

import functools
import inspect
import time
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

Flow = Generator[tuple[Callable[[], Any], Callable[[], Awaitable[Any]]], Any, T]


def either(blocking: Callable[[], T], awaiting: Callable[[], Awaitable[T]]) -> Flow[T]:
    outcome: T = yield blocking, awaiting
    return outcome


def sleep(seconds: float) -> Flow[None]:
    return either(lambda: time.sleep(seconds), lambda: _asleep(seconds))


async def _asleep(seconds: float) -> None:
    import asyncio  # Slow to import, and a blocking program never needs it.

    await asyncio.sleep(seconds)


def run(flow: Flow[T]) -> T:
    resume: Callable[[Any], Any] = flow.send
    outcome = None
    while True:
        try:
            step, _ = resume(outcome)
        except StopIteration as stop:
            result: T = stop.value
            return result
        try:
            resume, outcome = flow.send, step()
        except BaseException as error:  # Ctrl-C too, so that the flow can close what it opened.
            resume, outcome = flow.throw, error


async def arun(flow: Flow[T]) -> T:
    resume: Callable[[Any], Any] = flow.send
    outcome = None
    while True:
        try:
            _, step = resume(outcome)
        except StopIteration as stop:
            result: T = stop.value
            return result
        try:
            resume, outcome = flow.send, await step()
        except GeneratorExit:
            raise
        except BaseException as error:
            resume, outcome = flow.throw, error


def blocking(flow: Callable[Concatenate[Any, P], Flow[T]]) -> Callable[Concatenate[Any, P], T]:
    """The method that runs `flow`."""

    def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run(flow(self, *args, **kwargs))

    return described_as(flow, method)


def awaiting(
    flow: Callable[Concatenate[Any, P], Flow[T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """The async method that runs `flow`."""

    async def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await arun(flow(self, *args, **kwargs))

    return described_as(flow, method)


def described_as(flow: Callable[..., Any], method: F, returns: str | None = None) -> F:
    """Give `method` the name, docstring and parameters of `flow`, for `help` and for mocks."""
    signature = inspect.signature(flow)
    returns = returns or signature.return_annotation.removeprefix("Flow[").removesuffix("]")
    functools.update_wrapper(method, flow)
    vars(method)["__signature__"] = signature.replace(return_annotation=returns)
    return method
