"""A model as a guard."""

from __future__ import annotations

import json
from typing import Any, Literal, Unpack

from pydantic import BaseModel

from tercel.errors import TercelConfigError
from tercel.guards._connector import Connector
from tercel.guards._orbital import Orbital, OrbitalContext, OrbitalOptions
from tercel.guards._verdict import Verdict
from tercel.tracing import add_event


class JudgeDecision(BaseModel):
    action: Literal["allow", "block", "respond"]
    reply: str | None = None
    guidance: str | None = None
    reason: str | None = None
    explanation: str | None = None


class JudgeOrbital(Orbital):
    """Asks `model`, or the connector's own, whether the text keeps `instructions`."""

    calls_model = True

    def __init__(
        self,
        *,
        instructions: str,
        model: Any = None,
        context: str | None = None,
        connector: Connector[Any] | None = None,
        history_window: int = 6,
        **options: Unpack[OrbitalOptions],
    ) -> None:
        super().__init__(**options)
        self.instructions = instructions
        self.model = model
        self.context = context
        self.history_window = history_window
        self._own = self._connector = connector

    def bind(self, connector: Connector[Any]) -> None:
        self._connector = self._own or connector

    async def check(self, ctx: OrbitalContext) -> Verdict:
        if self._connector is None:
            raise TercelConfigError("the judge has no connector.")
        recent = ctx.history[max(len(ctx.history) - self.history_window, 0) :]
        lines = [f"{one.role}: {json.dumps(one.content, ensure_ascii=False)}" for one in recent]
        decision = await self._connector.generate_structured(
            self.model,
            system="\n\n".join(filter(None, [self.instructions, self.context])),
            prompt="\n".join(
                [*lines, f"Judge this: {json.dumps(ctx.message, ensure_ascii=False)}"]
            ),
            schema=JudgeDecision,
        )
        add_event("gen_ai.evaluation.result", {"gen_ai.evaluation.score.label": decision.action})
        return Verdict(
            decision.action,
            decision.reply,
            None if decision.reply else decision.guidance,
            f"judge_{decision.action}",
            annotations={"label": decision.reason, "explanation": decision.explanation},
        )
