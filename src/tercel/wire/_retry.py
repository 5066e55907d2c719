"""How long to wait before asking a busy server again."""

from __future__ import annotations

import random
import re
from datetime import UTC, datetime

_SECONDS = re.compile(r"[0-9]+(\.[0-9]*)?|\.[0-9]+")


def parse_retry_after(header: str | None, *, now: datetime | None = None) -> float | None:
    """The seconds that a `Retry-After` header asks for; `None` if it is absent or unreadable."""
    from email.utils import parsedate_to_datetime

    text = (header or "").strip()
    if _SECONDS.fullmatch(text):
        return float(text)
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    if date.tzinfo is None:
        date = date.replace(tzinfo=UTC)
    return max(0.0, (date - (now or datetime.now(UTC))).total_seconds())


def retry_delay(
    header: str | None, retries: int, *, first_seconds: float = 0.25, max_seconds: float = 30.0
) -> float:
    """The seconds to wait after `retries` earlier retries, at most `max_seconds`.

    That is what `Retry-After` asks for, or else a backoff that doubles, less up to a quarter so
    that clients who failed together do not return together.
    """
    if (asked := parse_retry_after(header)) is not None:
        return min(asked, max_seconds)
    return backoff(retries, first_seconds, max_seconds) * random.uniform(0.75, 1.0)


def backoff(retries: int, first_seconds: float, max_seconds: float, factor: float = 2.0) -> float:
    """The longest wait after `retries` earlier retries."""
    try:
        return min(first_seconds * float(factor) ** retries, max_seconds)
    except OverflowError:
        return max_seconds if first_seconds else 0.0
