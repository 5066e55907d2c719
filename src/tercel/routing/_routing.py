"""The work of one decision: whether to call, the calls, one repair, or else an answer."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from tercel._settings import Limits
from tercel.backends import Backend
from tercel.backends._control import restore
from tercel.errors import CallError
from tercel.messages import Message, TextDelta
from tercel.models import Encoder
from tercel.routing._checking import check_calls
from tercel.routing._constraint import calls_constraint
from tercel.routing._decision import Decision
from tercel.routing._parsing import AnswerStream
from tercel.routing._passes import (
    Draft,
    Event,
    answer_stream,
    constrained_pass,
    form_for,
    free_pass,
    is_constrained,
)
from tercel.routing._prompt import Prompt, calling_prompt, native_prompt, plain_prompt
from tercel.routing._relevance import similarities
from tercel.routing._steering import is_unwilling, name_bias
from tercel.tools import Registry

T = TypeVar("T")
Choice = Literal["auto", "none", "required"]

_MIN_NEARNESS = 0.15


def with_repairs(
    prompt: Prompt,
    write: Callable[[Prompt], Generator[Event, None, Draft]],
    read: Callable[[Draft], T],
    max_repairs: int,
) -> Generator[Event, None, T]:
    """Ask until `read` accepts a reply, each time telling the model what was wrong."""
    repairs = 0
    while True:
        draft = yield from write(prompt)
        try:
            return read(draft)
        except CallError as error:
            if not max_repairs or error.code == "E_LIMIT":
                raise
            if repairs == max_repairs:
                raise CallError(
                    "E_RETRY_EXHAUSTED",
                    f"no valid reply in {repairs + 1} tries; the last had {error.code}: "
                    f"{error.message}",
                    hint=error.hint or "reword the request, or use a larger model.",
                ) from error
            repairs += 1
            prompt = prompt.then(draft.raw, f"That is not valid: {error.message} Try again.")


@dataclass
class Routing:
    backend: Backend
    encoder: Encoder
    conversation: Sequence[Message]
    registry: Registry
    limits: Limits
    max_repairs: int
    choice: Choice
    answer: bool
    _shown: AnswerStream | None = None

    def run(self) -> Generator[Event, None, Decision]:
        decision = Decision("answer")
        if self.registry and self.choice != "none":
            decision = yield from self._choose()
        if decision.kind != "answer":
            return decision
        if not self.answer:
            return Decision("answer", confidence=decision.confidence)
        if not decision.text:
            prompt = plain_prompt(self.conversation, form_for(self.backend))
            decision = yield from with_repairs(prompt, self._speak, self._hear, self.max_repairs)
        if self._shown and (rest := self._shown.finish(decision.text)):
            yield TextDelta(restore(rest))
        return Decision("answer", text=restore(decision.text), truncated=decision.truncated)

    def _choose(self) -> Generator[Event, None, Decision]:
        backend, tools = self.backend, tuple(self.registry)
        form = form_for(backend)
        optional = self.choice == "auto"
        said = [message.content for message in self.conversation if message.role == "user"]
        bias = None
        if not backend.capabilities.scripted and self.conversation[-1].role == "user":
            texts = list(dict.fromkeys([said[-1], " ".join(said[-2:])]))
            nearness = similarities(self.encoder, texts, tools)
            if optional and max(nearness) < _MIN_NEARNESS:
                return Decision("answer")
            bias = name_bias(dict(zip(self.registry.names, nearness, strict=True)), form)

        def write(prompt: Prompt) -> Generator[Event, None, Draft]:
            if not is_constrained(backend):
                return self._speak(prompt)
            allow_none = optional and not backend.capabilities.odds
            return constrained_pass(
                backend,
                prompt,
                calls_constraint(tools, form, self.limits.max_calls, allow_none),
                source="\n".join(message.content for message in self.conversation),
                bias=bias,
                give_up=is_unwilling if optional else None,
            )

        if backend.capabilities.tools and not is_constrained(backend):
            prompt = native_prompt(self.conversation, tools)
        else:
            prompt = calling_prompt(self.conversation, tools, form)
        return (yield from with_repairs(prompt, write, self._read, self.max_repairs))

    def _speak(self, prompt: Prompt) -> Generator[Event, None, Draft]:
        request = prompt.request(self.backend)
        self._shown = answer_stream(request, self.registry.names) if self.answer else None
        return free_pass(self.backend, request, self._shown)

    def _read(self, draft: Draft) -> Decision:
        reply = draft.read(self.registry.names, self.limits.max_depth)
        if not reply.calls:
            if self.choice == "required":
                raise CallError("E_BAD_SYNTAX", "the reply must be a function call.")
            return Decision("answer", text=reply.text, truncated=draft.cut)
        calls = check_calls(reply.calls, self.registry, self.limits)
        odds = math.exp(sum(step.logprob for step in draft.steps)) if draft.steps else None
        return Decision("calls", tuple(calls), confidence=odds)

    def _hear(self, draft: Draft) -> Decision:
        reply = draft.read(self.registry.names, self.limits.max_depth)
        if reply.calls:
            raise CallError("E_BAD_SYNTAX", "the reply must be plain words, with no function call.")
        if not reply.text:
            raise CallError("E_EMPTY", "the reply must be plain words, and it had none.")
        return Decision("answer", text=reply.text, truncated=draft.cut)
