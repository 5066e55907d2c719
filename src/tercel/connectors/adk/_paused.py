"""A turn that waits for approval, kept on ADK's own request for confirmation.

It goes in the event's `custom_metadata`, which every session service stores and no model reads.
Session state would not do: instructions can quote it, and a client can write to it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from google.adk.agents import InvocationContext
from google.adk.events import Event, EventActions
from google.adk.events._rewind_events import get_active_events
from google.adk.flows.llm_flows.functions import generate_request_confirmation_event
from google.adk.tools.tool_confirmation import ToolConfirmation
from google.genai import types

from tercel.connectors._shared import read_call, read_saved, write_call
from tercel.connectors.adk._messages import CONFIRMATION, call_part, parts_of
from tercel.errors import TercelConfigError
from tercel.messages import ToolCall

_KEY = "tercel_paused"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Paused:
    """What a step needs in order to go on.

    Attributes:
        turn: from `TurnState.save`.
        calls: all of the step that is yet to run, as the model made it.
        by_tools: native tools asked, and not the engine, so the answers are for them.
    """

    turn: Mapping[str, Any]
    calls: Sequence[ToolCall]
    by_tools: bool


def calls_event(author: str, calls: Sequence[ToolCall]) -> Event:
    content = types.Content(role="model", parts=[call_part(call) for call in calls])
    return Event(author=author, content=content)


def request_event(
    ctx: InvocationContext,
    pause: Paused,
    shown: Sequence[ToolCall],
    questions: dict[str, ToolConfirmation],
) -> Event:
    """Ask `questions`, which are keyed by the ids of calls in `shown`."""
    actions = EventActions(requested_tool_confirmations=questions)
    event = generate_request_confirmation_event(ctx, calls_event("", shown), Event(actions=actions))
    assert event is not None
    event.actions = actions
    event.custom_metadata = {
        _KEY: {
            "version": _FORMAT_VERSION,
            "turn": pause.turn,
            "calls": [write_call(call) for call in pause.calls],
            "by_tools": pause.by_tools,
        }
    }
    return event


def read_answers(
    events: Sequence[Event], message: types.Content
) -> tuple[Paused, dict[str, ToolConfirmation]] | None:
    """The pause that `message` answers, and the answers by call; `None` while some are missing.

    Each question is answered once, and only before the conversation moves on, so that no approval
    can run a call twice.
    """
    given = [part.function_response for part in parts_of(message)]
    if not all(one and one.name == CONFIRMATION for one in given):
        raise TercelConfigError(
            f"a message with a function response may hold only answers to {CONFIRMATION}.",
            hint="a result that the caller supplies would pass by the orbitals.",
        )
    request, earlier = _open_request(events)
    asked = {
        call.id: (call.args or {})["originalFunctionCall"]["id"]
        for call in (request.get_function_calls() if request else ())
    }
    answers: dict[str, ToolConfirmation] = {}
    for one in filter(None, [*earlier, *given]):
        if one.id not in asked or asked[one.id] in answers:
            raise TercelConfigError(
                f'the request for approval "{one.id}" is not open.',
                hint="it has its answer already, or the conversation has moved on.",
            )
        answers[asked[one.id]] = _read_answer(one)
    assert request is not None and request.custom_metadata
    pause = read_saved(
        "the paused run", request.custom_metadata[_KEY], _FORMAT_VERSION, _read_pause
    )
    return (pause, answers) if len(answers) == len(asked) else None


def _open_request(events: Sequence[Event]) -> tuple[Event | None, list[types.FunctionResponse]]:
    answers: list[types.FunctionResponse] = []
    for event in reversed(get_active_events(list(events))):
        if event.author != "user" and _KEY in (event.custom_metadata or {}):
            return event, answers
        responses = event.get_function_responses()
        if parts_of(event.content) and not (event.author == "user" and responses):
            break
        answers += responses
    return None, []


def _read_answer(answer: types.FunctionResponse) -> ToolConfirmation:
    try:
        return ToolConfirmation.from_response_dict(answer.response or {})
    except ValueError as error:
        raise TercelConfigError(
            f'the answer to "{answer.id}" is not a confirmation.',
            hint='send {"confirmed": True} or {"confirmed": False}.',
        ) from error


def _read_pause(saved: Any) -> Paused:
    calls = [read_call(call) for call in saved["calls"]]
    return Paused(saved["turn"], calls, saved["by_tools"] is True)
