"""`/right` and `/wrong` in `tercel chat`, with and without a daemon."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tercel import Message, TercelConfigError, Verdict, orbital
from tercel.evals import PastTurn, load_cases, mark_turn, marks_file
from tercel.tools import Registry
from tests.cli.test_daemon import TOOLS, _own_state, serve  # noqa: F401

# ruff: noqa: F811

SUM = {"name": "add", "arguments": {"a": 1, "b": 2}}
AGENT = """
from tercel import Agent
from tests.cli.test_marks import no_secrets
from tools import add, echo
agent = Agent([add, echo], {side}_orbitals=[no_secrets])
"""


@orbital
def no_secrets(ctx):
    return Verdict.block("No.") if "SECRET" in ctx.message else Verdict.allow()


def rows():
    return [json.loads(line) for line in marks_file().read_bytes().splitlines()]


@pytest.fixture(params=["local", "the daemon's tools", "tools from here"])
def chat(request, tercel, script, serve):
    def chat(replies, *lines, flags=()):
        script(*replies)
        words = TOOLS if request.param != "the daemon's tools" else ()
        if request.param != "local":
            # A daemon lets the model read a client's results, also after the last step.
            more = ["Fine."] if words else []
            serve(
                [r for one in replies for r in (one, *more * (one[0] == "["))],
                [] if words else None,
            )
            words = (*words, "--daemon")
        return tercel("chat", *words, *flags, stdin="\n".join(lines).encode())

    return chat


def test_a_marked_decision_is_a_private_case_with_its_history(chat):
    outcome = chat(["Hello.", "[add(a=1, b=2)]", "Bye."], "Hi é", "1 plus 2", "/right", "Unmarked")

    (case,) = load_cases(marks_file(), "tools.py")
    assert (outcome.code, case.label.calls) == (0, [SUM])
    assert [one.content for one in case.messages] == ["Hi é", "Hello.", "1 plus 2"]
    assert "Saved as a case: add(a=1, b=2)" in outcome.err
    assert marks_file().stat().st_mode & 0o777 == 0o600 or os.name != "posix"


def test_marking_a_request_again_replaces_its_case(chat, folder):
    lines = "1 plus 2", "/wrong none", "/wrong touch()", "1 plus 2", '/wrong add(a="1", b=2)'

    assert chat(["No idea.", "None still."], *lines).code == 0
    assert [(row["calls"], row["history"]) for row in rows()] == [([SUM], [])]
    assert not (folder / "mark").exists()


def test_a_mark_that_cannot_be_a_case_says_why_and_stores_nothing(chat):
    wrongs = ["/wrong", "/wrong sum(a=1)", "/wrong add(a=1)", '/wrong add(a="x", b=2)', "/wrong ?"]
    outcome = chat(["Hello."], "/right", "Hi", *wrongs, "/clear", "/right")

    assert (outcome.code, outcome.err.count("error["), marks_file().exists()) == (1, 7, False)
    for cause in ("no decision to mark", "/wrong none", 'no tool "sum"', '"b"', '"x"'):
        assert cause in outcome.err


def test_a_question_outlives_a_mark_and_a_denied_call_can_be_right(chat):
    outcome = chat(["[touch()]"], "Go", "/right", "/wrong none", "n", "/right", flags=["--ask"])

    assert "neither made a call nor answered" in outcome.err
    assert [row["calls"] for row in rows()] == [[{"name": "touch", "arguments": {}}]]


def test_only_recent_turns_and_those_that_gave_a_value_are_kept(chat):
    said = ["old", "I am Ada", "older", "one", "two", "three", "Say my name"]
    chat(["Yes."] * 7, *said, '/wrong echo(text="ada")')

    kept = [one["content"] for one in rows()[0]["history"] if one["role"] == "user"]
    assert kept == ["I am Ada", "one", "two", "three"]


@pytest.fixture(params=["local", "daemon"])
def guarded(request, tercel, script, serve, folder):
    def chat(side, replies, *lines):
        script(*replies)
        (folder / "mine.py").write_text(AGENT.format(side=side))
        words = ["--agent", "mine.py:agent"]
        if request.param == "daemon":
            serve(replies, **{f"{side}_orbitals": [no_secrets]})
            words = ["--daemon"]
        return tercel("chat", *words, stdin="\n".join(lines).encode())

    return chat


def test_a_blocked_request_is_neither_a_case_nor_in_one(guarded):
    outcome = guarded("input", ["Hello."], "A SECRET", "/right", "/wrong none", "Hi", "/right")

    assert outcome.err.count("a guard stopped this turn") == 2
    assert [(row["query"], row["history"]) for row in rows()] == [("Hi", [])]


@pytest.mark.parametrize("side", ["result", "output"])
def test_a_withheld_result_is_in_no_case(guarded, side):
    guarded(side, ['[echo(text="a SECRET")]', "Hello."], "Go", "Hi", "/right")

    assert all("SECRET" not in one["content"] for one in rows()[0]["history"])


def test_under_output_orbitals_no_value_is_taken_from_a_result():
    result = Message("tool", "PIN 4821", call_id="1")
    first = PastTurn([Message("user", "Look"), result, Message("assistant", "Found it.")])
    call = {"name": "unlock", "arguments": {"pin": "4821"}}
    last = PastTurn(
        [Message("user", "Use it"), Message.from_dict({"role": "assistant", "tool_calls": [call]})]
    )
    tools = Registry(
        [{"name": "unlock", "parameters": {"properties": {"pin": {"type": "string"}}}}]
    )

    with pytest.raises(TercelConfigError, match="output guards did not check"):
        mark_turn([first, last], tools, guards_output=True)
    mark_turn([first, last], tools, "none", guards_output=True)
    assert b"4821" not in marks_file().read_bytes()


def test_writers_at_once_lose_nothing_and_spare_the_users_own_lines():
    marks_file().parent.mkdir(parents=True)
    marks_file().write_text('{"query": "mine", "calls": []}\n[not a case')

    def mark(number):
        mark_turn([PastTurn([Message("user", f"{number} \u2028\ud800")])], Registry([]), [])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(mark, range(24)))

    mine, broken, *marked = marks_file().read_bytes().splitlines()
    assert (mine, broken) == (b'{"query": "mine", "calls": []}', b"[not a case")
    assert {json.loads(line)["query"] for line in marked} == {
        f"{n} \u2028\ud800" for n in range(24)
    }


def test_learned_is_refused_with_a_daemon(tercel):
    outcome = tercel("run", "Go", "--daemon", "--learned", "learned.json")

    assert (outcome.code, "--learned cannot be used with a daemon" in outcome.err) == (2, True)
