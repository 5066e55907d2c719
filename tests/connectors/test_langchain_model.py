"""`TercelModel` in LangChain's own agent and calls."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from pydantic import BaseModel

from tercel import Router, Usage
from tercel.backends import Chunk
from tercel.connectors.langchain import LangChainConnector, TercelModel
from tercel.errors import TercelConfigError
from tercel.guards import Atom
from tercel.testing import ScriptedBackend
from tests.connectors.test_langchain import no_trace_upload, saying  # noqa: F401


class Berth(BaseModel):
    number: int


class Anchorage(BaseModel):
    bay: str


def add(a: int, b: int) -> int:
    """Add two whole numbers."""
    return a + b


def tide(port: str) -> str:
    """Find the next high tide."""
    return "noon"


def scripted(*replies, **settings):
    return TercelModel(ScriptedBackend(replies), **settings)


def test_a_plain_agent_runs_a_tool_and_answers():
    model = scripted('[add(a="19", b=23)]', "It is 42.")
    agent = create_agent(model, [add], system_prompt="Do sums.")
    _, made, result, reply = agent.invoke(saying("What is 19 plus 23?"))["messages"]
    assert made.tool_calls[0]["args"] == {"a": 19, "b": 23}
    assert (result.text, reply.text) == ("42", "It is 42.")
    assert [one.response_metadata["finish_reason"] for one in (made, reply)] == [
        "tool_calls",
        "stop",
    ]
    assert reply.usage_metadata["output_tokens"] == 3
    assert all(part in model.router.backend.prompts[1] for part in ("Do sums.", "42"))


def test_streams_add_up_to_the_message():
    async def collect():
        return [chunk async for chunk in model.astream("Hi")]

    model = scripted("[add(a=1, b=2)]", "Good day to you.", "Hello.").bind_tools([add])
    first, *rest = model.stream("Add 1 and 2")
    assert sum(rest, first).tool_calls[0]["args"] == {"a": 1, "b": 2}
    first, *rest = asyncio.run(collect())
    whole = sum(rest, first)
    assert (whole.text, whole.usage_metadata["output_tokens"]) == ("Good day to you.", 4)
    assert first.text != whole.text
    assert asyncio.run(model.ainvoke("Hi")).text == "Hello."


@pytest.mark.parametrize("choice", ["tide", {"type": "function", "function": {"name": "tide"}}])
def test_a_named_tool_is_the_only_one(choice):
    model = scripted("[add(a=1, b=2)]", '[tide(port="Brest")]')
    reply = model.bind_tools([add, tide], tool_choice=choice).invoke("Brest")
    assert [call["name"] for call in reply.tool_calls] == ["tide"]


def test_tool_choice_and_the_parallel_flag():
    two = "[add(a=1, b=2), add(a=3, b=4)]"
    model = scripted("Three.", two, two, "Three.")
    assert len(model.bind_tools([add], tool_choice="any").invoke("Add").tool_calls) == 2
    assert len(model.bind_tools([add], parallel_tool_calls=False).invoke("Add").tool_calls) == 1
    model.bind_tools([add], tool_choice="none").invoke("Add")
    assert ["Add two whole" in prompt for prompt in model.router.backend.prompts[2:]] == [
        True,
        False,
    ]


def test_max_tokens_reaches_the_backend_and_a_cut_is_told():
    class Cut(ScriptedBackend):
        def generate(self, request):
            asked.append(request.max_tokens)
            yield Chunk("The tide")
            yield Chunk(finish="length", usage=Usage())

    asked, model = [], TercelModel(Cut([]), max_tokens=2)
    assert model.invoke("Hi").response_metadata["finish_reason"] == "length"
    model.invoke("Hi", max_tokens=10**6)
    assert asked == [2, model.router.backend.max_output_tokens]


def test_a_long_result_is_cut_for_the_model():
    made = AIMessage("", tool_calls=[{"name": "tide", "args": {"port": "Brest"}, "id": "c"}])
    model = scripted("Noon.")
    model.invoke([HumanMessage("Tide?"), made, ToolMessage("x" * 9000, tool_call_id="c")])
    assert "[cut: 9000 characters in all]" in model.router.backend.prompts[0]


def test_with_structured_output():
    model = scripted(*['{"number": "7"}'] * 2)
    assert model.with_structured_output(Berth).invoke("Berth 7") == Berth(number=7)
    assert model.with_structured_output(Berth.model_json_schema()).invoke("7") == {"number": 7}


@pytest.mark.parametrize(
    ("wanted", "reply"),
    [
        (Berth, '{"number": 7}'),
        (ToolStrategy(Berth), '{"number": 7}'),
        (ToolStrategy(Anchorage | Berth), '{"output": {"Berth": {"number": 7}}}'),
    ],
)
def test_an_agent_calls_its_tools_and_then_gives_its_structure(wanted, reply):
    model = scripted("[add(a=3, b=4)]", "No more calls.", reply)
    output = create_agent(model, [add], response_format=wanted).invoke(saying("Berth 3 plus 4"))
    assert (output["messages"][2].text, output["structured_response"]) == ("7", Berth(number=7))


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda model: model.invoke([HumanMessage([{"type": "audio"}])]), '"audio"'),
        (lambda model: model.invoke("Hi", stop=["."]), "stop sequences"),
        (lambda model: model.invoke("Hi", response_format={"type": "xml"}), "JSON Schema"),
        (lambda model: model.bind_tools([{"type": "web_search"}]), "hosted tool"),
        (lambda model: model.bind_tools([add], tool_choice="sub").invoke("Hi"), '"sub"'),
        (lambda model: model.bind_tools([add], tool_choice=[3]).invoke("Hi"), "tool_choice"),
        (lambda model: TercelModel(model.router, max_repairs=0), "already made"),
        (lambda model: TercelModel(model.router, max_tokens=0), "max_tokens"),
    ],
)
def test_what_it_cannot_do_is_refused(use, cause):
    with pytest.raises(TercelConfigError, match=cause):
        use(scripted())


@pytest.mark.parametrize("wrap", [lambda backend: backend, Router])
def test_the_connector_takes_tercels_own_models(wrap):
    backend = ScriptedBackend(["[add(a=1, b=2)]", "Three.", '{"number": 7}'])
    connector = LangChainConnector(wrap(backend))
    agent = Atom(name="sums", instructions="Do sums.", connector=connector, tools=[add]).build()
    assert [one.text for one in agent.invoke(saying("1 + 2"))["messages"][2:]] == ["3", "Three."]
    judged = connector.generate_structured(None, system="Read.", prompt="7", schema=Berth)
    assert asyncio.run(judged) == Berth(number=7)
    assert "Do sums." not in backend.prompts[-1]


@pytest.mark.thorough
@pytest.mark.usefixtures("default_model")
def test_a_real_model_runs_a_tool():
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return "sunny, 21 degrees"

    asked, model = [], TercelModel(max_tokens=40)
    agent = create_agent(model, [get_weather])
    output = agent.invoke(saying("What is the weather in Paris?"), {"recursion_limit": 8})
    assert asked == ["Paris"]
    assert output["messages"][-1].text.strip()
