"""The router: a request and some tools in, a decision out."""

from __future__ import annotations

import os
import time
from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

from tercel._runtime import acall, drain, relay
from tercel._settings import DEFAULT_LIMITS, Limits, is_number, require_count, require_type
from tercel.backends import (
    Backend,
    ModelLike,
    Moment,
    Recorded,
    RecordedCall,
    Recorder,
    ReplayBackend,
    open_backend,
)
from tercel.errors import TercelConfigError
from tercel.learning import Learned
from tercel.messages import Message, MessageLike, TextDelta, ToolCall, Usage, as_messages
from tercel.models import Encoder, default_encoder
from tercel.routing._checking import check_calls, check_size
from tercel.routing._decision import Decision, ModelReplied
from tercel.routing._extracting import extract
from tercel.routing._job import Choice, Job, Settings
from tercel.routing._pipeline import prepare, route
from tercel.routing._shapes import ModelT, Shape, T, model_shape
from tercel.routing.decode import Event, form_for
from tercel.routing.parse import RawCall
from tercel.routing.prompt import describe
from tercel.tools import Registry, ToolLike, as_tool
from tercel.tracing import Span, start_span

RequestLike = str | Sequence[MessageLike]

_DECIDE = "tercel.decide"


class Router:
    """Decides which tools a request needs, and with what arguments. It runs nothing.

    A router keeps no conversation, and may be shared between threads. Faults of the model raise
    `CallError`, and those of the engine or the server `BackendError`.

    Args:
        model: a backend or a spec; `None` means `TERCEL_MODEL`, and then the default model.
        instructions: standing directions for the model.
        max_repairs: how often the model is told what was wrong with a reply and asked again.
        min_confidence: a decision that is less sure goes to `fallback`. With no fallback, doubtful
            calls become a question to the user. By default, the bar depends on the stakes.
        fallback: a larger model, for doubtful requests and those that the first one fails on.
        grounding: false takes the model's calls as they are, with no check but their types.
        encoder: what compares requests with tools, in place of the default sentence encoder.
        learned: a file from `tercel learn`.
        record: a file to append each decision to, for `replay:FILE`.
    """

    def __init__(
        self,
        model: ModelLike = None,
        *,
        instructions: str | None = None,
        max_repairs: int = 1,
        min_confidence: float | None = None,
        fallback: ModelLike = None,
        grounding: bool = True,
        encoder: Encoder | None = None,
        limits: Limits = DEFAULT_LIMITS,
        learned: str | os.PathLike[str] | None = None,
        record: str | os.PathLike[str] | None = None,
    ) -> None:
        require_type("instructions", instructions, str | None, "text")
        require_type("grounding", grounding, bool, "True or False")
        require_type("encoder", encoder, Encoder | None, "an Encoder")
        require_type("limits", limits, Limits, "a Limits")
        require_type("learned", learned, str | os.PathLike | None, "a path")
        require_type("record", record, str | os.PathLike | None, "a path")
        if min_confidence is not None and not (
            is_number(min_confidence) and 0 <= min_confidence <= 1
        ):
            raise TercelConfigError(f"min_confidence must be from 0 to 1, not {min_confidence!r}.")
        self.backend = open_backend(model)
        self.limits = limits
        self.opening = [Message("system", instructions)] if instructions else []
        encoder = encoder or default_encoder()
        self.settings = Settings(
            backend=self.backend,
            fallback=None if fallback is None else open_backend(fallback),
            encoder=encoder,
            limits=limits,
            max_repairs=require_count("max_repairs", max_repairs, 0),
            min_confidence=min_confidence,
            grounding=grounding,
            learned=None
            if learned is None
            else Learned(learned, self.backend, encoder, self.opening),
        )
        if isinstance(self.settings.fallback, ReplayBackend):
            raise TercelConfigError(
                "a recording cannot be a fallback.",
                hint="record with both models, and replay that one file as the model.",
            )
        self._recorder = None if record is None else Recorder(record)

    def decide(
        self,
        request: RequestLike,
        tools: Iterable[ToolLike] = (),
        *,
        answer: bool = True,
        choice: Choice = "auto",
        chain: bool = False,
    ) -> Decision:
        """Decide what `request`, a text or a conversation, needs next.

        Args:
            answer: false spares the model from writing prose when no tool fits.
            choice: `required` insists on a call, and `none` on an answer.
            chain: the caller will come back with the results, so a call that lacks a value can
                wait for one that may give it.
        """
        return drain(
            self.stream_decision(request, tools, answer=answer, choice=choice, chain=chain)
        )

    async def adecide(
        self,
        request: RequestLike,
        tools: Iterable[ToolLike] = (),
        *,
        answer: bool = True,
        choice: Choice = "auto",
        chain: bool = False,
    ) -> Decision:
        return await acall(
            partial(self.decide, request, tools, answer=answer, choice=choice, chain=chain)
        )

    def extract(self, text: RequestLike, schema: type[ModelT]) -> ModelT:
        """Fill the Pydantic model `schema` from `text`, decoding under the model's own grammar."""
        return drain(self.stream_extraction(text, model_shape(schema)))[0]

    async def aextract(self, text: RequestLike, schema: type[ModelT]) -> ModelT:
        return await acall(partial(self.extract, text, schema))

    def prepare(self, tools: Iterable[ToolLike] = ()) -> None:
        """Load the models and read `tools` now, so that the first request need not wait.

        An embedded engine also saves what it read, for later processes.
        """
        if not self.backend.capabilities.scripted:
            prepare(self.settings, self.opening, tuple(Registry(tools, limits=self.limits)))

    def describe(self, tool: ToolLike) -> str:
        """The text that shows `tool` to this router's model."""
        return describe(as_tool(tool), form_for(self.backend))

    def stream_decision(
        self,
        request: RequestLike,
        tools: Iterable[ToolLike],
        *,
        answer: bool,
        choice: Choice,
        chain: bool = False,
        max_tokens: int | None = None,
        parent: Span | None = None,
    ) -> Generator[Event, None, Decision]:
        """`decide` as a stream of events, which is how the agent and the connectors use it."""
        conversation = self._conversation(request)
        registry = tools if isinstance(tools, Registry) else Registry(tools, limits=self.limits)
        if choice not in get_args(Choice) or (choice == "required" and not registry):
            raise TercelConfigError(
                f"choice must be auto, none, or required with at least one tool, not {choice!r}."
            )
        instructions = [message for message in conversation if message.role == "system"]
        job = Job(
            conversation=conversation,
            registry=registry,
            choice=choice,
            answer=answer,
            chain=chain,
            # A tool with no function is a schema, which is how a client sends its own.
            private=instructions != self.opening or not all(tool.function for tool in registry),
            max_tokens=max_tokens,
        )
        with parent.child(_DECIDE, {}) if parent else start_span(_DECIDE, {}) as span:
            decision = yield from _with_model_spans(self._do(job), span, self.backend)
            span.set(
                {"tercel.decision.kind": decision.kind, "tercel.confidence": decision.confidence}
            )
        return decision

    def _do(self, job: Job) -> Generator[Event, None, Decision]:
        started = time.perf_counter()
        conversation, choice, answer = job.conversation, job.choice, job.answer
        moment = Moment.of(choice, conversation)
        # An answer with no prose is recorded apart: it is of no use to a caller who wants some.
        silent = moment if answer else Moment.of(f"{choice} without prose", conversation)
        if isinstance(self.backend, ReplayBackend):
            work = self._replay(self.backend.recall(silent, moment), job.registry, answer)
        else:
            work = route(self.settings, job)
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
            replies=tuple(one.text for one in passes if one.text is not None),
        )
        if self._recorder:
            self._recorder.write(
                silent if decision.kind == "answer" else moment, _as_recorded(decision)
            )
        return decision

    def stream_extraction(
        self, request: RequestLike, shape: Shape[T], max_tokens: int | None = None
    ) -> Generator[Event, None, tuple[T, str]]:
        """The validated value, and the JSON that it was read from."""
        conversation, backend = self._conversation(request), self.backend
        moment = Moment.of(f"extract {shape.name}", conversation)
        if isinstance(backend, ReplayBackend):
            source = backend.recall(moment).text
            return shape.read(source), source
        work = extract(self.settings, conversation, shape, max_tokens)
        with start_span("tercel.extract", {}) as span:
            value, source = yield from _with_model_spans(work, span, backend)
        if self._recorder:
            self._recorder.write(moment, Recorded("answer", source))
        return value, source

    def _conversation(self, request: RequestLike) -> list[Message]:
        messages = [Message("user", request)] if isinstance(request, str) else as_messages(request)
        if not any(message.role == "user" and message.content.strip() for message in messages):
            raise TercelConfigError("the request is empty.")
        check_size(messages, self.limits)
        # Instructions hold wherever they stand, and must not come between a question and its reply.
        return sorted([*self.opening, *messages], key=lambda message: message.role != "system")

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
            recorded.kind,
            calls,
            text=text,
            pending=tuple(ToolCall(call.name, call.arguments) for call in recorded.pending),
            confidence=recorded.confidence,
            truncated=recorded.truncated,
        )


def _with_model_spans(
    work: Generator[Event, None, T], parent: Span, backend: Backend
) -> Generator[Event, None, T]:
    """Give each pass of the model a span of its own."""
    earliest_ns = time.time_ns()

    def note(event: Event) -> Event:
        nonlocal earliest_ns
        if isinstance(event, ModelReplied):
            usage, now_ns = event.usage, time.time_ns()
            labels = {
                "gen_ai.operation.name": "chat",
                **backend.span_attributes,
                "gen_ai.usage.input_tokens": usage.prompt_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
                "gen_ai.usage.output_tokens": usage.completion_tokens,
            }
            start_ns = max(earliest_ns, now_ns - int(usage.latency_ms * 1e6))
            name = f"chat {labels['gen_ai.request.model']}"
            parent.child(name, labels, start_ns=start_ns).end()
            earliest_ns = now_ns
        return event

    return relay(work, note)


def _as_recorded(decision: Decision) -> Recorded:
    calls, pending = (
        [RecordedCall(call.name, call.arguments) for call in own]
        for own in (decision.calls, decision.pending)
    )
    return Recorded(
        decision.kind,
        decision.text,
        calls,
        decision.confidence,
        decision.truncated,
        list(decision.replies),
        pending,
    )
