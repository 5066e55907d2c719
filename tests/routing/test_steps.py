"""Jobs of several steps, and replies that say only what happened."""

import json

import pytest

from tercel import Agent, Limits, Message, Router, TextDelta, Tool, guards, tool
from tercel.routing import excerpt
from tests.routing.doubles import PROSE, Fixed, Planning, Wishful, Words, calls

FIND, GET = '[find_orders(product="lamp")]', 'get_order(order_id="A-12")'
CANCEL = 'cancel_order(order_id="A-12")'
IF_UNPAID = "Cancel order A-12 if it is unpaid"
BRANCHES = "Condition: A-12 is unpaid\nTrue: cancel order A-12\nFalse: nothing"


@pytest.fixture
def shop():
    """Tools, with the ids that `find_orders` gives and those that were cancelled."""

    class Shop(list):
        found = ("A-12",)
        cancelled = ()

    @tool(side_effects=False)
    def find_orders(product: str) -> list[str]:
        """Find the orders for a product."""
        return list(made.found)

    @tool(side_effects=False)
    def get_order(order_id: str) -> str:
        """Show an order."""
        return "paid, 6.61387 kg"

    @tool(destructive=True)
    def cancel_order(order_id: str, force: bool = False) -> str:
        """Cancel an order."""
        if order_id == "B-99" and not force:
            raise ValueError("it has shipped")
        made.cancelled += (order_id,)
        return f"Order {order_id} is cancelled"

    made = Shop([find_orders, get_order, cancel_order])
    return made


def agent(model, tools, max_steps=4, **options):
    return Agent(tools, model=model, encoder=Words(), max_steps=max_steps, **options)


@pytest.fixture(autouse=True)
def sure_checks(monkeypatch):
    """A call is as wanted as the check says, and its values are right."""
    weights = {"wanted": {"described": 5}, "right": {"bias": 9}, "implied": {"mentioned": 5}}
    weights |= {name: {} for name in ("worth_checking", "declined", "lacking")}
    monkeypatch.setattr("tercel.routing.decide._confidence._weights", lambda: {"in_words": weights})


def streamed(assistant, request):
    *events, last = assistant.stream(request)
    assert "".join(e.text for e in events if isinstance(e, TextDelta)) == last.result.text
    return last.result


