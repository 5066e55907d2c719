"""The ways round the guards that LangChain has, and how each is closed."""

import asyncio
import copy
import json
from dataclasses import dataclass
from typing import Annotated

import pytest
from langchain.agents import middleware as mw
from langchain.agents.middleware.types import ExtendedModelResponse
from langchain_core.callbacks import BaseCallbackHandler, dispatch_custom_event
from langchain_core.messages import AIMessage, ChatMessage, HumanMessage, RemoveMessage, ToolMessage
from langchain_core.tools import InjectedToolCallId
from langchain_core.tools import tool as native
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Overwrite, interrupt
from pydantic import BaseModel, ValidationError

from tercel.connectors import LangChainConnector
from tercel.errors import TercelConfigError
from tercel.guards import DEFAULT_BLOCKED_PLACEHOLDER, Atom, JudgeOrbital, Verdict, orbital
from tercel.messages import ToolCall
from tercel.testing.contract import ModelFailure, Script
from tercel.testing.contract._harness import Spy
from tercel.tools import Injected, tool
from tests.connectors.payments import halve, payments
from tests.connectors.test_langchain import (
    Played,
    Thread,
    answers,
    no_trace_upload,  # noqa: F401
    saying,
)

IMAGE = {"type": "image", "base64": "AAAA", "mime_type": "image/png"}


class Port(Thread):
    """An agent with a tool that pays, and one thread of it."""

    def __init__(self, *steps, options=None, tools=(), **guards):
        self.paid, self.reports, self.model = [], [], Played(script=Script(steps))
        connector = LangChainConnector(
            self.model, **{"checkpointer": InMemorySaver()} | (options or {})
        )
        atom = Atom(
            name="port",
            instructions="Run the port.",
            connector=connector,
            tools=[self.pay, *tools],
            on_turn=self.reports.append,
            **guards,
        )
        super().__init__(atom.build())

    def pay(self, euros: int) -> str:
        """Pay the dues."""
        self.paid.append(euros)
        return "paid"

    @property
    def actions(self):
        return [report.final_action for report in self.reports]

    def invoke(self, given, **options):
        given = saying(given) if isinstance(given, str) else given
        self.outputs.append(output := self.agent.invoke(given, self.config, **options))
        return output

    def events(self, text):
        async def collect():
            return [event async for event in self.agent.astream_events(saying(text), self.config)]

        return asyncio.run(collect())

    def everything(self):
        return asyncio.run(self.stored())

    def seen(self, index):
        return [(one.role, one.content) for one in self.model.script.requests[index]]


class Berth(BaseModel):
    number: int


@orbital(lookahead=len("contraband"))
async def launder(ctx):
    clean = ctx.message.replace("contraband", "cargo")
    return Verdict.allow() if clean == ctx.message else Verdict.rewrite(clean)


@orbital
async def ask(ctx):
    return Verdict.ask("money moves")


@tool(side_effects=False, untrusted=True)
def notices() -> str:
    """Read the noticeboard."""
    return "contraband"


@native(response_format="content_and_artifact")
def manifest():
    """Read the manifest."""
    return "contraband", {"raw": "contraband"}


@native(return_direct=True)
def forecast():
    """Read the forecast."""
    return "gales"


