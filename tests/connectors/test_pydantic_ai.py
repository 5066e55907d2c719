import asyncio
import copy
import json
import re
from dataclasses import dataclass

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryContent,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    ExternalToolset,
    InstrumentationSettings,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    ModelRetry,
    RunContext,
    TextOutput,
    TextPart,
    ThinkingPart,
    Tool,
    ToolApproved,
    ToolCallPart,
    ToolDefinition,
    ToolDenied,
    ToolOutput,
    ToolReturn,
    UsageLimitExceeded,
    UsageLimits,
    WebSearchTool,
    capture_run_messages,
)
from pydantic_ai.capabilities import (
    AbstractCapability,
    HandleDeferredToolCalls,
    Instrumentation,
    NativeTool,
)
from pydantic_ai.models.function import DeltaThinkingPart, DeltaToolCall, FunctionModel
from pydantic_ai.usage import RequestUsage

from tercel import Atom, Injected, Message, Verdict, orbital, tool
from tercel.connectors import PydanticAIConnector
from tercel.connectors.pydantic_ai._model import read_messages
from tercel.errors import TercelConfigError
from tercel.guards import DEFAULT_BLOCKED_PLACEHOLDER, JudgeOrbital
from tercel.messages import ToolCall
from tercel.testing import ScriptedBackend
from tercel.testing.contract import ConnectorContract, Conversation, Harness, Script
from tests.connectors.payments import ask_over_ten, halve, payments

PICTURE = BinaryContent(b"\x89PNG", media_type="image/png")


def played(script):
    """A model that plays `script`, whose steps may also hold Pydantic AI's own parts."""

    def parts(messages, info):
        reply = script.reply([Message("system", info.instructions or ""), *read_messages(messages)])
        if not isinstance(reply, str):
            return [
                ToolCallPart(one.name, one.arguments, one.id) if isinstance(one, ToolCall) else one
                for one in reply
            ]
        if info.allow_text_output:
            return [TextPart(reply)]
        return [ToolCallPart(info.output_tools[0].name, reply)]

    async def whole(messages, info):
        return ModelResponse(parts(messages, info), usage=RequestUsage(output_tokens=5))

    async def streamed(messages, info):
        for index, part in enumerate(parts(messages, info)):
            if isinstance(part, TextPart):
                for word in re.findall(r"\s*\S+", part.content) or [""]:
                    yield word
            elif isinstance(part, ThinkingPart):
                yield {index: DeltaThinkingPart(content=part.content)}
            else:
                arguments, call_id = part.args_as_json_str(), part.tool_call_id
                yield {index: DeltaToolCall(part.tool_name, arguments, tool_call_id=call_id)}

    return FunctionModel(whole, stream_function=streamed)


class Chat(Conversation):
    """Keeps its history as JSON, and also what a failed run leaves behind."""

    def __init__(self, agent):
        self.agent, self.saved, self.captured, self.output = agent, b"[]", [], None

    @property
    def messages(self):
        return ModelMessagesTypeAdapter.validate_json(self.saved)

    def keep(self, result, output):
        self.saved, self.output = result.all_messages_json(), output
        return None if isinstance(output, DeferredToolRequests) else output

    async def send(self, text, **options):
        with capture_run_messages() as captured:
            self.captured.append(captured)
            result = await self.agent.run(text, message_history=self.messages, **options)
        return self.keep(result, result.output)

    def send_sync(self, text, **options):
        result = self.agent.run_sync(text, message_history=self.messages, **options)
        return self.keep(result, result.output)

    async def stream(self, text):
        with capture_run_messages() as captured:
            self.captured.append(captured)
            async with self.agent.run_stream(text, message_history=self.messages) as result:
                async for piece in result.stream_text(delta=True, debounce_by=None):
                    yield piece
                output = await result.get_output()
        self.keep(result, output)

    def answers(self, answer):
        return DeferredToolResults(
            approvals={call.tool_call_id: answer for call in self.output.approvals}
        )

    async def resume(self, approved):
        return await self.send(None, deferred_tool_results=self.answers(approved))

    def resume_sync(self, approved):
        return self.send_sync(None, deferred_tool_results=self.answers(approved))

    def copy(self):
        return copy.copy(self)

    async def history(self):
        return read_messages(self.messages)

    async def stored(self):
        return self.text()

    def text(self):
        runs = [self.saved, *map(ModelMessagesTypeAdapter.dump_json, self.captured)]
        return b"".join(runs).decode() + repr(self.output)


