"""OpenAI's chat completions and its list of models. They store nothing, and run no tool."""

from __future__ import annotations

import secrets
import time
from functools import partial

from fastapi import Request, Response

from tercel._settings import Limits
from tercel.daemon._daemon import Daemon, daemon_of
from tercel.daemon._http import ApiError, Data, JsonReply, invalid_chat, openai_error
from tercel.daemon._job_response import JobResponse
from tercel.daemon._jobs import Job
from tercel.daemon.openai import _wire as wire
from tercel.daemon.openai._request import ClientTools, check_order, read_format
from tercel.daemon.openai._turn import Outcome, Step, take_step
from tercel.daemon.turns import check_history
from tercel.errors import TercelConfigError
from tercel.messages import Message, TextDelta, as_messages

router = wire.new_router()

_MAX_STOPS = 16
_MAX_STOP_CHARS = 256


@router.post("/chat/completions", response_model=wire.Completion, responses=wire.MAY_STREAM)
async def create_completion(request: Request, body: wire.CompletionRequest) -> Response:
    """The next message of a conversation: an answer, or calls for the client to run."""
    daemon = daemon_of(request)
    name = f"chatcmpl-{secrets.token_hex(12)}"
    head = {"id": name, "created": int(time.time()), "model": daemon.model}  # Each chunk has these.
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
    outcome = take_step(daemon, job, _read_step(body, daemon.limits))
    job.accept()
    return _completion(head, outcome)


def _read_step(body: wire.CompletionRequest, limits: Limits) -> Step:
    _refuse_unsupported(body)
    tools = ClientTools([one.function for one in body.tools], limits)
    given = [_read_message(index, one) for index, one in enumerate(body.messages)]
    check_history(given, limits)
    check_order(messages := as_messages(given), "messages")
    shape, stops = (
        read_format(body.response_format, limits, "response_format"),
        _read_stops(body.stop),
    )
    caps = (cap for cap in (body.max_completion_tokens, body.max_tokens) if cap and cap > 0)
    return Step(
        messages=messages,
        tools=tools,
        choice=body.tool_choice,
        parallel=body.parallel_tool_calls,
        shape=shape,
        max_tokens=next(caps, None),
        stops=() if shape else stops,
    )


def _refuse_unsupported(body: wire.CompletionRequest) -> None:
    if body.n != 1:
        raise invalid_chat(
            '"n" must be 1: decoding is greedy, so all choices would be the same.', param="n"
        )
    if body.logprobs:
        raise invalid_chat(
            '"logprobs" are not given.', 'the reply has "tercel.confidence".', param="logprobs"
        )
    if body.functions:
        raise invalid_chat('"functions" is not read.', 'send them as "tools".', param="functions")
    if body.web_search_options is not None:
        raise invalid_chat(
            '"web_search_options" cannot be met.',
            "offer a tool that searches.",
            param="web_search_options",
        )


def _read_message(index: int, message: wire.CompletionMessage) -> Message:
    content = message.content or message.refusal or ""
    if isinstance(content, list):
        content = [{"text": part.get("refusal"), **part} for part in content]
    try:
        return Message.from_dict(message.model_dump() | {"content": content})
    except TercelConfigError as error:
        raise invalid_chat(
            f"in messages[{index}], {error.message}", param=f"messages[{index}]"
        ) from error


def _read_stops(given: str | list[str]) -> tuple[str, ...]:
    stops = tuple(filter(None, [given] if isinstance(given, str) else given))
    if len(stops) > _MAX_STOPS or any(len(stop) > _MAX_STOP_CHARS for stop in stops):
        raise invalid_chat(
            f'"stop" takes {_MAX_STOPS} texts of up to {_MAX_STOP_CHARS} characters.', param="stop"
        )
    return stops


def _completion(head: Data, outcome: Outcome) -> Data:
    message = Message("assistant", outcome.text, calls=outcome.calls).to_dict() | {"refusal": None}
    if outcome.is_refusal:
        message |= {"content": None, "refusal": outcome.text}
    elif outcome.calls and not outcome.text:
        message["content"] = None
    usage, ending = outcome.turn.usage, outcome.finish_reason
    return head | {
        "object": "chat.completion",
        "choices": [{"index": 0, "message": message, "finish_reason": ending, "logprobs": None}],
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        },
        "tercel": outcome.notes(),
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
            frames += wire.frame(self._head | {"choices": [], "usage": reply["usage"]})
        return frames + "data: [DONE]\n\n"

    def error(self, error: ApiError) -> str:
        return wire.frame(openai_error(error))

    def _chunk(self, delta: Data, ending: str | None = None, **more: Data) -> str:
        # Clients join the strings of all deltas, so the role is said once.
        delta, self._role = self._role | delta, {}
        choice = {"index": 0, "delta": delta, "finish_reason": ending, "logprobs": None}
        usage = {"usage": None} if self._include_usage else {}
        return wire.frame({**self._head, "choices": [choice], **usage, **more})
