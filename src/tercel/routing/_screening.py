"""Reasons to make no call: before the model is asked, and for each call that it then writes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from tercel._settings import is_number
from tercel.messages import Message
from tercel.routing import _phrasing as phrasing
from tercel.routing._coverage import Coverage
from tercel.routing._grounding import Span, TracedCall, overlaps, parameters_of
from tercel.routing._reading import NEAR, Part, Reading, tool_words
from tercel.routing._words import akin, stems
from tercel.tools import Tool

_FAR = 0.12
_ALSO_NEAR = 0.35
_QUESTION = "the request is a question, and the tool acts"
_SMALL_TALK = 0.5
_SMALL_TALK_LEAD = 0.15


def refusal(coverage: Coverage, conversation: Sequence[Message]) -> str | None:
    """Why no call can be wanted, where that is sure without the model."""
    reading = coverage.reading
    if not reading.english:
        return None
    if results := list(takewhile(lambda message: message.role == "tool", reversed(conversation))):
        return "the calls made cover the request" if _is_finished(coverage, results) else None
    nearest = max(reading.nearness(tool.name) for tool in reading.tools)
    said = [part for part in reading.parts if not phrasing.is_aside(part.text)]
    if said and all(part.negated for part in said):
        return "the request says not to"
    if reading.is_withdrawn:
        return "the request is withdrawn"
    if reading.small_talk >= max(_SMALL_TALK, nearest + _SMALL_TALK_LEAD):
        return "the request is small talk"
    near = [
        tool
        for tool in reading.tools
        if reading.nearness(tool.name) >= max(_FAR, nearest - _ALSO_NEAR)
    ]
    if near and coverage.is_only_enquiry and all(map(_only_acts, near)):
        return _QUESTION
    has_values = reading.request.codes or reading.request.quotes
    return "no tool is near the request" if nearest < _FAR and not has_values else None


def _only_acts(tool: Tool) -> bool:
    return phrasing.acts(tool) and not _runs_programs(tool)


def _runs_programs(tool: Tool) -> bool:
    return any(parameter.is_program for parameter in parameters_of(tool))


def _is_finished(coverage: Coverage, results: Sequence[Message]) -> bool:
    """Whether the calls already made leave nothing for another."""
    reading = coverage.reading
    called = {call.name for call in reading.done}
    others = (reading.nearness(tool.name) for tool in reading.tools if tool.name not in called)
    has_more = coverage.spare_values or max(others, default=0.0) >= NEAR - 0.1
    spare = [(word.start, word.end) for word in coverage.spare_words]
    idle = (part.span for part in reading.parts if not overlaps(part.span, coverage.spent))
    has_idle_part = len(reading.parts) > 1 and any(overlaps(span, spare) for span in idle)
    has_failed = any(result.content.lstrip()[:5].lower() == "error" for result in results)
    return not (has_more or has_idle_part or has_failed)


def objection(call: TracedCall, before: Coverage, *, chain: bool) -> str | None:
    """Why `call` must not be made, given the calls that come `before` it."""
    reading = before.reading
    if reading.english and (reason := _against_the_wording(call, before, chain)):
        return reason
    if before.already_has(call):
        # The agent knows whether an earlier step's call may be made again.
        this_step = Coverage(reading, before.calls[len(reading.done) :])
        is_redone = not this_step.already_has(call)
        return None if is_redone or reading.wants_repeats else "it repeats a call"
    if not before.calls or not reading.english:
        return None
    if chain and len(before.calls) > len(reading.done) and _awaits_result(call, before):
        return "it needs the result of an earlier call"
    is_asked = any(
        not part.negated
        and part.nearness.get(call.tool.name, 0.0) >= max(NEAR, part.nearness[part.best] - 0.1)
        for part in reading.parts
    )
    is_new_tool = all(earlier.tool is not call.tool for earlier in before.calls)
    has_new_value = any(not overlaps(span, before.spent) for span in call.spans)
    follows_result = any(call.traces[name].source == "result" for name in call.arguments)
    if follows_result and not has_new_value and all(c.tool is call.tool for c in before.calls):
        return "it only feeds the tool its own result"
    if call.missing and not (is_asked and (is_new_tool or has_new_value)):
        return "its values are not in the request"
    is_recombined = all(call.traces[name].source != "derived" for name in call.arguments)
    is_derived_anew = bool(before.spare_words) and call.tool.name not in _repeated(before)
    if has_new_value or follows_result or (is_asked and (is_recombined or is_derived_anew)):
        return None
    return "no part of the request asks for it"


def _awaits_result(call: TracedCall, before: Coverage) -> bool:
    """Whether `call` has a stand-in where the request says "that" or "the result"."""
    part = before.reading.part_for(call.tool.name, call.spans, before.spent)
    is_doubled = len(set(call.spans)) < len(call.spans)
    is_guessed = any(call.traces[name].source == "derived" for name in call.arguments)
    return phrasing.refers_to_result(part.text) and (is_doubled or is_guessed)


def _repeated(coverage: Coverage) -> set[str]:
    """The tools that have been called three times: a model that counts on is not deriving."""
    counts = Counter(call.tool.name for call in coverage.calls)
    return {name for name, count in counts.items() if count > 2}


def _is_named_only_in_passing(tool: Tool, reading: Reading) -> bool:
    """In "Forget that. Where do I work?" nothing asks for a tool that forgets."""
    dismissals = [p for p in reading.parts if phrasing.is_withdrawal(p.text, is_reply=False)]
    others = [p for p in reading.parts if p not in dismissals and not phrasing.is_aside(p.text)]
    if not others or not any(stems(tool.name) & stems(part.text) for part in dismissals):
        return False
    verbs = stems(" ".join([tool.name, *tool.description.split()[:1]]))
    return not any(part.best == tool.name or verbs & stems(part.text) for part in others)


def _against_the_wording(call: TracedCall, before: Coverage, chain: bool) -> str | None:
    reading = before.reading
    tool, text = call.tool, reading.request.text
    part = reading.part_for(tool.name, call.spans, before.spent)
    negated = [other.span for other in reading.parts if other.negated]
    if (part.negated or call.spans) and all(_within(span, negated) for span in call.spans):
        return "the request says not to"
    if _is_named_only_in_passing(tool, reading):
        return "the request only dismisses what came before"
    if phrasing.is_hypothetical(text) and not phrasing.only_reads(tool):
        return "the request is about an action, and does not ask for it"
    if _strays(call, reading):
        return "the reply is to a question about another tool"
    if _runs_programs(tool):
        return None  # A command can undo things, and can answer questions.
    is_lookup = chain and phrasing.only_reads(tool)
    if not is_lookup and (contrary := _contrary_word(call, part)):
        return f"the request asks for the opposite ({contrary!r})"
    sources = [other for other in reading.parts if overlaps(other.span, call.spans)]
    # In "Set a timer. Is ten minutes enough?" the command comes before the question.
    opening = [p for p in reading.parts[:1] if p.nearness.get(tool.name, 0.0) >= NEAR]
    asking = sources if before.calls and sources else [*opening, part]
    if phrasing.acts(tool) and all(phrasing.is_enquiry(other.text) for other in asking):
        return _QUESTION
    if phrasing.is_about_tools(text) and not _has_own_values(call, reading):
        return "the request is a question about a tool"
    return None


def _strays(call: TracedCall, reading: Reading) -> bool:
    """Whether `call` takes the reply to our question as leave for a deed that nobody asked for."""
    if reading.awaited in (None, call.tool) or phrasing.only_reads(call.tool):
        return False
    return not any(p.best == call.tool.name and p.nearness[p.best] >= NEAR for p in reading.parts)


def _within(span: Span, others: list[Span]) -> bool:
    return any(start <= span[0] and span[1] <= end for start, end in others)


def _contrary_word(call: TracedCall, part: Part) -> str | None:
    # A switch or a level is turned off by the same tool that turns it on.
    levels = {parameter.name for parameter in parameters_of(call.tool) if parameter.required}
    for name, value in call.arguments.items():
        if value in (False, "off") and (name in levels or not is_number(value)):
            return None
    own = tool_words(call.tool)
    if any(p.kind == "number" and "off" in p.label for p in parameters_of(call.tool)):
        own -= {"off"}  # A `percent_off` does not make it a tool that undoes things.
    for start, end in phrasing.contrary_words(part.text, call.tool.name, own):
        span = (part.span[0] + start, part.span[0] + end)
        if start == 0 or not overlaps(span, call.spans):
            return part.text[start:end]
    return None


def _has_own_values(call: TracedCall, reading: Reading) -> bool:
    """Whether the request gives the call anything beyond the tool's own words."""
    own = tool_words(call.tool)
    words = (word for word in reading.request.words if word.meaningful)
    values = (word for word in words if overlaps((word.start, word.end), call.spans))
    return any(not any(akin(word.stem, known) for known in own) for word in values) or any(
        is_number(value) and call.traces[name].is_found for name, value in call.arguments.items()
    )
