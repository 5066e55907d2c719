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
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from types import FunctionType
from typing import Any, TypeAlias, TypedDict, TypeVar, Unpack, overload

from tercel._settings import DEFAULT_LIMITS, is_seconds
from tercel.errors import CallError, ToolDefinitionError
from tercel.tools._callables import MARK, Binding, Mark, bind_schema, enclosing_names, memo, peel
from tercel.tools._coerce import coerce
from tercel.tools._json import cut, describe_exception
from tercel.tools._schema import normalise, schema_depth

_NAME_PUNCTUATION = str.maketrans("", "", ".:/-")
_SHAPES: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(("name", "description"), (lambda text: isinstance(text, str), "text")),
    "examples": (lambda texts: all(isinstance(t, str) for t in texts), "a list of sample requests"),
    "timeout": (lambda s: s is None or is_seconds(s), "a positive number of seconds or None"),
}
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


def _check_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options, with `examples` as a tuple, or raise `ToolDefinitionError`."""
    checked, name = dict(options), options.get("name", "_")
    # Identifier characters include the combining marks of many scripts, which `\w` does not.
    letters = name.translate(_NAME_PUNCTUATION) if isinstance(name, str) else ""
    if not (letters and f"_{letters}".isidentifier()):
        hint = 'give it a name of letters, digits and "_.:/-", as in tool(name="get_rate").'
        raise ToolDefinitionError(f"{name!r} cannot be the name of a tool.", hint=hint)
    owner = f'tool "{name}"' if "name" in options else "a tool"
    if options.get("destructive") is True and options.get("side_effects") is False:
        message = f"{owner} cannot be destructive and have no side effects."
        raise ToolDefinitionError(message, hint="drop one of the two.")
    for key, value in options.items():
        if key not in ToolOptions.__annotations__:
            hint = f"use {', '.join(ToolOptions.__annotations__)}."
            raise ToolDefinitionError(f'a tool has no option "{key}".', hint=hint)
        if key == "examples":
            several = isinstance(value, Iterable) and not isinstance(value, str)
            checked[key] = tuple(value) if several else (value,)
        fits, expected = _SHAPES.get(key, (lambda flag: isinstance(flag, bool), "True or False"))
        if not fits(checked[key]):
            raise ToolDefinitionError(f"{key} of {owner} must be {expected}, not {value!r}.")
    return checked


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
        options = _check_options({key: getattr(self, key) for key in ToolOptions.__annotations__})
        object.__setattr__(self, "examples", options["examples"])
        object.__setattr__(self, "parameters", _read_parameters(self.name, self.parameters))
        if self.function is not None and self._binding is None:
            _require_callable(self.function)
            binding = bind_schema(self.name, self.function, self.parameters)
            object.__setattr__(self, "_binding", binding)

    @classmethod
    def from_function(cls, function: Callable[..., Any], **options: Unpack[ToolOptions]) -> Tool:
        """Describe a function by its signature and docstring. `options` win over `@tool`'s."""
        from tercel.tools._reflect import reflect

        _require_callable(function)
        peeled = peel(function)
        chosen = {"name": peeled.name, **(peeled.mark.options if peeled.mark else {}), **options}
        chosen = _check_options(chosen)
        # All methods and partials of one function share the work.
        cache, key = memo(peeled.core), (peeled.bound_count, peeled.bound_names, peeled.doc)
        if key not in cache:
            cache[key] = reflect(chosen["name"], peeled)
        description, parameters, binding = cache[key]
        chosen.setdefault("description", description)
        return cls(parameters=parameters, function=function, _binding=binding, **chosen)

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
        if not isinstance(schema, Mapping) or ("name" not in schema and "name" not in options):
            hint = 'write {"name": ..., "description": ..., "parameters": {...}}.'
            raise ToolDefinitionError('a tool\'s schema must be a dict with a "name".', hint=hint)
        chosen = {"name": schema.get("name"), "description": schema.get("description") or ""}
        chosen = _check_options({**chosen, **options})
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


def aliased(tool: Tool) -> set[str]:
    """The function's parameters that a call gives by another name."""
    binding = tool._binding
    given = (p for p in binding.parameters if p not in binding.injected) if binding else ()
    return {p.name for p in given}.difference(tool.parameters["properties"])


def declared(function: Callable[..., Any], option: str) -> Any:
    """An option of a `Tool` or of a function, marked or not. The function is not reflected."""
    if isinstance(function, Tool):
        return getattr(function, option)
    return (peel(function).mark or Mark()).options.get(option, getattr(Tool, option))


def no_function(tool: Tool) -> ToolDefinitionError:
    return ToolDefinitionError(
        f'tool "{tool.name}" is only a schema, so it cannot be run.',
        hint="use Tool.from_schema(schema, function), or Router to decide only.",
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
    except ToolDefinitionError as error:
        message = f'tool "{name}" has an invalid schema: {error.message}.'
        raise ToolDefinitionError(message, code=error.code, hint=error.hint) from None
    except RecursionError:
        raise ToolDefinitionError(
            f'the schema of tool "{name}" is nested too deeply.',
            code="E_LIMIT",
            hint='flatten it; a recursive type needs "$ref".',
        ) from None


class _SchemaCache(dict[str, Tool]):
    """The tools made from dicts, by content: callers rebuild and change their dicts."""

    chars = 0

    def __missing__(self, text: str) -> Tool:
        made = Tool.from_schema(json.loads(text))
        self.chars += len(text)
        if self.chars > _MAX_CACHED_SCHEMA_CHARS:
            self.clear()
            self.chars = len(text)
        return self.setdefault(text, made)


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
        try:
            text = json.dumps(source)
        except (TypeError, ValueError, RecursionError):
            return Tool.from_schema(source)
        return _schemas[text]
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
    mark = functools.partial(_mark, options=_check_options(options))
    return mark if function is None else mark(function)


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


@dataclass(frozen=True)
class Signature:
    """OpenAI's strict schemas call every parameter required, and let the optional ones be null.

    The router would ask the user for those. So in `tool`, by which a call is judged, they are
    optional, and `complete` fills in their `defaults` afterwards.
    """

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
