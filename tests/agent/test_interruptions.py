"""Ctrl-C and cancellation, wherever they come."""

import asyncio
import itertools
import signal
import sys
import threading
from contextlib import aclosing, closing
from pathlib import Path

import pytest

import tercel
from tercel import Agent, Verdict, orbital, tool
from tercel.connectors import aborting
from tercel.guards import BlockingTurn, SecretsOrbital, ask
from tercel.messages import ToolCall
from tercel.testing import ScriptedBackend

# Only a deadlock waits this long.
PATIENCE_SECONDS = 60
SIDES = ("input", "call", "result", "output")
PLACES = (*SIDES, "approve", "tool", "on_turn")
OURS = tuple(str(Path(tercel.__file__).with_name(name)) for name in ("agent", "guards", "_runtime"))


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    before = set(threading.enumerate())
    yield
    for thread in set(threading.enumerate()) - before:
        if thread.name == "tercel":
            thread.join(PATIENCE_SECONDS)
            assert not thread.is_alive()


def model():
    return ScriptedBackend(lambda prompt: "It is paid." if "receipt" in prompt else "[pay()]")


class Desk:
    """An agent that hangs at `place`, once, until it is cancelled."""

    def __init__(self, place, on_arrival=lambda: None, *, pauses=False):
        self.place, self.on_arrival = place, on_arrival
        self.reached, self.left, self.actions = threading.Event(), threading.Event(), []

        async def pay() -> str:
            return await self.at("tool", "receipt")

        async def approve(call, reason):
            return await self.at("approve", True)

        async def check(ctx):
            return await self.at(ctx.side, Verdict.allow())

        def on_turn(report):
            self.actions.append(report.final_action)
            return self.at("on_turn", None)

        orbitals = {f"{side}_orbitals": [orbital(check, timeout=None)] for side in SIDES}
        orbitals["call_orbitals"].append(ask())
        self.agent = Agent(
            [tool(pay, timeout=None)],
            model=model(),
            max_steps=2,
            approve=None if pauses else approve,
            on_turn=on_turn,
            **orbitals,
        )

    async def at(self, place, value):
        if place == self.place:
            self.place = None
            try:
                self.reached.set()
                self.on_arrival()
                await asyncio.Event().wait()
            finally:
                self.left.set()
        return value


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def press_ctrl_c_in_a_wait():
    """Once the main thread has been seen waiting in one place twice running."""
    last = None
    while not threading.Event().wait(0.02):
        frame = sys._current_frames()[threading.main_thread().ident]
        is_waiting = frame.f_code.co_name in ("wait", "wait_for_any", "take_asking")
        if (frame, frame.f_lasti) == last and is_waiting:
            break
        last = frame, frame.f_lasti
    press_ctrl_c()


@pytest.fixture
def _ctrl_c():
    if not hasattr(signal, "pthread_kill"):
        pytest.skip("a signal cannot be sent to one thread here")
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


def streamed(agent):
    with closing(agent.stream("Pay")) as events:
        return list(events)[-1].result


async def astreamed(agent):
    async with aclosing(agent.astream("Pay")) as events:
        return [event async for event in events][-1].result


def blocking_turn(agent):
    turn = BlockingTurn(agent.engine, agent.engine.start_turn())
    try:
        turn.input("Pay", ())
        turn.perform(turn.call(ToolCall("pay"), ()), (), {})
        turn.output("It is paid.", ())
    except BaseException as error:
        turn.abort(error)
        raise
    turn.finish()


async def engine_turn(agent):
    engine, turn = agent.engine, agent.engine.start_turn()
    async with aborting(engine, turn):
        await engine.run_input(turn, message="Pay")
        decision = await engine.run_call(turn, call=ToolCall("pay"))
        await tercel.connectors.perform(engine, turn, decision, (), {})
        await engine.run_output(turn, reply="It is paid.")
        await engine.finish_turn(turn)


async def cancel_on_arrival(desk, work):
    task = asyncio.ensure_future(work)
    assert await asyncio.to_thread(desk.reached.wait, PATIENCE_SECONDS)
    task.cancel()
    await asyncio.wait([task], timeout=PATIENCE_SECONDS)
    assert task.cancelled()


