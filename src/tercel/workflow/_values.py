"""The values that a run may save.

A dataclass or a date could be written as JSON, but would come back as something else, and the next
step would fail only after a pause or on a worker. So such a value is refused at once.
"""

from __future__ import annotations

from typing import Any

from tercel.tools._json import NotPlainError, plain

JSON_HINT = "use dicts with text keys, lists, text, numbers, booleans and None."


class NotJSONError(ValueError):
    """The message completes "it cannot be saved:"."""


def saveable(value: Any) -> Any:
    """A copy of `value` as it will be read back, which differs only in that tuples are lists."""
    try:
        _check_kinds(value)
        return plain(value)
    except NotPlainError as error:
        raise NotJSONError(f"it needs {error}") from None
    except RecursionError:
        raise NotJSONError("it is nested too deeply, or holds itself") from None


def _check_kinds(value: Any) -> None:
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise NotJSONError(f"a key of type {type(key).__name__} is not JSON")
            _check_kinds(item)
    elif isinstance(value, list) or type(value) is tuple:  # A named tuple would lose its names.
        for item in value:
            _check_kinds(item)
    elif not isinstance(value, str | int | float | None):
        raise NotJSONError(f"a value of type {type(value).__name__} is not JSON")
