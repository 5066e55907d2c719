"""A learned file at work: advice on each request, for the router to weigh."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from tercel._runtime import holding
from tercel.backends import Backend
from tercel.errors import TercelConfigError, TercelError
from tercel.learning._file import LearnedFile, Parts, fingerprint
from tercel.learning._fitting import (
    NO_CALL,
    Classifier,
    Guess,
    Vocabulary,
    Worked,
    values_in,
    vocabulary,
)
from tercel.messages import Message
from tercel.models import Encoder
from tercel.tools import Tool

logger = logging.getLogger("tercel")


@dataclass(frozen=True)
class Advice:
    """What the user's cases say of one request.

    Attributes:
        tool: the one that is meant, or `NO_CALL`; `None` if the classifier is not sure.
        sureness: the probability that it is wanted.
        taught: the labels that have enough cases. Any other tool is routed as without learning.
        values: those that the request has the user's own words for, by parameter.
        bar: the least confidence of a call to a taught tool.
        examples: the nearest cases, for a second try at a doubtful decision.
    """

    tool: str | None = None
    sureness: float = 0.0
    taught: frozenset[str] = frozenset()
    values: Mapping[str, Any] = field(default_factory=dict)
    bar: float = 0.0
    examples: tuple[Worked, ...] = ()


NO_ADVICE = Advice()


class Adviser(Protocol):
    def advise(
        self,
        conversation: Sequence[Message],
        tools: Sequence[Tool],
        similarity: Mapping[str, float],
        hidden: Any,
        read: Callable[[Sequence[Message]], Any],
    ) -> Advice:
        """`hidden` is this conversation's hidden state, if any, and `read` gives another's."""


def advice_from(
    parts: Parts,
    guess: Guess,
    taught: frozenset[str],
    nearest: str,
    values: Mapping[str, Any],
) -> Advice:
    label, lead, cases = guess
    is_sure = parts.margin is not None and lead >= parts.margin and {label, nearest} <= taught
    is_sure &= parts.declines or label != NO_CALL
    # With no case that needs no call, the classifier would find a tool for anything.
    sureness = parts.sureness if NO_CALL in taught else 0.0
    examples = cases if parts.examples and nearest in taught else ()
    values = values if parts.values else {}
    return Advice(label if is_sure else None, sureness, taught, values, parts.bar, examples)


class Learned:
    """Serves the tools that it was made for. If those have changed, it is fitted again, once."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        backend: Backend,
        encoder: Encoder,
        opening: Sequence[Message],
    ) -> None:
        self._path, self._file = Path(path), LearnedFile.read(Path(path))
        if self._file.parts is None:
            hint = "run the same tercel learn again, which goes on from where it was."
            raise TercelConfigError(f"the learning in {path} is not finished.", hint=hint)
        self._parts, self._backend = self._file.parts, backend
        self._encoder, self._opening = encoder, opening
        self._fitted: tuple[Classifier, Vocabulary] | None = None
        self._labels = {call["name"] for one in self._file.examples for call in one.calls}
        self._has_warned, self._lock = False, threading.Lock()
        # An evaluation resumes only under the same name, so a corrected label must change it.
        cases = json.dumps([[one.query, one.history, one.calls] for one in self._file.examples])
        self.name = f"cases {hashlib.sha256(cases.encode()).hexdigest()[:8]}, {self._parts}"

    def advise(
        self,
        conversation: Sequence[Message],
        tools: Sequence[Tool],
        similarity: Mapping[str, float],
        hidden: Any,
        read: Callable[[Sequence[Message]], Any],
    ) -> Advice:
        wanted = fingerprint(self._backend.name, self._opening, tools)
        names = {tool.name for tool in tools}
        with holding(self._lock):
            is_own = wanted == self._file.fitted_for
            # One request may narrow the tools, or bring its own, and that is no change of them.
            if self._fitted is None and (is_own or names >= self._labels):
                self._fitted = self._fit(wanted, read)
            elif self._fitted is None or not is_own:
                if not self._has_warned:
                    message = "%s is for other tools, so this goes without it; see tercel learn"
                    logger.warning(message, self._path)
                self._has_warned = True
                return NO_ADVICE
        (classifier, words), query = self._fitted, conversation[-1].content
        nearest = max(similarity, key=similarity.__getitem__)
        guess = classifier.classify(query, hidden)
        return advice_from(self._parts, guess, classifier.taught, nearest, values_in(query, words))

    def _fit(
        self, wanted: str, read: Callable[[Sequence[Message]], Any]
    ) -> tuple[Classifier, Vocabulary]:
        examples = self._file.examples
        self._file.start_over(wanted)
        if unread := [one for one in examples if one.state is None]:
            logger.warning(
                "%s was learned with another model or other tools; reading its %d cases again. "
                "Run tercel learn to check that it still helps",
                *(self._path, len(unread)),
            )
            for example in unread:
                example.hidden = (
                    read([*self._opening, *example.messages])
                    if self._backend.capabilities.hidden
                    else None
                )
            with suppress(TercelError):  # It only spares the next process this wait.
                self._file.write(self._path)
        return Classifier(examples, self._encoder), vocabulary(examples)
