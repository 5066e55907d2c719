"""`run`, `chat` and `eval` against a daemon on a loopback port of the test's own."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import pytest

from tercel import Agent, BackendError, Router, Verdict, orbital
from tercel.backends import Backend
from tercel.client import HawkClient
from tercel.daemon import create_app
from tercel.evals import evaluate, load_cases, load_run
from tercel.testing import ScriptedBackend
from tercel.tools import load_tools
from tercel.wire import RunFile, write_run_file
from tests.cli.test_approval_and_trace import WEB
from tests.daemon.support import KEY, PATIENCE, Talker, down, on_a_socket, until

pytestmark = pytest.mark.slow

TOOLS = ("--tools", "tools.py")
ADD = "[add(a=190, b=23)]"
ANYWHERE = pytest.mark.parametrize("where", ["daemon", "here"])


class Cut(ScriptedBackend):
    """Runs into the token cap with each reply."""

    def generate(self, request):
        for chunk in super().generate(request):
            yield replace(chunk, finish="length") if chunk.finish else chunk


@pytest.fixture(autouse=True)
def _own_state(folder, monkeypatch):
    monkeypatch.setenv("HAWK_STATE_DIR", str(folder / "state"))
    for name in ("HAWK_BASE_URL", "HAWK_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    # In one process, the daemon's log would show as the command's.
    monkeypatch.setattr(logging.getLogger("tercel.daemon"), "disabled", True)
    tools = folder / "tools.py"  # So would what its tools print.
    tools.write_text(tools.read_text().replace('print("chatter from the tool")', ""))


@pytest.fixture
def serve(folder):
    """Start a daemon, announce it in the run file, and give a client of it."""
    with ExitStack() as stack:

        def serve(model=(), tools=None, **settings):
            model = model if isinstance(model, Backend) else ScriptedBackend(model)
            tools = load_tools("tools.py") if tools is None else tools
            agent = Agent(tools, model=model, max_steps=4, **settings)
            app = create_app(agent, database=folder / "tercel.db", api_key=KEY)
            address = f"127.0.0.1:{stack.enter_context(on_a_socket(app)).base_url.port}"
            write_run_file(RunFile(address, KEY))
            client = stack.enter_context(HawkClient(address, KEY))
            client.model = model
            return client

        yield serve


@pytest.fixture
def both(tercel, script, serve):
    """One command's outcomes with no daemon and with one, whose tools are `where`."""

    def run(where, replies, *args, kind=ScriptedBackend, **options):
        script(backend=kind(replies))
        local = tercel(*args, *TOOLS, **options)
        # A daemon lets the model read a client's results, also after the last step.
        serve(kind([*replies, "Not for showing."]), None if where == "daemon" else [])
        return local, tercel(*args, "--daemon", *TOOLS * (where == "here"), **options)

    return run


@ANYWHERE
@pytest.mark.parametrize(
    ("replies", "flags", "typed", "out"),
    [
        ([ADD], [], "", "213\n"),
        (["[add(a=1, b=2), add(a=3, b=4)]"], [], "", "3\n7\n"),
        (['[add(a=1, b=2), explode(why="no fuel")]'], [], "", "3\n"),
        ([r'[echo(text=" a\r\nb\rc")]'], [], "", " a\nb\\rc\n"),
        (["Approve of it? I do.\n\nTruly."], [], "", "Approve of it? I do.\n\nTruly.\n"),
        (["One\r\ntwo."], [], "", "One\ntwo.\n"),
        ([ADD, "213 is the sum."], ["--steps", "3"], "", "213 is the sum.\n"),
        ([ADD, "[add(a=213, b=1)]"], ["--steps", "2"], "", "214\n"),
        (['[explode(why="no")]', "It broke."], ["--steps", "2"], "", "It broke.\n"),
        (["[touch()]"], ["--ask"], "y\n", "touched\n"),
        (["[touch()]"], ["--ask"], "n\n", None),
        (["[nothing()]", "[nothing()]"], [], "", ""),
        (["[touch(), add(a=1, b=2)]"], ["--dry-run"], "", "touch()\nadd(a=1, b=2)\n"),
        (["Hello there."], ["--dry-run"], "", "Hello there.\n"),
    ],
)
def test_run_shows_what_it_shows_with_no_daemon(both, where, replies, flags, typed, out):
    local, remote = both(where, replies, "run", "Go", *flags, typed=typed)
    for outcome in (local, remote):  # Each gives its own reason for asking.
        outcome.err = [line.partition("? (")[0] for line in outcome.err.splitlines()]
    assert remote == local
    assert remote.out == out or (out is None and "not approved" in remote.out)


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_a_cut_answer_is_shown_and_fails(both, flags):
    local, remote = both("daemon", ["Once upon a"], "run", "Go", *flags, kind=Cut)
    assert remote == local
    assert (remote.code, remote.out, "E_TRUNCATED" in remote.err) == (1, "Once upon a\n", True)


