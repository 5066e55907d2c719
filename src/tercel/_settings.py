"""Limits, and the settings that come from the environment."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from types import UnionType
from typing import TypeGuard

from tercel.errors import MissingExtraError, TercelConfigError


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Sizes past which tercel refuses with `E_LIMIT`; a tool's result is cut instead."""

    max_tools: int = 5000
    max_depth: int = 32
    max_request_bytes: int = 1 << 20
    max_calls: int = 16
    max_result_chars: int = 4000

    def __post_init__(self) -> None:
        for field in fields(self):
            require_count(field.name, getattr(self, field.name))


def is_number(value: object) -> TypeGuard[int | float]:
    """Whether `value` is an int or a float. A bool is neither."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_seconds(value: object) -> TypeGuard[int | float]:
    """Whether `value` can be a time limit: a number that is positive and finite."""
    return is_number(value) and 0 < value < math.inf


def require_count(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` if it is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise TercelConfigError(f"{name} must be a whole number from {minimum}, not {value!r}.")
    return value


def require_type(name: str, value: object, kind: type | UnionType, in_words: str) -> None:
    if not isinstance(value, kind):
        raise TercelConfigError(f"{name} must be {in_words}, not {type(value).__name__}.")


def require_names(name: str, value: object) -> tuple[str, ...]:
    """Return a list of names as a tuple. A lone name would otherwise be read letter by letter."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        names = tuple(value)
        if all(isinstance(one, str) for one in names):
            return tuple(map(str, names))
    raise TercelConfigError(f"{name} must be a list of names or texts, not {value!r}.")


@contextmanager
def needs_extra(feature: str, extra: str) -> Iterator[None]:
    """Turn a failed import of another package into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] == "tercel":
            raise
        raise MissingExtraError(feature, extra) from error


def env_count(name: str, minimum: int = 1) -> int | None:
    """Read a whole number from the environment; unset or blank gives `None`."""
    value: int | str = os.environ.get(name, "").strip()
    with suppress(ValueError):
        value = int(value)
    return None if value == "" else require_count(name, value, minimum)


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded. `Path.expanduser` would raise for a name such as `~notes.db`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_dir() -> Path:
    """The folder for everything that can be made again: models, prefixes and vectors."""
    if folder := os.environ.get("TERCEL_CACHE", "").strip():
        return user_path(folder).absolute()
    from platformdirs import user_cache_path

    return user_cache_path("tercel", appauthor=False)


DEFAULT_LIMITS = Limits()
