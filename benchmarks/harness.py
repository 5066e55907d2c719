"""What the benchmarks share: options, case files, a clean cache, and tables."""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from tercel import TercelConfigError, TercelError
from tercel._settings import cache_dir
from tercel.evals._statistics import Estimate
from tercel.models import DEFAULT_MODEL

ROOT = Path(__file__).parents[1]


def parser_for(description: str | None, model: str | None = None) -> argparse.ArgumentParser:
    """The options of every benchmark that runs a model."""
    parser = argparse.ArgumentParser(description=description)
    model = model or os.environ.get("TERCEL_MODEL") or DEFAULT_MODEL
    parser.add_argument("--model", default=model, help="a model's spec")
    parser.add_argument("--size", type=positive, help="run only this many cases of each set")
    return parser


def add_bfcl(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("BFCL_DATA"), help="BFCL's wheel, or $BFCL_DATA"
    )
    parser.add_argument("--seed", type=int, default=0, help="picks the sample")


def add_split(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split", choices=("tune", "report"), default="report")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def require_data(data: Path | None) -> Path:
    if data is None:
        raise TercelConfigError(
            "these cases come from BFCL.",
            hint="run `pip download --no-deps bfcl-eval==2026.3.23`, and pass --data WHEEL.",
        )
    return data


def read_jsonl(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@contextmanager
def empty_cache() -> Iterator[str]:
    """A folder for `TERCEL_CACHE`. Not in the system's temporary folder, which may be memory."""
    cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=cache_dir()) as folder:
        yield folder


@contextmanager
def only_models_cached() -> Iterator[None]:
    """Hide the prompts and vectors of earlier runs, which would make new tools look known."""
    models = cache_dir() / "models"
    models.mkdir(parents=True, exist_ok=True)
    with empty_cache() as folder:
        Path(folder, "models").symlink_to(models, target_is_directory=True)
        with patch.dict(os.environ, TERCEL_CACHE=folder):
            yield


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def percent(rate: Estimate) -> str:
    """`rate` with its interval, as in `84% (71% to 92%)`."""
    return f"{rate.value:.0%} ({rate.low:.0%} to {rate.high:.0%})"


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print Markdown that also reads well as it is."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, ["-" * width for width in widths], *rows):
        print("|", " | ".join(map(str.ljust, row, widths)), "|")
    print()


def run(main: Callable[[], None]) -> None:
    try:
        main()
    except TercelError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
