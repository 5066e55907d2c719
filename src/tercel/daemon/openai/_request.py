"""What the requests of OpenAI's two APIs have in common. What cannot be honoured is refused."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tercel._settings import Limits
from tercel.connectors import read_response_format
from tercel.daemon._http import ApiError, Data, invalid_chat
from tercel.daemon.openai._wire import FunctionSchema
from tercel.daemon.turns import check_tools, client_tool
from tercel.errors import TercelConfigError
from tercel.messages import Message, ToolCall
from tercel.routing import Choice, Shape, schema_shape, wrap
from tercel.tools import Registry, read_signature


def check_order(messages: Sequence[Message], param: str) -> None:
    """Each result must have its call, or the orbitals could not tell which tool it came from."""
    spoken = [one for one in messages if one.role != "system"]
    refuse = partial(invalid_chat, param=param)
    waiting: list[str] = []
    for message in spoken:
        if message.role == "tool":
            if message.call_id not in waiting:
                raise refuse(f'the result for "{message.call_id}" answers no call before it.')
            waiting.remove(message.call_id)
        elif waiting:
            break
        else:
            waiting = [call.id for call in message.calls]
    if waiting:
        hint = "follow the calls of a step with one result for each."
        raise refuse(f'the call "{waiting[0]}" has no result.', hint)
    requests = [one.content for one in spoken if one.role == "user"]
    if not requests or not requests[-1].strip():
        raise refuse("the user's last message is missing or empty.")
    if spoken[-1].role == "assistant":
        raise refuse("the last message is the assistant's, and a reply cannot be continued.")


def read_format(wanted: Data | None, limits: Limits, param: str) -> Shape[Any] | None:
    """The schema in the one dialect that grammars are built from, as a tool's would be."""
    if wanted is not None and wanted.get("type") not in ("text", "json_object", "json_schema"):
        message = f'the "type" of "{param}" must be text, json_object or json_schema.'
        raise invalid_chat(message, param=param)
    try:
        schema = read_response_format(wanted)
        return None if schema is None else _as_shape(schema, limits)
    except TercelConfigError as error:
        raise ApiError.of(error.info, 400, param=param) from error


def _as_shape(schema: Mapping[str, Any], limits: Limits) -> Shape[Any]:
    is_record = bool(schema.get("properties") or schema.get("$ref"))
    described = {"name": "response_format", "parameters": schema if is_record else wrap(schema)}
    root = Registry([described], limits=limits)[0].to_dict()["parameters"]
    if is_record:
        return schema_shape(root)
    value: Data = root["properties"]["value"]
    if value.get("type") == "object":
        value.setdefault("additionalProperties", True)  # Or a server allows only the empty one.
    return schema_shape(value | {key: root[key] for key in root.keys() & {"$defs"}})


class ClientTools:
    """A client's functions as the router's tools."""

    def __init__(self, functions: Sequence[FunctionSchema], limits: Limits) -> None:
        check_tools(functions, limits)
        found = [
            read_signature(
                function.model_dump(exclude={"strict", "type"}), strict=bool(function.strict)
            )
            for function in functions
        ]
        self._limits = limits
        self._registry = Registry((client_tool(one.tool.to_dict()) for one in found), limits=limits)
        self._signatures = {one.tool.name: one for one in found}

    def choose(self, choice: Choice | Data) -> tuple[Choice, Registry]:
        """The choice, and the tools that it is confined to. Only chat completions nest them."""
        refuse = partial(invalid_chat, param="tool_choice")
        mode: Any
        tools = self._registry
        match choice if isinstance(choice, str) else choice.get("allowed_tools", choice):
            case "auto" | "none" | "required" as mode:
                pass
            case {"type": "function"}:
                mode, tools = "required", self._only([choice])
            case {"mode": "auto" | "required" as mode, "tools": list(allowed)}:
                tools = self._only(allowed)
            case _:
                raise refuse('"tool_choice" must be auto, none, required, a function or a list.')
        if mode == "required" and not tools:
            raise refuse('"tool_choice" requires a call, and there is no tool to call.')
        return mode, tools

    def _only(self, entries: Sequence[object]) -> Registry:
        names, tools = set(), self._registry
        for entry in entries:
            match entry:
                case {"function": {"name": str(name)}} | {"name": str(name)}:
                    if not tools.find(name):
                        message = f'"tool_choice" names "{name}", which is not among the "tools".'
                        raise invalid_chat(message, param="tool_choice")
                    names.add(name)
                case _:
                    raise invalid_chat('"tool_choice" must name a tool.', param="tool_choice")
        return Registry([tool for tool in tools if tool.name in names], limits=self._limits)

    def complete(self, call: ToolCall) -> ToolCall:
        """`call` with every parameter that its strict schema requires."""
        signature = self._signatures.get(call.name)
        return replace(call, arguments=signature.complete(call.arguments)) if signature else call
