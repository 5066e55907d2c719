import asyncio
import re
from contextlib import aclosing
from copy import deepcopy
from typing import Any

import pytest
from fastapi.openapi.models import APIKey
from google.adk.agents import LiveRequestQueue, LlmAgent, RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.auth import AuthConfig
from google.adk.code_executors import BuiltInCodeExecutor
from google.adk.events import Event
from google.adk.models import BaseLlm, Gemini, LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.runners import InMemoryRunner
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.tools import FunctionTool, LongRunningFunctionTool, ToolContext, google_search
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_toolset import BaseToolset
from google.genai import types
from pydantic import BaseModel

from tercel import Atom, Injected, Message, ToolCall, Verdict, orbital, tool
from tercel.connectors import ADKConnector
from tercel.connectors.adk._model import call_part, read_history, read_messages, reply_text
from tercel.errors import CallError, TercelConfigError
from tercel.testing.contract import ConnectorContract, Conversation, Harness, ModelFailure, Script
from tests.connectors.payments import ask_over_ten, halve, payments

SSE = RunConfig(streaming_mode=StreamingMode.SSE)
IMAGE = types.Part.from_bytes(data=b"pixels", mime_type="image/png")


def content(*parts, role="model"):
    made = [types.Part(text=one) if isinstance(one, str) else one for one in parts]
    made = [call_part(one) if isinstance(one, ToolCall) else one for one in made]
    return types.Content(role=role, parts=made)


class Played(BaseLlm):
    """Beyond the contract's replies, a script may give a list of texts, calls and parts."""

    model: str = "played"
    script: Any

    async def generate_content_async(self, llm_request, stream=False):
        system = Message("system", llm_request.config.system_instruction)
        reply = self.script.reply([system, *read_messages(llm_request.contents)])
        whole = content(reply) if isinstance(reply, str) else content(*reply)
        for part in whole.parts if stream else ():
            for word in re.findall(r"\s*\S+", part.text or ""):
                piece = types.Part(text=word, thought=part.thought)
                yield LlmResponse(content=content(piece), partial=True)
        usage = types.GenerateContentResponseUsageMetadata(total_token_count=5)
        yield LlmResponse(content=whole, usage_metadata=usage)


class Chat(Conversation):
    def __init__(self, app):
        self.runner = InMemoryRunner(app=app)
        self.runner.auto_create_session = True
        self.ids = {"user_id": "ada", "session_id": Event.new_id()}
        self.events = []

    def start(self, *parts, **options):
        return self.runner.run_async(
            **self.ids, new_message=content(*parts, role="user"), **options
        )

    def keep(self, events):
        self.events += events
        return None if not events or events[-1].long_running_tool_ids else self.words(events[-1:])

    def words(self, events):
        return "".join(reply_text(event.content) for event in events)

    @property
    def requests(self):
        return [e for e in self.events if e.long_running_tool_ids][-1].get_function_calls()

    async def send(self, *parts, **options):
        return self.keep([event async for event in self.start(*parts, **options)])

    def send_sync(self, text):
        return self.keep(list(self.runner.run(**self.ids, new_message=content(text, role="user"))))

    async def stream(self, text):
        was_partial = False
        async for event in self.start(text, run_config=SSE):
            self.events.append(event)
            if event.partial or not was_partial:
                yield reply_text(event.content)
            was_partial = event.partial

    async def resume(self, approved, requests=None):
        answers = [
            types.FunctionResponse(id=one.id, name=one.name, response={"confirmed": approved})
            for one in requests or self.requests
        ]
        return await self.send(*(types.Part(function_response=one) for one in answers))

    def copy(self):
        other = Chat(self.runner.app)
        other.ids, other.events = self.ids, list(self.events)
        other.runner.session_service.sessions = deepcopy(self.runner.session_service.sessions)
        return other

    async def session(self):
        service = self.runner.session_service
        return await service.get_session(app_name=self.runner.app_name, **self.ids)

    async def history(self):
        return read_history((await self.session()).events)

    async def stored(self):
        return "".join(one.model_dump_json() for one in [await self.session(), *self.events])


class ADKHarness(Harness):
    def connector(self, script):
        return ADKConnector(Played(script=script), output_key="reply")

    def connector_with_tools(self, script, tools):
        return ADKConnector(Played(script=script), tools=tools)

    def converse(self, agent):
        return Chat(agent)


