"""The backend for Ollama."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass

from tercel._settings import env_count, require_count
from tercel.backends._base import DEFAULT_MAX_OUTPUT_TOKENS, Capabilities, Chunk, Request
from tercel.backends._framing import Json, ndjson, objects, optional, required
from tercel.backends._json_value import until_value_ends
from tercel.backends._ollama_odds import split_tokens
from tercel.backends._refusals import Hints, Refusal
from tercel.backends._server import (
    Learned,
    ServerBackend,
    ServerReport,
    environment,
    require_name,
)
from tercel.backends._transport import Call, Deadline
from tercel.errors import BackendError
from tercel.messages import Usage
from tercel.models import GENERIC, Profile, find_profile
from tercel.wire import DEFAULT_MAX_REPLY_BYTES, Address

logger = logging.getLogger("tercel")

_DEFAULT_PORT = 11434
_MAX_RIVALS = 20
_FIRST_WITH_ODDS = (0, 12, 11)
_UPGRADE = "upgrade Ollama: this release reports no odds, and may cut a long prompt silently."
_OVERFLOW = "shorten the history or the tools, or raise TERCEL_CONTEXT (num_ctx= in Python)."


@dataclass(frozen=True)
class _Shown:
    """What `/api/show` says of the model."""

    profile: Profile
    stop: tuple[str, ...]
    is_gguf: bool
    is_remote: bool


class OllamaBackend(ServerBackend):
    """A model on an Ollama server.

    A family that tercel has a template for gets raw prompts, and is decoded from its odds. Any
    other goes through Ollama's own template, under a JSON Schema.

    Args:
        model: the model's name, as `ollama list` shows it.
        host: the server's address; `OLLAMA_HOST`, or else port 11434 of this machine.
        timeout: seconds for one whole call; `TERCEL_BACKEND_TIMEOUT`, or else 300.
        num_ctx: the context window in tokens; `TERCEL_CONTEXT`, or else the server's choice.
        keep_alive: how long the model stays loaded, such as `"30m"`; by default five minutes.
        api_key: for a proxy in front of the server; `TERCEL_BACKEND_API_KEY`, or else none.
        profile: the model's profile, where neither its name nor its metadata gives it away.
        max_output_tokens: the longest reply.
        max_reply_bytes: the most that is read from the server for one request.
    """

    def __init__(
        self,
        model: str,
        host: str | None = None,
        *,
        timeout: float | None = None,
        seed: int = 0,
        num_ctx: int | None = None,
        keep_alive: str | float | None = None,
        api_key: str | None = None,
        profile: Profile | None = None,
        max_output_tokens: int = DEFAULT_MAX_OUTPUT_TOKENS,
        max_reply_bytes: int = DEFAULT_MAX_REPLY_BYTES,
    ) -> None:
        self.model = require_name(model)
        self._num_ctx = (
            env_count("TERCEL_CONTEXT") if num_ctx is None else require_count("num_ctx", num_ctx)
        )
        self._keep_alive = keep_alive
        host = environment("OLLAMA_HOST") if host is None else host
        super().__init__(
            Address.parse(host, default_port=_DEFAULT_PORT, drop=("/v1", "/api")),
            Hints(
                unreachable="start it with `ollama serve`, or correct OLLAMA_HOST.",
                no_model=f"run `ollama pull {self.model}`.",
                overflow=_OVERFLOW,
            ),
            api_key=api_key,
            timeout=timeout,
            seed=seed,
            profile=profile,
            max_output_tokens=max_output_tokens,
            max_reply_bytes=max_reply_bytes,
        )
        self._shown: Learned[_Shown] = Learned()
        self._has_odds: Learned[bool] = Learned()

    @property
    def name(self) -> str:
        return f"ollama:{self.model}"

    @property
    def capabilities(self) -> Capabilities:
        if self.profile.template is None or self._show().is_remote:
            return Capabilities(schema=True)
        return Capabilities(raw=True, odds=self._has_odds.get(self._ask_for_odds), schema=True)

    @property
    def profile(self) -> Profile:
        return self._profile or self._show().profile

    def generate(self, request: Request) -> Generator[Chunk, None, None]:
        chunks = self._generate(request)
        return chunks if request.schema is None else until_value_ends(chunks)

    def check(self, timeout: float | None = None) -> ServerReport:
        deadline = self._transport.deadline(timeout)
        version = self._version(deadline)
        shown = self._ask_about_model(deadline)
        advice = []
        if (release := _release(version)) and release < _FIRST_WITH_ODDS:
            advice.append(_UPGRADE)
        if shown.is_remote:
            advice.append("this model runs off the machine: pull a local one to keep prompts here.")
        server = f"Ollama {version}".strip()
        summary = f"{server} at {self.base_url} has {self.model}; profile {shown.profile.name}"
        return ServerReport(summary, tuple(advice))

    def models(self) -> list[str]:
        """The names of the models that the server has."""
        reply = self._transport.fetch(Call("/api/tags", None, self._transport.deadline()))
        return [required(model, "name", str) for model in objects(reply, "models")]

    def close(self) -> None:
        self._shown.set(None)
        self._has_odds.set(None)
        super().close()

    def _generate(self, request: Request) -> Generator[Chunk, None, None]:
        ends = self.profile.stop if request.odds else ()
        with closing(self._events(request)) as events:
            for event in events:
                done = required(event, "done", bool)
                text = _text(event)
                if request.odds and (entries := objects(event, "logprobs")):
                    yield from split_tokens(text, entries, ends)
                elif request.odds and text:
                    raise self._without_odds()
                elif text:
                    yield Chunk(text)
                if done:
                    yield self._last_chunk(event)

    def _events(self, request: Request) -> Generator[Json, None, None]:
        deadline = self._transport.deadline()
        options: Json = {
            "temperature": 0,
            "top_k": 1,
            "top_p": 1,
            "repeat_penalty": 1.0,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "seed": self._seed,
            "num_predict": request.max_tokens,
            "stop": [] if request.odds else list(request.stop),
        }
        if request.prompt is None:  # Ours replace the stop words that the template relies on.
            options["stop"] = list(dict.fromkeys([*request.stop, *self._show(deadline).stop]))
        if self._num_ctx is not None:
            options["num_ctx"] = self._num_ctx
        route, body = _conversation(request)
        body |= {"model": self.model, "options": options, "stream": True, "think": False}
        body |= {"truncate": False, "shift": False}
        if request.schema is not None:
            body["format"] = request.schema
        if request.odds:
            body |= {"logprobs": True, "top_logprobs": min(request.odds, _MAX_RIVALS)}
        if self._keep_alive is not None:
            body["keep_alive"] = self._keep_alive
        call = Call(route, body, deadline)
        return self._transport.events(call, ndjson, lambda event: event.get("done") is True)

    def _last_chunk(self, event: Json) -> Chunk:
        usage = Usage(
            prompt_tokens=optional(event, "prompt_eval_count", int),
            completion_tokens=optional(event, "eval_count", int),
        )
        # A release that ignores `truncate` cuts the prompt to exactly the window.
        if self._num_ctx is not None and usage.prompt_tokens >= self._num_ctx:
            detail = f"the prompt fills the context window of {self._num_ctx} tokens."
            raise BackendError("E_CONTEXT_OVERFLOW", detail, hint=_OVERFLOW)
        cut = optional(event, "done_reason", str) == "length"
        return Chunk(finish="length" if cut else "stop", usage=usage)

    def _without_odds(self) -> BackendError:
        self._has_odds.set(False)
        return BackendError(
            "E_BACKEND_PROTOCOL",
            "the server left out the odds that its version promises.",
            hint="try again: this backend now uses a JSON Schema instead.",
        )

    def _ask_for_odds(self) -> bool:
        # A trial would push the tools out of the server's cache, so the version is asked first.
        release = _release(self._version(self._transport.deadline()))
        if release and (release < _FIRST_WITH_ODDS or self._show().is_gguf):
            return release >= _FIRST_WITH_ODDS
        trial = Request(prompt="1, 2, 3,", max_tokens=2, odds=1)
        try:
            return any(objects(event, "logprobs") for event in list(self._events(trial)))
        except Refusal as error:
            if error.fields.isdisjoint({"logprobs", "top_logprobs"}):
                raise
            return False

    def _version(self, deadline: Deadline) -> str:
        return optional(self._describe(Call("/api/version", None, deadline)), "version", str)

    def _show(self, deadline: Deadline | None = None) -> _Shown:
        return self._shown.get(
            lambda: self._ask_about_model(deadline or self._transport.deadline())
        )

    def _ask_about_model(self, deadline: Deadline) -> _Shown:
        reply = self._describe(Call("/api/show", {"model": self.model}, deadline))
        details, info = optional(reply, "details", dict), optional(reply, "model_info", dict)
        name, basename, finetune, architecture = (
            optional(info, f"general.{key}", str)
            for key in ("name", "basename", "finetune", "architecture")
        )
        is_remote = bool(optional(reply, "remote_host", str))
        if is_remote:
            logger.warning("prompts leave this machine: Ollama runs %s elsewhere.", self.model)
        hints = (self.model, name, f"{basename}-{finetune}".strip("-"), architecture)
        return _Shown(
            profile=self._profile or (GENERIC if is_remote else find_profile(*hints)),
            stop=_stop_words(optional(reply, "parameters", str)),
            is_gguf=optional(details, "format", str) == "gguf",
            is_remote=is_remote,
        )

    def _describe(self, call: Call) -> Json:
        """Ask a route that a gateway in front of Ollama might not pass on."""
        try:
            return self._transport.fetch(call)
        except Refusal as error:
            if not error.no_route:
                raise
            return {}


def _conversation(request: Request) -> tuple[str, Json]:
    if request.prompt is not None:
        return "/api/generate", {"prompt": request.prompt, "raw": True}
    turns = [{"role": message.role, "content": message.content} for message in request.messages]
    match request.messages:
        case [user] if user.role == "user":
            return "/api/generate", {"prompt": user.content}
        case [system, user] if (system.role, user.role) == ("system", "user"):
            return "/api/generate", {"system": system.content, "prompt": user.content}
    return "/api/chat", {"messages": turns}


def _text(event: Json) -> str:
    if "message" in event:
        return optional(required(event, "message", dict), "content", str)
    return required(event, "response", str)


def _release(version: str) -> tuple[int, ...] | None:
    """The numbers of a version. A build from source calls itself 0.0.0, which says nothing."""
    match = re.match(r"v?(\d{1,9})\.(\d{1,9})\.(\d{1,9})", version)
    numbers = tuple(map(int, match.groups())) if match else ()
    return numbers if any(numbers) else None


def _stop_words(parameters: str) -> tuple[str, ...]:
    words = []
    for quoted in re.findall(r'^stop +(".+")$', parameters, re.MULTILINE):
        with suppress(ValueError):
            words.append(json.loads(quoted))
    return tuple(words)
