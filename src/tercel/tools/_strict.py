"""OpenAI's strict schemas, which call every parameter required and let the optional ones be null.

The router would ask the user for those, so it is told that they are optional, and they are filled
in after it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tercel.tools._tool import Tool, as_tool


@dataclass(frozen=True)
class Signature:
    """`tool` is what a call is judged by, and `defaults` what a strict schema wants spelt out."""

    tool: Tool
    defaults: Mapping[str, Any] = field(default_factory=dict)

    def complete(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        absent = {key: value for key, value in self.defaults.items() if key not in arguments}
        return {**arguments, **absent}


def read_signature(schema: Mapping[str, Any], *, strict: bool) -> Signature:
    tool = as_tool(schema)
    if not strict:
        return Signature(tool)
    described, defaults = tool.to_dict(), {}
    properties, required = (described["parameters"][key] for key in ("properties", "required"))
    for name in [name for name in required if _is_optional(properties[name])]:
        # With a stated default, a repeat is known whether or not it spells the value out.
        defaults[name] = properties[name].setdefault("default", None)
        required.remove(name)
    return Signature(as_tool(described), defaults)


def _is_optional(node: object) -> bool:
    if not isinstance(node, Mapping):
        return False
    kinds, options = node.get("type"), [*node.get("anyOf", ()), *node.get("oneOf", ())]
    is_nullable = "null" in (kinds if isinstance(kinds, list) else [kinds])
    return is_nullable or "default" in node or any(map(_is_optional, options))