class TestConditions:
    @pytest.mark.parametrize(("no", "cancelled"), [((), ("A-12",)), (["facts"], ())])
    def test_a_side_effect_waits_for_the_read_and_for_what_that_shows(self, shop, no, cancelled):
        replies = f"[{GET}, {CANCEL}]", f"[{CANCEL}]"
        model = Planning(*replies, yes=["conditional", "change"], no=no, branches=BRANCHES)

        result = streamed(agent(model, shop), IF_UNPAID)

        assert (shop.cancelled, result.calls[0].name) == (cancelled, "get_order")
        assert result.text.endswith("I have not changed anything.") != bool(cancelled)

    def test_the_other_branch_is_taken_when_the_results_say_no(self, shop):
        other, branches = 'cancel_order(order_id="C-3")', BRANCHES.replace("nothing", "cancel C-3")
        replies = f"[{GET}, {CANCEL}]", f"[{other}]"
        model = Planning(*replies, yes=["conditional", "change"], no=["facts"], branches=branches)

        agent(model, shop).run(f"{IF_UNPAID}, or else C-3")

        assert shop.cancelled == ("C-3",)
        assert any("User: cancel C-3" in prompt for prompt in model.prompts)

    @pytest.mark.parametrize("answers", [{"facts": "Perhaps."}, {"branches": "Condición: A-12"}])
    def test_where_the_condition_stays_in_doubt_the_user_is_asked(self, shop, answers):
        replies, yes = (f"[{GET}, {CANCEL}]", f"[{CANCEL}]"), ["conditional", "change"]
        model = Planning(*replies, yes=yes, **{"branches": BRANCHES} | answers)

        result = agent(model, shop).run(IF_UNPAID)

        assert (result.status, shop.cancelled) == ("clarify", ())
        assert result.text.startswith("Get order (order id: “A-12”): paid")

    def test_a_read_that_failed_does_not_make_the_condition_false(self, shop):
        @tool(side_effects=False)
        def get_order(order_id: str) -> str:
            """Show an order."""
            raise TimeoutError("no answer")

        unless = "Condition: A-12 is paid\nTrue: Nothing.\nFalse: cancel order A-12"
        replies, yes = (f"[{GET}, {CANCEL}]", f"[{CANCEL}]"), ["conditional", "change"]
        model = Planning(*replies, yes=yes, no=["facts"], branches=unless)

        result = agent(model, [get_order, shop[2]]).run("Cancel order A-12 unless it is paid")

        assert (result.status, shop.cancelled) == ("clarify", ())
        assert "no answer" in result.text

    def test_a_no_that_rests_on_an_empty_result_needs_the_users_yes(self, shop):
        shop.found, branches = (), "Condition: lamps are free\nTrue: nothing\nFalse: cancel A-12"
        yes = ["conditional", "change"]
        model = Planning(FIND, f"[{CANCEL}]", yes=yes, no=["facts"], branches=branches)

        result = agent(model, shop).run("Cancel order A-12 unless the lamp is free")

        assert (result.status, shop.cancelled) == ("clarify", ())

    def test_a_read_that_cannot_take_the_value_is_not_tried(self, shop):
        schema = {"properties": {"order_id": {"enum": ["B-1"]}}, "required": ["order_id"]}
        peek = Tool("peek", "Peek.", parameters=schema, function=dict, side_effects=False)
        model = Planning(f"[{CANCEL}]", yes=["conditional", "change"])

        assert agent(model, [peek, shop[2]]).run(IF_UNPAID).status == "clarify"

    def test_with_one_step_it_is_not_made_and_that_is_said(self, shop):
        model = Fixed(f"[{GET}, {CANCEL}]", yes=["conditional"])

        result = agent(model, shop, max_steps=1).run(IF_UNPAID)

        assert shop.cancelled == ()
        assert result.text.endswith("Not done: cancel order (order id: “A-12”).")

    def test_a_model_that_skips_the_read_is_sent_back_to_it(self, shop):
        model = Wishful({f"[{CANCEL}]": 9, f"[{GET}]": 1}, conditional=4)

        decision = Router(model, encoder=Words()).decide(IF_UNPAID, shop, chain=True)

        assert calls(decision) == [("get_order", {"order_id": "A-12"})]

    def test_where_nothing_can_show_the_condition_the_user_is_asked(self, shop):
        result = agent(Fixed(f"[{CANCEL}]", yes=["conditional"]), shop[2:]).run(IF_UNPAID)

        assert (result.status, shop.cancelled) == ("clarify", ())

    def test_independent_calls_share_a_step_and_a_simple_request_is_not_planned(self, shop):
        model = Fixed(f'[get_order(order_id="C-3"), {CANCEL}]', "[]", yes=["change"])

        result = agent(model, shop).run("Show order C-3, and cancel order A-12")

        assert [len(message.calls) for message in result.messages if message.calls] == [2]
        assert "branches" not in model.checks


