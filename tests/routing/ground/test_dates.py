import pytest

from tercel import Message
from tests.routing.tracing import DATE, DATETIME, TEXT, TIME, after, ground, with_result

GUESS = "2022-01-01"


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("Book tomorrow", "2027-03-11"),
        ("Book the day after tomorrow", "2027-03-12"),
        ("Book Friday", "2027-03-12"),
        ("Book Friday next week", "2027-03-19"),
        ("Book the day before Friday", "2027-03-11"),
        ("Book a week from tomorrow", "2027-03-18"),
        ("Remind me 2 days before 3 May", "2027-05-01"),
        ("Book in two weeks", "2027-03-24"),
        ("Book in 3 months", "2027-06-10"),
        ("Show 3 days ago", "2027-03-07"),
        ("Show last Friday", "2027-03-05"),
        ("What did I spend on Monday?", "2027-03-08"),
        ("I was wondering if you could book Friday", "2027-03-12"),
        ("I was ill, so move it to Friday", "2027-03-12"),
        ("Book Friday, last name Smith", "2027-03-12"),
        ("Book Monday 3 May", "2027-05-03"),
        ("Book the twenty-first of May", "2027-05-21"),
        ("Book 3 January", "2028-01-03"),
        ("Book 3 May next year", "2028-05-03"),
        ("Book July 4, 2030", "2030-07-04"),
        ("Book room 2015 on 3 May", "2027-05-03"),
        ("Pay on 3 May 2000 dollars", "2027-05-03"),
        ("A table for 4 April 3rd", "2027-04-03"),
        ("Book 25/12/2027", "2027-12-25"),
        ("Book on 25/12", "2027-12-25"),
        ("Book the 14th of this month", "2027-03-14"),
        ("Book the 3rd of next month", "2027-04-03"),
    ],
)
def test_the_requests_date_overrules_the_models_guess(text, right):
    assert ground(text, {"day": GUESS}, day=DATE) == {"day": right}


@pytest.mark.parametrize(
    ("text", "day"),
    [
        ("Book 03/04/2027", "2027-03-04"),
        ("Book 03/04/2027", "2027-04-03"),
        ("Book next Friday", "2027-03-19"),
        ("Book the day after the 20th", "2027-03-21"),
        ("Sales on 8 March", "2027-03-08"),
        ("Born 25/12/85", "1985-12-25"),
        ("Sales in March 2024", "2024-03-01"),
        (with_result("Today, book the launch day", '{"launch": "2027-06-01"}'), "2027-06-01"),
        (after("Weather on 3 May 2027", "And in Oslo?"), "2027-05-03"),
        (after("Weather on 3 May 2027", "What about the 10th?"), "2027-05-10"),
    ],
)
def test_any_fair_reading_of_a_date_stands(text, day):
    assert ground(text, {"day": day}, day=DATE) == {"day": day}


@pytest.mark.parametrize(
    "text",
    [
        "Book a room",
        "Book 03/04/2027",
        "Book the first Monday of June",
        "Book the last Friday of the month",
        "Book Friday the 13th",
        "Book the Friday after next",
        "Book Good Friday",
        "Book the 1st room",
        "2 may be enough",
        "Install 1.2.3",
        "Book frıday, thıs evening",
    ],
)
def test_a_date_that_is_missing_or_half_understood_is_not_guessed(text):
    assert ground(text, {"day": GUESS}, odds=1.0, day=DATE) == {}


@pytest.mark.parametrize(
    ("text", "first", "last"),
    [
        ("Stay 3-5 May", "2027-05-03", "2027-05-05"),
        ("Stay May 3 to 5", "2027-05-03", "2027-05-05"),
        ("Stay 28 December to 3 January 2028", "2027-12-28", "2028-01-03"),
        ("Stay 8 March to 12 March", "2028-03-08", "2028-03-12"),
        ("Stay from Friday for 3 nights", "2027-03-12", "2027-03-15"),
        ("Stay for a week from tomorrow", "2027-03-11", "2027-03-18"),
    ],
)
def test_a_range_gives_both_its_ends_in_order(text, first, last):
    written = {"first": GUESS, "last": "2022-01-02"}

    assert ground(text, written, first=DATE, last=DATE) == {"first": first, "last": last}


@pytest.mark.parametrize(
    ("text", "first", "last"),
    [
        ("next week", "2027-03-15", "2027-03-21"),
        ("this weekend", "2027-03-13", "2027-03-14"),
        ("last month", "2027-02-01", "2027-02-28"),
    ],
)
def test_a_period_gives_its_two_ends_but_no_single_day(text, first, last):
    guess = {"a": "2024-01-08", "b": "2024-01-09"}

    assert ground(f"Show {text}", guess, a=DATE, b=DATE) == {"a": first, "b": last}
    assert ground(f"Book {text}", {"a": "2024-01-08"}, a=DATE) == {}


def test_one_parameter_does_not_take_the_date_of_another():
    written = {"first": GUESS, "last": "2022-05-03"}

    assert ground("Leave on 3 May", written, first=DATE, last=DATE) == {"last": "2027-05-03"}


def test_an_offset_that_is_passed_on_is_not_also_applied():
    kept = ground("Remind me 2 days before Friday", {"day": GUESS, "lead": 2}, day=DATE)

    assert kept == {"day": "2027-03-12", "lead": 2}


