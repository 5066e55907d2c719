"""`tercel doctor`: what this machine offers, and what to fix. It downloads and loads nothing."""

from __future__ import annotations

import os
import platform
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import shorten
from typing import Annotated, Literal

import typer

from tercel._machine import available_memory_bytes, format_size, usable_cpus
from tercel._settings import cache_dir, env_count
from tercel.backends import (
    EmbeddedBackend,
    OllamaBackend,
    OpenAIBackend,
    ServerBackend,
    choose_engine,
    open_backend,
)
from tercel.cli._command import JsonFlag
from tercel.cli._options import ModelSpec
from tercel.cli._terminal import Terminal
from tercel.errors import TercelError
from tercel.models import (
    ENCODER_PREFIX,
    HUB_PREFIX,
    SMALLER,
    cached_model,
    check_file,
    default_encoder,
    encoder_spec,
    list_models,
    verify_model,
)

_STYLES = {"ok": "green", "warning": "yellow", "error": "red"}
_CPU_INFO = Path("/proc/cpuinfo")
_VECTOR_FLAGS = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "asimd", "asimddp", "i8mm")
_LOW_MEMORY_BYTES = 4_000_000_000
# Converting the default model needs this much until its download is deleted.
_LOW_DISK_BYTES = 12_600_000_000
_PULL = 'run "tercel models pull {}" to get it now; otherwise the first request does.'


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Literal["ok", "warning", "error"]
    message: str
    hints: list[str] = field(default_factory=list)
    code: str | None = None


def doctor(
    terminal: Terminal,
    model: ModelSpec = None,
    timeout: Annotated[
        float, typer.Option(min=0.01, metavar="SECONDS", help="How long a server has to answer.")
    ] = 5.0,
    as_json: JsonFlag = False,
) -> None:
    """Check the CPU, the model cache and each configured server.

    The servers are those of the model, OLLAMA_HOST and OPENAI_BASE_URL. No prompt is sent.
    """
    findings = []
    for finding in _examine(model, timeout):
        findings.append(finding)
        if not as_json:
            terminal.write(f"{finding.status:<8}", _STYLES[finding.status])
            terminal.write(f"{finding.subject}: {finding.message}\n")
            for hint in finding.hints:
                terminal.print(f"{'':<8}hint: {hint}")
    failed = any(finding.status == "error" for finding in findings)
    if as_json:
        terminal.print_json({"status": "error" if failed else "ok", "checks": findings})
    if failed:
        raise typer.Exit(1)


def _examine(model: str | None, timeout_seconds: float) -> Iterator[Finding]:
    checks: dict[str, Callable[[], Finding | None]] = {
        "cpu": _cpu,
        "cache": _cache,
        "encoder": lambda: _stored("encoder", encoder_spec(default_encoder().name)),
        "model": lambda: _model(model, timeout_seconds),
        "engine": lambda: _engine(model),
    }
    for subject, check in checks.items():
        try:
            if finding := check():
                yield finding
        except TercelError as error:
            yield _failure(subject, "error", error)
    for variable, kind in (("OLLAMA_HOST", OllamaBackend), ("OPENAI_BASE_URL", OpenAIBackend)):
        if os.environ.get(variable, "").strip():
            yield _other_server(variable, kind, timeout_seconds)


def _cpu() -> Finding:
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
            hints.append(f"memory is short for the default model. {SMALLER}")
    return _finding("cpu", ", ".join(facts), hints)


def _cache() -> Finding:
    folder = cache_dir()
    elsewhere = "set TERCEL_CACHE to a folder that you can write to."
    # On Windows even the root may be missing: a drive that is not connected.
    existing = next((p for p in (folder, *folder.parents) if os.access(p, os.F_OK)), folder)
    if not existing.is_dir():
        return Finding("cache", "error", f"{existing} is not a folder", [elsewhere])
    models, free_bytes = list_models(), shutil.disk_usage(existing).free
    hints = []
    if not os.access(existing, os.W_OK):
        hints.append(f"it is read-only; to add models, {elsewhere}")
    elif free_bytes < _LOW_DISK_BYTES:
        hints.append('a new model may not fit: see "tercel models rm", or set TERCEL_CACHE.')
    held = f"{len(models)} {'model' if len(models) == 1 else 'models'}"
    size = format_size(sum(model.size_bytes for model in models))
    return _finding("cache", f"{folder} has {held} ({size}), {format_size(free_bytes)} free", hints)


def _model(spec: str | None, timeout_seconds: float) -> Finding:
    backend = open_backend(spec)
    if isinstance(backend, ServerBackend):
        report = backend.check(timeout_seconds)
        return _finding("model", report.summary, list(report.advice))
    if isinstance(backend, EmbeddedBackend):
        return _stored("model", backend.name)
    return Finding("model", "ok", backend.name)


def _engine(spec: str | None) -> Finding | None:
    """Which engine runs a model that is here. That one is not is the model's finding."""
    try:
        backend = open_backend(spec)
    except TercelError:
        return None
    if not isinstance(backend, EmbeddedBackend):
        return None
    if (stored := cached_model(backend.name)) is None and not backend.name.endswith(".gguf"):
        return None
    name, reason = choose_engine(stored.path if stored else Path(backend.name), backend._settings)
    return Finding("engine", "ok", f"{name}, since {reason}")


def _stored(subject: str, spec: str) -> Finding:
    path = Path(spec.removeprefix(ENCODER_PREFIX))
    if not spec.startswith(HUB_PREFIX) and path.exists():
        if path.is_file():
            check_file(path)
        return Finding(subject, "ok", f"{path} is on disk")
    if model := cached_model(spec):
        verify_model(model.path)
        return Finding(subject, "ok", f"{spec} is cached ({format_size(model.size_bytes)})")
    return _finding(subject, f"{spec} is not downloaded yet", [_PULL.format(spec)])


def _other_server(
    variable: str, kind: type[OllamaBackend | OpenAIBackend], timeout_seconds: float
) -> Finding:
    """A server that the environment names. It may be meant for another program, so never fails."""
    try:
        with kind("any", timeout=timeout_seconds) as backend:
            names = ", ".join(backend.models()) or "no models"
            return Finding(variable, "ok", f"{backend.base_url} has {shorten(names, 200)}")
    except TercelError as error:
        return _failure(variable, "warning", error)


def _finding(subject: str, message: str, hints: list[str]) -> Finding:
    return Finding(subject, "warning" if hints else "ok", message, hints)


def _failure(subject: str, status: Literal["warning", "error"], error: TercelError) -> Finding:
    return Finding(subject, status, error.message, [error.hint] if error.hint else [], error.code)
