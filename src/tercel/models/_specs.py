"""Which model a name means: specs on the hub, and the GGUF file to take among many."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tercel.errors import ModelLoadError

DEFAULT_MODEL = "hf:HuggingFaceTB/SmolLM3-3B"
DEFAULT_QUANT = "Q8_0"
SMALL_MODEL = "hf:HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMALLER = f"TERCEL_MODEL={SMALL_MODEL} names a model of half the default's size."

HUB_PREFIX = "hf:"
ENCODER_PREFIX = "encoder:"

REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_SPEC = re.compile(rf"{HUB_PREFIX}({REPO.pattern})(?::([\w.-]+))?", re.ASCII)
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANT = re.compile(r"(?<![A-Z0-9])([IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?FP?(?:16|32)|MXFP4)(?![A-Z0-9])")
# Vision projectors, calibration data and draft heads are GGUF files too.
_NOT_A_MODEL = re.compile(r"mmproj|^imatrix|[._-]imatrix\.gguf$|^mtp-|^\.", re.IGNORECASE)

# Rounding to 4 bits changes a small model's first choice for a quarter of tokens, and 8 bits next
# to none. The repacked Q4_0_4_4 and its kin no longer load.
_PREFERENCE = ("Q8.*", "Q6.*", "Q5.*", "Q4_K_M", "Q4_(K.*|0|1)", "IQ4.*|MXFP4|Q4")
_LAST_RESORTS = ("B?F16", "F32", "I?Q3.*", "I?Q2.*")


def encoder_spec(name: str) -> str:
    """What the cache lists an encoder as, whichever prefix its name was given with."""
    return ENCODER_PREFIX + name.removeprefix(ENCODER_PREFIX).removeprefix(HUB_PREFIX)


class HubSpec(NamedTuple):
    """`hf:OWNER/REPO[:QUANT]`"""

    repo: str
    quant: str | None = None

    @classmethod
    def parse(cls, text: str) -> HubSpec:
        if not (match := _HUB_SPEC.fullmatch(text)):
            hint = 'write hf:OWNER/REPO or hf:OWNER/REPO:QUANT, as in "hf:Qwen/Qwen3-4B:Q8_0".'
            raise ModelLoadError(f"{text!r} does not name a model on the hub.", hint=hint)
        return cls(match[1], match[2].upper() if match[2] else None)

    def __str__(self) -> str:
        return f"{HUB_PREFIX}{self.repo}" + (f":{self.quant}" if self.quant else "")


class Build(NamedTuple):
    """One model at one quantisation: a file, or the parts of a split one in order."""

    paths: tuple[str, ...]

    @property
    def stem(self) -> str:
        return PurePosixPath(_PART.sub("", self.paths[0])).stem

    @property
    def quant(self) -> str | None:
        found: list[str] = _QUANT.findall(self.paths[0].upper())
        return re.sub("^FP", "F", found[-1]) if found else None

    @property
    def rank(self) -> tuple[int, int, int, str]:
        kinds, first = (*_PREFERENCE, *_LAST_RESORTS, ".*"), self.paths[0]
        place = next(i for i, kind in enumerate(kinds) if re.fullmatch(kind, self.quant or ""))
        return place, len(self.paths), len(first), first


def find_builds(paths: Iterable[str]) -> list[Build]:
    """Group the GGUF models among `paths`, best first. One that lacks a part is left out."""
    ggufs = {path for path in paths if path.lower().endswith(".gguf")}
    models = {_parts_of(path) for path in ggufs if not _NOT_A_MODEL.search(path.split("/")[-1])}
    return sorted(map(Build, filter(ggufs.issuperset, models)), key=lambda build: build.rank)


def choose_build(builds: Sequence[Build], quant: str | None) -> Build | None:
    """Take the best build; or the one whose quantisation, or end of name, is `quant`."""
    wanted = quant and quant.removesuffix(".GGUF")
    exact = [build for build in builds if wanted in (None, build.quant)]
    named = [b for b in builds if f"-{b.stem.upper()}".endswith((f"-{wanted}", f".{wanted}"))]
    return next(iter(exact + named), None)


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def check_file(path: Path) -> Path:
    """Return the file for the engine to open: `path`, or the first part if it is split."""
    parts = [path.with_name(name) for name in _parts_of(path.name)]
    for part in parts:
        if not part.is_file():
            message = f"{path.name} is one part of a split model, and {part} is missing."
            raise ModelLoadError(message, hint="put all the parts in one folder.")
        if not is_gguf(part):
            hint = 'give a .gguf file or a folder of safetensors. In a clone, run "git lfs pull".'
            raise ModelLoadError(f"{part} is not a GGUF file.", hint=hint)
    return parts[0]


def _parts_of(path: str) -> tuple[str, ...]:
    if not (match := _PART.search(path)) or not int(match[2]):
        return (path,)
    return tuple(_PART.sub(rf"-{n:05}-of-\2", path) for n in range(1, int(match[2]) + 1))