class TestLookups:
    def test_a_name_is_not_passed_as_an_id(self, shop):
        model = Wishful({'[cancel_order(order_id="lamp")]': 9, FIND: 1})

        decision = Router(model, encoder=Words()).decide("Cancel the lamp", shop, chain=True)

        assert calls(decision) == [("find_orders", {"product": "lamp"})]

    def test_with_nothing_to_search_by_the_user_is_asked(self, shop):
        model = Wishful({"[cancel_order(order_id=None)]": 9, '[find_orders(product="order")]': 1})

        decision = Router(model, encoder=Words()).decide("Cancel an order", shop[::2], chain=True)

        assert decision.kind == "clarify"

    def test_a_listing_that_is_like_the_request_is_read_first(self, shop):
        listing = Tool("list_orders", "List the lamp orders.", side_effects=False)
        model = Wishful({"[cancel_order(order_id=None)]": 9, FIND: 1})

        router = Router(model, encoder=Words())
        decision = router.decide("Cancel the lamp orders", [*shop, listing], chain=True)

        assert calls(decision) == [("list_orders", {})]

    def test_the_words_for_a_thing_become_a_request_of_their_own(self, shop):
        model = Planning("[cancel_order(order_id=None)]", FIND, thing="the lamp order")

        router = Router(model, encoder=Words())
        decision = router.decide("I am moving, so cancel the lamp order", shop, chain=True)

        assert calls(decision) == [("find_orders", {"product": "lamp"})]
        assert "User: Find the lamp order" in model.prompts[-1]

    def test_only_the_reads_that_deal_in_the_thing_may_find_it(self, shop):
        people = Tool("find_person", "Find a person.", side_effects=False)
        model = Wishful({'[cancel_order(order_id="lamp")]': 99, "[find_person()]": 9, FIND: 1})

        router = Router(model, encoder=Words())
        decision = router.decide("Cancel the lamp", [people, *shop], chain=True)

        assert calls(decision) == [("find_orders", {"product": "lamp"})]

    def test_a_search_for_several_words_is_tried_again_with_one(self, shop):
        shop.found = ()
        model = Planning('[find_orders(product="brass lamp")]', "[]", key_word="lamp")

        result = agent(model, shop).run("Find the brass lamp")

        assert [one.arguments["product"] for one in result.calls] == ["brass lamp", "lamp"]

    @pytest.mark.parametrize(("no", "cancelled"), [([], ("A-12",)), (["facts"], ())])
    def test_what_the_wider_search_finds_must_fit_the_request(self, shop, no, cancelled):
        @tool(side_effects=False)
        def find_orders(product: str) -> list[dict]:
            """Find the orders for a product."""
            return [{"id": "A-12", "product": "paper lamp"}] * (product == "lamp")

        replies = '[find_orders(product="brass lamp")]', f"[{CANCEL}]", "[]"
        model = Planning(*replies, no=no, key_word="lamp", thing="the brass lamp")

        agent(model, [find_orders, shop[2]]).run("Cancel the brass lamp")

        assert shop.cancelled == cancelled

    def test_a_tool_that_may_change_things_is_not_run_again_with_one_word(self):
        notes = []

        def log_note(text: str) -> None:
            """Log a note."""
            notes.append(text)

        model = Planning('[log_note(text="buy milk")]', "[]", key_word="milk")

        agent(model, [log_note]).run("Note: buy milk")

        assert notes == ["buy milk"]

    def test_of_two_searches_the_one_that_found_nothing_is_told_too(self, shop):
        @tool(side_effects=False)
        def find_orders(product: str) -> list[str]:
            """Find the orders for a product."""
            return ["A-12"] * (product == "desk")

        both = '[find_orders(product="lamp"), find_orders(product="desk")]'
        model = Fixed(both, f"[{CANCEL}]", "[]", yes=["change"])

        result = agent(model, [find_orders, shop[2]]).run("Cancel the lamp and the desk")

        assert "“lamp”): Nothing was found." in result.text

    def test_an_empty_reply_is_repaired(self, shop):
        assert agent(Planning("", f"[{GET}]", "[]"), shop).run("Show order A-12").calls

    def test_no_conversation_has_a_say_in_whether_a_tool_only_reads(self):
        model = Fixed("[sync()]", "[]")

        agent(model, [Tool("sync", "Sync.", function=lambda: 1)]).run("Sync the zebras")

        (asked,) = (prompt for prompt in model.prompts if "only look something up" in prompt)
        assert "zebras" not in asked

    def test_a_description_of_what_was_not_found_is_not_passed_on(self, shop):
        shop.found, dropped = (), []

        def drop_order(order: str) -> None:
            """Drop an order."""
            dropped.append(order)

        replies = FIND, '[drop_order(order="my lamp")]'
        model = Planning(*replies, yes=["change"], no=["reads"])

        result = agent(model, [shop[0], drop_order]).run("Drop my lamp")

        assert (dropped, "Nothing was found." in result.text) == ([], True)

    def test_one_that_finds_nothing_ends_the_job(self, shop):
        shop.found = ()

        result = agent(Fixed(FIND, f"[{CANCEL}]", yes=["change"]), shop).run("Cancel the lamp")

        assert (result.status, shop.cancelled) == ("final", ())
        assert "Nothing was found." in result.text

    @pytest.mark.parametrize("others", ["", ', cancel_order(order_id="A-13")'])
    def test_one_that_finds_several_asks_which(self, shop, others):
        shop.found = ("A-12", "A-13")
        model = Fixed(FIND, f"[{CANCEL}{others}]", yes=["change"], asks="Which one?")

        result = agent(model, shop).run("Cancel the lamp")

        assert (result.text, shop.cancelled) == ("Which one (A-12 or A-13)?", ())

    @pytest.mark.parametrize("later", ["[]", '[cancel_order(order_id="A-13")]'])
    def test_each_item_of_a_loop_is_checked_by_itself(self, shop, later):
        def facts(asked):
            return "No." if "“A-13”" in asked else "Yes."

        shop.found = ({"id": "A-12", "after": "A-130"}, {"id": "A-13", "after": "A-120"})
        both = f'[{CANCEL}, cancel_order(order_id="A-13")]'

        model = Fixed(
            FIND, both, later, yes=["several"], facts=facts, thing="the unpaid lamp orders"
        )

        agent(model, shop).run("Cancel the unpaid lamp orders")

        assert shop.cancelled == ("A-12",)

    @pytest.mark.parametrize(("words", "count"), [("the orders", 0), ("the lamp orders", 2)])
    def test_items_that_cannot_be_told_apart_need_a_yes(self, shop, words, count):
        shop.found = ({"id": "A-12", "paid": False}, {"id": "A-13", "paid": True})
        both = f'[{CANCEL}, cancel_order(order_id="A-13")]'
        model = Fixed(FIND, both, "[]", yes=["several"], thing=words)

        result = agent(model, shop).run("Cancel the lamp orders")

        assert (len(shop.cancelled), result.status == "clarify") == (count, not count)

    def test_the_end_of_the_steps_is_told_with_what_is_left(self, shop):
        shop.found = ("A-12", "A-13")
        model = Fixed(FIND, f"[{CANCEL}]", '[cancel_order(order_id="A-13")]', yes=["several"])

        result = agent(model, shop, max_steps=2).run("Cancel every lamp order")

        assert shop.cancelled == ("A-12",)
        assert result.text.endswith("after 2 steps. Not done: cancel order (order id: “A-13”).")

    def test_an_error_is_not_got_round_by_force(self, shop):
        tries = '[cancel_order(order_id="B-99")]', '[cancel_order(order_id="B-99", force=True)]'

        result = agent(Fixed(*tries, yes=["implied"]), shop).run("Cancel order B-99")

        assert (result.status, shop.cancelled) == ("final", ())
        assert "it has shipped" in result.text

    def test_a_word_that_a_tool_did_not_know_is_looked_up(self, shop):
        def drop_order(order: str) -> str:
            """Drop an order."""
            return {"A-12": "dropped"}[order]

        replies = '[drop_order(order="lamp")]', FIND, '[drop_order(order="A-12")]', "[]"

        result = agent(Planning(*replies, no=["reads"]), [shop[0], drop_order]).run("Drop the lamp")

        assert [one.result for one in result.calls[1:]] == [["A-12"], "dropped"]

    def test_what_failed_is_not_tried_again_after_a_mere_lookup(self, shop):
        failing = '[cancel_order(order_id="B-99")]'

        result = agent(Fixed(failing, FIND, failing), shop).run("Cancel order B-99, the lamp")

        assert [one.name for one in result.calls] == ["cancel_order", "find_orders"]

    def test_after_an_error_a_tool_that_destroys_needs_a_yes(self, shop):
        purge = Tool("purge", "Purge an order.", function=shop.clear, destructive=True)

        result = agent(Fixed('[cancel_order(order_id="B-99")]', "[purge()]"), [*shop, purge]).run(
            "Cancel order B-99"
        )

        assert (result.status, len(shop)) == ("clarify", 3)


