"""The backend that runs a model inside this process."""

from __future__ import annotations

import os
import threading
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager

from tercel._runtime import holding
from tercel._settings import env_count, require_count
from tercel.backends._base import (
    DEFAULT_MAX_OUTPUT_TOKENS,
    Backend,
    Capabilities,
    Chunk,
    Request,
)
from tercel.backends._control import pieces
from tercel.backends._engine import Engine, EngineSettings
from tercel.backends._llama import own_template_profile, render_prompt
from tercel.backends._loading import ENGINES, shared_engine
from tercel.errors import TercelConfigError
from tercel.messages import Message
from tercel.models import DEFAULT_MODEL, Profile, fetch_model
from tercel.models._native import check_not_forked

_DEFAULT_CONTEXT_TOKENS = 5120
_DEFAULT_PREFIX_CACHE_MB = 1024


class EmbeddedBackend(Backend):
    """A model on an engine in this process, fetched and loaded on first use.

    Args:
        model: `hf:OWNER/REPO[:QUANT]`, a model folder or a GGUF file.
        engine: `openvino` or `llama.cpp`; `TERCEL_ENGINE`, or else the faster one here.
        threads: CPU threads; `TERCEL_THREADS`, or else one for each physical core.
        context: the context window in tokens; `TERCEL_CONTEXT`, or else 5120.
        gpu_layers: layers to put on a GPU; `TERCEL_GPU_LAYERS`, or else as many as fit.
        profile: the model's profile, where its name does not give it away.
        max_output_tokens: the longest reply; `TERCEL_MAX_OUTPUT_TOKENS`, or else 512.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        engine: str | None = None,
        threads: int | None = None,
        context: int | None = None,
        gpu_layers: int | None = None,
        profile: Profile | None = None,
        max_output_tokens: int | None = None,
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise TercelConfigError(f"model must be a spec or a path, not {type(model).__name__}.")
        self._model = os.fspath(model)
        self._profile = profile
        longest = _setting("max_output_tokens", max_output_tokens, 1)
        self.max_output_tokens = longest or DEFAULT_MAX_OUTPUT_TOKENS
        engine = engine or os.environ.get("TERCEL_ENGINE", "").strip() or None
        if engine not in (None, *ENGINES):
            raise TercelConfigError(f"engine must be {' or '.join(ENGINES)}, not {engine!r}.")
        cache_mb = env_count("TERCEL_PREFIX_CACHE_MB", 0)
        self._settings = EngineSettings(
            engine=engine,
            threads=_setting("threads", threads, 1),
            context=_setting("context", context, 64) or _DEFAULT_CONTEXT_TOKENS,
            gpu_layers=_setting("gpu_layers", gpu_layers, 0),
            prefix_cache_bytes=(_DEFAULT_PREFIX_CACHE_MB if cache_mb is None else cache_mb) << 20,
        )
        self._engine: Engine | None = None
        self._loading = threading.Lock()

    @property
    def name(self) -> str:
        return self._model

    @property
    def context_tokens(self) -> int:
        return self._settings.context

    @property
    def capabilities(self) -> Capabilities:
        """What both engines can do, and once the model has loaded, what its engine adds."""
        return (self._engine or Engine).capabilities

    @property
    def profile(self) -> Profile:
        # Not a cached_property: on Python 3.11 that holds one lock for all backends, and this
        # may be a download.
        if self._profile is None:
            self._profile = own_template_profile(self._model, fetch_model(self._model).name)
        return self._profile

    def render(self, messages: Sequence[Message]) -> str:
        engine = self._load()
        return render_prompt(messages, self.profile, engine.properties, engine.adds_bos)

    def count_tokens(self, text: str) -> int:
        engine = self._load()
        return len(engine.tokenize(pieces(text))) - engine.adds_bos

    def session(self) -> AbstractContextManager[object]:
        return holding(self._load().lock)

    def generate(self, request: Request) -> Generator[Chunk, None, None]:
        engine = self._load()
        prompt = self.render(request.messages) if request.prompt is None else request.prompt
        yield from engine.generate(prompt, request)

    def close(self) -> None:
        self._engine = None

    def _load(self) -> Engine:
        check_not_forked()
        with holding(self._loading):
            if self._engine is None:
                self._engine = shared_engine(fetch_model(self._model), self._settings)
            return self._engine


def _setting(name: str, value: int | None, minimum: int) -> int | None:
    if value is None:
        return env_count(f"TERCEL_{name.upper()}", minimum)
    return require_count(name, value, minimum)