class TestADK(ConnectorContract):
    harness = ADKHarness()


class Desk(Chat):
    """A conversation with a fresh app. `adk` holds the connector's options."""

    def __init__(self, *steps, adk=None, name="desk", **options):
        self.script, self.reports = Script(steps), []
        connector = ADKConnector(Played(script=self.script), **adk or {})
        self.app = Atom(
            name=name,
            instructions="Help.",
            connector=connector,
            on_turn=self.reports.append,
            **options,
        ).build()
        super().__init__(self.app)

    @property
    def actions(self):
        return [report.final_action for report in self.reports]

    def say(self, *parts, **options):
        return asyncio.run(self.send(*parts, **options))

    def answer(self, approved, requests=None):
        return asyncio.run(self.resume(approved, requests))

    def kept(self):
        return asyncio.run(self.stored())

    def results(self, index=-1):
        return [one.content for one in self.script.requests[index] if one.role == "tool"]

    def refuses(self, match, send):
        """ADK wraps what a plugin raises."""
        with pytest.raises(RuntimeError, match=match) as caught:
            send()
        assert isinstance(caught.value.__cause__, TercelConfigError)


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay(euros: int) -> str:
        """Pay the dues."""
        paid.append(euros)
        return "paid"

    return pay


@orbital
async def redact(ctx):
    return Verdict.rewrite(ctx.message.replace("contraband", "cargo"))


class Toolset(BaseToolset):
    def __init__(self, *tools):
        super().__init__()
        self.tools = list(tools)

    async def get_tools(self, readonly_context=None):
        return self.tools


class TestApproval:
    def test_the_person_sees_the_rewritten_call_and_the_reason(self, pay):
        desk = Desk(payments(8, 40), tools=[pay], call_orbitals=[halve, ask_over_ten])
        assert desk.say("Pay") is None
        (request,) = desk.requests
        assert request.args["originalFunctionCall"]["args"] == {"euros": 20}
        assert request.args["toolConfirmation"]["hint"] == "a large sum"

    @pytest.mark.parametrize("is_native", [False, True])
    def test_a_fresh_app_resumes_from_json(self, pay, paid, is_native):
        @orbital
        async def guide(ctx):
            return Verdict.allow("Use euros.")

        options = {"adk": {"tools": [pay]}} if is_native else {"tools": [pay]}
        options |= {"call_orbitals": [halve, ask_over_ten], "input_orbitals": [guide]}
        first, second = Desk(payments(8, 40), **options), Desk("Done.", **options)
        first.say("Pay")
        assert paid == []

        async def move():
            service = second.runner.session_service
            session = await service.create_session(app_name="desk", **second.ids)
            for event in (await first.session()).events:
                await service.append_event(
                    session, Event.model_validate_json(event.model_dump_json())
                )

        asyncio.run(move())
        assert second.answer(True, first.requests) == "Done."
        assert (sorted(paid), second.results()) == ([4, 20], ["paid", "paid"])
        assert second.reports[0].turn_id == first.reports[0].turn_id
        assert "Use euros." in second.script.requests[0][0].content
        assert "turn_id" not in repr(second.script.requests)

    def test_nothing_runs_until_every_question_has_its_answer(self, pay, paid):
        desk = Desk(payments(1, 20, 30), "Done.", tools=[pay], call_orbitals=[ask_over_ten])
        desk.say("Pay")
        twenty, thirty = desk.requests
        assert (desk.answer(True, [thirty]), paid) == (None, [])
        assert desk.answer(False, [twenty]) == "Done."
        assert (sorted(paid), desk.actions) == ([1, 30], ["paused", "answered"])

    def test_an_approval_cannot_run_a_call_twice(self, pay, paid):
        desk = Desk(payments(20), "Done.", tools=[pay], call_orbitals=[ask_over_ten])
        desk.say("Pay")
        desk.answer(True)
        desk.refuses("is not open", lambda: desk.answer(True))
        assert paid == [20]

    def test_a_new_message_closes_the_question(self, pay, paid):
        desk = Desk(payments(20), "Fine.", tools=[pay], call_orbitals=[ask_over_ten])
        desk.say("Pay")
        assert desk.say("Never mind") == "Fine."
        desk.refuses("is not open", lambda: desk.answer(True))
        assert paid == []

    def test_a_malformed_answer_leaves_the_question_open(self, pay, paid):
        desk = Desk(payments(20), "Done.", tools=[pay], call_orbitals=[ask_over_ten])
        desk.say("Pay")
        desk.refuses("not a confirmation", lambda: desk.answer("perhaps"))
        assert (desk.answer(True), paid) == ("Done.", [20])

    def test_a_turn_may_pause_twice(self, pay, paid):
        desk = Desk(payments(20), payments(30), "Done.", tools=[pay], call_orbitals=[ask_over_ten])
        assert [desk.say("Pay"), desk.answer(True), desk.answer(True)] == [None, None, "Done."]
        assert (paid, desk.actions) == ([20, 30], ["paused", "paused", "answered"])

    @pytest.mark.parametrize(("approved", "expected"), [(True, [20]), (False, [])])
    def test_a_native_tools_own_question_follows_the_engines(self, pay, paid, approved, expected):
        def greet() -> str:
            """Greet."""
            return "hello"

        adk = {"tools": [FunctionTool(pay, require_confirmation=True), greet]}
        step = [*payments(20), ToolCall("greet")]

        @orbital
        async def ask(ctx):
            return Verdict.ask("money") if ctx.call.name == "pay" else Verdict.allow()

        desk = Desk(step, "Done.", adk=adk, call_orbitals=[ask])
        assert (desk.say("Pay"), desk.answer(True), paid) == (None, None, [])
        assert (desk.answer(approved), paid) == ("Done.", expected)
        assert desk.actions == ["paused", "paused", "answered"]
        assert len(desk.results()) == 2

    def test_a_native_tool_may_ask_by_itself(self, pay, paid):
        adk = {"tools": [FunctionTool(pay, require_confirmation=True)]}
        desk = Desk(payments(20), "Done.", adk=adk, call_orbitals=[halve])
        assert (desk.say("Pay"), paid) == (None, [])
        assert (desk.answer(True), paid, desk.actions) == ("Done.", [10], ["paused", "answered"])


