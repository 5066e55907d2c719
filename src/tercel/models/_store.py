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
from pathlib import Path

from tercel._settings import user_path
from tercel.errors import ModelLoadError, TercelConfigError
from tercel.models import _specs
from tercel.models._cache import Entry, Manifest, StoredModel, list_models
from tercel.models._specs import DEFAULT_QUANT, HUB_PREFIX, HubSpec, check_file

_CHECKPOINT_SUFFIXES = (".safetensors", ".json", ".jinja")
_SPEC_FORMS = "give hf:OWNER/REPO[:QUANT], a model's folder, or a .gguf file."


def fetch_model(spec: str | os.PathLike[str]) -> Path:
    """Return the GGUF file for `spec`, downloading or converting it the first time.

    `spec` is `hf:OWNER/REPO[:QUANT]`, a model's folder, or a GGUF file. For a split model the
    result is the first part. Progress goes to stderr; any failure is a `ModelLoadError`.
    """
    if (text := _spec_text(spec)).startswith(HUB_PREFIX):
        return _fetch_from_hub(HubSpec.parse(text), _entry(text))
    with _reading(text):
        path = user_path(text).absolute()
        if path.is_dir():
            return _fetch_from_folder(path.resolve())
        if path.is_file():
            return check_file(path)
    is_repo = _specs.REPO.fullmatch(text.partition(":")[0]) and path.suffix.lower() != ".gguf"
    hint = f'for one on the hub, write "{HUB_PREFIX}{text}".' if is_repo else _SPEC_FORMS
    raise ModelLoadError(f"there is no model at {text}.", hint=hint)


def remove_model(spec: str | os.PathLike[str]) -> StoredModel:
    """Delete a model, or its unfinished download, from tercel's cache and from nowhere else."""
    text = _spec_text(spec)
    if removed := _entry(text).remove(text):
        return removed
    stored = ", ".join(model.spec for model in list_models()) or "no models"
    raise ModelLoadError(f"{text} is not in tercel's cache.", hint=f"the cache holds {stored}.")


def cached_model(spec: str) -> StoredModel | None:
    """The model in tercel's cache that `spec` names, if it is there."""
    return _entry(spec).model()


def _entry(text: str) -> Entry:
    """Where a model is, or would be. A build may be stored with or without its QUANT."""
    if text.startswith(_specs.ENCODER_PREFIX):
        return Entry.at(_specs.encoder_spec(text).lower())
    if not text.startswith(HUB_PREFIX):
        with _reading(text):
            return Entry.at(str(user_path(text).resolve()))
    repo, quant = spec = HubSpec.parse(text)
    specs = spec, HubSpec(repo, None if quant else DEFAULT_QUANT)
    own, twin = (Entry.at(str(one).lower()) for one in specs)  # The hub ignores case.
    manifest = None if _read(own) else _read(twin)
    return twin if manifest and quant in (None, manifest.quant) else own


def _read(entry: Entry, source: str | None = None) -> Manifest | None:
    """The manifest of a GGUF model that is whole and, if `source` is given, made from that."""
    with suppress(OSError):
        if (manifest := entry.read()) and source in (None, manifest.source):
            return manifest if _specs.is_gguf(entry.folder / manifest.main) else None
    return None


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
        hint = "check the path and its permissions."
        raise ModelLoadError(f"cannot read the model at {spec}: {error}.", hint=hint) from error


def _fetch_from_hub(spec: HubSpec, entry: Entry) -> Path:
    def make() -> Manifest:
        from tercel.models._hub import pull

        return pull(spec, entry)

    return entry.ensure(str(spec), _read, make)


def _fetch_from_folder(folder: Path) -> Path:
    files = {path.name: path for path in sorted(folder.iterdir()) if path.is_file()}
    if builds := _specs.find_builds(files):
        return check_file(files[builds[0].paths[0]])
    if not any(name.endswith(".safetensors") for name in files):
        message = f"{folder} holds neither a whole GGUF model nor safetensors."
        raise ModelLoadError(message, hint=_SPEC_FORMS)

    stats = {n: path.stat() for n, path in files.items() if n.endswith(_CHECKPOINT_SUFFIXES)}
    facts = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    source = hashlib.sha256(ascii(facts).encode()).hexdigest()
    entry = Entry.at(spec := str(folder))

    def make() -> Manifest:
        from tercel.models._checkpoint import Checkpoint
        from tercel.models._convert import convert

        # A snapshot in the Hugging Face cache is named by its commit.
        snapshot = re.search(r"/models--[^/]+?--([^/]+)/snapshots/[^/]+$", folder.as_posix())
        name = (snapshot[1] if snapshot else folder.name).encode(errors="ignore").decode()[:100]
        checkpoint = Checkpoint(spec, files, files.__getitem__)
        return convert(checkpoint, entry, spec, name or "model", source, DEFAULT_QUANT)

    return entry.ensure(spec, lambda entry: _read(entry, source), make)
