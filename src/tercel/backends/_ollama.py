"""The backend for Ollama."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Unpack

from tercel.backends import _replies
from tercel.backends._base import Candidate, Capabilities, Chunk, Request, count_setting
from tercel.backends._llama import GREEDY
from tercel.backends._replies import Json, Refusal, logprob, objects, optional, required
from tercel.backends._server import ServerBackend, ServerOptions, ServerReport, environment, learned
from tercel.errors import BackendError
from tercel.messages import Message, Usage
from tercel.models import GENERIC, Profile, find_profile
from tercel.wire import Address

logger = logging.getLogger("tercel")

_MAX_RIVALS = 20
_FIRST_WITH_ODDS = (0, 12, 11)
# From here on, a request whose `shift` differs from the last one's reloads the model.
_FIRST_WITH_FIXED_SHIFT = (0, 30, 0)
_START = "start it with `ollama serve`, or correct OLLAMA_HOST."
_UPGRADE = "upgrade Ollama: this release reports no odds, and may cut a long prompt silently."
_OVERFLOW = "shorten the history or the tools, or raise TERCEL_CONTEXT (num_ctx= in Python)."
_BROKEN = "\ufffd"
_LETTER = re.compile(r"[^\x00-\x7f]")
_CONTROL = re.compile(r"<[|｜][^<>]+>|<\w+\|>|</?s>|<(bos|eos|pad|unk|(start|end)_of_\w+)>")


@dataclass(frozen=True)
class _ModelInfo:
    """What `/api/show` says of the model. `bos` is the token that a raw prompt must spell out."""

    profile: Profile
    stop: tuple[str, ...]
    is_gguf: bool
    is_remote: bool
    always_thinks: bool
    bos: str


class OllamaBackend(ServerBackend):
    """A model on an Ollama server.

    A family that tercel has a template for gets raw prompts, and is decoded from its odds. Any
    other goes through Ollama's own template, under a JSON Schema.

    Args:
        model: the model's name, as `ollama list` shows it.
        host: the server's address; `OLLAMA_HOST`, or else port 11434 of this machine.
        num_ctx: the context window in tokens; `TERCEL_CONTEXT`, or else the server's choice.
        keep_alive: how long the model stays loaded, such as `"30m"`; by default five minutes.
    """

    _PROVIDER = "ollama"

    def __init__(
        self,
        model: str,
        host: str | None = None,
        *,
        num_ctx: int | None = None,
        keep_alive: str | float | None = None,
        **options: Unpack[ServerOptions],
    ) -> None:
        self.model = self._require_name(model)
        self._num_ctx = count_setting("num_ctx", num_ctx, variable="TERCEL_CONTEXT")
        self._keep_alive = keep_alive
        host = environment("OLLAMA_HOST") if host is None else host
        address = Address.parse(host, default_port=11434, drop=("/v1", "/api"))
        hints = _replies.Hints(_START, f"run `ollama pull {self.model}`.", _OVERFLOW)
        super().__init__(address, hints, options)

    @property
    def name(self) -> str:
        return f"ollama:{self.model}"

    @property
    def capabilities(self) -> Capabilities:
        if self.profile.template is None or self._show().is_remote:
            return Capabilities(schema=True)
        return Capabilities(raw=True, odds=self._has_odds(), schema=True)

    @property
    def profile(self) -> Profile:
        return self._profile or self._show().profile

    def render(self, messages: Sequence[Message]) -> str:
        return self._show().bos + super().render(messages)

    def generate(self, request: Request) -> Generator[Chunk, None, None]:
        chunks = self._generate(request)
        return chunks if request.schema is None else _replies.until_value_ends(chunks)

    def _report(self) -> ServerReport:
        server, shown = f"Ollama {self._version()}".strip(), self._show()
        advice = [_UPGRADE] if () < self._release() < _FIRST_WITH_ODDS else []
        if shown.is_remote:
            advice.append("this model runs off the machine: pull a local one to keep prompts here.")
        summary = f"{server} at {self.base_url} has {self.model}; profile {shown.profile.name}"
        return ServerReport(summary, advice)

    def models(self) -> list[str]:
        """The names of the models that the server has."""
        models = objects(self._transport.fetch("/api/tags"), "models")
        return [required(model, "name", str) for model in models]

    def _generate(self, request: Request) -> Generator[Chunk, None, None]:
        ends = self.profile.stop if request.odds else ()
        with closing(self._events(request)) as events:
            for event in events:
                done, text = required(event, "done", bool), _text(event)
                if request.odds and (entries := objects(event, "logprobs")):
                    yield from _split_tokens(text, entries, ends)
                elif request.odds and text:
                    self._facts["_has_odds"] = False
                    detail = "the server left out the odds that its version promises."
                    hint = "try again: this backend now uses a JSON Schema instead."
                    raise BackendError("E_BACKEND_PROTOCOL", detail, hint=hint)
                elif text:
                    yield Chunk(text)
                if done:
                    yield self._last_chunk(event)

    def _events(self, request: Request) -> Generator[Json, None, None]:
        options: Json = {**GREEDY, "presence_penalty": 0, "frequency_penalty": 0}
        options |= {"seed": self._seed, "num_predict": request.max_tokens}
        options["stop"] = [] if request.odds else list(request.stop)
        if self._num_ctx is not None:
            options["num_ctx"] = self._num_ctx
        route, body = _conversation(request)
        body |= {"model": self.model, "options": options, "stream": True}
        body |= {"think": False, "truncate": False}
        if request.prompt is None:
            shown = self._show()
            # Ours replace the stop words that the template relies on.
            options["stop"] = list(dict.fromkeys([*request.stop, *shown.stop]))
            # Ollama sets reasoning apart only if it was asked for. A schema leaves no room for any.
            body["think"] = shown.always_thinks and request.schema is None
        if self._release() < _FIRST_WITH_FIXED_SHIFT:
            body["shift"] = False
        if request.schema is not None:
            body["format"] = request.schema
        if request.odds:
            body |= {"logprobs": True, "top_logprobs": min(request.odds, _MAX_RIVALS)}
        if self._keep_alive is not None:
            body["keep_alive"] = self._keep_alive
        return self._transport.events(route, body, _replies.ndjson, "done")

    def _last_chunk(self, event: Json) -> Chunk:
        """Raises if the server dropped part of the prompt, which it does not report."""
        read, written = (optional(event, n, int) for n in ("prompt_eval_count", "eval_count"))
        release, window = self._release(), self._num_ctx
        shifts = release >= _FIRST_WITH_FIXED_SHIFT
        if shifts or () < release < _FIRST_WITH_ODDS:
            window = self._window() or window
        # A release that ignores `truncate` cuts the prompt to exactly the window.
        if window and read + (written if shifts else 1) > window:
            detail = f"the prompt and the reply overflow the context window of {window} tokens."
            raise BackendError("E_CONTEXT_OVERFLOW", detail, hint=_OVERFLOW)
        usage = Usage(prompt_tokens=read, completion_tokens=written)
        cut = optional(event, "done_reason", str) == "length"
        return Chunk(finish="length" if cut else "stop", usage=usage)

    @learned
    def _has_odds(self) -> bool:
        # A trial would push the tools out of the server's cache, so the version is asked first.
        release = self._release()
        if release and (release < _FIRST_WITH_ODDS or self._show().is_gguf):
            return release >= _FIRST_WITH_ODDS
        trial = Request(prompt="1, 2, 3,", max_tokens=2, odds=1)
        try:
            return any(objects(event, "logprobs") for event in list(self._events(trial)))
        except Refusal as error:
            if error.fields.isdisjoint({"logprobs", "top_logprobs"}):
                raise
            return False

    @learned
    def _window(self) -> int:
        """The context window of the model as it is loaded, or 0 if the server does not say."""
        names = {self.model.lower(), f"{self.model}:latest".lower()}
        with suppress(Refusal):  # A gateway may keep this route to itself.
            for model in objects(self._transport.fetch("/api/ps"), "models"):
                if optional(model, "name", str).lower() in names:
                    return optional(model, "context_length", int)
        return 0

    def _release(self) -> tuple[int, ...]:
        """The version's numbers. A build from source calls itself 0.0.0, which says nothing."""
        match = re.match(r"v?(\d{1,9})\.(\d{1,9})\.(\d{1,9})", self._version())
        numbers = tuple(map(int, match.groups())) if match else ()
        return numbers if any(numbers) else ()

    @learned
    def _version(self) -> str:
        return optional(self._describe("/api/version"), "version", str)

    @learned
    def _show(self) -> _ModelInfo:
        reply = self._describe("/api/show", {"model": self.model})
        details, info = optional(reply, "details", dict), optional(reply, "model_info", dict)
        keys = ("name", "basename", "finetune", "architecture")
        name, basename, finetune, architecture = (optional(info, f"general.{k}", str) for k in keys)
        if is_remote := bool(optional(reply, "remote_host", str)):
            logger.warning("prompts leave this machine: Ollama runs %s elsewhere.", self.model)
        hints = (self.model, name, f"{basename}-{finetune}".strip("-"), architecture)
        sized = f"{architecture}@{optional(details, 'parameter_size', str)}"
        profile = GENERIC if is_remote else find_profile(*hints, sized)
        if always_thinks := _always_thinks(reply, hints):
            profile = replace(profile, template=None)
        # Gemma 4's files leave this token to the template, where other families' add it.
        lacks_bos = architecture == "gemma4" and not info.get("tokenizer.ggml.add_bos_token")
        return _ModelInfo(
            profile=self._profile or profile,
            stop=tuple(_stop_words(optional(reply, "parameters", str))),
            is_gguf=optional(details, "format", str) == "gguf",
            is_remote=is_remote,
            always_thinks=always_thinks,
            bos="<bos>" if lacks_bos else "",
        )

    def _describe(self, route: str, body: Json | None = None) -> Json:
        """Ask a route that a gateway in front of Ollama might not pass on."""
        try:
            return self._transport.fetch(route, body)
        except Refusal as error:
            if not error.no_route:
                raise
            return {}


