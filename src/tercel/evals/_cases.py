"""Cases from a user's file: its rows, as JSON Lines or a table, and their checks."""

from __future__ import annotations

import ast
import csv
import difflib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tercel._text import decode_text
from tercel.errors import CallError, TercelConfigError
from tercel.evals._case import CallsLabel, Case
from tercel.messages import Message, ToolCall, as_messages
from tercel.tools import Registry, ToolLike, jsonable, load_tools, show

ToolsLike = Iterable[ToolLike] | str | os.PathLike[str] | None

_MAX_LISTED_ROWS = 20
_CALL_SHAPE = '{"name": ..., "arguments": {...}}'
_FIELDS = ("query", "calls", "history", "tools", "id", "tags")
_COLUMNS = (*_FIELDS, "tool", "arguments")
_DELIMITERS = ",;\t|"
_NAME_THE_ENCODING = "save it as UTF-8, or name its encoding: --encoding cp1251, for example."
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_NO_CALL = ("", "-", "none", "null")
_CONSTANTS = {"true": True, "false": False, "null": None}

Row = tuple[int, Any]
"""A line's number, with its fields or the `TercelConfigError` that kept them from being read."""

T = TypeVar("T")


class CaseError(TercelConfigError):
    """Some rows are not cases. `problems` holds the line and the cause of each."""

    code = "E_BAD_CASE"

    def __init__(self, place: str, problems: list[tuple[int, str]]) -> None:
        lines = [f"{place} {line}: {cause}" for line, cause in problems[:_MAX_LISTED_ROWS]]
        if len(problems) > _MAX_LISTED_ROWS:
            lines.append(f"and {len(problems) - _MAX_LISTED_ROWS} more.")
        if len(problems) > 1:
            lines.insert(0, f"{len(problems)} rows are not valid.")
        super().__init__("\n".join(lines))
        self.problems = problems


def load_cases(
    path: str | os.PathLike[str], tools: ToolsLike = None, *, encoding: str | None = None
) -> list[Case]:
    """Read the cases in a JSON Lines or CSV file, and check each label against its tool.

    Args:
        tools: the tools, or their file. It may be left out if every row has `tools` of its own.
        encoding: the file's encoding, where it is neither UTF-8 nor UTF-16 with a byte-order mark.

    Raises:
        CaseError: naming every bad row.
    """
    file = Path(path)
    cases = _cases(read_rows(file, encoding), tools, f"{file}, line", f"{file.stem}:")
    if not cases:
        raise TercelConfigError(
            f"{file} has no cases.", hint=f'a line reads {{"query": ..., "calls": [{_CALL_SHAPE}]}}'
        )
    return cases


def as_cases(rows: Iterable[Mapping[str, Any]], tools: ToolsLike = None) -> list[Case]:
    """Make cases of dicts that are shaped like the lines of a JSON Lines file."""
    return _cases(list(enumerate(rows, 1)), tools, "case", "")


def _cases(rows: list[Row], tools: ToolsLike, place: str, id_prefix: str) -> list[Case]:
    if isinstance(tools, str | os.PathLike):
        tools = load_tools(tools)
    shared = tools if tools is None or isinstance(tools, Registry) else Registry(tools)
    lack_tools = (isinstance(row, Mapping) and "tools" not in row for _, row in rows)
    if shared is None and rows and all(lack_tools):
        raise TercelConfigError(
            "the cases have no tools.", hint="pass --tools FILE.py, or tools= in Python."
        )
    return build(rows, partial(_case, shared), place, id_prefix)


def build(rows: Iterable[Row], make: Callable[[Any, str], T], place: str, prefix: str) -> list[T]:
    """What `make` makes of each row's fields and default id. Raises `CaseError`."""
    made: dict[str, T] = {}
    problems = []
    for line, fields in rows:
        try:
            if isinstance(fields, TercelConfigError):
                raise fields
            one: Any = make(fields, f"{prefix}{line}")
            if made.setdefault(one.id, one) is not one:
                raise TercelConfigError(f"the id {show(one.id)} is used twice.")
        except (TercelConfigError, CallError) as error:
            problems.append((line, error.message))
        except RecursionError:
            problems.append((line, "the row is nested too deeply."))
    if problems:
        raise CaseError(place, problems)
    return list(made.values())