@ANYWHERE
def test_json_has_the_same_keys_and_values(both, where):
    local, remote = both(where, ['[add(a=1, b=2), explode(why="no")]'], "run", "Go", "--json")
    assert remote.json.keys() == local.json.keys() | {"session_id", "guards"}
    for outcome in (local, remote):
        data = outcome.json
        assert (outcome.code, data["status"], data["text"]) == (1, "error", "3")
        assert [call["result"] for call in data["calls"]] == [3, None]
        assert [m["role"] for m in data["messages"][:4]] == ["user", "assistant", "tool", "tool"]
    assert remote.json["error"] == local.json["error"]
    assert remote.json["usage"]["prompt_tokens"] > 0


def test_a_dry_run_runs_and_stores_nothing(tercel, serve, folder):
    daemon = serve(["[touch()]"])
    outcome = tercel("run", "Go", "--daemon", "--dry-run", "--json", "--instructions", "Be curt.")
    assert (outcome.json["status"], outcome.json["calls"][0]["name"]) == ("dry_run", "touch")
    assert (daemon.sessions(), (folder / "mark").exists()) == ([], False)
    assert "Be curt." in daemon.model.prompts[0]


def test_a_models_fault_keeps_its_code_and_hint(tercel, serve):
    serve(ScriptedBackend(down))
    outcome = tercel("run", "Go", "--daemon")
    assert outcome.err == "error[E_BACKEND_UNREACHABLE]: nobody is there.\nhint: start it.\n"
    assert outcome.code == 1


def test_tools_from_here_join_the_daemons_within_the_steps(tercel, serve):
    def weigh() -> str:
        """Weigh the parcel."""
        return "2 kg"

    daemon = serve([ADD, "[weigh()]", "[touch()]"], [weigh], preapproved=["weigh"])
    outcome = tercel("run", "Go", "--daemon", *TOOLS, "--steps", "2", "--instructions", "Be curt.")
    assert (outcome.code, outcome.out) == (0, "2 kg\n")
    assert ["Be curt." in prompt for prompt in daemon.model.prompts] == [True, True]


def test_a_long_result_from_here_is_printed_whole(tercel, serve, folder):
    (folder / "long.py").write_text("def recite() -> str:\n    return 'la' * 5000\n")
    serve(["[recite()]", "Done."], [])
    assert tercel("run", "Go", "--daemon", "-t", "long.py").out == "la" * 5000 + "\n"


def test_the_daemons_guards_judge_tools_from_here(tercel, serve, folder):
    veto = orbital(lambda ctx: Verdict.block("no") if ctx.call.name == "touch" else Verdict.allow())
    mask = orbital(lambda ctx: Verdict.rewrite("***"), name="mask")
    serve([f"[touch(), {ADD[1:]}", "Done."], [], call_orbitals=[veto], result_orbitals=[mask])
    result = tercel("run", "Go", "--daemon", *TOOLS, "--json").json
    assert (result["status"], (folder / "mark").exists()) == ("blocked", False)
    assert result["text"].endswith("\n***")
    assert "mask" in {guard["orbital"] for guard in result["guards"]}


def test_an_untrusted_result_from_here_makes_effects_ask(tercel, serve, folder):
    (folder / "web.py").write_text(WEB)
    serve(["[browse()]", "Read.", "[browse()]", "[touch()]", "[touch()]"], [])
    flags = ("--daemon", *TOOLS, "-t", "web.py", "--steps", "3")

    outcome = tercel("chat", *flags, stdin=b"Read it\nAnd again\n")
    assert (outcome.code, outcome.err.count("> browse()")) == (1, 2)
    assert (outcome.err.count("Approve"), "Approve touch()?" in outcome.err) == (1, True)
    assert "(the conversation holds an untrusted tool's result)" in outcome.err

    later = tercel("chat", *flags, "--session", outcome.err.split()[-1], stdin=b"Go on\n")
    assert (later.err.count("Approve touch()?"), (folder / "mark").exists()) == (2, False)


