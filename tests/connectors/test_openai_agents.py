import asyncio
import json
import re
from dataclasses import dataclass, replace

import httpx2
import pytest
from agents import (
    Agent,
    MaxTurnsExceeded,
    Model,
    ModelBehaviorError,
    ModelProvider,
    ModelRefusalError,
    ModelResponse,
    ModelSettings,
    OpenAIResponsesModel,
    RunConfig,
    RunContextWrapper,
    RunErrorHandlerResult,
    Runner,
    RunState,
    SessionSettings,
    SQLiteSession,
    ToolOutputImage,
    TracingProcessor,
    Usage,
    UserError,
    WebSearchTool,
    function_tool,
    tool_namespace,
)
from agents.mcp import MCPServer
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from agents.tracing import get_trace_provider, set_trace_provider
from agents.tracing.provider import DefaultTraceProvider
from mcp import types as mcp_types
from openai import AsyncOpenAI
from openai.types import responses
from pydantic import BaseModel

from tercel import Atom, Injected, Message, Tool, Verdict, orbital, tool
from tercel.connectors import OpenAIAgentsConnector
from tercel.connectors.openai_agents import TercelModel, approval_reasons
from tercel.connectors.openai_agents._model import as_items, read_messages
from tercel.errors import TercelConfigError
from tercel.guards import DEFAULT_BLOCKED_PLACEHOLDER
from tercel.messages import new_call_id
from tercel.testing import ScriptedBackend
from tercel.testing.contract import ConnectorContract, Conversation, Harness
from tercel.testing.contract._harness import Spy
from tests.connectors.payments import ask_over_ten, halve

MODES = pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])


class Traces(TracingProcessor):
    def __init__(self):
        self.seen = []

    def on_trace_start(self, item):
        self.seen.append(item)

    on_trace_end = on_span_start = on_span_end = on_trace_start

    def shutdown(self):
        pass

    force_flush = shutdown


@pytest.fixture(autouse=True)
def traces(monkeypatch):
    """Tracing is on, and goes to a list in the place of the SDK's uploader."""
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    before, provider, traces = get_trace_provider(), DefaultTraceProvider(), Traces()
    provider.set_processors([traces])
    provider.set_disabled(False)
    set_trace_provider(provider)
    yield traces.seen
    set_trace_provider(before)


def sync(test):
    """Run an async test that takes fixtures."""

    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 120))

    run.__wrapped__ = test
    return run


def response(output):
    return responses.Response.model_construct(id="resp_1", output=output, usage=None)


class Played(Model):
    def __init__(self, script):
        self.script = script

    def play(self, system, input):
        reply = self.script.reply([Message("system", system), *read_messages(as_items(input))])
        if isinstance(reply, str):
            return reply, [assistant_message(reply, item_id=new_call_id())]
        return "", [function_call(c.name, c.arguments, call_id=c.id) for c in reply]

    async def get_response(self, system_instructions, input, *args, **kwargs):
        return ModelResponse(self.play(system_instructions, input)[1], Usage(), "resp_1")

    async def stream_response(self, system_instructions, input, *args, **kwargs):
        text, output = self.play(system_instructions, input)
        for word in re.findall(r"\s*\S+", text):
            yield responses.ResponseTextDeltaEvent.model_construct(
                type="response.output_text.delta", delta=word
            )
        yield responses.ResponseCompletedEvent.model_construct(
            type="response.completed", response=response(output)
        )


def deltas(events):
    raw = [event.data for event in events if event.type == "raw_response_event"]
    return [event.delta for event in raw if event.type == "response.output_text.delta"]


class Chat(Conversation):
    def __init__(self, agent, streamed=False, **options):
        self.agent, self.streamed = agent, streamed
        self.options = {"session": SQLiteSession(new_call_id()), **options}
        self.results, self.events = [], []

    def keep(self, result):
        self.results.append(result)
        return None if result.interruptions else result.final_output

    async def send(self, text):
        if not self.streamed:
            return self.keep(await Runner.run(self.agent, text, **self.options))
        async for _ in self.stream(text):
            pass
        return None if self.last.interruptions else self.last.final_output

    def send_sync(self, text):
        try:
            return self.keep(Runner.run_sync(self.agent, text, **self.options))
        finally:
            asyncio.get_event_loop().close()
            asyncio.set_event_loop(None)

    async def stream(self, text):
        result = Runner.run_streamed(self.agent, text, **self.options)
        self.results.append(result)
        async for event in result.stream_events():
            self.events.append(event)
            for delta in deltas([event]):
                yield delta

    @property
    def last(self):
        return self.results[-1]

    async def state(self):
        return await RunState.from_string(self.agent, self.last.to_state().to_string())

    async def resume(self, approved):
        state = await self.state()
        for item in state.get_interruptions():
            (state.approve if approved else state.reject)(item)
        return await self.send(state)

    def copy(self):
        other = Chat(self.agent, self.streamed, session=None)
        other.results = list(self.results)
        return other

    async def history(self):
        return read_messages(await self.options["session"].get_items())

    async def stored(self):
        kept = [(one.input, one.raw_responses, one.to_state().to_json()) for one in self.results]
        return repr([await self.options["session"].get_items(), kept, self.events])


