"""What would get round the orbitals, and is therefore an error."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Sequence
from types import UnionType
from typing import Any, Union, get_args, get_origin

from pydantic_ai import DeferredToolRequests, NativeOutput, PromptedOutput, TextOutput, ToolOutput
from pydantic_ai.native_tools import AbstractNativeTool

from tercel.connectors._shared import refusals
from tercel.errors import TercelConfigError
from tercel.guards import Engine


def check_output_type(engine: Engine, output_type: object) -> None:
    for one in _members(output_type):
        if one is str or one is DeferredToolRequests or isinstance(one, TextOutput):
            continue
        if inspect.isroutine(one):
            raise refusals.unguardable(
                f'the output function "{one.__name__}"',
                "it would run without the call orbitals",
                "make it a tool.",
            )
        if engine.enforces("input") or engine.enforces("output"):
            raise refusals.unguardable(
                "an output_type other than str",
                "input and output orbitals read and reply in text",
                "drop it, or keep only call and result orbitals.",
            )


def check_native_tools(tools: Iterable[object]) -> None:
    for tool in tools:
        # Every agent has the tool search, which only reveals tools whose calls are then checked.
        if isinstance(tool, AbstractNativeTool) and tool.kind != "tool_search":
            raise refusals.hosted_tool(tool.kind)


def external_call(name: str) -> TercelConfigError:
    return refusals.unguardable(
        f'the tool "{name}"',
        "it runs outside the agent",
        "make it a function that returns its result.",
    )


def _members(spec: Any) -> Iterator[object]:
    if isinstance(spec, ToolOutput | NativeOutput | PromptedOutput):
        yield spec  # Even `ToolOutput(str)` is a structure.
        yield from _members(spec.output if isinstance(spec, ToolOutput) else spec.outputs)
    elif isinstance(spec, list | tuple) or get_origin(spec) in (Union, UnionType):
        for member in spec if isinstance(spec, Sequence) else get_args(spec):
            yield from _members(member)
    else:
        yield spec
