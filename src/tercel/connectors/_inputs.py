"""What a connector is given, and what a framework sends it."""

from __future__ import annotations

import os
import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from tercel.backends import Backend, ModelLike
from tercel.errors import TercelConfigError
from tercel.guards import Connector, ModelT, generate_with
from tercel.messages import Role
from tercel.routing import Router, model_shape
from tercel.tools import Tool, as_tool

AnyModel = Router | ModelLike
T = TypeVar("T")

# A framework would send such a name, and the conversation with it, to its own default provider.
_SPEC = re.compile(r"(hf|ollama|llamacpp|openai|replay|[a-z]):|[./~\\]|.*\.gguf$", re.IGNORECASE)
_WEIGHTS = (".gguf", ".safetensors")  # Any other folder may be named after a hosted model.
_OPENAI_NAME = re.compile(r"openai:[^@]*")
_JSON_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "assistant": "assistant"}


class FrameworkConnector(Connector[T]):
    """`known` are the keywords of the framework's agent, less those that the atom supplies."""

    def __init__(self, model: object, options: dict[str, Any], known: Collection[str]) -> None:
        if unknown := set(options).difference(known):
            raise TercelConfigError(
                f'"{min(unknown)}" is not an option of this connector.',
                hint="the atom gives the name and the instructions; "
                f"the options are {', '.join(sorted(known))}.",
            )
        self.model = self._as_model(model)
        self._options = options
        if isinstance(router := getattr(self.model, "router", None), Router):
            self.limits = router.limits

    async def generate_structured(
        self, model: Any, *, system: str, prompt: str, schema: type[ModelT]
    ) -> ModelT:
        chosen = self.model if model is None else self._as_model(model)
        if isinstance(router := getattr(chosen, "router", None), Router):
            return await generate_with(router, system, prompt, schema)
        return await self._generate(chosen, system, prompt, schema)

    @abstractmethod
    def _as_model(self, model: Any) -> Any:
        """What the framework's agent takes as its model."""

    @abstractmethod
    async def _generate(self, model: Any, system: str, prompt: str, schema: type[ModelT]) -> ModelT:
        """`generate_structured`, on one of the framework's own models."""


def as_model(model: object, wrap: Callable[[AnyModel], T], *, owns_openai: bool = False) -> T | str:
    """`wrap` round one of tercel's models, or a name for the framework to look up.

    The caller has taken the framework's own objects out already. `owns_openai` says that it too
    spells a model `openai:NAME`, which is then tercel's only with `@URL`.
    """
    if isinstance(model, str):
        if not (text := model.strip()):  # A framework might fall back on a hosted model.
            raise TercelConfigError(
                "the model's name is empty.", hint="pass None for tercel's default."
            )
        files = Path(text).glob("*")
        is_spec = _SPEC.match(text) or any(one.suffix.lower() in _WEIGHTS for one in files)
        is_theirs = not is_spec or (owns_openai and _OPENAI_NAME.fullmatch(text))
        return model if is_theirs else wrap(model)
    if model is None or isinstance(model, Router | Backend | os.PathLike):
        return wrap(model)
    raise TercelConfigError(
        f"model must be one of the framework's, or a router, a backend or a spec, not {model!r}."
    )


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def described(name: str | None, description: str | None, parameters: object) -> Tool:
    """A tool of the framework, as one that tercel can offer and validate but not run."""
    return as_tool({"name": name, "description": description, "parameters": parameters})


def read_response_format(wanted: Any) -> Mapping[str, Any] | None:
    """The schema in a Pydantic model, a JSON Schema, or one of OpenAI's three formats."""
    match wanted:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"json_schema": {"schema": dict() as schema}} | {"schema": dict() as schema}:
            return schema
        case {"type": str(kind)} if kind not in _JSON_TYPES:
            raise TercelConfigError(f'a response_format of type "{kind}" holds no JSON Schema.')
    return wanted if isinstance(wanted, Mapping) else model_shape(wanted).schema


def read_role(role: str) -> Role:
    """Who says a message's words. A role that is not known is the user's, whose text is checked."""
    return _ROLES.get(role, "user")


class Arrival(Generic[T]):
    """The user's messages since the model or a tool last spoke are `new`.

    Args:
        role_of: gives `user`, `system`, or anything else for what the agent said or did.
        is_stored: a session will keep the whole list. Nothing shows that an earlier message of the
            user has been checked, so all count as new.
    """

    def __init__(
        self, items: Sequence[T], role_of: Callable[[T], str | None], *, is_stored: bool = False
    ) -> None:
        new: dict[int, T] = {}
        for index, item in enumerate(items):
            if (role := role_of(item)) == "user":
                new[index] = item
            elif role != "system" and not is_stored:
                new.clear()
        self.items, self.new = list(items), list(new.values())
        self.others = [item for index, item in enumerate(items) if index not in new]
        self._place = max(new) - len(new) + 1 if new else len(items)

    def replaced(self, stand_in: T) -> list[T]:
        """The items with `stand_in` for all the new ones, where the last of them stood."""
        return [*self.others[: self._place], stand_in, *self.others[self._place :]]

    @staticmethod
    def join(texts: Iterable[str]) -> str:
        """Several messages as the one text that the input orbitals read."""
        return "\n\n".join(texts)