def _conversation(request: Request) -> tuple[str, Json]:
    if request.prompt is not None:
        return "/api/generate", {"prompt": request.prompt, "raw": True}
    match request.messages:
        case [Message(role="user") as user]:
            return "/api/generate", {"prompt": user.content}
        case [Message(role="system") as system, Message(role="user") as user]:
            return "/api/generate", {"system": system.content, "prompt": user.content}
    turns = [{"role": message.role, "content": message.content} for message in request.messages]
    return "/api/chat", {"messages": turns}


def _text(event: Json) -> str:
    if "message" in event:
        return optional(required(event, "message", dict), "content", str)
    return required(event, "response", str)


def _always_thinks(shown: Json, names: Sequence[str]) -> bool:
    """Whether the model reasons whatever `think` says. Only recent releases report that."""
    if "thinking" not in optional(shown, "capabilities", list):
        return False
    if settings := optional(optional(shown, "thinking", dict), "values", list):
        return False not in settings
    template = optional(shown, "template", str)
    has_no_switch = "<think>" in template and not re.search(r"\.Think\b|enable_thinking", template)
    return has_no_switch or any("thinking" in name.lower() for name in names)


def _stop_words(parameters: str) -> Iterator[str]:
    for quoted in re.findall(r'^stop +(".+")$', parameters, re.MULTILINE):
        with suppress(ValueError):
            yield json.loads(quoted)


