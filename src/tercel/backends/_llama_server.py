"""The backend for llama.cpp's `llama-server`."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass

from tercel._runtime import holding
from tercel.backends._base import Capabilities, Chunk, Request
from tercel.backends._control import pieces
from tercel.backends._framing import Json, malformed, objects, optional, required, sse
from tercel.backends._llama import (
    CAPABILITIES,
    own_template_profile,
    read_odds,
    render_prompt,
    sampling_fields,
)
from tercel.backends._refusals import Hints
from tercel.backends._server import Learned, ServerBackend, ServerReport
from tercel.backends._transport import Call, Deadline
from tercel.errors import BackendError
from tercel.messages import Message, Usage
from tercel.models import Profile
from tercel.wire import DEFAULT_MAX_REPLY_BYTES, Address

_DEFAULT_PORT = 8080
_SMALL_CONTEXT_TOKENS = 2048
_HINTS = Hints(
    unreachable="start it with `llama-server -m MODEL.gguf --port PORT`, or correct the address.",
    no_model="start llama-server with one model: `llama-server -m MODEL.gguf`.",
    overflow="shorten the history or the tools, or start llama-server with a larger --ctx-size.",
)


@dataclass(frozen=True)
class _Loaded:
    """The model that the server has loaded."""

    properties: Json
    profile: Profile
    adds_bos: bool


class LlamaCppBackend(ServerBackend):
    """The model that a `llama-server` has loaded. A server that is still loading is waited for.

    Args:
        host: the server's address; by default port 8080 of this machine.
        timeout: seconds for one whole call; `TERCEL_BACKEND_TIMEOUT`, or else 300.
        api_key: the server's `--api-key`; `TERCEL_BACKEND_API_KEY`, or else none.
        profile: the model's profile, where its file's name does not give it away.
        max_output_tokens: the longest reply; `TERCEL_MAX_OUTPUT_TOKENS`, or else 512.
        max_reply_bytes: the most that is read from the server for one request.
    """

    _PROVIDER = "llama.cpp"

    def __init__(
        self,
        host: str | None = None,
        *,
        timeout: float | None = None,
        seed: int = 0,
        api_key: str | None = None,
        profile: Profile | None = None,
        max_output_tokens: int | None = None,
        max_reply_bytes: int = DEFAULT_MAX_REPLY_BYTES,
    ) -> None:
        super().__init__(
            Address.parse("" if host is None else host, default_port=_DEFAULT_PORT, drop=("/v1",)),
            _HINTS,
            api_key=api_key,
            timeout=timeout,
            seed=seed,
            profile=profile,
            max_output_tokens=max_output_tokens,
            max_reply_bytes=max_reply_bytes,
        )
        self._loaded: Learned[_Loaded] = Learned()
        self._last_model = ""
        self._slot = threading.RLock()

    @property
    def name(self) -> str:
        return f"llamacpp:{self.base_url}"

    @property
    def capabilities(self) -> Capabilities:
        return CAPABILITIES

    @property
    def profile(self) -> Profile:
        return self._profile or self._model().profile

    def render(self, messages: Sequence[Message]) -> str:
        model = self._model()
        return render_prompt(messages, model.profile, model.properties, model.adds_bos)

    def count_tokens(self, text: str) -> int:
        return len(self._tokenize(pieces(text), self._transport.deadline(), add_special=False))

    def session(self) -> AbstractContextManager[object]:
        # With several slots, the server gives each run the one that holds its prefix.
        several = optional(self._model().properties, "total_slots", int) > 1
        return nullcontext() if several else holding(self._slot)

    def generate(self, request: Request) -> Generator[Chunk, None, None]:
        deadline = self._transport.deadline()
        prompt = request.prompt
        if prompt is None:
            self._model(deadline)
            prompt = self.render(request.messages)
        parts = pieces(prompt)
        body = {
            "prompt": self._tokenize(parts, deadline) if len(parts) > 1 else prompt,
            **sampling_fields(request, self._seed),
            # The server closes the connection after a stream, and steps must not each open one.
            "stream": request.max_tokens > 1,
        }
        call = Call("/completion", body, deadline, private=[prompt])
        events = self._transport.events(call, sse, lambda event: event.get("stop") is True)
        with closing(events):
            for event in events:
                self._check_model(optional(event, "model", str))
                yield from _read_event(event, request)

    def check(self, timeout: float | None = None) -> ServerReport:
        model = self._ask(self._transport.deadline(timeout))
        settings = optional(model.properties, "default_generation_settings", dict)
        context = optional(settings, "n_ctx", int)
        advice = []
        if not (model.profile.template or model.properties.get("chat_template")):
            advice.append("the model has no chat template: use an instruction-tuned one.")
        if 0 < context < _SMALL_CONTEXT_TOKENS:
            advice.append("few tools fit this context window: raise --ctx-size to 4096.")
        file = _model_names(model.properties)[0].replace("\\", "/").rpartition("/")[2]
        summary = f"llama-server has {file or 'a model'}, with a window of {context} tokens"
        return ServerReport(f"{summary}; profile {model.profile.name}", tuple(advice))

    def close(self) -> None:
        self._loaded.set(None)
        self._last_model = ""
        super().close()

    def _check_model(self, name: str) -> None:
        """A server that was restarted with another model has been sent the last one's template."""
        last, self._last_model = self._last_model, name or self._last_model
        if last and last != self._last_model:
            self._loaded.set(None)
            raise BackendError(
                "E_BACKEND_PROTOCOL",
                "the server has changed its model.",
                hint="try again: this backend now uses the new model's template.",
            )

    def _model(self, deadline: Deadline | None = None) -> _Loaded:
        return self._loaded.get(lambda: self._ask(deadline or self._transport.deadline()))

    def _ask(self, deadline: Deadline) -> _Loaded:
        properties = self._transport.fetch(Call("/props", None, deadline))
        for name in ("chat_template", "bos_token", "eos_token"):
            optional(properties, name, str)
        profile = self._profile or own_template_profile(*_model_names(properties))
        return _Loaded(properties, profile, adds_bos=bool(self._tokenize([""], deadline)))

    def _tokenize(
        self, texts: list[str], deadline: Deadline, add_special: bool = True
    ) -> list[int]:
        body = {"content": texts, "add_special": add_special}
        tokens = required(self._transport.fetch(Call("/tokenize", body, deadline)), "tokens", list)
        if not all(type(token) is int for token in tokens):
            raise malformed('has no valid "tokens"')
        return tokens


