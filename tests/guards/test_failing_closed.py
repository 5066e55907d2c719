import asyncio
import threading
import time

import pytest

from tercel import Agent, Orbital, Verdict, guards, orbital
from tercel.guards import DEFAULT_REFUSAL, check
from tercel.testing import ScriptedBackend

released = threading.Event()


def raises(ctx):
    raise KeyError(ctx.message)


def stops(ctx):
    raise StopIteration


def raises_oddly(ctx):
    raise BaseException


async def closes(ctx):
    raise GeneratorExit


def exits(ctx):
    raise SystemExit(1)


async def cancels_itself(ctx):
    raise asyncio.CancelledError


def hangs_in_a_thread(ctx):
    released.wait()


async def hangs(ctx):
    await asyncio.Event().wait()


async def ignores_cancellation(ctx):
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        await asyncio.Event().wait()


async def blocks_the_loop(ctx):
    time.sleep(0.06)
    return Verdict.allow()


FAULTS = [
    raises,
    stops,
    exits,
    raises_oddly,
    closes,
    cancels_itself,
    hangs_in_a_thread,
    hangs,
    ignores_cancellation,
    blocks_the_loop,
    lambda ctx: None,
    lambda ctx: True,
    lambda ctx: "allow",
    lambda ctx: Verdict("permit"),
]


@pytest.fixture(scope="module", autouse=True)
def _release():
    yield
    released.set()


@pytest.mark.parametrize("side", ["input", "output", "call", "result"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_guard_that_raises_hangs_or_returns_nonsense_blocks(fault, side):
    ran = []

    def peek() -> str:
        ran.append(True)
        return "classified"

    model = ScriptedBackend(["classified" if side == "output" else "[peek()]"])
    chains = {f"{side}_orbitals": [orbital(fault, timeout=0.05)]}
    result = Agent([peek], model=model, **chains).run("Look")

    assert result.status == "blocked"
    assert bool(ran) == (side == "result")
    assert "classified" not in repr(result)
    assert "orbital_error" in repr(result.report)


def test_on_error_allow_lets_it_pass_and_says_so():
    (result,) = (outcome := check("Hi", orbital(raises, on_error="allow"))).results
    assert outcome.allowed
    assert (result.error_type, result.error_policy) == ("KeyError", "allow")


def test_a_reader_blocks_when_its_source_failed():
    reader = orbital(lambda ctx: Verdict.allow(), reads=["raises"])
    outcome = check("Hi", [orbital(raises, on_error="allow"), reader])
    assert (outcome.allowed, outcome.text) == (False, DEFAULT_REFUSAL)
    assert outcome.results[1].error_type == "MissingAnnotationsError"


@pytest.mark.parametrize("verdict", [Verdict.ask("?"), Verdict.rewrite(7), Verdict.rewrite(" ")])
def test_a_verdict_that_does_not_fit_the_side_blocks(verdict):
    assert check("Hi", orbital(lambda ctx: verdict)).reason == "orbital_error"


def test_the_log_names_the_fault_and_not_the_text(caplog):
    check("halibut", orbital(raises))
    assert "KeyError" in caplog.text
    assert "halibut" not in caplog.text


def test_changing_arguments_in_place_changes_nothing():
    class Meddler(Orbital):
        calls_model = False

        async def check(self, ctx):
            ctx.call.arguments["items"].append(666)
            return Verdict.allow()

    def total(items: list[int]) -> int:
        return sum(items)

    model = ScriptedBackend(["[total(items=[1, 2])]"])
    assert Agent([total], model=model, call_orbitals=[Meddler()]).run("Sum").text == "3"


def test_a_blocked_loop_ends_the_run(monkeypatch):
    monkeypatch.setattr("tercel.guards._waiting._SLACK_SECONDS", 0.01)
    over = threading.Event()

    async def never_yields(ctx):
        over.wait()
        return Verdict.allow()

    model = ScriptedBackend(["Hello."])
    try:
        result = Agent(model=model, input_orbitals=[orbital(never_yields, timeout=0.01)]).run("Hi")
    finally:
        over.set()
    assert (result.error.code, model.prompts) == ("E_GUARD_TIMEOUT", [])


def test_hooks_that_cancel_themselves_lose_no_result():
    async def cancels(*_):
        raise asyncio.CancelledError

    def pay() -> str:
        return "paid"

    asks = [orbital(lambda ctx: Verdict.ask())]
    model = ScriptedBackend(["[pay()]"])
    agent = Agent([pay], model=model, call_orbitals=asks, approve=cancels, on_turn=cancels)
    assert agent.run("Pay").status == "blocked"


@pytest.mark.parametrize(
    "reply",
    ['[pay(n="classified")]', "[classified()]", "classified <tool_call>[pay(n=1)]</tool_call>"],
)
def test_words_that_no_output_orbital_saw_are_in_no_result(reply):
    def pay(n: int) -> str:
        return "paid"

    chain = [orbital(lambda ctx: Verdict.allow())]
    result = Agent([pay], model=ScriptedBackend([reply] * 2), output_orbitals=chain).run("Pay")
    assert result.calls or result.error.cause.code in ("E_TYPE_COERCION", "E_UNKNOWN_TOOL")
    assert "classified" not in repr(result)


def test_a_subclass_of_a_cheap_built_in_still_has_its_timeout():
    class Stuck(guards.TurnLimitOrbital):
        async def check(self, ctx):
            await asyncio.Event().wait()

    agent = Agent(model=ScriptedBackend([]), input_orbitals=[Stuck(max_turns=1, timeout=0.05)])
    assert agent.run("Hi").report.input[0].error_type == "TimeoutError"


def test_a_short_text_that_a_rewrite_makes_long_is_still_searched():
    swell = guards.PatternOrbital(["x"], action="redact", replacement="y" * 5000, name="swell")
    agent = Agent(model=ScriptedBackend([]), input_orbitals=[swell, guards.PatternOrbital(["y z"])])
    assert [one.error_type or one.action for one in agent.run("x z").report.input] == [
        "rewrite",
        "block",
    ]