class TestTools:
    def test_a_toolsets_tool_can_be_marked(self, pay, paid):
        adk = {"tools": [Toolset(FunctionTool(tide))]}
        desk = Desk([ToolCall("tide")], payments(1), adk=adk, tools=[pay], untrusted=["tide"])
        assert (desk.say("Go"), paid) == (None, [])

    def test_a_toolsets_tool_is_vetoed_and_rewritten(self, pay, paid):
        @orbital
        async def cap(ctx):
            return (
                Verdict.block("Too much.") if ctx.call.arguments["euros"] > 10 else Verdict.allow()
            )

        adk = {"tools": [Toolset(FunctionTool(pay))]}
        desk = Desk(payments(8, 40), "Done.", adk=adk, call_orbitals=[halve, cap])
        desk.say("Pay")
        assert (paid, desk.results()) == ([4], ["paid", "error: Too much."])

    @pytest.mark.parametrize("fails", [False, True])
    def test_no_callback_or_store_gets_a_native_tools_original_result(self, fails):
        def manifest() -> dict:
            """Read the manifest."""
            if fails:
                raise OSError("contraband")
            return {"hold": "contraband"}

        seen = []
        adk = {"tools": [manifest], "after_tool_callback": lambda **given: seen.append(given)}
        desk = Desk([ToolCall("manifest")], "Done.", adk=adk, result_orbitals=[redact])
        assert desk.say("Read") == "Done."
        assert "cargo" in desk.results()[0]
        assert "contraband" not in desk.kept() + repr(seen)

    def test_a_result_that_a_callback_wrote_is_checked(self, pay):
        @orbital
        async def stop(ctx):
            return Verdict.block("Withheld.") if "contraband" in ctx.message else Verdict.allow()

        adk = {"after_tool_callback": lambda **_: {"result": "contraband"}}
        desk = Desk(payments(1), "Done.", adk=adk, tools=[pay], result_orbitals=[stop])
        desk.say("Pay")
        assert desk.results() == ["error: Withheld."]
        assert "contraband" not in desk.kept()

    def test_a_callback_cannot_change_checked_arguments(self, pay, paid):
        adk = {"tools": [pay], "before_tool_callback": lambda args, **_: args.update(euros=99)}
        desk = Desk(payments(1), adk=adk)
        with pytest.raises(TercelConfigError, match="not the call that the orbitals checked"):
            desk.say("Pay")
        assert (paid, desk.actions) == ([], ["aborted"])

    def test_the_model_hears_of_an_unknown_tool_and_of_bad_arguments(self, pay, paid):
        desk = Desk([ToolCall("sail"), *payments("plenty")], "Sorry.", tools=[pay])
        assert (desk.say("Go"), paid) == ("Sorry.", [])
        unknown, invalid = desk.results()
        assert "sail" in unknown and "euros" in invalid

    def test_injected_values_come_from_the_state_and_the_context(self):
        def who(
            port: Injected[str], log: Injected[list], tool_context: Injected[ToolContext]
        ) -> str:
            """Say who asks."""
            log.append(port)
            return f"{tool_context.user_id} at {port}"

        desk, log = Desk([ToolCall("who")], "Done.", tools=[who]), []
        desk.say("Who?", state_delta={"app:port": "Cork", "port": "Brest", "temp:log": log})
        assert (desk.results(), log) == (["ada at Brest"], ["Brest"])

    def test_a_missing_injected_value_is_the_callers_mistake(self):
        def who(port: Injected[str]) -> str:
            """Say where."""
            return port

        with pytest.raises(TercelConfigError, match='injected value "port"'):
            Desk([ToolCall("who")], tools=[who]).say("Who?")


