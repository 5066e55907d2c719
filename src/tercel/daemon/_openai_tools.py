"""A client's tools as the router's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tercel._settings import Limits
from tercel.daemon._openai_wire import FunctionSchema
from tercel.daemon._terms import client_tool
from tercel.messages import ToolCall
from tercel.tools import Registry
from tercel.tools._strict import read_signature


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
