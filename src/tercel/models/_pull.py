"""Bring a model into its cache entry, whose lock the caller holds."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath

from tercel.errors import ModelLoadError
from tercel.models._cache import DEFAULT_QUANT, Entry, Manifest, require_space
from tercel.models._checkpoint import Checkpoint, Damaged, Unconvertible
from tercel.models._convert import QUANTS, convert
from tercel.models._gguf_files import Build, choose_build, find_builds, is_gguf
from tercel.models._hub import Refused, Repo, Unreachable, open_repo
from tercel.models._machine import require_memory
from tercel.models._specs import HUB_PREFIX, HubSpec


def pull(spec: HubSpec, entry: Entry) -> Manifest:
    """Convert the safetensors, or take a GGUF that the hub serves.

    At 8 bits converting comes first: it gives the weights that were measured, and the tuned
    engine's files. For any other quantisation, the publisher's file does.
    """
    repo = open_repo(spec.repo)
    quant = spec.quant or DEFAULT_QUANT
    has_safetensors = any(path.endswith(".safetensors") for path in repo.files)
    # Without this file, a partial copy would convert into a model that has no chat template.
    is_whole = not repo.offline or "tokenizer_config.json" in repo.files
    can_convert = has_safetensors and is_whole and quant in QUANTS
    failure: ModelLoadError | None = None
    if can_convert and quant == DEFAULT_QUANT:
        try:
            return _convert(spec, repo, entry)
        except (Unconvertible, Damaged, Refused) as error:
            can_convert, failure = False, error

    offered: list[Build] = []
    refusal = None
    for source in _gguf_sources(repo):
        builds = find_builds(source.files)
        offered += builds
        if build := choose_build(builds, spec.quant):
            try:
                return _download(spec, source, build, entry)
            except Refused as error:
                refusal = error  # Anyone may list a gated repository; only its files are refused.
    if can_convert:
        try:
            return _convert(spec, repo, entry)
        except (Unconvertible, Damaged) as error:
            failure = error

    if obstacle := refusal or repo.offline:
        raise obstacle from failure
    if offered or (has_safetensors and not failure):
        raise _no_such_quant(spec, offered, has_safetensors and not failure) from failure
    raise failure or _no_model(spec)


def _convert(spec: HubSpec, repo: Repo, entry: Entry) -> Manifest:
    checkpoint = Checkpoint(
        spec.repo,
        repo.files,
        partial(repo.fetch, work=entry.work),
        partial(repo.bytes_to_download, work=entry.work),
    )
    name = spec.repo.partition("/")[2]
    return store_converted(checkpoint, entry, str(spec), name, repo.source, spec.quant)


def store_converted(
    checkpoint: Checkpoint,
    entry: Entry,
    spec: str,
    name: str,
    source: str,
    quant: str | None = None,
) -> Manifest:
    quant = quant or DEFAULT_QUANT
    files = {path.name: path for path in convert(checkpoint, entry.work, name=name, quant=quant)}
    return entry.commit(spec, files, source=source, quant=quant, converted=True)


def _gguf_sources(repo: Repo) -> Iterator[Repo]:
    yield repo
    if not repo.name.lower().endswith("-gguf"):
        sibling = None
        with suppress(Refused, Unreachable):
            sibling = open_repo(f"{repo.name}-GGUF")
        if sibling:
            yield sibling


def _download(spec: HubSpec, repo: Repo, build: Build, entry: Entry) -> Manifest:
    if download_bytes := sum(repo.bytes_to_download(path, entry.work) for path in build.paths):
        require_memory(spec.repo, sum(repo.files[path].size_bytes for path in build.paths))
        require_space(entry.work, download_bytes)
    files = {PurePosixPath(path).name: repo.fetch(path, entry.work) for path in build.paths}
    for name, path in files.items():
        if not is_gguf(path):
            raise ModelLoadError(
                f"{name} in {repo.name} is not a GGUF file.",
                hint="choose another quantisation or another repository.",
            )
    return entry.commit(str(spec), files, source=repo.source, quant=build.quant)


def _no_model(spec: HubSpec) -> ModelLoadError:
    return ModelLoadError(
        f"{spec.repo} has neither a GGUF file nor safetensors.",
        hint="name a repository that has a GGUF build of the model.",
    )


def _no_such_quant(spec: HubSpec, offered: list[Build], convertible: bool) -> ModelLoadError:
    published = list(dict.fromkeys(build.label for build in offered))
    choices = [f"The hub has {', '.join(published)}."] if published else []
    if convertible:
        choices.append(f"Conversion gives {', '.join(QUANTS)}.")
    return ModelLoadError(
        f"{spec.repo} has no {spec.quant} build. {' '.join(choices)}",
        hint=f'name one of those, or write "{HUB_PREFIX}{spec.repo}" to let tercel choose.',
    )