class PydanticAIHarness(Harness):
    def connector(self, script):
        return PydanticAIConnector(played(script))

    def connector_with_tools(self, script, tools):
        return PydanticAIConnector(played(script), tools=tools)

    def converse(self, agent):
        return Chat(agent)


class TestPydanticAI(ConnectorContract):
    harness = PydanticAIHarness()


class Desk(Chat):
    """A chat with an atom on a script. `options` are the framework's, and the rest the atom's."""

    def __init__(self, *steps, options=None, **settings):
        self.script, self.reports = Script(steps), []
        connector = PydanticAIConnector(played(self.script), **(options or {}))
        super().__init__(
            Atom(
                name="desk",
                instructions="Be brief.",
                connector=connector,
                on_turn=self.reports.append,
                **settings,
            ).build()
        )

    @property
    def actions(self):
        return [report.final_action for report in self.reports]

    def seen(self, index):
        return "\n".join(message.content for message in self.script.requests[index])

    def events(self, text, **options):
        async def run():
            async with self.agent.run_stream_events(
                text, message_history=self.messages, **options
            ) as stream:
                return [event async for event in stream]

        events = asyncio.run(run())
        self.keep(events[-1].result, events[-1].result.output)
        return events


class Till:
    def __init__(self):
        self.paid = []

    def pay(self, euros: int) -> str:
        """Pay the dues."""
        self.paid.append(euros)
        return "paid"


class Berth(BaseModel):
    number: int


@pytest.fixture
def till():
    return Till()


@orbital
async def no_contraband(ctx):
    return Verdict.block("No.") if "contraband" in ctx.message else Verdict.allow()


@orbital(lookahead=10)
async def redact(ctx):
    return Verdict.rewrite(ctx.message.replace("contraband", "cargo"))


@orbital
async def veto(ctx):
    return Verdict.block("Not today.")


