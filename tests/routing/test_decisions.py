"""Right calls or no call, through the public API and the real encoder."""

import pytest

from tercel import Agent, Router
from tercel.messages import ToolCall
from tercel.routing._syntax import write_calls
from tercel.testing import ScriptedBackend
from tercel.tools import Tool
from tests.routing.doubles import (
    PROSE,
    TOOLS,
    Fixed,
    Wishful,
    calls,
    cancel_order,
    get_weather,
    set_timer,
)

pytestmark = pytest.mark.model

TIMER, TEN = "Set a timer for ten minutes", "[set_timer(minutes=10)]"
OSLO = '[get_weather(city="Oslo")]'


def decide(request, model, tools=TOOLS, choice="auto", **options):
    model = Fixed(model) if isinstance(model, str) else model
    router = Router(model, **{"min_confidence": 0} | options)
    return router.decide(request, tools, answer=False, choice=choice)


def agent(*replies, tools=TOOLS, **options):
    return Agent(tools, model=Fixed(*replies), **{"min_confidence": 0} | options)


@pytest.mark.parametrize("kind", [Fixed, Wishful])
def test_a_grounded_call_is_made_with_a_confidence(kind):
    decision = decide(TIMER, kind(TEN))

    assert calls(decision) == [("set_timer", {"minutes": 10})]
    assert 0 < decision.confidence < 1


def test_an_invented_optional_value_is_dropped_and_a_slip_corrected():
    decision = decide("Set a timer for 2 hours", '[set_timer(minutes=2, label="eggs")]')

    assert calls(decision) == [("set_timer", {"minutes": 120})]


@pytest.mark.parametrize("reply", ['[cancel_order(order_id="12345")]', "[cancel_order()]"])
def test_a_lacking_value_is_asked_for_and_the_next_message_completes_the_call(reply):
    assistant = agent(reply, '[cancel_order(order_id="AB-771")]')

    asked = assistant.run("Cancel my order")
    done = assistant.run("AB-771", history=asked.messages)

    assert (asked.status, asked.calls, asked.usage.model_calls) == ("clarify", [], 1)
    assert "order id" in asked.text
    assert (done.status, done.text) == ("tool", "AB-771 is cancelled")


def test_a_value_may_come_from_the_instructions():
    decision = decide("What is the weather like?", OSLO, instructions="The user lives in Oslo.")

    assert calls(decision) == [("get_weather", {"city": "Oslo"})]
    assert decision.explanation.calls[0].values[0].source == "instructions"


def exchange_rate(currency: str):
    """Get the exchange rate of a currency."""


def run_shell(command: str):
    """Run a shell command, for instance to list files."""


@pytest.mark.parametrize("kind", [Fixed, Wishful])
@pytest.mark.parametrize(
    ("text", "reply"),
    [
        ("What is the exchange rate of the yen?", '[exchange_rate(currency="JPY")]'),
        ("List the files in the shell", '[run_shell(command="ls -la")]'),
    ],
)
def test_a_rightly_derived_value_passes(kind, text, reply):
    decision = decide(text, kind(reply), [exchange_rate, run_shell])

    assert write_calls(decision.calls, "python") == reply
    assert decision.explanation.calls[0].values[0].source == "derived"


@pytest.mark.parametrize(
    "text",
    ["Hello!", "Thanks a lot", "Don't set a timer for ten minutes", "Who painted Guernica?"],
)
def test_no_model_pass_is_spent_where_no_call_is_sure(text):
    decision = decide(text, TEN)

    assert (decision.kind, decision.usage.model_calls) == ("answer", 0)


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        ("How does the timer work?", TEN),
        ("What happens if I lock the front door?", '[lock_door(door="front")]'),
        ("Is the front door locked?", '[lock_door(door="front")]'),
        ("Unlock the front door", '[lock_door(door="front")]'),
        ("Cancel the ten minute timer", TEN),
        ("Book me a flight", OSLO),
        ("Lock the garage door", '[lock_door(door="garage")]'),
    ],
)
def test_a_call_that_was_not_asked_for_is_not_made(text, reply):
    assert decide(text, reply).calls == ()


