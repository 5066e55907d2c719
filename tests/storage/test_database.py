import errno
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tercel import TercelConfigError
from tercel.errors import StorageError
from tercel.memory import Memory
from tercel.storage import Database, Key, Sessions, Turns, marks_file, open_engine, read_url
from tercel.storage._database import VERSION_TABLE
from tercel.storage._tables import FULL_TEXT, metadata
from tests.backends.servers import free_port
from tests.daemon.support import until
from tests.memory.doubles import WordEncoder, contents

OPEN_ON_CUE = """
import sys, alembic.command
from tercel.storage import Database
print(flush=True)
sys.stdin.read()
Database(sys.argv[1]).close()
"""


def make_version_0002(connection):
    """Make the released sample's tables, empty, in either kind of database."""
    sample = Path(__file__).parents[1] / "compatibility" / "samples" / "database-0002.db"
    source, tables = (
        sa.create_engine(f"sqlite:///{sample.as_uri()}?immutable=1&uri=true"),
        sa.MetaData(),
    )
    tables.reflect(source, only=lambda name, _: not name.startswith("tercel_memory_text"))
    source.dispose()
    for table in tables.tables.values():
        for column in table.columns:
            column.type = column.type.as_generic()
    tables.create_all(connection)
    for statement in FULL_TEXT[connection.dialect.name]:
        connection.exec_driver_sql(statement)
    connection.execute(tables.tables[VERSION_TABLE].insert().values(version_num="0002"))
    return tables.tables


def test_the_migrations_make_the_tables_that_the_code_expects(database_url):
    def is_declared(name, kind, _parents):  # Each database has its own full-text tables.
        return kind != "table" or not name.startswith("tercel_memory_text")

    options = {"version_table": VERSION_TABLE, "include_name": is_declared}
    engine = open_engine(read_url(database_url))
    with engine.begin() as connection:
        make_version_0002(connection)
    engine.dispose()
    with Database(database_url) as database, database.read() as connection:
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, metadata) == []


@pytest.mark.slow
def test_processes_that_start_together_all_get_the_database(database_url):
    words = [sys.executable, "-c", OPEN_ON_CUE, database_url]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    processes = [subprocess.Popen(words, **pipes) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()

    assert [(one.stderr.read(), one.wait()) for one in processes] == [(b"", 0)] * 3
    with Database(database_url) as database:
        assert Sessions(database).page(0, 1) == ([], 0)


def test_a_newer_database_is_refused_and_left_alone(database, database_url):
    with database.write() as connection:
        connection.execute(sa.text(f"UPDATE {VERSION_TABLE} SET version_num = '9999'"))

    with pytest.raises(StorageError, match=r"newer tercel: its version is 9999.*\n.*upgrade"):
        Database(database_url)
    with database.read() as connection:
        assert connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}")) == "9999"


def test_a_migration_that_fails_leaves_nothing(database_url):
    engine = sa.create_engine(database_url)
    with engine.begin() as connection:
        connection.execute(sa.text("CREATE TABLE tercel_usage (in_the_way integer)"))

    with pytest.raises(StorageError, match="already exists"):
        Database(database_url)
    assert sa.inspect(engine).get_table_names() == ["tercel_usage"]
    engine.dispose()


def test_the_default_is_a_private_file_in_the_data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TERCEL_DATA", str(tmp_path / "new folder?"))

    Database().close()

    mode = (tmp_path / "new folder?" / "tercel.db").stat().st_mode & 0o777
    assert mode == 0o600 or os.name != "posix"


