"""From the calls that a model wrote to a decision: call, confirm, ask, or no call.

Each call is grounded, and the model is asked whether it is wanted. A fitted model weighs the answer
with what writing the call showed. The bar that the result must clear depends on the stakes: a tool
that only reads is tried on a fair guess, and doubt about a side effect becomes a question.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tercel.errors import CallError
from tercel.messages import ToolCall
from tercel.routing._checking import check_count, done_this_turn, written_arguments
from tercel.routing._decision import Decision
from tercel.routing._explanation import CallReport, Explanation, ValueReport
from tercel.routing._job import Job, Settings
from tercel.routing._syntax import format_call, write_value
from tercel.routing.decide._confidence import log_odds, probability
from tercel.routing.decide._questions import confirmation
from tercel.routing.decode import CallOdds, Draft
from tercel.routing.english import split_name
from tercel.routing.ground import Parameter, TracedCall, trace_call
from tercel.routing.parse import RawCall
from tercel.routing.read import Reading
from tercel.tools import Tool

Ask = Callable[[str, str], float]
"""From a question's name, and what it is about, to the model's log-odds of a yes."""

_READ_BAR = 0.3
SIDE_EFFECT_BAR = 0.6
_DESTRUCTIVE_BAR = 0.85
_CLEAR_YES = 0.7  # In log-odds.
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
_MAX_VALUE_CHECKS = 4
_MAX_JOB_CHARS = 160
# Faults of a value, which dropping it or asking about it may cure without another model pass.
_CURABLE = ("E_MISSING_ARG", "E_TYPE_COERCION", "E_UNEXPECTED_ARG")


@dataclass(frozen=True)
class Ruling:
    """A decision, whose question is still to be worded if a call is `lacking` a value."""

    decision: Decision
    lacking: TracedCall | None = None
    is_doubtful: bool = False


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


@dataclass(frozen=True)
class Judge:
    """For one reply of one model. `family` names its weights."""

    settings: Settings
    job: Job
    reading: Reading
    model: str
    family: str
    ask: Ask

    def rule(self, calls: Sequence[RawCall], draft: Draft) -> Ruling:
        """Raises `CallError` if a grounded call is still invalid, so that it can be repaired."""
        if not calls:
            sureness = probability(self.family, "declined", {})
            decision = Decision("answer", confidence=sureness)
            return self._ruling(decision, "the model made no call", [])
        check_count(calls, self.settings.limits)
        weighed: list[_Weighed] = []
        for index, call in enumerate(calls):
            standing = [one for one in weighed if not one.dropped]
            weighed.append(self._weigh(call, draft.odds_of(index), standing))
        standing = [one for one in weighed if not one.dropped]
        if not standing:
            likeliest = max(weighed, key=lambda one: one.wanted)
            decision = Decision("answer", confidence=1 - likeliest.wanted)
            return self._ruling(decision, likeliest.dropped or "", weighed)
        ready = [one for one in standing if not one.call.missing]
        lacking = next((one for one in standing if one.call.missing), None)
        # With more steps to come, the other calls' results may give the value.
        if lacking and not (self.job.chain and ready):
            decision = Decision("clarify", confidence=probability(self.family, "lacking", {}))
            ruling = self._ruling(decision, "a required value is missing", weighed)
            return replace(ruling, lacking=lacking.call)
        return self._call_or_confirm(ready, weighed)

    def _call_or_confirm(self, ready: Sequence[_Weighed], weighed: Sequence[_Weighed]) -> Ruling:
        calls = tuple(ToolCall(one.plain.name, self._coerced(one.call)) for one in ready)
        confidence = min(one.wanted for one in ready) * math.prod(one.right for one in ready)
        made = Decision("calls", calls, confidence=confidence)
        question, before = confirmation(calls), self.job.conversation[-2:-1]
        if any(message.role == "assistant" and message.content == question for message in before):
            if self.ask("agreed", "") > 0:
                return self._ruling(made, "the user agreed to the calls", weighed)
        elif all(map(self._clears_bar, ready)):
            return self._ruling(made, "the calls are wanted and grounded", weighed)
        asked = Decision("clarify", text=question, confidence=1 - confidence)
        ruling = self._ruling(asked, "the calls are too doubtful to make unasked", weighed)
        return replace(ruling, is_doubtful=True)

    def _clears_bar(self, weighed: _Weighed) -> bool:
        tool, bar = weighed.call.tool, self.settings.min_confidence
        if bar is None:
            bar = SIDE_EFFECT_BAR if tool.side_effects else _READ_BAR
        if tool.destructive:
            # However well the words match, the model itself must say yes.
            if weighed.signals.get("described", _CLEAR_YES) < _CLEAR_YES:
                return False
            bar = max(bar, _DESTRUCTIVE_BAR)
        return weighed.wanted * weighed.right >= bar

    def _weigh(self, raw: RawCall, odds: CallOdds, earlier: Sequence[_Weighed]) -> _Weighed:
        tool = self.job.registry.get(raw.name)
        written, passages = self._written(raw, tool), self.reading.passages
        spent = [span for one in earlier for span in one.call.spans]
        # No value is worth a check until the call itself has passed.
        first = trace_call(tool, written, odds.values, passages, spent, lambda p, *_: p.required)
        weighed = _Weighed(first, written, odds, self._signals(first, odds, len(earlier)))
        if self._is_echo(weighed, earlier):
            return replace(weighed, wanted=0.0, dropped="it repeats a call")
        if self.job.choice == "auto" or earlier:
            weighed.wanted = self._wanted(weighed)
            if weighed.wanted < SIDE_EFFECT_BAR and self._is_lookup(weighed):
                weighed.wanted = _SURE_OF_LOOKUP
            if weighed.wanted < (_WORTH_ASKING if tool.side_effects else _READ_BAR):
                return replace(weighed, dropped="the request does not ask for this now")
        checks = _ValueChecks(self, tool)
        weighed.call = trace_call(tool, written, odds.values, passages, spent, checks)
        weighed.signals |= _value_signals(weighed)
        weighed.right = probability(self.family, "right", weighed.signals) * checks.sureness
        return weighed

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
            * (not position),
            "found": float(any(call.traces[name].is_found for name in call.arguments)),
        }
        if odds.will is not None and odds.name is not None:
            signals |= {"will": log_odds(odds.will), "name": log_odds(odds.name)}
        return signals

    def _is_echo(self, weighed: _Weighed, earlier: Sequence[_Weighed]) -> bool:
        """On, off, on is three calls. Any other repeat of a change must be asked for."""
        call = format_call(weighed.plain)
        changes = [i for i, one in enumerate(earlier) if one.call.tool.side_effects]
        since = [one.plain for one in earlier[max(changes, default=0) :]]
        if weighed.call.tool.side_effects:
            since += done_this_turn(self.job.conversation)
        return call in map(format_call, since) and self.ask("again", call) <= 0

    def _is_lookup(self, weighed: _Weighed) -> bool:
        """Whether a call that nobody asked for only finds what a later step needs."""
        if not self.job.chain or not weighed.signals["found"]:
            return False
        if weighed.signals.get("will", 0.0) < 0 or weighed.call.missing:
            return False
        return self._helps(weighed.call.tool)

    def only_looks_up(self, decision: Decision) -> bool:
        """Whether `decision` is calls that change nothing, and lead towards the request."""
        tools = [self.job.registry.get(call.name) for call in decision.calls]
        return bool(tools) and all(map(self._helps, tools))

    def _helps(self, tool: Tool) -> bool:
        if tool.side_effects and (tool.destructive or self.ask("reads", tool.name) <= 0):
            return False
        return self.ask("needed", _job_of(tool)) > 0

    def _wanted(self, weighed: _Weighed) -> float:
        tool, signals = weighed.call.tool, weighed.signals
        unchecked = probability(self.family, "worth_checking", signals)
        if unchecked < _SURELY_UNWANTED or (unchecked > _SURELY_WANTED and not tool.side_effects):
            return unchecked
        signals["described"] = self.ask("described", _job_of(tool))
        return probability(self.family, "wanted", signals)

    def _ruling(self, decision: Decision, reason: str, weighed: Sequence[_Weighed]) -> Ruling:
        deciding = [one for one in weighed if not one.dropped] or weighed
        explanation = Explanation(
            reason,
            model=self.model,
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
    asked: int = 0
    sureness: float = 1.0

    def __call__(self, parameter: Parameter, value: Any, odds: float | None) -> bool:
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
