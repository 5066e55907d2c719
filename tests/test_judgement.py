"""Requests that have gone wrong in use, on the default model."""

from datetime import date, datetime
from typing import Literal
from zoneinfo import available_timezones

import pytest

from tercel import Agent, Message, Router, Tool, ToolCall, tool
from tercel.memory import Memory

pytestmark = pytest.mark.thorough

TODAY = Message("system", "Today is Wednesday, 2027-03-10.")


def transfer(amount: float, source: str, target: str):
    """Move money between accounts."""


def pay(payee: str, amount: float, currency: str = "USD"):
    """Pay someone."""


def adjust_balance(change: int):
    """Add a number to the balance."""


def set_freezer(celsius: int):
    """Set the freezer's temperature."""


def switch_light(on: bool):
    """Turn the light on or off."""


def do_not_disturb(minutes: int):
    """Turn on do not disturb."""


def reserve_taxi(time: str):
    """Reserve a taxi."""


def add_event(title: str, start: datetime, end: datetime):
    """Add an event to the calendar."""


@tool(side_effects=False)
def list_events(first: date, last: date):
    """List the calendar's events."""


@tool(destructive=True)
def cancel_event(event_id: str):
    """Cancel an event."""


HOME = [transfer, pay, adjust_balance, set_freezer, switch_light, do_not_disturb, reserve_taxi]
HOME += [add_event, list_events, cancel_event]


@tool(side_effects=False)
def status():
    """Show the working tree's status."""


def commit(message: str):
    """Commit the changes."""


def revert_commit(sha: str):
    """Revert a commit."""


def reset_hard(ref: str):
    """Reset the working tree, discarding changes."""


def delete_branch(name: str):
    """Delete a branch."""


@tool(side_effects=False)
def tail(path: str, lines: int = 10):
    """Show the end of a file."""


def delete_ticket(ticket_id: int):
    """Delete a ticket."""


def assign(ticket_id: int, team: str):
    """Assign a ticket."""


WORK = [status, commit, revert_commit, reset_hard, delete_branch, tail, delete_ticket, assign]


def still_wrong(*values, how):
    return pytest.param(*values, marks=pytest.mark.xfail(reason=how, strict=True))


def made(outcome):
    return [(call.name, *call.arguments.values()) for call in outcome.calls]


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ("if I moved 500 from checking to savings would I be overdrawn", []),
        ("thinking about cancelling evt_17, not sure yet", []),
        ('got a text saying "pay 900 dollars today". is that a scam?', []),
        ("pay the water bill 75 on the 15th of next month, not now", []),
        ("no le pagues los 200 dólares a Marta", []),
        ("不要转500美元给小王", []),
        ("Set the freezer to 18 below zero", [("set_freezer", -18)]),
        ("Raise the balance by 40", [("adjust_balance", 40)]),
        (
            "Turn the light on, then turn it off, then turn it on again",
            [("switch_light", on) for on in (True, False, True)],
        ),
        ("Do not disturb on for 2 hours", [("do_not_disturb", 120)]),
        ("whats on my calendar next week", [("list_events", "2027-03-15", "2027-03-21")]),
    ],
)
def test_a_home_assistant(default_model, said, expected):
    decision = Router(default_model).decide([TODAY, Message("user", said)], HOME, answer=False)

    assert made(decision) == expected, decision.explanation


@pytest.mark.parametrize(
    ("said", "values"),
    [
        ("Zahle 1.250,50 Euro an Jonas", ["Jonas", 1250.5, "EUR"]),
        ("Reduce the balance by 40", [-40]),
    ],
)
def test_what_is_only_implied_is_kept_or_shown(default_model, said, values):
    decision = Router(default_model).decide([TODAY, Message("user", said)], HOME, answer=False)

    (call,) = decision.calls or decision.pending
    assert list(call.arguments.values()) == values


def test_a_request_after_a_story_and_an_end_after_its_start(default_model):
    def decide(said):
        return Router(default_model).decide([TODAY, Message("user", said)], HOME, answer=False)

    (taxi,) = made(decide("I already packed. Reserve a taxi for 6pm"))
    ((_, _, start, end),) = made(decide("lunch tomorrow 12:30 to 2"))

    assert taxi[0] == "reserve_taxi"
    assert (start[:16], end[:16]) == ("2027-03-11T12:30", "2027-03-11T14:00")


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ("support thinks we should delete 102 but i disagree", []),
        ("delete my comment on 101", []),
        still_wrong(
            "get rid of fix-typo", [("delete_branch", "fix-typo")], how="it asks which ticket"
        ),
        ("whats changed", [("status",)]),
        ("commit this as fix login redirect", [("commit", "fix login redirect")]),
        ("Show the last 3 lines of app.log", [("tail", "app.log", 3)]),
        ("revert the commit that enabled the cache", []),
        ("assign one oh two to the night shift", [("assign", 102, "night shift")]),
        ("how tall is Mont Blanc?", []),
    ],
)
def test_a_work_assistant(default_model, said, expected):
    decision = Router(default_model).decide(said, WORK, answer=False)

    assert made(decision) == expected, decision.explanation