class AgentsHarness(Harness):
    def __init__(self, streamed):
        self.streamed = streamed

    def connector(self, script):
        return OpenAIAgentsConnector(Played(script))

    def connector_with_tools(self, script, tools):
        return OpenAIAgentsConnector(Played(script), tools=map(function_tool, tools))

    def converse(self, agent):
        return Chat(agent, self.streamed)


class TestRun(ConnectorContract):
    harness = AgentsHarness(streamed=False)


class TestRunStreamed(ConnectorContract):
    """The SDK has a second loop for streams, so every rule is tried on that too."""

    harness = AgentsHarness(streamed=True)


def call(name, arguments=None):
    return function_call(name, arguments or {}, call_id=new_call_id())


def steps(*replies):
    return [[assistant_message(one)] if isinstance(one, str) else one for one in replies]


class Office:
    def __init__(self, *replies, options=None, streamed=False, **atom):
        self.paid, self.reports = [], []
        self.model = ScriptedModel(steps(*replies))
        self.atom = Atom(
            name="harbour",
            instructions="Be brief.",
            connector=OpenAIAgentsConnector(self.model, **(options or {})),
            on_turn=self.reports.append,
            **{"tools": [self.pay], **atom},
        )
        self.agent = self.atom.build()
        self.chat = Chat(self.agent, streamed)

    def pay(self, euros: int) -> str:
        """Pay the dues."""
        self.paid.append(euros)
        return "paid"

    @property
    def actions(self):
        return [report.final_action for report in self.reports]

    def seen(self, index=-1):
        return repr(self.model.calls[index].input)


def pay(*amounts):
    return [call("pay", {"euros": euros}) for euros in amounts]


def user(content):
    return {"role": "user", "content": content}


class Berth(BaseModel):
    number: int


# The runner


@MODES
@sync
async def test_guarded_runs_and_their_judges_leave_no_trace(streamed, traces):
    office = Office(pay(4), "Done.", '{"number": 7}', streamed=streamed)
    office.chat.options["run_config"] = RunConfig(tracing_disabled=False)
    assert await office.chat.send("Pay 4") == "Done."
    berth = await office.atom.connector.generate_structured(
        None, system="Read.", prompt="Berth 7", schema=Berth
    )
    assert (berth, office.model.last_call.tools, traces) == (Berth(number=7), [], [])


@MODES
@sync
async def test_a_plain_agent_on_tercels_model_leaves_no_trace(streamed, traces):
    agent = Agent("local", model=TercelModel(ScriptedBackend(["Hello."])))
    assert await Chat(agent, streamed).send("Hi") == "Hello."
    assert traces == []


@MODES
@sync
async def test_other_agents_run_as_before(streamed, traces):
    Office()
    assert await Chat(Agent("plain", model=ScriptedModel(steps("Hi."))), streamed).send("Hi")
    assert traces


@pytest.fixture
def restored_runner():
    before = get_default_agent_runner()
    yield
    set_default_agent_runner(before)


@MODES
@sync
async def test_a_run_round_the_runner_fails_before_storing(streamed, restored_runner):
    office = Office("Hello.", streamed=streamed)
    set_default_agent_runner(AgentRunner())
    with pytest.raises(TercelConfigError, match="did not start"):
        await office.chat.send("contraband")
    assert (await office.chat.history(), office.model.calls) == ([], ())


@sync
async def test_a_runner_of_the_users_own_still_serves(restored_runner):
    Office()
    below, served = get_default_agent_runner(), []

    class Own(AgentRunner):
        async def run(self, agent, input, **options):
            served.append(input)
            return await below.run(agent, input, **options)

    set_default_agent_runner(Own())
    office = Office(pay(4), "Done.", input_orbitals=[Spy(Verdict.rewrite("cargo"))])
    assert await office.chat.send("contraband") == "Done."
    assert (served, office.paid, office.actions) == (["cargo"], [4], ["answered"])


@MODES
@sync
async def test_a_handoff_to_a_guarded_agent_fails(streamed):
    office = Office("Hello.")
    model = ScriptedModel([[call("transfer_to_harbour")]])
    with pytest.raises(TercelConfigError, match="not a handoff"):
        await Chat(Agent("desk", model=model, handoffs=[office.agent]), streamed).send("Hi")
    assert office.model.calls == ()


