"""The SDK's tools as tercel's.

A strict schema, the SDK's default, calls every parameter required. The router would then ask the
user for a value that the function can do without, so such parameters are made optional again.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from agents import FunctionTool, Handoff

from tercel.tools import Tool, as_tool


@dataclass(frozen=True)
class Signature:
    """`tool` is what a call is judged by, and `defaults` what a strict schema wants spelt out."""

    tool: Tool
    defaults: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, source: FunctionTool | Handoff[Any, Any]) -> Signature:
        if isinstance(source, FunctionTool):
            name, description, schema = source.name, source.description, source.params_json_schema
        else:
            name, description = source.tool_name, source.tool_description
            schema = source.input_json_schema
        defaults = {}
        if source.strict_json_schema and (properties := schema.get("properties")):
            optional = {key: node for key, node in properties.items() if _is_optional(node)}
            defaults = {key: node.get("default") for key, node in optional.items()}
            # The default is put back too, so that a repeat is known with or without its `None`.
            stated = {key: {**node, "default": defaults[key]} for key, node in optional.items()}
            required = [key for key in properties if key not in optional]
            schema = schema | {"properties": properties | stated, "required": required}
        described = {"name": name, "description": description, "parameters": schema}
        return cls(as_tool(described), defaults)

    def complete(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        absent = {key: value for key, value in self.defaults.items() if key not in arguments}
        return {**arguments, **absent}


def _is_optional(node: object) -> bool:
    """A strict schema keeps every default but `None`."""
    if not isinstance(node, Mapping):
        return False
    kinds = node.get("type")
    is_nullable = "null" in (kinds if isinstance(kinds, list) else [kinds])
    return "default" in node or is_nullable or any(map(_is_optional, node.get("anyOf", ())))
