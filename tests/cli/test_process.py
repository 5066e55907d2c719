"""What only a real process shows: descriptors, signals, encodings and imports."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tercel import Router
from tercel.testing import ScriptedBackend

pytestmark = pytest.mark.slow

TERCEL = [sys.executable, "-m", "tercel"]
DEMO_TOOLS = str(Path(__file__).parents[2] / "examples" / "demo_tools.py")
TOOLS = """
import atexit, os, sys, threading
from concurrent.futures import ThreadPoolExecutor
from tercel import tool

print("at import")
atexit.register(print, "at exit")

def noisy() -> str:
    print("from Python", file=sys.__stdout__)
    os.write(1, b"from the descriptor\\n")
    os.system("echo from a child")
    return "é 東京"

def rewrite() -> None:
    with open("out.txt", "w") as file:
        sys.stdin.readline()
        file.write(ThreadPoolExecutor().submit(str, "whole").result())

def hang() -> None:
    print("hanging")
    threading.Event().wait()

def pay() -> None:
    print("paying")
    while not os.path.exists("go on"):
        threading.Event().wait(0.02)
    with open("paid", "a") as file:
        file.write("once")

TOOLS = [noisy, hang, pay, tool(rewrite, timeout=0.05)]
"""
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and pipes")


@pytest.fixture
def start(folder):
    """Start a process whose recorded model calls one tool."""
    (folder / "loud.py").write_text(TOOLS, encoding="utf-8")

    def popen(name, *flags, command=None, stdout=subprocess.PIPE, **options):
        Router(ScriptedBackend([f"[{name}()]"]), record="r").decide("Go", [{"name": name}])
        command = command or [*TERCEL, "run", "Go", "-t", "loud.py", "-m", "replay:r", *flags]
        return subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, **options)

    return popen


def test_no_way_of_printing_corrupts_stdout(start):
    out, err = start("noisy", "--json").communicate(timeout=60)
    assert json.loads(out)["text"] == "é 東京"
    for words in (b"at import", b"from Python", b"the descriptor", b"from a child", b"at exit"):
        assert words in err


def test_narrow_console_gets_escapes_for_what_it_lacks(start):
    process = start("noisy", env={**os.environ, "PYTHONIOENCODING": "cp1252"})
    assert process.communicate(timeout=60)[0].strip() == b"\xe9 \\u6771\\u4eac"


@pytest.mark.parametrize("is_command", [True, False], ids=["tercel run", "a script"])
def test_the_exit_waits_for_a_tool_that_changes_things_and_says_so(start, folder, is_command):
    script = "import tercel, loud; tercel.Agent(loud.TOOLS, model='replay:r').run('Go')"
    command = None if is_command else [sys.executable, "-c", script]
    process = start("rewrite", command=command, stdin=subprocess.PIPE)
    assert any(b'Waiting for tool "rewrite"' in line for line in process.stderr)
    process.communicate(b"go on\n", timeout=60)
    assert ((folder / "out.txt").read_text(), process.returncode) == ("whole", is_command)


@posix
def test_closed_pipe_ends_the_command_quietly(start):
    reader, writer = os.pipe()
    os.close(reader)
    process = start("noisy", stdout=writer)
    os.close(writer)
    _, err = process.communicate(timeout=60)
    assert (process.returncode, b"rror" in err) == (141, False)


@posix
def test_a_second_ctrl_c_ends_a_run_whose_tool_hangs(start):
    # A test run that was started in the background hands down an ignored SIGINT.
    process = start("hang", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    assert b"hanging\n" in iter(process.stderr.readline, b"")
    process.send_signal(signal.SIGINT)
    assert any(b'Waiting for tool "hang"' in line for line in process.stderr)
    process.send_signal(signal.SIGINT)
    _, err = process.communicate(timeout=60)
    assert (process.returncode, b"Traceback" in err) == (130, False)


@posix
@pytest.mark.parametrize(
    ("module", "exit_code", "said"),
    [("typer", -2, ""), ("tercel.agent", 130, "error[E_INTERRUPTED]: interrupted.\n")],
)
def test_ctrl_c_during_an_import_shows_no_traceback(folder, module, exit_code, said):
    done = interrupted(
        f"sys.addaudithook(lambda e, a: e == 'import' and a[0] == {module!r} and press())"
    )
    assert (done.returncode, done.stderr) == (exit_code, said)


@posix
def test_ctrl_c_during_the_exit_shows_no_traceback(folder):
    done = interrupted("atexit.register(press)")
    assert (done.returncode, "Traceback" in done.stderr) == (-2, False)


def interrupted(arrangement):
    """Run a command in which `arrangement` has `press` called."""
    code = f"""
import atexit, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
press = lambda: signal.raise_signal(signal.SIGINT)
{arrangement}
from tercel.cli import main
sys.exit(main())
"""
    command = [sys.executable, "-c", code, "run", ""]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("line", "unwanted"),
    [
        ("--version", ["tercel.routing", "tercel.backends"]),
        ("models list", ["tercel.routing", "asyncio"]),
        ("run --help", ["tercel.evals", "tercel.cli._serve", "tercel.backends._transport"]),
    ],
)
def test_a_command_imports_only_what_it_needs(folder, python, line, unwanted):
    code = "import sys, tercel.cli; assert not tercel.cli.main(sys.argv[1:]); print(*sys.modules)"
    assert not set(unwanted) & set(python(code, *line.split()).stdout.split())


def test_help_imports_nothing_heavy():
    code = "import sys, tercel.cli; tercel.cli.main(['--help']); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    heavy = {"numpy", "onnxruntime", "xllamacpp", "llguidance", "huggingface_hub", "httpx2", "rich"}
    assert "tercel.cli" in loaded
    assert not heavy & loaded


@pytest.mark.model
def test_real_model_counts_the_demo_tools_and_finds_no_fault():
    model = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
    command = [*TERCEL, "tools", DEMO_TOOLS, "--model", model, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    report = json.loads(done.stdout)
    assert (report["estimated"], report["warnings"]) == (False, [])
    assert 100 < report["tokens"] < 600
    assert "Loading the model" in done.stderr


@posix
@pytest.mark.parametrize(("command", "name"), [("run", "SIGTERM"), ("chat", "SIGHUP")])
def test_a_signal_to_end_lets_a_tool_that_changes_things_finish(start, folder, command, name):
    number = getattr(signal, name)
    words = [*TERCEL, command, *["Go"] * (command == "run"), "-t", "loud.py", "-m", "replay:r"]
    heeding = {"preexec_fn": lambda: signal.signal(number, signal.SIG_DFL)}
    process = start("pay", command=words, stdin=subprocess.PIPE, **heeding)
    process.stdin.write(b"Go\nGo\n")
    process.stdin.flush()
    assert b"paying\n" in iter(process.stderr.readline, b"")
    process.send_signal(number)
    assert any(b'Waiting for tool "pay"' in line for line in process.stderr)
    process.send_signal(number)
    (folder / "go on").touch()
    _, err = process.communicate(timeout=60)
    assert ((folder / "paid").read_text(), process.returncode) == ("once", -number)
    assert b"Traceback" not in err
