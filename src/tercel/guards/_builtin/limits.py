"""Limits on the length of a message, of a conversation, and on the number of calls."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tercel.errors import TercelConfigError
from tercel.guards._builtin._base import BuiltIn, CallAction, Count, ToolOrbital
from tercel.guards._orbital import OrbitalContext, Verdict
from tercel.guards._settings import CountFromZero, Text
from tercel.messages import Message, ToolCall


@dataclass(kw_only=True, eq=False, repr=False)
class MessageLengthOrbital(BuiltIn):
    """Blocks a long message with `reply`, and has a long draft written again under `guidance`.

    Words are what white space separates. The default guidance states the limits.
    """

    sides = frozenset({"input", "output"})

    max_words: Count | None = None
    max_chars: Count | None = None
    reply: Text = "That message is too long. Please send a shorter one."
    guidance: Text | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        limits = {"words": self.max_words, "characters": self.max_chars}
        if not (most := [f"{limit} {unit}" for unit, limit in limits.items() if limit]):
            raise TercelConfigError("a message's length needs max_words, max_chars or both.")
        self.guidance = self.guidance or f"Answer in at most {' and '.join(most)}."

    def _judge(self, ctx: OrbitalContext) -> Verdict:
        words, chars = len(ctx.message.split()), len(ctx.message)
        notes = {"words": words, "chars": chars}
        if words <= (self.max_words or words) and chars <= (self.max_chars or chars):
            return Verdict.allow(annotations=notes)
        if ctx.side == "input":
            return Verdict.block(self.reply, reason="message_too_long", annotations=notes)
        return Verdict.block(guidance=self.guidance, reason="reply_too_long", annotations=notes)


@dataclass(kw_only=True, eq=False, repr=False)
class TurnLimitOrbital(BuiltIn):
    """Answers with `reply` past `max_turns` messages from the user. It needs the whole history.

    In the last `warn_before` turns, the model is given `warning` as guidance.
    """

    sides = frozenset({"input"})
    _counts_history = True

    max_turns: Count
    reply: Text = "This conversation has reached its limit. Please start a new one."
    warn_before: CountFromZero | None = 0
    warning: Text = "The conversation is nearly at its limit. Help the user to finish."

    def _judge(self, ctx: OrbitalContext) -> Verdict:
        turn = 1 + sum(message.role == "user" for message in ctx.history)
        notes = {"turn": turn, "max_turns": self.max_turns}
        if turn > self.max_turns:
            return Verdict.respond(self.reply, reason="turn_limit", annotations=notes)
        if turn > self.max_turns - (self.warn_before or 0):
            return Verdict.allow(self.warning, reason="turn_limit_warning", annotations=notes)
        return Verdict.allow(annotations=notes)


@dataclass(kw_only=True, eq=False, repr=False)
class CallBudgetOrbital(ToolOrbital):
    """Stops calls to `tools` past `per_turn` in one turn, or past `per_conversation` in all.

    `per_conversation` needs the whole history, and counts the blocked calls in it too: a history
    does not tell them from calls that failed.

    Args:
        per_tool: gives each tool a budget of its own, where they would share one.
    """

    sides = frozenset({"call"})

    per_turn: Count | None = None
    per_conversation: Count | None = None
    per_tool: bool = False
    action: CallAction = "block"
    reply: Text = "The limit on calls has been reached."

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.per_turn or self.per_conversation):
            raise TercelConfigError("a budget needs per_turn, per_conversation or both.")
        self._counts_history = self.per_conversation is not None

    def _judge(self, ctx: OrbitalContext) -> Verdict:
        assert ctx.call is not None
        if not self.covers(ctx.call.name):
            return Verdict.allow()
        counts = ctx.call.name.__eq__ if self.per_tool else self.covers

        def ids(calls: Iterable[ToolCall]) -> Counter[str]:
            return Counter(call.id for call in calls if counts(call.name))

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
            reason = "turn_budget"
        elif conversation > (self.per_conversation or conversation):
            reason = "conversation_budget"
        else:
            return Verdict.allow(annotations=notes)
        return Verdict(self.action, reply=self.reply, reason=reason, annotations=notes)


def _answered(messages: Sequence[Message]) -> Iterator[ToolCall]:
    """The calls that have a result. Some frameworks list a call before it is checked."""
    waiting: dict[str | None, list[ToolCall]] = {}
    for message in messages:
        for call in message.calls:
            waiting.setdefault(call.id, []).append(call)
        if message.role == "tool" and (calls := waiting.get(message.call_id)):
            yield calls.pop()
