"""Typed data from text."""

from __future__ import annotations

import json
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, TypeVar

from tercel._settings import Limits
from tercel.backends import Backend
from tercel.errors import CallError, TercelConfigError
from tercel.messages import Message
from tercel.routing._checking import restored
from tercel.routing._constraint import value_constraint
from tercel.routing._passes import Draft, Event, constrained_pass
from tercel.routing._prompt import Prompt, extracting_prompt
from tercel.routing._routing import with_repairs
from tercel.routing._schema import Schema

if TYPE_CHECKING:
    from pydantic import BaseModel

ModelT = TypeVar("ModelT", bound="BaseModel")


def schema_of(model: type[BaseModel]) -> Schema:
    from pydantic import BaseModel, PydanticUserError

    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise TercelConfigError(f"schema must be a Pydantic model class, not {model!r}.")
    try:
        return model.model_json_schema()
    except PydanticUserError as error:
        raise TercelConfigError(f"{model.__name__} has no JSON Schema: {error.message}") from error


def extract(
    backend: Backend,
    conversation: Sequence[Message],
    model: type[ModelT],
    limits: Limits,
    max_repairs: int,
) -> Generator[Event, None, tuple[ModelT, str]]:
    """Return the validated value, and the JSON that it was read from."""
    schema = schema_of(model)
    constraint = value_constraint(schema)

    def write(prompt: Prompt) -> Generator[Event, None, Draft]:
        return constrained_pass(backend, prompt, constraint, source=conversation[-1].content)

    def read(draft: Draft) -> tuple[ModelT, str]:
        if draft.cut:
            raise CallError("E_TRUNCATED", "the reply was cut off at the token limit.")
        text = json.dumps(restored(_first_value(draft.text, schema), limits.max_depth))
        return validate(text, model), text

    return with_repairs(extracting_prompt(conversation, schema), write, read, max_repairs)


def validate(text: str, model: type[ModelT]) -> ModelT:
    from pydantic import ValidationError

    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        fault = error.errors()[0]
        code = {"missing": "E_MISSING_ARG", "extra_forbidden": "E_UNEXPECTED_ARG"}.get(
            fault["type"], "E_TYPE_COERCION"
        )
        where = ".".join(map(str, fault["loc"])) or "the value"
        raise CallError(code, f"{where}: {fault['msg']}.") from error


def _first_value(text: str, schema: Schema) -> object:
    """The JSON in a reply that may have reasoning, prose or a code fence around it."""
    text = text.strip()
    if not text:
        raise CallError("E_EMPTY", "the reply was empty.")
    if text[0] not in '{["':
        text = text.split("</think>", 1)[-1].strip()
        text = text[max(0, text.find("[" if schema.get("type") == "array" else "{")) :]
    try:
        return json.JSONDecoder(strict=False).raw_decode(text)[0]
    except (ValueError, RecursionError) as error:
        raise CallError("E_BAD_SYNTAX", f"the reply is not JSON: {error}.") from error
