"""A real PostgreSQL for tests, on a loopback port. A conftest imports its three fixtures."""

import itertools
import os
import shutil
import signal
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


@contextmanager
def running_server():
    folder, user, port = programs(), unprivileged(), free_port()
    # Not under pytest's own folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="tercel-postgres-") as home:
        if user:
            os.chown(home, user["user"], user["group"])
        data, log = Path(home, "data"), Path(home, "log")
        create = [folder / "initdb", data, "--username=tercel", "--auth=trust", "--no-sync"]
        made = subprocess.run([*create, "-E", "UTF8", "--locale=C"], capture_output=True, **user)
        assert made.returncode == 0, made.stderr
        start = [
            folder / "postgres",
            "-D",
            data,
            "-F",
            "-h",
            "127.0.0.1",
            "-p",
            str(port),
            "-k",
            "",
        ]
        with log.open("wb") as output:
            process = subprocess.Popen(start, stdout=output, stderr=output, **user)
        try:
            url = f"postgresql://tercel@127.0.0.1:{port}/postgres"
            deadline = time.monotonic() + START_SECONDS
            while not accepts(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    pytest.fail(f"PostgreSQL did not start:\n{log.read_text(errors='replace')}")
                time.sleep(0.05)
            yield url
        finally:
            process.send_signal(signal.SIGINT if os.name == "posix" else signal.SIGTERM)
            process.wait(START_SECONDS)


def accepts(url):
    import psycopg

    try:
        psycopg.connect(url).close()
    except psycopg.OperationalError:
        return False
    return True


@pytest.fixture(scope="session")
def postgres_server():
    with running_server() as url:
        yield url


@pytest.fixture
def postgres_url(postgres_server):
    """The URL of an empty database. It is a schema, which is far quicker to make."""
    import psycopg

    name = next(names)
    with psycopg.connect(postgres_server, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {name}")
    return f"{postgres_server}?options=-csearch_path%3D{name}"


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.servers)])
def database_url(request, tmp_path):
    """The URL of an empty database, of each kind in turn."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'tercel.db'}"
    return request.getfixturevalue("postgres_url")
