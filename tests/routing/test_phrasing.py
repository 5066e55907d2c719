"""Wording that vetoes a call, and wording that only looks as if it should."""

import pytest

from tercel.routing import _phrasing as phrasing
from tercel.routing._words import stems
from tercel.tools import Tool


def cases(yes, no):
    return pytest.mark.parametrize(
        ("text", "expected"), [*((text, True) for text in yes), *((text, False) for text in no)]
    )


@cases(
    ["yes", "Yes, please!", "ok go ahead", "Sure, thanks", "please do"],
    ["please don't", "ok no", "ok, cancel", "yes but later", "please stop", "sure?", "thanks"],
)
def test_only_a_plain_yes_is_consent(text, expected):
    assert phrasing.is_assent(text) is expected


@cases(["No.", "no thanks", "please don't", "No, don't do that"], ["No, in Oslo", "Stop the music"])
def test_only_a_plain_no_takes_a_request_back(text, expected):
    assert phrasing.is_dissent(text) is expected


@cases(
    ["Don't lock the door", "Please do not call", "No need to set a timer"],
    ["Don't forget the milk", "Don't let me forget the milk", "I don't see order 5"],
)
def test_a_negation_is_told_from_a_manner_of_speaking(text, expected):
    assert phrasing.negations(text, [(0, len(text))]) == [expected]


@cases(
    [
        "What happens if I lock the door and turn off the lights?",
        "Tell me what happens if I cancel",
        "I already set a timer, thanks",
        "I locked the door an hour ago",
    ],
    [
        "I already paid, so cancel order 5",
        "I ordered a lamp yesterday. Please cancel order 5",
        "Email Bob that I already paid",
    ],
)
def test_talk_of_a_deed_is_no_veto_beside_a_command(text, expected):
    assert phrasing.is_hypothetical(text) is expected


@cases(
    ["When is my alarm?", "Is the door locked?"],
    ["When you can set a timer", "What I need is a timer", "Why not set a timer"],
)
def test_a_question_word_does_not_always_open_a_question(text, expected):
    assert phrasing.is_enquiry(text) is expected


@cases(
    ["Don't play La Vie en Rose", "Fly Los Angeles to Las Vegas", 'Note "привет мир"'],
    ["Wie ist das Wetter in Berlin?", "Pon un temporizador de 5 minutos", "东京的天气"],
)
def test_foreign_names_do_not_make_a_request_foreign(text, expected):
    assert phrasing.is_english(text) is expected


@cases(
    ["get_book", "list_orders", "book_search", "order_lookup", "shop.findProduct"],
    ["add_to_list", "list_delete", "play_track", "mark_read", "clear_search_history", "check_out"],
)
def test_a_word_for_reading_in_its_name_does_not_make_a_tool_harmless(text, expected):
    assert phrasing.only_reads(Tool(text)) is expected


@pytest.mark.parametrize(
    ("text", "name", "contrary"),
    [
        ("Unlock the door", "lock_door", ["Unlock"]),
        ("Cancel the timer", "set_timer", ["Cancel"]),
        ("Sell 5 shares", "buy_shares", ["Sell"]),
        ("Lights off", "brighten", ["off"]),
        ("Show unread mail", "read_mail", []),
        ("Resolve the open ticket", "close_ticket", []),
        ("Book Friday off", "request_leave", []),
        ("Take 20% off", "apply_discount", []),
    ],
)
def test_only_a_verb_asks_for_the_opposite(text, name, contrary):
    spans = phrasing.contrary_words(text, name, stems(name))

    assert [text[start:end] for start, end in spans] == contrary
