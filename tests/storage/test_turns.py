import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tercel.errors import StorageError
from tercel.storage import (
    HoldLostError,
    Key,
    KeyTakenError,
    Pause,
    Sessions,
    TurnRecord,
    Turns,
)
from tercel.storage._tables import keys
from tercel.storage._tables import sessions as session_rows

ODD = "nul \0, lone \ud800, pair 🦅, quote '; --"
KEY = Key.of("key", {"prompt": "hi"})


def ignore():
    pass


def said(*texts, **more):
    messages = [{"content": text} for text in texts]
    return TurnRecord(messages=messages, **{"model": "m"} | more)


def pause(session_id="a", pause_id="p"):
    return Pause(pause_id, session_id, "approval", 1.0, [{"name": ODD}], {"step": 1})


def stored(sessions):
    return sessions.messages(sessions.get("a"), 0, 100, 10_000)


def lapse(database):
    with database.write() as connection:
        connection.execute(session_rows.update().values(held_until=1))


@pytest.fixture
def sessions(database):
    return Sessions(database)


@pytest.fixture
def turns(database):
    turns = Turns(database, hold_seconds=3600)
    yield turns
    turns._holds.clear()


def test_any_text_comes_back_as_it_went_in(turns, sessions):
    record = said(ODD, name=ODD, model=ODD, pause=pause(), reply={"text": ODD})
    turns.commit(turns.begin("a", ignore, new=True, key=Key.of(ODD, ODD)), record)

    session = sessions.get("a")
    assert (session.about, stored(sessions)) == ({"name": ODD}, [{"content": ODD}])
    assert sessions.approvals() == sessions.approvals("a") == [("p", "a", 1.0, pause().calls)]
    assert sessions.stats(1).spent[0].model == ODD
    assert (sessions.get(ODD), sessions.find_pause("approval", [ODD])) == (None, None)
    assert (sessions.delete(ODD), turns.stop(ODD), sessions.approvals(ODD)) == (False, False, [])


def test_a_turn_that_fails_to_be_stored_leaves_no_part(turns, sessions):
    turns.commit(turns.begin("a", ignore, new=True), said("1", pause=pause()))

    with pytest.raises(StorageError):
        turns.commit(turns.begin("b", ignore, new=True), said("2", pause=pause("b")))

    assert sessions.get("b").message_count == 0
    assert sessions.stats(1)[:2] == (1, 1)


def test_writers_of_one_session_take_turns(database, sessions):
    sessions.create("a", {})

    def write(_):
        turns = Turns(database)
        for _ in range(5):
            while (hold := turns.begin("a", ignore)) is None:
                time.sleep(0.005)
            seen = hold.session.message_count
            turns.commit(hold, said(seen, seen + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))

    session = sessions.get("a")
    assert [message["content"] for message in stored(sessions)] == list(range(40))
    assert session.turns == 20
    assert sessions.messages(session, 38, 50, 1000) == [{"content": 38}, {"content": 39}]


def test_a_lapsed_hold_is_taken_over_and_can_write_no_more(database, turns, sessions):
    lost = threading.Event()
    stalled = turns.begin("a", lost.set, new=True)
    assert turns.begin("a", ignore) is None

    lapse(database)
    turns.commit(turns.begin("a", ignore), said("second"))

    assert lost.wait(30)
    with pytest.raises(HoldLostError):
        turns.commit(stalled, said("first"))
    assert stored(sessions) == [{"content": "second"}]


def test_a_live_hold_is_renewed(database):
    turns = Turns(database, hold_seconds=0.2)
    hold = turns.begin("a", ignore, new=True)
    lapse(database)

    deadline = time.monotonic() + 30
    while not Turns(database).stop("a"):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    turns.release(hold)


def test_a_turn_is_stopped_from_another_process_and_the_next_is_not(database, turns):
    stopped = threading.Event()
    hold = turns.begin("a", stopped.set, new=True)

    assert Turns(database).stop("a")
    assert stopped.wait(30)
    turns.release(hold)
    assert not Turns(database).stop("a")
    stopped.clear()
    turns._renew_or_stop([turns.begin("a", stopped.set)], renew=False)
    assert not stopped.is_set()


def test_a_key_tells_what_became_of_its_request(database, turns, sessions):
    assert turns.recall(KEY) is None
    turns.release(turns.begin("a", ignore, new=True, key=KEY))
    assert turns.recall(KEY) is None

    hold = turns.begin("a", ignore, key=KEY)
    assert turns.recall(KEY).state == "running"
    assert turns.recall(Key.of("key", {"prompt": "ho"})).state == "other"
    with pytest.raises(KeyTakenError):
        turns.begin("b", ignore, new=True, key=KEY)
    assert sessions.get("b") is None

    lapse(database)
    assert Turns(database).recall(KEY).state == "unfinished"
    turns.save(hold, said("hi", may_have_acted=True))
    lapse(database)
    assert (turns.recall(KEY).state, Turns(database).recall(KEY).state) == ("running", "died")
    with pytest.raises(KeyTakenError):
        turns.begin("a", ignore, key=KEY)
    turns.commit(hold, said("hi", reply={"response": "hello"}))
    assert turns.recall(KEY) == ("done", "a", {"response": "hello"})
    sessions.delete("a")
    assert turns.recall(KEY) == ("died", "a", None)


