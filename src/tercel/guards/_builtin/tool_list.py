"""Which tools may be called."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Unpack, get_args

from tercel._settings import require_names, require_type
from tercel.errors import TercelConfigError
from tercel.guards._builtin._options import (
    CallAction,
    covers,
    optional_text,
    require_choice,
    require_some,
    stop_call,
)
from tercel.guards._orbital import Orbital, OrbitalContext, OrbitalOptions, Verdict, instant


class ToolListOrbital(Orbital):
    """Stops a call to a tool that is in `deny`, or that is not in `allow`. Names may be globs.

    Args:
        side_effects_only: lets every tool pass that declares `side_effects=False`.
        reply: what a block tells the model, or a question the person.
    """

    sides = frozenset({"call"})
    calls_model = False

    def __init__(
        self,
        *,
        allow: Iterable[str] | None = None,
        deny: Iterable[str] | None = None,
        action: CallAction = "block",
        side_effects_only: bool = False,
        reply: str | None = None,
        **options: Unpack[OrbitalOptions],
    ) -> None:
        super().__init__(**options)
        if allow is None and deny is None:
            raise TercelConfigError("a list of tools needs allow=, deny= or both.")
        require_choice("action", action, get_args(CallAction))
        require_type("side_effects_only", side_effects_only, bool, "True or False")
        self.allow = None if allow is None else require_names("allow", allow)
        self.deny = () if deny is None else require_names("deny", deny)
        self.action = action
        self.side_effects_only = side_effects_only
        why = "it has side effects" if side_effects_only else "this tool needs approval"
        usual = why if action == "ask" else "This tool may not be used."
        self.reply = optional_text("reply", reply) or usual

    @instant()
    async def check(self, ctx: OrbitalContext) -> Verdict:
        assert ctx.call is not None
        is_exempt = self.side_effects_only and ctx.tool and not ctx.tool.side_effects
        name = ctx.call.name
        if is_exempt or (covers(self.allow, name) and not covers(self.deny, name)):
            return Verdict.allow()
        reason = "tool_needs_approval" if self.action == "ask" else "tool_not_allowed"
        return stop_call(self.action, self.reply, reason)

    def _tool_patterns(self) -> Iterable[str]:
        return self.deny

    def config(self) -> dict[str, Any]:
        names = ("allow", "deny", "action", "side_effects_only", "reply")
        return super().config() | {name: getattr(self, name) for name in names}


def allow_only(
    *names: str, reply: str | None = None, **options: Unpack[OrbitalOptions]
) -> ToolListOrbital:
    """Block a call to any tool but these."""
    return ToolListOrbital(allow=names, reply=reply, **_named("allow_only", names, options))


def deny(
    *names: str, reply: str | None = None, **options: Unpack[OrbitalOptions]
) -> ToolListOrbital:
    """Block a call to any of these tools."""
    return ToolListOrbital(
        deny=require_some("deny", names), reply=reply, **_named("deny", names, options)
    )


def ask(
    *names: str, reply: str | None = None, **options: Unpack[OrbitalOptions]
) -> ToolListOrbital:
    """Have a person approve each call to these tools; with no names, to any with side effects."""
    return ToolListOrbital(
        deny=names or ["*"],
        action="ask",
        side_effects_only=not names,
        reply=reply,
        **_named("ask", names, options),
    )


def _named(verb: str, names: tuple[str, ...], options: OrbitalOptions) -> OrbitalOptions:
    """The name tells two lists apart, so both can stand in one chain."""
    if not all(isinstance(name, str) for name in names):
        raise TercelConfigError(
            f"{verb} takes the names of tools, not {names!r}.",
            hint=f'write {verb}("delete_file", "send_*").',
        )
    return {"name": f"{verb}({', '.join(names)})", **options}
