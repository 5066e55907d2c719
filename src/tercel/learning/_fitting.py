"""The two things that are fitted on cases: a classifier for the tool, and words for values."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from tercel.learning._file import Example
from tercel.messages import ToolCall
from tercel.models import Encoder

NO_CALL = ""
"""The label of a request that needs no call."""

Vocabulary = Mapping[str, Mapping[str, Any]]
"""For a phrase, the value that it stands for, by parameter."""

Worked = tuple[str, Sequence[ToolCall]]
"""A request with its calls, to show to the model."""

_MIN_CASES = 3
_NEAREST_CASES = 4
_PENALTY = 0.3
_ENCODER_WEIGHT = 0.7
_MIN_SHARE_OF_USES = 0.6
_MIN_SHARE_OF_CASES = 0.4
_WORD = re.compile(r"[^\W_]+")
_CODE = re.compile(r"[A-Za-z]+\d+|[A-Z]{2,}")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


class Guess(NamedTuple):
    """The likeliest label, its lead over the next, and the cases most like the request."""

    label: str
    lead: float
    nearest: tuple[Worked, ...]


class Classifier:
    """Ridge regression from a request's hidden state and its vector to its first tool, or none."""

    def __init__(self, examples: Sequence[Example], encoder: Encoder) -> None:
        import numpy as np

        self.labels = [one.calls[0]["name"] if one.calls else NO_CALL for one in examples]
        counts = Counter(self.labels)
        self.taught = frozenset(label for label in counts if counts[label] >= _MIN_CASES)
        self._names, self._encoder, self._examples = sorted(counts), encoder, examples
        views = [np.asarray(encoder.encode([one.query for one in examples]), float)]
        if all(one.state for one in examples):
            views.append(np.array([one.hidden for one in examples], float))
        self._centres = [view.mean(axis=0) for view in views]
        # A few channels of a hidden state are far larger than the rest, so each has its own scale.
        spreads = [views[0].std() / _ENCODER_WEIGHT]
        spreads += [view.std(axis=0) + view.std(axis=0).mean() / 10 for view in views[1:]]
        self._scales = [s * v.shape[1] ** 0.5 + 1e-9 for s, v in zip(spreads, views, strict=True)]
        self._rows = self._features(views)
        wanted = np.array([[label == name for name in self._names] for label in self.labels], float)
        inverse = np.linalg.inv(self._rows @ self._rows.T + 1 + _PENALTY * np.eye(len(examples)))
        self._weights = inverse @ wanted
        self._left_out = wanted - self._weights / inverse.diagonal()[:, None]

    def classify(self, query: str, hidden: Any) -> Guess:
        views = [self._encoder.encode([query]), *([hidden[None]] if self._centres[1:] else [])]
        likeness = (self._features(views) @ self._rows.T)[0]
        return self._guess((likeness + 1) @ self._weights, likeness)

    def left_out(self, index: int) -> Guess:
        """What `classify` gives for an example, when it is fitted on all the others."""
        return self._guess(self._left_out[index], self._rows @ self._rows[index], index)

    def _features(self, views: Sequence[Any]) -> Any:
        import numpy as np

        parts = zip(views, self._centres, self._scales, strict=True)
        return np.hstack([(view - centre) / scale for view, centre, scale in parts])

    def _guess(self, scores: Any, likeness: Any, but: int = -1) -> Guess:
        *_, second, first = [0.0, *sorted(scores)]
        ranked = (self._examples[index] for index in likeness.argsort() if index != but)
        nearest = [one for one in ranked if not one.history][-_NEAREST_CASES:]
        shown = tuple((one.query, one.plain_calls) for one in nearest)
        return Guess(self._names[int(scores.argmax())], float(first - second), shown)


def vocabulary(examples: Sequence[Example]) -> Vocabulary:
    """Phrases that go with one value of a parameter, and that the router has missed."""
    phrases = [_phrases(example.query) for example in examples]
    uses = Counter(phrase for own in phrases for phrase in own)
    given: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, example in enumerate(examples):
        calls = example.plain_calls
        for name, value in calls[0].arguments.items() if len(calls) == 1 else ():
            if isinstance(value, str | int | float) and not _DATE.match(str(value)):
                given[name][json.dumps(value)].append(index)
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, by_value in given.items():
        for text, indexes in by_value.items():
            value = json.loads(text)
            unsaid = [i for i in indexes if str(value).lower() not in examples[i].query.lower()]
            others = (i for other in by_value.values() if other is not indexes for i in other)
            rivals = set().union(*(phrases[i] for i in others))
            for phrase in set().union(*(phrases[i] for i in unsaid)) - rivals:
                holders = [i for i in unsaid if phrase in phrases[i]]
                # One case is enough only for what looks like a code, such as P1.
                codes = {code.lower() for code in _CODE.findall(examples[holders[0]].query)}
                least = max(_MIN_SHARE_OF_CASES * len(unsaid), _MIN_SHARE_OF_USES * uses[phrase], 2)
                is_sure = len(holders) >= least or phrase in codes
                if is_sure and any(examples[i].was_missed for i in holders):
                    found[phrase][name] = value
    return found


def values_in(query: str, known: Vocabulary) -> dict[str, Any]:
    """The values that `query` has words for. Words for two values cancel each other."""
    meant = [pair for phrase in _phrases(query) for pair in known.get(phrase, {}).items()]
    return {name: value for name, value in meant if all(v == value for n, v in meant if n == name)}


def _phrases(query: str) -> set[str]:
    words = _WORD.findall(query.lower())
    return {*words, *map(" ".join, pairwise(words))}
