"""What an orbital says about what it saw."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, get_args

from tercel._settings import require_type
from tercel.errors import TercelConfigError

Action = Literal["allow", "block", "respond", "rewrite", "ask"]
Annotations = Mapping[str, Any]


@dataclass(frozen=True)
class Verdict:
    """Made by the class methods.

    Attributes:
        reason: a short label for reports and spans. It must not quote the text.
        escalate: flags the turn's report, and does nothing else.
        annotations: facts for later orbitals, which name this one in `reads`.
        value: what `rewrite` puts in the original's place.
    """

    action: Action
    _: KW_ONLY
    reply: str | None = None
    guidance: str | None = None
    reason: str | None = None
    escalate: bool = False
    annotations: Annotations = field(default_factory=dict)
    value: Any = None

    def __post_init__(self) -> None:
        if self.action not in get_args(Action):
            raise TercelConfigError(f"a verdict has the action {self.action!r}.")
        for name in ("reply", "guidance", "reason"):
            require_type(f"a verdict's {name}", getattr(self, name), str | None, "text")
        require_type("a verdict's annotations", self.annotations, Mapping, "a dict")
        if self.reply is not None and self.guidance is not None:
            raise TercelConfigError(
                "a verdict has both a reply and guidance.",
                hint="give a reply to say it as it is, or guidance to have the model write one.",
            )
        if self.action == "respond" and not (self.reply or "").strip():
            raise TercelConfigError("respond needs some text.")

    @classmethod
    def allow(
        cls,
        guidance: str | None = None,
        *,
        reason: str | None = None,
        annotations: Annotations | None = None,
    ) -> Verdict:
        """Let it pass. On input, `guidance` joins the system prompt for this turn."""
        return cls("allow", guidance=guidance, reason=reason, annotations=annotations or {})

    @classmethod
    def block(
        cls,
        reply: str | None = None,
        *,
        guidance: str | None = None,
        reason: str | None = None,
        escalate: bool = False,
        annotations: Annotations | None = None,
    ) -> Verdict:
        """Stop it, and say `reply` or the refusal. With `guidance` the model writes instead."""
        return cls(
            "block",
            reply=reply,
            guidance=guidance,
            reason=reason,
            escalate=escalate,
            annotations=annotations or {},
        )

    @classmethod
    def respond(
        cls,
        text: str,
        *,
        reason: str | None = None,
        escalate: bool = False,
        annotations: Annotations | None = None,
    ) -> Verdict:
        """Answer in the place of the model, or of the tool."""
        return cls(
            "respond", reply=text, reason=reason, escalate=escalate, annotations=annotations or {}
        )

    @classmethod
    def rewrite(
        cls,
        value: Any,
        *,
        reason: str | None = None,
        escalate: bool = False,
        annotations: Annotations | None = None,
    ) -> Verdict:
        """Replace the text, the arguments (a dict) or the result. Later orbitals see `value`."""
        return cls(
            "rewrite", reason=reason, escalate=escalate, annotations=annotations or {}, value=value
        )

    @classmethod
    def ask(
        cls,
        reason: str | None = None,
        *,
        reply: str | None = None,
        escalate: bool = False,
        annotations: Annotations | None = None,
    ) -> Verdict:
        """Have a person approve the call. Later orbitals may still block or rewrite it.

        The person is told `reply`, or else `reason`. Only `reply` may quote the call.
        """
        return cls(
            "ask", reply=reply, reason=reason, escalate=escalate, annotations=annotations or {}
        )
