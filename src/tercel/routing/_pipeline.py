"""The stages of one decision, in order.

read     the request is compared with the tools, and a shortlist is drawn up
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
from functools import cache, partial

from tercel._runtime import drain
from tercel.backends import Backend
from tercel.errors import CallError
from tercel.messages import Message
from tercel.routing._checking import check_calls, check_window, done_this_turn
from tercel.routing._decision import Decision, ModelReplied
from tercel.routing._explanation import Explanation
from tercel.routing._job import Job, Settings
from tercel.routing.decide import Judge, Ruling, family_for, question_for, wording_of
from tercel.routing.decode import (
    Draft,
    Event,
    Speaker,
    as_request,
    ask_yes_or_no,
    form_for,
    free_pass,
    is_constrained,
    with_repairs,
    write_calls_for,
)
from tercel.routing.prompt import (
    CallingPrompt,
    Prompt,
    answering_prompt,
    calling_prompt,
    native_prompt,
)
from tercel.routing.read import SHOW_ALL, Reading, read_request
from tercel.tools import Tool

_MAX_QUESTION_TOKENS = 48


def route(settings: Settings, job: Job) -> Generator[Event, None, Decision]:
    backend, speaker = settings.backend, Speaker(settings, job)
    check_window(job.conversation, backend)
    if not job.registry or job.choice == "none":
        return (yield from speaker.finish(backend, Decision("answer")))
    try:
        ruling, prompt = yield from _attempt(backend, settings, job, speaker)
        # Prose that the model wrote by itself has been shown already.
        is_said = ruling.decision.kind == "answer" and ruling.decision.text
        falls_back = ruling.is_doubtful and not is_said
    except CallError:
        if settings.fallback is None:
            raise
        falls_back = True
    if falls_back and settings.fallback is not None:
        # The larger model has the last word, but for the bars that the stakes set.
        backend, settings = settings.fallback, replace(settings, min_confidence=None)
        ruling, prompt = yield from _attempt(backend, settings, job, speaker)
    decision = yield from _with_question(backend, ruling, prompt, job)
    return (yield from speaker.finish(backend, decision))


def prepare(settings: Settings, instructions: Sequence[Message], tools: tuple[Tool, ...]) -> None:
    """Have the encoder and the model read all that does not depend on the request."""
    backend, conversation = settings.backend, [*instructions, Message("user", "Hello")]
    if not tools:
        prompt = answering_prompt(conversation, tools, private=False)
    else:
        read_request(conversation, tools, settings.encoder)
        shown = tools if len(tools) <= SHOW_ALL else ()
        prompt = calling_prompt(conversation, shown, form_for(backend), private=not shown).calls
    drain(backend.stream(as_request(replace(prompt, max_tokens=1), backend)))


def _attempt(
    backend: Backend, settings: Settings, job: Job, speaker: Speaker
) -> Generator[Event, None, tuple[Ruling, CallingPrompt]]:
    """One model's ruling. A scripted model is not second-guessed, so nothing is read for it."""
    can, tools = backend.capabilities, tuple(job.registry)
    is_judged = settings.grounding and not can.scripted
    reading = Reading(tools, {}, [])
    if not can.scripted:
        reading = read_request(job.conversation, tools, settings.encoder)
    # Which tools are on a shortlist tells of the request.
    private = job.private or reading.tools != tools
    prompt = calling_prompt(job.conversation, reading.tools, form_for(backend), private)
    is_native = can.tools and not is_constrained(backend)
    first = native_prompt(job.conversation, reading.tools) if is_native else prompt.calls
    checks: list[ModelReplied] = []

    def write(tools: tuple[Tool, ...], most: int, prompt: Prompt) -> Generator[Event, None, Draft]:
        if not is_constrained(backend):
            return speaker.write(backend, prompt)
        return write_calls_for(
            backend,
            prompt,
            tools,
            similarity=reading.similarity if is_judged else {},
            passages=reading.passages,
            max_calls=most,
            optional=job.choice == "auto",
            may_lack=is_judged,
        )

    @cache  # Several calls to one tool share their check.
    def ask(question: str, about: str) -> float:
        answer, usage = ask_yes_or_no(backend, prompt.asking(question, about))
        checks.append(ModelReplied(None, usage))
        return answer

    family = family_for(backend.profile.name, can.odds)
    judge = Judge(settings, job, reading, backend.name, family, ask)
    read = partial(_read, judge=judge, is_judged=is_judged)
    try:
        first = replace(first, max_tokens=job.max_tokens)
        ruling = yield from with_repairs(
            first,
            partial(write, reading.tools, settings.limits.max_calls),
            read,
            settings.max_repairs,
        )
        if job.chain and ruling.lacking and is_constrained(backend):
            # Another tool may give the value, though the model went straight to the last step.
            tried = {ruling.lacking.tool.name, *(c.name for c in done_this_turn(job.conversation))}
            if others := tuple(tool for tool in reading.tools if tool.name not in tried):
                with suppress(CallError):
                    lookup = yield from with_repairs(first, partial(write, others, 1), read, 0)
                    ruling = lookup if judge.only_looks_up(lookup.decision) else ruling
    except CallError:
        yield from checks
        raise
    yield from checks
    return ruling, prompt


def _read(draft: Draft, judge: Judge, is_judged: bool) -> Ruling:
    job, limits = judge.job, judge.settings.limits
    reply = draft.read(job.registry.names, limits.max_depth)
    if not reply.calls and job.choice == "required":
        raise CallError("E_BAD_SYNTAX", "the reply must be a function call.")
    if is_judged:
        ruling = judge.rule(reply.calls, draft)
    else:
        calls = tuple(check_calls(reply.calls, job.registry, limits))
        shortlist, reason = judge.reading.similarity, "the reply was taken as it was written"
        explanation = Explanation(reason, model=judge.model, shortlist=shortlist)
        kept = explanation if shortlist else None
        ruling = Ruling(Decision("calls" if calls else "answer", calls, explanation=kept))
    if reply.calls:
        return ruling
    return replace(ruling, decision=replace(ruling.decision, text=reply.text, truncated=draft.cut))


def _with_question(
    backend: Backend, ruling: Ruling, prompt: CallingPrompt, job: Job
) -> Generator[Event, None, Decision]:
    """The model words a question for a missing value, so that it is in the user's language."""
    if ruling.lacking is None:
        return ruling.decision
    worded = ""
    if job.answer:
        asking = prompt.asking("missing", wording_of(ruling.lacking))
        request = as_request(replace(asking, max_tokens=_MAX_QUESTION_TOKENS), backend)
        worded = (yield from free_pass(backend, request)).text
    return replace(ruling.decision, text=question_for(ruling.lacking, worded))
