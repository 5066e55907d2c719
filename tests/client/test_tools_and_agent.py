import asyncio

import pytest

from tercel import Injected, TercelConfigError
from tercel.client import (
    AgentConfig,
    AsyncRemoteAgent,
    HawkClient,
    MemoryConfig,
    RateLimitError,
    ToolLoopError,
    tool,
)
from tests.client.support import CHAT, DONE, frame, refusal, sse, wants

ADD = ("add", {"a": "20", "b": 7})


@pytest.fixture
def ran():
    return []


@pytest.fixture
def add(ran):
    @tool
    def add(a: int, b: int) -> int:
        """Add two whole numbers."""
        ran.append((a, b))
        return a + b

    return add


def test_rounds_have_the_shape_that_other_sdks_send(client, daemon, add):
    daemon.says(wants(ADD), wants(("add", {"a": 27, "b": 1})), CHAT)

    reply = client.chat_with_tools("Sum?", [add], model="m")

    first, second, third = daemon.bodies
    assert reply.response == CHAT["response"]
    assert first.keys() == {"prompt", "model", "tools"}
    assert first["tools"][0].keys() == {"name", "description", "parameters"}
    assert (third["prompt"], third["model"], third["tools"]) == ("", "m", first["tools"])
    assert second["tool_results"] == [{"tool_use_id": "c0", "content": "27", "is_error": False}]
    assert [message["role"] for message in third["messages"]] == ["assistant", "tool"] * 2
    assert third["messages"][3]["tool_results"] == third["tool_results"]
    assert len({request.headers["Idempotency-Key"] for request in daemon.seen}) == 3


def test_each_failure_goes_to_the_model_and_only_reads_follow_it(client, daemon, add, ran):
    @tool(side_effects=False)
    async def sky(city: str, who: Injected[str]) -> dict:
        await asyncio.sleep(0)
        return {"sky": "曇り", "for": who}

    def fail() -> None:
        raise OSError("disk full")

    @tool(side_effects=False)
    def essay() -> str:
        return "a" * 2_000_000

    calls = [("fail", None), ("nope", {}), ADD, ("sky", '{"city": "Ł"}')]
    daemon.says(wants(*calls, ("essay", "")), CHAT)

    client.chat_with_tools("Go", [add, sky, fail, essay], context={"who": "ann"})

    *failed, sky_result, essay_result = daemon.bodies[1]["tool_results"]
    assert [(one["is_error"], one["content"][:7]) for one in failed] == [(True, "error: ")] * 3
    assert "disk full" in failed[0]["content"] and "was not run" in failed[2]["content"]
    assert sky_result["content"] == '{"sky": "曇り", "for": "ann"}'
    assert len(essay_result["content"]) == 4000
    assert ran == []


def test_a_stop_or_a_dry_run_runs_nothing(client, daemon, add, ran):
    daemon.says(wants(ADD, finish_reason="stop"), wants(ADD))

    client.chat_with_tools("Sum?", [add])
    decision = client.chat_with_tools("Sum?", [add], dry_run=True)

    assert (ran, decision.tool_calls[0].name) == ([], "add")


def test_the_last_rounds_calls_are_not_run_but_can_be(client, daemon, add, ran):
    daemon.says(wants(ADD), wants(ADD), CHAT)

    with pytest.raises(ToolLoopError, match="after 2 rounds") as caught:
        client.chat_with_tools("Sum?", [add], max_rounds=2)
    assert len(ran) == 1

    assert client.chat_with_tools(caught.value.response, [add]).response == CHAT["response"]
    assert len(ran) == 2


def test_a_resent_round_runs_no_tool_again_and_the_turn_is_not_repeatable(client, daemon, add, ran):
    daemon.says(wants(ADD), *(refusal(429) for _ in range(4)))

    with pytest.raises(RateLimitError) as caught:
        client.chat_with_tools("Sum?", [add])

    assert (ran, caught.value.safe_to_repeat) == ([(20, 7)], False)


