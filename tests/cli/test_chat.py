import json
import queue
import runpy
import threading

import pytest

from tercel import BackendError
from tercel.testing import ScriptedBackend

CHAT = ("chat", "--tools", "tools.py")


@pytest.fixture
def keys(monkeypatch):
    """Type lines, or press a key that raises; then Ctrl-D."""

    def press(*lines):
        pending = iter(lines)

        def read(prompt):
            if isinstance(line := next(pending, EOFError), str):
                return line
            raise line

        monkeypatch.setattr("builtins.input", read)

    return press


def failing_on(word, error):
    def reply(prompt):
        if word in prompt:
            raise error
        return "Fine."

    return ScriptedBackend(reply)


def test_piped_lines_are_turns_of_one_conversation(tercel, script):
    backend = script("[add(a=190, b=23)]", "You are welcome.")
    outcome = tercel(*CHAT, stdin=b"Add them up\n\nThanks")
    assert (outcome.code, outcome.out) == (0, "213\nYou are welcome.\n")
    assert "Add them up" in backend.prompts[1]
    assert "213" in backend.prompts[1]


def test_json_is_one_line_a_turn(tercel, script):
    script("[add(a=1, b=2)]", "Bye.")
    lines = tercel(*CHAT, "--json", stdin=b"one\n/help\ntwo\n").out.splitlines()
    assert [json.loads(line)["text"] for line in lines] == ["3", "Bye."]


def test_exit_leaves_the_rest_unread(tercel, script):
    script("One.", "Two.")
    assert tercel(*CHAT, stdin=b"one\n/exit\ntwo\n").out == "One.\n"


def test_failed_turn_is_forgotten_and_fails_a_piped_chat_at_the_end(tercel, script):
    script(backend=failing_on("poison", BackendError("E_BACKEND_HTTP", "500")))
    outcome = tercel(*CHAT, stdin=b"poison\nhello\n")
    assert (outcome.code, outcome.out) == (1, "Fine.\n")


def test_call_that_failed_is_remembered(tercel, script):
    backend = script('[explode(why="no fuel")]', "Sorry.")
    tercel(*CHAT, stdin=b"go\nwhy?\n")
    assert "RuntimeError: no fuel" in backend.prompts[1]


def test_clear_recovers_from_an_overflow(tercel, script, keys):
    script(backend=failing_on("Fine.", BackendError("E_CONTEXT_OVERFLOW", "too long")))
    keys("one", "two", "/clear", "three")
    outcome = tercel(*CHAT)
    assert (outcome.code, outcome.out) == (0, "Fine.\nFine.\n")
    assert "Type /clear" in outcome.err.partition("E_CONTEXT_OVERFLOW")[2]


def test_ctrl_c_stops_the_turn_and_keeps_the_conversation(tercel, script, keys):
    backend = script(backend=failing_on("a long story", KeyboardInterrupt))
    keys("I am Ada", "a long story", KeyboardInterrupt, "Who am I?")
    outcome = tercel(*CHAT)
    assert (outcome.code, outcome.out) == (0, "Fine.\nFine.\n")
    assert "I am Ada" in backend.prompts[-1]


def test_ctrl_c_ends_a_piped_chat(tercel, script):
    script(backend=failing_on("a long story", KeyboardInterrupt))
    outcome = tercel(*CHAT, stdin=b"a long story\nhello\n")
    assert (outcome.code, outcome.out) == (130, "")


def test_ctrl_c_that_leaves_a_package_half_imported_ends_the_chat(tercel, script, keys, folder):
    (folder / "slow_package.py").write_text("raise KeyboardInterrupt")
    script(backend=ScriptedBackend(lambda prompt: runpy.run_path("slow_package.py")))
    keys("one", "two")
    assert tercel(*CHAT).code == 130


def test_ctrl_c_at_a_question_approves_nothing(tercel, script, keys, folder):
    script("[touch()]")
    keys("Leave a mark", KeyboardInterrupt)
    outcome = tercel(*CHAT, "--ask")
    assert ("Approve" in outcome.err, (folder / "mark").exists()) == (True, False)


def test_a_turn_that_is_stopped_after_a_call_is_remembered(tercel, script, keys):
    def reply(prompt):
        if "213" in prompt and "Well?" not in prompt:
            raise KeyboardInterrupt
        return "It was 213." if "213" in prompt else "[add(a=190, b=23)]"

    script(backend=ScriptedBackend(reply))
    keys("Add them up", "Well?")
    outcome = tercel(*CHAT, "--steps", "3")
    assert (outcome.out, outcome.err.count("> add")) == ("It was 213.\n", 1)


def test_the_router_is_prepared_in_the_background_before_the_first_line(tercel, monkeypatch):
    prepared, may_end = queue.SimpleQueue(), threading.Event()

    def prepare(_router, tools):
        prepared.put([tool.name for tool in tools])
        may_end.wait(60)

    def read(_prompt):
        assert "add" in prepared.get(timeout=60) and not may_end.is_set()
        may_end.set()
        raise EOFError

    monkeypatch.setattr("tercel.Router.prepare", prepare)
    monkeypatch.setattr("builtins.input", read)
    assert (tercel(*CHAT).code, may_end.is_set()) == (0, True)
