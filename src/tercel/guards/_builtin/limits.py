"""Limits on the length of a message, of a conversation, and on the number of calls."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Unpack, get_args

from tercel._settings import require_count, require_type
from tercel.errors import TercelConfigError
from tercel.guards._builtin._options import (
    CallAction,
    covers,
    optional_text,
    require_choice,
    require_text,
    stop_call,
    tool_names,
)
from tercel.guards._orbital import Orbital, OrbitalContext, OrbitalOptions, Verdict, instant
from tercel.messages import Message, ToolCall


class MessageLengthOrbital(Orbital):
    """Blocks a long message with `reply`, and has a long draft written again under `guidance`.

    Words are what white space separates. The default guidance states the limits.
    """

    sides = frozenset({"input", "output"})
    calls_model = False

    def __init__(
        self,
        *,
        max_words: int | None = None,
        max_chars: int | None = None,
        reply: str = "That message is too long. Please send a shorter one.",
        guidance: str | None = None,
        **options: Unpack[OrbitalOptions],
    ) -> None:
        super().__init__(**options)
        if max_words is None and max_chars is None:
            raise TercelConfigError("a message's length needs max_words, max_chars or both.")
        self.max_words = None if max_words is None else require_count("max_words", max_words)
        self.max_chars = None if max_chars is None else require_count("max_chars", max_chars)
        self.reply = require_text("reply", reply)
        limits = {"words": max_words, "characters": max_chars}
        most = " and ".join(f"{limit} {unit}" for unit, limit in limits.items() if limit)
        self.guidance = optional_text("guidance", guidance) or f"Answer in at most {most}."

    @instant()
    async def check(self, ctx: OrbitalContext) -> Verdict:
        words, chars = len(ctx.message.split()), len(ctx.message)
        notes = {"words": words, "chars": chars}
        if words <= (self.max_words or words) and chars <= (self.max_chars or chars):
            return Verdict.allow(annotations=notes)
        if ctx.side == "input":
            return Verdict.block(self.reply, reason="message_too_long", annotations=notes)
        return Verdict.block(guidance=self.guidance, reason="reply_too_long", annotations=notes)

    def config(self) -> dict[str, Any]:
        names = ("max_words", "max_chars", "reply", "guidance")
        return super().config() | {name: getattr(self, name) for name in names}


class TurnLimitOrbital(Orbital):
    """Answers with `reply` past `max_turns` messages from the user. It needs the whole history.

    In the last `warn_before` turns, the model is given `warning` as guidance.
    """

    sides = frozenset({"input"})
    calls_model = False

    def __init__(
        self,
        *,
        max_turns: int,
        reply: str = "This conversation has reached its limit. Please start a new one.",
        warn_before: int | None = None,
        warning: str = "The conversation is nearly at its limit. Help the user to finish.",
        **options: Unpack[OrbitalOptions],
    ) -> None:
        super().__init__(**options)
        self.max_turns = require_count("max_turns", max_turns)
        self.warn_before = 0 if warn_before is None else require_count("warn_before", warn_before)
        self.reply = require_text("reply", reply)
        self.warning = require_text("warning", warning)

    @instant()
    async def check(self, ctx: OrbitalContext) -> Verdict:
        turn = 1 + sum(message.role == "user" for message in ctx.history)
        notes = {"turn": turn, "max_turns": self.max_turns}
        if turn > self.max_turns:
            return Verdict.respond(self.reply, reason="turn_limit", annotations=notes)
        if turn > self.max_turns - self.warn_before:
            return Verdict.allow(self.warning, reason="turn_limit_warning", annotations=notes)
        return Verdict.allow(annotations=notes)

    def _counts_history(self) -> bool:
        return True

    def config(self) -> dict[str, Any]:
        names = ("max_turns", "reply", "warn_before", "warning")
        return super().config() | {name: getattr(self, name) for name in names}


class CallBudgetOrbital(Orbital):
    """Stops calls to `tools` past `per_turn` in one turn, or past `per_conversation` in all.

    `per_conversation` needs the whole history, and counts the blocked calls in it too: a history
    does not tell them from calls that failed.

    Args:
        per_tool: gives each tool a budget of its own, where they would share one.
    """

    sides = frozenset({"call"})
    calls_model = False

    def __init__(
        self,
        *,
        per_turn: int | None = None,
        per_conversation: int | None = None,
        tools: Iterable[str] | None = None,
        per_tool: bool = False,
        action: CallAction = "block",
        reply: str = "The limit on calls has been reached.",
        **options: Unpack[OrbitalOptions],
    ) -> None:
        super().__init__(**options)
        if per_turn is None and per_conversation is None:
            raise TercelConfigError("a budget needs per_turn, per_conversation or both.")
        for name, limit in (("per_turn", per_turn), ("per_conversation", per_conversation)):
            if limit is not None:
                require_count(name, limit)
        require_type("per_tool", per_tool, bool, "True or False")
        require_choice("action", action, get_args(CallAction))
        self.per_turn = per_turn
        self.per_conversation = per_conversation
        self.tools = tool_names(tools)
        self.per_tool = per_tool
        self.action = action
        self.reply = require_text("reply", reply)

    def covers(self, tool: str) -> bool:
        return covers(self.tools, tool)

    @instant()
    async def check(self, ctx: OrbitalContext) -> Verdict:
        assert ctx.call is not None
        if not self.covers(ctx.call.name):
            return Verdict.allow()
        own = ctx.call.name

        def ids(calls: Iterable[ToolCall]) -> Counter[str]:
            return Counter(
                call.id
                for call in calls
                if (call.name == own if self.per_tool else self.covers(call.name))
            )

        # The history may already hold some of this turn's calls, which their ids show. Only
        # within the turn, though: some models start their ids again with each reply.
        roles = enumerate(message.role for message in ctx.history)
        start = max((index for index, role in roles if role == "user"), default=0)
        before, so_far = ids(_answered(ctx.history[:start])), ids(_answered(ctx.history[start:]))
        this_turn = ids(ctx.earlier_calls)
        turn = this_turn.total() + 1
        conversation = before.total() + (so_far | this_turn).total() + 1
        notes = {"turn_calls": turn, "conversation_calls": conversation}
        if turn > (self.per_turn or turn):
            return stop_call(self.action, self.reply, "turn_budget", notes)
        if conversation > (self.per_conversation or conversation):
            return stop_call(self.action, self.reply, "conversation_budget", notes)
        return Verdict.allow(annotations=notes)

    def _counts_history(self) -> bool:
        return self.per_conversation is not None or super()._counts_history()

    def _tool_patterns(self) -> Iterable[str]:
        return self.tools or ()

    def config(self) -> dict[str, Any]:
        names = ("per_turn", "per_conversation", "tools", "per_tool", "action", "reply")
        return super().config() | {name: getattr(self, name) for name in names}


def _answered(messages: Sequence[Message]) -> Iterator[ToolCall]:
    """The calls that have a result. Some frameworks list a call before it is checked."""
    waiting: dict[str | None, list[ToolCall]] = {}
    for message in messages:
        for call in message.calls:
            waiting.setdefault(call.id, []).append(call)
        if message.role == "tool" and (calls := waiting.get(message.call_id)):
            yield calls.pop()
