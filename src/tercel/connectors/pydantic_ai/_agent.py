"""The agent that an atom is built into. Every way to run it goes through `iter`.

The input is checked here, ahead of the run, since no hook comes before Pydantic AI has put the
prompt in its context and its spans. The guard is added to each run rather than to the agent, where
`override(capabilities=...)` would remove it.
"""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, NoReturn

from pydantic_ai import Agent, AgentRun, AgentRunResult, DeferredToolRequests
from pydantic_ai.messages import ModelMessage, UserPromptPart

from tercel.connectors._shared import Arrival, aborting, refusals
from tercel.connectors.pydantic_ai._calls import Calls, read_answers
from tercel.connectors.pydantic_ai._guard import Guard
from tercel.connectors.pydantic_ai._messages import (
    Prompt,
    read_messages,
    require_text,
    tail_start,
    text_of,
    user_prompts,
)
from tercel.connectors.pydantic_ai._paused import Paused, has_taint, read_paused, without_paused
from tercel.connectors.pydantic_ai._refusals import check_native_tools, check_output_type
from tercel.connectors.pydantic_ai._replies import Replies
from tercel.errors import TercelConfigError
from tercel.guards import Engine, InputDecision, TurnState

# The keywords of `Agent.iter`, with `user_prompt`.
Options = dict[str, Any]


class GuardedAgent(Agent[Any, Any]):
    """A Pydantic AI agent whose every run is one turn of `engine`."""

    def __init__(self, engine: Engine, model: Any, **options: Any) -> None:
        super().__init__(model, **options)
        check_output_type(engine, self.output_type)
        check_native_tools(self.root_capability.get_native_tools())
        self._engine = engine

    @asynccontextmanager
    async def iter(
        self, user_prompt: Prompt | None = None, **options: Any
    ) -> AsyncGenerator[AgentRun[Any, Any], None]:
        engine, history = self._engine, _history(options)
        options["user_prompt"] = user_prompt
        if (output_type := options.get("output_type")) is not None:
            check_output_type(engine, output_type)
        if paused := None if user_prompt is not None else read_paused(history):
            turn = engine.resume_turn(paused.turn)
        else:
            prompts = self._new_prompts(options)
            conversation_id = _settle_conversation_id(options)
            turn = engine.start_turn(conversation_id=conversation_id, tainted=has_taint(history))
        async with aborting(engine, turn):
            calls, opening = Calls(engine, turn), None
            if paused:
                _resume(calls, paused, options)
            else:
                opening = await self._open(turn, prompts, options)
            guard = Guard(calls, Replies(engine, turn, []), opening)
            options["capabilities"] = [guard, *(options.get("capabilities") or ())]
            async with super().iter(**options) as run:
                yield run
            await self._close(turn, run.result)

    def realtime(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise refusals.unguardable(
            "a realtime session", "it has no turns", "use run or run_stream."
        )

    def _new_prompts(self, options: Options) -> list[Prompt]:
        """All that the user has said since the last response. UI adapters put it in the history."""
        if options.get("deferred_tool_results") is not None:
            raise TercelConfigError(
                "answers need the history of the paused run, and no new message beside them.",
                hint="pass its all_messages() with their metadata; send the message afterwards.",
            )
        history = _history(options)
        prompts = user_prompts(history[tail_start(history) :])
        if options["user_prompt"] is not None:
            prompts.append(options["user_prompt"])
        if not prompts:
            raise refusals.no_message("pass a prompt, or the history of a paused run.")
        if self._engine.enforces("input"):
            require_text("input orbitals", prompts)
        return prompts

    async def _open(
        self, turn: TurnState, prompts: list[Prompt], options: Options
    ) -> InputDecision:
        """Check the prompts as one message. If it is changed, that one takes the place of all."""
        earlier = _without_new_prompts(_history(options))
        text = Arrival.join(map(text_of, prompts))
        decision = await self._engine.run_input(turn, message=text, history=read_messages(earlier))
        if decision.message != text:
            options["user_prompt"] = decision.message
            _set_history(options, earlier)
        return decision

    async def _close(self, turn: TurnState, result: AgentRunResult[Any] | None) -> None:
        if result is None or result.response.state == "interrupted":
            await self._engine.abort_turn(turn, asyncio.CancelledError("the caller left the run."))
            return
        is_paused = isinstance(result.output, DeferredToolRequests)
        await self._engine.finish_turn(turn, ending="paused" if is_paused else "answered")


def _resume(calls: Calls, paused: Paused, options: Options) -> None:
    _set_history(options, without_paused(_history(options)))
    calls.resume(paused)
    if (results := options.get("deferred_tool_results")) is None:
        return
    if not calls.turn.pending:  # A tool asked, so the answers are Pydantic AI's to act on.
        read_answers(results)
        return
    # Pydantic AI would want an answer for the calls that were only held back, and would take it
    # for approval of whatever those tools ask themselves. With none, it runs the step afresh.
    calls.answer(results)
    options["deferred_tool_results"] = None


def _history(options: Options) -> list[ModelMessage]:
    if (conversation := options.get("conversation")) is not None:
        return list(conversation.messages)
    return list(options.get("message_history") or ())


def _set_history(options: Options, history: list[ModelMessage]) -> None:
    if (conversation := options.get("conversation")) is not None:
        options["conversation"] = replace(conversation, messages=history)
    else:
        options["message_history"] = history


def _without_new_prompts(history: list[ModelMessage]) -> list[ModelMessage]:
    start = tail_start(history)
    kept = history[:start]
    for request in history[start:]:
        parts: Any = [part for part in request.parts if not isinstance(part, UserPromptPart)]
        if parts or not request.parts:
            kept.append(replace(request, parts=parts))
    return kept


def _settle_conversation_id(options: Options) -> str:
    """The id that the run will have. The turn needs it first, so a new one is made here."""
    if (conversation := options.get("conversation")) is not None:
        return str(conversation.conversation_id)
    earlier = (one.conversation_id for one in reversed(_history(options)) if one.conversation_id)
    chosen = options.get("conversation_id") or next(earlier, "new")
    options["conversation_id"] = chosen = str(uuid.uuid4()) if chosen == "new" else chosen
    return chosen
