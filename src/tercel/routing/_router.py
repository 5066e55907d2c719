"""The router: a request and some tools in, a decision out."""

from __future__ import annotations

import os
import time
from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

from tercel._runtime import acall, drain, relay
from tercel._settings import DEFAULT_LIMITS, Limits, require_count
from tercel.backends import ModelLike, ReplayBackend, open_backend
from tercel.backends._replay import Moment, Recorded, RecordedCall, Recorder
from tercel.errors import TercelConfigError, TercelError
from tercel.messages import Message, MessageLike, TextDelta, Usage, as_messages
from tercel.models import Encoder, default_encoder
from tercel.routing._checking import check_calls
from tercel.routing._decision import Decision, ModelReplied
from tercel.routing._extracting import ModelT, extract, schema_of, validate
from tercel.routing._parsing import RawCall
from tercel.routing._passes import Event, form_for
from tercel.routing._routing import Choice, Routing
from tercel.routing._signatures import describe
from tercel.tools import Registry, ToolLike, as_tool

RequestLike = str | Sequence[MessageLike]


class Router:
    """Decides which tools a request needs, and with what arguments. It runs nothing.

    A router keeps no conversation, and may be shared between threads. Faults of the model raise
    `CallError`, and those of the engine or the server `BackendError`.

    Args:
        model: a backend or a spec; `None` means `TERCEL_MODEL`, and then the default model.
        instructions: standing directions for the model.
        max_repairs: how often the model is told what was wrong with a reply and asked again.
        encoder: what compares requests with tools, in place of the default sentence encoder.
        record: a file to append each decision to, for `replay:FILE`.
    """

    def __init__(
        self,
        model: ModelLike = None,
        *,
        instructions: str | None = None,
        max_repairs: int = 1,
        encoder: Encoder | None = None,
        limits: Limits = DEFAULT_LIMITS,
        record: str | os.PathLike[str] | None = None,
    ) -> None:
        self.backend = open_backend(model)
        self.limits = limits
        self._opening = [Message("system", instructions)] if instructions else []
        self._max_repairs = require_count("max_repairs", max_repairs, 0)
        self._encoder = encoder or default_encoder()
        self._recorder = None if record is None else Recorder(record)

    def decide(
        self,
        request: RequestLike,
        tools: Iterable[ToolLike] = (),
        *,
        answer: bool = True,
        choice: Choice = "auto",
    ) -> Decision:
        """Decide what `request`, a text or a conversation, needs next.

        Args:
            answer: false spares the model from writing prose when no tool fits.
            choice: `required` insists on a call, and `none` on an answer.
        """
        return drain(self._decide(request, tools, answer=answer, choice=choice))

    async def adecide(
        self,
        request: RequestLike,
        tools: Iterable[ToolLike] = (),
        *,
        answer: bool = True,
        choice: Choice = "auto",
    ) -> Decision:
        return await acall(partial(self.decide, request, tools, answer=answer, choice=choice))

    def extract(self, text: RequestLike, schema: type[ModelT]) -> ModelT:
        """Fill the Pydantic model `schema` from `text`, decoding under the model's own grammar."""
        schema_of(schema)
        conversation = self._conversation(text)
        moment = Moment.of(f"extract {schema.__name__}", conversation)
        if isinstance(self.backend, ReplayBackend):
            return validate(self.backend.recall(moment).text, schema)
        work = extract(self.backend, conversation, schema, self.limits, self._max_repairs)
        value, source = drain(work)
        if self._recorder:
            self._recorder.write(moment, Recorded("answer", source))
        return value

    async def aextract(self, text: RequestLike, schema: type[ModelT]) -> ModelT:
        return await acall(partial(self.extract, text, schema))

    def describe(self, tool: ToolLike) -> str:
        """The text that shows `tool` to this router's model."""
        return describe(as_tool(tool), form_for(self.backend))

    def _decide(
        self, request: RequestLike, tools: Iterable[ToolLike], *, answer: bool, choice: Choice
    ) -> Generator[Event, None, Decision]:
        """`decide` as a stream of events, which is how the agent uses it."""
        started = time.perf_counter()
        conversation = self._conversation(request)
        registry = tools if isinstance(tools, Registry) else Registry(tools, limits=self.limits)
        if choice not in get_args(Choice) or (choice == "required" and not registry):
            raise TercelConfigError(
                f"choice must be auto, none, or required with at least one tool, not {choice!r}."
            )
        moment = Moment.of(choice, conversation)
        if isinstance(self.backend, ReplayBackend):
            work = self._replay(self.backend.recall(moment), registry, answer)
        else:
            work = Routing(
                self.backend,
                self._encoder,
                conversation,
                registry,
                self.limits,
                self._max_repairs,
                choice,
                answer,
            ).run()
        passes: list[ModelReplied] = []

        def note(event: Event) -> Event:
            if isinstance(event, ModelReplied):
                passes.append(event)
            return event

        decision = yield from relay(work, note)
        usage = sum((one.usage for one in passes), Usage())
        decision = replace(
            decision,
            usage=replace(usage, latency_ms=(time.perf_counter() - started) * 1000),
            replies=tuple(one.text for one in passes),
        )
        if self._recorder:
            self._recorder.write(moment, _as_recorded(decision))
        return decision

    def _conversation(self, request: RequestLike) -> list[Message]:
        messages = [Message("user", request)] if isinstance(request, str) else as_messages(request)
        if not any(message.role == "user" and message.content.strip() for message in messages):
            raise TercelConfigError("the request is empty.")
        size = sum(len(message.content.encode(errors="replace")) for message in messages)
        if size > self.limits.max_request_bytes:
            raise TercelError(
                f"the request has {size} bytes, and the limit is {self.limits.max_request_bytes}.",
                code="E_LIMIT",
                hint="shorten it, or raise Limits.max_request_bytes.",
            )
        return [*self._opening, *messages]

    def _replay(
        self, recorded: Recorded, registry: Registry, answer: bool
    ) -> Generator[Event, None, Decision]:
        for reply in recorded.replies:
            yield ModelReplied(reply, Usage(model_calls=1))
        raw = [RawCall(call.name, call.arguments) for call in recorded.calls]
        calls = tuple(check_calls(raw, registry, self.limits))
        text = recorded.text if answer or recorded.kind == "clarify" else ""
        if text:
            yield TextDelta(text)
        return Decision(
            recorded.kind, calls, text, recorded.confidence, truncated=recorded.truncated
        )


def _as_recorded(decision: Decision) -> Recorded:
    calls = [RecordedCall(call.name, call.arguments) for call in decision.calls]
    return Recorded(
        decision.kind,
        decision.text,
        calls,
        decision.confidence,
        decision.truncated,
        list(decision.replies),
    )