def validated(kind: type[T], fields: Any) -> T:
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(kind).validate_python(fields)
    except ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].replace("Unexpected keyword argument", "there is no such field")
        place = ".".join(map(str, first["loc"]))
        raise TercelConfigError(f'"{place}": {cause.replace("valid tuple", "list")}.') from error


def _case(shared: Registry | None, row: Any, default_id: str) -> Case:
    if not isinstance(row, Mapping):
        raise TercelConfigError(f'a case must be an object with a "query", not {show(row)}.')
    _check_keys(row)
    query = row.get("query")
    if not isinstance(query, str) or not query.strip():
        raise TercelConfigError('"query" must hold the text of the request.')
    tools = shared if row.get("tools") is None else Registry(_listed(row, "tools"))
    if tools is None:
        raise TercelConfigError('the row has no "tools", and none were given for the whole file.')
    messages = (*as_messages(_listed(row, "history")), Message("user", query))
    label = CallsLabel([as_call(call) for call in _listed(row, "calls")], tools)
    name = default_id if row.get("id") in (None, "") else str(row["id"])
    return Case(name, messages, tools, label, tags=tuple(map(str, _listed(row, "tags"))))


def _check_keys(row: Mapping[Any, Any]) -> None:
    """Let notes pass, but no slip that would quietly turn a label into "no call"."""
    unknown = [str(key) for key in row if key not in _FIELDS]
    absent = [field for field in _FIELDS if field not in row]
    for key in unknown:
        if near := difflib.get_close_matches(key.lower(), absent, 1, cutoff=0.85):
            raise TercelConfigError(f'there is a field {show(key)}; write "{near[0]}".')
    if unknown and "query" in row and "calls" not in row:
        raise TercelConfigError(
            f'there is a field {show(unknown[0])} and no "calls"; '
            'write "calls": [] if none may be made.'
        )


def _listed(row: Mapping[str, Any], field: str) -> list[Any]:
    value = row.get(field)
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, str if field == "tags" else Mapping):
        return [value]
    if value is not None:
        raise TercelConfigError(f'"{field}" must be a list, not {show(value)}.')
    return []


def as_call(call: Any) -> ToolCall:
    if isinstance(call, ToolCall):
        return call
    if isinstance(call, Mapping) and isinstance(call.get("function"), Mapping):
        call = call["function"]
    if not isinstance(call, Mapping) or not isinstance(call.get("name"), str):
        raise TercelConfigError(f"a call must be {_CALL_SHAPE}, not {show(call)}.")
    if unknown := [key for key in call if key not in ("name", "arguments", "id", "type")]:
        raise TercelConfigError(f"a call must be {_CALL_SHAPE}, with no {show(unknown[0])}.")
    arguments = call.get("arguments")
    if isinstance(arguments, str):  # As OpenAI's logs have them.
        arguments = _json(arguments.strip() or "{}", '"arguments"')
    if not isinstance(arguments, Mapping | None):
        raise TercelConfigError(f"the arguments must be an object, not {show(arguments)}.")
    return ToolCall(call["name"], jsonable(arguments or {}))


def read_rows(file: Path, encoding: str | None, *, only_json: bool = False) -> list[Row]:
    if file.suffix.lower() in _WORKBOOKS:
        raise TercelConfigError(f"{file} is a workbook.", hint='save it as "CSV UTF-8".')
    try:
        data = file.read_bytes()
        text = data.decode(encoding) if encoding else decode_text(data, file, _NAME_THE_ENCODING)
    except OSError as error:
        raise TercelConfigError(f"cannot read cases from {file}: {error.strerror}.") from error
    except (LookupError, UnicodeError) as error:
        raise TercelConfigError(f"cannot read {file} as {encoding}: {error}.") from error
    # Not `splitlines`, which also cuts at separators that a JSON string may hold. Each of two
    # joined files has its byte-order mark.
    lines = [line.removeprefix("\ufeff") + "\n" for line in re.split("\r*\n|\r", text)]
    filled = [(number, line.rstrip()) for number, line in enumerate(lines, 1) if line.strip()]
    start = filled[0][1].lstrip()[0] if filled else "{"
    if not (only_json or start == "{" or file.suffix.lower() in (".jsonl", ".ndjson", ".json")):
        return list(_table_rows(file, lines))
    if start == "[":
        problem = "this is a JSON array; write one case a line, with no commas."
        raise CaseError(f"{file}, line", [(filled[0][0], problem)])
    return [(number, _value_or_error(_json, line, "the line")) for number, line in filled]


