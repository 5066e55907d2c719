"""Servers as child processes: the SDK's own, and one that misbehaves."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tercel import Agent, TercelConfigError, TercelError
from tercel.mcp import MCPTools
from tercel.mcp._replies import read_result
from tercel.testing import ScriptedBackend
from tests.mcp.servers import call, config, is_gone, posix, until

pytestmark = pytest.mark.slow

SDK_SERVER = '''
from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("sums")

@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def add(a: int, b: int) -> int:
    """Add two whole numbers."""
    return a + b

@server.tool()
def save(text: str) -> str:
    """Save a text."""
    return text

server.run()
'''


@pytest.fixture(scope="module")
def sums():
    with MCPTools(config(sums={"command": sys.executable, "args": ["-c", SDK_SERVER]})) as tools:
        yield tools


def named(*names):
    return [{"name": name, "inputSchema": {"type": "object"}} for name in names]


def names(tools):
    return [tool.name for tool in tools]


def test_tools_are_described_and_distrusted(sums):
    add, save = sums

    assert (add.description, add.parameters["required"]) == ("Add two whole numbers.", ["a", "b"])
    assert (add.side_effects, save.side_effects) == (False, True)
    assert add.untrusted and save.untrusted


def test_tools_work_under_run_and_arun_on_any_loop(sums):
    agent = Agent(sums, model=ScriptedBackend(lambda _: '[add(a="20", b=7)]'))

    results = [agent.run("Add"), asyncio.run(agent.arun("Add")), asyncio.run(agent.arun("Add"))]

    assert [result.text for result in results] == ["27"] * 3


def test_calls_from_many_threads_get_their_own_results(sums):
    texts = [f"Łódź\u2028曇り {n}" for n in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda text: call(sums, "save", text=text).result, texts)) == texts


def test_a_side_effect_after_a_result_needs_approval(sums):
    model = ScriptedBackend(["[add(a=1, b=2)]", '[save(text="3")]'])
    assert Agent(sums, model=model, max_steps=3).run("Add and save").status == "approval"


@posix
def test_async_with_serves_sync_and_async_runs_and_then_ends_the_server(odd):
    async def main():
        async with MCPTools(config(a=odd())) as tools:
            agent = Agent(tools, model=ScriptedBackend(lambda _: "[pid()]"))
            return tools, [await agent.arun("Go"), agent.run("Go")]

    tools, results = asyncio.run(main())

    assert [result.calls[0].result["pid"] for result in results] == odd.pids * 2
    assert is_gone(odd.pids[0])
    assert "block has ended" in call(tools, "pid").error.message
    assert len(odd.pids) == 1


def test_use_outside_a_with_block_is_explained(odd):
    with pytest.raises(TercelConfigError, match="not been started"):
        Agent(MCPTools(config(a=odd())), model=ScriptedBackend([]))


def test_a_server_gets_its_own_settings_and_not_our_environment(odd, tmp_path, monkeypatch):
    monkeypatch.setenv("OURS", "x")
    entry = odd("a b; $HOME", env={"my.name": "${OURS}y"}, cwd=str(tmp_path))
    with MCPTools(config(a=entry)) as tools:
        seen = call(tools, "where").result

    assert (seen["cwd"], seen["args"]) == (str(tmp_path), ["a b; $HOME"])
    assert seen["env"]["my.name"] == "xy"
    assert "OURS" not in seen["env"]


def test_clashing_names_take_their_servers_and_reach_their_own(odd):
    servers = {"my a": odd(tools=named("x", "y", "b_x")), "b": odd(tools=named("x", "own"))}
    with MCPTools(config(**servers), reserved=["own"]) as tools:
        first, beside, second = (call(tools, name).result for name in ("my_a_x", "y", "b_x_"))

    assert names(tools) == ["my_a_x", "y", "b_x", "b_x_", "b_own"]
    assert first["pid"] == beside["pid"] != second["pid"]
    assert first["name"] == second["name"] == "x"


def test_an_entry_chooses_and_prefixes_tools(odd):
    keys = {"prefix": "p.", "includeTools": ["a", "b", "typo"], "disabledTools": ["b"]}
    with MCPTools(config(s=odd(tools=named("a", "b", "c"), **keys))) as tools:
        assert names(tools) == ["p.a"]
        assert call(tools, "p.a").result["name"] == "a"
    assert 'no tool "typo"' in tools.problems[0].message


@posix
@pytest.mark.parametrize("key", ["excludeTools", "disabledTools"])
def test_excluding_a_tool_that_is_not_there_is_an_error(odd, key):
    entry = odd(tools=named("read", "delete"), **{key: ["delte"]})
    with pytest.raises(TercelConfigError, match=r'(?s)no tool "delte".*did you mean "delete"'):
        MCPTools(config(s=entry)).__enter__()
    assert is_gone(odd.pids[0])


def test_both_spellings_of_an_exclusion_hold_at_once(odd):
    entry = odd(tools=named("a", "b", "c"), excludeTools=["a"], disabledTools=["b"])
    with MCPTools(config(s=entry)) as tools:
        assert names(tools) == ["c"]


def test_a_tool_is_destructive_only_if_its_server_says_so(odd):
    hints = [{"destructiveHint": True}, {}, {"destructiveHint": True, "readOnlyHint": True}]
    listed = [{"name": name, "annotations": one} for name, one in zip("abc", hints, strict=True)]
    with MCPTools(config(s=odd(tools=listed))) as tools:
        assert [tool.destructive for tool in tools] == [True, False, False]


def test_every_page_is_read_even_if_they_go_round(odd):
    pages = {
        "": {"tools": named("a"), "nextCursor": "2"},
        "2": {"tools": [], "nextCursor": "3"},
        "3": {"tools": named("a", "b"), "nextCursor": "2"},
    }
    with MCPTools(config(s=odd(pages=pages))) as tools:
        assert (names(tools), tools.problems) == (["a", "b"], ())


def test_a_bad_tool_is_reported_and_the_rest_are_kept(odd, caplog):
    deep = {"type": "string"}
    for _ in range(40):
        deep = {"type": "object", "properties": {"x": deep}}
    bad = {
        "typo": {"properties": {"x": {"type": "strng"}}},
        "far": {"properties": {"x": {"$ref": "other.json"}}},
        "listy": {"type": "array"},
        "wordy": "none",
        "deep": deep,
    }
    listed = [
        {"name": "bare", "description": 7, "annotations": {"readOnlyHint": "true"}},
        *({"name": name, "inputSchema": schema} for name, schema in bad.items()),
        {"name": "bare", "description": "Another."},
        None,
        {"name": "get rate", "title": "Rate", "inputSchema": {"properties": {"self": True}}},
    ]
    with MCPTools(config(s=odd(tools=listed))) as tools:
        assert call(tools, "get_rate", self=1).result["name"] == "get rate"

    assert [(t.name, t.description, t.side_effects) for t in tools] == [
        ("bare", "", True),
        ("get_rate", "Rate", True),
    ]
    for problem, words in zip(tools.problems, [*bad, "two tools", "no name"], strict=True):
        assert words in problem.message and 'server "s"' in problem.message
        assert problem.message in caplog.messages


def test_results_of_every_kind_are_read(odd):
    def text(words):
        return {"type": "text", "text": words}

    blocks = [
        text("See:"),
        {"type": "image", "data": "AAAAAA==", "mimeType": "image/png"},
        {"type": "resource", "resource": {"uri": "a://b", "text": "inside"}},
        {"type": "resource", "resource": {"uri": "a://c", "blob": "AAAA"}},
        {"type": "resource_link", "name": "d", "uri": "a://d"},
        {"type": "hologram"},
    ]
    with MCPTools(config(a=odd())) as tools:
        mixed = call(tools, "reply", content=blocks).result
        twice = call(tools, "reply", content=[text('{"n": 1}')], structuredContent={"n": 1})
        prose = call(tools, "reply", content=[text("One.")], structuredContent={"n": 1})
        failed = call(tools, "reply", content=[text("No such city.")], isError=True)
        assert call(tools, "reply").result == ""

    assert mixed.splitlines() == [
        *("See:", "[image: image/png, 4 bytes]", "inside", "[resource: a://c, 3 bytes]"),
        *("[resource link: d, a://d]", "[hologram]"),
    ]
    assert mixed.blocks == blocks
    assert twice.result == {"n": 1}
    assert (prose.result, prose.result.structured) == ('One.\n{"n": 1}', {"n": 1})
    assert failed.error.code == "E_TOOL_EXCEPTION" and "No such city." in failed.error.message


@pytest.mark.parametrize(
    ("texts", "structured"),
    [
        (["a file"], {"content": "a file"}),
        (["a file"], {"content": [{"type": "text", "text": "a file"}]}),
        (["5"], {"result": 5}),
        (["a", "b"], {"result": ["a", "b"]}),
        (["Found:", '{"n": 1, "m": 2}'], {"n": 1, "m": 2}),
    ],
)
def test_structure_that_repeats_the_text_is_not_shown_twice(texts, structured):
    content = [{"type": "text", "text": text} for text in texts]
    assert read_result({"content": content, "structuredContent": structured}) == "\n".join(texts)


def test_a_refusal_is_quoted_without_the_key_and_keeps_the_server(odd):
    key = "Zq81" * 5
    with MCPTools(config(a=odd(env={"API_KEY": key}))) as tools:
        message = call(tools, "refuse").error.message
        assert [call(tools, "pid").result["pid"]] == odd.pids
    assert "bad key" in message and key not in message


@pytest.mark.parametrize(
    ("args", "env"), [(["--key=${API_KEY}"], {}), ([], {"DATABASE": "db://me:${API_KEY}@host"})]
)
def test_a_key_that_a_variable_put_in_the_entry_is_not_quoted(odd, monkeypatch, args, env):
    monkeypatch.setenv("API_KEY", key := "Zq81" * 5)
    echo = {"isError": True, "content": [{"type": "text", "text": f"bad key {key}"}]}
    with MCPTools(config(a=odd(*args, env=env))) as tools:
        message = call(tools, "reply", **echo).error.message
    assert "bad key" in message and key not in message


def test_a_death_fails_that_call_alone_which_is_not_sent_again(odd):
    with MCPTools(config(a=odd())) as tools:
        error = call(tools, "die").error
        with ThreadPoolExecutor(3) as pool:
            pids = set(pool.map(lambda _: call(tools, "pid").result["pid"], range(3)))

    assert error.code == "E_TOOL_EXCEPTION" and "may have had its effect" in error.message
    assert list(pids) == odd.pids[1:]
    assert odd.noted("call") == ["die", "pid", "pid", "pid"]


@posix
def test_a_death_between_calls_costs_no_call(odd):
    with MCPTools(config(a=odd())) as tools:
        child = call(tools, "spawn").result["child"]  # It holds the server's stdout open.
        os.kill(odd.pids[0], signal.SIGKILL)
        until(lambda: is_gone(child) and tools._connections[0]._links[-1].is_over)
        assert call(tools, "pid").result["pid"] == odd.pids[1]


def test_a_failed_restart_is_a_tool_error_and_is_tried_again(odd):
    with MCPTools(config(a=odd())) as tools:
        (broken := odd.log.with_suffix(".broken")).touch()
        call(tools, "die")
        assert "it exited. The call was not made." in call(tools, "pid").error.message
        broken.unlink()
        assert call(tools, "pid").result["pid"] == odd.pids[-1]


def give_up_on(tools, odd, name):
    async def main():
        model = ScriptedBackend([f"[{name}()]"])
        task = asyncio.create_task(Agent(tools, model=model).arun("Go"))
        await asyncio.to_thread(until, lambda: name in odd.noted("call"))
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())


def test_a_call_that_hangs_times_out_and_a_server_that_still_answers_is_kept(odd):
    with MCPTools(config(a=odd(timeout=90))) as tools:
        assert tools[0].timeout == 90
        hasty = [replace(tool, timeout=0.3) for tool in tools]
        assert call(hasty, "ignore").error.code == "E_TOOL_TIMEOUT"
        assert [call(tools, "pid").result["pid"]] == odd.pids


@posix
def test_a_server_that_is_stuck_is_replaced(odd, monkeypatch):
    monkeypatch.setattr("tercel.mcp._connection._PATIENCE_SECONDS", 0.1)
    with MCPTools(config(a=odd()), timeout=0.1) as tools:
        patient = [replace(tool, timeout=120) for tool in tools]
        give_up_on(patient, odd, "freeze")
        until(lambda: is_gone(odd.pids[0]))
        assert call(patient, "pid").result["pid"] == odd.pids[1]
    assert odd.noted("call") == ["freeze", "pid"]


@posix
def test_a_server_that_hangs_at_start_is_an_error_and_is_ended(odd):
    with pytest.raises(TercelError, match=r'"a" .* not ready within 1 s') as caught:
        MCPTools(config(a=odd("silent")), start_timeout=1).__enter__()

    assert caught.value.code == "E_MCP_SERVER"
    assert all(map(is_gone, odd.pids))


@posix
def test_servers_that_cannot_start_are_reported_and_the_rest_are_kept(odd, tmp_path):
    servers = config(
        absent={"command": "no-such-program-here"},
        lost=odd(cwd=str(tmp_path / "nowhere")),
        quits=odd("exit"),
        bare=odd("toolless"),
        old=odd("touchy", "banner", tools=named("a")),
    )
    with MCPTools(servers) as tools:
        assert call(tools, "a").result["name"] == "a"

    reasons = ['"command", "no-such-program-here"', '"cwd"', "it exited", "has no tools"]
    for problem, name, reason in zip(tools.problems, servers["mcpServers"], reasons, strict=False):
        assert f'"{name}"' in problem.message and reason in problem.message
    assert len(tools.problems) == 4


@posix
def test_leaving_ends_what_the_server_started(odd):
    with MCPTools(config(a=odd())) as tools:
        child = call(tools, "spawn").result["child"]
        assert not is_gone(child)
    until(lambda: is_gone(child))


@posix
def test_a_stubborn_server_ends_even_if_we_are_killed(odd):
    program = "import sys, json, tercel.mcp as m\nwith m.MCPTools(json.loads(sys.argv[1])): "
    command = [sys.executable, "-c", f"{program}print(flush=True); input()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, json.dumps(config(a=odd("stubborn")))], **pipes) as owner:
        owner.stdout.readline()
        assert not is_gone(odd.pids[0])
        owner.kill()
    until(lambda: is_gone(odd.pids[0]))
