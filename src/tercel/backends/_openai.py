"""The backend for servers that speak OpenAI's API: vLLM, LM Studio and many more.

No two take quite the same requests. Each request is first sent in its fullest form; when the
server refuses, the dialect gives way on the point at fault, and the one that works is remembered.
"""

from __future__ import annotations

import re
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, Literal, get_args

from tercel.backends._base import Capabilities, Chunk, Request
from tercel.backends._framing import Json, objects, required, sse, until_value_ends
from tercel.backends._openai_reply import read_reply
from tercel.backends._refusals import Hints, Refusal
from tercel.backends._server import (
    Learned,
    ServerBackend,
    ServerReport,
    environment,
    require_name,
)
from tercel.backends._transport import Call, Deadline
from tercel.errors import TercelConfigError
from tercel.messages import Message
from tercel.models import Profile, find_profile
from tercel.wire import DEFAULT_MAX_REPLY_BYTES, Address

Mode = Literal["auto", "schema", "tools", "text"]

_DEFAULT_PORT = 8000
_OPENAI = "https://api.openai.com"
_MAX_LISTED_MODELS = 8
# The statuses with which servers turn down a request's form; 200 is an error inside a reply.
_REJECTED = (200, 400, 415, 422, 500, 501)
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_WRAPPER = re.compile(r'\s*\{\s*"value"\s*:\s*')

# No model would write this word unless it were made to.
_SCHEMA_TRIAL = Request(
    messages=(Message("user", "Reply in JSON."),),
    schema={"type": "array", "items": {"enum": ["zq"]}, "minItems": 1, "maxItems": 1},
    max_tokens=24,
)
_TOOLS_TRIAL = Request(
    messages=(Message("user", "Call the ping function."),),
    tools=(
        {
            "name": "ping",
            "description": "Send a ping.",
            "parameters": {"type": "object", "properties": {}},
        },
    ),
    max_tokens=64,
)
_TEXT_TRIAL = Request(messages=(Message("user", "Hello."),), max_tokens=1)


@dataclass(frozen=True)
class _Dialect:
    """How one server departs from the fullest form of a request.

    `thinks` is for one that has sent `reasoning_content` in spite of `chat_template_kwargs`. Only
    that gets `reasoning_effort`, which makes Ollama pass off a model's reasoning as its answer.
    """

    unknown_fields: frozenset[str] = frozenset()
    cap_field: str = "max_tokens"
    needs_object: bool = False
    chat_only: bool = False
    takes_strict: bool = True
    thinks: bool = False

    def wraps(self, request: Request) -> bool:
        return self.needs_object and _has_other_root(request)


