"""A conversation's history is bounded, and the guards decide as if it were whole."""

import random

import pytest

from tercel import Agent, Verdict, guards, orbital, tool
from tercel.guards import CallBudgetOrbital
from tercel.mcp import _server
from tercel.mcp._server import Conversation, Pause
from tercel.messages import ToolCall
from tercel.testing import ScriptedBackend


def pay() -> str:
    return "paid"


@tool(side_effects=False)
def look() -> str:
    return "seen"


@tool(untrusted=True, side_effects=False)
def read() -> str:
    return "mail"


@pytest.fixture(autouse=True)
def short(monkeypatch):
    monkeypatch.setattr(_server, "_CALLS_KEPT_WHOLE", 3)
    monkeypatch.setattr(_server, "_CALLS_FOR_OWN_ORBITALS", 8)


def engine_with(*orbitals):
    return Agent([pay, look, read], model=ScriptedBackend([]), call_orbitals=orbitals).engine


def kind(outcome):
    if isinstance(outcome, Pause):
        return "asked"
    return "blocked" if outcome.result.error else "ran"


def make(conversation, engine, names):
    return [kind(conversation.call(engine, ToolCall(name))) for name in names]


@orbital
def five_payments(ctx):
    made = sum(call.name == "pay" for message in ctx.history for call in message.calls)
    return Verdict.block("No.") if ctx.call.name == "pay" and made >= 5 else Verdict.allow()


@pytest.mark.parametrize(
    ("orbitals", "kept"),
    [
        ([], 3 + 2),
        ([guards.deny("pay")], 3 + 2),
        ([CallBudgetOrbital(per_conversation=6)], 3 + 7),
        ([CallBudgetOrbital(per_conversation=1000, tools=["pay"])], 3 + 2),
        ([five_payments], 3 + 9),
        ([five_payments, CallBudgetOrbital(per_conversation=12, observe=True)], 3 + 13),
    ],
)
def test_the_history_stops_growing(orbitals, kept):
    conversation, engine = Conversation({}), engine_with(*orbitals)

    for _ in range(2):
        make(conversation, engine, ["look"] * 20)
        assert len(conversation._history) == kept


def test_other_calls_do_not_push_out_an_untrusted_result():
    names = ["pay", "read", *["look"] * 30, *["pay"] * 30]

    assert make(Conversation({}), engine_with(), names) == ["ran"] * 32 + ["asked"] * 30


@pytest.mark.parametrize(
    "guard",
    [
        CallBudgetOrbital(per_conversation=25),
        CallBudgetOrbital(per_conversation=9, per_tool=True),
        CallBudgetOrbital(per_conversation=9, tools=["p*"]),
        five_payments,
    ],
)
def test_verdicts_are_those_of_a_whole_history(guard, monkeypatch):
    names = random.Random(0).choices(["pay", "look"], [1, 3], k=80)

    bounded = make(Conversation({}), engine_with(guard), names)
    monkeypatch.setattr(_server, "_CALLS_KEPT_WHOLE", len(names))

    assert bounded == make(Conversation({}), engine_with(guard), names)
    assert {*bounded} == {"ran", "blocked"}


@pytest.mark.parametrize("later", [0, 1, 2, 10])
def test_a_late_approval_does_not_outrun_a_spent_budget(later):
    engine = engine_with(CallBudgetOrbital(per_conversation=2, tools=["pay"]), guards.ask("pay"))
    conversation = Conversation({})
    _, pause = (conversation.call(engine, ToolCall("pay")) for _ in range(2))

    make(conversation, engine, ["pay"] * later + ["look"] * 10)

    assert kind(conversation.answer(engine, pause, True)) == ("blocked" if later else "ran")
