import json
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import pytest
from pydantic import BaseModel, ConfigDict, Field, field_validator

from tercel.tools import as_tool

BIG = 7300000000000000011


class Level(IntEnum):
    LOW = 1
    HIGH = 2


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Corner(Enum):
    ORIGIN = (0, 0)


class Point(NamedTuple):
    x: int
    y: int


@dataclass
class Box:
    kg: int
    label: str = "box"


class Crate(BaseModel):
    model_config = ConfigDict(strict=True)
    kg: int
    due: date | None = None


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: list[str]


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


@pytest.mark.parametrize(
    ("annotation", "written", "received"),
    [
        (int, "20", 20),
        (int, " -7 ", -7),
        (int, 3.0, 3),
        (int, "3.0", 3),
        (int, BIG, BIG),
        (int, str(BIG), BIG),
        (float, "2.5", 2.5),
        (float, "1e3", 1000.0),
        (float, 2, 2.0),
        (bool, "false", False),
        (bool, "False", False),
        (bool, "true", True),
        (str, "007", "007"),
        (str, 90210, "90210"),
        (str, "[4, 9]", "[4, 9]"),
        (str, "null", "null"),
        (str, " Łódź\n", " Łódź\n"),
        (str | None, "None", "None"),
        (int | None, "null", None),
        (int | None, "4", 4),
        (int | str, "4", "4"),
        (str | int, 4, 4),
        (int | float, 2.0, 2.0),
        (bool | int, "1", 1),
        (list[str] | str, '["a"]', '["a"]'),
        (list[int] | list[str], '["1"]', ["1"]),
        (list[int], "[4, 9]", [4, 9]),
        (list[int], ["4", 9], [4, 9]),
        (list[list[int]], ["[1]"], [[1]]),
        (dict[str, int], '{"k": 1}', {"k": 1}),
        (dict[int, str], {1: "a"}, {1: "a"}),
        (dict[Colour, int], {"red": "1"}, {Colour.RED: 1}),
        (dict[Level, int], {"2": 1}, {Level.HIGH: 1}),
        (tuple[int, str], ["1", "2"], (1, "2")),
        (set[int], (1,), {1}),
        (Any, "20", "20"),
        (Literal[1, 2], "2", 2),
        (Literal["1", 1], "1", "1"),
        (Literal[True], "true", True),
        (Literal[Colour.RED], "red", Colour.RED),
        (list[Literal[Colour.RED]] | None, ["red"], [Colour.RED]),
        (Level, "2", Level.HIGH),
        (Colour, Colour.RED, Colour.RED),
        (Corner, [0, 0], Corner.ORIGIN),
        (date, "2025-03-01", date(2025, 3, 1)),
        (date, date(2025, 3, 1), date(2025, 3, 1)),
        (datetime, "2025-03-01 09:30", datetime(2025, 3, 1, 9, 30)),
        (time, "09:30", time(9, 30)),
        (timedelta, "PT5M", timedelta(minutes=5)),
        (Decimal, "0.10", Decimal("0.10")),
        (Decimal, 0.1, Decimal("0.1")),
        (UUID, str(UUID(int=1)), UUID(int=1)),
        (Path, r"D:\Work\data.csv", Path(r"D:\Work\data.csv")),
        (Point, [1, "2"], Point(1, 2)),
        (Box, {"kg": 3}, Box(3)),
        (Box, '{"kg": "3", "label": null}', Box(3)),
        (Box, Box(3), Box(3)),
        (Crate, {"kg": "3", "due": "2025-03-01"}, Crate(kg=3, due=date(2025, 3, 1))),
        (Pet, {"kind": "dog", "tricks": '["sit"]'}, Dog(kind="dog", tricks=["sit"])),
        (Annotated[float, Field(multiple_of=0.01)], 19.99, 19.99),
        (Annotated[str, Field(pattern=r"^\p{L}+$")], "Łódź", "Łódź"),
    ],
)
def test_a_value_follows_the_declared_type(run, taking, annotation, written, received):
    tool = as_tool(taking(annotation))

    coerced = tool.coerce({"x": written})

    assert repr(run(tool, coerced).result) == repr(received)
    assert repr(json.loads(json.dumps(coerced))) == repr(tool.coerce(coerced)) == repr(coerced)