def test_a_repeat_takes_over_an_unfinished_key_and_shuts_the_first_out(database, turns):
    stalled = turns.begin("a", ignore, new=True, key=KEY)
    lapse(database)

    with pytest.raises(KeyTakenError):
        turns.begin("b", ignore, new=True, key=KEY)
    assert turns.begin("a", ignore, key=KEY)
    with pytest.raises(HoldLostError):
        turns.save(stalled, said("pay", may_have_acted=True))


def test_each_save_replaces_the_last_and_spares_a_new_name(turns, sessions):
    hold = turns.begin("a", ignore, new=True)
    turns.save(hold, said("1", "2", "3", name="first", pause=pause()))
    assert sessions.approvals() == []
    sessions.update("a", {"name": "renamed"})

    turns.commit(hold, said("1", "two", name="first"))

    session = sessions.get("a")
    assert stored(sessions) == [{"content": "1"}, {"content": "two"}]
    assert (session.turns, session.message_count, session.about) == (1, 2, {"name": "renamed"})
    assert sessions.find_pause("approval", ["p"]) is None


def test_sessions_are_listed_by_last_use_once_they_have_a_turn(turns, sessions):
    for name in "abc":
        turns.commit(turns.begin(name, ignore, new=True), said("x", "y", tokens_in=5, tool_calls=1))
    turns.commit(turns.begin("a", ignore), said("z", is_new=False))
    turns.release(turns.begin("unused", ignore, new=True))
    assert sessions.delete("b")

    page, total = sessions.page(0, 10)
    assert ([(one.id, one.turns) for one in page], total) == ([("a", 1), ("c", 1)], 2)
    stats = sessions.stats(30)
    assert stats[:3] == (2, 5, 2)
    assert [sum(column) for column in zip(*(one[2:] for one in stats.spent), strict=True)] == [
        3,
        15,
        0,
        3,
    ]


def test_old_keys_and_unused_sessions_are_swept(database, turns, sessions):
    turns.commit(turns.begin("used", ignore, new=True, key=KEY), said("x"))
    turns.release(turns.begin("unused", ignore, new=True))
    with database.write() as connection:
        connection.execute(keys.update().values(created_at=1))
        connection.execute(session_rows.update().values(created_at=1))

    Turns(database)._sweep()

    assert (turns.recall(KEY), sessions.get("unused")) == (None, None)
    assert sessions.get("used")


def test_a_new_turn_withdraws_the_pause_only_as_it_is_stored(turns, sessions):
    turns.commit(turns.begin("a", ignore, new=True), said("1", pause=pause()))
    turns.commit(turns.begin("b", ignore, new=True), said("1", pause=pause("b", "q")))
    hold = turns.begin("a", ignore)

    with pytest.raises(StorageError):
        turns.commit(hold, said("2", pause=pause("a", "q")))
    assert sessions.find_pause("approval", ["p"]) == pause()

    turns.commit(hold, said("2", pause=pause("a", "r")))
    assert sorted(one.id for one in sessions.approvals()) == ["q", "r"]


@contextmanager
def unconfirmed(database):
    """This thread's writes are committed, but the connection breaks before it is told."""
    write, thread = database.write, threading.current_thread()

    @contextmanager
    def breaking(**options):
        with write(**options) as connection:
            yield connection
        if threading.current_thread() is thread:
            raise StorageError("the connection broke.")

    database.write = breaking
    with pytest.raises(StorageError, match="broke"):
        yield
    del database.write


def test_a_commit_that_was_not_confirmed_is_not_stored_twice(database, turns, sessions):
    hold, record = turns.begin("a", ignore, new=True, key=KEY), said(ODD, reply={"response": "hi"})
    with unconfirmed(database):
        turns.commit(hold, record)

    turns.commit(hold, record)
    turns.release(hold)

    assert (sessions.get("a").message_count, sessions.stats(1).spent[0].requests) == (1, 1)
    assert turns.recall(KEY).state == "done"


def test_a_start_that_was_not_confirmed_spends_no_key_and_no_approval(database, turns, sessions):
    turns.commit(turns.begin("a", ignore, new=True), said("hi", pause=pause()))
    before = sessions.get("a")
    with unconfirmed(database):
        turns.begin("a", ignore, key=KEY)
    hold = turns.begin("a", ignore, key=KEY)
    with unconfirmed(database):
        turns.save(hold, said("pay", name="pay", may_have_acted=True))

    turns.release(hold)

    assert (turns.recall(KEY), sessions.find_pause("approval", ["p"])) == (None, pause())
    assert (sessions.get("a"), stored(sessions)) == (before, [{"content": "hi"}])


def test_a_turn_that_can_never_be_stored_holds_up_no_other(turns, sessions, caplog):
    turns.commit(turns.begin("a", ignore, new=True), said("1", pause=pause()))
    refused, deleted = (turns.begin(name, ignore, new=True) for name in "bc")
    sessions.delete("c")
    turns.commit_later(refused, said("2", pause=pause("b")))
    turns.commit_later(deleted, said("3"))

    assert turns.begin("a", ignore)
    assert turns.unstored == ["b", "c"] and "not stored in b" in caplog.text
