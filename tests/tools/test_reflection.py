import dataclasses
import functools
import gc
import subprocess
import sys
import weakref
from collections.abc import Callable
from datetime import date
from enum import Enum
from pathlib import Path
from typing import Annotated, Generic, Literal, NotRequired, Optional, TypedDict, TypeVar

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field

from tercel.errors import ToolDefinitionError
from tercel.tools import Injected, Tool, as_tool, tiny_tool, tool

T = TypeVar("T")


class Roast(Enum):
    LIGHT = "light"
    DARK = "dark"


@dataclasses.dataclass
class Folder:
    name: str
    children: list["Folder"] = dataclasses.field(default_factory=list)


class Address(TypedDict):
    """Where to deliver.

    Attributes:
        city: The town.
    """

    city: str
    floor: NotRequired[Annotated[int, "from zero"]]
    next: NotRequired["Address"]


class Page(TypedDict, Generic[T]):
    items: list[T]


@dataclasses.dataclass
class Parcel:
    to: Address


class Shop:
    def __init__(self, name="corner"):
        self.name = name

    @tool(name="shop.buy", side_effects=False)
    def buy(self, item: str):
        """Buy something."""
        return self.name, item

    @tool(name="above")
    @staticmethod
    def first(n: int):
        return n

    @staticmethod
    @tool(name="below")
    def second(n: int):
        return n

    @tool(name="of_class")
    @classmethod
    def third(cls, n: int):
        return n


def properties(source):
    return as_tool(source).parameters["properties"]


def test_a_function_becomes_a_name_a_description_and_a_compact_schema():
    def set_timer(minutes: int, label: str = "timer") -> str:
        """Start a countdown."""

    made = as_tool(set_timer)

    assert made.to_dict() == {
        "name": "set_timer",
        "description": "Start a countdown.",
        "parameters": {
            "type": "object",
            "properties": {
                "minutes": {"type": "integer"},
                "label": {"type": "string", "default": "timer"},
            },
            "required": ["minutes"],
        },
    }
    assert list(made.parameters) == ["type", "properties", "required"]
    assert (made.timeout, made.side_effects, made.untrusted) == (10, True, False)


def test_every_choice_and_branch_is_kept(run, refusal):
    def brew(size: Literal["s", "l"], cups: int | str, roast: Roast, note: Optional[str] = None):  # noqa: UP045
        return roast

    schema = as_tool(brew).parameters

    Draft202012Validator.check_schema(schema)
    assert schema["properties"]["size"]["enum"] == ["s", "l"]
    assert schema["properties"]["cups"]["anyOf"] == [{"type": "integer"}, {"type": "string"}]
    assert schema["properties"]["note"]["anyOf"] == [{"type": "string"}, {"type": "null"}]
    assert schema["$defs"]["Roast"]["enum"] == ["light", "dark"]
    assert run(brew, {"size": "s", "cups": 1, "roast": "dark"}).result is Roast.DARK
    error = refusal(brew, {"size": "xl", "cups": 1, "roast": "dark"})
    assert error.message == '"size" must be one of "s", "l", not "xl".'


def test_parameters_named_like_keywords_are_listed_required_and_delivered(run):
    def add_card(title: str, type: str, properties: dict, name: str):
        return locals()

    card = {"title": "a", "type": "b", "properties": {"title": 1}, "name": "c"}

    assert list(properties(add_card)) == as_tool(add_card).parameters["required"] == list(card)
    assert run(add_card, card).result == card


def test_parameters_may_have_names_that_pydantic_reserves(run):
    def odd(_hidden: int, model_config: int, copy: int, field_0: int, größe: int):
        return locals()

    arguments = {"_hidden": 1, "model_config": 2, "copy": 3, "field_0": 4, "größe": 5}

    assert run(odd, arguments).result == arguments


def test_a_recursive_type_arrives_whole(run, taking):
    tree = {"name": "a", "children": [{"name": "b", "children": [{"name": "c"}]}]}

    assert run(taking(Folder), {"x": tree}).result == Folder("a", [Folder("b", [Folder("c")])])


def test_a_typed_dict_from_typing_works_at_any_depth(run, taking):
    address = {"city": "Cork", "next": {"city": "Brest", "floor": "2"}}

    result = run(taking(list[Parcel]), {"x": [{"to": address}]}).result

    assert result == [Parcel({"city": "Cork", "next": {"city": "Brest", "floor": 2}})]
    assert run(taking(Page[int]), {"x": {"items": ["1"]}}).result == {"items": [1]}


