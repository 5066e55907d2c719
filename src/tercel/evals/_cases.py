"""From rows, in a file or in memory, to cases."""

from __future__ import annotations

import difflib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tercel.errors import TercelConfigError
from tercel.evals._case import Case
from tercel.evals._label import CallsLabel
from tercel.evals._rows import FIELDS, Row, read_rows
from tercel.messages import Message, ToolCall, as_messages
from tercel.tools import Registry, ToolLike, jsonable, load_tools
from tercel.tools._json import show

ToolsLike = Iterable[ToolLike] | str | os.PathLike[str] | None

_MAX_LISTED_ROWS = 20
_CALL_SHAPE = '{"name": ..., "arguments": {...}}'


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
    cases = _build(read_rows(file, encoding), tools, f"{file}, line", f"{file.stem}:")
    if not cases:
        raise TercelConfigError(
            f"{file} has no cases.", hint=f'a line reads {{"query": ..., "calls": [{_CALL_SHAPE}]}}'
        )
    return cases


def as_cases(rows: Iterable[Mapping[str, Any]], tools: ToolsLike = None) -> list[Case]:
    """Make cases of dicts that are shaped like the lines of a JSON Lines file."""
    return _build([Row(number, row) for number, row in enumerate(rows, 1)], tools, "case", "")


def _build(rows: list[Row], tools: ToolsLike, place: str, id_prefix: str) -> list[Case]:
    if isinstance(tools, str | os.PathLike):
        tools = load_tools(tools)
    shared = tools if tools is None or isinstance(tools, Registry) else Registry(tools)
    if shared is None and rows and all(_lacks_tools(row) for row in rows):
        raise TercelConfigError(
            "the cases have no tools.", hint="pass --tools FILE.py, or tools= in Python."
        )
    cases: dict[str, Case] = {}
    problems = []
    for row in rows:
        try:
            if row.problem:
                raise TercelConfigError(row.problem)
            case = _case(row.fields, shared, f"{id_prefix}{row.line}")
            if cases.setdefault(case.id, case) is not case:
                raise TercelConfigError(f"the id {show(case.id)} is used twice.")
        except TercelConfigError as error:
            problems.append((row.line, error.message))
        except RecursionError:
            problems.append((row.line, "the row is nested too deeply."))
    if problems:
        raise CaseError(place, problems)
    return list(cases.values())


def _lacks_tools(row: Row) -> bool:
    return isinstance(row.fields, Mapping) and "tools" not in row.fields


def _case(row: Any, shared: Registry | None, default_id: str) -> Case:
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
    label = CallsLabel([_call(call) for call in _listed(row, "calls")], tools)
    name = default_id if row.get("id") in (None, "") else str(row["id"])
    return Case(name, messages, tools, label, tags=tuple(map(str, _listed(row, "tags"))))


def _check_keys(row: Mapping[Any, Any]) -> None:
    """Let notes pass, but no slip that would quietly turn a label into "no call"."""
    unknown = [str(key) for key in row if key not in FIELDS]
    absent = [field for field in FIELDS if field not in row]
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


def _call(call: Any) -> ToolCall:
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
        try:
            arguments = json.loads(arguments.strip() or "{}")
        except ValueError as error:
            raise TercelConfigError(f"the arguments are not valid JSON: {error}.") from error
    if not isinstance(arguments, Mapping | None):
        raise TercelConfigError(f"the arguments must be an object, not {show(arguments)}.")
    return ToolCall(call["name"], jsonable(arguments or {}))
