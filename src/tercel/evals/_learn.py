"""Learning from cases, and keeping only the parts that cross-validation shows to help.

Each case is decided once as it is, and again only where advice from the other cases differs from
that decision. The file keeps those decisions, so learning resumes, and a new case costs little.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from tercel.backends import ModelLike
from tercel.errors import CallError, TercelConfigError
from tercel.evals._case import Case, Verdict, digest, written
from tercel.evals._cases import as_cases
from tercel.evals._compare import Change, change_in
from tercel.learning import (
    NO_ADVICE,
    NO_CALL,
    Advice,
    Classifier,
    Example,
    Guess,
    LearnedFile,
    Parts,
    advice_from,
    fingerprint,
    values_in,
    vocabulary,
)
from tercel.messages import ToolCall
from tercel.routing import DOUBTFUL, Router
from tercel.tools import Tool, ToolLike

# The plainest come first, and win a tie.
_MARGINS, _BARS, _EITHER = (None, 0.6, 0.4, 0.2, 0.1), (0.0, 0.7, 0.85), (False, True)
_CHOICES = [Parts(*one) for one in product(_MARGINS, _EITHER, _BARS, _EITHER, _EITHER)]
_SCORES = {"right": 1, "wrong_call": -1}
_ENOUGH_CASES = 5
_SUSPECT_LEAD = 0.3


@dataclass(frozen=True, kw_only=True)
class Learning:
    """What `learn` found. Each case is judged by what was learned from all the others.

    Attributes:
        right, wrong_calls: the share of cases, without learning and with it.
        parts: those that help and are kept, of `tools`, `values`, `bar` and `examples`.
        words: the user's words for values, each with the arguments that it stands for.
        confused: how often one tool is still taken for another; `None` is no call.
        scarce: the tools that have too few cases, and how many.
        suspects: the ids of cases whose labels look wrong, each with the likelier tool.
    """

    right: Change
    wrong_calls: Change
    parts: tuple[str, ...]
    words: Mapping[str, Mapping[str, Any]]
    confused: tuple[tuple[str | None, str | None, int], ...]
    scarce: tuple[tuple[str | None, int], ...]
    suspects: tuple[tuple[str, str | None], ...]


def learn(
    cases: Iterable[Case],
    router: Router | ModelLike = None,
    *,
    out: str | os.PathLike[str],
    on_progress: Callable[[int, int], object] = lambda done, total: None,
) -> Learning:
    """Write the file for `Router(learned=out)`. If it is there, what still holds of it is kept.

    Args:
        cases: all with the same tools.
        router: as it will be used, since its model and instructions are part of what is learned.
        on_progress: called with the number of steps done, and of those in all.
    """
    listed = list({case.key: case for case in cases}.values())
    router = router if isinstance(router, Router) else Router(router)
    _check(listed, router)
    path, tools = Path(out), listed[0].tools
    file = LearnedFile.read(path) if path.exists() else LearnedFile([])
    file.start_over(fingerprint(router.backend.name, router.opening, tools))
    known = {digest([one.query, one.history]): one for one in file.examples}
    file.examples = examples = [_example(case, known) for case in listed]

    def decide(index: int, advice: Advice) -> tuple[float, list[ToolCall]]:
        shown = [(query, written(calls)) for query, calls in advice.examples]
        key = digest([advice.tool, advice.sureness > 0, advice.values, shown])
        example = examples[index]
        if key not in example.outcomes:
            example.outcomes[key] = _decide(router, listed[index], example, advice)
            file.write(path)
        confidence, calls = example.outcomes[key]
        return confidence, [ToolCall(call["name"], call["arguments"]) for call in calls]

    plain = []
    for index, case in enumerate(listed):
        on_progress(index, 2 * len(listed))
        plain.append(decide(index, NO_ADVICE))
        examples[index].was_missed = not case.is_right(plain[-1][1])
    classifier = Classifier(examples, router.settings.encoder)
    made: list[list[list[ToolCall]]] = []  # For each case, under each choice.
    guesses = [classifier.left_out(index) for index in range(len(examples))]
    for index, (example, guess) in enumerate(zip(examples, guesses, strict=True)):
        on_progress(len(listed) + index, 2 * len(listed))
        values = values_in(example.query, vocabulary(examples[:index] + examples[index + 1 :]))
        made.append([])
        for parts in _CHOICES:
            advice = advice_from(parts, guess, classifier.taught, example.nearest, values)
            advice = _new_in(advice, plain[index][1], tools)
            is_idle = advice.tool is None and not advice.values
            bare = replace(advice, examples=())
            confidence, calls = plain[index] if is_idle else decide(index, bare)
            if advice.examples and confidence < DOUBTFUL and not calls:
                confidence, calls = decide(index, advice)
            is_barred = confidence < parts.bar and any(c.name in advice.taught for c in calls)
            made[-1].append([] if is_barred else calls)
    file.parts, learning = _assess(listed, examples, classifier.labels, guesses, made)
    file.write(path)
    on_progress(2 * len(listed), 2 * len(listed))
    return learning


def kept_cases(path: str | os.PathLike[str], tools: Iterable[ToolLike]) -> list[Case]:
    """The cases in a learned file."""
    examples = LearnedFile.read(Path(path)).examples
    fields = ("id", "query", "calls", "history")
    return as_cases([{name: getattr(one, name) for name in fields} for one in examples], tools)


def _check(cases: Sequence[Case], router: Router) -> None:
    if len(cases) < 2 or not any(case.needs_call for case in cases):
        raise TercelConfigError(
            "learning needs two or more cases, and one that needs a call.",
            hint="tercel learn --draft writes some to start from.",
        )
    if len({tuple(tool.name for tool in case.tools) for case in cases}) > 1:
        raise TercelConfigError("the cases have different tools.", hint="learn each set apart.")
    if router.backend.capabilities.scripted or not router.settings.grounding:
        raise TercelConfigError("a scripted model, or one without grounding, takes no advice.")


def _example(case: Case, known: Mapping[str, Example]) -> Example:
    new = Example(**{name: value for name, value in case.to_dict().items() if name != "tags"})
    old = known.get(digest([new.query, new.history]), new)
    return replace(old, id=case.id, calls=new.calls, outcomes=dict(old.outcomes))


def _new_in(advice: Advice, calls: Sequence[ToolCall], tools: Iterable[Tool]) -> Advice:
    """`advice`, without what agrees with the `calls` that were made without it."""
    names = [call.name for call in calls] or [NO_CALL]
    if advice.tool == NO_CALL:
        return replace(advice, tool=None if not calls else NO_CALL, values={})
    offered = [one for one in tools if not calls or one.name in (advice.tool, *names)]
    takes = {name for tool in offered for name in tool.parameters["properties"]}
    values = {name: value for name, value in advice.values.items() if name in takes}
    is_said = all(any(c.arguments.get(n) == v for c in calls) for n, v in values.items())
    if is_said and advice.tool in (None, *names):
        return replace(advice, tool=None, values={})
    return replace(advice, values=values)


def _decide(
    router: Router, case: Case, example: Example, advice: Advice
) -> tuple[float, list[dict[str, Any]]]:
    class Told:
        def advise(self, _: Any, __: Any, similarity: Any, hidden: Any, read: Any) -> Advice:
            example.hidden, example.nearest = hidden, max(similarity, key=similarity.get)
            return advice

    own = copy(router)
    own.settings = replace(router.settings, learned=Told(), fallback=None)
    with suppress(CallError):
        decision = own.decide(case.messages, case.tools, answer=False)
        confidence = 1.0 if decision.confidence is None else decision.confidence
        return confidence, written(decision.calls)
    return 0.0, []


def _assess(
    cases: Sequence[Case],
    examples: Sequence[Example],
    labels: Sequence[str],
    guesses: Sequence[Guess],
    made: Sequence[Sequence[Sequence[ToolCall]]],
) -> tuple[Parts, Learning]:
    import numpy as np

    verdicts = [list(map(case.verdict, own)) for case, own in zip(cases, made, strict=True)]
    scores = np.array([[_SCORES.get(verdict, 0) for verdict in own] for own in verdicts])
    parts = _CHOICES[int(scores.sum(axis=0).argmax())]
    # The choice of parts is learned too, so each case gets the one that the others would make.
    chosen = (scores.sum(axis=0) - scores).argmax(axis=1) * (parts != _CHOICES[0])
    pairs: list[tuple[Verdict, Verdict]] = [
        (own[0], own[at]) for own, at in zip(verdicts, chosen, strict=True)
    ]
    least = parts.margin or 0
    sure = [g.label == own for g, own in zip(guesses, labels, strict=True) if g.lead >= least]
    firsts = [
        [own[at][0].name if own[at] else NO_CALL for own, at in zip(made, c, strict=True)]
        for c in (chosen, 0 * chosen)
    ]
    confused = Counter(pair for pair in zip(labels, firsts[0], strict=True) if pair[0] != pair[1])
    counts = {name: labels.count(name) for name in (*(t.name for t in cases[0].tools), NO_CALL)}
    kept = {"tools": parts.margin is not None, "values": parts.values, "bar": parts.bar}
    kept["examples"] = parts.examples
    return replace(parts, sureness=round((sum(sure) + 1) / (len(sure) + 2), 3)), Learning(
        right=change_in(pairs, "right"),
        wrong_calls=change_in(pairs, "wrong_call"),
        parts=tuple(name for name in kept if kept[name]),
        words=dict(vocabulary(examples)) if parts.values else {},
        confused=tuple((a or None, b or None, n) for (a, b), n in confused.most_common()),
        scarce=tuple((name or None, n) for name, n in counts.items() if n < _ENOUGH_CASES),
        # The model and the other cases agree with each other, and not with the label.
        suspects=tuple(
            (case.id, guess or None)
            for case, label, (guess, lead, _), own in zip(
                cases, labels, guesses, firsts[1], strict=True
            )
            if label != guess == own and lead >= _SUSPECT_LEAD
        ),
    )
