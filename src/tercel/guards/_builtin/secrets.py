"""Keys, tokens and passwords. `_scanning` has the rules for a pattern."""

import base64
import re
from dataclasses import dataclass

from tercel.guards._builtin._scanning import (
    BREAK,
    START,
    KindsOrbital,
    Match,
    ShapeDetector,
    Span,
    follows,
    regex,
    when,
)


@dataclass(kw_only=True, eq=False, repr=False)
class SecretsOrbital(KindsOrbital):
    """Redacts or blocks secrets, known by their form or by the name that they are given to.

    Args:
        kinds: some of `private_key`, `token`, `jwt`, `url_password` and `credential`; by default,
            all.
    """

    _reason = "secret"
    _sought = "a secret"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._choose(PRIVATE_KEY, TOKEN, JWT, URL_PASSWORD, CREDENTIAL)


# Tells talk about a credential from the credential, where both follow its name.
#
# `use --password prompt` and `use --password swordfish` differ in nothing but the word, so there
# are lists of words here. Each holds only where a sentence would put such a word, so that a line of
# configuration keeps its password. Every rule reads a bounded number of characters.
#
# `name` is the match that ends where the value starts, and `head` is the start of the value.

_WRAPPING = "*_()[].!?:"
_QUOTED_CHARS = 96

# What stands in a password's place in a form, a table of fields or a manual.
_STATUS = regex(
    r"(?i)(?:required|optional|missing|empty|blank|unset|unknown|hidden|masked|removed|same|reset"
    r"|(?:in)?(?:valid|correct)|wrong|weak|strong|expired|(?:un)?changed|updated|accepted|rejected"
    r"|forgot(?:ten)?|enabled|disabled|bytes|text|varchar|\w*str|flags?|options?|argument|parameter"
    r"|switch|value|with|when|will|that|then|from|instead|sets|takes|must|should"
    r"|encrypted|hashed|saved|stored|mandatory|compromised|verified|confirmed|omitted|unavailable"
    r"|none|boolean|string|yours?|case-(?:in)?sensitive|too (?:short|long|weak|common)"
    r"|min|max|e\.g|i\.e|n/a|)\W*$"
)
# Terms of the trade with a digit, which would else look made up.
_TERM = regex(
    r"(?i)(?:\d{1,4}(?:-\d{1,4})?\+?-?(?:char(?:acter)?|digit|letter|word|bit|byte|hour|day)s?"
    r"|(?:sha|aes|rsa|[hre]s)-?(?:128|256|384|512|2048|4096)|base(?:32|64)(?:url)?"
    r"|oauth-?2(?:\.[01])?|argon2(?:id)?|pbkdf2)"
    r"(?:-(?:long|based|encoded|encrypted|hashed|signed))?(?:-credentials)?\W*$"
)
_LINK = regex(r"(?i)https?://|www\.")
# What carries a sentence on.
_CONNECTIVE = regex(
    r"(?i)(?:first|next|finally|never|always|only|also|again|here|there|below|above|sorry|please"
    r"|sure|okay|well|however|otherwise|click|select|open|choose|visit|settings?|prompts?|stdin"
    r"|before|after|without|unless|because|while|where|which|until|since|into|plus|alone|twice"
    r"|together|followed|does|(?:is|does|do|was|wo|ca)n['\u2019]t|cannot|could|would|might"
    r"|works|needs|requires|expects|accepts|reads|asks|lets|makes|overrides|specifies|field"
    r"|retry|authentication"
    r"|\w{3,}(?:ate|al|ive|ent|ect|ire|ure|icit|ari|ous)ly)\W*$"
)

_OWNED = r"(?: [\w'-]{1,12}){0,2} \Z"
_CHANGE = "change|reset|update|recover|restore|choose|pick|create|manage|protect|remove"
# The words before a colon that make a password the subject, and what follows the advice.
_SUBJECT = regex(
    rf"(?im)(?:\bto (?:{_CHANGE}|set|find|view|see)"
    rf"|(?:^|[.,:!?*#>-] |[*(\"]|\b(?:can|please) )(?:{_CHANGE})|\b(?:chang|resett|updat)ing)"
    rf"(?! my | this )(?: an?| your| the)?{_OWNED}"
    r"|\b(?:forgot(?:ten)?|forget|lost|(?:(?:do|ca)n.t|cannot|not) remember|about|regarding"
    r"|(?:trouble|problems?|help) with|(?:tips|rules|requirements) for)"
    r"(?: an?| your| the| my)?(?: \w{1,12})? \Z"
    r"|\b(?:last changed|for a) \Z|\b(?:require|ask|prompt|show|remember|allow)[_-]\Z"
)
_ADVICE = regex(
    r"(?!.*[a-z][A-Z])(?:[A-Za-z '\u2019/>*\u2192-]+|\d{4}-\d\d-\d\d)[.!?:]*$"
    r"|(?:[a-z.-]+@)?[a-z.-]+\.[a-z]{2,6}(?:/|\.?$)"
)
_LONE_WORDS = regex(r"""[a-z ]{1,32}+["'`]?\.?[ \t]{0,8}(?:[\r\n]|\Z)""")
_WORD_BEFORE = regex(r"[A-Za-z] \Z")

