"""Text files, as editors and spreadsheets save them."""

from __future__ import annotations

import json
import logging
import re
from contextlib import suppress

from tercel.errors import TercelConfigError

_MAX_WORD_CHARS = 40

_log = logging.getLogger("tercel")


def decode_text(data: bytes, source: object, hint: str = "save it as UTF-8.") -> str:
    """Unicode, or else what Windows saves as "ANSI". Detectors misread files as short as these."""
    with suppress(UnicodeError):
        return data.decode(json.detect_encoding(data))
    try:
        text = data.decode("cp1252")
    except UnicodeError as error:
        raise TercelConfigError(f"{source} is not UTF-8.", hint=hint) from error
    word = next((word for word in re.split(r'[\s,;"]', text) if not word.isascii()), "")
    shown = json.dumps(word[:_MAX_WORD_CHARS], ensure_ascii=False)
    message = "%s is read as Western European, with %s in it. If that is wrong, %s"
    _log.warning(message, source, shown, hint)
    return text