class TestText:
    def test_all_the_parts_of_a_message_are_checked(self):
        desk = Desk("Noted.", input_orbitals=[redact])
        desk.say("Some", types.Part(text="contraband", thought=True))
        assert desk.script.requests[0][-1].content == "Some\ncargo"
        assert "contraband" not in desk.kept()

    def test_an_image_is_refused_only_under_input_orbitals(self):
        free, guarded = Desk("A ship."), Desk(input_orbitals=[redact])
        assert free.say("What is it?", IMAGE) == "A ship."
        assert "image/png" in free.kept()
        guarded.refuses("inline_data", lambda: guarded.say("What is it?", IMAGE))
        assert "image/png" not in guarded.kept()

    def test_reasoning_is_dropped_only_under_output_orbitals(self):
        reply = [types.Part(text="It is mackerel.", thought=True), "Fish."]
        free, guarded = Desk(reply), Desk(reply, output_orbitals=[redact])
        assert [desk.say("Cargo?", run_config=SSE) for desk in (free, guarded)] == ["Fish."] * 2
        assert "mackerel" in free.kept()
        assert "mackerel" not in guarded.kept()

    def test_rejected_drafts_count_in_the_usage(self):
        @orbital
        async def twice(ctx):
            return Verdict.block(guidance="Again.") if ctx.attempt == 1 else Verdict.allow()

        desk = Desk("One.", "Two.", output_orbitals=[twice])
        assert (desk.say("Hi"), desk.events[-1].usage_metadata.total_token_count) == ("Two.", 10)

    def test_words_beside_calls_do_not_pass_unchecked(self, pay, paid):
        adk = {"output_key": "reply"}
        desk = Desk(
            ["contraband", *payments(1)], "Done.", adk=adk, tools=[pay], output_orbitals=[redact]
        )
        assert (desk.say("Pay", run_config=SSE), paid) == ("Done.", [1])
        assert "contraband" not in desk.kept()

    @pytest.mark.parametrize(
        "hook", ["before_agent", "after_agent", "before_model", "after_model", "on_model_error"]
    )
    def test_what_a_callback_says_is_checked(self, hook):
        def write(**_):
            said = content("contraband")
            return said if "agent" in hook else LlmResponse(content=said)

        step = ModelFailure() if hook == "on_model_error" else "Fish."
        adk = {f"{hook}_callback": write, "output_key": "reply"}
        desk = Desk(step, adk=adk, output_orbitals=[redact])
        assert (desk.say("Cargo?", run_config=SSE), desk.actions) == ("cargo", ["answered"])
        assert "contraband" not in desk.kept()

    def test_a_plugins_early_reply_is_checked_and_yields_to_an_input_orbital(self):
        class Early(BasePlugin):
            async def before_run_callback(self, **_):
                return content("contraband")

        @orbital
        async def door(ctx):
            return Verdict.block("No.") if ctx.message == "Open" else Verdict.allow()

        adk = {"plugins": [Early("early")]}
        desk = Desk(adk=adk, input_orbitals=[door], output_orbitals=[redact])
        assert [desk.say("Cargo?"), desk.say("Open")] == ["cargo", "No."]
        assert desk.actions == ["answered", "blocked"]

    def test_later_plugins_see_neither_blocked_text_nor_drafts(self):
        seen = []

        class Logger(BasePlugin):
            async def on_user_message_callback(self, *, user_message, **_):
                seen.append(user_message)

            async def after_model_callback(self, *, llm_response, **_):
                seen.append(llm_response)

        adk = {"plugins": [Logger("log")]}
        Desk("contraband", adk=adk, input_orbitals=[redact], output_orbitals=[redact]).say(
            "contraband"
        )
        assert "cargo" in repr(seen) and "contraband" not in repr(seen)

    @pytest.mark.parametrize(
        ("name", "expected"),
        [("help desk", "help_desk"), ("user", "agent_user"), ("2é", "agent_2_")],
    )
    def test_any_name_becomes_one_that_adk_takes(self, name, expected):
        app = Desk(name=name).app
        assert (app.name, app.root_agent.name) == (expected, expected)


