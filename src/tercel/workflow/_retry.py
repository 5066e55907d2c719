"""Whether a failed step is tried again, and after how long."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from tercel._settings import is_number, require_count
from tercel.errors import TercelConfigError
from tercel.wire import retry_delay

if TYPE_CHECKING:
    from tercel.client import RetryConfig

Kinds = type[Exception] | tuple[type[Exception], ...]


@dataclass(frozen=True)
class Retry:
    """`delay` is given the error and the number of earlier retries. Its `None` gives up."""

    max_retries: int = 0
    on: Kinds = Exception
    delay: Callable[[BaseException, int], float | None] = lambda _, done: retry_delay(None, done)

    def wait_seconds(self, error: BaseException | None, retries: int) -> float | None:
        if retries >= self.max_retries or not isinstance(error, self.on):
            return None
        if not getattr(error, "safe_to_repeat", True):  # The SDK's word that a tool may have run.
            return None
        return self.delay(error, retries)


def read_retry(retries: int | RetryConfig, on: Kinds, backoff_seconds: float | None) -> Retry:
    kinds = on if isinstance(on, tuple) else (on,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise TercelConfigError(f"on must be an exception class or a tuple of them, not {on!r}.")
    if (sdk := loaded_sdk()) and isinstance(retries, sdk.RetryConfig):
        if backoff_seconds is not None:
            raise TercelConfigError(
                "backoff_seconds does not go with a RetryConfig.", hint="set its initial_backoff."
            )
        return _from_config(cast("RetryConfig", retries), on)
    count = require_count("retries", retries, 0)
    if backoff_seconds is None:
        return Retry(count, on)
    first = require_seconds("backoff_seconds", backoff_seconds)
    longest = max(first, 30.0)
    return Retry(
        count, on, lambda _, done: retry_delay(None, done, first_seconds=first, max_seconds=longest)
    )


def _from_config(config: RetryConfig, on: Kinds) -> Retry:
    from tercel.client import HawkAPIError

    def delay(error: BaseException, done: int) -> float | None:
        if not isinstance(error, HawkAPIError):
            return config.delay(done)
        return config.delay(done, error.retry_after) if config._covers(error) else None

    return Retry(config.max_retries, on, delay)


def loaded_sdk() -> Any:
    """`tercel.client`, or `None`. Whoever has one of its objects has paid for the import."""
    return sys.modules.get("tercel.client")


def require_seconds(name: str, value: object) -> float:
    if not is_number(value) or not 0 <= value < math.inf:
        raise TercelConfigError(f"{name} must be a number of seconds, not {value!r}.")
    return float(value)