def _model_names(properties: Json) -> list[str]:
    return [optional(properties, name, str) for name in ("model_path", "model_alias")]


def _read_event(event: Json, request: Request) -> Iterator[Chunk]:
    text = required(event, "content", str)
    entries = objects(event, "completion_probabilities") if request.odds else []
    odds = read_odds(entries[0]) if len(entries) == 1 else ()
    if not optional(event, "stop", bool):
        yield Chunk(text, odds=odds)
        return
    cut = optional(event, "stop_type", str) == "limit" or optional(event, "stopped_limit", bool)
    if optional(event, "truncated", bool) and not cut:
        raise BackendError(
            "E_CONTEXT_OVERFLOW",
            "the server dropped part of the prompt to fit its context window.",
            hint=_HINTS.overflow,
        )
    if cut:
        text = text.removesuffix("\ufffd")  # The cap fell inside a letter.
    if odds:
        yield Chunk(text, odds=odds)
    yield Chunk("" if odds else text, finish="length" if cut else "stop", usage=_usage(event))


def _usage(event: Json) -> Usage:
    timings = optional(event, "timings", dict)
    cached = optional(timings, "cache_n", int)
    read = cached + optional(timings, "prompt_n", int)
    return Usage(
        prompt_tokens=max(read, optional(event, "tokens_evaluated", int)),
        cached_tokens=cached,
        completion_tokens=optional(timings, "predicted_n", int)
        or optional(event, "tokens_predicted", int),
    )
