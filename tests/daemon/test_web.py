"""The web page in Chromium, on a daemon with a scripted model."""

import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from urllib.parse import quote

import httpx2
import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

from tercel import Agent, BackendError, Router, Verdict, orbital, tool
from tercel.agent._loop import Run
from tercel.backends import Capabilities
from tercel.daemon import create_app
from tercel.guards import ask
from tercel.storage._tables import sessions, usage
from tercel.testing import ScriptedBackend
from tests.daemon.support import (
    EXTENDED,
    KEY,
    LOOK,
    PATIENCE,
    Talker,
    add,
    chat,
    connect,
    down,
    new_session,
    on_a_socket,
    until,
)
from tests.daemon.test_web_support import (  # noqa: F401
    HOSTILE,
    PHONE,
    browser,
    button,
    flaws,
    tab_to,
    visit,
)

# ruff: noqa: F811


def say(page, text):
    page.get_by_role("textbox", name="Message").fill(text)
    page.keyboard.press("Enter")


def settled(page, *answers):
    expect(page.locator(".answer:visible")).to_have_text(list(answers))
    expect(button(page, "Send")).to_be_enabled()


def card(page, name):
    return page.get_by_role("group", name=f"Call to {name}")


def listed(page):
    return page.locator(".session-name")


def at(session):
    return f"/#/chat/{session['session_id']}"


@orbital
def small_sums(ctx):
    if ctx.call.arguments.get("a", 0) > 100:
        return Verdict.block("Sums stop at 100.", reason="too large")
    return Verdict.allow()


def test_a_call_shows_all_about_it_both_live_and_after_a_reload(serve, visit, monkeypatch):
    route = Run._route

    def with_odds(*arguments):  # A scripted model has none.
        return replace((yield from route(*arguments)), confidence=0.879)

    monkeypatch.setattr(Run, "_route", with_odds)
    script = ["[add(a=19, b=23), add(a=500, b=1)]", "It is 42.\n\n  Déjà 🦅"]
    page = visit(serve(script, live=True, call_orbitals=[small_sums]))
    expect(page.get_by_text("What should the agent do?")).to_be_visible()
    expect(page.get_by_text("No sessions yet.")).to_be_visible()
    assert KEY not in page.url

    say(page, "Add these")

    for _ in range(2):
        settled(page, script[1])
        assert page.locator(".answer").text_content() == script[1]
        done, blocked = card(page, "add").all()
        expect(done.locator("dd")).to_have_text(["a=19b=23", "42", "small_sums allowed the call"])
        expect(done).to_contain_text("Done87% confidence")
        expect(blocked).to_contain_text("Blocked")
        expect(blocked.locator("dd")).to_have_text(
            ["a=500b=1", "Sums stop at 100.", "small_sums blocked the call: too large"]
        )
        expect(listed(page)).to_have_text(["Add these"])
        page.reload()


def test_an_empty_chat_shows_the_tools_and_starts_from_an_example(serve, visit):
    @tool(side_effects=False, examples=["Tide at Brest?", HOSTILE])
    def tide(port: str) -> str:
        """Get the tide at a port."""
        return port

    page = visit(serve(live=True, tools=[tide, add]), viewport=PHONE)

    expect(page.locator(".welcome dt")).to_have_text(["tide", "addSide effects"])
    expect(page.locator(".welcome dd").first).to_have_text("Get the tide at a port.")
    assert flaws(page) == []
    button(page, HOSTILE).click()
    expect(page.get_by_role("textbox", name="Message")).to_have_value(HOSTILE)


def test_a_result_that_no_output_guard_saw_is_shown_only_on_request(serve, visit):
    @orbital
    def hide(ctx):
        return Verdict.rewrite(ctx.message.replace("4242", "****"))

    page = visit(serve(["[add(a=4000, b=242)]", "It is 4242."], live=True, output_orbitals=[hide]))

    say(page, "Add")

    settled(page, "It is ****.")
    expect(page.locator(".turn")).not_to_contain_text("4242")
    card(page, "add").get_by_role("button").click()
    expect(card(page, "add").locator(".result")).to_have_text("4242")


