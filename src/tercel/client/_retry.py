"""When to try again, and how long to wait first."""

from __future__ import annotations

import inspect
import math
import random
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

from tercel._settings import is_number, require_count, require_type
from tercel.client._errors import HawkAPIError, HawkConnectionError
from tercel.client._flow import Flow, arun, either, run, sleep
from tercel.errors import TercelConfigError
from tercel.wire import backoff

T = TypeVar("T")


@dataclass(frozen=True)
class RetryConfig:
    """How often a request is sent again, with backoffs in seconds. `max_retries=0` means never."""

    max_retries: int = 3
    _: KW_ONLY
    initial_backoff: float = 1.0
    max_backoff: float = 30.0
    backoff_multiplier: float = 2.0
    retryable_statuses: Collection[int] = frozenset({429, 500, 502, 503, 504})

    def __post_init__(self) -> None:
        require_count("max_retries", self.max_retries, 0)
        for name, least in (("initial_backoff", 0), ("max_backoff", 0), ("backoff_multiplier", 1)):
            value = getattr(self, name)
            if not is_number(value) or not least <= value < math.inf:
                raise TercelConfigError(f"{name} must be a number from {least}, not {value!r}.")
        require_type("retryable_statuses", self.retryable_statuses, Iterable, "a list of statuses")
        statuses = frozenset(require_count("a status", one, 100) for one in self.retryable_statuses)
        object.__setattr__(self, "retryable_statuses", statuses)

    def delay(self, retries: int, retry_after: float | None = None) -> float:
        """The seconds to wait after `retries` earlier retries, at most `max_backoff`.

        That is `retry_after` if the daemon gave one, and otherwise a random share of the backoff,
        so that clients who failed together do not return together.
        """
        if retry_after is not None:
            return max(0.0, min(retry_after, self.max_backoff))
        longest = backoff(retries, self.initial_backoff, self.max_backoff, self.backoff_multiplier)
        return random.uniform(0, longest)

    def _covers(self, error: HawkAPIError) -> bool:
        is_network = isinstance(error, HawkConnectionError)
        return is_network or error.status_code in self.retryable_statuses


def with_retry_sync(function: Callable[[], T], config: RetryConfig | None = None) -> T:
    """Call `function` until it succeeds, and raise its last error if it never does.

    Only a `HawkAPIError` is retried: one that is `safe_to_repeat`, and has one of the
    `retryable_statuses` or comes from the network.
    """
    result: T = run(_retrying(function, config))
    if inspect.iscoroutine(result):
        result.close()
        raise TercelConfigError("the function is async.", hint="await with_retry(function).")
    return result


async def with_retry(function: Callable[[], Awaitable[T]], config: RetryConfig | None = None) -> T:
    """As `with_retry_sync`, for a function whose result must be awaited."""
    result: T = await arun(_retrying(function, config))
    return result


def _read_config(name: str, config: RetryConfig | None) -> RetryConfig:
    require_type(name, config, RetryConfig | None, "a RetryConfig")
    return config or RetryConfig()


def _retrying(function: Callable[[], Any], config: RetryConfig | None) -> Flow[Any]:
    if not callable(function):
        raise TercelConfigError(
            f"a {type(function).__name__} cannot be called again.",
            hint="pass the function, not its result: lambda: client.stats().",
        )
    config = _read_config("config", config)
    for retries in range(config.max_retries):
        try:
            return (yield from either(function, function))
        except HawkAPIError as error:
            if not (error.safe_to_repeat and config._covers(error)):
                raise
            delay = config.delay(retries, error.retry_after)
        yield from sleep(delay)
    return (yield from either(function, function))
