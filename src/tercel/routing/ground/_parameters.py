"""What a parameter's name, type and description say about where its value can come from."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from tercel.routing._schema import Schema, as_schema, branches, choices, members, resolve, type_of
from tercel.routing.english import Unit, split_name, stems, unit_of
from tercel.tools import Tool

Kind = Literal["choice", "flag", "number", "date", "time", "text", "list", "object"]

_MAX_UNION_DEPTH = 8
_IDENTIFYING = stems(
    "id ids uid uuid sku isbn iban email url uri phone password token key username account path "
    "file filename recipient"
)
_PROGRAM = stems(
    "command cmd script sql expression formula equation function regex pattern glob action"
)
_PROSE = stems(
    "query message body subject text content title note summary description prompt answer reply"
)
_DIFFERENCES = stems("change delta difference offset adjustment")
_EMAIL = re.compile(r"^(?:\w+_)?emails?:|mail[_ ]address(?!.* or )", re.IGNORECASE)
_LEADING_VALUE = re.compile(r"\bdefaults?\b.{0,30}", re.IGNORECASE)


@dataclass(frozen=True)
class Parameter:
    """A parameter, or a part of one: an object's field, or a list's item."""

    name: str
    schema: Schema
    required: bool
    root: Schema

    @cached_property
    def options(self) -> list[Schema]:
        """The schema's alternatives, with references followed and null left out."""
        found, pending = [], [self.schema]
        for _ in range(_MAX_UNION_DEPTH):
            nodes, pending = pending, []
            for node in nodes:
                reference = node.get("$ref")
                inner = [resolve(reference, self.root)] if reference else branches(node)
                pending += inner
                if not inner and type_of(node) != "null":
                    found.append(node)
        return found

    @property
    def is_nullable(self) -> bool:
        kinds = [self.schema, *branches(self.schema)]
        return None in self.choices or any(type_of(kind) == "null" for kind in kinds)

    @cached_property
    def choices(self) -> list[Any]:
        listed = [choices(option) for option in self.options]
        return [value for values in listed for value in values or ()] if all(listed) else []

    @cached_property
    def kind(self) -> Kind:
        types = {type_of(option) for option in self.options}
        formats = {option.get("format") for option in self.options}
        if self.choices:
            return "choice"
        if types == {"boolean"}:
            return "flag"
        if types and types <= {"integer", "number"}:
            return "number"
        if types in ({"array"}, {"object"}):
            return "list" if "array" in types else "object"
        if formats & {"date", "date-time"} or "YYYY-MM-DD" in self.description.upper():
            return "date"
        return "time" if "time" in formats or "HH:MM" in self.description.upper() else "text"

    @property
    def description(self) -> str:
        return str(self.schema.get("description", ""))

    @cached_property
    def unit(self) -> Unit | None:
        # "In kilograms" is only the usual case where another parameter picks the units.
        siblings = (stems(name) for name in self.root.get("properties", ()))
        is_chosen = any("unit" in label for label in siblings)
        return unit_of(self.name, "" if is_chosen else self.description)

    @cached_property
    def label(self) -> frozenset[str]:
        return stems(self.name)

    @property
    def identifies(self) -> bool:
        """Whether a value that is not copied from somewhere can only be made up."""
        last = split_name(self.name).split()[-1:]
        return not _IDENTIFYING.isdisjoint(stems(" ".join(last))) or self.is_email

    @property
    def is_signed(self) -> bool:
        bounds = (one.get("minimum", one.get("exclusiveMinimum", -1)) for one in self.options)
        return all(bound < 0 for bound in bounds)

    @property
    def is_difference(self) -> bool:
        return self.kind == "number" and self.is_signed and not _DIFFERENCES.isdisjoint(self.label)

    @property
    def is_email(self) -> bool:
        formats = (option.get("format") for option in self.options)
        return "email" in formats or bool(_EMAIL.search(f"{self.name}: {self.description}"))

    @property
    def is_composed(self) -> bool:
        """Whether the model is expected to write the value itself, as with a message."""
        return self.is_program or (not _PROSE.isdisjoint(self.label) and not self.identifies)

    @property
    def is_program(self) -> bool:
        """Whether the value is in a formal language, and may share no word with the request."""
        is_source = "code" in self.name.lower() and "python" in self.description.lower()
        is_query = "query" in self.name.lower() and "sql" in self.description.lower()
        named = not _PROGRAM.isdisjoint(self.label) or is_source or is_query
        return named and self.kind == "text" and not self.identifies

    def is_default(self, value: object) -> bool:
        if "default" in self.schema:
            default = self.schema["default"]
            return bool(value == default and isinstance(value, bool) == isinstance(default, bool))
        stated = _LEADING_VALUE.search(self.description)
        if not stated or value == "":
            return False
        pattern = rf"(?<![\w.]){re.escape(str(value))}(?!\w|\.\d)"
        return bool(re.search(pattern, stated[0], re.IGNORECASE))

    def allows(self, text: str) -> bool:
        """Whether `text` fits the schema's pattern, if it has one."""
        patterns = [option.get("pattern", "") for option in self.options]
        try:
            return not patterns or any(re.search(pattern, text) for pattern in patterns)
        except re.error:  # Pydantic knows forms that `re` does not.
            return True

    def item(self) -> Parameter:
        items = next((option["items"] for option in self.options if "items" in option), None)
        return replace(self, schema={"description": self.description, **as_schema(items)})

    def field(self, name: str) -> Parameter:
        for option in self.options:
            for key, node, required in members(option):
                if key == name:
                    return Parameter(name, node, required, self.root)
        return Parameter(name, {}, True, self.root)


def parameters_of(tool: Tool) -> list[Parameter]:
    """In the order that the prompt shows them, and the grammar writes them."""
    root = tool.parameters
    return [Parameter(*member, root) for member in members(root)]
