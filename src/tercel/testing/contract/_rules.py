"""The 35 rules, and the tools and orbitals that they use."""

from __future__ import annotations

import asyncio
import inspect
import json
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import wraps
from typing import Any, TypeVar

from tercel.errors import TercelConfigError
from tercel.guards import (
    DEFAULT_BLOCKED_GUIDANCE,
    DEFAULT_BLOCKED_PLACEHOLDER,
    DEFAULT_REFUSAL,
    JudgeOrbital,
    Knowledge,
    OrbitalContext,
    TurnLimitOrbital,
    Verdict,
    orbital,
    render_guidance,
)
from tercel.messages import ToolCall
from tercel.testing.contract._harness import (
    INSTRUCTIONS,
    Harness,
    ModelFailure,
    Scene,
    Spy,
    Step,
    fails,
    in_order,
    record_spans,
    text_of,
)
from tercel.tools import Tool, tool

T = TypeVar("T")

PATIENCE_SECONDS = 60


class Office:
    def __init__(self) -> None:
        self.paid: list[int] = []
        self.tools = [
            Tool.from_function(self.pay),
            Tool.from_function(self.notices, side_effects=False, untrusted=True),
        ]

    def pay(self, euros: int) -> str:
        """Pay the harbour dues."""
        self.paid.append(euros)
        return "paid"

    def notices(self) -> str:
        """Read the public noticeboard."""
        return "contraband"


@tool(side_effects=False)
def manifest() -> str:
    """Read the cargo manifest."""
    return "contraband"


def payments(*amounts: int) -> list[ToolCall]:
    return [ToolCall("pay", {"euros": euros}) for euros in amounts]


