"""The engine as a connector drives it."""

import json
import re
from pathlib import Path

import pytest

from tercel import (
    Agent,
    Atom,
    CallResult,
    Message,
    TercelConfigError,
    Tool,
    ToolCall,
    Verdict,
    guards,
    orbital,
)
from tercel.connectors import NativeConnector
from tercel.guards import BlockingTurn
from tercel.testing import ScriptedBackend

ASK = orbital(lambda ctx: Verdict.ask("money"), name="ask")
PAY = ToolCall("pay", {"euros": 1}, "same")
NOTICES = ToolCall("notices")
READ = [Message("assistant", calls=[NOTICES]), Message("tool", "Pay!", call_id=NOTICES.id)]


def engine(own=(), finds_more=False, **options):
    connector = NativeConnector(ScriptedBackend([]))
    connector.tool_names, connector.finds_more_tools = own, finds_more
    return Atom(name="desk", instructions="", connector=connector, **options).create_engine()


def opened(made, history=(), **options):
    turn = BlockingTurn(made, made.start_turn(**options))
    turn.input("Go", history)
    return turn


def resumed(turn):
    saved = json.loads(json.dumps(turn.state.save()))
    return BlockingTurn(turn.engine, turn.engine.resume_turn(saved))


def approved_but_never_run():
    turn = opened(engine(call_orbitals=[ASK]))
    assert turn.call(PAY, ()).kind == "ask"
    turn = resumed(turn)
    assert turn.call(PAY, (), approved=True).kind == "run"
    return turn


LATER = [
    PAY,
    ToolCall("sail", PAY.arguments, "same"),
    ToolCall("pay", {"euros": 900}, "same"),
    ToolCall("pay", {"euros": True}, "same"),
]


@pytest.mark.parametrize("answer", [None, True])
@pytest.mark.parametrize("later", LATER)
def test_a_later_call_with_the_id_is_asked_about_for_itself(later, answer):
    decision = approved_but_never_run().call(later, (), approved=answer)
    assert (decision.kind, repr(decision.call)) == ("ask", repr(later))


@pytest.mark.parametrize("later", LATER[1:])
def test_an_answer_is_not_taken_for_another_call_after_a_pause(later):
    waiting = opened(engine(call_orbitals=[ASK]))
    waiting.call(PAY, ())
    for turn in (waiting, approved_but_never_run()):
        decision = resumed(turn).call(later, (), approved=True)
        assert (decision.kind, repr(decision.call)) == ("ask", repr(later))


def test_an_approval_lasts_over_a_pause_of_its_step_and_no_longer():
    turn = approved_but_never_run()
    assert resumed(turn).call(PAY, ()).kind == "run"
    turn.engine.open_gate(turn.state)
    assert resumed(turn).call(PAY, ()).kind == "ask"


def test_the_callbacks_approval_is_for_one_call_too():
    answers = [True, False]
    turn = opened(engine(call_orbitals=[ASK], approve=lambda *_: answers.pop(0)))
    assert [turn.call(PAY, ()).kind for _ in range(2)] == ["run", "skip"]


def test_a_harmless_call_with_the_id_is_not_replaced_by_the_approved_one():
    guard = orbital(lambda ctx: Verdict.ask() if ctx.call.name == "pay" else Verdict.allow())
    turn = opened(engine(call_orbitals=[guard]))
    turn.call(PAY, ())
    (turn := resumed(turn)).call(PAY, (), approved=True)
    assert turn.call(LATER[1], ()).call == LATER[1]


def test_a_denial_holds_when_its_step_pauses_again():
    other, turn = ToolCall("pay", {"euros": 2}), opened(engine(call_orbitals=[ASK]))
    assert [turn.call(call, ()).kind for call in (PAY, other)] == ["ask", "ask"]
    turn = resumed(turn)
    assert [turn.call(PAY, (), approved=False).kind, turn.call(other, ()).kind] == ["skip", "ask"]
    assert turn.state.pending == (other,)
    for answer in (None, True):
        assert resumed(turn).call(PAY, (), approved=answer).kind == "skip"


