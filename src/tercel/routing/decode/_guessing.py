"""Guesses at the rest of a call, from the grammar, the request and the tools.

The engine reads a guess in the pass that it has to make anyway. Each token that the model then
agrees with saves a pass, and a wrong one costs a small part of one, so it pays to guess boldly.
Nothing here decides anything: the reply is what it would be with no guess at all.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import time
from typing import Any

from tercel.routing._syntax import Form, write_keyword, write_value
from tercel.routing.decode._grammar import Grammar
from tercel.routing.decode._matcher import Matcher
from tercel.routing.decode._progress import Written, read_progress
from tercel.routing.english import stems
from tercel.routing.ground import Parameter, Passage, parameters_of
from tercel.tools import Tool

# In log-odds behind the likeliest tool.
_RIVAL_MARGIN = -2.0
_MAX_RIVALS = 2
_OPEN_STRING = re.compile(r'(?:[^"]|"(?:[^"\\]|\\.)*")*+"((?:[^"\\]|\\.)+)')
_NEXT_WORDS = re.compile(r"[^\s\"]*(?<![,.;:!?])(?: [^\s\"]*(?<![,.;:!?])){0,5}")
# The model's odds before a closing mark decide it, so the mark itself need not be read.
_CLOSING = re.compile(r'(?<![=:\[ ])["\]]+$')


def guess_copy(source: str, text: str) -> list[str]:
    """If `text` ends within a string that it has begun to copy from `source`, its next words."""
    begun = _OPEN_STRING.fullmatch(text)
    found = begun and re.search(rf"(?<!\w){re.escape(begun[1])}", source, re.IGNORECASE)
    rest = found and _NEXT_WORDS.match(source, found.end())
    return [rest[0].rstrip()] if rest and rest[0].strip() else []


@dataclass(frozen=True)
class Guesser:
    """`prior` has each tool's log-odds of being called."""

    grammar: Grammar
    form: Form
    tools: Mapping[str, Tool]
    passages: Sequence[Passage]
    prior: Mapping[str, float]

    def __call__(self, text: str) -> list[str]:
        """What may follow `text`: the likeliest call, and then the names of its close rivals."""
        matcher = Matcher(self.grammar)
        matcher.advance(text)
        whole = text + matcher.forced()
        calls, closed = read_progress(whole, self.form)
        if closed or not calls or calls[-1].end is not None:
            return []
        call = calls[-1]
        if call.named:
            guess = self._arguments(whole)
            return [(guess if guess.startswith(whole) else whole)[len(text) :]]
        called = {earlier.name for earlier in calls[:-1]}
        prior = {name: odds + _RIVAL_MARGIN * (name in called) for name, odds in self.prior.items()}
        names = sorted((n for n in self.tools if n.startswith(call.name)), key=lambda n: -prior[n])
        start = whole[: call.start] if call.start >= 0 else whole + '{"name": "'
        opening = "(" if self.form == "python" else '", "arguments": {'
        best = [self._arguments(start + name + opening) for name in names[:1]]
        rivals = (n for n in names[1:][:_MAX_RIVALS] if prior[n] - prior[names[0]] >= _RIVAL_MARGIN)
        guesses = [*best, *(start + name for name in rivals)]
        return [guess[len(text) :] for guess in guesses if guess.startswith(text)]

    def _arguments(self, text: str) -> str:
        """`text`, whose last call has its name, with as many more arguments as can be guessed."""
        call = read_progress(text, self.form)[0][-1]
        tool = self.tools[call.name]
        left = parameters_of(tool)
        if call.spans:
            key, (start, end) = next(reversed(call.spans.items()))
            index = next((i for i, one in enumerate(left) if one.name == key), None)
            if index is None:
                return text
            parameter, left = left[index], left[index + 1 :]
            if end == len(text):
                values = self._values(tool, parameter, text[:start])
                value = next((one for one in values if one.startswith(text[start:])), None)
                if value is None:
                    source = "\n".join(passage.text for passage in self.passages)
                    return text + "".join(guess_copy(source, text))
                text = text[:start] + value
        return self._further(text, call, tool, left)

    def _further(self, text: str, call: Written, tool: Tool, left: list[Parameter]) -> str:
        if call.next_key is not None:
            # Start again from before the comma or the key that has been begun.
            left = [one for one in left if one.name.startswith(call.next_key)][:1]
            ends = [end for _, end in call.spans.values()]
            text = text[: ends[-1] if ends else max(text.rfind("("), text.rfind("{")) + 1]
        for parameter in left:
            value = next(self._values(tool, parameter, text), None)
            is_due = parameter.required or call.next_key is not None
            if is_due or (value and parameter.kind != "text"):
                text += "" if text.endswith(("(", "{")) else ", "
                is_python = self.form == "python"
                text += (
                    f"{write_keyword(parameter.name)}=" if is_python else f'"{parameter.name}": '
                )
                if value is None:
                    text += {"text": '"', "choice": '"', "list": '["'}.get(parameter.kind, "")
                    break
                text += value
        else:
            return _CLOSING.sub("", text).removesuffix("(")
        return text

    def _values(self, tool: Tool, parameter: Parameter, written: str) -> Iterator[str]:
        """What the request offers for `parameter`, as it would be written, likeliest first."""
        for value in _offered(self.passages[0], tool, parameter):
            if (text := write_value(value, self.form)).strip('"') not in written:
                yield text


def _offered(request: Passage, tool: Tool, parameter: Parameter) -> Iterator[Any]:
    if parameter.kind == "choice":
        said = stems(request.text)
        yield from (one for one in parameter.choices if (stems(str(one)) or {""}) <= said)
    elif parameter.kind == "number":
        for quantity in request.quantities:
            value = (parameter.unit and quantity.to(parameter.unit)) or quantity.value
            if not quantity.loose:
                yield int(value) if float(value).is_integer() else value
    elif parameter.kind in ("date", "time"):
        for moment in request.dates if parameter.kind == "date" else request.times:
            reading = moment.readings[0]
            yield reading.isoformat("minutes") if isinstance(reading, time) else reading.isoformat()
    elif parameter.kind == "text":
        copies = request.codes if parameter.identifies else request.quotes
        names, others = _phrases(request, stems(f"{tool.name} {tool.description}"))
        spans = [*copies, *names] if parameter.is_composed else [*names, *copies]
        spans = [*copies, *spans] if parameter.identifies else spans
        yield from (request.text[slice(*span)] for span in [*spans, *others])


def _phrases(
    request: Passage, known: frozenset[str]
) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """The runs of words that the tool's own do not explain: those with capitals, and the rest."""
    runs: tuple[list[tuple[int, int]], ...] = ([], [])
    for word in request.words[1:]:
        text = request.text[word.start : word.end]
        if word.meaningful and word.stem not in known and not text.isdigit():
            own = runs[not text[0].isupper()]
            joins = own and request.text[own[-1][1] : word.start] == " "
            own.append((own.pop()[0] if joins else word.start, word.end))
    return runs[0], runs[1]
