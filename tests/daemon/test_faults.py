"""A database that goes away, is locked, full, read-only or damaged, under a running daemon."""

import os
import sqlite3
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import sqlalchemy as sa

from tercel.errors import StorageError
from tercel.storage import Database
from tests.daemon.support import (
    EXTENDED,
    ONCE,
    SEND,
    STREAM,
    Talker,
    chat,
    events,
    messages,
    new_session,
    post,
    refusal,
    until,
)

UNAVAILABLE, NOT_STORED = (503, "E_STORAGE"), (507, "turn_not_stored")


class Stopped:
    reason, words = "the database does not answer", "postgresql"

    def __init__(self, server):
        self.database = Database(server.new_database())
        self.begin, self.end = server.stop, server.start


class Locked:
    reason, words = "the database cannot be written", "locked"

    def __init__(self, path):
        self.database = Database(path)
        self._path, self._other, self._patch = path, None, pytest.MonkeyPatch()

    def begin(self):
        self._patch.setattr("tercel.storage._database._BUSY_SECONDS", 0.1)
        self._other = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        self._other.execute("BEGIN IMMEDIATE")

    def end(self):
        self._patch.undo()
        if self._other:
            self._other.close()


class Full:
    """The file may not grow, and a row of ballast for each write leaves its pages no room."""

    reason, words = "the database cannot be written", "disk is full"

    def __init__(self, path):
        self.database, self._pages = Database(path), 2**30
        sa.event.listen(self.database.engine, "checkout", self._limit)
        with self.database.write() as connection:
            connection.exec_driver_sql("CREATE TABLE ballast (data)")
            for change in ("INSERT", "UPDATE"):
                connection.exec_driver_sql(
                    f"CREATE TRIGGER on_{change} AFTER {change} ON tercel_sessions "
                    "BEGIN INSERT INTO ballast VALUES (zeroblob(65536)); END"
                )

    def _limit(self, connection, *_):
        connection.execute(f"PRAGMA max_page_count = {self._pages}")

    def begin(self):
        self._pages = 1  # SQLite takes the present size for any less.

    def end(self):
        self._pages = 2**30


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr("tercel.daemon.turns._session_turn.STORE_SECONDS", 0)
    monkeypatch.setattr("tercel.storage._turns._BRIEF_SECONDS", 0.05)


@pytest.fixture(params=[Locked, Full, pytest.param(Stopped, marks=pytest.mark.servers)])
def fault(request, tmp_path):
    kind = request.param
    fault = kind(request.getfixturevalue("postgres_server") if kind is Stopped else tmp_path / "db")
    yield fault
    fault.end()
    fault.database.close()


@pytest.fixture
def client(fault, serve):
    return serve(lambda _: SEND, database=fault.database, max_steps=1)


def reason(client):
    return client.get("/v1/ready").json().get("reason")


def recovered(client, fault):
    fault.end()
    until(lambda: reason(client) is None)


def breaking_after_the_tool(fault, mailbox, pool, send):
    mailbox.may_finish.clear()
    running = pool.submit(send)
    until(lambda: mailbox.sent)
    fault.begin()
    mailbox.may_finish.set()
    return running


def results(client, session_id):
    return [one["content"] for one in messages(client, session_id) if one["role"] == "tool"]


def test_no_tool_runs_while_nothing_can_be_stored(client, fault, mailbox):
    session_id = chat(client)["session_id"]
    fault.begin()

    refused = [post(client), post(client, STREAM | ONCE, session_id=session_id)]

    assert [refusal(one) for one in refused] == [UNAVAILABLE] * 2
    assert fault.words in refused[0].json()["error"]
    assert (reason(client), mailbox.sent) == (fault.reason, ["a"])
    assert client.get("/v1/health").status_code == 200
    recovered(client, fault)
    chat(client, headers=ONCE, session_id=session_id)
    assert results(client, session_id) == ["sent", "sent"]


def test_a_short_fault_only_delays_the_reply(client, fault, mailbox, pool, monkeypatch):
    monkeypatch.setattr("tercel.daemon.turns._session_turn.STORE_SECONDS", 600)
    running = breaking_after_the_tool(fault, mailbox, pool, lambda: chat(client))
    turns = client.app.state.daemon.turns
    until(lambda: any(hold.offered.reply for hold in turns._own()))
    until(lambda: fault.database.has_failed)

    fault.end()

    assert (results(client, running.result()["session_id"]), mailbox.sent) == (["sent"], ["a"])


@pytest.mark.parametrize("kind", [EXTENDED, STREAM], ids=["plain", "stream"])
def test_a_turn_whose_tool_ran_is_stored_when_the_fault_ends(client, fault, mailbox, pool, kind):
    running = breaking_after_the_tool(fault, mailbox, pool, lambda: post(client, kind | ONCE))
    response = running.result()

    if kind is STREAM:
        assert events(response.text)[-1][1].startswith("error[turn_not_stored]")
    else:
        assert (refusal(response), refusal(post(client))) == (NOT_STORED, UNAVAILABLE)
    assert refusal(post(client, ONCE)) in (UNAVAILABLE, (409, "idempotency_in_progress"))
    assert reason(client) == fault.reason
    fault.end()
    until(lambda: results(client, response.headers["X-Hawk-Session-ID"]) == ["sent"])
    assert (chat(client, headers=ONCE)["response"], mailbox.sent) == ("sent", ["a"])


