"""The protocol that every backend implements."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from tercel._runtime import check_cancelled
from tercel._settings import env_count, require_count
from tercel.errors import BackendError, TercelConfigError
from tercel.messages import Message, ToolCall, Usage
from tercel.models import GENERIC, Profile, render_chat

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a backend can do. The router uses the best of it, and asks for nothing else.

    Attributes:
        raw: `render` works, and `Request.prompt` is continued as it stands.
        odds: each chunk holds one token and its rivals. Needs `raw`.
        stepping: a request costs next to nothing beyond its new tokens, so the router may make
            one for each token. Needs `odds`.
        drafts: `Request.drafts` is read in the same pass as the prompt. Needs `stepping`.
        hidden: `Request.hidden_layer` is obeyed.
        grammar: `Request.grammar` is obeyed.
        schema: `Request.schema` is obeyed.
        tools: `Request.tools` reaches the server's own tool calling.
        scripted: replies are fixed beforehand, so the router does not second-guess them.
    """

    raw: bool = False
    odds: bool = False
    stepping: bool = False
    drafts: bool = False
    hidden: bool = False
    grammar: bool = False
    schema: bool = False
    tools: bool = False
    scripted: bool = False


@dataclass(frozen=True, kw_only=True)
class Request:
    """One greedy generation: from `prompt` if there is one, otherwise from `messages`.

    Attributes:
        prompt: text to continue, with no template applied.
        messages: a conversation, for the server's own template.
        stop: words that end the reply. They are not used with `odds`, because a server holds
            back and merges the tokens that might begin one.
        grammar: GBNF that the reply must match.
        schema: a JSON Schema that the reply must match.
        tools: flat tool schemas, for native tool calling.
        odds: how many candidates to report for each token.
        prefixes: starts of `prompt` that later requests will share, shortest first.
        private: those of `prefixes` that must stay off the disk. A state gives its text away.
        drafts: guesses at what follows `prompt`, the best first. They never change a reply, but a
            later request for the prompt with the start of one costs no pass of the model.
        hidden_layer: report the hidden state of the prompt's last token after this many layers,
            or for a float, after that share of them.
    """

    max_tokens: int
    prompt: str | None = None
    messages: tuple[Message, ...] = ()
    stop: tuple[str, ...] = ()
    grammar: str | None = None
    schema: Mapping[str, Any] | None = None
    tools: tuple[Mapping[str, Any], ...] = ()
    odds: int = 0
    prefixes: tuple[str, ...] = ()
    private: tuple[str, ...] = ()
    drafts: tuple[str, ...] = ()
    hidden_layer: float | None = None


@dataclass(frozen=True)
class Candidate:
    """A possible next token: whole characters, or no text for a control token."""

    text: str
    logprob: float


@dataclass(frozen=True)
class Chunk:
    """A piece of a reply. The last chunk, and only that one, has `finish` and `usage`.

    Attributes:
        odds: the token in `text` and then its rivals, likeliest first, when they were asked for.
        calls: whole calls from native tool calling.
        finish: `length` if the token cap or the context window ended the reply.
        hidden: with `finish`, the hidden state that the request asked for.
    """

    text: str = ""
    _: KW_ONLY
    odds: tuple[Candidate, ...] = ()
    calls: tuple[ToolCall, ...] = ()
    finish: Literal["stop", "length"] | None = None
    usage: Usage | None = None
    hidden: NDArray[np.float32] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Completion:
    """The result of `Backend.complete`."""

    text: str
    prompt_tokens: int
    completion_tokens: int
    latency_ms: float


