"""One pass of the model, by the best means that the backend declares.

In order: our own decoder over the backend's odds, the backend's grammar, its JSON Schema mode, its
native tool calling, and last free text for the tolerant parser.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from tercel.backends import Backend, Request, unmarked
from tercel.errors import CallError
from tercel.messages import TextDelta, ToolCall, Usage
from tercel.routing._decision import ModelReplied
from tercel.routing._syntax import Form, write_calls
from tercel.routing.decode._decoder import Bias, Guess, Step, decode
from tercel.routing.decode._grammar import Constraint
from tercel.routing.decode._guessing import guess_copy
from tercel.routing.decode._progress import read_progress
from tercel.routing.parse import AnswerStream, RawCall, Reply, parse_reply
from tercel.routing.prompt import Prompt

HIDDEN_DEPTH = 2 / 3
"""How far up the model the hidden state is taken."""

T = TypeVar("T")
Event = TextDelta | ModelReplied


@dataclass(frozen=True)
class CallOdds:
    """The model's own probabilities for one call, where its backend reports them.

    Attributes:
        will: that it makes a call at all, or one more.
        name: of this tool, given that it does.
        values: of each value, by parameter.
        keys: that each parameter is given at all.
    """

    will: float | None = None
    name: float | None = None
    values: dict[str, float] = field(default_factory=dict)
    keys: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Draft:
    """A model's reply, not yet read.

    Attributes:
        cut: the token cap ended it.
        calls: what the server's own tool calling found in it.
        steps: each choice made under our grammar; `None` if it was not decoded that way.
        declined: the model would rather not have made a call, and was stopped.
        hidden: the hidden state at the end of the prompt, if that asked for it.
    """

    text: str
    cut: bool = False
    calls: tuple[ToolCall, ...] = ()
    steps: tuple[Step, ...] | None = None
    declined: bool = False
    thinking: bool = False
    form: Form = "python"
    hidden: Any = None

    @property
    def raw(self) -> str:
        return self.text + (write_calls(self.calls, "json") if self.calls else "")

    def odds_of(self, index: int) -> CallOdds:
        calls, steps = read_progress(self.text, self.form)[0], self.steps
        if steps is None or index >= len(calls):
            return CallOdds()

        def share(start: int, end: int, counts: Callable[[str], bool] = bool) -> float:
            """Of what the grammar allowed: a wish for another spelling is no doubt."""
            own = (s for s in steps if s.start < end and start < s.start + len(s.text))
            return math.prod(
                min(1.0, math.exp(s.logprob) / (s.allowed or 1.0)) for s in own if counts(s.text)
            )

        call = calls[index]
        name = share(call.start, call.start + len(call.name))
        # A step that only closes a value also chooses what follows it, so it does not count.
        values = {
            key: share(*span, lambda text: any(map(str.isalnum, text)))
            for key, span in call.spans.items()
        }
        ends = [call.start + len(call.name), *(end for _, end in call.spans.values())]
        keys = {
            key: share(end, start + 1)
            for (key, (start, _)), end in zip(call.spans.items(), ends, strict=False)
        }
        # The comma before a call tells as much as the first bracket does.
        comma = (calls[index - 1].end or 0) if index else None
        will = will_of(steps) * (1.0 if comma is None else share(comma, comma + 1))
        return CallOdds(will, name, values, keys)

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


def will_of(steps: Sequence[Step]) -> float:
    """The probability that the model opens a call, and not the empty list or a sentence."""
    return math.prod(step.allowed for step in steps if step.start <= 1)


def as_request(prompt: Prompt, backend: Backend, **fields: Any) -> Request:
    request = Request(
        max_tokens=min(prompt.max_tokens or backend.max_output_tokens, backend.max_output_tokens),
        messages=prompt.messages,
        stop=backend.profile.stop,
        tools=prompt.tools,
        hidden_layer=prompt.hidden_layer,
        **fields,
    )
    if prompt.tools or not backend.capabilities.raw:
        return request
    text = backend.render(prompt.messages)
    starts = {
        text[: start + len(stable)]: index >= prompt.public
        for index, stable in enumerate(prompt.stable)
        if (start := text.find(stable)) >= 0
    }
    private = tuple(start for start, is_private in starts.items() if is_private)
    return replace(request, prompt=text, prefixes=tuple(starts), private=private)


def with_hidden(prompt: Prompt, backend: Backend) -> Prompt:
    """Ask for the hidden state too, if the backend has it."""
    return replace(prompt, hidden_layer=HIDDEN_DEPTH) if backend.capabilities.hidden else prompt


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
    guess: Guess | None = None,
    give_up: Callable[[Sequence[Step], str], bool] | None = None,
) -> Generator[Event, None, Draft]:
    """Have the model write something that `constraint` allows, as far as the backend can tell."""
    can = backend.capabilities
    if not can.odds:
        fields: dict[str, Any] = {}
        if can.grammar:
            fields["grammar"] = constraint.grammar.gbnf
        elif can.schema:
            fields["schema"] = constraint.schema
        return (yield from free_pass(backend, as_request(prompt, backend, **fields)))
    request = without_thought(as_request(prompt, backend))
    decoded = decode(
        backend,
        request,
        constraint.grammar,
        source=source,
        bias=bias,
        guess=guess or partial(guess_copy, source),
        give_up=give_up,
    )
    yield ModelReplied(decoded.text, decoded.usage)
    declined = bool(give_up and give_up(decoded.steps, decoded.text))
    cut, form = not decoded.finished, form_for(backend)
    return Draft(
        decoded.text, cut, steps=decoded.steps, declined=declined, form=form, hidden=decoded.hidden
    )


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


def answer_stream(request: Request, names: Collection[str]) -> AnswerStream:
    return AnswerStream(names, thinking=_is_thinking(request))


def without_thought(request: Request) -> Request:
    """Close a thought that the template has opened, so that the next token is the reply's."""
    closed = f"{request.prompt}\n</think>\n\n"
    return replace(request, prompt=closed) if _is_thinking(request) else request


def _is_thinking(request: Request) -> bool:
    return (request.prompt or "").rstrip().endswith("<think>")
