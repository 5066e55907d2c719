"""What the built-in orbitals share. Each is a dataclass of its settings.

A setting's type says how it is checked, so these modules must not postpone their annotations.
"""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from functools import partial
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from tercel._settings import require_count, require_names, require_type
from tercel.errors import TercelConfigError
from tercel.guards._orbital import ErrorPolicy, Orbital, Verdict, require_choice, require_text


def require_some(name: str, value: object) -> tuple[str, ...]:
    """A list of names that is not empty, since a guard of nothing would pass everything."""
    if not (names := require_names(name, value)):
        raise TercelConfigError(f"{name} is empty, so the orbital would check nothing.")
    return tuple(dict.fromkeys(require_text(f"each of {name}", one) for one in names))


Text = Annotated[str, require_text]
Count = Annotated[int, require_count]
CountFromZero = Annotated[int, partial(require_count, minimum=0)]
Names = Annotated[Iterable[str], require_names]
SomeNames = Annotated[Iterable[str], require_some]
CallAction = Literal["block", "ask"]


@dataclass(kw_only=True, eq=False, repr=False)
class BuiltIn(Orbital):
    """Checks a subclass's fields when it is made, and lists them in its `config`."""

    calls_model = False

    name: Any = None
    reads: Iterable[str] = ()
    timeout: float | None = 30.0
    on_error: ErrorPolicy = "block"
    observe: bool = False

    def __post_init__(self) -> None:
        for one in fields(self):
            setattr(self, one.name, _checked(one.name, one.type, getattr(self, one.name)))
        Orbital.__init__(self, **{one.name: getattr(self, one.name) for one in fields(BuiltIn)})

    def config(self) -> dict[str, Any]:
        own = fields(self)[len(fields(BuiltIn)) :]
        return super().config() | {one.name: getattr(self, one.name) for one in own}


@dataclass(kw_only=True, eq=False, repr=False)
class ToolOrbital(BuiltIn):
    """One that judges only the calls of `tools`, which are names or globs; by default, all."""

    tools: SomeNames | None = None

    def covers(self, tool: str) -> bool:
        return self.tools is None or matches(self.tools, tool)

    def _tool_patterns(self) -> Iterable[str]:
        return self.tools or ()


def _checked(name: str, kind: Any, value: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Union:  # A setting that may be `None`.
        return None if value is None else _checked(name, arguments[0], value)
    if origin is Annotated:
        return arguments[1](name, value)
    if origin is Literal:
        require_choice(name, value, arguments)
    elif kind is bool:
        require_type(name, value, bool, "True or False")
    return value


def require_one_answer(reply: str | None, guidance: str | None) -> None:
    if reply is not None and guidance is not None:
        raise TercelConfigError("give a reply or guidance, not both.")


def matches(globs: Iterable[str], tool: str) -> bool:
    return any(fnmatchcase(tool, glob) for glob in globs)


def stop_call(action: CallAction, reply: str, reason: str, **annotations: Any) -> Verdict:
    return Verdict(action, reply=reply, reason=reason, annotations=annotations)
