"""Marks through the route and on the web page, and what deleting and erasing do to them."""

import json
from typing import Literal

import pytest
from playwright.sync_api import expect

from tercel.evals import load_cases, marks_file
from tercel.memory import Memory
from tercel.storage import put_mark
from tests.daemon.support import add, chat, refusal
from tests.daemon.test_web import say, settled
from tests.daemon.test_web_support import PHONE, browser, button, flaws, visit  # noqa: F401
from tests.memory.doubles import WordEncoder

# ruff: noqa: F811


def mark(client, reply, **fields):
    place = {name: reply[name] for name in ("session_id", "position")}
    return client.post("/v1/marks", json=place | fields)


def rows():
    return [json.loads(line) for line in marks_file().read_bytes().splitlines()]


def test_a_mark_is_of_its_own_turn_and_first_step_whatever_came_later(serve):
    client = serve(["[add(a=1, b=2)]", "[add(a=3, b=4)]", "Seven.", "Hello."])
    first = chat(client, "Add twice")
    chat(client, "Unmarked", session_id=first["session_id"])

    assert [call["arguments"] for call in mark(client, first).json()] == [{"a": 1, "b": 2}]
    assert [(row["query"], row["history"]) for row in rows()] == [("Add twice", [])]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"position": 2}, (404, "not_found")),
        ({"position": -1}, (404, "not_found")),
        ({"session_id": "other"}, (404, "session_not_found")),
        ({"call": []}, (400, "invalid_request")),
        ({"calls": [{"name": "add", "arguments": {"a": 1}}]}, (400, "E_BAD_CASE")),
    ],
)
def test_a_bad_mark_stores_nothing(serve, fields, expected):
    client = serve(["Hello."])

    assert refusal(mark(client, chat(client), **fields)) == expected
    assert not marks_file().exists()


def test_deleting_a_session_takes_its_marks_and_no_others(serve):
    client = serve(lambda _: "Hello.")
    replies = [chat(client, prompt) for prompt in ("zebra", "okapi")]
    for reply in replies:
        mark(client, reply)

    client.delete(f"/v1/sessions/{replies[0]['session_id']}")

    assert [row["query"] for row in rows()] == ["okapi"]


def test_a_mark_does_not_outlive_a_session_that_is_deleted_under_it(serve, monkeypatch):
    client = serve(["Hello."])
    reply = chat(client)

    def too_late(case):
        client.app.state.daemon.sessions.delete(reply["session_id"])
        put_mark(case)

    monkeypatch.setattr("tercel.evals._marks.put_mark", too_late)
    assert (refusal(mark(client, reply)), rows()) == ((409, "session_lost"), [])


def test_a_forgotten_turn_is_in_no_new_mark_and_erasing_it_takes_the_old_ones(serve):
    client = serve(lambda _: "Noted.")
    told = chat(client, "My locker code is 4821")
    later = chat(client, "Thanks", session_id=told["session_id"])
    for reply in (told, later, chat(client, "okapi")):
        mark(client, reply)

    with Memory(encoder=WordEncoder()) as memory:
        fact = memory.remember("My locker code is 4821")
        memory.forget(fact.id, erase=True, turns=True)

    assert [row["query"] for row in rows()] == ["okapi"]
    assert refusal(mark(client, told)) == (404, "not_found")
    assert (mark(client, later).status_code, rows()[-1]["history"]) == (200, [])


def order(dishes: list[str], size: Literal["small", "large"], hot: bool, note: str = "") -> str:
    """Order some food."""
    return "ordered"


def test_the_page_marks_the_last_decision_right_or_corrects_it(serve, visit):
    script = ["Hello.", "[add(a=19, b=23)]", "It is 42."]
    page = visit(serve(script, live=True, tools=[add, order]), failing=[400], viewport=PHONE)
    say(page, "Hi")
    settled(page, "Hello.")
    say(page, "19 plus 23")
    settled(page, "Hello.", "It is 42.")
    assert not marks_file().exists()

    button(page, "Mark right").click()
    expect(page.locator(".marking:visible")).to_contain_text("Saved as a case: add")
    assert rows()[0]["calls"] == [{"name": "add", "arguments": {"a": 19, "b": 23}}]
    assert flaws(page) == []

    page.reload()
    button(page, "Correct it").click()
    dialog = page.get_by_role("dialog")
    expect(dialog.get_by_role("textbox", name="a", exact=True)).to_have_value("19")
    dialog.get_by_role("textbox", name="b", exact=True).fill("many")
    button(page, "Save").click()
    expect(dialog.get_by_role("alert")).to_contain_text("does not fit its tool")
    dialog.get_by_role("combobox", name="Tool").select_option("order")
    dialog.get_by_label("dishes").fill('["soup", "rice"]')
    dialog.get_by_label("size").select_option("large")
    dialog.get_by_label("hot").select_option("false")
    assert flaws(page) == []
    button(page, "Save").click()
    expect(page.locator(".marking:visible")).to_contain_text("Saved as a case: order")
    (case,) = load_cases(marks_file(), [add, order])
    wanted = {"dishes": ["soup", "rice"], "size": "large", "hot": False}
    assert (case.query, case.label.calls[0]["arguments"]) == ("19 plus 23", wanted)

    button(page, "Correct it").click()
    dialog.get_by_role("combobox", name="Tool").select_option("")
    button(page, "Save").click()
    expect(page.locator(".marking:visible")).to_contain_text("Saved as a case: no call")
    assert [row["calls"] for row in rows()] == [[]]
