"""Ctrl-C at each point where Python could deliver it to a wait."""

import gc
import sys
import threading
from concurrent.futures import Future
from itertools import count

import pytest

from tercel import _effects, _runtime

# More calls than it takes to get into a wait, so the last ones are those that follow it.
POINTS = range(1, 90)


def interrupted(function, point):
    """Call `function`, and raise `KeyboardInterrupt` as its `point`th call begins or returns."""
    calls = count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and next(calls) == point:
            raise KeyboardInterrupt

    gc.disable()  # A finaliser would swallow it.
    sys.setprofile(profile)
    try:
        return function()
    finally:
        sys.setprofile(None)
        gc.enable()


@pytest.fixture(autouse=True)
def short_polls(monkeypatch):
    for module in (_runtime, _effects):
        monkeypatch.setattr(module, "SIGNAL_POLL_SECONDS", 0.001)


def test_the_wait_for_a_tool_ends_with_the_interrupt_itself():
    for point in POINTS:
        with pytest.raises(KeyboardInterrupt):
            interrupted(lambda: _runtime.settle(Future()), point)


def test_the_wait_at_the_exit_gives_up_the_side_effects():
    for point in POINTS:
        with _effects.side_effect('tool "hang"', threading.Event()):
            assert interrupted(_effects.wait_for_effects, point) is False
            assert _effects.wait_for_effects() is True
