"""The names of models on the hub."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tercel.errors import ModelLoadError

DEFAULT_MODEL = "hf:HuggingFaceTB/SmolLM3-3B"
SMALL_MODEL = "hf:HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMALLER = f"TERCEL_MODEL={SMALL_MODEL} names a model of half the default's size."

HUB_PREFIX = "hf:"
ENCODER_PREFIX = "encoder:"

REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_SPEC = re.compile(rf"{HUB_PREFIX}({REPO.pattern})(?::([\w.-]+))?", re.ASCII)


def encoder_spec(name: str) -> str:
    """What the cache lists an encoder as, whichever prefix its name was given with."""
    return ENCODER_PREFIX + name.removeprefix(ENCODER_PREFIX).removeprefix(HUB_PREFIX)


@dataclass(frozen=True)
class HubSpec:
    """`hf:OWNER/REPO[:QUANT]`"""

    repo: str
    quant: str | None = None

    @classmethod
    def parse(cls, text: str) -> HubSpec:
        if not (match := _HUB_SPEC.fullmatch(text)):
            raise ModelLoadError(
                f"{text!r} does not name a model on the hub.",
                hint='write hf:OWNER/REPO or hf:OWNER/REPO:QUANT, as in "hf:Qwen/Qwen3-4B:Q8_0".',
            )
        return cls(match[1], match[2].upper() if match[2] else None)

    def __str__(self) -> str:
        return f"{HUB_PREFIX}{self.repo}" + (f":{self.quant}" if self.quant else "")
