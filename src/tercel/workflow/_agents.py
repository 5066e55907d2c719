"""Agents, local and remote, as what a step does."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

from tercel._runtime import call_either
from tercel.agent import Agent
from tercel.errors import ErrorInfo, TercelError
from tercel.messages import Message
from tercel.tools._injected import read_context
from tercel.workflow._plan import Action
from tercel.workflow._retry import loaded_sdk
from tercel.workflow._tasks import (
    Asked,
    Done,
    Failed,
    Outcome,
    Task,
    as_error,
    failure_from,
    question,
)

if TYPE_CHECKING:
    from tercel.client import AsyncRemoteAgent, ChatResponse, RemoteAgent

Remote: TypeAlias = "RemoteAgent | AsyncRemoteAgent"

# A history that carries the mark and nothing else, so the model is asked the same either way.
_TAINTED = (Message("system", untrusted=True),)


def prompting(agent: Agent, context: Mapping[str, Any] | None) -> Action:
    values = read_context(agent.tools, context)

    async def prompt(task: Task) -> Outcome:
        if task.answers is not None:
            result = await agent.aresume(task.saved, approved=_approved(task), context=values)
        elif isinstance(task.value, str):
            history = _TAINTED if task.is_tainted else None
            result = await agent.arun(task.value, history=history, context=values)
        else:
            return _not_text(task)
        if result.paused is not None:
            return Asked([_about(call) for call in result.paused["pending"]], result.paused)
        had_effect = any(agent.tools.get(call.name).side_effects for call in result.calls)
        done = Done(result.text, any(message.untrusted for message in result.messages))
        return _failure(result.status, result.text, result.error, had_effect) or done

    return prompt


def is_remote(value: object) -> TypeGuard[Remote]:
    sdk = loaded_sdk()
    return sdk is not None and isinstance(value, sdk.RemoteAgent | sdk.AsyncRemoteAgent)


def prompting_remotely(template: Remote) -> Action:
    async def prompt(task: Task) -> Outcome:
        # A remote agent is one conversation. Runs and items must not read each other's.
        agent = copy.copy(template)
        agent._session_id, agent._approval_id = task.saved or (template._memory.session_id, None)
        if task.answers is not None:
            reply: ChatResponse = await call_either(agent.resume, _approved(task))
        elif isinstance(task.value, str):
            reply = await call_either(agent.chat, task.value)
        else:
            return _not_text(task)
        if reply.approval_id is not None:
            return await _waiting(agent, reply)
        had_effect = bool(reply.calls or agent.config.tools)
        return _failure(reply.status, reply.response, None, had_effect) or Done(reply.response)

    return prompt


async def _waiting(agent: Remote, reply: ChatResponse) -> Outcome:
    client: Any = agent._client
    try:
        approvals = await call_either(client.approvals, reply.session_id)
    except TercelError as error:
        return replace(failure_from(error), is_final=True)
    calls = [call for one in approvals if one.id == reply.approval_id for call in one.calls]
    if not calls:
        return Failed("waited for an approval that was answered at the daemon.")
    questions = [_about(call.model_dump()) for call in calls]
    return Asked(questions, [reply.session_id, reply.approval_id])


def _approved(task: Task) -> list[str]:
    return [key for key, answer in (task.answers or {}).items() if answer]


def _about(call: Mapping[str, Any]) -> dict[str, Any]:
    shown = {"name": call["name"], "arguments": call["arguments"]}
    return question(call["id"], call.get("reason"), call=shown)


def _not_text(task: Task) -> Failed:
    return Failed(
        f"is an agent, so its input must be text, not {type(task.value).__name__}.",
        hint="put a step before it that writes the request.",
    )


def _failure(
    status: str | None, text: str, error: ErrorInfo | None, had_effect: bool
) -> Failed | None:
    """A refusal or a question must not reach the next step as if it were the answer."""
    if status == "blocked":
        return Failed(f"was refused by a guard: {text}", "E_BLOCKED")
    if status == "clarify":
        return Failed(f"ended on a question: {text}", "E_STEP_UNCLEAR")
    if status == "error":
        info = error or ErrorInfo("E_ERROR", text)
        # Another attempt would start from the request, and repeat the effect.
        problem = f"failed: {info.message}"
        return Failed(problem, hint=info.hint, raised=as_error(info), is_final=had_effect)
    return None