def test_a_turn_with_no_effect_leaves_nothing_and_frees_its_key(fault, serve, pool):
    client = serve(Talker(["...", "Again."]), database=fault.database)
    session_id = new_session(client)
    running = pool.submit(post, client, STREAM | ONCE, session_id=session_id)
    until(lambda: client.model.talking)

    fault.begin()
    client.model.let_go.set()

    assert events(running.result().text)[-1][1].startswith("error[E_STORAGE]")
    recovered(client, fault)
    chat(client, headers=ONCE, session_id=session_id)
    assert [one["content"] for one in messages(client, session_id)] == ["Go", "Again."]


def test_an_approval_outlasts_a_fault_and_runs_its_call_once(client, fault, mailbox, pool):
    paused = chat(client, autonomy="supervised")

    def approve():
        return client.post(f"/v1/approvals/{paused['approval_id']}", json={"approved": True})

    client.headers.update(EXTENDED)
    fault.begin()
    assert (refusal(approve()), mailbox.sent) == (UNAVAILABLE, [])
    recovered(client, fault)

    assert refusal(breaking_after_the_tool(fault, mailbox, pool, approve).result()) == NOT_STORED

    recovered(client, fault)
    assert refusal(approve()) == (404, "approval_not_found")
    assert (results(client, paused["session_id"]), mailbox.sent) == (["sent"], ["a"])


@pytest.mark.parametrize("earlier", [[], ["a"]], ids=["first", "second"])
def test_a_call_that_cannot_be_recorded_does_not_start(fault, serve, mailbox, earlier):
    def model(_):
        if mailbox.sent != earlier:
            return SEND
        fault.begin()
        return '[send(text="b")]'

    client = serve(model, database=fault.database)
    session_id = new_session(client)

    response = post(client, session_id=session_id)

    assert (refusal(response), mailbox.sent) == (NOT_STORED if earlier else UNAVAILABLE, earlier)
    recovered(client, fault)
    assert results(client, session_id) == ["sent" for _ in earlier]
    assert bool(messages(client, session_id)) == bool(earlier)


def test_a_stop_names_the_turns_that_it_could_not_store(client, fault, mailbox, pool, caplog):
    response = breaking_after_the_tool(fault, mailbox, pool, lambda: post(client)).result()

    client.app.state.daemon.turns.close()

    assert f"not stored in {response.headers['X-Hawk-Session-ID']}" in caplog.text


def test_a_writer_does_not_wait_out_the_patience_of_those_before_it(tmp_path, pool):
    def write(wait_seconds):
        with fault.database.write(wait_seconds=wait_seconds):
            return "written"

    (fault := Locked(tmp_path / "db")).begin()
    patient = pool.submit(write, 600)
    until(fault.database._writing.locked)

    with pytest.raises(StorageError, match=r"is locked.*\n.*another program"):
        write(0)

    fault.end()
    assert patient.result() == "written"
    fault.database.close()


@contextmanager
def unprivileged():
    """Root may write anywhere."""
    is_root = os.geteuid() == 0
    if is_root:
        os.seteuid(65534)
    try:
        yield
    finally:
        if is_root:
            os.seteuid(0)


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
@pytest.mark.parametrize("name", ["tercel.db", "new.db", "new/tercel.db"])
def test_a_daemon_does_not_start_on_a_read_only_folder(serve, name):
    serve()  # Whatever is imported late, the other user may be unable to read.
    with tempfile.TemporaryDirectory() as folder:
        Database(path := Path(folder, "tercel.db")).close()
        path.chmod(0o444)
        path.parent.chmod(0o555)

        with unprivileged(), pytest.raises(StorageError, match=r"\.db.*\n.*TERCEL_DATA"):
            serve(database=Path(folder, name))


def test_a_file_that_turns_read_only_is_written_again_once_it_may_be(serve, mailbox):
    client = serve([SEND], max_steps=1)
    with client.app.state.daemon.database.read() as connection:
        connection.exec_driver_sql("PRAGMA query_only = ON")  # As if opened while it was.

    refused = post(client)

    assert (refusal(refused), mailbox.sent) == (UNAVAILABLE, [])
    assert "let this user write" in refused.json()["details"]
    assert (reason(client), chat(client)["response"]) == (None, "sent")


def test_a_damaged_table_stops_the_turns_and_says_what_to_do(serve, mailbox, tmp_path):
    client = serve(lambda _: SEND, database=(path := tmp_path / "db"), max_steps=1)
    session_id = chat(client)["session_id"]
    client.app.state.daemon.database.close()
    with closing(sqlite3.connect(path)) as other:
        where = "FROM sqlite_master, pragma_page_size WHERE name = 'tercel_messages'"
        (offset,) = other.execute(f"SELECT (rootpage - 1) * page_size {where}").fetchone()
        other.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 512)

    read = client.get(f"/v1/sessions/{session_id}/messages")

    assert (refusal(read), "restore a backup" in read.json()["details"]) == (UNAVAILABLE, True)
    assert [refusal(post(client)) for _ in range(2)] == [UNAVAILABLE] * 2
    assert (reason(client), mailbox.sent) == ("the database cannot be written", ["a"])


@pytest.mark.parametrize("rest", [b"", b"\xff"], ids=["json", "utf-8"])
def test_a_damaged_value_is_not_quoted_and_spoils_only_its_session(serve, rest, caplog):
    client = serve(lambda _: "Hi.")
    session_id = chat(client)["session_id"]
    with client.app.state.daemon.database.write() as connection:
        damage = "UPDATE tercel_messages SET data = CAST(? AS TEXT)"
        connection.exec_driver_sql(damage, (b'{"content":"Private' + rest,))

    refused = post(client, session_id=session_id)

    assert refusal(refused) == UNAVAILABLE
    assert "restore a backup" in refused.text and "Private" not in refused.text + caplog.text
    assert client.delete(f"/v1/sessions/{session_id}").status_code == 204
    assert (chat(client)["response"], reason(client)) == ("Hi.", None)
