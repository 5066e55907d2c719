"""What a caller passes to `agent.run`: the user's words, or answers to a pause."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import agent_framework as af

from tercel.connectors._shared import Arrival
from tercel.connectors.maf._messages import (
    contents_of,
    read_messages,
    require_text,
    role_of,
    text_of,
)
from tercel.connectors.maf._run import Run
from tercel.connectors.maf._session import Paused
from tercel.errors import TercelConfigError

_ANSWER = "function_approval_response"


async def checked_input(run: Run, agent: Any, messages: Sequence[af.Message]) -> list[af.Message]:
    """Run the input orbitals, and return the only messages that may go further."""
    # The framework lets a run end on another agent's words. Any of the user's are then checked.
    is_stored = run.session is not None or not Arrival(messages, role_of).new
    arrival = Arrival(messages, role_of, is_stored=is_stored)
    if run.engine.enforces("input"):
        require_text("input orbitals", contents_of(arrival.new))
    text = Arrival.join(text_of(one.contents, "\n") for one in arrival.new)
    stored = await _stored(agent, run.session) if run.engine.atom.input_orbitals else []
    history = read_messages([*stored, *arrival.others])
    decision = await run.engine.run_input(run.turn, message=text, history=history)
    run.reply = decision.reply
    if decision.message == text:
        return list(messages)
    return arrival.replaced(af.Message("user", [decision.message]))


async def _stored(agent: Any, session: af.AgentSession | None) -> list[af.Message]:
    """The framework loads the history only after middleware and telemetry have seen the input."""
    stored: list[af.Message] = []
    for provider in agent.context_providers:
        if session and isinstance(provider, af.HistoryProvider) and provider.load_messages:
            state = session.state.setdefault(provider.source_id, {})
            stored += await provider.get_messages(session.session_id, state=state)
    return stored


def answered(pause: Paused | None, atom: str, messages: Sequence[af.Message]) -> Paused | None:
    """`pause` with the answers that `messages` give, or `None` if they begin a new turn."""
    contents = contents_of(messages)
    if not (answers := [content for content in contents if content.type == _ANSWER]):
        return None
    if any(content.type not in (_ANSWER, "function_approval_request") for content in contents):
        raise TercelConfigError(
            "answers to requests for approval came with other content.",
            hint="send the answers alone; the session holds the conversation.",
        )
    waiting = {request.id for request in pause.requests} if pause and pause.atom == atom else ()
    if pause is None or any(answer.id not in waiting for answer in answers):
        raise TercelConfigError(
            "an answer is to a request for approval that is not waiting in this session.",
            hint="pass the session of the run that paused. A request is answered once, "
            "and a new message withdraws it.",
        )
    pause.answers |= {str(answer.id): answer.approved is True for answer in answers}
    return pause
