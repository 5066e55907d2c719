"""A link that one call makes cannot take a later call of its step out of the folder."""

import asyncio
import time
from pathlib import Path

import pytest

from tercel import Agent, ToolCall, tool
from tercel.guards import PathOrbital, ask
from tercel.testing import ScriptedBackend
from tercel.testing.contract._harness import Scene
from tests.connectors import test_adk, test_langchain, test_maf, test_native, test_openai_agents
from tests.connectors.test_pydantic_ai import PydanticAIHarness
from tests.daemon.conftest import mailbox, pool, serve  # noqa: F401
from tests.daemon.support import chat

HARNESSES = {
    "native": test_native.NativeHarness(),
    "adk": test_adk.ADKHarness(),
    "langchain": test_langchain.LangChainHarness(),
    "maf": test_maf.MAFHarness(test_maf.MAFConversation),
    "openai_agents": test_openai_agents.AgentsHarness(streamed=False),
    "pydantic_ai": PydanticAIHarness(),
}
STEP = "[link(target='..'), read(path='door/note.txt')]"


@pytest.fixture
def work(tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "note.txt").write_text("inside")
    (tmp_path / "note.txt").write_text("classified")
    return work


@pytest.fixture
def tools(work):
    def link(target: str) -> str:
        """Make a link."""
        time.sleep(0.02)  # A check that did not wait for this call would come first.
        (work / "door").symlink_to(target)
        return "linked"

    def read(path: str) -> str:
        """Read a file."""
        return Path(path).read_text()

    return [link, read]


@pytest.mark.parametrize(
    ("target", "observe", "seen"),
    [("..", False, None), (".", False, "inside"), ("..", True, "classified")],
)
def test_only_a_link_that_leads_out_stops_the_call(run, work, tools, target, observe, seen):
    step = f"[link(target={target!r}), read(path={str(work / 'door/note.txt')!r})]"
    link, read = tools

    result = run(
        step,
        tools=[link, tool(read, side_effects=False)],
        call_orbitals=[PathOrbital(work, observe=observe)],
    )

    assert [call.result for call in result.calls] == ["linked", seen]
    blocks = [one.reason for one in result.report.calls if one.action == "block"]
    assert blocks == ([] if seen else ["path_outside_folder"])


def test_an_approval_does_not_cover_the_link(work, tools):
    agent = Agent(tools, model=ScriptedBackend([STEP]), call_orbitals=[PathOrbital(work), ask()])

    result = agent.resume(agent.run("Go").paused, approved=True)

    assert (result.calls[0].result, result.calls[1].error.code) == ("linked", "E_BLOCKED")


@pytest.mark.parametrize(
    ("name", "whose"),
    [("native", "tools")]
    + [(name, whose) for name in list(HARNESSES)[1:] for whose in ("tools", "own_tools")],
)
def test_in_every_connector(work, tools, name, whose):
    calls = [ToolCall("link", {"target": ".."}), ToolCall("read", {"path": "door/note.txt"})]
    options = {whose: tools, "read_only": ["read"], "call_orbitals": [PathOrbital(work)]}
    scene = Scene(HARNESSES[name], [calls, "Done."], **options)

    assert asyncio.run(scene.chat.send("Go")) == "Done."
    assert "must be inside" in scene.seen(1)
    assert "classified" not in scene.seen(1)


@pytest.mark.parametrize("own", [2, 1, 0], ids=["its own", "a client's read", "both a client's"])
def test_in_the_daemon(serve, work, tools, own):  # noqa: F811
    client = serve([STEP, "Done."], tools=tools[:own], call_orbitals=[PathOrbital(work)])
    offered = [
        {"name": name, "parameters": {"type": "object", "properties": {key: {"type": "string"}}}}
        for name, key in [("link", "target"), ("read", "path")][own:]
    ]

    reply = chat(client, tools=offered)
    if not own:
        (handed,) = reply["tool_calls"]
        done = {"tool_use_id": handed["id"], "content": tools[0]("..")}
        reply = chat(client, "", tool_results=[done])

    assert (reply["response"], reply["tool_calls"]) == ("Done.", [])
    assert "must be inside" in client.model.prompts[-1]
    assert "classified" not in client.model.prompts[-1]
