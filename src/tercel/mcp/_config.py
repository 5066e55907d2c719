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
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from mcp import StdioServerParameters

from tercel._settings import is_seconds, require_type, user_path
from tercel._text import decode_text
from tercel.errors import TercelConfigError
from tercel.tools import show
from tercel.wire import Address

Program = StdioServerParameters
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
_TYPE_KEYS = ("type", "transport", "transportType")
_URL_KEYS = ("url", "serverUrl", "httpUrl")
_ONLY_FOR = {"command": ("args", "env", "cwd"), "url": ("headers",)}
_KEYS = (
    *("command", "args", "env", "cwd", "headers", "disabled", "enabled", "timeout", "prefix"),
    *("includeTools", "excludeTools", "disabledTools", *_TYPE_KEYS, *_URL_KEYS),
)
# Other clients' labels and approvals. Here only guards say what needs approval.
_IGNORED = ("alwaysAllow", "autoApprove", "description", "gallery", "name", "trust", "version")
_KINDS = {
    Mapping: 'an object, as in {"NAME": ...}',
    list | tuple: 'a list, as in ["one", "two"]',
    bool: "true or false, with no quotes",
    str | os.PathLike: "text",
}
_TWICE = object()  # The value of a repeated key, of which a dict would silently keep the last.
_MAX_TIMEOUT_SECONDS = 3600
_VARIABLE = re.compile(r"\$\{(?:(\w+):(?!-))?([A-Za-z_][\w.-]*|/)(?::-([^}]*))?\}")
# JSON reads "C:\temp" without complaint, with a tab in it.
_MANGLED_PATH = re.compile(r"\0|(?:^|=)[A-Za-z]:[\b\f\n\r\t]\S")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SECRET_NAME = re.compile("key|token|secret|passw|auth|credential", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^:/]*:([^/]+)@")

_log = logging.getLogger("tercel.mcp")


class Endpoint(NamedTuple):
    address: Address
    target: str
    headers: dict[str, str]
    is_sse: bool


@dataclass(frozen=True)
class ServerSpec:
    name: str
    place: Program | Endpoint = field(repr=False)
    timeout_seconds: float | None
    prefix: str
    included: list[str] | None
    excluded: list[str]
    secrets: list[str] = field(repr=False, compare=False)  # What no error may quote.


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


def _read(source: Any) -> Iterator[ServerSpec]:
    require_type("an MCP configuration", source, Mapping | str | os.PathLike, "a path or a dict")
    if isinstance(source, Mapping):
        document, place, folder = source, "the MCP configuration", Path.cwd()
    else:
        file = user_path(source)
        document, place, folder = _parse(file), str(file), file.absolute().parent
        if folder.name in _EDITOR_FOLDERS:
            folder = folder.parent
    document = _require(place, document, Mapping, _EXAMPLE)
    if isinstance(settings := document.get("mcp"), Mapping) and "servers" in settings:
        document = settings  # VS Code's settings.json.
    tables = {key: document[key] for key in ("mcpServers", "servers") if key in document}
    if not tables and not any(map(_is_server, document.values())):
        raise TercelConfigError(f'{place} has no "mcpServers" or "servers".', hint=_EXAMPLE)
    for key, table in (tables or {"mcpServers": document}).items():
        for name, values in _require(f'{place}: "{key}"', table, Mapping, _EXAMPLE).items():
            entry = _Entry(f"{place}: server {show(name)}", values, folder)
            if not entry.get("disabled", bool, False) and entry.get("enabled", bool, True):
                yield entry.read(str(name))


def _is_server(value: object) -> bool:
    keys = value if isinstance(value, Mapping) else ()
    return value is _TWICE or any(key in keys for key in ("command", *_URL_KEYS))


def _require(where: str, value: object, kind: Any, hint: str | None = None) -> Any:
    if value is _TWICE:
        raise TercelConfigError(f"{where} is given twice.", hint="keep one of them.")
    if not isinstance(value, kind):
        raise TercelConfigError(f"{where} must be {_KINDS[kind]}.", hint=hint)
    return value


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
        return json.loads(text, object_pairs_hook=_mark_repeats)
    except json.JSONDecodeError as error:
        hint = _BACKSLASH_HINT if "escape" in error.msg else None
        if text[error.pos : error.pos + 1] in tuple("'‘’“”"):
            hint = 'JSON takes only straight double quotes (").'
        place = f"{file}, line {error.lineno}, column {error.colno}"
        message = f"{place}: invalid JSON: {error.msg.removesuffix(' at')}."
        raise TercelConfigError(message, hint=hint) from None  # The cause holds the whole file.
    except (ValueError, RecursionError) as error:
        raise TercelConfigError(f"{file}: invalid JSON: {error}.") from None


def _mark_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        members[key] = _TWICE if key in members else value
    return members


def _blank(match: re.Match[str]) -> str:
    """Keep a string; turn anything else into spaces, so that errors keep their line and column."""
    return match[1] or re.sub(r".", " ", match[0])


def _secrets_in(args: Sequence[str]) -> Iterator[str]:
    """As in `--token X`, `--token=X`, `-e TOKEN=X`, `--header X` and `user:X@host`."""
    for before, word in pairwise(["", *args]):
        yield from _URL_PASSWORD.findall(word)
        name, _, value = word.partition("=")
        if value and _SECRET_NAME.search(name):
            yield value
        is_flag = before.startswith("-") and "=" not in before and not word.startswith("--")
        if is_flag and (before == "--header" or _SECRET_NAME.search(before)):
            yield word


