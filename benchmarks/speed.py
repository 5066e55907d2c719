"""Time tercel's decisions beside its peers': warm, and by turns in one run."""

from __future__ import annotations

import argparse
import secrets
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter

from benchmarks import datasets, harness
from benchmarks.baseline import BASELINE_MODEL, ServerPeer, baseline_for
from tercel import CallError, Decision, Router, Usage
from tercel._machine import usable_cpus
from tercel.backends import Backend, open_backend
from tercel.evals import Case
from tercel.evals._statistics import ratio_of_means
from tercel.models import fetch_model
from tests.backends.servers import llama_server

_NEW_TOOL_CASES = 20


@dataclass(frozen=True)
class Side:
    """`passes` gives the model's passes so far, where its engine counts them."""

    decide: Callable[[Case], Decision]
    passes: Callable[[], int] = lambda: 0


@dataclass(frozen=True)
class Timing:
    right: bool
    seconds: float
    passes: int
    calls: int
    usage: Usage


def race(
    sides: Mapping[str, Side], cases: Sequence[Case], warm_up: Case, block: int
) -> dict[str, list[Timing]]:
    """Time each side on each case, taking turns in the order A B B A, so that drift hits all."""
    timings: dict[str, list[Timing]] = {name: [] for name in sides}
    order = list(sides)
    for side in sides.values():
        _time(side, warm_up)
    for start in range(0, len(cases), block):
        for name in order:
            for case in cases[start : start + block]:
                timings[name].append(timing := _time(sides[name], case))
                harness.note(f"{name} {len(timings[name])}/{len(cases)}: {timing.seconds:.2f} s")
        order.reverse()
    return timings


def _time(side: Side, case: Case) -> Timing:
    before, started = side.passes(), perf_counter()
    try:
        decision = side.decide(case)
    except CallError:
        return Timing(False, perf_counter() - started, side.passes() - before, 0, Usage())
    seconds, passes = perf_counter() - started, side.passes() - before
    right = case.is_right(decision.calls)
    return Timing(right, seconds, passes, len(decision.calls), decision.usage)


def report(timings: Mapping[str, Sequence[Timing]], ours: Sequence[str]) -> None:
    header = ("", "Right", "Mean s", "Median s", "Tokens read", "Tokens written", "Passes")
    harness.print_table(header, [_row(name, side) for name, side in timings.items()])
    rows = []
    for name in ours:
        for peer in (other for other in timings if other not in ours):
            pairs = list(zip(timings[peer], timings[name], strict=True))
            ratio = ratio_of_means([(slow.seconds, fast.seconds) for slow, fast in pairs])
            # A refusal is quick, so wrong answers alone could make a side look fast.
            both = [(a.seconds, b.seconds) for a, b in pairs if a.right and b.right]
            fair = f"{ratio_of_means(both).value:.2f}, on {len(both)}" if both else ""
            rows.append(
                [name, peer, f"{ratio.value:.2f} ({ratio.low:.2f} to {ratio.high:.2f})", fair]
            )
    if rows:
        harness.print_table(("", "Beside", "Times as fast", "Where both were right"), rows)


def _row(name: str, timings: Sequence[Timing]) -> list[str]:
    seconds = [one.seconds for one in timings]
    usage = sum((one.usage for one in timings), Usage())
    counts = (usage.prompt_tokens - usage.cached_tokens, usage.completion_tokens)
    passes = [one.passes for one in timings if one.calls == 1 and one.passes]
    return [
        name,
        f"{sum(one.right for one in timings)} of {len(timings)}",
        f"{statistics.fmean(seconds):.2f}",
        f"{statistics.median(seconds):.2f}",
        *(f"{count / len(timings):.1f}" for count in counts),
        f"median {statistics.median(passes):g} for one call" if passes else "",
    ]


def _tercel(backend: Backend) -> Side:
    router = Router(backend)
    return Side(
        lambda case: router.decide(case.messages, case.tools, answer=False),
        lambda: getattr(getattr(backend, "_engine", None), "passes", 0),
    )


def _peers(options: argparse.Namespace, stack: ExitStack) -> dict[str, Side]:
    peers = {}
    if options.baseline:
        backend = stack.enter_context(open_backend(options.baseline))
        baseline = baseline_for(options.baseline, backend)
        peers["baseline"] = Side(lambda case: baseline.decide(case.messages, case.tools))
    if options.server:
        home, key = Path(stack.enter_context(tempfile.TemporaryDirectory())), secrets.token_hex()
        weights, threads = fetch_model(options.model), len(usable_cpus())
        url = stack.enter_context(llama_server(options.server, weights, home, key, threads, 4096))
        server = ServerPeer(url, key)
        peers["llama-server"] = Side(lambda case: server.decide(case.messages, case.tools))
    return peers


def main(argv: Sequence[str] | None = None) -> None:
    parser = harness.parser_for(__doc__)
    harness.add_bfcl(parser)
    harness.add_split(parser)
    parser.add_argument("--new-tools", action="store_true", help="new tools for each request")
    parser.add_argument("--block", type=harness.positive, default=6, help="requests in a turn")
    parser.add_argument("--also", action="append", default=[], help="another model for tercel")
    parser.add_argument("--baseline", default=BASELINE_MODEL, help="its model, or '' for none")
    parser.add_argument("--server", metavar="PROGRAM", help="llama-server, to run --model's GGUF")
    options = parser.parse_args(argv)

    if options.new_tools:
        size = (options.size or _NEW_TOOL_CASES) + 1
        data = harness.require_data(options.data)
        warm_up, *cases = datasets.new_tool_cases(data, options.split, size, options.seed)
    else:
        warm_up, *cases = (case for case in datasets.everyday("tune", ("home",)) if case.needs_call)
        if options.split == "report":
            cases = [replace(case, tools=warm_up.tools) for case in datasets.speed_cases()]
        cases = cases[: options.size]

    specs = [options.model, *options.also]
    with harness.only_models_cached(), ExitStack() as stack:
        ours = {spec: _tercel(stack.enter_context(open_backend(spec))) for spec in specs}
        timings = race(ours | _peers(options, stack), cases, warm_up, options.block)
    print(
        "New tools for each request" if options.new_tools else f"{len(warm_up.tools)} fixed tools"
    )
    report(timings, specs)


if __name__ == "__main__":
    harness.run(main)
