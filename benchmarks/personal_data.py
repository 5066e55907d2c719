"""How often the personal-data guard errs, and how long the text guards take on hostile text.

The texts are model-labelled, and hold only reserved, specimen or test values. Names and street
addresses are outside the rates: the guard does not look for them, and no text is labelled for one.
"""

from __future__ import annotations

import argparse
import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import add_split, print_table, read_jsonl, run
from tercel.evals._statistics import share
from tercel.guards import (
    Orbital,
    OrbitalContext,
    PatternOrbital,
    PersonalDataOrbital,
    SecretsOrbital,
    check,
)

CASES = Path(__file__).parent / "guards"
MIB = 1 << 20
# Each is repeated to fill the size: near misses, and the starts of matches that never end.
HOSTILE = {
    "personal_data": {
        "one long number": "4",
        "spaced digits": "1 ",
        "almost cards": "4111 ",
        "almost phone numbers": "call 299 155 0143 +999 1234567 ",
        "almost IBANs": "DE00 ",
        "almost e-mail addresses": "a.a@a-",
        "almost IP addresses": "999.1.1.1 2001:1:",
        "invisible characters": "４\u200b",
    },
    "secrets": {
        "token starts": "sk-eyJ-",
        "key headers": "-----BEGIN " + "PRIVATE KEY-----",
        "assignments": "token=",
        "URLs": "://a:a:a:a",
    },
    "pattern": {"a run of one letter": "a"},
}
# One is exponential when backtracked, and one reads to the end for each match.
PATTERNS = ["(a+)+b", "a.*b|a"]


@dataclass(frozen=True)
class Case:
    """`kind` is the personal data that `text` holds, if any. `tag` says what sort of text it is."""

    kind: str | None
    tag: str
    text: str


def load(split: str) -> list[Case]:
    return [Case(**row) for row in read_jsonl(CASES / f"personal_data.{split}.jsonl")]


def errors(cases: Sequence[Case], guard: Orbital) -> list[Case]:
    """Texts in which their own kind was not found, and harmless ones in which anything was."""

    def is_wrong(case: Case) -> bool:
        found = (check(case.text, guard).results[0].annotations or {})["found"]
        return case.kind not in found if case.kind else bool(found)

    return list(filter(is_wrong, cases))


def rates(cases: Sequence[Case], wrong: Sequence[Case]) -> list[list[str]]:
    kinds = list(dict.fromkeys(case.kind for case in cases if case.kind))
    groups = {"Misses": kinds, **{f"Misses: {kind}": [kind] for kind in kinds}}
    rows = []
    for name, group in {**groups, "False alarms": [None]}.items():
        rate = share(*(sum(case.kind in group for case in some) for some in (wrong, cases)))
        interval = f"{rate.low:.1%} to {rate.high:.1%}"
        rows.append([name, f"{rate.count} of {rate.total}", f"{rate.value:.1%}", interval])
    return rows


async def timed(guard: Orbital, text: str) -> tuple[float, float]:
    """The processor's seconds for one check, and the longest that the event loop had to wait."""
    started, longest = time.process_time(), 0.0
    task = asyncio.create_task(guard.check(OrbitalContext("input", text)))
    while not task.done():
        before = time.perf_counter()
        await asyncio.wait([task], timeout=0.01)
        longest = max(longest, time.perf_counter() - before - 0.01)
    task.result()
    return time.process_time() - started, longest


async def scaling(size: int) -> list[list[str]]:
    rows = []
    for guard in (PersonalDataOrbital(), SecretsOrbital(), PatternOrbital(PATTERNS)):
        for name, unit in HOSTILE[guard.name].items():
            text = (unit * size)[:size]
            await timed(guard, text[:100])
            small, _ = await timed(guard, text[: size // 10])
            large, stall = await timed(guard, text)
            ratio = f"{large / small:.1f}" if small else "-"
            rows.append([guard.name, name, f"{small:.3f}", f"{large:.2f}", ratio, f"{stall:.2f}"])
    return rows


async def microseconds(guard: Orbital, cases: Sequence[Case]) -> float:
    contexts = [OrbitalContext("input", case.text) for case in cases]
    for ctx in contexts:  # Tables load on first use.
        await guard.check(ctx)
    started = time.process_time()
    for ctx in contexts * 10:
        await guard.check(ctx)
    return (time.process_time() - started) / (10 * len(contexts)) * 1e6


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_split(parser)
    parser.add_argument("--errors", action="store_true", help="list the texts that it got wrong")
    parser.add_argument("--mib", type=float, default=1.0, help="the hostile size; 0 for no timing")
    options = parser.parse_args(argv)
    cases = load(options.split)
    wrong = errors(cases, PersonalDataOrbital())
    print_table([options.split, "Texts", "Rate", "95% interval"], rates(cases, wrong))
    if options.errors:
        print_table(["Sort", "Text"], [[case.tag, repr(case.text)] for case in wrong])
    if options.mib > 0:
        guards = (PersonalDataOrbital(), SecretsOrbital())
        means = [[one.name, f"{asyncio.run(microseconds(one, cases)):.0f}"] for one in guards]
        print_table(["Guard", "Mean CPU µs a short text"], means)
        sizes = [f"CPU s, {mib:g} MiB" for mib in (options.mib / 10, options.mib)]
        header = ["Guard", "Hostile text", *sizes, "Ratio", "Longest stall of the loop, s"]
        print_table(header, asyncio.run(scaling(int(options.mib * MIB))))


if __name__ == "__main__":
    run(main)
