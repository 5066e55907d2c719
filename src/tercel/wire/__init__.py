"""HTTP conventions that tercel's clients share."""

from tercel.wire._retry import parse_retry_after, retry_delay

__all__ = ["parse_retry_after", "retry_delay"]