def test_fields_are_described_as_parameters_are(taking):
    schema = as_tool(taking(Address)).parameters["$defs"]["Address"]

    assert schema["description"] == "Where to deliver."
    assert schema["properties"]["city"]["description"] == "The town."
    assert schema["properties"]["floor"]["description"] == "from zero"
    assert schema["required"] == ["city"]


def test_fields_give_constraints_descriptions_defaults_and_aliases(run):
    def send(
        sender: Annotated[str, Field(alias="from")],
        size: int = Field(description="how many", le=9),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
        retries: Annotated[int, Field(ge=0, default=1)] = 3,
    ):
        return sender, size, tags, retries

    assert properties(send)["size"] == {"type": "integer", "description": "how many", "maximum": 9}
    assert as_tool(send).parameters["required"] == ["from", "size"]
    assert run(send, {"from": "me", "size": 2}).result == ("me", 2, [], 3)


def test_defaults_are_shown_only_as_json_and_keep_their_identity(run):
    unset = object()

    def plan(day: date = date(2025, 1, 2), roast: Roast = Roast.DARK, limit: float = unset):
        return limit

    assert [p.get("default") for p in properties(plan).values()] == ["2025-01-02", "dark", None]
    assert run(plan).result is unset


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    port: Name of\n        the port.\n\nReturns:\n    Metres.",
        "Args:\n    port (str): Name of the port.",
        "Parameters\n----------\nport : str\n    Name of the port.\n\nReturns\n-------\nfloat",
        "Parameters\n----------\nquay, port : str\n    Name of the port.",
        ":param port: Name of\n    the port.\n:returns: Metres.",
        ":param str port: Name of the port.",
    ],
)
@pytest.mark.parametrize("prose", ["Get the tide.\n\nIn metres.", ""])
def test_docstrings_describe_parameters_in_every_style(prose, section):
    def get_tide(port: str): ...

    get_tide.__doc__ = f"{prose}\n\n{section}"

    assert as_tool(get_tide).description == prose
    assert properties(get_tide)["port"]["description"] == "Name of the port."


def test_injected_parameters_are_hidden():
    def save(text: str, db: Injected[Shop], user: Injected[str] | None = None): ...

    assert list(properties(save)) == ["text"]
    assert as_tool(save).injected == ("db",)


def star(*names: str): ...
def stars(**options: str): ...
def untyped(minutes=3): ...
def opaque(n: int, shop: Shop): ...
def callback(then: Callable[[], None]): ...
def of_class(kind: type[Shop]): ...
def unresolved(when: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("source", "named", "cure"),
    [
        (star, '"*names"', "names: list[str]"),
        (stars, '"**options"', "options: dict"),
        (untyped, '"minutes"', "minutes: int"),
        (opaque, '"shop"', "Injected"),
        (callback, '"then"', "Injected"),
        (of_class, '"kind"', "Injected"),
        (unresolved, '"when"', "import"),
        (Shop.buy, '"self"', "instance"),
        (lambda: 1, "<lambda>", "name="),
        ("get_tide", "str", "function itself"),
        (functools.partial(untyped, hours=1), "hours", "wrap"),
    ],
)
def test_what_cannot_be_a_tool_fails_with_the_cause_and_the_cure(source, named, cure):
    with pytest.raises(ToolDefinitionError) as caught:
        as_tool(source)

    assert named in caught.value.message
    assert cure in caught.value.hint


@pytest.mark.parametrize(
    "options",
    [
        {"timeout": 0},
        {"timeout": float("nan")},
        {"timeout": "5"},
        {"examples": [1]},
        {"side_effects": "no"},
        {"description": 3},
        {"retries": 2},
    ],
)
def test_a_bad_option_fails_at_once(options):
    with pytest.raises(ToolDefinitionError, match=next(iter(options))):
        tool(**options)


def test_a_name_given_by_position_fails_with_the_cure():
    with pytest.raises(ToolDefinitionError, match="name="):
        tool("get_rate")


