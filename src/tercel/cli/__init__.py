"""The `tercel` command."""

from tercel.cli._main import main

__all__ = ["main"]