def test_the_nearest_member_is_not_taken_for_a_value_outside_an_enum():
    model = Wishful({'[lock_door(door="garage")]': 8, '[lock_door(door="back")]': 1})

    decision = decide("Lock the garage door", model)

    assert decision.kind == "clarify"
    assert "front or back" in decision.text


def test_a_model_that_would_rather_talk_is_not_made_to_call():
    assert decide(TIMER, Wishful("Sorry, no.")).kind == "answer"


def test_a_refused_request_still_gets_an_answer():
    result = agent().run("Hello!")

    assert (result.status, result.text, result.usage.model_calls) == ("final", PROSE, 1)


@pytest.mark.parametrize(
    "text",
    ["Pon un temporizador de 10 minutos", "Поставь таймер на 10 минут", "设置10分钟的计时器"],
)
def test_another_language_is_not_refused_and_the_explanation_says_so(text):
    decision = decide(text, TEN)

    assert calls(decision) == [("set_timer", {"minutes": 10})]
    assert "English" in decision.explanation.reason


def test_without_grounding_calls_are_taken_as_written():
    decision = decide("Hello!", '[set_timer(minutes=3, label="eggs")]', grounding=False)

    assert calls(decision) == [("set_timer", {"minutes": 3, "label": "eggs"})]


def test_a_required_call_is_not_screened_but_still_grounded():
    assert decide("Thanks, Oslo!", OSLO, choice="required").kind == "calls"
    assert decide("Thanks!", OSLO, choice="required").kind == "clarify"


def test_with_choice_none_the_model_is_not_asked_for_calls():
    decision = decide(TIMER, TEN, choice="none")

    assert (decision.kind, decision.usage.model_calls) == ("answer", 0)


@pytest.mark.parametrize(("reply", "runs"), [("yes", 1), ("no", 0), ("please don't", 0)])
def test_a_doubtful_call_waits_for_a_yes(reply, runs):
    assistant = Agent(TOOLS, model=Wishful(TEN), min_confidence=1)

    asked = assistant.run(TIMER)

    assert (asked.status, asked.calls) == ("clarify", [])
    assert "set_timer(minutes=10)" in asked.text
    assert len(assistant.run(reply, history=asked.messages).calls) == runs


def test_a_yes_covers_only_the_call_that_was_shown():
    assistant = agent(TEN, "[set_timer(minutes=20)]", min_confidence=1)

    asked = assistant.run("Set a timer for 10 minutes or 20 minutes")

    assert assistant.run("yes", history=asked.messages).status == "clarify"


@pytest.mark.parametrize(
    "between",
    [["Shall I?", "No", "What would you like?"], ["I can't. Anything else I can do?"]],
)
def test_a_request_that_is_over_is_not_revived_by_a_later_question(between):
    texts = [TIMER, *between, "Thanks a lot"]
    history = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]

    assert decide(history, TEN).calls == ()


@pytest.mark.parametrize(("first", "bar"), [(TEN, 1), ("[fly(to=1)]", 0)])
def test_the_fallback_decides_what_the_first_model_doubts_or_fails(first, bar):
    decision = decide(TIMER, first, fallback=Wishful(TEN), min_confidence=bar, max_repairs=0)

    assert calls(decision) == [("set_timer", {"minutes": 10})]
    assert (decision.explanation.model, decision.usage.model_calls) == ("Wishful", 2)


def test_the_fallback_is_spared_a_sure_decision():
    larger = ScriptedBackend([])

    assert decide(TIMER, TEN, fallback=larger).kind == "calls"
    assert larger.prompts == []


def test_the_fallback_is_grounded_too():
    invented = '[cancel_order(order_id="12345")]'

    decision = decide("Cancel my order", invented, fallback=Fixed(invented), min_confidence=1)

    assert (decision.kind, decision.usage.model_calls) == ("clarify", 2)


