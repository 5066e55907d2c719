import asyncio

import agent_framework as af
import pytest
from pydantic import BaseModel

from tercel import Atom, Router, TercelConfigError, Usage
from tercel._settings import Limits
from tercel.backends import Backend, Capabilities, Chunk
from tercel.connectors.maf import MAFConnector, TercelModel
from tercel.testing import ScriptedBackend


class Port(BaseModel):
    name: str


def tide(port: str, day: int = 1) -> str:
    """Find the next high tide."""
    return f"noon at {port}"


def wind(port: str) -> str:
    """Find the wind."""
    return "calm"


def ask(backend, text="Tide at Brest?", **options):
    model = TercelModel(backend, function_invocation_configuration={"enabled": False})
    message = af.Message("user", text if isinstance(text, list) else [text])
    return asyncio.run(model.get_response([message], options=options))


def names(response):
    return [one.name for one in response.messages[0].contents if one.type == "function_call"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_plain_agent_runs_a_tool_and_answers(stream):
    backend = ScriptedBackend(['[tide(port="Brest")]', "At noon."])
    agent = af.Agent(TercelModel(backend), "Be brief.", tools=[tide])

    async def run():
        if stream:
            return "".join([one.text async for one in agent.run("Tide at Brest?", stream=True)])
        return (await agent.run("Tide at Brest?")).text

    assert asyncio.run(run()) == "At noon."
    assert "Be brief." in backend.prompts[0]
    assert backend.prompts[0].index("port: str") < backend.prompts[0].index("day: int")
    assert "noon at Brest" in backend.prompts[1]


def test_identical_turns_all_stay_in_the_history():
    agent = af.Agent(TercelModel(ScriptedBackend(["Yes."] * 2)))
    session = agent.create_session()
    for _ in range(2):
        asyncio.run(agent.run("Again", session=session))
    assert len(session.state["in_memory"]["messages"]) == 4


def test_a_long_result_is_cut_for_the_model():
    backend = ScriptedBackend([f'[tide(port="{"x" * 99}")]', "At noon."])
    model = TercelModel(backend, limits=Limits(max_result_chars=80))
    asyncio.run(af.Agent(model, tools=[tide]).run("Tide?"))
    assert "[cut: 107 characters in all]" in backend.prompts[1]


@pytest.mark.parametrize(("parallel", "expected"), [(True, ["tide", "wind"]), (False, ["tide"])])
def test_parallel_calls_can_be_turned_off(parallel, expected):
    backend = ScriptedBackend(['[tide(port="Brest"), wind(port="Brest")]'])
    response = ask(backend, tools=[tide, wind], allow_multiple_tool_calls=parallel)
    assert (names(response), response.finish_reason) == (expected, "tool_calls")


@pytest.mark.parametrize(
    "choice",
    [
        {"mode": "required", "required_function_name": "wind"},
        {"mode": "auto", "allowed_tools": ["wind"]},
    ],
)
def test_the_tool_choice_narrows_the_offer(choice):
    backend = ScriptedBackend(['[wind(port="Brest")]'])
    assert names(ask(backend, tools=[tide, wind], tool_choice=choice)) == ["wind"]
    assert "high tide" not in backend.prompts[0]


def test_the_token_cap_usage_and_truncation_are_passed_on():
    class Cut(Backend):
        capabilities = Capabilities(scripted=True)

        def generate(self, request):
            self.max_tokens = request.max_tokens
            yield Chunk("At")
            yield Chunk(
                finish="length",
                usage=Usage(model_calls=1, prompt_tokens=7, cached_tokens=2, completion_tokens=3),
            )

    response = ask(backend := Cut(), max_tokens=3)
    assert (response.text, response.finish_reason, backend.max_tokens) == ("At", "length", 3)
    assert response.usage_details == {
        "input_token_count": 7,
        "output_token_count": 3,
        "total_token_count": 10,
        "cache_read_input_token_count": 2,
    }


@pytest.mark.parametrize(
    "response_format",
    [
        Port,
        Port.model_json_schema(),
        {"type": "json_schema", "json_schema": {"name": "p", "schema": Port.model_json_schema()}},
    ],
)
def test_structured_output_keeps_to_its_schema(response_format):
    backend = ScriptedBackend(['{"title": "Brest"}', '{"name": "Brest"}'])
    value = ask(backend, response_format=response_format).value
    assert value == (Port(name="Brest") if response_format is Port else {"name": "Brest"})


def test_json_mode_takes_any_object():
    response = ask(ScriptedBackend(['{"a": 1}']), response_format={"type": "json_object"})
    assert response.value == {"a": 1}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"text": ["See", af.Content.from_data(b"x", "image/png")]}, "only text"),
        ({"tools": [{"type": "web_search"}]}, '"web_search"'),
        ({"stop": ["."]}, "no stop sequences"),
        ({"response_format": int}, "Pydantic model"),
    ],
)
def test_what_it_cannot_do_is_refused(options, words):
    with pytest.raises(TercelConfigError, match=words):
        ask(ScriptedBackend([]), **options)


@pytest.mark.parametrize("wrap", [lambda backend: backend, Router])
def test_the_connector_takes_tercels_models(wrap):
    backend = ScriptedBackend(['[tide(port="Brest")]', "At noon.", '{"name": "Brest"}'])
    connector = MAFConnector(wrap(backend))
    agent = Atom(name="port", instructions="", tools=[tide], connector=connector).build()
    assert asyncio.run(agent.run("Tide at Brest?")).text == "At noon."
    work = connector.generate_structured(None, system="Name it.", prompt="Brest", schema=Port)
    assert asyncio.run(work) == Port(name="Brest")
    assert "high tide" not in backend.prompts[2]


@pytest.mark.thorough
@pytest.mark.usefixtures("default_model")
def test_a_real_model_runs_a_tool_in_a_plain_agent():
    timers = []

    def set_timer(minutes: int) -> str:
        """Start a countdown timer."""
        timers.append(minutes)
        return f"The timer is set for {minutes} minutes."

    model = TercelModel()
    agent = af.Agent(model, tools=[set_timer], default_options={"max_tokens": 40})
    response = asyncio.run(agent.run("Set a timer for 10 minutes"))
    assert timers == [10]
    assert response.text
