import pytest

from tercel.storage import Database
from tests.postgres import database_url, postgres_server, postgres_url  # noqa: F401


@pytest.fixture
def database(database_url):  # noqa: F811
    with Database(database_url) as database:
        yield database
