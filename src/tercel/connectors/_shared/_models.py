"""Which model a connector is given, and what a framework asks of tercel's."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tercel._settings import DEFAULT_LIMITS, Limits
from tercel.backends import Backend, ModelLike
from tercel.errors import TercelConfigError
from tercel.routing import Router
from tercel.routing._shapes import model_shape

AnyModel = Router | ModelLike
NativeT = TypeVar("NativeT")

# A framework would send such a name, and the conversation with it, to its own default provider.
_SPEC = re.compile(r"(hf|ollama|llamacpp|openai|replay|[a-z]):|[./~\\]|.*\.gguf$", re.IGNORECASE)
_OPENAI_NAME = re.compile(r"openai:[^@]*")
_JSON_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")


def as_model(
    model: object, wrap: Callable[[AnyModel], NativeT], *, owns_openai: bool = False
) -> NativeT | str:
    """`wrap` round one of tercel's models, or a name for the framework to look up.

    The caller has taken the framework's own objects out already. `owns_openai` says that it too
    spells a model `openai:NAME`, which is then tercel's only with `@URL`.
    """
    if isinstance(model, str):
        if not (text := model.strip()):  # A framework might fall back on a hosted model.
            raise TercelConfigError(
                "the model's name is empty.", hint="pass None for tercel's default."
            )
        is_theirs = not _SPEC.match(text) or (owns_openai and _OPENAI_NAME.fullmatch(text))
        return model if is_theirs else wrap(model)
    if model is None or isinstance(model, Router | Backend | os.PathLike):
        return wrap(model)
    raise TercelConfigError(
        f"model must be one of the framework's, or a router, a backend or a spec, not {model!r}."
    )


def limits_of(model: object) -> Limits:
    """Those of a `TercelModel`, and the usual ones for any other."""
    router = getattr(model, "router", None)
    return router.limits if isinstance(router, Router) else DEFAULT_LIMITS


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
