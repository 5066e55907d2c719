"""Past a limit a tool is refused at once. Below it, the work grows no faster than the tool."""

from contextlib import suppress

import pytest

from tercel import CallError, Limits, Tool, ToolDefinitionError
from tercel.tools import Registry, load_tools
from tests.faults import assert_linear, lines_run

TEXT = {"type": "string"}


def names(count):
    return [f"n{number}" for number in range(count)]


def fanning(levels, keyword):
    """Each level refers to the next one twice."""
    definitions = {f"d{levels}": {"type": "integer"}}
    for level in range(levels):
        twice = [{"$ref": f"#/$defs/d{level + 1}"} for _ in "ab"]
        members = dict(zip("ab", twice, strict=True)) if keyword == "properties" else twice
        definitions[f"d{level}"] = {keyword: members}
    return {"properties": {"x": {"$ref": "#/$defs/d0"}}, "$defs": definitions}


SHAPES = {
    "parameters": lambda ns: {"properties": dict.fromkeys(ns, TEXT), "required": ns},
    "parameters in parts": lambda ns: {
        "allOf": [{"properties": {name: TEXT}, "required": [name]} for name in ns]
    },
    "enum": lambda ns: {"properties": {"n0": {"enum": ns}}},
    "two enums": lambda ns: {"properties": {"n0": {"enum": ns, "allOf": [{"enum": ns}]}}},
    "union": lambda ns: {"properties": {"n0": {"anyOf": [{"const": name} for name in ns]}}},
    "anchors": lambda ns: {
        "properties": {name: {"$ref": f"#{name}"} for name in ns},
        "$defs": {name: {"$anchor": name, **TEXT} for name in ns},
    },
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_work_is_in_step_with_a_schemas_size(shape):
    def job(size):
        (tool,) = Registry([Tool("f", "", SHAPES[shape](names(size)))])
        with suppress(CallError):
            tool.coerce(dict.fromkeys(tool.parameters["properties"], "other"))

    assert_linear(job, 30)


def test_the_work_is_in_step_with_the_number_of_tools():
    assert_linear(lambda size: Registry([Tool(name, "", {"a": TEXT}) for name in names(size)]), 20)


def test_the_work_is_in_step_with_the_levels_of_objects_that_fan_out():
    def job(levels):
        value = "7"
        for _ in range(levels):
            value = {"b": value}
        (tool,) = Registry([Tool("f", "", fanning(levels, "properties"))])
        assert "'b': 7" in repr(tool.coerce({"x": value}))

    assert_linear(job, 3)


@pytest.mark.parametrize(
    "schema",
    [
        *(fanning(30, keyword) for keyword in ("allOf", "anyOf", "oneOf")),
        {"$ref": "#/$defs/d0", "$defs": fanning(30, "allOf")["$defs"]},
        {"allOf": [{"anyOf": [{"required": [name]}, {"required": ["x"]}]} for name in names(30)]},
    ],
)
def test_a_schema_that_multiplies_out_is_refused_at_once(schema):
    def define():
        with pytest.raises(ToolDefinitionError, match="10,000 checks for one value") as caught:
            Tool("f", "", schema)
        assert caught.value.code == "E_LIMIT"

    assert lines_run(define) < 50_000


@pytest.mark.parametrize("keyword", ["allOf", "anyOf"])
def test_a_little_fanning_out_is_fine(keyword):
    assert Tool("f", "", fanning(5, keyword)).coerce({"x": "7"}) == {"x": 7}


def test_a_union_may_be_as_long_as_it_is_written(monkeypatch):
    monkeypatch.setattr("tercel.tools._schema._MAX_EXPANSION", 10)

    assert Tool("f", "", SHAPES["union"](names(50))).coerce({"n0": "n49"}) == {"n0": "n49"}


def test_a_file_with_too_many_tools_is_refused_before_any_is_read(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    file = tmp_path / "endless.py"
    file.write_text("import itertools\nTOOLS = itertools.repeat(lambda untyped: None)")

    with pytest.raises(ToolDefinitionError, match="more than 5000 tools"):
        load_tools(file)
    with pytest.raises(ToolDefinitionError, match="more than 2 tools"):
        load_tools(file, limits=Limits(max_tools=2))
