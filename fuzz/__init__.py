"""Fuzzers for the code that reads what a model or a server wrote."""

from pathlib import Path

TARGETS = ("calls", "streams")
FOLDER = Path(__file__).parent.parent / "build" / "fuzz"