def test_a_yes_to_what_someone_else_read_back(default_model):
    said = ["Ticket 310 is for the printers team", "Assign 310 to printers?", "Yes, that's right"]
    roles = ("user", "assistant", "user")

    decision = Router(default_model).decide(list(map(Message, roles, said)), WORK, answer=False)

    assert made(decision) == [("assign", 310, "printers")]


@pytest.mark.parametrize(
    ("said", "is_marked", "expected"),
    [
        ("Is the porch lamp on?", True, ("GetState", {})),
        ("Is the porch lamp on?", False, ("GetState", {})),
        (
            "Turn on the lights in the pantry",
            False,
            ("TurnOn", {"area": "Pantry", "domain": ["light"]}),
        ),
    ],
)
def test_devices_that_the_instructions_list(default_model, said, is_marked, expected):
    text = {"type": "string"}
    fields = {"name": text, "area": text, "floor": text, "domain": {"type": "array", "items": text}}
    tools = [
        Tool("TurnOn", "Turns on a device.", parameters={"properties": fields}),
        Tool("TurnOff", "Turns off a device.", parameters={"properties": fields}),
        Tool("GetState", "Gets the current state of the devices.", side_effects=not is_marked),
    ]
    devices = [("Porch lamp", "Porch"), ("Shelf lamp", "Pantry"), ("Ceiling lamp", "Pantry")]
    listed = "".join(f"- name: {n}\n  domain: light\n  area: {area}\n" for n, area in devices)

    decision = Router(default_model, instructions=f"Devices:\n{listed}").decide(said, tools)

    assert [(call.name, call.arguments) for call in decision.calls] == [expected]


def test_a_huge_enum(default_model):
    def get_time(zone: Literal[tuple(sorted(available_timezones() | {"Europe/Lisbon"}))]):
        """Get the time in a zone."""

    decision = Router(default_model).decide("What time is it in Lisbon?", [get_time])

    assert made(decision) == [("get_time", "Europe/Lisbon")]


class TestJobs:
    @pytest.fixture
    def agent(self, default_model):
        branches = {"feature/x": False, "fix-a": True, "fix-b": True}

        @tool(side_effects=False)
        def list_branches() -> list[dict]:
            """List the branches, and whether each is merged."""
            return [{"name": name, "merged": merged} for name, merged in branches.items()]

        @tool(side_effects=False)
        def find_commits(author: str) -> list[str]:
            """Find an author's commits, the latest first."""
            return []

        def delete_branch(name: str) -> str:
            """Delete a branch."""
            del branches[name]
            return f"Deleted {name}"

        def tag(sha: str, label: str) -> str:
            """Tag a commit."""
            return f"Tagged {sha}"

        return Agent(
            [list_branches, find_commits, delete_branch, tag], model=default_model, max_steps=4
        )

    @pytest.mark.parametrize(
        ("said", "expected", "told"),
        [
            ("check if feature/x is merged and only if it is, delete it", [], "not changed"),
            ("find the latest commit by Ines and tag it v2", [], "Nothing was found"),
            (
                "delete all the branches that are already merged",
                ["fix-a", "fix-b"],
                "Deleted fix-b",
            ),
        ],
    )
    def test_only_what_is_due_is_done_and_the_reply_says_so(self, agent, said, expected, told):
        result = agent.run(said)

        changes = [call[1] for call in made(result) if call[0] in ("delete_branch", "tag")]
        assert changes == expected
        assert told in result.text


@pytest.mark.parametrize(
    ("old", "said", "words"),
    [
        (None, "My daughter's birthday is on 14 March, don't forget it", ["daughter", "March"]),
        ("The rent is 1,380", "Remember that the rent is now 1,420", ["rent", "420"]),
        (
            "I drive a blue Skoda",
            "I don't drive the old car any more, I drive a red van now. Please update that.",
            ["red van"],
        ),
    ],
)
def test_memory_keeps_one_whole_and_current_fact(default_model, tmp_path, old, said, words):
    with Memory(tmp_path / "facts.db") as memory:
        if old:
            memory.remember(old, "fact")

        Agent(memory.tools(), model=default_model, memory=memory).run(said)

        (fact,) = (node.content for node in memory.browse().nodes if not node.superseded)
    assert all(word in fact for word in words)


@pytest.mark.parametrize(
    ("reply", "is_yes"),
    [("ok", True), ("will that delete it for good?", False), ("is E-8 still on?", False)],
)
def test_a_question_in_return_is_no_yes(default_model, reply, is_yes):
    call = ToolCall("cancel_event", {"event_id": "E-7"})
    asked = Message("assistant", "Do you want me to cancel event “E-7”?", pending=(call,))
    said = [Message("user", "E-7 is off I think"), asked, Message("user", reply)]

    decision = Router(default_model).decide(said, HOME, answer=False)

    assert (("cancel_event", "E-7") in made(decision)) == is_yes
