"""From bytes to text: UTF-8, unless a byte-order mark says otherwise. No code page is guessed."""

from __future__ import annotations

from contextlib import suppress

import webencodings  # type: ignore[import-untyped]

from tercel.errors import TercelConfigError


def decode_text(data: bytes, source: object, hint: str = "save it as UTF-8.") -> str:
    with suppress(UnicodeError):
        text: str = webencodings.decode(data, "utf-8", "strict")[0]
        if "\0" not in text:  # As UTF-16 without its mark would have.
            return text
    raise not_text(source, hint)


def encoding_of(start: bytes) -> str:
    """The encoding of a stream that begins with `start`. Its text then begins with any mark."""
    return str(webencodings.decode(start, "utf-8")[1].codec_info.name)


def not_text(source: object, hint: str) -> TercelConfigError:
    return TercelConfigError(
        f"{source} is not UTF-8, nor UTF-16 with a byte-order mark.", hint=hint
    )
