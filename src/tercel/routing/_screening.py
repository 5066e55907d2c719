"""Reasons to make no call: before the model is asked, and for each call that it then writes."""

from __future__ import annotations

from tercel.routing import _phrasing as phrasing
from tercel.routing._coverage import Coverage
from tercel.routing._grounding import TracedCall, overlaps
from tercel.routing._reading import NEAR, Reading, tool_words
from tercel.routing._words import akin

_FAR = 0.12
_SMALL_TALK = 0.5
_SMALL_TALK_LEAD = 0.15


def refusal(reading: Reading) -> str | None:
    """Why no tool can fit, where that is sure without the model."""
    if not reading.english:
        return None
    nearest = max(reading.nearness(tool.name) for tool in reading.tools)
    if all(part.negated for part in reading.parts):
        return "the request says not to"
    if phrasing.is_dissent(reading.request.text):
        return "the request is withdrawn"
    if reading.small_talk >= max(_SMALL_TALK, nearest + _SMALL_TALK_LEAD):
        return "the request is small talk"
    has_values = reading.request.codes or reading.request.quotes
    return "no tool is near the request" if nearest < _FAR and not has_values else None


def is_finished(coverage: Coverage, last_result: str) -> bool:
    """Whether the calls already made leave nothing for another."""
    reading = coverage.reading
    called = {call.name for call in reading.done}
    others = (reading.nearness(tool.name) for tool in reading.tools if tool.name not in called)
    has_more = coverage.spare_values or max(others, default=0.0) >= NEAR - 0.1
    return reading.english and not has_more and not last_result.startswith("error")


def objection(call: TracedCall, before: Coverage) -> str | None:
    """Why `call` must not be made, given the calls that come `before` it."""
    reading = before.reading
    if reading.english and (reason := _against_the_wording(call, reading)):
        return reason
    text = reading.request.text
    same = [c for c in before.calls if (c.tool, c.arguments) == (call.tool, call.arguments)]
    if same:
        # The agent knows whether an earlier step's call may be made again.
        is_redone = any(done.name == call.tool.name for done in reading.done)
        return None if is_redone or phrasing.asks_for_repeats(text) else "it repeats a call"
    if not before.calls or not reading.english:
        return None
    is_asked = any(
        not part.negated
        and part.nearness.get(call.tool.name, 0.0) >= max(NEAR, part.nearness[part.best] - 0.1)
        for part in reading.parts
    )
    is_new_tool = all(earlier.tool is not call.tool for earlier in before.calls)
    has_new_value = any(not overlaps(span, before.spent) for span in call.spans)
    follows_result = any(call.traces[name].source == "result" for name in call.arguments)
    if call.missing and not (is_asked and (is_new_tool or has_new_value)):
        return "its values are not in the request"
    if is_asked or has_new_value or follows_result:
        return None
    return "no part of the request asks for it"


def _against_the_wording(call: TracedCall, reading: Reading) -> str | None:
    tool, text = call.tool, reading.request.text
    part = reading.part_for(tool.name)
    negated = [other.span for other in reading.parts if other.negated]
    allowed = [span for span in call.spans if not overlaps(span, negated)]
    if (part.negated or call.spans) and not allowed:
        return "the request says not to"
    own = tool_words(tool)
    is_open_ended = any(
        call.traces[name].source == "derived" and isinstance(value, str) and " " in value
        for name, value in call.arguments.items()
    )
    for start, end in phrasing.contrary_words(part.text, tool.name, own):
        span = (part.span[0] + start, part.span[0] + end)
        if not overlaps(span, call.spans) and not is_open_ended:
            return f"the request asks for the opposite ({text[slice(*span)]!r})"
    if phrasing.is_hypothetical(text) and not phrasing.only_reads(tool):
        return "the request asks about an action, and not for it"
    if phrasing.is_about_tools(text) and not is_open_ended:
        words = (word for word in reading.request.words if word.meaningful)
        values = (word for word in words if overlaps((word.start, word.end), call.spans))
        if all(any(akin(word.stem, known) for known in own) for word in values) and not any(
            isinstance(value, int | float) and call.traces[name].is_found
            for name, value in call.arguments.items()
        ):
            return "the request is a question about a tool"
    return None
