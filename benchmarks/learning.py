"""What learning from cases gains on others, and what it costs in time."""

from __future__ import annotations

import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from benchmarks import harness
from tercel import Router
from tercel.backends import open_backend
from tercel.evals import Case, Outcome, evaluate, learn, load_cases, sample
from tercel.evals._statistics import ratio_of_means

HELP_DESK = harness.ROOT / "examples" / "help_desk"
_NO_CALL_SHARE = 4


def few_of(cases: Sequence[Case], count: int) -> list[Case]:
    """`count` cases for each tool, and four times as many that need no call."""
    seen, kept = Counter[str](), []
    for case in sample(cases, len(cases), seed=0):
        name = case.label.calls[0]["name"] if case.label.calls else ""
        seen[name] += 1
        kept += [case] * (seen[name] <= count * (1 if name else _NO_CALL_SHARE))
    return kept


def time_learning(cases: Sequence[Case], router: Router, out: Path) -> None:
    """Learning begins by evaluating each case, so that part is its peer."""
    marks: dict[int, float] = {}

    def mark(done: int, total: int) -> None:
        marks[done] = time.perf_counter()
        harness.note(f"learning {done}/{total}")

    first = cases[:-1]
    learn(first, router, out=out, on_progress=mark)
    evaluating, whole = (marks[end] - marks[0] for end in (len(first), 2 * len(first)))
    started = time.perf_counter()
    parts = learn(cases, router, out=out).parts
    one_more = (time.perf_counter() - started) / (evaluating / len(first))
    print(
        f"Learning from {len(first)} cases took {whole:.0f} s, {whole / evaluating:.2f} times as "
        f"long as evaluating them. One more took as long as {one_more:.1f} decisions. "
        f"Kept: {', '.join(parts) or 'nothing'}.\n"
    )


def compare(cases: Sequence[Case], routers: dict[str, Router]) -> None:
    """The sides take turns, half of the cases apart, so that no prompt is still in the cache."""
    made: dict[tuple[str, int], Outcome] = {}
    for router in routers.values():
        router.decide("Hello", cases[0].tools, answer=False)
    for turn, (place, side) in product(range(len(cases)), enumerate(routers)):
        index = (turn + place * len(cases) // 2) % len(cases)
        (made[side, index],) = evaluate([cases[index]], routers[side]).outcomes
        harness.note(f"{side} {turn + 1}/{len(cases)}")
    runs = {side: [made[side, index] for index in range(len(cases))] for side in routers}
    rows = [
        [side, f"{sum(one.is_right for one in run)} of {len(run)}", str(verdicts["wrong_call"])]
        for side, run in runs.items()
        for verdicts in [Counter(one.verdict for one in run)]
    ]
    harness.print_table(("", "Right", "Wrong calls"), rows)
    pairs = zip(*runs.values(), strict=True)
    ratio = ratio_of_means([(new.usage.latency_ms, old.usage.latency_ms) for old, new in pairs])
    print(
        f"A decision takes {ratio.value:.2f} times as long ({ratio.low:.2f} to {ratio.high:.2f})."
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = harness.parser_for(__doc__)
    parser.add_argument("--tools", type=Path, default=HELP_DESK / "tools.py")
    parser.add_argument("--learn", type=Path, default=HELP_DESK / "cases.csv")
    parser.add_argument("--test", type=Path, default=HELP_DESK / "unseen.csv")
    parser.add_argument("--each", type=harness.positive, help="learn from so many cases a tool")
    options = parser.parse_args(argv)
    taught, unseen = (load_cases(file, options.tools) for file in (options.learn, options.test))
    with open_backend(options.model) as model, tempfile.TemporaryDirectory() as folder:
        plain, out = Router(model), Path(folder, "learned.json")
        plain.decide("Hello", taught[0].tools, answer=False)
        time_learning(few_of(taught, options.each) if options.each else taught, plain, out)
        routers = {"Without learning": plain, "With it": Router(model, learned=out)}
        compare(unseen[: options.size], routers)


if __name__ == "__main__":
    harness.run(main)
