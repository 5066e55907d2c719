"""What the request settles is written without the model; everything else is left to it."""

from dataclasses import replace

import pytest

from tercel import Router
from tercel.routing._syntax import write_calls
from tests.routing.doubles import TOOLS, Wishful, Words, cancel_order, get_weather, set_timer


class Eager(Wishful):
    @property
    def profile(self):
        return replace(super().profile, abstains=False)


def send_note(message: str):
    """Send a note."""


def convert_file(path: str):
    """Convert a file."""


def route(request, wish, tools, **options):
    backend = Eager(wish, **options)
    router = Router(backend, encoder=Words(), min_confidence=0)
    decision = router.decide(request, tools, choice="required")
    return decision, backend.starts


@pytest.mark.parametrize(
    ("request_", "wish", "tool"),
    [
        ("Cancel order AB-77120", '[cancel_order(order_id="AB-77120")]', cancel_order),
        ('Send a note "Back by six"', '[send_note(message="Back by six")]', send_note),
        ("Timer: 125 minutes", "[set_timer(minutes=125)]", set_timer),
    ],
)
def test_a_copied_value_and_the_end_of_the_call_take_one_step(request_, wish, tool):
    decision, starts = route(request_, wish, [tool])

    assert (write_calls(decision.calls, "python"), len(starts)) == (wish, 1)


def test_drafts_are_written_in_the_json_form_too():
    wish = '[{"name": "cancel_order", "arguments": {"order_id": "AB-77120"}}]'

    decision, starts = route("Cancel order AB-77120", wish, TOOLS, form="json")

    assert (decision.replies, len(starts)) == ((wish,), 1)


def test_a_tool_that_is_far_ahead_is_named_without_the_model():
    _, starts = route("Get the weather in Oslo", '[get_weather(city="Oslo")]', TOOLS)

    assert starts[0] == '[get_weather(city="'


def test_a_model_that_can_decline_always_has_the_first_token():
    backend = Wishful("[]")

    decision = Router(backend, encoder=Words()).decide("Weather in Oslo", TOOLS, answer=False)

    assert (decision.kind, backend.starts) == ("answer", [""])


@pytest.mark.parametrize(
    ("request_", "wish", "tool"),
    [
        ("Timer for 1 hour", "[set_timer(minutes=60)]", set_timer),
        ("Timer for 10 minutes called eggs", '[set_timer(minutes=10, label="eggs")]', set_timer),
        (
            "Weather in Rome in fahrenheit",
            '[get_weather(city="Rome", unit="fahrenheit")]',
            get_weather,
        ),
        (
            "Cancel order AB-1 and AB-2",
            '[cancel_order(order_id="AB-1"), cancel_order(order_id="AB-2")]',
            cancel_order,
        ),
        ("Convert file notes.txt to notes.pdf", '[convert_file(path="notes.pdf")]', convert_file),
    ],
)
def test_what_is_open_is_left_to_the_model(request_, wish, tool):
    decision, _ = route(request_, wish, [tool])

    assert decision.replies == (wish,)


def test_a_list_that_outgrows_the_request_is_brought_to_an_end():
    def add_items(items: list[str]):
        """Add items."""

    endless = '[add_items(items=["milk", ' + '"milk", ' * 200
    endings = {
        endless[: endless.rindex('"', 0, end) + 1] + "])]": 0.001 for end in range(200, 900, 8)
    }

    decision, starts = route("Add items: milk", {endless: 1} | endings, [add_items])

    assert decision.calls[0].arguments == {"items": ["milk"]}
    assert len(starts) < 100
