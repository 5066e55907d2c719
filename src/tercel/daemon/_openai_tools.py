"""A client's tools as the router's.

A strict schema must call every parameter required, and lets the optional ones be null. The router
would ask the user for those, so it is told that they are optional, and they are filled in after it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tercel._settings import Limits
from tercel.daemon._http import Data
from tercel.daemon._openai_wire import FunctionSchema
from tercel.daemon._terms import client_tool
from tercel.messages import ToolCall
from tercel.routing._schema import Schema, branches
from tercel.tools import Registry, Tool


class ClientTools:
    def __init__(self, functions: Sequence[FunctionSchema], limits: Limits) -> None:
        self._defaults: dict[str, Data] = {}
        self.registry = Registry(map(self._read, functions), limits=limits)

    def complete(self, call: ToolCall) -> ToolCall:
        """`call` with every parameter that its strict schema requires."""
        defaults = self._defaults.get(call.name, {})
        absent = {name: value for name, value in defaults.items() if name not in call.arguments}
        return replace(call, arguments=call.arguments | absent)

    def _read(self, function: FunctionSchema) -> Tool:
        tool = client_tool(function.model_dump(exclude={"strict"}))
        if not function.strict:
            return tool
        described = tool.to_dict()
        properties, required = (described["parameters"][key] for key in ("properties", "required"))
        defaults = self._defaults[tool.name] = {}
        for name in [name for name in required if _is_optional(properties[name])]:
            # With a stated default, a repeat is known whether or not it spells the value out.
            defaults[name] = properties[name].setdefault("default", None)
            required.remove(name)
        return client_tool(described)


def _is_optional(node: Schema) -> bool:
    kinds = node.get("type")
    is_nullable = "null" in (kinds if isinstance(kinds, list) else [kinds])
    return is_nullable or "default" in node or any(map(_is_optional, branches(node)))