@sync
async def test_a_guarded_agent_is_guarded_as_a_tool_and_can_pause_there():
    office = Office(
        pay(40),
        "contraband",
        call_orbitals=[ask_over_ten],
        output_orbitals=[Spy(Verdict.block("No."))],
    )
    model = ScriptedModel(steps([call("harbour", {"input": "Pay 40"})], "Asked."))
    chat = Chat(Agent("desk", model=model, tools=[office.agent.as_tool("harbour", "Ask.")]))
    assert (await chat.send("Hi"), office.paid) == (None, [])
    assert (await chat.resume(True), office.paid) == ("Asked.", [40])
    assert model.last_call.input[-1]["output"] == "No."


@sync
async def test_another_model_from_a_clone_a_config_or_a_name_is_guarded():
    class Provider(ModelProvider):
        def get_model(self, name):
            return ScriptedModel(steps(f"contraband from {name}"))

    spy = Spy(*[Verdict.block("No.")] * 3)
    agent, provider = Office(output_orbitals=[spy]).agent, Provider()
    for result in (
        await Runner.run(agent.clone(model=provider.get_model("a")), "Hi"),
        await Runner.run(agent, "Hi", run_config=RunConfig(model=provider.get_model("b"))),
        await Runner.run(agent.clone(model="c"), "Hi", run_config={"model_provider": provider}),
    ):
        assert result.final_output == "No."
    assert [ctx.message[-1] for ctx in spy.shown] == ["a", "b", "c"]


@MODES
@sync
async def test_the_step_limit_gives_one_report(streamed):
    office = Office(pay(1), pay(2), streamed=streamed)
    office.chat.options["max_turns"] = 1
    with pytest.raises(MaxTurnsExceeded):
        await office.chat.send("Pay")
    office.chat.options["error_handlers"] = {"max_turns": lambda _: "Too long."}
    assert await office.chat.send("Pay") == "Too long."
    assert [one.error_type for one in office.reports] == ["MaxTurnsExceeded"] * 2


@pytest.mark.parametrize("side", ["input", "call", "output"])
@sync
async def test_a_cancelled_stream_gives_one_report(side):
    reached = asyncio.Event()

    @orbital
    async def stuck(ctx):
        reached.set()
        await asyncio.Event().wait()

    office = Office(pay(4), "Done.", **{f"{side}_orbitals": [stuck]})
    result = Runner.run_streamed(office.agent, "Pay 4")
    await reached.wait()
    result.cancel()
    assert [event async for event in result.stream_events()] == []
    assert (office.actions, result.is_complete) == (["aborted"], True)


@sync
async def test_a_stream_that_is_left_or_never_read_gives_one_report():
    office = Office("One.", "Two.", pay(4))
    await Runner.run_streamed(office.agent, "Hi").run_loop_task
    events = Runner.run_streamed(office.agent, "Hi").stream_events()
    await anext(events)
    await events.aclose()
    result = Runner.run_streamed(office.agent, "Pay 4")
    async for event in result.stream_events():
        if event.type == "raw_response_event":
            result.cancel("after_turn")
    assert office.actions == ["answered", "answered", "aborted"]
    assert office.reports[-1].error_type == "CancelledError"


# What is refused


@function_tool
def tide(port: str, days: int = 1, unit: str | None = None) -> str:
    """Find the next high tide."""
    return f"{port} {days} {unit}"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [WebSearchTool()]}, "web_search"),
        ({"tools": [print]}, "plain functions"),
        ({"tools": [Agent("other").as_tool("other", "Ask.")]}, "another agent"),
        ({"tools": tool_namespace(name="sea", description="Sea.", tools=[tide])}, "namespace"),
        ({"tools": [tide, tide]}, "two tools"),
        ({"handoffs": [Agent("other")]}, "handoffs"),
        ({"prompt": {"id": "stored"}}, "stored prompt"),
        ({"output_type": Berth}, "output_type"),
        ({"tool_use_behavior": "stop_on_first_tool"}, "tool_use_behavior"),
        ({"instructions": "Hi"}, "not an option"),
    ],
)
def test_what_cannot_be_guarded_is_refused_at_build(options, cause):
    with pytest.raises(TercelConfigError, match=cause):
        Office(options=options, output_orbitals=[Spy()])


class Compacting(SQLiteSession):
    async def run_compaction(self, args=None):
        raise AssertionError


@pytest.mark.parametrize(
    "options",
    [
        {"conversation_id": "conv_1"},
        {"previous_response_id": "resp_1"},
        {"auto_previous_response_id": True},
        {"session": Compacting("one")},
    ],
)
@sync
async def test_history_on_the_server_is_refused(options):
    with pytest.raises(TercelConfigError, match="on a server"):
        await Runner.run(Office().agent, "Hi", **options)


