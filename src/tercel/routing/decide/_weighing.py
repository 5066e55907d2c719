"""How likely it is that one call is wanted, and that its values are right.

The call is grounded, and the model is asked whether it is wanted. A fitted model weighs the answer
with what writing the call showed. A check is made only where it can change the outcome.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tercel.errors import CallError
from tercel.learning import NO_ADVICE, NO_CALL, Advice
from tercel.messages import ToolCall
from tercel.routing._checking import written_arguments
from tercel.routing._decision import CallReport, ValueReport
from tercel.routing._job import Job, Settings
from tercel.routing._syntax import format_call, write_value
from tercel.routing.decide._confidence import log_odds, probability, probe
from tercel.routing.decide._record import Record
from tercel.routing.decode import Answer, Asker, CallOdds
from tercel.routing.english import split_name, stems
from tercel.routing.ground import Parameter, Trace, TracedCall, overlaps, parameters_of, trace_call
from tercel.routing.parse import RawCall
from tercel.routing.read import Reading
from tercel.tools import Tool

REPEAT = "it repeats a call"
UNWANTED = "the request does not ask for this now"
READ_BAR = 0.3
# Outside these, no answer to a check would change the outcome.
SURELY_WANTED = 0.9
_SURELY_UNWANTED = 0.02
# The rest of this group are log-odds.
CLEAR_YES = 0.7
CLEAR_NO = -1.5
_NO_DOUBT = -0.5
_FAIR = 2.2
_LED_WILL = 4.0
_SECOND_WILL = 3.0
_MISPLACED = -1.0
_SURELY_AGAIN = 3.0
_SURELY_NEGATIVE = 2.0
# A side effect that is less likely than this to be wanted is not worth a question.
_WORTH_ASKING = 0.4
_SURE_OF_VALUE = 0.9
# An optional value that is found nowhere is an invention, unless the model is this sure of it.
_WORTH_CHECKING = 0.6
# An optional value that is this likely to be meant is not dropped from a change unasked.
_MAY_BE_MEANT = 0.25
_SHOWN = 0.5  # It takes a change below its bar, so that the user sees the value first.
_MAX_VALUE_CHECKS = 4
_MAX_JOB_CHARS = 160
# Faults of a value, which dropping it or asking about it may cure without another model pass.
_CURABLE = ("E_MISSING_ARG", "E_TYPE_COERCION", "E_UNEXPECTED_ARG")


@dataclass
class Weighed:
    """`dropped` says why the call is not worth going on with, if it is not."""

    call: TracedCall
    written: Mapping[str, Any]
    odds: CallOdds
    signals: dict[str, float] = field(default_factory=dict)
    wanted: float = 1.0
    right: float = 1.0
    dropped: str | None = None
    checks_of_values: int = 0

    @property
    def plain(self) -> ToolCall:
        return self.call.plain

    @property
    def report(self) -> CallReport:
        values = tuple(
            ValueReport(
                name,
                written=self.written[name],
                value=trace.value,
                source=trace.source,
                excerpt=trace.excerpt,
                odds=self.odds.values.get(name),
                kept=name in self.call.arguments,
            )
            for name, trace in self.call.traces.items()
        )
        return CallReport(self.plain.name, values=values, odds=self.odds.name, dropped=self.dropped)


@dataclass
class Weigher:
    """For one model's try at one decision.

    Attributes:
        family: names the model's weights.
        advice: from the user's own cases.
        is_led: the planner has decided on a call, so the model's will to write one tells nothing.
        is_second: its first tool was refused, and it had no choice of the next.
        branch: asks the questions about what is to be done, now that a condition is settled.
    """

    settings: Settings
    job: Job
    reading: Reading
    record: Record
    family: str
    advice: Advice = NO_ADVICE
    is_led: bool = False
    is_second: bool = False
    branch: Asker | None = None

    def ask(self, question: str, about: str = "") -> float:
        return self.record.asker.check(question, about)

    def is_wanted(self, tool: Tool, asker: Asker | None = None) -> Answer:
        """Whether the model says that the user wants what `tool` does."""
        job = " ".join(tool.description.split()).partition(". ")[0].rstrip(".")
        job = job if 0 < len(job) <= _MAX_JOB_CHARS else split_name(tool.name)
        return (asker or self.record.asker).answer("wanted", job[:1].lower() + job[1:])

    def trace(self, calls: Sequence[RawCall]) -> list[TracedCall]:
        """Ground `calls` with no check: a required value that is not an id is taken on trust."""
        known = ((call, tool) for call in calls if (tool := self.job.registry.find(call.name)))
        passages = self.reading.passages
        return [
            trace_call(tool, self._written(call, tool), {}, passages, (), lambda p, *_: p.required)
            for call, tool in known
        ]

    def weigh(
        self, raw: RawCall, odds: CallOdds, earlier: Sequence[Weighed], step: Sequence[RawCall]
    ) -> Weighed:
        """`raw` is one of the calls of `step`, and `earlier` are those before it that stand."""
        tool, passages = self.job.registry.get(raw.name), self.reading.passages
        is_alone = sum(other.name == raw.name for other in step) == 1
        taught = self._taught_values(tool) if is_alone else {}
        if taught:  # What the request says in so many words stands.
            said = self.trace([raw])[0].traces
            taught = {n: v for n, v in taught.items() if n not in said or not _is_said(said[n])}
        written = {**self._written(raw, tool), **taught}
        # That the model gives an optional value at all is as much in doubt as the value is.
        optional = odds.keys.keys() - tool.parameters.get("required", ())
        joint = {name: odds.values[name] * odds.keys[name] for name in optional}
        odds = replace(odds, values=odds.values | joint | dict.fromkeys(taught, 1.0))
        if taught:
            known = replace(passages[0], origin="instructions", text=write_value(taught, "json"))
            passages = [*passages, known]
        spent = [span for one in earlier for span in one.call.spans]
        # No value is worth a check until the call itself has passed.
        first = trace_call(tool, written, odds.values, passages, spent, lambda p, *_: p.required)
        weighed = Weighed(first, written, odds, self._signals(first, odds, is_only=len(step) == 1))
        if self._is_echo(weighed, earlier):
            return replace(weighed, wanted=0.0, dropped=REPEAT)
        if self.job.choice == "auto" or earlier:
            if self.advice.tool == NO_CALL and tool.name in self.advice.taught:
                dropped = "requests like this one needed no call"
                return replace(weighed, wanted=1 - self.advice.sureness, dropped=dropped)
            weighed.wanted = self._wanted(tool, weighed.signals)
            is_low = weighed.wanted < _WORTH_ASKING and tool.side_effects
            if weighed.wanted < READ_BAR or (is_low and not self.record.only_reads(tool)):
                return replace(weighed, dropped=UNWANTED)

        def is_implied(parameter: Parameter, value: Any, own: float | None) -> bool:
            return parameter.name in taught or self._is_implied(weighed, parameter, value, own)

        weighed.call = trace_call(tool, written, odds.values, passages, spent, is_implied)
        kept = weighed.call.arguments
        for parameter in parameters_of(tool):
            if parameter.name in kept and self._is_misplaced(weighed, parameter):
                del kept[parameter.name]
            elif parameter.name in kept and self._lacks_minus(parameter, kept[parameter.name]):
                kept[parameter.name] *= -1
                weighed.right *= _SHOWN
        weighed.signals |= _value_signals(weighed, passages[0].text)
        weighed.right *= probability(self.family, "right", weighed.signals)
        return weighed

    def _taught_values(self, tool: Tool) -> dict[str, Any]:
        """Two tools may have a parameter of one name, and other choices for it."""
        values = self.advice.values if tool.name in self.advice.taught else {}
        own = ((one, values[one.name]) for one in parameters_of(tool) if one.name in values)
        return {one.name: value for one, value in own if value in (one.choices or [value])}

    def _written(self, call: RawCall, tool: Tool) -> Mapping[str, Any]:
        written = written_arguments(call, tool, self.settings.limits)
        try:
            return tool.coerce(written, max_depth=self.settings.limits.max_depth)
        except CallError as error:
            if error.code not in _CURABLE or not isinstance(written, Mapping):
                raise
            return written

    def _signals(self, call: TracedCall, odds: CallOdds, is_only: bool) -> dict[str, float]:
        others = dict(self.reading.similarity)
        similarity = others.pop(call.tool.name, 0.0)
        lead = min(similarity - max(others.values(), default=similarity), 0.0)
        signals = {
            "similarity": similarity,
            "lead": lead * (is_only and not self.record.made),
            "found": float(any(call.traces[name].is_found for name in call.arguments)),
        }
        if odds.will is not None and odds.name is not None:
            will = max(log_odds(odds.will), _LED_WILL) if self.is_led else log_odds(odds.will)
            signals |= {"will": will, "name": log_odds(odds.name)}
            signals |= {"will": _SECOND_WILL, "name": 0.0, "lead": 0.0} if self.is_second else {}
        return signals

    def _is_echo(self, weighed: Weighed, earlier: Sequence[Weighed]) -> bool:
        """On, off, on is three calls. Any other repeat must be asked for."""
        call, made = format_call(weighed.plain), self.record.made
        changes = [i for i, one in enumerate(earlier) if one.call.tool.side_effects]
        since = [one.plain for one in earlier[max(changes, default=0) :]]
        # What failed is worth another try only after a change.
        done = [
            i for i, one in enumerate(made) if one in self.record.effects and not one.has_failed
        ]
        last = max(done, default=-1)
        since += [one.call for i, one in enumerate(made) if i > last or not one.has_failed]
        if not (times := list(map(format_call, since)).count(call)):
            return False
        # The 14 of "my seat is 14C" is in the call, so it is no number of times.
        request, values = self.reading.passages[0], weighed.plain.arguments.values()
        texts = " ".join(value for value in values if isinstance(value, str))
        free = (q for q in request.quantities if not overlaps((q.start, q.end), weighed.call.spans))
        is_counted = any(
            q.value > times and request.text[q.start : q.end] not in texts for q in free
        )
        return self.ask("again", call) <= (0 if is_counted else _SURELY_AGAIN)

    def _wanted(self, tool: Tool, signals: dict[str, float]) -> float:
        unchecked = probability(self.family, "worth_checking", signals)
        learned = self.advice.sureness if tool.name == self.advice.tool else 0.0
        if not tool.side_effects and (learned or unchecked > SURELY_WANTED):
            return max(unchecked, learned)
        if unchecked < _SURELY_UNWANTED and not (learned or self.is_led):
            return unchecked
        check, _, hidden, _ = self.is_wanted(tool, self.branch)
        signals["described"] = check
        # A branch is in the model's words, so the user's own must allow it too.
        if self.branch and self.is_wanted(tool).log_odds < CLEAR_NO:
            return 0.0
        # Against the model's clear no, the user's cases earn a side effect only a question.
        learned = learned if check > CLEAR_NO else min(learned, _WORTH_ASKING)
        if (probed := probe(self.family, hidden)) is not None:
            signals["probe"] = probed
        model = "probed" if "probe" in signals else "wanted"
        # The fit leans on likeness, which is low for a tool as general as "read a file".
        will = signals.get("will", 0)
        is_fair = not tool.side_effects and min(check, will) > _NO_DOUBT and check + will > _FAIR
        return max(probability(self.family, model, signals), learned, 0.5 * is_fair)

    def _is_implied(
        self, weighed: Weighed, parameter: Parameter, value: Any, odds: float | None
    ) -> bool:
        # For a required value the model could have written None instead.
        if parameter.required and odds is not None and odds >= _SURE_OF_VALUE:
            return True
        if not parameter.required and odds is not None and odds < _WORTH_CHECKING:
            return False
        signals = {"required": float(parameter.required), "choice": float(bool(parameter.choices))}
        if odds is not None:
            signals["value"] = log_odds(odds)
        if weighed.checks_of_values < _MAX_VALUE_CHECKS:
            weighed.checks_of_values += 1
            # A number or a flag means nothing without its name.
            key = "" if isinstance(value, str) else f"{parameter.name}="
            signals["mentioned"] = self.ask("mentioned", key + write_value(value, "python"))
        implied = probability(self.family, "implied", signals)
        if _MAY_BE_MEANT <= implied < 0.5 and weighed.call.tool.side_effects:
            weighed.right *= implied  # The call falls below its bar, so the user sees the value.
            return True
        return implied >= 0.5

    def _is_misplaced(self, weighed: Weighed, parameter: Parameter) -> bool:
        """Whether words of the request fill an optional parameter that they do not name."""
        trace = weighed.call.traces[parameter.name]
        odds = weighed.odds.values.get(parameter.name, 1.0)
        is_name = parameter.kind == "text" and not (parameter.is_composed or parameter.identifies)
        is_word = trace.source == "request" and not any(map(str.isdigit, str(trace.value)))
        if parameter.required or odds >= _SURE_OF_VALUE or not (is_name and is_word):
            return False
        value = write_value(trace.value, "python")
        answer = self.ask("role", f"{value} the name of a {split_name(parameter.name)}")
        if _MISPLACED <= answer <= 0:
            weighed.right *= _SHOWN
        return answer < _MISPLACED

    def _lacks_minus(self, parameter: Parameter, value: Any) -> bool:
        """The model copies the 40 of "reduce it by 40", though it knows that the sum goes down."""
        is_open = parameter.is_difference and isinstance(value, int | float) and value > 0
        return is_open and self.ask("negative", parameter.name) > _SURELY_NEGATIVE


def _is_said(trace: Trace) -> bool:
    """Only a word counts: the 1 of "P1" is in the request too."""
    return trace.source == "request" and isinstance(trace.value, str) and trace.value.isalpha()


def _is_reworded(call: TracedCall, name: str, request: str) -> bool:
    """Prose can be put in many ways, so the odds of one are low at best.

    For a change, it must take something from the request: a mere copy may be of the wrong text.
    """
    trace = call.traces[name]
    is_prose = any(
        one.name == name and one.is_composed and not one.is_program
        for one in parameters_of(call.tool)
    )
    has_news = stems(str(trace.value)) & stems(request) - stems(trace.excerpt)
    return is_prose and trace.is_found and bool(has_news or not call.tool.side_effects)


def _value_signals(weighed: Weighed, request: str) -> dict[str, float]:
    call, sources = weighed.call, weighed.call.sources
    signals = {"derived": float("derived" in sources), "earlier": float("history" in sources)}
    signals["arguments"] = float(len(call.arguments))
    if weighed.odds.will is not None:
        # The odds of a value that the request has overruled say nothing of the correction.
        own = [n for n in call.arguments if call.arguments[n] == weighed.written[n]]
        # A value that the request holds is all but never wrong.
        own = [n for n in own if call.traces[n].source != "request"]
        own = [n for n in own if not _is_reworded(call, n, request)]
        # Whether one that was found elsewhere had to be given at all is no doubt about it.
        odds, required = weighed.odds, call.tool.parameters.get("required", ())
        found = {n: odds.keys.get(n) for n in own if n not in required and call.traces[n].is_found}
        shares = (odds.values.get(n, 1.0) / (found.get(n) or 1.0) for n in own)
        signals["values"] = log_odds(min(shares, default=1))
    return signals
