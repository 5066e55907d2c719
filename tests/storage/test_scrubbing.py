import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tercel.storage import Database, Sessions, TurnRecord, Turns, _database
from tests.daemon.support import until

# Closing a file drops all of a process's locks on it, so another process must do the reading.
READ = """
import pathlib, sys
sys.stdout.buffer.write(b"".join(file.read_bytes() for file in pathlib.Path(sys.argv[1]).iterdir()))
"""


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path / "t.db") as database:
        yield database


@pytest.fixture
def on_disk(tmp_path):
    return lambda: subprocess.check_output([sys.executable, "-IS", "-c", READ, tmp_path])


def say(database, session_id, text):
    turns, is_new = Turns(database), Sessions(database).get(session_id) is None
    record = TurnRecord(messages=[{"content": text}], name=text, model="m")
    turns.commit(turns.begin(session_id, lambda: None, new=is_new), record)


def test_a_deleted_sessions_text_leaves_the_files_at_once(database, on_disk, monkeypatch):
    say(database, "a", "zebra " * 5000)
    say(database, "b", "okapi")
    assert b"zebra" in on_disk()
    monkeypatch.setattr(Database, "_schedule", lambda _: None)

    assert Sessions(database).delete("a")

    assert b"zebra" not in on_disk() and b"okapi" in on_disk()


def test_a_reader_delays_only_the_scrubbing(database, on_disk, tmp_path):
    say(database, "a", "zebra")
    with closing(sqlite3.connect(tmp_path / "t.db")) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM tercel_messages").fetchall()

        assert Sessions(database).delete("a")
        first = database._timer
        until(lambda: database._timer not in (first, None))
        say(database, "b", "okapi")
        assert b"zebra" in on_disk()

        reader.rollback()
        until(lambda: b"zebra" not in on_disk())
    with database.read() as connection:
        assert connection.exec_driver_sql("PRAGMA busy_timeout").scalar() == 30_000


@pytest.mark.parametrize("max_bytes", [1 << 30, 1])
def test_stray_copies_go_by_the_close_however_large_the_file(
    database, on_disk, tmp_path, monkeypatch, max_bytes
):
    monkeypatch.setattr(_database, "_MAX_REBUILT_BYTES", max_bytes)
    say(database, "a", "zebra " * 5000)
    with closing(sqlite3.connect(tmp_path / "t.db", isolation_level=None)) as careless:
        careless.execute("PRAGMA secure_delete = OFF")
        careless.execute("DELETE FROM tercel_messages")

    Sessions(database).delete("a")
    until(lambda: database._timer is None)
    database.close()

    assert b"zebra" not in on_disk()