@pytest.mark.parametrize("how", ["stop", "stop and reload", "reload"])
def test_a_stopped_reply_keeps_its_message_which_can_be_sent_anew(serve, visit, how):
    daemon = serve(Talker(["...", "Hello."]), live=True)
    page = visit(daemon, failing=["net::"])

    say(page, "Talk")
    expect(page.locator(".answer")).to_contain_text("Well so so")
    expect(page.locator("#announcer")).to_be_empty()
    if "stop" in how:
        button(page, "Stop").click()
        expect(button(page, "Send anew")).to_be_visible()
    if "reload" in how:
        page.reload()

    expect(page.locator(".turn")).to_contain_text(re.compile("Talk.*Stopped"))
    expect(page.locator(".turn")).not_to_contain_text("failed")
    until(lambda: not daemon.model.talking)
    button(page, "Send anew").click()
    expect(page.locator(".turn").last).to_contain_text("Hello.No tool was run")
    expect(page.locator("#announcer")).to_have_text("Hello.")
    expect(listed(page)).to_have_text(["Talk"])


def test_a_turn_of_another_client_is_followed_to_its_end(serve, visit, pool, mailbox):
    mailbox.may_finish.clear()
    daemon = serve(["[send(text='hi')]", "Sent."], live=True)
    session = {"session_id": new_session(daemon)}
    pool.submit(chat, daemon, "Send it", **session)
    until(lambda: mailbox.sent)
    page = visit(daemon)

    page.goto(at(session))

    expect(page.locator(".turn")).to_contain_text(re.compile("Send it.*Running.*Working"))
    mailbox.may_finish.set()
    settled(page, "Sent.")


def test_stopping_during_a_call_says_that_it_may_have_had_its_effect(serve, visit, mailbox):
    mailbox.may_finish.clear()
    page = visit(serve(["[send(text='hi')]"], live=True))

    say(page, "Send it")
    expect(card(page, "send")).to_contain_text("Running")
    until(lambda: mailbox.sent)
    page.keyboard.press("Escape")

    expect(card(page, "send")).to_contain_text(re.compile("May have run.*had its effect"))
    expect(page.locator(".notice")).to_have_text("Stopped")
    page.reload()
    expect(page.locator(".turn")).to_contain_text(re.compile("May have run.*Stopped\\s*$"))


def test_a_turn_goes_on_while_another_view_is_shown(serve, visit):
    daemon = serve(Talker(["...", "Other."]), live=True)
    page = visit(daemon)
    say(page, "Talk")
    expect(page.locator(".answer")).to_contain_text("Well so")

    page.get_by_role("link", name="New chat").click()
    expect(page.locator(".turn")).to_have_count(0)
    say(page, "Else")
    settled(page, "Other.")
    page.get_by_role("link", name="Talk Running").click()

    expect(button(page, "Stop")).to_be_visible()
    daemon.model.let_go.set()
    settled(page, re.compile("^Well( so)+$"))


@pytest.mark.parametrize(
    ("answer", "state", "sent"), [("Approve", "Done", ["hi"]), ("Deny", "Denied", [])]
)
def test_an_approval_is_answered_after_a_reload(serve, visit, mailbox, answer, state, sent):
    page = visit(serve(["[send(text='hi')]", "Very well."], live=True))
    page.get_by_label("Ask before calls with side effects").check()
    say(page, "Send it")
    expect(page.get_by_role("link", name="Send it Needs approval")).to_be_visible()

    page.reload()
    reason = "This chat asks before calls with side effects."
    expect(card(page, "send").locator("dd")).to_have_text(['text="hi"', reason])
    expect(page.get_by_label("Ask before calls with side effects")).to_be_checked()
    assert mailbox.sent == []
    button(page, answer).click()

    for _ in range(2):
        settled(page, "Very well.")
        expect(card(page, "send").locator(".call-state")).to_have_text(state)
        expect(button(page, answer)).to_have_count(0)
        page.reload()
    assert mailbox.sent == sent


@pytest.mark.parametrize(
    ("typed", "prompts", "sent"),
    [("Yes, please!", 1, ["hi"]), ("no", 1, []), ("yes, but say bye", 2, [])],
)
def test_a_plain_yes_or_no_answers_an_approval(serve, visit, mailbox, typed, prompts, sent):
    page = visit(serve(["[send(text='hi')]", "Very well."], live=True, call_orbitals=[ask()]))
    say(page, "Send it")
    expect(page.get_by_placeholder("Type yes or no")).to_be_visible()

    say(page, typed)

    expect(page.locator(".answer").last).to_have_text("Very well.")
    assert (page.locator(".prompt").count(), mailbox.sent) == (prompts, sent)


