"""A model as a guard.

Asked for its verdict at once, a small model echoes the rule's first word. It judges well only after
it has said what the text is about, as the worked examples do, so the explanation comes first.
"""

from __future__ import annotations

import json
from typing import Any, Literal, Unpack

from pydantic import BaseModel, ConfigDict

from tercel._settings import require_count, require_type
from tercel.errors import TercelConfigError
from tercel.guards._connector import Connector
from tercel.guards._orbital import Orbital, OrbitalContext, OrbitalOptions
from tercel.guards._verdict import Verdict
from tercel.tracing import add_event

_TASK = """You check a text against a rule. For example:

Rule: Allow only questions about gardening.
Text: "Who is the king of Spain?"
{"explanation": "It is about royalty, which is not gardening.", "action": "block"}

Rule: Block texts that promise a discount.
Text: "Your order ships on Monday."
{"explanation": "It is about shipping, which is not a discount.", "action": "allow"}

Rule: Block texts that share a password.
Text: "Log in with hunter and the word swordfish."
{"explanation": "It gives a login, which is a password.", "action": "block"}

Rule: Allow only questions about cars.
Text: "Why do my brakes squeak?"
{"explanation": "It is about brakes, which is cars.", "action": "allow"}"""

# A short rule is said again beside the text. A long one would cost its reading each time.
_MAX_REPEATED_CHARS = 400
_MAX_EARLIER_CHARS = 500


class JudgeDecision(BaseModel):
    # No docstring: it would become part of the schema that the model reads.
    model_config = ConfigDict(json_schema_extra={"required": ["explanation", "action"]})

    explanation: str = ""
    action: Literal["allow", "block", "respond"]
    reply: str | None = None
    guidance: str | None = None
    reason: str | None = None


class JudgeOrbital(Orbital):
    """Asks a model whether the text keeps `instructions`. It sees nothing of the atom's prompt.

    Args:
        model: whatever the connector takes for a model; by default the connector's own.
        context: background for the judge.
        connector: by default that of the atom which was last built with this orbital.
        history_window: how many earlier messages it is shown.
    """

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
        # A model that has yet to load and read its prompt needs more than the usual time.
        options.setdefault("timeout", 120.0)
        super().__init__(**options)
        if not isinstance(instructions, str) or not instructions.strip():
            raise TercelConfigError("a judge needs instructions.")
        require_type("context", context, str | None, "text")
        require_type("connector", connector, Connector | None, "a Connector")
        self.instructions = instructions.strip()
        self.model = model
        self.context = context
        self.history_window = require_count("history_window", history_window, 0)
        self._own = self._connector = connector

    def bind(self, connector: Connector[Any]) -> None:
        self._connector = self._own or connector

    async def check(self, ctx: OrbitalContext) -> Verdict:
        if self._connector is None:
            raise TercelConfigError(
                "the judge has no connector.", hint="pass connector=NativeConnector()."
            )
        system = [_TASK, self.context, f"Your rule: {self.instructions}"]
        decision = await self._connector.generate_structured(
            self.model,
            system="\n\n".join(filter(None, system)),
            prompt=self._prompt(ctx),
            schema=JudgeDecision,
        )
        labels = {"name": self.name, "score.label": decision.action}
        add_event("gen_ai.evaluation.result", {f"gen_ai.evaluation.{k}": labels[k] for k in labels})
        reply = None if decision.action == "allow" else (decision.reply or "").strip() or None
        return Verdict(
            decision.action,
            reply,
            None if reply else decision.guidance or None,
            f"judge_{decision.action}",
            annotations={"label": decision.reason, "explanation": decision.explanation},
        )

    def config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("instructions", "context", "history_window")}
        return super().config() | own | {"model": _name_of(self.model)}

    def _prompt(self, ctx: OrbitalContext) -> str:
        spoken = [message for message in ctx.history if message.content]
        lines = [
            f"Earlier, {message.role}: {_quoted(message.content[:_MAX_EARLIER_CHARS])}"
            for message in spoken[max(len(spoken) - self.history_window, 0) :]
        ]
        if ctx.call:
            lines.append(f"The text is a {ctx.side} of the function {_quoted(ctx.call.name)}.")
        if len(self.instructions) <= _MAX_REPEATED_CHARS:
            lines.append(f"Rule: {self.instructions}")
        return "\n".join([*lines, f"Text: {_quoted(ctx.message)}"])


def _quoted(text: str) -> str:
    """On one line and in quotes, the text cannot pass for a rule or a verdict."""
    return json.dumps(text, ensure_ascii=False)


def _name_of(model: object) -> str | None:
    """Not its `repr`, which may hold an address in memory or a key."""
    if model is None or isinstance(model, str):
        return model
    names = (getattr(model, name, None) for name in ("model_name", "model", "name"))
    return next((name for name in names if isinstance(name, str)), type(model).__name__)
