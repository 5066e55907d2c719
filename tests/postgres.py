"""A real PostgreSQL for tests, on a loopback port. A conftest imports its three fixtures."""

import itertools
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest

from tests.backends.servers import INSTALLED, START_SECONDS, free_port

DEBIAN = Path("/usr/lib/postgresql")
names = (f"test_{number}" for number in itertools.count())


@cache
def programs():
    """The folder of the first PostgreSQL whose programs the server's user may run."""
    folders = [INSTALLED / "postgresql/bin", *sorted(DEBIAN.glob("*/bin"), reverse=True)]
    folders += [Path(found).parent] if (found := shutil.which("initdb")) else []
    for folder in folders:
        try:
            version = [folder / "initdb", "--version"]
            subprocess.run(version, check=True, capture_output=True, **unprivileged())
        except (OSError, subprocess.CalledProcessError):
            continue
        return folder
    reason = "there is no PostgreSQL in .servers, /usr/lib/postgresql or PATH; see .ci/run"
    if os.environ.get("TERCEL_REQUIRE_SERVERS"):
        pytest.fail(reason)
    pytest.skip(reason)


def unprivileged():
    """PostgreSQL refuses to run as root."""
    if not hasattr(os, "geteuid") or os.geteuid() != 0:
        return {}
    import pwd

    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": [], "cwd": "/"}


class Server:
    """One cluster, which keeps its port and its data from one start to the next."""

    def __init__(self, home):
        self.folder, self.user, self.port = programs(), unprivileged(), free_port()
        self.url = f"postgresql://tercel@127.0.0.1:{self.port}/postgres"
        self.data, self.log, self.process = home / "data", home / "log", None
        if self.user:
            os.chown(home, self.user["user"], self.user["group"])
        plain = ["--auth=trust", "--no-sync", "-E", "UTF8", "--locale=C"]
        self.run("initdb", self.data, "--username=tercel", *plain)

    def run(self, program, *arguments):
        done = subprocess.run([self.folder / program, *arguments], capture_output=True, **self.user)
        assert done.returncode == 0, done.stderr

    def start(self):
        if self.process:
            return
        address = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        command = [self.folder / "postgres", "-D", self.data, "-F", *address]
        with self.log.open("wb") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output, **self.user)
        deadline = time.monotonic() + START_SECONDS
        while not accepts(self.url):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.kill()
                self.process = None
                pytest.fail(f"PostgreSQL did not start:\n{self.log.read_text(errors='replace')}")
            time.sleep(0.05)

    def stop(self):
        """Break off every connection, and stop."""
        if self.process:
            self.run("pg_ctl", "stop", "-D", self.data, "--mode=fast", "--no-wait")
            self.process.wait(START_SECONDS)
            self.process = None

    def new_database(self):
        """The URL of an empty database. It is a schema, which is far quicker to make."""
        import psycopg

        name = next(names)
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{self.url}?options=-csearch_path%3D{name}"


@contextmanager
def running_server():
    # Not under pytest's own folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="tercel-postgres-") as home:
        server = Server(Path(home))
        try:
            server.start()
            yield server
        finally:
            server.stop()


def accepts(url):
    import psycopg

    try:
        psycopg.connect(url).close()
    except psycopg.OperationalError:
        return False
    return True


@pytest.fixture(scope="session")
def postgres_server():
    with running_server() as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    return postgres_server.new_database()


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.servers)])
def database_url(request, tmp_path):
    """The URL of an empty database, of each kind in turn."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'tercel.db'}"
    return request.getfixturevalue("postgres_url")