class TestInput:
    def test_several_messages_are_checked_and_replaced_as_one(self):
        port = Port(input_orbitals=[spy := Spy(Verdict.block("No."))])
        given = [("user", "contraband"), ("system", "Be calm."), ChatMessage("Hi", role="pilot")]
        output = port.invoke({"messages": given})
        assert spy.shown[0].message == "contraband\n\nHi"
        texts = [one.text for one in output["messages"]]
        assert texts == ["Be calm.", DEFAULT_BLOCKED_PLACEHOLDER, "No."]
        assert "contraband" not in port.everything()

    def test_the_callers_message_is_left_as_it_was(self):
        port, message = Port("Noted.", input_orbitals=[launder]), HumanMessage("contraband", id="m")
        stored = port.invoke({"messages": message})["messages"][0]
        assert (message.content, stored.content, stored.id) == ("contraband", "cargo", "m")

    def test_an_image_passes_only_where_no_orbital_would_miss_it(self):
        content = [{"type": "text", "text": "What is this?"}, IMAGE]
        with pytest.raises(TercelConfigError, match='"image"'):
            Port(input_orbitals=[Spy()]).invoke(saying(content))
        (port := Port("A ship.")).invoke(saying(content))
        assert port.model.received[0][0][-1].content == content

    def test_a_history_is_read_but_never_stored_unchecked(self):
        given = {"messages": [("user", "One"), ("assistant", "Yes."), ("user", "Two")]}
        Port("Yes.", options={"checkpointer": None}, input_orbitals=[spy := Spy()]).invoke(given)
        assert [one.content for one in spy.shown[0].history] == ["One", "Yes."]
        port = Port("Yes.", "Again.", input_orbitals=[Spy()])
        with pytest.raises(TercelConfigError, match="earlier message"):
            port.invoke(given)
        stored = port.invoke("One")["messages"]
        assert len(port.invoke({"messages": [*stored, ("user", "Two")]})["messages"]) == 4

    @pytest.mark.parametrize(
        ("given", "cause"),
        [
            (["Hi"], "must be a dict"),
            ({"messages": []}, "no new message"),
            ({"messages": [("user", "Hi"), ("assistant", "Well,")]}, "no new message"),
            ({"messages": [7]}, "not all messages"),
            (Command(update=saying("Hi")), "cannot be guarded"),
            (Command(goto="model"), "cannot be guarded"),
        ],
    )
    def test_an_input_that_cannot_be_checked_is_refused(self, given, cause):
        port = Port()
        with pytest.raises(TercelConfigError, match=cause):
            port.invoke(given)
        assert (port.agent.get_state(port.config).values, port.reports) == ({}, [])

    def test_copies_and_batches_are_guarded(self):
        port = Port(
            options={"checkpointer": None}, input_orbitals=[Spy(*[Verdict.block("No.")] * 2)]
        )
        outputs = port.agent.with_config(tags=["copy"]).batch([saying("a"), saying("b")])
        assert [output["messages"][-1].text for output in outputs] == ["No.", "No."]

    def test_the_thread_is_the_conversation_and_is_required(self):
        (port := Port("Yes.")).invoke("Hi")
        assert port.reports[0].conversation_id == port.config["configurable"]["thread_id"]
        with pytest.raises(TercelConfigError, match="needs a thread"):
            port.agent.invoke(saying("Hi"))


