"""Fit what a model wrote to a normalised schema.

The schema leads: a value is converted only when its type is not one that is declared, and only by
`_convert`. Each conversion costs one, and a union takes its cheapest branch. So a value that
already fits is never changed, and coercing twice is the same as coercing once.

One rule is stricter than JSON Schema: an object that lists properties takes no others unless it
says so. A misspelt optional argument must be an error, not a silent default.
"""

from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from datetime import date, datetime, time
from decimal import Decimal
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

from tercel.errors import CallError
from tercel.tools._json import Location, NotPlainError, equal, plain, show, show_all, show_location
from tercel.tools._schema import Schema, conditional_branches, matcher, resolve

# In the order of trying.
_KIND_NAMES = {
    "number": "a number",
    "integer": "an integer",
    "boolean": "true or false",
    "string": "a string",
    "array": "a list",
    "object": "an object",
    "null": "null",
}

_NUMBER = re.compile(r"[+-]?(\d{1,4000}(\.\d*)?|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_MAX_DIGITS = 4000
_MAX_EXACT_FLOAT = 2**53
_WORDS: dict[str, dict[str, bool | None]] = {
    "boolean": {"true": True, "false": False},
    "null": {"null": None, "none": None},
}
_KINDS = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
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
    **dict.fromkeys(("minLength", "minItems"), "must have a length of at least {}"),
    **dict.fromkeys(("maxLength", "maxItems"), "must have a length of at most {}"),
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


class _Fit(NamedTuple):
    value: Any
    cost: int


class _Misfit(Exception):
    """The value at `location` does not fit. `problem` completes a sentence that names it."""

    def __init__(self, location: Location, problem: str, code: str = "E_TYPE_COERCION") -> None:
        self.location, self.problem, self.code = location, problem, code


class _WrongKind(_Misfit):
    """A misfit that says what was expected, so that a union can list all that it takes."""

    def __init__(self, location: Location, value: Any, kinds: list[str], values: list[Any]) -> None:
        choices = [f"one of {show_all(values)}"] if len(values) > 1 else map(show, values)
        expected = " or ".join([*choices, *dict.fromkeys(kinds)]) or "left out"
        super().__init__(location, f"must be {expected}, not {show(value)}")
        self.value, self.kinds, self.values = value, kinds, values
        self.is_tag = False


def coerce(arguments: object, schema: Schema, max_depth: int) -> dict[str, Any]:
    """Return `arguments` as plain values that satisfy `schema`, or raise `CallError`."""
    try:
        if isinstance(arguments, str) and arguments.strip().lower() in ("", "null", "none"):
            arguments = None
        value = plain({} if arguments is None else arguments, max_depth)
        coerced: dict[str, Any] = _Fitter(schema, max_depth).fit(value, [schema], ()).value
    except _Misfit as misfit:
        message = f"{show_location(misfit.location)} {misfit.problem}."
        raise CallError(misfit.code, message) from None
    except NotPlainError as error:
        message = f"{show_location(error.location)} must be {error}."
        raise CallError("E_TYPE_COERCION", message) from None
    except RecursionError:
        message = f"the arguments are nested too deeply; the limit is {max_depth} levels."
        raise CallError("E_LIMIT", message) from None
    return coerced


class _Fitter:
    """One pass over one set of arguments. `parts` are schemas that all apply to one value."""

    def __init__(self, root: Schema, max_depth: int) -> None:
        self._root = root
        self._max_depth = max_depth
        # Without this, the branches of a recursive union each read the whole subtree again.
        self._seen: dict[tuple[Any, ...], tuple[Any, _Fit | _Misfit]] = {}

    def fit(self, value: Any, schemas: list[Any], location: Location) -> _Fit:
        parts = list({id(p): p for each in _dicts(schemas) for p in self._parts(each)}.values())
        key = (location, id(value), *map(id, parts))
        if key not in self._seen:
            try:
                self._seen[key] = value, self._choose(value, parts, _unions(parts), location)
            except _Misfit as misfit:
                self._seen[key] = value, misfit
        _, outcome = self._seen[key]  # The value is kept so that its id is not used again.
        if isinstance(outcome, _Misfit):
            raise outcome
        return outcome

    def _parts(self, schema: Schema) -> Iterator[Schema]:
        yield schema
        if "$ref" in schema:
            yield from self._parts(resolve(schema["$ref"], self._root["$defs"]))
        for member in schema.get("allOf", ()):
            yield from self._parts(member)

    def _choose(
        self, value: Any, parts: list[Schema], unions: list[list[Schema]], location: Location
    ) -> _Fit:
        if not unions:
            return self._fit_parts(value, parts, location)
        fits, misfits = [], []
        for branch in unions[0]:
            more = list(self._parts(branch))
            try:
                fit = self._choose(value, parts + more, unions[1:] + _unions(more), location)
            except _Misfit as misfit:
                misfits.append(misfit)
            else:
                if fit.cost == 0:
                    return fit
                fits.append(fit)
        if not fits:
            raise _most_telling(misfits, location)
        return min(fits, key=lambda fit: fit.cost)

    def _fit_parts(self, value: Any, parts: list[Schema], location: Location) -> _Fit:
        value, cost = self._fit_kind(value, parts, location)
        if isinstance(value, dict | list):
            fit_members = self._fit_object if isinstance(value, dict) else self._fit_array
            value, inner_cost = fit_members(value, parts, location)
            cost += inner_cost
            if inner_cost:  # It has changed, and may no longer be one of an enum's values.
                self._fit_kind(value, parts, location)
        for part in parts:
            if isinstance(value, str) and (expected := _unmet_format(value, part.get("format"))):
                raise _WrongKind(location, value, [expected], [])
            if part.get("type") == "number" and abs(value) > sys.float_info.max:
                raise _Misfit(location, "is too large a number")
            _check_constraints(value, part, self._root, location)
        return _Fit(value, cost)

    def _fit_kind(self, value: Any, parts: list[Schema], location: Location) -> _Fit:
        kinds = _allowed_kinds(parts)
        enums = [part["enum"] for part in parts if "enum" in part]
        enums += [[part["const"]] for part in parts if "const" in part]
        for fit in self._readings(value, kinds, location):
            matches = [[one for one in enum if equal(one, fit.value)] for enum in enums]
            if all(matches):
                if matches and isinstance(matches[0][0], int) and isinstance(fit.value, float):
                    return _Fit(matches[0][0], fit.cost + 1)
                return fit
        if enums:
            others = [set(map(repr, enum)) for enum in enums[1:]]
            shared = [one for one in enums[0] if all(repr(one) in other for other in others)]
            raise _WrongKind(location, value, [], shared)
        if "number" in kinds:
            kinds.remove("integer")
        raise _WrongKind(location, value, [_KIND_NAMES[kind] for kind in kinds], [])

    def _readings(self, value: Any, kinds: list[str], location: Location) -> Iterator[_Fit]:
        if _KINDS[type(value)] in kinds:
            yield _Fit(value, 0)
        for kind in kinds:
            with suppress(ValueError):
                yield _Fit(plain(_convert(value, kind), self._max_depth, location), 1)

    def _fit_array(self, items: Any, parts: list[Schema], location: Location) -> _Fit:
        fits = []
        for index, item in enumerate(items):
            schemas = [_item_schema(part, index) for part in parts]
            if False in schemas:
                raise _Misfit(location, f"must have a length of at most {index}, not {len(items)}")
            fits.append(self.fit(item, schemas, (*location, index)))
        return _Fit([fit.value for fit in fits], sum(fit.cost for fit in fits))

    def _fit_object(self, members: Any, parts: list[Schema], location: Location) -> _Fit:
        required = [name for part in parts for name in part.get("required", ())]
        listed = [name for part in parts for name in part.get("properties", ())]
        conditional = [name for part in parts for name in _conditional_names(part)]
        known = dict.fromkeys(listed + required + conditional)
        closed = bool(listed) or not location
        schemas: dict[str, list[Any]] = {name: [] for name in members}
        for part in parts:
            is_open = "patternProperties" in part or "additionalProperties" in part
            for name in members if is_open else members.keys() & part.get("properties", {}).keys():
                schemas[name] += _member_schemas(part, name)
        # Constant members come first: they tell which branch of a union was meant.
        for name, applying in schemas.items():
            is_tag = any("const" in schema for schema in _dicts(applying))
            if is_tag and (name in required or not _means_null(members[name])):
                try:
                    self.fit(members[name], applying, (*location, name))
                except _WrongKind as misfit:
                    misfit.is_tag = True
                    raise
        for name, applying in schemas.items():
            if False in applying or (closed and not applying and name not in known):
                offer = f"use only {show_all(known)}" if known else "pass none"
                problem = f"is not a known {'field' if location else 'parameter'}; {offer}"
                raise _Misfit((*location, name), problem, "E_UNEXPECTED_ARG")
        if missing := [name for name in dict.fromkeys(required) if name not in members]:
            others = f", and so is {show_all(missing[1:])}" if missing[1:] else ""
            raise _Misfit((*location, missing[0]), f"is required{others}", "E_MISSING_ARG")
        fitted, cost = {}, 0
        for name, member in members.items():
            try:
                fitted[name], member_cost = self.fit(member, schemas[name], (*location, name))
            except _Misfit:
                if name in required or name not in known or not _means_null(member):
                    raise
                member_cost = 1
            cost += member_cost
        return _Fit(fitted, cost)


def _conditional_names(part: Schema) -> Iterator[str]:
    for branch in conditional_branches(part):
        yield from branch.get("properties", ())
        yield from branch.get("required", ())


def _unions(parts: list[Schema]) -> list[list[Schema]]:
    return [part[keyword] for part in parts for keyword in ("anyOf", "oneOf") if keyword in part]


def _dicts(schemas: list[Any]) -> list[Schema]:
    return [schema for schema in schemas if isinstance(schema, dict)]


def _allowed_kinds(parts: list[Schema]) -> list[str]:
    kinds = list(_KIND_NAMES)
    for part in parts:
        if declared := part.get("type"):
            names = [declared] if isinstance(declared, str) else declared
            kinds = [k for k in kinds if k in names or (k == "integer" and "number" in names)]
    return kinds


def _item_schema(part: Schema, index: int) -> Any:
    prefix = part.get("prefixItems", ())
    return prefix[index] if index < len(prefix) else part.get("items")


def _member_schemas(part: Schema, name: str) -> list[Any]:
    found = [
        s for pattern, s in part.get("patternProperties", {}).items() if re.search(pattern, name)
    ]
    if name in part.get("properties", ()):
        found.append(part["properties"][name])
    if not found and "additionalProperties" in part:
        found.append(part["additionalProperties"])
    return found


def _means_null(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("null", "none"))


def _most_telling(misfits: list[_Misfit], location: Location) -> _Misfit:
    """Report the branch that the value came nearest to, or else all that the union takes."""
    wrong = [m for m in misfits if isinstance(m, _WrongKind)]
    wrong_kind = [m for m in wrong if m.location == location]
    wrong_tag = [m for m in wrong if m.is_tag and m.location[:-1] == location != m.location]
    far = {*wrong_kind, *wrong_tag}
    if near := [m for m in misfits if m not in far]:
        return max(near, key=lambda m: (len(m.location), m.code != "E_UNEXPECTED_ARG"))
    first = (wrong_tag or wrong_kind)[0]
    alike = [m for m in wrong if m.location == first.location]
    kinds = [kind for misfit in alike for kind in misfit.kinds]
    return _WrongKind(first.location, first.value, kinds, [v for m in alike for v in m.values])


def _convert(value: Any, kind: str) -> Any:
    """Read `value`, which is of another type, as a `kind`, or raise `ValueError`."""
    # Past this size the digits that the model wrote are already lost.
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < _MAX_EXACT_FLOAT
    if kind == "integer" and is_whole:
        return int(value)
    if kind == "string" and type(value) is int:  # Not a float: 1.10 would become "1.1".
        return str(value)
    text = value.strip() if isinstance(value, str) else ""
    if text.lower() in _WORDS.get(kind, ()):
        return _WORDS[kind][text.lower()]
    if kind in ("integer", "number") and _NUMBER.fullmatch(text):
        number = Decimal(text)
        if kind == "number" and not text.lstrip("+-").isdigit():
            if math.isfinite(float(number)):
                return float(number)
        elif number == int(number) and number.adjusted() < _MAX_DIGITS:
            return int(number)
    elif (kind, text[:1]) in (("array", "["), ("object", "{")):
        return json.loads(text, strict=False)
    raise ValueError(kind)


def _unmet_format(text: str, name: str | None) -> str | None:
    """Describe the format `name` if `text` is not in it. Unknown formats accept everything."""
    if name not in _FORMATS:
        return None
    shape, parse, description = _FORMATS[name]
    with suppress(ValueError):
        if re.fullmatch(shape, text) and parse(text.upper()):
            return None
    return description


def _check_constraints(value: Any, schema: Schema, root: Schema, location: Location) -> None:
    """The keywords that only accept or refuse a value: bounds, patterns and conditions."""
    keywords = {key: item for key, item in schema.items() if key not in _NOT_CONSTRAINTS}
    if not keywords:
        return
    if "unevaluatedProperties" in keywords or "unevaluatedItems" in keywords:
        keywords = dict(schema)  # These depend on what their neighbours evaluate.
    from referencing import Registry

    # The empty registry is what keeps jsonschema from ever fetching a reference.
    validator = _validator_class()(keywords | {"$defs": root.get("$defs", {})}, registry=Registry())
    token = _verdicts.set({})
    try:
        error = next(validator.iter_errors(value), None)
    finally:
        _verdicts.reset(token)
    if error is None:
        return
    if error.validator in ("enum", "const"):
        allowed = error.validator_value if error.validator == "enum" else [error.validator_value]
        problem = f"must be one of {show_all(allowed)}, not {show(error.instance)}"
    elif template := _PROBLEMS.get(error.validator):
        problem = f"{template.format(error.validator_value)}, not {show(error.instance)}"
    else:
        problem = f"cannot be used: {error.message[-_MAX_PROBLEM_CHARS:]}"
    if error.schema_path[0] == "propertyNames":
        problem = f"has a key that {problem}"
    raise _Misfit((*location, *error.absolute_path), problem)


def _matches(validator: Any, pattern: str, value: Any) -> bool:
    return not isinstance(value, str) or bool((match := matcher(pattern)) and match(value))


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

    keywords = {
        "pattern": keyword(_matches),
        "multipleOf": keyword(_is_multiple),
        "anyOf": keyword(lambda *given: any(_fits(*given))),
        "oneOf": keyword(lambda *given: sum(_fits(*given)) == 1),
    }
    return validators.extend(Draft202012Validator, keywords)  # type: ignore[no-untyped-call]
