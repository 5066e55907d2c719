"""Reading an OpenAI request as one for the router. What cannot be honoured is refused."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tercel._settings import Limits
from tercel.connectors._shared import read_response_format
from tercel.daemon._http import Data, invalid_chat
from tercel.daemon.openai._wire import CompletionMessage, CompletionRequest, FunctionSchema
from tercel.daemon.turns import check_history, check_tools, client_tool
from tercel.errors import TercelConfigError
from tercel.messages import Message, ToolCall, as_messages
from tercel.routing._chat import ChatRequest
from tercel.routing._job import Choice
from tercel.routing._shapes import wrap
from tercel.tools import Registry
from tercel.tools._strict import read_signature

_MAX_STOPS = 16
_MAX_STOP_CHARS = 256


@dataclass(frozen=True)
class Order:
    """`request` lacks the `messages`, which the orbitals have yet to see."""

    messages: list[Message]
    tools: ClientTools
    request: ChatRequest
    stops: tuple[str, ...]


def read_order(body: CompletionRequest, limits: Limits) -> Order:
    """Raises `ApiError` or `TercelError`."""
    _refuse_unsupported(body)
    check_tools(body.tools, limits)
    given = [_read_message(index, one) for index, one in enumerate(body.messages)]
    check_history(given, limits)
    messages = as_messages(given)
    _check_order(messages)
    tools = ClientTools([one.function for one in body.tools], limits)
    choice, allowed = _read_choice(body.tool_choice, tools.registry)
    schema = _read_format(body.response_format, limits)
    caps = [cap for cap in (body.max_completion_tokens, body.max_tokens) if cap and cap > 0]
    request = ChatRequest(
        (),
        tools.registry,
        choice,
        allowed=allowed,
        schema=schema,
        max_tokens=caps[0] if caps else None,
        parallel=body.parallel_tool_calls,
    )
    stops = _read_stops(body.stop)
    return Order(messages, tools, request, stops if schema is None else ())


def _refuse_unsupported(body: CompletionRequest) -> None:
    if body.n != 1:
        raise invalid_chat('"n" must be 1: decoding is greedy, so all choices would be the same.')
    if body.logprobs:
        raise invalid_chat('"logprobs" are not given.', 'the reply has "tercel.confidence".')
    if body.functions:
        raise invalid_chat('"functions" is not read.', 'send them as "tools".')
    if body.web_search_options is not None:
        raise invalid_chat('"web_search_options" cannot be met.', "offer a tool that searches.")


def _read_message(index: int, message: CompletionMessage) -> Message:
    content = message.content or message.refusal or ""
    if isinstance(content, list):
        content = [{"text": part.get("refusal"), **part} for part in content]
    try:
        return Message.from_dict(message.model_dump() | {"content": content})
    except TercelConfigError as error:
        raise invalid_chat(f"in messages[{index}], {error.message}") from error


def _check_order(messages: Sequence[Message]) -> None:
    """Each result must have its call, or the orbitals could not tell which tool it came from."""
    spoken = [(index, one) for index, one in enumerate(messages) if one.role != "system"]
    waiting: list[str] = []
    for index, message in spoken:
        if message.role == "tool":
            if message.call_id not in waiting:
                raise invalid_chat(f"messages[{index}] is a result, and answers no call before it.")
            waiting.remove(message.call_id)
        elif waiting:
            break
        else:
            waiting = [call.id for call in message.calls]
    if waiting:
        hint = 'follow "tool_calls" with one message of the role "tool" for each.'
        raise invalid_chat(f'the call "{waiting[0]}" has no result.', hint)
    requests = [one.content for _, one in spoken if one.role == "user"]
    if not requests or not requests[-1].strip():
        raise invalid_chat("the user's last message is missing or empty.")
    if spoken[-1][1].role == "assistant":
        raise invalid_chat("the last message is the assistant's, and a reply cannot be continued.")


def _read_choice(choice: Choice | Data, tools: Registry) -> tuple[Choice, list[str] | None]:
    """The choice, and the names of the tools that it is confined to."""
    mode: Any
    match choice:
        case str():
            mode, names = choice, None
        case {"type": "function"}:
            mode, names = "required", [_read_name(choice, tools)]
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            names = [_read_name(one, tools) for one in allowed]
        case _:
            raise invalid_chat('"tool_choice" must be auto, none, required, a function or a list.')
    if mode == "required" and not (tools if names is None else names):
        raise invalid_chat('"tool_choice" requires a call, and there is no tool to call.')
    return mode, names


def _read_name(entry: object, tools: Registry) -> str:
    match entry:
        case {"function": {"name": str(name)}}:
            if not tools.find(name):
                raise invalid_chat(f'"tool_choice" names "{name}", which is not among the "tools".')
            return name
    raise invalid_chat('"tool_choice" must name a tool as {"function": {"name": ...}}.')


def _read_format(wanted: Data | None, limits: Limits) -> Mapping[str, Any] | None:
    """The schema in the one dialect that grammars are built from, as a tool's would be."""
    if wanted is not None and wanted.get("type") not in ("text", "json_object", "json_schema"):
        raise invalid_chat(
            'the "type" of "response_format" must be text, json_object or json_schema.'
        )
    if (schema := read_response_format(wanted)) is None:
        return None
    is_record = bool(schema.get("properties") or schema.get("$ref"))
    described = {"name": "response_format", "parameters": schema if is_record else wrap(schema)}
    root = Registry([described], limits=limits)[0].to_dict()["parameters"]
    if is_record:
        return dict(root)
    value: Data = root["properties"]["value"]
    if value.get("type") == "object":
        value.setdefault("additionalProperties", True)  # Or a server allows only the empty one.
    return value | {key: root[key] for key in root.keys() & {"$defs"}}


def _read_stops(given: str | list[str]) -> tuple[str, ...]:
    stops = tuple(filter(None, [given] if isinstance(given, str) else given))
    if len(stops) > _MAX_STOPS or any(len(stop) > _MAX_STOP_CHARS for stop in stops):
        raise invalid_chat(
            f'"stop" takes {_MAX_STOPS} texts of up to {_MAX_STOP_CHARS} characters.'
        )
    return stops


class ClientTools:
    def __init__(self, functions: Sequence[FunctionSchema], limits: Limits) -> None:
        found = [
            read_signature(function.model_dump(exclude={"strict"}), strict=bool(function.strict))
            for function in functions
        ]
        self.registry = Registry((client_tool(one.tool.to_dict()) for one in found), limits=limits)
        self._signatures = {one.tool.name: one for one in found}

    def complete(self, call: ToolCall) -> ToolCall:
        """`call` with every parameter that its strict schema requires."""
        signature = self._signatures.get(call.name)
        return replace(call, arguments=signature.complete(call.arguments)) if signature else call
