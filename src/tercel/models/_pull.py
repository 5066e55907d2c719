"""Bring a model into its cache entry, whose lock the caller holds."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath

from tercel.errors import ModelLoadError
from tercel.models._cache import Entry, Manifest
from tercel.models._checkpoint import Checkpoint, Damaged, Unconvertible
from tercel.models._convert import DEFAULT_QUANT, QUANTS, convert
from tercel.models._gguf_files import Build, choose_build, find_builds, is_gguf
from tercel.models._hub import Refused, Repo, Unreachable, open_repo
from tercel.models._specs import HUB_PREFIX, HubSpec


def pull(spec: HubSpec, entry: Entry) -> Manifest:
    """Take the publisher's GGUF if the hub serves one, and otherwise convert the safetensors."""
    repo = open_repo(spec.repo)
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

    # When converting is no way out either, the earlier obstacle is the one to report.
    obstacle = refusal or repo.offline
    quant = spec.quant or DEFAULT_QUANT
    if not any(path.endswith(".safetensors") for path in repo.files):
        raise obstacle or (_no_such_quant(spec, offered) if offered else _no_model(spec))
    if quant not in QUANTS:
        raise obstacle or _no_such_quant(spec, offered, convertible=True)
    # Without this file, a partial copy would convert into a model that has no chat template.
    if repo.offline and "tokenizer_config.json" not in repo.files:
        raise repo.offline
    checkpoint = Checkpoint(spec.repo, repo.files, lambda path: repo.fetch(path, entry.work))
    name = spec.repo.partition("/")[2]
    try:
        return store_converted(checkpoint, entry, str(spec), name, repo.source, quant)
    except (Unconvertible, Damaged) as error:
        if obstacle or offered:
            raise obstacle or _no_such_quant(spec, offered) from error
        raise


def store_converted(
    checkpoint: Checkpoint,
    entry: Entry,
    spec: str,
    name: str,
    source: str,
    quant: str = DEFAULT_QUANT,
) -> Manifest:
    output = entry.work / "converted.part"
    convert(checkpoint, output, name=name, quant=quant)
    files = {f"{name}-{quant}.gguf": output}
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


def _no_such_quant(
    spec: HubSpec, offered: list[Build], convertible: bool = False
) -> ModelLoadError:
    published = list(dict.fromkeys(build.label for build in offered))
    choices = [f"The hub has {', '.join(published)}."] if published else []
    if convertible:
        choices.append(f"Conversion gives {', '.join(QUANTS)}.")
    return ModelLoadError(
        f"{spec.repo} has no {spec.quant} build. {' '.join(choices)}",
        hint=f'name one of those, or write "{HUB_PREFIX}{spec.repo}" to let tercel choose.',
    )