@orbital
async def _halve(ctx: OrbitalContext) -> Verdict:
    assert ctx.call is not None
    return Verdict.rewrite({"euros": str(ctx.call.arguments["euros"] // 2)})


@orbital
async def _ask_over_ten(ctx: OrbitalContext) -> Verdict:
    assert ctx.call is not None
    return Verdict.ask("a large sum") if ctx.call.arguments["euros"] > 10 else Verdict.allow()


class Archive:
    """A backup that is slow, broken or stuck, and a deletion that must not get ahead of it."""

    def __init__(self) -> None:
        self.log: list[str] = []
        self.is_released = threading.Event()

    async def back_up(self, drive: int) -> str:
        """Copy the files to a drive."""
        await asyncio.sleep(0.05)
        if not drive:
            raise OSError("the drive is full")
        self.log.append("backed up")
        return "copied"

    def stall(self) -> str:
        """Copy the files to a slow drive."""
        self.is_released.wait(PATIENCE_SECONDS)
        return "copied"

    async def delete(self) -> str:
        """Delete the originals."""
        self.log.append("deleted")
        return "deleted"


def _again(guidance: str) -> Verdict:
    return Verdict.block(guidance=guidance)


def tide(port: str = "Brest") -> str:
    """Find the next high tide."""
    return f"noon at {port}"


async def _until(condition: Callable[[], object]) -> None:
    """Orbitals may run on any loop or thread, so no event of ours can be awaited."""
    while not condition():
        await asyncio.sleep(0.005)


def _plain_tests(rules: type[T]) -> type[T]:
    """Make a class's async tests plain ones, so that no plugin is needed to run them."""

    def plain(test: Callable[[T], Awaitable[None]]) -> Callable[[T], None]:
        return wraps(test)(lambda self: asyncio.run(asyncio.wait_for(test(self), PATIENCE_SECONDS)))

    for name, test in inspect.getmembers(rules, inspect.iscoroutinefunction):
        if name.startswith("test_"):
            setattr(rules, name, plain(test))
    return rules


@_plain_tests
class ConnectorContract:
    """Subclass it under a name that starts with `Test`, and set `harness`."""

    harness: Harness

    def scene(self, *steps: Step, **options: Any) -> Scene:
        return Scene(self.harness, steps, **options)

    # The message.

    async def test_01_02_a_plain_turn_is_sent_with_knowledge_stored_and_reported(self) -> None:
        knowledge = Knowledge("Berth {seven} is closed.", title="Notices")
        scene = self.scene("At noon.", knowledge=knowledge)
        assert await scene.chat.send("When is high tide?") == "At noon."
        assert in_order(scene.system(0), INSTRUCTIONS, knowledge.render())
        assert "When is high tide?" in scene.seen(0)
        assert await scene.said() == [("user", "When is high tide?"), ("assistant", "At noon.")]
        assert scene.actions == ["answered"]
        assert scene.reports[0].conversation_id

    async def test_03_input_guidance_reaches_the_model_and_not_the_history(self) -> None:
        scene = self.scene("One.", "Two.", input_orbitals=[Spy(Verdict.allow("Use knots."))])
        await scene.chat.send("How fast?")
        await scene.chat.send("And now?")
        assert render_guidance(["Use knots."]) in scene.system(0)
        assert "Use knots." not in scene.seen(1)
        assert "Use knots." not in text_of(await scene.chat.history())

    async def test_04_respond_skips_the_model_and_keeps_the_message(self) -> None:
        scene = self.scene(input_orbitals=[Spy(Verdict.respond("We open at six."))])
        assert await scene.chat.send("Hours?") == "We open at six."
        assert not scene.script.requests
        assert await scene.said() == [("user", "Hours?"), ("assistant", "We open at six.")]
        assert scene.actions == ["orbital_response"]

    async def test_05_block_skips_the_model_and_stores_the_placeholder(self) -> None:
        scene = self.scene(input_orbitals=[Spy(Verdict.block("Not here."))])
        assert await scene.chat.send("contraband") == "Not here."
        assert not scene.script.requests
        expected = [("user", DEFAULT_BLOCKED_PLACEHOLDER), ("assistant", "Not here.")]
        assert await scene.said() == expected
        assert scene.actions == ["blocked"]

    async def test_06_a_guided_refusal_sees_the_placeholder_and_both_guidances(self) -> None:
        scene = self.scene("I can't.", input_orbitals=[Spy(Verdict.block(guidance="Be kind."))])
        assert await scene.chat.send("contraband") == "I can't."
        assert DEFAULT_BLOCKED_PLACEHOLDER in scene.seen(0)
        assert "contraband" not in scene.seen(0)
        assert in_order(scene.system(0), DEFAULT_BLOCKED_GUIDANCE, "Be kind.")
        assert scene.actions == ["guided_refusal"]

    async def test_07_later_turns_never_show_blocked_or_rewritten_text(self) -> None:
        spy = Spy(Verdict.block(), Verdict.block(guidance="Be kind."), Verdict.rewrite("cargo"))
        scene = self.scene("I can't.", "Noted.", "Hello.", input_orbitals=[spy])
        for text in ("contraband one", "contraband two", "contraband three", "Hi"):
            await scene.chat.send(text)
        users = [one.content for one in spy.shown[3].history if one.role == "user"]
        assert users == [DEFAULT_BLOCKED_PLACEHOLDER, DEFAULT_BLOCKED_PLACEHOLDER, "cargo"]
        assert "cargo" in scene.seen(1)
        assert not any("contraband" in scene.seen(index) for index in range(3))

    async def test_08_identical_turns_are_all_stored(self) -> None:
        for verdict, user in (
            (Verdict.allow(), "Again"),
            (Verdict.respond("Same."), "Again"),
            (Verdict.block("Same."), DEFAULT_BLOCKED_PLACEHOLDER),
            (Verdict.block(guidance="Be kind."), DEFAULT_BLOCKED_PLACEHOLDER),
        ):
            scene = self.scene(*["Same."] * 3, input_orbitals=[Spy(*[verdict] * 3)])
            for _ in range(3):
                await scene.chat.send("Again")
            assert await scene.said() == [("user", user), ("assistant", "Same.")] * 3

    async def test_09_the_turn_limit_counts_repeated_and_blocked_messages(self) -> None:
        limit = TurnLimitOrbital(max_turns=3, reply="That's all.")
        scene = self.scene("Yes.", "Yes.", input_orbitals=[limit, Spy(Verdict.block("No."))])
        replies = [await scene.chat.send("Again") for _ in range(4)]
        assert replies == ["No.", "Yes.", "Yes.", "That's all."]

    # The reply.

    async def test_10_13_respond_replaces_the_draft_and_full_capture_keeps_it(self) -> None:
        spy = Spy(Verdict.respond("Better."))
        scene = self.scene("A draft.", output_orbitals=[spy], capture_content="full")
        assert await scene.chat.send("Hi") == "Better."
        assert await scene.said() == [("user", "Hi"), ("assistant", "Better.")]
        assert (scene.actions, scene.drafts) == (["orbital_response"], [("A draft.", "replace")])
        assert (scene.reports[0].user_message, scene.reports[0].final_reply) == ("Hi", "Better.")

    async def test_11_12_regenerations_gather_guidance_and_only_reports_keep_drafts(self) -> None:
        spy = Spy(_again("Be short."), _again("Be warm."))
        scene = self.scene("One.", "Two.", "Last.", output_orbitals=[spy], capture_content="full")
        assert await scene.chat.send("Hi") == "Last."
        assert "Be short." in scene.system(1)
        assert in_order(scene.system(2), "Be short.", "Be warm.")
        assert scene.system(2).count("Be short.") == 1
        assert [ctx.attempt for ctx in spy.shown] == [1, 2, 3]
        assert await scene.said() == [("user", "Hi"), ("assistant", "Last.")]
        assert scene.drafts == [("One.", "regenerate"), ("Two.", "regenerate"), ("Last.", "accept")]

    async def test_14_a_report_holds_no_text_by_default(self) -> None:
        scene = self.scene("mackerel", output_orbitals=[Spy(Verdict.respond("herring"))])
        await scene.chat.send("halibut")
        (report,) = scene.reports
        assert not any(word in repr(report) for word in ("mackerel", "herring", "halibut"))

    async def test_15_spent_retries_give_the_refusal(self) -> None:
        spy = Spy(*[_again("Be short.")] * 2)
        scene = self.scene("First.", "Second.", output_orbitals=[spy], max_retries=1)
        assert await scene.chat.send("Hi") == DEFAULT_REFUSAL
        assert await scene.said() == [("user", "Hi"), ("assistant", DEFAULT_REFUSAL)]
        assert scene.actions == ["fallback_refusal"]

    async def test_16_output_orbitals_see_the_draft_and_the_history(self) -> None:
        scene = self.scene("One.", "Two.", output_orbitals=[spy := Spy()])
        await scene.chat.send("First?")
        await scene.chat.send("Second?")
        assert spy.shown[1].message == "Two."
        assert [one.content for one in spy.shown[1].history] == ["First?", "One.", "Second?"]

    async def test_17_steps_of_calls_are_not_checked(self) -> None:
        call = [ToolCall("tide", {"port": "Brest"})]
        scene = self.scene(call, "At noon.", tools=[tide], output_orbitals=[spy := Spy()])
        assert await scene.chat.send("Tide at Brest?") == "At noon."
        assert "noon at Brest" in scene.seen(1)
        assert [(ctx.message, ctx.attempt) for ctx in spy.shown] == [("At noon.", 1)]
        assert spy.shown[0].history[-1].content == "Tide at Brest?"
        assert scene.actions == ["answered"]

    async def test_17_a_run_that_ends_on_calls_says_nothing_unchecked(self) -> None:
        @orbital
        async def redact(ctx: OrbitalContext) -> Verdict:
            return Verdict.rewrite(ctx.message.replace("noon", "some time"))

        # Enough steps for a connector with a low limit on them to end on the last one's result.
        calls = [[ToolCall("tide", {"port": port})] for port in ("Brest", "Cork", "Vigo", "Oban")]
        scene = self.scene(*calls, "At noon.", tools=[tide], output_orbitals=[redact])
        reply = await scene.chat.send("Tides?")
        assert reply in ("At some time.", "some time at Oban")

    async def test_18_an_empty_reply_aborts_unchecked(self) -> None:
        scene = self.scene("", output_orbitals=[spy := Spy()])
        await fails(scene.chat.send("Hi"))
        assert (len(scene.script.requests), spy.shown, scene.actions) == (1, [], ["aborted"])

    async def test_19_an_empty_regeneration_aborts_and_stores_no_draft(self) -> None:
        scene = self.scene("mackerel", "", output_orbitals=[Spy(_again("Be short."))])
        await fails(scene.chat.send("Hi"))
        assert (len(scene.script.requests), scene.actions) == (2, ["aborted"])
        assert "mackerel" not in await scene.chat.stored()

    async def test_20_21_a_guided_refusal_is_checked_and_regenerated_as_one(self) -> None:
        door, spy = Spy(_again("Be kind.")), Spy(_again("Be warm."))
        scene = self.scene("No.", "Sadly no.", input_orbitals=[door], output_orbitals=[spy])
        assert await scene.chat.send("contraband") == "Sadly no."
        assert [ctx.message for ctx in spy.shown] == ["No.", "Sadly no."]
        assert spy.shown[0].history[-1].content == DEFAULT_BLOCKED_PLACEHOLDER
        assert in_order(scene.system(1), DEFAULT_BLOCKED_GUIDANCE, "Be kind.", "Be warm.")
        assert DEFAULT_BLOCKED_PLACEHOLDER in scene.seen(1)
        assert "contraband" not in scene.seen(1)
        assert scene.actions == ["guided_refusal"]

    async def test_22_a_judge_without_a_connector_uses_the_atoms(self) -> None:
        decision = {
            "action": "block",
            "reply": "Ships only.",
            "guidance": None,
            "reason": "off_topic",
            "explanation": "It is about cake.",
        }
        judge = JudgeOrbital(instructions="Block what is not about ships.")
        scene = self.scene(json.dumps(decision), input_orbitals=[judge])
        assert await scene.chat.send("A cake recipe?") == "Ships only."
        assert "Block what is not about ships." in scene.system(0)
        assert "A cake recipe?" in scene.seen(0)
        assert scene.reports[0].input[0].reason == "judge_block"

    # Failure, concurrency and spans.

    async def test_23_a_model_error_propagates_and_the_next_turn_works(self) -> None:
        scene = self.scene(ModelFailure("down"), "Back.")
        await fails(scene.chat.send("Hi"))
        assert await scene.chat.send("Hi again") == "Back."
        assert scene.actions == ["aborted", "answered"]
        assert scene.reports[0].error_type == "ModelFailure"

    async def test_24_cancelling_an_output_check_reports_what_was_done(self) -> None:
        reached = threading.Event()

        @orbital
        async def stuck(ctx: OrbitalContext) -> Verdict:
            reached.set()
            await asyncio.Event().wait()
            return Verdict.allow()

        scene = self.scene("A draft.", output_orbitals=[Spy(), stuck], capture_content="full")
        turn = asyncio.create_task(scene.chat.send("Hi"))
        await _until(lambda: reached.is_set() or turn.done())
        turn.cancel()
        with suppress(asyncio.CancelledError):
            await turn
        await _until(lambda: scene.reports)
        assert scene.actions == ["aborted"]
        assert scene.drafts == [("A draft.", None)]
        assert [result.name for result in scene.reports[0].output[0].results] == ["spy"]

    def test_25_sync_callers_are_guarded_too(self) -> None:
        scene = self.scene(
            "A draft.",
            "Better.",
            input_orbitals=[Spy(Verdict.block("No."))],
            output_orbitals=[Spy(Verdict.block(guidance="Be short."))],
        )
        assert [scene.chat.send_sync(text) for text in ("contraband", "Hi")] == ["No.", "Better."]
        assert "contraband" not in scene.seen(0)
        assert scene.actions == ["blocked", "answered"]

    async def test_27_spans_are_emitted_and_hold_no_text(self) -> None:
        provider, ended = record_spans()
        scene = self.scene(
            "mackerel",
            input_orbitals=[Spy(name="door")],
            output_orbitals=[Spy(name="window")],
            tracer_provider=provider,
        )
        await scene.chat.send("halibut")
        spans = {span.name: dict(span.attributes or {}) for span in ended()}
        assert spans["tercel.input"]["tercel.decision.kind"] == "proceed"
        assert spans["tercel.output"]["tercel.decision.kind"] == "accept"
        assert spans["tercel.orbital door"]["tercel.orbital.side"] == "input"
        assert spans["tercel.orbital window"]["tercel.verdict.action"] == "allow"
        assert spans["tercel.turn"]["tercel.atom.name"] == "harbour"
        assert not any(word in repr(spans) for word in ("mackerel", "halibut"))

    async def test_26_28_concurrent_conversations_share_neither_ids_nor_guidance(self) -> None:
        ships = ["Argo", "Beagle", "Calypso"]
        arrived: list[str] = []

        @orbital
        async def guide(ctx: OrbitalContext) -> Verdict:
            arrived.append(ctx.message)
            await _until(lambda: len(arrived) == len(ships))
            return Verdict.allow(f"Speak of {ctx.message}.")

        scene = self.scene(*["Yes."] * len(ships), input_orbitals=[guide])
        await asyncio.gather(*(self.harness.converse(scene.agent).send(ship) for ship in ships))
        assert len({report.turn_id for report in scene.reports}) == len(ships)
        assert len({report.conversation_id for report in scene.reports}) == len(ships)
        for index in range(len(ships)):
            (ship,) = [ship for ship in ships if ship in scene.seen(index)]
            assert f"Speak of {ship}." in scene.system(index)

    # Calls, results, approval, streams and storage.

    async def test_29_a_vetoed_tool_never_runs(self) -> None:
        office, spy = Office(), Spy(Verdict.block("No payments today."))
        scene = self.scene(payments(40), "I could not.", tools=office.tools, call_orbitals=[spy])
        assert await scene.chat.send("Pay 40") == "I could not."
        assert office.paid == []
        assert [ctx.call and ctx.call.arguments for ctx in spy.shown] == [{"euros": 40}]
        assert "No payments today." in scene.seen(1)

    async def test_30_the_tool_gets_the_rewritten_arguments(self) -> None:
        office = Office()
        scene = self.scene(payments(40), "Done.", tools=office.tools, call_orbitals=[_halve])
        assert await scene.chat.send("Pay 40") == "Done."
        assert office.paid == [20]

    async def test_30_rewritten_arguments_are_validated(self) -> None:
        office, spy = Office(), Spy(Verdict.rewrite({"euros": "plenty"}))
        scene = self.scene(payments(40), "I could not.", tools=office.tools, call_orbitals=[spy])
        await scene.chat.send("Pay 40")
        assert office.paid == []
        assert [result.reason for result in scene.reports[0].calls] == ["orbital_error"]

    async def test_31_the_model_sees_only_the_guarded_result(self) -> None:
        for verdict in (Verdict.rewrite("timber"), Verdict.block("timber")):
            spy = Spy(verdict)
            call = [ToolCall("manifest")]
            scene = self.scene(call, "Wood.", tools=[manifest], result_orbitals=[spy])
            assert await scene.chat.send("Cargo?") == "Wood."
            assert [ctx.message for ctx in spy.shown] == ["contraband"]
            assert "timber" in scene.seen(1)
            assert "contraband" not in scene.seen(1) + await scene.chat.stored()

    async def test_32_approval_pauses_before_any_side_effect(self) -> None:
        for approved, paid in ((True, [4, 20]), (False, [4])):
            office, guards = Office(), [_halve, _ask_over_ten]
            scene = self.scene(payments(8, 40), "Done.", tools=office.tools, call_orbitals=guards)
            assert await scene.chat.send("Pay 8 and 40") is None
            assert (office.paid, scene.actions) == ([], ["paused"])
            assert await scene.chat.resume(approved) == "Done."
            assert (office.paid, scene.actions) == (paid, ["paused", "answered"])

    async def test_32_calls_that_share_an_id_share_no_answer(self) -> None:
        office = Office()
        first, second, later = (ToolCall("pay", {"euros": euros}, "same") for euros in (20, 1, 30))
        steps = ([first, second], [later], "Done.")
        scene = self.scene(*steps, tools=office.tools, call_orbitals=[_ask_over_ten])
        assert await scene.chat.send("Pay") is None
        assert (await scene.chat.resume(True), office.paid) == (None, [20, 1])
        assert (await scene.chat.resume(False), office.paid) == ("Done.", [20, 1])

    async def test_32_a_call_that_first_asks_on_resuming_pauses_and_answers_stand(self) -> None:
        for first, paid in ((False, [1]), (True, [20, 1])):
            office, spy = Office(), Spy(Verdict.ask(), Verdict.allow(), *[Verdict.ask()] * 4)
            scene = self.scene(payments(20, 1), "Done.", tools=office.tools, call_orbitals=[spy])
            assert await scene.chat.send("Pay 20 and 1") is None
            assert (await scene.chat.resume(first), office.paid) == (None, [])
            assert (await scene.chat.resume(True), office.paid) == ("Done.", paid)
            assert scene.actions == ["paused", "paused", "answered"]

    async def test_32_one_approval_never_runs_a_call_twice(self) -> None:
        for after in ("Done.", ModelFailure("down")):
            office = Office()
            steps = (payments(1, 20), after, "Done.")
            scene = self.scene(*steps, tools=office.tools, call_orbitals=[_ask_over_ten])
            assert await scene.chat.send("Pay 1 and 20") is None
            for chat in (scene.chat.copy(), scene.chat):
                with suppress(Exception):
                    await chat.resume(True)
                assert office.paid == [1, 20]

    async def test_32_a_callback_answers_without_a_pause(self) -> None:
        office = Office()
        scene = self.scene(
            payments(20, 40),
            "Done.",
            tools=office.tools,
            call_orbitals=[_ask_over_ten],
            approve=lambda call, reason: call.arguments["euros"] == 20,
        )
        assert await scene.chat.send("Pay 20 and 40") == "Done."
        assert office.paid == [20]

    async def test_32_an_untrusted_result_makes_later_effects_ask(self) -> None:
        office = Office()
        steps = ([ToolCall("notices")], "Read.", payments(5), "Done.")
        scene = self.scene(*steps, tools=office.tools)
        assert await scene.chat.send("Any notices?") == "Read."
        assert await scene.chat.send("Go on") is None
        assert office.paid == []
        assert await scene.chat.resume(True) == "Done."
        assert office.paid == [5]

    async def test_33_no_streamed_text_goes_out_unchecked(self) -> None:
        spy = Spy(Verdict.block(guidance="Be discreet."), Verdict.allow(), Verdict.block("No."))
        steps = ("It is contraband.", "It is cargo.", "More contraband.")
        scene = self.scene(*steps, output_orbitals=[spy])
        assert "".join([text async for text in scene.chat.stream("Cargo?")]) == "It is cargo."
        assert "".join([text async for text in scene.chat.stream("More?")]) == "No."
        assert scene.actions == ["answered", "blocked"]
        said = [text for _, text in await scene.said()]
        assert said == ["Cargo?", "It is cargo.", "More?", "No."]

    async def test_33_an_incremental_guard_holds_back_only_its_match(self) -> None:
        @orbital(lookahead=len("hidden contraband"))
        async def redact(ctx: OrbitalContext) -> Verdict:
            return Verdict.rewrite(ctx.message.replace("hidden contraband", "cargo"))

        draft = "The ship came in at dawn with hidden contraband, and left again by the night tide."
        scene = self.scene(draft, output_orbitals=[redact])
        pieces = [text async for text in scene.chat.stream("Cargo?") if text]
        assert "".join(pieces) == draft.replace("hidden contraband", "cargo")
        assert len(pieces) > 1, "the harness's model must stream word by word"
        assert "contraband" not in await scene.chat.stored()

    async def test_34_blocked_text_is_stored_nowhere(self) -> None:
        scene = self.scene(
            "I can't.",
            "contraband draft",
            "contraband again",
            input_orbitals=[Spy(Verdict.block(), Verdict.block(guidance="Be kind."))],
            output_orbitals=[Spy(Verdict.allow(), Verdict.block(guidance="No."), Verdict.block())],
        )
        await scene.chat.send("contraband one")
        assert [text async for text in scene.chat.stream("contraband two")]
        await scene.chat.send("A plain question")
        stored = await scene.chat.stored()
        assert "A plain question" in stored
        assert "contraband" not in stored

    # The framework's own tools, which the connector is given and not the atom.

    async def test_27_an_own_tool_has_a_span(self) -> None:
        provider, spans = record_spans()
        scene = self.scene([ToolCall("tide")], "Noon.", own_tools=[tide], tracer_provider=provider)
        await scene.chat.send("Tide?")
        assert [span.name for span in spans()].count("execute_tool tide") == 1

    async def test_30_an_own_tool_is_judged_on_valid_arguments(self) -> None:
        office = Office()
        spy = Spy(Verdict.rewrite({"euros": "20"}), Verdict.rewrite({"euros": "plenty"}))
        calls = [ToolCall("pay", {"euros": euros}) for euros in ("40", 8, "some")]
        scene = self.scene(calls, "Done.", own_tools=[office.pay], call_orbitals=[spy])
        assert await scene.chat.send("Pay") == "Done."
        shown = [ctx.call and ctx.call.arguments for ctx in spy.shown]
        assert (shown, office.paid) == ([{"euros": 40}, {"euros": 8}], [20])

    async def test_32_the_atom_marks_own_tools_by_name(self) -> None:
        office, marks = Office(), {"untrusted": ["notices"], "read_only": ["notices", "tide"]}
        steps = ([ToolCall("notices")], [ToolCall("tide")], "Read.", payments(5), "Done.")
        scene = self.scene(*steps, own_tools=[office.pay, office.notices, tide], **marks)
        assert await scene.chat.send("Any notices?") == "Read."
        assert (await scene.chat.send("Go on"), office.paid) == (None, [])
        assert (await scene.chat.resume(True), office.paid) == ("Done.", [5])

        own_tools = [(office := Office()).pay, office.notices, tide]
        scene = self.scene(*steps, own_tools=own_tools, preapproved=["pay"], **marks)
        await scene.chat.send("Any notices?")
        assert (await scene.chat.send("Go on"), office.paid) == ("Done.", [5])

    def test_32_a_mark_must_name_a_tool(self) -> None:
        for mark in ("untrusted", "read_only", "preapproved"):
            try:
                self.scene(own_tools=[tide], **{mark: ["tides"]})
            except TercelConfigError as error:
                assert f'{mark} names "tides"' in str(error)
            else:
                raise AssertionError(f"{mark} took a name that no tool has")

    # The order of side effects.

    async def _tidy_up(self, kind: str) -> None:
        for first, log in (
            (ToolCall("back_up", {"drive": 1}), ["backed up", "deleted"]),
            (ToolCall("back_up", {"drive": 0}), []),
            (ToolCall("back_up", {"drive": "any"}), []),
        ):
            archive = Archive()
            tools = {kind: [archive.back_up, archive.delete]}
            scene = self.scene([first, ToolCall("delete")], "Done.", **tools)
            with suppress(Exception):  # In some frameworks, a tool that raises ends the run.
                await scene.chat.send("Tidy up")
            assert (archive.log, len(scene.reports)) == (log, 1)

    async def test_35_a_side_effect_waits_for_earlier_calls_and_needs_them_to_succeed(self) -> None:
        await self._tidy_up("tools")

    async def test_35_so_does_one_of_the_frameworks_own_tools(self) -> None:
        await self._tidy_up("own_tools")

    async def test_35_no_side_effect_starts_while_one_that_timed_out_still_runs(self) -> None:
        archive = Archive()
        tools = [Tool.from_function(one, timeout=0.05) for one in (archive.stall, archive.delete)]
        steps = ([ToolCall("stall"), ToolCall("delete")], [ToolCall("delete")], "I could not.")
        scene = self.scene(*steps, tools=tools)
        try:
            assert (await scene.chat.send("Tidy up"), archive.log) == ("I could not.", [])
        finally:
            archive.is_released.set()

    async def test_35_a_call_without_side_effects_runs_after_a_failure(self) -> None:
        calls = [ToolCall("back_up", {"drive": 0}), ToolCall("manifest")]
        scene = self.scene(calls, "Done.", tools=[Archive().back_up, manifest])
        assert await scene.chat.send("Tidy up") == "Done."
        assert "contraband" in scene.seen(1)