class TestReplies:
    def test_a_change_is_told_from_the_record_and_not_by_the_model(self, shop):
        model = Fixed(FIND, f"[{CANCEL}]", "[]", "I also refunded you.", yes=["unfinished"])

        result = streamed(agent(model, shop), "Cancel the lamp order, and refund me")

        assert result.text == "Order A-12 is cancelled\nI have done nothing else."

    @pytest.mark.parametrize("replies", [["[]", "Your pizza is coming."], ["It is coming. Enjoy!"]])
    def test_with_no_call_nothing_is_claimed_and_the_tools_are_named(self, shop, replies):
        result = streamed(agent(Fixed(*replies, yes=["change"]), shop), "Order me a pizza")

        assert result.text == (
            "I have not done anything. This is what I can do: find orders, get order, cancel order."
        )

    def test_the_end_of_the_steps_tells_every_change_and_streams_no_question(self, shop):
        replies = f"[{CANCEL}]", '[cancel_order(order_id="C-3")]', "[cancel_order(order_id=None)]"

        *events, last = agent(Fixed(*replies), shop, max_steps=2).stream(
            "Cancel A-12, C-3 and more"
        )

        assert not [event for event in events if isinstance(event, TextDelta)]
        assert all(words in last.result.text for words in ("A-12 is", "C-3 is", "Not done"))

    @pytest.mark.parametrize("result", [None, "error.log is deleted"])
    def test_a_change_that_worked_is_neither_an_error_nor_an_empty_lookup(self, shop, result):
        tidy = Tool("tidy", "Tidy up.", function=lambda: result, destructive=True)
        model = Fixed("[tidy()]", "[cancel_order(order_id=None)]")

        asked = agent(model, [tidy, *shop]).run("Tidy up, and cancel an order")

        assert (asked.status, "error:" in asked.text) == ("clarify", False)

    def test_a_declined_call_is_told_as_that(self, shop):
        guarded = agent(
            Fixed(f"[{CANCEL}]", "[]"), shop, call_orbitals=[guards.ask()], approve=lambda *_: False
        )

        assert guarded.run("Cancel order A-12").text.endswith("since you declined it.")

    @pytest.mark.parametrize(
        ("prose", "kept"),
        [
            ("A-12 is paid. It weighs 6.61387 kg.", "A-12 is paid. It weighs 6.61387 kg."),
            ("It is paid. It weighs about six and a half kilos.", "It is paid.\n"),
            ("It is paid, as is B-77.", ""),
            ('Its note says "leave at the door".', ""),
        ],
    )
    def test_figures_ids_and_quotations_are_the_results_own(self, shop, prose, kept):
        result = streamed(agent(Fixed(f"[{GET}]", "[]", prose), shop), "Show order A-12")

        record = "Get order (order id: “A-12”): paid, 6.61387 kg"
        assert result.text == (prose if kept == prose else kept + record)

    def test_no_output_is_invented_for_a_read_that_was_refused(self, shop):
        model = Fixed(f"[{GET}]", "It came to 45 dollars.", no=["wanted"])

        assert "45" not in streamed(agent(model, shop, max_steps=1), "Order A-12").text

    def test_the_model_still_answers_from_what_it_knows(self, shop):
        result = agent(Fixed("[]", "In 1603."), shop).run("When was Hamlet printed?")

        assert result.text == "In 1603."

    def test_our_own_sentences_come_in_the_users_language(self, shop):
        model = Fixed("[]", yes=["change"], no=["english"], asks="No he hecho nada. Puedo:")

        assert agent(model, shop).run("Pide una pizza").text.startswith("No he hecho nada.")

    def test_a_message_after_a_stopped_reply_is_the_one_to_answer(self, shop):
        model = Fixed("[]")

        agent(model, shop).run("And 7 kg?", history=[Message("user", "3 kg in pounds?")])

        assert all("stopped this reply" in prompt for prompt in model.prompts)


