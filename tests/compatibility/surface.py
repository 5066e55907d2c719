"""tercel's public surface as lines of text, and whether one such list can stand for another.

`python -m tests.compatibility.surface` brings `surface.txt` up to date. It refuses a break.
"""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
import sys
import tempfile
import textwrap
import tomllib
from functools import cached_property
from pathlib import Path

import typer.main

import tercel

ROOT = Path(__file__).parents[2]
PINNED = Path(__file__).with_name("surface.txt")
_PROTOCOLS = {"__call__", "__enter__", "__aenter__", "__iter__", "__aiter__", "__len__"}
_FUNCTION = re.compile(r"((?:async )?def \S+?)(\(.*\))")


def current():
    lines = [*_names(), *_commands(), *_routes(), *_settings()]
    return sorted(set(lines), key=lambda line: [*line.removeprefix("async ").split()[1:], line])


def pinned():
    return PINNED.read_text(encoding="utf-8").splitlines()


def breaks(old, new):
    """The lines of `old` that a program could rely on, and `new` no longer honours."""
    signatures = dict(match.groups() for line in new if (match := _FUNCTION.fullmatch(line)))

    def is_honoured(line):
        match = _FUNCTION.fullmatch(line)
        return bool(match) and match[1] in signatures and _accepts(signatures[match[1]], match[2])

    return [line for line in old if line not in set(new) and not is_honoured(line)]


def _accepts(new, old):
    """Whether every call that fits the signature `old` fits `new`, with the same meaning."""
    now, then = _parameters(new), _parameters(old)
    for name, (place, by_name, optional) in then.items():
        if name not in now or place not in (None, now[name][0]):
            return False
        if (by_name and not now[name][1]) or (optional and not now[name][2]):
            return False
    return all(optional or name in then for name, (_, _, optional) in now.items())


def _parameters(signature):
    """For each: its place if it has one, whether it may be named, and whether left out."""
    args = ast.parse(f"def f{signature}: ...").body[0].args
    placed = [*args.posonlyargs, *args.args]
    found = {
        arg.arg: (place, arg in args.args, place >= len(placed) - len(args.defaults))
        for place, arg in enumerate(placed)
    }
    for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True):
        found[arg.arg] = (None, True, default is not None)
    if args.vararg:
        found["*"] = (len(placed), False, True)
    if args.kwarg:
        found["**"] = (None, False, True)
    return found


def _names():
    modules = (module.name for module in pkgutil.walk_packages(tercel.__path__, "tercel."))
    seen = {}
    for home in ["tercel", *sorted(name for name in modules if "._" not in name)]:
        module = importlib.import_module(home)
        for name in module.__all__:
            value, path = getattr(module, name), f"{home}.{name}"
            yield f"name {path}"
            if _is_ours(value) and seen.setdefault(id(value), path) == path:
                yield from _class(path, value) if inspect.isclass(value) else _function(path, value)


def _is_ours(value):
    is_code = inspect.isclass(value) or inspect.isfunction(value)
    return is_code and value.__module__.startswith("tercel")


def _function(path, function, *, is_bound=False):
    parameters = list(inspect.signature(function).parameters.values())[is_bound:]
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in parameters
    ]
    kind = "async def" if inspect.iscoroutinefunction(function) else "def"
    yield f"{kind} {path}{inspect.Signature(bare)}".replace("=Ellipsis", "=...")


def _class(path, cls):
    if issubclass(cls, BaseException):  # A program catches an error by any of its bases.
        yield from (f"base {path} {base.__name__}" for base in cls.__mro__[1:-3])
    if hasattr(cls, "model_fields"):
        for name, field in cls.model_fields.items():
            yield f"attribute {path}.{name}"
            if field.alias not in (None, name):
                yield f"alias {path}.{name} {field.alias}"
        required = sorted(name for name, field in cls.model_fields.items() if field.is_required())
        yield f"def {path}({', '.join(['*', *required]) if required else ''})"
    elif _is_ours(cls.__init__) or dataclasses.is_dataclass(cls):
        yield from _function(path, cls.__init__, is_bound=True)
    for owner in filter(_is_ours, cls.__mro__):
        for name in {*vars(owner), *inspect.get_annotations(owner), *_assigned(owner)}:
            if name in _PROTOCOLS or not name.startswith(("_", "model_", "test_")):
                yield from _member(f"{path}.{name}", inspect.getattr_static(cls, name, None))


def _member(path, member):
    if isinstance(member, staticmethod | classmethod):
        yield from _function(path, member.__func__, is_bound=isinstance(member, classmethod))
    elif inspect.isfunction(member) and not isinstance(member, property | cached_property):
        yield from _function(path, member, is_bound=True)
    else:
        yield f"attribute {path}"


def _assigned(cls):
    """The attributes that `__init__` sets."""
    init = vars(cls).get("__init__")
    if not inspect.isfunction(init) or not Path(init.__code__.co_filename).is_file():
        return
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(init)))):
        is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_set and getattr(node.value, "id", None) == "self":
            yield node.attr


def _commands():
    from tercel.cli._app import make_app

    def walk(path, command):
        yield f"command {path}"
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        options = [p for p in command.params if p.param_type_name == "option"]
        yield from (f"argument {path} {place} {p.name}" for place, p in enumerate(arguments, 1))
        for option in options:
            value = "" if option.is_flag else " VALUE"
            yield from (
                f"flag {path} {flag}{value}" for flag in (*option.opts, *option.secondary_opts)
            )
        for name, inner in getattr(command, "commands", {}).items():
            yield from walk(f"{path} {name}", inner)

    return walk("tercel", typer.main.get_command(make_app()))


def _routes():
    from tercel.daemon import create_app
    from tercel.testing import ScriptedBackend

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        agent = tercel.Agent(model=ScriptedBackend([]))
        spec = create_app(agent, database=f"sqlite:///{folder}/surface.db").openapi()
    for path, methods in spec["paths"].items():
        for method, operation in methods.items():
            route = f"{path} {method.upper()}"
            yield f"route {route}"
            yield from (f"{p['in']} {route} {p['name']}" for p in operation.get("parameters", ()))
    for name, schema in spec["components"]["schemas"].items():
        yield from (f"field {name}.{field}" for field in schema.get("properties", ()))


def _settings():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    yield from (f"extra {name}" for name in project["optional-dependencies"])
    yield from (f"variable {name}" for name in _in_source(r"\b((?:TERCEL|HAWK)_[A-Z_]+)"))
    yield from (f"code {name}" for name in _in_source(r'(?<!startswith\()"(E_[A-Z_]+)"'))


def _in_source(pattern):
    files = Path(tercel.__file__).parent.rglob("*.py")
    return {name for f in files for name in re.findall(pattern, f.read_text("utf-8"))}


if __name__ == "__main__":
    surface = current()
    if broken := breaks(pinned(), surface):
        sys.exit("\n".join(["Programs may rely on these, so keep them working:", *broken]))
    PINNED.write_text("\n".join(surface) + "\n", encoding="utf-8", newline="\n")
