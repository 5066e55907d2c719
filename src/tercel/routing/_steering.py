"""Nudging the decoder with what is known of the request.

A small model favours a tool for its place in the list, fills in every parameter that it is shown,
and stops too early or too late. Each of those is a single choice of token, so a bonus or a charge
on that token corrects it, with no change to the prompt, which would spoil the cached prefix.
Nothing is ruled out: a model that is sure enough still has its way.
"""

from __future__ import annotations

from tercel.errors import CallError
from tercel.messages import ToolCall
from tercel.routing._coverage import Coverage
from tercel.routing._grounding import Prospect, overlaps, parameters_of, prospects, readiness
from tercel.routing._parsing import parse_reply
from tercel.routing._phrasing import acts, asks_for_repeats, may_have_parts, topic_words
from tercel.routing._progress import Written, read_progress
from tercel.routing._reading import NEAR, Part
from tercel.routing._syntax import Form, write_keyword
from tercel.routing._words import WORD, stems

# All in log-odds. The first is for each unit of nearness that a tool is behind.
_PRIOR_WEIGHT = 15.0
_NAMED = 3.0
_OUT_OF_TURN = -1.5
_READY = 2.0
_DEED_FOR_ENQUIRY = -5.0
_UNDONE_PART = 3.0
_SPARE_VALUE = 0.0
_SPARE_WORD = -1.5
_RUNAWAY = -0.2  # For each character too many.
_STALE_VALUE = -1.0
_STALE_AFTER_RESULT = -3.0
_STALLED = -15.0
_NOTHING_LEFT = -6.0
_CLOSE = 0.15  # In nearness.
_PROSPECT: dict[Prospect, float] = {"named": 2.5, "possible": 0.0, "unlikely": -2.0, "none": -8.0}


class Steering:
    """A bias for the decoder. Only the differences among one step's candidates matter."""

    def __init__(self, coverage: Coverage, form: Form) -> None:
        self._reading = coverage.reading
        self._form = form
        self._tools = {tool.name: tool for tool in self._reading.tools}
        self._longest_copy = 40 + 2 * sum(len(p.text) for p in self._reading.passages)
        self._priors: dict[str, dict[str, float]] = {}
        self._coverages = {"[": coverage}
        self._prospects: dict[str, dict[str, float]] = {}

    def __call__(self, text: str) -> float:
        calls, closed = read_progress(text, self._form)
        score, before = 0.0, "["
        for call in calls:
            coverage = self.coverage(before)
            if before != "[":
                score += min(0.0, urge_to_go_on(coverage))
            score += self._name(call, before) + self._arguments(call, text, before)
            score += _stale_values(call, text, coverage) + self._runaway(call, text)
            before = text[: call.end]
        return score + (min(0.0, -urge_to_go_on(self.coverage(before))) if closed else 0.0)

    def coverage(self, calls: str) -> Coverage:
        """The coverage after `calls`: the text of a list up to the end of a call, or "["."""
        if calls not in self._coverages:
            self._coverages[calls] = self._coverages["["].after(self._parse(f"{calls}]"))
        return self._coverages[calls]

    def _parse(self, text: str) -> list[ToolCall]:
        try:
            return [ToolCall(c.name, c.arguments) for c in parse_reply(text, self._tools).calls]
        except CallError:
            return []

    def prior(self, before: str) -> dict[str, float]:
        """For each tool, how far it is behind the best one for the call after `before`."""
        if before not in self._priors:
            self._priors[before] = self._prior(self.coverage(before))
        return self._priors[before]

    def _name(self, call: Written, before: str) -> float:
        prior = self.prior(before)
        if call.named:
            return prior.get(call.name, 0.0)
        return max((prior[name] for name in prior if name.startswith(call.name)), default=0.0)

    def _prior(self, coverage: Coverage) -> dict[str, float]:
        first, later, charge = _parts_in_turn(coverage)
        scores = {
            name: max([first[name], *(leads[name] + charge for leads in later)])
            + _READY * readiness(tool, self._reading.passages)
            + _DEED_FOR_ENQUIRY * (coverage.is_only_enquiry and acts(tool))
            for name, tool in self._tools.items()
        }
        best = max(scores.values())
        return {name: score - best for name, score in scores.items()}

    def _runaway(self, call: Written, text: str) -> float:
        """Charge for going on with a copied value that has outgrown all it could be copied from."""
        key, (start, end) = next(reversed(call.spans.items()), ("", (0, 0)))
        excess = end - start - self._longest_copy
        if excess <= 0 or end < len(text) or text.endswith(("]", "}")):
            return 0.0
        parameters = parameters_of(self._tools[call.name])
        is_composed = any(p.name == key and p.is_composed for p in parameters)
        return 0.0 if is_composed else _RUNAWAY * excess

    def _arguments(self, call: Written, text: str, before: str) -> float:
        """Charge for each optional parameter taken against the evidence, or passed over with it."""
        if not call.named or call.name not in self._tools:
            return 0.0
        keys = list(call.spans)
        score = 0.0
        for count in range(len(keys) + 1):
            is_last = count == len(keys)
            if is_last and call.next_key is None and call.end is None:
                break
            written = {key: text[slice(*call.spans[key])] for key in keys[:count]}
            left = self.urges(call.name, written, before)
            if is_last and call.end is not None:
                score -= max([0.0, *left.values()])
                continue
            scores, passed = [], 0.0
            for key, urge in left.items():
                if key.startswith(call.next_key or "") if is_last else key == keys[count]:
                    scores.append(min(0.0, urge) - passed)
                passed = max(passed, urge)
            score += max(scores, default=0.0)
        return score

    def urges(self, name: str, written: dict[str, str], before: str) -> dict[str, float]:
        """The urge to write each optional parameter that may still follow those `written`."""
        pairs = ", ".join(f"{write_keyword(key)}={value}" for key, value in written.items())
        text = f"{name}({pairs})"
        if (key := before + text) not in self._prospects:
            tool, passages = self._tools[name], self._reading.passages
            arguments = next((call.arguments for call in self._parse(f"[{text}]")), {})
            found = prospects(tool, arguments, passages, self.coverage(before).spent)
            self._prospects[key] = {name: _PROSPECT[prospect] for name, prospect in found.items()}
        return self._prospects[key]


