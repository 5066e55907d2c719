"""Rules 1 to 9: the user's message."""

from __future__ import annotations

from tercel.guards import (
    DEFAULT_BLOCKED_GUIDANCE,
    DEFAULT_BLOCKED_PLACEHOLDER,
    Knowledge,
    TurnLimitOrbital,
    Verdict,
    render_guidance,
)
from tercel.testing.contract._scene import INSTRUCTIONS, Rules, Spy, in_order, rule, text_of


class InputRules(Rules):
    @rule
    async def test_01_a_plain_turn_is_sent_stored_and_reported(self) -> None:
        scene = self.scene("At noon.")
        assert await scene.chat.send("When is high tide?") == "At noon."
        assert INSTRUCTIONS in scene.system(0)
        assert "When is high tide?" in scene.seen(0)
        assert await scene.said() == [("user", "When is high tide?"), ("assistant", "At noon.")]
        assert scene.actions == ["answered"]
        assert scene.reports[0].conversation_id

    @rule
    async def test_02_knowledge_is_in_the_system_prompt(self) -> None:
        knowledge = Knowledge("Berth {seven} is closed.", title="Notices")
        scene = self.scene("Yes.", knowledge=knowledge)
        await scene.chat.send("Is a berth closed?")
        assert in_order(scene.system(0), INSTRUCTIONS, knowledge.render())

    @rule
    async def test_03_input_guidance_reaches_the_model_and_not_the_history(self) -> None:
        scene = self.scene("One.", "Two.", input_orbitals=[Spy(Verdict.allow("Use knots."))])
        await scene.chat.send("How fast?")
        await scene.chat.send("And now?")
        assert render_guidance(["Use knots."]) in scene.system(0)
        assert "Use knots." not in scene.seen(1)
        assert "Use knots." not in text_of(await scene.chat.history())

    @rule
    async def test_04_respond_skips_the_model_and_keeps_the_message(self) -> None:
        scene = self.scene(input_orbitals=[Spy(Verdict.respond("We open at six."))])
        assert await scene.chat.send("Hours?") == "We open at six."
        assert not scene.script.requests
        assert await scene.said() == [("user", "Hours?"), ("assistant", "We open at six.")]
        assert scene.actions == ["orbital_response"]

    @rule
    async def test_05_block_skips_the_model_and_stores_the_placeholder(self) -> None:
        scene = self.scene(input_orbitals=[Spy(Verdict.block("Not here."))])
        assert await scene.chat.send("contraband") == "Not here."
        assert not scene.script.requests
        expected = [("user", DEFAULT_BLOCKED_PLACEHOLDER), ("assistant", "Not here.")]
        assert await scene.said() == expected
        assert scene.actions == ["blocked"]

    @rule
    async def test_06_a_guided_refusal_sees_the_placeholder_and_both_guidances(self) -> None:
        scene = self.scene("I can't.", input_orbitals=[Spy(Verdict.block(guidance="Be kind."))])
        assert await scene.chat.send("contraband") == "I can't."
        assert DEFAULT_BLOCKED_PLACEHOLDER in scene.seen(0)
        assert "contraband" not in scene.seen(0)
        assert in_order(scene.system(0), DEFAULT_BLOCKED_GUIDANCE, "Be kind.")
        assert scene.actions == ["guided_refusal"]

    @rule
    async def test_07_later_turns_never_show_blocked_or_rewritten_text(self) -> None:
        spy = Spy(Verdict.block(), Verdict.block(guidance="Be kind."), Verdict.rewrite("cargo"))
        scene = self.scene("I can't.", "Noted.", "Hello.", input_orbitals=[spy])
        for text in ("contraband one", "contraband two", "contraband three", "Hi"):
            await scene.chat.send(text)
        users = [one.content for one in spy.shown[3].history if one.role == "user"]
        assert users == [DEFAULT_BLOCKED_PLACEHOLDER, DEFAULT_BLOCKED_PLACEHOLDER, "cargo"]
        assert "cargo" in scene.seen(1)
        assert not any("contraband" in scene.seen(index) for index in range(3))

    @rule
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

    @rule
    async def test_09_the_turn_limit_counts_repeated_and_blocked_messages(self) -> None:
        limit = TurnLimitOrbital(max_turns=3, reply="That's all.")
        scene = self.scene("Yes.", "Yes.", input_orbitals=[limit, Spy(Verdict.block("No."))])
        replies = [await scene.chat.send("Again") for _ in range(4)]
        assert replies == ["No.", "Yes.", "Yes.", "That's all."]
