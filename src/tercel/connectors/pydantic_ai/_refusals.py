"""What would get round the orbitals, and is therefore an error."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Sequence
from types import UnionType
from typing import Any, Union, get_args, get_origin

from pydantic_ai import DeferredToolRequests, NativeOutput, PromptedOutput, TextOutput, ToolOutput
from pydantic_ai.native_tools import AbstractNativeTool

from tercel.errors import TercelConfigError
from tercel.guards import Engine
from tercel.guards._orbital import Side


def enforces(engine: Engine, side: Side) -> bool:
    """Whether `side` has an orbital whose verdicts are acted on."""
    return engine._chains[side].enforces


def check_output_type(engine: Engine, output_type: object) -> None:
    for one in _members(output_type):
        if one is str or one is DeferredToolRequests or isinstance(one, TextOutput):
            continue
        if inspect.isroutine(one):
            raise TercelConfigError(
                f'the output function "{one.__name__}" would run without the call orbitals.',
                hint="make it a tool.",
            )
        if enforces(engine, "input") or enforces(engine, "output"):
            raise TercelConfigError(
                "input and output orbitals read and reply in text, so the output type must be str.",
                hint="drop output_type, or keep only call and result orbitals.",
            )


def check_native_tools(tools: Iterable[object]) -> None:
    for tool in tools:
        # Every agent has the tool search, which only reveals tools whose calls are then checked.
        if isinstance(tool, AbstractNativeTool) and tool.kind != "tool_search":
            raise TercelConfigError(
                f'the provider runs the tool "{tool.kind}", so no orbital can check its calls.',
                hint="use a function tool in its place.",
            )


def external_call(name: str) -> TercelConfigError:
    return TercelConfigError(
        f'the tool "{name}" runs outside the agent, where no orbital can check it.',
        hint="make it a function that returns its result.",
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
