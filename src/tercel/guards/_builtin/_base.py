"""What the built-in orbitals share. Each is a dataclass of its settings; see `check_fields`."""

import math
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from numbers import Number
from typing import Annotated, Any, ClassVar, Literal

from tercel._runtime import acall
from tercel._settings import require_count, require_names
from tercel.errors import TercelConfigError
from tercel.guards._orbital import ErrorPolicy, Orbital, OrbitalContext, Verdict, require_text
from tercel.guards._settings import check_fields
from tercel.tools import jsonable


def require_some(name: str, value: object) -> tuple[str, ...]:
    """A list of names that is not empty, since a guard of nothing would pass everything."""
    if not (names := require_names(name, value)):
        raise TercelConfigError(f"{name} is empty, so the orbital would check nothing.")
    return tuple(dict.fromkeys(require_text(f"each of {name}", one) for one in names))


Count = Annotated[int, require_count]
SomeNames = Annotated[Iterable[str], require_some]
CallAction = Literal["block", "ask"]


@dataclass(kw_only=True, eq=False, repr=False)
class BuiltIn(Orbital):
    """Checks a subclass's fields when it is made, and lists them in its `config`.

    A subclass has a plain `_judge`, or else a `check` of its own.

    Attributes:
        _instant_chars: the longest text that `_judge` ends at once on. Others get a thread.
    """

    calls_model = False
    _instant_chars: ClassVar[float] = math.inf

    name: Any = None
    reads: Iterable[str] = ()
    timeout: float | None = 30.0
    on_error: ErrorPolicy = "block"
    observe: bool = False

    def __post_init__(self) -> None:
        check_fields(self)
        Orbital.__init__(self, **{one.name: getattr(self, one.name) for one in fields(BuiltIn)})

    async def check(self, ctx: OrbitalContext) -> Verdict:
        if len(ctx.message) <= self._instant_chars:
            return self._judge(ctx)
        return await acall(lambda: self._judge(ctx))

    def config(self) -> dict[str, Any]:
        own = [one for one in fields(self)[len(fields(BuiltIn)) :] if one.name != "connector"]
        return super().config() | {one.name: _described(getattr(self, one.name)) for one in own}

    def _judge(self, ctx: OrbitalContext) -> Verdict:
        raise NotImplementedError

    def _is_instant(self, ctx: OrbitalContext) -> bool:
        is_own = getattr(self.check, "__func__", None) is BuiltIn.check  # And not overridden.
        return is_own and len(ctx.message) <= self._instant_chars


@dataclass(kw_only=True, eq=False, repr=False)
class ToolOrbital(BuiltIn):
    """One that judges only the calls of `tools`, which are names or globs; by default, all."""

    tools: SomeNames | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tool_patterns = self.tools or ()

    def covers(self, tool: str) -> bool:
        return self.tools is None or matches(self.tools, tool)


def _described(setting: Any) -> Any:
    """A function or a model goes by its name: its `repr` may hold an address in memory or a key."""
    if isinstance(setting, Collection | Number | os.PathLike | None):
        return jsonable(setting)
    setting = getattr(setting, "func", setting)
    names = (getattr(setting, one, None) for one in ("__qualname__", "model_name", "name", "model"))
    return next((name for name in names if isinstance(name, str)), type(setting).__name__)


def matches(globs: Iterable[str], tool: str) -> bool:
    return any(fnmatchcase(tool, glob) for glob in globs)
