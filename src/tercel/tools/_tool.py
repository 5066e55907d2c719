"""The `Tool`, its options, and the ways to get one.

`@tool` only leaves a mark, so annotations may name classes that are defined later.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import json
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from types import FunctionType
from typing import Any, TypeAlias, TypedDict, TypeVar, Unpack, overload

from tercel._settings import DEFAULT_LIMITS, is_seconds
from tercel.errors import CallError, ToolDefinitionError
from tercel.tools._binding import Binding, bind_schema
from tercel.tools._callables import MARK, Mark, memo, peel
from tercel.tools._coerce import coerce
from tercel.tools._hints import enclosing_names
from tercel.tools._normalise import normalise
from tercel.tools._reflect import reflect
from tercel.tools._render import cut, describe_exception
from tercel.tools._schema import SchemaError, schema_depth

_NAME_PUNCTUATION = ".:/-"

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_MAX_CACHED_SCHEMA_CHARS = 16 << 20
_MAX_REASON_CHARS = 200

F = TypeVar("F", bound="Callable[..., Any] | classmethod[Any, ..., Any]")


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    examples: Iterable[str]
    timeout: float | None
    side_effects: bool
    destructive: bool
    untrusted: bool


def check_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options, with `examples` as a tuple, or raise `ToolDefinitionError`."""
    checked = dict(options)
    owner = f'tool "{options["name"]}"' if "name" in options else "a tool"
    if options.get("destructive") is True and options.get("side_effects") is False:
        raise ToolDefinitionError(
            f"{owner} cannot be destructive and have no side effects.", hint="drop one of the two."
        )
    for key, value in options.items():
        expected = None
        if key == "name":
            _check_name(value)
        elif key == "description":
            expected = None if isinstance(value, str) else "text"
        elif key == "examples":
            several = isinstance(value, Iterable) and not isinstance(value, str)
            checked[key] = tuple(value) if several else (value,)
            if not all(isinstance(example, str) for example in checked[key]):
                expected = "a list of sample requests"
        elif key == "timeout":
            if value is not None and not is_seconds(value):
                expected = "a positive number of seconds or None"
        elif key in ("side_effects", "destructive", "untrusted"):
            expected = None if isinstance(value, bool) else "True or False"
        else:
            hint = f"use {', '.join(ToolOptions.__annotations__)}."
            raise ToolDefinitionError(f'a tool has no option "{key}".', hint=hint)
        if expected:
            raise ToolDefinitionError(f"{key} of {owner} must be {expected}, not {value!r}.")
    return checked


def _check_name(name: object) -> None:
    # Identifier characters include the combining marks of many scripts, which `\w` does not.
    if not (
        isinstance(name, str)
        and name.strip(_NAME_PUNCTUATION)
        and all(char in _NAME_PUNCTUATION or f"_{char}".isidentifier() for char in name)
    ):
        raise ToolDefinitionError(
            f"{name!r} cannot be the name of a tool.",
            hint='give it a name of letters, digits and "_.:/-", as in tool(name="get_rate").',
        )


