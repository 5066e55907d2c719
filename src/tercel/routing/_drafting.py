"""Writing the parts of a reply that the request settles, without asking the model.

A token that is read in a batch costs a third of one that is written, and those at the very end of
a reply are never read at all. Three things are drafted: the name of a tool that is far ahead, the
rest of a value that the model has begun to copy, and the end of a list that has nothing left to do.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from tercel.routing._coverage import Coverage
from tercel.routing._grounding import Parameter, Passage, parameters_of
from tercel.routing._progress import Written, read_progress
from tercel.routing._steering import Steering, urge_to_go_on
from tercel.routing._syntax import Form

# In log-odds: a charge that the model as good as never overcomes.
_DECISIVE = -6.0
_CLOSED_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_PLAIN_NUMERAL = re.compile(r"\d+(?:\.\d{1,2})?")
_CALL_END = {"python": ")", "json": "}}"}


@dataclass(frozen=True)
class Drafter:
    steering: Steering
    form: Form

    def __call__(self, text: str) -> str:
        """What is sure to follow `text`. It never stops within what could be one token."""
        calls, closed = read_progress(text, self.form)
        if not calls or closed:
            return ""
        call, before = calls[-1], text[: calls[-2].end] if len(calls) > 1 else "["
        if call.end is not None:
            return "]" if call.end == len(text) and self._is_last(text) else ""
        if not call.named:
            return self._name(call, text, before)
        if not call.spans or call.next_key is not None:
            return ""
        key, (start, _) = next(reversed(call.spans.items()))
        coverage = self.steering.coverage(before)
        parameters = parameters_of(next(t for t in coverage.reading.tools if t.name == call.name))
        whole = _whole_value(text[start:], key, parameters, coverage, text[:start])
        if whole is None:
            return ""
        rest = whole[len(text) - start :]
        if any(p.required and p.name not in call.spans for p in parameters):
            return rest + ","
        if self._is_full(text + rest, before):
            return f"{rest}{_CALL_END[self.form]}]"
        return re.sub(r"[\W_]+$", "", rest)

    def _name(self, call: Written, text: str, before: str) -> str:
        prior = self.steering.prior(before)
        left = sorted((n for n in prior if n.startswith(call.name)), key=lambda n: -prior[n])
        is_begun = call.start >= 0 and not text.endswith(",")
        if not is_begun or len(left) < 2 or prior[left[1]] - prior[left[0]] > _DECISIVE:
            return ""
        return left[0][len(call.name) :] + ("(" if self.form == "python" else '"')

    def _is_full(self, text: str, before: str) -> bool:
        """Whether no argument and no call can follow the value that ends `text`."""
        call = read_progress(text, self.form)[0][-1]
        written = {key: text[slice(*span)] for key, span in call.spans.items()}
        urges = self.steering.urges(call.name, written, before).values()
        return max(urges, default=_DECISIVE) <= _DECISIVE and self._is_last(
            text + _CALL_END[self.form]
        )

    def _is_last(self, calls: str) -> bool:
        return urge_to_go_on(self.steering.coverage(calls)) <= _DECISIVE


def _whole_value(
    begun: str, key: str, parameters: list[Parameter], coverage: Coverage, written: str
) -> str | None:
    """The value that starts with `begun`, as it is written in a call, where only one can."""
    if _CLOSED_STRING.fullmatch(begun):
        return begun
    parameter = next((p for p in parameters if p.name == key), None)
    if parameter is None or begun in ("", '"'):
        return None
    request = coverage.reading.request
    if parameter.kind == "number":
        is_alone = sum(p.kind == "number" for p in parameters) == 1
        numeral = _only_numeral(request, parameter) if is_alone else None
        return numeral if numeral and numeral.startswith(begun) else None
    results = [p for p in coverage.reading.passages if p.origin == "result"][:1]
    sources = [request, *results] if parameter.identifies else [request]
    texts = (text for source in sources for text in _copyable(source, parameter))
    values = {json.dumps(text, ensure_ascii=False) for text in texts}
    fits = [value for value in values if value.startswith(begun) and value not in written]
    # The same start elsewhere could be the start of another value.
    starts = re.findall(rf"(?<!\w){re.escape(begun[1:])}", "\n".join(s.text for s in sources))
    return fits[0] if len(fits) == 1 and len(starts) == 1 else None


def _only_numeral(request: Passage, parameter: Parameter) -> str | None:
    """The request's one number, if it can be read in only one way and needs no conversion."""
    if len(request.quantities) != 1:
        return None
    (quantity,) = request.quantities
    numeral = _PLAIN_NUMERAL.match(request.text, quantity.start)
    is_plain = numeral and float(numeral[0]) == quantity.value
    is_plain = is_plain and set(quantity.others) <= {quantity.value}
    return numeral[0] if numeral and is_plain and quantity.unit in (None, parameter.unit) else None


def _copyable(source: Passage, parameter: Parameter) -> list[str]:
    """What a parameter takes whole or not at all: prose takes a quotation, and an id a code."""
    if parameter.kind != "text" or parameter.is_program:
        return []
    if parameter.is_composed:
        return [source.text[slice(*span)] for span in source.quotes]
    codes = [source.text[slice(*span)] for span in source.codes]
    if parameter.is_email:
        return [code for code in codes if "@" in code]
    # A path or an address may rightly be used in part.
    return [code for code in codes if parameter.identifies and re.fullmatch(r"[\w-]+", code)]
