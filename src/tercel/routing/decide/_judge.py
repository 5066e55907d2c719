"""From the calls that a model wrote to a decision: call, confirm, ask, or no call.

Each call is grounded, and the model is asked whether it is wanted. A fitted model weighs the answer
with what writing the call showed. The bar that the result must clear depends on the stakes: a tool
that only reads is tried on a fair guess, and doubt about a side effect becomes a question.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from tercel.errors import CallError
from tercel.learning import NO_CALL, Advice
from tercel.messages import ToolCall
from tercel.routing._checking import check_calls, check_count, written_arguments
from tercel.routing._decision import Decision
from tercel.routing._explanation import CallReport, Explanation, ValueReport
from tercel.routing._job import Job, Settings
from tercel.routing._syntax import format_call, write_value
from tercel.routing.decide._confidence import log_odds, probability
from tercel.routing.decide._questions import confirmation, in_brief, question_for
from tercel.routing.decide._record import Record
from tercel.routing.decode import Asker, CallOdds, Draft
from tercel.routing.english import split_name, stems
from tercel.routing.ground import Parameter, TracedCall, parameters_of, trace_call
from tercel.routing.parse import RawCall
from tercel.routing.read import Reading, shared_words
from tercel.tools import Tool

_READ_BAR = 0.3
SIDE_EFFECT_BAR = 0.6
_DESTRUCTIVE_BAR = 0.85
# These three are log-odds.
_CLEAR_YES = 0.7
_CLEAR_NO = -1.5
_MAY_HAVE_CONDITION = -1.3
_FALLBACK_BAR = 0.7
# A call that is less likely than this to be wanted is not worth a question.
_WORTH_ASKING = 0.4
# Outside these, no answer to a check would change the outcome.
_SURELY_UNWANTED = 0.05
_SURELY_WANTED = 0.9
_SURE_OF_VALUE = 0.9
# An optional value that is this likely to be meant is not dropped from a change unasked.
_MAY_BE_MEANT = 0.25
_SURE_OF_LOOKUP = 0.75
_LED_WILL = 2.0
_MAX_VALUE_CHECKS = 4
_MAX_JOB_CHARS = 160
_REPEAT = "it repeats a call"
# Faults of a value, which dropping it or asking about it may cure without another model pass.
_CURABLE = ("E_MISSING_ARG", "E_TYPE_COERCION", "E_UNEXPECTED_ARG")


@dataclass(frozen=True)
class Ruling:
    """A decision whose question, if it has one, is still to be worded.

    Attributes:
        lacking: the call whose missing value is to be asked for.
    """

    decision: Decision
    lacking: TracedCall | None = None
    is_doubtful: bool = False

    @property
    def has_refused(self) -> bool:
        report = self.decision.explanation
        return bool(report and any(call.dropped not in (None, _REPEAT) for call in report.calls))


def with_question(ruling: Ruling, asker: Asker | None) -> Decision:
    decision = ruling.decision
    if ruling.lacking:
        return replace(decision, text=question_for(ruling.lacking, asker))
    if decision.kind == "clarify":
        return replace(decision, text=confirmation(decision.pending, asker))
    return decision


@dataclass
class _Weighed:
    call: TracedCall
    written: Mapping[str, Any]
    odds: CallOdds
    signals: dict[str, float] = field(default_factory=dict)
    wanted: float = 1.0
    right: float = 1.0
    dropped: str | None = None

    @property
    def plain(self) -> ToolCall:
        return ToolCall(self.call.tool.name, self.call.arguments)


@dataclass
class Judge:
    """For one model. `family` names its weights, and `advice` is from the user's own cases."""

    settings: Settings
    job: Job
    reading: Reading
    record: Record
    family: str
    advice: Advice
    is_led: bool = False  # The model had to write a change, so its will to do so tells nothing.
    is_lookup: bool = False  # The planner has put these calls before a change.
    case: str = ""  # What the results say of the request's condition.

    def ask(self, question: str, about: str = "") -> float:
        return self.record.asker.check(question, about)

    def accept(self, written: Sequence[RawCall]) -> Ruling:
        """With no check but their types."""
        calls = tuple(check_calls(written, self.job.registry, self.settings.limits))
        decision = Decision("calls" if calls else "answer", calls)
        if not self.reading.similarity:
            return Ruling(decision)
        return replace(
            self._ruling(decision, "the reply was taken as it was written", []), is_doubtful=False
        )

    def rule(self, calls: Sequence[RawCall], draft: Draft) -> Ruling:
        """Raises `CallError` if a grounded call is still invalid, so that it can be repaired."""
        check_count(calls, self.settings.limits)
        if agreed := self._agreed_to(calls):
            return self._ruling(Decision("calls", agreed), "the user agreed to the calls", [])
        if not calls:
            sureness = probability(self.family, "declined", {})
            decision = Decision("answer", confidence=sureness)
            return self._ruling(decision, "the model made no call", [])
        if self.is_lookup:
            made = self.accept(calls).decision.calls
            decision = Decision("calls", made, confidence=_SURE_OF_LOOKUP)
            return self._ruling(decision, "something has to be looked up first", [])
        weighed: list[_Weighed] = []
        for index, call in enumerate(calls):
            standing = [one for one in weighed if not one.dropped]
            is_alone = sum(other.name == call.name for other in calls) == 1
            weighed.append(self._weigh(call, draft.odds_of(index), standing, is_alone))
        standing = [one for one in weighed if not one.dropped]
        if not standing:
            likeliest = max(weighed, key=lambda one: one.wanted)
            decision = Decision("answer", confidence=1 - likeliest.wanted)
            return self._ruling(decision, likeliest.dropped or "", weighed)
        if unclear := self._one_of_several(standing):
            decision = Decision("clarify", confidence=probability(self.family, "lacking", {}))
            return replace(self._ruling(decision, "several were found", weighed), lacking=unclear)
        now = list(takewhile(lambda one: not self._waits(one, standing), standing))
        ready = [one for one in now if not one.call.missing]
        lacking = next((one for one in now if one.call.missing), None)
        # With more steps to come, the other calls' results may give the value.
        if lacking and not (self.job.chain and ready):
            if self.record.made and not all(one.items for one in self.record.made):
                return self._ruling(Decision("answer"), "the lookup found nothing", weighed)
            decision = Decision("clarify", confidence=probability(self.family, "lacking", {}))
            ruling = self._ruling(decision, "a required value is missing", weighed)
            return replace(ruling, lacking=lacking.call)
        return self._call_or_confirm(ready, standing[len(now) :], weighed)

    def traced(self, draft: Draft) -> list[TracedCall]:
        """The calls of `draft`, with each required value that is not an id taken on trust."""
        registry, passages = self.job.registry, self.reading.passages
        calls = draft.read(registry.names, self.settings.limits.max_depth).calls
        return [
            trace_call(tool, self._written(call, tool), {}, passages, (), lambda p, *_: p.required)
            for call in calls
            if (tool := registry.find(call.name))
        ]

    def has_condition(self) -> bool:
        return self.ask("conditional") > _MAY_HAVE_CONDITION

    def may_be_early(self, draft: Draft) -> bool:
        """Whether the changes in `draft` wait on a condition. A sure and harmless one is not asked."""
        calls, odds = self.traced(draft), draft.odds_of(0)
        is_sure = min(odds.name or 0.0, odds.will or 0.0) > _SURELY_WANTED and not self.is_led
        is_plain = (
            is_sure and len({call.tool for call in calls}) == 1 and not calls[0].tool.destructive
        )
        return not is_plain and self.ask("conditional") > 0

    def may_want(self, tool: Tool) -> bool:
        return self.ask("wanted", _job_of(tool)) > _CLEAR_NO

    def _agreed_to(self, written: Sequence[RawCall]) -> tuple[ToolCall, ...]:
        """The calls of a pending question, if the reply is a yes that changes none of them."""
        pending = [call for message in self.job.conversation[-2:-1] for call in message.pending]
        if (
            not pending
            or self.record.made
            or not all(self.job.registry.find(c.name) for c in pending)
        ):
            return ()
        said = self.job.conversation[-1].content
        values = {str(value) for call in pending for value in call.arguments.values()}
        others = {str(v) for call in written for v in call.arguments.values()} - values
        if any(stems(other) & stems(said) for other in others) or self.ask("agreed") <= 0:
            return ()
        if any(call.name not in {one.name for one in pending} for call in written):
            return ()
        raw = [RawCall(call.name, call.arguments) for call in pending]
        return tuple(check_calls(raw, self.job.registry, self.settings.limits))

    def _one_of_several(self, step: Sequence[_Weighed]) -> TracedCall | None:
        """A change to a thing that a lookup gave among others just as like the request."""
        call = step[0].call
        looked_up = (p for p in parameters_of(call.tool) if p.name in call.arguments)
        for parameter in looked_up if call.tool.side_effects else ():
            value, trace = str(call.arguments[parameter.name]), call.traces[parameter.name]
            lists = (list(map(in_brief, one.items)) for one in self.record.made if one.is_list)
            items = next((own for own in lists if any(value in item for item in own)), [])
            if trace.source != "result" or len(items) < 2:
                continue
            scores = shared_words(items, self.reading.passages[0].text)
            own = max(score for score, item in zip(scores, items, strict=True) if value in item)
            is_many = any(
                o.call.tool is call.tool and o.plain.arguments.get(parameter.name) != trace.value
                for o in step
            )
            is_clear = not is_many and sum(score >= own for score in scores) == 1
            if is_clear or self.ask("several") > 0:
                continue
            if is_many or self.ask("singled_out", value) <= _CLEAR_YES:
                rivals = [item for item, score in zip(items, scores, strict=True) if score >= own]
                return replace(call, missing=(replace(parameter, schema={"enum": rivals}),))
        return None

    def _waits(self, weighed: _Weighed, step: Sequence[_Weighed]) -> bool:
        """A side effect shares no step with another tool's result that it may depend on."""
        tool, earlier = weighed.call.tool, takewhile(lambda one: one is not weighed, step)
        if not tool.side_effects or all(one.call.tool is tool for one in earlier):
            return False
        is_unseen = not self.record.made and self.has_condition()
        return is_unseen or (self.job.chain and bool(takes_a_name(weighed.call)))

    def _call_or_confirm(
        self, ready: Sequence[_Weighed], waiting: Sequence[_Weighed], weighed: Sequence[_Weighed]
    ) -> Ruling:
        calls = tuple(ToolCall(one.plain.name, self._coerced(one.call)) for one in ready)
        confidence = min(one.wanted for one in ready) * math.prod(one.right for one in ready)
        is_early = self._is_early(ready[0])
        if (all(map(self._clears_bar, ready)) and not is_early) or self._was_read_back(ready):
            later = tuple(one.plain for one in waiting)
            made = Decision("calls", calls, pending=later, confidence=confidence)
            return self._ruling(made, "the calls are wanted and grounded", weighed)
        asked = Decision("clarify", pending=calls, confidence=1 - confidence)
        reason = (
            "nothing shows that the condition holds"
            if is_early
            else "the calls are too doubtful to make unasked"
        )
        ruling = self._ruling(asked, reason, weighed)
        return replace(ruling, is_doubtful=True)

    def _is_early(self, weighed: _Weighed) -> bool:
        """Whether a side effect comes before anything has shown that its condition holds."""
        tool, name = weighed.call.tool, weighed.odds.name or 0.0
        is_plain = min(weighed.wanted, name) > _SURELY_WANTED and not tool.destructive
        if not tool.side_effects or self.record.made or self.job.choice != "auto" or is_plain:
            return False
        return self.ask("conditional") > _CLEAR_YES and self.record.asker.changes_things(tool)

    def _was_read_back(self, calls: Sequence[_Weighed]) -> bool:
        """Whether the user says yes to these calls, in a question that brings no `pending`."""
        asked = self.job.conversation[-2:-1]
        if self.record.made or not asked or asked[0].role != "assistant" or asked[0].pending:
            return False
        question = [replace(self.reading.passages[0], text=asked[0].content)]
        for one in calls:
            tool, arguments = one.call.tool, one.call.arguments
            shown = trace_call(tool, arguments, {}, question, (), lambda *_: False)
            is_named = stems(tool.name) <= stems(asked[0].content)
            if shown.arguments != arguments or not (
                is_named or (arguments and not tool.destructive)
            ):
                return False
        return self.ask("agreed") > 0

    def _clears_bar(self, weighed: _Weighed) -> bool:
        tool, bar = weighed.call.tool, self.settings.min_confidence
        if bar is None:
            bar = SIDE_EFFECT_BAR if tool.side_effects else _READ_BAR
            bar = max(bar, self.advice.bar * (tool.name in self.advice.taught))
        if self._forces(weighed):
            return False
        if tool.destructive:
            # However well the words match, the model itself must say yes.
            if weighed.signals.get("described", _CLEAR_YES) < _CLEAR_YES:
                return False
            bar = max(bar, _DESTRUCTIVE_BAR)
        return weighed.wanted * weighed.right >= bar

    def _forces(self, weighed: _Weighed) -> bool:
        """Whether a call gets round an error with a flag, or with a tool that destroys."""
        call, failed = weighed.plain, [one.call for one in self.record.made if one.has_failed]
        failed = [
            one
            for one in failed
            if (tool := self.job.registry.find(one.name)) and tool.side_effects
        ]
        flags = {name for name, value in call.arguments.items() if value is True}
        return any(
            not flags <= one.arguments.keys()
            if one.name == call.name
            else weighed.call.tool.destructive
            for one in failed
        )

    def _weigh(
        self, raw: RawCall, odds: CallOdds, earlier: Sequence[_Weighed], is_alone: bool
    ) -> _Weighed:
        tool = self.job.registry.get(raw.name)
        written, passages = self._written(raw, tool), self.reading.passages
        if taught := self._taught_values(tool) if is_alone else {}:
            written = {**written, **taught}
            odds = replace(odds, values=odds.values | dict.fromkeys(taught, 1.0))
            known = replace(passages[0], origin="instructions", text=write_value(taught, "json"))
            passages = [*passages, known]
        spent = [span for one in earlier for span in one.call.spans]
        # No value is worth a check until the call itself has passed.
        first = trace_call(tool, written, odds.values, passages, spent, lambda p, *_: p.required)
        weighed = _Weighed(first, written, odds, self._signals(first, odds, len(earlier)))
        if self._is_echo(weighed, earlier):
            return replace(weighed, wanted=0.0, dropped=_REPEAT)
        if self.job.choice == "auto" or earlier:
            if self.advice.tool == NO_CALL and tool.name in self.advice.taught:
                dropped = "requests like this one needed no call"
                return replace(weighed, wanted=1 - self.advice.sureness, dropped=dropped)
            weighed.wanted = self._wanted(weighed)
            if weighed.wanted < (_WORTH_ASKING if tool.side_effects else _READ_BAR):
                return replace(weighed, dropped="the request does not ask for this now")
        checks = _ValueChecks(self, tool, taught)
        weighed.call = trace_call(tool, written, odds.values, passages, spent, checks)
        weighed.signals |= _value_signals(weighed)
        weighed.right = probability(self.family, "right", weighed.signals) * checks.sureness
        return weighed

    def _taught_values(self, tool: Tool) -> dict[str, Any]:
        """Two tools may have a parameter of one name, and other choices for it."""
        values = self.advice.values if tool.name in self.advice.taught else {}
        own = (one for one in parameters_of(tool) if one.name in values)
        return {
            p.name: values[p.name] for p in own if values[p.name] in (p.choices or values.values())
        }

    def _written(self, call: RawCall, tool: Tool) -> Mapping[str, Any]:
        written = written_arguments(call, tool, self.settings.limits)
        try:
            return tool.coerce(written, max_depth=self.settings.limits.max_depth)
        except CallError as error:
            if error.code not in _CURABLE or not isinstance(written, Mapping):
                raise
            return written

    def _coerced(self, call: TracedCall) -> dict[str, Any]:
        return call.tool.coerce(call.arguments, max_depth=self.settings.limits.max_depth)

    def _signals(self, call: TracedCall, odds: CallOdds, position: int) -> dict[str, float]:
        others = dict(self.reading.similarity)
        similarity = others.pop(call.tool.name, 0.0)
        signals = {
            "similarity": similarity,
            "lead": min(similarity - max(others.values(), default=similarity), 0.0)
            * (not position and not self.record.made),
            "found": float(any(call.traces[name].is_found for name in call.arguments)),
        }
        if odds.will is not None and odds.name is not None:
            signals |= {"will": log_odds(odds.will), "name": log_odds(odds.name)}
            signals["will"] = max(signals["will"], _LED_WILL) if self.is_led else signals["will"]
        return signals

    def _is_echo(self, weighed: _Weighed, earlier: Sequence[_Weighed]) -> bool:
        """On, off, on is three calls. Any other repeat of a change must be asked for."""
        call, made = format_call(weighed.plain), self.record.made
        if not weighed.call.tool.side_effects and call in (format_call(m.call) for m in made):
            return not self.record.effects or self.ask("again", call) <= _CLEAR_YES
        changes = [i for i, one in enumerate(earlier) if one.call.tool.side_effects]
        since = [one.plain for one in earlier[max(changes, default=0) :]]
        if weighed.call.tool.side_effects:
            since += [one.call for one in self.record.made if not one.has_failed]
        return call in map(format_call, since) and self.ask("again", call) <= 0

    def _wanted(self, weighed: _Weighed) -> float:
        tool, signals = weighed.call.tool, weighed.signals
        unchecked = probability(self.family, "worth_checking", signals)
        if self.case:
            signals["described"] = self.ask("wanted_if", f"{_job_of(tool)} if {self.case}")
            return _SURELY_WANTED * (signals["described"] > _CLEAR_YES)
        if tool.name == self.advice.tool:
            signals["learned"] = self.advice.sureness
        learned = signals.get("learned", 0.0)
        if not tool.side_effects and (learned or unchecked > _SURELY_WANTED):
            return max(unchecked, learned)
        if unchecked < _SURELY_UNWANTED and not learned:
            return unchecked
        check = signals["described"] = self.ask("wanted", _job_of(tool))
        # Against the model's clear no, the user's cases earn a side effect only a question.
        learned = learned if check > _CLEAR_NO else min(learned, _WORTH_ASKING)
        return max(probability(self.family, "wanted", signals), learned)

    def _ruling(self, decision: Decision, reason: str, weighed: Sequence[_Weighed]) -> Ruling:
        deciding = [one for one in weighed if not one.dropped] or weighed
        explanation = Explanation(
            reason,
            model=self.record.asker.backend.name,
            shortlist=self.reading.similarity,
            calls=tuple(map(_report, weighed)),
            signals=min(deciding, key=lambda one: one.wanted).signals if deciding else {},
        )
        bar = self.settings.min_confidence
        is_doubtful = (decision.confidence or 0.0) < (_FALLBACK_BAR if bar is None else bar)
        return Ruling(replace(decision, explanation=explanation), is_doubtful=is_doubtful)