@dataclass(frozen=True, eq=False)
class Tool:
    """Something a model may call. Tools are equal only to themselves.

    `parameters` is a JSON Schema (2020-12) and is shared: change only the copy from `to_dict`.
    `function` is `None` for a tool that can be chosen but not run. `timeout` is in seconds.
    """

    name: str
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=dict, repr=False)
    function: Callable[..., Any] | None = field(default=None, repr=False)
    _: KW_ONLY
    examples: tuple[str, ...] = field(default=(), repr=False)
    timeout: float | None = 10.0
    side_effects: bool = True
    destructive: bool = False
    untrusted: bool = False
    _binding: Binding | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        options = check_options({key: getattr(self, key) for key in ToolOptions.__annotations__})
        object.__setattr__(self, "examples", options["examples"])
        object.__setattr__(self, "parameters", _read_parameters(self.name, self.parameters))
        if self.function is not None and self._binding is None:
            _require_callable(self.function)
            binding = bind_schema(self.name, self.function, self.parameters)
            object.__setattr__(self, "_binding", binding)

    @classmethod
    def from_function(cls, function: Callable[..., Any], **options: Unpack[ToolOptions]) -> Tool:
        """Describe a function by its signature and docstring. `options` win over `@tool`'s."""
        _require_callable(function)
        peeled = peel(function)
        chosen = {"name": peeled.name, **(peeled.mark.options if peeled.mark else {}), **options}
        chosen = check_options(chosen)
        found = reflect(chosen["name"], peeled)
        chosen.setdefault("description", found.description)
        return cls(parameters=found.parameters, function=function, _binding=found.binding, **chosen)

    @classmethod
    def from_schema(
        cls,
        schema: Mapping[str, Any],
        function: Callable[..., Any] | None = None,
        **options: Unpack[ToolOptions],
    ) -> Tool:
        """Read `{"name", "description", "parameters"}`, flat or in OpenAI's wrapper.

        `function` receives the validated JSON arguments as keywords.
        """
        if isinstance(schema, Mapping) and isinstance(schema.get("function"), Mapping):
            schema = schema["function"]
        example = 'write {"name": ..., "description": ..., "parameters": {...}}.'
        if not isinstance(schema, Mapping) or ("name" not in schema and "name" not in options):
            raise ToolDefinitionError(
                'a tool\'s schema must be a dict with a "name".', hint=example
            )
        chosen = {"name": schema.get("name"), "description": schema.get("description") or ""}
        chosen = check_options({**chosen, **options})
        parameters: Any = next((schema[k] for k in _SCHEMA_KEYS if schema.get(k) is not None), None)
        if parameters is None and "properties" in schema:
            parameters = {key: value for key, value in schema.items() if key != "description"}
            if parameters.get("type") == "function":
                del parameters["type"]
        return cls(parameters=parameters, function=function, **chosen)

    @property
    def injected(self) -> tuple[str, ...]:
        """The names that a run's `context` must hold: injected parameters with no default."""
        parameters = self._binding.injected if self._binding else ()
        return tuple(p.name for p in parameters if p.default is p.empty)

    @cached_property
    def depth(self) -> int:
        """How many levels of objects and arrays `parameters` has."""
        return schema_depth(self.parameters)

    def to_dict(self) -> dict[str, Any]:
        """What the model is told, as a new flat dict."""
        parameters = copy.deepcopy(self.parameters)
        return {"name": self.name, "description": self.description, "parameters": parameters}

    def coerce(
        self, arguments: object, *, max_depth: int = DEFAULT_LIMITS.max_depth
    ) -> dict[str, Any]:
        """Turn what a model wrote into plain JSON arguments that the function accepts.

        `arguments` is a mapping, the JSON text of one, or `""` or `None` for none. Defaults are not
        filled in. Raises `CallError`, and nothing else, with a message for the model to act on.
        """
        return self._validate(arguments, max_depth)[0]

    def _validate(self, arguments: object, max_depth: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the arguments as JSON values, and as the objects that the function takes."""
        try:
            coerced = coerce(arguments, self.parameters, max_depth)
            return coerced, self._binding.build(coerced) if self._binding else {}
        except (CallError, KeyboardInterrupt):
            raise
        except BaseException as error:  # Validators and `__post_init__` are users' code.
            reason = cut(describe_exception(error), _MAX_REASON_CHARS)
            raise CallError("E_TYPE_COERCION", f"the arguments are not valid: {reason}") from error

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function directly, with no validation and no timeout."""
        if self.function is None:
            raise no_function(self)
        return self.function(*args, **kwargs)


ToolLike: TypeAlias = Tool | Callable[..., Any] | Mapping[str, Any]


def declared(function: Callable[..., Any], option: str) -> Any:
    """An option of a `Tool` or of a function, marked or not. The function is not reflected."""
    if isinstance(function, Tool):
        return getattr(function, option)
    return (peel(function).mark or Mark()).options.get(option, getattr(Tool, option))


def no_function(tool: Tool) -> ToolDefinitionError:
    return ToolDefinitionError(
        f'tool "{tool.name}" is only a schema, so it cannot be run.',
        hint="give it a function: Tool.from_schema(schema, function).",
    )


def _require_callable(function: object) -> None:
    if not callable(function):
        several = isinstance(function, Iterable) and not isinstance(function, str | bytes)
        raise ToolDefinitionError(
            f"a value of type {type(function).__name__} cannot be a tool.",
            hint="pass its items one by one."
            if several
            else "pass the function itself, not its name or its result.",
        )


def _read_parameters(name: str, parameters: object) -> dict[str, Any]:
    try:
        return normalise(parameters)
    except SchemaError as error:
        message = f'tool "{name}" has an invalid schema: {error}.'
        raise ToolDefinitionError(message, code=error.code, hint=error.hint) from None
    except RecursionError:
        raise ToolDefinitionError(
            f'the schema of tool "{name}" is nested too deeply.',
            code="E_LIMIT",
            hint='flatten it; a recursive type needs "$ref".',
        ) from None


class _SchemaCache:
    """The tools made from the latest dicts, by content: callers rebuild and change their dicts."""

    def __init__(self) -> None:
        self._tools: OrderedDict[str, Tool] = OrderedDict()
        self._chars = 0

    def get(self, schema: Mapping[str, Any]) -> Tool:
        try:
            key = json.dumps(schema)
        except (TypeError, ValueError, RecursionError):
            return Tool.from_schema(schema)
        with _lock:
            if key in self._tools:
                self._tools.move_to_end(key)
                return self._tools[key]
            made = self._tools[key] = Tool.from_schema(schema)
            self._chars += len(key)
            while self._chars > _MAX_CACHED_SCHEMA_CHARS:
                self._chars -= len(self._tools.popitem(last=False)[0])
            return made


_lock = threading.Lock()
_schemas = _SchemaCache()
# A tool keeps its callable alive, so the ids in a key cannot be reused while the entry lasts.
_in_use: weakref.WeakValueDictionary[tuple[int, ...], Tool] = weakref.WeakValueDictionary()


def as_tool(source: ToolLike) -> Tool:
    """Return the tool for a callable or a schema; asking again is cheap and gives the same one.

    No object is kept alive for this: the tool of a method, a partial or a callable object is
    remembered for as long as someone holds that tool.
    """
    if isinstance(source, Tool):
        return source
    if isinstance(source, Mapping):
        return _schemas.get(source)
    key = (id(source.__self__), id(source.__func__)) if inspect.ismethod(source) else (id(source),)
    if (known := _in_use.get(key)) is not None:
        return known
    made = Tool.from_function(source)
    with _lock:
        made = memo(source)[Tool] = _in_use.setdefault(key, made)
    return made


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
