from datetime import date
from random import Random

import pytest

from benchmarks.everyday import home
from tercel import Message
from tercel.routing.decode._grammar import calls_grammar
from tercel.routing.decode._guessing import Guesser, guess_copy
from tercel.routing.decode._matcher import Matcher
from tercel.routing.ground import passages
from tercel.tools import as_tool
from tests.routing.random_calls import random_tools

TOOLS = [as_tool(f) for f in (home.set_timer, home.set_alarm, home.get_weather, home.send_text)]


def guesser(request, prior, form="python", tools=TOOLS):
    return Guesser(
        calls_grammar(tools, form, 4),
        form,
        {tool.name: tool for tool in tools},
        passages([Message("user", request)], 0, date(2027, 3, 5)),
        {tool.name: prior.get(tool.name, -9.0) for tool in tools},
    )


@pytest.mark.parametrize(
    ("request_", "name", "guess"),
    [
        ("Start a 2 hour timer", "set_timer", "[set_timer(minutes=120"),
        ("Wake me at 9:30 pm daily", "set_alarm", '[set_alarm(time="21:30", repeat="daily'),
        ("Is it cold in San Juan?", "get_weather", '[get_weather(city="San Juan'),
        ('Tell Ada "I am late"', "send_text", '[send_text(contact="Ada", message="I am late'),
        ("Start a timer", "set_timer", "[set_timer(minutes="),
    ],
)
def test_a_whole_call_is_guessed_up_to_its_last_choice(request_, name, guess):
    assert guesser(request_, {name: 0})("") == [guess]


def test_the_json_form_is_guessed_too():
    guess = guesser("Weather in Lima, in Fahrenheit", {"get_weather": 0}, "json")

    assert guess("") == [
        '[{"name": "get_weather", "arguments": {"city": "Lima", "unit": "fahrenheit'
    ]


def test_close_rivals_get_their_names_scored():
    guess = guesser("In 5 minutes", {"set_timer": 0, "set_alarm": -1, "send_text": -5})

    assert guess("[") == ["set_timer(minutes=5", "set_alarm"]
    assert guess("[set_a")[0].startswith('larm(time="')


@pytest.mark.parametrize(
    ("written", "guess"),
    [
        ('[send_text(contact="Bo", message="the', " keys are under the mat"),
        ("[set_timer(minutes=5,", ' label="Bo'),
        ("[set_timer(minutes=5), set_timer(minutes=", "12"),
    ],
)
def test_a_guess_goes_on_from_what_the_model_chose(written, guess):
    request = "Tell Bo the keys are under the mat, then time 5 and 12 minutes"

    assert guesser(request, {})(written) == [guess]


def test_only_an_open_string_that_is_in_the_source_is_copied():
    source = "Ada Lovelace, of London"

    assert guess_copy(source, '{"name": "Ad') == ["a Lovelace"]
    assert guess_copy(source, '{"name": "Ada"') == guess_copy(source, '{"name": "Bo') == []


@pytest.mark.parametrize("form", ["python", "json"])
@pytest.mark.parametrize("seed", range(12))
def test_any_start_of_any_reply_can_be_guessed_from(seed, form):
    random = Random(seed)
    guess = guesser('Use "x y" and A-1 on 3 May, 2.5 times', {}, form, random_tools(random))
    matcher = Matcher(guess.grammar)
    while not matcher.finished and len(matcher.text) < 150:
        assert all(isinstance(one, str) for one in guess(matcher.text))
        plain = [chr(byte) for byte in matcher.next_bytes() if byte < 128]
        closers = [letter for letter in plain if letter in '")]},']
        letters = closers if closers and random.random() < 0.3 else plain
        matcher.advance(random.choice(letters) if letters else matcher.first_character())
