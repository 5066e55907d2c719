"""One model's attempt at the calls that a request needs."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tercel.backends import Backend
from tercel.errors import CallError
from tercel.routing._checking import check_calls
from tercel.routing._constraint import calls_constraint
from tercel.routing._coverage import Coverage
from tercel.routing._decision import Decision
from tercel.routing._decoder import Step
from tercel.routing._explanation import Explanation
from tercel.routing._job import Job, Settings
from tercel.routing._passes import Draft, Event, constrained_pass, form_for, is_constrained
from tercel.routing._phrasing import only_reads
from tercel.routing._prompt import Prompt, calling_prompt, native_prompt
from tercel.routing._questions import ask_for_values
from tercel.routing._repairs import with_repairs
from tercel.routing._review import Review, Reviewer
from tercel.routing._speaking import Speaker
from tercel.routing._steering import Steering, will_to_call
from tercel.routing._words import stems
from tercel.tools import Tool

# Below these odds of opening a call, the model is not made to write one.
_MIN_WILL = 0.02
_MIN_FIT = 0.5
_MIN_FIT_TO_ASK = 0.3
# How often each kind of refusal was right on the tuning cases.
SURE_REFUSAL = 0.95
_MODEL_REFUSAL = 0.9


@dataclass
class Attempt:
    """`coverage` is `None` where the model is not second-guessed."""

    backend: Backend
    settings: Settings
    job: Job
    speaker: Speaker
    coverage: Coverage | None

    @property
    def _optional(self) -> bool:
        return self.job.choice == "auto"

    @property
    def _shown(self) -> tuple[Tool, ...]:
        return self.coverage.reading.tools if self.coverage else tuple(self.job.registry)

    def run(self) -> Generator[Event, None, Decision]:
        outcome = yield from self._ask(self._shown)
        if isinstance(outcome, Decision):
            return outcome
        if self.job.chain and not outcome.ready and (sources := self._sources(outcome)):
            lookup = yield from self._ask(sources)
            if isinstance(lookup, Review) and lookup.ready and not lookup.lacking:
                reason = f"{outcome.lacking[0].tool.name} needs a value that this call may give"
                return self._decision(lookup, Decision("calls", lookup.ready), reason)
        return self._judge(outcome)

    def _ask(self, allowed: tuple[Tool, ...]) -> Generator[Event, None, Decision | Review]:
        backend, conversation = self.backend, self.job.conversation
        if backend.capabilities.tools and not is_constrained(backend):
            prompt = native_prompt(conversation, allowed)
        else:
            prompt = calling_prompt(conversation, self._shown, form_for(backend))
        write = partial(self._write, allowed)
        return with_repairs(prompt, write, self._read, self.settings.max_repairs)

    def _write(self, allowed: tuple[Tool, ...], prompt: Prompt) -> Generator[Event, None, Draft]:
        backend, form = self.backend, form_for(self.backend)
        if not is_constrained(backend):
            return self.speaker.write(backend, prompt)
        allow_none = self._optional and not backend.capabilities.odds
        coverage = self.coverage
        return constrained_pass(
            backend,
            prompt,
            calls_constraint(allowed, form, self.settings.limits.max_calls, allow_none),
            source="\n".join(message.content for message in self.job.conversation),
            bias=Steering(coverage, form) if coverage and coverage.reading.english else None,
            give_up=_is_unwilling if self._optional else None,
        )

    def _read(self, draft: Draft) -> Decision | Review:
        registry, limits = self.job.registry, self.settings.limits
        reply = draft.read(registry.names, limits.max_depth)
        if not reply.calls:
            if not self._optional:
                raise CallError("E_BAD_SYNTAX", "the reply must be a function call.")
            decision = Decision("answer", text=reply.text, truncated=draft.cut)
            return self._decision(None, decision, "the model made no call", _MODEL_REFUSAL)
        if self.coverage is None or not self.settings.grounding:
            decision = Decision("calls", tuple(check_calls(reply.calls, registry, limits)))
            return self._decision(None, decision, "the calls were taken as they were written")
        reviewer = Reviewer(self.coverage, registry, limits, form_for(self.backend), self._optional)
        return reviewer.review(reply.calls, draft)

    def _judge(self, review: Review) -> Decision:
        if review.odds is None:
            reason = review.reports[0].dropped or ""
            return self._decision(review, Decision("answer"), reason, SURE_REFUSAL)
        fits = review.odds.fits
        is_step = bool(self.coverage and self.coverage.reading.done)
        # A later step's call has passed its own screen, and its tool may be far from the request.
        bar = _MIN_FIT_TO_ASK if review.lacking else 0.0 if is_step else _MIN_FIT
        if self._optional and fits < bar:
            return self._decision(review, Decision("answer"), "no tool fits", 1 - fits)
        if review.lacking and not (self.job.chain and review.ready):
            decision = Decision("clarify", text=ask_for_values(review.lacking[0]))
            return self._decision(review, decision, "a required value is missing", _MODEL_REFUSAL)
        return self._decision(review, Decision("calls", review.ready), "the calls are grounded")

    def _sources(self, review: Review) -> tuple[Tool, ...]:
        """Tools not yet called whose descriptions promise a value that a call lacks."""
        if not review.lacking or self.coverage is None:
            return ()
        call = review.lacking[0]
        wanted = frozenset().union(*(p.label | stems(p.description) for p in call.missing))
        tried = {call.tool.name, *(done.name for done in self.coverage.reading.done)}
        return tuple(
            tool
            for tool in self._shown
            if tool.name not in tried
            and only_reads(tool)
            and not wanted.isdisjoint(stems(f"{tool.name} {tool.description}"))
        )

    def _decision(
        self,
        review: Review | None,
        decision: Decision,
        reason: str,
        confidence: float | None = None,
    ) -> Decision:
        if self.coverage is None:
            return decision
        explanation = explain(self.coverage, self.backend, reason)
        if review:
            explanation = replace(explanation, calls=review.reports, signals=review.signals)
            if confidence is None and review.odds:
                confidence = review.odds.right
        return replace(decision, confidence=confidence, explanation=explanation)


def explain(coverage: Coverage, backend: Backend, reason: str) -> Explanation:
    reading = coverage.reading
    if not reading.english:
        reason += " (the request is not in English, so only the model and its values were judged)"
    shortlist = {tool.name: reading.nearness(tool.name) for tool in reading.tools}
    return Explanation(reason, backend.name, shortlist)


def _is_unwilling(steps: Sequence[Step]) -> bool:
    return will_to_call(steps) < _MIN_WILL
