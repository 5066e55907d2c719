"""The web page's view of the memory graph, in Chromium."""

from itertools import combinations

import numpy
import pytest
from playwright.sync_api import expect

from tercel.memory import Memory
from tests.daemon.support import chat
from tests.daemon.test_web_support import (  # noqa: F401
    HOSTILE,
    PHONE,
    browser,
    button,
    flaws,
    tab_to,
    visit,
)
from tests.memory.doubles import WordEncoder, contents, export_of

# ruff: noqa: F811


@pytest.fixture
def encoder():
    return WordEncoder()


@pytest.fixture
def memory(tmp_path, encoder):
    with Memory(tmp_path / "memory.db", encoder=encoder) as memory:
        yield memory


@pytest.fixture
def view(serve, visit, memory):
    def view(**options):
        page = visit(serve(live=True, memory=memory), **options)
        page.goto("/#/memory")
        return page

    return view


def node(page, text):
    return page.get_by_role("toolbar").get_by_role("button", name=text)


def details(page):
    return page.get_by_role("region", name="Selected node")


def search(page, text):
    page.get_by_label("Search the memory").fill(text)
    page.keyboard.press("Enter")


def test_a_node_is_found_by_meaning_read_and_followed_to_what_it_replaced(view, memory, encoder):
    page = view()
    expect(page.get_by_text("Nothing is remembered yet")).to_be_visible()
    old = memory.remember("The car is red", "fact")
    memory.remember("The car is blue", "fact", tags="garage", supersedes=old.id)
    memory.remember("Lunch is at noon")
    page.reload()
    expect(page.locator(".node")).to_have_count(3)
    expect(page.locator(".edge")).to_have_count(1)

    search(page, "automobile")
    expect(page.locator(".node title")).to_have_text(["The car is blue"])
    node(page, "blue").click()
    expect(details(page)).to_contain_text("Tagsgarage")
    expect(details(page).get_by_role("listitem")).to_have_text("SupersedesThe car is red")
    details(page).get_by_role("button", name="The car is red").click()

    expect(node(page, "The car is red (superseded fact)")).to_have_attribute("aria-pressed", "true")
    expect(details(page).get_by_role("listitem")).to_have_text("Superseded byThe car is blue")
    encoder.is_down = True
    search(page, "zebra")
    expect(page.get_by_text("Nothing found")).to_be_visible()
    expect(page.locator(".notice")).to_contain_text("Searched by words")


@pytest.mark.parametrize(("verb", "is_kept"), [("Forget", True), ("Erase", False)])
def test_the_keyboard_is_enough_to_forget_a_node(view, memory, tmp_path, verb, is_kept):
    for text in ("Xylophone lessons", "Second", "Third"):
        memory.remember(text)
    page = view()
    keys = page.keyboard

    tab_to(page, node(page, "Third"))
    keys.press("ArrowRight")
    keys.press("Enter")
    expect(details(page).get_by_role("heading", name="Decision")).to_be_focused()
    keys.press("Escape")
    expect(node(page, "Second")).to_be_focused()
    keys.press("ArrowRight")
    keys.press("Space")
    tab_to(page, details(page).get_by_role("button", name=verb))
    keys.press("Enter")
    tab_to(page, page.get_by_role("dialog").get_by_role("button", name=verb))
    keys.press("Enter")

    expect(page.locator(".node title")).to_have_text(["Third", "Second"])
    assert contents(memory.browse()) == ["Third", "Second"]
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("memory.db*"))
    assert (b"Xylophone lessons" in stored) == is_kept


def test_a_fact_is_added_and_corrected(view, memory):
    page = view(viewport=PHONE)

    button(page, "Add a fact").click()
    page.keyboard.type("The rent is 1,400")
    assert flaws(page) == []
    page.keyboard.press("Enter")
    button(page, "Correct").click()
    expect(page.get_by_label("Fact", exact=True)).to_have_value("The rent is 1,400")
    page.get_by_label("Fact", exact=True).fill("The rent is 1,420")
    button(page, "Save").click()

    expect(details(page).get_by_role("listitem")).to_have_text("SupersedesThe rent is 1,400")
    assert contents(memory.recall("rent")) == ["The rent is 1,420"]
    page.get_by_label("Search the memory").focus()
    page.keyboard.press("Escape")
    expect(details(page)).to_be_hidden()