class Backend(ABC):
    """A source of model text.

    A subclass implements `generate` and overrides the properties that differ. The methods block;
    tercel's async API calls them from a thread, so they must be safe to call from several.
    """

    max_output_tokens: int = 512

    @property
    def name(self) -> str:
        """The model's spec, for people to read."""
        return type(self).__name__

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities()

    @property
    def profile(self) -> Profile:
        return GENERIC

    @property
    def span_attributes(self) -> Mapping[str, Any]:
        """What the span of each request says of the model, by OpenTelemetry's conventions."""
        return {"gen_ai.provider.name": "tercel", "gen_ai.request.model": self.name}

    @property
    def context_tokens(self) -> int | None:
        """The context window, where that is known without asking a server or loading a model."""
        return None

    @abstractmethod
    def generate(self, request: Request) -> Generator[Chunk, None, None]:
        """Yield the reply as it is written, or raise `BackendError`. Closing stops the model."""

    def render(self, messages: Sequence[Message]) -> str:
        """Apply the chat template, giving a `Request.prompt` that awaits the assistant's turn."""
        if self.profile.template is None:
            raise TercelConfigError(f"{self.name} has no chat template for raw prompts.")
        return render_chat(self.profile.template, messages, options=self.profile.template_options)

    def count_tokens(self, text: str) -> int | None:
        """The length of `text` in tokens, or `None` if the backend cannot tell."""
        return None

    def session(self) -> AbstractContextManager[object]:
        """Keep other threads out of a run of requests that build on one another's cache."""
        return nullcontext()

    def close(self) -> None:  # noqa: B027 - most backends hold nothing
        """Release the engine or the connections. A later request takes them up again."""

    def stream(self, request: Request) -> Generator[Chunk, None, None]:
        """`generate`, timed, and checked to end with a finished chunk."""
        if isinstance(cap := request.max_tokens, bool) or not isinstance(cap, int):
            raise TypeError(f"max_tokens must be an int, not {type(cap).__name__}.")
        if not 1 <= cap <= self.max_output_tokens:
            most = f"{self.max_output_tokens} (the backend's max_output_tokens)"
            raise ValueError(f"max_tokens must be from 1 to {most}, not {cap}.")
        started = time.perf_counter()
        with closing(self.generate(request)) as chunks:
            for chunk in chunks:
                check_cancelled()
                if chunk.finish is not None:
                    break
                yield chunk
            else:
                detail = "the reply ended without its end marker."
                hint = "check the server's address, and read its log: it may have given up."
                raise BackendError("E_BACKEND_PROTOCOL", detail, hint=hint)
        latency_ms = (time.perf_counter() - started) * 1000
        usage = replace(chunk.usage or Usage(), model_calls=1, latency_ms=latency_ms)
        yield replace(chunk, usage=usage)

    def complete(self, prompt: str, *, max_tokens: int, stop: Sequence[str] = ()) -> Completion:
        """Continue `prompt` greedily, with no template where the server allows that."""
        if not isinstance(prompt, str):
            raise TypeError(f"prompt must be a str, not {type(prompt).__name__}.")
        is_list = isinstance(stop, Sequence) and not isinstance(stop, str | bytes)
        if not is_list or not all(isinstance(word, str) for word in stop):
            raise TypeError(f"stop must be a list of strings, not {stop!r:.80}.")
        if not prompt or not all(stop):
            raise ValueError(f"{'a stop word' if prompt else 'prompt'} must not be empty.")
        chunks = list(self.stream(Request(prompt=prompt, max_tokens=max_tokens, stop=tuple(stop))))
        usage = chunks[-1].usage or Usage()
        text = "".join(chunk.text for chunk in chunks)
        return Completion(text, usage.prompt_tokens, usage.completion_tokens, usage.latency_ms)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def context_overflow(prompt_tokens: int | str, context: int) -> BackendError:
    detail = f"the prompt has {prompt_tokens} tokens and the context window holds {context}."
    hint = "shorten the history or the tools, or raise TERCEL_CONTEXT (context= in Python)."
    return BackendError("E_CONTEXT_OVERFLOW", detail, hint=hint)


def count_setting(name: str, value: int | None, minimum: int = 1, variable: str = "") -> int | None:
    """`value` if it is given, or else what the environment has for it."""
    if value is None:
        return env_count(variable or f"TERCEL_{name.upper()}", minimum)
    return require_count(name, value, minimum)