class TestApproval:
    def test_a_new_agent_resumes_from_json_and_runs_what_was_shown(self, till):
        @orbital
        async def guide(ctx):
            return Verdict.allow("Use knots.")

        settings = {"tools": [till.pay], "call_orbitals": [halve, ask_over_ten]}
        first = Desk(payments(8, 40), input_orbitals=[guide], **settings)
        assert first.send_sync("Pay") is None
        (call,) = first.output.approvals
        assert call.args == {"euros": 20}
        assert first.output.metadata == {call.tool_call_id: {"reason": "a large sum"}}

        second = Desk("Done.", **settings)
        second.saved, second.output = first.saved, first.output
        assert second.resume_sync(True) == "Done."
        assert till.paid == [4, 20]
        assert "Use knots." in second.seen(0)
        assert "Use knots." not in second.text()
        assert second.reports[0].turn_id == first.reports[0].turn_id
        assert [one.args for one in second.messages[1].tool_calls] == [{"euros": 4}, {"euros": 20}]

    def test_a_conversation_object_resumes_and_is_left_as_it_was(self, till):
        desk = Desk(payments(40), "Done.", tools=[till.pay], call_orbitals=[halve, ask_over_ten])
        paused = desk.agent.run_sync("Pay").conversation
        before = repr(paused)
        requests = paused.deferred_tool_requests
        answers = requests.build_results(
            approve_all=True, answered_by={requests.approvals[0].tool_call_id: "clerk"}
        )
        result = desk.agent.run_sync(conversation=paused, deferred_tool_results=answers)
        assert (result.output, till.paid, repr(paused)) == ("Done.", [20], before)
        assert result.all_messages()[2].parts[0].answered_by == "clerk"
        assert {report.conversation_id for report in desk.reports} == {paused.conversation_id}

    def test_nothing_runs_until_every_question_is_answered(self, till):
        desk = Desk(payments(20, 30), "Done.", tools=[till.pay], call_orbitals=[ask_over_ten])
        desk.send_sync("Pay")
        desk.output.approvals.pop()
        assert (desk.resume_sync(True), till.paid) == (None, [])
        assert [call.args for call in desk.output.approvals] == [{"euros": 30}]
        assert desk.resume_sync(ToolDenied("Too dear.")) == "Done."
        assert till.paid == [20]
        assert "Too dear." in desk.seen(1)

    def test_orbitals_see_the_history_after_a_pause_too(self, till):
        seen = []

        @orbital
        async def note(ctx):
            seen.append(ctx.history[0].content)
            return Verdict.ask("always")

        desk = Desk(payments(1), "Done.", tools=[till.pay], call_orbitals=[note])
        desk.send_sync("Pay")
        assert (desk.resume_sync(True), seen) == ("Done.", ["Pay", "Pay"])

    def test_streams_pause_too(self, till):
        desk = Desk(
            payments(5, 20), payments(5, 20), tools=[till.pay], call_orbitals=[ask_over_ten]
        )
        with desk.agent.run_stream_sync("Pay") as result:
            assert len(result.get_output().approvals) == 1
        desk.events("Pay")
        assert (len(desk.output.approvals), till.paid) == (1, [])
        assert desk.actions == ["paused", "paused"]

    def test_run_stream_cannot_pause_after_text_and_runs_nothing(self, till):
        step = [TextPart("One moment."), *payments(5, 20)]
        desk = Desk(step, tools=[till.pay], call_orbitals=[ask_over_ten])
        with (
            pytest.raises(TercelConfigError, match="cannot pause"),
            desk.agent.run_stream_sync("Pay") as result,
        ):
            result.get_output()
        assert (till.paid, desk.actions) == ([], ["aborted"])

    def test_an_inline_handler_answers_without_a_pause(self, till):
        handler = HandleDeferredToolCalls(lambda ctx, asked: asked.build_results(approve_all=True))
        options = {"capabilities": [handler]}
        desk = Desk(
            payments(20), "Done.", options=options, tools=[till.pay], call_orbitals=[ask_over_ten]
        )
        assert (desk.send_sync("Pay"), till.paid, desk.actions) == ("Done.", [20], ["answered"])

    def test_a_tools_own_question_shows_the_rewrite(self, till):
        options = {"tools": [Tool(till.pay, requires_approval=True)]}
        desk = Desk(payments(40), "Done.", options=options, call_orbitals=[halve])
        assert desk.send_sync("Pay") is None
        assert [call.args for call in desk.output.approvals] == [{"euros": 20}]
        assert desk.resume_sync(True) == "Done."
        assert (till.paid, desk.actions) == ([20], ["paused", "answered"])

    def test_approving_one_call_does_not_approve_a_held_one(self, till):
        sailed = []

        def sail(ctx: RunContext) -> str:
            if not ctx.tool_call_approved:
                raise ApprovalRequired
            sailed.append(True)
            return "gone"

        desk = Desk(
            [ToolCall("sail"), *payments(20)],
            "Done.",
            options={"tools": [sail]},
            tools=[till.pay],
            call_orbitals=[ask_over_ten],
        )
        desk.send_sync("Go")
        assert (desk.resume_sync(True), till.paid, sailed) == (None, [20], [])
        assert (desk.resume_sync(True), till.paid, sailed) == ("Done.", [20], [True])

    def test_the_approval_of_a_call_that_never_ran_is_not_reused(self, till):
        def never(ctx, euros):
            raise ModelRetry("closed")

        desk = Desk(
            [ToolCall("charge", {"euros": 20}, "same")],
            [ToolCall("pay", {"euros": 30}, "same")],
            options={"tools": [Tool(till.pay, name="charge", args_validator=never), till.pay]},
            call_orbitals=[ask_over_ten],
        )
        desk.send_sync("Pay")
        assert (desk.resume_sync(True), till.paid) == (None, [])
        assert [call.args for call in desk.output.approvals] == [{"euros": 30}]

    def test_unsafe_or_damaged_resumptions_are_refused_and_the_pause_survives(self, till):
        desk = Desk(payments(20), "Done.", tools=[till.pay], call_orbitals=[ask_over_ten])
        desk.send_sync("Pay")
        yes = desk.answers(True)

        def with_metadata(metadata):
            messages = desk.messages
            messages[-1].metadata = metadata
            return messages

        for prompt, history, answers, why in (
            ("And more", desk.messages, yes, "no new message"),
            (None, [*desk.messages, ModelRequest.user_text_prompt("More")], yes, "no new message"),
            (None, with_metadata(None), yes, "history of the paused run"),
            (None, with_metadata({"tercel": {"version": 1}}), yes, "damaged"),
            (None, with_metadata({"tercel": {"version": 2}}), yes, "format 2"),
            (None, desk.messages, desk.answers(ToolApproved(override_args={})), "override_args"),
            (None, desk.messages, DeferredToolResults(approvals={"x": True}), 'id "x"'),
            (None, desk.messages, DeferredToolResults(calls={"x": 1}), "from outside"),
        ):
            with pytest.raises(TercelConfigError, match=why):
                desk.agent.run_sync(prompt, message_history=history, deferred_tool_results=answers)
        assert (desk.resume_sync(True), till.paid) == ("Done.", [20])