def test_a_guards_question_about_a_tool_with_no_effects_is_put(tercel, serve, folder):
    (folder / "web.py").write_text(WEB)
    serve(["[browse()]"], [], call_orbitals=[orbital(lambda ctx: Verdict.ask("why?"))])
    outcome = tercel("run", "Go", "--daemon", "-t", "web.py", "--ask", stdin=b"")
    assert (outcome.code, "Approve browse()? (why?)" in outcome.err) == (1, True)


def test_a_paused_run_can_be_approved_in_a_later_chat(tercel, serve, folder):
    serve(["[touch()]"])
    paused = tercel("run", "Go", "--daemon", "--ask", "--json")
    assert (paused.code, paused.json["paused"]["pending"][0]["name"]) == (1, "touch")
    assert not (folder / "mark").exists()

    outcome = tercel("chat", "--daemon", "--session", paused.json["session_id"], stdin=b"y\n")
    assert (outcome.code, outcome.out, "Approve touch()?" in outcome.err) == (0, "touched\n", True)


def test_chat_is_one_session_until_it_is_cleared_and_can_be_continued(tercel, serve):
    daemon = serve(["One.", "Two.", "Three.", "Four."])
    first = tercel("chat", "--daemon", stdin=b"I am Ada\nWho am I?\n/clear\nI am Bob\n")
    later = tercel("chat", "--daemon", "--session", first.err.split()[-1], stdin=b"And now?\n")
    assert (first.out, later.out) == ("One.\nTwo.\nThree.\n", "Four.\n")
    known = [("I am Ada" in prompt, "I am Bob" in prompt) for prompt in daemon.model.prompts]
    assert known == [(True, False), (True, False), (False, True), (False, True)]


def test_chat_goes_on_after_a_first_turn_that_fails(tercel, serve):
    serve(ScriptedBackend(lambda prompt: down(prompt) if "poison" in prompt else "Fine."))
    outcome = tercel("chat", "--daemon", stdin=b"poison\nhello\n")
    assert (outcome.code, outcome.out) == (1, "Fine.\n")


@pytest.mark.parametrize("session", ["daemon-0", "../stats", ""])
def test_a_session_that_is_not_there_is_wrong_usage(tercel, serve, session):
    serve()
    outcome = tercel("chat", "--daemon", "--session", session, stdin=b"hello\n")
    assert (outcome.code, "--session" in outcome.err) == (2, True)


def test_a_daemon_is_never_used_unasked(tercel, script, serve, monkeypatch):
    monkeypatch.setenv("HAWK_BASE_URL", serve(["From afar."]).base_url)
    script("From here.")
    assert tercel("run", "Go").out == "From here.\n"
    assert tercel("chat", "--session", "daemon-0").code == 2


def test_the_url_wins_over_the_environment_and_that_over_the_run_file(tercel, serve, monkeypatch):
    named, set_up = serve(["Named.", "Named again."]), serve(["Set up."])
    serve(["Announced."])
    assert tercel("run", "Go", "--daemon").out == "Announced.\n"
    monkeypatch.setenv("HAWK_BASE_URL", set_up.base_url)
    keyless = tercel("chat", "--daemon", stdin=b"one\ntwo\n")
    assert (keyless.code, keyless.err.count("hint: set HAWK_API_KEY")) == (2, 1)
    assert tercel("run", "Go", "--daemon-url", f"{named.base_url}/#key={KEY}").out == "Named.\n"
    pasted = f"'{named.base_url}/#key={KEY}'"  # cmd.exe leaves these quotes on.
    assert tercel("run", "Go", "--daemon-url", pasted).out == "Named again.\n"
    monkeypatch.setenv("HAWK_API_KEY", KEY)
    assert tercel("run", "Go", "--daemon").out == "Set up.\n"