def test_asking_before_calls_belongs_to_the_session(serve, visit):
    daemon = serve(["Hello.", "[send(text='hi')]"], live=True)
    first, second = visit(daemon), visit(daemon)
    label = "Ask before calls with side effects"
    first.get_by_label(label).check()
    say(first, "Hi")
    settled(first, "Hello.")
    (session,) = daemon.get("/v1/sessions").json()

    def is_supervised():
        return daemon.get(f"/v1/sessions/{session['id']}").json().get("autonomy") == "supervised"

    until(is_supervised)
    second.goto(first.url)
    expect(second.get_by_label(label)).to_be_checked()
    second.get_by_label(label).uncheck()
    until(lambda: not is_supervised())
    first.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    expect(first.get_by_label(label)).not_to_be_checked()


def test_page_and_daemon_agree_after_a_message_over_an_approval_is_stopped(serve, visit):
    daemon = serve(Talker(["[send(text='a')]", "..."]), live=True, call_orbitals=[ask()])
    page = visit(daemon)
    say(page, "First")
    expect(button(page, "Approve")).to_be_visible()
    say(page, "Talk")
    expect(page.locator(".answer").last).to_contain_text("Well so")

    button(page, "Stop").click()

    for _ in range(2):
        expect(button(page, "Send anew")).to_be_visible()
        expect(page.locator(".turn").first).to_contain_text("No longer waiting for approval")
        assert daemon.get("/v1/approvals").json() == []
        page.reload()


def test_an_approval_outlasts_a_message_that_was_stopped_in_the_queue(serve, visit, pool, mailbox):
    model = Talker(["[send(text='hi')]", "...", "Sent."])
    daemon = serve(model, live=True, options={"concurrency": 1})
    paused = chat(daemon, "Send it", autonomy="supervised")
    other = pool.submit(chat, daemon, "Talk")
    until(lambda: model.talking)
    page = visit(daemon)
    page.goto(at(paused))
    expect(button(page, "Approve")).to_be_visible()
    say(page, "Never mind")
    expect(button(page, "Approve")).to_have_count(0)

    button(page, "Stop").click()

    expect(button(page, "Send anew")).to_be_visible()
    model.let_go.set()
    other.result()
    button(page, "Approve").click()
    settled(page, "Sent.")
    assert mailbox.sent == ["hi"]


def test_some_calls_are_approved_and_their_arguments_are_shown_exactly(serve, visit, mailbox):
    calls = "[send(text='pay \\u202e001'), send(text='b'), add(a=9007199254740993, b=0)]"
    page = visit(serve([calls, "Sent one."], live=True, call_orbitals=[ask()]))

    say(page, "Go")
    exact = ['text="pay \\u202e001"', 'text="b"', "a=9007199254740993b=0"]
    expect(page.locator(".arguments")).to_have_text(exact)
    page.get_by_label("Include call 1").uncheck()
    button(page, "Approve selected").click()

    settled(page, "Sent one.")
    expect(page.locator(".call-state")).to_have_text(["Denied", "Done", "Done"])
    assert mailbox.sent == ["b"]


def test_an_approval_that_is_withdrawn_or_answered_elsewhere_says_so(serve, visit, mailbox):
    script = ["[send(text='a')]", "[send(text='b')]", "Sent."]
    daemon = serve(script, live=True, call_orbitals=[ask()])
    page = visit(daemon, failing=[404])
    say(page, "First")
    expect(button(page, "Approve")).to_be_visible()

    say(page, "Second")
    expect(card(page, "send")).to_contain_text('text="b"')
    expect(page.locator(".turn").first).to_contain_text("No longer waiting for approval")
    (approval,) = daemon.get("/v1/approvals").json()
    daemon.post(f"/v1/approvals/{approval['id']}", json={"approved": True})
    button(page, "Deny").click()

    expect(page.locator(".notice")).to_contain_text("answered or withdrawn somewhere else")
    expect(card(page, "send")).to_contain_text("Done")
    assert mailbox.sent == ["b"]


