"""Whether text from outside has reached the model. It may then be acting for someone else."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from tercel.messages import Message, ToolCall
from tercel.tools import Registry

REASON = "the conversation holds an untrusted tool's result"


def is_tainted(
    history: Sequence[Message],
    earlier: Iterable[ToolCall],
    tools: Registry,
    untrusted: Collection[str] = (),
) -> bool:
    """`earlier` are this turn's calls. One that is yet to run counts, as it will run first.

    `untrusted` names the tools of that kind that are not among `tools`.
    """
    if any(message.untrusted for message in history):
        return True
    # A framework's history has no such mark, so the tools' names must tell.
    answered = {message.call_id for message in history if message.role == "tool"}
    calls = [call for message in history for call in message.calls if call.id in answered]
    names = {call.name for call in [*calls, *earlier]}
    return any(name in untrusted or ((t := tools.find(name)) and t.untrusted) for name in names)
