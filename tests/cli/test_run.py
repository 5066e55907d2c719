import codecs
import json
import logging
import sys

import pytest

from tercel.backends import Chunk
from tercel.testing import ScriptedBackend

RUN = ("run", "Do it", "--tools", "tools.py")


def test_result_goes_to_stdout_and_the_call_to_stderr(tercel, script):
    script("[add(a=19, b=23)]")
    outcome = tercel(*RUN)
    assert (outcome.code, outcome.out, outcome.err) == (0, "42\n", "> add(a=19, b=23)\n")


def test_answer_is_printed_once_and_needs_no_tools(tercel, script):
    script("Hello to you too.")
    outcome = tercel("run", "Hello")
    assert (outcome.code, outcome.out, outcome.err) == (0, "Hello to you too.\n", "")


def test_answer_appears_while_it_is_being_written(tercel, script, capsys):
    seen = []

    class Watched(ScriptedBackend):
        def generate(self, request):
            for chunk in super().generate(request):
                seen.append(capsys.readouterr().out)
                yield chunk

    script(backend=Watched(["Once upon a time there was a small falcon."]))
    tercel("run", "Tell a story")
    assert "".join(seen[:-1]).startswith("Once upon")


def test_more_steps_print_the_answer_and_preview_the_results(tercel, script):
    script("[add(a=19, b=23)]", "It is 42.")
    outcome = tercel(*RUN, "--steps", "3")
    assert (outcome.out, outcome.err) == ("It is 42.\n", "> add(a=19, b=23)\n  42\n")


def test_json_holds_the_whole_result_and_nothing_that_a_tool_prints(tercel, script):
    script('[echo(text="héllo")]')
    outcome = tercel(*RUN, "--json")
    assert (outcome.json["status"], outcome.json["calls"][0]["result"]) == ("tool", "héllo")
    assert outcome.out.isascii()
    assert "chatter from the tool" in outcome.err


def test_json_does_not_stream_the_answer(tercel, script):
    script("Hello to you too.")
    assert tercel(*RUN, "--json").json["text"] == "Hello to you too."


def test_each_failed_call_is_reported_once_beside_the_other_results(tercel, script):
    script('[add(a=1, b=2), explode(why="one"), explode(why="two")]')
    outcome = tercel(*RUN)
    assert (outcome.code, outcome.out) == (1, "3\n")
    assert outcome.err.count("RuntimeError: one") == outcome.err.count("E_NOT_RUN") == 1
    assert "Traceback" not in outcome.err


def test_failed_run_is_json_too(tercel, script):
    script('[explode(why="no")]')
    outcome = tercel(*RUN, "--json")
    assert (outcome.code, outcome.json["error"]["code"]) == (1, "E_TOOL_EXCEPTION")


def test_debug_shows_the_traceback_of_a_tool(tercel, script, monkeypatch):
    monkeypatch.setenv("TERCEL_DEBUG", "1")
    script('[explode(why="no")]')
    assert "raise RuntimeError(why)" in tercel(*RUN).err


def test_dry_run_prints_the_calls_and_runs_none(tercel, script, folder):
    script("[touch(), add(a=1, b=2)]")
    assert tercel(*RUN, "--dry-run").out == "touch()\nadd(a=1, b=2)\n"
    assert not (folder / "mark").exists()


def test_schemas_can_be_tried_but_not_run(tercel, script, folder):
    (folder / "tools.json").write_text(json.dumps([{"name": "ping"}]))
    script("[ping()]")
    refused = tercel("run", "Ping", "-t", "tools.json")
    assert (refused.code, "--dry-run" in refused.err) == (2, True)
    tried = tercel("run", "Ping", "-t", "tools.json", "--dry-run", "--json").json
    assert (tried["status"], tried["calls"][0]["name"], tried["error"]) == ("dry_run", "ping", None)


def test_dry_run_fails_when_the_model_does(tercel, script):
    script("[nothing()]", "[nothing()]")
    outcome = tercel(*RUN, "--dry-run", "--json")
    assert (outcome.code, outcome.json["error"]["cause"]["code"]) == (1, "E_UNKNOWN_TOOL")


@pytest.mark.parametrize("flags", [(), ("--dry-run",)])
def test_cut_answer_is_printed_and_fails(tercel, script, flags):
    class Cut(ScriptedBackend):
        def generate(self, request):
            yield Chunk("It began", finish="length")

    script(backend=Cut([]))
    outcome = tercel("run", "Tell a story", *flags)
    assert (outcome.code, outcome.out, "E_TRUNCATED" in outcome.err) == (1, "It began\n", True)


def test_tools_come_from_every_file_and_a_repeated_file_counts_once(tercel, script, folder):
    (folder / "more.py").write_text("def double(n: int) -> int:\n    return 2 * n\n")
    script("[double(n=4), add(a=1, b=2)]")
    assert tercel(*RUN, "-t", "more.py", "-t", str(folder / "tools.py")).out == "8\n3\n"


def test_instructions_reach_the_model(tercel, script):
    backend = script("Oui.")
    tercel(*RUN, "--instructions", "Speak French.")
    assert "Speak French." in backend.prompts[0]


def test_recorded_run_replays_without_the_model(tercel, script):
    script("[add(a=19, b=23)]")
    tercel(*RUN, "--record", "run.jsonl")
    assert tercel(*RUN, "--model", "replay:run.jsonl").out == "42\n"


def test_log_lines_are_shown_on_stderr(tercel, script):
    def reply(prompt):
        logging.getLogger("tercel").info("Loading the model")
        logging.getLogger("tercel").warning("the disk is %s", "full")
        return "Hello."

    script(backend=ScriptedBackend(reply))
    outcome = tercel(*RUN)
    assert outcome.out == "Hello.\n"
    assert outcome.err == "Loading the model\nwarning: the disk is full\n"
    assert not logging.getLogger("tercel").handlers


@pytest.mark.parametrize(
    ("data", "console"),
    [
        ("Grüße\n".encode(), "utf-8"),
        ("Grüße\n".encode(), "cp1252"),
        ("Grüße\r\n".encode("utf-8-sig"), "utf-8"),
        ("Grüße\r\n".encode("utf-16"), "cp1252"),
        (codecs.BOM_UTF16_BE + "Grüße".encode("utf-16-be"), "utf-8"),
    ],
)
@pytest.mark.parametrize("command", [("run",), ("run", "-"), ("chat",)])
def test_stdin_is_read_in_its_own_encoding(tercel, script, command, data, console):
    script("Hallo.")
    outcome = tercel(*command, "--json", stdin=data, encoding=console)
    assert outcome.json["messages"][0]["content"] == "Grüße"


def test_stdin_is_left_alone_when_there_is_a_request(tercel, script):
    script("Hello.")
    tercel(*RUN, stdin=b"the next line of a shell loop")
    assert sys.stdin.read() == "the next line of a shell loop"


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b" \n",
        b"\x89PNG\r\n",
        b"text\0more",
        b"\xff\xfea",
        b"Gr\xfc\xdfe",
        "Hi".encode("utf-32"),
    ],
)
def test_stdin_without_text_is_wrong_usage(tercel, data):
    outcome = tercel("run", "--json", stdin=data)
    assert (outcome.code, outcome.json["error"]["code"]) == (2, "E_CONFIG")


def test_stdin_over_the_limit_is_refused(tercel):
    outcome = tercel("run", "--json", stdin=b"a" * (2 << 20))
    assert (outcome.code, outcome.json["error"]["code"]) == (1, "E_LIMIT")
