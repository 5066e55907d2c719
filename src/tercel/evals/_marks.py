"""Making a case of a decision that a user has marked right, or has corrected.

A case ends with a request, so the decision is the first of its turn.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tercel.errors import CallError, TercelConfigError
from tercel.evals._case import Case, digest, written
from tercel.evals._cases import CaseError, as_cases, parse_calls, read_rows
from tercel.messages import Message, ToolCall
from tercel.storage import marks_file as marks_file
from tercel.storage import put_mark, strings_in
from tercel.tools import Registry, ToolLike

_RECENT_TURNS = 3

Correction = str | Sequence[Mapping[str, Any]]


class PastTurn(NamedTuple):
    """A request and all that followed it, as the orbitals left them."""

    messages: Sequence[Message]
    is_blocked: bool = False


def marked_cases(tools: Iterable[ToolLike]) -> list[Case]:
    """The marked decisions that were made among `tools`, or some of them."""
    registry, file = Registry(tools), marks_file()
    rows = [row for _, row in read_rows(file, None)] if file.exists() else []
    names = set(registry.names)
    ours = [row for row in rows if not isinstance(row, dict) or {*row.get("offered", ())} <= names]
    if not ours:
        hint = "mark some with /right or /wrong in tercel chat, or on the web page."
        raise TercelConfigError(f"{file} has no marks for these tools.", hint=hint)
    return as_cases(ours, registry)


def mark_turn(
    turns: Sequence[PastTurn],
    tools: Registry,
    correction: Correction | None = None,
    *,
    session_id: str | None = None,
    guards_output: bool = False,
) -> list[ToolCall]:
    """Store the last of `turns` as a case, and return the calls that it needs.

    Args:
        correction: the right calls, as in a row or a CSV cell. `None` keeps those that were made.
        guards_output: keep only words of the history, since no output orbital saw its results.
    """
    *before, (messages, is_blocked) = turns
    query, decision = messages[0].content, messages[1] if messages[1:] else None
    if is_blocked and not (decision and decision.calls):
        raise TercelConfigError("a guard stopped this turn, so it cannot be marked.")
    whole = [one.messages for one in before if one.messages[1:] and not one.is_blocked]
    earlier = list(map(_words, whole)) if guards_output else whole
    if correction is not None:
        calls = _checked(query, correction, tools)
    elif decision is None:
        hint = "answer its question first, or give the right call."
        raise TercelConfigError("this turn has neither made a call nor answered.", hint=hint)
    else:
        calls = _checked(query, list(map(vars, decision.calls)), tools)
        if _values(calls, whole) - _values(calls, [*earlier, messages[:1]]):
            message = "the call has a value from a result that the output guards did not check."
            raise TercelConfigError(message, hint="give the right call yourself.")
    end = len(earlier)
    while end and earlier[end - 1][0].content == query:  # These were tries at the same request.
        end -= 1
    recent = range(max(end - _RECENT_TURNS, 0), end)
    kept = set(recent)
    for index in reversed(range(recent.start)):  # An older turn stays if it gave a value.
        known = _values(calls, [messages[:1], *(earlier[at] for at in kept)])
        if _values(calls, [earlier[index]]) - known:
            kept.add(index)
    put_mark(
        {
            "id": f"mark-{digest([query, [earlier[at][0].content for at in recent]])}",
            "query": query,
            "calls": written(calls),
            "history": [one.to_dict() for at in sorted(kept) for one in earlier[at]],
            "tags": ["marked"],
            "offered": [tool.name for tool in tools],
            "session": session_id,
        }
    )
    return calls


def _checked(query: str, given: Correction, tools: Registry) -> list[ToolCall]:
    """The calls with the values that their tools would get. The file must be able to load them."""
    row = {"query": query, "calls": parse_calls(given.strip()) if isinstance(given, str) else given}
    try:
        named = [(one["name"], one["arguments"]) for one in as_cases([row], tools)[0].label.calls]
        return [ToolCall(name, tools.get(name).coerce(arguments)) for name, arguments in named]
    except CaseError as error:
        raise TercelConfigError(error.problems[0][1], code=error.code) from error
    except CallError as error:
        raise TercelConfigError(error.message, code=CaseError.code) from error


def _words(turn: Sequence[Message]) -> Sequence[Message]:
    spoken = [replace(one, calls=()) for one in turn if one.role != "tool" and one.content]
    # Without a reply, its request would read as the start of the next one.
    return spoken if spoken[1:] else [*spoken, Message("assistant", "Done.")]


def _values(calls: Sequence[ToolCall], turns: Sequence[Sequence[Message]]) -> set[str]:
    """Those values of `calls` that stand in `turns`."""
    text = "\n".join(message.content for turn in turns for message in turn).casefold()
    values = strings_in([list(call.arguments.values()) for call in calls])
    return {value for value in values if value.casefold() in text}