_PLAIN_WORD = regex(r"[A-Za-z][a-z]*[.:]?$")
_FLAG_AS_NOUN = regex(r"(?i)\b(?:the|an?|omit|omitting|without|avoid) \Z")
_OBJECT = regex(r" (?:the|an?|your?) ")
_DESCRIPTION = regex(r"(?<=[ \t]{2})[A-Z][a-z]{1,24} [a-z]")


def closes_quotation(name: Match) -> bool:
    """Whether the quote after the name ends one around it, as in `the "Password:" prompt`."""
    text, quote, at = name.string, name["quote"], name.start("quote")
    after = text[name.end() : name.end() + 2].lstrip(".,;:!?)")
    if not quote or after[:1].strip():
        return False
    opening = text.rfind(quote, max(at - _QUOTED_CHARS, 0), at)
    if opening < 0 or "\n" in text[opening:at]:
        return False
    return text[max(opening - 1, 0) : opening] in " \n(*" and not text[opening + 1].isspace()


def is_status(value: str) -> bool:
    return bool(_STATUS.match(value.strip(_WRAPPING)))


def is_talk_after_colon(name: Match, head: Match) -> bool:
    """As in `To change your password: Settings, then Account`."""
    value, is_bare = head[0], not name["quote"]
    if is_bare and name["password"] and _LINK.match(value):
        return True
    if is_bare and _CONNECTIVE.match(value) and follows(_WORD_BEFORE, name):
        return True
    if not (_ADVICE.match(value) and follows(_SUBJECT, name)):
        return False
    # Advice is seldom a word or two in lower case with nothing after them, and a password often is.
    return name.string[name.start() - 1] != " " or not _LONE_WORDS.match(name.string, head.start())


def is_talk_after_flag(name: Match, head: Match) -> bool:
    """As in `--password specifies the password`. A value joined to its flag is never talk."""
    text, value = name.string, head[0]
    if not text[head.start() - 1].isspace():
        return False
    if _CONNECTIVE.match(value) or _LINK.match(value):
        return True
    return bool(_PLAIN_WORD.match(value)) and bool(
        (follows(_FLAG_AS_NOUN, name) and name[0].startswith("-"))
        or _OBJECT.match(text, head.end())
        or _DESCRIPTION.match(text, head.start())
    )


# The forms of secrets.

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

TOKEN = ShapeDetector("token", regex(_PREFIXES), {regex(f"{START}(?:{_FORMS})"): Match.span})

# A key that is cut short has no last line, and is still most of a key.
_PEM = regex(
    r"-----BEGIN [A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)?-----"
    r"(?=(?s:.){0,40}?(?:[A-Za-z0-9+/]{20}|Proc-Type:|Version:|Comment:))"
    r"(?s:.)*?(?:-----END [A-Z0-9 ]{0,48}-----|\Z)"
)

PRIVATE_KEY = ShapeDetector("private_key", regex("-----BEGIN"), {_PEM: Match.span}, reach=120)

_JWT_START = regex(r"(?:(?<![\w-])|(?<=\\[nrt]))eyJ")
_JWT = regex(r"(?P<header>[\w-]{11,}+)(?:\.\.?[\w-]++){1,4}")


