"""Decoding under a grammar that is kept on our side.

The backend reports the likeliest next tokens, and the decoder takes the best that the grammar
allows. Where the grammar leaves no choice, the text is appended to the prompt, and the engine
reads it in one batch, which costs far less than writing it token by token.

A backend whose requests are cheap is asked for one token at a time. Any other is left to run, and
is restarted only where the decoder departs from its choice. One that reads drafts is also sent
guesses at the rest, so that most of those requests need no pass of the model.

Forced text must not end in the middle of what the model would write as one token: after a forced
`"`, a model that has only ever seen `")` goes on writing the string. So the end of a forced run is
left to the model wherever the next character could join it.
"""

from __future__ import annotations

import math
import re
import string
import weakref
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from tercel.backends import Backend, Candidate, Request, escape
from tercel.messages import Usage
from tercel.routing.decode._grammar import Grammar
from tercel.routing.decode._matcher import Matcher

Bias = Callable[[str], float]
"""A bonus, in log-odds, for a reply that starts with the given text."""
Guess = Callable[[str], Sequence[str]]
"""What may follow a start of the reply, likeliest first."""

_CANDIDATES = 20
_MANY_CANDIDATES = 2000
# Enough for the engine to finish a letter whose bytes are tokens of their own.
_LETTER_TOKENS = 8
_UNSEEN_LOGPROB = -20.0
_CLOSERS = '")]},'
_PUNCTUATION = frozenset(string.punctuation.encode())
_LAST_WORD = re.compile(r"[\W_]?[^\W\d_]+$")
_LAST_PUNCTUATION = re.compile(rf" ?[{re.escape(string.punctuation)}]+$")

# By identity: a backend need not be hashable, and must not be kept alive from here.
_joins_words: dict[int, bool] = {}


@dataclass(frozen=True)
class Step:
    """One choice that the grammar left open.

    Attributes:
        start: where `text` begins in the reply.
        logprob: the model's own log-odds of `text`.
        allowed: the model's odds of anything that the grammar allowed here.
    """

    start: int
    text: str
    logprob: float
    allowed: float


@dataclass(frozen=True)
class Decoded:
    text: str
    finished: bool
    usage: Usage
    steps: tuple[Step, ...] = ()
    hidden: Any = None


@dataclass
class _Stream:
    """The backend's odds for the token after a given reply, over as few requests as may be."""

    backend: Backend
    request: Request
    guess: Guess | None
    first: Usage | None = None
    hidden: Any = None
    tokens: int = 0
    _requests: int = 0
    _expected: str | None = None
    _running: Generator[Sequence[Candidate], None, None] | None = None
    _seen: dict[str, Sequence[Candidate]] = field(default_factory=dict)

    @property
    def can_jump(self) -> bool:
        """Whether the next request may as well start further on: none is running to be stopped."""
        return self.backend.capabilities.stepping or self._requests <= 1

    def after(self, text: str) -> Sequence[Candidate]:
        if text not in self._seen:
            odds = next(self._running, ()) if self._running and text == self._expected else ()
            # The first request always runs to its end, which is where token counts are sent.
            single = self.backend.capabilities.stepping or self.first is None
            odds = odds or self._restart(text, 1 if single else self.request.max_tokens)
            self._seen[text] = odds or self._restart(text, _LETTER_TOKENS)
        return self._seen[text]

    def many_after(self, text: str) -> Sequence[Candidate]:
        if not self.backend.capabilities.stepping:
            return ()
        return self._restart(text, 1, _MANY_CANDIDATES)

    def close(self) -> None:
        if self._running:
            self._running.close()

    def _restart(self, text: str, max_tokens: int, odds: int = _CANDIDATES) -> Sequence[Candidate]:
        self.close()
        self._requests += 1
        self._running = self._run(text, min(max_tokens, self.request.max_tokens), odds)
        if max_tokens == 1:
            return next(iter(list(self._running)), ())
        return next(self._running, ())

    def _run(
        self, text: str, max_tokens: int, odds: int
    ) -> Generator[Sequence[Candidate], None, None]:
        prompt = f"{self.request.prompt}{escape(text)}"
        drafts = tuple(map(escape, self.guess(text))) if self.guess else ()
        request = replace(
            self.request, prompt=prompt, max_tokens=max_tokens, odds=odds, stop=(), drafts=drafts
        )
        self.request = replace(self.request, hidden_layer=None)
        with closing(self.backend.stream(request)) as chunks:
            for chunk in chunks:
                if chunk.usage:
                    self.hidden = self.hidden if self.first else chunk.hidden
                    self.first = self.first or chunk.usage
                    self.tokens = chunk.usage.prompt_tokens - self.first.prompt_tokens
                    self.tokens += chunk.usage.completion_tokens
                else:
                    self.tokens += bool(chunk.odds)
                if chunk.odds:
                    self._expected = text = text + chunk.odds[0].text
                    yield chunk.odds
                elif chunk.finish == "stop":
                    yield (Candidate("", 0.0),)