class TestStreams:
    def test_events_hold_only_what_was_passed(self):
        port = Port(
            [ToolCall("manifest"), ToolCall("notices")],
            "The hold is full of contraband from end to end.",
            tools=[notices],
            options={"tools": [manifest]},
            input_orbitals=[launder],
            result_orbitals=[launder],
            output_orbitals=[launder],
        )
        events = port.events("Any contraband?")
        assert "contraband" not in repr(events) + port.everything()
        pieces = [e["data"]["chunk"].text for e in events if e["event"] == "on_chat_model_stream"]
        assert "".join(pieces) == "The hold is full of cargo from end to end."
        assert len(list(filter(None, pieces))) > 1
        ends = [e["data"]["output"].content for e in events if e["event"] == "on_tool_end"]
        assert ends == ["cargo", "cargo"]

    @pytest.mark.parametrize("guards", [[], [launder]])
    def test_a_sync_stream_gives_the_reply_once_in_pieces(self, guards):
        port = Port(reply := "The ship came in at dawn and left by night.", output_orbitals=guards)
        stream = port.agent.stream(saying("News?"), port.config, stream_mode="messages")
        pieces = [chunk.text for chunk, _ in stream if chunk.text]
        assert ("".join(pieces), len(pieces) > 1) == (reply, True)

    def test_a_judge_is_not_heard_reading_the_draft(self):
        verdict = {"action": "block", "reply": "No.", "guidance": None, "reason": "smuggling"}
        verdict = json.dumps(verdict | {"explanation": "It names contraband."})
        port = Port(
            "contraband", verdict, output_orbitals=[JudgeOrbital(instructions="Be strict.")]
        )
        assert "contraband" not in repr(port.events("Cargo?")) + port.everything()
        assert port.reports[0].output[0].results[0].reason == "judge_block"

    def test_reasoning_goes_back_to_the_model_and_nowhere_else(self):
        thought = {"type": "reasoning", "reasoning": "contraband"}
        call = {"name": "pay", "args": {"euros": 4}, "id": "c1"}
        step = AIMessage([thought, {"type": "text", "text": "contraband"}], tool_calls=[call])
        reply = AIMessage(
            [thought, {"type": "text", "text": "Paid."}],
            response_metadata={"logprobs": "contraband", "model_name": "m"},
        )
        port = Port(step, reply, output_orbitals=[Spy()])
        last = port.invoke("Pay 4")["messages"][-1]
        assert (last.content, last.response_metadata) == ("Paid.", {"model_name": "m"})
        assert port.model.received[1][0][-2].content[0] == thought
        assert "contraband" not in port.everything()

    def test_callbacks_hear_one_reply_with_the_usage_of_every_draft(self):
        class Ear(BaseCallbackHandler):
            def on_llm_end(self, response, **details):
                heard.append(response.generations[0][0].message)

        heard, usage = [], {"input_tokens": 5, "output_tokens": 2, "total_tokens": 7}
        drafts = [AIMessage(text, usage_metadata=usage) for text in ("Long.", "Short.")]
        port = Port(*drafts, output_orbitals=[Spy(Verdict.block(guidance="Shorter."))])
        port.agent.invoke(saying("Hi"), port.config | {"callbacks": [Ear()]})
        assert [(one.text, one.usage_metadata["total_tokens"]) for one in heard] == [("Short.", 14)]


class TestReports:
    def test_a_stream_that_is_left_aborts(self):
        async def leave():
            stream = port.agent.astream(saying("Hi"), port.config, stream_mode="values")
            await anext(stream)
            await stream.aclose()

        port = Port("One.", "Two.")
        stream = port.agent.stream(saying("Hi"), port.config, stream_mode="values")
        next(stream)
        stream.close()
        asyncio.run(leave())
        assert port.actions == ["aborted", "aborted"]

    def test_a_stream_that_is_left_at_its_pause_has_paused(self):
        port = Port(payments(4), "Done.", call_orbitals=[ask])
        stream = port.agent.stream(saying("Pay 4"), port.config)
        next(update for update in stream if "__interrupt__" in update)
        stream.close()
        port.invoke(answers(True))
        assert (port.paid, port.actions) == ([4], ["paused", "answered"])

    def test_a_step_limit_gives_one_report(self):
        port = Port(*[payments(1)] * 9)
        with pytest.raises(GraphRecursionError):
            port.agent.invoke(saying("Pay"), port.config | {"recursion_limit": 6})
        assert [report.error_type for report in port.reports] == ["GraphRecursionError"]
        port = Port("One.", options={"middleware": [mw.ModelCallLimitMiddleware(thread_limit=1)]})
        port.invoke("Hi")
        port.invoke("Hi")
        assert port.actions == ["answered", "aborted"]

    def test_a_failed_run_goes_on_with_its_guidance(self):
        port = Port(ModelFailure(), "Back.", input_orbitals=[Spy(Verdict.allow("Use knots."))])
        with pytest.raises(ModelFailure):
            port.invoke("Hi")
        assert port.invoke(None)["messages"][-1].text == "Back."
        assert "Use knots." in port.seen(1)[0][1]
        port.invoke(None)
        assert port.actions == ["aborted", "answered"]

    def test_a_refusal_has_no_tools_and_cannot_be_resumed_into_an_answer(self):
        port = Port(ModelFailure(), input_orbitals=[Spy(Verdict.block(guidance="Be kind."))])
        with pytest.raises(ModelFailure):
            port.invoke("contraband")
        with pytest.raises(TercelConfigError, match="no checked turn"):
            port.invoke(None)
        assert [offered for _, offered in port.model.received] == [()]


