"""From a model's spec to its backend."""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from pathlib import Path

from tercel.backends._base import Backend
from tercel.backends._embedded import EmbeddedBackend
from tercel.backends._replay import ReplayBackend
from tercel.errors import TercelConfigError
from tercel.models import DEFAULT_MODEL

ModelLike = Backend | str | os.PathLike[str] | None

_SPECS = "hf:OWNER/REPO[:QUANT], a model folder, a .gguf file or replay:FILE"

_shared: dict[str, Backend] = {}
_shared_lock = threading.Lock()


def open_backend(model: ModelLike = None) -> Backend:
    """Return the backend for a spec; `None` means `TERCEL_MODEL`, and then the default model.

    Nothing is fetched, loaded or contacted yet. Everyone who names one model gets one backend.
    """
    if isinstance(model, Backend):
        return model
    if model is None:
        model = os.environ.get("TERCEL_MODEL", "").strip() or DEFAULT_MODEL
    if not isinstance(model, str | os.PathLike):
        raise TercelConfigError(
            f"model must be a spec or a Backend, not {type(model).__name__}.", hint=f"use {_SPECS}."
        )
    spec = os.fspath(model).strip()
    scheme, _, rest = spec.partition(":")
    if scheme == "replay":
        return ReplayBackend(rest)
    if scheme != "hf":
        spec = _local_model(spec)
    with _shared_lock:
        if spec not in _shared:
            _shared[spec] = EmbeddedBackend(spec)
        return _shared[spec]


def _local_model(spec: str) -> str:
    with suppress(OSError, RuntimeError):
        if spec and (path := Path(spec).expanduser().absolute()).exists():
            return str(path)
    raise TercelConfigError(f"there is no model at {spec!r}.", hint=f"use {_SPECS}.")
