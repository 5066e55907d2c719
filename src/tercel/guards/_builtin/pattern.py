"""A user's own patterns, on an engine that does not backtrack."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import re2

from tercel._runtime import check_cancelled
from tercel._settings import require_type
from tercel.errors import TercelConfigError
from tercel.guards._builtin._base import Count
from tercel.guards._builtin._scanning import ScanAction, ScanningOrbital, Span, TooManyMatches, View
from tercel.guards._orbital import require_text
from tercel.tools import SURROGATE

# One search is linear, but with `a.*b|a` each of many searches reads to the end of the text.
_MAX_UNBOUNDED_MATCHES = 1000


def _read_patterns(_: str, patterns: Any) -> tuple[tuple[str, str], ...]:
    if isinstance(patterns, Mapping):
        named = [(require_text("a pattern's name", key), one) for key, one in patterns.items()]
    else:
        is_list = isinstance(patterns, Iterable) and not isinstance(patterns, str | bytes)
        named = [("redacted", one) for one in (patterns if is_list else [patterns])]
    if not named:
        raise TercelConfigError("patterns is empty, so the orbital would check nothing.")
    for _, pattern in named:
        require_type("a pattern", pattern, str, "text")
    return tuple(named)


@dataclass(eq=False, repr=False)
class PatternOrbital(ScanningOrbital):
    """Blocks or redacts the matches of RE2 patterns, in the text as it is and as it reads.

    Args:
        patterns: one, a list, or a dict from a name, which annotations and markers then show.
        max_match_chars: promises that no match is longer, so that a reply can stream under a
            pattern with `*`, `+` or `{n,}`. The check of the whole reply does not rely on it.
    """

    _reason = "pattern"
    _sought = "text that is not allowed"

    patterns: Annotated[Any, _read_patterns]
    _: KW_ONLY
    action: ScanAction = "block"
    ignore_case: bool = False
    max_match_chars: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._detectors = detectors = [
            _Pattern(kind, pattern, self.ignore_case, self.max_match_chars)
            for kind, pattern in self.patterns
        ]
        if any(one.reach is None for one in detectors):
            self.lookahead = None

    def _views(self, text: str) -> list[View]:
        """A pattern may be after the very characters that folding changes."""
        (folded,) = super()._views(text)
        return [folded] if folded.text == text else [folded, View(SURROGATE.sub("\ufffd", text))]


class _Pattern:
    def __init__(self, kind: str, pattern: str, ignore_case: bool, promised: int | None) -> None:
        self.kind = kind
        self._regex = _compile(pattern, ignore_case)
        self._longest = longest_match(pattern)
        self.reach = min(filter(None, (self._longest, promised)), default=None)

    def find(self, text: str, field: str) -> Iterator[Span]:
        for count, match in enumerate(self._regex.finditer(text)):
            check_cancelled()
            if self._longest is None and count >= _MAX_UNBOUNDED_MATCHES:
                raise TooManyMatches
            if match.end() > match.start():
                yield match.span()

    def settled(self, text: str) -> int:
        return 0 if self.reach is None else max(len(text) - self.reach, 0)


def _compile(pattern: str, ignore_case: bool) -> Any:
    if any(token[0] == r"\C" for token in _TOKEN.finditer(pattern)):
        raise TercelConfigError(f"the pattern {pattern!r} matches part of a character, by \\C.")
    options = re2.Options()
    options.case_sensitive, options.never_capture, options.log_errors = not ignore_case, True, False
    try:
        regex = re2.compile(pattern, options)
    except (re2.error, UnicodeError) as error:
        cause = error.args[0]
        raise TercelConfigError(
            f"the pattern {pattern!r} is not valid: "
            f"{cause.decode(errors='replace') if isinstance(cause, bytes) else error}.",
            hint="patterns run on RE2, in linear time, with no backreference or look-around. "
            r"Use \b, \x{200b} for a character and \z for the end, or write an @orbital function.",
        ) from error
    if regex.search(""):
        raise TercelConfigError(
            f"the pattern {pattern!r} matches empty text.", hint="use + in the place of *."
        )
    return regex


# RE2 does not tell how long a match can be, so its syntax is read here.
_TOKEN = re.compile(
    r"""
    \\Q(?P<quoted>.*?)(?:\\E|\Z)
  | (?P<nothing>\(\?[a-zA-Z-]*\))
  | (?P<open>\((?:\?P?<[^>]*>|\?[a-zA-Z-]*:)?)
  | (?:(?P<endless>[*+]|\{(?:0|[1-9][0-9]*),\})
      |\{(?:(?:0|[1-9][0-9]*),)?(?P<most>0|[1-9][0-9]*)\}
      |(?P<optional>\?))\??
  | \[\^?\]?(?:\[:\^?[a-z]+:\]|\\.|[^\]])*+\]
  | \\[pPx]\{[^}]*\} | \\[pP]. | \\x.. | \\. | .
    """,
    re.VERBOSE | re.DOTALL,
)


def longest_match(pattern: str) -> int | None:
    """A length that no match of a valid `pattern` exceeds, if there is one."""
    # For each open group, its alternatives; for each of those, the lengths of its items.
    groups: list[list[list[int]]] = [[[]]]
    for token in _TOKEN.finditer(pattern):
        kind, items = token.lastgroup, groups[-1][-1]
        if kind == "quoted":
            items += [1] * len(token["quoted"])
        elif kind == "endless":
            return None
        elif kind == "most":
            items[-1] *= int(token["most"])
        elif kind == "open":
            groups.append([[]])
        elif token[0] == "|":
            groups[-1].append([])
        elif token[0] == ")":
            longest = max(map(sum, groups.pop()))
            groups[-1][-1].append(longest)
        elif kind is None:
            items.append(1)
    return max(map(sum, groups[0]))
