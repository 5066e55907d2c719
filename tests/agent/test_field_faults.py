"""Mistakes that small models are known to make, from the raw reply to the function."""

import json
from dataclasses import dataclass, field
from enum import Enum
from typing import Annotated, Literal, Optional

import pytest
from pydantic import BaseModel, Field

from tercel import Agent, TextDelta, Tool, tool
from tercel.backends import Chunk
from tercel.testing import ScriptedBackend


class Roast(Enum):
    DARK = "dark"


@dataclass
class Box:
    kg: int


class Crate(BaseModel):
    kg: int


@dataclass
class Folder:
    children: list["Folder"] = field(default_factory=list)


def get_tide(port: str):
    return port


def ring_bell():
    return "rung"


def add(a: int, b: int):
    return a + b


def purge(force: bool):
    return force


def tag(ids: list[int], meta: dict[str, int]):
    return ids, meta


def find(limit: int = 15, tag: str | None = "new"):
    return limit, tag


def brew(size: Literal["s", "l"], cups: int | str, roast: Roast, note: Optional[str] = None):  # noqa: UP045
    return size, cups, roast, note


def ship(box: Box, crate: Crate):
    return box, crate


def walk(root: Folder):
    return root


def nap(mins: "Annotated[int, 'how long']"):
    return mins


def add_card(title: str, type: str, properties: dict, name: str):
    return title, type, properties, name


def post(pages: list[Annotated[str, Field(max_length=5000)]]):
    return len(pages[0])


TOOLS = [get_tide, ring_bell, add, purge, tag, find, brew, ship, walk, nap, add_card, post]
TREE = {"children": [{"children": [{"children": []}]}]}


def call(name, arguments):
    return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)


def run(reply, tools=TOOLS):
    return Agent(tools, model=ScriptedBackend([reply]), max_repairs=0).run("Go")


@pytest.mark.parametrize(
    ("reply", "returned"),
    [
        ('{"name":"get_tide","arguments":{"port":"Brest"}}', "Brest"),
        ('{"name":"get_tide","parameters":{"port":"close with } then {"}}', "close with } then {"),
        (
            '{"name":"ring_bell","arguments":{}}<|/tool_call|><|assistant|>Ringing now. '
            '[{"name":"ring_bell","arguments":{}}]',
            "rung",
        ),
        (call("add", {"a": "20", "b": "7"}), 27),
        (call("purge", {"force": "false"}), False),
        (call("purge", {"force": "False"}), False),
        (call("purge", {"force": "true"}), True),
        (call("add", {"a": 7300000000000000011, "b": 0}), 7300000000000000011),
        (call("add", {"a": "7300000000000000011", "b": 0}), 7300000000000000011),
        (call("tag", {"ids": "[4, 9]", "meta": '{"k": 1}'}), ([4, 9], {"k": 1})),
        (call("get_tide", {"port": "[4, 9]"}), "[4, 9]"),
        (call("find", {"limit": None, "tag": None}), (15, None)),
        (
            call("brew", {"size": "s", "cups": "two", "roast": "dark"}),
            ("s", "two", Roast.DARK, None),
        ),
        (call("ship", {"box": {"kg": 3}, "crate": {"kg": 4}}), (Box(3), Crate(kg=4))),
        (call("walk", {"root": TREE}), Folder([Folder([Folder()])])),
        (call("nap", {"mins": "5"}), 5),
        *((call("ring_bell", empty), "rung") for empty in ("", None, {})),
        ('{"name": "ring_bell"}', "rung"),
        (
            '[add_card(title="t", type="y", properties={"k": 1}, name="n")]',
            ("t", "y", {"k": 1}, "n"),
        ),
        (r'{"name":"get_tide","arguments":{"port":"D:\Work\data.csv"}}', r"D:\Work\data.csv"),
        (r'{"name":"get_tide","arguments":{"port":"a\nb\\c"}}', "a\nb\\c"),
        (call("post", {"pages": ["a" * 5000]}), 5000),
        ("[add(20, b=7)]", 27),
    ],
    ids=lambda value: repr(value)[:70],
)
def test_the_function_runs_once_with_what_the_model_meant(reply, returned):
    events = list(Agent(TOOLS, model=ScriptedBackend([reply])).stream("Go"))
    result = events[-1].result

    assert result.status == "tool"
    assert [repr(made.result) for made in result.calls] == [repr(returned)]
    assert not any(isinstance(event, TextDelta) for event in events)
    (written,) = result.messages[1].to_dict()["tool_calls"]
    assert json.loads(written["function"]["arguments"]) == result.calls[0].arguments


