"""The backend for servers that speak OpenAI's API: vLLM, LM Studio and many more.

No two take quite the same requests. Each request is first sent in its fullest form. When the
server refuses, the feature at fault is left out, and what was refused is remembered.
"""

from __future__ import annotations

import json
import re
from collections.abc import Generator, Iterable, Mapping, Set
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, Literal, Unpack, get_args

from tercel.backends import _replies
from tercel.backends._base import Capabilities, Chunk, Request
from tercel.backends._llama import GREEDY
from tercel.backends._replies import Json, Refusal, malformed, objects, optional, parse, required
from tercel.backends._server import ServerBackend, ServerOptions, ServerReport, environment, learned
from tercel.errors import TercelConfigError
from tercel.messages import Message, ToolCall, Usage, new_call_id, well_formed
from tercel.models import Profile, find_profile
from tercel.wire import Address, read_json

Mode = Literal["auto", "schema", "tools", "text"]

_OPENAI = "https://api.openai.com"
_MAX_LISTED_MODELS = 8
# What a server may refuse, beside fields: the route for raw text, and a schema that is no object.
_RAW, _ANY_ROOT = "/completions", "any root"
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_WRAPPER = re.compile(r'\s*\{\s*"value"\s*:\s*')

# No model would write this word unless it were made to.
_SCHEMA_TRIAL = Request(
    messages=(Message("user", "Reply in JSON."),),
    schema={"type": "array", "items": {"enum": ["zq"]}, "minItems": 1, "maxItems": 1},
    max_tokens=24,
)
_NO_PARAMETERS = {"type": "object", "properties": {}}
_TOOLS_TRIAL = Request(
    messages=(Message("user", "Call the ping function."),),
    tools=({"name": "ping", "description": "Send a ping.", "parameters": _NO_PARAMETERS},),
    max_tokens=64,
)
_TEXT_TRIAL = Request(messages=(Message("user", "Hello."),), max_tokens=1)


