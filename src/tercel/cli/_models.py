"""`tercel models` and `tercel doctor`: the models in the cache, and whether they can run here."""

from __future__ import annotations

import os
import platform
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from textwrap import shorten

import typer

from tercel import backends, models  # The servers are loaded on first use, with the HTTP client.
from tercel._machine import available_memory_bytes, format_size, usable_cpus
from tercel._settings import cache_dir, env_count, user_path
from tercel.backends import Backend, EmbeddedBackend, choose_engine, open_backend
from tercel.cli._app import FAILED, argument, group, option
from tercel.cli._terminal import Terminal
from tercel.errors import TercelConfigError, TercelError

MODEL = option(
    "SPEC",
    "hf:OWNER/REPO[:QUANT], a model folder, a .gguf file, ollama:NAME, llamacpp:URL, "
    "openai:NAME@URL or replay:FILE. By default TERCEL_MODEL, or else the default model.",
    "--model",
    "-m",
)
_WANTED = argument("SPEC...", "hf:OWNER/REPO[:QUANT], a model folder or encoder:OWNER/REPO.", None)
_NOT_STORED = re.compile(r"(ollama|llamacpp|openai|replay):")
_STYLES = {"ok": "green", "warning": "yellow", "error": "red"}
_SERVERS = {"OLLAMA_HOST": "OllamaBackend", "OPENAI_BASE_URL": "OpenAIBackend"}
_CPU_INFO = Path("/proc/cpuinfo")
_VECTOR_FLAGS = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "asimd", "asimddp", "i8mm")
_LOW_MEMORY_BYTES = 4_000_000_000
# Converting the default model needs this much until its download is deleted.
_LOW_DISK_BYTES = 12_600_000_000
_PULL = 'run "tercel models pull {}" to get it now; otherwise the first request does.'

_Finding = tuple[str, list[str]]
"""What was found, and hints, which make it a warning."""


def pull(terminal: Terminal, specs: list[str] | None = _WANTED) -> None:
    """Download models for use offline, and check those that are here.

    Without SPEC it gets what the other commands use: the default model and the encoder.
    """
    if not specs:
        backend = open_backend()
        specs = [backend.name] * isinstance(backend, EmbeddedBackend) + [_encoder()]
    for spec in filter(_NOT_STORED.match, specs):
        hint = 'a server keeps its own models; for Ollama, run "ollama pull NAME".'
        raise TercelConfigError(f"{spec} is not a model that tercel stores.", hint=hint)
    for spec in specs:
        if spec.startswith(models.ENCODER_PREFIX):
            models.SentenceEncoder(spec.removeprefix(models.ENCODER_PREFIX)).encode([])
        else:
            models.fetch_model(spec)
        if model := models.cached_model(spec):
            models.verify_model(model.path)
    terminal.report({"pulled": specs}, "\n".join(f"{spec} is ready." for spec in specs))


def list_stored(terminal: Terminal) -> None:
    """List the models in the cache."""
    stored = models.list_models()
    if terminal.json:
        terminal.print_json({"cache": cache_dir(), "models": stored})
    elif not stored:
        terminal.note(f'There are no models in {cache_dir()}; "tercel models pull" gets them.')
    else:
        rows = [(model.spec, format_size(model.size_bytes)) for model in stored]
        terminal.print_table(("MODEL", "SIZE"), rows)
        terminal.note(f"{format_size(sum(m.size_bytes for m in stored))} in {cache_dir()}")


def remove(
    terminal: Terminal, specs: list[str] = argument("SPEC...", 'A name from "tercel models list".')
) -> None:
    """Delete models from the cache, and from nowhere else."""
    removed = []
    for spec in dict.fromkeys(specs):
        removed.append(model := models.remove_model(spec))
        if not terminal.json:
            terminal.print(f"Removed {model.spec} ({format_size(model.size_bytes)}).")
    if terminal.json:
        terminal.print_json({"removed": removed})


app = group("Download, list and delete models.", {"pull": pull, "list": list_stored, "rm": remove})


def doctor(
    terminal: Terminal,
    model: str | None = MODEL,
    timeout: float = option("SECONDS", "How long a server has to answer.", default=5.0, min=0.01),
) -> None:
    """Check the CPU, the model cache and each configured server.

    The servers are those of the model, OLLAMA_HOST and OPENAI_BASE_URL. No prompt is sent, and
    nothing is downloaded or loaded.
    """
    checks: dict[str, Callable[[], _Finding | None]] = {
        "cpu": _cpu,
        "cache": _cache,
        "encoder": lambda: _stored(_encoder()),
        "model": lambda: _model(model, timeout),
        "engine": lambda: _engine(model),
    }
    named = [name for name in _SERVERS if os.environ.get(name, "").strip()]
    checks |= {name: partial(_server, name, model, timeout) for name in named}
    findings = []
    for subject, check in checks.items():
        try:
            if (found := check()) is None:
                continue
            (message, hints), status, code = found, "warning" if found[1] else "ok", None
        except TercelError as error:
            # A server that the environment names may be meant for another program.
            status = "warning" if subject in _SERVERS else "error"
            message, hints, code = error.message, [error.hint] if error.hint else [], error.code
        findings.append(
            {"subject": subject, "status": status, "message": message, "hints": hints, "code": code}
        )
        if not terminal.json:
            terminal.write(f"{status:<8}", _STYLES[status])
            terminal.write(f"{subject}: {message}\n")
            for hint in hints:
                terminal.print(f"{'':<8}hint: {hint}")
    failed = any(finding["status"] == "error" for finding in findings)
    if terminal.json:
        terminal.print_json({"status": "error" if failed else "ok", "checks": findings})
    raise typer.Exit(FAILED if failed else 0)


