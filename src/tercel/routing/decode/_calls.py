"""Having the model write calls, and the two nudges that its choices of token get."""

from __future__ import annotations

import math
import re
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tercel.backends import Backend
from tercel.routing._syntax import Form
from tercel.routing.decode._decoder import Step
from tercel.routing.decode._grammar import calls_constraint
from tercel.routing.decode._guessing import Guesser
from tercel.routing.decode._passes import Draft, Event, constrained_pass, form_for, will_of
from tercel.routing.decode._progress import read_progress
from tercel.routing.ground import Passage
from tercel.routing.prompt import Prompt
from tercel.tools import Tool

# Below this probability of opening a call, the model is not made to write one.
_MIN_WILL = 0.02
_MIN_WILL_FOR_A_LIST = 0.25
# In log-odds for each unit of similarity. Past `_ALIKE`, a request is one of the tool's examples.
_SIMILARITY_WEIGHT = 3.0
_EXAMPLE_WEIGHT = 15.0
_ALIKE = 0.65
_GUESSING_WEIGHT = 15.0
_RUNAWAY = -20.0
_MAX_EXTRA_REPEATS = 8
_MAX_TOGGLES = 3  # On, off, on.
_ITEM = re.compile(r'"(?:[^"\\]|\\.)*"|[\w.-]+')


def write_calls_for(
    backend: Backend,
    prompt: Prompt,
    tools: tuple[Tool, ...],
    *,
    similarity: Mapping[str, float],
    passages: Sequence[Passage],
    max_calls: int,
    optional: bool,
    may_lack: bool,
) -> Generator[Event, None, Draft]:
    """One constrained reply. `optional` allows no call, and `may_lack` a required value of None."""
    form, source = form_for(backend), "\n".join(passage.text for passage in passages)
    # With odds, the model's wish for the empty list is measured instead; see `will_of`.
    allow_none = optional and not backend.capabilities.odds
    constraint = calls_constraint(tools, form, max_calls, allow_none, may_lack)
    by_name = {tool.name: tool for tool in tools}
    prior = {name: _GUESSING_WEIGHT * similarity.get(name, 0.0) for name in by_name}
    counts = [quantity.value for request in passages[:1] for quantity in request.quantities]
    return constrained_pass(
        backend,
        prompt,
        constraint,
        source=source,
        bias=_Bias(form, similarity, source, max((n for n in counts if n <= max_calls), default=0)),
        guess=Guesser(constraint.grammar, form, by_name, passages, prior) if passages else None,
        give_up=partial(_is_unwilling, form) if optional else None,
    )


def _is_unwilling(form: Form, steps: Sequence[Step], text: str) -> bool:
    """Made to write a call that it has no use for, a model may go through all the tools."""
    is_list = len(read_progress(text, form)[0]) > 2
    return will_of(steps) < (_MIN_WILL_FOR_A_LIST if is_list else _MIN_WILL)


@dataclass(frozen=True)
class _Bias:
    """A bonus for a first tool that is like the request, and a charge on a list that runs away.

    A call that repeats an earlier one ends the calls, once there are `most` of them.
    """

    form: Form
    similarity: Mapping[str, float]
    source: str
    most: float

    def __call__(self, text: str) -> float:
        calls, _ = read_progress(text, self.form)
        if not calls:
            return 0.0
        name, is_whole = calls[0].name, calls[0].named
        fits = (n for n in self.similarity if (n == name if is_whole else n.startswith(name)))
        similarity = max((self.similarity[n] for n in fits), default=-math.inf)
        similarity = max(self.similarity.values(), default=0.0) if not name else max(similarity, 0)
        bonus = _SIMILARITY_WEIGHT * similarity + _EXAMPLE_WEIGHT * max(similarity - _ALIKE, 0)
        ended = [text[call.start : call.end] for call in calls if call.end]
        is_repeat = ended and ended[-1] in ended[-2 if len(ended) <= _MAX_TOGGLES else 0 : -1]
        if is_repeat and len(calls) > len(ended) >= self.most:
            return bonus + _RUNAWAY
        start, end = next(reversed(calls[-1].spans.values()), (0, 0))
        return bonus + (_RUNAWAY if end == len(text) and self._runs_away(text[start:]) else 0.0)

    def _runs_away(self, value: str) -> bool:
        """Whether a list is to go on, though its last item comes more often than it was said."""
        if not value.startswith("[") or not value.rstrip('" ').endswith(","):
            return False
        *earlier, last = _ITEM.findall(value) or [""]
        allowed = self.source.count(last.strip('"')) + _MAX_EXTRA_REPEATS * (last[:1] != '"')
        return earlier.count(last) >= max(allowed, 1)
