"""From the calls that a model wrote to a decision: call, confirm, ask, or no call.

The bar that a call must clear depends on the stakes: a tool that only reads is tried on a fair
guess, and doubt about a side effect becomes a question.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product, takewhile

from tercel.messages import ToolCall
from tercel.routing._checking import check_calls, check_count
from tercel.routing._decision import Decision, Explanation
from tercel.routing.decide._confidence import probability
from tercel.routing.decide._questions import (
    confirmation,
    in_brief,
    in_words,
    question_for,
    show,
    tell,
)
from tercel.routing.decide._weighing import (
    CLEAR_YES,
    READ_BAR,
    REPEAT,
    SURELY_WANTED,
    UNWANTED,
    Weighed,
    Weigher,
)
from tercel.routing.decode import Asker, Draft
from tercel.routing.english import stems
from tercel.routing.ground import TracedCall, parameters_of, trace_call
from tercel.routing.parse import RawCall
from tercel.routing.read import shared_words
from tercel.tools import Tool, is_same_call

SIDE_EFFECT_BAR = 0.6
_CHANGE_WANTED = 0.8
_DESTRUCTION_WANTED = 0.9
_MEANT = 0.7
DOUBTFUL = 0.7
_SURE_OF_LOOKUP = 0.75
_KEEN = 0.8
_RIVAL_MARGIN = 0.1
_MAX_RIVALS = 2
# These five are log-odds.
_ORDERED = {"smollm3": 1.6}  # For each family that was measured.
_SURELY_AGREED = 2.5
_CONSENTS = -2.0
_FITS = -0.7
_SURELY_LATEST = 1.9


@dataclass(frozen=True)
class Ruling:
    """A decision whose question is still to be worded.

    Attributes:
        lacking: a call that lacks a value.
        instead: a tool that the check prefers to the one that it refused.
    """

    decision: Decision
    lacking: TracedCall | None = None
    is_doubtful: bool = False
    instead: Tool | None = None

    @property
    def has_refused(self) -> bool:
        report = self.decision.explanation
        return bool(report and any(call.dropped not in (None, REPEAT) for call in report.calls))

    def worded(self, asker: Asker | None) -> Decision:
        if self.lacking:
            return replace(self.decision, text=question_for(self.lacking, asker))
        if self.decision.kind == "clarify":
            return replace(self.decision, text=confirmation(self.decision.pending, asker))
        return self.decision


class Judge(Weigher):
    is_lookup = False
    """The calls to come are the planner's lookups, which nobody has to have asked for."""
    is_unsettled = False
    """The results leave it in doubt whether the request's condition holds, or for which items."""

    def accept(self, written: Sequence[RawCall]) -> Ruling:
        """With no check but their types."""
        calls = self._checked(written)
        decision = Decision("calls" if calls else "answer", calls)
        explained = self._ruling(decision, "the reply was taken as it was written").decision
        return Ruling(explained if self.reading.similarity else decision)

    def rule(self, calls: Sequence[RawCall], draft: Draft) -> Ruling:
        """Raises `CallError` if a grounded call is still invalid, so that it can be repaired."""
        check_count(calls, self.settings.limits)
        if agreed := self._agreed_to(calls):
            return self._ruling(Decision("calls", agreed), "the user agreed to the calls")
        if not calls:
            decision = Decision("answer", confidence=probability(self.family, "declined", {}))
            return self._ruling(decision, "the model made no call")
        if self.is_lookup:
            decision = Decision("calls", self._checked(calls), confidence=_SURE_OF_LOOKUP)
            return self._ruling(decision, "something has to be looked up first")
        weighed: list[Weighed] = []
        for index, call in enumerate(calls):
            standing = [one for one in weighed if not one.dropped]
            weighed.append(self.weigh(call, draft.odds_of(index), standing, calls))
        is_loop = len(calls) > 1 or any(one.call.name == calls[0].name for one in self.record.made)
        for one in weighed:
            if self._is_stale(one, weighed):
                one.dropped = REPEAT
            elif not one.dropped and (is_loop or self.record.widened) and not self._fits(one.call):
                one.dropped = "it is not one of those that the request is about"
        if not (standing := [one for one in weighed if not one.dropped]):
            likeliest = max(weighed, key=lambda one: one.wanted)
            decision = Decision("answer", confidence=1 - likeliest.wanted)
            ruling = self._ruling(decision, likeliest.dropped or "", weighed)
            return replace(ruling, instead=self._instead_of(likeliest))
        now = list(takewhile(lambda one: not self._waits(one, standing), standing))
        ready = [one for one in now if not one.call.missing]
        # With more steps to come, the other calls' results may give the value.
        lacking = (
            None
            if self.job.chain and ready
            else next((o.call for o in now if o.call.missing), None)
        )
        if lacking and self.record.has_found_nothing:
            return self._ruling(Decision("answer"), "the lookup found nothing", weighed)
        if unclear := lacking or self._one_of_several(standing):
            decision = Decision("clarify", confidence=probability(self.family, "lacking", {}))
            reason = "a required value is missing" if lacking else "several were found"
            return replace(self._ruling(decision, reason, weighed), lacking=unclear)
        made = self._checked([one.plain for one in ready])
        wanted = min(one.wanted for one in ready)
        confidence = wanted * math.prod(one.right for one in ready)
        if (doubt := self._doubt(ready)) and not self._was_read_back(ready):
            decision = Decision("clarify", pending=made, confidence=1 - wanted)
            return replace(self._ruling(decision, doubt, weighed), is_doubtful=True)
        later = tuple(one.plain for one in standing[len(now) :])
        decision = Decision("calls", made, pending=later, confidence=confidence)
        return self._ruling(decision, "the calls are wanted and grounded", weighed)

    def _instead_of(self, refused: Weighed) -> Tool | None:
        """A model that is keen to call picks the wrong one of two tools on the same topic."""
        is_keen = (refused.odds.will or 0.0) > _KEEN and refused.dropped == UNWANTED
        name = refused.odds.name or 0.0
        is_torn = name < SURELY_WANTED or refused.signals["lead"] < 0
        if not (is_keen and is_torn) or self.record.made or self.is_second:
            return None
        similarity = dict(self.reading.similarity)
        least = similarity.pop(refused.plain.name, 0.0) - _RIVAL_MARGIN * (1 if name > 0.5 else 3)
        tools = (tool for tool in self.reading.tools if similarity.get(tool.name, -1) >= least)
        rivals = sorted(tools, key=lambda tool: -similarity[tool.name])[:_MAX_RIVALS]
        return next((tool for tool in rivals if self.is_wanted(tool).log_odds > CLEAR_YES), None)

    def _is_stale(self, one: Weighed, step: Sequence[Weighed]) -> bool:
        """Whether it is an earlier turn's call over again, beside what this turn asks for."""
        tool = one.call.tool
        if one.call.sources != {"history"} or len(step) == 1:
            return False
        if any(other.call.tool is tool and "request" in other.call.sources for other in step):
            return True
        if step[-1].call.tool is tool or self.record.changes_things(tool):
            return False
        return self.ask("latest", in_words(tool.name)) <= _SURELY_LATEST

    def _checked(self, calls: Sequence[RawCall | ToolCall]) -> tuple[ToolCall, ...]:
        raw = [c if isinstance(c, RawCall) else RawCall(c.name, c.arguments) for c in calls]
        return tuple(check_calls(raw, self.job.registry, self.settings.limits))

    def _doubt(self, step: Sequence[Weighed]) -> str | None:
        """Why the user has to confirm `step`, if at all."""
        if not all(map(self._clears_bar, step)):
            return "the calls are too doubtful to make unasked"
        if any(map(self._forces, step)):
            return "it would get round an error"
        is_early = self.is_unsettled or self._is_early(step[0])
        return "nothing shows that the condition holds" if is_early else None

    def _clears_bar(self, weighed: Weighed) -> bool:
        tool, wanted, bar = weighed.call.tool, weighed.wanted, self.settings.min_confidence
        confidence = wanted * weighed.right
        if bar is None and confidence < self.advice.bar * (tool.name in self.advice.taught):
            return False
        if tool.destructive:
            # However well the words match, the model itself must say yes, and mean it.
            said = weighed.signals.get("described", CLEAR_YES) >= CLEAR_YES
            is_meant = said and weighed.signals.get("probe", 1) >= _MEANT
            is_sure = confidence >= max(bar or 0, SIDE_EFFECT_BAR)
            return is_meant and is_sure and wanted >= _DESTRUCTION_WANTED
        if bar is not None:
            return confidence >= bar
        if confidence < READ_BAR:
            return False
        is_fair = confidence >= SIDE_EFFECT_BAR
        # Nobody wants to confirm a look at the weather, and such tools are seldom marked.
        if (is_fair and wanted >= SURELY_WANTED) or self.record.only_reads(tool):
            return True
        return is_fair and self._is_ordered(tool, wanted >= _CHANGE_WANTED)

    def _is_ordered(self, tool: Tool, is_likely: bool) -> bool:
        """Near the bar, most changes that are wrong were only talked of. Two more checks tell."""
        if self.family not in _ORDERED:
            return is_likely
        # They say no to many a right follow-up, to the user's jargon, and to an unmarked lookup.
        is_exempt = not self.record.is_first or tool.name == self.advice.tool
        if is_likely and (is_exempt or not self.record.changes_things(tool)):
            return True
        return self.ask("change") + self.ask("order") > (0 if is_likely else _ORDERED[self.family])

    def _forces(self, weighed: Weighed) -> bool:
        """Whether a change that failed is tried with a new flag, or with a tool that destroys."""
        call, destroys = weighed.plain, weighed.call.tool.destructive
        flags = {name for name, value in call.arguments.items() if value is True}
        failed = (one.call for one in self.record.effects if one.has_failed)
        return any(
            flags - {*one.arguments} if one.name == call.name else destroys for one in failed
        )

    def _is_early(self, weighed: Weighed) -> bool:
        tool, name = weighed.call.tool, 0.0 if self.is_second else weighed.odds.name or 0.0
        is_plain = min(weighed.wanted, name) > SURELY_WANTED and not tool.destructive
        if not tool.side_effects or self.record.made or self.job.choice != "auto" or is_plain:
            return False
        return self.ask("conditional") > 0 and self.record.changes_things(tool)

    def _waits(self, weighed: Weighed, step: Sequence[Weighed]) -> bool:
        """A side effect shares no step with another tool's result that it may depend on."""
        tool, earlier = weighed.call.tool, takewhile(lambda one: one is not weighed, step)
        if not tool.side_effects or all(one.call.tool is tool for one in earlier):
            return False
        is_unseen = not self.record.made and self.record.has_condition
        return is_unseen or bool(self.job.chain and weighed.call.names_for_ids)

    def _fits(self, call: TracedCall) -> bool:
        """Told to change some of a list, a small model changes all. So each is checked."""
        found = (name for name in call.arguments if call.traces[name].source == "result")
        for name, made in product(found, self.record.made * call.tool.side_effects):
            value = call.traces[name].excerpt
            own = [one for one in made.items if made.is_list and _names(one, value)]
            is_open = len(made.items) > 1 or self.record.widened
            # A bare name shows nothing to go by.
            if len(own) == 1 and is_open and in_brief(own[0]) != value:
                words = self.record.words_for(name)
                if stems(words) <= stems(f"{call.tool.name} {tell(made.call)}"):
                    # The lookup has picked them out, or the words have lost what sets them apart.
                    self.is_unsettled |= stems(words) <= stems(f"{call.tool.name} {made.call.name}")
                    return True
                question = f"Could this be one of: {words}?"
                return self.record.asker.follows(show(own[0]), question) > _FITS
        return True

    def _one_of_several(self, step: Sequence[Weighed]) -> TracedCall | None:
        """A change to a thing that a lookup gave among others just as like the request."""
        call = step[0].call
        lists = [list(one.items) for one in self.record.made if one.is_list]
        for parameter in parameters_of(call.tool) if call.tool.side_effects else ():
            trace = call.traces.get(parameter.name)
            value = trace.excerpt if trace and trace.source == "result" else None
            items = next((own for own in lists if value and any(_names(o, value) for o in own)), [])
            if not value or len(items) < 2:
                continue
            scores = shared_words(list(map(in_brief, items)), self.reading.passages[0].text)
            scored = list(zip(items, scores, strict=True))
            own = max(score for item, score in scored if _names(item, value))
            rivals = [in_brief(item) for item, score in scored if score >= own]
            same_tool = (one.plain.arguments for one in step if one.call.tool is call.tool)
            is_many = len({str(other.get(parameter.name)) for other in same_tool}) > 1
            if (len(rivals) == 1 and not is_many) or self.ask("several") > -is_many:
                continue
            if is_many or self.ask("singled_out", value) <= CLEAR_YES:
                return replace(call, missing=(replace(parameter, schema={"enum": rivals}),))
        return None

    def _agreed_to(self, written: Sequence[RawCall]) -> tuple[ToolCall, ...]:
        """The calls of a pending question, if the reply is a yes that changes none of them."""
        pending = [call for message in self.job.conversation[-2:-1] for call in message.pending]
        if not pending or not all(self.job.registry.find(call.name) for call in pending):
            return ()
        again = [one.plain for one in self.trace(written)]
        is_same = not again or (
            len(again) == len(pending) and all(map(is_same_call, again, pending))
        )
        return self._checked(pending) if is_same and self._says_yes() else ()

    def _was_read_back(self, step: Sequence[Weighed]) -> bool:
        """Whether the user says yes to these calls, in a question that brings no `pending`."""
        asked = self.job.conversation[-2:-1]
        if self.record.made or not asked or asked[0].role != "assistant":
            return False
        question = [replace(self.reading.passages[0], text=asked[0].content)]
        for tool, arguments in ((one.call.tool, one.call.arguments) for one in step):
            shown = trace_call(tool, arguments, {}, question, (), lambda *_: False).arguments
            is_named = stems(tool.name) <= stems(asked[0].content)
            if shown != arguments or not (is_named or (arguments and not tool.destructive)):
                return False
        return self._says_yes()

    def _says_yes(self) -> bool:
        """Beside the transcript, the model also takes a question on the same topic for a yes."""
        agreed, reply = self.ask("agreed"), self.job.conversation[-1].content
        is_sure = agreed > _SURELY_AGREED
        return is_sure or (agreed > 0 and self.record.asker.consents(reply) > _CONSENTS)

    def _ruling(self, decision: Decision, reason: str, weighed: Sequence[Weighed] = ()) -> Ruling:
        deciding = [one for one in weighed if not one.dropped] or weighed
        explanation = Explanation(
            reason,
            model=self.record.asker.backend.name,
            shortlist=self.reading.similarity,
            calls=tuple(one.report for one in weighed),
            signals=min(deciding, key=lambda one: one.wanted).signals if deciding else {},
        )
        bar, confidence = self.settings.min_confidence, decision.confidence
        is_doubtful = confidence is not None and confidence < (DOUBTFUL if bar is None else bar)
        return Ruling(replace(decision, explanation=explanation), is_doubtful=is_doubtful)


def _names(item: object, value: str) -> bool:
    """Whether one thing that a result lists has `value` as a field, or as whole words."""
    if isinstance(item, dict):
        return value in map(str, item.values())
    return bool(re.search(rf"(?<![\w-]){re.escape(value)}(?![\w-])", str(item)))
