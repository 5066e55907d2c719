from dataclasses import dataclass
from datetime import date, datetime
from itertools import permutations

import pytest

from tercel import ToolCall
from tercel.evals import CaseError, as_cases


@dataclass
class Seat:
    row: int
    side: str = "window"


def book(
    name: str,
    guests: int = 1,
    price: float | None = None,
    day: date | None = None,
    at: datetime | None = None,
    route: list[str] | None = None,
    extras: set[str] | None = None,
    seat: Seat | None = None,
    data: dict | None = None,
) -> str:
    """Book a trip."""


def cancel() -> str:
    """Cancel it."""


def case_for(*expected):
    calls = [{"name": "book", "arguments": {"name": "Ada", **one}} for one in expected]
    return as_cases([{"query": "Book it", "calls": calls}], [book, cancel])[0]


def made(**arguments):
    return ToolCall("book", {"name": "Ada", **arguments})


@pytest.mark.parametrize(
    ("expected", "given"),
    [
        ({}, {"name": " ADA. "}),
        ({"name": "Zoë"}, {"name": "zoe\u0308"}),
        ({"name": "你好"}, {"name": "你好。"}),
        ({}, {"guests": 1}),
        ({"guests": 1}, {}),
        ({}, {"price": None}),
        ({"price": 12}, {"price": 12.0}),
        ({"guests": "3"}, {"guests": 3}),
        ({"day": date(2027, 3, 9)}, {"day": "2027-03-09"}),
        ({"at": "2027-03-09 15:00"}, {"at": "2027-03-09T15:00:00"}),
        ({"route": ["Oslo", "Rome"]}, {"route": ["oslo", "ROME"]}),
        ({"extras": ["wifi", "meal"]}, {"extras": ["Meal", "wifi"]}),
        ({"seat": {"row": 4}}, {"seat": {"row": 4, "side": "window"}}),
        ({"name": {"$any": ["Ada", "Ada King"]}}, {"name": "ada king"}),
        ({"guests": {"$any": [2], "$optional": True}}, {}),
        ({"route": [{"$any": ["NYC", "New York"]}]}, {"route": ["New York"]}),
        (
            {"seat": {"row": 4, "side": {"$any": ["aisle"], "$optional": True}}},
            {"seat": {"row": 4}},
        ),
        ({"data": {"$gt": 3}}, {"data": {"$gt": 3}}),
    ],
)
def test_a_call_that_means_the_same_is_right(expected, given):
    assert case_for(expected).fault([made(**given)]) is None


@pytest.mark.parametrize(
    ("expected", "given", "reason"),
    [
        ({}, {"name": "Ada King"}, 'name is "Ada King", and should be "Ada"'),
        ({}, {"guests": 2}, "guests is 2, and should be left out"),
        ({"guests": 2}, {}, "guests is left out, and should be 2"),
        ({"name": "."}, {"name": ".."}, "name is"),
        ({"name": {"$any": ["aB3"], "$exact": True}}, {"name": "ab3"}, "name is"),
        ({"name": {"$any": ["cd .."], "$exact": True}}, {"name": "cd"}, "name is"),
        ({"at": "2027-03-09 15:00"}, {"at": "2027-03-09T15:00:00Z"}, "at is"),
        ({"route": ["Oslo", "Rome"]}, {"route": ["Rome", "Oslo"]}, "route is"),
        ({"data": {"on": True}}, {"data": {"on": 1}}, "data is"),
        ({"guests": {"$any": [2], "$optional": True}}, {"guests": 3}, "be 2 or left out"),
    ],
)
def test_a_wrong_argument_is_named(expected, given, reason):
    case, calls = case_for(expected), [made(**given)]
    verdict, why = case.verdict(calls), case.fault(calls)

    assert verdict == "wrong_call"
    assert reason in why


def test_calls_may_come_in_any_order_even_when_labels_overlap():
    case = case_for({"guests": {"$any": [2, 3, 4]}}, {"guests": {"$any": [2, 3]}}, {"guests": 2})

    for order in permutations([2, 3, 4]):
        assert case.is_right(made(guests=guests) for guests in order)
    assert not case.is_right(made(guests=guests) for guests in (2, 4, 4))


@pytest.mark.parametrize(
    "calls", [[ToolCall("cancel")], [made(), made()], [made(), ToolCall("cancel")]]
)
def test_another_tool_or_a_call_too_many_is_a_wrong_call(calls):
    verdict, why = case_for({}).verdict(calls), case_for({}).fault(calls) or ""

    assert verdict == "wrong_call"
    assert why.endswith("in place of book")


def test_no_call_is_a_refusal_only_where_one_is_needed():
    assert case_for({}).verdict([]) == "refusal"
    assert case_for().verdict([]) == "right"
    assert case_for().verdict([made()]) == "wrong_call"


@pytest.mark.parametrize(
    ("expected", "cause"),
    [
        ({"guest": 2}, '"guest"'),
        ({"guests": "many"}, "integer"),
        ({"guests": {"$any": [2, "many"]}}, "integer"),
        ({"name": {"$any": ["Ada"], "$optional": True}}, "required"),
        ({"guests": {"$any": []}}, "one or more values"),
        ({"guests": {"$any": 2}}, "one or more values"),
        ({"guests": {"$any": [2], "optional": True}}, "one or more values"),
        ({"route": [{"$any": ["a"], "$exact": True}]}, "whole argument"),
        ({"route": [{"$any": ["a", "b"]}] * 11}, "more than 1000"),
    ],
)
def test_a_label_that_no_call_could_meet_is_refused(expected, cause):
    with pytest.raises(CaseError, match=cause):
        case_for(expected)
