"""One pass of the model, by the best means that the backend declares.

In order: our own decoder over the backend's odds, the backend's grammar, its JSON Schema mode, its
native tool calling, and last free text for the tolerant parser.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tercel.backends import Backend, Request
from tercel.backends._control import unmarked
from tercel.errors import CallError
from tercel.messages import TextDelta, ToolCall, Usage
from tercel.routing._constraint import Constraint
from tercel.routing._decision import ModelReplied
from tercel.routing._decoder import Bias, Guess, Step, decode
from tercel.routing._guessing import guess_copy
from tercel.routing._parsing import AnswerStream, RawCall, Reply, parse_reply
from tercel.routing._prompt import Prompt
from tercel.routing._syntax import Form, write_calls

Event = TextDelta | ModelReplied


@dataclass(frozen=True)
class Draft:
    """A model's reply, not yet read.

    Attributes:
        cut: the token cap ended it.
        calls: what the server's own tool calling found in it.
        steps: each choice made under our grammar; `None` if it was not decoded that way.
        declined: the model would rather not have made a call, and was stopped.
    """

    text: str
    cut: bool = False
    calls: tuple[ToolCall, ...] = ()
    steps: tuple[Step, ...] | None = None
    declined: bool = False
    thinking: bool = False

    @property
    def raw(self) -> str:
        return self.text + (write_calls(self.calls, "json") if self.calls else "")

    def read(self, names: Collection[str], max_depth: int) -> Reply:
        if self.declined:
            return Reply("", ())
        if self.calls:
            reply = Reply("", tuple(RawCall(call.name, call.arguments) for call in self.calls))
        elif self.text.strip():
            reply = parse_reply(self.text, names, thinking=self.thinking, max_depth=max_depth)
        else:
            raise CallError("E_TRUNCATED" if self.cut else "E_EMPTY", "the reply was empty.")
        if self.cut and not reply.text:
            raise CallError(
                "E_TRUNCATED",
                "the reply was cut off at the token limit.",
                hint="raise the backend's max_output_tokens, or ask for less at once.",
            )
        return reply


def form_for(backend: Backend) -> Form:
    """The profile's form, unless a JSON Schema is the best constraint on offer."""
    can = backend.capabilities
    return "json" if can.schema and not (can.odds or can.grammar) else backend.profile.form


def is_constrained(backend: Backend) -> bool:
    can = backend.capabilities
    return can.odds or can.grammar or can.schema


def constrained_pass(
    backend: Backend,
    prompt: Prompt,
    constraint: Constraint,
    *,
    source: str,
    bias: Bias | None = None,
    draft: Callable[[str], str] | None = None,
    guess: Guess | None = None,
    give_up: Callable[[Sequence[Step]], bool] | None = None,
) -> Generator[Event, None, Draft]:
    """Have the model write something that `constraint` allows, as far as the backend can tell."""
    can = backend.capabilities
    if not can.odds:
        fields: dict[str, Any] = {}
        if can.grammar:
            fields["grammar"] = constraint.grammar.gbnf
        elif can.schema:
            fields["schema"] = constraint.schema
        return (yield from free_pass(backend, prompt.request(backend, **fields)))
    request = prompt.request(backend)
    if _is_thinking(request):
        request = replace(request, prompt=f"{request.prompt}\n</think>\n\n")
    decoded = decode(
        backend,
        request,
        constraint.grammar,
        source=source,
        bias=bias,
        draft=draft,
        guess=guess or partial(guess_copy, source),
        give_up=give_up,
    )
    yield ModelReplied(decoded.text, decoded.usage)
    declined = bool(give_up and give_up(decoded.steps))
    return Draft(decoded.text, not decoded.finished, steps=decoded.steps, declined=declined)


def free_pass(
    backend: Backend, request: Request, shown: AnswerStream | None = None
) -> Generator[Event, None, Draft]:
    """Let the backend write. With `shown`, whatever is prose is passed on as it comes."""
    parts: list[str] = []
    calls: list[ToolCall] = []
    with closing(backend.stream(request)) as chunks:
        for chunk in chunks:
            parts.append(chunk.text)
            calls += chunk.calls
            if shown and (text := unmarked(shown.feed(chunk.text))):
                yield TextDelta(text)
    cut = chunk.finish == "length"
    draft = Draft("".join(parts), cut, tuple(calls), thinking=_is_thinking(request))
    yield ModelReplied(draft.raw, chunk.usage or Usage())
    return draft


def answer_stream(request: Request, names: Collection[str]) -> AnswerStream:
    return AnswerStream(names, thinking=_is_thinking(request))


def _is_thinking(request: Request) -> bool:
    return (request.prompt or "").rstrip().endswith("<think>")