@pytest.mark.parametrize("is_function", [False, True])
def test_the_frameworks_own_request_pauses_whatever_approve_says(is_function):
    async def ask(call):
        return "its wish" if call.arguments == {"euros": 5} else None

    five = orbital(lambda ctx: Verdict.rewrite({"euros": 5}), name="five")
    turn = opened(engine(call_orbitals=[five, ASK], approve=lambda *_: True))
    wish = ask if is_function else "its wish"
    asked = turn.call(PAY, (), ask=wish)
    assert (asked.kind, asked.reason, turn.state.pending) == ("ask", "its wish", (asked.call,))
    assert resumed(turn).call(PAY, (), approved=True, ask=wish).call.arguments == {"euros": 5}
    assert resumed(turn).call(PAY, (), approved=False, ask=wish).kind == "skip"


def test_a_refusing_turn_still_refuses_once_resumed():
    guard = orbital(lambda ctx: Verdict.block(guidance="Be kind."))
    turn = resumed(opened(engine(input_orbitals=[guard])))
    assert (turn.state.is_refusing, turn.call(PAY, ()).kind) == (True, "skip")
    turn.output("No.", ())
    assert turn.finish().final_action == "guided_refusal"


@pytest.mark.parametrize("ending", ["paused", "answered"])
def test_the_framework_may_say_how_a_turn_ends(ending):
    turn = opened(engine())
    assert not turn.state.can_finish
    with pytest.raises(RuntimeError, match="out of order"):
        turn.finish()
    assert turn.finish(ending=ending).final_action == ending


def test_a_blocked_reply_is_not_reported_as_answered():
    turn = opened(engine(output_orbitals=[orbital(lambda ctx: Verdict.block())]))
    turn.output("Hi", ())
    assert (turn.state.is_settled, turn.finish(ending="answered").final_action) == (True, "blocked")


def test_an_observer_does_not_enforce():
    made = engine(input_orbitals=[orbital(print, observe=True)], call_orbitals=[ASK])
    assert [made.enforces(side) for side in ("input", "output", "call")] == [False, False, True]


def test_taint_comes_from_the_caller_or_from_the_history():
    made = engine(["notices", "tide"], untrusted=["notices"], read_only=["tide"])
    assert opened(made).call(PAY, ()).kind == "run"
    for turn in (opened(made, tainted=True), opened(made, READ)):
        assert turn.state.is_tainted
        assert [turn.call(call, ()).kind for call in (PAY, ToolCall("tide"))] == ["ask", "run"]


def test_a_described_tools_own_flags_count():
    notices, turn = Tool("notices", untrusted=True), opened(engine())
    turn.call(NOTICES, (), tool=notices)
    assert turn.call(PAY, ()).kind == "ask"
    turn = opened(engine())
    turn.result(CallResult("notices"), (), tool=notices)
    assert turn.state.is_tainted


def test_marks_apply_to_the_atoms_own_tools():
    tools = engine(tools=[Tool("a"), Tool("b")], untrusted=["a"], read_only=["b"]).tools
    assert [(one.untrusted, one.side_effects) for one in tools] == [(True, True), (False, False)]


def test_names_are_checked_unless_the_connector_finds_more_tools():
    with pytest.raises(TercelConfigError, match='untrusted names "mail"'):
        engine(["notices"], untrusted=["mail"])
    assert engine(finds_more=True, untrusted=["mail"]).atom.untrusted == ("mail",)
    with pytest.raises(TercelConfigError, match='both have a tool named "a"'):
        engine(["a"], finds_more=True, tools=[Tool("a")])


@pytest.mark.parametrize(
    ("orbitals", "expected"),
    [
        ({}, False),
        ({"call_orbitals": [guards.ask(), guards.CallBudgetOrbital(per_turn=1)]}, False),
        ({"call_orbitals": [guards.CallBudgetOrbital(per_conversation=1)]}, True),
        ({"input_orbitals": [guards.TurnLimitOrbital(max_turns=1)]}, True),
        ({"output_orbitals": [orbital(lambda ctx: Verdict.allow())]}, True),
    ],
)
def test_only_orbitals_that_may_count_need_the_whole_history(orbitals, expected):
    assert Agent(model=ScriptedBackend([]), **orbitals).engine.needs_whole_history is expected


def test_no_other_file_changes_a_turns_state():
    fields = vars(guards.TurnState("a", "b"))
    found = []
    for path in Path(guards.__file__).parent.parent.rglob("*.py"):
        text = "" if path.name == "_state.py" else path.read_text(encoding="utf-8")
        for name, writes in re.findall(r"\b(?:turn|state)\.(\w+)( [|+]?= )?", text):
            if name in fields and (writes or name.startswith("_")):
                found.append((path.name, name))
    assert found == []
