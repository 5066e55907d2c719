"""Choices, whether an enum lists them or only a description does."""

import pytest

from tests.routing.tracing import TEXT, WHOLE, ground

LEGENDS = [
    "1 for a wash, 2 for a polish, 3 for a deep wash",
    "For example, '1' represents a wash, '2' corresponds to a polish, and '3' to a deep wash.",
    "1: wash; 2: polish; 3: deep wash",
    "Service (1 = wash, 2 = polish, 3 = deep wash)",
]


@pytest.mark.parametrize("legend", LEGENDS)
@pytest.mark.parametrize(
    ("text", "written", "kept"),
    [
        ("Book a polish", 2, 2),
        ("Book a polish", 1, 2),
        ("Book a wash", 3, 1),
        ("Book a deep wash", 1, 3),
        ("Book a wash and a polish", 2, 2),
        ("Book service 1, the polish", 1, 1),
    ],
)
def test_a_code_is_the_one_that_the_description_gives_to_what_is_named(legend, text, written, kept):
    schema = WHOLE | {"description": legend}

    assert ground(text, {"service_id": written}, service_id=schema) == {"service_id": kept}


@pytest.mark.parametrize("text", ["Book something", "Anything, but not a polish"])
def test_a_code_for_which_nothing_is_named_is_asked_for(text):
    schema = WHOLE | {"description": LEGENDS[0]}

    assert ground(text, {"service_id": 2}, service_id=schema) == {}


def test_a_range_in_a_description_is_no_legend():
    schema = WHOLE | {"description": "From 1 to 5, or 10 to 50 for a group"}

    assert ground("Make it for a group", {"size": 7}, size=schema) == {}


@pytest.mark.parametrize(
    ("description", "written", "kept"),
    [
        ("Options are 'lunch', 'dinner' or 'snack'.", "late snack", "snack"),
        ('One of "Lunch" or "Snack"', "snack", "Snack"),
        ("For example 'lunch' or 'snack'.", "late snack", "late snack"),
        ("Options are 'late' and 'snack'.", "late snack", "late snack"),
    ],
)
def test_a_text_takes_the_form_of_the_option_that_it_holds(description, written, kept):
    schema = TEXT | {"description": description}

    assert ground("Log a late snack", {"meal": written}, meal=schema) == {"meal": kept}


def test_a_denial_is_not_cut_down_to_the_option_that_it_denies():
    schema = TEXT | {"description": "Either 'smoking' or 'any'"}

    assert ground("A non-smoking room", {"kind": "non-smoking"}, kind=schema) == {
        "kind": "non-smoking"
    }


def test_a_choice_named_in_one_phrase_beats_one_pieced_together():
    schema = {"enum": ["red wine", "white wine"]}
    text = "Put white wine in the red basket"

    assert ground(text, {"drink": "red wine"}, drink=schema) == {"drink": "white wine"}


@pytest.mark.parametrize(
    ("text", "written", "kept"),
    [
        ("Switch the heater on", "POWER_ON", {"state": "POWER_ON"}),
        ("Turn off the heater", "POWER_ON", {"state": "POWER_OFF"}),
        ("Put it on the shelf", "POWER_ON", {}),
        ("Keep it running, don't turn it off", "POWER_ON", {}),
        ("Start the heater, it was switched off", "POWER_ON", {}),
        ("Turn the lights on level 2 off", "POWER_OFF", {}),
    ],
)
def test_on_and_off_name_the_choices_that_end_in_them(text, written, kept):
    schema = {"enum": ["POWER_ON", "POWER_OFF"]}

    assert ground(text, {"state": written}, ["state"], state=schema) == kept


@pytest.mark.parametrize(
    ("text", "written", "schema", "odds"),
    [
        ("Snooze for 3 days", 72, {"description": "Hours, e.g. 24 for a day, 168 for a week"}, 0.1),
        ("Move my Monday class on two", 3, {"description": "1 = Monday, 7 = Sunday"}, 0.8),
        ("Urgent: disk space is low", 3, {"description": "1 = low, 2 = medium, 3 = high"}, 0.6),
        ("A minor case of high CPU", 1, {"description": "1 = low, 2 = medium, 3 = high"}, 0.9),
        ("Make it high", 2, {"description": "2 = medium, 3 = high", "maximum": 2}, 0.6),
    ],
)
def test_a_number_that_may_be_right_is_not_made_into_a_code(text, written, schema, odds):
    assert ground(text, {"level": written}, odds=odds, level=WHOLE | schema) == {"level": written}


def test_a_range_of_codes_keeps_its_middle():
    schema = {"type": "array", "items": WHOLE, "description": "1 = Monday, 2 = Tuesday, 3 = Friday"}

    kept = ground("Monday up to Friday", {"slots": [1, 2, 3]}, odds=0.5, slots=schema)

    assert kept == {"slots": [1, 2, 3]}


@pytest.mark.parametrize(
    ("value", "description"),
    [
        ("all-hands", "Either 'all' or 'archived'"),
        ("all hands", "Either a channel's name, 'all' or 'archived'"),
        ("C++", "Options include 'C' and 'Java'"),
        ("price desc", "One of 'price' or 'date', optionally followed by asc or desc"),
    ],
)
def test_a_value_is_not_cut_down_to_another_target(value, description):
    schema = TEXT | {"description": description}

    assert ground(f"Use {value} now", {"what": value}, what=schema) == {"what": value}


@pytest.mark.parametrize(
    ("text", "choices"),
    [
        ("Give her read and also write access", ["read_write", "read"]),
        ("Do pick the parcel up, my phone is switched off", ["pick_up", "drop_off"]),
    ],
)
def test_a_choice_that_the_request_holds_is_not_traded_for_a_lesser_one(text, choices):
    assert ground(text, {"mode": choices[0]}, mode={"enum": choices}) == {"mode": choices[0]}


def test_a_choice_in_a_later_clause_is_left_for_its_own_call():
    text = "Make a smooth 440 Hz tone, then a square one at 880 Hz"
    written = {"hertz": 440, "wave": "sine"}

    assert ground(text, written, ["wave"], wave={"enum": ["sine", "square"]}) == {"hertz": 440}
