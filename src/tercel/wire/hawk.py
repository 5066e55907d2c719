"""The requests and replies of the Hawk protocol, under their wire names.

Every type reads what any known daemon or SDK writes: unknown fields are ignored, null means absent
(Go writes it for an empty list), and older spellings are accepted. Dumping a type leaves out its
`Maybe` fields that are unset, since the original daemon rejects any field that it does not know.

This module loads pydantic, which the modules that the backends use must do without.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, Generic, Self, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    model_validator,
)

from tercel.messages import new_call_id
from tercel.wire._http import read_json

SESSION_HEADER = "X-Hawk-Session-ID"
EXTENSIONS_HEADER = "X-Tercel-Extensions"
IDEMPOTENCY_HEADER = "Idempotency-Key"

T = TypeVar("T")

_ID = re.compile(r"[A-Za-z0-9._-]{1,128}")


def is_valid_id(text: object) -> bool:
    """Whether `text` can name a session or an approval, and so stand in a path as it is."""
    return isinstance(text, str) and text not in (".", "..") and bool(_ID.fullmatch(text))


def duration(seconds: float) -> str:
    """As Go writes one, to the millisecond."""
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    if not minutes and 0 < milliseconds < 1000:
        return f"{milliseconds}ms"
    hours, minutes = divmod(minutes, 60)
    larger = f"{hours}h{minutes}m" if hours else f"{minutes}m" if minutes else ""
    return f"{larger}{milliseconds / 1000:g}s"


def _read_arguments(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        arguments = read_json(value.strip() or "null")
    except ValueError:
        raise ValueError("must be a JSON object") from None
    return {} if arguments is None else arguments


Maybe = Annotated[T | None, Field(exclude_if=lambda value: value is None)]
Timestamp = Annotated[datetime, AfterValidator(lambda at: at.replace(tzinfo=at.tzinfo or UTC))]
_Arguments = Annotated[dict[str, Any], BeforeValidator(_read_arguments)]
# Elsewhere in the protocol an `error` is text, which must not make a reply unreadable.
_UNLESS_TEXT = BeforeValidator(lambda value: None if isinstance(value, str) else value)
_CallId = Annotated[str, AfterValidator(lambda text: text or new_call_id())]


class WireModel(BaseModel):
    """The base of every request and reply."""

    # An error must not quote the input, which may be a prompt.
    model_config = ConfigDict(defer_build=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if isinstance(data, Mapping):
            return {name: value for name, value in data.items() if value is not None}
        return data


class ToolSchema(WireModel):
    """A tool that the client will run itself. `parameters` is a JSON Schema.

    Only tercel's daemon reads the fields after it, which mean what they do in `@tool`.
    """

    name: str
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=lambda: {"type": "object", "properties": {}})
    untrusted: Maybe[bool] = None
    side_effects: Maybe[bool] = None
    examples: Maybe[list[str]] = None


class ToolCall(WireModel):
    """A call that the model chose. One that comes without an id is given one."""

    id: _CallId = Field(default_factory=new_call_id)
    name: str
    arguments: _Arguments = Field(default_factory=dict)


class ToolResult(WireModel):
    """What a client's tool returned for the call `tool_use_id`."""

    tool_use_id: str = Field(validation_alias=AliasChoices("tool_use_id", "tool_call_id"))
    content: str = ""
    is_error: bool = False


class CallFailure(WireModel):
    """Why a call has no result."""

    code: str
    message: str = ""
    hint: str | None = None


class CallRecord(ToolCall):
    """A call that the daemon ran: `result` is what it returned, unless there is an `error`."""

    result: Any = None
    error: CallFailure | None = None
    latency_ms: float = 0.0


class GuardRecord(WireModel):
    """One guard's verdict. `observed` says that it was recorded but not acted on."""

    orbital: str
    side: str
    action: str
    reason: str | None = None
    call_id: str | None = None
    observed: bool = False


class Message(WireModel):
    """One entry of a session. The fields from `status` on describe the turn that it ends.

    `tool_result` is the older name of `tool_results`; setting either sets both.
    """

    role: str
    content: str = ""
    tool_use: Maybe[list[ToolCall]] = None
    tool_results: Maybe[list[ToolResult]] = None
    tool_result: Maybe[list[ToolResult]] = Field(default=None, repr=False)
    status: Maybe[str] = None
    calls: Maybe[list[CallRecord]] = None
    confidence: Maybe[float] = None
    guards: Maybe[list[GuardRecord]] = None
    approval_id: Maybe[str] = None

    @model_validator(mode="after")
    def _under_both_names(self) -> Self:
        if results := self.tool_results or self.tool_result:
            self.tool_results = self.tool_result = results
        return self


