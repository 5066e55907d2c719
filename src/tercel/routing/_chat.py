"""The router as a chat model, which is how frameworks and OpenAI clients see it."""

from __future__ import annotations

import json
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tercel._runtime import relay
from tercel.backends import ModelLike
from tercel.errors import TercelConfigError
from tercel.messages import MessageLike, TextDelta, Usage, as_messages
from tercel.routing._decision import Decision, ModelReplied
from tercel.routing._job import Choice
from tercel.routing._passes import Event
from tercel.routing._router import Router
from tercel.routing._shapes import schema_shape
from tercel.tools import Registry, ToolLike
from tercel.tools._render import cut


@dataclass(frozen=True)
class ChatRequest:
    """Decoding is greedy, so there is no temperature.

    Attributes:
        only: the name of the one tool that must be called.
        schema: a JSON Schema for the answer. Tools that fit the request are still called first.
        max_tokens: clamped to the backend's `max_output_tokens`.
        parallel: false keeps only the first call; the next step makes the others.
    """

    messages: Sequence[MessageLike]
    tools: Iterable[ToolLike] = ()
    choice: Choice = "auto"
    only: str | None = None
    schema: Mapping[str, Any] | None = None
    max_tokens: int | None = None
    parallel: bool = True


def chat(router: Router, request: ChatRequest) -> Generator[TextDelta | Decision, None, Decision]:
    """Yield the reply's text as it is written, and last the decision, which is also returned."""
    tools, choice = Registry(request.tools, limits=router.limits), request.choice
    if request.only is not None:
        if not (tool := tools.find(request.only)):
            raise TercelConfigError(f'the tool choice "{request.only}" is not among the tools.')
        tools, choice = Registry([tool], limits=router.limits), "required"
    shape = None if request.schema is None else schema_shape(request.schema)
    max_tokens = None if request.max_tokens is None else max(request.max_tokens, 1)
    size = router.limits.max_result_chars
    messages = [
        replace(message, content=cut(message.content, size)) if message.role == "tool" else message
        for message in as_messages(request.messages)
    ]
    passes: list[ModelReplied] = []

    def note(event: Event) -> TextDelta | None:
        if isinstance(event, ModelReplied):
            passes.append(event)
        return event if isinstance(event, TextDelta) and shape is None else None

    decision = Decision("answer")
    if shape is None or (tools and choice != "none"):
        work = router._decide(
            messages,
            tools,
            answer=shape is None,
            choice=choice,
            chain=True,
            max_tokens=max_tokens,
        )
        decision = yield from relay(work, note)
    if shape is not None and not decision.calls:
        value, _ = yield from relay(router._extract(messages, shape, max_tokens), note)
        usage = sum((one.usage for one in passes), Usage())
        decision = Decision("answer", text=json.dumps(value, ensure_ascii=False), usage=usage)
        yield TextDelta(decision.text)
    if not request.parallel:
        decision = replace(decision, calls=decision.calls[:1])
    yield decision
    return decision


def as_router(model: Router | ModelLike, settings: Mapping[str, Any]) -> Router:
    """The router behind a framework's model: the one given, or a new one with `settings`."""
    if not isinstance(model, Router):
        return Router(model, **settings)
    if settings:
        raise TercelConfigError(f"{min(settings)} cannot be set on a router that is already made.")
    return model