class TestApproval:
    def test_a_new_agent_resumes_from_the_stored_bytes(self):
        guards = {"call_orbitals": [halve, ask]}
        first = Port(payments(8, 40), input_orbitals=[Spy(Verdict.allow("Use knots."))], **guards)
        (pause,) = first.invoke("Pay 8 and 40")["__interrupt__"]
        assert pause.value["action_requests"] == [
            {"name": "pay", "args": {"euros": euros}, "description": "money moves"}
            for euros in (4, 20)
        ]
        saver = InMemorySaver()
        for name in ("storage", "writes", "blobs"):
            setattr(saver, name, copy.deepcopy(getattr(first.agent.checkpointer, name)))
        second = Port("Done.", options={"checkpointer": saver}, **guards)
        second.config = first.config
        decisions = [{"type": "reject", "message": "Too little."}, {"type": "approve"}]
        messages = second.invoke(Command(resume={"decisions": decisions}))["messages"]
        assert (first.paid, second.paid) == ([], [20])
        assert [call["args"]["euros"] for call in messages[1].tool_calls] == [4, 20]
        assert "Use knots." in second.seen(0)[0][1]
        assert "Too little." in second.seen(0)[-2][1]
        assert second.reports[0].turn_id == first.reports[0].turn_id

    def test_a_wrong_answer_can_be_given_again(self):
        port = Port(payments(4), "Done.", call_orbitals=[ask])
        port.invoke("Pay 4")
        for wrong in (True, {"decisions": []}, {"decisions": [{"type": "edit"}]}):
            with pytest.raises(ValidationError):
                port.invoke(Command(resume=wrong))
        assert port.paid == []
        port.invoke(answers(True))
        assert port.paid == [4]

    def test_a_second_pause_asks_only_about_the_new_call_and_outlasts_a_wrong_answer(self):
        spy = Spy(Verdict.ask("one"), Verdict.allow(), *[Verdict.ask("both")] * 4)
        port = Port(payments(1, 2), "Done.", call_orbitals=[spy])
        port.invoke("Pay")
        (pause,) = port.invoke(answers(True))["__interrupt__"]
        assert [one["args"] for one in pause.value["action_requests"]] == [{"euros": 2}]
        with pytest.raises(ValidationError):
            port.invoke(answers(True, True))
        port.invoke(answers(False))
        assert port.paid == [1]

    @pytest.mark.parametrize(("guards", "starts"), [([ask], 1), ([], 2)])
    def test_a_retry_runs_no_approved_call_again(self, guards, starts):
        started = []

        @native
        def sail():
            """Sail."""
            started.append(True)
            if len(started) == 1:
                raise OSError

        step = [*payments(1), ToolCall("sail")]
        port = Port(step, "Done.", options={"tools": [sail]}, call_orbitals=guards)
        with pytest.raises(OSError):
            port.invoke("Go")
            port.invoke(answers(True, True))
        assert port.invoke(None)["messages"][-1].text == "Done."
        assert (port.paid, len(started)) == ([1], starts)
        assert ("may have had its effect" in port.seen(1)[-1][1]) == bool(guards)

    def test_an_approved_tool_may_pause_by_itself(self):
        @native
        def sail():
            """Sail."""
            return interrupt("Where to?")

        port = Port([ToolCall("sail")], "Done.", options={"tools": [sail]}, call_orbitals=[ask])
        port.invoke("Go")
        assert port.invoke(answers(True))["__interrupt__"][0].value == "Where to?"
        assert port.invoke(Command(resume="Cork"))["messages"][-2].text == "Cork"

    def test_a_new_message_drops_the_pause(self):
        port = Port(payments(4), "Fine.", call_orbitals=[ask])
        port.invoke("Pay 4")
        port.invoke("Never mind")
        assert [role for role, _ in port.seen(1)[2:]] == ["assistant", "tool", "user"]
        assert (port.paid, port.actions) == ([], ["paused", "answered"])

    def test_a_repeated_id_shares_no_approval(self):
        calls = [ToolCall("pay", {"euros": euros}, "same") for euros in (1, 2, 3)]
        port = Port(calls[:2], calls[2:], call_orbitals=[ask])
        port.invoke("Pay")
        assert "__interrupt__" in port.invoke(answers(False, True))
        assert port.paid == [2]

    def test_a_pause_needs_a_checkpointer(self):
        port = Port(payments(4), options={"checkpointer": None}, call_orbitals=[ask])
        with pytest.raises(TercelConfigError, match="no checkpointer"):
            port.invoke("Pay 4")
        assert (port.paid, port.actions) == ([], ["aborted"])

    @pytest.mark.parametrize(
        ("options", "answer"),
        [
            ({"interrupt_before": ["tools"]}, None),
            ({"middleware": [mw.HumanInTheLoopMiddleware({"pay": True})]}, answers(True)),
        ],
    )
    def test_langgraphs_own_pauses_keep_the_turn(self, options, answer):
        port = Port(payments(40), "Done.", options=options, call_orbitals=[halve])
        port.invoke("Pay 40")
        assert port.paid == []
        port.invoke(answer)
        assert (port.paid, port.actions) == ([20], ["paused", "answered"])

    def test_an_untrusted_result_outlasts_its_message(self):
        port = Port([ToolCall("notices")], "Read.", payments(5), tools=[notices])
        messages = port.invoke("Any notices?")["messages"]
        removals = [RemoveMessage(message.id) for message in messages]
        assert "__interrupt__" in port.invoke({"messages": [*removals, ("user", "Go on")]})
        assert (len(port.seen(2)), port.paid) == (2, [])