def test_a_decorated_function_stays_a_function():
    @tiny_tool(name="sum", description="Add.", examples="2 + 2", timeout=None, untrusted=True)
    def add(a: int, *, b: int = 1):
        return a + b

    made = as_tool(add)

    assert tiny_tool is tool
    assert (add(2), add.__name__, made(2, b=3)) == (3, "add", 5)
    assert (made.name, made.description, made.examples) == ("sum", "Add.", ("2 + 2",))
    assert (made.timeout, made.untrusted) == (None, True)
    assert Tool.from_function(add, name="plus").name == "plus"


def test_one_function_can_be_offered_under_two_names():
    def ping(): ...

    sources = [tool(ping, name="a"), tool(ping, name="b"), ping]

    assert [as_tool(source).name for source in sources] == ["a", "b", "ping"]


def test_methods_of_every_kind_are_tools(run):
    shop = Shop()
    renamed = tool(shop.buy, name="purchase")

    assert run(shop.buy, {"item": "tea"}).result == ("corner", "tea")
    assert (as_tool(renamed).name, as_tool(renamed).side_effects) == ("purchase", False)
    assert as_tool(renamed).description == "Buy something."
    for method, name in [(shop.first, "above"), (Shop.second, "below"), (Shop.third, "of_class")]:
        assert as_tool(method).name == name
        assert run(method, {"n": "1"}).result == 1


@pytest.mark.parametrize("wrap", [False, True])
def test_a_partial_hides_what_it_binds(run, refusal, wrap):
    def query(db, text: str, key, limit: int = 5):
        """Search."""
        return db, text, key, limit

    bound = functools.partial(query, "db", key="secret")
    if wrap:
        functools.update_wrapper(bound, query)

    assert (as_tool(bound).name, as_tool(bound).description) == ("query", "Search.")
    assert list(properties(bound)) == ["text", "limit"]
    assert run(bound, {"text": "a"}).result == ("db", "a", "secret", 5)
    assert refusal(bound, {"text": "a", "key": "mine"}).code == "E_UNEXPECTED_ARG"


def test_a_callable_object_is_named_and_described_by_its_class(run):
    class Doubler:
        """Double a number."""

        def __call__(self, n: int):
            return 2 * n

    made = as_tool(Doubler())

    assert (made.name, made.description) == ("Doubler", "Double a number.")
    assert run(made, {"n": "4"}).result == 8


def test_a_class_is_a_tool_that_makes_an_instance(run):
    class Order(BaseModel):
        """Place an order."""

        path: Path
        count: int = 1

    assert as_tool(Order).description == "Place an order."
    assert run(Order, {"path": "a"}).result == Order(path=Path("a"))


def test_a_wrapper_is_the_tool_and_not_the_function_inside_it(run):
    def inner(n: int):
        return n

    as_tool(inner)

    @functools.wraps(inner)
    def outer(*args, **kwargs):
        return -inner(*args, **kwargs)

    assert run(outer, {"n": 1}).result == -1
    assert run(tool(functools.cache(inner), name="cached"), {"n": 1}).result == 1


def test_a_tool_cannot_be_changed():
    made = as_tool(Shop.second)
    made.to_dict()["parameters"]["properties"].clear()

    with pytest.raises(dataclasses.FrozenInstanceError):
        made.name = "other"
    assert list(made.parameters["properties"]) == ["n"]
    assert len({made, made, dataclasses.replace(made)}) == 2


def test_the_same_callable_gives_the_same_tool():
    def ping(): ...

    shop, other = Shop(), Shop()
    unheld = weakref.ref(as_tool(ping))
    gc.collect()

    assert as_tool(ping) is unheld()
    assert as_tool(shop.buy) is as_tool(shop.buy)
    assert as_tool(shop.buy) is not as_tool(other.buy)


def test_the_cache_keeps_nothing_alive():
    def ping(n: int): ...

    shop = Shop()
    bound = functools.partial(Shop.buy, shop)
    watched = [weakref.ref(each) for each in (ping, shop, bound)]
    assert len({as_tool(each) for each in (ping, shop.buy, bound)}) == 3

    del ping, shop, bound
    gc.collect()

    assert [each() for each in watched] == [None, None, None]


def test_importing_loads_no_heavy_library():
    heavy = {"pydantic", "pydantic_core", "jsonschema", "docstring_parser"}
    code = f"import sys, tercel.tools; print(sys.modules.keys() & {heavy})"

    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
