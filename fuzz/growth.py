"""Look for input whose cost grows faster than its length.

A fuzzer's inputs are too short to show that. So this repeats a part of one, and compares two sizes.
"""

import argparse
import random
import time
from importlib import import_module
from types import ModuleType

from fuzz import FOLDER, TARGETS
from fuzz.cutting import whole

SMALL_BYTES = 4000
FACTOR = 10
# Linear work takes about FACTOR times as long, and quadratic work its square.
MAX_RATIO = 3 * FACTOR
NOISE_SECONDS = 0.05
_PIECE = 16


def in_tokens(data):
    return [data[at : at + _PIECE] for at in range(0, len(data), _PIECE)]


def seconds(target: ModuleType, parts: tuple[bytes, bytes, bytes], size: int) -> float:
    before, unit, after = parts
    data = before + unit * (size // len(unit)) + after
    started = time.process_time()
    for cut in (whole, in_tokens):
        target.read(data, cut)
    return time.process_time() - started


def is_too_slow(target: ModuleType, parts: tuple[bytes, bytes, bytes]) -> bool:
    large = seconds(target, parts, FACTOR * SMALL_BYTES)
    return large > NOISE_SECONDS and large > MAX_RATIO * seconds(target, parts, SMALL_BYTES)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    target = import_module(f"fuzz.{options.target}")
    found = (path.read_bytes() for path in FOLDER.glob(f"{options.target}/corpus/*"))
    inputs = [data for data in (*target.SEEDS, *found) if data]
    deadline, tried, slow = time.monotonic() + options.seconds, 0, 0
    while time.monotonic() < deadline:
        data = random.choice(inputs)
        start = random.randrange(len(data))
        end = start + random.choice((1, 2, random.randint(1, 20), random.randint(1, len(data))))
        parts = data[:start], data[start:end], random.choice((data[end:], b""))
        tried += 1
        if all(is_too_slow(target, parts) for _ in range(2)):  # Once may be the machine's doing.
            slow += 1
            print("Too slow, with the middle part repeated:", parts, flush=True)
    print(f"{slow} of {tried} inputs grew too fast.")
    return 1 if slow else 0


if __name__ == "__main__":
    raise SystemExit(main())