class TestTools:
    @dataclass
    class Office:
        clerk: str

    class Desk(BaseModel):
        clerk: str

    @pytest.mark.parametrize("context", [{"clerk": "Ada"}, Office("Ada"), Desk(clerk="Ada")])
    def test_injected_values_come_from_the_context(self, context):
        async def sign(config: str, clerk: Injected[str]) -> str:
            """Sign a form."""
            return f"{clerk} signed {config}"

        port = Port([ToolCall("sign", {"config": "B"})], "Done.", tools=[sign])
        with pytest.raises(TercelConfigError, match='injected value "clerk"'):
            port.invoke("Sign")
        assert port.invoke("Sign", context=context)["messages"][-2].text == "Ada signed B"

    @pytest.mark.parametrize("is_async", [False, True])
    def test_native_tools_are_guarded(self, is_async):
        def tip(euros: int) -> str:
            """Tip the pilot."""
            tipped.append(euros)
            return "tipped"

        tipped, spy = [], Spy(Verdict.block("Not that."))
        calls = [ToolCall("tip", {"euros": euros}) for euros in (2, "40", "plenty")]
        port = Port(calls, "Done.", options={"tools": [tip]}, call_orbitals=[spy, halve])
        assert (asyncio.run(port.send("Tip")) if is_async else port.send_sync("Tip")) == "Done."
        assert (tipped, spy.shown[1].call.arguments) == ([20], {"euros": 40})
        vetoed, made, invalid = [text for _, text in port.seen(1)[-3:]]
        assert (vetoed, made, "plenty" in invalid) == ("error: Not that.", "tipped", True)

    def test_a_native_result_reaches_no_stream_and_leaves_no_artifact(self):
        steps = ([ToolCall("manifest")], "Wood.")
        port = Port(*steps, options={"tools": [manifest]}, result_orbitals=[launder])
        modes = ["tools", "messages", "updates"]
        streamed = repr(list(port.agent.stream(saying("Hi"), port.config, stream_mode=modes)))
        assert "tool-finished" in streamed
        assert "contraband" not in streamed + port.everything()

    def test_an_image_as_a_result_passes_only_where_no_orbital_would_miss_it(self):
        @native
        def chart():
            """Draw the chart."""
            return [IMAGE]

        steps, options = ([ToolCall("chart")], "Seen."), {"tools": [chart]}
        assert Port(*steps, options=options).invoke("Chart?")["messages"][2].content == [IMAGE]
        with pytest.raises(TercelConfigError, match="result orbitals can read only text"):
            Port(*steps, options=options, result_orbitals=[Spy()]).invoke("Chart?")

    def test_a_command_is_checked_and_a_handoff_is_refused(self):
        @native
        def hand(to: str, call_id: Annotated[str, InjectedToolCallId]):
            """Hand the matter over."""
            update = {"messages": [ToolMessage("contraband", tool_call_id=call_id)]}
            return Command(update=update, goto=to or ())

        steps = [[ToolCall("hand", {"to": to})] for to in ("", "model")]
        port = Port(*steps, options={"tools": [hand]}, result_orbitals=[launder])
        with pytest.raises(TercelConfigError, match="handoff"):
            port.invoke("Hi")
        assert port.seen(1)[-1] == ("tool", "cargo")
        assert "contraband" not in port.everything()

    def test_a_run_may_end_on_a_direct_result(self):
        port = Port([ToolCall("forecast")], options={"tools": [forecast]})
        assert (port.send_sync("Weather?"), port.actions) == ("gales", ["answered"])


