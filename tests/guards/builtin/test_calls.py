import asyncio
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import Field

from tercel import Agent, Message, TercelConfigError, Verdict, orbital, tool
from tercel.guards import (
    ArgumentOrbital,
    CallBudgetOrbital,
    OrbitalContext,
    ToolListOrbital,
    allow_only,
    ask,
    deny,
)
from tercel.messages import ToolCall
from tercel.testing import ScriptedBackend


@tool(side_effects=False)
def look(n: int = 0) -> int:
    """Look."""
    return n


def send_mail(to: list[str], copies: int | None = None) -> str:
    """Send."""
    return "sent"


def pay(amount: Decimal = Decimal(500)) -> str:
    """Pay."""
    return "paid"


TOOLS = [look, send_mail, pay]
LOOK, SEND = "[look()]", "[send_mail(to=['a', 'b'])]"


@pytest.mark.parametrize(
    ("guards", "statuses"),
    [
        ([deny("send_*")], ["tool", "blocked"]),
        ([deny("look"), deny("send_mail")], ["blocked", "blocked"]),
        ([deny("send")], ["tool", "tool"]),
        ([allow_only("l??k", "pay")], ["tool", "blocked"]),
        ([allow_only()], ["blocked", "blocked"]),
        ([ask()], ["tool", "approval"]),
        ([ask("look")], ["approval", "tool"]),
        ([ToolListOrbital(allow=["*"], deny=["look"])], ["blocked", "tool"]),
        ([ToolListOrbital(allow=["look"], action="ask")], ["tool", "approval"]),
    ],
)
def test_lists_of_tools(run, guards, statuses):
    results = [run(call, tools=TOOLS, call_orbitals=guards) for call in (LOOK, SEND)]

    assert [result.status for result in results] == statuses
    assert [call.result for call in results[1].calls if not call.error] == (
        ["sent"] if statuses[1] == "tool" else []
    )


def judged(guard, call, **context):
    return asyncio.run(guard.check(OrbitalContext("call", "", call=call, **context)))


def test_a_tool_that_the_atom_lacks_is_taken_to_have_side_effects():
    assert judged(ask(), ToolCall("other")).action == "ask"


async def is_short(names):
    return len(names) < 2


@pytest.mark.parametrize(
    ("argument", "rule", "call", "reason"),
    [
        ("n", {"minimum": 0, "maximum": 5}, "[look(n=5)]", None),
        ("n", {"minimum": 0, "maximum": 5}, "[look(n=0)]", None),
        ("n", {"maximum": 5}, "[look(n='6')]", "argument_out_of_range"),
        ("n", {"minimum": 1}, LOOK, "argument_out_of_range"),
        ("n", {"choices": [True]}, "[look(n=1)]", "argument_not_a_choice"),
        ("n", {"minimum": 1}, SEND, None),
        ("n", {"minimum": 1, "tools": ["pay"]}, LOOK, None),
        ("amount", {"maximum": 99.99}, "[pay(amount='99.99')]", None),
        ("amount", {"maximum": 99.99}, "[pay(amount='100')]", "argument_out_of_range"),
        ("amount", {"maximum": 99.99}, "[pay()]", "argument_out_of_range"),
        ("to", {"choices": {"a", "b"}}, SEND, None),
        ("to", {"choices": ["a"]}, SEND, "argument_not_a_choice"),
        ("to", {"maximum": 1}, SEND, "argument_out_of_range"),
        ("to", {"predicate": lambda to: "a" in to}, SEND, None),
        ("to", {"predicate": is_short}, SEND, "argument_refused"),
        ("to", {"predicate": lambda to: to[9]}, SEND, "orbital_error"),
        ("copies", {"maximum": 3}, SEND, "argument_missing"),
        ("copies", {"maximum": 3, "optional": True}, SEND, None),
        ("copeis", {"maximum": 3, "tools": ["send_mail"]}, SEND, "orbital_error"),
    ],
)
def test_rules_for_an_argument(run, argument, rule, call, reason):
    result = run(call, tools=TOOLS, call_orbitals=[ArgumentOrbital(argument, **rule)])

    assert result.report.calls[0].reason == reason
    assert result.status == ("blocked" if reason else "tool")


def test_a_broken_rule_tells_the_model_the_limit_or_asks_a_person(run):
    blocked, asked = (
        run(
            "[pay()]", tools=TOOLS, call_orbitals=[ArgumentOrbital("amount", maximum=9, action=how)]
        )
        for how in ("block", "ask")
    )

    assert blocked.text == '"amount" must be at most 9.'
    assert asked.status == "approval"


def ran(result):
    return [call.error is None for call in result.calls]