class ChatRequest(WireModel):
    """The body of `POST /v1/chat`. `prompt` is empty only when `tool_results` continue a turn."""

    prompt: str = ""
    session_id: Maybe[str] = None
    model: Maybe[str] = None
    agent: Maybe[str] = None
    max_turns: Maybe[int] = None
    autonomy: Maybe[str] = Field(default=None, coerce_numbers_to_str=True)
    cwd: Maybe[str] = None
    tools: Maybe[list[ToolSchema]] = None
    tool_results: Maybe[list[ToolResult]] = None
    messages: Maybe[list[Message]] = None
    system_prompt: Maybe[str] = None
    temperature: Maybe[float] = Field(default=None, allow_inf_nan=False)
    top_p: Maybe[float] = Field(default=None, allow_inf_nan=False)
    tool_choice: Maybe[str] = None
    parallel_tool_calls: Maybe[bool] = None
    dry_run: Maybe[bool] = None
    answer: Maybe[bool] = None


class ChatResponse(WireModel):
    """The reply to a chat or to an approval, and the data of a stream's `done` event.

    Attributes:
        response: what a person should read.
        duration: as Go writes one, such as `850ms` or `1m2.5s`.
        tool_calls: calls for the client to run, or the decision of a dry run.
        status: `tool`, `final`, `clarify`, `approval`, `blocked` or `error`. Only tercel's daemon
            sends this field and those after it.
        error: with the status `error`, the fault of the call that ended the turn.
        calls: the calls that the daemon ran.
        trimmed: how many earlier messages did not fit the model's context.
        position: in the session, of one of this turn's messages.
    """

    session_id: str = ""
    response: str = ""
    tokens_in: int = 0
    tokens_out: int = 0
    turns_taken: int = 0
    duration: str = "0s"
    tool_calls: list[ToolCall] = Field(default_factory=list)
    finish_reason: Maybe[str] = None
    status: Maybe[str] = None
    error: Annotated[CallFailure | None, _UNLESS_TEXT] = None
    calls: list[CallRecord] = Field(default_factory=list)
    confidence: Maybe[float] = None
    approval_id: Maybe[str] = None
    guards: list[GuardRecord] = Field(default_factory=list)
    trimmed: int = 0
    position: Maybe[int] = None


class HealthResponse(WireModel):
    """`features` names what the daemon adds to the protocol: `idempotency`, `approvals`."""

    status: str
    version: str = ""
    uptime: str = "0s"
    started_at: Maybe[Timestamp] = None
    active_sessions: int = 0
    features: list[str] = Field(default_factory=list)


class ReadyResponse(WireModel):
    """Whether the daemon can take a chat now, and if not, the `reason`."""

    ready: bool
    reason: Maybe[str] = None
    uptime: str = "0s"


class CancelRequest(WireModel):
    session_id: str


class CancelResponse(WireModel):
    cancelled: bool


class CreateSessionRequest(WireModel):
    model: Maybe[str] = None
    cwd: Maybe[str] = None
    name: Maybe[str] = None
    metadata: Maybe[dict[str, str]] = None
    autonomy: Maybe[str] = None


class UpdateSessionRequest(WireModel):
    """What to change. With the `autonomy` `supervised`, every turn of the session is."""

    name: Maybe[str] = None
    autonomy: Maybe[str] = None


class SessionSummary(WireModel):
    """One item of the list of sessions. Only tercel's daemon sends `name`."""

    id: str
    created_at: Maybe[Timestamp] = None
    last_used: Maybe[Timestamp] = None
    turns: int = 0
    cwd: str = ""
    agent: Maybe[str] = None
    name: str = ""


class SessionDetail(WireModel):
    """One session. `tool_calls` is a count. Only tercel's daemon sends the last three fields."""

    id: str
    created_at: Maybe[Timestamp] = None
    updated_at: Maybe[Timestamp] = None
    model: str = ""
    provider: str = ""
    agent: Maybe[str] = None
    cwd: str = ""
    name: str = ""
    message_count: int = 0
    tool_calls: int = 0
    metadata: dict[str, str] = Field(default_factory=dict)
    autonomy: str = ""
    running: bool = False


