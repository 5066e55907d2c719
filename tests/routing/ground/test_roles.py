"""Values that the request gives, and the model gave to the wrong parameters."""

import pytest

from tests.routing.tracing import WHOLE, ground


@pytest.mark.parametrize(
    ("text", "written", "kept"),
    [
        (
            "A book with Ada Marsh, translated by Lin Okoro",
            {"translated_by": "Ada Marsh", "character": "Lin Okoro"},
            {"translated_by": "Lin Okoro", "character": "Ada Marsh"},
        ),
        ("A height of 4 and a width of 9", {"width": 4, "height": 9}, {"width": 9, "height": 4}),
        ("height: 4, width: 9", {"width": 4, "height": 9}, {"width": 9, "height": 4}),
    ],
)
def test_values_that_the_request_labels_as_each_others_are_swapped(text, written, kept):
    assert ground(text, written) == kept


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("A height of 4 and a width of 9", {"width": 9, "height": 4}),
        ("Text Mom I'm running late", {"contact": "Mom", "text": "I'm running late"}),
        ("Set the role of Alice to admin", {"user": "Alice", "role": "admin"}),
        ("Set the price of 3 apples to 5", {"quantity": 3, "price": 5}),
        ("A width and height of 3 and 4", {"width": 3, "height": 4}),
        ("Play the song by Adele called Hello", {"song": "Hello", "artist": "Adele"}),
        ("4 by 9", {"width": 9, "height": 4}),
        ("2 adults 3 children", {"adults": 2, "children": 3}),
        ("The width, 4 being the height, is 9", {"width": 9, "height": 4}),
        ("From the city of Oslo to Rome", {"to_city": "Rome", "city": "Oslo"}),
        ("Go to the city of Rome from Oslo", {"to_city": "Rome", "from_city": "Oslo"}),
    ],
)
def test_other_values_stay_where_the_model_put_them(text, written):
    assert ground(text, written) == written


def test_a_value_is_not_moved_to_a_parameter_with_other_rules():
    written = {"width": 4, "height": 9}

    assert ground("A height of 4, a width of 9", written, width=WHOLE | {"maximum": 5}) == written
