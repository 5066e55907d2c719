"""The backend that runs a model inside this process, and how its engine is chosen and loaded.

llama.cpp gives one reason for every failure, aborts the process if it cannot start a thread, and
is killed without a word if it fills the memory. So the memory is asked about first, and the cause
of a failure is looked for afterwards.
"""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from tercel import _machine
from tercel._runtime import holding, settle
from tercel._settings import require_type
from tercel.backends._base import Backend, Capabilities, Chunk, Request, count_setting
from tercel.backends._control import pieces
from tercel.backends._engine import Engine, EngineSettings
from tercel.backends._llama import own_template_profile, render_prompt
from tercel.backends._llama_engine import LlamaEngine, is_on_cpu, run_aside
from tercel.errors import ModelLoadError, TercelConfigError
from tercel.messages import Message
from tercel.models import DEFAULT_MODEL, Profile, TunedFiles, fetch_model, verify_model

logger = logging.getLogger("tercel")

_TUNED, _LLAMA = "openvino", "llama.cpp"
_DEFAULT_CONTEXT_TOKENS = 5120
_DEFAULT_PREFIX_CACHE_MB = 1024
# The engine's buffers. Its threads' heaps take more addresses than that, but little memory.
_OVERHEAD_BYTES = 256 << 20
_HEAPS_BYTES = 128 << 20
# What must be left once it has loaded, for the threads that the first request starts.
_HEADROOM_BYTES = 96 << 20
# The state of this many tokens is about the size of a small model, and seldom over a gigabyte.
_USUAL_CONTEXT_TOKENS = 4096
_MAX_USUAL_STATE_BYTES = 1 << 30
_USE_LESS = "free some memory, lower TERCEL_CONTEXT, or use a smaller model or a server."

_engines = weakref.WeakValueDictionary[tuple[Path, EngineSettings], Engine]()
_starting = _machine.native_lock()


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
        require_type("model", model, str | os.PathLike, "a spec or a path")
        self._model = os.fspath(model)
        self._profile = profile
        longest = count_setting("max_output_tokens", max_output_tokens)
        self.max_output_tokens = longest or self.max_output_tokens
        engine = engine or os.environ.get("TERCEL_ENGINE", "").strip() or None
        if engine not in (None, _TUNED, _LLAMA):
            raise TercelConfigError(f"engine must be {_TUNED} or {_LLAMA}, not {engine!r}.")
        cache_mb = count_setting("prefix_cache_mb", None, 0)  # From TERCEL_PREFIX_CACHE_MB.
        self._settings = EngineSettings(
            engine=engine,
            threads=count_setting("threads", threads),
            context=count_setting("context", context, 64) or _DEFAULT_CONTEXT_TOKENS,
            gpu_layers=count_setting("gpu_layers", gpu_layers, 0),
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
        _machine.check_not_forked()
        with holding(self._loading):
            if self._engine is None:
                self._engine = _shared_engine(fetch_model(self._model), self._settings)
            return self._engine


def choose_engine(path: Path, settings: EngineSettings) -> tuple[str, str]:
    """The engine for the GGUF file at `path`, and why. Nothing is loaded."""
    has_files = TunedFiles.beside(path) is not None
    lack = "only a model that tercel converted to 8 bits on an x86-64 CPU has OpenVINO's files"
    if settings.engine == _TUNED and not has_files:
        raise ModelLoadError(f"{path.name} cannot run on OpenVINO: {lack}.")
    if settings.engine:
        return settings.engine, "it was asked for"
    if not has_files:
        return _LLAMA, lack
    if not _machine.has_avx2():
        return _LLAMA, "this CPU has no AVX2"
    with suppress(ImportError):
        if not is_on_cpu(settings):
            return _LLAMA, "it can use this machine's GPU"
    return _TUNED, "its 8-bit dot products are the faster on this CPU"


def _shared_engine(path: Path, settings: EngineSettings) -> Engine:
    """The engine for this file and these settings. It unloads when its last user lets go."""
    key = (path.resolve(), settings)
    if (known := _engines.get(key)) is not None:
        return known
    if not _machine.can_allocate(_OVERHEAD_BYTES):  # Even importing an engine would abort.
        raise _too_large(path)
    loaded: list[Engine] = []  # Not the future's result, which the thread would keep a while.

    def load() -> None:
        with holding(_starting):
            if (engine := _engines.get(key)) is None:
                _machine.check_not_exiting()
                _machine.engine_processes.add(os.getpid())
                logger.info("Loading the model")
                _engines[key] = engine = _start(*key)
            loaded.append(engine)

    # Ctrl-C goes to the main thread, where it would free an engine that is half started.
    work = run_aside(load)
    settle(work)
    work.result()
    return loaded.pop()


def _start(path: Path, settings: EngineSettings) -> Engine:
    """Any failure becomes a `ModelLoadError` that names its cause."""
    is_tuned, is_tight = choose_engine(path, settings)[0] == _TUNED, False
    package = "openvino" if is_tuned else "xllamacpp"
    try:
        is_tight = _check_memory(path, settings.context, is_tuned or is_on_cpu(settings))
        if is_tuned:
            from tercel.backends._tuned_engine import TunedEngine

            engine: Engine = TunedEngine(TunedFiles.within(path.parent), settings)
        else:
            engine = LlamaEngine(path, settings)
        if _machine.can_allocate(_HEADROOM_BYTES):
            return engine
        del engine  # Or the traceback would keep it loaded.
        raise MemoryError
    except Exception as error:
        if _machine.is_out_of_memory(error):
            raise _too_large(path) from error
        if isinstance(error, ImportError):
            hint = f"reinstall {package}, or use a server such as Ollama."
            raise ModelLoadError(f"the engine cannot be imported: {error}", hint=hint) from error
        verify_model(path)
        if isinstance(error, ArithmeticError):
            raise ModelLoadError(f"{error}.", hint=f"set TERCEL_ENGINE={_LLAMA}.") from error
        if is_tight:
            raise _too_large(path) from error
        raise ModelLoadError(
            f"the engine could not load {path}: the file is cut short or damaged, or of a kind "
            "that this engine does not know.",
            hint=f"get the file again, or upgrade {package}. TERCEL_DEBUG=1 shows its log.",
        ) from error


def _check_memory(path: Path, context_tokens: int, on_cpu: bool) -> bool:
    """Raise if the model cannot fit. If by an estimate it might not, warn and say so."""
    weights_bytes = path.stat().st_size if on_cpu else 0
    least_bytes = weights_bytes + _OVERHEAD_BYTES
    if not _machine.can_allocate(least_bytes + _HEAPS_BYTES):
        raise MemoryError
    state_bytes = min(weights_bytes, _MAX_USUAL_STATE_BYTES) * context_tokens
    likely_bytes = least_bytes + state_bytes // _USUAL_CONTEXT_TOKENS
    is_available = likely_bytes <= (_machine.available_memory_bytes() or likely_bytes)
    if is_available and _machine.can_allocate(likely_bytes + 2 * _HEAPS_BYTES):
        return False
    message = "memory is short for %s, which may need about %s. If the system ends this process, %s"
    logger.warning(message, path.name, _machine.format_size(likely_bytes), _USE_LESS)
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # Or an abort buries that under a stack dump.
    return True


def _too_large(path: Path) -> ModelLoadError:
    return ModelLoadError(f"there is too little memory to run {path.name}.", hint=_USE_LESS)