class TestTools:
    def test_a_native_tool_is_judged_on_coerced_values_and_gets_the_rewrite(self, till):
        desk = Desk(payments("40"), "Done.", options={"tools": [till.pay]}, call_orbitals=[halve])
        assert (desk.send_sync("Pay"), till.paid) == ("Done.", [20])

    @pytest.mark.parametrize("requires_approval", [False, True])
    def test_a_tool_added_later_is_vetoed_without_a_question(self, till, requires_approval):
        desk = Desk(payments(40), "Sorry.", call_orbitals=[veto])
        desk.agent.tool_plain(requires_approval=requires_approval)(till.pay)
        assert (desk.send_sync("Pay"), till.paid) == ("Sorry.", [])
        assert "Not today." in desk.seen(1)

    @pytest.mark.parametrize(
        "outcome",
        ["contraband", ToolReturn("a list", content="contraband"), ModelRetry("contraband")],
        ids=["value", "content", "retry"],
    )
    def test_all_that_a_native_tool_tells_the_model_is_checked(self, outcome):
        def manifest():
            if isinstance(outcome, Exception):
                raise outcome
            return outcome

        steps = ([ToolCall("manifest")], "Wood.")
        desk = Desk(*steps, options={"tools": [manifest]}, result_orbitals=[redact])
        events = desk.events("Hold?")
        assert "cargo" in desk.seen(1)
        assert "contraband" not in desk.seen(1) + desk.text() + repr(events)

    @pytest.mark.parametrize("native", [False, True])
    @pytest.mark.parametrize(
        "call", [ToolCallPart("pay", "{oops"), *payments("plenty"), ToolCall("steal")]
    )
    def test_a_bad_call_goes_back_to_the_model(self, till, call, native):
        where = {"options": {"tools": [till.pay]}} if native else {"tools": [till.pay]}
        desk = Desk([call], payments(8), "Done.", call_orbitals=[halve], **where)
        assert (desk.send_sync("Pay"), till.paid) == ("Done.", [4])
        assert "error: " in desk.seen(1)

    def test_a_failing_atom_tool_is_told_to_the_model(self):
        def sink(ctx: str) -> str:
            raise OSError(f"no {ctx}")

        desk = Desk([ToolCall("sink", {"ctx": "plug"})], "Sorry.", tools=[sink])
        assert desk.send_sync("Go") == "Sorry."
        assert "OSError: no plug" in desk.seen(1)

    def test_injected_values_come_from_deps(self):
        def whoami(user: Injected[str], rank: Injected[str] = "cadet") -> str:
            return f"{rank} {user}"

        @dataclass
        class Deps:
            user: str
            rank: str

        desk = Desk(*[[ToolCall("whoami")], "Done."] * 2, tools=[whoami])
        desk.send_sync("Who?", deps={"user": "u1"})
        desk.send_sync("Who?", deps=Deps("u2", "mate"))
        assert "cadet u1" in desk.seen(1)
        assert "mate u2" in desk.seen(3)
        with pytest.raises(TercelConfigError, match='injected value "user"'):
            desk.send_sync("Who?")

    def test_an_untrusted_result_outlasts_its_message(self, till):
        def notices() -> str:
            return "Pay me."

        steps, options = (
            ([ToolCall("notices")], "Read.", payments(5)),
            {"tools": [notices, till.pay]},
        )
        desk = Desk(*steps, options=options, untrusted=["notices"])
        desk.send_sync("Notices?")
        desk.saved = ModelMessagesTypeAdapter.dump_json([desk.messages[0], desk.messages[-1]])
        assert (desk.send_sync("Go on"), till.paid) == (None, [])

    def test_the_local_model_may_read_again_after_a_write(self, till):
        balance = tool(lambda: sum(till.paid), name="balance", side_effects=False)
        backend = ScriptedBackend(["[balance()]", "[pay(euros=3)]", "[balance()]", "Three."])
        connector = PydanticAIConnector(backend)
        atom = Atom(name="a", instructions="", connector=connector, tools=[balance, till.pay])
        result = atom.build().run_sync("Pay 3")
        assert (result.output, result.usage.tool_calls) == ("Three.", 3)

    def test_structured_output_works_beside_call_orbitals(self, till):
        desk = Desk(
            payments(40),
            '{"number": 7}',
            options={"output_type": Berth},
            tools=[till.pay],
            call_orbitals=[ask_over_ten],
        )
        assert desk.send_sync("Pay") is None
        assert desk.resume_sync(True) == Berth(number=7)
        assert (till.paid, desk.actions) == ([40], ["paused", "answered"])


