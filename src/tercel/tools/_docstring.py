"""Descriptions from Google, NumPy and Sphinx docstrings."""

from __future__ import annotations

import inspect
import re
import textwrap
from functools import lru_cache
from typing import NamedTuple

_OPENING_SECTION = re.compile(r"\A((?:Args|Arguments|Parameters|Attributes):\n)(\S.*(?:\n.+)*)")


class Docstring(NamedTuple):
    description: str
    parameters: dict[str, str]


@lru_cache(maxsize=1024)
def read_docstring(text: str) -> Docstring:
    """Split the prose from the parameters; other sections are of no use to a model."""
    text = inspect.cleandoc(text).strip()
    if "\n" not in text and not text.startswith(":"):
        return Docstring(text, {})
    import docstring_parser

    # Dedenting flattens a section that starts on the first line. Restore it, and start with a
    # newline so that the parser does not flatten it again.
    text = _OPENING_SECTION.sub(lambda match: match[1] + textwrap.indent(match[2], "    "), text)
    try:
        parsed = docstring_parser.parse(f"\n{text}")
    except Exception:  # It raises more than its own ParseError, and prose is never a mistake.
        return Docstring(text, {})
    parameters = {
        name.strip(): " ".join(parameter.description.split())
        for parameter in parsed.params
        if parameter.description
        for name in parameter.arg_name.split(",")
    }
    return Docstring((parsed.description or "").strip(), parameters)
