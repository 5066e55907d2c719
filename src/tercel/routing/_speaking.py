"""Putting a decision into words, which are shown as they come."""

from __future__ import annotations

import re
from collections.abc import Generator
from dataclasses import dataclass, replace

from tercel._runtime import relay
from tercel.backends import Backend, unmarked
from tercel.errors import CallError
from tercel.messages import TextDelta
from tercel.routing._decision import Decision
from tercel.routing._job import Job, Settings
from tercel.routing.decide import Record
from tercel.routing.decode import Draft, Event, answer_stream, as_request, free_pass, with_repairs
from tercel.routing.parse import AnswerStream
from tercel.routing.prompt import Prompt, answering_prompt

_SENTENCE = re.compile(r".*?(?:[.!?](?=\s)|[。！？\n])", re.DOTALL)


@dataclass
class Speaker:
    """With a `record`, no sentence is shown until that backs it."""

    settings: Settings
    job: Job
    record: Record | None = None
    _stream: AnswerStream | None = None
    _shown: str = ""  # Of the present pass.
    _held: str = ""
    _has_spoken: bool = False

    def write(self, backend: Backend, prompt: Prompt) -> Generator[Event, None, Draft]:
        request = as_request(replace(prompt, max_tokens=self.job.max_tokens), backend)
        self._stream = answer_stream(request, self.job.registry.names) if self.job.answer else None
        self._shown = self._held = ""
        return relay(free_pass(backend, request, self._stream), self._let_through)

    def finish(self, backend: Backend, decision: Decision) -> Generator[Event, None, Decision]:
        """Give `decision` the text that it should have, and show whatever is left of it."""
        record = self.record
        if decision.kind == "calls":
            return decision
        if decision.kind == "answer" and not self.job.answer:
            return replace(decision, text="", truncated=False)
        if decision.kind == "answer" and (record is None or record.allows_prose):
            return (yield from self._answer(backend, decision))
        text, self._shown = decision.text, ""
        if record:
            text = record.before(text) if decision.kind == "clarify" else record.reply()
        yield self._show(text)
        return replace(decision, text=text, truncated=False)

    def _answer(self, backend: Backend, decision: Decision) -> Generator[Event, None, Decision]:
        text, truncated, job, record = decision.text, decision.truncated, self.job, self.record
        if not text:
            prompt = answering_prompt(job.conversation, tuple(job.registry), job.private)
            if record and record.made and backend.capabilities.odds:
                prompt = record.asker.prompt.asking("answer")  # The results are in the KV cache.
            text, truncated = yield from with_repairs(
                prompt, lambda one: self.write(backend, one), self._read, self.settings.max_repairs
            )
        rest = self._held + (unmarked(self._stream.finish(text)) if self._stream else "")
        text = unmarked(text)
        if record and record.is_factual and not record.backs(rest):
            rest = "\n" * bool(self._shown) + record.reply()
            text, truncated = self._shown + rest, False
        if rest:
            yield self._show(rest)
        return replace(decision, text=text, truncated=truncated)

    def _let_through(self, event: Event) -> Event | None:
        if not isinstance(event, TextDelta):
            return event
        record, self._held = self.record, self._held + event.text
        if record and not record.allows_prose:
            return None
        end = 0 if record and record.is_factual else len(self._held)
        while record and (found := _SENTENCE.match(self._held, end)) and record.backs(found[0]):
            end = found.end()
        text, self._held = self._held[:end], self._held[end:]
        return self._show(text) if text else None

    def _show(self, text: str) -> TextDelta:
        """Start a new paragraph after the prose of a pass that came to nothing."""
        gap = "\n\n" if self._has_spoken and not self._shown else ""
        self._has_spoken, self._shown = True, self._shown + text
        return TextDelta(gap + text)

    def _read(self, draft: Draft) -> tuple[str, bool]:
        reply = draft.read(self.job.registry.names, self.settings.limits.max_depth)
        if reply.calls:
            raise CallError("E_BAD_SYNTAX", "the reply must be plain words, with no function call.")
        if not reply.text:
            raise CallError("E_EMPTY", "the reply must be plain words, and it had none.")
        return reply.text, draft.cut