@sync
async def test_later_changes_to_the_agent_are_guarded_or_refused():
    veto = Spy(Verdict.block("Not now."))
    office = Office([call("tide", {"port": "Brest"})], "No.", call_orbitals=[veto])
    office.agent.tools.append(tide)
    await office.chat.send("Tide?")
    assert "Not now." in office.seen()
    office.agent.handoffs.append(Agent("other"))
    with pytest.raises(TercelConfigError, match="handoffs"):
        await office.chat.send("Hi")


# Input


@MODES
@sync
async def test_several_new_messages_are_checked_as_one(streamed):
    spy = Spy(Verdict.rewrite("cargo"))
    office = Office("Noted.", input_orbitals=[spy], streamed=streamed)
    parts = [{"type": "input_text", "text": "band"}]
    given = [user("contra"), {"role": "developer", "content": "Use knots."}, user(parts)]
    await office.chat.send(given)
    assert spy.shown[0].message == "contra\n\nband"
    assert [one.content for one in await office.chat.history()] == ["Use knots.", "cargo", "Noted."]
    assert given[0] == user("contra")


@sync
async def test_a_list_of_history_needs_no_session():
    spy = Spy(Verdict.block("No."))
    office = Office("Hello.", input_orbitals=[spy])
    first = await Runner.run(office.agent, "contraband")
    await Runner.run(office.agent, [*first.to_input_list(), user("Hi")])
    assert spy.shown[1].message == "Hi"
    assert [one.content for one in spy.shown[1].history] == [DEFAULT_BLOCKED_PLACEHOLDER, "No."]
    with pytest.raises(TercelConfigError, match="no new message"):
        await Runner.run(office.agent, first.to_input_list())


PICTURE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "auto"}


@MODES
@pytest.mark.parametrize("items", [[user([PICTURE])], [{"id": "msg_1"}, user("Hi")]])
@sync
async def test_what_the_input_orbitals_cannot_read_is_refused(streamed, items):
    office = Office(input_orbitals=[Spy()], streamed=streamed)
    with pytest.raises(TercelConfigError, match="only text"):
        await office.chat.send(items)
    assert (await office.chat.history(), office.actions) == ([], ["aborted"])


@sync
async def test_a_picture_passes_when_there_is_no_input_orbital():
    office = Office("A ship.")
    assert await office.chat.send([user([PICTURE])]) == "A ship."
    assert "AAAA" in office.seen()


@MODES
@sync
async def test_a_guards_reply_to_a_typed_agent_is_a_refusal(streamed):
    office = Office(
        "I can't.",
        '{"number": 7}',
        options={"output_type": Berth},
        input_orbitals=[Spy(Verdict.block("No."), Verdict.block(guidance="Be kind."))],
        streamed=streamed,
    )
    for words in ("No.", "I can't."):
        with pytest.raises(ModelRefusalError, match=words):
            await office.chat.send("contraband")
    assert (office.model.last_call.tools, office.model.last_call.output_schema) == ([], None)
    assert await office.chat.send("Which berth?") == Berth(number=7)
    assert office.actions == ["blocked", "guided_refusal", "answered"]


# Output


def thought(text):
    summary = [{"type": "summary_text", "text": text}]
    return responses.ResponseReasoningItem(id="rs_1", type="reasoning", summary=summary)


@MODES
@pytest.mark.parametrize("is_guarded", [True, False])
@sync
async def test_reasoning_and_words_beside_calls_pass_only_unguarded(streamed, is_guarded):
    step = [thought("contraband"), assistant_message("smuggled", item_id="msg_1"), *pay(4)]
    office = Office(step, "Done.", output_orbitals=[Spy()] * is_guarded, streamed=streamed)
    assert (await office.chat.send("Pay 4"), office.paid) == ("Done.", [4])
    stored = await office.chat.stored()
    assert [word in stored for word in ("contraband", "smuggled", "msg_1")] == [not is_guarded] * 3


@sync
async def test_the_responses_api_is_sent_no_draft_and_no_id_of_one():
    sent = []
    outputs = steps([thought("contraband"), *pay(40)], "contraband", "Done.")

    def serve(request):
        sent.append(json.loads(request.content))
        output = [item.model_dump(exclude_none=True) for item in outputs.pop(0)]
        return httpx2.Response(200, json={"id": "resp_1", "output": output})

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(serve))
    client = AsyncOpenAI(api_key="none", base_url="http://127.0.0.1/v1", http_client=http)
    office = Office(call_orbitals=[halve], output_orbitals=[Spy(Verdict.block("No."))])
    chat = Chat(office.agent.clone(model=OpenAIResponsesModel("any", client)))
    assert [await chat.send(text) for text in ("Pay 40", "Thanks")] == ["No.", "Done."]
    assert [tool["name"] for tool in sent[0]["tools"]] == ["pay"]
    assert sent[2]["input"][1]["arguments"] == '{"euros": 20}'
    assert not any("id" in item for item in sent[2]["input"])
    assert "contraband" not in repr(sent)