def test_sessions_are_paged_opened_and_deleted(serve, visit):
    daemon = serve(lambda _: "Noted.", live=True)
    oldest = chat(daemon, "The oldest")
    for number in range(20):
        daemon.post("/v1/sessions", json={"name": f"Session {number}"})
    page = visit(daemon, failing=[404])
    expect(listed(page)).to_have_count(20)

    button(page, "Older sessions").click()
    expect(page.locator("#page")).to_have_text("21–21 of 21")
    page.get_by_role("link", name="The oldest").click()
    settled(page, "Noted.")
    button(page, "Delete The oldest").click()
    button(page, "Cancel").click()
    assert daemon.get("/v1/sessions").headers["X-Total-Count"] == "21"
    button(page, "Delete The oldest").click()
    button(page, "Delete").click()

    expect(listed(page)).to_have_count(20)
    expect(page.get_by_text("What should the agent do?")).to_be_visible()
    assert daemon.get(f"/v1/sessions/{oldest['session_id']}").status_code == 404
    page.goto(at(oldest))
    expect(page.locator(".notice")).to_contain_text("This session is gone")


def test_an_old_session_is_found_renamed_and_kept_in_view(serve, visit):
    title = "Where did I leave the spare key to the garden shed, again?"
    daemon = serve(lambda _: "Under the flowerpot.", live=True)
    chat(daemon, title)
    for number in range(25):
        daemon.post("/v1/sessions", json={"name": f"Session {number}"})
    page = visit(daemon)
    search = page.get_by_label("Search the sessions")

    search.fill("zebra")
    expect(page.get_by_text("No session has those words.")).to_be_visible()
    search.fill("FLOWERPOT")
    expect(listed(page)).to_have_text([title])
    assert listed(page).evaluate("name => name.scrollHeight <= name.clientHeight")
    listed(page).click()
    button(page, "Rename").click()
    page.get_by_label("Name", exact=True).fill("Shed key")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Shed key")).to_be_visible()
    search.fill("")

    expect(listed(page)).to_have_count(21)
    expect(page.get_by_role("link", name="Shed key")).to_be_in_viewport()
    page.get_by_role("link", name="Session 5").click()
    page.reload()
    expect(page.get_by_role("link", name="Session 5")).to_be_in_viewport()


def test_the_list_of_sessions_is_one_stop_for_tab(serve, visit):
    daemon = serve(live=True)
    for number in range(25):
        daemon.post("/v1/sessions", json={"name": f"Session {number}"})
    page = visit(daemon)
    expect(listed(page)).to_have_count(20)

    assert tab_to(page, page.get_by_role("link", name="Memory"), "Shift+Tab") < 10
    tab_to(page, page.get_by_role("link", name="Session 24"))
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Tab")
    expect(button(page, "Delete Session 23")).to_be_focused()


def test_a_long_session_opens_at_its_end_and_loses_no_turn_between_pages(serve, visit):
    # Each turn has four messages but the last, so a page starts within a turn.
    daemon = serve(["[add(a=1, b=1)]"] * 51 + ["[look(word='a')]"], live=True, max_steps=1)
    session = chat(daemon, "Turn 0")
    for number in range(1, 52):
        tools = [LOOK] * (number == 51)
        chat(daemon, f"Turn {number}", session_id=session["session_id"], tools=tools)
    page = visit(daemon)

    page.goto(at(session))
    expect(card(page, "look")).to_be_in_viewport()
    expect(card(page, "look")).to_contain_text("Handed to a client")
    button(page, "Show earlier messages").click()

    expect(page.locator(".prompt")).to_have_text([f"Turn {number}" for number in range(52)])
    expect(card(page, "add")).to_have_count(51)


def test_a_session_of_large_messages_opens_whole(serve, visit, monkeypatch):
    monkeypatch.setattr("tercel.daemon.hawk._sessions._MAX_PAGE_CHARS", 1)
    daemon = serve(["One.", "Two."], live=True)
    session = chat(daemon)
    chat(daemon, session_id=session["session_id"])
    page = visit(daemon)

    page.goto(at(session))

    settled(page, "One.", "Two.")


