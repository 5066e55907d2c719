"""`@tool`: it only leaves a mark, so annotations may name classes that are defined later."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, Unpack, overload

from tercel.errors import ToolDefinitionError
from tercel.tools._callables import MARK, Mark, peel
from tercel.tools._hints import enclosing_names
from tercel.tools._options import ToolOptions, check_options
from tercel.tools._tool import Tool

F = TypeVar("F", bound="Callable[..., Any] | classmethod[Any, ..., Any]")


@overload
def tool(function: F, /, **options: Unpack[ToolOptions]) -> F: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[F], F]: ...
def tool(function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Mark a function as a tool. It stays an ordinary function.

    Args:
        name: What the model calls it; by default the function's name.
        description: What it does; by default the docstring.
        examples: Sample requests, which steer routing.
        timeout: Seconds to wait for a result: 10 by default, `None` for no limit.
        side_effects: `False` promises that a call changes nothing.
        destructive: `True` says that a call deletes or overwrites something.
        untrusted: `True` says that results may hold text written by others.
    """
    checked = check_options(options)
    if function is None:
        return lambda function: _mark(function, checked)
    return _mark(function, checked)


tiny_tool = tool


def _mark(function: Any, options: dict[str, Any]) -> Any:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(_mark(function.__func__, options))
    if isinstance(function, Tool):
        return dataclasses.replace(function, **options)
    if not callable(function):
        raise ToolDefinitionError(
            f"@tool goes on a function, not on {function!r}.",
            hint='give options by keyword, as in @tool(name="get_rate").',
        )
    peeled = peel(function)
    earlier = peeled.mark or Mark()
    mark = Mark(earlier.options | options, earlier.names | enclosing_names(peeled.core))
    # Options go on a copy, so that one function can be offered twice, under two names.
    if options and isinstance(function, FunctionType):
        function = _copy(function)
    elif options and not isinstance(function, type) and not _binds_as_method(function):
        function = functools.partial(function)
    try:
        setattr(function, MARK, mark)
    except (AttributeError, TypeError, ValueError):  # A bound method, or a frozen object.
        function = functools.partial(function)
        setattr(function, MARK, mark)
    return function


def _binds_as_method(function: object) -> bool:
    """Whether it may be in a class body, as a cached method is, where a partial would not bind."""
    return hasattr(type(function), "__get__") and not isinstance(function, functools.partial)


def _copy(function: FunctionType) -> FunctionType:
    code, defaults, closure = function.__code__, function.__defaults__, function.__closure__
    copy = FunctionType(code, function.__globals__, None, defaults, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(copy, name, getattr(function, name))
    copy.__dict__.update(function.__dict__)
    return copy
