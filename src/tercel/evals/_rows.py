"""The rows of a case file, each with its line, before anything is known of the tools."""

from __future__ import annotations

import ast
import csv
import io
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tercel._text import decode_text
from tercel.errors import TercelConfigError
from tercel.tools._json import show

FIELDS = ("query", "calls", "history", "tools", "id", "tags")

_COLUMNS = (*FIELDS, "tool", "arguments")
_DELIMITERS = ",;\t|"
_NAME_THE_ENCODING = "save it as UTF-8, or name its encoding: --encoding cp1251, for example."
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_NO_CALL = ("", "-", "none", "null")
_CONSTANTS = {"true": True, "false": False, "null": None}

_log = logging.getLogger("tercel.evals")


@dataclass(frozen=True)
class Row:
    """What stands at `line`: its `fields`, or the `problem` that kept them from being read."""

    line: int
    fields: Any = None
    problem: str | None = None


def read_rows(file: Path, encoding: str | None) -> list[Row]:
    text = _read_text(file, encoding)
    if file.suffix.lower() in (".jsonl", ".ndjson", ".json") or text.lstrip().startswith("{"):
        return list(_json_rows(text))
    return list(_table_rows(file, text)) if text.strip() else []


def _read_text(file: Path, encoding: str | None) -> str:
    if file.suffix.lower() in _WORKBOOKS:
        raise TercelConfigError(f"{file} is a workbook.", hint='save it as "CSV UTF-8".')
    try:
        data = file.read_bytes()
        text = data.decode(encoding) if encoding else decode_text(data, file, _NAME_THE_ENCODING)
    except OSError as error:
        raise TercelConfigError(f"cannot read cases from {file}: {error.strerror}.") from error
    except (LookupError, UnicodeError) as error:
        raise TercelConfigError(f"cannot read {file} as {encoding}: {error}.") from error
    # Not `splitlines`, which also cuts at separators that a JSON string may hold.
    return re.sub("\r+\n|\r", "\n", text.removeprefix("\ufeff"))


def _json_rows(text: str) -> Iterator[Row]:
    is_array = text.lstrip().startswith("[")
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.removeprefix("\ufeff").rstrip():  # Each of two joined files has a BOM.
            if is_array:
                problem = "this is a JSON array; write one case a line, with no commas."
                yield Row(number, problem=problem)
                return
            try:
                yield Row(number, _json(line, "the line"))
            except TercelConfigError as error:
                yield Row(number, problem=error.message)


def _json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        raise TercelConfigError(f"{what} is not valid JSON: {cause}{_advice(text)}.") from error
    except (ValueError, RecursionError) as error:
        raise TercelConfigError(f"{what} is nested too deeply, or has a huge number.") from error


def _advice(text: str) -> str:
    return "; write straight quotes in place of curly ones" if re.search("[“”„‘]", text) else ""


def _table_rows(file: Path, text: str) -> Iterator[Row]:
    lines = io.StringIO(text).readlines()
    start, delimiter, header = _find_header(file, lines)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        number = start + reader.line_num + 1
        try:
            cells = [cell.replace("\xa0", " ").strip() for cell in next(reader)]
            if any(cells) and _names(cells)[: len(header)] != header:
                yield Row(number, _fields(header, cells))
        except StopIteration:
            return
        except csv.Error as error:
            yield Row(number, problem=f"the row is not valid CSV: {error}.")
        except TercelConfigError as error:
            yield Row(number, problem=error.message)


def _find_header(file: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names the columns, which tells the delimiter too. Titles may precede."""
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            header = _names([cell.strip().strip('"') for cell in line.split(delimiter)])
            if "query" in header and ("calls" in header or "tool" in header):
                header = _names(
                    next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                )
                if twice := [name for name in _COLUMNS if header.count(name) > 1]:
                    raise TercelConfigError(f'{file}, line {number}: two columns are "{twice[0]}".')
                return number, delimiter, header
    raise TercelConfigError(
        f"{file} has no row that names the columns.",
        hint='name them "query" and "calls", or "query", "tool" and "arguments".',
    )


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().removeprefix("\ufeff").lower() for cell in cells]


def _fields(header: list[str], cells: list[str]) -> dict[str, Any]:
    if any(cells[len(header) :]):
        raise TercelConfigError(
            f"the row has {len(cells)} cells and the header {len(header)}; "
            "a cell that holds the delimiter needs quotes around it."
        )
    row = {name: cell for name, cell in zip(header, cells, strict=False) if name in _COLUMNS}
    tool, arguments = row.pop("tool", ""), row.pop("arguments", "")
    fields: dict[str, Any] = {**row, "calls": _calls(row.get("calls", ""))}
    if tool.lower() not in _NO_CALL:
        given = _json(arguments, '"arguments"') if arguments.lower() not in _NO_CALL else {}
        fields["calls"] = [*fields["calls"], {"name": tool, "arguments": given}]
    elif arguments.lower() not in (*_NO_CALL, "{}"):
        raise TercelConfigError('the row has "arguments" and no "tool".')
    for name in ("history", "tools"):
        if cell := fields.pop(name, ""):
            fields[name] = _json(cell, f'"{name}"')
    fields["tags"] = [tag.strip() for tag in re.split("[,;]", row.get("tags", "")) if tag.strip()]
    return fields


def _calls(cell: str) -> list[Any]:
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
            f"not {show(cell)}{_advice(cell)}."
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
