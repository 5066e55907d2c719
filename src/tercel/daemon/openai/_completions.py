"""The routes of OpenAI's API. They store nothing, and run no tool."""

from __future__ import annotations

import json
import logging
import secrets
import time
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Request, Response

from tercel._runtime import wait
from tercel.daemon._daemon import Daemon, daemon_of
from tercel.daemon._http import ERRORS, ApiError, Data, JsonReply, error_body
from tercel.daemon._job_response import JobResponse
from tercel.daemon._jobs import Job
from tercel.daemon.openai import _wire as wire
from tercel.daemon.openai._request import read_order
from tercel.daemon.openai._turn import Outcome, Turn
from tercel.daemon.turns import guard_records
from tercel.errors import TercelError
from tercel.messages import Message, TextDelta
from tercel.routing._chat import total_tokens

router = APIRouter(
    prefix="/v1",
    tags=["openai"],
    responses={key: about | {"model": wire.CompletionError} for key, about in ERRORS.items()},
)

_log = logging.getLogger("tercel.daemon")


@router.post(
    "/chat/completions",
    response_model=wire.Completion,
    responses={
        200: {
            "description": "The completion; with `stream`, its chunks.",
            "content": {"text/event-stream": {}},
        }
    },
)
async def create_completion(request: Request, body: wire.CompletionRequest) -> Response:
    """The next message of a conversation: an answer, or calls for the client to run."""
    daemon = daemon_of(request)
    head = new_head(daemon.model)
    frames = ChunkFrames(head, include_usage=body.stream_options.include_usage)
    work = partial(_complete, daemon, body, head)
    return JobResponse(daemon.jobs, work, frames=frames if body.stream else None)


@router.get("/models", response_model=wire.ServedModels)
async def list_models(request: Request) -> Response:
    """The one model that the daemon serves."""
    return JsonReply({"object": "list", "data": [_served(daemon_of(request))]})


@router.get("/models/{model:path}", response_model=wire.ServedModel)
async def get_model(request: Request, model: str) -> Response:
    """The served model, by the id that the list gives it."""
    daemon = daemon_of(request)
    if model != daemon.model:
        raise ApiError(404, "model_not_found", f'the daemon serves only "{daemon.model}".')
    return JsonReply(_served(daemon))


def _served(daemon: Daemon) -> Data:
    created = int(daemon.started_at)
    return {"id": daemon.model, "object": "model", "created": created, "owned_by": "tercel"}


def _complete(daemon: Daemon, body: wire.CompletionRequest, head: Data, job: Job) -> Data:
    order, status, shown = read_order(body, daemon.limits), "error", []

    def show(text: str) -> None:
        # No 200 goes out before the first words, so a prompt that is too long still gets its 400.
        if text:
            job.accept()
            job.emit(TextDelta(text))
            shown.append(text)

    with job.at_model():
        turn = Turn(daemon.agent, order, daemon.recent_replies, show)
        try:
            outcome = wait(turn.take())
            status = outcome.status
        except TercelError as error:
            _log.warning("a completion failed with %s", error.code)
            raise
        finally:
            daemon.metrics.turn(status, turn.router.usage, [])
    if job.streams and (said := "".join(shown)):  # What has been sent cannot be taken back.
        is_said = said.rstrip().endswith(outcome.text.strip())
        outcome = replace(outcome, text=said if is_said else f"{said}\n\n{outcome.text}")
    daemon.recent_replies.add(outcome.text)
    job.accept()
    return completion(head, turn, outcome)


def new_head(model: str) -> Data:
    """What a completion and all of its chunks have in common."""
    return {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}


def completion(head: Data, turn: Turn, outcome: Outcome) -> Data:
    message = Message("assistant", outcome.text, calls=outcome.calls).to_dict() | {"refusal": None}
    if outcome.is_refusal:
        message |= {"content": None, "refusal": outcome.text}
    elif outcome.calls and not outcome.text:
        message["content"] = None
    usage, ending = turn.router.usage, outcome.finish_reason
    return head | {
        "object": "chat.completion",
        "choices": [{"index": 0, "message": message, "finish_reason": ending, "logprobs": None}],
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": total_tokens(usage),
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        },
        "tercel": {
            "status": outcome.status,
            "confidence": outcome.confidence,
            "guards": guard_records(turn.state.report),
            "altered": sorted(turn.history.altered),
        },
    }


class ChunkFrames:
    """The content of the completion that ends a stream must start with all that was sent."""

    def __init__(self, head: Data, *, include_usage: bool) -> None:
        self._head = head | {"object": "chat.completion.chunk"}
        self._include_usage = include_usage
        self._role = {"role": "assistant"}
        self._sent_chars = 0

    def event(self, event: object) -> str:
        if not isinstance(event, TextDelta):
            return ""
        self._sent_chars += len(event.text)
        return self._chunk({"content": event.text})

    def done(self, reply: Data) -> str:
        (choice,) = reply["choices"]
        message, deltas = choice["message"], []
        if rest := (message["content"] or "")[self._sent_chars :]:
            deltas.append({"content": rest})
        if message["refusal"]:
            deltas.append({"refusal": message["refusal"]})
        for index, call in enumerate(message.get("tool_calls", ())):
            deltas.append({"tool_calls": [{"index": index, **call}]})
        frames = "".join(map(self._chunk, deltas))
        frames += self._chunk({}, choice["finish_reason"], tercel=reply["tercel"])
        if self._include_usage:
            frames += _frame(self._head | {"choices": [], "usage": reply["usage"]})
        return frames + "data: [DONE]\n\n"

    def error(self, error: ApiError) -> str:
        return _frame(error_body(error))

    def _chunk(self, delta: Data, ending: str | None = None, **more: Data) -> str:
        # Clients join the strings of all deltas, so the role is said once.
        delta, self._role = self._role | delta, {}
        choice = {"index": 0, "delta": delta, "finish_reason": ending, "logprobs": None}
        usage = {"usage": None} if self._include_usage else {}
        return _frame({**self._head, "choices": [choice], **usage, **more})


def _frame(data: Data) -> str:
    # In ASCII, since some clients also end a line at U+0085, U+2028 and U+2029.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