def test_with_no_daemon_the_error_says_how_to_start_one(tercel):
    unannounced = tercel("run", "Go", "--daemon", "--json")
    assert (unannounced.code, unannounced.json["error"]["code"]) == (1, "E_DAEMON_UNREACHABLE")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        write_run_file(RunFile(address, KEY))
        outcome = tercel("chat", "--daemon")
    assert (outcome.code, address in outcome.err, "tercel serve" in outcome.err) == (1, True, True)


@pytest.mark.parametrize(
    "words",
    [
        "run Go --model ollama:x",
        "run Go --fallback ollama:x",
        "run Go --min-confidence 0",
        "run Go --no-grounding",
        "run Go --record r",
        "run Go --agent a:b",
        "chat --explain",
        "chat --trace",
        "eval cases.jsonl -t tools.py --model ollama:x",
        "eval cases.jsonl -t tools.py --against ollama:x",
        "eval cases.jsonl -t tools.py --calibrate",
    ],
)
@pytest.mark.usefixtures("cases")
def test_an_option_that_cannot_apply_says_why(tercel, words):
    flag = next(word for word in words.split() if word.startswith("--"))
    outcome = tercel(*words.split(), "--daemon")
    assert outcome.code == 2
    assert outcome.err.startswith(f"error[E_USAGE]: {flag} cannot be used with a daemon: the ")


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_the_answer_streams_and_ctrl_c_cancels_the_daemons_turn(serve):
    model = serve(Talker(["..."])).model
    with subprocess.Popen(
        [sys.executable, "-m", "tercel", "run", "Go", "--daemon"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert (process.stdout.read(7), model.talking) == (b"Well so", 1)
        finally:
            process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=PATIENCE)
    assert (process.returncode, b"Traceback" in err) == (130, False)
    until(lambda: model.talking == 0)


@pytest.mark.usefixtures("cases")
def test_nothing_heavy_is_loaded(serve, python):
    serve(ScriptedBackend(lambda prompt: "Fine." if "213" in prompt else ADD), [])
    code = """
        import sys, tercel.cli
        for words in ("run Go", "run Go --dry-run", "eval cases.jsonl"):
            assert tercel.cli.main([*words.split(), "--daemon", "-t", "tools.py"]) == 0
        print(*sys.modules)
    """
    loaded = set(python(code).stdout.split())
    heavy = {"xllamacpp", "llguidance", "onnxruntime", "tokenizers", "fastapi", "sqlalchemy"}
    assert ("tercel.client" in loaded, heavy & loaded) == (True, set())


EVAL = ("eval", "cases.jsonl", *TOOLS, "--json")
REPLIES = ["[touch()]", "[add(a=1, b=3)]", "You are welcome.", "[nothing()]", "[nothing()]"]


@pytest.fixture
def cases(folder):
    history = [
        {"role": "user", "content": "Say hi"},
        {"role": "assistant", "tool_calls": [{"name": "echo", "arguments": {"text": "hi"}}]},
        {"role": "tool", "content": "hi there"},
    ]
    rows = [
        {"query": "Leave a mark", "calls": [{"name": "touch"}], "history": history},
        {"query": "1 plus 2", "calls": [{"name": "add", "arguments": {"a": 1, "b": 2}}]},
        {"query": "Thanks", "calls": []},
        {"query": "Do the thing", "calls": []},
    ]
    (folder / "cases.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return load_cases("cases.jsonl", "tools.py")


def judged(run):
    return [(o.verdict, o.reason, o.kind, o.calls, o.text) for o in run.outcomes]


@pytest.mark.usefixtures("cases")
def test_eval_puts_the_same_prompts_and_runs_and_stores_nothing(tercel, script, serve, folder):
    model = script(*REPLIES)
    local = load_run(tercel(*EVAL, "--instructions", "Be curt.").json["run_file"])
    daemon = serve(REPLIES)
    outcome = tercel(*EVAL, "--instructions", "Be curt.", "--daemon", "--html", "page.html")

    run = load_run(outcome.json["run_file"])
    assert [one.verdict for one in run.outcomes] == ["right", "wrong_call", "right", "error"]
    assert (run.model, judged(run)) == ("scripted", judged(local))
    assert daemon.model.prompts == model.prompts
    assert (daemon.sessions(), (folder / "mark").exists()) == ([], False)
    assert "1 plus 2" in (folder / "page.html").read_text("utf-8")


@pytest.mark.usefixtures("cases")
def test_eval_resumes_on_a_restarted_daemon_but_not_on_another_model(tercel, serve):
    class Other(ScriptedBackend):
        name = "other"

    command = (*EVAL, "--daemon", "--out", "run.jsonl", "--resume")
    serve(REPLIES[:2])
    stopped = tercel(*command)
    assert (stopped.code, stopped.json["error"]["code"]) == (1, "E_BACKEND_PROTOCOL")
    serve(Other([]))
    assert "and this is 'other'" in tercel(*command).json["error"]["message"]
    serve(REPLIES[2:])
    assert tercel(*command).json["summary"]["right"]["count"] == 2


def test_evaluate_takes_a_client_and_keeps_the_confidence(serve, cases, folder):
    Router(ScriptedBackend(["[add(a=1, b=2)]"]), record="r").decide("1 plus 2", cases[1].tools)
    text = (folder / "r").read_text().replace('"confidence": null', '"confidence": 0.75')
    (folder / "r").write_text(text)
    (outcome,) = evaluate(cases[1:2], serve(Router("replay:r").backend)).outcomes
    assert (outcome.verdict, outcome.confidence) == ("right", 0.75)


def test_eval_takes_a_cut_answer_as_no_call_and_an_overflow_as_one_error(serve, cases):
    def reply(prompt):
        if "Do the thing" in prompt:
            raise BackendError("E_CONTEXT_OVERFLOW", "too long")
        return "You are most"

    run = evaluate(cases[2:], serve(Cut(reply)))
    assert [outcome.verdict for outcome in run.outcomes] == ["right", "error"]


def test_a_case_with_no_tools_is_not_offered_the_daemons(serve, cases):
    daemon = serve(["[touch()]"])
    (outcome,) = evaluate([replace(cases[2], tools=[])], daemon).outcomes
    assert (outcome.verdict, daemon.model.prompts) == ("right", [])  # Nor is prose written.


GUARDED = """
from tercel import Agent, Verdict, orbital
from tercel.testing import ScriptedBackend
from tercel.tools import load_tools

guards = {{"{side}_orbitals": [orbital(lambda ctx: Verdict.block("Not that."), name="no")]}}
model = ScriptedBackend({replies!r})
agent = Agent(load_tools("tools.py"), model=model, max_steps={steps}, **guards)
"""


@pytest.fixture(params=["agent", "daemon"])
def guarded(request, folder, serve):
    """The flags for an agent, here or at a daemon, that blocks everything on one side."""

    def flags(side, *replies):
        steps = len(replies)
        if request.param == "agent":
            source = GUARDED.format(side=side, replies=replies, steps=steps)
            (folder / "guarded.py").write_text(source)
            return "--agent", "guarded.py:agent"
        block = orbital(lambda ctx: Verdict.block("Not that."), name="no")
        serve(replies, **{f"{side}_orbitals": [block]})
        return "--daemon", "--steps", str(steps)

    return flags


@pytest.mark.parametrize(
    ("side", "replies", "out", "first_note"),
    [
        ("input", [ADD], "Not that.\n", ""),
        ("output", ["Hello."], "Not that.\n", ""),
        ("call", [ADD], "Not that.\n", "blocked: add(a=190, b=23)"),
        ("call", [ADD, "I may not."], "I may not.\n", "blocked: add(a=190, b=23)"),
        ("result", [ADD], "Not that.\n", "> add(a=190, b=23)"),
    ],
)
def test_a_block_has_an_exit_code_of_its_own(tercel, guarded, side, replies, out, first_note):
    outcome = tercel("run", "Go", *guarded(side, *replies))
    assert (outcome.code, outcome.out, outcome.err.partition("\n")[0]) == (3, out, first_note)
    assert ("> add" in outcome.err) == (side == "result")


@pytest.mark.parametrize("words", [("run",), ("run", "--dry-run"), ("chat",)])
def test_a_block_is_told_in_json_too(tercel, guarded, words):
    outcome = tercel(*words, "--json", *guarded("input", ADD), stdin=b"Go\n")
    assert (outcome.code, outcome.json["status"]) == (3, "blocked")


@ANYWHERE
def test_a_declined_call_is_a_block(both, where):
    for outcome in both(where, ["[touch()]"], "run", "Go", "--ask", typed="n\n"):
        assert (outcome.code, outcome.err.splitlines()[-1]) == (3, "blocked: touch()")
