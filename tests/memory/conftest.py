import pytest

from tercel.memory import Memory
from tests.memory.doubles import WordEncoder
from tests.postgres import database_url, postgres_server, postgres_url  # noqa: F401


@pytest.fixture
def encoder():
    return WordEncoder()


@pytest.fixture
def memory(database_url, encoder):  # noqa: F811
    with Memory(database_url, encoder=encoder) as memory:
        yield memory


@pytest.fixture
def other(database_url):  # noqa: F811
    """The same database, with connections and a cache of its own."""
    with Memory(database_url, encoder=WordEncoder()) as memory:
        yield memory


@pytest.fixture
def local(encoder):
    """For what does not depend on the kind of database."""
    return Memory("sqlite://", encoder=encoder)
