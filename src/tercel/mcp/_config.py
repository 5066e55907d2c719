"""The `mcpServers` file, as editors and other MCP clients save it."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tercel._text import decode_text
from tercel.errors import TercelConfigError
from tercel.mcp._entry import BACKSLASH_HINT, Entry, ServerSpec
from tercel.tools._json import show

Source = str | os.PathLike[str] | Mapping[str, Any]

_EXAMPLE = 'write {"mcpServers": {"NAME": {"command": "PROGRAM", "args": []}}}.'
_EDITOR_FOLDERS = (".vscode", ".cursor")
_STRING = r'("(?:[^"\\\n]|\\.)*+")'
# Comments, and the spaces that come with text pasted from a web page.
_FILLER = re.compile(rf"{_STRING}|//[^\n]*|/\*[\s\S]*?\*/|[\xa0\u200b]")
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[\]}}])")


def read_servers(config: Source | Sequence[Source]) -> list[ServerSpec]:
    """The servers that are not disabled. Raises `TercelConfigError` for any mistake in them."""
    found: dict[str, ServerSpec] = {}
    for source in config if isinstance(config, list | tuple) else [config]:
        for server in _read(source):
            if found.setdefault(server.name, server) != server:
                raise TercelConfigError(
                    f"two different MCP servers are named {show(server.name)}.", hint="rename one."
                )
    return list(found.values())


def _read(source: object) -> Iterator[ServerSpec]:
    if isinstance(source, Mapping):
        document, place, folder = source, "the MCP configuration", Path.cwd()
    elif isinstance(source, str | os.PathLike):
        file = Path(os.path.expanduser(source))  # noqa: PTH111 (`Path` raises for an unknown user)
        document, place, folder = _parse(file), str(file), file.absolute().parent
        if folder.name in _EDITOR_FOLDERS:
            folder = folder.parent
    else:
        kind = type(source).__name__
        raise TercelConfigError(f"an MCP configuration must be a path or a dict, not {kind}.")
    for name, values in _entries(document, place):
        where = f"{place}: server {show(name)}"
        if not isinstance(values, Mapping):
            raise TercelConfigError(f"{where} must be an object.", hint=_EXAMPLE)
        entry = Entry(where, values, folder)
        if not entry.is_disabled:
            for value in (values, *values.values()):
                _refuse_repeats(value, where)
            yield entry.read(str(name))


def _entries(document: object, place: str) -> Iterator[tuple[str, object]]:
    if not isinstance(document, Mapping):
        raise TercelConfigError(f"{place} must hold an object.", hint=_EXAMPLE)
    if isinstance(settings := document.get("mcp"), Mapping) and "servers" in settings:
        document = settings  # VS Code's settings.json.
    tables = {key: document[key] for key in ("mcpServers", "servers") if key in document}
    if not tables:
        if not any(isinstance(v, Mapping) and {"command", "url"} & {*v} for v in document.values()):
            raise TercelConfigError(f'{place} has no "mcpServers" or "servers".', hint=_EXAMPLE)
        tables = {"mcpServers": document}
    _refuse_repeats(document, place, among=tables)
    for key, table in tables.items():
        if not isinstance(table, Mapping):
            raise TercelConfigError(f'{place}: "{key}" must map names to servers.', hint=_EXAMPLE)
        _refuse_repeats(table, place)
        yield from table.items()


class _Object(dict[str, Any]):
    """A JSON object that knows its repeated keys, of which a dict silently keeps the last."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeated = [key for key, count in Counter(k for k, _ in pairs).items() if count > 1]


def _refuse_repeats(value: object, where: str, among: Mapping[str, Any] | None = None) -> None:
    for key in value.repeated if isinstance(value, _Object) else ():
        if among is None or key in among:
            raise TercelConfigError(f"{where} has {show(key)} twice.", hint="keep one of them.")


def _parse(file: Path) -> Any:
    try:
        data = file.read_bytes()
    except OSError as error:
        message = f"cannot read MCP servers from {file}: {error.strerror}."
        raise TercelConfigError(message) from error
    # Not a JSON5 parser, which would silently read the path "C:\Work" as "C:Work".
    text = re.sub(r"\r\n?", "\n", decode_text(data, file))
    text = _TRAILING_COMMA.sub(_blank, _FILLER.sub(_blank, text))
    if not text.strip():
        raise TercelConfigError(f"{file} is empty.", hint=_EXAMPLE)
    try:
        return json.loads(text, object_pairs_hook=_Object)
    except json.JSONDecodeError as error:
        hint = BACKSLASH_HINT if "escape" in error.msg else None
        if text[error.pos : error.pos + 1] in tuple("'‘’“”"):
            hint = 'JSON takes only straight double quotes (").'
        place = f"{file}, line {error.lineno}, column {error.colno}"
        message = f"{place}: invalid JSON: {error.msg.removesuffix(' at')}."
        raise TercelConfigError(message, hint=hint) from None  # The cause holds the whole file.
    except (ValueError, RecursionError) as error:
        raise TercelConfigError(f"{file}: invalid JSON: {error}.") from None


def _blank(match: re.Match[str]) -> str:
    """Keep a string; turn anything else into spaces, so that errors keep their line and column."""
    return match[1] or re.sub(r".", " ", match[0])