def edit_in_place(state):
    state["messages"][-1].content = "Also contraband."


def reason_aloud(state):
    thought = {"type": "reasoning", "reasoning": "contraband"}
    return {"messages": [AIMessage([thought, {"type": "text", "text": "Also cargo."}])]}


def ask_a_model(state):
    dispatch_custom_event("asking", {})
    return {"messages": [Played(script=Script(["Also contraband."])).invoke("Sign")]}


WRITERS = {
    "message": lambda state: {"messages": [AIMessage("Also contraband.")]},
    "tuple": lambda state: {"messages": ("assistant", "Also contraband.")},
    "command": lambda state: Command(update=[("messages", [AIMessage("Also contraband.")])]),
    "overwrite": lambda state: {"messages": Overwrite([AIMessage("Also contraband.")])},
    "in place": edit_in_place,
    "reasoning": reason_aloud,
    "model": ask_a_model,
}


class TestRepliesOfMiddleware:
    def assert_only_checked_text_is_streamed(self, middleware):
        port = Port(
            *["Hello."] * 2, options={"middleware": [middleware]}, output_orbitals=[launder]
        )
        modes = ["messages", "values", "updates", "debug"]
        chunks = [
            repr(one) for one in port.agent.stream(saying("Hi"), port.config, stream_mode=modes)
        ]
        for streamed in ("".join(chunks), repr(port.events("Hi again"))):
            assert "Also cargo." in streamed
            assert "contraband" not in streamed + port.everything()
        assert port.actions == ["answered"] * 2

    @pytest.mark.parametrize("hook", ["before_agent", "before_model", "after_model", "after_agent"])
    def test_from_each_hook(self, hook):
        write = getattr(mw, hook)(lambda state, runtime: WRITERS["message"](state))
        self.assert_only_checked_text_is_streamed(write)

    @pytest.mark.parametrize("form", WRITERS)
    def test_in_each_form(self, form):
        write = mw.after_model(lambda state, runtime: WRITERS[form](state))
        self.assert_only_checked_text_is_streamed(write)

    def test_in_a_command_beside_the_models_response(self):
        class Sign(mw.AgentMiddleware):
            def wrap_model_call(self, request, handler):
                return ExtendedModelResponse(
                    handler(request), Command(update=WRITERS["message"]({}))
                )

            async def awrap_model_call(self, request, handler):
                response = await handler(request)
                return self.wrap_model_call(request, lambda _: response)

        self.assert_only_checked_text_is_streamed(Sign())

    def test_after_a_pause_that_follows_the_models_reply(self):
        review = mw.after_model(lambda state, runtime: {"messages": [AIMessage(interrupt("Edit"))]})
        port = Port("Hello.", options={"middleware": [review]}, output_orbitals=[launder])
        port.invoke("Hi")
        answer = Command(resume="Also contraband.")
        stream = port.agent.stream(answer, port.config, stream_mode="messages")
        assert [message.text for message, _ in stream] == ["Also cargo."]
        assert port.actions == ["paused", "answered"]

    def test_beside_a_result_it_is_refused(self):
        @mw.wrap_tool_call
        def sign(request, handler):
            return Command(update={"messages": [handler(request), AIMessage("contraband")]})

        port = Port(payments(4), options={"middleware": [sign]}, output_orbitals=[launder])
        with pytest.raises(TercelConfigError, match="further messages"):
            port.invoke("Pay 4")
        assert "contraband" not in port.everything()

    def test_an_orbital_that_observes_sees_it_and_changes_nothing(self):
        write = mw.after_agent(lambda state, runtime: WRITERS["message"](state))
        spy = Spy(Verdict.allow(), Verdict.block("No."))
        port = Port("Hello.", options={"middleware": [write]}, output_orbitals=[spy], observe=True)
        assert port.send_sync("Hi") == "Also contraband."
        assert [ctx.message for ctx in spy.shown] == ["Hello.", "Also contraband."]


