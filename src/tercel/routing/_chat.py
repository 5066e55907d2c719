"""The router as a chat model, which is how frameworks and OpenAI clients see it."""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator, Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tercel._runtime import aiterate, relay
from tercel.backends import ModelLike
from tercel.errors import TercelConfigError
from tercel.messages import MessageLike, TextDelta, ToolCall, Usage, as_messages
from tercel.routing._checking import made_this_turn
from tercel.routing._decision import Decision, ModelReplied
from tercel.routing._job import Choice
from tercel.routing._router import Router
from tercel.routing._shapes import schema_shape
from tercel.routing.decode import Event
from tercel.tools import Registry, ToolLike, without_repeats

Schema = Mapping[str, Any]


@dataclass(frozen=True)
class ChatRequest:
    """Decoding is greedy, so there is no temperature.

    Attributes:
        only: the name of the one tool that must be called.
        schema: a JSON Schema for the answer. Tools that fit the request are still called first.
        max_tokens: clamped to the backend's `max_output_tokens`.
        parallel: false keeps only the first call; the next step makes the others.
        allowed: the names of the only tools that may be called.
        outputs: in the place of `schema`, the parameters of tools that stand for the answer, by
            name. The answer comes as a call to one of them.
    """

    messages: Sequence[MessageLike]
    tools: Iterable[ToolLike] = ()
    choice: Choice = "auto"
    only: str | None = None
    schema: Schema | None = None
    max_tokens: int | None = None
    parallel: bool = True
    allowed: Collection[str] | None = None
    outputs: Mapping[str, Schema] = field(default_factory=dict)


def chat(router: Router, request: ChatRequest) -> Generator[TextDelta | Decision, None, Decision]:
    """Yield the reply's text as it is written, and last the decision, which is also returned.

    It makes no call twice in a turn unless a call is required, since a framework would repeat the
    effect until its step limit.
    """
    given = Registry(request.tools, limits=router.limits)
    tools, choice = _offer(router, given, request)
    schema = _one_of(request.outputs) if request.outputs else request.schema
    shape = None if schema is None else schema_shape(schema)
    max_tokens = None if request.max_tokens is None else max(request.max_tokens, 1)
    messages = as_messages(request.messages)
    passes: list[ModelReplied] = []

    def note(event: Event) -> TextDelta | None:
        if isinstance(event, ModelReplied):
            passes.append(event)
        return event if isinstance(event, TextDelta) and shape is None else None

    def decide(choice: Choice) -> Generator[TextDelta, None, Decision]:
        if shape is not None and (choice == "none" or not tools):
            return Decision("answer")
        work = router.stream_decision(
            messages, tools, answer=shape is None, choice=choice, chain=True, max_tokens=max_tokens
        )
        return (yield from relay(work, note))

    decision = yield from decide(choice)
    made = [one for one in made_this_turn(messages) if given.find(one.call.name)]
    errors = {one.call.id: "E_TOOL_EXCEPTION" for one in made if one.has_failed}
    if calls := tuple(without_repeats(decision.calls, [one.call for one in made], given, errors)):
        decision = replace(decision, calls=calls)
    elif decision.calls and choice == "auto":
        answer = yield from decide("none")
        decision = replace(answer, usage=decision.usage + answer.usage)
    if shape is not None and not decision.calls:
        value, _ = yield from relay(router.stream_extraction(messages, shape, max_tokens), note)
        usage = sum((one.usage for one in passes), Usage())
        if request.outputs:
            decision = Decision("calls", (_output_call(request.outputs, value),), usage=usage)
        else:
            decision = Decision("answer", text=json.dumps(value, ensure_ascii=False), usage=usage)
            yield TextDelta(decision.text)
    if not request.parallel:
        decision = replace(decision, calls=decision.calls[:1])
    yield decision
    return decision


def achat(router: Router, request: ChatRequest) -> AsyncGenerator[TextDelta | Decision, None]:
    """`chat`, without blocking the loop."""
    return aiterate(chat(router, request))


def finish_reason(decision: Decision) -> Literal["tool_calls", "length", "stop"]:
    return "tool_calls" if decision.calls else "length" if decision.truncated else "stop"


def total_tokens(usage: Usage) -> int:
    return usage.prompt_tokens + usage.completion_tokens


def as_router(model: Router | ModelLike, settings: Mapping[str, Any]) -> Router:
    """The router behind a framework's model: the one given, or a new one with `settings`."""
    if not isinstance(model, Router):
        return Router(model, **settings)
    if settings:
        raise TercelConfigError(f"{min(settings)} cannot be set on a router that is already made.")
    return model


def _offer(router: Router, given: Registry, request: ChatRequest) -> tuple[Registry, Choice]:
    names = request.allowed if request.only is None else [request.only]
    if names is None:
        return given, request.choice
    tools = Registry([tool for tool in given if tool.name in names], limits=router.limits)
    if names and not tools:
        raise TercelConfigError(f'the tool choice "{min(names)}" is not among the tools.')
    return tools, request.choice if request.only is None else "required"


def _one_of(outputs: Mapping[str, Schema]) -> Schema:
    """The only schema, or `{"output": {NAME: value}}` for several: servers want an object."""
    if len(outputs) == 1:
        return next(iter(outputs.values()))
    definitions: dict[str, Any] = {}
    options = []
    for name, schema in outputs.items():
        own = (schema := dict(schema)).pop("$defs", {})
        if clash := [key for key in own if definitions.get(key, own[key]) != own[key]]:
            raise TercelConfigError(
                f'two output types use different types named "{clash[0]}".', hint="rename one."
            )
        definitions |= own
        options.append(_holding(name, schema))
    return _holding("output", {"anyOf": options}) | {"$defs": definitions}


def _holding(key: str, schema: Schema) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {key: schema},
        "required": [key],
        "additionalProperties": False,
    }


def _output_call(outputs: Mapping[str, Schema], value: Any) -> ToolCall:
    if len(outputs) == 1:
        return ToolCall(next(iter(outputs)), value)
    return ToolCall(*value["output"].popitem())
