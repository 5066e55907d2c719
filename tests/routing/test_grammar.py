import json
import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from tercel import Limits, TercelError, Tool, ToolCall
from tercel.routing._checking import check_calls
from tercel.routing._syntax import write_calls
from tercel.routing.decode._grammar import calls_constraint, calls_grammar
from tercel.routing.decode._matcher import Matcher
from tercel.routing.decode._progress import read_progress
from tercel.routing.parse import parse_reply
from tercel.tools import Registry
from tests.routing.random_calls import AWKWARD, random_call, random_tools, walk

seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
seeds = st.integers(0, 2**32).map(random.Random)
both_forms = pytest.mark.parametrize("form", ["python", "json"])

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
POINT = {"type": "object", "properties": {"a": INTEGER}, "required": ["a"]}


def taking(schema, **root):
    parameters = {"type": "object", "properties": {"x": schema}, "required": ["x"], **root}
    return Tool.from_schema({"name": "f", "parameters": parameters})


def accepts(tools, text, form="python", max_calls=16, **options):
    matcher = Matcher(calls_grammar(tools, form, max_calls, **options))
    if not matcher.allows(text):
        return False
    matcher.advance(text)
    return matcher.finished


@both_forms
@seeded
@given(seeds)
def test_whatever_the_grammar_can_produce_the_parser_reads(form, rng):
    tools = random_tools(rng)
    registry = Registry(tools)
    text = walk(Matcher(calls_grammar(tools, form, 3)), rng)

    try:
        reply = parse_reply(text, registry.names, max_depth=128)
    except TercelError as error:
        # No context-free grammar can keep a free key from being repeated.
        assert "given twice" in error.message, text
    else:
        assert reply.calls, text
        assert all(call.name in registry and not call.positional for call in reply.calls), text
        if form == "json":
            assert [call.arguments for call in reply.calls] == [
                call["arguments"] for call in json.loads(text)
            ]


@both_forms
@seeded
@given(seeds)
def test_any_valid_call_can_be_written_and_arrives_unchanged(form, rng):
    tools = random_tools(rng)
    registry = Registry(tools)
    calls = [random_call(rng.choice(tools), rng) for _ in range(rng.randint(1, 3))]
    text = write_calls(calls, form)

    assert accepts(tools, text, form), text
    checked = check_calls(parse_reply(text, registry.names).calls, registry, Limits())
    assert [(c.name, c.arguments) for c in checked] == [(c.name, c.arguments) for c in calls]


@seeded
@given(seeds)
def test_the_schema_for_servers_allows_any_valid_call(rng):
    tools = random_tools(rng)
    call = random_call(rng.choice(tools), rng)
    schema = calls_constraint(tuple(tools), "json", 16, False, False).schema

    assert Draft202012Validator(schema).is_valid([{"name": call.name, "arguments": call.arguments}])


@both_forms
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (INTEGER, 7300000000000000011),
        (INTEGER, 2**256),
        ({"type": "number"}, 1e100),
        ({"type": "number"}, -2.5e-300),
        ({"type": "string", "maxLength": 5000}, "a" * 5000),
        (STRING, "".join(AWKWARD)),
        ({"enum": AWKWARD}, "\x7f"),
        ({"enum": [1, 12, 1.5]}, 12),
        ({"enum": [[1, 2], {"a": None}]}, {"a": None}),
        ({**POINT, "type": ["object", "null"]}, None),
        ({"type": "array", "prefixItems": [INTEGER, STRING], "minItems": 1}, [1]),
        ({**POINT, "additionalProperties": STRING}, {"a": 1, "b": "c"}),
        ({"type": "object", "patternProperties": {"^k": INTEGER}}, {"k1": 1}),
        ({"patternProperties": {"^k": INTEGER}, "additionalProperties": False}, {"k1": 1}),
        ({"allOf": [POINT], "properties": {"b": INTEGER}}, {"a": 1, "b": 2}),
        ({"$ref": "#/$defs/Point", "properties": {"b": INTEGER}}, {"a": 1, "b": 2}),
        ({"properties": {"b": INTEGER}, "oneOf": [POINT]}, {"b": 2, "a": 1}),
    ],
    ids=lambda value: json.dumps(value)[:60],
)
def test_a_value_that_the_schema_allows_can_be_written(form, schema, value):
    tool = taking(schema, **{"$defs": {"Point": POINT}})
    call = ToolCall("f", tool.coerce({"x": value}))
    for_servers = calls_constraint((tool,), "json", 1, False, False).schema

    assert accepts([tool], write_calls([call], form), form)
    assert Draft202012Validator(for_servers).is_valid([{"name": "f", "arguments": call.arguments}])


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (INTEGER, '"1"'),
        (INTEGER, "1.5"),
        (INTEGER, "01"),
        ({"type": "number"}, "1e999"),
        (STRING, '"a\nb"'),
        (STRING, r'"\ud800"'),
        (STRING, r'"\W"'),
        ({"type": "string", "format": "date"}, '"tomorrow"'),
        ({"type": "string", "allOf": [{"minLength": 1}]}, "5"),
        ({"enum": ["s", "l"]}, '"xl"'),
        ({"enum": [[1, 2]]}, "[1, 3]"),
        ({"type": "array", "items": INTEGER, "minItems": 1}, "[]"),
        ({"type": "array", "items": False}, "[1]"),
        (POINT, "{}"),
        ({**POINT, "additionalProperties": True}, '{"a": 1, "invented": 2}'),
        ({"properties": {"a": INTEGER, "never": False}}, '{"never": 1}'),
    ],
)
def test_a_value_of_the_wrong_shape_cannot_be_written(schema, value):
    assert Matcher(calls_grammar([taking(schema)], "python", 1)).allows("[f(x=")
    assert not accepts([taking(schema)], f"[f(x={value})]")