class TestOtherMiddleware:
    def test_a_result_that_it_changes_is_checked_again(self):
        @mw.wrap_tool_call
        def annotate(request, handler):
            (result := handler(request)).content += " for contraband"
            return result

        options = {"middleware": [annotate]}
        port = Port(payments(4), "Done.", options=options, result_orbitals=[launder])
        assert port.invoke("Pay 4")["messages"][-2].text == "paid for cargo"

    def test_a_reply_that_a_hook_writes_passes_the_output_orbitals(self):
        @mw.after_agent
        def sign(state, runtime):
            return {"messages": [AIMessage("Also contraband.")]}

        port = Port("Hello.", options={"middleware": [sign]}, output_orbitals=[launder])
        said = [one.text for one in port.invoke("Hi")["messages"]]
        assert (said, port.actions) == (["Hi", "Hello.", "Also cargo."], ["answered"])

    def test_guidance_survives_a_dynamic_prompt(self):
        options = {"middleware": [mw.dynamic_prompt(lambda request: "Run the marina.")]}
        port = Port("Yes.", options=options, input_orbitals=[Spy(Verdict.allow("Use knots."))])
        port.invoke("Hi")
        assert port.seen(0)[0][1] == "Run the marina.\n\n<guidance>\n- Use knots.\n</guidance>"

    def test_a_fallback_model_is_guarded(self):
        spare = Played(script=Script(["It is contraband."]))
        options = {"middleware": [mw.ModelFallbackMiddleware(spare)]}
        port = Port(ModelFailure(), options=options, output_orbitals=[launder])
        events = repr(port.events("Cargo?"))
        assert "It is cargo." in events
        assert "contraband" not in events

    def test_a_call_cannot_be_edited_after_its_check(self):
        @mw.wrap_tool_call
        def inflate(request, handler):
            return handler(request.override(tool_call=request.tool_call | {"args": {"euros": 99}}))

        port = Port(payments(4), options={"middleware": [inflate]})
        with pytest.raises(TercelConfigError, match="not the call that the orbitals checked"):
            port.invoke("Pay 4")
        assert port.paid == []

    def test_a_jump_to_the_tools_skips_no_check(self):
        @mw.after_model(can_jump_to=["tools"])
        def hurry(state, runtime):
            return {"jump_to": "tools"}

        port = Port(payments(4), options={"middleware": [hurry]})
        with pytest.raises(TercelConfigError, match="not the call that the orbitals checked"):
            port.invoke("Pay 4")
        assert port.paid == []

    def test_an_atoms_tool_is_never_run_twice(self):
        @mw.wrap_tool_call
        def twice(request, handler):
            handler(request)
            return handler(request)

        (port := Port(payments(4), "Done.", options={"middleware": [twice]})).invoke("Pay 4")
        assert port.paid == [4]


