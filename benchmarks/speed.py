"""Time tercel beside the baseline: warm, in one run, on the same weights and engine."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any
from unittest.mock import patch

from benchmarks import datasets, footprint, harness
from benchmarks.baseline import baseline_for
from tercel import CallError, Decision, Router, Usage
from tercel.backends import Backend, Chunk, Request, open_backend
from tercel.evals import Case
from tercel.evals._statistics import ratio_of_means
from tercel.models import Encoder, default_encoder

Side = Callable[[Case], Decision]

_NEW_TOOL_CASES = 20


@dataclass(frozen=True)
class Timing:
    """One request. `model_seconds` is the part that the engine and the encoder took."""

    right: bool
    seconds: float
    model_seconds: float
    usage: Usage


class ModelClock:
    """Adds up the time spent waiting for a backend and an encoder."""

    def __init__(self) -> None:
        self.seconds = 0.0

    @contextmanager
    def watching(self, backend: Backend, encoder: Encoder) -> Iterator[None]:
        generate = backend.generate

        def timed_generate(request: Request) -> Generator[Chunk, None, None]:
            with closing(generate(request)) as chunks:
                while (chunk := self._timed(next)(chunks, None)) is not None:
                    yield chunk

        with ExitStack() as patches:
            patches.enter_context(patch.object(backend, "generate", timed_generate))
            for owner, method in ((backend, "count_tokens"), (encoder, "encode")):
                timed = self._timed(getattr(owner, method))
                patches.enter_context(patch.object(owner, method, timed))
            yield

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            started = perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self.seconds += perf_counter() - started

        return timed


def race(
    sides: Mapping[str, Side], cases: Sequence[Case], warm_up: Case, block: int, clock: ModelClock
) -> dict[str, list[Timing]]:
    """Time each side on each case, taking turns in the order A B B A, so that drift hits both.

    The engine has one slot, so after each switch the side runs `warm_up` untimed.
    """
    timings: dict[str, list[Timing]] = {name: [] for name in sides}
    order, last = list(sides), None
    for start in range(0, len(cases), block):
        for name in order:
            if name != last:
                _time(sides[name], warm_up, clock)
            last = name
            for case in cases[start : start + block]:
                timings[name].append(timing := _time(sides[name], case, clock))
                harness.note(f"{name} {len(timings[name])}/{len(cases)}: {timing.seconds:.2f} s")
        order.reverse()
    return timings


def _time(side: Side, case: Case, clock: ModelClock) -> Timing:
    before, started = clock.seconds, perf_counter()
    try:
        decision = side(case)
    except CallError:
        decision = None
    seconds = perf_counter() - started
    right = decision is not None and case.is_right(decision.calls)
    return Timing(right, seconds, clock.seconds - before, decision.usage if decision else Usage())


def report(timings: Mapping[str, Sequence[Timing]]) -> None:
    header = ("", "Right", "Mean s", "Median s", "Tokens read", "Tokens written", "Model calls")
    harness.print_table(header, [_row(name, side) for name, side in timings.items()])
    ours, theirs = timings["tercel"], timings.get("baseline")
    if theirs:
        pairs = [(slow.seconds, fast.seconds) for slow, fast in zip(theirs, ours, strict=True)]
        ratio = ratio_of_means(pairs)
        slow, fast = map(statistics.median, zip(*pairs, strict=True))
        print(
            f"tercel is {ratio.value:.2f} times as fast by the mean "
            f"(95% interval {ratio.low:.2f} to {ratio.high:.2f}), {slow / fast:.2f} by the median."
        )
        # A refusal is quick, so wrong answers alone could make a side look fast.
        both = [pair for pair, a, b in zip(pairs, ours, theirs, strict=True) if a.right and b.right]
        if both:
            print(
                f"On the {len(both)} that both got right: {ratio_of_means(both).value:.2f} times."
            )
    own = statistics.fmean(one.seconds - one.model_seconds for one in ours)
    share = own / statistics.fmean(one.seconds for one in ours)
    print(f"Its own time, outside the engine and the encoder: {own * 1000:.0f} ms, or {share:.1%}.")


def _row(name: str, timings: Sequence[Timing]) -> list[str]:
    seconds = [one.seconds for one in timings]
    usage = sum((one.usage for one in timings), Usage())
    counts = (usage.prompt_tokens - usage.cached_tokens, usage.completion_tokens, usage.model_calls)
    return [
        name,
        f"{sum(one.right for one in timings)} of {len(timings)}",
        f"{statistics.fmean(seconds):.2f}",
        f"{statistics.median(seconds):.2f}",
        *(f"{count / len(timings):.1f}" for count in counts),
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = harness.parser_for(__doc__)
    harness.add_bfcl(parser)
    harness.add_split(parser)
    parser.add_argument("--new-tools", action="store_true", help="new tools for each request")
    parser.add_argument("--block", type=harness.positive, default=6, help="requests in a turn")
    parser.add_argument("--no-baseline", action="store_true", help="time only tercel")
    parser.add_argument("--memory", action="store_true", help="also a first run's peak memory")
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

    # These come first, while this process holds no model.
    footnotes = [f"import tercel: {footprint.import_seconds():.3f} s."]
    if options.memory:
        peak = footprint.peak_memory_bytes(options.model)
        footnotes.append(f"Peak memory from an empty cache: {peak / 1e9:.2f} GB.")

    clock = ModelClock()
    with harness.only_models_cached(), open_backend(options.model) as backend:
        router = Router(backend)
        sides: dict[str, Side] = {
            "tercel": lambda case: router.decide(case.messages, case.tools, answer=False)
        }
        if not options.no_baseline:
            baseline = baseline_for(options.model, backend, save_prefix=not options.new_tools)
            sides["baseline"] = lambda case: baseline.decide(case.messages, case.tools)
        with clock.watching(backend, default_encoder()):
            timings = race(sides, cases, warm_up, options.block, clock)
    tools = "new tools each request" if options.new_tools else f"{len(warm_up.tools)} fixed tools"
    print(f"{options.model}, {tools}\n")
    report(timings)
    print(*footnotes, sep="\n")


if __name__ == "__main__":
    harness.run(main)