def test_a_tilde_in_the_data_folder_is_the_home_for_every_file(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("TERCEL_DATA", "~/data")

    Database().close()

    assert (tmp_path / "data" / "tercel.db").exists()
    assert marks_file() == tmp_path / "data" / "marks.jsonl"


@pytest.mark.parametrize("url", ["sqlite://", "sqlite:///:memory:"])
def test_a_database_in_memory_keeps_what_it_is_given(url):
    with Database(url) as database:
        Sessions(database).create("a", {})

    assert Sessions(database).get("a").id == "a"


@pytest.mark.parametrize(
    ("url", "cause"),
    [("mysql://x/y", '"mysql"'), ("postgresql://x:port/y", "cannot be read"), (" ", "empty")],
)
def test_a_url_that_cannot_work_is_the_callers_mistake(url, cause):
    with pytest.raises(TercelConfigError, match=cause):
        Database(url)


def test_a_file_of_another_kind_is_named_and_left_alone(tmp_path):
    (path := tmp_path / "notes.txt").write_text("Not a database, but dear to someone.\n" * 9)

    with pytest.raises(StorageError, match=r"notes\.txt.*not a database"):
        Database(path)
    assert path.read_text().startswith("Not a database")


def test_a_server_that_is_down_is_named_without_its_password():
    with pytest.raises(StorageError, match=r"127\.0\.0\.1") as caught:
        Database(f"postgres://me:open-sesame@127.0.0.1:{free_port()}/x?password=open-sesame")

    assert "sesame" not in str(caught.value)


def test_a_write_returns_only_after_a_sync_that_began_after_it(tmp_path, monkeypatch):
    database, synced = Database(tmp_path / "t.db"), []
    all_committed = threading.Event()

    def fsync(log):
        assert log.name.endswith("t.db-wal")
        covered = {one.id for one in Sessions(database).page(0, 99)[0]}
        assert all_committed.wait(60)
        synced.append(covered)

    def write(name):
        Sessions(database).create(name, {})
        return any(name in covered for covered in synced)

    monkeypatch.setattr("os.fsync", fsync)
    with database, ThreadPoolExecutor(12) as pool:
        were_synced = pool.map(write, "abcdefghijkl")
        until(lambda: Sessions(database).page(0, 1)[1] == 12)
        all_committed.set()

        assert all(were_synced)
    assert len(synced) <= 3


def test_a_sync_that_fails_is_a_write_that_fails(tmp_path, monkeypatch):
    def fsync(_):
        raise OSError(errno.EIO, "Input/output error")

    with Database(tmp_path / "t.db") as database:
        monkeypatch.setattr("os.fsync", fsync)
        with pytest.raises(StorageError, match="Input/output error"):
            Sessions(database).create("a", {})


def test_what_version_0002_stored_is_converted(database_url):
    note = {"role": "assistant", "content": "x" * 5000, "note": True, "outcome": {"status": "tool"}}
    rows = {
        "sessions": [
            ("a", '{"metadata":{"memory_scope":"zoë"}}', 1, 1, 1, 2, 0, None, None, False)
        ],
        "messages": [("a", 0, json.dumps(note)), ("a", 1, '{"damaged')],
        "keys": [(*Key.of("k", ""), "a", "dead", 1, None)],
        "memory_scopes": [(1, '"project"', 1, 1)],
        "memory_nodes": [(1, 1, "n", 1, True, 1, "d", "fact", '"p"', '{"content":"It stopped"}')],
    }
    engine = open_engine(read_url(database_url))
    with engine.begin() as connection:
        tables = make_version_0002(connection)
        for name, values in rows.items():
            connection.execute(tables[f"tercel_{name}"].insert().values(values))
    engine.dispose()

    with Database(database_url) as database:
        sessions, memory = Sessions(database), Memory(database, encoder=WordEncoder())
        (whole,) = sessions.messages(sessions.get("a"), 0, 1, 1)

        assert whole["outcome"] == {"status": "tool", "content": note["content"]}
        assert len(whole["content"]) == 4000
        assert Turns(database).recall(Key.of("k", "")).state == "died"
        assert contents(memory.recall("stop", project="p")) == ["It stopped"]
        sessions.withhold([("a", 0, "n")])
        assert sessions.withheld("zoë", ["n"]) == {("a", 0)}
