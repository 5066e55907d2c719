"""The time of one pass of the model on each engine, by the number of new tokens."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from time import perf_counter

from benchmarks import harness
from tercel.backends import EmbeddedBackend, Request
from tercel.models._specs import SMALL_MODEL

_PREFIX = " the" * 256
# Each is one token, and no pass starts as the one before it did.
_WORDS = itertools.cycle([" red", " blue", " green", " black", " white"])


def pass_seconds(backend: EmbeddedBackend, tokens: int) -> float:
    request = Request(prompt=_PREFIX + next(_WORDS) * tokens, max_tokens=1, odds=20)
    started = perf_counter()
    *_, last = backend.stream(request)
    seconds = perf_counter() - started
    assert last.usage.prompt_tokens - last.usage.cached_tokens == tokens
    return seconds


def main(argv: Sequence[str] | None = None) -> None:
    parser = harness.parser_for(__doc__, SMALL_MODEL)
    parser.add_argument("--tokens", type=harness.positive, nargs="+", default=[1, 8, 32, 256])
    options = parser.parse_args(argv)
    engines = {
        "OpenVINO, 8 bits": EmbeddedBackend(options.model, engine="openvino"),
        "llama.cpp, Q8_0": EmbeddedBackend(options.model, engine="llama.cpp"),
        "llama.cpp, Q4_0": EmbeddedBackend(f"{options.model}:Q4_0"),
    }
    for backend in engines.values():
        backend.complete(_PREFIX, max_tokens=1)
    rows = []
    for tokens in options.tokens:
        rounds = range(options.size or 3)
        times = [[pass_seconds(backend, tokens) for backend in engines.values()] for _ in rounds]
        ours, *theirs = map(statistics.median, zip(*times, strict=True))
        others = (f"{seconds * 1000:.0f} ({seconds / ours:.2f} times)" for seconds in theirs)
        rows.append([str(tokens), f"{ours * 1000:.0f}", *others])
    print(f"{options.model}: median milliseconds for a pass, after 256 cached tokens\n")
    harness.print_table(("New tokens", *engines), rows)


if __name__ == "__main__":
    harness.run(main)
