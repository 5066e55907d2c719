"""The forms of secrets. `_shapes` has the rules that each pattern keeps."""

from __future__ import annotations

import base64

from tercel.guards._builtin._scanning import Span
from tercel.guards._builtin._shapes import (
    BREAK,
    START,
    Match,
    Shape,
    ShapeDetector,
    follows,
    regex,
    when,
)

# Each vendor's prefix, and what follows it. Lengths are open where vendors have lengthened them.
_TOKENS = {
    "Anthropic, OpenAI, OpenRouter": ("sk-", r"(?:ant|proj|svcacct|admin|or)-[\w-]{20,}|\w{32,}"),
    "AWS": ("A[KS]IA", r"[A-Z0-9]{16}\b"),
    "DigitalOcean": ("do[opr]_v1_", r"[a-f0-9]{64}"),
    "Docker": ("dckr_pat_", r"[\w-]{20,}"),
    "GitHub": ("gh[pousr]_|github_pat_", r"\w{36,}"),
    "GitLab": ("gl(?:pat|dt|rt|ptt)-", r"[\w-]{20,}(?:\.\w\w\.\w{9})?"),
    "Google": (r"AIza|GOCSPX-|ya29\.", r"[\w-]{28,}"),
    "Groq": ("gsk_", r"[A-Za-z0-9]{48,}"),
    "Hugging Face": ("hf_", r"[A-Za-z0-9]{34,}"),
    "npm": ("npm_", r"[A-Za-z0-9]{36,}"),
    "PyPI": ("pypi-AgE", r"[\w-]{50,}"),
    "SendGrid": (r"SG\.", r"[\w-]{22}\.[\w-]{43,}"),
    "Shopify": ("shp(?:at|ca|pa|ss)_", r"[a-fA-F0-9]{32,}"),
    "Slack": ("xox[abeprs]-|xapp-", r"\d[\w-]{18,}"),
    "Slack's webhooks": (r"hooks\.slack\.com/services/", r"T\w{8,12}/B\w{8,12}/\w{20,}"),
    "Stripe": ("[rs]k_(?:live|test)_|whsec_", r"[A-Za-z0-9]{20,}"),
}
_PREFIXES = "|".join(prefix for prefix, _ in _TOKENS.values())
_FORMS = "|".join(f"(?:{prefix})(?:{rest})" for prefix, rest in _TOKENS.values())

TOKEN = ShapeDetector("token", regex(_PREFIXES), [Shape(regex(f"{START}(?:{_FORMS})"))])

# A key that is cut short has no last line, and is still most of a key.
_PEM = regex(
    r"-----BEGIN [A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)?-----"
    r"(?=(?s:.){0,40}?(?:[A-Za-z0-9+/]{20}|Proc-Type:|Version:|Comment:))"
    r"(?s:.)*?(?:-----END [A-Z0-9 ]{0,48}-----|\Z)"
)

PRIVATE_KEY = ShapeDetector("private_key", regex("-----BEGIN"), [Shape(_PEM)], reach=120)

_JWT_START = regex(r"(?:(?<![\w-])|(?<=\\[nrt]))eyJ")
_JWT = regex(r"(?P<header>[\w-]{11,}+)(?:\.\.?[\w-]++){1,4}")