def _parts_in_turn(coverage: Coverage) -> tuple[dict[str, float], list[dict[str, float]], float]:
    """The tools' leads for the part that is next, those for other parts, and the charge on these.

    The model takes values in the request's order, so a name out of turn gets the wrong ones.
    """
    reading = coverage.reading
    parts = [p for p in reading.parts if not p.negated and p.nearness[p.best] >= NEAR]
    parts.append(Part((0, 0), reading.request.text, False, reading.whole))
    unused = [p for p in reading.parts if overlaps(p.span, coverage.spare_values)]
    near = [part for part in unused if part.nearness[part.best] >= NEAR]
    left = [p for p in reading.parts if p in coverage.undone_parts or p in near]
    if not coverage.calls or (left and near == unused):
        first, *later = (_leads(p, by_name=True) for p in (left if coverage.calls else parts))
        return first, later, _OUT_OF_TURN
    # A value that is left over, and near no tool, may be for any of them.
    later = [_leads(part, by_name=False) for part in parts]
    if coverage.undone_parts:
        return _leads(left[0], by_name=True), later, _OUT_OF_TURN
    return later[0], later, 0.0


def _leads(part: Part, *, by_name: bool) -> dict[str, float]:
    """In log-odds, how far each tool is behind the best for `part`.

    Twins such as `find_shop` and `find_library` are about as near as each other, so `by_name`
    also counts the words that set close tools' names apart.
    """
    scores = {name: _PRIOR_WEIGHT * nearness for name, nearness in part.nearness.items()}
    close = [n for n, near in part.nearness.items() if near >= part.nearness[part.best] - _CLOSE]
    shared, said = frozenset.intersection(*map(stems, close)), stems(part.text)
    for name in close if shared and by_name else ():
        others = frozenset().union(*(stems(other) for other in part.nearness if other != name))
        if own := topic_words(name) - others:
            scores[name] += _NAMED * len(own & said) / len(own)
    best = max(scores.values())
    return {name: score - best for name, score in scores.items()}


def _stale_values(call: Written, text: str, coverage: Coverage) -> float:
    """A charge for each value that does not start on a word that earlier calls left unused."""
    if not coverage.calls:
        return 0.0
    request = coverage.reading.request
    fresh = [
        request.text[word.start : word.end].lower()
        for word in request.words
        if word.meaningful and not overlaps((word.start, word.end), coverage.spent)
    ]
    results = [passage for passage in coverage.reading.passages if passage.origin == "result"]
    given = [word.lower() for result in results[:1] for word in WORD.findall(result.text[:4000])]
    score = 0.0
    written: list[str] = []
    for start in filter(None, (WORD.search(text, *span) for span in call.spans.values())):
        begun = start[0].lower()
        if any(word.startswith(begun) for word in fresh):
            continue
        # A result is fresh too, but once in a call.
        is_echo = any(word.startswith(begun) for word in written)
        if is_echo or not any(word.startswith(begun) for word in given):
            score += _STALE_AFTER_RESULT if coverage.reading.done else _STALE_VALUE
        written.append(begun)
    return score


def urge_to_go_on(coverage: Coverage) -> float:
    """Log-odds to add for one more call."""
    if coverage.is_stalled:
        return _STALLED
    request = coverage.reading.request
    if not may_have_parts(request.text):
        return _NOTHING_LEFT
    if coverage.undone_parts or any(span in request.codes for span in coverage.spare_values):
        return _UNDONE_PART
    if coverage.spare_values:
        return _SPARE_VALUE
    if coverage.spare_words:
        return _SPARE_WORD
    # Values that are all used may still be wanted in another combination.
    may_recombine = len(coverage.calls) > 1 or asks_for_repeats(request.text)
    return _NOTHING_LEFT / 2 if may_recombine else _NOTHING_LEFT
