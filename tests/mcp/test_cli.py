"""`--mcp` and `tercel mcp`."""

import asyncio
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
from mcp import Client, StdioServerParameters, stdio_client, types

from tercel import Router, TercelError
from tercel.backends import open_backend
from tercel.cli import main
from tercel.mcp import MCPTools
from tercel.testing import ScriptedBackend
from tests.mcp.servers import call, config, is_gone, posix

pytestmark = pytest.mark.slow

TERCEL = [sys.executable, "-m", "tercel"]
TOOLS = '''
import os, sys

print("at import")

def where() -> str:
    """Say where."""
    print("from Python", sys.stdin.read())
    os.write(1, b"from the descriptor")
    return "é 東京"
'''
AGENT = """
from tercel import Agent, guards

def wipe() -> str:
    return "wiped"

agent = Agent([wipe], call_orbitals=[guards.ask()])
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, odd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("tools.py").write_text(TOOLS, encoding="utf-8")
    Path("guarded.py").write_text(AGENT)
    Path("mcp.json").write_text(json.dumps(config(odd=odd("banner"))), encoding="utf-16")


@pytest.fixture
def tercel(monkeypatch, capsys):
    def invoke(*args, replies=(), stdin=""):
        model = ScriptedBackend(replies)
        monkeypatch.setattr(
            "tercel.routing._router.open_backend", lambda m: open_backend(m or model)
        )
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        return main(args), *capsys.readouterr()

    return invoke


@posix
def test_run_offers_both_kinds_of_tool_and_ends_the_server(tercel, odd):
    args = ("run", "Go", "--mcp", "mcp.json", "-t", "tools.py", "--json")
    code, out, err = tercel(*args, replies=["[odd_where()]"])

    assert (code, json.loads(out)["calls"][0]["result"]["args"]) == (0, ["banner"])
    assert 'is named "odd_where"' in err
    assert is_gone(odd.pids[0])


def test_chat_keeps_one_server_and_asks_after_its_result(tercel, odd):
    replies = ["[pid()]", "[reply()]"]
    code, out, _ = tercel("chat", "--mcp", "mcp.json", "--json", replies=replies, stdin="A\nB\ny\n")

    statuses = [json.loads(line)["status"] for line in out.splitlines()]
    assert (code, statuses) == (0, ["tool", "approval", "tool"])
    assert (len(odd.pids), odd.noted("call")) == (1, ["pid", "reply"])


def test_tools_shows_a_servers_tools(tercel):
    code, out, _ = tercel("tools", "--mcp", "mcp.json", "--json")
    assert code == 0 and "freeze" in [tool["name"] for tool in json.loads(out)["tools"]]


@posix
def test_serve_offers_a_servers_tools(odd, tmp_path):
    with MCPTools("mcp.json") as tools:
        Router(ScriptedBackend(["[pid()]"]), record="r").decide("Go", tools)
    flags = ["--mcp", "mcp.json", "-m", "replay:r", "--steps", "1", "--port", "0", "--no-key"]
    env = {**os.environ, "HOME": str(tmp_path)}
    command = [*TERCEL, "serve", *flags, "--db", "db.sqlite"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as daemon:
        try:
            url = f"{daemon.stdout.readline().strip()}v1/chat"
            reply = httpx2.post(url, json={"prompt": "Go"}, trust_env=False, timeout=120)
        finally:
            daemon.terminate()

    assert json.loads(reply.json()["response"])["pid"] == odd.pids[1]
    assert is_gone(odd.pids[1])


@pytest.mark.parametrize(
    ("args", "code", "words"),
    [
        (["run", "Go", "--mcp", "absent.json"], 2, "cannot read MCP servers from absent.json"),
        (["run", "Go", "--mcp", "dead.json"], 1, 'E_MCP_SERVER]: the MCP server "a"'),
        (["serve", "--agent", "guarded:agent", "--mcp", "mcp.json"], 2, "brings its own"),
        (["mcp"], 2, "no tools were given"),
        (["mcp", "--agent", "guarded:agent", "--ask"], 2, "brings its own"),
        (["mcp", "--agent", "guarded.py:wipe"], 2, "not an Agent or an Atom"),
    ],
)
def test_mistakes_are_explained(tercel, odd, args, code, words):
    Path("dead.json").write_text(json.dumps(config(a=odd("exit"))))
    actual, out, err = tercel(*args)
    assert (actual, out) == (code, "") and words in err


def test_without_the_extra_the_error_names_it(python):
    done = python("""
        import sys
        from tercel.cli import main
        assert "mcp" not in sys.modules
        sys.modules["mcp"] = None
        assert main(["mcp"]) == main(["run", "Go", "--mcp", "mcp.json"]) == 1
    """)
    assert done.stderr.count('needs the "mcp" extra') == 2


def talk(command, name, **options):
    """Make one call over stdio. Return its text and the server's stderr."""
    env = {**os.environ, "PYTHONIOENCODING": "ascii", "TERCEL_THREADS": "1"}
    server = StdioServerParameters(command=command[0], args=command[1:], env=env)

    async def main(errlog):
        async with Client(stdio_client(server, errlog), **options) as client:
            return (await client.call_tool(name)).content[0].text

    with Path("stderr").open("w") as errlog:
        return asyncio.run(main(errlog)), Path("stderr").read_text()


def test_what_tools_print_stays_off_the_wire(monkeypatch):
    monkeypatch.setenv("TERCEL_MODEL", "missing.gguf")
    text, err = talk([*TERCEL, "mcp", "--tools", "tools.py"], "where")

    assert text == "é 東京"
    assert all(words in err for words in ("at import", "from Python", "from the descriptor"))


def test_serve_stdio_keeps_prints_off_the_wire_too():
    program = "from tercel.mcp import *; serve_stdio(create_server([where]))"
    source = TOOLS.replace('print("at import")', "") + program
    text, err = talk([sys.executable, "-c", source], "where")

    assert text == "é 東京" and "from Python" in err and "from the descriptor" in err


def test_an_agents_guards_ask_the_client():
    async def decline(context, params):
        return types.ElicitResult(action="decline")

    command = [*TERCEL, "mcp", "--agent", "guarded:agent"]
    assert "not approved" in talk(command, "wipe", mode="legacy", elicitation_callback=decline)[0]


@posix
def test_ctrl_c_ends_a_server_that_waits_for_input():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    heeding = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen([*TERCEL, "mcp", "-t", "tools.py"], **pipes, **heeding) as server:
        print('{"jsonrpc": "2.0", "id": 1, "method": "ping"}', file=server.stdin, flush=True)
        assert json.loads(server.stdout.readline())["id"] == 1
        server.send_signal(signal.SIGINT)
        assert server.wait(60) == 130


@posix
def test_over_http_it_prints_its_own_entry_and_wants_the_key():
    command = [*TERCEL, "mcp", "-t", "guarded.py", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            printed = json.loads(server.stdout.readline())
            with MCPTools(printed) as tools:
                assert call(tools, "wipe").result == "wiped"
            del printed["mcpServers"]["tercel"]["headers"]
            with pytest.raises(TercelError, match="HTTP 401"), MCPTools(printed):
                pass
        finally:
            server.terminate()
    assert server.returncode == 0
