import asyncio
import json

import pytest
from google.adk.agents import LlmAgent, RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.models import LlmRequest
from google.adk.runners import InMemoryRunner
from google.adk.tools import FunctionTool
from google.genai import types
from pydantic import BaseModel

from tercel import Atom, Router, Usage
from tercel.backends import Chunk
from tercel.connectors.adk import ADKConnector, TercelModel
from tercel.errors import TercelConfigError
from tercel.testing import ScriptedBackend


def add(a: int, b: int) -> int:
    """Add two whole numbers."""
    return a + b


def tide(port: str) -> str:
    """Find the next high tide."""
    return "noon " * 2000


class Sum(BaseModel):
    total: int


def run(runner, text, **options):
    return asyncio.run(runner.run_debug(text, quiet=True, **options))


def plain(model, **options):
    return InMemoryRunner(agent=LlmAgent(name="desk", model=model, **options))


def generate(backend, *parts, tools=(), **config):
    message = types.UserContent(parts=list(parts or ["Go"]))
    request = LlmRequest(contents=[message], config=types.GenerateContentConfig(**config))
    request.append_tools([FunctionTool(one) for one in tools])

    async def collect():
        return [one async for one in TercelModel(backend).generate_content_async(request)]

    (response,) = asyncio.run(collect())
    return response


def choosing(mode, *names):
    calling = types.FunctionCallingConfig(mode=mode, allowed_function_names=list(names) or None)
    return types.ToolConfig(function_calling_config=calling)


def test_a_plain_agent_calls_a_tool_and_streams_its_answer():
    backend = ScriptedBackend(["[add(a=19, b='23')]", "It is 42 in all."])
    runner = plain(TercelModel(backend), tools=[add], instruction="Be exact.")
    events = run(runner, "19 plus 23?", run_config=RunConfig(streaming_mode=StreamingMode.SSE))
    assert events[1].get_function_responses()[0].response == {"result": 42}
    pieces = [event.content.parts[0].text for event in events if event.partial]
    assert len(pieces) > 1
    assert "".join(pieces) == events[-1].content.parts[0].text == "It is 42 in all."
    assert "Be exact." in backend.prompts[1] and "42" in backend.prompts[1]
    usage = events[-1].usage_metadata
    assert (usage.candidates_token_count, events[-1].finish_reason) == (5, "STOP")
    assert usage.total_token_count == len(backend.prompts[1].split()) + 5


def test_a_long_result_is_cut_for_the_model_and_whole_for_the_caller():
    backend = ScriptedBackend(["[tide(port='Brest')]", "At noon."])
    app = Atom(name="desk", instructions="", tools=[tide], connector=ADKConnector(backend)).build()
    events = run(InMemoryRunner(app=app), "Tide at Brest?")
    assert events[1].get_function_responses()[0].response == {"result": tide("Brest")}
    assert "[cut: 10000 characters in all]" in backend.prompts[1]


def test_an_output_schema_works_beside_tools():
    backend = ScriptedBackend(["[add(a=1, b=2)]", "Three.", '{"total": "3"}'])
    runner = plain(TercelModel(backend), tools=[add], output_schema=Sum, output_key="sum")
    assert run(runner, "1 plus 2?")[-1].actions.state_delta["sum"] == {"total": 3}
    assert "set_model_response" not in "".join(backend.prompts)


GENAI_SCHEMA = {"type": "OBJECT", "properties": {"total": {"type": "INTEGER"}}}


@pytest.mark.parametrize(
    ("config", "reply", "expected"),
    [
        ({"response_schema": list[Sum]}, '[{"total": "3"}]', [{"total": 3}]),
        ({"response_schema": GENAI_SCHEMA}, '{"total": "3"}', {"total": 3}),
        ({"response_schema": types.Schema(**GENAI_SCHEMA)}, '{"total": "3"}', {"total": 3}),
        ({"response_json_schema": Sum.model_json_schema()}, '{"total": "3"}', {"total": 3}),
        ({"response_mime_type": "application/json"}, '{"any":  1}', {"any": 1}),
    ],
)
def test_each_form_of_schema_shapes_the_answer(config, reply, expected):
    response = generate(ScriptedBackend([reply]), **config)
    assert response.content.parts[0].text == json.dumps(expected)


def test_the_tool_choice_is_kept():
    backend = ScriptedBackend(["No call.", "[add(a=1, b=2)]"])
    response = generate(backend, tools=[add, tide], tool_config=choosing("ANY", "add"))
    assert [call.args for call in response.get_function_calls()] == [{"a": 1, "b": 2}]
    assert "high tide" not in backend.prompts[0]
    backend = ScriptedBackend(["Hello."])
    generate(backend, tools=[add], tool_config=choosing("NONE"))
    assert "whole numbers" not in backend.prompts[0]


def test_a_cut_answer_says_so():
    class Cut(ScriptedBackend):
        def generate(self, request):
            yield Chunk(f"Up to {request.max_tokens}")
            yield Chunk(finish="length", usage=Usage())

    response = generate(Cut([]), max_output_tokens=7)
    assert (response.content.parts[0].text, response.finish_reason) == ("Up to 7", "MAX_TOKENS")


def test_what_the_router_cannot_do_is_refused():
    backend = ScriptedBackend([])
    with pytest.raises(TercelConfigError, match="inline_data"):
        generate(backend, types.Part.from_bytes(data=b"pixels", mime_type="image/png"))
    with pytest.raises(TercelConfigError, match='"sail" is not among'):
        generate(backend, tools=[add], tool_config=choosing("ANY", "sail"))
    with pytest.raises(TercelConfigError, match="already made"):
        TercelModel(Router(backend), max_repairs=0)
    with pytest.raises(TercelConfigError, match="no stop sequences"):
        generate(backend, stop_sequences=["."])


def test_a_structured_call_uses_the_connectors_model_or_the_one_given():
    connector = ADKConnector(Router(ScriptedBackend(['{"total": 1}'])))
    for model, total in ((None, 1), (ScriptedBackend(['{"total": 2}']), 2)):
        call = connector.generate_structured(model, system="Count.", prompt="Ships?", schema=Sum)
        assert asyncio.run(call) == Sum(total=total)


@pytest.mark.thorough
@pytest.mark.usefixtures("default_model")
def test_a_real_model_makes_a_plain_agent_run_its_tool():
    asked = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return "sunny, 21 degrees"

    model = TercelModel()
    config = types.GenerateContentConfig(max_output_tokens=48)
    runner = plain(model, tools=[get_weather], generate_content_config=config)
    events = run(runner, "What is the weather in Paris?", run_config=RunConfig(max_llm_calls=3))
    assert asked == ["Paris"]
    assert events[-1].content.parts[0].text.strip()