def test_a_first_turn_that_came_to_nothing_leaves_a_chat_that_works(serve, visit):
    replies = iter([down, lambda _: "Hello."])
    page = visit(serve(lambda prompt: next(replies)(prompt), live=True), failing=[404])
    say(page, "Hi")
    expect(button(page, "Try again")).to_be_visible()

    say(page, "Hi again")

    settled(page, "Hello.")


def test_usage_is_drawn_to_scale_and_given_as_a_table(serve, visit):
    daemon = serve(["[add(a=1, b=1)]", "Two."], live=True)
    page = visit(daemon)
    page.get_by_role("link", name="Usage").click()
    expect(page.get_by_text("No use in this period")).to_be_visible()
    reply = chat(daemon)
    day = time.strftime("%Y-%m-%d", time.gmtime(time.time() - 40 * 86_400))
    amounts = {"requests": 4, "tool_calls": 0, "tokens_in": 123_456_789, "tokens_out": 20}
    with daemon.app.state.daemon.database.write() as connection:
        connection.execute(usage.insert().values(day=day, model=HOSTILE, **amounts))

    page.get_by_label("Period").select_option("90")

    today = ["1", "1", f"{reply['tokens_in']:,}", f"{reply['tokens_out']:,}"]
    cells = page.get_by_role("table", name="By day").get_by_role("cell")
    expect(cells).to_have_text([*today, "4", "0", "123,456,789", "20"])
    expect(page.locator(".totals dd").first).to_have_text("5")
    expect(page.get_by_role("rowheader", name=HOSTILE)).to_be_visible()
    bars = page.get_by_role("img", name="Requests. The most was 4").locator("rect")
    old, new = (bar.bounding_box() for bar in bars.all())
    assert old["height"] == pytest.approx(4 * new["height"]) and old["x"] < new["x"]
    page.set_viewport_size(PHONE)
    assert flaws(page) == []
    boxes = cells.evaluate_all(
        "all => all.map(c => [c.clientHeight, c.scrollWidth - c.clientWidth])"
    )
    assert boxes == [[boxes[0][0], 0]] * 8


def test_usage_counts_an_approval_with_its_request_and_no_denied_call(serve, visit):
    daemon = serve(["[send(text='a'), add(a=1, b=1)]", "Two.", "Hello."], live=True)
    chat(daemon, autonomy="supervised")
    (approval,) = daemon.get("/v1/approvals").json()
    daemon.post(f"/v1/approvals/{approval['id']}", json={"approved": [approval["calls"][1]["id"]]})
    hello = {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}
    assert daemon.post("/v1/chat/completions", json=hello).is_success
    page = visit(daemon)

    page.get_by_role("link", name="Usage").click()

    expect(page.locator(".totals")).to_contain_text("Requests2Tool calls1")


def test_markup_from_any_source_stays_text_and_fits_a_phone(serve, visit):
    text = HOSTILE + "W" * 200

    @tool
    def echo(value: dict) -> str:
        """Say it back."""
        return text * 5

    def crash() -> str:
        """Fail."""
        raise ValueError(text)

    def refuse(_prompt):
        raise BackendError("E_BACKEND_PROTOCOL", text, hint=text)

    asking = orbital(lambda ctx: Verdict.ask(text), name="asking")
    noting = orbital(lambda ctx: Verdict.block(reason=text), name=HOSTILE, observe=True)
    replies = iter([f"[echo(value={ {text: [text]}!r}), crash()]", text])
    daemon = serve(
        lambda prompt: next(replies, None) or refuse(prompt),
        live=True,
        tools=[echo, crash],
        call_orbitals=[asking],
        input_orbitals=[noting],
    )
    page = visit(daemon, viewport=PHONE)

    def check(*selectors):
        for selector in selectors:
            expect(page.locator(selector).last).to_contain_text(HOSTILE[:50])
        assert page.locator("#planted, body script, img[src=x]").count() == 0
        assert flaws(page) == []

    say(page, text)
    check(".prompt", ".approval .arguments", ".approval .chip", ".turn-foot strong")
    button(page, "Approve selected").click()
    settled(page, text)
    page.reload()
    page.get_by_role("button", name="Show all").click()
    expect(card(page, "echo").locator(".result")).to_have_text(text * 5)
    check(".answer", ".result", ".turn-foot bdi", "#chat-title")
    say(page, "Again")
    check(".notice", "#announcer")
    button(page, "Menu").click()
    check(".session-name")
    page.get_by_role("button", name="Delete").click()
    check("#dialog-text")


