"""What to ask the user. Each ends in a question mark, which is how the reply is tied to it."""

from __future__ import annotations

from collections.abc import Sequence

from tercel.messages import ToolCall
from tercel.routing._grounding import Parameter, TracedCall
from tercel.routing._syntax import write_calls
from tercel.routing._words import split_name
from tercel.tools import Tool

_MAX_CHOICES = 8
_MAX_NOTE_CHARS = 80


def ask_for_values(call: TracedCall) -> str:
    wanted = _listed([_describe(parameter) for parameter in call.missing], "and")
    return f"What {wanted}{_purpose(call.tool)}"


def asks_values_for(text: str, tool: Tool) -> bool:
    return text.endswith(_purpose(tool))


def _purpose(tool: Tool) -> str:
    return f" should I use to {split_name(tool.name).lower()}?"


def ask_to_confirm(calls: Sequence[ToolCall]) -> str:
    return f"Do you want me to run {write_calls(calls, 'python')[1:-1]}?"


def _describe(parameter: Parameter) -> str:
    name = split_name(parameter.name).lower() or parameter.name
    if 0 < len(parameter.choices) <= _MAX_CHOICES:
        return f"{name} ({_listed([str(choice) for choice in parameter.choices], 'or')})"
    note = " ".join(parameter.description.split()).partition(". ")[0].rstrip(".")
    if not note or len(note) > _MAX_NOTE_CHARS:
        return name
    return f"{name} ({note[0].lower() + note[1:] if note[1:2].islower() else note})"


def _listed(items: Sequence[str], joiner: str) -> str:
    return f" {joiner} ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
