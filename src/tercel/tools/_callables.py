"""See through partials, bound methods, decorators and callable objects to the code they run."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

MARK = "__tercel_tool__"
_MEMO = "__tercel_memo__"
_MAX_LAYERS = 100


@dataclass(frozen=True)
class Mark:
    """What `@tool` leaves on a function. `names` are the locals that its annotations may need."""

    options: dict[str, Any] = field(default_factory=dict)
    names: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Peeled:
    """A callable as its layers, outermost first, and the arguments that they already supply."""

    layers: tuple[Any, ...]
    bound_count: int
    bound_names: frozenset[str]

    @property
    def core(self) -> Any:
        return self.layers[-1]

    @property
    def mark(self) -> Mark | None:
        marks = (getattr(layer, MARK, None) for layer in self.layers)
        return next((mark for mark in marks if isinstance(mark, Mark)), None)

    @property
    def name(self) -> str:
        for layer in self.layers:
            name = getattr(layer, "__name__", None)
            if isinstance(name, str) and name != "__call__":
                return name
        return type(next(x for x in self.layers if not _is_adapter(x))).__name__

    @property
    def doc(self) -> str:
        """The outermost docstring, and failing that the one of a callable object's class."""
        for layer in self.layers:
            own = "__doc__" in getattr(layer, "__dict__", ()) or _is_routine(layer)
            # An undocumented `__call__` would inherit "Call self as a function."
            inherits = _is_routine(layer) and getattr(layer, "__name__", "") != "__call__"
            doc = inspect.getdoc(layer) if inherits else layer.__doc__
            if own and isinstance(doc, str) and doc.strip():
                return doc
        instances = (x for x in self.layers if not (_is_adapter(x) or inspect.isroutine(x)))
        return next((x.__doc__ for x in instances if isinstance(x.__doc__, str)), "")

    def parameters(self) -> list[inspect.Parameter]:
        """The parameters still open. Raises `ValueError` or `TypeError` if there is no telling."""
        signature = inspect.signature(self.core, follow_wrapped=False)
        bound = signature.bind_partial(*range(self.bound_count), **dict.fromkeys(self.bound_names))
        return [
            parameter
            for name, parameter in signature.parameters.items()
            if name not in bound.arguments
        ]


def peel(function: Any) -> Peeled:
    # `inspect.signature` does most of this, but leaves a partial's keywords open to the caller.
    layers: list[Any] = []
    count, names = 0, set[str]()
    while len(layers) < _MAX_LAYERS:
        layers.append(function)
        if isinstance(function, functools.partial):
            count += len(function.args)
            names.update(function.keywords)
            function = function.func
        elif inspect.ismethod(function):
            count += 1
            function = function.__func__
        elif inspect.isclass(function) or getattr(function, "__signature__", None) is not None:
            break
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif inspect.isfunction(type(function).__call__):
            function = function.__call__
        else:
            break
    return Peeled(tuple(layers), count, frozenset(names))


def _is_routine(layer: object) -> bool:
    """A partial counts as one to newer Pythons, and would lend a tool its class's docstring."""
    return inspect.isroutine(layer) and not isinstance(layer, functools.partial)


def _is_adapter(layer: object) -> bool:
    return isinstance(layer, functools.partial) or inspect.ismethod(layer)


class _Memo(dict[Any, Any]):
    owner: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Memo, ()  # A function that is pickled by value travels without its cache.


def memo(function: Callable[..., Any]) -> dict[Any, Any]:
    """A cache that lives exactly as long as `function`; for other callables, an empty dict.

    It is kept on the function. A weak-keyed table would never let go, as its values lead back to
    their keys.
    """
    if not isinstance(function, FunctionType):
        return {}
    found = function.__dict__.get(_MEMO)
    # `functools.wraps` copies the attribute to a wrapper, which needs a cache of its own.
    if not isinstance(found, _Memo) or found.owner is not function:
        found = function.__dict__[_MEMO] = _Memo()
        found.owner = function
    return found