class OpenAIBackend(ServerBackend):
    """A model on a server with OpenAI's chat completions API.

    Args:
        model: the model's name, as the server lists it.
        base_url: the API's address, or else `OPENAI_BASE_URL`. With no path, `/v1` is added.
        api_key: the server's key. By default `OPENAI_API_KEY` if that is meant for this server,
            and otherwise `TERCEL_BACKEND_API_KEY`.
        timeout: seconds for one whole call; `TERCEL_BACKEND_TIMEOUT`, or else 300.
        mode: how calls are asked for: under a JSON Schema, as native tools, or as plain text.
            `auto` tries them in that order, once. By default `TERCEL_OPENAI_MODE`, or else `auto`.
        profile: the model's profile, where its name does not give it away.
        max_output_tokens: the longest reply; `TERCEL_MAX_OUTPUT_TOKENS`, or else 512.
        max_reply_bytes: the most that is read from the server for one request.
    """

    _PROVIDER = "openai"

    def __init__(
        self,
        model: str,
        base_url: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float | None = None,
        seed: int = 0,
        mode: Mode | None = None,
        profile: Profile | None = None,
        max_output_tokens: int | None = None,
        max_reply_bytes: int = DEFAULT_MAX_REPLY_BYTES,
    ) -> None:
        self.model = require_name(model)
        self._choice = mode or environment("TERCEL_OPENAI_MODE") or "auto"
        if self._choice not in get_args(Mode):
            raise TercelConfigError(
                f"the mode must be one of {', '.join(get_args(Mode))}, not {self._choice!r}."
            )
        address = _address(environment("OPENAI_BASE_URL") if base_url is None else base_url)
        super().__init__(
            address,
            Hints(
                unreachable="start the server, or correct the address.",
                no_model=f"use one of the names listed at {address}/models.",
                overflow="shorten the history or the tools, or give the server a larger context.",
            ),
            api_key=_openai_key(address) if api_key is None else api_key,
            timeout=timeout,
            seed=seed,
            profile=profile,
            max_output_tokens=max_output_tokens,
            max_reply_bytes=max_reply_bytes,
        )
        self._dialect = _Dialect()
        self._mode: Learned[str] = Learned()

    @property
    def name(self) -> str:
        return f"openai:{self.model}@{self.base_url}"

    @property
    def capabilities(self) -> Capabilities:
        mode = self._mode.get(self._find_mode) if self._choice == "auto" else self._choice
        return Capabilities(schema=mode == "schema", tools=mode == "tools")

    @property
    def profile(self) -> Profile:
        return self._profile or find_profile(self.model)

    def generate(self, request: Request) -> Generator[Chunk, None, None]:
        return self._generate(request, self._transport.deadline())

    def check(self, timeout: float | None = None) -> ServerReport:
        names = self._list(self._transport.deadline(timeout))
        advice = []
        if self.model not in names:
            listed = ", ".join(names[:_MAX_LISTED_MODELS]) or "no models"
            advice.append(f"the server does not list {self.model}; it lists {listed}.")
        return ServerReport(f"{self.base_url} answers; profile {self.profile.name}", tuple(advice))

    def models(self) -> list[str]:
        """The names of the models that the server lists."""
        return self._list(self._transport.deadline())

    def close(self) -> None:
        self._dialect = _Dialect()
        self._mode.set(None)
        super().close()

    def _list(self, deadline: Deadline) -> list[str]:
        reply = self._transport.fetch(Call("/models", None, deadline))
        return [required(model, "id", str) for model in objects(reply, "data")]

    def _generate(self, request: Request, deadline: Deadline) -> Generator[Chunk, None, None]:
        dialect = self._dialect
        while True:
            route, body = self._write(request, dialect)
            with closing(self._transport.events(Call(route, body, deadline), sse)) as events:
                try:
                    first = list(islice(events, 1))
                except Refusal as error:
                    dialect = self._give_way(dialect, request, body, error)
                    continue
                self._dialect = dialect
                chunks = read_reply(chain(first, events), request, self._note_thinking)
                if request.schema is not None:
                    chunks = until_value_ends(chunks)
                yield from _unwrap(chunks) if dialect.wraps(request) else chunks
                return

    def _note_thinking(self) -> None:
        if self.profile.template_options.get("enable_thinking") is False:
            self._dialect = replace(self._dialect, thinks=True)

    def _write(self, request: Request, dialect: _Dialect) -> tuple[str, Json]:
        body: Json = {"model": self.model, dialect.cap_field: request.max_tokens, "stream": True}
        body |= {k: v for k, v in self._extras(dialect).items() if k not in dialect.unknown_fields}
        if request.stop:
            body["stop"] = list(request.stop)
        if request.schema is not None:
            schema = _wrap(request.schema) if dialect.wraps(request) else request.schema
            named: Json = {"name": "reply", "schema": schema}
            if dialect.takes_strict and schema.get("type") == "object":
                with suppress(_NotStrict):
                    named |= {"schema": _strict(schema), "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        if request.tools:
            body["tools"] = [{"type": "function", "function": tool} for tool in request.tools]
        if request.prompt is not None and not dialect.chat_only:
            body.pop("chat_template_kwargs", None)
            body.pop("reasoning_effort", None)
            return "/completions", body | {"prompt": request.prompt}
        messages = request.messages if request.prompt is None else [Message("user", request.prompt)]
        return "/chat/completions", body | {"messages": [m.to_dict() for m in messages]}

    def _extras(self, dialect: _Dialect) -> Json:
        """The fields that a request can do without. A model's files may override any default."""
        return {
            "temperature": 0,
            "top_p": 1,
            "top_k": 1,
            "repeat_penalty": 1.0,
            "repetition_penalty": 1.0,
            "seed": self._seed,
            "stream_options": {"include_usage": True},
            "chat_template_kwargs": dict(self.profile.template_options),
            **({"reasoning_effort": "none"} if dialect.thinks else {}),
        }

    def _give_way(
        self, dialect: _Dialect, request: Request, body: Json, error: Refusal
    ) -> _Dialect:
        """The dialect to try after `error`, which is raised if there is none."""
        raw = request.prompt is not None and not dialect.chat_only
        if raw and error.no_route:
            return replace(dialect, chat_only=True)
        if not _is_rejection(error):
            raise error
        if unknown := error.fields.intersection(self._extras(dialect)):
            return replace(dialect, unknown_fields=dialect.unknown_fields | unknown)
        if error.fields >= {"max_tokens", "max_completion_tokens"}:
            return replace(dialect, cap_field="max_completion_tokens")
        if _has_other_root(request) and not dialect.needs_object:
            return replace(dialect, needs_object=True)
        # A refusal of either of these need not name its field.
        if "reasoning_effort" in body:
            return replace(dialect, unknown_fields=dialect.unknown_fields | {"reasoning_effort"})
        if "strict" in body.get("response_format", {}).get("json_schema", ()):
            return replace(dialect, takes_strict=False)
        raise error

    def _find_mode(self) -> str:
        deadline = self._transport.deadline()
        if chunks := self._try(_SCHEMA_TRIAL, deadline):
            text = "".join("".join(chunk.text for chunk in chunks).split())
            # A model that thinks first may spend the whole trial on that.
            if text == '["zq"]' or (chunks[-1].finish == "length" and '["zq"]'.startswith(text)):
                return "schema"
        if any(chunk.calls for chunk in self._try(_TOOLS_TRIAL, deadline)):
            return "tools"
        if not chunks:  # A server that refuses everything has not shown what it takes.
            list(self._generate(_TEXT_TRIAL, deadline))
        return "text"

    def _try(self, trial: Request, deadline: Deadline) -> list[Chunk]:
        try:
            return list(self._generate(trial, deadline))
        except Refusal as error:
            if not _is_rejection(error):
                raise
            return []


def _is_rejection(error: Refusal) -> bool:
    return error.status in _REJECTED and error.code == "E_BACKEND_HTTP" and not error.no_model


def _address(text: str) -> Address:
    if isinstance(text, str) and not text.strip():
        raise TercelConfigError(
            "an OpenAI-compatible server needs an address.",
            hint="write openai:NAME@URL, pass base_url=, or set OPENAI_BASE_URL.",
        )
    address = Address.parse(text, default_port=_DEFAULT_PORT, drop=("/chat/completions",))
    return replace(address, path=address.path or "/v1")


def _openai_key(address: Address) -> str | None:
    """`OPENAI_API_KEY`, if `address` is the server that OpenAI's own client would send it to."""
    with suppress(TercelConfigError):
        if address.origin == _address(environment("OPENAI_BASE_URL") or _OPENAI).origin:
            return environment("OPENAI_API_KEY") or None
    return None


def _has_other_root(request: Request) -> bool:
    return request.schema is not None and request.schema.get("type") != "object"


class _NotStrict(Exception):
    """OpenAI's strict mode cannot express a schema."""


def _strict(schema: Any) -> Json:
    """`schema` for strict mode, where each value has a type and each object all of its members."""
    if not isinstance(schema, Mapping):
        raise _NotStrict
    node = dict(schema)
    if "enum" in node and "type" not in node:
        if not set(map(type, node["enum"])) <= _TYPES.keys():
            raise _NotStrict
        names = list(dict.fromkeys(_TYPES[type(value)] for value in node["enum"]))
        node["type"] = names if len(names) > 1 else names[0]
    if not node.keys() & {"type", "anyOf", "$ref"}:
        raise _NotStrict
    types = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    if "object" in types:
        has_all = node.get("properties", {}).keys() == set(node.get("required", ()))
        if not has_all or node.get("additionalProperties") is not False:
            raise _NotStrict
    if "array" in types:
        node["items"] = _strict(node.get("items"))
    if "anyOf" in node:
        node["anyOf"] = list(map(_strict, node["anyOf"]))
    for key in node.keys() & {"properties", "$defs"}:
        node[key] = {name: _strict(member) for name, member in node[key].items()}
    return node


def _wrap(schema: Mapping[str, Any]) -> Json:
    inner = dict(schema)
    definitions = {"$defs": inner.pop("$defs")} if "$defs" in inner else {}
    wrapper = {"type": "object", "properties": {"value": inner}, "required": ["value"]}
    return {**wrapper, "additionalProperties": False, **definitions}


def _unwrap(chunks: Generator[Chunk, None, None]) -> Generator[Chunk, None, None]:
    parts = []
    for chunk in chunks:
        parts.append(chunk.text)
        if chunk.finish is None:
            continue
        text = "".join(parts)
        if opening := _WRAPPER.match(text):
            text = text[opening.end() :]
            text = text.removesuffix("}").rstrip() if chunk.finish == "stop" else text
        yield replace(chunk, text=text)
