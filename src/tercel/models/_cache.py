"""The models in tercel's cache, a folder each.

    models/NAME-HASH/manifest.json   written last, so a model exists only once it is whole
    models/NAME-HASH/FILE            the model's files, whose sizes and hashes the manifest records
    models/NAME-HASH/work/           downloads and unfinished output; outlives a failure
    models/.locks/NAME-HASH          held by whoever writes or removes the folder

Reading takes no lock and writes nothing, so a full cache may be read-only.
"""

from __future__ import annotations

import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from tercel import _machine
from tercel._machine import format_size
from tercel._runtime import check_cancelled
from tercel._settings import cache_dir
from tercel.errors import ModelLoadError
from tercel.models._progress import announce
from tercel.models._specs import SMALLER

_MANIFEST = "manifest.json"
_MANIFEST_VERSION = 1
_LOCK_POLL_SECONDS = 0.2
_WINDOWS_FILE_IN_USE = 32
# Beside the weights: the interpreter, the encoder and the KV cache.
_WORKING_BYTES = 700_000_000
_FREE_SPACE = "free some space, or set TERCEL_CACHE to a folder on a larger disk."


@dataclass(frozen=True)
class StoredModel:
    """A model in tercel's cache. `converted` says that tercel made it from safetensors."""

    spec: str
    path: Path
    _: KW_ONLY
    size_bytes: int
    converted: bool


class TunedFiles(NamedTuple):
    """What the tuned engine runs, which a conversion to 8 bits puts beside the GGUF file."""

    weights: Path
    settings: Path
    tokenizer: Path

    @classmethod
    def within(cls, folder: Path) -> TunedFiles:
        return cls(folder / "int8.v2.bin", folder / "int8.v1.json", folder / "tokenizer.json")

    @classmethod
    def beside(cls, gguf: Path) -> TunedFiles | None:
        manifest, files = Entry(gguf.parent).read(), cls.within(gguf.parent)
        names = {path.name for path in (gguf, *files)}
        return files if manifest and names <= manifest.files.keys() else None


@dataclass(frozen=True)
class Manifest:
    """`files` maps names to sizes; the first is the one to load."""

    spec: str
    files: dict[str, int]
    source: str
    quant: str | None = None
    converted: bool = False
    sha256: dict[str, str] = field(default_factory=dict)
    version: int = _MANIFEST_VERSION

    @property
    def main(self) -> str:
        return next(iter(self.files))


@dataclass(frozen=True)
class Entry:
    """The place of one model, whether or not it is there."""

    folder: Path

    @classmethod
    def at(cls, key: str) -> Entry:
        label = re.sub(r"[^\w.]+", "-", re.split(r"[/\\]", key)[-1], flags=re.ASCII)
        digest = hashlib.sha256(os.fsencode(key)).hexdigest()
        return cls(cache_dir() / "models" / f"{label.strip('.-')[:60]}-{digest[:12]}")

    @property
    def work(self) -> Path:
        return self.folder / "work"

    def read(self) -> Manifest | None:
        """Return the manifest, if every file it names is whole."""
        with suppress(OSError, ValueError, TypeError, AttributeError):
            manifest = Manifest(**json.loads((self.folder / _MANIFEST).read_bytes()))
            sizes = {name: (self.folder / name).stat().st_size for name in manifest.files}
            if manifest.version == _MANIFEST_VERSION and sizes and sizes == manifest.files:
                return manifest
        return None

    def model(self) -> StoredModel | None:
        if (found := self.read()) is None:
            return None
        path, size_bytes = self.folder / found.main, sum(found.files.values())
        return StoredModel(found.spec, path, size_bytes=size_bytes, converted=found.converted)

    def ensure(
        self, spec: str, find: Callable[[Entry], Manifest | None], make: Callable[[], Manifest]
    ) -> Path:
        """The file to load. If `find` gives none, `make` is run, by one process at a time."""
        if (found := find(self)) is None:
            with self._locked(spec):
                if (self.folder / _MANIFEST).exists() and not self.read():
                    announce(f"The cached copy of {spec} is damaged; getting it again")
                found = find(self) or make()
        return self.folder / found.main

    @contextmanager
    def _locked(self, spec: str) -> Iterator[None]:
        """Keep other writers out, and explain any failure of the disk."""
        from filelock import FileLock, Timeout

        try:
            lock = FileLock(self.folder.parent / ".locks" / self.folder.name)
            for attempt in count():
                with suppress(Timeout), lock.acquire(timeout=_LOCK_POLL_SECONDS):
                    yield
                    return
                check_cancelled()
                if not attempt:
                    announce(f"Waiting for another process that is fetching {spec}")
        except OSError as error:
            raise _explain(error, spec) from error

    def commit(self, spec: str, files: Mapping[str, Path], **origin: Any) -> Manifest:
        """Make `files` the model and discard `work`. Files from outside `work` stay in place."""
        self.work.mkdir(parents=True, exist_ok=True)
        staged = {name: self._stage(path) for name, path in files.items()}
        sizes = {name: path.stat().st_size for name, path in staged.items()}
        hashes = {name: file_sha256(path) for name, path in staged.items()}
        manifest = Manifest(spec, sizes, sha256=hashes, **origin)
        (self.work / _MANIFEST).write_text(json.dumps(asdict(manifest), indent=2), "utf-8")
        staged[_MANIFEST] = self._stage(self.work / _MANIFEST)
        for old in self.folder.iterdir():
            if old != self.work:
                old.unlink()
        for name, path in staged.items():
            path.replace(self.folder / name)
        shutil.rmtree(self.work, ignore_errors=True)
        return manifest

    def remove(self, spec: str) -> StoredModel | None:
        """Delete the model, or whatever an unfinished fetch left of it."""
        if not self.folder.is_dir():
            return None
        with self._locked(spec):
            size_bytes = sum(p.stat().st_size for p in self.folder.rglob("*") if p.is_file())
            leftovers = StoredModel(spec, self.folder, size_bytes=size_bytes, converted=False)
            removed = self.model() or leftovers
            with suppress(FileNotFoundError):  # Another process was first.
                shutil.rmtree(self.folder)
            return removed

    def _stage(self, path: Path) -> Path:
        if path.parent == self.work:
            with path.open("ab") as file:
                os.fsync(file.fileno())
            return path
        staged = self.work / f"borrowed-{path.name}"
        staged.unlink(missing_ok=True)
        try:
            staged.hardlink_to(path.resolve())
        except OSError:
            require_space(self.work, path.stat().st_size)
            shutil.copyfile(path, staged)
        return staged