def decode(
    backend: Backend,
    request: Request,
    grammar: Grammar,
    *,
    source: str,
    bias: Bias | None = None,
    guess: Guess | None = None,
    give_up: Callable[[Sequence[Step], str], bool] | None = None,
) -> Decoded:
    """Continue `request.prompt` with a reply that `grammar` allows.

    Args:
        source: the text that values are likely to be copied from.
        bias: steers the choice among allowed tokens.
        guess: gives drafts, for a backend that reads them.
        give_up: asked after each step; true ends the reply there, unfinished. With it, the model
            always has the first token, forced or not.
    """
    matcher = Matcher(grammar)
    steps: list[Step] = []
    guess = guess if backend.capabilities.drafts else None
    with backend.session(), closing(_Stream(backend, request, guess)) as stream:
        while not matcher.finished and max(len(steps), stream.tokens) < request.max_tokens:
            if (steps or not (give_up or request.hidden_layer)) and _jump(matcher, stream, source):
                break
            step = _choose(matcher, stream, bias)
            if step is None:
                break
            steps.append(step)
            matcher.advance(step.text)
            if give_up and give_up(steps, matcher.text):
                break
    usage = replace(stream.first or Usage(), completion_tokens=stream.tokens)
    return Decoded(matcher.text, matcher.finished, usage, tuple(steps), stream.hidden)


def _jump(matcher: Matcher, stream: _Stream, source: str) -> bool:
    """Append as much forced text as is safe, and say whether that ends the reply."""
    forced = matcher.forced()
    if not forced:
        return False
    following = matcher.next_bytes(forced.encode())
    if not following:
        matcher.advance(forced)
        return True
    if not stream.can_jump:
        return False
    sure = forced[: len(forced) - len(_joinable_end(forced, following, stream.backend))]
    # Before a free value the join is rare (`="/tmp`, `=-5`). Try without it, and keep the result
    # if the model then starts to copy a word that has no punctuation in front.
    is_free = b"7" in following and b"-" in following
    if sure != forced and is_free and stream.backend.capabilities.stepping:
        if stream.guess:
            stream.after(matcher.text + sure)  # With its draft, one pass serves both tries.
        odds = stream.after(matcher.text + forced)
        if odds and _starts_a_word(odds[0].text, source):
            sure = forced
    matcher.advance(sure)
    return False


def _joinable_end(forced: str, following: bytes, backend: Backend) -> str:
    """The end of `forced` that could share a token with one of the `following` bytes."""
    letter = any(byte > 127 or chr(byte).isalpha() for byte in following)
    if letter and (word := _LAST_WORD.search(forced)):
        return word[0]
    if marks := _LAST_PUNCTUATION.search(forced):
        joins = not _PUNCTUATION.isdisjoint(following) or (letter and _marks_join_words(backend))
        return marks[0] if joins else ""
    return " " if forced.endswith(" ") else ""


def _marks_join_words(backend: Backend) -> bool:
    if id(backend) not in _joins_words:
        _joins_words[id(backend)] = backend.count_tokens("get_name") != 3
        weakref.finalize(backend, _joins_words.pop, id(backend), None)
    return _joins_words[id(backend)]


def _starts_a_word(token: str, source: str) -> bool:
    if not token[:1].isalnum():
        return False
    token = re.escape(token)
    plain = re.search(rf"(?<![^\s\"'“‘(]){token}", source, re.IGNORECASE)
    marked = re.search(rf"(?<![^\s\"'“‘(=])[^\w\s\"'“‘(]+{token}", source, re.IGNORECASE)
    return bool(plain and not marked)


def _choose(matcher: Matcher, stream: _Stream, bias: Bias | None) -> Step | None:
    text = matcher.text
    odds = stream.after(text)
    if not odds:
        return None
    allowed = [candidate for candidate in odds if matcher.allows(candidate.text)]
    if not allowed and not matcher.forced():
        allowed = [c for c in stream.many_after(text) if matcher.allows(c.text)]
    if not allowed:
        return Step(len(text), _last_resort(matcher, odds), _UNSEEN_LOGPROB, 0.0)
    best = max(allowed, key=lambda c: c.logprob + (bias(text + c.text) if bias else 0.0))
    chosen = _with_first_quote(best.text, matcher)
    return Step(len(text), chosen, best.logprob, sum(math.exp(c.logprob) for c in allowed))


def _with_first_quote(token: str, matcher: Matcher) -> str:
    """Open the first string of a list that the model opens.

    `["` is one token, so after a bare `[` no quote is offered, and the list would stay empty.
    """
    is_bare = token.endswith("[") and set(matcher.next_bytes(token.encode())) == set(b'"]')
    return f'{token}"' if is_bare else token


def _last_resort(matcher: Matcher, odds: Sequence[Candidate]) -> str:
    """Something allowed, for when the model wants none of it: as near to its wish as may be."""
    wishes = (*(candidate.text for candidate in odds), matcher.forced(), *_CLOSERS)
    if start := next(filter(None, map(matcher.allowed_start, wishes)), None):
        return start
    return matcher.first_character()
