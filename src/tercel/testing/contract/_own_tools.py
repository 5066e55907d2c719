"""Rules 27 to 32 for the framework's own tools, which the connector is given and not the atom."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tercel.errors import TercelConfigError
from tercel.guards import Verdict
from tercel.messages import ToolCall
from tercel.testing.contract._calls import Office, payments
from tercel.testing.contract._scene import Rules, Spy, record_spans, rule


def tide() -> str:
    """Find the next high tide."""
    return "noon"


def _functions(office: Office) -> list[Callable[..., Any]]:
    return [office.pay, office.notices, tide]


class OwnToolRules(Rules):
    @rule
    async def test_27_an_own_tool_has_a_span(self) -> None:
        provider, spans = record_spans()
        scene = self.scene([ToolCall("tide")], "Noon.", own_tools=[tide], tracer_provider=provider)
        await scene.chat.send("Tide?")
        assert [span.name for span in spans()].count("execute_tool tide") == 1

    @rule
    async def test_30_an_own_tool_is_judged_on_valid_arguments(self) -> None:
        office = Office()
        spy = Spy(Verdict.rewrite({"euros": "20"}), Verdict.rewrite({"euros": "plenty"}))
        calls = [ToolCall("pay", {"euros": euros}) for euros in ("40", 8, "some")]
        scene = self.scene(calls, "Done.", own_tools=[office.pay], call_orbitals=[spy])
        assert await scene.chat.send("Pay") == "Done."
        shown = [ctx.call and ctx.call.arguments for ctx in spy.shown]
        assert (shown, office.paid) == ([{"euros": 40}, {"euros": 8}], [20])

    @rule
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
