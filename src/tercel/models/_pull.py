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
    for source in _gguf_sources(repo):
        builds = find_builds(source.files)
        if build := choose_build(builds, spec.quant):
            try:
                return _download(spec, source, build, entry)
            except Refused:
                if source is repo:
                    raise
                continue  # Anyone may list a gated sibling; its files are refused only now.
        offered += builds

    quant = spec.quant or DEFAULT_QUANT
    has_weights = any(path.endswith(".safetensors") for path in repo.files)
    if repo.offline and not (has_weights and {"config.json", "tokenizer.json"} <= set(repo.files)):
        raise repo.offline
    if spec.quant and (quant not in QUANTS if has_weights else offered):
        raise repo.offline or _no_such_quant(spec, offered, convertible=has_weights)
    checkpoint = Checkpoint(spec.repo, repo.files, lambda path: repo.fetch(path, entry.work))
    try:
        return store_converted(
            checkpoint, entry, str(spec), spec.repo.split("/")[1], repo.source, quant
        )
    except (Unconvertible, Damaged) as error:
        if repo.offline:
            raise repo.offline from error
        if offered:
            raise _no_such_quant(spec, offered, convertible=False) from error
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


def _no_such_quant(spec: HubSpec, offered: list[Build], *, convertible: bool) -> ModelLoadError:
    published = list(dict.fromkeys(build.label for build in offered))
    choices = [f"The hub has {', '.join(published)}."] if published else []
    if convertible:
        choices.append(f"Conversion gives {', '.join(QUANTS)}.")
    return ModelLoadError(
        f"{spec.repo} has no {spec.quant} build. {' '.join(choices)}",
        hint=f'name one of those, or write "{HUB_PREFIX}{spec.repo}" to let tercel choose.',
    )
