"""The learned file: one JSON object with the cases, their hidden states, and the parts that help.

It holds no weights. Those are fitted from it in milliseconds, so they cannot outlive their cases.
"""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tercel._files import write_whole
from tercel._text import decode_text
from tercel.errors import TercelConfigError
from tercel.messages import Message, ToolCall, as_messages
from tercel.tools import Tool

_FORMAT = "tercel-learned"
_VERSION = 1


@dataclass
class Example:
    """A case, and what the router made of it.

    Attributes:
        state: the hidden state as base64 of 16-bit floats; empty if the backend has none, and
            `None` until it has been read.
        nearest: the tool that is most similar to the request.
        was_missed: the router got it wrong without learning.
        outcomes: what the router decided, for each piece of advice that has been tried.
    """

    id: str
    query: str
    calls: list[dict[str, Any]]
    history: list[dict[str, Any]] = field(default_factory=list)
    state: str | None = None
    nearest: str = ""
    was_missed: bool = False
    outcomes: dict[str, tuple[float, list[dict[str, Any]]]] = field(default_factory=dict)

    @property
    def messages(self) -> list[Message]:
        return [*as_messages(self.history), Message("user", self.query)]

    @property
    def plain_calls(self) -> list[ToolCall]:
        """With the first of the values that a label allows, and none that it leaves optional."""
        return [ToolCall(call["name"], _plain(call["arguments"])) for call in self.calls]

    @property
    def hidden(self) -> Any:
        import numpy as np

        return np.frombuffer(base64.b64decode(self.state), "<f2") if self.state else None

    @hidden.setter
    def hidden(self, state: Any) -> None:
        packed = b"" if state is None else state.clip(-6e4, 6e4).astype("<f2").tobytes()
        self.state = base64.b64encode(packed).decode()


@dataclass(frozen=True)
class Parts:
    """What cross-validation found to help. The defaults leave a router as it was.

    Attributes:
        margin: by how much the classifier's first choice must lead, to overrule the model.
        sureness: how often it is then right.
        values: whether the user's words for values are used.
        bar: the least confidence of a call to a tool that has cases.
        examples: whether doubt about a call is tried again, with the nearest cases in the prompt.
        declines: whether the classifier may also overrule a call with none.
    """

    margin: float | None = None
    values: bool = False
    bar: float = 0.0
    examples: bool = False
    declines: bool = True
    sureness: float = 0.9


@dataclass
class LearnedFile:
    """`fitted_for` is the `fingerprint` under which the examples were read."""

    examples: list[Example]
    fitted_for: str = ""
    parts: Parts | None = None

    @classmethod
    def read(cls, path: Path) -> LearnedFile:
        from pydantic import TypeAdapter

        hint = "make one with tercel learn CASES --tools FILE --out FILE."
        try:
            data = json.loads(decode_text(path.read_bytes(), path))
            if data["format"] != _FORMAT:
                raise LookupError(data["format"])
            if data["version"] != _VERSION:
                raise TercelConfigError(
                    f"{path} has version {data['version']}, and this tercel reads {_VERSION}.",
                    hint="upgrade tercel.",
                )
            read = TypeAdapter(cls).validate_python(data)
            if len({len(one.hidden) for one in read.examples if one.state}) > 1:
                raise ValueError("its hidden states differ in length")
            return read
        except TercelConfigError:
            raise
        except OSError as error:
            raise TercelConfigError(f"cannot read {path}: {error.strerror}.", hint=hint) from error
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            message = f"{path} is not a learned file, or is damaged."
            raise TercelConfigError(message, hint=hint) from error

    def write(self, path: Path) -> None:
        data = {"format": _FORMAT, "version": _VERSION, **asdict(self)}
        write_whole(path, json.dumps(data, ensure_ascii=False).encode(errors="backslashreplace"))

    def start_over(self, fitted_for: str) -> None:
        """Forget what another model, or this one with other tools, made of the examples."""
        if fitted_for != self.fitted_for:
            self.fitted_for = fitted_for
            for example in self.examples:
                example.state, example.outcomes = None, {}


def fingerprint(model: str, opening: Iterable[Message], tools: Iterable[Tool]) -> str:
    """A name for all that a hidden state depends on. A release may change the prompt."""
    shown = [version("tercel"), model, [m.content for m in opening], [t.to_dict() for t in tools]]
    return hashlib.sha256(json.dumps(shown, sort_keys=True).encode()).hexdigest()[:16]


def _plain(value: Any) -> Any:
    if not isinstance(value, dict):
        return list(map(_plain, value)) if isinstance(value, list) else value
    if "$any" in value:
        return _plain(value["$any"][0])
    given = ((k, v) for k, v in value.items() if not (isinstance(v, dict) and v.get("$optional")))
    return {key: _plain(item) for key, item in given}