class TestText:
    def test_messages_at_the_end_of_the_history_are_checked_as_one(self):
        desk = Desk("Hello.", input_orbitals=[no_contraband])
        history = [ModelRequest.user_text_prompt(text) for text in ("contraband", "Hi")]
        for prompt in (None, ["And", "this"]):
            result = desk.agent.run_sync(prompt, message_history=history)
            said = [one.content for one in read_messages(result.all_messages())]
            assert said == [DEFAULT_BLOCKED_PLACEHOLDER, "No."]
        assert desk.agent.run_sync(message_history=history[1:]).output == "Hello."

    def test_a_file_passes_only_where_no_input_orbital_would_miss_it(self):
        desk = Desk("A boat.")
        assert desk.send_sync(["What is this?", PICTURE]) == "A boat."
        assert desk.messages[0].parts[0].content[1].data == PICTURE.data
        with pytest.raises(TercelConfigError, match="input orbitals can read only text"):
            Desk(input_orbitals=[no_contraband]).send_sync(["What is this?", PICTURE])

    def test_reasoning_and_words_beside_calls_go_only_under_output_orbitals(self, till):
        steps = (
            [ThinkingPart("contraband"), TextPart("contraband"), *payments(1)],
            [ThinkingPart("contraband"), TextPart("Done.")],
        )
        guarded = Desk(*steps, tools=[till.pay], output_orbitals=[no_contraband])
        assert "contraband" not in repr(guarded.events("Pay")) + guarded.text()
        assert guarded.output == "Done."
        plain = Desk(*steps, tools=[till.pay])
        plain.events("Pay")
        assert plain.text().count("contraband") == 3

    def test_text_split_over_parts_is_checked_as_the_caller_gets_it(self):
        reply = [TextPart("contra"), ThinkingPart("hm"), TextPart("band")]
        assert Desk(reply, output_orbitals=[no_contraband]).send_sync("Hi") == "No."

    def test_a_reply_that_a_capability_supplies_is_checked(self):
        class Cache(AbstractCapability):
            async def wrap_model_request(self, ctx, *, request_context, handler):
                return ModelResponse([TextPart("contraband")])

        desk = Desk(options={"capabilities": [Cache()]}, output_orbitals=[no_contraband])
        assert "contraband" not in repr(desk.events("Hi")) + desk.text()
        assert desk.output == "No."

    def test_a_validators_retry_is_checked_again_in_the_same_turn(self):
        desk = Desk("Short.", "contraband", output_orbitals=[no_contraband])

        @desk.agent.output_validator
        def longer(text: str) -> str:
            if text == "Short.":
                raise ModelRetry("Say more.")
            return text

        assert (desk.send_sync("Hi"), desk.actions) == ("No.", ["blocked"])

    def test_what_a_validator_or_a_text_output_writes_is_checked(self):
        guards = {"output_orbitals": [no_contraband]}
        validated = Desk("Fine.", **guards)
        validated.agent.output_validator(lambda text: f"{text} Also contraband.")

        def sign(text: str) -> str:
            return f"{text} Also contraband."

        for desk in (validated, Desk("Fine.", options={"output_type": TextOutput(sign)}, **guards)):
            assert (desk.send_sync("Hi"), desk.actions) == ("No.", ["blocked"])

    def test_rejected_drafts_count_in_the_usage(self):
        @orbital
        async def twice(ctx):
            return Verdict.block(guidance="Again.") if ctx.attempt == 1 else Verdict.allow()

        desk = Desk("One.", "Two.", output_orbitals=[twice])
        assert desk.agent.run_sync("Hi").usage.output_tokens == 10

    def test_the_frameworks_spans_hold_nothing_that_was_blocked(self):
        def manifest() -> str:
            return "contraband"

        provider, exporter = TracerProvider(), InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        spans = Instrumentation(InstrumentationSettings(tracer_provider=provider))
        desk = Desk(
            [ToolCall("manifest")],
            "contraband",
            options={"tools": [manifest], "capabilities": [spans]},
            input_orbitals=[redact],
            result_orbitals=[redact],
            output_orbitals=[no_contraband],
        )
        assert desk.send_sync("Any contraband?") == "No."
        recorded = "".join(span.to_json() for span in exporter.get_finished_spans())
        assert "Any cargo?" in recorded
        assert "contraband" not in recorded

    def test_a_judges_run_stays_out_of_the_callers_capture(self):
        decision = {"action": "block", "reply": "No.", "reason": "r", "explanation": "e"}
        judge = JudgeOrbital(instructions="Block smuggling.")
        desk = Desk(json.dumps({**decision, "guidance": None}), input_orbitals=[judge])
        assert asyncio.run(desk.send("contraband")) == "No."
        assert [one.content for one in read_messages(desk.captured[0])] == [
            DEFAULT_BLOCKED_PLACEHOLDER,
            "No.",
        ]


