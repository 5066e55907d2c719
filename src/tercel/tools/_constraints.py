"""The keywords that only accept or refuse a value: bounds, patterns, formats and conditions."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from datetime import date, datetime, time
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

from tercel.tools._json import Location, show, show_all

# Coercion sees to these itself, as it descends.
_NOT_CONSTRAINTS = frozenset(
    {"type", "enum", "const", "$ref", "$defs", "allOf", "anyOf", "required"}
    | {"properties", "patternProperties", "additionalProperties", "prefixItems", "items"}
    | {"description", "default", "examples", "format"}
)
_PROBLEMS = {
    "minimum": "must be at least {}",
    "maximum": "must be at most {}",
    "exclusiveMinimum": "must be more than {}",
    "exclusiveMaximum": "must be less than {}",
    "multipleOf": "must be a multiple of {}",
    "minLength": "must have a length of at least {}",
    "maxLength": "must have a length of at most {}",
    "minItems": "must have a length of at least {}",
    "maxItems": "must have a length of at most {}",
    "uniqueItems": "must hold each item once",
    "pattern": "must match the pattern {}",
    "oneOf": "must fit exactly one of the allowed forms",
    "anyOf": "must fit one of the allowed forms",
}
_MAX_PROBLEM_CHARS = 160
# Which value fits which branch, by their ids, during one check.
_verdicts: ContextVar[dict[tuple[int, int], bool]] = ContextVar("verdicts")

# The shapes keep out what `fromisoformat` or Pydantic would read by guessing, such as "20250301".
_DAY, _CLOCK = r"\d{4}-\d\d-\d\d", r"\d\d:\d\d.*"
_FORMATS: dict[str, tuple[str, Callable[[str], object], str]] = {
    "date": (_DAY, date.fromisoformat, "a date as YYYY-MM-DD"),
    "time": (_CLOCK, time.fromisoformat, "a time as HH:MM:SS"),
    "date-time": (
        f"{_DAY}[Tt ]{_CLOCK}",
        datetime.fromisoformat,
        "a date and time as YYYY-MM-DDTHH:MM:SS",
    ),
}


def unmet_format(text: str, name: str | None) -> str | None:
    """Describe the format `name` if `text` is not in it. Unknown formats accept everything."""
    if name not in _FORMATS:
        return None
    shape, parse, description = _FORMATS[name]
    try:
        parse(text.upper())
    except ValueError:
        return description
    return None if re.fullmatch(shape, text) else description


def violation(
    value: Any, schema: Mapping[str, Any], root: Mapping[str, Any]
) -> tuple[Location, str] | None:
    """Say where in `value`, and how, it breaks a constraint of `schema`."""
    keywords = {key: item for key, item in schema.items() if key not in _NOT_CONSTRAINTS}
    if not keywords:
        return None
    if "unevaluatedProperties" in keywords or "unevaluatedItems" in keywords:
        keywords = dict(schema)  # These depend on what their neighbours evaluate.
    from referencing import Registry

    # The empty registry is what keeps jsonschema from ever fetching a reference.
    validator = _validator_class()(
        {**keywords, "$defs": root.get("$defs", {})}, registry=Registry()
    )
    token = _verdicts.set({})
    try:
        error = next(validator.iter_errors(value), None)
    finally:
        _verdicts.reset(token)
    if error is None:
        return None
    if error.validator in ("enum", "const"):
        allowed = error.validator_value if error.validator == "enum" else [error.validator_value]
        problem = f"must be one of {show_all(allowed)}, not {show(error.instance)}"
    elif template := _PROBLEMS.get(error.validator):
        problem = f"{template.format(error.validator_value)}, not {show(error.instance)}"
    else:
        problem = f"cannot be used: {error.message[-_MAX_PROBLEM_CHARS:]}"
    if error.schema_path[0] == "propertyNames":
        problem = f"has a key that {problem}"
    return tuple(error.absolute_path), problem


def is_python_pattern(pattern: str) -> bool:
    try:
        re.compile(pattern)
    except (re.error, OverflowError):
        return False
    return True


def is_pattern(pattern: object) -> bool:
    return isinstance(pattern, str) and (
        is_python_pattern(pattern) or _linear_matcher(pattern) is not None
    )


@lru_cache(maxsize=1024)
def _linear_matcher(pattern: str) -> Callable[[str], bool] | None:
    r"""Pydantic's engine never backtracks and knows `\p{L}`, but it has no look-around."""
    from pydantic_core import SchemaError, SchemaValidator, core_schema

    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
    except SchemaError:
        return None


def _matches(validator: Any, pattern: str, value: Any) -> bool:
    return not isinstance(value, str) or bool(
        (_linear_matcher(pattern) or re.compile(pattern).search)(value)
    )


def _is_multiple(validator: Any, step: float, value: Any) -> bool:
    # In floating point, 19.99 is not a multiple of 0.01.
    return not validator.is_type(value, "number") or Fraction(str(value)) % Fraction(str(step)) == 0


def _fits(validator: Any, branches: list[Any], value: Any) -> Iterator[bool]:
    # jsonschema reads the subtree again for each branch, which is exponential in a recursive union.
    verdicts = _verdicts.get()
    for branch in branches:
        key = (id(value), id(branch))
        if key not in verdicts:
            verdicts[key] = next(validator.descend(value, branch), None) is None
        yield verdicts[key]


@cache
def _validator_class() -> Any:
    from jsonschema import Draft202012Validator, ValidationError, validators

    def keyword(holds: Callable[[Any, Any, Any], bool]) -> Any:
        def check(validator: Any, argument: Any, value: Any, schema: Any) -> Iterator[Exception]:
            if not holds(validator, argument, value):
                yield ValidationError("")

        return check

    extend: Callable[..., Any] = validators.extend
    return extend(
        Draft202012Validator,
        {
            "pattern": keyword(_matches),
            "multipleOf": keyword(_is_multiple),
            "anyOf": keyword(lambda *given: any(_fits(*given))),
            "oneOf": keyword(lambda *given: sum(_fits(*given)) == 1),
        },
    )
