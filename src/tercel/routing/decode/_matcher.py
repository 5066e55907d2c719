"""A position in a grammar.

The matcher works on bytes, not on a model's tokens. It is only ever asked about the handful of
candidates that a backend reports, so it needs no vocabulary, and one matcher serves every model.
"""

from __future__ import annotations

from functools import cache, lru_cache
from typing import TYPE_CHECKING

from tercel.errors import TercelError
from tercel.routing.decode._grammar import Grammar

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


@cache
def _bytes_as_tokens() -> LLTokenizer:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


@lru_cache(maxsize=64)
def _compile(grammar: Grammar) -> LLMatcher:
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(max_items_in_row=50_000, step_max_items=500_000)
    return LLMatcher(_bytes_as_tokens(), grammar.lark, log_level=0, limits=limits)


class Matcher:
    def __init__(self, grammar: Grammar) -> None:
        self._matcher = _compile(grammar).deep_copy()
        self.text = ""
        _check(self._matcher)

    @property
    def finished(self) -> bool:
        """Whether the text is a whole reply."""
        return self._matcher.is_accepting()

    def allows(self, text: str) -> bool:
        data = list(text.encode(errors="surrogatepass"))
        return bool(data) and self._matcher.validate_tokens(data) == len(data)

    def allowed_start(self, text: str) -> str:
        """The longest start of `text` that may come next."""
        data = text.encode(errors="surrogatepass")
        return data[: self._matcher.validate_tokens(list(data))].decode(errors="ignore")

    def forced(self) -> str:
        """The text that must come next, whatever the model would like."""
        return self._matcher.compute_ff_bytes().decode(errors="ignore")

    def next_bytes(self, after: bytes = b"") -> bytes:
        """Every byte that may follow, once `after` has been written."""
        matcher = self._matcher.deep_copy()
        matcher.consume_tokens(list(after))
        allowed = matcher.compute_logit_bias()[:255]
        _check(matcher)  # A matcher that has failed allows nothing, as a finished one does.
        return bytes(byte for byte, ok in enumerate(allowed) if ok)

    def first_character(self) -> str:
        """The lowest character that may come next."""
        data = b""
        while not data.decode(errors="ignore"):
            data += bytes([self.next_bytes(data)[0]])
        return data.decode()

    def advance(self, text: str) -> None:
        if text:
            self._matcher.consume_tokens(list(text.encode()))
            self.text += text
            _check(self._matcher)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        reason = matcher.get_error().strip().splitlines()[0]
        raise TercelError(
            f"the tools' grammar is too large to follow: {reason}",
            code="E_LIMIT",
            hint="use fewer tools, or simpler parameter types.",
        )