def test_bounds_are_left_to_validation_so_that_no_value_is_bent_to_fit():
    assert accepts([taking({"type": "integer", "maximum": 10})], "[f(x=500)]")


@pytest.mark.parametrize("text", ["[g(x=1)]", "[f()]", "[f(x=1, x=1)]", "[f(y=1)]", "[f(1)]", "[]"])
def test_a_malformed_call_cannot_be_written(text):
    assert not accepts([taking(INTEGER)], text)


def test_the_empty_list_is_allowed_on_request():
    assert accepts([taking(INTEGER)], "[]", allow_none=True)


def test_free_keywords_are_written_as_python_writes_them():
    tool = Tool.from_schema({"name": "f", "parameters": {"additionalProperties": INTEGER}})

    assert accepts([tool], '[f(width=1, "two words"=2)]')


@both_forms
def test_no_newline_is_legal_anywhere_and_nothing_follows_the_end(form):
    tool = taking({"type": "array", "items": {}})
    matcher = Matcher(calls_grammar([tool], form, 16))

    for character in write_calls([ToolCall("f", {"x": [{"a": "b"}, 1.5]})], form):
        assert not matcher.allows("\n")
        assert not matcher.finished
        matcher.advance(character)

    assert matcher.finished
    assert matcher.next_bytes() == b""


@pytest.mark.parametrize("limit", [1, 2, 16])
def test_the_number_of_calls_is_bounded(limit):
    def calls(count):
        return write_calls([ToolCall("f", {"x": 1})] * count, "python")

    assert accepts([taking(INTEGER)], calls(limit), max_calls=limit)
    assert not accepts([taking(INTEGER)], calls(limit + 1), max_calls=limit)


def test_forced_text_runs_up_to_the_next_choice():
    matcher = Matcher(calls_grammar([taking({"enum": ["café", "cafè"]})], "python", 1))

    assert matcher.forced() == '[f(x="caf'
    matcher.advance(matcher.forced())
    assert matcher.allowed_start('é")] and more') == 'é")]'
    assert matcher.first_character() == "è"


def test_half_a_surrogate_pair_is_no_candidate():
    matcher = Matcher(calls_grammar([taking(STRING)], "python", 1))
    matcher.advance('[f(x="')

    assert not matcher.allows("\ud83e")
    assert matcher.allowed_start("a\ud83e") == "a"


def test_matchers_of_one_grammar_do_not_share_a_position():
    grammar = calls_grammar([taking(INTEGER)], "python", 1)
    Matcher(grammar).advance("[f(x=1)]")

    assert Matcher(grammar).forced() == "[f(x="


def test_a_grammar_of_a_thousand_tools_can_be_followed():
    tools = [Tool(f"tool_{n}", parameters=POINT) for n in range(1000)]

    assert accepts(tools, "[tool_999(a=1), tool_9(a=2)]")


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("python", '[f(x="), h("), ge'),
        ("json", r'[{"name": "f", "arguments": {"x": "}}, {\"name\": \"h\""}}, {"name": "ge'),
    ],
)
def test_names_in_an_unfinished_reply_are_not_read_from_its_strings(form, text):
    calls, _ = read_progress(text, form)
    assert [(call.name, call.named) for call in calls] == [("f", True), ("ge", False)]
