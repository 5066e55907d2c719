import json
from dataclasses import dataclass, field
from datetime import date
from enum import Enum
from typing import Annotated, Any, Literal

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import Field, TypeAdapter

from tercel.errors import CallError, ToolDefinitionError
from tercel.messages import ToolCall
from tercel.tools import Registry, Tool, execute, jsonable

seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


class Roast(Enum):
    DARK = "dark"


@dataclass
class Node:
    n: int = 0
    children: list["Node"] = field(default_factory=list)


WORDS = ["1", "007", "2.5", "true", "null", "NaN", "", "dark", "s", "2025-03-01", "\ud800"]
scalars = st.sampled_from(WORDS) | st.none() | st.booleans() | st.integers() | st.floats()
keys = st.sampled_from(["n", "children", "x", 1])
values = st.recursive(
    scalars | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(keys, inner, max_size=2)
        | inner.map(json.dumps)
    ),
    max_leaves=5,
)


@pytest.mark.parametrize(
    "annotation",
    [
        int,
        float,
        bool,
        str,
        Any,
        Literal["s", 1] | Roast | None,
        date | Annotated[int, Field(ge=0)],
        list[int] | dict[str, bool | None],
        tuple[str, ...],
        Node,
    ],
    ids=str,
)
def test_no_arguments_crash_coercion_or_reach_a_function_that_excludes_them(taking, annotation):
    tool, signature = Tool.from_function(taking(annotation)), TypeAdapter(annotation)
    accepted = []

    @seeded
    @given(
        values, st.sampled_from([lambda v: {"x": v}, lambda v: json.dumps({"x": v}), lambda v: v])
    )
    def check(value, wrap):
        result = execute(tool, ToolCall(tool.name, wrap(value)))
        try:
            coerced = tool.coerce(wrap(value))
        except CallError as error:
            assert result.error == error.info
            assert error.__cause__ is None or "is not valid" in error.message
            return
        accepted.append(coerced)
        assert result.error is None
        assert signature.validate_python(result.result, strict=True) == result.result
        assert Draft202012Validator(tool.parameters).is_valid(coerced)
        assert repr(tool.coerce(coerced)) == repr(coerced)

    check()
    assert accepted


def keywords(inner):
    lists, maps = st.lists(inner, min_size=1, max_size=2), st.dictionaries(st.just("x"), inner)
    shapes = {
        "type": st.sampled_from(["int", "string", "dict", "array", "any", ["number", "null"]]),
        "enum": st.lists(scalars, max_size=2),
        "required": st.sampled_from([["x"], True]),
        "$ref": st.sampled_from(["#", "#/properties/x", "#/definitions/x"]),
        "nullable": st.booleans(),
        **dict.fromkeys(["minimum", "exclusiveMinimum", "maxItems"], st.integers(0, 2)),
        **dict.fromkeys(["items", "additionalProperties", "not", "contains"], inner),
        **dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], lists),
        **dict.fromkeys(["properties", "definitions", "dependencies"], maps),
    }
    pairs = st.one_of(st.tuples(st.just(key), shape) for key, shape in shapes.items())
    return st.lists(pairs | st.tuples(st.sampled_from(list(shapes)), scalars), max_size=3).map(dict)


@settings(seeded, max_examples=300)
@given(st.recursive(keywords(st.just({})), keywords, max_leaves=4), values)
def test_a_schema_is_refused_or_else_valid_and_enforced(schema, value):
    try:
        (tool,) = Registry([{"name": "f", "parameters": {"properties": {"x": schema}}}])
    except ToolDefinitionError:
        return
    Draft202012Validator.check_schema(tool.parameters)
    try:
        coerced = tool.coerce({"x": value})
    except CallError as error:
        assert error.__cause__ is None
        return
    assert Draft202012Validator(tool.parameters).is_valid(coerced)
    assert repr(tool.coerce(coerced)) == repr(coerced)


@seeded
@given(values | st.binary() | st.sets(scalars) | st.dictionaries(scalars, st.decimals()))
def test_any_result_can_be_written_as_strict_json_in_utf_8(value):
    written = json.dumps(jsonable(value), allow_nan=False, ensure_ascii=False).encode()

    assert json.loads(written) == jsonable(value)
