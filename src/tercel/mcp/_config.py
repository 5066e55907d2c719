"""The `mcpServers` file, as editors and other MCP clients save it.

No message here quotes a value: it may be secret.
"""

from __future__ import annotations

import difflib
import json
import logging
import os
import re
import shlex
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from tercel._settings import is_seconds
from tercel._text import decode_text
from tercel.errors import TercelConfigError
from tercel.tools import show
from tercel.wire import Address

Source = str | os.PathLike[str] | Mapping[str, Any]

_EXAMPLE = 'write {"mcpServers": {"NAME": {"command": "PROGRAM", "args": []}}}.'
_EDITOR_FOLDERS = (".vscode", ".cursor")
_EDITOR_VARIABLES: dict[str, Callable[[Path], object]] = {
    **dict.fromkeys(("workspaceFolder", "workspaceRoot"), lambda folder: folder),
    **dict.fromkeys(("pathSeparator", "/"), lambda _: os.sep),
    "workspaceFolderBasename": lambda folder: folder.name,
    "cwd": lambda _: Path.cwd(),
    "userHome": lambda _: Path.home(),
}
_STRING = r'("(?:[^"\\\n]|\\.)*+")'
# Comments, and the spaces that come with text pasted from a web page.
_FILLER = re.compile(rf"{_STRING}|//[^\n]*|/\*[\s\S]*?\*/|[\xa0\u200b]")
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[\]}}])")

_BACKSLASH_HINT = 'write each backslash twice, as in "C:\\\\tools".'
_SPELLINGS = {
    "type": ("transport", "transportType"),
    "url": ("serverUrl", "httpUrl"),
    "excludeTools": ("disabledTools",),
}
_ONLY_FOR = {"command": ("args", "env", "cwd"), "url": ("headers",)}
_KEYS = (
    *("command", "args", "env", "cwd", "headers", "disabled", "enabled", "timeout", "prefix"),
    *("includeTools", *_SPELLINGS, *(key for keys in _SPELLINGS.values() for key in keys)),
)
# Other clients' labels and approvals. Here only guards say what needs approval.
_IGNORED = ("alwaysAllow", "autoApprove", "description", "gallery", "name", "trust", "version")
_TRANSPORTS = {"stdio": "stdio", "http": "http", "streamablehttp": "http", "sse": "sse"}
_MAX_TIMEOUT_SECONDS = 3600
_VARIABLE = re.compile(r"\$\{(?:(\w+):(?!-))?([A-Za-z_][\w.-]*|/)(?::-([^}]*))?\}")
# JSON reads "C:\temp" without complaint, with a tab in it.
_MANGLED_PATH = re.compile(r"(?:^|=)[A-Za-z]:[\b\f\n\r\t]\S")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SECRET_NAME = re.compile("key|token|secret|passw|auth|credential", re.IGNORECASE)

_log = logging.getLogger("tercel.mcp")


@dataclass(frozen=True)
class Program:
    command: str
    args: tuple[str, ...] = field(repr=False)
    env: dict[str, str] = field(repr=False)
    cwd: Path | None

    @property
    def secrets(self) -> list[str]:
        return [value for name, value in self.env.items() if _SECRET_NAME.search(name)]


@dataclass(frozen=True)
class Endpoint:
    address: Address
    target: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    is_sse: bool

    @property
    def secrets(self) -> list[str]:
        query = [value for _, value in parse_qsl(self.target.partition("?")[2])]
        return [*self.headers.values(), *query, *(self.address.credentials or ())]


@dataclass(frozen=True)
class ServerSpec:
    name: str
    place: Program | Endpoint
    timeout_seconds: float | None
    prefix: str
    included: tuple[str, ...] | None
    excluded: tuple[str, ...]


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
        entry = _Entry(where, values, folder)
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
        hint = _BACKSLASH_HINT if "escape" in error.msg else None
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