class _Entry:
    """Reads `values`. `where` starts each message, and relative folders start at `folder`."""

    def __init__(self, where: str, values: object, folder: Path) -> None:
        self._where, self._folder = where, folder
        members = _require(where, values, Mapping, _EXAMPLE).items()
        self._values = {key: value for key, value in members if value is not None}
        self._secrets: list[str] = []

    def get(self, key: str, kind: Any, default: object) -> Any:
        return _require(f"{self._where}: {show(key)}", self._values.get(key, default), kind)

    def read(self, name: str) -> ServerSpec:
        for key in map(str, self._values):
            if key in _KEYS or key in _IGNORED or key.startswith(("_", "$", "//")):
                continue
            if near := difflib.get_close_matches(key.lower(), _KEYS, 1, cutoff=0.8):
                raise self._mistake(key, "is not a known key", f'did you mean "{near[0]}"?')
            _log.warning("%s: %s is not a known key, and is ignored.", self._where, show(key))
        included = self._list("includeTools") if "includeTools" in self._values else None
        excluded = self._list("excludeTools") + self._list("disabledTools")
        place, prefix = self._place(), self._text("prefix")
        return ServerSpec(name, place, self._timeout(), prefix, included, excluded, self._secrets)

    def _place(self) -> Program | Endpoint:
        type_key, url_key = self._spelling(_TYPE_KEYS), self._spelling(_URL_KEYS)
        transport = re.sub("[-_ ]|^streamable", "", self._text(type_key).lower())
        command, url = self._path("command"), self._text(url_key).strip()
        if bool(command) == bool(url):
            raise TercelConfigError(f'{self._where} needs either "command" or "url".')
        if transport and transport not in (("stdio",) if command else ("http", "sse")):
            problem = 'must be "stdio" with "command", or "http" or "sse" with "url"'
            raise self._mistake(type_key, problem)
        other = "url" if command else "command"
        for key in _ONLY_FOR[other]:
            if self._values.get(key):
                _log.warning('%s: "%s" is ignored without "%s".', self._where, key, other)
        return self._program(command) if command else self._endpoint(url_key, url, transport)

    def _program(self, command: str) -> Program:
        args, cwd, env = self._list("args"), self._path("cwd"), self._table("env")
        if " " in command and not args and not shutil.which(command):  # A whole command line.
            try:
                line = command.replace("\\", "\\\\") if os.name == "nt" else command
                command, *args = shlex.split(line)
            except ValueError:
                raise self._mistake("command", "has an unclosed quote") from None
        if not all(re.fullmatch(r"[^=\0]+", name) for name in env):
            raise self._mistake("env", "has a name that no variable can have")
        self._secrets += [value for name, value in env.items() if _SECRET_NAME.search(name)]
        self._secrets += [*_secrets_in(args), *_URL_PASSWORD.findall(" ".join(env.values()))]
        return Program(command=command, args=args, env=env, cwd=self._folder / cwd if cwd else None)

    def _endpoint(self, key: str, url: str, transport: str) -> Endpoint:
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
        query = [value for _, value in parse_qsl(parts.query)]
        self._secrets += [*headers.values(), *query, *(address.credentials or ())]
        return Endpoint(address, target, headers, is_sse)

    def _timeout(self) -> float | None:
        if not (text := self._text("timeout")):
            return None
        with suppress(ValueError):
            if is_seconds(value := float(text)):
                # Some clients count this key in milliseconds, and none allows more seconds.
                return value / 1000 if value > _MAX_TIMEOUT_SECONDS else value
        raise self._mistake("timeout", "must be a positive number of seconds")

    def _spelling(self, keys: Sequence[str]) -> str:
        return next((key for key in keys if key in self._values), keys[0])

    def _text(self, key: str) -> str:
        return self._expand(key, self._values.get(key, ""))

    def _path(self, key: str) -> str:
        if re.search(r"[\0-\x1f]", text := self._text(key).strip()):
            raise self._mistake(key, "holds a control character", _BACKSLASH_HINT)
        return os.path.expanduser(text)  # noqa: PTH111 (`Path` would drop a leading "./")

    def _list(self, key: str) -> list[str]:
        items = enumerate(self.get(key, list | tuple, ()))
        return [self._expand(f"{key}[{index}]", item) for index, item in items]

    def _table(self, key: str) -> dict[str, str]:
        items = self.get(key, Mapping, {}).items() if self._values.get(key) else ()
        return {str(k): self._expand(f"{key}.{k}", v) for k, v in items if v is not None}

    def _expand(self, key: str, value: object) -> str:
        if isinstance(value, int | float):
            return json.dumps(value)
        text: str = os.fspath(_require(f"{self._where}: {show(key)}", value, str | os.PathLike))
        if _MANGLED_PATH.search(text):
            raise self._mistake(key, "holds a control character", _BACKSLASH_HINT)
        return _VARIABLE.sub(lambda match: self._look_up(key, match), text)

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
        if value and _SECRET_NAME.search(name):
            self._secrets.append(value)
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
