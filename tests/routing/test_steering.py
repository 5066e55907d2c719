"""Which tool is next, and whether one is, where the model alone would choose badly."""

from typing import Literal

import pytest

from tercel import Router, tool
from tests.routing.doubles import TOOLS, Fixed, Wishful, calls, get_weather, set_timer

pytestmark = pytest.mark.model


def decide(request, model, tools):
    return Router(model, min_confidence=0).decide(request, tools, answer=False)


def find_nearby_cafe(town: str) -> str:
    """Find a quiet place nearby that is open late and has seats."""


def find_nearby_bar(town: str) -> str:
    """Find a quiet place nearby that is open late and has seats."""


def run(command: str) -> str:
    """Execute a shell command."""


def add_voucher(code: str, percent_off: int) -> str:
    """Make a voucher."""


def view_basket() -> str:
    """Show the basket."""


def final_speed(speed0: float, seconds: int) -> float:
    """Work out the final speed of a falling object."""


def test_the_word_that_sets_twin_tools_apart_outweighs_the_models_habit():
    wishes = {'[find_nearby_cafe(town="Hull")]': 50, '[find_nearby_bar(town="Hull")]': 1}
    text = "Find a quiet bar nearby that is open late in Hull"

    decision = decide(text, Wishful(wishes), [find_nearby_cafe, find_nearby_bar])

    assert calls(decision) == [("find_nearby_bar", {"town": "Hull"})]


def test_calls_follow_the_order_of_the_request():
    timer, weather = "set_timer(minutes=10)", 'get_weather(city="Oslo")'
    model = Wishful({f"[{weather}, {timer}]": 2, f"[{timer}, {weather}]": 1})
    text = "Start a countdown timer for 10 minutes and get the weather in Oslo"

    decision = decide(text, model, [set_timer, get_weather])

    assert [call.name for call in decision.calls] == ["set_timer", "get_weather"]


def test_a_parameters_name_or_a_unit_is_no_value_that_wants_another_call():
    once = "final_speed(speed0=3, seconds=4)"
    model = Wishful({f"[{once}]": 1, f"[{once}, final_speed(speed0=4, seconds=3)]": 3})
    text = "Work out the final speed, if speed0 is 3 m/s and it falls for 4 seconds"

    assert decide(text, model, [final_speed]).replies == (f"[{once}]",)


def test_a_shell_is_near_the_jobs_that_shells_do_and_no_others():
    model = Fixed('[run(command="df -h")]', '[run(command="order pizza")]')

    assert decide("How much disk space is left?", model, [run, *TOOLS]).kind == "calls"
    assert decide("Order a pizza for tonight", model, [run]).calls == ()


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        (
            "Delete voucher SPRING, the 15 percent one",
            '[add_voucher(code="SPRING", percent_off=15)]',
        ),
        ("Empty my basket", "[view_basket()]"),
    ],
)
def test_a_request_to_undo_gets_no_call_to_a_tool_that_cannot(text, reply):
    assert decide(text, Fixed(reply), [add_voucher, view_basket]).calls == ()


def test_a_value_that_the_request_overrules_does_not_lower_the_confidence():
    sure = Wishful("[set_timer(minutes=120)]")
    unsure = Wishful({f"[set_timer(minutes={n})]": 1 + (n == 2) for n in range(2, 9)})

    one, other = (decide("Set a timer for 2 hours", model, TOOLS) for model in (sure, unsure))

    assert calls(one) == calls(other)
    assert one.confidence == pytest.approx(other.confidence)


@pytest.mark.parametrize(
    ("text", "is_noted"),
    [
        ("Jot down that the weather in Oslo is cold", True),
        ("Please, jot down: the weather in Oslo is cold", True),
        ("Jot downloads aside, get the weather in Oslo", False),
    ],
)
def test_an_example_that_is_an_opening_claims_any_topic(text, is_noted):
    @tool(examples=["Jot down ..."])
    def store(fact: str) -> str:
        """Store a fact."""

    decision = decide(text, Fixed("[]"), [get_weather, store])

    nearness = decision.explanation.shortlist
    assert (nearness["store"] > nearness["get_weather"] + 0.05) is is_noted


def test_a_word_for_undoing_may_only_describe_a_thing():
    def find_rooms(day: str) -> str:
        """Find rooms that are free."""

    assert decide("Empty rooms on Friday", Fixed('[find_rooms(day="Friday")]'), [find_rooms]).calls


def test_a_list_that_the_model_opens_without_a_quote_is_not_left_empty():
    def find_hotel(town: str, extras: list[Literal["pool", "sauna"]]) -> str:
        """Find a hotel."""

    weights = {'[Literal["pool"]]': 9, '["pool"]': 1}
    wishes = {f'[find_hotel(town="Hull", extras={x})]': weight for x, weight in weights.items()}

    decision = decide("Find a hotel in Hull with a pool", Wishful(wishes), [find_hotel])

    assert calls(decision) == [("find_hotel", {"town": "Hull", "extras": ["pool"]})]


def test_a_name_that_a_code_stands_for_is_not_left_over():
    def exchange_rate(currency: str) -> float:
        """Get the exchange rate of a currency."""

    model = Wishful('[exchange_rate(currency="JPY")]')

    decision = decide("Get the exchange rate of the Japanese Yen", model, [exchange_rate])

    assert decision.explanation.signals["spare_values"] == 0
