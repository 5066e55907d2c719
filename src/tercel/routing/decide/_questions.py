"""What to ask the user. Each ends in a question mark, which is how the reply is tied to it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tercel.messages import ToolCall
from tercel.routing.decode import Asker
from tercel.routing.english import split_name
from tercel.routing.ground import Parameter, TracedCall

_MAX_CHOICES = 8
_MAX_NOTE_CHARS = 80
_MARKS = ("?", "？", "؟")


def question_for(call: TracedCall, asker: Asker | None) -> str:
    """The model words it, so that it is in the user's language. With no `asker`, it is English."""
    lacking = _listed([_describe(parameter) for parameter in call.missing], "and")
    question = ""
    if asker:  # Left to itself, the model may take the language of a worked example.
        is_english = asker.check("english") >= 0
        # The model would only copy long choices, slowly.
        names = _listed([f"the {in_words(one.name)}" for one in call.missing], "and")
        about = lacking if len(lacking) <= _MAX_NOTE_CHARS else names
        question = asker.line("missing_in_english" if is_english else "missing", about)
    if not question.endswith(_MARKS):
        return f"To {in_words(call.tool.name)}, I need {lacking}. Can you tell me?"
    unnamed = [
        _choices(parameter)
        for parameter in call.missing
        if not all(in_words(str(choice)) in question.lower() for choice in parameter.choices)
    ]
    return _with_note(question, "; ".join(filter(None, unnamed)))


def confirmation(calls: Sequence[ToolCall], asker: Asker | None) -> str:
    """The calls are never in the model's words: the user agrees to exactly these values."""
    steps = ", then ".join(map(tell, calls))
    if asker and asker.check("english") < 0:
        names = ", then ".join(in_words(call.name) for call in calls)
        if (question := asker.translated(f"Do you want me to {names}?")).endswith(_MARKS):
            return _with_note(question, steps)
    return f"Do you want me to {steps}?"


def tell(call: ToolCall) -> str:
    """A call for a person to read, as in "set timer (minutes: 10)"."""
    return in_words(call.name) + (f" ({show(call.arguments)})" if call.arguments else "")


def in_brief(item: object) -> str:
    """One thing that a result lists, without the names of its fields."""
    values = item.values() if isinstance(item, Mapping) else [item]
    return " / ".join(str(value) for value in values if value is not None)


def _with_note(question: str, note: str) -> str:
    return f"{question[:-1]} ({note}){question[-1]}" if note else question


def show(value: Any) -> str:
    if isinstance(value, Mapping):
        pairs = (
            (in_words(key), f"({show(item)})" if isinstance(item, Mapping) else show(item))
            for key, item in value.items()
        )
        return ", ".join(f"{key}: {shown}" for key, shown in pairs)
    if isinstance(value, list):
        return _listed([show(item) for item in value], "and") or "nothing"
    if value is None or isinstance(value, bool):
        return {None: "none", True: "yes", False: "no"}[value]
    return f"“{value}”" if isinstance(value, str) else str(value)


def _describe(parameter: Parameter) -> str:
    note = " ".join(parameter.description.split()).partition(". ")[0].rstrip(".")
    if len(note) > _MAX_NOTE_CHARS:
        note = ""
    note = _choices(parameter) or (note[0].lower() + note[1:] if note[1:2].islower() else note)
    return f"the {in_words(parameter.name)}" + (f" ({note})" if note else "")


def _choices(parameter: Parameter) -> str:
    return _listed(map(str, parameter.choices), "or") * (len(parameter.choices) <= _MAX_CHOICES)


def in_words(name: str) -> str:
    return split_name(name).lower() or name


def _listed(items: Iterable[str], joiner: str) -> str:
    *first, last = list(items) or [""]
    return f" {joiner} ".join(filter(None, [", ".join(first), last]))
