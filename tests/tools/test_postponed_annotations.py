from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Annotated, NotRequired, TypedDict

from pydantic import Field

from tercel.tools import Injected, as_tool, tool

if TYPE_CHECKING:
    import sqlite3


@tool
def ship(box: Box):
    return box


@dataclass
class Box:
    label: Label


class Label(TypedDict):
    text: str
    colour: NotRequired[str]


def test_annotated_text_is_the_description():
    def nap(mins: Annotated[int, "how long"]): ...

    assert as_tool(nap).parameters["properties"] == {
        "mins": {"type": "integer", "description": "how long"}
    }


def test_a_class_defined_later_in_the_module_resolves(run):
    assert run(ship, {"box": {"label": {"text": "a"}}}).result == Box(label={"text": "a"})


def test_local_names_resolve(run, refusal):
    most = 5

    @dataclass
    class Leaf:
        n: int

    @dataclass
    class Branch:
        leaves: list[Leaf]

    def grow(branch: Branch, years: Annotated[int, Field(le=most)] = 1):
        return branch

    assert run(grow, {"branch": {"leaves": [{"n": 1}]}}).result == Branch([Leaf(1)])
    assert "at most 5" in refusal(grow, {"branch": {"leaves": []}, "years": 6}).message


def test_the_decorator_remembers_local_names_after_their_function_returns(run):
    def make():
        class Mode(Enum):
            ON = "on"

        @tool
        def switch(mode: Mode):
            return mode.name

        return switch

    assert run(make(), {"mode": "on"}).result == "ON"


class Lamp:
    class Mode(Enum):
        ON = "on"

    def switch(self, mode: Mode):
        return mode


def test_a_type_nested_in_a_methods_class_resolves(run):
    assert run(Lamp().switch, {"mode": "on"}).result is Lamp.Mode.ON


def test_injected_and_return_types_need_not_exist_at_run_time(run):
    def count(table: str, db: Injected[sqlite3.Connection]) -> sqlite3.Row:
        return db

    assert list(as_tool(count).parameters["properties"]) == ["table"]
    assert run(count, {"table": "a"}, context={"db": "handle"}).result == "handle"