@pytest.mark.parametrize("narrow", [False, True], ids=["desktop", "phone"])
def test_the_keyboard_is_enough(serve, visit, mailbox, narrow):
    daemon = serve(["[send(text='hi')]", "Sent."], live=True)
    page = visit(daemon, **{"viewport": PHONE} if narrow else {})
    keys, box = page.keyboard, page.get_by_role("textbox", name="Message")

    def use(target, key="Enter"):
        tab_to(page, target, "Shift+Tab")
        keys.press(key)

    def in_sidebar(target):
        if narrow:
            use(button(page, "Menu"))
        use(target)

    expect(box).to_be_focused()
    keys.press("Tab")
    keys.press("Space")
    keys.press("Shift+Tab")
    keys.type("Send")
    keys.press("Shift+Enter")
    keys.type("it\n")
    expect(page.locator("#announcer")).to_contain_text("Approve send(text=")
    expect(box).to_be_focused()  # A stray Enter must not approve.
    use(button(page, "Approve"))
    settled(page, "Sent.")
    expect(box).to_be_focused()
    assert mailbox.sent == ["hi"] and page.locator(".prompt").text_content() == "Send\nit"

    in_sidebar(page.get_by_role("link", name="Usage"))
    expect(page.get_by_role("heading", name="Usage")).to_be_focused()
    in_sidebar(page.get_by_role("link", name="Send it"))
    settled(page, "Sent.")
    use(button(page, "Skip to content"))
    expect(box).to_be_focused()
    in_sidebar(button(page, "Delete Send it"))
    expect(button(page, "Cancel")).to_be_focused()
    keys.press("Tab")
    keys.press("Enter")
    expect(page.get_by_text("No sessions yet.")).to_be_visible()
    expect(page.get_by_role("heading", name="Sessions")).to_be_focused()


def test_a_missing_or_wrong_key_is_asked_for(serve, visit):
    daemon = serve(["Hello."], live=True)
    page = visit(daemon, "/", failing=[401], viewport=PHONE)
    field, fault = page.get_by_label("Key", exact=True), page.get_by_role("alert")
    expect(field).to_be_focused()
    expect(fault).to_be_empty()

    page.keyboard.type("wröng ключ\n")
    expect(fault).to_contain_text("That key was refused")
    assert flaws(page) == []
    field.fill(f" {daemon.base_url}/#key={KEY} ")
    page.keyboard.press("Enter")

    say(page, "Hi")
    settled(page, "Hello.")


def test_a_new_link_in_the_same_tab_keeps_the_place_and_the_draft(serve, visit):
    daemon = serve(["Hello."], live=True)
    page = visit(daemon, failing=[401])
    say(page, "Hi")
    settled(page, "Hello.")
    page.get_by_role("textbox", name="Message").fill("Half a thought")
    address = page.url

    key = daemon.app.state.access.key = "a+b/c=%&#"
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("That key was refused")
    page.goto(f"/#key={quote(key, safe='')}")

    settled(page, "Hello.")
    expect(page.get_by_role("textbox", name="Message")).to_have_value("Half a thought")
    assert page.url == address


def test_a_keyless_daemon_under_a_prefix_serves_the_page(visit):
    app = create_app(Agent([add], model=ScriptedBackend(["Hello."])), keyless=True)
    with on_a_socket(Starlette(routes=[Mount("/agent", app)])) as daemon:
        page = visit(daemon, "/agent/")
        say(page, "Hi")
        settled(page, "Hello.")
        page.close()


def test_a_model_that_is_loading_or_has_failed_is_shown(serve, visit, monkeypatch):
    may_end = threading.Event()
    monkeypatch.setattr(Router, "prepare", lambda *_: down(may_end.wait(PATIENCE)))
    monkeypatch.setattr(ScriptedBackend, "capabilities", Capabilities(raw=True))
    page = visit(serve(live=True), failing=[503])

    expect(page.get_by_role("status")).to_contain_text("The model is loading.")
    assert flaws(page) == []
    may_end.set()

    expect(page.get_by_role("status")).to_contain_text(
        "The model failed with E_BACKEND_UNREACHABLE"
    )


