"""Passes in which the model may write prose, which is shown as it comes."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass, replace

from tercel._runtime import relay
from tercel.backends import Backend, unmarked
from tercel.errors import CallError
from tercel.messages import TextDelta
from tercel.routing._decision import Decision
from tercel.routing._job import Job, Settings
from tercel.routing.decode._passes import (
    Draft,
    Event,
    answer_stream,
    as_request,
    free_pass,
    with_repairs,
)
from tercel.routing.parse import AnswerStream
from tercel.routing.prompt import Prompt, answering_prompt


@dataclass
class Speaker:
    settings: Settings
    job: Job
    _shown: AnswerStream | None = None
    _has_spoken: bool = False
    _needs_break: bool = False

    def write(self, backend: Backend, prompt: Prompt) -> Generator[Event, None, Draft]:
        request = as_request(replace(prompt, max_tokens=self.job.max_tokens), backend)
        self._shown = answer_stream(request, self.job.registry.names) if self.job.answer else None
        self._needs_break = self._has_spoken
        return relay(free_pass(backend, request, self._shown), self._set_apart)

    def finish(self, backend: Backend, decision: Decision) -> Generator[Event, None, Decision]:
        """Give `decision` the text that it should have, and show whatever is left of it."""
        if decision.kind == "clarify":
            self._needs_break = self._has_spoken
            yield self._set_apart(TextDelta(decision.text))
        if decision.kind != "answer":
            return decision
        if not self.job.answer:
            return replace(decision, text="", truncated=False)
        text, truncated = decision.text, decision.truncated
        if not text:
            text, truncated = yield from with_repairs(
                answering_prompt(self.job.conversation, tuple(self.job.registry), self.job.private),
                lambda prompt: self.write(backend, prompt),
                self._read,
                self.settings.max_repairs,
            )
        if self._shown and (rest := unmarked(self._shown.finish(text))):
            yield self._set_apart(TextDelta(rest))
        return replace(decision, text=unmarked(text), truncated=truncated)

    def _set_apart(self, event: Event) -> Event:
        """Start a new paragraph after the prose of a pass that came to nothing."""
        if not isinstance(event, TextDelta):
            return event
        gap = "\n\n" if self._needs_break else ""
        self._has_spoken, self._needs_break = True, False
        return TextDelta(gap + event.text)

    def _read(self, draft: Draft) -> tuple[str, bool]:
        reply = draft.read(self.job.registry.names, self.settings.limits.max_depth)
        if reply.calls:
            raise CallError("E_BAD_SYNTAX", "the reply must be plain words, with no function call.")
        if not reply.text:
            raise CallError("E_EMPTY", "the reply must be plain words, and it had none.")
        return reply.text, draft.cut
