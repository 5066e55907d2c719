"""OpenAI's chat completions and its list of models. They store nothing, and run no tool."""

from __future__ import annotations

import secrets
import time
from functools import partial

from fastapi import Response

from tercel.daemon._daemon import Daemon, TheDaemon
from tercel.daemon._http import ApiError, Data, invalid_chat
from tercel.daemon._jobs import Job, JobResponse
from tercel.daemon.openai import _wire as wire
from tercel.daemon.openai._step import Step
from tercel.errors import TercelConfigError
from tercel.messages import Message, TextDelta

router = wire.new_router()

_MAX_STOPS = 16
_MAX_STOP_CHARS = 256


@router.post("/chat/completions", response_model=wire.Completion, responses=wire.MAY_STREAM)
async def create_completion(daemon: TheDaemon, body: wire.CompletionRequest) -> Response:
    """The next message of a conversation: an answer, or calls for the client to run."""
    name = f"chatcmpl-{secrets.token_hex(12)}"
    head = {"id": name, "created": int(time.time()), "model": daemon.model}  # Each chunk has these.
    frames = ChunkFrames(head, include_usage=body.stream_options.include_usage)
    work = partial(_complete, daemon, body, head)
    return JobResponse(daemon.jobs, work, frames=frames if body.stream else None)


@router.get("/models", response_model=wire.ServedModels)
async def list_models(daemon: TheDaemon) -> Data:
    """The one model that the daemon serves."""
    return {"object": "list", "data": [await get_model(daemon, daemon.model)]}


@router.get("/models/{model:path}", response_model=wire.ServedModel)
async def get_model(daemon: TheDaemon, model: str) -> Data:
    """The served model, by the id that the list gives it."""
    if model != daemon.model:
        raise ApiError(404, "model_not_found", f'the daemon serves only "{daemon.model}".')
    return {"id": model, "object": "model", "created": int(daemon.started_at), "owned_by": "tercel"}


def _complete(daemon: Daemon, body: wire.CompletionRequest, head: Data, job: Job) -> Data:
    for name, hint in body.refusals():
        raise invalid_chat(f'"{name}" is not supported.', hint, param=name)
    stops = list(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop))
    if len(stops) > _MAX_STOPS or any(len(stop) > _MAX_STOP_CHARS for stop in stops):
        fault = f'"stop" takes {_MAX_STOPS} texts of up to {_MAX_STOP_CHARS} characters.'
        raise invalid_chat(fault, param="stop")
    caps = (cap for cap in (body.max_completion_tokens, body.max_tokens) if cap and cap > 0)
    step = Step(
        daemon,
        job,
        params=("messages", "response_format"),
        messages=[_read_message(f"messages[{n}]", one) for n, one in enumerate(body.messages)],
        functions=[one.function for one in body.tools],
        choice=body.tool_choice,
        parallel=body.parallel_tool_calls,
        format=body.response_format,
        max_tokens=next(caps, None),
        stops=stops,
    )
    outcome = step.take()
    job.accept()
    message = Message("assistant", outcome.text, calls=outcome.calls).to_dict() | {"refusal": None}
    if outcome.is_refusal:
        message |= {"content": None, "refusal": outcome.text}
    elif outcome.calls and not outcome.text:
        message["content"] = None
    usage, ending = step.usage, outcome.finish_reason
    return head | {
        "object": "chat.completion",
        "choices": [{"index": 0, "message": message, "finish_reason": ending, "logprobs": None}],
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        },
        "tercel": step.notes(outcome) | {"altered": sorted(step.turn.history.altered)},
    }


def _read_message(param: str, message: wire.CompletionMessage) -> Message:
    content = message.content or message.refusal or ""
    if isinstance(content, list):
        content = [{"text": part.get("refusal"), **part} for part in content]
    try:
        return Message.from_dict(message.model_dump() | {"content": content})
    except TercelConfigError as error:
        raise invalid_chat(f"in {param}, {error.message}", param=param) from error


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
            frames += wire.frame(self._head | {"choices": [], "usage": reply["usage"]})
        return frames + "data: [DONE]\n\n"

    def error(self, error: ApiError) -> str:
        return wire.frame({"error": error.for_openai()})

    def _chunk(self, delta: Data, ending: str | None = None, **more: Data) -> str:
        # Clients join the strings of all deltas, so the role is said once.
        delta, self._role = self._role | delta, {}
        choice = {"index": 0, "delta": delta, "finish_reason": ending, "logprobs": None}
        usage = {"usage": None} if self._include_usage else {}
        return wire.frame({**self._head, "choices": [choice], **usage, **more})
