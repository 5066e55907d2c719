"""What to ask the user. Each ends in a question mark, which is how the reply is tied to it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tercel.messages import ToolCall
from tercel.routing.english import split_name
from tercel.routing.ground import Parameter, TracedCall

_MAX_CHOICES = 8
_MAX_NOTE_CHARS = 80
_MAX_QUESTION_CHARS = 200


def wording_of(call: TracedCall) -> str:
    """What `call` lacks, as in "the room (kitchen or hall)"."""
    return _listed([_describe(parameter) for parameter in call.missing], "and")


def question_for(call: TracedCall, worded: str = "") -> str:
    """The model's own question, `worded`, if it is one; and else a plain one in English."""
    question = worded.strip()
    is_plain = len(question) <= _MAX_QUESTION_CHARS and not {*"[]=\n"} & {*question}
    if not is_plain or not question.endswith(("?", "？", "؟")):
        return f"To {_words(call.tool.name)}, I need {wording_of(call)}. Can you tell me?"
    unnamed = [
        _choices(parameter)
        for parameter in call.missing
        if not all(_words(str(choice)) in question.lower() for choice in parameter.choices)
    ]
    listed = "; ".join(filter(None, unnamed))
    return f"{question[:-1]} ({listed}){question[-1]}" if listed else question


def confirmation(calls: Sequence[ToolCall]) -> str:
    """Never the model's words: the user agrees to exactly these values."""
    steps = (
        _words(call.name) + (f" ({_show(call.arguments)})" if call.arguments else "")
        for call in calls
    )
    return f"Do you want me to {', then '.join(steps)}?"


def _show(value: Any) -> str:
    if isinstance(value, Mapping):
        pairs = (
            (_words(key), f"({_show(item)})" if isinstance(item, Mapping) else _show(item))
            for key, item in value.items()
        )
        return ", ".join(f"{key}: {shown}" for key, shown in pairs)
    if isinstance(value, list):
        return _listed([_show(item) for item in value], "and") or "nothing"
    if value is None or isinstance(value, bool):
        return {None: "none", True: "yes", False: "no"}[value]
    return f"“{value}”" if isinstance(value, str) else str(value)


def _describe(parameter: Parameter) -> str:
    note = " ".join(parameter.description.split()).partition(". ")[0].rstrip(".")
    if len(note) > _MAX_NOTE_CHARS:
        note = ""
    note = _choices(parameter) or (note[0].lower() + note[1:] if note[1:2].islower() else note)
    return f"the {_words(parameter.name)}" + (f" ({note})" if note else "")


def _choices(parameter: Parameter) -> str:
    return _listed(map(str, parameter.choices), "or") * (len(parameter.choices) <= _MAX_CHOICES)


def _words(name: str) -> str:
    return split_name(name).lower() or name


def _listed(items: Iterable[str], joiner: str) -> str:
    *first, last = list(items) or [""]
    return f" {joiner} ".join(filter(None, [", ".join(first), last]))
