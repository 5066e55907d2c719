import errno
import io
import sys

import pytest

from tercel import __version__
from tercel.testing import ScriptedBackend

FILES = {
    "syntax.py": "def broken(:\n",
    "imports.py": "import no_such_module\n",
    "exits.py": "raise SystemExit(0)\n",
    "untyped.py": "def greet(name): ...\n",
    "twin.py": "def add(a: int) -> int: ...\n",
    "injected.py": "import tercel\ndef who(user: tercel.Injected[str]) -> str: ...\n",
}
MISTAKES = [
    ("rnu", "No such command"),
    ("run", "the request is empty"),
    ("run hi there", "there"),
    ("run hi --nonsense", "--nonsense"),
    ("run hi --steps 0", "--steps"),
    ("run hi --steps many", "--steps"),
    ("run hi -t missing.py", "missing.py"),
    ("run hi -t .", "cannot read tools"),
    ("run hi -t syntax.py", "line 1"),
    ("run hi -t imports.py", "no_such_module"),
    ("run hi -t exits.py", "__main__"),
    ("run hi -t untyped.py", "name"),
    ("run hi -t tools.py -t twin.py", "two tools are named"),
    ("run hi -t injected.py", "user"),
    ("run hi -m missing.gguf", "missing.gguf"),
    ("run hi -m replay:tools.py", "not a recording"),
    ("run hi --record missing/run.jsonl", "cannot write"),
    ("chat -t missing.py", "missing.py"),
    ("tools", "no tools"),
    ("models rm", "SPEC"),
    ("models pull ollama:qwen3", "ollama pull"),
]


@pytest.mark.parametrize(("line", "words"), MISTAKES)
def test_mistake_is_explained_in_words_or_in_json(tercel, folder, line, words):
    for name, source in FILES.items():
        (folder / name).write_text(source)

    plain = tercel(*line.split())
    assert (plain.code, plain.out) == (2, "")
    assert plain.err.startswith("error[E_")
    assert words in plain.err

    machine = tercel(*line.split(), "--json")
    assert (machine.code, machine.err, machine.json["status"]) == (2, "", "error")
    assert machine.json["error"]["message"] in plain.err


def test_json_as_a_value_does_not_ask_for_json(tercel):
    assert tercel("run", "hi", "--instructions", "--json", "-t", "missing.py").out == ""


def interrupted_import():
    error = ImportError("initialization failed")
    error.__cause__ = KeyboardInterrupt()
    return error


@pytest.mark.parametrize(
    ("raised", "exit_code", "code"),
    [
        (KeyboardInterrupt(), 130, "E_INTERRUPTED"),
        (OSError(errno.ENOSPC, "No space left"), 1, "E_IO"),
        (MemoryError(), 1, "E_OUT_OF_MEMORY"),
        (interrupted_import(), 130, "E_INTERRUPTED"),
        (ZeroDivisionError(), 1, "E_INTERNAL"),
    ],
)
def test_any_other_end_has_a_code_and_no_traceback(tercel, script, raised, exit_code, code):
    def reply(prompt):
        raise raised

    script(backend=ScriptedBackend(reply))
    outcome = tercel("run", "hi", "--json")
    assert (outcome.code, outcome.json["error"]["code"], outcome.err) == (exit_code, code, "")


@pytest.mark.parametrize(
    ("number", "exit_code", "said"), [(errno.ENOSPC, 1, True), (errno.EINVAL, 141, False)]
)
def test_a_full_stdout_is_reported_and_a_closed_windows_pipe_is_not(
    tercel, monkeypatch, number, exit_code, said
):
    class Failing(io.StringIO):
        def write(self, text):
            raise OSError(number, "cannot write")

    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", Failing())
        outcome = tercel("models", "list", "--json")
    assert (outcome.code, "E_IO" in outcome.err) == (exit_code, said)


def test_version_is_printed(tercel):
    outcome = tercel("--version")
    assert (outcome.code, outcome.out) == (0, f"tercel {__version__}\n")


@pytest.mark.parametrize(
    "line", ["", "-h", "run --help", "chat -h", "tools -h", "models -h", "models pull -h"]
)
def test_help_goes_to_stdout(tercel, line):
    outcome = tercel(*line.split())
    assert (outcome.code, outcome.out[:13], outcome.err) == (0, "Usage: tercel", "")


def test_eval_with_no_cache_to_write_to_names_the_way_out(tercel, folder):
    (folder / "cache").write_text("a file is in the way")
    (folder / "cases.jsonl").write_text('{"query": "Hello", "calls": []}')
    outcome = tercel("eval", "cases.jsonl", "-t", "tools.py")
    assert (outcome.code, "--out FILE" in outcome.err) == (2, True)