def test_an_explanation_gives_the_shortlist_the_odds_and_each_source():
    wishes = {"[set_timer(minutes=2)]": 3, "[set_timer(minutes=3)]": 1}

    explanation = decide("Set a timer for 2 hours", Wishful(wishes)).explanation

    (value,) = explanation.calls[0].values
    assert max(explanation.shortlist, key=explanation.shortlist.get) == "set_timer"
    assert (value.written, value.value, value.odds) == (2, 120, pytest.approx(0.75))
    assert "minutes=120: from the request ('2 hours'), corrected from 2" in str(explanation)


@pytest.mark.parametrize(
    ("text", "extra", "names"),
    [
        (f"{TIMER} and get the weather in Oslo", OSLO, ["set_timer", "get_weather"]),
        (f"{TIMER} and one for 5", "[set_timer(minutes=5)]", ["set_timer", "set_timer"]),
        (f"{TIMER}, but don't lock the back door", '[lock_door(door="back")]', ["set_timer"]),
        (TIMER, OSLO, ["set_timer"]),
        (TIMER, TEN, ["set_timer"]),
    ],
)
def test_each_part_gets_its_call_and_there_is_none_too_many(text, extra, names):
    decision = decide(text, f"{TEN[:-1]}, {extra[1:]}")

    assert [call.name for call in decision.calls] == names


def test_a_follow_up_takes_its_tool_and_other_values_from_the_turn_before():
    replies = (f'[get_weather(city="{city}", unit="fahrenheit")]' for city in ("Rome", "Oslo"))
    assistant = agent(*replies)

    first = assistant.run("What is the weather in Rome, in fahrenheit?")
    second = assistant.run("and in Oslo?", history=first.messages)

    assert calls(second) == [("get_weather", {"city": "Oslo", "unit": "fahrenheit"})]
    assert [v.source for v in second.explanations[0].calls[0].values] == ["request", "history"]


def find_order(product: str) -> dict:
    """Find the id of the order for a product."""
    return {"order_id": "AB-771"}


def ship_order(order_id: str) -> str:
    """Ship an order."""
    return f"{order_id} is on its way"


FIND = '[find_order(product="lamp")]'


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize(
    ("verb", "deed"),
    [
        ("Ship", ship_order),
        ("Cancel", cancel_order),
    ],
)
def test_one_result_feeds_the_next_call_even_if_the_model_skips_the_lookup(skips, verb, deed):
    invented, right = (f'[{deed.__name__}(order_id="{one}")]' for one in ("12345", "AB-771"))
    assistant = agent(*[invented] * skips, FIND, right, tools=[find_order, deed], max_steps=4)

    result = assistant.run(f"{verb} my order for the lamp")

    assert [call.result for call in result.calls] == [{"order_id": "AB-771"}, deed("AB-771")]
    assert (result.status, result.text) == ("final", PROSE)


def test_a_tool_that_acts_is_never_used_as_a_lookup():
    acting = Tool.from_function(find_order, name="add_to_order_list")
    replies = ['[ship_order(order_id="12345")]', '[add_to_order_list(product="lamp")]']

    result = agent(*replies, tools=[acting, ship_order], max_steps=4).run("Ship my lamp order")

    assert (result.status, result.calls) == ("clarify", [])


def stop_music():
    """Stop the music."""


def add_note(text: str):
    """Add a note."""


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        ("Don't wait, set a timer for ten minutes", TEN),
        ("I already paid, so cancel order AB-771", '[cancel_order(order_id="AB-771")]'),
        ("Stop", "[stop_music()]"),
        ("Add a note: buy milk, never eggs", '[add_note(text="buy milk, never eggs")]'),
    ],
)
def test_a_request_that_only_sounds_like_a_refusal_is_carried_out(text, reply):
    decision = decide(text, reply, [*TOOLS, stop_music, add_note])

    assert write_calls(decision.calls, "python") == reply


@pytest.mark.parametrize(
    "text",
    [
        "Don't set a timer for ten minutes",
        f"{TIMER}. No wait, don't.",
        "Set a timer",
    ],
)
def test_a_sure_model_does_not_make_up_for_the_request(text):
    assert decide(text, Wishful(TEN)).calls == ()


def test_a_finished_request_goes_straight_to_its_answer():
    result = agent(TEN, tools=[set_timer, cancel_order], max_steps=4).run(TIMER)

    assert (result.status, result.replies) == ("final", [TEN, PROSE])


