"""The backend for llama.cpp's `llama-server`."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import NamedTuple, Unpack

from tercel._runtime import holding
from tercel.backends import _llama
from tercel.backends._base import Chunk, Request
from tercel.backends._control import pieces
from tercel.backends._replies import Hints, Json, objects, optional, required, sse
from tercel.backends._server import ServerBackend, ServerOptions, ServerReport, learned
from tercel.errors import BackendError
from tercel.messages import Message, Usage
from tercel.models import Profile
from tercel.wire import Address

_SMALL_CONTEXT_TOKENS = 2048
_HINTS = Hints(
    unreachable="start it with `llama-server -m MODEL.gguf --port PORT`, or correct the address.",
    no_model="start llama-server with one model: `llama-server -m MODEL.gguf`.",
    overflow="shorten the history or the tools, or start llama-server with a larger --ctx-size.",
)


class _Model(NamedTuple):
    profile: Profile
    properties: Json
    adds_bos: bool


class LlamaCppBackend(ServerBackend):
    """The model that a `llama-server` has loaded. A server that is still loading is waited for.

    `host` is the server's address; by default port 8080 of this machine.
    """

    _PROVIDER = "llama.cpp"
    capabilities = _llama.CAPABILITIES

    def __init__(self, host: str | None = None, **options: Unpack[ServerOptions]) -> None:
        address = Address.parse("" if host is None else host, default_port=8080, drop=("/v1",))
        super().__init__(address, _HINTS, options)
        self._slot = threading.RLock()

    @property
    def name(self) -> str:
        return f"llamacpp:{self.base_url}"

    @property
    def profile(self) -> Profile:
        return self._profile or self._model().profile

    def render(self, messages: Sequence[Message]) -> str:
        return _llama.render_prompt(messages, *self._model())

    def count_tokens(self, text: str) -> int:
        return len(self._tokenize(pieces(text), bos=False))

    def session(self) -> AbstractContextManager[object]:
        # With several slots, the server gives each run the one that holds its prefix.
        several = optional(self._model().properties, "total_slots", int) > 1
        return nullcontext() if several else holding(self._slot)

    def generate(self, request: Request) -> Generator[Chunk, None, None]:
        prompt = self.render(request.messages) if request.prompt is None else request.prompt
        parts = pieces(prompt)
        body = {
            "prompt": self._tokenize(parts) if len(parts) > 1 else prompt,
            **_llama.sampling_fields(request, self._seed),
            # The server closes the connection after a stream, and steps must not each open one.
            "stream": request.max_tokens > 1,
        }
        with closing(self._transport.events("/completion", body, sse, "stop", prompt)) as events:
            for event in events:
                # A server that was restarted with another model has been sent the last's template.
                name = optional(event, "model", str)
                if name and name != self._facts.setdefault("name", name):
                    self._facts.clear()
                    detail = "the server has changed its model."
                    hint = "try again: this backend now uses the new model's template."
                    raise BackendError("E_BACKEND_PROTOCOL", detail, hint=hint)
                yield from _read_event(event, request)

    def _report(self) -> ServerReport:
        profile, properties, _ = self._model()
        context = optional(optional(properties, "default_generation_settings", dict), "n_ctx", int)
        advice = []
        if not (profile.template or properties.get("chat_template")):
            advice.append("the model has no chat template: use an instruction-tuned one.")
        if 0 < context < _SMALL_CONTEXT_TOKENS:
            advice.append("few tools fit this context window: raise --ctx-size to 4096.")
        file = optional(properties, "model_path", str).replace("\\", "/").rpartition("/")[2]
        summary = f"llama-server has {file or 'a model'}, with a window of {context} tokens"
        return ServerReport(f"{summary}; profile {profile.name}", advice)

    @learned
    def _model(self) -> _Model:
        properties = self._transport.fetch("/props")
        for name in ("chat_template", "bos_token", "eos_token"):
            optional(properties, name, str)
        names = (optional(properties, name, str) for name in ("model_path", "model_alias"))
        profile = self._profile or _llama.own_template_profile(*names)
        return _Model(profile, properties, adds_bos=bool(self._tokenize([""])))

    def _tokenize(self, texts: list[str], bos: bool = True) -> list[int]:
        body = {"content": texts, "add_special": bos}
        return required(self._transport.fetch("/tokenize", body), "tokens", list, int)


def _read_event(event: Json, request: Request) -> Iterator[Chunk]:
    text = required(event, "content", str)
    entries = objects(event, "completion_probabilities") if request.odds else []
    odds = _llama.read_odds(entries[0]) if len(entries) == 1 else ()
    if not optional(event, "stop", bool):
        yield Chunk(text, odds=odds)
        return
    cut = optional(event, "stop_type", str) == "limit" or optional(event, "stopped_limit", bool)
    if optional(event, "truncated", bool) and not cut:
        detail = "the server dropped part of the prompt to fit its context window."
        raise BackendError("E_CONTEXT_OVERFLOW", detail, hint=_HINTS.overflow)
    if cut:
        text = text.removesuffix("\ufffd")  # The cap fell inside a letter.
    if odds:
        yield Chunk(text, odds=odds)
    timings = optional(event, "timings", dict)
    counts = ("cache_n", "prompt_n", "predicted_n")
    cached, read, written = (optional(timings, name, int) for name in counts)
    usage = Usage(
        prompt_tokens=max(cached + read, optional(event, "tokens_evaluated", int)),
        cached_tokens=cached,
        completion_tokens=written or optional(event, "tokens_predicted", int),
    )
    yield Chunk("" if odds else text, finish="length" if cut else "stop", usage=usage)
