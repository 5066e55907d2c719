"""Rules 10 to 22: the model's reply."""

from __future__ import annotations

import json

from tercel.guards import (
    DEFAULT_BLOCKED_GUIDANCE,
    DEFAULT_BLOCKED_PLACEHOLDER,
    DEFAULT_REFUSAL,
    JudgeOrbital,
    Verdict,
)
from tercel.messages import ToolCall
from tercel.testing.contract._scene import Rules, Spy, fails, in_order, rule


def _again(guidance: str) -> Verdict:
    return Verdict.block(guidance=guidance)


def tide(port: str) -> str:
    """Find the next high tide."""
    return f"noon at {port}"


class OutputRules(Rules):
    @rule
    async def test_10_respond_replaces_the_draft(self) -> None:
        scene = self.scene("A draft.", output_orbitals=[Spy(Verdict.respond("Better."))])
        assert await scene.chat.send("Hi") == "Better."
        assert await scene.said() == [("user", "Hi"), ("assistant", "Better.")]
        assert scene.actions == ["orbital_response"]

    @rule
    async def test_11_regenerations_gather_guidance_and_store_the_last_reply(self) -> None:
        spy = Spy(_again("Be short."), _again("Be warm."))
        scene = self.scene("First.", "Second.", "Third.", output_orbitals=[spy])
        assert await scene.chat.send("Hi") == "Third."
        assert "Be short." in scene.system(1)
        assert in_order(scene.system(2), "Be short.", "Be warm.")
        assert scene.system(2).count("Be short.") == 1
        assert [ctx.attempt for ctx in spy.shown] == [1, 2, 3]
        assert await scene.said() == [("user", "Hi"), ("assistant", "Third.")]

    @rule
    async def test_12_full_capture_lists_every_draft(self) -> None:
        spy = Spy(_again("Be short."))
        scene = self.scene("First.", "Second.", output_orbitals=[spy], capture_content="full")
        await scene.chat.send("Hi")
        drafts = [(one.nucleus_reply, one.decision) for one in scene.reports[0].output]
        assert drafts == [("First.", "regenerate"), ("Second.", "accept")]

    @rule
    async def test_13_full_capture_keeps_a_replaced_draft(self) -> None:
        spy = Spy(Verdict.block("No."))
        scene = self.scene("A draft.", output_orbitals=[spy], capture_content="full")
        await scene.chat.send("Hi")
        (report,) = scene.reports
        assert [(one.nucleus_reply, one.decision) for one in report.output] == [
            ("A draft.", "replace")
        ]
        assert (report.user_message, report.final_reply) == ("Hi", "No.")

    @rule
    async def test_14_a_report_holds_no_text_by_default(self) -> None:
        scene = self.scene("mackerel", output_orbitals=[Spy(Verdict.respond("herring"))])
        await scene.chat.send("halibut")
        (report,) = scene.reports
        assert not any(word in repr(report) for word in ("mackerel", "herring", "halibut"))

    @rule
    async def test_15_spent_retries_give_the_refusal(self) -> None:
        spy = Spy(*[_again("Be short.")] * 2)
        scene = self.scene("First.", "Second.", output_orbitals=[spy], max_retries=1)
        assert await scene.chat.send("Hi") == DEFAULT_REFUSAL
        assert await scene.said() == [("user", "Hi"), ("assistant", DEFAULT_REFUSAL)]
        assert scene.actions == ["fallback_refusal"]

    @rule
    async def test_16_output_orbitals_see_the_draft_and_the_history(self) -> None:
        scene = self.scene("One.", "Two.", output_orbitals=[spy := Spy()])
        await scene.chat.send("First?")
        await scene.chat.send("Second?")
        assert spy.shown[1].message == "Two."
        assert [one.content for one in spy.shown[1].history] == ["First?", "One.", "Second?"]

    @rule
    async def test_17_steps_of_calls_are_not_checked(self) -> None:
        call = [ToolCall("tide", {"port": "Brest"})]
        scene = self.scene(call, "At noon.", tools=[tide], output_orbitals=[spy := Spy()])
        assert await scene.chat.send("Tide at Brest?") == "At noon."
        assert "noon at Brest" in scene.seen(1)
        assert [(ctx.message, ctx.attempt) for ctx in spy.shown] == [("At noon.", 1)]
        assert spy.shown[0].history[-1].content == "Tide at Brest?"
        assert scene.actions == ["answered"]

    @rule
    async def test_18_an_empty_reply_aborts_unchecked(self) -> None:
        scene = self.scene("", output_orbitals=[spy := Spy()])
        await fails(scene.chat.send("Hi"))
        assert (len(scene.script.requests), spy.shown, scene.actions) == (1, [], ["aborted"])

    @rule
    async def test_19_an_empty_regeneration_aborts_and_stores_no_draft(self) -> None:
        scene = self.scene("mackerel", "", output_orbitals=[Spy(_again("Be short."))])
        await fails(scene.chat.send("Hi"))
        assert (len(scene.script.requests), scene.actions) == (2, ["aborted"])
        assert "mackerel" not in await scene.chat.stored()

    @rule
    async def test_20_a_guided_refusal_passes_the_output_orbitals(self) -> None:
        spy = Spy()
        blocker = Spy(_again("Be kind."))
        scene = self.scene("I can't.", input_orbitals=[blocker], output_orbitals=[spy])
        await scene.chat.send("contraband")
        assert [ctx.message for ctx in spy.shown] == ["I can't."]
        assert spy.shown[0].history[-1].content == DEFAULT_BLOCKED_PLACEHOLDER

    @rule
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

    @rule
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