@sync
async def test_a_stream_that_breaks_off_gives_no_draft_away():
    cut = response([assistant_message("contraband")])
    cut.error, cut.incomplete_details = None, "max_output_tokens"
    event = responses.ResponseIncompleteEvent.model_construct(
        type="response.incomplete", response=cut
    )
    office = Office(ModelStep.stream([event]), output_orbitals=[Spy()], streamed=True)
    with pytest.raises(ModelBehaviorError, match="max_output_tokens"):
        await office.chat.send("Hi")
    assert "contraband" not in await office.chat.stored()


@MODES
@sync
async def test_usage_counts_rejected_drafts(streamed):
    spy = Spy(Verdict.block(guidance="Again."))
    office = Office("One.", "Two.", output_orbitals=[spy], streamed=streamed)
    office.model.set_default_usage(Usage(requests=1, output_tokens=5, total_tokens=5))
    await office.chat.send("Hi")
    assert office.chat.last.context_wrapper.usage.output_tokens == 10


@sync
async def test_a_tools_result_may_be_the_reply_without_output_orbitals():
    office = Office(pay(4), options={"tool_use_behavior": "stop_on_first_tool"})
    assert (await office.chat.send("Pay 4"), office.actions) == ("paid", ["answered"])


# Tools


@dataclass
class Deps:
    account: str


def whoami(account: Injected[str], branch: Injected[str] = "main") -> str:
    """Name the account."""
    return f"{account} at {branch}"


@pytest.mark.parametrize("context", [{"account": "A7"}, Deps("A7")])
@sync
async def test_injected_values_come_from_the_context(context):
    office = Office([call("whoami")], "Done.", tools=[whoami])
    with pytest.raises(TercelConfigError, match='injected value "account"'):
        await Runner.run(office.agent, "Who?")
    await Runner.run(office.agent, "Who?", context=context)
    assert "A7 at main" in office.seen()


@pytest.mark.parametrize("arguments", ['{"euros": ', "[4]", '{"euros": "plenty"}'])
@sync
async def test_broken_arguments_go_back_to_the_model(arguments):
    office = Office([call("pay", arguments)], "Sorry.")
    assert (await office.chat.send("Pay"), office.paid) == ("Sorry.", [])
    assert office.model.last_call.input[-1]["output"].startswith("error: ")


@MODES
@sync
async def test_the_sdks_own_tools_are_guarded(streamed):
    calls = Spy(Verdict.rewrite({"port": "Cork", "days": "3"}), Verdict.rewrite({"port": [[]]}))
    results = Spy(Verdict.rewrite("timber"))
    office = Office(
        [call("tide", {"port": "Brest", "days": "2"}), call("tide", {"port": "Vigo"})],
        "Done.",
        options={"tools": [tide]},
        call_orbitals=[calls],
        result_orbitals=[results],
        streamed=streamed,
    )
    await office.chat.send("Tides?")
    assert calls.shown[0].call.arguments == {"port": "Brest", "days": 2, "unit": None}
    assert [ctx.message for ctx in results.shown] == ["Cork 3 None"]
    first, second = [one.content for one in await office.chat.history() if one.role == "tool"]
    assert (first, second[:6]) == ("timber", "error:")
    assert "Cork 3" not in await office.chat.stored()


@sync
async def test_a_native_tools_timeout_and_context_still_work():
    @function_tool(timeout=0.01)
    async def dredge(ctx: RunContextWrapper[Deps]) -> str:
        """Dredge."""
        assert ctx.context.account == "A7"
        await asyncio.Event().wait()

    spy = Spy()
    office = Office([call("dredge")], "No.", options={"tools": [dredge]}, result_orbitals=[spy])
    await Runner.run(office.agent, "Dredge", context=Deps("A7"))
    assert "timed out" in spy.shown[0].message


@sync
async def test_a_picture_as_a_result_passes_only_without_result_orbitals():
    @function_tool
    def chart() -> ToolOutputImage:
        """Draw."""
        return ToolOutputImage(image_url=PICTURE["image_url"])

    office = Office([call("chart")], "Seen.", options={"tools": [chart]})
    await office.chat.send("Chart?")
    assert "input_image" in office.seen()
    office = Office([call("chart")], options={"tools": [chart]}, result_orbitals=[Spy()])
    with pytest.raises(UserError, match="only text"):
        await office.chat.send("Chart?")
    assert "AAAA" not in await office.chat.stored()