def _split_tokens(text: str, entries: list[Json], ends: Collection[str]) -> Iterator[Chunk]:
    """Share an event's `text` among its `entries`. `ends` are the model's end-of-turn tokens.

    Ollama's `logprobs` differ from llama.cpp's. One event may hold several tokens. A token that is
    part of a letter has U+FFFD for its text and even for its bytes, so only the event's own text
    shows the letter. Control tokens are spelled out, and the last token is not reported at all.
    """
    groups: list[list[Json]] = []
    for broken, run in groupby(entries, lambda entry: _BROKEN in _token(entry)):
        members = list(run)
        groups += [members] if broken else [[entry] for entry in members]
    if (texts := _cut_into(text, [_token(group[0]) for group in groups])) is None:
        yield Chunk(text)  # The cap fell inside a letter, and the server dropped its bytes.
        return

    def shown(token: str) -> str:
        return "" if token in ends or _CONTROL.fullmatch(token) else token

    for group, written in zip(groups, texts, strict=True):
        chosen = Candidate(shown(written), sum(logprob(entry) for entry in group))
        # The rivals of a letter's first token are alternatives to the letter.
        rivals = (
            Candidate(shown(token), logprob(rival))
            for rival in objects(group[0], "top_logprobs")
            if _BROKEN not in (token := _token(rival)) and token != written
        )
        yield Chunk(chosen.text, odds=(chosen, *rivals))


def _cut_into(text: str, tokens: list[str]) -> list[str] | None:
    """Cut `text` into `tokens`, of which a broken one stands for at least one whole letter."""
    texts, start = [], 0
    for token, following in zip(tokens, [*tokens[1:], None], strict=True):
        if _BROKEN not in token:
            end = start + len(token) if text.startswith(token, start) else -1
        elif letter := _LETTER.search(text, start):
            end = len(text) if following is None else text.find(following, letter.end())
        else:
            end = -1
        if end < 0:
            return None
        texts.append(text[start:end])
        start = end
    return texts if start == len(text) else None


def _token(entry: Json) -> str:
    return optional(entry, "token", str)
