"""Choosing an engine for a model, loading it, and saying why it did not load.

llama.cpp gives one reason for every failure, aborts the process if it cannot start a thread, and
is killed without a word if it fills the memory. So the memory is asked about first, and the cause
of a failure is looked for afterwards.
"""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tercel._runtime import holding, settle
from tercel.backends._engine import Engine, EngineSettings
from tercel.backends._llama_engine import LlamaEngine, is_on_cpu, run_aside
from tercel.errors import ModelLoadError
from tercel.models._cache import TunedFiles, verify_model
from tercel.models._machine import (
    available_memory_bytes,
    can_allocate,
    has_avx2,
    is_out_of_memory,
)
from tercel.models._native import check_not_exiting, native_lock, note_engine_loading
from tercel.models._progress import format_size

logger = logging.getLogger("tercel")

TUNED, LLAMA = ENGINES = ("openvino", "llama.cpp")

# The engine's buffers. Its threads' heaps take more addresses than that, but little memory.
_OVERHEAD_BYTES = 256 << 20
_HEAPS_BYTES = 128 << 20
# What must be left once it has loaded, for the threads that the first request starts.
_HEADROOM_BYTES = 96 << 20
# The state of this many tokens is about the size of a small model, and seldom over a gigabyte.
_USUAL_CONTEXT_TOKENS = 4096
_MAX_USUAL_STATE_BYTES = 1 << 30
_USE_LESS = "free some memory, lower TERCEL_CONTEXT, or use a smaller model or a server."


class EngineChoice(NamedTuple):
    name: str
    reason: str


def choose_engine(path: Path, settings: EngineSettings) -> EngineChoice:
    """The engine for the GGUF file at `path`. Nothing is loaded."""
    has_files = TunedFiles.beside(path) is not None
    lack = "only a model that tercel converted to 8 bits on an x86-64 CPU has OpenVINO's files"
    if settings.engine == TUNED and not has_files:
        raise ModelLoadError(f"{path.name} cannot run on OpenVINO: {lack}.")
    if settings.engine:
        return EngineChoice(settings.engine, "it was asked for")
    if not has_files:
        return EngineChoice(LLAMA, lack)
    _require_room(path)
    if not has_avx2():
        return EngineChoice(LLAMA, "this CPU has no AVX2")
    with suppress(ImportError):
        if not is_on_cpu(settings):
            return EngineChoice(LLAMA, "it can use this machine's GPU")
    return EngineChoice(TUNED, "its 8-bit dot products are the faster on this CPU")


_engines: weakref.WeakValueDictionary[tuple[Path, EngineSettings], Engine] = (
    weakref.WeakValueDictionary()
)
_starting = native_lock()


def shared_engine(path: Path, settings: EngineSettings) -> Engine:
    """The engine for this file and these settings. It unloads when its last user lets go."""
    key = (path.resolve(), settings)
    if (known := _engines.get(key)) is not None:
        return known
    _require_room(path)
    loaded: list[Engine] = []  # Not the future's result, which the thread would keep a while.

    def load() -> None:
        with holding(_starting):
            if (engine := _engines.get(key)) is None:
                check_not_exiting()
                note_engine_loading()
                logger.info("Loading the model")
                _engines[key] = engine = _start(*key)
            loaded.append(engine)

    # Ctrl-C goes to the main thread, where it would free an engine that is half started.
    work = run_aside(load)
    settle(work)
    work.result()
    return loaded.pop()


def _start(path: Path, settings: EngineSettings) -> Engine:
    is_tuned = choose_engine(path, settings).name == TUNED
    with _explained(path, settings, "openvino" if is_tuned else "xllamacpp"):
        if not is_tuned:
            return LlamaEngine(path, settings)
        from tercel.backends._tuned_engine import TunedEngine

        return TunedEngine(TunedFiles.within(path.parent), settings)


def _require_room(path: Path) -> None:
    """Raise if there is no room even to import an engine, which would abort for lack of it."""
    if not can_allocate(_OVERHEAD_BYTES):
        raise _too_large(path)


@contextmanager
def _explained(path: Path, settings: EngineSettings, package: str) -> Iterator[None]:
    """Enclose an engine's start. Any failure becomes a `ModelLoadError` that names its cause."""
    is_tight = False
    try:
        on_cpu = package == "openvino" or is_on_cpu(settings)
        is_tight = _check_memory(path, settings.context, on_cpu)
        yield
        if not can_allocate(_HEADROOM_BYTES):
            raise MemoryError
    except Exception as error:
        if is_out_of_memory(error):
            raise _too_large(path) from error
        if isinstance(error, ImportError):
            raise ModelLoadError(
                f"the engine cannot be imported: {error}",
                hint=f"reinstall {package}, or use a server such as Ollama.",
            ) from error
        verify_model(path)
        if isinstance(error, ArithmeticError):
            raise ModelLoadError(f"{error}.", hint=f"set TERCEL_ENGINE={LLAMA}.") from error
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
    if not can_allocate(least_bytes + _HEAPS_BYTES):
        raise MemoryError
    state_bytes = min(weights_bytes, _MAX_USUAL_STATE_BYTES) * context_tokens
    likely_bytes = least_bytes + state_bytes // _USUAL_CONTEXT_TOKENS
    is_available = likely_bytes <= (available_memory_bytes() or likely_bytes)
    if is_available and can_allocate(likely_bytes + 2 * _HEAPS_BYTES):
        return False
    message = "memory is short for %s, which may need about %s. If the system ends this process, %s"
    logger.warning(message, path.name, format_size(likely_bytes), _USE_LESS)
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # Or an abort buries that under a stack dump.
    return True


def _too_large(path: Path) -> ModelLoadError:
    return ModelLoadError(f"there is too little memory to run {path.name}.", hint=_USE_LESS)
