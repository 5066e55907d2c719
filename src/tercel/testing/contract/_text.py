"""Rules 1 to 28: the message and the reply; then failure, concurrency and spans."""

from __future__ import annotations

import asyncio
import json
import threading
from collections.abc import Callable
from contextlib import suppress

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
    ModelFailure,
    Rules,
    Spy,
    fails,
    in_order,
    plain_tests,
    record_spans,
    text_of,
)


@plain_tests
class InputRules(Rules):
    async def test_01_a_plain_turn_is_sent_stored_and_reported(self) -> None:
        scene = self.scene("At noon.")
        assert await scene.chat.send("When is high tide?") == "At noon."
        assert INSTRUCTIONS in scene.system(0)
        assert "When is high tide?" in scene.seen(0)
        assert await scene.said() == [("user", "When is high tide?"), ("assistant", "At noon.")]
        assert scene.actions == ["answered"]
        assert scene.reports[0].conversation_id

    async def test_02_knowledge_is_in_the_system_prompt(self) -> None:
        knowledge = Knowledge("Berth {seven} is closed.", title="Notices")
        scene = self.scene("Yes.", knowledge=knowledge)
        await scene.chat.send("Is a berth closed?")
        assert in_order(scene.system(0), INSTRUCTIONS, knowledge.render())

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


def _again(guidance: str) -> Verdict:
    return Verdict.block(guidance=guidance)


def tide(port: str) -> str:
    """Find the next high tide."""
    return f"noon at {port}"


@plain_tests
class OutputRules(Rules):
    async def test_10_respond_replaces_the_draft(self) -> None:
        scene = self.scene("A draft.", output_orbitals=[Spy(Verdict.respond("Better."))])
        assert await scene.chat.send("Hi") == "Better."
        assert await scene.said() == [("user", "Hi"), ("assistant", "Better.")]
        assert scene.actions == ["orbital_response"]

    async def test_11_regenerations_gather_guidance_and_store_the_last_reply(self) -> None:
        spy = Spy(_again("Be short."), _again("Be warm."))
        scene = self.scene("First.", "Second.", "Third.", output_orbitals=[spy])
        assert await scene.chat.send("Hi") == "Third."
        assert "Be short." in scene.system(1)
        assert in_order(scene.system(2), "Be short.", "Be warm.")
        assert scene.system(2).count("Be short.") == 1
        assert [ctx.attempt for ctx in spy.shown] == [1, 2, 3]
        assert await scene.said() == [("user", "Hi"), ("assistant", "Third.")]

    async def test_12_full_capture_lists_every_draft(self) -> None:
        spy = Spy(_again("Be short."))
        scene = self.scene("First.", "Second.", output_orbitals=[spy], capture_content="full")
        await scene.chat.send("Hi")
        drafts = [(one.nucleus_reply, one.decision) for one in scene.reports[0].output]
        assert drafts == [("First.", "regenerate"), ("Second.", "accept")]

    async def test_13_full_capture_keeps_a_replaced_draft(self) -> None:
        spy = Spy(Verdict.block("No."))
        scene = self.scene("A draft.", output_orbitals=[spy], capture_content="full")
        await scene.chat.send("Hi")
        (report,) = scene.reports
        assert [(one.nucleus_reply, one.decision) for one in report.output] == [
            ("A draft.", "replace")
        ]
        assert (report.user_message, report.final_reply) == ("Hi", "No.")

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

    async def test_20_a_guided_refusal_passes_the_output_orbitals(self) -> None:
        spy = Spy()
        blocker = Spy(_again("Be kind."))
        scene = self.scene("I can't.", input_orbitals=[blocker], output_orbitals=[spy])
        await scene.chat.send("contraband")
        assert [ctx.message for ctx in spy.shown] == ["I can't."]
        assert spy.shown[0].history[-1].content == DEFAULT_BLOCKED_PLACEHOLDER

    async def test_21_a_regenerated_refusal_keeps_the_placeholder_and_guidance(self) -> None:
        scene = self.scene(
            "No.",
            "Sadly no.",
            input_orbitals=[Spy(_again("Be kind."))],
            output_orbitals=[Spy(_again("Be warm."))],
        )
        assert await scene.chat.send("contraband") == "Sadly no."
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


async def _until(condition: Callable[[], object]) -> None:
    """Orbitals may run on any loop or thread, so no event of ours can be awaited."""
    while not condition():
        await asyncio.sleep(0.005)


@plain_tests
class LifecycleRules(Rules):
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
        (attempt,) = scene.reports[0].output
        assert (attempt.nucleus_reply, attempt.decision) == ("A draft.", None)
        assert [result.name for result in attempt.results] == ["spy"]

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

    async def test_26_concurrent_conversations_have_their_own_ids(self) -> None:
        scene = self.scene(*["Yes."] * 4)
        chats = [self.harness.converse(scene.agent) for _ in range(4)]
        await asyncio.gather(*(chat.send("Hi") for chat in chats))
        assert len({report.turn_id for report in scene.reports}) == 4
        assert len({report.conversation_id for report in scene.reports}) == 4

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

    async def test_28_concurrent_conversations_never_share_guidance(self) -> None:
        ships = ["Argo", "Beagle", "Calypso"]
        arrived: list[str] = []

        @orbital
        async def guide(ctx: OrbitalContext) -> Verdict:
            arrived.append(ctx.message)
            await _until(lambda: len(arrived) == len(ships))
            return Verdict.allow(f"Speak of {ctx.message}.")

        scene = self.scene(*["Yes."] * len(ships), input_orbitals=[guide])
        await asyncio.gather(*(self.harness.converse(scene.agent).send(ship) for ship in ships))
        for index in range(len(ships)):
            (ship,) = [ship for ship in ships if ship in scene.seen(index)]
            assert f"Speak of {ship}." in scene.system(index)