def test_hits_are_ranked_and_in_view_however_far_the_graph_was_scrolled(view, memory):
    texts = ["The car is blue", "The car", *(f"Fact {number}" for number in range(58))]
    memory.import_(export_of(*texts, edges=[(1, "relates_to", 9)]))
    page = view(viewport=PHONE)
    page.locator(".node").last.scroll_into_view_if_needed()

    search(page, "blue car")

    expect(page.locator(".node title")).to_have_text(texts[:2])
    expect(page.locator("#memory-caption")).to_be_in_viewport()


def test_nodes_that_are_only_the_nearest_are_no_hits(view, memory, encoder):
    def barely_alike(texts):
        return numpy.array([[1, 0] if "qwxz" in t else [0.2, 0.96**0.5] for t in texts], "float32")

    encoder.encode = barely_alike
    memory.remember("Lunch is at noon")
    assert memory.recall("qwxz").nodes
    page = view()

    search(page, "qwxz")

    expect(page.get_by_text("Nothing found")).to_be_visible()


@pytest.mark.parametrize("takes_turns", [False, True])
def test_erasing_says_what_goes_and_offers_the_turns_that_told_it(
    serve, visit, memory, takes_turns
):
    script = ["[remember(content='My locker code is 4471')]", "Noted."]
    daemon = serve(script, live=True, memory=memory, tools=memory.tools())
    session = chat(daemon, "Remember: my locker code is 4471")["session_id"]
    (old,) = memory.browse().nodes
    memory.remember("My locker code is 9902", supersedes=old.id)
    page = visit(daemon, viewport=PHONE)
    page.goto("/#/memory")

    node(page, "9902").click()
    button(page, "Erase").click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("9902” and 1 earlier version will be removed")
    expect(dialog.get_by_role("listitem")).to_contain_text("Remember: my locker code is 4471")
    assert flaws(page) == []
    dialog.get_by_label("Also delete the 1 turn that told it").set_checked(takes_turns)
    dialog.get_by_role("button", name="Erase").click()

    expect(page.get_by_text("Nothing is remembered yet")).to_be_visible()
    assert ("4471" in daemon.get(f"/v1/sessions/{session}/messages").text) != takes_turns
    expect(page.locator(".session-name", has_text="4471")).to_have_count(int(not takes_turns))


def test_a_large_graph_is_paged_and_no_two_nodes_overlap(view, memory):
    texts = [f"Fact {number} with a label that is too long for one line" for number in range(70)]
    edges = [(number, "relates_to", 69 - number % 3) for number in range(60)]
    memory.import_(export_of(*texts, edges=edges))
    page = view(viewport=PHONE)
    expect(page.locator(".node")).to_have_count(60)

    boxes = page.locator(".node").evaluate_all("all => all.map(n => n.getBoundingClientRect())")
    assert all(box["left"] >= 0 and box["right"] <= PHONE["width"] for box in boxes)
    for a, b in combinations(boxes, 2):
        is_beside = a["right"] <= b["left"] or b["right"] <= a["left"]
        assert is_beside or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]
    button(page, "Older").click()
    expect(page.locator("#memory-caption")).to_have_text("Nodes 61–70")
    expect(page.locator(".node")).to_have_count(10)


def test_scopes_stay_apart_and_markup_stays_text(view, memory):
    text = HOSTILE + "W" * 100
    memory.remember("Ours")
    labels = dict.fromkeys(("summary", "tags", "project", "agent", "session", "scope"), text)
    first, second = (memory.remember(text + end, **labels) for end in "12")
    memory.link(first.id, second.id, scope=text)
    page = view(viewport=PHONE, failing=[404])
    expect(page.locator(".node title")).to_have_text(["Ours"])

    page.get_by_label("Scope").select_option(text)
    node(page, HOSTILE).first.click()

    expect(page.locator(".node-content")).to_have_text(second.content)
    expect(details(page).locator("dd", has_text=text)).to_have_count(5)
    assert page.locator("#planted, body script, img[src=x]").count() == 0
    assert flaws(page) == []
    memory.forget(first.id, scope=text)
    details(page).get_by_role("button", name=HOSTILE).click()
    expect(page.locator(".notice")).to_contain_text("That node is gone")
    expect(page.locator(".node")).to_have_count(1)
