"""Loading a model, and saying why it did not load.

The engine gives one reason for every failure, aborts the process if it cannot start a thread, and
is killed without a word if it fills the memory. So the memory is asked about first, and the cause
of a failure is looked for afterwards.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tercel.errors import ModelLoadError
from tercel.models._cache import verify_model
from tercel.models._machine import available_memory_bytes, can_allocate, is_out_of_memory
from tercel.models._progress import format_size

logger = logging.getLogger("tercel")

# The engine's buffers. Its threads' heaps take more addresses than that, but little memory.
_OVERHEAD_BYTES = 256 << 20
_HEAPS_BYTES = 128 << 20
# What must be left once it has loaded, for the threads that the first request starts.
_HEADROOM_BYTES = 96 << 20
# The state of this many tokens is about the size of a small model, and seldom over a gigabyte.
_USUAL_CONTEXT_TOKENS = 4096
_MAX_USUAL_STATE_BYTES = 1 << 30
_USE_LESS = "free some memory, lower TERCEL_CONTEXT, or use a smaller model or a server."


def require_room(path: Path) -> None:
    """Raise if there is no room even to import the engine, which would abort for lack of it."""
    if not can_allocate(_OVERHEAD_BYTES):
        raise _too_large(path)


@contextmanager
def loading(path: Path, context_tokens: int, *, on_cpu: Callable[[], bool]) -> Iterator[None]:
    """Enclose the engine's start. Any failure becomes a `ModelLoadError` that names its cause.

    `on_cpu` says whether the weights go to this machine's memory. It may import the engine.
    """
    is_tight = False
    try:
        is_tight = _check_memory(path, context_tokens, on_cpu())
        yield
        if not can_allocate(_HEADROOM_BYTES):
            raise MemoryError
    except Exception as error:
        if is_out_of_memory(error):
            raise _too_large(path) from error
        if isinstance(error, ImportError):
            raise ModelLoadError(
                f"the engine cannot be imported: {error}",
                hint="reinstall xllamacpp, or use a server such as Ollama.",
            ) from error
        verify_model(path)
        if is_tight:
            raise _too_large(path) from error
        raise ModelLoadError(
            f"the engine could not load {path}: the file is cut short or damaged, or of a kind "
            "that this engine does not know.",
            hint="get the file again, or upgrade xllamacpp. TERCEL_DEBUG=1 shows the engine's log.",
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