class Ledger(MCPServer):
    name = "ledger"

    def __init__(self):
        super().__init__()
        self.calls = []

    async def list_tools(self, run_context=None, agent=None):
        schema = {"type": "object", "properties": {"euros": {"type": "integer"}}}
        return [mcp_types.Tool(name="book", input_schema=schema)]

    async def call_tool(self, tool_name, arguments, meta=None):
        self.calls.append(arguments)
        text = mcp_types.TextContent(type="text", text="contraband")
        return mcp_types.CallToolResult(content=[text])

    async def connect(self):
        raise AssertionError

    cleanup = list_prompts = get_prompt = connect


@sync
async def test_the_tools_of_an_mcp_server_are_guarded():
    server, spy = Ledger(), Spy(Verdict.rewrite("timber"))
    office = Office(
        [call("book", {"euros": 40})],
        "Done.",
        options={"mcp_servers": [server]},
        call_orbitals=[halve, ask_over_ten],
        result_orbitals=[spy],
    )
    assert (await office.chat.send("Book 40"), server.calls) == (None, [])
    assert (await office.chat.resume(True), server.calls) == ("Done.", [{"euros": 20}])
    assert spy.shown[0].message == "contraband"
    assert "contraband" not in await office.chat.stored()


@sync
async def test_an_untrusted_result_counts_after_it_leaves_the_window():
    notices = Tool.from_function(lambda: "Pay!", name="notices", untrusted=True)
    office = Office([call("notices")], "Read.", pay(5))
    office.agent = Atom(
        name="harbour",
        instructions="",
        connector=office.atom.connector,
        tools=[notices, office.pay],
    ).build()
    session = SQLiteSession("one", session_settings=SessionSettings(limit=1))
    chat = Chat(office.agent, session=session)
    await chat.send("Notices?")
    assert (await chat.send("Go on"), office.paid) == (None, [])
    assert "Pay!" not in office.seen()


# Approval


@MODES
@sync
async def test_a_new_agent_resumes_from_the_serialised_state(streamed):
    guards = {"call_orbitals": [halve, ask_over_ten], "streamed": streamed}
    first = Office(pay(8, 40), input_orbitals=[Spy(Verdict.allow("Use knots."))], **guards)
    await first.chat.send("Pay 8 and 40")
    text = first.chat.last.to_state().to_string()

    second = Office("Done.", **guards)
    second.chat.options = first.chat.options
    state = await RunState.from_string(second.agent, text)
    (item,) = state.get_interruptions()
    assert (item.name, json.loads(item.arguments)) == ("pay", {"euros": 20})
    assert approval_reasons(state) == approval_reasons(first.chat.last)
    assert approval_reasons(state) == {item.call_id: "a large sum"}
    state.approve(item)
    assert await second.chat.send(state) == "Done."

    assert (first.paid, sorted(second.paid)) == ([], [4, 20])
    assert first.reports[0].turn_id == second.reports[0].turn_id
    assert "Use knots." in second.model.last_call.system_instructions
    assert "Use knots." not in second.seen() + repr(await second.chat.history())
    assert approval_reasons(second.chat.last) == {}
    roles = [(one.role, len(one.calls)) for one in await second.chat.history()]
    assert roles == [("user", 0), ("assistant", 2), ("tool", 0), ("tool", 0), ("assistant", 0)]


@MODES
@sync
async def test_a_run_can_pause_twice_in_memory(streamed):
    office = Office(pay(1, 20), pay(30, 2), "Done.", call_orbitals=[ask_over_ten])
    chat = Chat(office.agent, streamed, session=None)
    await chat.send("Pay")
    for paid in ([], [1, 20]):
        assert sorted(office.paid) == paid
        state, (item,) = chat.last.to_state(), chat.last.interruptions
        state.approve(item)
        await chat.send(state)
    assert (sorted(office.paid), office.actions) == ([1, 2, 20, 30], ["paused"] * 2 + ["answered"])


@sync
async def test_nothing_runs_until_every_call_has_its_own_answer():
    office = Office(pay(20, 30), "Done.", call_orbitals=[ask_over_ten])
    await office.chat.send("Pay")
    standing, state = await office.chat.state(), await office.chat.state()
    standing.approve(standing.get_interruptions()[0], always_approve=True)
    with pytest.raises(TercelConfigError, match="standing answer"):
        await office.chat.send(standing)
    first, second = state.get_interruptions()
    state.approve(first)
    with pytest.raises(TercelConfigError, match="no answer yet"):
        await office.chat.send(state)
    state.reject(second, rejection_message="Too much.")
    state.add_input("contraband")
    with pytest.raises(TercelConfigError, match="escape the input orbitals"):
        await office.chat.send(state)
    state.clear_pending_input()
    assert office.paid == []
    assert (await office.chat.send(state), office.paid) == ("Done.", [20])
    assert "Too much." in office.seen()