def test_examples_correct_a_tools_routing():
    def zq():
        """Procedure 7."""

    taught = Tool.from_function(zq, examples=["Feed the cat"])

    assert decide("Give the cat some food", "[zq()]", [zq]).calls == ()
    assert calls(decide("Give the cat some food", "[zq()]", [taught])) == [("zq", {})]


WEATHER, COUNTDOWN = (get_weather, {"city": "Oslo"}), (set_timer, {"minutes": 10})


@pytest.mark.parametrize("stepping", [True, False])
@pytest.mark.parametrize("form", ["python", "json"])
@pytest.mark.parametrize(
    ("text", "liked", "right"),
    [
        ("What is the weather in Oslo?", [COUNTDOWN], [WEATHER]),
        (TIMER, [(set_timer, {"minutes": 10, "label": "eggs"})], [COUNTDOWN]),
        (TIMER, [COUNTDOWN, WEATHER], [COUNTDOWN]),
        (f"{TIMER} and get the weather in Oslo", [COUNTDOWN], [COUNTDOWN, WEATHER]),
        (
            "Weather in Oslo in fahrenheit",
            [WEATHER],
            [(get_weather, {"city": "Oslo", "unit": "fahrenheit"})],
        ),
    ],
    ids=["tool", "unasked option", "call too many", "call too few", "asked option"],
)
def test_steering_tips_a_model_that_leans_the_wrong_way(stepping, form, text, liked, right):
    liked, right = (
        write_calls([ToolCall(function.__name__, arguments) for function, arguments in wish], form)
        for wish in (liked, right)
    )

    decision = decide(text, Wishful({liked: 0.55, right: 0.45}, stepping=stepping, form=form))

    assert decision.replies == (right,)


def test_a_value_that_is_taken_back_gets_no_call():
    reply = "[set_timer(minutes=10), set_timer(minutes=20)]"

    decision = decide("Set a timer for 10 minutes, no, make it 20 minutes", reply)

    assert calls(decision) == [("set_timer", {"minutes": 20})]


def test_an_id_is_not_put_together_from_the_requests_words():
    decision = decide("Cancel my parcel order", '[cancel_order(order_id="my_parcel")]')

    assert (decision.kind, decision.calls) == ("clarify", ())


def test_one_parts_verb_does_not_veto_another_parts_call():
    def track_order(order_id: str):
        """Find out where an order is."""

    reply = '[cancel_order(order_id="AB-1"), track_order(order_id="CD-2")]'

    decision = decide("Cancel order AB-1 and tell me where CD-2 is", reply, [*TOOLS, track_order])

    assert write_calls(decision.calls, "python") == reply


def test_a_search_of_the_web_fits_a_question_on_any_subject():
    def search(query: str):
        """Search the web."""

    reply = '[search(query="who sang Jolene")]'

    assert calls(decide("Who sang Jolene?", reply, [set_timer, search]))[0][0] == "search"
    assert decide("Who sang Jolene?", reply, [set_timer]).usage.model_calls == 0


def test_a_tool_is_not_fed_its_own_result_for_nothing():
    def double(number: int) -> int:
        """Double a number."""
        return 2 * number

    assistant = agent("[double(number=4)]", "[double(number=8)]", tools=[double], max_steps=4)

    result = assistant.run("Double 4, for exercise 7")

    assert ([call.result for call in result.calls], result.status) == ([8], "final")


def test_the_prompt_for_an_answer_holds_the_results_and_no_call():
    model = Fixed(OSLO)

    Agent(TOOLS, model=model, max_steps=2).run("What is the weather in Oslo?")

    assert "Sunny in Oslo" in model.prompts[-1]
    assert "get_weather(" not in model.prompts[-1]


def test_a_call_that_needs_a_result_waits_for_it():
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    hasty = "[add(a=7, b=8), add(a=100, b=100)]"
    assistant = agent(hasty, "[add(a=15, b=100)]", tools=[add], max_steps=3)

    result = assistant.run("Add 7 and 8, then add 100 to the result")

    assert [call.result for call in result.calls] == [15, 115]