class OpenAIBackend(ServerBackend):
    """A model on a server with OpenAI's chat completions API.

    Args:
        model: the model's name, as the server lists it.
        base_url: the API's address, or else `OPENAI_BASE_URL`. With no path, `/v1` is added.
        mode: how calls are asked for: under a JSON Schema, as native tools, or as plain text.
            `auto` tries them in that order, once. By default `TERCEL_OPENAI_MODE`, or else `auto`.
        options: `api_key` is by default `OPENAI_API_KEY`, if that is meant for this server.
    """

    _PROVIDER = "openai"

    def __init__(
        self,
        model: str,
        base_url: str | None = None,
        *,
        mode: Mode | None = None,
        **options: Unpack[ServerOptions],
    ) -> None:
        self.model = self._require_name(model)
        self._mode = mode or environment("TERCEL_OPENAI_MODE") or "auto"
        if self._mode not in get_args(Mode):
            modes = ", ".join(get_args(Mode))
            raise TercelConfigError(f"the mode must be one of {modes}, not {self._mode!r}.")
        address = _address(environment("OPENAI_BASE_URL") if base_url is None else base_url)
        hints = _replies.Hints(
            unreachable="start the server, or correct the address.",
            no_model=f"use one of the names listed at {address}/models.",
            overflow="shorten the history or the tools, or give the server a larger context.",
        )
        with suppress(TercelConfigError):
            # OpenAI's key goes only to the server that OpenAI's own client would send it to.
            keyed = _address(environment("OPENAI_BASE_URL") or _OPENAI)
            if options.get("api_key") is None and address.origin == keyed.origin:
                options["api_key"] = environment("OPENAI_API_KEY") or None
        super().__init__(address, hints, options)

    @property
    def name(self) -> str:
        return f"openai:{self.model}@{self.base_url}"

    @property
    def capabilities(self) -> Capabilities:
        mode = self._find_mode() if self._mode == "auto" else self._mode
        return Capabilities(schema=mode == "schema", tools=mode == "tools")

    @property
    def profile(self) -> Profile:
        return self._profile or find_profile(self.model)

    def _report(self) -> ServerReport:
        names = self.models()
        listed = ", ".join(names[:_MAX_LISTED_MODELS]) or "no models"
        absent = f"the server does not list {self.model}; it lists {listed}."
        summary = f"{self.base_url} answers; profile {self.profile.name}"
        return ServerReport(summary, [] if self.model in names else [absent])

    def models(self) -> list[str]:
        """The names of the models that the server lists."""
        models = objects(self._transport.fetch("/models"), "data")
        return [required(model, "id", str) for model in models]

    def generate(self, request: Request) -> Generator[Chunk, None, None]:
        refused = self._facts.get("refused", frozenset())
        while True:
            is_wrapped = _ANY_ROOT in refused and _has_other_root(request)
            route, body = self._write(_wrap(request) if is_wrapped else request, refused)
            with closing(self._transport.events(route, body, _replies.sse)) as events:
                try:
                    first = list(islice(events, 1))
                except Refusal as error:
                    refused = refused | self._blame(error, request, body, refused)
                    continue
                self._facts["refused"] = refused
                chunks = read_reply(chain(first, events), request, self._facts)
                if request.schema is not None:
                    chunks = _replies.until_value_ends(chunks)
                yield from _unwrap(chunks) if is_wrapped else chunks
                return

    def _write(self, request: Request, refused: Set[str]) -> tuple[str, Json]:
        is_raw = request.prompt is not None and _RAW not in refused
        cap = "max_completion_tokens" if "max_tokens" in refused else "max_tokens"
        body: Json = {"model": self.model, cap: request.max_tokens, "stream": True}
        body |= {k: v for k, v in self._extras(chat=not is_raw).items() if k not in refused}
        if request.stop:
            body["stop"] = list(request.stop)
        if (schema := request.schema) is not None:
            named: Json = {"name": "reply", "schema": schema}
            if "strict" not in refused and schema.get("type") == "object":
                with suppress(_NotStrict):
                    named |= {"schema": _strict(schema), "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        if request.tools:
            body["tools"] = [{"type": "function", "function": tool} for tool in request.tools]
        if is_raw:
            return _RAW, body | {"prompt": request.prompt}
        messages = request.messages if request.prompt is None else [Message("user", request.prompt)]
        if not self.profile.template_shows_calls:
            messages = [replace(m, content=m.content + _as_text(m.calls)) for m in messages]
        return "/chat/completions", body | {"messages": [m.to_dict() for m in messages]}

    def _extras(self, *, chat: bool) -> Json:
        """The fields that a request can do without."""
        extras: Json = {**GREEDY, "repetition_penalty": 1.0, "seed": self._seed}
        if chat:
            extras["chat_template_kwargs"] = dict(self.profile.template_options)
        # Only for a server that has reasoned in spite of those: given this field, Ollama passes off
        # a model's reasoning as its answer.
        is_off = self.profile.template_options.get("enable_thinking") is False
        if chat and is_off and self._facts.get("thinks"):
            extras["reasoning_effort"] = "none"
        return extras | {"stream_options": {"include_usage": True}}

    def _blame(self, error: Refusal, request: Request, body: Json, refused: Set[str]) -> Set[str]:
        """What to leave out after `error`, which is raised if there is nothing."""
        if "prompt" in body and error.no_route:
            return {_RAW}
        if not error.is_rejection:
            raise error
        if unknown := error.fields & self._extras(chat=True).keys():
            return unknown
        if error.fields >= {"max_tokens", "max_completion_tokens"}:
            return {"max_tokens"}
        # A refusal of any of these need not name it.
        if _has_other_root(request) and _ANY_ROOT not in refused:
            return {_ANY_ROOT}
        if "reasoning_effort" in body:
            return {"reasoning_effort"}
        if "strict" in body.get("response_format", {}).get("json_schema", ()):
            return {"strict"}
        raise error

    @learned
    def _find_mode(self) -> str:
        if chunks := self._try(_SCHEMA_TRIAL):
            text = "".join("".join(chunk.text for chunk in chunks).split())
            # A model that thinks first may spend the whole trial on that.
            if text == '["zq"]' or (chunks[-1].finish == "length" and '["zq"]'.startswith(text)):
                return "schema"
        if any(chunk.calls for chunk in self._try(_TOOLS_TRIAL)):
            return "tools"
        if not chunks:  # A server that refuses everything has not shown what it takes.
            list(self.generate(_TEXT_TRIAL))
        return "text"

    def _try(self, trial: Request) -> list[Chunk]:
        try:
            return list(self.generate(trial))
        except Refusal as error:
            if not error.is_rejection:
                raise
            return []


def _address(text: str) -> Address:
    if isinstance(text, str) and not text.strip():
        hint = "write openai:NAME@URL, pass base_url=, or set OPENAI_BASE_URL."
        raise TercelConfigError("an OpenAI-compatible server needs an address.", hint=hint)
    address = Address.parse(text, default_port=8000, drop=("/chat/completions",))
    return replace(address, path=address.path or "/v1")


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


def _wrap(request: Request) -> Request:
    inner = dict(request.schema or {})
    definitions = {"$defs": inner.pop("$defs")} if "$defs" in inner else {}
    wrapper = {"type": "object", "properties": {"value": inner}, "required": ["value"]}
    return replace(request, schema={**wrapper, "additionalProperties": False, **definitions})


def _unwrap(chunks: Iterable[Chunk]) -> Generator[Chunk, None, None]:
    whole = list(chunks)
    text = "".join(chunk.text for chunk in whole)
    for last in whole[-1:]:
        if opening := _WRAPPER.match(text):
            text = text[opening.end() :]
            text = text.removesuffix("}").rstrip() if last.finish == "stop" else text
        yield replace(last, text=text)


@dataclass
class _PartialCall:
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    scanner: _replies.ValueScanner = field(default_factory=_replies.ValueScanner)
    is_closed: bool = False

    def is_continued_by(self, id: str, name: str, text: str) -> bool:
        """Some servers give every call the index 0, and some repeat the name in every piece."""
        if id and self.id and (id != self.id or not text):
            return id == self.id or not name
        return not (name and self.name) or (name == self.name and not self.is_closed)


def read_reply(
    events: Iterable[Json], request: Request, facts: Json
) -> Generator[Chunk, None, None]:
    """Yield the text as it comes, and the calls at the end. Reasoning is left out.

    LM Studio holds a thinking model to a schema from its first token, and then reports the value
    as reasoning. So under a schema, reasoning that is one JSON value stands in for a missing text.
    `facts` learns that the server thinks.
    """
    thoughts: list[str] = []
    calls: list[_PartialCall] = []
    latest: dict[int, _PartialCall] = {}  # By the index that the server gives.
    reason, usage, pieces, is_blank = "", None, 0, True
    for event in events:
        if counts := optional(event, "usage", dict):
            usage = _usage(counts)
        for choice in objects(event, "choices")[:1]:
            whole = "message" in choice and "delta" not in choice
            delta = optional(choice, "message" if whole else "delta", dict)
            if whole and not delta:
                raise malformed('has no valid "message"')
            for piece in objects(delta, "tool_calls"):
                index = optional(piece, "index", int)
                latest[index] = _add(calls, None if whole else latest.get(index), piece)
            if thought := optional(delta, "reasoning_content", str):
                facts["thinks"] = True
                thoughts.append(thought)
            elif isinstance(delta.get("reasoning"), str):  # Gateways put objects there too.
                thoughts.append(delta["reasoning"])
            text = optional(delta, "content", str) or optional(delta, "refusal", str)
            if text := text or optional(choice, "text", str):
                pieces, is_blank = pieces + 1, is_blank and text.isspace()
                yield Chunk(text)
            reason = optional(choice, "finish_reason", str) or reason
    if not reason:
        return
    if reason in ("error", "abort"):
        raise malformed("was abandoned by the server")
    usage = usage or Usage(completion_tokens=pieces)
    if request.schema is not None and is_blank:
        with suppress(ValueError):
            read_json(value := "".join(thoughts))
            yield Chunk(well_formed(value))
    # Some servers report a call that the cap cut short as if it were whole.
    at_cap = calls and usage.completion_tokens >= request.max_tokens
    cut = reason == "length" or (at_cap and parse("".join(calls[-1].pieces)) is None)
    yield replace(_finished(calls), finish="length" if cut else "stop", usage=usage)


def _add(calls: list[_PartialCall], call: _PartialCall | None, piece: Json) -> _PartialCall:
    """Add `piece` to `call`, the latest of its index, or else to a new one, and return that."""
    function = optional(piece, "function", dict)
    id, name = optional(piece, "id", str), optional(function, "name", str)
    arguments = function.get("arguments")
    text = (arguments or "") if isinstance(arguments, str | None) else json.dumps(arguments)
    if call is None or not call.is_continued_by(id, name, text):
        calls.append(call := _PartialCall())
    call.id, call.name = call.id or id, call.name or name
    call.pieces.append(text)
    call.is_closed = call.is_closed or call.scanner.find_end(text) is not None
    return call


def _finished(partial: list[_PartialCall]) -> Chunk:
    calls: dict[str, ToolCall] = {}
    for call in partial:
        text = "".join(call.pieces)
        parsed = {} if text.strip() in ("", "null") else parse(text)
        arguments: Any = text if parsed is None else parsed
        id = call.id if call.id and call.id not in calls else new_call_id()
        calls[id] = ToolCall(call.name, arguments, id)
    if all(call.name and isinstance(call.arguments, dict) for call in calls.values()):
        return Chunk(calls=tuple(calls.values()))
    return Chunk(_as_text(calls.values()))  # The model's fault, which the router can repair.


def _as_text(calls: Iterable[ToolCall]) -> str:
    written = ({"name": call.name, "arguments": call.arguments} for call in calls)
    return "".join(f"<tool_call>{json.dumps(w, ensure_ascii=False)}</tool_call>" for w in written)


def _usage(counts: Json) -> Usage:
    cached = optional(optional(counts, "prompt_tokens_details", dict), "cached_tokens", int)
    read, written = (optional(counts, f"{part}_tokens", int) for part in ("prompt", "completion"))
    return Usage(prompt_tokens=read, cached_tokens=cached, completion_tokens=written)
