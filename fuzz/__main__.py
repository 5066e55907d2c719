"""Fuzz one target with atheris: python -m fuzz TARGET [INPUT...] [LIBFUZZER OPTIONS]"""

import random
import re
import sys
from importlib import import_module

import atheris

from fuzz import FOLDER, TARGETS

DEFAULTS = ("-max_total_time=600", "-timeout=10", "-print_final_stats=1")

_VALUE = re.compile(rb'(?<=[:=\[,]) ?("(?:[^"\\]|\\.)*"|[\w.+-]+|\{[^{}]*\}|\[[^\[\]]*\])(?!:)')
_ODD_VALUES = rb"""null true 0 -1 0.5 NaN -Infinity 1e999 "" "a" "\ud800" "\u0000" "{}" [] {} [{}]
    [null] {"\udc00":1} "{\"a\":\"\\ud800\"}" """.split()
_ODD_VALUES += [b"9" * 320, b"[" * 40 + b"]" * 40, b"[" * 260 + b"]" * 260]


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    """Changed bytes seldom leave JSON valid, so half of the mutations swap one whole value."""
    draw = random.Random(seed)
    if draw.random() < 0.5 or not (value := _VALUE.search(data, draw.randint(0, len(data)))):
        return atheris.Mutate(data, max_size)
    return (data[: value.start()] + draw.choice(_ODD_VALUES) + data[value.end() :])[:max_size]


def main(name: str, arguments: list[str]) -> None:
    with atheris.instrument_imports(include=["tercel"]):
        target = import_module(f"fuzz.{name}")

    (corpus := FOLDER / name / "corpus").mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.SEEDS):
        (corpus / f"seed-{number}").write_bytes(seed)
    words = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in target.WORDS)
    (dictionary := corpus.with_name("dictionary")).write_text("".join(f'"{w}"\n' for w in words))

    options = [*DEFAULTS, f"-max_len={target.MAX_BYTES}", f"-dict={dictionary}"]
    options += [f"-artifact_prefix={corpus.parent}/", *arguments]
    if all(argument.startswith("-") for argument in arguments):
        options.append(str(corpus))
    atheris.Setup([sys.argv[0], *options], target.check, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nThe targets are {' and '.join(TARGETS)}.")
    main(sys.argv[1], sys.argv[2:])
