"""What the engine tells a connector to do."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from tercel.guards._reports import OutputKind
from tercel.messages import CallResult, ToolCall
from tercel.tools import Tool


@dataclass(frozen=True)
class InputDecision:
    """`message` is what the history and the model get in the place of the user's text.

    `proceed` and `guided_refusal` call the model with `guidance`; `reply` says `reply` instead.
    `redact_user_message` says that `message` is the placeholder.
    """

    kind: Literal["proceed", "reply", "guided_refusal"]
    message: str
    _: KW_ONLY
    guidance: tuple[str, ...] = ()
    reply: str | None = None
    redact_user_message: bool = False


@dataclass(frozen=True)
class OutputDecision:
    """`accept` and `replace` say `text`. `regenerate` calls the model again with `guidance`."""

    kind: OutputKind
    text: str | None = None
    _: KW_ONLY
    guidance: tuple[str, ...] = ()


@dataclass(frozen=True)
class CallDecision:
    """`run` and `ask` are about `call`, rewrites included. `skip` puts `result` in its place.

    `reason` says why a person is asked. `tool` has the atom's marks, and is for `run_result`.
    """

    kind: Literal["run", "skip", "ask"]
    call: ToolCall
    _: KW_ONLY
    result: CallResult | None = None
    reason: str | None = None
    tool: Tool | None = None


@dataclass(frozen=True)
class ResultDecision:
    """`result` is what the caller may see, and `text` is the same for the model, uncut."""

    kind: Literal["accept", "replace"]
    result: CallResult
    text: str
