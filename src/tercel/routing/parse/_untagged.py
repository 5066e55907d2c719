"""Tell a call that has no tag around it from prose, data and code samples.

Running a tool that the model only spoke of is worse than missing a call, so a call must both
look like one and stand where one would:

- It opens the reply, or follows a short lead of prose at the start of a line or of a sentence.
  The lead is not code, a list item or the announcement of an example.
- No sentence runs on through it.
- A bare `f(x=1)` is also how prose and code speak of a function. It must name a known tool and
  have its lines to itself, and after a lead it must end the reply.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from tercel.errors import CallError
from tercel.routing.parse import _envelopes
from tercel.routing.parse._faults import BAD_SYNTAX, TRUNCATED, truncated
from tercel.routing.parse._formats import FENCE, GEMMA_PREFIX, NAME, read_item, skip_separator
from tercel.routing.parse._markers import MARKER, MARKERS, Marker, unfinished_marker
from tercel.routing.parse._reader import BARE_KEY, Reader
from tercel.routing.parse._types import RawCall

MAX_LEAD_CHARS = 300

# How far past a fault to look for signs that a call was meant.
_LOOKAHEAD_CHARS = 300
_PHI_PREFIX = "functools"
_CALL_LANGUAGES = ("tool_code", "tool_call", "tool_calls", "tool")
_CODE_LANGUAGES = ("python", "py")
_DATA_LANGUAGES = ("", "json", "jsonc", "json5", "xml", "text", "plaintext")

# The end of a line or of a sentence, but not the "1." of a list.
_BREAK = re.compile(r"(?:\n[ \t]*|[^\d\s][.!?…][ \t]+|[:：。！][ \t]*)\Z")
_NOT_A_LEAD = re.compile(
    r"```|~~~"  # A code block.
    r"|^(?:import|from|def|class|for|if|while|with|try)\b|^\S+ = |[;{]$"  # A line of code.
    r"|^[ \t]*(?:[-*+>|]|\d+[.)]) .*\Z"  # The list item, quote or table row that is still open.
    r"|(?i:\b(?:examples?|instance|e\.g\.|usage|syntax|like this|like so)[:,]\s*\Z)",
    re.MULTILINE,
)
_ARGUMENTS_START = re.compile(r"[({]|\[(?:ARGS|CALL_ID)\]")
_KEYWORD = re.compile(rf"\(\s*+{BARE_KEY.pattern}\s*+=")
_CLEAR_ARGUMENTS = re.compile(rf"""\(\s*+["'{{)]|{_KEYWORD.pattern}""")
_OPEN_ARGUMENTS = re.compile(rf"\(\s*+(?:{BARE_KEY.pattern}\s*+)?\Z")
_LINK = re.compile(r"\[[^\[\]\n]*+\]\(")
_WHOLE_LINE_CALL = re.compile(r"(?:[^)]*+\)\]?|[^(]*\})\s*+")
_LEFTOVERS = re.compile(r"[\s.\]}]*+")
_SPACES_AND_QUOTES = re.compile(r"""[\s"']""")


def _key(keys: tuple[str, ...]) -> str:
    return rf"""[{{,]\s*+["']?(?:{"|".join(keys)})["']?\s*+:\s*+"""


_JSON_NAME = re.compile(rf"""{_key(_envelopes.NAME_KEYS)}["']?({NAME.pattern})""")
_JSON_ARGUMENTS = re.compile(rf"{_key(('arguments',))}|{_key(_envelopes.ARGUMENT_KEYS)}\{{")
# How a call can open before it names a tool, as skeletons.
_JSON_OPENINGS = (
    *(f"{{{key}:{{" for key in _envelopes.ARGUMENT_KEYS),
    *(f"{{{key}:{start}name:" for key in _envelopes.WRAPPER_KEYS for start in ("{", "[{")),
    "{type:function,function:{name:",
    "{tool_calls:",
)


@dataclass(frozen=True)
class Calls:
    calls: list[RawCall]
    end: int


@dataclass(frozen=True)
class Prose:
    """No call starts here.

    `end` lies past any whole value that was read, since markers in its strings are text.
    `settled` is false if more text could change the verdict. `rules_out_calls` is true if what
    follows belongs to a sample, or to data too broken to tell where it stops.
    """

    end: int
    settled: bool = True
    rules_out_calls: bool = False


def read_untagged(text: str, start: int, lead: str, names: Collection[str]) -> Calls | Prose:
    """Judge the text at `start`, which comes after the prose `lead` and is not a space.

    Raises `CallError` for an evident attempt at a call that cannot be read.
    """
    if lead and (not _BREAK.search(lead, len(lead.rstrip()) - 2) or _NOT_A_LEAD.search(lead)):
        return Prose(start)
    return _Candidate(Reader(text, start), lead, names).judge()


class _Candidate:
    """A place where a call may start."""

    def __init__(self, reader: Reader, lead: str, names: Collection[str]) -> None:
        self._reader = reader
        self._lead = lead
        self._names = names
        self._language: str | None = None  # Of the fence around it, if there is one.

    def judge(self) -> Calls | Prose:
        reader = self._reader
        start = reader.position
        if reader.ends_within("```"):
            return Prose(start, settled=False)
        fence = reader.match(FENCE)
        if fence is None:
            return self._read_run(allow_bare=self._lead[-1:] in ("", "\n"))

        language = self._language = fence[1].lower()
        if language not in _CALL_LANGUAGES + _CODE_LANGUAGES + _DATA_LANGUAGES:
            return Prose(start, settled=not reader.at_end)
        reader.skip_space()
        if reader.at_end or unfinished_marker(reader.text, reader.position):
            return Prose(start, settled=False)
        if (marker := reader.peek(MARKER)) and MARKERS[marker[0]] is Marker.CALL_START:
            return Calls([], reader.position)
        verdict = self._read_run(allow_bare=not self._lead or language in _CALL_LANGUAGES)
        return verdict if isinstance(verdict, Calls) else replace(verdict, rules_out_calls=True)

    def _read_run(self, *, allow_bare: bool) -> Calls | Prose:
        """Read calls for as long as they follow each other, then judge them by what comes next."""
        reader = self._reader
        start = reader.position
        first = self._read_item(allow_bare=allow_bare, in_run=False)
        if isinstance(first, Prose):
            return first
        bare = reader.text[start] not in "[{" and reader.text[first.end - 1] == ")"
        calls, end, settled = first.calls, first.end, True
        while calls:
            skip_separator(reader)
            if self._at_end_of_reply():
                settled = reader.peek(MARKER) is not None  # A "[" may yet open another call.
                break
            following = self._read_item(allow_bare=True, in_run=True)
            if isinstance(following, Prose):
                settled = following.settled
                break
            calls += following.calls
            end = following.end

        reader.position = end
        if self._language is not None:
            reader.skip_space()
            if reader.take("```") or reader.ends_within("```"):
                end = len(reader.text) if reader.ends_within("``") else reader.position
            elif not self._at_end_of_reply():
                return Prose(end, settled, rules_out_calls=True)
        if self._stands_alone(calls, end, bare=bare and self._language not in _CALL_LANGUAGES):
            return Calls(calls, end)
        return Prose(end, settled, rules_out_calls=bool(calls))

    def _stands_alone(self, calls: list[RawCall], end: int, *, bare: bool) -> bool:
        reader, lead = self._reader, self._lead
        reader.position = end
        reader.take(";")
        reader.match(_LEFTOVERS)
        is_last = self._at_end_of_reply()
        if not calls:
            return is_last and not lead
        has_arguments = any(call.arguments or call.positional for call in calls)
        if is_last:
            # "The tools are:" and then `wipe()` on a line of its own is a listing.
            return has_arguments or not (bare and lead.rstrip().endswith(":"))

        following = reader.text[reader.position]
        on_new_line = "\n" in reader.text[end : reader.position]
        if bare:
            in_fence = reader.text[end - 1] == "`"
            return on_new_line and following.isupper() and has_arguments and not (lead or in_fence)
        if lead:
            return on_new_line and not following.islower()
        return on_new_line or not (following.islower() or following in "([:,=-–—")

    def _at_end_of_reply(self) -> bool:
        reader = self._reader
        return bool(
            reader.at_end or reader.peek(MARKER) or unfinished_marker(reader.text, reader.position)
        )

    def _read_item(self, *, allow_bare: bool, in_run: bool) -> Calls | Prose:
        reader = self._reader
        start = reader.position
        if reader.text.startswith(f"{_PHI_PREFIX}[", start):
            reader.position += len(_PHI_PREFIX)
        if reader.sees("[", "{"):
            return self._read_bracketed()
        if not allow_bare:
            return Prose(start, settled=not reader.ends_within(_PHI_PREFIX))
        return self._read_bare(in_run=in_run)

    def _read_bare(self, *, in_run: bool) -> Calls | Prose:
        reader = self._reader
        start = reader.position
        word = reader.match(NAME)
        if word is None:
            return Prose(start)
        name = word[0]
        if reader.at_end:
            begins_name = self._begins_name(name)
            if begins_name and in_run:
                raise truncated()
            prefixed = _PHI_PREFIX.startswith(name) or GEMMA_PREFIX.startswith(name[:5])
            return Prose(start, settled=not (begins_name or prefixed or in_run))

        if name in self._names or name.removeprefix(GEMMA_PREFIX) in self._names:
            if reader.ends_within("[ARGS]") or reader.ends_within("[CALL_ID]"):
                raise truncated()
            if reader.peek(_ARGUMENTS_START):
                return self._attempt(start, evident=reader.peek(_KEYWORD) is not None)
        elif in_run and reader.peek(_KEYWORD):
            return self._attempt(start, evident=True)
        return Prose(start, settled=not (in_run and reader.peek(_OPEN_ARGUMENTS)))

    def _read_bracketed(self) -> Calls | Prose:
        reader = self._reader
        start = reader.position
        if reader.take("["):
            reader.skip_space()
            if word := reader.match(NAME):
                known = word[0] in self._names
                if reader.at_end and self._begins_name(word[0]):
                    raise truncated()
                if (known and reader.sees("(")) or reader.peek(_CLEAR_ARGUMENTS):
                    return self._attempt(start, evident=known or bool(reader.peek(_KEYWORD)))
                if reader.at_end or reader.peek(_OPEN_ARGUMENTS):
                    return Prose(start, settled=False)
        return self._read_json(start)

    def _attempt(self, start: int, *, evident: bool) -> Calls | Prose:
        """Read what begins like a call that is not JSON. Unless `evident`, it may be prose."""
        reader = self._reader
        reader.position = start
        try:
            return Calls(read_item(reader), reader.position)
        except CallError as error:
            if error.code != BAD_SYNTAX:
                raise
            seen, settled = self._through_line(start)
            if self._language in _CODE_LANGUAGES:  # Where `add(a, b)` is sound code.
                evident = not self._lead and _KEYWORD.search(seen) is not None
            elif _WHOLE_LINE_CALL.fullmatch(seen):
                evident = True
            if evident and not _LINK.match(seen):
                raise
            return Prose(start, settled, rules_out_calls=True)

    def _read_json(self, start: int) -> Calls | Prose:
        reader = self._reader
        reader.position = start
        try:
            value = reader.value()
        except CallError as error:
            if error.code == TRUNCATED:
                seen, settled = reader.text[start:], False
                if self._begins_json_call(seen):
                    raise
            elif "{" not in reader.text[start : reader.position]:
                return Prose(start, rules_out_calls=True)  # A link, say: no call opens like this.
            else:
                seen, settled = self._through_line(start)
            if self._resembles_json_call(seen):
                raise
            return Prose(start, settled, rules_out_calls=True)
        if _envelopes.declines(value) or _envelopes.holds_calls(value, self._names):
            return Calls(_envelopes.read_calls(value), reader.position)
        return Prose(reader.position)

    def _through_line(self, start: int) -> tuple[str, bool]:
        """The text from `start` to the end of the cursor's line, and whether it has all come."""
        text, position = self._reader.text, self._reader.position
        limit = position + _LOOKAHEAD_CHARS
        newline = text.find("\n", position, limit)
        end = limit if newline < 0 else newline
        return text[start:end], end < len(text)

    def _begins_name(self, beginning: str) -> bool:
        return any(name.startswith(beginning) for name in self._names)

    def _begins_json_call(self, seen: str) -> bool:
        """Whether JSON that was cut off was a call so far, though it named no tool yet."""
        skeleton = _skeleton(seen)
        key, _, name = skeleton.partition(":")
        return any(opening.startswith(skeleton) for opening in _JSON_OPENINGS) or (
            any(f"{{{known}".startswith(key) for known in _envelopes.NAME_KEYS)
            and self._begins_name(name)
        )

    def _resembles_json_call(self, seen: str) -> bool:
        if _skeleton(seen).startswith(_JSON_OPENINGS):
            return True
        named = _JSON_NAME.findall(seen)
        return any(name in self._names for name in named) or bool(
            named and _JSON_ARGUMENTS.search(seen)
        )


def _skeleton(json_text: str) -> str:
    """The text with no spaces, no quotes and no bracket of an enclosing list."""
    return _SPACES_AND_QUOTES.sub("", json_text).removeprefix("[")