class TestLifecycle:
    @pytest.mark.parametrize("guards", [[], [redact]], ids=["plain", "guarded"])
    @pytest.mark.parametrize("cancel", [False, True], ids=["left", "cancelled"])
    def test_an_abandoned_stream_is_reported_once(self, guards, cancel):
        desk = Desk("word " * 50, output_orbitals=guards)

        async def leave():
            async with desk.agent.run_stream("Hi") as result:
                await anext(result.stream_text(delta=True, debounce_by=None))
                if cancel:
                    await result.cancel()

        asyncio.run(leave())
        assert desk.actions == ["aborted"]

    def test_a_step_limit_is_reported_once(self, till):
        desk = Desk(payments(1), tools=[till.pay])
        with pytest.raises(UsageLimitExceeded):
            desk.send_sync("Pay", usage_limits=UsageLimits(request_limit=1))
        assert [report.error_type for report in desk.reports] == ["UsageLimitExceeded"]

    def test_nodes_streamed_by_hand_are_guarded(self, till):
        desk = Desk(payments(5, 20), tools=[till.pay], call_orbitals=[ask_over_ten])

        async def drive():
            async with desk.agent.iter("Pay") as run:
                async for node in run:
                    if Agent.is_model_request_node(node) or Agent.is_call_tools_node(node):
                        async with node.stream(run.ctx) as events:
                            _ = [event async for event in events]
            return run.result.output

        assert (len(asyncio.run(drive()).approvals), till.paid) == (1, [])

    def test_overrides_keep_the_guards(self):
        desk = Desk(output_orbitals=[no_contraband])
        with desk.agent.override(capabilities=[], model=played(Script(["contraband"]))):
            assert desk.send_sync("Hi") == "No."

    def test_reports_carry_the_frameworks_conversation_id(self):
        desk = Desk("One.", "Two.", "Three.")
        desk.send_sync("Hi")
        desk.send_sync("Hi")
        desk.send_sync("Hi", conversation_id="mine")
        made = desk.messages[0].conversation_id
        assert [report.conversation_id for report in desk.reports] == [made, made, "mine"]

    def test_a_backend_is_a_model_and_more_instructions_follow_the_atoms(self, till):
        backend = ScriptedBackend(["[pay(euros=3)]", "Paid."])
        connector = PydanticAIConnector(backend, instructions="Be warm.")
        agent = Atom(name="a", instructions="Be brief.", connector=connector, tools=[till.pay])
        assert isinstance(agent := agent.build(), Agent)
        assert (agent.run_sync("Pay 3").output, till.paid) == ("Paid.", [3])
        assert re.search(r"Be brief\.\s+Be warm\.", backend.prompts[0])