@pytest.mark.parametrize(
    ("reply", "code", "mentions"),
    [
        (call("purge", {"force": "perhaps"}), "E_TYPE_COERCION", "force"),
        (call("brew", {"size": "xl", "cups": 1, "roast": "dark"}), "E_TYPE_COERCION", '"s", "l"'),
        (call("add_card", {"title": "t", "type": "y", "name": "n"}), "E_MISSING_ARG", "properties"),
        (call("post", {"pages": ["a" * 5001]}), "E_TYPE_COERCION", "5000"),
        ('{"name":"tag","arguments":{"ids":[4,9', "E_TRUNCATED", "cut off"),
        ("[ring_bell(), add(a=1, b=2", "E_TRUNCATED", "cut off"),
    ],
    ids=lambda value: value[:40],
)
def test_nothing_runs_on_arguments_that_are_wrong_or_unfinished(reply, code, mentions):
    result = run(reply)

    assert (result.status, result.error.code, result.calls) == ("error", code, [])
    assert mentions in result.error.message


def test_a_call_in_the_reasoning_is_not_made():
    result = run(
        f"<think>Maybe <tool_call>{call('ring_bell', {})}</tool_call>? No.</think>Nothing."
    )

    assert (result.status, result.text, result.calls) == ("final", "Nothing.", [])


def test_reasoning_that_the_prompt_opened_is_never_shown():
    class Thinker(ScriptedBackend):
        def render(self, messages):
            return super().render(messages) + "<think>"

        def generate(self, request):
            yield from map(Chunk, ["Six sevens.</th", "ink>4", "2"])
            yield Chunk(finish="stop")

    *deltas, end = Agent(TOOLS, model=Thinker([])).stream("Six times seven?")

    assert "".join(delta.text for delta in deltas) == end.result.text == "42"


def test_a_recursive_schema_delivers_the_whole_tree():
    folder = {"properties": {"children": {"type": "array", "items": {"$ref": "#/$defs/F"}}}}
    parameters = {"properties": {"root": {"$ref": "#/$defs/F"}}, "$defs": {"F": folder}}
    walker = Tool.from_schema({"name": "walk", "parameters": parameters}, lambda root: root)

    assert run(call("walk", {"root": TREE}), [walker]).calls[0].result == TREE


@pytest.mark.parametrize("name", ["files.read", "crm:find", "get-rate"])
@pytest.mark.parametrize("form", ["[{}()]", '{{"name": "{}", "arguments": {{}}}}'])
def test_a_name_with_punctuation_reaches_its_own_function(name, form):
    def named(name):
        return tool(lambda: name, name=name)

    model = ScriptedBackend([form.format(name)])
    result = Agent(map(named, ["files.read", "crm:find", "get-rate"]), model=model).run("Go")

    assert result.calls[0].result == name
    assert name in model.prompts[0]


def test_the_next_prompt_holds_other_scripts_as_characters():
    def sky(city: str):
        return {"sky": "曇り"}

    model = ScriptedBackend([r'[sky(city="\u0141ód\u017a")]', "Cloudy."])
    result = Agent([sky], model=model, max_steps=2).run("Weather?")

    assert result.calls[0].arguments == {"city": "Łódź"}
    assert "Łódź" in model.prompts[1]
    assert "曇り" in model.prompts[1]


@pytest.mark.parametrize("id_field", [{}, {"id": None}, {"id": ""}, {"id": "same"}])
def test_parallel_calls_get_distinct_ids_that_their_results_carry(id_field):
    calls = [{**id_field, "name": "get_tide", "arguments": {"port": port}} for port in "ab"]

    result = run(json.dumps(calls))

    ids = [made.id for made in result.calls]
    assert len(set(ids)) == 2
    assert [made.id for made in result.messages[1].calls] == ids
    assert [(m.call_id, m.content) for m in result.messages[2:]] == [(ids[0], "a"), (ids[1], "b")]
