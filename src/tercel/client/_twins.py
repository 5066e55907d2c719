"""How the blocking classes and their async twins share their code.

Logic is written once, as coroutines. With `is_async=False` those do their I/O by blocking calls, so
they never suspend, and `run` takes one to its end with no event loop.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from tercel._runtime import drain

P = ParamSpec("P")
T = TypeVar("T")


def run(work: Awaitable[T]) -> T:
    return drain(work.__await__())


def blocking(twin: Callable[Concatenate[Any, P], Awaitable[T]]) -> Callable[Concatenate[Any, P], T]:
    """The blocking form of an async method, which may use only the base that both classes have."""

    @functools.wraps(twin)
    def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run(twin(self, *args, **kwargs))

    return method


async def sleep(seconds: float, is_async: bool) -> None:
    if is_async:
        import asyncio  # Slow to import, and a blocking program never needs it.

        await asyncio.sleep(seconds)
    else:
        time.sleep(seconds)