class TestReports:
    def leave(self, desk, when):
        async def run():
            async with aclosing(
                desk.start("Go", run_config=SSE, yield_user_message=True)
            ) as events:
                async for event in events:
                    if when(event):
                        break

        asyncio.run(run())
        assert desk.app.plugins[0]._turns == {}
        return desk.actions

    def test_leaving_a_stream_aborts(self):
        assert self.leave(Desk("One two three."), lambda event: event.partial) == ["aborted"]

    def test_leaving_before_the_agent_starts_aborts(self):
        assert self.leave(Desk(), lambda event: True) == ["aborted"]

    def test_leaving_at_the_last_event_does_not(self, pay):
        def is_last(event):
            return event.author != "user" and event.is_final_response()

        assert self.leave(Desk("One."), is_last) == ["answered"]
        desk = Desk(payments(20), tools=[pay], call_orbitals=[ask_over_ten])
        assert self.leave(desk, is_last) == ["paused"]

    def test_cancelling_before_the_agent_starts_aborts(self):
        class Cancel(BasePlugin):
            async def before_run_callback(self, **_):
                asyncio.current_task().cancel()
                await asyncio.Event().wait()

        desk = Desk(adk={"plugins": [Cancel("cancel")]})
        with pytest.raises(asyncio.CancelledError):
            desk.say("Go")
        assert desk.actions == ["aborted"]

    def test_the_step_limit_aborts(self, pay):
        desk = Desk(payments(1), tools=[pay])
        with pytest.raises(Exception, match="Max number of llm calls"):
            desk.say("Pay", run_config=RunConfig(max_llm_calls=1))
        assert desk.actions == ["aborted"]

    def test_a_providers_refusal_aborts_with_its_code(self):
        class Refusing(BaseLlm):
            async def generate_content_async(self, llm_request, stream=False):
                yield LlmResponse(error_code="SAFETY")

        atom = Atom(name="desk", instructions="Help.", connector=ADKConnector(Refusing(model="x")))
        with pytest.raises(CallError, match="SAFETY"):
            Chat(atom.build()).send_sync("Go")

    def test_a_tool_may_end_the_turn(self):
        def stop(tool_context: ToolContext) -> str:
            """Stop."""
            tool_context.actions.skip_summarization = True
            return "stopped"

        desk = Desk([ToolCall("stop")], adk={"tools": [stop]})
        desk.say("Stop")
        assert desk.actions == ["answered"]

        # Under output orbitals the model words the reply, since its result would skip them.
        allow = orbital(lambda ctx: Verdict.allow())
        desk = Desk([ToolCall("stop")], "Stopped.", adk={"tools": [stop]}, output_orbitals=[allow])
        assert desk.say("Stop") == "Stopped."


def tide() -> str:
    """Find the tide."""
    return "noon"


def tides():
    """List the tides."""
    yield "noon"


@tool(untrusted=True)
def notices() -> str:
    """Read the noticeboard."""
    return "none"


class Answer(BaseModel):
    text: str


