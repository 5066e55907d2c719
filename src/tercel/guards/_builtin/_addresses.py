"""E-mail addresses and IP addresses."""

from __future__ import annotations

import ipaddress

from tercel.guards._builtin._scanning import Span
from tercel.guards._builtin._shapes import START, Match, Shape, ShapeDetector, follows, regex, when

# Latin, Greek and Cyrillic. In scripts without spaces, the words around would pass for part of it.
_LETTER = r"A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u052f\u1e00-\u1eff"
_AT = "@|%40"
_DOMAIN = regex(
    rf"(?:{_AT})(?:[{_LETTER}\d-]{{1,63}}+\.){{1,8}}(?P<top>xn--[a-z\d-]{{2,59}}|[{_LETTER}]{{2,24}})"
)
_MAILBOX_BACKWARDS = regex(rf"[{_LETTER}\d_.%+'’-]*[{_LETTER}\d_]")
_MAX_MAILBOX_CHARS = 128
_FILE_ENDINGS = frozenset({"png", "jpg", "jpeg", "gif", "svg", "webp", "js", "css", "service"})


def _confirm_email(match: Match) -> Span | None:
    """The search is for the `@`, so that a long word without one is read only once."""
    at = match.start()
    before = match.string[max(at - _MAX_MAILBOX_CHARS, 0) : at]
    mailbox = _MAILBOX_BACKWARDS.match(before[::-1])
    if not mailbox or mailbox[0][::-1] == "git" or match["top"].lower() in _FILE_ENDINGS:
        return None
    start = at - mailbox.end()
    # In JSON text, the letter of an escape such as `\\n` is no part of what follows it.
    is_escape = match.string[max(start - 1, 0) : start + 1] in ("\\n", "\\r", "\\t")
    return start + (is_escape and at - start > 1), match.end()


EMAIL = ShapeDetector("email", regex(_AT), [Shape(_DOMAIN, _confirm_email)])

_V4 = regex(rf"(?=\d){START}(?<!\d\.)\d{{1,3}}(?:\.\d{{1,3}}){{3}}(?![A-Za-z0-9]|\.\d)")
_V6 = regex(
    rf"(?=[\dA-Fa-f]{{4}}:){START}[\dA-Fa-f]{{4}}(?:::?[\dA-Fa-f]{{1,4}}){{1,7}}(?![A-Za-z0-9])"
)
_NUMBERING = regex(
    r"(?i)(?:version|\b(?:v|ver|build|release|firmware|section|clause|chapter)\b|==)"
    r"""(?: is)?[ .:=("']{0,4}$"""
)


def _is_address(match: Match) -> bool:
    """Not one that is the same for everybody, such as the loopback address or a mask."""
    try:
        address = ipaddress.ip_address(match[0])
    except ValueError:
        return False
    is_shared = address.is_loopback or address.is_multicast or address.is_reserved
    return not (is_shared or match[0].startswith("0.") or follows(_NUMBERING, match))


IP = ShapeDetector(
    "ip", regex(r"\d\.\d|[\dA-Fa-f]:"), [Shape(one, when(_is_address)) for one in (_V4, _V6)]
)