@pytest.mark.parametrize(
    ("budget", "outcomes"),
    [
        ({"per_turn": 2}, [True, True, False, False]),
        ({"per_conversation": 3}, [True, True, True, False]),
        ({"per_turn": 1, "per_tool": True}, [True, True, False, False]),
        ({"per_turn": 2, "per_tool": True}, [True, True, True, False]),
        ({"per_turn": 1, "tools": ["p*"]}, [True, True, True, True]),
    ],
)
def test_a_budget_counts_each_call_of_a_turn_once(run, budget, outcomes):
    steps = ["[look(n=1), pay()]", "[look(n=2), look(n=3)]"]

    result = run(*steps, tools=TOOLS, max_steps=2, call_orbitals=[CallBudgetOrbital(**budget)])

    assert ran(result) == outcomes


def test_a_turn_s_budget_starts_again_and_a_conversation_s_does_not(run):
    guards, history, reasons = [CallBudgetOrbital(per_turn=1, per_conversation=2)], [], []
    for _ in range(3):
        result = run(LOOK, tools=TOOLS, call_orbitals=guards, history=history)
        history = result.messages
        reasons.append(result.report.calls[0].reason)

    assert reasons == [None, None, "conversation_budget"]


def test_ids_that_come_back_each_turn_count_and_calls_without_a_result_do_not():
    call, other = ToolCall("look", id="0"), ToolCall("look", id="1")
    turn = (
        Message("user", "Go"),
        Message("assistant", calls=(call,)),
        Message("tool", call_id="0"),
    )
    history = (*turn, *turn, turn[0], Message("assistant", calls=(call, other)))

    verdict = judged(CallBudgetOrbital(per_turn=9), other, history=history, earlier_calls=(call,))

    assert verdict.annotations == {"turn_calls": 2, "conversation_calls": 4}


def test_a_person_may_approve_a_call_past_the_budget():
    model = ScriptedBackend(["[look(n=1), look(n=2)]"])
    agent = Agent(TOOLS, model=model, call_orbitals=[CallBudgetOrbital(per_turn=1, action="ask")])

    paused = agent.run("Go")

    assert paused.text == "Approve look(n=2)? (The limit on calls has been reached.)"
    assert ran(agent.resume(paused.paused, approved=True)) == [True, True]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (ToolListOrbital, "allow=, deny="),
        (lambda: ToolListOrbital(deny="pay"), "list of names"),
        (lambda: ToolListOrbital(deny=["pay"], action="redact"), "action"),
        (deny, "empty"),
        (lambda: ask(pay), "names of tools"),
        (lambda: ArgumentOrbital("n"), "no rule"),
        (lambda: ArgumentOrbital("n", choices="ab"), "list of values"),
        (lambda: ArgumentOrbital("n", minimum=2, maximum=1), "above the maximum"),
        (lambda: ArgumentOrbital("n", maximum=float("nan")), "finite"),
        (lambda: ArgumentOrbital("n", maximum=1, tools=[]), "empty"),
        (CallBudgetOrbital, "per_turn"),
        (lambda: CallBudgetOrbital(per_conversation=0), "per_conversation"),
        (lambda: Agent(model=ScriptedBackend([]), input_orbitals=[ask()]), "input side"),
    ],
)
def test_a_bad_setting_is_named(make, cause):
    with pytest.raises(TercelConfigError, match=cause):
        make()


@pytest.mark.parametrize(
    ("guard", "shown", "label"),
    [
        (ask(), "it has side effects", "tool_needs_approval"),
        (ask("tip"), "this tool needs approval", "tool_needs_approval"),
        (ask("tip", reply="it costs money"), "it costs money", "tool_needs_approval"),
        (
            ArgumentOrbital("n", maximum=1, action="ask"),
            '"n" must be at most 1.',
            "argument_out_of_range",
        ),
        (orbital(lambda ctx: Verdict.ask(), name="tips"), 'the guard "tips" asks', None),
    ],
)
def test_a_person_is_asked_in_words_and_the_report_keeps_the_label(run, guard, shown, label):
    def tip(n: int) -> None: ...

    result = run("[tip(n=2)]", tools=[tip], call_orbitals=[guard])

    assert result.text == f"Approve tip(n=2)? ({shown})"
    assert result.paused["pending"][0]["reason"] == shown
    assert (result.report.calls[0].reason, result.report.calls[0].reply) == (label, None)


@pytest.mark.parametrize(("name", "paid"), [("sum", [5]), ("amount", [])])
def test_a_rule_on_the_python_name_of_an_aliased_argument_lets_nothing_by(name, paid, caplog):
    made = []

    def pay(amount: Annotated[int, Field(alias="sum")]) -> None:
        made.append(amount)

    for euros in (5, 500):
        model = ScriptedBackend([f"[pay(sum={euros})]", "Done."])
        Agent([pay], model=model, call_orbitals=[ArgumentOrbital(name, maximum=9)]).run("Pay")
    assert made == paid
    assert ('"amount", which no tool takes' in caplog.text) == (name == "amount")