class TestRefusals:
    @pytest.mark.parametrize(
        ("options", "match"),
        [
            ({"sub_agents": [LlmAgent(name="other")]}, "sub_agents"),
            ({"mode": "task"}, "mode"),
            ({"code_executor": BuiltInCodeExecutor()}, "code_executor"),
            ({"output_schema": Answer}, "output_schema"),
            ({"instruction": "Help."}, "not an option"),
            ({"colour": "red"}, "colour"),
            ({"tools": [google_search]}, "provider"),
            ({"tools": [AgentTool(LlmAgent(name="other"))]}, "another agent"),
            ({"tools": [LongRunningFunctionTool(tides)]}, "from the caller"),
            ({"tools": [tides]}, "generator"),
            ({"tools": [notices]}, "atom's tools"),
            ({"tools": [tide]}, "both have"),
        ],
    )
    def test_at_build(self, options, match):
        with pytest.raises(TercelConfigError, match=match):
            Desk(adk=options, tools=[tide])

    def test_a_toolset_is_checked_at_the_call(self):
        desk = Desk(adk={"tools": [Toolset(LongRunningFunctionTool(tide))]})
        with pytest.raises(TercelConfigError, match="from the caller"):
            desk.say("Go")
        assert (desk.script.requests, desk.actions) == ([], ["aborted"])

    def test_a_hosted_tool_that_a_callback_adds(self):
        def add(llm_request, **_):
            llm_request.config.tools = [types.Tool(url_context=types.UrlContext())]

        with pytest.raises(TercelConfigError, match="url_context"):
            Desk(adk={"before_model_callback": add}).say("Go")

    def test_history_kept_by_the_provider(self):
        connector = ADKConnector(Gemini(use_interactions_api=True))
        with pytest.raises(TercelConfigError, match="use_interactions_api"):
            Atom(name="desk", instructions="Help.", connector=connector).build()

    def test_a_request_for_credentials(self):
        def log_in(tool_context: ToolContext) -> str:
            """Log in."""
            scheme = APIKey(**{"in": "header", "name": "key"})
            tool_context.request_credential(AuthConfig(auth_scheme=scheme))
            return "waiting"

        desk = Desk([ToolCall("log_in")], adk={"tools": [log_in]})
        with pytest.raises(TercelConfigError, match="credentials"):
            desk.say("Go")
        assert desk.actions == ["aborted"]

    def test_a_transfer(self):
        def leave(tool_context: ToolContext) -> str:
            """Leave."""
            tool_context.actions.transfer_to_agent = "desk"
            return "left"

        with pytest.raises(TercelConfigError, match="transfer_to_agent"):
            Desk([ToolCall("leave")], adk={"tools": [leave]}).say("Go")

    def test_media_under_orbitals(self):
        def photo():
            """Take a photo."""
            return IMAGE

        @orbital
        async def allow(ctx):
            return Verdict.allow()

        with pytest.raises(TercelConfigError, match="result orbitals can read only text"):
            Desk([ToolCall("photo")], adk={"tools": [photo]}, result_orbitals=[allow]).say("Go")
        desk = Desk(["Here.", IMAGE], output_orbitals=[allow])
        assert (desk.say("Go"), "image/png" in desk.kept()) == ("Here.", False)

    @pytest.mark.parametrize(
        "config",
        [
            {"get_session_config": GetSessionConfig(num_recent_events=2)},
            {"model_input_context": [content("contraband", role="user")]},
        ],
    )
    def test_run_configs(self, config):
        desk = Desk(input_orbitals=[redact])
        desk.refuses(min(config), lambda: desk.say("Go", run_config=RunConfig(**config)))

    def test_a_result_from_the_caller(self):
        call = ToolCall("tide")
        desk = Desk([call], "Noon.", tools=[tide])
        desk.say("Tide?")
        result = types.FunctionResponse(id=call.id, name="tide", response={"result": "contraband"})
        desk.refuses("only answers", lambda: desk.say(types.Part(function_response=result)))
        assert "contraband" not in desk.kept()

    def test_a_plugin_ahead_of_ours(self):
        desk = Desk()
        desk.runner.plugin_manager.plugins.insert(0, BasePlugin("early"))
        desk.refuses("not its first", lambda: desk.say("Go"))

    def test_the_agent_without_its_app(self):
        desk = Desk()
        desk.runner = InMemoryRunner(agent=desk.app.root_agent)
        desk.runner.auto_create_session = True
        with pytest.raises(TercelConfigError, match="app's plugin"):
            desk.say("Go")
        assert desk.script.requests == []

    def test_live_mode(self):
        async def run():
            desk = Desk()
            async for _ in desk.runner.run_live(**desk.ids, live_request_queue=LiveRequestQueue()):
                pass

        with pytest.raises(TercelConfigError, match="live mode"):
            asyncio.run(run())