def _confirm_jwt(start: Match) -> Span | None:
    """Any JSON starts so in Base64. A token's header names an algorithm."""
    if not (match := _JWT.match(start.string, start.start())):
        return None
    header = match["header"]
    decoded = base64.urlsafe_b64decode(header[: len(header) // 4 * 4])
    return match.span() if b'"alg"' in decoded else None


JWT = ShapeDetector("jwt", regex("eyJ"), {_JWT_START: _confirm_jwt})

_PLACEHOLDER = regex(
    r"\$[{(]|\$[A-Z_]+$|[{<]|\[[A-Z_]+\]|%[(s]|%[A-Z_]+%|\*{3}|\.{3}|•"
    r"|(?i:x{4,}$|your[ _-]|(?:none|null|true|false|undefined|string|password|redacted)$)"
    r"|(?i:[$\[]?(?:your|my_)?(?:password|passwd|pass)\]?\.?$)|VALUE\.?$"
)
_IN_URL = regex(rf"://[^{BREAK}:/?#]{{0,256}}:(?P<value>[^{BREAK}/?#\"]{{1,2048}})@")
_CONFIRM_IN_URL = when(lambda match: not _PLACEHOLDER.match(match["value"]))

URL_PASSWORD = ShapeDetector("url_password", regex("://"), {_IN_URL: _CONFIRM_IN_URL})

_NAME = (
    r"(?P<name>(?i:(?P<password>pass(?:word|wd|phrase)|pwd|_pass)|secret(?:_key_base)?|token"
    r"|(?:api|access|account|auth|encryption|private|secret|signing)[ _-]?key))"
)
_FIELD = regex(rf"{_NAME}[sS]?$")
_QUOTE = r"""(?P<quote>\\?["']|`|)"""
# Markdown closes its emphasis on either side of the colon.
_EMPHASIS = r"(?:\*{1,3}|__)"
_COLON = rf":(?:{_EMPHASIS}(?=[ \t]))?"
_ASSIGNED = regex(
    rf"""{_NAME}(?:\\?["']\]?|`|{_EMPHASIS})?"""
    rf"(?P<sign>[ \t]{{0,8}}(?::=|=>|=(?!=)|{_COLON})[ \t]{{0,8}}| is:? ){_QUOTE}"
)
_BARE = rf"""(?:[^{BREAK}"'`,;&]|[,;&](?=[^{BREAK}"'`])(?!\w{{1,24}}[=:]))"""
_VALUES = {
    "": _BARE,
    '"': r'(?:\\.|[^"\n])',
    "'": r"(?:\\.|[^'\n])",
    "`": r"[^`\n]",
    '\\"': r'(?:(?!\\")[^\n])',
    "\\'": r"(?:(?!\\')[^\n])",
    ">": r"[^<\r\n]",
    "<![CDATA[": r"(?:(?!\]\]>)[^\n])",
}
_HEAD_CHARS = 32
_HEADS = {quote: regex(f"{unit}{{0,{_HEAD_CHARS}}}+") for quote, unit in _VALUES.items()}
_WHOLES = {quote: regex(f"{unit}*+") for quote, unit in _VALUES.items()}
_CODE = regex(
    r"(?i)[a-z_][\w.]*[(\[]|[a-z_]+(?:\.[a-z_]+)+\)?$|[a-z_]*(?:password|secret|token|key)\)?$"
)
_RANDOM = regex(r"(?=\S*[A-Za-z])(?=\S*\d)\S{6,}$|(?=\S*[a-z][A-Z])\S{20,}$")
_CURSOR = regex(r"(?i)(?:page|next|continuation|sync)[_-]?$")
# A plain word is a password only where a value would stand: last on its line, or in its entry.
_ENTRY_END = regex(r"""(?<=[.!])|[ \t]{0,8}(?:[\r\n,;"'#]|\\[rn]|\Z|[\w-]{1,24}[:=])""")
_FLAG = regex(
    rf"(?<![\w-])--?(?!(?:no|ask|prompt)-)(?:[a-z]{{1,16}}[_-]){{0,3}}?{_NAME}"
    rf"[ \t]{{1,8}}(?!-){_QUOTE}"
)
# A short flag means a password only to these programs: to most, `-p` is a port or a path.
_SHORT_FLAG = regex(
    r"\b(?P<password>(?:mysql\w{0,8}|mariadb)\b[^\n|;&]{0,64}? -p"
    r"|(?:mongo(?:sh|dump|restore)|(?:docker|podman|az) login)\b[^\n|;&]{0,64}? -p ?"
    r"|sshpass -p ?|redis-cli\b[^\n|;&]{0,64}? -a "
    rf"""|curl\b[^\n|;&]{{0,256}}? (?:-u ?|--user )["']?[^\s:"']{{1,64}}:)(?!-){_QUOTE}"""
)
_ELEMENT = regex(
    rf"""<[\w:.-]{{0,32}}?{_NAME}(?:\s[^<>]{{0,160}}["'])?>\s{{0,16}}+(?P<quote><!\[CDATA\[|)"""
)
_END_TAG = regex(r"[^<\r\n]{0,64}+\s{0,16}</")
_PROPERTY = regex(
    rf"""\b(?:key|name)=["'][\w:.-]{{0,32}}?{_NAME}["']\s{{1,8}}value=(?P<quote>["'])"""
)
_HEADER = regex(
    r"""(?i:bearer|authorization["']?: ?["']?(?:basic|token)) """
    r"(?=[\w.~+/-]{1,64}?[\dA-Z])(?P<value>[\w~+/-]{2}[\w.~+/-]{9,}[\w~+/-]=*)"
)
_NAMED_TOKEN = regex(r"(?:[A-Z]+_)+(?:TOKEN|KEY|SECRET|HERE)$")


def _is_credential(name: Match, value: str, is_literal: bool) -> bool:
    """A password may be any text that is plainly a value. Anything else must look made up."""
    if len(value) < 4 or _PLACEHOLDER.match(value):
        return False
    if name["password"]:
        is_path = value.startswith("/") and (name["password"] == "PWD" or "/" in value[1:])
        is_folder = name["password"] in ("PWD", "pwd") and is_path
        return not is_folder and (is_literal or bool(_RANDOM.match(value)))
    start = name.start("name")
    is_cursor = _CURSOR.search(name.string, max(start - _HEAD_CHARS, 0), start)
    return bool(_RANDOM.match(value)) and not is_cursor


def _head(name: Match, quote: str, patterns: dict[str, re.Pattern[str]] = _HEADS) -> Match:
    """The start of the value that follows `name`, which is enough to judge it by."""
    head = patterns[quote].match(name.string, name.end())
    assert head is not None
    return head


def _value(name: Match, quote: str, is_literal: bool) -> Span | None:
    head = _head(name, quote)[0]
    if (not quote and _CODE.match(head)) or not _is_credential(name, head, is_literal):
        return None
    return _head(name, quote, _WHOLES).span()


def _confirm_assigned(match: Match) -> Span | None:
    quote, sign = match["quote"], match["sign"]
    head = _head(match, quote)
    is_colon, is_verb = sign.strip(" \t*_") == ":", "is" in sign
    if closes_quotation(match) or (is_colon and is_talk_after_colon(match, head)):
        return None
    is_term = not quote and _TERM.match(head[0])
    if (is_verb and is_status(head[0])) or ((is_verb or is_colon) and is_term):
        return None
    is_last = len(head[0]) == _HEAD_CHARS or _ENTRY_END.match(match.string, head.end())
    is_entry = is_colon and bool(is_last) and not is_status(head[0])
    return _value(match, quote, bool(quote) or sign == "=" or head[0].isdigit() or is_entry)


def _confirm_flag(match: Match) -> Span | None:
    if quote := match["quote"]:
        return None if closes_quotation(match) else _value(match, quote, True)
    head = _head(match, quote)
    if is_talk_after_flag(match, head):
        return None
    return _value(match, quote, not is_status(head[0]))


def _is_header_value(match: Match) -> bool:
    head = match["value"][:_HEAD_CHARS]
    return not (_PLACEHOLDER.match(head) or _NAMED_TOKEN.match(head) or _TERM.match(head))


def _confirm_markup(match: Match) -> Span | None:
    """A tag with no end is a placeholder, as in `login <password> now`."""
    if quote := match["quote"]:
        return _value(match, quote, True)
    head = _head(match, ">")
    is_closed = len(head[0]) == _HEAD_CHARS and " " not in head[0]
    is_closed = is_closed or bool(_END_TAG.match(match.string, head.start()))
    return _value(match, ">", True) if is_closed else None


def _is_credential_field(field: str, value: str) -> bool:
    name = _FIELD.search(field)
    return name is not None and _is_credential(name, value[:_HEAD_CHARS], True)


CREDENTIAL = ShapeDetector(
    "credential",
    regex(r"""(?i:pass|pwd|secret|token|key|bearer|authorization)|(?<= )--?[pau]|["']>"""),
    {
        _ASSIGNED: _confirm_assigned,
        _HEADER: when(_is_header_value),
        **dict.fromkeys((_FLAG, _SHORT_FLAG), _confirm_flag),
        **dict.fromkeys((_ELEMENT, _PROPERTY), _confirm_markup),
    },
    reach=128,
    claims=_is_credential_field,
)
