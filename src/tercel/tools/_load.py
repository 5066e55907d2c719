"""Tools from a file: a Python module, or JSON schemas."""

from __future__ import annotations

import hashlib
import inspect
import json
import os
import sys
import traceback
from collections.abc import Iterable, Mapping
from importlib import invalidate_caches
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

from tercel._settings import DEFAULT_LIMITS, Limits, user_path
from tercel.errors import TercelConfigError, TercelError, ToolDefinitionError
from tercel.tools._callables import MARK, Mark
from tercel.tools._json import describe_exception
from tercel.tools._registry import within_limit
from tercel.tools._tool import Tool, as_tool


def load_tools(path: str | os.PathLike[str], *, limits: Limits = DEFAULT_LIMITS) -> list[Tool]:
    """Load the tools in a `.json` file of schemas, or in a Python file, which is run.

    A Python file offers its list named `TOOLS`; failing that, its `@tool` functions and `Tool`
    objects; failing that, every public function that it defines. Raises `TercelConfigError`.
    """
    file = user_path(path)
    try:
        data = file.read_bytes()
    except OSError as error:
        raise TercelConfigError(
            f"cannot read tools from {file}: {error.strerror}.",
            hint="give the path of a .py file of functions or a .json file of schemas.",
        ) from error
    is_json = file.suffix.lower() == ".json"
    offered = _read_json(file, data) if is_json else _offered(file, run_module(file, data))
    if not (sources := within_limit(offered, limits)):
        raise TercelConfigError(
            f"{file} has no tools.",
            hint="list at least one schema."
            if is_json
            else "define a public function, mark one with @tool, or list them in TOOLS.",
        )
    return [_as_tool(file, source) for source in sources]


def _as_tool(file: Path, source: Any) -> Tool:
    try:
        return as_tool(source)
    except ToolDefinitionError as error:
        code = getattr(source, "__code__", None)
        here = code is not None and code.co_filename == str(file.resolve())
        place = _place(file, code.co_firstlineno if code and here else None)
        message = f"{place}: {error.message}"
        raise ToolDefinitionError(message, code=error.code, hint=error.hint) from error


def _place(file: object, line: int | None) -> str:
    return f"{file}, line {line}" if line else str(file)


def _read_json(file: Path, data: bytes) -> list[Any]:
    from tercel._text import decode_text  # The client does without its library.

    text = decode_text(data, file)
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        message = f"{_place(file, error.lineno)}: invalid JSON: {error.msg}."
        raise TercelConfigError(message) from error
    except (ValueError, RecursionError) as error:
        raise TercelConfigError(f"{file}: invalid JSON: {describe_exception(error)}.") from error
    if isinstance(document, dict) and isinstance(document.get("tools"), list):
        document = document["tools"]
    schemas = document if isinstance(document, list) else [document]
    if not all(isinstance(schema, dict) for schema in schemas):
        raise TercelConfigError(f"{file} must hold a tool's schema, or a list of them.")
    return schemas


def run_module(file: Path, source: bytes) -> ModuleType:
    location = file.resolve()
    module = _new_module(location)
    try:
        if source.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise SyntaxError("the file is UTF-16; save it as UTF-8")
        # Not through the import system, whose bytecode cache misses an edit in the same second.
        exec(compile(source, location, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        sys.modules.pop(module.__name__, None)
        raise _import_error(file, location, error) from error
    return module


def _new_module(location: Path) -> ModuleType:
    """Make a module in a package of its own, so that a `calendar.py` replaces no other module."""
    folder = str(location.parent)
    package = ModuleType(f"_tercel_tools_{hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]}")
    package.__path__ = [folder]
    module = ModuleType(f"{package.__name__}.{location.stem.replace('.', '_')}")
    module.__file__, module.__package__ = str(location), package.__name__
    sys.modules.setdefault(package.__name__, package)
    sys.modules[module.__name__] = module
    # Last, for the same reason; and for good, as a tool may import a sibling when it is called.
    if folder not in sys.path:
        sys.path.append(folder)
    invalidate_caches()
    return module


def _import_error(file: Path, location: Path, error: BaseException) -> TercelConfigError:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(location)]
    line, cause, hint = lines[-1] if lines else None, describe_exception(error), None
    if isinstance(error, SyntaxError) and not lines:
        line, cause = error.lineno, f"{type(error).__name__}: {error.msg}"
        hint = "save the file as UTF-8." if "utf-8" in error.msg.lower() else None
    elif isinstance(error, TercelError):
        cause, hint = error.message, error.hint
    elif isinstance(error, ModuleNotFoundError):
        hint = f"install it for {sys.executable}, or put it beside the file."
    elif isinstance(error, SystemExit):
        hint = 'put the script\'s own code under `if __name__ == "__main__":`.'
    return TercelConfigError(f"{_place(file, line)}: {cause}", hint=hint)


def _offered(file: Path, module: ModuleType) -> Iterable[Any]:
    names = vars(module)
    if "TOOLS" in names:
        listed = names["TOOLS"]
        if isinstance(listed, str | bytes | Mapping) or not isinstance(listed, Iterable):
            raise TercelConfigError(f"{file}: TOOLS must be a list, not {type(listed).__name__}.")
        return listed
    found = [value for value in names.values() if _is_marked(value)] or [
        value
        for name, value in names.items()
        if not name.startswith("_") and _is_function_of(module, value)
    ]
    return list({id(value): value for value in found}.values())


def _is_marked(value: Any) -> bool:
    # Statically: a module may hold proxies that raise when they are touched.
    kind = type(value)
    if kind is MethodType:
        value = value.__func__
    return issubclass(kind, Tool) or isinstance(inspect.getattr_static(value, MARK, None), Mark)


def _is_function_of(module: ModuleType, value: Any) -> bool:
    if inspect.getattr_static(value, "__wrapped__", None) is not None:
        value = inspect.unwrap(value)
    is_own = type(value) is FunctionType and value.__module__ == module.__name__
    return is_own and value.__name__ != "<lambda>"
