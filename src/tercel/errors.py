"""Errors, divided by whose fault they are.

Programs match `code`, which is the same in Python, in `--json` output and over HTTP.
"""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

_MAX_DETAIL_CHARS = 200


@dataclass(frozen=True)
class ErrorInfo:
    """A failure as plain data: what a result holds in place of an exception."""

    code: str
    message: str
    hint: str | None = None
    _: KW_ONLY
    cause: ErrorInfo | None = None

    def __str__(self) -> str:
        text = f"error[{self.code}]: {self.message}"
        return f"{text}\nhint: {self.hint}" if self.hint else text


DECLINED = ErrorInfo("E_BLOCKED", "The call was not approved, so it was not made.")


class TercelError(Exception):
    """The base of every error tercel raises."""

    code = "E_ERROR"

    def __init__(self, message: str, *, code: str | None = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.code = code or self.code
        self.message = message
        self.hint = hint

    @property
    def info(self) -> ErrorInfo:
        cause = self.__cause__.info if isinstance(self.__cause__, TercelError) else None
        return ErrorInfo(self.code, self.message, self.hint, cause=cause)

    def __str__(self) -> str:
        return str(self.info)

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls the constructor with `args`, which subclasses do not all accept.
        # A cause of ours travels too, since `info` reports it.
        cause = {"__cause__": self.__cause__} if isinstance(self.__cause__, TercelError) else {}
        return _revive, (type(self), self.args), self.__dict__ | cause


def _revive(kind: type[TercelError], args: tuple[Any, ...]) -> TercelError:
    return kind.__new__(kind, *args)


class TercelConfigError(TercelError, ValueError):
    """The caller passed something that cannot work. Raised at once, never made a result."""

    code = "E_CONFIG"


class ToolDefinitionError(TercelConfigError, TypeError):
    """A function or schema cannot be a tool."""

    code = "E_TOOL_DEFINITION"


class MissingExtraError(TercelError, ImportError):
    """A feature needs packages that the plain install leaves out."""

    code = "E_MISSING_EXTRA"

    def __init__(self, feature: str, extra: str) -> None:
        commands = [*_direct_install(extra), f'pip install ".[{extra}]" in a clone of tercel']
        super().__init__(
            f'{feature} needs the "{extra}" extra.', hint=f"run {', or '.join(commands)}."
        )


def _direct_install(extra: str) -> list[str]:
    """A command that needs no clone. It does not name tercel, which a registry may not have."""
    from importlib.metadata import PackageNotFoundError, requires

    try:
        needs = [line.partition(";") for line in requires("tercel") or ()]
    except PackageNotFoundError:
        return []
    wanted = [
        f'"{need.strip()}"' for need, _, when in needs if extra in when.replace('"', "'").split("'")
    ]
    return [f"pip install {' '.join(wanted)}"] if wanted else []


class MissingAnnotationsError(TercelError):
    """An orbital reads one that left no annotations, because that one failed."""

    code = "E_MISSING_ANNOTATIONS"


class CallError(TercelError):
    """The model's reply is not a valid call. The message is written for the model to read too."""

    def __init__(self, code: str, message: str, *, hint: str | None = None) -> None:
        super().__init__(message, code=code, hint=hint)


class ModelLoadError(TercelError):
    """A model could not be found, downloaded, converted or loaded."""

    code = "E_MODEL_LOAD"


class StorageError(TercelError):
    """The database cannot be used, or a file has no room. The message never quotes stored text."""

    code = "E_STORAGE"


class NotFoundError(TercelError, LookupError):
    """What was asked for is not in the memory, or not at the daemon."""

    code = "E_NOT_FOUND"


class BackendError(TercelError):
    """The engine or the server failed. `detail` is one line of at most 200 characters."""

    def __init__(self, code: str, detail: str, *, hint: str | None = None) -> None:
        detail = " ".join(detail.split())
        if len(detail) > _MAX_DETAIL_CHARS:
            detail = detail[: _MAX_DETAIL_CHARS - 1] + "…"
        super().__init__(detail, code=code, hint=hint)
        self.detail = detail
