"""The main job, end to end. It takes the default model: smaller ones choose tools badly."""

from pathlib import Path

import pytest
from pydantic import BaseModel

from tercel import Agent, Router, TextDelta, tool

pytestmark = pytest.mark.usefixtures("default_model")

CONTACTS = {"Ines": "ines.m@example.org"}


@tool(side_effects=False)
def add(a: int, b: int) -> int:
    """Add two whole numbers."""
    return a + b


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return "hail, -7 degrees"


def find_contact(name: str) -> str:
    """Look up a person's email address."""
    return CONTACTS[name]


def send_email(address: str, message: str) -> str:
    """Send an email.

    Args:
        address: The recipient's email address.
    """
    return "sent"


def read_file(path: Path) -> str:
    """Read a file."""
    return path.name


TOOLS = [add, get_weather, find_contact, send_email, read_file]


def made(result):
    return [(call.name, call.arguments) for call in result.calls]


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ("What is 19 plus 23?", [("add", {"a": 19, "b": 23})]),
        ("Read the file /srv/notes.txt", [("read_file", {"path": "/srv/notes.txt"})]),
        (
            "Weather in Łódź and in Lima?",
            [("get_weather", {"city": "Łódź"}), ("get_weather", {"city": "Lima"})],
        ),
    ],
)
def test_requests_become_calls(request_, expected):
    result = Agent(TOOLS).run(request_)

    assert (result.status, made(result)) == ("tool", expected)


@pytest.mark.thorough
def test_a_follow_up_and_an_answer_to_a_question_go_on_from_the_history():
    agent = Agent(TOOLS)

    asked = agent.run("Get the weather")
    told = agent.run("Bergen", history=asked.messages)
    again = agent.run("and in Oslo?", history=told.messages)

    assert (asked.status, asked.calls) == ("clarify", [])
    assert made(told) == [("get_weather", {"city": "Bergen"})]
    assert made(again) == [("get_weather", {"city": "Oslo"})]


@pytest.mark.thorough
def test_one_result_feeds_the_next_call():
    result = Agent(TOOLS, max_steps=2).run('Send Ines an email saying "The keys are here"')

    assert made(result) == [
        ("find_contact", {"name": "Ines"}),
        ("send_email", {"address": CONTACTS["Ines"], "message": "The keys are here"}),
    ]


@pytest.mark.thorough
def test_a_result_is_an_argument_beside_a_value_from_the_request():
    result = Agent(TOOLS, max_steps=2).run("What is 19 plus 23? Then add 5 to that.")

    assert [call.result for call in result.calls] == [42, 47]


@pytest.mark.thorough
def test_a_result_becomes_a_streamed_answer():
    *events, last = Agent(TOOLS, max_steps=3).stream("What's the weather in Riga?")

    assert (last.result.status, made(last.result)) == ("final", [("get_weather", {"city": "Riga"})])
    assert "hail" in last.result.text.lower()
    assert "".join(e.text for e in events if isinstance(e, TextDelta)) == last.result.text


def test_a_request_that_no_tool_fits_gets_a_plain_answer():
    result = Agent(TOOLS).run("Who wrote Hamlet?")

    assert (result.status, result.calls) == ("final", [])
    assert "Shakespeare" in result.text


def test_typed_data_is_extracted():
    class Guest(BaseModel):
        name: str
        nights: int

    assert Router().extract("Ada is staying for 3 nights.", Guest) == Guest(name="Ada", nights=3)
