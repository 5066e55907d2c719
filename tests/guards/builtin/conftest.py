import pytest

from tercel import Agent
from tercel.testing import ScriptedBackend


@pytest.fixture
def run():
    """Run an agent whose model says `replies`, and return its result."""

    def run(*replies, history=None, **options):
        return Agent(model=ScriptedBackend(replies), **options).run("Go", history=history)

    return run
