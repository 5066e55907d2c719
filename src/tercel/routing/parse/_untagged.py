"""Tell a call that has no tag around it from prose, data and code samples.

Running a tool that the model only spoke of is worse than missing a call, so a call must both
look like one and stand where one would:

- It opens the reply, or follows a short lead of prose, in a code fence or at the start of a line
  or of a sentence. The lead is not code, a list item or the announcement of an example.
- No sentence runs on through it.
- A bare `f(x=1)` is also how prose and code speak of a function. It must name a known tool and
  have its lines to itself, and after a lead it must end the reply.
- A JSON call may be in a fence of any name, closed or not.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

from tercel.errors import CallError
from tercel.routing.parse import _calls
from tercel.routing.parse._calls import ARGUMENT_KEYS, GEMMA_PREFIX, MARKER, NAME, RawCall
from tercel.routing.parse._values import BARE_KEY, truncated

_LOOKAHEAD_CHARS = 300  # How far past a fault to look for signs that a call was meant.
_PHI_PREFIX = "functools"
_CALL_LANGUAGES = ("tool_code", "tool_call", "tool_calls", "tool")
_CODE_LANGUAGES = ("python", "py")
_DATA_LANGUAGES = ("", "json", "jsonc", "json5", "xml", "text", "plaintext")
_LANGUAGES = _CALL_LANGUAGES + _CODE_LANGUAGES + _DATA_LANGUAGES

# The end of a line or of a sentence, but not the "1." of a list.
_BREAK = re.compile(r"(?:\n[ \t]*|[^\d\s][.!?…][ \t]+|[:：。！][ \t]*)\Z")
_NOT_A_LEAD = re.compile(
    r"```|~~~"  # A code block.
    r"|^(?:import|from|def|class|for|if|while|with|try)\b|^\S+ = |[;{]$"  # A line of code.
    r"|^[ \t]*(?:[-*+>|]|\d+[.)]) .*\Z"  # The list item, quote or table row that is still open.
    r"|(?i:\b(?:examples?|instance|e\.g\.|usage|syntax|like this|like so)[:,]\s*\Z)",
    re.MULTILINE,
)
_OPEN_FENCE = re.compile(r"`{1,2}\Z|```[ \t]*+[\w-]*+\s*+(?:\[\s*+)?\Z")
_ARGUMENTS_START = re.compile(r"[({]|\[(?:ARGS|CALL_ID)\]")
_KEYWORD = re.compile(rf"\(\s*+{BARE_KEY.pattern}\s*+=")
_CLEAR_ARGUMENTS = re.compile(rf"""\(\s*+["'{{)]|{_KEYWORD.pattern}""")
_OPEN_ARGUMENTS = re.compile(rf"\(\s*+(?:{BARE_KEY.pattern}\s*+)?\Z")
_LINK = re.compile(r"\[[^\[\]\n]*+\]\(")
_WHOLE_LINE_CALL = re.compile(r"(?:[^)]*+\)\]?|[^(]*\})\s*+")
_LEFTOVERS = re.compile(r"(?:\s*+;)?[\s.\]}]*+")

_JSON_START = re.compile(r"(?:\[\s*+)?\{")
_KEY = r"""[{,]\s*+["']?(?:%s)["']?\s*+:\s*+"""
_JSON_NAME = re.compile(_KEY % "|".join(_calls.NAME_KEYS) + rf"""["']?({NAME.pattern})""")
_JSON_ARGUMENTS = re.compile(rf"{_KEY % 'arguments'}|{_KEY % '|'.join(ARGUMENT_KEYS)}\{{")
# How a call can open before it names a tool, without its spaces and quotes.
_JSON_OPENINGS = (
    *(f"{{{key}:{{" for key in ARGUMENT_KEYS),
    *(f"{{{key}:{start}name:" for key in _calls.WRAPPER_KEYS for start in ("{", "[{")),
    "{type:function,function:{name:",
    "{tool_calls:",
)


@dataclass(frozen=True)
class Prose:
    """No call starts here.

    `end` lies past any whole value that was read, since markers in its strings are text.
    `settled` is false if more text could change the verdict. `rules_out_calls` is true if what
    follows belongs to a sample, or to data too broken to tell where it stops.
    """

    end: int = 0
    settled: bool = True
    rules_out_calls: bool = False


@dataclass
class UntaggedReader(_calls.CallReader):
    """At a place where a call may start: after the prose `lead`, and not on a space."""

    lead: str
    language: str | None = None  # Of the fence around it, if there is one.

    def read(self) -> list[RawCall] | Prose:
        """Step over any calls. Raises `CallError` for an evident attempt that cannot be read."""
        lead = self.lead
        has_break = not lead or _BREAK.search(lead, len(lead.rstrip()) - 2)
        if not (has_break or self.sees("`")) or _NOT_A_LEAD.search(lead):
            return Prose()
        if self.peek(_OPEN_FENCE):
            return Prose(settled=False)
        if not (fence := self.match(_calls.FENCE)):
            return self._run(allow_bare=lead[-1:] in ("", "\n"))

        self.language = fence.strip("` \t").lower()
        if self.sees(*_calls.CALL_STARTS):
            return []
        if _calls.ends_in_marker(self.text, self.position):
            return Prose(settled=False)
        if not (self.peek(_JSON_START) or (has_break and self.language in _LANGUAGES)):
            return Prose()
        found = self._run(allow_bare=not lead or self.language in _CALL_LANGUAGES)
        return replace(found, rules_out_calls=True) if isinstance(found, Prose) else found

    def _run(self, *, allow_bare: bool) -> list[RawCall] | Prose:
        """Read calls for as long as they follow each other, then judge them by what comes next."""
        is_json, is_listed = self.peek(_JSON_START), self.sees("[", "{")
        if isinstance(calls := self._item(allow_bare=allow_bare, in_run=False), Prose):
            return calls
        end, settled = self.position, True
        bare = not is_listed and self.text[end - 1] == ")" and self.language not in _CALL_LANGUAGES
        while calls:
            self.skip_separator()
            if self._at_end_of_reply():
                settled = self.peek(MARKER) is not None  # A "[" may yet open another call.
                break
            if isinstance(following := self._item(allow_bare=True, in_run=True), Prose):
                settled = following.settled
                break
            calls += following
            end = self.position

        self.position = end
        if self.language is not None:
            if self.take("```") or self.ends_within("```"):
                end = len(self.text) if self.ends_within("``") else self.position
            elif not self._at_end_of_reply():
                if not (calls and is_json) or self.text.find("```", end) >= 0:
                    return Prose(end, settled, rules_out_calls=True)
                settled = False  # Prose may follow a fence that was never closed.
        self.position = end
        stands_alone = self._stands_alone(calls, bare=bare)
        self.position = end
        return calls if stands_alone else Prose(end, settled, rules_out_calls=bool(calls))

    def _stands_alone(self, calls: list[RawCall], *, bare: bool) -> bool:
        lead, in_fence = self.lead, self.text[self.position - 1] == "`"
        on_new_line = "\n" in self.match(_LEFTOVERS)
        if not calls:
            return self._at_end_of_reply() and not lead
        has_arguments = any(call.arguments or call.positional for call in calls)
        if self._at_end_of_reply():
            # "The tools are:" and then `wipe()` on a line of its own is a listing.
            return has_arguments or not (bare and lead.rstrip().endswith(":"))
        following = self.text[self.position]
        if bare:
            return on_new_line and following.isupper() and has_arguments and not (lead or in_fence)
        if lead:
            return on_new_line and not following.islower()
        return on_new_line or not (following.islower() or following in "([:,=-–—")

    def _at_end_of_reply(self) -> bool:
        return self.ends_within(*_calls.MARKERS) or self.peek(MARKER) is not None

    def _item(self, *, allow_bare: bool, in_run: bool) -> list[RawCall] | Prose:
        if self.text.startswith(f"{_PHI_PREFIX}[", self.position):
            self.position += len(_PHI_PREFIX)
        if self.sees("[", "{"):
            return self._bracketed()
        if not allow_bare:
            return Prose(settled=not self.ends_within(_PHI_PREFIX))
        start = self.position
        if not (name := self.match(NAME)):
            return Prose()
        if self.at_end:
            if in_run and self.begins_name(name):
                raise truncated()
            prefixed = _PHI_PREFIX.startswith(name) or GEMMA_PREFIX.startswith(name[:5])
            return Prose(settled=not (in_run or prefixed or self.begins_name(name)))
        known = name in self.names or name.removeprefix(GEMMA_PREFIX) in self.names
        if known and self.ends_within("[ARGS]", "[CALL_ID]"):
            raise truncated()
        if (known and self.peek(_ARGUMENTS_START)) or (in_run and self.peek(_KEYWORD)):
            return self._attempt(start, evident=self.peek(_KEYWORD) is not None)
        return Prose(settled=not (in_run and self.peek(_OPEN_ARGUMENTS)))

    def _bracketed(self) -> list[RawCall] | Prose:
        start = self.position
        if self.take("[") and not self.sees("{") and (name := self.match(NAME)):
            known = name in self.names
            if self.at_end and self.begins_name(name):
                raise truncated()
            if (known and self.sees("(")) or self.peek(_CLEAR_ARGUMENTS):
                return self._attempt(start, evident=known or bool(self.peek(_KEYWORD)))
            if self.at_end or self.peek(_OPEN_ARGUMENTS):
                return Prose(settled=False)
        return self._json(start)

    def _attempt(self, start: int, *, evident: bool) -> list[RawCall] | Prose:
        """Read what begins like a call that is not JSON. Unless `evident`, it may be prose."""
        self.position = start
        try:
            return self.calls()
        except CallError as error:
            seen, settled = self._through_line(start)
            if self.language in _CODE_LANGUAGES:  # Where `add(a, b)` is sound code.
                evident = not self.lead and _KEYWORD.search(seen) is not None
            elif _WHOLE_LINE_CALL.fullmatch(seen):
                evident = True
            if error.code != "E_BAD_SYNTAX" or (evident and not _LINK.match(seen)):
                raise
            return Prose(settled=settled, rules_out_calls=True)

    def _json(self, start: int) -> list[RawCall] | Prose:
        self.position = start
        try:
            value = self.value()
        except CallError as error:
            is_cut = error.code == "E_TRUNCATED"
            if not is_cut and "{" not in self.text[start : self.position]:
                return Prose(rules_out_calls=True)  # A link, say: no call opens like this.
            seen, settled = (self.text[start:], False) if is_cut else self._through_line(start)
            if self._resembles_json_call(seen, is_cut=is_cut):
                raise
            return Prose(settled=settled, rules_out_calls=True)
        declines = value == [] or any(value == {key: []} for key in _calls.WRAPPER_KEYS)
        if declines or any(map(self._is_call, _calls.unwrap(value))):
            return [_calls.json_call(item) for item in _calls.unwrap(value)]
        return Prose(self.position)

    def _is_call(self, item: Any) -> bool:
        if (name := _calls.name_in(item)) in self.names:
            # With a description it is the tool's definition, repeated from the prompt.
            return "arguments" in item or "description" not in item
        if name is None or not item.keys() <= _calls.CALL_KEYS:
            return False
        return "arguments" in item or any(isinstance(item.get(key), dict) for key in ARGUMENT_KEYS)

    def _through_line(self, start: int) -> tuple[str, bool]:
        """The text from `start` to the end of the cursor's line, and whether it has all come."""
        rest = self.text[self.position : self.position + _LOOKAHEAD_CHARS].partition("\n")[0]
        end = self.position + len(rest)
        return self.text[start:end], end < len(self.text)

    def _resembles_json_call(self, seen: str, *, is_cut: bool) -> bool:
        """Whether broken JSON was a call so far. If it was cut, it need not name a tool yet."""
        skeleton = re.sub(r"""[\s"']""", "", seen).removeprefix("[")
        key, _, name = skeleton.partition(":")
        is_naming = any(f"{{{known}".startswith(key) for known in _calls.NAME_KEYS)
        is_opening = any(opening.startswith(skeleton) for opening in _JSON_OPENINGS)
        named = _JSON_NAME.findall(seen)
        return (
            (is_cut and (is_opening or (is_naming and self.begins_name(name))))
            or skeleton.startswith(_JSON_OPENINGS)
            or any(name in self.names for name in named)
            or bool(named and _JSON_ARGUMENTS.search(seen))
        )
