"""The routes of OpenAI's API. They store nothing, and run no tool."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Request, Response

from tercel._runtime import wait
from tercel.daemon import _openai_wire as wire
from tercel.daemon._answering import JobResponse
from tercel.daemon._daemon import Daemon, daemon_of
from tercel.daemon._http import ERRORS, ApiError, Data, JsonReply
from tercel.daemon._jobs import Job
from tercel.daemon._openai_replies import ChunkFrames, completion, new_head
from tercel.daemon._openai_request import read_order
from tercel.daemon._openai_turn import Turn
from tercel.errors import TercelError
from tercel.messages import TextDelta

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
        turn = Turn(daemon.agent, order, daemon.own_words, show)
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
    daemon.own_words.add(outcome.text)
    job.accept()
    return completion(head, turn, outcome)