@pytest.mark.usefixtures("_ctrl_c")
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("drive", [lambda agent: agent.run("Pay"), streamed, blocking_turn])
def test_ctrl_c_ends_whatever_a_run_waits_for(drive, place):
    desk = Desk(place, threading.Thread(target=press_ctrl_c_in_a_wait).start)

    with pytest.raises(KeyboardInterrupt):
        drive(desk.agent)

    assert desk.left.wait(PATIENCE_SECONDS)
    assert desk.agent.run("Pay").text == "It is paid."
    assert desk.actions == ["answered" if place == "on_turn" else "aborted", "answered"]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("drive", [lambda agent: agent.arun("Pay"), astreamed, engine_turn])
def test_cancelling_ends_whatever_a_run_waits_for(drive, place):
    desk = Desk(place)

    async def main():
        await cancel_on_arrival(desk, drive(desk.agent))
        assert await asyncio.to_thread(desk.left.wait, PATIENCE_SECONDS)
        return await desk.agent.arun("Pay")

    assert asyncio.run(main()).text == "It is paid."


@pytest.mark.parametrize("place", ["call", "tool", "result", "output"])
def test_a_cancelled_resumption_leaves_the_agent_usable(place):
    desk = Desk(None, pauses=True)
    paused, desk.place = desk.agent.run("Pay").paused, place

    asyncio.run(cancel_on_arrival(desk, desk.agent.aresume(paused, approved=True)))

    result = desk.agent.resume(paused, approved=True)
    if place in ("tool", "result"):
        assert "may have had its effect" in result.text
        result = desk.agent.resume(result.paused, approved=True)
    assert result.text == "It is paid."


@pytest.mark.parametrize("drive", [lambda agent: agent.arun("Pay"), engine_turn])
def test_a_listener_that_hangs_does_not_hold_up_a_cancellation(drive):
    desk = Desk("input")
    desk.on_arrival = lambda: setattr(desk, "place", "on_turn")

    asyncio.run(cancel_on_arrival(desk, drive(desk.agent)))


@pytest.mark.usefixtures("_ctrl_c")
def test_ctrl_c_reaches_a_function_that_waits_for_a_person():
    left, reports = [], []

    def approve(call, reason):
        try:
            press_ctrl_c()
            threading.Event().wait(PATIENCE_SECONDS)
        finally:
            left.append(call.name)

    pay = tool(lambda: "receipt", name="pay")
    agent = Agent(
        [pay], model=model(), call_orbitals=[ask()], approve=approve, on_turn=reports.append
    )
    with pytest.raises(KeyboardInterrupt):
        agent.run("Pay")

    assert (left, [report.final_action for report in reports]) == (["pay"], ["aborted"])


def interrupted(work, tried):
    """Run `work` with Ctrl-C at the first call that is not in `tried`, and say if there was one."""
    count = len(tried)

    def trace(frame, event, _argument):
        place = frame.f_code, frame.f_back.f_code, frame.f_back.f_lineno
        is_resumed = frame.f_lineno > frame.f_code.co_firstlineno
        if frame.f_code.co_filename.startswith(OURS) and not is_resumed and place not in tried:
            tried.add(place)
            raise KeyboardInterrupt

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    assert len(tried) == count, "a KeyboardInterrupt was swallowed"
    return False


# Ctrl-C between making a coroutine and starting it leaves it unstarted.
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_ctrl_c_on_entering_any_function_propagates_and_leaves_the_agent_usable():
    orbitals = {f"{side}_orbitals": [SecretsOrbital()] for side in SIDES}
    orbitals["call_orbitals"].append(ask())
    agent = Agent([tool(lambda: "receipt", name="pay")], model=model(), max_steps=2, **orbitals)
    history = agent.resume(agent.run("Pay").paused, approved=True).messages

    def work():
        assert agent.resume(agent.run("Pay").paused, approved=True).text == "It is paid."
        assert list(agent.stream("Well?", history=history))[-1].result.text == "It is paid."

    tried = set()
    assert sum(itertools.takewhile(bool, (interrupted(work, tried) for _ in range(5000)))) > 100
    work()
