"""Keeping a user's hook from ending the turn with an exit or a cancellation of its own."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


class Escaped(Exception):
    """Carries, as its argument, an error that `except Exception` would have missed."""


async def contained(hook: Awaitable[T]) -> T:
    """Await `hook`. Of what is no `Exception`, only Ctrl-C and our own cancellation get out."""
    import asyncio

    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    try:
        return await hook
    except (Exception, KeyboardInterrupt):
        raise
    except BaseException as error:
        is_collected = asyncio.current_task(loop) is not task
        if is_collected or (
            isinstance(error, asyncio.CancelledError) and task and task.cancelling()
        ):
            raise
        raise Escaped(error) from error