class _Entry:
    """Reads `values`. `where` starts each message, and relative folders start at `folder`."""

    def __init__(self, where: str, values: Mapping[str, Any], folder: Path) -> None:
        self._where, self._folder = where, folder
        self._values = {key: value for key, value in values.items() if value is not None}

    @property
    def is_disabled(self) -> bool:
        return self._flag("disabled", False) or not self._flag("enabled", True)

    def read(self, name: str) -> ServerSpec:
        self._check_keys()
        return ServerSpec(
            name,
            self._place(),
            self._timeout(),
            self._text("prefix"),
            self._list("includeTools") if "includeTools" in self._values else None,
            self._list(self._spelling("excludeTools")),
        )

    def _check_keys(self) -> None:
        for key in map(str, self._values):
            if key in _KEYS or key in _IGNORED or key.startswith(("_", "$", "//")):
                continue
            if near := difflib.get_close_matches(key.lower(), _KEYS, 1, cutoff=0.8):
                raise self._mistake(key, "is not a known key", f'did you mean "{near[0]}"?')
            _log.warning("%s: %s is not a known key, and is ignored.", self._where, show(key))

    def _place(self) -> Program | Endpoint:
        type_key, url_key = self._spelling("type"), self._spelling("url")
        written = re.sub("[-_ ]", "", self._text(type_key).lower())
        if written and written not in _TRANSPORTS:
            raise self._mistake(type_key, 'must be "stdio", "http" or "sse"')
        command, url = self._path("command"), self._text(url_key).strip()
        if bool(command) == bool(url):
            raise TercelConfigError(f'{self._where} needs either "command" or "url".')
        transport = _TRANSPORTS.get(written)
        if transport and (transport == "stdio") != bool(command):
            raise self._mistake(type_key, f'does not go with "{"command" if command else url_key}"')
        other = "url" if command else "command"
        for key in _ONLY_FOR[other]:
            if self._values.get(key):
                _log.warning('%s: "%s" is ignored without "%s".', self._where, key, other)
        return self._program(command) if command else self._endpoint(url_key, url, transport)

    def _program(self, command: str) -> Program:
        args, cwd, env = self._list("args"), self._path("cwd"), self._table("env")
        if " " in command and not args and not shutil.which(command):  # A whole command line.
            try:
                words = shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
            except ValueError:
                raise self._mistake("command", "has an unclosed quote") from None
            command, args = words[0], tuple(words[1:])
        if not all(re.fullmatch(r"[^=\0]+", name) for name in env):
            raise self._mistake("env", "has a name that no variable can have")
        return Program(command, args, env, self._folder / cwd if cwd else None)

    def _endpoint(self, key: str, url: str, transport: str | None) -> Endpoint:
        hint = "write it as http://HOST:PORT/PATH or https://HOST/PATH."
        try:
            parts = urlsplit(url)
            address = Address.parse(f"{parts.scheme}://{parts.netloc}", default_port=80)
        except ValueError:
            raise self._mistake(key, "is not an http or https address", hint) from None
        if not parts.hostname:
            raise self._mistake(key, "has no host", hint)
        headers = {name: value.strip() for name, value in self._table("headers").items()}
        for name, value in headers.items():
            if not _HEADER_NAME.fullmatch(name):
                raise self._mistake("headers", "has a name that no header can have")
            if not (value.isascii() and value.isprintable()):
                raise self._mistake(f"headers.{name}", "must be one line of ASCII")
        is_sse = transport == "sse" if transport else parts.path.rstrip("/").endswith("/sse")
        target = f"{parts.path}?{parts.query}" if parts.query else parts.path
        return Endpoint(address, target, headers, is_sse)

    def _timeout(self) -> float | None:
        if (value := self._values.get("timeout")) is None:
            return None
        if isinstance(value, str):
            with suppress(ValueError):
                value = float(self._text("timeout"))
        if not is_seconds(value):
            raise self._mistake("timeout", "must be a positive number of seconds")
        # Some clients count this key in milliseconds, and none allows more seconds than these.
        return float(value / 1000 if value > _MAX_TIMEOUT_SECONDS else value)

    def _spelling(self, key: str) -> str:
        return next((one for one in (key, *_SPELLINGS[key]) if one in self._values), key)

    def _flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self._values.get(key, default), bool):
            raise self._mistake(key, "must be true or false, with no quotes")
        return value

    def _text(self, key: str) -> str:
        if not isinstance(value := self._values.get(key, ""), str | os.PathLike):
            raise self._mistake(key, "must be text")
        return self._expand(key, value)

    def _path(self, key: str) -> str:
        if re.search(r"[\0-\x1f]", text := self._text(key).strip()):
            raise self._mistake(key, "holds a control character", _BACKSLASH_HINT)
        return os.path.expanduser(text)  # noqa: PTH111 (`Path` would drop a leading "./")

    def _list(self, key: str) -> tuple[str, ...]:
        if not isinstance(items := self._values.get(key, ()), list | tuple):
            raise self._mistake(key, "must be a list", 'write it as ["one", "two"].')
        return tuple(self._expand(f"{key}[{index}]", item) for index, item in enumerate(items))

    def _table(self, key: str) -> dict[str, str]:
        if not isinstance(table := self._values.get(key) or {}, Mapping):
            raise self._mistake(key, "must be an object", 'write it as {"NAME": "value"}.')
        return {str(k): self._expand(f"{key}.{k}", v) for k, v in table.items() if v is not None}

    def _expand(self, key: str, value: object) -> str:
        if isinstance(value, int | float):
            return json.dumps(value)
        if not isinstance(value, str | os.PathLike) or "\0" in os.fspath(value):
            raise self._mistake(key, "must be text")
        if _MANGLED_PATH.search(os.fspath(value)):
            raise self._mistake(key, "holds a control character", _BACKSLASH_HINT)
        return _VARIABLE.sub(lambda match: self._look_up(key, match), os.fspath(value))

    def _look_up(self, key: str, match: re.Match[str]) -> str:
        kind, name, default = match.groups()
        if kind not in (None, "env"):
            hint = "put the value in an environment variable, and write ${NAME}."
            raise self._mistake(key, f"uses ${{{kind}:{name}}}, which only an editor knows", hint)
        if kind is None and name in _EDITOR_VARIABLES:
            return str(_EDITOR_VARIABLES[name](self._folder))
        value = os.environ.get(name)
        if kind is None and key.startswith("args") and name in (own := self._table("env")):
            if default is None and self._is_bridged_header(key):
                return match[0]
            value = own[name]
        if default is not None:
            return value or default
        if value is None:
            hint = f"set it, or give a default: ${{{name}:-VALUE}}."
            raise self._mistake(key, f"needs the environment variable {name}", hint)
        return value

    def _is_bridged_header(self, key: str) -> bool:
        """mcp-remote fills in its headers itself, which keeps a key off its command line."""
        before = [self._values["command"], *self._values["args"][: int(key[len("args[") : -1])]]
        return before[-1] == "--header" and any("mcp-remote" in str(word) for word in before)

    def _mistake(self, key: str, problem: str, hint: str | None = None) -> TercelConfigError:
        return TercelConfigError(f"{self._where}: {show(key)} {problem}.", hint=hint)
