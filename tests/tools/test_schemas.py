import copy

import pytest
from jsonschema import Draft202012Validator

from tercel import _settings
from tercel.errors import CallError, ToolDefinitionError
from tercel.tools import Injected, Registry, Tool, as_tool

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
CITY = {"type": "object", "properties": {"city": TEXT}, "required": ["city"]}


def having(schema, **root):
    return {"name": "f", "parameters": {"properties": {"x": schema}, **root}}


@pytest.mark.parametrize(
    "written",
    [
        {"name": "f", "parameters": CITY},
        {"type": "function", "function": {"name": "f", "description": None, "parameters": CITY}},
        {"type": "function", "name": "f", "parameters": CITY, "strict": True},
        {"name": "f", "input_schema": CITY},
        {"name": "f", "inputSchema": CITY},
        {"name": "f", **CITY},
        {"name": "f", "parameters": {"required": ["city"], "properties": {"city": TEXT}}},
        {"name": "f", "parameters": {**CITY, "type": "dict", "title": "F", "$schema": "draft-07"}},
        {"name": "f", "parameters": {"city": {"type": "str", "required": True}}},
    ],
)
def test_every_usual_form_gives_the_same_tool(written):
    before = copy.deepcopy(written)

    tool = as_tool(written)

    assert tool.to_dict() == {"name": "f", "description": "", "parameters": CITY}
    assert list(tool.parameters) == ["type", "properties", "required"]
    assert tool.function is None
    assert written == before


@pytest.mark.parametrize("rest", [{}, {"parameters": None}, {"parameters": {"type": "object"}}])
def test_a_schema_without_parameters_takes_no_arguments(refusal, rest):
    assert as_tool({"name": "f", **rest}).coerce(None) == {}
    assert refusal({"name": "f", **rest}, {"a": 1}).code == "E_UNEXPECTED_ARG"


@pytest.mark.parametrize(
    ("written", "normal"),
    [
        ({"type": "float"}, {"type": "number"}),
        ({"type": "tuple"}, {"type": "array"}),
        ({"type": "STRING"}, TEXT),
        ({"type": "any"}, {}),
        (True, {}),
        ({"type": ["int", "integer", "None"]}, {"type": ["integer", "null"]}),
        ({**TEXT, "nullable": True}, {"anyOf": [TEXT, {"type": "null"}]}),
        ({**TEXT, "optional": True, "x-order": 1, "enum": None}, TEXT),
        ({"items": [TEXT], "additionalItems": False}, {"prefixItems": [TEXT], "items": False}),
        ({"minimum": 0, "exclusiveMinimum": True}, {"exclusiveMinimum": 0}),
        ({"dependencies": {"a": ["b"]}}, {"dependentRequired": {"a": ["b"]}}),
        ({"type": "array", "enum": ["a"]}, {"type": "array", "items": {"enum": ["a"]}}),
        ({"default": {"title": "kept"}}, {"default": {"title": "kept"}}),
    ],
)
def test_dialects_become_2020_12(written, normal):
    parameters = as_tool(having(written)).parameters

    Draft202012Validator.check_schema(parameters)
    assert parameters["properties"]["x"] == normal


@pytest.mark.parametrize(
    "schema",
    [
        having({"$ref": "#/definitions/N"}, definitions={"N": WHOLE}),
        having({"$ref": "#/$defs/a~1b%20c"}, **{"$defs": {"a/b c": WHOLE}}),
        having({"$ref": "#/$defs/N", "$defs": {"N": WHOLE}}),
        having({"$ref": "#n"}, **{"$defs": {"N": {"$anchor": "n", **WHOLE}}}),
        having({"$ref": "urn:f#/$defs/N"}, **{"$id": "urn:f", "$defs": {"N": WHOLE}}),
        having({"allOf": [{"$ref": "#/components/N"}]}, components={"N": WHOLE}),
        {"name": "f", "parameters": {"properties": {"y": WHOLE, "x": {"$ref": "#/properties/y"}}}},
        {
            "name": "f",
            "parameters": {"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"x": WHOLE}}}},
        },
        {"name": "f", "parameters": {"allOf": [{"properties": {"x": WHOLE}}]}},
        {"name": "f", "parameters": {"anyOf": [{"properties": {"x": WHOLE}}]}},
    ],
)
def test_local_references_and_compositions_are_followed(schema):
    tool = as_tool(schema)

    assert "x" in tool.parameters["properties"]
    assert tool.coerce({"x": "1"}) == {"x": 1}
    assert Tool.from_schema(tool.to_dict()).parameters == tool.parameters


@pytest.mark.parametrize("ref", ["#/$defs/Folder", "#"])
def test_a_recursive_schema_validates_a_whole_tree(refusal, ref):
    folder = {"properties": {"size": WHOLE, "children": {"type": "array", "items": {"$ref": ref}}}}
    (tool,) = Registry([{"name": "walk", "parameters": {**folder, "$defs": {"Folder": folder}}}])

    def tree(size):
        return {"children": [{"children": [{"size": size}]}]}

    assert tool.coerce(tree("1")) == tree(1)
    assert '"children[0].children[0].size"' in refusal(tool, tree("big")).message


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        (having({"type": "strnig"}), "properties.x has the unknown type"),
        (having("string"), "properties.x must be a schema"),
        (having({"minimum": "1"}), "x.minimum must be a number"),
        (having({"pattern": "("}), "x.pattern"),
        (having({"enum": []}), "x.enum"),
        (having({"anyOf": {}}), "x.anyOf"),
        (having(TEXT, required="x"), "required"),
        (having({"$ref": "#/$defs/Gone"}), "not in the schema"),
        (having({"$ref": "other.json#/a"}), "outside the schema"),
        (having({"$ref": "https://schemas.invalid/a.json"}), "outside the schema"),
        (having({"anyOf": [{"$ref": "#/properties/x"}, TEXT]}), "only by itself"),
        ({"name": "f", "parameters": TEXT}, "must describe an object"),
        ({"name": "f", "parameters": []}, "must be an object"),
        ({"name": "f", "parameters": {"properties": ["x"]}}, "properties"),
        ({"parameters": CITY}, "name"),
    ],
)
def test_an_invalid_schema_fails_and_says_where(schema, said):
    with pytest.raises(ToolDefinitionError, match=said):
        as_tool(schema)


