"""The pin sees a change that a program would notice, and no other."""

from types import ModuleType

from pydantic import BaseModel

from tests.compatibility import names, protocol, surface

PRELUDE = """
from dataclasses import dataclass
from typing import TypedDict, Unpack
from pydantic import AliasChoices, BaseModel, Field
"""


def read(source, name="tercel.guards", **given):
    """The lines of a module whose `__all__` is the `X` that `source` defines."""
    module = ModuleType(name)
    vars(module).update(given, __all__=["X"])
    exec(PRELUDE + source, vars(module))
    return sorted(line.replace(f"{name}.", "") for line in names.lines([module]))


def test_a_private_parameter_is_not_pinned_nor_a_place_behind_it():
    assert read("def X(a, _b=1, c=2, *, _d=3): ...") == ["def X(a, *, c=...)", "name X"]


def test_a_private_field_is_not_pinned():
    public = "@dataclass\nclass X:\n a: int\n"

    assert read(public + " _b: int = 0") == read(public) == ["attribute X.a", "def X(a)", "name X"]


def test_a_class_that_only_tercel_makes_has_its_members_pinned_and_not_its_constructor():
    source = "class OutputGate:\n def __init__(self, a): ...\n def feed(self, b): ...\nX=OutputGate"

    assert read(source) == ["def X.feed(b)", "name X"]
    assert "def X(a)" in read(source, "tercel.other")


class Library(BaseModel):
    theirs: int = 0


def test_a_librarys_fields_are_not_pinned():
    lines = read("class X(Library):\n ours: int\n model_size: int = 0", Library=Library)

    assert lines == [
        "attribute X.model_size",
        "attribute X.ours",
        "def X(*, model_size=..., ours)",
        "name X",
    ]


def test_a_models_own_constructor_is_pinned_in_the_place_of_its_fields():
    lines = read("class X(BaseModel):\n a: int\n def __init__(self, b=None, **settings): ...")

    assert lines == ["attribute X.a", "def X(b=..., **settings)", "name X"]


def test_a_field_may_become_optional_but_not_required_nor_lose_a_spelling():
    required, optional, spelt = (
        read(f"class X(BaseModel):\n a: int{default}")
        for default in ("", " = 0", " = Field(0, validation_alias=AliasChoices('a', 'b'))")
    )

    assert surface.breaks(required, optional) == []
    assert surface.breaks(optional, required) == ["def X(*, a=...)"]
    assert surface.breaks(spelt, optional) == ["alias X.a b"]


def test_a_keyword_behind_options_cannot_go():
    def taking(keys):
        return read(
            "class Base(TypedDict, total=False):\n b: int\n"
            f"class Options(Base, total=False):\n {keys}\n"
            "def X(a: 'OnlyForMypy', **options: 'Unpack[Options]'): ..."
        )

    assert surface.breaks(taking("c: int"), taking("pass")) == ["def X(a, *, b=..., c=...)"]
    assert surface.breaks(taking("pass"), taking("c: int")) == []


def test_a_lazy_name_outside_all_is_pinned():
    source = "X = 1\n_HOMES = {'Y': 'y', '_z': 'z'}\ndef __getattr__(name): return 2"

    assert read(source) == ["name X", "name Y"]


def spec(name="_Note", field="text"):
    note = {"$ref": f"#/components/schemas/{name}"}
    notes = {"anyOf": [{"type": "array", "items": note}, {"type": "null"}]}
    operation = {
        "parameters": [{"in": "query", "name": "limit"}],
        "requestBody": {"content": {"application/json": {"schema": note}}},
        "responses": {"200": {"content": {"application/json": {"schema": notes}}}, "204": {}},
    }
    schemas = {name: {"properties": {field: {"type": "string"}, "replies": notes}}}
    return {"paths": {"/notes": {"post": operation}}, "components": {"schemas": schemas}}


def test_a_routes_fields_go_by_their_place_and_not_by_their_class():
    assert list(protocol.routes(spec())) == list(protocol.routes(spec(name="Renamed")))
    assert list(protocol.routes(spec())) == [
        "route /notes POST",
        "query /notes POST limit",
        "field /notes POST request .text",
        "field /notes POST request .replies",
        "field /notes POST 200 [].text",
        "field /notes POST 200 [].replies",
    ]


def test_a_renamed_field_of_a_route_is_a_break():
    old, new = list(protocol.routes(spec())), list(protocol.routes(spec(field="body")))

    assert surface.breaks(old, new) == [line for line in old if line.endswith(".text")] != []


def test_a_code_is_found_in_a_call_and_not_in_a_comment_or_a_message():
    source = 'ApiError(\n 409,\n "lost",\n "message")  # ApiError(400, "gone")\nOther(1, "no")'

    assert list(protocol.second_arguments("ApiError", [source])) == ["lost"]
