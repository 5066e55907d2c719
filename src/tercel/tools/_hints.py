"""Reading what a function says of itself: its annotations and its docstring."""

from __future__ import annotations

import ast
import builtins
import inspect
import re
import sys
import textwrap
import typing
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType, SimpleNamespace, UnionType
from typing import (
    Annotated,
    Any,
    ForwardRef,
    Literal,
    NamedTuple,
    TypeAlias,
    TypeVar,
    get_args,
    get_origin,
)

from tercel.tools._callables import Peeled

T = TypeVar("T")

_OPENING_SECTION = re.compile(r"\A((?:Args|Arguments|Parameters|Attributes):\n)(\S.*(?:\n.+)*)")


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
        self.locals: dict[str, Any] = {
            **(peeled.mark.names if peeled.mark else {}),
            **enclosing_names(core),
            **_class_names(peeled),
            **{variable.__name__: variable for variable in getattr(core, "__type_params__", ())},
        }

    def resolve(self, annotation: Any) -> Any:
        """Evaluate one annotation, so that the return type and its neighbours need not resolve."""
        holder = SimpleNamespace(__annotations__={"value": annotation})
        return typing.get_type_hints(holder, self.globals, self.locals, True)["value"]

    def is_injected(self, annotation: Any) -> bool:
        """Whether `Injected` is in the annotation, even around a name only type checkers see."""
        with suppress(Exception):
            annotation = self.resolve(annotation)
        if isinstance(annotation, ForwardRef):
            annotation = annotation.__forward_arg__
        if isinstance(annotation, str):
            return any(_holds_mark(self._try(name)) for name in _dotted_names(annotation))
        return _holds_mark(annotation)

    def _try(self, name: str) -> Any:
        try:
            return self.resolve(name)
        except Exception:
            return Injected if name.rpartition(".")[2] == "Injected" else None


def _holds_mark(annotation: Any) -> bool:
    return annotation is _InjectedMark or any(map(_holds_mark, get_args(annotation)))


def _dotted_names(source: str) -> Iterator[str]:
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(source.strip("'\""), mode="eval")):
            if isinstance(node, ast.Name | ast.Attribute):
                yield ast.unparse(node)


def enclosing_names(function: Any) -> dict[str, Any]:
    """The local types around a nested function, while the call that defined it is running.

    A postponed annotation is only text, so the function itself keeps no reference to them.
    """
    code = getattr(function, "__code__", None)
    if code is None or "<locals>" not in code.co_qualname:
        return {}
    parts = [part for hint in function.__annotations__.values() for part in mentioned_types(hint)]
    texts = [part.__forward_arg__ if isinstance(part, ForwardRef) else part for part in parts]
    mentioned = {name for text in texts if isinstance(text, str) for name in _dotted_names(text)}
    local_class = any(isinstance(part, type) and "<locals>" in part.__qualname__ for part in parts)
    # Reading a frame's locals makes it hold a copy of them, so do it only when there is a need.
    if not local_class and mentioned <= vars(builtins).keys():
        return {}
    names: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals is function.__globals__ and _defines(frame.f_code, code):
            for name, value in frame.f_locals.items():
                if name in mentioned or isinstance(value, type) or get_origin(value):
                    names.setdefault(name, value)
    return names


def _defines(outer: CodeType, code: CodeType) -> bool:
    inner = (constant for constant in outer.co_consts if isinstance(constant, CodeType))
    return any(each is code or _defines(each, code) for each in inner)


def _class_names(peeled: Peeled) -> dict[str, Any]:
    """The types nested in a method's class."""
    names: dict[str, Any] = {}
    for layer in peeled.layers:
        if inspect.ismethod(layer):
            owner = layer.__self__
            for base in reversed((owner if isinstance(owner, type) else type(owner)).__mro__):
                names |= {
                    k: v for k, v in vars(base).items() if isinstance(v, type) or get_origin(v)
                }
    return names


def annotated_text(annotation: Any) -> str | None:
    """The description in `Annotated[int, "how long"]`, also when it is optional."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        for item in reversed(arguments[1:]):
            if isinstance(text := getattr(item, "documentation", item), str):
                return text
        return annotated_text(arguments[0])
    if origin in (typing.Union, UnionType, typing.Required, typing.NotRequired):
        members = [member for member in arguments if member is not type(None)]
        return annotated_text(members[0]) if len(members) == 1 else None
    return None


def mentioned_types(annotation: Any) -> Iterator[Any]:
    """Yield the annotation and everything that it is built from."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    yield origin or annotation
    if origin is not Literal:
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from mentioned_types(argument)


class Docstring(NamedTuple):
    description: str
    parameters: dict[str, str]


@lru_cache(maxsize=1024)
def read_docstring(text: str) -> Docstring:
    """Split the prose from the parameters; other sections are of no use to a model."""
    text = inspect.cleandoc(text).strip()
    if "\n" not in text and not text.startswith(":"):
        return Docstring(text, {})
    import docstring_parser

    # Dedenting flattens a section that starts on the first line. Restore it, and start with a
    # newline so that the parser does not flatten it again.
    text = _OPENING_SECTION.sub(lambda match: match[1] + textwrap.indent(match[2], "    "), text)
    try:
        parsed = docstring_parser.parse(f"\n{text}")
    except Exception:  # It raises more than its own ParseError, and prose is never a mistake.
        return Docstring(text, {})
    parameters = {
        name.strip(): " ".join(parameter.description.split())
        for parameter in parsed.params
        if parameter.description
        for name in parameter.arg_name.split(",")
    }
    return Docstring((parsed.description or "").strip(), parameters)
