"""Reference text for the system prompt."""

from __future__ import annotations

import html
import os
import re
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from tercel._settings import require_type
from tercel._text import decode_text
from tercel.errors import TercelConfigError

_TAG_START = re.compile(r"<(?=/?(?:knowledge|guidance)\b)", re.IGNORECASE)


@dataclass(frozen=True)
class Knowledge:
    """Text that follows the instructions, inside `<knowledge>` tags."""

    text: str
    _: KW_ONLY
    title: str | None = None

    def __post_init__(self) -> None:
        require_type("knowledge", self.text, str, "text")
        require_type("title", self.title, str | None, "text")
        if not self.text.strip():
            raise TercelConfigError("the knowledge is empty.")

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], *, title: str | None = None) -> Knowledge:
        """Read a text file, in whichever encoding and line ends an editor saved it."""
        try:
            text = decode_text(Path(path).expanduser().read_bytes(), str(path))
        except OSError as error:
            raise TercelConfigError(f"cannot read {path}: {error.strerror}.") from error
        if not text.strip():
            raise TercelConfigError(f"{path} is empty.")
        return cls(re.sub(r"\r\n?", "\n", text).strip(), title=title)

    def render(self) -> str:
        title = f' title="{html.escape(self.title)}"' if self.title else ""
        return f"<knowledge{title}>\n{_TAG_START.sub('&lt;', self.text.strip())}\n</knowledge>"
