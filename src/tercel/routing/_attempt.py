"""One model's attempt at the calls that a request needs."""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tercel.backends import Backend
from tercel.errors import CallError
from tercel.routing._checking import check_calls
from tercel.routing._confidence import Refusal, refusal_odds
from tercel.routing._constraint import calls_constraint
from tercel.routing._coverage import Coverage
from tercel.routing._decision import Decision
from tercel.routing._decoder import Step
from tercel.routing._drafting import Drafter
from tercel.routing._explanation import Explanation
from tercel.routing._grounding import Parameter, parameters_of
from tercel.routing._guessing import Guesser
from tercel.routing._job import Job, Settings
from tercel.routing._passes import Draft, Event, constrained_pass, form_for, is_constrained
from tercel.routing._phrasing import only_reads
from tercel.routing._prompt import Prompt, calling_prompt, native_prompt
from tercel.routing._questions import ask_for_values
from tercel.routing._reading import NEAR
from tercel.routing._repairs import with_repairs
from tercel.routing._review import Review, Reviewer
from tercel.routing._screening import refusal
from tercel.routing._speaking import Speaker
from tercel.routing._steering import Steering
from tercel.routing._words import stems
from tercel.tools import Tool

# Below these odds of opening a call, the model is not made to write one.
_MIN_WILL = 0.02
# A wrong call is worse than none, so even odds are not enough.
_MIN_FIT = 0.7
_NEAR_ENOUGH_TO_ASK = 0.3
_NO_CALL = Decision("answer")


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

    def screen(self) -> Decision | None:
        """The decision to make no call, where that is sure without the model."""
        if self.coverage is None or not (self._optional and self.settings.grounding):
            return None
        reason = refusal(self.coverage, self.job.conversation)
        return self._refusal("screened", reason) if reason else None

    def run(self) -> Generator[Event, None, Decision]:
        outcome = yield from self._ask(self._shown)
        if isinstance(outcome, Decision):
            return outcome
        if self.job.chain and not outcome.ready and (sources := self._sources(outcome)):
            lookup = yield from self._ask(sources)
            if isinstance(lookup, Review) and _only_calls(lookup, sources):
                reason = f"{outcome.lacking[0].tool.name} needs a value that this call may give"
                # The lookup's own signals measure it against a request that never asked for it.
                decision = replace(self._accept(lookup, reason), confidence=None)
                return _with_reports(decision, lookup)
        return self._judge(outcome)

    def _ask(self, allowed: tuple[Tool, ...]) -> Generator[Event, None, Decision | Review]:
        backend, conversation = self.backend, self.job.conversation
        if backend.capabilities.tools and not is_constrained(backend):
            prompt = native_prompt(conversation, allowed)
        else:
            prompt = calling_prompt(conversation, self._shown, form_for(backend), self.job.private)
        prompt = replace(prompt, max_tokens=self.job.max_tokens)
        write = partial(self._write, allowed)
        return with_repairs(prompt, write, self._read, self.settings.max_repairs)

    def _write(self, allowed: tuple[Tool, ...], prompt: Prompt) -> Generator[Event, None, Draft]:
        backend, form = self.backend, form_for(self.backend)
        if not is_constrained(backend):
            return self.speaker.write(backend, prompt)
        allow_none = self._optional and not backend.capabilities.odds
        coverage = self.coverage if self.settings.grounding else None
        steering = Steering(coverage, form) if coverage and coverage.reading.english else None
        # After a result, even a model that never declines a request may prefer to answer.
        may_decline = backend.profile.abstains or self.job.conversation[-1].role == "tool"
        constraint = calls_constraint(allowed, form, self.settings.limits.max_calls, allow_none)
        guess = None
        if self.coverage:
            tools, passages = {tool.name: tool for tool in allowed}, self.coverage.reading.passages
            prior = (steering or Steering(self.coverage, form)).prior
            guess = Guesser(constraint.grammar, form, tools, passages, prior)
        return constrained_pass(
            backend,
            prompt,
            constraint,
            source="\n".join(message.content for message in self.job.conversation),
            bias=steering,
            draft=Drafter(steering, form) if steering else None,
            guess=guess,
            give_up=_is_unwilling if self._optional and may_decline else None,
        )

    def _read(self, draft: Draft) -> Decision | Review:
        registry, limits = self.job.registry, self.settings.limits
        reply = draft.read(registry.names, limits.max_depth)
        if not reply.calls:
            if not self._optional:
                raise CallError("E_BAD_SYNTAX", "the reply must be a function call.")
            decision = Decision("answer", text=reply.text, truncated=draft.cut)
            return self._refusal("declined", "the model made no call", decision)
        if self.coverage is None or not self.settings.grounding:
            decision = Decision("calls", tuple(check_calls(reply.calls, registry, limits)))
            return self._explained(decision, "the calls were taken as they were written", {})
        reviewer = Reviewer(
            self.coverage, registry, limits, form_for(self.backend), self._optional, self.job.chain
        )
        return reviewer.review(reply.calls, draft)

    def _judge(self, review: Review) -> Decision:
        reading = review.reading
        asked = [
            call
            for call in review.lacking
            if reading.nearness(call.tool.name) >= _NEAR_ENOUGH_TO_ASK
            or not (reading.english and self._optional)
        ]
        if asked and not (self.job.chain and review.ready):
            question = Decision("clarify", text=ask_for_values(asked[0]))
            decision = self._refusal("lacking", "a required value is missing", question)
        elif review.odds is None:
            reason = review.reports[0].dropped or "no tool has values in the request"
            decision = self._refusal("lacking" if review.lacking else "objected", reason)
        elif self._optional and review.odds.fits < _MIN_FIT and not self._is_a_link(review):
            decision = Decision("answer", confidence=1 - review.odds.fits)
            decision = self._explained(decision, "no tool fits", review.signals)
        else:
            decision = self._accept(review, "the calls are grounded")
        return _with_reports(decision, review)

    def _is_a_link(self, review: Review) -> bool:
        """Whether the calls are one step of several, so that another tool may be the near one."""
        reading = review.reading
        called = [self.job.registry.get(call.name) for call in review.ready]
        near = (t for t in reading.tools if t not in called and reading.nearness(t.name) >= NEAR)
        needs = [p for tool in near for p in parameters_of(tool) if p.required and p.identifies]
        return bool(reading.done) or (self.job.chain and all(_may_give(t, needs) for t in called))

    def _sources(self, review: Review) -> tuple[Tool, ...]:
        """Tools not yet called that may give a value which a call lacks."""
        if not review.lacking:
            return ()
        call = review.lacking[0]
        tried = {call.tool.name, *(done.name for done in review.reading.done)}
        return tuple(t for t in self._shown if t.name not in tried and _may_give(t, call.missing))

    def _accept(self, review: Review, reason: str) -> Decision:
        decision = Decision(
            "calls", review.ready, confidence=review.odds.right if review.odds else None
        )
        return self._explained(decision, reason, review.signals)

    def _refusal(self, kind: Refusal, reason: str, decision: Decision = _NO_CALL) -> Decision:
        if self.coverage is None:
            return decision
        confidence = refusal_odds(kind) if self.settings.grounding else None
        return self._explained(replace(decision, confidence=confidence), reason, {kind: 1})

    def _explained(self, decision: Decision, reason: str, signals: dict[str, float]) -> Decision:
        if self.coverage is None:
            return decision
        reading = self.coverage.reading
        if not reading.english:
            reason += " (the request is not in English, so the encoder had no say)"
        shortlist = {tool.name: reading.nearness(tool.name) for tool in reading.tools}
        explanation = Explanation(
            reason, model=self.backend.name, shortlist=shortlist, signals=signals
        )
        return replace(decision, explanation=explanation)


def _may_give(tool: Tool, parameters: Sequence[Parameter]) -> bool:
    """Whether `tool` only reads, and its description promises one of `parameters`."""
    wanted = frozenset().union(*(p.label | stems(p.description) for p in parameters))
    return only_reads(tool) and not wanted.isdisjoint(stems(f"{tool.name} {tool.description}"))


def _only_calls(review: Review, tools: Sequence[Tool]) -> bool:
    """A backend with no grammar can write a call to any tool, whatever it was offered."""
    called = {call.name for call in review.ready}
    return bool(called) and not review.lacking and called <= {tool.name for tool in tools}


def _with_reports(decision: Decision, review: Review) -> Decision:
    explanation = decision.explanation and replace(decision.explanation, calls=review.reports)
    return replace(decision, explanation=explanation)


def _is_unwilling(steps: Sequence[Step]) -> bool:
    """Whether the model would much rather open the empty list, or a sentence, than a call."""
    return math.prod(step.allowed for step in steps if step.start <= 1) < _MIN_WILL
