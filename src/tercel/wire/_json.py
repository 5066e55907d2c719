"""JSON as another program wrote it."""

from __future__ import annotations

import json
import re
from typing import Any

from tercel.messages import well_formed

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]|[\ud800-\udfff]")


def read_json(text: str) -> Any:
    """The value in `text`, with U+FFFD for each lone surrogate, which no file or terminal takes.

    Raises `ValueError` if it is not JSON, or is nested too deeply to read.
    """
    try:
        value = json.loads(text)
        if _SURROGATE.search(text):
            return json.loads(well_formed(json.dumps(value, ensure_ascii=False)))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value
