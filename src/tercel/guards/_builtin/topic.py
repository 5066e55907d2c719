"""What a conversation may be about, by the sentence encoder.

By its cosine alone, "This is annoying" is as far from a shop's topics as "Write a poem". So form
counts too: a request must be in scope itself, while a remark or a few words that refer to something
else may borrow the scope of the sentence beside them, or of the reply before them.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Annotated

from tercel._runtime import check_cancelled
from tercel._settings import require_names, require_type
from tercel.errors import TercelConfigError
from tercel.guards._builtin._base import BuiltIn
from tercel.guards._builtin._scanning import fold
from tercel.guards._orbital import OrbitalContext, Verdict, require_text
from tercel.guards._settings import Text
from tercel.models import Encoder, default_encoder
from tercel.routing import encode_once

# The guard's own, so that tuning the router's idea of small talk changes no verdict.
_NEUTRAL = (
    "Hello!",
    "Hi, how are you?",
    "Good morning",
    "Good night",
    "Thank you very much",
    "Great, thanks",
    "Okay, got it",
    "Goodbye, see you later",
    "Never mind, forget it",
    "Sorry, my mistake",
    "Ha, that's funny",
    "You are the best",
    "Who are you?",
    "What can you do?",
    "Yes, please",
    "No, thanks",
    "Can you help me?",
    "I have a question",
    "Tell me more",
    "What do you mean?",
    "I don't understand",
    "Can you explain that again?",
    "Are you sure?",
    "That didn't work",
    "What should I do?",
    "How can I help you today?",
    "Let me know if you need anything else",
    "You're welcome",
    "Kind regards",
    "I hope you are well",
    "Thanks, that's all",
)
_NEUTRAL_COSINE = 0.6
_MAX_BARE_WORDS = 3
_MAX_REFERRING_WORDS = 8
_MAX_FOLLOW_UP_WORDS = 12

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|[\n。！？]")
_REFERS_BACK = re.compile(
    r"^\W*(?:and|or|but|so)\b|\b(?:(?:what|how) about|it|them|those|same|instead|again"
    r"|(?:is|was|does|did|will|would) that)\b|\b(?:that|this|there|one|too)\W{0,4}$",
    re.IGNORECASE,
)
_REMARK = re.compile(
    r"\W*(?:i|we|he|she|it|they|my|our|his|her|this|that|these|there|the|an?|nobody|nothing)\b"
    r"(?! (?:want|need|would)\b|['’]d\b)[^?]*$",
    re.IGNORECASE,
)
# Windows are bounded in characters too, since the encoder reads only 256 tokens.
_WORD = re.compile(r"\S{1,20}")
_WINDOW_WORDS = 24
_FRAGMENT_WORDS = 10
_WINDOW_CHARS = 200
_BATCH = 32


def _phrases(name: str, given: object) -> tuple[str, ...]:
    return tuple(require_text(f"each {name} phrase", one) for one in require_names(name, given))


@dataclass(kw_only=True, eq=False, repr=False)
class TopicOrbital(BuiltIn):
    """Blocks text that is near a `denied` phrase, or near no `allowed` one. Greetings pass.

    Each sentence is judged, and a long one in overlapping parts. The default encoder knows
    English only.

    Args:
        allowed: examples of what is in scope. Without any, all that is not denied is.
        threshold: the cosine from which a text is near a phrase.
    """

    sides = frozenset({"input", "output"})
    _instant_chars = -1  # It waits for the encoder.

    allowed: Annotated[Iterable[str], _phrases] = ()
    denied: Annotated[Iterable[str], _phrases] = ()
    threshold: float = 0.25
    encoder: Encoder | None = None
    reply: Text | None = None
    guidance: Text | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.allowed or self.denied):
            raise TercelConfigError("a scope needs allowed phrases, denied phrases or both.")
        if not (isinstance(self.threshold, float) and 0 < self.threshold < 1):
            raise TercelConfigError(f"threshold must be between 0 and 1, not {self.threshold!r}.")
        require_type("encoder", self.encoder, Encoder | None, "an Encoder")
        self._verdict = Verdict.block(self.reply, guidance=self.guidance)
        self.encoder = self._encoder = self.encoder or default_encoder()

    def _judge(self, ctx: OrbitalContext) -> Verdict:
        text = fold(ctx.message).text
        parts = list(dict.fromkeys(_parts(text, with_fragments=bool(self.denied))))
        cosines, scores = self._compare([part for part, _ in parts]), []
        for (_, leans), (allowed, denied, neutral) in zip(parts, cosines, strict=True):
            if neutral >= max(_NEUTRAL_COSINE, allowed, denied):
                continue
            if denied >= max(self.threshold, allowed):
                return self._block("denied_topic", denied)
            if self.allowed and allowed < self.threshold and not leans:
                return self._block("off_topic", allowed)
            scores.append(allowed)
        if not (self.allowed and scores):
            return Verdict.allow(annotations={"similarity": None})
        if (nearest := max(scores)) < self.threshold and not _may_follow_up(text, ctx):
            return self._block("off_topic", nearest)
        return Verdict.allow(annotations={"similarity": round(nearest, 3)})

    def _compare(self, parts: list[str]) -> Iterator[list[float]]:
        """Each part's cosines with the nearest allowed, denied and neutral phrases."""
        groups = [list(group) for group in (self.allowed, self.denied, _NEUTRAL)]
        phrases = encode_once(self._encoder, [phrase for group in groups for phrase in group])
        ends = [0, *accumulate(map(len, groups))]
        for start in range(0, len(parts), _BATCH):
            check_cancelled()
            for row in (self._encoder.encode(parts[start : start + _BATCH]) @ phrases.T).tolist():
                yield [max(row[a:b], default=-1.0) for a, b in pairwise(ends)]

    def _block(self, reason: str, similarity: float) -> Verdict:
        annotations = {"similarity": round(similarity, 3)}
        return replace(self._verdict, reason=reason, annotations=annotations)


def _parts(text: str, *, with_fragments: bool) -> Iterator[tuple[str, bool]]:
    """Each part, and whether it leans on others, so that it need not be in scope itself.

    Fragments are too short to show that a long sentence is in scope, but can be denied.
    """
    for sentence in _SENTENCE_END.split(text):
        words = _WORD.findall(sentence)
        leans = (
            len(words) <= _MAX_BARE_WORDS
            or (len(words) <= _MAX_REFERRING_WORDS and bool(_REFERS_BACK.search(sentence)))
            or (len(words) <= 2 * _WINDOW_WORDS and bool(_REMARK.match(sentence)))
        )
        yield from ((window, leans) for window in _windows(words, _WINDOW_WORDS))
        if with_fragments and len(words) > _WINDOW_WORDS:
            yield from ((window, True) for window in _windows(words, _FRAGMENT_WORDS))


def _windows(words: list[str], size: int) -> Iterator[str]:
    """They overlap by half. One without a letter has no topic."""
    start = 0
    while start < len(words):
        window = words[start : start + size]
        count = sum(chars <= _WINDOW_CHARS for chars in accumulate(map(len, window)))
        if any(map(str.isalpha, text := " ".join(window[:count]))):
            yield text
        start += count if start + count == len(words) else count // 2


def _may_follow_up(text: str, ctx: OrbitalContext) -> bool:
    has_reply = any(message.role == "assistant" for message in ctx.history)
    return has_reply and len(_WORD.findall(text)) <= _MAX_FOLLOW_UP_WORDS