def _cpu() -> _Finding:
    name, flags = platform.processor() or platform.machine(), set()
    with suppress(OSError):
        info = _CPU_INFO.read_text(errors="replace")
        fields = dict(re.findall(r"^(model name|flags|Features)\s*: *(.*)$", info, re.MULTILINE))
        name = fields.get("model name", name)
        flags = set((fields.get("flags") or fields.get("Features", "")).split())
    cpus = len(usable_cpus())
    facts = [name, f"{cpus} usable {'CPU' if cpus == 1 else 'CPUs'}"]
    facts += [flag for flag in _VECTOR_FLAGS if flag in flags]
    hints = []
    if "sse2" in flags and "avx2" not in flags:
        hints.append("without AVX2 a model is slow: use a smaller one, or a server.")
    if (threads := env_count("TERCEL_THREADS")) and threads > cpus:
        hints.append(f"lower TERCEL_THREADS to {cpus}: more threads than CPUs are much slower.")
    if memory_bytes := available_memory_bytes():
        facts.append(f"{format_size(memory_bytes)} of memory available")
        if memory_bytes < _LOW_MEMORY_BYTES:
            hints.append(f"memory is short for the default model. {models.SMALLER}")
    return ", ".join(facts), hints


def _cache() -> _Finding:
    folder = cache_dir()
    elsewhere = "set TERCEL_CACHE to a folder that you can write to."
    # On Windows even the root may be missing: a drive that is not connected.
    existing = next((p for p in (folder, *folder.parents) if os.access(p, os.F_OK)), folder)
    if not existing.is_dir():
        raise TercelError(f"{existing} is not a folder", code="E_IO", hint=elsewhere)
    stored, free_bytes = models.list_models(), shutil.disk_usage(existing).free
    hints = []
    if not os.access(existing, os.W_OK):
        hints.append(f"it is read-only; to add models, {elsewhere}")
    elif free_bytes < _LOW_DISK_BYTES:
        hints.append('a new model may not fit: see "tercel models rm", or set TERCEL_CACHE.')
    held = f"{len(stored)} {'model' if len(stored) == 1 else 'models'}"
    size = format_size(sum(model.size_bytes for model in stored))
    return f"{folder} has {held} ({size}), {format_size(free_bytes)} free", hints


def _model(spec: str | None, timeout_seconds: float) -> _Finding:
    backend = open_backend(spec)
    if isinstance(backend, backends.ServerBackend):
        return backend.check(timeout_seconds)
    if isinstance(backend, EmbeddedBackend):
        return _stored(backend.name)
    return backend.name, []


def _opened(spec: str | None) -> Backend | None:
    with suppress(TercelError):  # The check of the model reports it.
        return open_backend(spec)
    return None


def _engine(spec: str | None) -> _Finding | None:
    """Which engine runs the model, if it is on this machine already."""
    if not isinstance(backend := _opened(spec), EmbeddedBackend):
        return None
    if (stored := models.cached_model(backend.name)) is None and not backend.name.endswith(".gguf"):
        return None
    name, reason = choose_engine(stored.path if stored else Path(backend.name), backend._settings)
    return f"{name}, since {reason}", []


def _stored(spec: str) -> _Finding:
    if model := models.cached_model(spec):
        models.verify_model(model.path)
        return f"{spec} is cached ({format_size(model.size_bytes)})", []
    path = user_path(spec.removeprefix(models.ENCODER_PREFIX))
    if not spec.startswith(models.HUB_PREFIX) and path.exists():
        if path.is_file():
            models.check_file(path)
        return f"{path} is on disk", []
    return f"{spec} is not downloaded yet", [_PULL.format(spec)]


def _server(variable: str, spec: str | None, timeout_seconds: float) -> _Finding:
    """List a server's models. Only the server of the model `spec` gets TERCEL_BACKEND_API_KEY."""
    make = partial(getattr(backends, _SERVERS[variable]), "any", timeout=timeout_seconds)
    own_key = os.environ.get("OPENAI_API_KEY", "") if variable == "OPENAI_BASE_URL" else ""
    backend = make(api_key=own_key)
    if backend.base_url == getattr(_opened(spec), "base_url", None):
        backend = make()
    with backend:
        names = ", ".join(backend.models()) or "no models"
        return f"{backend.base_url} has {shorten(names, 200)}", []


def _encoder() -> str:
    return models.encoder_spec(models.default_encoder().name)