class PaginatedResponse(WireModel, Generic[T]):
    """One page of `total` items. If it `has_more`, the next starts at `offset + len(data)`."""

    data: list[T] = Field(default_factory=list)
    total: int = 0
    offset: int = 0
    limit: int = 0
    has_more: bool = False


class ModelStat(WireModel):
    model: str = ""
    requests: int = 0
    cost_usd: float = 0.0


class DayStat(WireModel):
    """The use on one `date`, written as `2025-01-31`."""

    date: str
    requests: int = 0
    tokens_in: int = 0
    tokens_out: int = 0
    tool_calls: int = 0


class StatsResponse(WireModel):
    """The use over a span of days. Only tercel's daemon sends `days`."""

    total_sessions: int = 0
    total_messages: int = 0
    total_tool_calls: int = 0
    total_cost_usd: float = 0.0
    active_days: int = 0
    models: list[ModelStat] = Field(default_factory=list)
    days: list[DayStat] = Field(default_factory=list)


class PendingCall(ToolCall):
    """A call that waits for approval, and the guard's `reason` for asking."""

    reason: str | None = None


class Approval(WireModel):
    """A paused turn."""

    id: str
    session_id: str = ""
    created_at: Maybe[Timestamp] = None
    calls: list[PendingCall] = Field(default_factory=list)


class ApprovalRequest(WireModel):
    """The answer to an approval: all of its calls, none, or those with the listed ids."""

    approved: StrictBool | list[str]


class MarkRequest(WireModel):
    """The right `calls` for the turn that has the message at `position`; by default, its own.

    As text, they are written as in Python. `tools` are the client's, as in a chat.
    """

    model_config = ConfigDict(extra="forbid")  # Or a misspelt `calls` would mark the turn right.

    session_id: str
    position: StrictInt
    calls: Maybe[list[ToolCall] | str] = None
    tools: Maybe[list[ToolSchema]] = None


class ErrorResponse(WireModel):
    error: str
    code: Maybe[str] = None
    details: Maybe[str] = None


SCOPE_KEY = "memory_scope"
"""Names a scope, in a session's metadata and in a run's context."""


class _Scoped(WireModel):
    # If a misspelt `scope` were ignored, one user's facts would go where all can see them.
    model_config = ConfigDict(extra="forbid")

    scope: Maybe[str] = None


class RememberRequest(_Scoped):
    """`tags` is a list, or one text with commas. `supersedes` is a node's id."""

    content: str
    type: Maybe[str] = None
    summary: Maybe[str] = None
    tags: Maybe[str | list[str]] = None
    project: Maybe[str] = None
    session: Maybe[str] = None
    agent: Maybe[str] = None
    supersedes: Maybe[str] = None


class RecallRequest(_Scoped):
    """`query` is plain text, in which nothing is an operator."""

    query: str
    limit: Maybe[StrictInt] = None
    depth: Maybe[StrictInt] = None
    type: Maybe[str] = None
    project: Maybe[str] = None


class LinkRequest(_Scoped):
    """An edge to add."""

    from_id: str
    to_id: str
    type: Maybe[str] = None


class MemoryNode(WireModel):
    """One thing remembered. In a recall, `score` says how well it fits, from 0 to 1."""

    id: str
    content: str
    type: str
    scope: str
    summary: str | None = None
    tags: list[str] = Field(default_factory=list)
    project: str | None = None
    session: str | None = None
    agent: str | None = None
    created_at: Timestamp
    superseded: bool = False
    score: float | None = None


class MemoryEdge(WireModel):
    """Reads as a sentence: `from_id` supersedes, or is part of, `to_id`."""

    id: str
    from_id: str
    to_id: str
    type: str


class MemoryGraph(WireModel):
    """Some nodes and the edges between them. `truncated` says that the limit left nodes out."""

    nodes: list[MemoryNode] = Field(default_factory=list)
    edges: list[MemoryEdge] = Field(default_factory=list)
    truncated: bool = False
    warning: str | None = None


class TracedTurn(WireModel):
    """A turn that told a fact. `name` is its session's, and `position` that of its `prompt`."""

    session_id: str
    name: str = ""
    position: int = 0
    prompt: str = ""


class MemoryTraces(WireModel):
    """What else holds a fact: its earlier `versions`, and the `turns` that told one of them."""

    versions: list[MemoryNode] = Field(default_factory=list)
    turns: list[TracedTurn] = Field(default_factory=list)
