"""Frameworks that are given nothing but the daemon's base URL and key."""

import asyncio

import openai
import pytest
from pydantic import BaseModel

from tercel import Agent
from tercel.daemon import Server, create_app
from tercel.testing import ScriptedBackend

QUESTION = "What is the weather in Paris?"
CALL = '[get_weather(city="Paris")]'

both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])


class Weather(BaseModel):
    degrees: int


@pytest.fixture
def daemon(monkeypatch):
    """Start a daemon, name it in OpenAI's two variables, and give its model."""
    servers = []

    def daemon(model):
        servers.append(server := Server(create_app(Agent(model=model), database="sqlite://")))
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", server.api_key)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        return model

    yield daemon
    for server in servers:
        server.stop()


def weather_tool(asked):
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        asked.append(city)
        return "sunny, 21 degrees"

    return get_weather


async def ask_agents_sdk(function, streamed, **options):
    agents = pytest.importorskip("agents")
    agent = agents.Agent(name="assistant", tools=[agents.function_tool(function)], **options)
    async with openai.AsyncOpenAI() as client:  # The SDK's own would outlive this event loop.
        provider = agents.OpenAIProvider(openai_client=client)
        config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
        if not streamed:
            return (await agents.Runner.run(agent, QUESTION, run_config=config)).final_output
        result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
        events = [event async for event in result.stream_events()]
    kinds = [event.data.type for event in events if event.type == "raw_response_event"]
    assert "response.output_text.delta" in kinds
    return result.final_output


async def ask_pydantic_ai(function, streamed, **options):
    pydantic_ai = pytest.importorskip("pydantic_ai")
    async with pydantic_ai.Agent("openai:tercel", tools=[function], **options) as agent:
        assert type(agent.model).__name__ == "OpenAIResponsesModel"
        if not streamed:
            return (await agent.run(QUESTION)).output
        async with agent.run_stream(QUESTION) as result:
            return await result.get_output()


@both_ways
@pytest.mark.parametrize("ask", [ask_agents_sdk, ask_pydantic_ai])
def test_a_tool_round_trip(daemon, ask, streamed):
    model, asked = daemon(ScriptedBackend([CALL, "It is sunny."])), []

    answer = asyncio.run(ask(weather_tool(asked), streamed, instructions="Be terse."))

    assert (asked, answer) == (["Paris"], "It is sunny.")
    assert "sunny, 21 degrees" in model.prompts[1] and "Be terse." in model.prompts[1]


@both_ways
@pytest.mark.parametrize(
    ("ask", "ending"),
    [
        (ask_agents_sdk, ["[]", '{"degrees": 21}']),
        (ask_pydantic_ai, ["[final_result(degrees=21)]"]),
    ],
)
def test_a_round_trip_that_ends_in_structured_output(daemon, ask, ending, streamed):
    daemon(ScriptedBackend([CALL, *ending]))

    answer = asyncio.run(ask(weather_tool([]), streamed, output_type=Weather))

    assert answer == Weather(degrees=21)


@pytest.mark.usefixtures("default_model")
@both_ways
def test_a_real_model_makes_the_round_trip(daemon, streamed):
    from tercel.backends import open_backend
    from tercel.models import DEFAULT_MODEL

    daemon(open_backend(DEFAULT_MODEL))

    answer = asyncio.run(ask_agents_sdk(weather_tool(asked := []), streamed))

    assert asked == ["Paris"] and "21" in answer
