"""The part of the surface that a Python program imports: names, signatures and attributes."""

import ast
import importlib
import inspect
import pkgutil
import re
import textwrap
from inspect import Parameter
from pathlib import Path
from typing import Unpack, get_args, get_origin, is_typeddict

from pydantic import BaseModel

import tercel

ROOT = Path(__file__).parents[2]

# Only tercel makes these, so their attributes and methods are promised, and not their constructors.
MADE_BY_TERCEL = {
    "tercel.client": "DaemonInfo",
    "tercel.evals": "Bin Calibration Change Comparison Confusion CurvePoint Estimate Job "
    "Learning Outcome Share Summary",
    "tercel.guards": "CallDecision CheckResult InputDecision OrbitalResult OutputAttempt "
    "OutputDecision OutputGate ResultDecision TurnReport TurnState",
    "tercel.memory": "Edge Graph Imported Node",
    "tercel.models": "StoredModel",
    "tercel.routing": "CallReport Explanation ValueReport",
}
_PROTOCOLS = {"__call__", "__enter__", "__aenter__", "__iter__", "__aiter__", "__len__"}


def public_modules():
    """The modules that the manual names."""
    text = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/**/*.md"))
    found = (module.name for module in pkgutil.walk_packages(tercel.__path__, "tercel."))
    shown = (name for name in found if re.search(rf"(?<![\w./]){re.escape(name)}\b", text))
    return [tercel, *map(importlib.import_module, sorted(n for n in shown if "._" not in n))]


def exports(modules):
    for module in modules:
        # A lazy name that needs an extra is left out of `__all__`, and is public all the same.
        lazy = [name for name in getattr(module, "_HOMES", ()) if not name.startswith("_")]
        for name in dict.fromkeys([*module.__all__, *lazy]):
            yield f"{module.__name__}.{name}", getattr(module, name)


def lines(modules):
    seen = {}
    for path, value in exports(modules):
        yield f"name {path}"
        if is_ours(value) and seen.setdefault(id(value), path) == path:
            yield from _class(path, value) if inspect.isclass(value) else _function(path, value)


def is_ours(value):
    is_code = inspect.isclass(value) or inspect.isfunction(value)
    return is_code and value.__module__.startswith("tercel")


def _function(path, function, *, is_bound=False):
    parameters, follows_private = [], False
    for one in list(inspect.signature(function).parameters.values())[is_bound:]:
        if one.kind is one.VAR_KEYWORD:
            named = {parameter.name for parameter in parameters}
            parameters += [p for p in _keywords(function, one) if p.name not in named]
        elif one.name.startswith("_") and one.default is not one.empty:
            follows_private = True
        else:
            # A place that is counted past a private parameter is no promise.
            has_lost_place = follows_private and one.kind is one.POSITIONAL_OR_KEYWORD
            kind = one.KEYWORD_ONLY if has_lost_place else one.kind
            parameters.append(_parameter(one.name, kind, one.default is not one.empty))
    return [_definition(path, parameters, is_async=inspect.iscoroutinefunction(function))]


def _keywords(function, rest):
    """What `**rest` stands for: the keys of its `Unpack[...]`, or else itself."""
    annotation = rest.annotation
    if isinstance(annotation, str) and "Unpack[" in annotation:
        # `get_type_hints` would trip on the other annotations, whose imports may be for mypy only.
        annotation = eval(annotation, inspect.unwrap(function).__globals__)
    if get_origin(annotation) is Unpack and is_typeddict(keys := get_args(annotation)[0]):
        return _by_name({name: name in keys.__optional_keys__ for name in keys.__annotations__})
    return [_parameter(rest.name, rest.kind, False)]


def _by_name(optional):
    names = sorted(name for name in optional if not name.startswith("_"))
    return [_parameter(name, Parameter.KEYWORD_ONLY, optional[name]) for name in names]


def _parameter(name, kind, is_optional):
    return Parameter(name, kind, default=... if is_optional else Parameter.empty)


def _definition(path, parameters, *, is_async=False):
    signature = str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")
    return f"{'async def' if is_async else 'def'} {path}{signature}"


def _class(path, cls):
    if issubclass(cls, BaseException):  # A program catches an error by any of its bases.
        bases = (base.__name__ for base in cls.__mro__[1:-3])
        yield from (f"base {path} {base}" for base in bases if not base.startswith("_"))
    declared = _declared(cls)
    fields = cls.model_fields if issubclass(cls, BaseModel) else {}
    fields = {name: field for name, field in fields.items() if name in declared}
    yield from _constructor(path, cls, fields)
    for name, field in fields.items():
        aliases = {field.alias, *getattr(field.validation_alias, "choices", ())} - {None, name}
        yield from (f"alias {path}.{name} {alias}" for alias in aliases)
    for name in declared:
        yield from _member(f"{path}.{name}", inspect.getattr_static(cls, name, None))


def _constructor(path, cls, fields):
    package = ".".join(cls.__module__.split(".")[:2])
    if cls.__name__ in MADE_BY_TERCEL.get(package, "").split():
        return []
    if is_ours(cls.__init__):
        return _function(path, cls.__init__, is_bound=True)
    if issubclass(cls, BaseModel):
        optional = {name: not field.is_required() for name, field in fields.items()}
        return [_definition(path, _by_name(optional))]
    return []


def _declared(cls):
    """The public members that tercel's own classes define. A library may change its bases'."""
    names = {
        name
        for owner in filter(is_ours, cls.__mro__)
        for name in (*vars(owner), *inspect.get_annotations(owner), *_assigned(owner))
    }
    if issubclass(cls, BaseModel):  # Pydantic writes `model_config` and more into each subclass.
        names -= {name for name in dir(BaseModel) if name.startswith("model_")}
    return {name for name in names if name in _PROTOCOLS or not name.startswith(("_", "test_"))}


def _member(path, member):
    if isinstance(member, staticmethod | classmethod):
        return _function(path, member.__func__, is_bound=isinstance(member, classmethod))
    if inspect.isfunction(member):
        return _function(path, member, is_bound=True)
    return [f"attribute {path}"]


def _assigned(cls):
    """The attributes that `__init__` sets."""
    init = vars(cls).get("__init__")
    if not inspect.isfunction(init) or not Path(init.__code__.co_filename).is_file():
        return
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(init)))):
        is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_set and getattr(node.value, "id", None) == "self":
            yield node.attr
