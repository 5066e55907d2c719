import gc
import weakref

import pytest

from tercel import CallError, Router
from tercel.backends import Request
from tercel.routing.decode._decoder import decode
from tercel.routing.decode._grammar import calls_grammar
from tercel.tools import as_tool
from tests.routing.doubles import TOOLS, Wishful, Words, get_weather

PARIS = '[get_weather(city="Paris")]'
both_ways = pytest.mark.parametrize("stepping", [True, False])


def read_file(path: str):
    """Read a file."""


def shift(by: int):
    """Shift the pitch."""


def run(backend, tools=TOOLS, source="Weather in Paris", form="python", **options):
    grammar = calls_grammar([as_tool(tool) for tool in tools], form, 4)
    request = Request(prompt="Go <reply>", max_tokens=options.pop("max_tokens", 64))
    return decode(backend, request, grammar, source=source, **options)


@both_ways
@pytest.mark.parametrize(
    ("form", "wish"),
    [
        ("python", PARIS),
        ("python", '[get_weather(city="Paris", unit="celsius"), set_timer(minutes=10)]'),
        ("json", '[{"name": "get_weather", "arguments": {"city": "Paris"}}]'),
    ],
)
def test_a_reply_that_the_grammar_allows_comes_out_as_the_model_wished(stepping, form, wish):
    decoded = run(Wishful(wish, stepping=stepping), form=form)

    assert (decoded.text, decoded.finished) == (wish, True)


def test_forced_text_is_read_in_one_batch():
    backend = Wishful(PARIS)

    run(backend)

    assert backend.starts == ["[", '[get_weather(city="', '[get_weather(city="Paris']


def test_no_request_ends_at_a_closing_quote():
    backend = Wishful('[lock_door(door="front")]')

    assert run(backend).text == '[lock_door(door="front")]'
    assert not any(start.endswith('front"') for start in backend.starts)


@both_ways
@pytest.mark.parametrize(
    ("tool", "source", "wish"),
    [
        (read_file, "Read /tmp/notes", '[read_file(path="/tmp/notes")]'),
        (shift, "Shift by -5", "[shift(by=-5)]"),
        (get_weather, "Weather in 東京", '[get_weather(city="東京")]'),
    ],
)
def test_a_leading_slash_a_sign_and_rare_letters_survive(stepping, tool, source, wish):
    assert run(Wishful(wish, stepping=stepping), [tool], source).text == wish


@both_ways
def test_the_best_allowed_token_is_taken_with_its_own_odds(stepping):
    decoded = run(Wishful({"[fly()]": 3, PARIS: 1}, stepping=stepping))

    assert decoded.text == PARIS
    assert min(step.allowed for step in decoded.steps) == pytest.approx(0.25)


def test_an_allowed_token_far_down_the_list_is_found():
    wishes = {f"[{letter * size}z": 9 for letter in "xy" for size in range(1, 16)}

    assert run(Wishful(wishes | {PARIS: 1})).text == PARIS


@both_ways
def test_a_model_that_wants_nothing_allowed_still_ends_in_a_whole_reply(stepping):
    decoded = run(Wishful("Sorry, no.", stepping=stepping), [get_weather])

    assert (decoded.text, decoded.finished) == ('[get_weather(city="")]', True)
    assert decoded.steps[0].allowed == 0


@both_ways
def test_the_token_cap_ends_a_reply_unfinished(stepping):
    backend = Wishful(f'[get_weather(city="{"la " * 200}")]', stepping=stepping)
    backend.max_output_tokens = 20

    with pytest.raises(CallError, match="E_TRUNCATED"):
        Router(backend, encoder=Words(), max_repairs=0).decide("Weather in la", [get_weather])
    assert max(map(backend.count_tokens, backend.starts)) <= 21


def test_a_costly_backend_is_restarted_only_where_its_choice_is_overruled():
    agreeing = Wishful(PARIS, stepping=False)
    celsius = '[get_weather(city="Paris", unit="celsius")]'
    overruled = Wishful({'[get_weather(city="Paris", zone': 3, celsius: 1}, stepping=False)

    assert (run(agreeing).text, run(overruled).text) == (PARIS, celsius)
    assert agreeing.starts == ["[", "[get_weather(city"]
    assert overruled.starts == ["[", "[get_weather(city", '[get_weather(city="Paris", unit']


def test_usage_counts_one_pass_its_prompt_once_and_every_token_of_the_reply():
    backend = Wishful(PARIS)

    usage = run(backend).usage

    assert (usage.model_calls, usage.prompt_tokens) == (1, backend.count_tokens("Go <reply>["))
    assert usage.completion_tokens == pytest.approx(backend.count_tokens(PARIS), abs=1)


def test_a_costly_backend_counts_the_tokens_that_it_wrote():
    backend = Wishful(PARIS, stepping=False)

    decoded = run(backend)

    assert (decoded.usage.model_calls, decoded.usage.completion_tokens) == (1, len(decoded.steps))


def test_a_bias_overrules_the_model_and_giving_up_ends_the_reply():
    wishes = {"[set_timer(minutes=1)]": 3, PARIS: 1}

    assert run(Wishful(wishes), bias=lambda text: 5.0 * ("get" in text)).text == PARIS
    assert run(Wishful(wishes), give_up=lambda *_: True).text == "["


def test_a_backend_need_not_be_hashable_and_is_not_kept_alive():
    class Unhashable(Wishful):
        __hash__ = None

    backend = Unhashable(PARIS)
    assert run(backend).text == PARIS

    reference = weakref.ref(backend)
    del backend
    gc.collect()
    assert reference() is None