def test_conditions_are_checked_after_coercion(refusal):
    schema = having(
        WHOLE,
        **{"if": {"properties": {"x": {"const": 1}}}},
        then={"properties": {"why": TEXT}, "required": ["why"]},
    )

    assert as_tool(schema).coerce({"x": "1", "why": "a"}) == {"x": 1, "why": "a"}
    assert "why" in refusal(schema, {"x": "1"}).message


def test_extra_arguments_pass_only_where_the_schema_says_so(refusal):
    assert as_tool(having(TEXT, additionalProperties=WHOLE)).coerce({"y": "1"}) == {"y": 1}
    assert as_tool(having({"type": "object"})).coerce({"x": {"y": 1}}) == {"x": {"y": 1}}
    assert refusal(having(CITY), {"x": {"city": "a", "y": 1}}).code == "E_UNEXPECTED_ARG"


@pytest.mark.parametrize("name", ["files.read", "crm:find", "get-rate", "天気", "मौसम", "3d"])
def test_a_name_may_have_punctuation_and_any_script(run, name):
    registry = Registry([Tool.from_schema({"name": name}, lambda: name)])

    assert run(registry.get(name)).result == name


@pytest.mark.parametrize("name", ["", "a b", "a(b)", "a[0]", 'a"', "a'", "a,b", "a\n", "-", 3])
def test_a_name_that_would_break_a_call_is_refused(name):
    with pytest.raises(ToolDefinitionError, match="name of a tool"):
        as_tool({"name": name})


def test_a_function_gets_json_arguments_under_any_property_name(run):
    schema = {"name": "f", "parameters": {"properties": {"first name": TEXT, "$ref": WHOLE}}}

    def function(user: Injected[str], **arguments):
        return user, arguments

    result = run(
        Tool.from_schema(schema, function), {"first name": "A", "$ref": "1"}, context={"user": "u"}
    )

    assert result.result == ("u", {"first name": "A", "$ref": 1})


@pytest.mark.parametrize(("function", "named"), [(lambda: 1, '"x"'), (lambda x, y: 1, '"y"')])
def test_a_function_that_does_not_match_its_schema_fails_at_once(function, named):
    with pytest.raises(ToolDefinitionError, match=named):
        Tool.from_schema(having(TEXT), function)


def test_arguments_must_suit_the_function_as_well_as_the_schema(refusal):
    def function(x, user: Injected[str] = "", **rest): ...

    tool = Tool.from_schema(having(TEXT, additionalProperties=True), function)

    assert refusal(tool, {}).code == "E_MISSING_ARG"
    assert refusal(tool, {"x": "a", "user": "root"}).code == "E_UNEXPECTED_ARG"


def test_equal_dicts_share_a_tool_and_a_changed_one_does_not():
    schema = having(dict(TEXT))
    first = as_tool(schema)
    assert as_tool(copy.deepcopy(schema)) is first

    schema["parameters"]["properties"]["x"]["type"] = "integer"

    assert as_tool(schema).coerce({"x": "1"}) == {"x": 1}
    assert first.coerce({"x": "1"}) == {"x": "1"}


def test_a_registry_is_a_sequence_in_the_order_given():
    registry = Registry({"name": name} for name in "ba")

    assert registry.names == ("b", "a")
    assert list(registry) == [registry[0], registry.get("a")]
    assert "a" in registry
    assert registry[0] in registry


def test_an_unknown_tool_is_answered_with_the_nearest_names():
    registry = Registry({"name": name} for name in [*"abcdefgh", "get_tide"])

    with pytest.raises(CallError, match='nearest are "get_tide"') as caught:
        registry.get("get_tides")
    assert caught.value.code == "E_UNKNOWN_TOOL"


@pytest.mark.parametrize(
    ("tools", "said"),
    [([{"name": "a"}, {"name": "a"}], 'named "a"'), ({"name": "a"}, "list"), (print, "list")],
)
def test_a_registry_refuses_duplicates_and_a_lone_tool(tools, said):
    with pytest.raises(ToolDefinitionError, match=said):
        Registry(tools)


def test_too_many_tools_is_a_limit():
    tools = [{"name": name} for name in "abc"]

    assert len(Registry(tools, limits=_settings.Limits(max_tools=3))) == 3
    with pytest.raises(ToolDefinitionError, match="E_LIMIT"):
        Registry(tools, limits=_settings.Limits(max_tools=2))


def nested(levels, by_reference=False):
    schema, definitions = TEXT, {}
    for level in range(levels - 1):
        schema = {"type": "object", "properties": {"x": schema}}
        if by_reference:
            definitions[f"L{level}"] = schema
            schema = {"anyOf": [{"$ref": f"#/$defs/L{level}"}, {"type": "null"}]}
    return having(schema, **{"$defs": definitions})


@pytest.mark.parametrize("by_reference", [False, True])
@pytest.mark.parametrize("levels", [33, 2000])
def test_too_deep_a_schema_is_a_limit(levels, by_reference):
    assert Registry([nested(32, by_reference)]).names == ("f",)
    with pytest.raises(ToolDefinitionError, match="E_LIMIT"):
        Registry([nested(levels, by_reference)])