@dataclass
class _ValueChecks:
    """Whether the request implies each value of one call that it does not hold."""

    judge: Judge
    tool: Tool
    taught: Mapping[str, Any]
    asked: int = 0
    sureness: float = 1.0

    def __call__(self, parameter: Parameter, value: Any, odds: float | None) -> bool:
        if parameter.name in self.taught:
            return True
        # For a required value the model could have written None instead.
        if parameter.required and odds is not None and odds >= _SURE_OF_VALUE:
            return True
        signals = {"required": float(parameter.required), "choice": float(bool(parameter.choices))}
        if odds is not None:
            signals["value"] = log_odds(odds)
        if self.asked < _MAX_VALUE_CHECKS:
            self.asked += 1
            # A number or a flag means nothing without its name.
            label = "" if isinstance(value, str) else f"{parameter.name}="
            signals["mentioned"] = self.judge.ask("mentioned", label + write_value(value, "python"))
        implied = probability(self.judge.family, "implied", signals)
        is_kept = implied >= 0.5
        if not is_kept and implied >= _MAY_BE_MEANT and self.tool.side_effects:
            # The call then falls below its bar, so the user sees the value, and says.
            is_kept, self.sureness = True, self.sureness * implied
        return is_kept


def takes_a_name(call: TracedCall) -> list[str]:
    """The parameters for an id that have words of the user's instead."""
    return [
        name
        for name, value in call.arguments.items()
        if "id" in stems(name) and isinstance(value, str) and value.replace(" ", "").isalpha()
        if call.traces[name].source in ("request", "derived")
    ]