@pytest.mark.parametrize(
    ("text", "written", "right"),
    [
        ("Wake me at 7 pm", "07:00", "19:00"),
        ("Wake me at 7 pm", "7 pm", "19:00"),
        ("Wake me at 7", "19:00", "19:00"),
        ("Wake me at 7:30", "19:00", "19:30"),
        ("Wake me at seven twenty", "07:20", "07:20"),
        ("Wake me at 7 30 am", "07:30", "07:30"),
        ("Wake me at twenty-five past seven", "07:25", "07:25"),
        ("Wake me at quarter to eight", "08:15", "07:45"),
        ("Wake me at 12 at night", "12:00", "00:00"),
        ("Wake me tonight at 8", "08:00", "20:00"),
        ("Wake me at noon", "12:00:00", "12:00:00"),
        ("Wake me at 10 am", "10:00:00+02:00", "10:00:00+02:00"),
        ("Wake me half an hour before 3pm", "14:30", "14:30"),
        ("Record 90 minutes at 5pm", "01:30:00", "01:30:00"),
        ("Heat at 20 degrees", "08:00", None),
        ("Pay 12.30", "08:00", None),
    ],
)
def test_a_time_of_day_is_found_or_corrected(text, written, right):
    assert ground(text, {"at": written}, at=TIME).get("at") == right


@pytest.mark.parametrize("text", ["Meet from 2 to 4pm", "Meet 2-4pm", "Meet at 2pm for two hours"])
def test_a_start_and_an_end_keep_their_own_times(text):
    written = {"start": "14:00", "end": "16:00"}

    assert ground(text, written, start=TIME, end=TIME) == written


@pytest.mark.parametrize("text", ["Meet tomorrow at 3pm for an hour", "Meet tomorrow at 3pm"])
def test_the_end_of_a_meeting_follows_the_day_of_its_start_but_not_its_time(text):
    written = {"start": f"{GUESS}T15:00:00", "end": f"{GUESS}T16:00:00"}

    kept = ground(text, written, start=DATETIME, end=DATETIME)

    assert kept == {"start": "2027-03-11T15:00:00", "end": "2027-03-11T16:00:00"}


def test_a_time_that_was_converted_between_zones_is_not_converted_back():
    written = {"at": "2027-05-03T20:00:00Z"}

    assert ground("Call on 3 May at 3pm EST", written, at=DATETIME) == written


def test_a_format_with_a_date_and_a_time_keeps_both():
    schema, written = TEXT | {"description": "MM/DD/YYYY HH:MM"}, {"at": "05/03/2027 15:00"}

    assert ground("Call on 3 May at 3pm", written, at=schema) == written


def test_a_time_of_day_loses_a_date_that_the_model_put_before_it():
    clock = {"type": "string", "description": "As 24-hour HH:MM."}

    assert ground("Meet at 3pm", {"start": "2027-03-09T15:00:00"}, start=clock) == {
        "start": "15:00"
    }


@pytest.mark.parametrize(
    "conversation",
    [
        [Message("system", "Today's date is 2024-02-21."), Message("user", "Book it for tomorrow")],
        [Message("system", "Current date: 21 Feb 2024"), Message("user", "Book it for tomorrow")],
        "Today is Wednesday, February 21st 2024. Book it for tomorrow.",
    ],
)
def test_a_stated_today_overrules_the_clock(conversation):
    assert ground(conversation, {"day": "2024-02-20"}, day=DATE) == {"day": "2024-02-22"}


def test_a_stated_today_is_not_taken_for_the_day_that_is_asked_for():
    text = "Today is 21 February 2024. Book it for Friday."

    assert ground(text, {"day": "2024-02-21"}, day=DATE) == {"day": "2024-02-23"}


@pytest.mark.parametrize("opening", ["Today is my birthday", "Today is 03/04/2024"])
def test_a_today_that_is_not_clearly_a_date_leaves_the_clock_alone(opening):
    text = f"{opening}, so book it for tomorrow"

    assert ground(text, {"day": "2027-03-11"}, day=DATE) == {"day": "2027-03-11"}


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("Today is fine, but not tomorrow", {"day": "2027-03-10"}),
        ("Note for today: Ann born 4 May 1990", {"day": "2027-03-10"}),
        ("The bill I got today is dated 5 January 2027. Pay it tomorrow", {"day": "2027-03-11"}),
        (
            "Current date: 2027-04-05. New date: tomorrow",
            {"old": "2027-04-05", "new": "2027-03-11"},
        ),
        (
            "Today is 1 May 2027. Days until 9 May 2027?",
            {"start": "2027-05-01", "end": "2027-05-09"},
        ),
    ],
)
def test_other_mentions_of_today_move_and_hide_no_date(text, written):
    assert ground(text, written, **dict.fromkeys(written, DATE)) == written


@pytest.mark.parametrize("end", ["2027-03-10T14:00", "2027-03-11T02:00", "2027-03-11T14:00"])
def test_an_end_does_not_fall_before_its_start(end):
    written = {"start": "2027-03-11T12:30", "end": end}

    kept = ground("Lunch tomorrow 12:30 to 2", written, start=DATETIME, end=DATETIME)

    assert kept == {"start": "2027-03-11T12:30", "end": "2027-03-11T14:00"}


def test_a_night_may_end_on_the_next_day():
    written = {"start": "2027-03-11T22:00", "end": "2027-03-11T02:00"}

    kept = ground("Tomorrow 10 pm to 2 am", written, start=DATETIME, end=DATETIME)

    assert kept["end"] == "2027-03-12T02:00"
