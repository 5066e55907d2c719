import asyncio
import threading

import pytest

from tercel import Agent, tool
from tercel.testing import ScriptedBackend
from tests.faults import ctrl_c  # noqa: F401


def interrupt(slow):
    """Run `slow`, which presses Ctrl-C, before another call. Then use the agent again."""
    made = []

    def after() -> None:
        made.append("after")

    model = ScriptedBackend(["[slow(), after()]", "[after()]"])
    agent = Agent([tool(slow, timeout=None), after], model=model)
    with pytest.raises(KeyboardInterrupt):
        agent.run("Go")
    assert made == []
    return lambda: agent.run("Again").status


def test_ctrl_c_leaves_a_sync_tool_behind_and_makes_no_other_call(ctrl_c):  # noqa: F811
    released, ended = threading.Event(), threading.Event()

    def slow() -> None:
        ctrl_c()
        released.wait(120)
        ended.set()

    run_again = interrupt(slow)

    assert not ended.is_set()
    released.set()
    assert run_again() == "tool"


def test_ctrl_c_lets_an_async_tool_clean_up(ctrl_c):  # noqa: F811
    ends = []

    async def slow() -> None:
        try:
            await asyncio.sleep(0.05)
            ctrl_c()
            await asyncio.sleep(120)
        except asyncio.CancelledError:
            await asyncio.sleep(0.05)
            ends.append("rolled back")

    run_again = interrupt(slow)

    assert ends == ["rolled back"]
    assert run_again() == "tool"
