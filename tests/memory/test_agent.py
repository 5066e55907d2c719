import asyncio
import sys

import pytest

from tercel import Agent, Message, TercelConfigError, ToolCall, Verdict, guards, orbital
from tercel.memory import Memory, Reminder
from tercel.routing import as_request
from tercel.routing.prompt import calling_prompt
from tercel.routing.read import read_request
from tercel.testing import ScriptedBackend
from tercel.tools import as_tool

FACT = "My sister lives in Bergen"
REQUEST = "Weather where my sister lives"
CALL = '[get_weather(city="Bergen")]'
HISTORIES = {
    "none": [],
    "answer": [Message("user", "Hi"), Message("assistant", "Hello.")],
    "call": [
        Message("user", "Weather in Oslo"),
        Message("assistant", calls=(ToolCall("get_weather", {"city": "Oslo"}, "c"),)),
        Message("tool", "Rain", call_id="c"),
    ],
    "question": [Message("user", "Get the weather"), Message("assistant", "Which city?")],
}


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"Rain in {city}"


@pytest.fixture
def knowing(local):
    local.remember(FACT)
    local.remember("Bins go out on Thursday")
    return local


@pytest.mark.parametrize("history", HISTORIES.values(), ids=HISTORIES)
def test_facts_come_after_the_cached_prefix_and_stay_out_of_the_history(knowing, history):
    model = ScriptedBackend([CALL, CALL])
    for memory in (None, knowing):
        agent = Agent([get_weather], model=model, instructions="Be brief.", memory=memory)
        result = agent.run(REQUEST, history=history)
    plain, recalled = model.prompts

    assert recalled.startswith(plain[: plain.index("Be brief.") + len("Be brief.")])
    assert recalled.index(FACT) < recalled.rindex(REQUEST)
    assert "Bins" not in recalled
    assert FACT not in str(result.messages)


@pytest.mark.parametrize("history", HISTORIES.values(), ids=HISTORIES)
def test_the_router_reads_the_same_request_and_can_ground_on_the_facts(local, encoder, history):
    local.remember("Don't ask where my sister lives: is it not Bergen?")
    plain, tools = [*history, Message("user", REQUEST)], (as_tool(get_weather),)
    recalled = Reminder(local, {}).add_to(plain, ScriptedBackend([]))
    before, after = (read_request(one, tools, encoder) for one in (plain, recalled))
    requests = [
        as_request(calling_prompt(one, tools, "python").calls, ScriptedBackend([]))
        for one in (plain, recalled)
    ]

    assert after.passages[0] == before.passages[0]
    assert [passage.origin for passage in after.passages if "Bergen" in passage.text] == ["history"]
    assert requests[1].prefixes == requests[0].prefixes
    assert len(requests[1].prefixes) == 2


def test_a_new_conversation_opens_with_the_facts_in_the_users_words(knowing):
    asked = [Message("system", "Be brief."), Message("user", REQUEST)]

    shown = Reminder(knowing, {}).add_to(asked, ScriptedBackend([]))

    assert shown == [asked[0], Message("user", FACT), Message("assistant", "Noted."), asked[1]]


def test_a_run_recalls_from_its_own_scope(knowing):
    model = ScriptedBackend([CALL])
    Agent([get_weather], model=model, memory=knowing).run(REQUEST, context={"memory_scope": "bob"})

    assert FACT not in model.prompts[0]


@pytest.mark.parametrize("verdict", [{}, {"guidance": "Decline politely."}])
def test_nothing_is_recalled_for_a_blocked_message(knowing, encoder, verdict):
    @orbital
    def refuse(ctx):
        return Verdict.block("no", **verdict)

    calls = encoder.calls
    agent = Agent(model=ScriptedBackend(["No."]), memory=knowing, input_orbitals=[refuse])

    assert (agent.run(REQUEST).status, encoder.calls) == ("blocked", calls)


def test_a_pause_holds_no_facts_and_what_is_forgotten_leaves_the_prompt(knowing):
    model = ScriptedBackend(['[forget(topic="sister")]', "Done."])
    asking = [guards.ask()]
    agent = Agent(knowing.tools(), model=model, memory=knowing, max_steps=2, call_orbitals=asking)
    paused = agent.run("Forget where my sister lives").paused

    assert FACT not in str(paused)
    assert agent.resume(paused, approved=True).text == "Done."
    assert [FACT in prompt.replace(f"Forgotten: {FACT}", "") for prompt in model.prompts] == [
        True,
        False,
    ]


def test_memory_must_be_a_memory():
    with pytest.raises(TercelConfigError, match="a Memory"):
        Agent(model=ScriptedBackend([]), memory="notes.db")


def test_mcp_clients_get_one_scope(tmp_path):
    mcp = pytest.importorskip("mcp")
    words = ["-m", "tercel", "mcp", "--memory", "--db", str(tmp_path / "m.db"), "--scope", "ada"]
    no_encoder = {"TERCEL_ENCODER": str(tmp_path)}
    server = mcp.StdioServerParameters(command=sys.executable, args=words, env=no_encoder)

    async def talk(errors):
        async with mcp.Client(mcp.stdio_client(server, errors)) as client:
            await client.call_tool("remember", {"content": FACT})
            return (await client.call_tool("recall", {"query": "sister"})).content[0].text

    with (tmp_path / "stderr").open("w") as errors:
        assert asyncio.run(talk(errors)).endswith(FACT)
    with Memory(tmp_path / "m.db") as memory:
        assert memory.scopes() == {"ada": 1}


@pytest.mark.thorough
@pytest.mark.usefixtures("default_model")
@pytest.mark.parametrize(
    ("fact", "city"), [(FACT, "Bergen"), ("My sister Ilse moved to Tromsø last spring.", "Tromsø")]
)
def test_the_default_model_takes_a_value_from_memory(fact, city):
    memory = Memory("sqlite://")
    memory.remember(fact)
    agent = Agent([get_weather, *memory.tools()], memory=memory)

    assert agent.run("What's the weather where my sister lives?").text == f"Rain in {city}"
