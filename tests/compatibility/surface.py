"""tercel's public surface as lines of text, and whether one such list can stand for another.

`python -m tests.compatibility.surface` brings `surface.txt` up to date. It refuses a break.
"""

import ast
import re
import sys
import tomllib
from pathlib import Path

import typer.main

import tercel
from tests.compatibility import names, protocol

ROOT = Path(__file__).parents[2]
PINNED = Path(__file__).with_name("surface.txt")
_FUNCTION = re.compile(r"((?:async )?def \S+?)(\(.*\))")


def current():
    lines = [*names.lines(names.public_modules()), *_commands(), *protocol.lines(), *_settings()]
    return sorted(set(lines), key=lambda line: [*line.removeprefix("async ").split()[1:], line])


def pinned():
    return PINNED.read_text(encoding="utf-8").splitlines()


def breaks(old, new):
    """The lines of `old` that a program could rely on, and `new` no longer honours."""
    signatures = dict(match.groups() for line in new if (match := _FUNCTION.fullmatch(line)))

    def is_honoured(line):
        match = _FUNCTION.fullmatch(line)
        return bool(match) and match[1] in signatures and _accepts(signatures[match[1]], match[2])

    kept = set(new)
    return [line for line in old if line not in kept and not is_honoured(line)]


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


def _settings():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    yield from (f"extra {name}" for name in project["optional-dependencies"])
    yield from (f"variable {name}" for name in _in_source(r"\b((?:TERCEL|HAWK)_[A-Z_]+)"))
    yield from (f"code {name}" for name in _in_source(r'(?<!startswith\()"([EW]_[A-Z_]+)"'))


def _in_source(pattern):
    files = Path(tercel.__file__).parent.rglob("*.py")
    return {name for f in files for name in re.findall(pattern, f.read_text("utf-8"))}


if __name__ == "__main__":
    surface = current()
    if broken := breaks(pinned(), surface):
        sys.exit("\n".join(["Programs may rely on these, so keep them working:", *broken]))
    PINNED.write_text("\n".join(surface) + "\n", encoding="utf-8", newline="\n")
