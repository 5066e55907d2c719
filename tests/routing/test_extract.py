import asyncio
from collections.abc import Callable

import pytest
from pydantic import BaseModel, ConfigDict, Field, RootModel

from tercel import CallError, Limits, Router, TercelConfigError
from tercel.backends import Capabilities, Chunk
from tercel.backends._control import escape
from tercel.testing import ScriptedBackend


class Guest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str
    age: float = Field(default=0, ge=0)


class Unwritable(BaseModel):
    action: Callable


class Capped(ScriptedBackend):
    def generate(self, request):
        yield Chunk(self._function(""), finish="length")


ADA = '{"name": "Ada"}'


def extract(reply, schema=Guest, backend=ScriptedBackend, **options):
    return Router(backend([reply]), max_repairs=0, **options).extract("Ada is here.", schema)


@pytest.mark.parametrize(
    "reply",
    [
        ADA,
        f"Here it is:\n```json\n{ADA}\n```\nAnything else?",
        f'"Ada" is the guest: {ADA}',
        f'<think>Not {{"name": "Bob"}}.</think>{ADA}',
        f'{{"name": "Bob"}} is wrong.</think>{ADA}',
        f"It needs {{name}}.</think>{ADA}",
    ],
)
def test_the_value_is_found_among_prose_and_reasoning(reply):
    assert extract(reply) == Guest(name="Ada")


def test_a_tag_inside_the_value_is_text():
    assert extract('Here: {"name": "</think>"}').name == "</think>"


def test_a_copied_control_token_arrives_as_it_was_written():
    assert extract(escape('{"name": "<|im_end|>"}')).name == "<|im_end|>"


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        ("", "E_EMPTY"),
        ("<think>Hm.</think>", "E_EMPTY"),
        (f"<think>Perhaps {ADA}", "E_TRUNCATED"),
        ("I cannot tell.", "E_BAD_SYNTAX"),
        ('{"name": "Ada", "age": Infinity}', "E_BAD_SYNTAX"),
        ('{"name": "Ada", "age": 1e999}', "E_BAD_SYNTAX"),
        ("{}", "E_MISSING_ARG"),
        ('{"name": "Ada", "pet": "cat"}', "E_UNEXPECTED_ARG"),
        ('{"name": "Ada", "age": -1}', "E_TYPE_COERCION"),
        pytest.param('{"name": ' + "[" * 40 + "]" * 40 + "}", "E_LIMIT", id="deep"),
        pytest.param('{"name": ' + "[" * 100_000, "E_LIMIT", id="bottomless"),
    ],
)
def test_a_wrong_reply_raises_with_its_code(reply, code):
    with pytest.raises(CallError) as caught:
        extract(reply)

    assert caught.value.code == code


@pytest.mark.parametrize(("reply", "schema"), [('{"name": "A', Guest), ("12", RootModel[int])])
def test_a_value_that_the_token_cap_cut_is_refused(reply, schema):
    with pytest.raises(CallError, match="E_TRUNCATED"):
        extract(reply, schema, Capped)


def test_a_whole_value_counts_though_the_model_ran_on_to_the_cap():
    assert extract(ADA + "\n" * 99, backend=Capped).name == "Ada"


def test_a_repair_names_the_field():
    model = ScriptedBackend(['{"name": "Ada", "age": -1}', ADA])

    assert asyncio.run(Router(model).aextract("Ada is here.", Guest)).name == "Ada"
    assert "age: Input should be greater" in model.prompts[1]


@pytest.mark.parametrize(
    ("reply", "kind", "value"), [("Here: [1, 2]", list[int], [1, 2]), ("123", int, 123)]
)
def test_a_root_model_may_hold_a_list_or_a_number(reply, kind, value):
    assert extract(reply, RootModel[kind]).root == value


def test_under_a_grammar_a_number_is_given_an_end():
    class Constrained(ScriptedBackend):
        capabilities = Capabilities(raw=True, schema=True)

        def generate(self, request):
            assert request.schema["required"] == ["value"]
            return super().generate(request)

    assert extract('{"value": 123}', RootModel[int], Constrained).root == 123


@pytest.mark.parametrize("schema", [dict, {"type": "object"}, Guest(name="Ada"), Unwritable])
def test_what_is_not_a_model_with_a_schema_is_the_callers_mistake(schema):
    with pytest.raises(TercelConfigError):
        extract(ADA, schema)


def test_the_depth_limit_is_the_routers():
    with pytest.raises(CallError, match="E_LIMIT"):
        extract("[[1]]", RootModel[list], limits=Limits(max_depth=1))
