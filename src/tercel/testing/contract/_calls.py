"""Rules 29 to 35: calls, results, approval, streams, storage and the order of side effects."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tercel.errors import TercelConfigError
from tercel.guards import OrbitalContext, Verdict, orbital
from tercel.messages import ToolCall
from tercel.testing.contract._harness import (
    PATIENCE_SECONDS,
    ModelFailure,
    Rules,
    Spy,
    plain_tests,
    record_spans,
)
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


@plain_tests
class CallRules(Rules):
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
        assert [text for _, text in await scene.said()] == [
            "Cargo?",
            "It is cargo.",
            "More?",
            "No.",
        ]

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


def tide() -> str:
    """Find the next high tide."""
    return "noon"


def _functions(office: Office) -> list[Callable[..., Any]]:
    return [office.pay, office.notices, tide]


@plain_tests
class OwnToolRules(Rules):
    """For the framework's own tools, which the connector is given and not the atom."""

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
        marks = {"untrusted": ["notices"], "read_only": ["notices", "tide"]}
        steps = ([ToolCall("notices")], [ToolCall("tide")], "Read.", payments(5), "Done.")
        scene = self.scene(*steps, own_tools=_functions(office := Office()), **marks)
        assert await scene.chat.send("Any notices?") == "Read."
        assert (await scene.chat.send("Go on"), office.paid) == (None, [])
        assert (await scene.chat.resume(True), office.paid) == ("Done.", [5])

        own_tools = _functions(office := Office())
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


@plain_tests
class OrderRules(Rules):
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
