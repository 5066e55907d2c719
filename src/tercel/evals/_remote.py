"""A daemon's router, asked through dry runs. Importing this loads the HTTP client."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tercel import client as sdk
from tercel.agent import Refusal
from tercel.errors import CallError, TercelConfigError, TercelError, ToolDefinitionError
from tercel.messages import Message, ToolCall, Usage
from tercel.routing import CUT_ANSWER, Decision
from tercel.tools import Tool

_POLL_SECONDS = 0.2
_LOADING = "the model is loading"
_FAULTS_OF_THE_MODEL = {
    "E_EMPTY",
    "E_BAD_SYNTAX",
    "E_TRUNCATED",
    "E_UNKNOWN_TOOL",
    "E_UNEXPECTED_ARG",
    "E_MISSING_ARG",
    "E_TYPE_COERCION",
    "E_LOOP",
    "E_RETRY_EXHAUSTED",
}


@dataclass(frozen=True)
class RemoteRouter:
    """Decides as a `Router` does, and raises as it does. The daemon runs and stores nothing."""

    client: sdk.HawkClient
    instructions: str | None = None

    @cached_property
    def model(self) -> str:
        return ", ".join(self.client.models())

    def wait_for_model(self) -> None:
        """Return once the model has loaded, or has failed to: a decision then tells why."""
        while self.client.ready().reason == _LOADING:
            time.sleep(_POLL_SECONDS)

    def decide(
        self,
        request: Sequence[Message],
        tools: Sequence[Tool] | None,
        *,
        answer: bool = True,
        chain: bool = False,
    ) -> Decision:
        """With `None` for `tools`, choose among the daemon's own. A refusal is an answer."""
        last = max((n for n, one in enumerate(request) if one.role == "user"), default=0)
        started = time.perf_counter()
        try:
            # In a plain reply the model's fault is a 502, which the client would try again.
            reply = self.client.chat_stream(
                request[last].content,
                messages=[_to_wire(one) for n, one in enumerate(request) if n != last],
                tools=tools,
                system_prompt=self.instructions,
                max_turns=2 if chain else 1,
                dry_run=True,
                answer=answer,
            ).collect()
        except sdk.HawkAPIError as error:
            if not (isinstance(error, sdk.StreamError) and is_cut_answer(error)):
                raise as_local(error) from None
            decision = Decision(
                "answer", text=error.text, usage=Usage(model_calls=1), truncated=True
            )
        else:
            decision = _decision(reply)
        return replace(
            decision,
            text=decision.text if answer or decision.kind == "clarify" else "",
            usage=replace(decision.usage, latency_ms=(time.perf_counter() - started) * 1000),
        )


def as_local(error: sdk.HawkAPIError) -> TercelError:
    """The error that the same fault is in this process, so that it has the same exit code."""
    hint = error.hint or error.details
    if error.code in _FAULTS_OF_THE_MODEL:
        return CallError(error.code, error.message, hint=hint)
    is_callers = error.code in (TercelConfigError.code, ToolDefinitionError.code)
    kind = TercelConfigError if is_callers or error.status_code == 401 else TercelError
    return kind(error.message, code=error.code, hint=hint)


def is_cut_answer(error: TercelError) -> bool:
    """A call that is cut short has the same code, and another message."""
    return (error.code, error.message) == (CUT_ANSWER.code, CUT_ANSWER.message)


def read_call(call: sdk.ToolCall) -> ToolCall:
    return ToolCall(call.name, call.arguments, call.id)


def read_usage(reply: sdk.ChatResponse) -> Usage:
    return Usage(
        model_calls=reply.turns_taken,
        prompt_tokens=reply.tokens_in,
        completion_tokens=reply.tokens_out,
    )


def _decision(reply: sdk.ChatResponse) -> Decision:
    calls = tuple(map(read_call, reply.tool_calls))
    kind = Refusal if reply.status == "blocked" else Decision
    return kind(
        "calls" if calls else "clarify" if reply.status == "clarify" else "answer",
        calls,
        text=reply.response,
        confidence=reply.confidence,
        usage=read_usage(reply),
    )


def _to_wire(message: Message) -> sdk.Message:
    wire = sdk.Message(role=message.role, content=message.content)
    if message.calls:
        wire.tool_use = [sdk.ToolCall(**vars(call)) for call in message.calls]
    if message.call_id:
        wire.tool_results = [sdk.ToolResult(tool_use_id=message.call_id, content=message.content)]
    return wire
