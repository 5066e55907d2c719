"""GGUF files: which one to take among many, and whether a file is one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tercel.errors import ModelLoadError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANT = re.compile(r"(?<![A-Z0-9])([IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?FP?(?:16|32)|MXFP4)(?![A-Z0-9])")
# Vision projectors, calibration data and draft heads are GGUF files too.
_NOT_A_MODEL = re.compile(r"mmproj|^imatrix|[._-]imatrix\.gguf$|^mtp-|^\.", re.IGNORECASE)

# Rounding to 4 bits changes a small model's first choice for a quarter of tokens, and 8 bits next
# to none. The repacked Q4_0_4_4 and its kin no longer load.
_PREFERENCE = (
    r"Q8.*",
    r"Q6.*",
    r"Q5.*",
    r"Q4_K_M",
    r"Q4_(K.*|0|1)",
    r"IQ4.*|MXFP4|Q4",
    r"B?F16",
    r"F32",
    r"I?Q3.*",
    r"I?Q2.*",
)


@dataclass(frozen=True)
class Build:
    """One model at one quantisation: a file, or the parts of a split one in order."""

    paths: tuple[str, ...]
    quant: str | None

    @property
    def label(self) -> str:
        """What a user writes as QUANT to get this build."""
        return self.quant or _stem(self.paths[0])


def find_builds(paths: Iterable[str]) -> list[Build]:
    """Group the GGUF models among `paths`, best first. One that lacks a part is left out."""
    present = set(paths)
    builds = {
        Build(parts, _quant_of(parts[0]))
        for path in present
        if path.lower().endswith(".gguf")
        and not _NOT_A_MODEL.search(PurePosixPath(path).name)
        and present.issuperset(parts := _parts_of(path))
    }
    return sorted(builds, key=_rank)


def choose_build(builds: Sequence[Build], quant: str | None) -> Build | None:
    """Take the best build; or the one whose quantisation, or end of name, is `quant`."""
    if quant is None:
        return next(iter(builds), None)
    wanted = quant.upper().removesuffix(".GGUF")
    exact = [build for build in builds if build.quant == wanted]
    ending = re.compile(rf"(^|[.-]){re.escape(wanted)}$")
    named = [build for build in builds if ending.search(_stem(build.paths[0]).upper())]
    return next(iter(exact + named), None)


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def check_file(path: Path) -> Path:
    """Return the file for the engine to open: `path`, or the first part if it is split."""
    parts = [path.with_name(name) for name in _parts_of(path.name)]
    for part in parts:
        if not part.is_file():
            raise ModelLoadError(
                f"{path.name} is one part of a split model, and {part} is missing.",
                hint="put all the parts in one folder.",
            )
        if not is_gguf(part):
            raise ModelLoadError(
                f"{part} is not a GGUF file.",
                hint="give a .gguf file or a folder of safetensors. In a git clone, "
                'run "git lfs pull" first.',
            )
    return parts[0]


def _parts_of(path: str) -> tuple[str, ...]:
    if not (match := _PART.search(path)) or not int(match[2]):
        return (path,)
    return tuple(_PART.sub(rf"-{n:05}-of-\2", path) for n in range(1, int(match[2]) + 1))


def _stem(path: str) -> str:
    return PurePosixPath(_PART.sub("", path)).stem


def _quant_of(path: str) -> str | None:
    found: list[str] = _QUANT.findall(path.upper())
    return re.sub("^FP", "F", found[-1]) if found else None


def _rank(build: Build) -> tuple[int, int, int, str]:
    places = (i for i, kind in enumerate(_PREFERENCE) if re.fullmatch(kind, build.quant or ""))
    return next(places, len(_PREFERENCE)), len(build.paths), len(build.paths[0]), build.paths[0]