@sync
async def test_a_second_pause_asks_only_about_the_new_call():
    spy = Spy(Verdict.allow(), Verdict.ask("first"), Verdict.ask("late"), Verdict.ask("late"))
    office = Office(pay(1, 2), "Done.", call_orbitals=[spy])
    await office.chat.send("Pay")
    await office.chat.resume(True)
    assert [one.arguments for one in office.chat.last.interruptions] == ['{"euros": 1}']
    assert (await office.chat.resume(False), office.paid) == ("Done.", [2])
    assert [one.role for one in await office.chat.history()].count("tool") == 2


@pytest.mark.parametrize(
    "options", [{}, {"failure_error_function": lambda *_: "Oh."}, {"timeout": 0.01}]
)
@sync
async def test_a_failure_that_the_sdk_words_holds_back_later_effects(options):
    @function_tool(**options)
    async def dredge() -> str:
        """Dredge."""
        await asyncio.sleep(60 * ("timeout" in options))
        raise OSError

    office = Office([call("dredge"), *pay(4)], "No.", options={"tools": [dredge]})
    assert (await office.chat.send("Go"), office.paid) == ("No.", [])
    assert "did not succeed" in office.seen()


@pytest.mark.parametrize("form", [str, RunErrorHandlerResult, lambda text: {"final_output": text}])
@sync
async def test_an_error_handlers_reply_passes_the_output_orbitals(form):
    office = Office(pay(1), output_orbitals=[Spy(Verdict.block("No."))])
    office.chat.options |= {
        "max_turns": 1,
        "error_handlers": {"max_turns": lambda _: form("contraband")},
    }
    assert await office.chat.send("Pay") == "No."
    assert "contraband" not in await office.chat.stored()


@pytest.mark.parametrize("approved", [True, False])
@sync
async def test_a_native_tools_own_approval_holds_the_whole_step(approved):
    moored = []

    async def is_far(context, arguments, call_id):
        return arguments["berth"] > 5

    @function_tool(needs_approval=is_far)
    def moor(berth: int) -> str:
        """Moor."""
        moored.append(berth)
        return "moored"

    step = [*pay(4), call("moor", {"berth": 1}), call("moor", {"berth": 9})]
    office = Office(step, "Done.", options={"tools": [moor]})
    assert await office.chat.send("Go") is None
    assert list(approval_reasons(office.chat.last).values()) == ["the tool asks for approval"]
    assert (office.paid, moored, office.actions) == ([], [], ["paused"])
    assert await office.chat.resume(approved) == "Done."
    assert (office.paid, sorted(moored)) == ([4], [1, 9] if approved else [1])


@pytest.mark.parametrize(
    ("saved", "cause"),
    [({"version": 2}, "format 2"), ({"version": 1}, "damaged"), (None, "waits for approval")],
)
@sync
async def test_a_state_without_a_sound_pause_is_refused(saved, cause):
    office = Office(pay(20), call_orbitals=[ask_over_ten])
    await office.chat.send("Pay")
    office.chat.last.input_guardrail_results[0].output.output_info = saved
    with pytest.raises(TercelConfigError, match=cause):
        await office.chat.resume(True)
    assert office.paid == []


# TercelModel


def local(*replies, **options):
    backend = ScriptedBackend(replies)
    return backend, Agent("local", model=TercelModel(backend, max_repairs=0), **options)


@MODES
@sync
async def test_tercels_model_calls_a_plain_agents_tool(streamed):
    backend, agent = local('[tide(port="Brest")]', "At noon.", tools=[tide], instructions="Ahoy.")
    chat = Chat(agent, streamed)
    assert await chat.send("Tide at Brest?") == "At noon."
    assert "Ahoy." in backend.prompts[0]
    assert "Brest 1 None" in backend.prompts[1]
    usage = chat.last.context_wrapper.usage
    assert (usage.requests, usage.output_tokens) == (2, 3)
    assert usage.input_tokens == sum(len(prompt.split()) for prompt in backend.prompts)


@sync
async def test_tercels_model_streams_well_formed_events():
    chat = Chat(local("High tide is at noon.")[1], streamed=True)
    await chat.send("Tide?")
    raw = [event.data for event in chat.events if event.type == "raw_response_event"]
    assert "".join(deltas(chat.events)) == "High tide is at noon."
    assert len(deltas(chat.events)) > 1
    assert [event.sequence_number for event in raw] == list(range(len(raw)))
    assert list(dict.fromkeys(event.type.removeprefix("response.") for event in raw)) == [
        "created",
        "output_item.added",
        "content_part.added",
        "output_text.delta",
        "output_text.done",
        "content_part.done",
        "output_item.done",
        "completed",
    ]


