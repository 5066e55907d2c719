"""Callables: the code behind their wrappers, what their annotations name, and how to call them."""

from __future__ import annotations

import ast
import builtins
import copy
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from inspect import Parameter
from types import FunctionType, SimpleNamespace
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args, get_origin

from tercel.errors import CallError, ToolDefinitionError
from tercel.tools._json import show, show_all
from tercel.tools._schema import Schema

MARK = "__tercel_tool__"
_MEMO = "__tercel_memo__"
_MAX_LAYERS = 100
T = TypeVar("T")
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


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

    def parameters(self) -> list[Parameter]:
        """The parameters still open. Raises `ValueError` or `TypeError` if there is no telling."""
        signature = inspect.signature(self.core, follow_wrapped=False)
        bound = signature.bind_partial(*range(self.bound_count), **dict.fromkeys(self.bound_names))
        return [p for p in signature.parameters.values() if p.name not in bound.arguments]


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


class _InjectedMark:
    """Marks a parameter that comes from the run's context."""


Injected: TypeAlias = Annotated[T, _InjectedMark]
"""`Injected[T]` is a `T` that the model never sees: it is filled from `context`, by name."""


class Scope:
    """The names that a callable's annotations can see."""

    def __init__(self, peeled: Peeled) -> None:
        core = inspect.unwrap(peeled.core)
        module = sys.modules.get(getattr(core, "__module__", None) or "")
        self.globals: dict[str, Any] = getattr(core, "__globals__", vars(module) if module else {})
        # A method also sees the types nested in its class.
        owners = [layer.__self__ for layer in peeled.layers if inspect.ismethod(layer)]
        bases = (b for o in owners for b in (o if isinstance(o, type) else type(o)).__mro__[::-1])
        self.locals: dict[str, Any] = {
            **(peeled.mark.names if peeled.mark else {}),
            **enclosing_names(core),
            **{name: value for b in bases for name, value in vars(b).items() if _is_type(value)},
            **{variable.__name__: variable for variable in getattr(core, "__type_params__", ())},
        }

    def resolve(self, annotation: Any) -> Any:
        """Evaluate one annotation, so that the return type and its neighbours need not resolve."""
        holder = SimpleNamespace(__annotations__={"value": annotation})
        return typing.get_type_hints(holder, self.globals, self.locals, True)["value"]

    def is_injected(self, annotation: Any) -> bool:
        """Whether `Injected` is in the annotation, even around a name only type checkers see."""
        with suppress(Exception):
            return _holds_mark(self.resolve(annotation))
        return any(map(_holds_mark, [annotation, *map(self._try, _postponed_names(annotation))]))

    def _try(self, name: str) -> Any:
        try:
            return self.resolve(name)
        except Exception:
            return Injected if name.rpartition(".")[2] == "Injected" else None


def _holds_mark(annotation: Any) -> bool:
    return annotation is _InjectedMark or any(map(_holds_mark, get_args(annotation)))


def _is_type(value: object) -> bool:
    return isinstance(value, type) or get_origin(value) is not None


def _postponed_names(annotation: Any) -> Iterator[str]:
    """The dotted names in whatever of `annotation` is still text."""
    for part in mentioned_types(annotation):
        if isinstance(text := getattr(part, "__forward_arg__", part), str):
            with suppress(SyntaxError):
                for node in ast.walk(ast.parse(text.strip("'\""), mode="eval")):
                    if isinstance(node, ast.Name | ast.Attribute):
                        yield ast.unparse(node)


def enclosing_names(function: Any) -> dict[str, Any]:
    """The local types around a nested function, while the call that defined it is running.

    A postponed annotation is only text, so the function itself keeps no reference to them.
    """
    code = getattr(function, "__code__", None)
    if code is None or "<locals>" not in code.co_qualname:
        return {}
    hints = function.__annotations__.values()
    mentioned = {name for hint in hints for name in _postponed_names(hint)}
    parts = (part for hint in hints for part in mentioned_types(hint))
    local_class = any(isinstance(part, type) and "<locals>" in part.__qualname__ for part in parts)
    # Reading a frame's locals makes it hold a copy of them, so do it only when there is a need.
    if not local_class and mentioned <= vars(builtins).keys():
        return {}
    names: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_around = code.co_qualname.startswith(f"{frame.f_code.co_qualname}.")
        if is_around and frame.f_globals is function.__globals__:
            for name, value in frame.f_locals.items():
                if name in mentioned or _is_type(value):
                    names.setdefault(name, value)
    return names


def mentioned_types(annotation: Any) -> Iterator[Any]:
    """Yield the annotation and everything that it is built from."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    yield origin or annotation
    if origin is not Literal:
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from mentioned_types(argument)


@dataclass(frozen=True)
class Binding:
    """How to call one function.

    `build` turns coerced arguments into new Python objects, by parameter name, or raises
    `CallError`. They share nothing with its input, so a tool may change them.
    """

    parameters: list[Parameter]
    injected: list[Parameter]
    build: Callable[[dict[str, Any]], dict[str, Any]]

    def bind(
        self, function: Callable[..., T], values: dict[str, Any], context: Mapping[str, Any]
    ) -> Callable[[], T]:
        """The call of `function` with `values` and the injected ones."""
        keywords = values | {p.name: context[p.name] for p in self.injected if p.name in context}
        by_position = (p for p in self.parameters if p.kind is Parameter.POSITIONAL_ONLY)
        args = [keywords.pop(p.name, p.default) for p in by_position]
        return lambda: function(*args, **keywords)


def bind_schema(name: str, function: Callable[..., Any], schema: Schema) -> Binding:
    """Pair a schema with a function that takes its JSON arguments as they are."""
    peeled = peel(function)
    try:
        parameters = peeled.parameters()
    except (TypeError, ValueError):  # Some built-in functions do not tell.
        parameters = [Parameter("arguments", Parameter.VAR_KEYWORD)]
    scope = Scope(peeled)
    named = [p for p in parameters if p.kind not in VARIADIC]
    injected = [p for p in named if scope.is_injected(p.annotation)]
    offered = {p.name: p for p in named if p not in injected}
    needed = [key for key, p in offered.items() if p.default is p.empty]
    reserved = {p.name for p in injected} | peeled.bound_names
    takes_any = any(p.kind is Parameter.VAR_KEYWORD for p in parameters)

    def refused(keys: Mapping[str, Any]) -> list[str]:
        return [key for key in keys if key in reserved or not (takes_any or key in offered)]

    if extra := refused(schema["properties"]):
        raise ToolDefinitionError(
            f'the function of tool "{name}" does not take {show_all(extra)} from the model.',
            hint="add the parameter to the function, or remove it from the schema.",
        )
    if absent := [key for key in needed if key not in schema["properties"]]:
        raise ToolDefinitionError(
            f'the function of tool "{name}" needs {show_all(absent)}, which its schema lacks.',
            hint="add it to the schema, give it a default, or annotate it as Injected[...].",
        )

    def build(arguments: dict[str, Any]) -> dict[str, Any]:
        if extra := refused(arguments):
            raise CallError("E_UNEXPECTED_ARG", f"{show(extra[0])} is not a known parameter.")
        if absent := [key for key in needed if key not in arguments]:
            raise CallError("E_MISSING_ARG", f"{show(absent[0])} is required.")
        return copy.deepcopy(arguments)

    return Binding(named, injected, build)
