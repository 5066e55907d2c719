"""Tells talk about a credential from the credential, where both follow its name.

`use --password prompt` and `use --password swordfish` differ in nothing but the word, so there are
lists of words here. Each holds only where a sentence would put such a word, so that a line of
configuration keeps its password. Every rule reads a bounded number of characters.

`name` is the match that ends where the value starts, and `head` is the start of the value.
"""

from __future__ import annotations

from tercel.guards._builtin._shapes import Match, follows, regex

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


def is_term(value: str) -> bool:
    return bool(_TERM.match(value))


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
