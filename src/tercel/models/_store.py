"""From a model's spec to a GGUF file on disk.

A model that is already there costs a few `stat` calls: the hub client and the converter are
imported only when they have work to do.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from tercel.errors import ModelLoadError, TercelConfigError
from tercel.models._cache import DEFAULT_QUANT, Entry, Manifest, StoredModel, list_models
from tercel.models._gguf_files import check_file, choose_build, find_builds, is_gguf
from tercel.models._specs import ENCODER_PREFIX, HUB_PREFIX, REPO, HubSpec, encoder_spec

_CHECKPOINT_SUFFIXES = (".safetensors", ".json", ".jinja")
_SPEC_FORMS = "give hf:OWNER/REPO[:QUANT], a model's folder, or a .gguf file."


def fetch_model(spec: str | os.PathLike[str]) -> Path:
    """Return the GGUF file for `spec`, downloading or converting it the first time.

    `spec` is `hf:OWNER/REPO[:QUANT]`, a model's folder, or a GGUF file. For a split model the
    result is the first part. Progress goes to stderr; any failure is a `ModelLoadError`.
    """
    text = _spec_text(spec)
    if text.startswith(HUB_PREFIX):
        return _fetch_from_hub(HubSpec.parse(text))
    with _reading(text):
        path = Path(text).expanduser().absolute()
        if path.is_dir():
            return _fetch_from_folder(path.resolve())
        if path.is_file():
            return check_file(path)
    looks_like_repo = REPO.fullmatch(text.partition(":")[0]) and path.suffix.lower() != ".gguf"
    raise ModelLoadError(
        f"there is no model at {text}.",
        hint=f'for one on the hub, write "{HUB_PREFIX}{text}".' if looks_like_repo else _SPEC_FORMS,
    )


def remove_model(spec: str | os.PathLike[str]) -> StoredModel:
    """Delete a model, or its unfinished download, from tercel's cache and from nowhere else."""
    text = _spec_text(spec)
    if removed := _entry_for(text).remove(text):
        return removed
    stored = ", ".join(model.spec for model in list_models())
    raise ModelLoadError(
        f"{text} is not in tercel's cache.",
        hint=f"the cache holds {stored}." if stored else "the cache holds no models.",
    )


def cached_model(spec: str) -> StoredModel | None:
    """The model in tercel's cache that `spec` names, if it is there."""
    entry = _entry_for(spec)
    return entry.describe(manifest) if (manifest := entry.read()) else None


def _entry_for(text: str) -> Entry:
    if text.startswith(HUB_PREFIX):
        spec = HubSpec.parse(text)
        found = _find(spec)
        return found[0] if found else _entry(spec)
    if text.startswith(ENCODER_PREFIX):
        return Entry.at(encoder_spec(text).lower())
    with _reading(text):
        return Entry.at(str(Path(text).expanduser().resolve()))


def _spec_text(spec: object) -> str:
    text = os.fspath(spec) if isinstance(spec, os.PathLike) else spec
    if not isinstance(text, str) or not text.strip():
        raise TercelConfigError(f"{spec!r} does not name a model.", hint=_SPEC_FORMS)
    return text


@contextmanager
def _reading(spec: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        raise ModelLoadError(
            f"cannot read the model at {spec}: {error}.", hint="check the path and its permissions."
        ) from error


def _fetch_from_hub(spec: HubSpec) -> Path:
    def make() -> tuple[Entry, Manifest]:
        from tercel.models._pull import pull

        return _entry(spec), pull(spec, _entry(spec))

    entry, manifest = _entry(spec).ensure(str(spec), lambda: _find(spec), make)
    return entry.describe(manifest).path


def _entry(spec: HubSpec) -> Entry:
    return Entry.at(str(spec).lower())  # The hub ignores case.


def _find(spec: HubSpec) -> tuple[Entry, Manifest] | None:
    """Look for `spec`, and for the same build stored with or without its QUANT."""
    if manifest := _read(entry := _entry(spec)):
        return entry, manifest
    entry = _entry(replace(spec, quant=None if spec.quant else DEFAULT_QUANT))
    if (manifest := _read(entry)) and spec.quant in (None, manifest.quant):
        return entry, manifest
    return None


def _read(entry: Entry) -> Manifest | None:
    with suppress(OSError):
        if (manifest := entry.read()) and is_gguf(entry.describe(manifest).path):
            return manifest
    return None


def _fetch_from_folder(folder: Path) -> Path:
    files = {path.name: path for path in sorted(folder.iterdir()) if path.is_file()}
    if build := choose_build(find_builds(files), None):
        return check_file(files[build.paths[0]])
    if not any(name.endswith(".safetensors") for name in files):
        raise ModelLoadError(
            f"{folder} holds neither a whole GGUF model nor safetensors.", hint=_SPEC_FORMS
        )

    spec, source = str(folder), _fingerprint(files)
    entry = Entry.at(spec)

    def current() -> Manifest | None:
        manifest = _read(entry)
        return manifest if manifest and manifest.source == source else None

    def make() -> Manifest:
        from tercel.models._checkpoint import Checkpoint
        from tercel.models._pull import store_converted

        checkpoint = Checkpoint(spec, files, files.__getitem__)
        return store_converted(checkpoint, entry, spec, _name_of(folder), source)

    return entry.describe(entry.ensure(spec, current, make)).path


def _fingerprint(files: dict[str, Path]) -> str:
    stats = {n: path.stat() for n, path in files.items() if n.endswith(_CHECKPOINT_SUFFIXES)}
    facts = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _name_of(folder: Path) -> str:
    # A snapshot in the Hugging Face cache is named by its commit.
    snapshot = re.search(r"/models--[^/]+?--([^/]+)/snapshots/[^/]+$", folder.as_posix())
    name = snapshot[1] if snapshot else folder.name
    return name.encode(errors="ignore").decode()[:100] or "model"
