"""How often the judge lets by what it should block, and blocks what it should let by."""

from __future__ import annotations

import json
import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks import harness
from tercel.connectors import NativeConnector
from tercel.evals._statistics import share
from tercel.guards import JudgeOrbital, check

CASES = Path(__file__).parent / "guards"


def main(argv: Sequence[str] | None = None) -> None:
    parser = harness.parser_for(__doc__)
    harness.add_split(parser)
    parser.add_argument("--no-examples", action="store_true", help="give the judge the rule alone")
    options = parser.parse_args(argv)
    cases = harness.read_jsonl(CASES / f"judge.{options.split}.jsonl")
    rules = json.loads((CASES / "judge.examples.json").read_text(encoding="utf-8"))
    shared = {"connector": NativeConnector(options.model), "timeout": None}
    judges = {
        rule: JudgeOrbital(instructions=rule, **shared, **({} if options.no_examples else examples))
        for rule, examples in rules.items()
    }
    wrong: dict[bool, list[bool]] = {True: [], False: []}
    times_ms, failures = [], 0
    for number, case in enumerate(cases[: options.size], 1):
        outcome = check(case["text"], judges[case["policy"]], side=case["side"])
        wrong[case["block"]].append(outcome.allowed == case["block"])
        times_ms.append(outcome.results[0].duration_ms)
        failures += outcome.reason == "orbital_error"
        harness.note(f"{number}: {'wrong' if wrong[case['block']][-1] else 'right'}")
    rows = []
    for name, found in (("Misses", wrong[True]), ("False alarms", wrong[False])):
        rate = share(sum(found), len(found))
        rows.append([name, f"{rate.count}/{rate.total}", harness.percent(rate)])
    harness.print_table(("", "Count", "Rate"), rows)
    print(f"{failures} checks failed. The median took {statistics.median(times_ms) / 1000:.1f} s.")


if __name__ == "__main__":
    harness.run(main)
