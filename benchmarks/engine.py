"""What the engine adds to a turn, with five cheap orbitals."""

from __future__ import annotations

import asyncio
import itertools
import statistics
import time
from argparse import ArgumentParser
from collections.abc import Callable, Sequence

from benchmarks import harness
from tercel import Agent, Engine
from tercel.guards import MessageLengthOrbital, PatternOrbital, TurnLimitOrbital
from tercel.testing import ScriptedBackend

REQUEST = "Where is the parcel that I ordered last week, and when will it come?"
REPLY = "It left the depot this morning, and should be with you tomorrow."


def agent_with(**orbitals: object) -> Agent:
    return Agent(model=ScriptedBackend(itertools.repeat(REPLY)), **orbitals)


def five_orbitals() -> dict[str, object]:
    return {
        "input_orbitals": [
            MessageLengthOrbital(max_words=200),
            TurnLimitOrbital(max_turns=20),
            PatternOrbital(patterns=[r"(?i)ignore .* instructions"]),
        ],
        "output_orbitals": [
            MessageLengthOrbital(max_chars=2000),
            PatternOrbital(patterns=[r"(?i)internal use only"]),
        ],
    }


async def engine_turn_ms(engine: Engine) -> float:
    started = time.perf_counter()
    turn = engine.start_turn()
    await engine.run_input(turn, message=REQUEST)
    await engine.run_output(turn, reply=REPLY)
    report = await engine.finish_turn(turn)
    assert len(report.input) + len(report.output[0].results) == 5
    return (time.perf_counter() - started) * 1000


def elapsed_ms(work: Callable[[str], object]) -> float:
    started = time.perf_counter()
    work(REQUEST)
    return (time.perf_counter() - started) * 1000


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=2000)
    turns = range(parser.parse_args(argv).turns)
    bare, guarded = agent_with(), agent_with(**five_orbitals())

    async def alone() -> list[float]:
        return [await engine_turn_ms(guarded.engine) for _ in turns]

    pairs = [(elapsed_ms(bare.run), elapsed_ms(guarded.run)) for _ in turns]
    without, within = (statistics.median(times) for times in zip(*pairs, strict=True))
    rows = [
        ["The engine alone, as a connector calls it", statistics.median(asyncio.run(alone()))],
        ["Agent.run on a scripted model, no orbitals", without],
        ["The same with five orbitals", within],
        ["Added by the orbitals", within - without],
    ]
    harness.print_table(
        ("", "Median ms", "Ratio"),
        [[name, f"{ms:.3f}", f"{ms / without:.2f}"] for name, ms in rows],
    )


if __name__ == "__main__":
    harness.run(main)
