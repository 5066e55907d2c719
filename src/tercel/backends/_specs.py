"""From a model's spec to its backend."""

from __future__ import annotations

import os
import re
import threading
from contextlib import suppress

from tercel._settings import user_path
from tercel.backends._base import Backend
from tercel.backends._embedded import EmbeddedBackend
from tercel.backends._replay import ReplayBackend
from tercel.errors import TercelConfigError
from tercel.models import DEFAULT_MODEL

ModelLike = Backend | str | os.PathLike[str] | None

_SPECS = (
    "hf:OWNER/REPO[:QUANT], a model folder, a .gguf file, ollama:NAME, llamacpp:URL, "
    "openai:NAME@URL or replay:FILE"
)
_SERVER_SCHEMES = ("ollama", "llamacpp", "openai")
# What a server's backend reads when it is made. With other values, a spec is another backend.
_SERVER_SETTINGS = re.compile(r"OLLAMA_|OPENAI_|TERCEL_(BACKEND|CONTEXT|MAX_OUTPUT|OPENAI)")
# A name may hold an "@" (`qwen@q4_k_m`, `qwen@sha256:…`), and so may an address with a user.
_NAME_AT_ADDRESS = (
    r"(.*?)@(\w+://.*)",
    r"(.*?)@(?!sha256:)([^@:]*:.*@.*)",  # No scheme, and `user:password@`.
    r"(.*)@(?!sha256)(localhost.*|.*[.:].*)",
)

_shared: dict[object, Backend] = {}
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
        message = f"model must be a spec or a Backend, not {type(model).__name__}."
        raise TercelConfigError(message, hint=f"use {_SPECS}.")
    spec = os.fspath(model).strip()
    scheme, _, rest = spec.partition(":")
    if scheme == "replay":
        return ReplayBackend(rest)
    on_server = scheme in _SERVER_SCHEMES and scheme != spec
    if not on_server and scheme != "hf":
        spec = _local_model(spec)
    settings = (pair for pair in os.environ.items() if _SERVER_SETTINGS.match(pair[0]))
    key = (spec, frozenset(settings if on_server else ()))
    with _shared_lock:
        if key not in _shared:
            _shared[key] = _server_backend(scheme, rest) if on_server else EmbeddedBackend(spec)
        return _shared[key]


def _server_backend(scheme: str, rest: str) -> Backend:
    from tercel.backends._llama_server import LlamaCppBackend
    from tercel.backends._ollama import OllamaBackend
    from tercel.backends._openai import OpenAIBackend

    if scheme == "llamacpp":
        return LlamaCppBackend(rest)
    match = next(filter(None, (re.fullmatch(form, rest) for form in _NAME_AT_ADDRESS)), None)
    name, address = match.groups() if match else (rest, None)
    if not name or "://" in name:
        raise TercelConfigError("the spec names no model.", hint=f"write {scheme}:NAME@URL.")
    return OllamaBackend(name, address) if scheme == "ollama" else OpenAIBackend(name, address)


def _local_model(spec: str) -> str:
    with suppress(OSError):
        if spec and (path := user_path(spec).absolute()).exists():
            return str(path)
    shown = re.sub(r":.*@.*", ":…", spec)  # With a misspelt scheme, it may hold a password.
    raise TercelConfigError(f"there is no model at {shown!r}.", hint=f"use {_SPECS}.")