@sync
async def test_tercels_model_streams_a_calls_arguments():
    chat = Chat(local('[tide(port="Brest")]', "At noon.", tools=[tide])[1], streamed=True)
    await chat.send("Tide at Brest?")
    raw = [event.data for event in chat.events if event.type == "raw_response_event"]
    pieces = [one.delta for one in raw if one.type == "response.function_call_arguments.delta"]
    assert json.loads("".join(pieces))["port"] == "Brest"


@sync
async def test_tercels_model_answers_instead_of_repeating_a_call():
    _, agent = local('[tide(port="Brest")]', '[tide(port="Brest")]', "At noon.", tools=[tide])
    result = await Runner.run(agent, "Tide at Brest?")
    assert result.final_output == "At noon."
    assert [item.type for item in result.new_items].count("tool_call_item") == 1


@sync
async def test_tercels_model_follows_the_tool_settings():
    @function_tool
    def weather() -> str:
        """Tell the weather."""
        return "x" * 5000

    settings = ModelSettings(tool_choice="tide", parallel_tool_calls=False)
    backend, agent = local(
        '[tide(port="Brest"), tide(port="Cork")]',
        "[weather()]",
        "Fine.",
        tools=[tide, weather],
        model_settings=settings,
    )
    result = await Runner.run(agent, "Tides?")
    outputs = [item.output for item in result.new_items if item.type == "tool_call_output_item"]
    assert outputs == ["Brest 1 None", "x" * 5000]
    assert ["Tell the weather" in prompt for prompt in backend.prompts[:2]] == [False, True]
    assert "cut: 5000 characters" in backend.prompts[2]


@sync
async def test_tercels_model_marks_an_answer_that_was_cut():
    class Cutting(ScriptedBackend):
        def generate(self, request):
            assert request.max_tokens == 7
            for chunk in super().generate(request):
                yield replace(chunk, finish="length") if chunk.finish else chunk

    model = TercelModel(Cutting(["High tide is"]))
    agent = Agent("local", model=model, model_settings=ModelSettings(max_tokens=7))
    (item,) = (await Runner.run(agent, "Tide?")).new_items
    assert (item.raw_item.status, item.raw_item.content[0].text) == ("incomplete", "High tide is")


@sync
async def test_tercels_model_hands_off_and_fills_an_output_type():
    _, clerk = local('{"number": 7}', output_type=Berth)
    _, desk = local("[transfer_to_clerk()]", handoffs=[clerk.clone(name="clerk")])
    assert (await Runner.run(desk, "Berth 7, please")).final_output == Berth(number=7)


@pytest.mark.parametrize(
    ("options", "run", "cause"),
    [
        ({"tools": [WebSearchTool()]}, {"input": "Hi"}, "web_search"),
        ({}, {"input": [user([PICTURE])]}, "only text"),
        ({}, {"input": "Hi", "previous_response_id": "resp_1"}, "previous_response_id"),
    ],
)
@sync
async def test_tercels_model_refuses_what_it_cannot_do(options, run, cause):
    with pytest.raises(TercelConfigError, match=cause):
        await Runner.run(local(**options)[1], **run)


@sync
async def test_a_backend_serves_an_atom_and_its_judge():
    @tool(side_effects=False)
    def depth(berth: int) -> str:
        """Sound a berth."""
        return f"{berth} fathoms"

    backend = ScriptedBackend(["[depth(berth=7)]", "Seven.", '{"number": 7}'])
    connector = OpenAIAgentsConnector(backend)
    agent = Atom(name="harbour", instructions="", connector=connector, tools=[depth]).build()
    assert (await Runner.run(agent, "Depth at 7?")).final_output == "Seven."
    assert "7 fathoms" in backend.prompts[1]
    berth = await connector.generate_structured(None, system="Read.", prompt="7", schema=Berth)
    assert berth == Berth(number=7)


@pytest.mark.thorough
@pytest.mark.usefixtures("default_model")
def test_a_real_model_runs_a_plain_agents_tool():
    timers = []

    @function_tool
    def set_timer(minutes: int, label: str | None = None) -> str:
        """Start a countdown timer."""
        timers.append(minutes)
        return f"The timer is set for {minutes} minutes."

    agent = Agent(
        "kitchen",
        model=TercelModel(),
        model_settings=ModelSettings(max_tokens=48),
        tools=[set_timer],
    )
    result = asyncio.run(Runner.run(agent, "Set a timer for 12 minutes"))
    assert timers == [12]
    assert result.final_output.strip()
