"""Ctrl-C leaves no server behind, nor any child of one."""

import asyncio
import threading

import pytest

from tercel import Agent
from tercel.mcp import MCPTools
from tercel.testing import ScriptedBackend
from tests.faults import ctrl_c  # noqa: F401
from tests.mcp.servers import call, config, is_gone, posix, until

pytestmark = [pytest.mark.slow, posix]


@pytest.fixture
def press_when(ctrl_c):  # noqa: F811
    def press_when(condition):
        threading.Thread(target=lambda: (until(condition), ctrl_c()), daemon=True).start()

    return press_when


def test_during_a_call_to_a_server_that_ignores_signals(odd, press_when):
    press_when(lambda: "freeze" in odd.noted("call"))

    with pytest.raises(KeyboardInterrupt), MCPTools(config(a=odd("stubborn"))) as tools:
        child = call(tools, "spawn").result["child"]
        call(tools, "freeze")

    until(lambda: all(map(is_gone, [*odd.pids, child])))
    assert len(odd.pids) == 1


def test_during_a_start(odd, press_when):
    press_when(lambda: odd.pids)

    with pytest.raises(KeyboardInterrupt):
        MCPTools(config(a=odd("silent"))).__enter__()

    until(lambda: is_gone(odd.pids[0]))


@pytest.mark.parametrize("ctrl_c", ["signal"], indirect=True)  # Here asyncio does the waiting.
def test_during_an_async_run(odd, press_when):
    async def main():
        async with MCPTools(config(a=odd())) as tools:
            await Agent(tools, model=ScriptedBackend(["[ignore()]"])).arun("Go")

    press_when(lambda: odd.noted("call"))

    with pytest.raises(KeyboardInterrupt):
        asyncio.run(main())

    until(lambda: is_gone(odd.pids[0]))