class TestPendingQuestion:
    def asked(self, shop, **options):
        model = Fixed(f"[{CANCEL}]", **options)
        return agent(model, shop, min_confidence=1).run("Cancel order A-12")

    def test_a_yes_makes_the_calls_that_it_holds_whatever_its_words(self, shop):
        asked = self.asked(shop, no=["english"], asks="¿Cancelo el pedido?")
        history = json.loads(json.dumps([message.to_dict() for message in asked.messages]))

        agent(Fixed("[]"), shop, max_steps=1, min_confidence=1).run("Sí", history=history)

        assert asked.text == "¿Cancelo el pedido (cancel order (order id: “A-12”))?"
        assert shop.cancelled == ("A-12",)

    def test_a_yes_that_changes_a_value_is_asked_about_again(self, shop):
        model, history = Fixed('[cancel_order(order_id="C-3")]'), self.asked(shop).messages

        result = agent(model, shop, min_confidence=1).run("Yes, but C-3", history=history)

        assert (result.status, shop.cancelled) == ("clarify", ())

    def test_a_yes_to_a_part_makes_no_other(self, shop):
        both = Fixed(f'[{CANCEL}, cancel_order(order_id="C-3")]')
        history = agent(both, shop, min_confidence=1).run("Cancel A-12 and C-3").messages

        agent(Fixed(f"[{CANCEL}]"), shop, max_steps=1).run("Yes, but only A-12", history=history)

        assert shop.cancelled == ("A-12",)

    def test_a_yes_is_not_spent_on_a_lookup(self, shop):
        model = Wishful(f"[{CANCEL}]", conditional=4, unfinished=-4)

        agent(model, shop).run("Yes", history=self.asked(shop).messages)

        assert shop.cancelled == ("A-12",)

    def passing_over(self, shop, request, second):
        """While the question is in sight, the model writes its call again, and no check agrees."""

        def wanted(prompt):
            return "No." if "Do you want me to" in prompt else "Yes."

        model = Fixed(f"[{CANCEL}]", second, no=["agreed"], wanted=wanted)
        return agent(model, shop, max_steps=1).run(request, history=self.asked(shop).messages)

    def test_a_new_request_in_place_of_an_answer_is_looked_up(self, shop):
        result = self.passing_over(shop, "Any orders for a lamp?", FIND)

        assert (calls(result), shop.cancelled) == ([("find_orders", {"product": "lamp"})], ())

    def test_nothing_is_changed_with_the_question_out_of_sight(self, shop):
        result = self.passing_over(shop, "No, leave A-12", f"[{CANCEL}]")

        assert (result.calls, shop.cancelled) == ([], ())

    def test_a_client_that_keeps_only_the_text_can_still_say_yes(self, shop):
        history = [Message(one.role, one.content) for one in self.asked(shop).messages]

        agent(Fixed(f"[{CANCEL}]"), shop, max_steps=1, min_confidence=1).run("Ok", history=history)

        assert shop.cancelled == ("A-12",)