def list_models() -> list[StoredModel]:
    """List the whole models in tercel's cache, encoders included."""
    models = (Entry(path.parent).model() for path in cache_dir().glob(f"models/*/{_MANIFEST}"))
    return sorted(filter(None, models), key=lambda model: model.spec.lower())


def verify_model(path: Path) -> None:
    """If `path` is a file of a cached model, read all of that model, and raise if it has changed.

    This takes about a second a gigabyte, so a model that loads is taken on its files' sizes.
    """
    if not (manifest := Entry(path.parent).read()):
        return
    for name, digest in manifest.sha256.items():
        try:
            fault = None if file_sha256(path.with_name(name)) == digest else "is damaged"
        except OSError as error:
            fault = f"cannot be read ({error.strerror})"
        if fault:
            hint = f'run "tercel models rm {manifest.spec}" to have it fetched again.'
            message = f"{name} in the cached copy of {manifest.spec} {fault}."
            raise ModelLoadError(message, hint=hint)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_space(folder: Path, size_bytes: int) -> None:
    """Create `folder`, and fail now if `size_bytes` more will not fit in it."""
    folder.mkdir(parents=True, exist_ok=True)
    if (free_bytes := shutil.disk_usage(folder).free) < size_bytes:
        raise ModelLoadError(
            f"the disk that holds {cache_dir()} is too full: {format_size(size_bytes)} "
            f"is needed and {format_size(free_bytes)} is free.",
            hint=f"{_FREE_SPACE} {SMALLER}",
        )


def require_memory(model: str, weights_bytes: int) -> None:
    """Before a download: refuse a model that can never fit, and warn of one that does not now."""
    needed = weights_bytes + _WORKING_BYTES
    need = f"{model} needs about {format_size(needed)} of memory"
    if (total := _machine.total_memory_bytes() or needed) < needed:
        hint = f"use a smaller model or a server. {SMALLER}"
        raise ModelLoadError(f"{need}, and this machine has {format_size(total)}.", hint=hint)
    if (free := _machine.available_memory_bytes() or needed) < needed:
        announce(f"{need}, and only {format_size(free)} is free. {SMALLER}")


def _explain(error: OSError, spec: str) -> ModelLoadError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        message = f"the disk that holds {cache_dir()} filled up while storing {spec}."
        return ModelLoadError(message, hint=_FREE_SPACE)
    if getattr(error, "winerror", None) == _WINDOWS_FILE_IN_USE:
        message = f"another program has the cached copy of {spec} open."
        return ModelLoadError(message, hint="stop that program, and try again.")
    message = f"cannot write to the cache at {cache_dir()} for {spec}: {error}."
    return ModelLoadError(message, hint="set TERCEL_CACHE to a folder that you can write to.")