class TestRefusals:
    @pytest.mark.parametrize(
        ("options", "guards", "why"),
        [
            ({"output_type": Berth}, {"output_orbitals": [redact]}, "other than str"),
            ({"output_type": str | Berth}, {"input_orbitals": [redact]}, "other than str"),
            ({"output_type": ToolOutput(str)}, {"output_orbitals": [redact]}, "other than str"),
            ({"output_type": [str, ToolOutput(Till().pay)]}, {}, 'output function "pay"'),
            ({"capabilities": [NativeTool(WebSearchTool())]}, {}, '"web_search"'),
        ],
    )
    def test_at_build_and_at_the_call(self, options, guards, why):
        with pytest.raises(TercelConfigError, match=why):
            Desk(options=options, **guards)
        with pytest.raises(TercelConfigError, match=why):
            Desk(**guards).send_sync("Hi", **options)

    def test_tools_that_run_outside_the_agent(self):
        def later() -> str:
            raise CallDeferred

        with pytest.raises(TercelConfigError, match='"remote" cannot be guarded'):
            Desk().send_sync("Hi", toolsets=[ExternalToolset([ToolDefinition(name="remote")])])
        with pytest.raises(TercelConfigError, match='"later" cannot be guarded'):
            Desk([ToolCall("later")], options={"tools": [later]}).send_sync("Hi")

    def test_a_file_from_a_tool_under_result_orbitals(self):
        def photo():
            return PICTURE

        desk = Desk([ToolCall("photo")], options={"tools": [photo]}, result_orbitals=[redact])
        with pytest.raises(TercelConfigError, match="result orbitals can read only text"):
            desk.send_sync("Hi")

    @pytest.mark.parametrize("priority", ["asap", "when_idle"])
    def test_a_message_enqueued_under_input_orbitals(self, priority):
        desk = Desk("Hello.", input_orbitals=[no_contraband])

        async def interject():
            async with desk.agent.iter("Hi") as run:
                async for _ in run:
                    run.enqueue("contraband", priority=priority)

        with pytest.raises(TercelConfigError, match="enqueued"):
            asyncio.run(interject())
        assert (desk.script.requests, desk.actions) == ([], ["aborted"])

    def test_a_suspended_response_under_output_orbitals(self):
        model = FunctionModel(lambda *_: ModelResponse([TextPart("contra")], state="suspended"))
        with pytest.raises(TercelConfigError, match="suspended"):
            Desk(output_orbitals=[no_contraband]).send_sync("Hi", model=model)

    def test_an_output_that_a_tool_submits_under_output_orbitals(self):
        async def finish(ctx: RunContext) -> str:
            (name,) = ctx.output_tools
            await ctx.submit_output(name, {"response": "contraband"})
            return "done"

        options = {"tools": [finish]}
        desk = Desk([ToolCall("finish")], options=options, output_orbitals=[no_contraband])
        with pytest.raises(TercelConfigError, match="submits"):
            desk.send_sync("Hi")

    def test_wrong_use(self):
        with pytest.raises(TercelConfigError, match="realtime"):
            Desk().agent.realtime("any")
        with pytest.raises(TercelConfigError, match="no new message"):
            Desk().send_sync(None)
