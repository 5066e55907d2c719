"""One string through some orbitals, with no agent."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from tercel._runtime import wait
from tercel._settings import require_type
from tercel.errors import TercelConfigError
from tercel.guards._atom import DEFAULT_REFUSAL
from tercel.guards._chain import Chain
from tercel.guards._orbital import Orbital, OrbitalContext, as_orbitals, validate_chain
from tercel.guards._reports import OrbitalResult, Recorder
from tercel.tracing import start_span

TextSide = Literal["input", "output"]


@dataclass(frozen=True)
class CheckResult:
    """True if the text may pass.

    Attributes:
        text: what to use: the text after any rewrites, or else the orbital's reply or a refusal.
        reason: that of the verdict which stopped it.
    """

    allowed: bool
    text: str
    _: KW_ONLY
    reason: str | None
    results: tuple[OrbitalResult, ...]

    def __bool__(self) -> bool:
        return self.allowed


def check(
    text: str, orbitals: Orbital | Iterable[Orbital], *, side: TextSide = "input"
) -> CheckResult:
    """Run `orbitals` on `text`, as they would on a user's message or on a reply."""
    return wait(acheck(text, orbitals, side=side))


async def acheck(
    text: str, orbitals: Orbital | Iterable[Orbital], *, side: TextSide = "input"
) -> CheckResult:
    require_type("text", text, str, "text")
    if side not in ("input", "output"):
        raise TercelConfigError(f'side must be "input" or "output", not {side!r}.')
    chain = as_orbitals("orbitals", [orbitals] if isinstance(orbitals, Orbital) else orbitals)
    validate_chain(chain, side, ())
    results: list[OrbitalResult] = []
    with start_span(f"tercel.{side}", {}) as span:
        ctx = OrbitalContext(side, text)
        outcome = await Chain(chain, Recorder("full")).run(ctx, span, results.append)
    if (verdict := outcome.stop) is None:
        return CheckResult(True, outcome.ctx.message, reason=None, results=tuple(results))
    return CheckResult(
        False, verdict.reply or DEFAULT_REFUSAL, reason=verdict.reason, results=tuple(results)
    )