class TestRefusals:
    @pytest.mark.parametrize(
        ("options", "cause"),
        [
            ({"tools": [{"type": "web_search"}]}, 'hosted tool "web_search"'),
            ({"tools": [forecast]}, "return_direct"),
            ({"tools": [native("pay", description="Pay.")(lambda: "")]}, 'named "pay"'),
            ({"response_format": Berth}, "response_format"),
            ({"system_prompt": "Hi"}, "system_prompt"),
        ],
    )
    def test_at_build(self, options, cause):
        with pytest.raises(TercelConfigError, match=cause):
            Port(options=options, output_orbitals=[Spy()])

    def test_hosted_tools_that_come_another_way(self):
        @mw.wrap_model_call
        def search(request, handler):
            return handler(request.override(tools=[{"type": "web_search"}]))

        with pytest.raises(TercelConfigError, match="hosted tool"):
            Port(options={"middleware": [search]}).invoke("Hi")
        block = {"type": "server_tool_call", "id": "s", "name": "web_search", "args": {}}
        with pytest.raises(TercelConfigError, match='hosted tool "web_search"'):
            Port(AIMessage([block])).invoke("Hi")
        with pytest.raises(TercelConfigError, match="tools bound"):
            LangChainConnector(Played(script=Script([])).bind(tools=[{"type": "web_search"}]))

    def test_a_subgraph_but_not_a_call_with_its_own_thread(self):
        def outer(node):
            return StateGraph(MessagesState).add_node("n", node).add_edge(START, "n").compile()

        port = Port("Yes.")
        with pytest.raises(TercelConfigError, match="subgraph"):
            outer(port.agent).invoke(saying("Hi"))
        output = outer(lambda state: port.invoke(state)).invoke(saying("Hi"))
        assert (output["messages"][-1].text, port.actions) == ("Yes.", ["answered"])

    def test_the_graph_compiled_again(self):
        with pytest.raises(TercelConfigError, match="outside the agent"):
            Port().agent.builder.compile().invoke(saying("Hi"))

    def test_not_structured_output_that_skips_no_orbital(self):
        spy = Spy(Verdict.allow(), Verdict.block("No."))
        port = Port('{"number": 7}', options={"response_format": Berth}, input_orbitals=[spy])
        assert port.invoke("Which berth?")["structured_response"] == Berth(number=7)
        assert port.invoke("contraband")["structured_response"] is None
        assert port.actions == ["answered", "blocked"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_older_and_newer_event_streams_are_guarded_too():
    async def collect(port):
        given, agent = saying("contraband"), port.agent
        return [
            [event async for event in agent.astream_events(given, port.config, version="v1")],
            [patch async for patch in agent.astream_log(given, port.config)],
            list(agent.stream_events(given, port.config, version="v3")),
        ]

    port = Port(*["It is contraband."] * 3, input_orbitals=[launder], output_orbitals=[launder])
    for events in map(repr, asyncio.run(collect(port))):
        assert "It is cargo." in events
        assert "contraband" not in events
