import errno
import io
import json

import pytest
from pydantic import BaseModel

from tercel import Agent, Router, TercelConfigError, tool
from tercel.testing import ScriptedBackend

ADD = "[add(a=1, b=2)]"


def add(a: int, b: int) -> int:
    return a + b


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


@pytest.fixture
def record(path):
    def record(request, *replies, history=None):
        agent = Agent([add], model=ScriptedBackend(replies), max_steps=3, record=path)
        return agent.run(request, history=history)

    return record


@pytest.fixture
def replay(path):
    def replay(request, tools=(add,), history=None):
        return Agent(tools, model=f"replay:{path}", max_steps=3).run(request, history=history)

    return replay


@pytest.mark.parametrize(
    "replies",
    [["Hello."], ["[]", "Hello."], ["[add(a=1)]", ADD, "It is 3."], [ADD, ADD, "It is 3."]],
)
@pytest.mark.parametrize("text", ["Go", "Łódź\u2028\n\x85", "half \ud800"], ids=ascii)
def test_a_replay_gives_what_was_recorded(record, replay, text, replies):
    def outline(result):
        return result.status, result.text, [c.result for c in result.calls], result.replies

    recorded = record(text, *replies)

    assert outline(replay(text)) == outline(recorded)
    assert recorded.status == "final"


def test_requests_replay_in_any_order_and_the_latest_recording_wins(record, replay):
    for text, reply in [("a", "Old."), ("b", "Bee."), ("a", "New.")]:
        record(text, reply)

    assert [replay(text).text for text in "bab"] == ["Bee.", "New.", "Bee."]


def test_the_same_words_later_in_a_conversation_are_another_request(record, replay):
    record("Again", "Twice.", history=record("Again", "Once.").messages)

    first = replay("Again")

    assert (first.text, replay("Again", history=first.messages).text) == ("Once.", "Twice.")


def test_replayed_calls_run_todays_tools_and_are_checked_against_them(record, replay):
    def multiply(a: int, b: int):
        return a * b

    def negate(a: int):
        return -a

    record("Go", ADD, "Done.")

    assert replay("Go", [tool(multiply, name="add")]).calls[0].result == 2
    assert replay("Go", [tool(negate, name="add")]).error.code == "E_UNEXPECTED_ARG"


def test_an_unrecorded_request_is_an_error_with_a_hint(record, replay):
    record("Go", "Gone.")

    error = replay("Stop").error

    assert (error.code, "record" in error.hint) == ("E_BACKEND_PROTOCOL", True)


def test_extraction_is_replayed(path):
    class Guest(BaseModel):
        name: str

    Router(ScriptedBackend(['{"name": "Ada"}']), record=path).extract("Ada", Guest)

    assert Router(f"replay:{path}").extract("Ada", Guest) == Guest(name="Ada")


def test_a_file_of_format_1_stays_readable(path, replay):
    moment = {"task": "auto", "said": ["Go"], "step": 0}
    line = {"version": 1, "moment": moment, "outcome": {"kind": "clarify", "text": "Where?"}}
    path.write_text(json.dumps(line))

    result = replay("Go")

    assert (result.status, result.text) == ("clarify", "Where?")


def test_recording_goes_on_after_an_editor_dropped_the_last_newline(path, record, replay):
    record("a", "One.")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().rstrip())

    record("b", "Two.")

    assert [replay(text).text for text in "ab"] == ["One.", "Two."]


def test_a_file_in_utf_16_is_replayed_but_not_appended_to(path, record, replay):
    record("a", "One.")
    path.write_text(path.read_text(), "utf-16")

    with pytest.raises(TercelConfigError):
        record("b", "Two.")
    assert replay("a").text == "One."


def test_a_recording_stays_where_it_began(path, replay, monkeypatch):
    monkeypatch.chdir(path.parent)
    agent = Agent(model=ScriptedBackend(["One."]), record=path.name)
    (path.parent / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")

    agent.run("a")

    assert replay("a").text == "One."


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("my notes", "line 1, is not JSON"),
        ("\n[1]", "line 2, is not a recorded decision"),
        ('{"version": 2}', "upgrade"),
        (
            '{"version": 1, "moment": {"task": "auto", "said": ["Go"], "step": 0}, '
            '"outcome": {"kind": "calls"}}',
            "when there are calls",
        ),
    ],
)
def test_a_file_that_is_no_recording_is_neither_played_nor_changed(
    path, record, replay, text, problem
):
    path.write_text(text)

    for use in (record, replay):
        with pytest.raises(TercelConfigError, match=problem):
            use("Go")
    assert path.read_text() == text


def test_a_path_that_cannot_be_used_raises_at_once(tmp_path):
    missing = tmp_path / "no" / "run.jsonl"

    with pytest.raises(TercelConfigError, match="cannot write"):
        Router(ScriptedBackend([]), record=missing)
    with pytest.raises(TercelConfigError, match="cannot read"):
        Router(f"replay:{missing}")


def test_a_recording_is_private_and_one_in_a_code_page_is_refused(path, record, replay):
    record("café", "Voilà.")
    path.write_bytes(path.read_text("utf-8").encode("cp1252"))

    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(TercelConfigError, match="is not UTF-8"):
        replay("café")


def test_a_full_disk_tears_no_line_and_loses_no_result(path, record, replay, monkeypatch):
    class Filling(io.FileIO):
        def write(self, data):
            if (room := limit - self.tell()) <= 0:
                raise OSError(errno.ENOSPC, "No space left")
            return super().write(data[:room])

    def open_file(file, mode, _buffering, opener):
        return Filling(file, mode, opener=opener)

    record("Hi", "Hello.")
    limit = path.stat().st_size + 350
    with monkeypatch.context() as patch:
        patch.setattr("tercel.backends._replay.open", open_file, raising=False)
        result = record("Add", ADD, "It is 3.")

    assert (result.status, result.calls[0].result) == ("error", 3)
    assert "No space left" in result.error.message
    assert replay("Hi").text == "Hello."
