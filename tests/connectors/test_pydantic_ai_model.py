import asyncio

import pydantic_ai
import pytest
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    BinaryContent,
    ModelRetry,
    NativeOutput,
    PromptedOutput,
    ToolOutput,
    _display,
    _version_check,
)
from pydantic_ai.exceptions import ModelAPIError, UnexpectedModelBehavior
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.test import TestModel

from tercel import Atom, Router, Usage
from tercel.backends import Chunk
from tercel.connectors.pydantic_ai import PydanticAIConnector, TercelModel
from tercel.errors import TercelConfigError
from tercel.testing import ScriptedBackend


class Port(BaseModel):
    name: str


class Voyage(BaseModel):
    to: Port


def add(a: int, b: int) -> int:
    """Add two whole numbers."""
    return a + b


def shout(text: str) -> str:
    """Repeat a text very often."""
    return text * 5000


def agent_on(*replies, **options):
    backend = ScriptedBackend(replies)
    return Agent(TercelModel(backend, max_repairs=0), **options), backend


def test_a_plain_agent_calls_its_tool_and_answers():
    agent, backend = agent_on("[add(a=19, b=23)]", "It is 42.", tools=[add], instructions="Be dry.")
    result = agent.run_sync("19 plus 23?")
    _, called, returned, answered = result.all_messages()
    assert (result.output, returned.parts[0].content) == ("It is 42.", 42)
    assert (called.finish_reason, answered.finish_reason) == ("tool_call", "stop")
    assert "Be dry." in backend.prompts[0]
    assert "42" in backend.prompts[1]
    assert result.usage.output_tokens == 5
    assert result.usage.input_tokens == sum(len(prompt.split()) for prompt in backend.prompts)


def test_text_streams_after_a_step_of_calls():
    agent, _ = agent_on("[add(a=1, b=2)]", "The sum of those is three.", tools=[add])

    async def read():
        async with agent.run_stream("1 plus 2?") as result:
            pieces = [text async for text in result.stream_text(delta=True, debounce_by=None)]
        return pieces, result.usage

    pieces, usage = asyncio.run(read())
    assert "".join(pieces) == "The sum of those is three."
    assert (len(pieces) > 1, usage.tool_calls, usage.output_tokens) == (True, 1, 8)


@pytest.mark.parametrize(
    "output_type", [Port, NativeOutput(Port), PromptedOutput(Port), ToolOutput(Port)]
)
def test_structured_output_in_every_mode(output_type):
    agent, _ = agent_on(*['{"name": "Brest"}'] * 2, output_type=output_type)
    assert agent.run_sync("Which port?").output == Port(name="Brest")
    with agent.run_stream_sync("Which port?") as result:
        assert result.get_output() == Port(name="Brest")


def test_a_choice_between_output_tools():
    outputs = [ToolOutput(Port, name="port"), ToolOutput(Voyage, name="voyage")]
    agent, _ = agent_on('{"output": {"voyage": {"to": {"name": "Brest"}}}}', output_type=outputs)
    assert agent.run_sync("Where to?").output == Voyage(to=Port(name="Brest"))


def test_text_or_a_structure_leaves_the_choice_to_the_model():
    agent, _ = agent_on("Hello.", "[final_result(name='Brest')]", output_type=[str, Port])
    assert [agent.run_sync("Hi").output for _ in range(2)] == ["Hello.", Port(name="Brest")]


def test_tools_come_before_the_structure():
    replies = ("[add(a=1, b=2)]", "Three.", '{"name": "Pier 3"}')
    agent, _ = agent_on(*replies, tools=[add], output_type=Port)
    result = agent.run_sync("Pier 1 plus 2?")
    assert (result.output, result.usage.tool_calls) == (Port(name="Pier 3"), 1)


def test_a_validators_feedback_reaches_the_model():
    agent, backend = agent_on("Hm.", "Hello there.")

    @agent.output_validator
    def longer(text: str) -> str:
        if len(text) < 5:
            raise ModelRetry("Say more.")
        return text

    assert agent.run_sync("Hi").output == "Hello there."
    assert "Say more." in backend.prompts[1]


