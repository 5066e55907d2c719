"""The limits hold before any guard works, and work grows no faster than the job."""

import asyncio
import sys

import pytest

from tercel import Agent, Limits, Message, ToolCall, Verdict, orbital, tool
from tercel.guards import CallBudgetOrbital, SecretsOrbital, TurnLimitOrbital
from tercel.testing import ScriptedBackend

PING = tool(lambda: "pong", name="ping")
MIB = 1 << 20


def spy(seen):
    return [orbital(lambda ctx: seen.append(ctx) or Verdict.allow())]


@pytest.mark.parametrize(
    ("text", "history"), [("x" * (MIB + 1), []), ("Hi", [Message("user", "x" * MIB)])], ids=[1, 2]
)
def test_a_request_past_the_limit_reaches_no_orbital_and_no_history(text, history):
    seen = []

    result = Agent(model=ScriptedBackend([]), input_orbitals=spy(seen)).run(text, history=history)

    assert (result.error.code, seen, result.messages) == ("E_LIMIT", [], history)
    assert result.report.final_action == "aborted"


def test_a_raised_limit_holds_for_the_guards_too():
    seen, limits = [], Limits(max_request_bytes=2 * MIB)
    refuse = orbital(lambda ctx: seen.append(len(ctx.message)) or Verdict.block())

    Agent(model=ScriptedBackend([]), limits=limits, input_orbitals=[refuse]).run("x" * (MIB + 1))

    assert seen == [MIB + 1]


def test_a_step_of_too_many_calls_reaches_no_orbital():
    def note(n: int) -> None: ...

    seen, reply = [], f"[{', '.join(f'note(n={n})' for n in range(17))}]"

    result = Agent([note], model=ScriptedBackend([reply] * 2), call_orbitals=spy(seen)).run("Go")

    assert (result.error.code, seen) == ("E_LIMIT", [])


def test_a_long_result_is_guarded_whole_once_and_is_cut_for_all_that_follows():
    results, calls = [], []
    agent = Agent(
        [tool(lambda: "x" * 40_000, name="dump"), PING],
        model=ScriptedBackend(["[dump()]", "[ping()]"]),
        max_steps=2,
        result_orbitals=spy(results),
        call_orbitals=spy(calls),
    )

    assert len(agent.run("Go").calls[0].result) == 40_000
    assert [len(ctx.message) for ctx in results] == [40_000, 4]
    assert len(calls[1].history[-1].content) == 4000


def lines_run(work):
    """How many lines of Python `work` runs in this thread, where cheap built-ins run too."""
    count = 0

    def trace(frame, event, _argument):
        nonlocal count
        count += 1
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        assert work().status == "final"
    finally:
        sys.settrace(earlier)
    return count


def turns(count):
    for n in range(count):
        call = ToolCall("ping")
        yield from (Message("user", f"Ping {n}"), Message("assistant", calls=(call,)))
        yield from (Message("tool", "pong", call_id=call.id), Message("assistant", "Done."))


def guarded(*replies):
    return Agent(
        [PING],
        model=ScriptedBackend(replies),
        max_steps=2,
        input_orbitals=[TurnLimitOrbital(max_turns=9999)],
        call_orbitals=[CallBudgetOrbital(per_conversation=9999)],
    )


JOBS = {
    "history": lambda n: guarded("[ping()]", "Done.").run("Go", history=list(turns(n))),
    "text": lambda n: guarded("Done.").run("Some more words. " * 10 * n),
    "pieces": lambda n: list(guarded("word " * 5 * n).stream("Go"))[-1].result,
}


@pytest.mark.parametrize("job", JOBS)
def test_ten_times_the_job_is_at_most_ten_times_the_work(job):
    JOBS[job](1)
    base, usual, tenfold = (lines_run(lambda n=n: JOBS[job](n)) for n in (1, 21, 201))

    assert tenfold - base <= 10.5 * (usual - base) + 100


@pytest.mark.parametrize("guards", [[], [SecretsOrbital()]], ids=["bare", "guarded"])
def test_a_stream_is_not_copied_for_each_piece(guards):
    copied = []

    class Piece(str):
        def __radd__(self, before):
            copied.append(len(before))
            return before + str(self)

    async def feed():
        engine = Agent(model=ScriptedBackend([]), output_orbitals=guards).engine
        await engine.run_input(turn := engine.start_turn(), message="Go")
        gate = engine.open_gate(turn)
        return "".join([await gate.feed(Piece("word ")) for _ in range(500)])

    assert len(asyncio.run(feed())) > 2000
    assert sum(copied) <= 2500