def _value_or_error(read: Callable[..., Any], *given: Any) -> Any:
    try:
        return read(*given)
    except TercelConfigError as error:
        return error


def _json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}{_quotes_hint(text)}"
        raise TercelConfigError(f"{what} is not valid JSON: {cause}.") from error
    except (ValueError, RecursionError) as error:
        raise TercelConfigError(f"{what} is nested too deeply, or has a huge number.") from error


def _quotes_hint(text: str) -> str:
    return "; write straight quotes in place of curly ones" if re.search("[“”„‘]", text) else ""


def _table_rows(file: Path, lines: list[str]) -> Iterator[Row]:
    start, delimiter, header = _find_header(file, lines)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        number = start + reader.line_num + 1
        try:
            cells = [cell.replace("\xa0", " ").strip() for cell in next(reader)]
            if any(cells) and _names(cells)[: len(header)] != header:
                yield number, _value_or_error(_fields, header, cells)
        except StopIteration:
            return
        except csv.Error as error:
            yield number, TercelConfigError(f"the row is not valid CSV: {error}.")


def _find_header(file: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names the columns, which tells the delimiter too. Titles may precede."""
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            header = _names([cell.strip().strip('"') for cell in line.split(delimiter)])
            if "query" in header and ("calls" in header or "tool" in header):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                header = _names(cells)
                if twice := [name for name in _COLUMNS if header.count(name) > 1]:
                    raise TercelConfigError(f'{file}, line {number}: two columns are "{twice[0]}".')
                return number, delimiter, header
    raise TercelConfigError(
        f"{file} has no row that names the columns.",
        hint='name them "query" and "calls", or "query", "tool" and "arguments".',
    )


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _fields(header: list[str], cells: list[str]) -> dict[str, Any]:
    if any(cells[len(header) :]):
        raise TercelConfigError(
            f"the row has {len(cells)} cells and the header {len(header)}; "
            "a cell that holds the delimiter needs quotes around it."
        )
    row = {name: cell for name, cell in zip(header, cells, strict=False) if name in _COLUMNS}
    tool, arguments = row.pop("tool", ""), row.pop("arguments", "")
    fields: dict[str, Any] = {**row, "calls": parse_calls(row.get("calls", ""))}
    if tool.lower() not in _NO_CALL:
        given = arguments if arguments.lower() not in _NO_CALL else {}
        fields["calls"].append({"name": tool, "arguments": given})
    elif arguments.lower() not in (*_NO_CALL, "{}"):
        raise TercelConfigError('the row has "arguments" and no "tool".')
    for name in ("history", "tools"):
        if cell := fields.pop(name, ""):
            fields[name] = _json(cell, f'"{name}"')
    fields["tags"] = [tag.strip() for tag in re.split("[,;]", row.get("tags", "")) if tag.strip()]
    return fields


def parse_calls(cell: str) -> list[Any]:
    """Read a cell of JSON, or of calls as Python writes them, which are easier to type."""
    if cell.lower() in _NO_CALL:
        return []
    if re.match(r"\[?\s*[{\]]", cell):
        value = _json(cell, '"calls"')
        return value if isinstance(value, list) else [value]
    try:
        return [call for line in ast.parse(cell).body for call in _python_calls(line)]
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise TercelConfigError(
            f'"calls" must be JSON, or read like name(city="Oslo", days=2), '
            f"not {show(cell)}{_quotes_hint(cell)}."
        ) from error


def _python_calls(node: ast.AST) -> Iterator[dict[str, Any]]:
    match node:
        case ast.Expr(value):
            yield from _python_calls(value)
        case ast.List(items) | ast.Tuple(items):
            for item in items:
                yield from _python_calls(item)
        case ast.Call(function, [], keywords):
            arguments = {word.arg: ast.literal_eval(_Json().visit(word.value)) for word in keywords}
            if None in arguments or len(arguments) < len(keywords):
                raise ValueError("each argument needs a name of its own")
            yield {"name": ast.unparse(function), "arguments": arguments}
        case _:
            raise ValueError("not a call")


class _Json(ast.NodeTransformer):
    """Lets `true`, `false` and `null` stand among Python's literals."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        name = node.id.lower()
        return ast.Constant(_CONSTANTS[name]) if name in _CONSTANTS else node