class TestAfterALookup:
    def test_an_earlier_turns_change_is_not_offered_again(self, shop):
        history = agent(Fixed(f"[{CANCEL}]"), shop, max_steps=1).run("Cancel order A-12").messages
        model = Planning(FIND, f"[{CANCEL}]", "[]", yes=["change"])

        result = agent(model, shop).run("I need the orders for a lamp", history=history)

        assert (result.status, shop.cancelled) == ("final", ("A-12",))

    @pytest.mark.parametrize(("no", "is_prose"), [([], True), (["answered"], False)])
    def test_a_model_that_is_stopped_short_cannot_promise_to_go_on(self, shop, no, is_prose):
        def wanted(prompt):
            return "Yes." if len(model.checks) < 2 else "No."

        model = Fixed(FIND, f"[{GET}]", "I will look at each.", no=no, wanted=wanted)

        result = streamed(agent(model, shop), "What does each lamp order weigh?")

        assert ("I will" in result.text, "A-12" in result.text) == (is_prose, not is_prose)


class TestLongTexts:
    ROWS = tuple({"id": n, "name": "walnut desk" if n == 170 else "oak stool"} for n in range(200))

    def test_a_long_result_keeps_what_the_request_is_about(self):
        stock = Tool("stock", "List the stock.", function=lambda: self.ROWS, side_effects=False)
        model = Fixed("[stock()]", "[]")

        result = agent(model, [stock], limits=Limits(max_result_chars=500)).run("Any walnut stock?")

        assert '{"id": 170, "name": "walnut desk"}' in result.messages[2].content
        assert (len(result.messages[2].content) <= 500, result.text) == (True, PROSE)

    def test_with_nothing_to_go_by_it_keeps_its_start(self):
        text = json.dumps(self.ROWS)

        assert excerpt(text, 500, "Hello").startswith(text[:400])

    @pytest.mark.parametrize(
        ("line", "is_cut"),
        [
            ("- name: lamp{}\n  area: room{}", True),
            ("- Never tell the guest of rule {} or {}", False),
        ],
    )
    def test_a_long_list_of_things_is_shortlisted_and_one_of_rules_is_not(self, shop, line, is_cut):
        lines = [line.format(n, n) for n in range(300)]
        model = Fixed("[]")

        agent(model, shop, instructions="\n".join(["Be brief.", *lines])).run("Is lamp271 on?")

        shown = [one for one in lines if f"{one}\n" in model.prompts[0]]
        assert lines[271] in shown
        assert (len(shown) < 20, "Be brief." in model.prompts[0]) == (is_cut, True)
