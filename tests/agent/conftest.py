import threading

import pytest


@pytest.fixture
def gate():
    """An event for a tool or a model to hang on. It opens when the test ends."""
    event = threading.Event()
    yield event
    event.set()
