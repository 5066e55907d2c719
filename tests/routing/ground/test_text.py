import json

import pytest

from tercel import Message
from tests.routing.tracing import TEXT, after, ground, with_result

UNIT = {"enum": ["celsius", "fahrenheit"]}


@pytest.mark.parametrize(
    ("text", "name", "written", "right"),
    [
        ("Cancel ORD-48213", "order_id", "ORD-4821", "ORD-48213"),
        ("Cancel aB3-x9Q", "order_id", "AB3-X9Q", "aB3-x9Q"),
        ("取消订单ORD-48213谢谢", "order_id", "ORD-4821", "ORD-48213"),
        ("Write to jon.smyth@acme.io", "email", "john.smith@acme.io", "jon.smyth@acme.io"),
        ("Write to bob@acme.co.uk", "email", "bob@acme.co", "bob@acme.co.uk"),
        ('Note "Buy milk, now!"', "text", "buy milk, now", "Buy milk, now!"),
        ("Note « très bien »", "text", "tres bien", "très bien"),
        ("Weather in São Paulo", "city", "Sao Paulo", "São Paulo"),
        ("Weather in Malmö", "city", "Malm", "Malmö"),
        ("Find Zoë's number", "person", "Zoe", "Zoë"),
        (with_result("Cancel it", '{"id": "ORD-48213"}'), "order_id", "ORD-4823", "ORD-48213"),
    ],
)
def test_a_careless_copy_is_made_exact(text, name, written, right):
    assert ground(text, {name: written}) == {name: right}


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("取消订单ORD-12345谢谢", {"order_id": "ORD-12345"}),
        ("Погода в Москве", {"city": "Москва"}),
        ("Follow @alice", {"username": "alice"}),
        ("Cancel #12345", {"order_id": "12345"}),
        ("Ring 555-123-4567", {"phone": "5551234567"}),
        ("Open example.com/docs", {"url": "https://example.com/docs"}),
        ('Add "Alexander Li"', {"first": "Alexander", "last": "Li"}),
        ("Convert photo.png to jpg", {"output_file": "photo.jpg", "input_file": "photo.png"}),
        ('Save "report" as pdf', {"filename": "report.pdf"}),
        ("List the folder containing /home/ann/docs/a.txt", {"path": "/home/ann/docs"}),
        ('Plot "x^2 + 3x + 10"', {"expression": "x**2 + 3*x + 10"}),
        ('Translate "привет" for Americans', {"language": "en", "text": "привет"}),
        ("Show git status briefly", {"command": ["git", "status", "--short"]}),
        (with_result("Weather there", '{"a": "", "place": "London, UK"}'), {"city": "London"}),
        (with_result("Open it", json.dumps({"p": "C:\\docs\\a.txt"})), {"path": "C:\\docs\\a.txt"}),
        (with_result("Greet her", json.dumps({"name": "Zoë"})), {"person": "Zoë"}),
    ],
)
def test_a_right_text_is_left_alone(text, written):
    assert ground(text, written, odds=0.9) == written


@pytest.mark.parametrize(
    ("text", "written"),
    [
        ("Cancel my order", {"order_id": "12345"}),
        ("Write to Sam", {"email": "sam@example.com"}),
        (after("Write to bob@acme.com", "Now Sam"), {"email": "sam@acme.com"}),
        (after("Cancel ORD-1001", "And the other one"), {"order_id": "ORD-1002"}),
        (with_result("Cancel it", '["ORD-1001", "ORD-1003"]'), {"order_id": "ORD-1002"}),
        ("Delete /tmp/build/cache", {"path": "/tmp"}),
    ],
)
def test_an_invented_id_is_neither_kept_nor_turned_into_a_real_one(text, written):
    assert ground(text, written, odds=1.0) == {}


def test_an_id_keeps_the_form_that_its_pattern_asks_for():
    schema = TEXT | {"pattern": "^[A-Z]{2}[0-9]+$"}

    assert ground("Track ba123", {"flight": "BA123"}, flight=schema) == {"flight": "BA123"}


def test_a_name_that_nobody_gave_is_left_out_of_a_list():
    assert ground("Invite Ann", {"guests": ["Ann", "John", "Ann"]}) == {"guests": ["Ann"]}


def test_a_preposition_is_not_taken_for_a_choice():
    state = {"enum": ["on", "off"]}

    kept = ground("Kill the lights on the porch", {"state": "off"}, odds=0.9, state=state)

    assert kept == {"state": "off"}


@pytest.mark.parametrize(
    ("earlier", "path", "is_kept"),
    [
        ("List /srv/q3", "/srv/q3/plan.txt", True),
        ("List /srv/q3/", "/srv/q3/plan.txt", True),
        ("List C:\\q3", "C:\\q3\\plan.txt", True),
        ("List /srv/q3.bak", "/srv/q3/plan.txt", False),
        ("List /srv/q3/old", "/srv/q3/plan.txt", False),
        ("List /mnt/srv/q3", "/srv/q3/plan.txt", False),
        ("List /srv/q3", "/etc/q4/plan.txt", False),
    ],
)
def test_a_file_may_be_put_in_a_folder_that_was_named_before(earlier, path, is_kept):
    kept = ground(after(earlier, "Show me plan.txt"), {"path": path})

    assert (kept == {"path": path}) is is_kept


def test_a_folder_that_the_request_names_overrules_an_earlier_one():
    conversation = after("List /srv/q3", "Delete plan.txt in /home/me")

    assert ground(conversation, {"path": "/srv/q3/plan.txt"}) == {}


@pytest.mark.parametrize("value", ["...", "?", "-", " "])
def test_punctuation_is_no_value_however_sure_the_model_is(value):
    assert ground("Revert the commit... which one?", {"sha": value}, odds=1.0) == {}


def test_a_dictated_address_is_found():
    written = {"email": "jo.ng42@acme.io"}

    assert ground("Write to jo dot ng42 at acme dot io", written) == written


@pytest.mark.parametrize(
    ("text", "kept"), [("Start with an empty list", {"items": []}), ("Go", {})]
)
def test_an_empty_list_must_be_asked_for(text, kept):
    assert ground(text, {"items": []}) == kept


def test_an_old_text_with_a_new_word_of_the_users_is_not_put_back():
    said = with_result("It is Dr Whitlock now", 'You told me: "My dentist is Dr Okafor"')
    written = {"content": "My dentist is Dr Whitlock"}

    assert ground(said, written) == written


def test_nor_is_one_with_a_word_of_an_earlier_message():
    earlier = [Message("user", "My seat is now 9F"), Message("assistant", "Shall I save that?")]
    said = [*earlier, *with_result("Where do I sit?", 'You told me: "my seat is 22A"')]
    written = {"content": "my seat is 9F"}

    assert ground(said, written) == written
