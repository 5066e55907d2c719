"""The SDK's tools as tercel's."""

from __future__ import annotations

from typing import Any

from agents import FunctionTool, Handoff

from tercel.tools._strict import Signature, read_signature


def signature_of(source: FunctionTool | Handoff[Any, Any]) -> Signature:
    if isinstance(source, FunctionTool):
        name, description, schema = source.name, source.description, source.params_json_schema
    else:
        name, description = source.tool_name, source.tool_description
        schema = source.input_json_schema
    described = {"name": name, "description": description, "parameters": schema}
    return read_signature(described, strict=source.strict_json_schema)