def _job_of(tool: Tool) -> str:
    """What `tool` does, as the end of a sentence."""
    first = " ".join(tool.description.split()).partition(". ")[0].rstrip(".")
    first = first if 0 < len(first) <= _MAX_JOB_CHARS else split_name(tool.name)
    return first[:1].lower() + first[1:]


def _value_signals(weighed: _Weighed) -> dict[str, float]:
    call = weighed.call
    kept = [call.traces[name] for name in call.arguments]
    signals = {
        "derived": float(any(trace.source == "derived" for trace in kept)),
        "earlier": float(any(trace.source == "history" for trace in kept)),
    }
    if weighed.odds.will is not None:
        # The odds of a value that the request has overruled say nothing of the correction.
        own = (n for n in call.arguments if call.arguments[n] == weighed.written[n])
        signals["values"] = log_odds(min((weighed.odds.values.get(n, 1.0) for n in own), default=1))
    return signals


def _report(weighed: _Weighed) -> CallReport:
    call = weighed.call
    values = tuple(
        ValueReport(
            name,
            written=weighed.written[name],
            value=trace.value,
            source=trace.source,
            excerpt=trace.excerpt,
            odds=weighed.odds.values.get(name),
            kept=name in call.arguments,
        )
        for name, trace in call.traces.items()
    )
    return CallReport(
        call.tool.name, values=values, odds=weighed.odds.name, dropped=weighed.dropped
    )
