"""A model that always makes the call, and the wordings under which it must not be made."""

import pytest

from tercel import Agent, Message, Router, TercelConfigError
from tests.routing.doubles import TOOLS, Fixed, calls, cancel_order, get_weather

pytestmark = pytest.mark.model

A12, B13 = '[cancel_order(order_id="A-12")]', '[cancel_order(order_id="B-13")]'
FRONT, BACK = '[lock_door(door="front")]', '[lock_door(door="back")]'


def decide(request, reply, tools=TOOLS, **options):
    return Router(Fixed(reply), **options).decide(request, tools, answer=False)


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        ("Hi, is the front door locked?", FRONT),
        ("I'm out. Did you lock the front door?", FRONT),
        ("Hi, did I cancel order A-12?", A12),
        ("Don't cancel order A-12 and order B-13", B13),
        ("Don't cancel order A-12, order B-13 or order C-14", B13),
        ("Don't lock the front door and back door", BACK),
        ("Do not, ever, cancel order A-12", A12),
        ("Please, do NOT, under any circumstances, cancel order A-12", A12),
        ("Whatever you do don't cancel order A-12", A12),
        ("- Don't cancel order A-12", A12),
        ("Cancel order A-12. Actually, never mind. Thanks!", A12),
    ],
)
def test_a_question_a_negation_or_a_withdrawal_gets_no_call(text, reply):
    assert decide(text, reply).calls == ()


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        ("Don't cancel order A-12, cancel order B-13", B13),
        ("Don't cancel order A-12 but order B-13", B13),
        ("Don't cancel order A-12, just lock the front door", FRONT),
        ("Don't cancel order A-12. Lock the back door.", BACK),
        ("Hi, lock the front door, thanks", FRONT),
    ],
)
def test_a_negation_ends_where_a_new_command_begins(text, reply):
    assert decide(text, reply).kind == "calls"


@pytest.mark.parametrize("reply", ["wait, cancel the order?", "Cancel order? Hang on"])
def test_a_held_call_is_not_released_by_a_reply_that_only_mentions_it(reply):
    asked = Agent(TOOLS, model=Fixed(A12), min_confidence=1).run("Sort out my order A-12")
    result = Agent(TOOLS, model=Fixed(A12), min_confidence=0).run(reply, history=asked.messages)

    assert (asked.status, result.calls) == ("clarify", [])


@pytest.mark.parametrize("place", [2, 3])
def test_instructions_do_not_come_between_a_question_and_its_yes(place):
    asked = Agent(TOOLS, model=Fixed(A12), min_confidence=1).run("Cancel order A-12")
    conversation = [*asked.messages, Message("user", "yes")]
    conversation.insert(place, Message("system", "Be brief."))

    assert decide(conversation, A12, min_confidence=1).kind == "calls"


def test_a_call_written_twice_in_a_later_step_runs_once():
    model = Fixed(A12, f"[{B13[1:-1]}, {B13[1:-1]}]")

    result = Agent([cancel_order], model=model, max_steps=3).run("Cancel order A-12 and order B-13")

    assert [call.arguments["order_id"] for call in result.calls] == ["A-12", "B-13"]


def test_a_part_in_lower_case_still_gets_its_step():
    model = Fixed('[get_weather(city="paris")]', '[get_weather(city="rome")]')

    result = Agent([get_weather], model=model, max_steps=3).run("get the weather in paris and rome")

    assert calls(result) == [("get_weather", {"city": "paris"}), ("get_weather", {"city": "rome"})]


def test_a_clients_failed_result_goes_back_to_the_model():
    done = Agent(TOOLS, model=Fixed(A12)).run("Cancel order A-12")
    failed = [*done.messages[:-1], Message("tool", " Error: busy")]

    assert decide(done.messages, A12, [cancel_order]).usage.model_calls == 0
    assert decide(failed, A12, [cancel_order]).usage.model_calls == 1


def test_a_recording_is_refused_as_a_fallback(tmp_path):
    (path := tmp_path / "run.jsonl").touch()

    with pytest.raises(TercelConfigError, match="cannot be a fallback"):
        Router(Fixed(), fallback=f"replay:{path}")


def test_a_reply_to_a_question_does_not_set_off_another_tool():
    def read_note(title: str) -> str:
        """Show the text of a note."""

    def write_note(text: str) -> str:
        """Create a note with a text in it."""

    tools = [read_note, write_note]
    asked = Agent(tools, model=Fixed('[read_note(title="Todo")]')).run("Read me a note")
    history = [*asked.messages, Message("user", "yes")]

    assert asked.status == "clarify"
    assert decide(history, '[write_note(text="yes")]', tools, min_confidence=0).calls == ()