def test_a_reply_that_was_lost_is_fetched_again_without_running_its_tools(serve, visit, mailbox):
    daemon = serve(["[send(text='hi')]", "Sent."], live=True)
    page = visit(daemon, failing=["net::"])
    expect(page.locator("#status")).to_have_text("Ready")

    def lose(route):
        if (request := route.request).method == "POST":
            daemon.post("/v1/chat", content=request.post_data, headers=request.headers)
        route.abort()

    page.route("**/v1/**", lose)
    say(page, "Send it")
    expect(page.get_by_role("status")).to_contain_text("The daemon does not answer.")
    expect(button(page, "Try again")).to_be_visible()
    assert flaws(page) == [] and mailbox.sent == ["hi"]
    page.unroute("**/v1/**")

    expect(page.get_by_role("status")).to_be_empty()
    expect(listed(page)).to_have_text(["Send it"])
    button(page, "Try again").click()
    settled(page, "Sent.")
    assert mailbox.sent == ["hi"]


PROGRAM = """
import sys, threading
import uvicorn
from tercel import Agent
from tercel.daemon import create_app
from tests.daemon.support import KEY, Talker

def pay() -> None:
    "Pay."
    threading.Event().wait()

agent = Agent([pay], model=Talker([sys.argv[2]]))
uvicorn.run(create_app(agent, api_key=KEY), port=int(sys.argv[1]), log_level="critical")
"""


def test_a_turn_is_tried_again_after_a_crash_but_a_call_that_may_have_run_asks(visit, serve):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    daemon = connect(f"http://127.0.0.1:{port}")

    def is_up():
        with suppress(httpx2.TransportError):
            return daemon.get("/v1/health")

    @contextmanager
    def until_killed(reply):
        with subprocess.Popen([sys.executable, "-c", PROGRAM, str(port), reply]) as process:
            try:
                until(is_up)
                yield
            finally:
                process.kill()

    def stored():
        session = page.url.rpartition("/")[2]
        return daemon.get(f"/v1/sessions/{session}/messages", headers=EXTENDED).text

    def let_holds_lapse():
        with serve().app.state.daemon.database.write() as connection:
            connection.execute(sessions.update().values(held_until=0))

    with until_killed("..."):
        page = visit(daemon, failing=["net::", 409])
        say(page, "Pay")
        expect(page.locator(".answer")).to_contain_text("Well so")
    expect(page.locator("#status")).to_have_text("Offline")
    expect(page.locator(".turn")).to_contain_text(re.compile("Well so.*No answer from the daemon"))
    let_holds_lapse()
    with until_killed("[pay()]"):
        button(page, "Try again").click()
        expect(card(page, "pay")).to_contain_text("Running")
        until(lambda: "E_INTERRUPTED" in stored())
    let_holds_lapse()
    with until_killed("Hello."), closing(daemon):
        button(page, "Try again").click()
        for _ in range(2):
            expect(page.locator(".call-state")).to_have_text(["May have run", "Needs approval"])
            expect(page.locator(".turn").last).to_contain_text("Interrupted")
            page.reload()
        page.close()


def test_a_full_queue_keeps_the_message_and_the_approval(serve, visit, pool, mailbox):
    model = Talker(["[send(text='hi')]", "...", "Sent."])
    daemon = serve(model, live=True, options={"concurrency": 1, "max_queue": 0})
    paused = chat(daemon, "Send it", autonomy="supervised")
    other = pool.submit(chat, daemon, "Talk")
    until(lambda: model.talking)
    page = visit(daemon, failing=[429])

    say(page, "Hi")
    expect(page.locator(".turn")).to_contain_text(re.compile("Hi.*busy.*Try again in 1 second"))
    page.goto(at(paused))
    button(page, "Approve").click()
    expect(page.locator(".notice")).to_contain_text("The daemon is busy")
    model.let_go.set()
    other.result()
    button(page, "Approve").click()

    settled(page, "Sent.")
    assert mailbox.sent == ["hi"]
