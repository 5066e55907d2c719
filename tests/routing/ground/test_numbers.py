import pytest

from tests.routing.tracing import NUMBER, after, ground, trace, with_result


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("Order twenty-five chairs", {"count": 25}),
        ("Order two hundred and six", {"count": 206}),
        ("Half a dozen eggs", {"count": 6}),
        ("One pair of socks", {"count": 1}),
        ("Pay 1,250.50", {"amount": 1250.5}),
        ("Pay 1.250,50", {"amount": 1250.5}),
        ("Pay 1 250 000", {"amount": 1250000}),
        ("Pay 1.500 euros", {"amount_euros": 1500}),
        ("Lend $2.5m", {"amount": 2500000}),
        ("Use three point one four", {"x": 3.14}),
        ("Use 6.6e-11", {"x": 6.6e-11}),
        ("A loss of 40", {"change": -40}),
        ("Interest of 5%", {"rate": 0.05}),
        ("Interest of 5%", {"rate": 5}),
        ("اطلب ٤٢", {"count": 42}),
        ("5m of cable", {"meters": 5}),
        ("Wait 1h 30m", {"minutes": 90}),
        ("Wait 5m30s", {"seconds": 330}),
        ("Wait 1 3/4 hours", {"minutes": 105}),
        ("Timers for 5 and 10 minutes", {"seconds": 300}),
        ("Give it 2 GB", {"memory_mb": 2048}),
        ("Run 5 miles", {"distance_km": 8.05}),
        ("Wait 90 minutes", {"hours": 1, "minutes": 30}),
        ("Wait 120 minutes", {"hours": 0, "minutes": 120}),
        ("Wait 2 hours 30 minutes", {"hours": 2, "minutes": 30}),
        ("Sum " + ",".join(map(str, range(10, 40))), {"values": list(range(10, 40))}),
        ("What is 10 minus 3", {"a": 10, "b": 3}),
        ("Pages 5 -10", {"first": 5, "last": 10}),
        ("Assign one oh two to the night shift", {"ticket_id": 102}),
        ("Add up one two three", {"values": [1, 2, 3]}),
        ("Ship to 01234", {"postcode": "01234"}),
    ],
)
def test_a_right_number_is_found_and_left_alone(text, written):
    assert ground(text, written) == written


@pytest.mark.parametrize(
    ("text", "name", "written", "right"),
    [
        ("Wait 2 hours", "minutes", 2, 120),
        ("Wait an hour and a half", "minutes", 75, 90),
        ("Wait for an hour", "minutes", 45, 60),
        ("Wait 24 hours 5 minutes", "minutes", 1440, 1445),
        ("Charge $5", "amount_cents", 5, 500),
        ("Move by -2 km", "meters", -2, -2000),
        ("Add 0,125 kg", "grams", 125000, 125),
        ("Set the freezer to minus 18", "degrees", 18, -18),
        ("Set it to -18", "degrees", 18, -18),
        ("Make it eighteen degrees below zero", "degrees", 18, -18),
        ("Ship to 01234", "postcode", "1234", "01234"),
    ],
)
def test_a_slip_is_corrected(text, name, written, right):
    assert ground(text, {name: written}) == {name: right}


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("Cancel an order", {"order_id": 1}),
        ("Set a timer", {"minutes": 1}),
        ("Set a second timer", {"seconds": 30}),
        ("Pay $1000", {"amount": 1004}),
        ("Track 1234567890123", {"parcel": "1234567890124"}),
        ("List tomorrow's orders", {"limit": 11}),
        ("Add " + "hundred " * 400, {"count": 10**400}),
    ],
)
def test_an_invented_number_is_not_kept(text, written):
    assert ground(text, written) == {}


def test_a_number_that_cannot_be_had_in_the_unit_is_not_kept_however_sure_the_model_is():
    assert ground("Wait 90 seconds", {"minutes": 90}, odds=1.0) == {}


@pytest.mark.parametrize(
    ("conversation", "minutes"),
    [
        ("Time 3 rounds of 5 minutes", 15),
        ("Wait 2 hours 15", 135),
        (after("Wait 10 minutes", "Make it 5 minutes longer"), 15),
        (with_result("Time the rice, guests come in 2 hours", '{"cook": 18}'), 18),
    ],
)
def test_a_number_that_was_worked_out_or_looked_up_is_not_overruled(conversation, minutes):
    assert ground(conversation, {"minutes": minutes}, odds=0.99) == {"minutes": minutes}


def test_a_dictated_id_is_taken_whole():
    assert ground("assign one oh two", {"ticket_id": 1}) == {"ticket_id": 102}


def test_the_request_overrules_a_number_from_an_earlier_turn():
    assert ground(after("Wait 10 minutes", "Now 2 hours"), {"minutes": 10}) == {"minutes": 120}


def test_one_parameter_does_not_take_the_number_of_another():
    written = {"work_minutes": 25, "break_minutes": 5}

    assert ground("Start with a 5 minute break", written) == {"break_minutes": 5}


@pytest.mark.parametrize(
    ("description", "right"),
    [
        ("The rate as a decimal", 0.05),
        ("From 0 to 1", 0.05),
        ("From 0 to 1,000", 5),
        ("In percent, to two decimal places", 5),
    ],
)
def test_the_description_says_whether_a_percentage_is_a_fraction(description, right):
    schema = NUMBER | {"description": description}

    assert ground("Use 5%", {"rate": 5}, rate=schema) == {"rate": right}


def test_a_value_is_not_converted_where_another_parameter_picks_the_units():
    weight = {"type": "number", "description": "The weight in kilograms."}
    written = {"weight": 200, "units": "imperial"}

    assert ground("200 pounds, imperial", written, weight=weight) == written


def test_a_piece_of_a_number_with_both_separators_is_not_that_number():
    assert ground("Send 1.250,50 euros", {"amount": 1.25}) == {}
    assert ground("Send 1.250,50 euros", {"amount": 1250.5}) == {"amount": 1250.5}


def test_a_numeral_is_taken_before_a_word_that_might_mean_it():
    (value,) = trace("No full text. Drop it from 100 up.", {"height": 100}).traces.values()

    assert value.excerpt == "100"


@pytest.mark.parametrize("height", ["5'11\"", "5' 11''", "5′11″", "5'11"])
def test_feet_and_inches_are_one_length(height):
    assert ground(f"I am {height} tall", {"height_inches": 511}) == {"height_inches": 71}
