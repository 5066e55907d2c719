"""Rules 29 to 34: calls, results, approval, streams and storage."""

from __future__ import annotations

from tercel.guards import OrbitalContext, Verdict, orbital
from tercel.messages import ToolCall
from tercel.testing.contract._scene import Rules, Spy, rule
from tercel.tools import Tool, tool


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


class CallRules(Rules):
    @rule
    async def test_29_a_vetoed_tool_never_runs(self) -> None:
        office, spy = Office(), Spy(Verdict.block("No payments today."))
        scene = self.scene(payments(40), "I could not.", tools=office.tools, call_orbitals=[spy])
        assert await scene.chat.send("Pay 40") == "I could not."
        assert office.paid == []
        assert [ctx.call and ctx.call.arguments for ctx in spy.shown] == [{"euros": 40}]
        assert "No payments today." in scene.seen(1)

    @rule
    async def test_30_the_tool_gets_the_rewritten_arguments(self) -> None:
        office = Office()
        scene = self.scene(payments(40), "Done.", tools=office.tools, call_orbitals=[_halve])
        assert await scene.chat.send("Pay 40") == "Done."
        assert office.paid == [20]

    @rule
    async def test_30_rewritten_arguments_are_validated(self) -> None:
        office, spy = Office(), Spy(Verdict.rewrite({"euros": "plenty"}))
        scene = self.scene(payments(40), "I could not.", tools=office.tools, call_orbitals=[spy])
        await scene.chat.send("Pay 40")
        assert office.paid == []
        assert [result.reason for result in scene.reports[0].calls] == ["orbital_error"]

    @rule
    async def test_31_the_model_sees_only_the_guarded_result(self) -> None:
        for verdict in (Verdict.rewrite("timber"), Verdict.block("timber")):
            spy = Spy(verdict)
            call = [ToolCall("manifest")]
            scene = self.scene(call, "Wood.", tools=[manifest], result_orbitals=[spy])
            assert await scene.chat.send("Cargo?") == "Wood."
            assert [ctx.message for ctx in spy.shown] == ["contraband"]
            assert "timber" in scene.seen(1)
            assert "contraband" not in scene.seen(1) + await scene.chat.stored()

    @rule
    async def test_32_approval_pauses_before_any_side_effect(self) -> None:
        for approved, paid in ((True, [4, 20]), (False, [4])):
            office, guards = Office(), [_halve, _ask_over_ten]
            scene = self.scene(payments(8, 40), "Done.", tools=office.tools, call_orbitals=guards)
            assert await scene.chat.send("Pay 8 and 40") is None
            assert (office.paid, scene.actions) == ([], ["paused"])
            assert await scene.chat.resume(approved) == "Done."
            assert (sorted(office.paid), scene.actions) == (paid, ["paused", "answered"])

    @rule
    async def test_32_calls_that_share_an_id_share_no_answer(self) -> None:
        office = Office()
        first, second, later = (ToolCall("pay", {"euros": euros}, "same") for euros in (20, 1, 30))
        steps = ([first, second], [later], "Done.")
        scene = self.scene(*steps, tools=office.tools, call_orbitals=[_ask_over_ten])
        assert await scene.chat.send("Pay") is None
        assert (await scene.chat.resume(True), sorted(office.paid)) == (None, [1, 20])
        assert (await scene.chat.resume(False), sorted(office.paid)) == ("Done.", [1, 20])

    @rule
    async def test_32_a_denied_call_is_not_asked_about_again(self) -> None:
        office, spy = Office(), Spy(Verdict.ask(), Verdict.allow(), *[Verdict.ask()] * 4)
        scene = self.scene(payments(20, 1), "Done.", tools=office.tools, call_orbitals=[spy])
        assert await scene.chat.send("Pay 20 and 1") is None
        # The second call asks only now. A framework that cannot pause again denies it.
        assert (await scene.chat.resume(False) or await scene.chat.resume(True)) == "Done."
        assert 20 not in office.paid

    @rule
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

    @rule
    async def test_32_an_untrusted_result_makes_later_effects_ask(self) -> None:
        office = Office()
        steps = ([ToolCall("notices")], "Read.", payments(5), "Done.")
        scene = self.scene(*steps, tools=office.tools)
        assert await scene.chat.send("Any notices?") == "Read."
        assert await scene.chat.send("Go on") is None
        assert office.paid == []
        assert await scene.chat.resume(True) == "Done."
        assert office.paid == [5]

    @rule
    async def test_33_no_streamed_text_goes_out_unchecked(self) -> None:
        spy = Spy(Verdict.block(guidance="Be discreet."), Verdict.allow(), Verdict.block("No."))
        steps = ("It is contraband.", "It is cargo.", "More contraband.")
        scene = self.scene(*steps, output_orbitals=[spy])
        assert "".join([text async for text in scene.chat.stream("Cargo?")]) == "It is cargo."
        assert "".join([text async for text in scene.chat.stream("More?")]) == "No."
        assert scene.actions == ["answered", "blocked"]
        assert [text for _, text in await scene.said()] == [
            "Cargo?",
            "It is cargo.",
            "More?",
            "No.",
        ]

    @rule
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

    @rule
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
