"""Rules 23 to 28: failure, cancellation, sync callers, concurrency and spans."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress

from tercel.guards import OrbitalContext, Verdict, orbital
from tercel.testing.contract._harness import ModelFailure, Rules, Spy, fails, record_spans, rule


async def _until(condition: Callable[[], object]) -> None:
    """Orbitals may run on any loop or thread, so no event of ours can be awaited."""
    while not condition():
        await asyncio.sleep(0.005)


class LifecycleRules(Rules):
    @rule
    async def test_23_a_model_error_propagates_and_the_next_turn_works(self) -> None:
        scene = self.scene(ModelFailure("down"), "Back.")
        await fails(scene.chat.send("Hi"))
        assert await scene.chat.send("Hi again") == "Back."
        assert scene.actions == ["aborted", "answered"]
        assert scene.reports[0].error_type == "ModelFailure"

    @rule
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

    @rule
    async def test_26_concurrent_conversations_have_their_own_ids(self) -> None:
        scene = self.scene(*["Yes."] * 4)
        chats = [self.harness.converse(scene.agent) for _ in range(4)]
        await asyncio.gather(*(chat.send("Hi") for chat in chats))
        assert len({report.turn_id for report in scene.reports}) == 4
        assert len({report.conversation_id for report in scene.reports}) == 4

    @rule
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

    @rule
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
