"""Aids for testing programs that use tercel."""

from tercel.testing._scripted import ScriptedBackend

__all__ = ["ScriptedBackend"]
