"""The course of one decision: screen the request, ask the model, and act on any doubt."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import replace

from tercel._runtime import drain
from tercel.backends import Backend
from tercel.errors import CallError
from tercel.messages import Message
from tercel.routing._attempt import Attempt
from tercel.routing._checking import check_window
from tercel.routing._coverage import Coverage
from tercel.routing._decision import Decision
from tercel.routing._job import Job, Settings
from tercel.routing._passes import Event, form_for
from tercel.routing._phrasing import is_assent
from tercel.routing._prompt import answering_prompt, calling_prompt
from tercel.routing._questions import ask_to_confirm
from tercel.routing._reading import SHOW_ALL, read_request
from tercel.routing._speaking import Speaker
from tercel.tools import Tool


def route(settings: Settings, job: Job) -> Generator[Event, None, Decision]:
    check_window(job.conversation, settings.backend)
    speaker = Speaker(settings, job)
    backend, decision = settings.backend, Decision("answer")
    if job.registry and job.choice != "none":
        backend, decision = yield from _choose(settings, job, speaker)
    return (yield from speaker.finish(backend, decision))


def prepare(settings: Settings, instructions: Sequence[Message], tools: tuple[Tool, ...]) -> None:
    """Have the encoder and the model read all that does not depend on the request."""
    backend, conversation = settings.backend, [*instructions, Message("user", "Hello")]
    if not tools:
        prompt = answering_prompt(conversation, tools, private=False)
    else:
        read_request(conversation, tools, settings.encoder)
        shown = tools if len(tools) <= SHOW_ALL else ()
        prompt = calling_prompt(conversation, shown, form_for(backend), private=not shown)
    drain(backend.stream(replace(prompt, max_tokens=1).request(backend)))


def _choose(
    settings: Settings, job: Job, speaker: Speaker
) -> Generator[Event, None, tuple[Backend, Decision]]:
    backend, fallback = settings.backend, settings.fallback
    coverage = None
    if not backend.capabilities.scripted:
        reading = read_request(job.conversation, tuple(job.registry), settings.encoder)
        coverage = Coverage(reading).after(reading.done)
    attempt = Attempt(backend, settings, job, speaker, coverage)
    try:
        decision = attempt.screen() or (yield from attempt.run())
    except CallError:
        if fallback is None:
            raise
    else:
        # Prose that the model wrote by itself has been shown already.
        is_said = decision.kind == "answer" and decision.text
        if is_said or not (_is_doubtful(decision, settings) or _was_held(decision, job)):
            return backend, decision
        if fallback is None:
            return backend, _withheld(decision, job)
    # The weights behind the confidence are a small model's, so the larger one has the last word.
    judged = None if fallback.capabilities.scripted else coverage
    return fallback, (yield from Attempt(fallback, settings, job, speaker, judged).run())


def _is_doubtful(decision: Decision, settings: Settings) -> bool:
    return decision.confidence is not None and decision.confidence < settings.min_confidence


def _was_held(decision: Decision, job: Job) -> bool:
    """Whether these calls await a yes. Merely mentioning them must not lift the doubt."""
    asked = [message.content for message in job.conversation[-2:-1] if message.role == "assistant"]
    return bool(decision.calls) and ask_to_confirm(decision.calls) in asked


def _withheld(decision: Decision, job: Job) -> Decision:
    """Ask before making doubtful calls, unless the user has just agreed to these very ones."""
    if decision.kind != "calls" or decision.confidence is None or decision.explanation is None:
        return decision
    if _was_held(decision, job) and is_assent(job.conversation[-1].content):
        return decision
    return Decision(
        "clarify",
        text=ask_to_confirm(decision.calls),
        confidence=1 - decision.confidence,
        explanation=replace(decision.explanation, reason="the calls are below min_confidence"),
    )