@pytest.mark.parametrize(
    ("annotation", "written"),
    [
        *[(int, v) for v in (2.5, "2.5", True, "1,000", "1_000", "", "ten", None, float(BIG), [1])],
        *[(int, v) for v in ("1e999999", "9" * 5000)],
        pytest.param(int, 10**5000, id="too-long-to-print"),
        *[(float, v) for v in (float("nan"), "NaN", "inf", "1e999", True, "5 kg", 10**400)],
        *[(bool, v) for v in ("perhaps", "yes", "1", 1, 0, "")],
        *[(str, v) for v in (1.10, True, None, ["a"], {"a": 1}, "\ud800", b"a")],
        *[(list[int], v) for v in (4, "4", "4, 9", "[4,", "[NaN]", {"a": 1}, [None], '{"a": 1}')],
        *[(date, v) for v in ("tomorrow", "01/03/2025", "2025-02-30", 1700006400, "20250301")],
        (datetime, "2025-03-01"),
        (timedelta, 10),
        (Literal[1], True),
        (Colour, "RED"),
        (tuple[int, int], [1, 2, 3]),
        (set[int], [1, "1"]),
        (dict[int, str], {"one": "a"}),
        (dict, {(1, 2): 3}),
        (Any, object()),
        (Annotated[str, Field(max_length=3)], "four"),
        (Annotated[date, Field(gt=date(2025, 1, 1))], "2024-01-01"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_value_that_would_need_a_guess_is_refused(refusal, taking, annotation, written):
    error = refusal(taking(annotation), {"x": written})

    assert error.code == "E_TYPE_COERCION"
    assert error.message.startswith('"x')
    assert len(error.message) < 200


@pytest.mark.parametrize(
    ("annotation", "written", "message"),
    [
        (bool, "perhaps", '"x" must be true or false, not "perhaps".'),
        (float | None, "a", '"x" must be a number or null, not "a".'),
        (Colour | None, "pink", '"x" must be one of "red", "blue" or null, not "pink".'),
        (date | None, "soon", '"x" must be a date as YYYY-MM-DD or null, not "soon".'),
        (Annotated[int, Field(ge=1)] | None, 0, '"x" must be at least 1, not 0.'),
        (list[Box] | None, [{"kg": "a"}], '"x[0].kg" must be an integer, not "a".'),
        (dict[Colour, int], {"a": 1}, '"x" has a key that must be one of "red", "blue", not "a".'),
        (Box, {}, '"x.kg" is required.'),
        (Box, {"kg": 1, "lb": 2}, '"x.lb" is not a known field; use only "kg", "label".'),
        (Pet, {"kind": "fox"}, '"x.kind" must be one of "cat", "dog", not "fox".'),
        (Pet, {"kind": "dog"}, '"x.tricks" is required.'),
    ],
)
def test_the_message_says_where_and_what_to_write(refusal, taking, annotation, written, message):
    assert refusal(taking(annotation), {"x": written}).message == message


def add(a: int, b: int):
    return a + b


def test_numbers_written_as_text_are_added_as_numbers(run):
    assert run(add, {"a": "20", "b": "7"}).result == 27


def test_unexpected_and_missing_arguments_have_their_own_codes(refusal):
    unexpected, missing = refusal(add, {"a": 1, "c": 2}), refusal(add, {})

    assert (unexpected.code, missing.code) == ("E_UNEXPECTED_ARG", "E_MISSING_ARG")
    assert unexpected.message == '"c" is not a known parameter; use only "a", "b".'
    assert missing.message == '"a" is required, and so is "b".'


@pytest.mark.parametrize("null", [None, "null", "None"])
def test_null_means_the_default_where_the_type_excludes_it(run, null):
    def find(limit: int = 15, tag: str | None = "new"):
        return limit, tag

    assert as_tool(find).coerce({"limit": null, "tag": None}) == {"tag": None}
    assert run(find, {"limit": null, "tag": None}).result == (15, None)


@pytest.mark.parametrize("arguments", ["", " ", None, "null", {}, "{}"])
def test_empty_arguments_in_any_form_are_no_arguments(arguments):
    def uptime(): ...

    assert as_tool(uptime).coerce(arguments) == {}


@pytest.mark.parametrize("arguments", [[1, 2], 3, "a=1", '{"a": 1', "[]", False])
def test_arguments_that_are_not_an_object_are_refused(refusal, arguments):
    assert refusal(add, arguments).message.startswith("the arguments must be an object")


def test_arguments_deeper_than_the_limit_are_refused(refusal, taking):
    tool, endless = as_tool(taking(list)), []
    endless.append(endless)

    assert tool.coerce({"x": [[]]}, max_depth=3) == {"x": [[]]}
    assert refusal(tool, {"x": [[[]]]}, max_depth=3).code == "E_LIMIT"
    for deep in (endless, "[" * 40 + "]" * 40, "[" * 100_000):
        assert refusal(tool, {"x": deep}).code == "E_LIMIT"


@pytest.mark.parametrize("raised", [ValueError, TypeError, KeyError, SystemExit])
def test_whatever_a_validator_raises_is_an_argument_error(refusal, taking, raised):
    class Picky(BaseModel):
        n: int

        @field_validator("n")
        @classmethod
        def check(cls, n):
            raise raised("too odd")

    error = refusal(taking(Picky), {"x": {"n": 1}})

    assert error.code == "E_TYPE_COERCION"
    assert "too odd" in error.message


def test_a_recursive_union_is_not_read_once_for_every_path_through_it(refusal):
    def branch(operator):
        fields = {"of": {"$ref": "#/$defs/Sum"}, "op": {"enum": [operator]}}
        return {"type": "object", "properties": fields}

    schema = {
        "name": "evaluate",
        "parameters": {
            "properties": {"x": {"$ref": "#/$defs/Sum"}},
            "$defs": {"Sum": {"oneOf": [branch("a"), branch("b"), {"type": "integer"}]}},
        },
    }
    good, bad = "1", "one"
    for _ in range(30):
        good, bad = {"of": good, "op": "b"}, {"of": bad, "op": "b"}

    assert '"of": 1' in json.dumps(as_tool(schema).coerce({"x": good}))
    assert refusal(schema, {"x": bad}).code == "E_TYPE_COERCION"