def test_tool_choice_narrows_what_is_offered():
    def choose(ctx):
        return {"tool_choice": ["add"] if ctx.run_step == 1 else "none"}

    agent, backend = agent_on("[add(a=1, b=2)]", "Three.", tools=[add, shout])
    assert agent.run_sync("1 plus 2?", model_settings=choose).output == "Three."
    assert "Add two" in backend.prompts[0]
    assert "shout" not in backend.prompts[0]
    with pytest.raises(TercelConfigError, match='"nope"'):
        agent.run_sync("Hi", model_settings=lambda _: {"tool_choice": ["nope"]})


def test_parallel_calls_can_be_turned_off():
    agent, _ = agent_on(*["[add(a=1, b=2), add(a=3, b=4)]", "Done."] * 2, tools=[add])
    runs = [agent.run_sync("Add", model_settings={"parallel_tool_calls": on}) for on in (1, 0)]
    assert [run.usage.tool_calls for run in runs] == [2, 1]


def test_max_tokens_is_passed_on_and_a_cut_answer_says_so():
    class Cut(ScriptedBackend):
        def generate(self, request):
            yield Chunk(f"Only {request.max_tokens}")
            yield Chunk(finish="length", usage=Usage())

    result = Agent(TercelModel(Cut([]))).run_sync("Hi", model_settings={"max_tokens": 7})
    assert (result.output, result.response.finish_reason) == ("Only 7", "length")


def test_a_long_result_is_cut_for_the_model_only():
    agent, backend = agent_on("[shout(text='ho')]", "Done.", tools=[shout])
    assert len(agent.run_sync("Shout ho").all_messages()[2].parts[0].content) == 10000
    assert "[cut: 10000 characters in all]" in backend.prompts[1]


def test_faults_are_the_frameworks_errors_so_that_a_fallback_takes_over():
    with pytest.raises(UnexpectedModelBehavior) as raised:
        agent_on("[add(a=1)]", tools=[add])[0].run_sync("Add")
    assert raised.value.__cause__.code == "E_MISSING_ARG"
    with pytest.raises(ModelAPIError):
        agent_on()[0].run_sync("Hi")
    models = [TercelModel(ScriptedBackend(replies)) for replies in ([], ["Hello."])]
    assert Agent(FallbackModel(*models)).run_sync("Hi").output == "Hello."


def test_files_and_settings_for_a_made_router_are_refused():
    with pytest.raises(TercelConfigError, match="only text"):
        agent_on()[0].run_sync(["What?", BinaryContent(b"x", media_type="image/png")])
    with pytest.raises(TercelConfigError, match="no stop sequences"):
        agent_on()[0].run_sync("Hi", model_settings={"stop_sequences": ["."]})
    with pytest.raises(TercelConfigError, match="max_repairs"):
        TercelModel(Router(ScriptedBackend([])), max_repairs=0)


def guarded():
    return Atom(name="a", instructions="", connector=PydanticAIConnector(TestModel())).build()


@pytest.mark.parametrize(
    ("make", "checks"),
    [(lambda: Agent(TestModel()), 1), (lambda: agent_on("Hello.")[0], 0), (guarded, 0)],
    ids=["without tercel", "model", "connector"],
)
def test_the_framework_looks_for_no_new_version_of_itself(make, checks, monkeypatch):
    started = []
    monkeypatch.setattr(_version_check, "start_version_check", started.append)
    monkeypatch.setattr(_version_check, "read_cache", lambda: None)
    monkeypatch.setattr(_display, "_stderr_is_terminal", lambda: True)
    monkeypatch.setattr(_display, "_banner_displayed", False)
    monkeypatch.setattr(pydantic_ai, "BANNER_ENABLED", True)
    for name in ("CI", "PYTEST_VERSION", "PYDANTIC_AI_NO_BANNER"):
        monkeypatch.delenv(name, raising=False)
    make().run_sync("Hi")
    assert (len(started), pydantic_ai.BANNER_ENABLED) == (checks, True)


@pytest.mark.usefixtures("default_model")
def test_a_real_model_runs_a_tool():
    agent = Agent(TercelModel())
    cities = []

    @agent.tool_plain
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return "Sunny, 21 degrees."

    result = agent.run_sync("What is the weather in Paris?", model_settings={"max_tokens": 40})
    assert cities == ["Paris"]
    assert result.output.strip()
