"""The stages of one decision, in order.

read     the request is compared with the tools, and shortlists are drawn up
prompt   worked examples, the tools, and the conversation as a transcript
decode   the model writes calls under a grammar
parse    its reply becomes calls, whatever the backend
decide   each call is grounded and checked, and then made, confirmed, asked about or refused
speak    the answer or the question is put into words
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from tercel._runtime import drain
from tercel.backends import Backend
from tercel.errors import CallError
from tercel.learning import NO_CALL, Worked
from tercel.messages import Message
from tercel.routing._checking import check_window, made_this_turn
from tercel.routing._decision import Decision
from tercel.routing._job import Job, Settings
from tercel.routing._speaking import Speaker
from tercel.routing._steps import Planner
from tercel.routing.decide import Judge, Record, Ruling, family_for
from tercel.routing.decode import (
    Asker,
    Draft,
    Event,
    as_request,
    form_for,
    is_constrained,
    with_hidden,
    with_repairs,
    write_calls_for,
)
from tercel.routing.ground import request_start
from tercel.routing.parse import Reply
from tercel.routing.prompt import (
    CallingPrompt,
    Prompt,
    answering_prompt,
    calling_prompt,
    native_prompt,
)
from tercel.routing.read import SHOW_ALL, Reading, read_request, with_excerpts
from tercel.tools import Tool, is_same_call

# Results may take about a third of the context window, at three characters a token.
_RESULT_CHARS_A_TOKEN = 1
_LARGE_WINDOW = 1_000_000


def route(settings: Settings, job: Job) -> Generator[Event, None, Decision]:
    backend = settings.backend
    check_window(job.conversation, backend)
    room = (backend.context_tokens or _LARGE_WINDOW) * _RESULT_CHARS_A_TOKEN
    shown = with_excerpts(job.conversation, settings.limits.max_result_chars, room)
    job = replace(job, conversation=shown)
    speaker = Speaker(settings, job)
    if not job.registry or (job.choice == "none" and not made_this_turn(shown)):
        return (yield from speaker.finish(backend, Decision("answer")))
    attempt = _Attempt(backend, settings, job, speaker)
    try:
        ruling = yield from attempt.rule()
        # Prose that the model wrote by itself has been shown already.
        is_said = ruling.decision.kind == "answer" and ruling.decision.text
        falls_back = ruling.is_doubtful and not is_said
    except CallError:
        yield from attempt.asker.passes()
        if settings.fallback is None:
            raise
        falls_back = True
    if falls_back and settings.fallback is not None:
        yield from attempt.asker.passes()
        # The larger model has the last word, but for the bars that the stakes set.
        own = replace(settings, min_confidence=None, learned=None)
        attempt = _Attempt(settings.fallback, own, job, speaker)
        ruling = yield from attempt.rule()
    decision = ruling.worded(attempt.asker if job.answer else None)
    yield from attempt.asker.passes()
    decision = yield from speaker.finish(attempt.backend, decision)
    yield from attempt.asker.passes()
    return decision


def prepare(settings: Settings, instructions: Sequence[Message], tools: tuple[Tool, ...]) -> None:
    """Have the encoder and the model read all that does not depend on the request."""
    backend, conversation = settings.backend, [*instructions, Message("user", "Hello")]
    if not tools:
        prompt = answering_prompt(conversation, tools, private=False)
    else:
        conversation = read_request(conversation, tools, settings.encoder).conversation
        shown = tools if len(tools) <= SHOW_ALL else ()
        form, window = form_for(backend), backend.context_tokens
        prompt = calling_prompt(conversation, shown, form, not shown, window).calls
    drain(backend.stream(as_request(replace(prompt, max_tokens=1), backend)))


class _Attempt:
    """One model's try. A scripted model is not second-guessed, so nothing is read for it."""

    def __init__(self, backend: Backend, settings: Settings, job: Job, speaker: Speaker) -> None:
        self.backend, self.settings, self.job, self.speaker = backend, settings, job, speaker
        can, self.tools = backend.capabilities, tuple(job.registry)
        self.is_judged = settings.grounding and not can.scripted
        self.reading = Reading(self.tools, {}, [], list(job.conversation))
        if not can.scripted:
            self.reading = read_request(job.conversation, self.tools, settings.encoder)
        asked = max(index for index, one in enumerate(job.conversation) if one.role == "user") + 1
        whole, request = (self._calling(self.reading.tools, end) for end in (None, asked))
        self.asker = Asker(backend, whole, request, settings.answers)
        self.record = Record(job, self.asker, settings.encoder)
        speaker.record = self.record if self.is_judged else None
        family = family_for(backend.profile.name, can.odds)
        self.judge = Judge(settings, job, self.reading, self.record, family)

    def rule(self) -> Generator[Event, None, Ruling]:
        if self.job.choice == "none":
            return Ruling(Decision("answer"))
        tools, record = self.reading.tools, self.record
        is_advised = self.is_judged and self.settings.learned and not record.made
        write = self._write_as_advised if is_advised else partial(self._write, tools)
        # A backend that writes freely is most often a large model, which needs no help to plan.
        is_job = self.is_judged and is_constrained(self.backend) and (self.job.chain or record.made)
        is_confirming = any(message.pending for message in self.job.conversation[-2:-1])
        if is_job and self.job.choice == "auto" and not is_confirming:
            write = Planner(self.judge, self._write, write).next_step
        prompt, repairs = self._first_prompt(tools), self.settings.max_repairs
        ruling = yield from with_repairs(prompt, write, self._read, repairs)
        is_unsure = ruling.is_doubtful and not ruling.decision.calls
        is_open = ruling.instead or (is_unsure and self.judge.advice.examples)
        if is_open and not (record.made or is_confirming or self.judge.is_lookup):
            with suppress(CallError):
                return (yield from self._try_again(ruling))
        if is_confirming and self.is_judged and self._is_stuck(ruling.decision):
            with suppress(CallError):
                return (yield from self._moving_on()) or ruling
        return ruling

    def _is_stuck(self, decision: Decision) -> bool:
        """Whether the reply to a question has led to nothing but that question, at the most."""
        asked, again = self.job.conversation[-2].pending, decision.pending
        is_same = bool(again) and all(any(is_same_call(a, b) for a in asked) for b in again)
        is_silent = decision.kind == "answer" and not decision.text
        return self.job.choice == "auto" and (is_same or is_silent)

    def _moving_on(self) -> Generator[Event, None, Ruling | None]:
        """A question that the user passes over draws its calls again, so it is put out of sight.

        With part of the conversation hidden, only a read may be made.
        """
        *before, _, reply = self.job.conversation
        start = request_start(before) if any(one.role == "user" for one in before) else 0
        kept = [one for at, one in enumerate(before) if at < start or one.role == "system"]
        job = replace(self.job, conversation=[*kept, reply], chain=False, answer=False)
        other = _Attempt(self.backend, self.settings, job, Speaker(self.settings, job))
        ruling = yield from other.rule()
        tools = [job.registry.get(call.name) for call in ruling.decision.calls]
        is_read = bool(tools) and all(map(other.record.only_reads, tools))
        yield from other.asker.passes()
        return ruling if is_read else None

    def _try_again(self, first: Ruling) -> Generator[Event, None, Ruling]:
        """With the tool that the check prefers, or with the user's nearest cases, or both."""
        tools, prompt = self.reading.tools, self._first_prompt(self.reading.tools)
        self.judge.is_second, self.judge.is_led = first.instead is not None, False
        if first.instead:
            draft = yield from self._write((first.instead,), prompt, most=1, must=True)
        else:
            draft = yield from self._write(tools, prompt)
        second = self._read(draft)
        self.record.has_refused = first.has_refused and not second.decision.calls
        return first if second.decision.kind == "answer" else second

    def _calling(
        self, tools: tuple[Tool, ...], end: int | None = None, cases: Sequence[Worked] = ()
    ) -> CallingPrompt:
        shown = self.reading.conversation
        # What is on a shortlist tells of the request.
        private = self.job.private or tools != self.tools or shown != self.job.conversation
        form, window = form_for(self.backend), self.backend.context_tokens
        return calling_prompt(shown[:end], tools, form, private, window, cases)

    def _first_prompt(self, tools: tuple[Tool, ...]) -> Prompt:
        if self.backend.capabilities.tools and not is_constrained(self.backend):
            return native_prompt(self.reading.conversation, tools)
        return self._calling(tools, cases=self.judge.advice.examples).calls

    def _write(
        self, tools: tuple[Tool, ...], prompt: Prompt, *, most: int = 0, must: bool = False
    ) -> Generator[Event, None, Draft]:
        if not is_constrained(self.backend):
            return self.speaker.write(self.backend, prompt)
        similarity = self.reading.similarity if self.is_judged else {}
        return write_calls_for(
            self.backend,
            replace(prompt, max_tokens=self.job.max_tokens),
            tools,
            similarity=similarity,
            passages=self.reading.passages,
            max_calls=most or self.settings.limits.max_calls,
            optional=self.job.choice == "auto" and not must,
            may_lack=self.is_judged,
        )

    def _write_as_advised(self, prompt: Prompt) -> Generator[Event, None, Draft]:
        """Write once more, if the user's own cases are sure of another tool."""
        assert self.settings.learned
        draft = yield from self._write(self.reading.tools, with_hidden(prompt, self.backend))
        advice = self.judge.advice = self.settings.learned.advise(
            self.job.conversation, self.tools, self.reading.similarity, draft.hidden, self._hidden
        )
        names = {call.name for call in self._parse(draft).calls} or {NO_CALL}
        if not advice.tool or advice.tool in names or not names <= advice.taught:
            return draft
        shown = tuple(tool for tool in self.reading.tools if tool.name == advice.tool)
        if not (shown and is_constrained(self.backend)):
            prompt = self._first_prompt(shown := (self.job.registry.get(advice.tool),))
        return (yield from self._write(shown, prompt, most=1, must=True))

    def _hidden(self, messages: Sequence[Message]) -> Any:
        """The hidden state that a decision on another conversation would have."""
        job = replace(self.job, conversation=messages)
        other = _Attempt(self.backend, self.settings, job, Speaker(self.settings, job))
        prompt = with_hidden(replace(other.asker.prompt.calls, max_tokens=1), self.backend)
        return list(self.backend.stream(as_request(prompt, self.backend)))[-1].hidden

    def _parse(self, draft: Draft) -> Reply:
        return draft.read(self.job.registry.names, self.settings.limits.max_depth)

    def _read(self, draft: Draft) -> Ruling:
        reply = self._parse(draft)
        if not reply.calls and self.job.choice == "required":
            raise CallError("E_BAD_SYNTAX", "the reply must be a function call.")
        judge = self.judge
        ruling = judge.rule(reply.calls, draft) if self.is_judged else judge.accept(reply.calls)
        self.record.has_refused = ruling.has_refused
        if reply.calls or ruling.decision.calls:
            return ruling
        spoken = replace(ruling.decision, text=reply.text, truncated=draft.cut)
        return replace(ruling, decision=spoken)