def test_a_tool_that_could_not_run_is_refused_first(client, daemon, add):
    def greet(who: Injected[str]) -> str:
        return who

    for tools, words in [([{"name": "a"}], "only a schema"), ([greet], "who"), ([add, add], "two")]:
        with pytest.raises(TercelConfigError, match=words):
            client.chat_with_tools("Go", tools)

    assert daemon.seen == []


def test_chat_only_offers_tools(client, daemon, add, ran):
    daemon.says(wants(ADD))

    client.chat("Sum?", tools=[add, {"type": "function", "function": {"name": "files.read"}}])

    assert [one["name"] for one in daemon.bodies[0]["tools"]] == ["add", "files.read"]
    assert ran == []


def sessions(daemon):
    return [body.get("session_id") for body in daemon.bodies]


def test_an_agent_keeps_its_settings_and_its_session(client, daemon):
    daemon.says(CHAT, {"response": "An early daemon names no session."}, CHAT, CHAT)
    agent = client.agent(AgentConfig(model="a", max_rounds=3), model="b")

    for message in "123":
        agent.chat(message)
    agent.reset()
    agent.chat("4")

    assert daemon.bodies[0] == {"prompt": "1", "model": "b", "max_turns": 3}
    assert sessions(daemon) == [None, "s1", "s1", None]


def test_an_agent_learns_its_session_from_a_stream(client, daemon):
    daemon.says(sse(frame("done", CHAT)), sse(DONE, headers={"X-Hawk-Session-ID": "h"}))
    from_done, from_header = client.agent(), client.agent()

    from_done.chat_stream("Hi").collect()
    from_header.chat_stream("Hi").close()

    assert (from_done.session_id, from_header.session_id) == ("s1", "h")


def test_memory_resumes_a_session_or_keeps_none(client, daemon):
    daemon.says(CHAT, CHAT, CHAT)
    forgetful = client.agent(memory=MemoryConfig(enabled=False))

    client.agent(memory=MemoryConfig(session_id="old")).chat("Hi")
    forgetful.chat("Hi")
    forgetful.chat("Hi")

    assert sessions(daemon) == ["old", None, None]


def test_history_skips_to_the_latest_messages(client, daemon):
    def page(*texts, **more):
        return {"data": [{"role": "user", "content": text} for text in texts], "total": 900, **more}

    daemon.says(page("a", "b", has_more=True), page("y", "z"))
    agent = client.agent(memory=MemoryConfig(session_id="s1", max_messages=2))

    assert [message.content for message in agent.history()] == ["y", "z"]
    assert "offset=898" in daemon.routes[1]
    assert client.agent().history() == []


def test_an_agents_stream_runs_its_tools_on_the_way(client, daemon, add, ran):
    daemon.says(sse("data: So: \n\n", frame("done", wants(ADD))), sse("data: 27\n\n", DONE))

    stream = client.agent(tools=[add]).chat_stream("Sum?")

    events = [(event.event, event.text) for event in stream.events()]
    assert events == [("content", "So: "), ("content", "27"), ("done", "")]
    assert (ran, stream.response.session_id) == ([(20, 7)], "s1")


def test_an_agent_resumes_its_paused_turn_once(client, daemon, add, ran):
    daemon.says(CHAT | {"status": "approval", "approval_id": "a1"}, wants(ADD), CHAT)
    agent = client.agent(tools=[add])

    agent.chat("Sum?")
    reply = agent.resume(True)

    assert daemon.routes[1:] == ["POST /v1/approvals/a1", "POST /v1/chat"]
    assert (ran, reply.response) == ([(20, 7)], CHAT["response"])
    with pytest.raises(TercelConfigError, match="does not wait"):
        agent.resume(True)


def test_an_agent_refuses_the_other_kind_of_client():
    with HawkClient("localhost:1") as client, pytest.raises(TercelConfigError, match="AsyncHawk"):
        AsyncRemoteAgent(client)