def _confirm_jwt(start: Match) -> Span | None:
    """Any JSON starts so in Base64. A token's header names an algorithm."""
    if not (match := _JWT.match(start.string, start.start())):
        return None
    header = match["header"]
    decoded = base64.urlsafe_b64decode(header[: len(header) // 4 * 4])
    return match.span() if b'"alg"' in decoded else None


JWT = ShapeDetector("jwt", regex("eyJ"), [Shape(_JWT_START, _confirm_jwt)])

_PLACEHOLDER = regex(
    r"\$[{(]|\$[A-Z_]+$|[{<]|\[[A-Z_]+\]|%[(s]|%[A-Z_]+%|\*{3}|\.{3}|•"
    r"|(?i:x{4,}$|your[ _-]|(?:none|null|true|false|undefined|string|password|redacted)$)"
)
_IN_URL = regex(rf"://[^{BREAK}:/?#]{{0,256}}:(?P<value>[^{BREAK}/?#\"]{{1,2048}})@")

URL_PASSWORD = ShapeDetector(
    "url_password",
    regex("://"),
    [Shape(_IN_URL, when(lambda match: not _PLACEHOLDER.match(match["value"])))],
)

_NAME = (
    r"(?i:(?P<password>pass(?:word|wd|phrase)|pwd|_pass)|secret(?:_key_base)?|token"
    r"|(?:api|access|account|auth|encryption|private|secret|signing)[ _-]?key)"
)
_FIELD = regex(rf"{_NAME}$")
_ASSIGNED = regex(
    rf"""{_NAME}(?:\\?["']\]?)?(?P<sign>[ \t]{{0,8}}(?::=|=>|=(?!=)|:)[ \t]{{0,8}}| is:? )"""
    r"""(?P<quote>\\?["']|`|)"""
)
_BARE = rf"""(?:[^{BREAK}"'`,;&]|[,;&](?=[^{BREAK}"'`])(?!\w{{1,24}}[=:]))"""
_VALUES = {
    "": _BARE,
    '"': r'(?:\\.|[^"\n])',
    "'": r"(?:\\.|[^'\n])",
    "`": r"[^`\n]",
    '\\"': r'(?:(?!\\")[^\n])',
    "\\'": r"(?:(?!\\')[^\n])",
}
_HEAD_CHARS = 32
_HEADS = {quote: regex(f"{unit}{{0,{_HEAD_CHARS}}}+") for quote, unit in _VALUES.items()}
_WHOLES = {quote: regex(f"{unit}*+") for quote, unit in _VALUES.items()}
_CODE = regex(
    r"(?i)[a-z_][\w.]*[(\[]|[a-z_]+(?:\.[a-z_]+)+\)?$|[a-z_]*(?:password|secret|token|key)\)?$"
)
_RANDOM = regex(r"(?=\S*[A-Za-z])(?=\S*\d)\S{6,}$|(?=\S*[a-z][A-Z])\S{20,}$")
_CURSOR = regex(r"(?i)(?:page|next|continuation|sync)[_-]?$")
_HEADER = regex(
    r"""(?i:bearer|authorization["']?: ?["']?(?:basic|token)) """
    r"(?=[\w.~+/-]{1,64}?[\dA-Z])(?P<value>[\w~+/-]{2}[\w.~+/-]{9,}[\w~+/-]=*)"
)


def _is_credential(name: Match, value: str, is_literal: bool) -> bool:
    """A password may be any text that is plainly a value. Anything else must look made up."""
    if len(value) < 4 or _PLACEHOLDER.match(value):
        return False
    if name["password"]:
        is_folder = name["password"] == "PWD" and value.startswith("/")
        return not is_folder and (is_literal or bool(_RANDOM.match(value)))
    return bool(_RANDOM.match(value)) and not follows(_CURSOR, name)


def _confirm_assigned(match: Match) -> Span | None:
    text, start, quote = match.string, match.end(), match["quote"]
    head = _HEADS[quote].match(text, start)
    assert head is not None
    is_literal = bool(quote) or match["sign"] == "=" or head[0].isdigit()
    if (not quote and _CODE.match(head[0])) or not _is_credential(match, head[0], is_literal):
        return None
    whole = _WHOLES[quote].match(text, start)
    assert whole is not None
    return whole.span()


def _is_credential_field(field: str, value: str) -> bool:
    name = _FIELD.search(field)
    return name is not None and _is_credential(name, value[:_HEAD_CHARS], True)


CREDENTIAL = ShapeDetector(
    "credential",
    regex(r"(?i)pass|pwd|secret|token|key|bearer|authorization"),
    [Shape(_ASSIGNED, _confirm_assigned), Shape(_HEADER)],
    reach=128,
    claims=_is_credential_field,
)
