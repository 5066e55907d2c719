"""What the wording of a request gives away: its parts, its language, and whether it asks at all.

Negation, and questions about a tool, fool both a small model and the encoder, since they use the
very words of the tool. These patterns are for English; other languages go without them.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from tercel.routing._grounding import Span, quoted_spans
from tercel.routing._words import DISSENT, FUNCTION_WORDS, WORD, fold, split_name, stem, stems
from tercel.tools import Tool

_MAX_PARTS = 12
_BREAK = re.compile(
    r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)\s+|[;\n]\s*|,\s+(?:(?:and|but|then|also) )*"
    r"|\s(?:[-–—]|(?:and|but|then|plus)(?: then| also)?)\s",
)
_BRACKETED = re.compile(r"\([^()]*\)|\[[^\[\]]*\]|\{[^{}]*\}")
_NEGATED = re.compile(
    r"[-*•\s]{0,4}(?:(?:please|just|actually|ok|okay|no|oh|so|now|i|we|you|you['’]d better"
    r"|whatever you do"
    r"|i['’]d rather you|i['’]d prefer you|make sure(?: you| to)?|be sure to|let['’]s"
    r"|there['’]s|there is)\s+){0,3}"
    r"(?:don['’]?t|do not|never|no need|not|needn['’]?t|mustn['’]?t|must not"
    r"|didn['’]t ask|(?<=you )didn['’]t|shouldn['’]?t|should not|won['’]t (?:need|be)"
    r"|under no circumstances|on no account|hold off)"
    r"\b(?! (?:forget|know|remember|mind|understand|have|sure|only|think|care|fail|hesitate"
    r"|let (?:me|us) (?:forget|miss|oversleep)|see|recall|recogni[sz]e|suppose|seem|feel|gonna)\b)",
    re.IGNORECASE,
)
_ABOUT_TOOLS = re.compile(
    r"\bhow (?:does|do|would) [^.?!]{1,60}\bwork\b|\bwhat (?:does|do|would) [^.?!]{1,60}\bdo\b"
    r"|\b(?:what|which)\b[^.?!]{0,40}\b(?:can|could|do|are) you\b(?! (?:find|recommend|tell|have))"
    r"|\b(?:are you able|do you support|do you know how|is it possible|is there a way)\b"
    r"|\bhow (?:do|can|would|should) (?:i|you|we|one)\b|\b(?:feature|tool|function)\b"
    r"[^.!?]{0,120}\?",
    re.IGNORECASE,
)
_HYPOTHETICAL = re.compile(
    r"\bwhat (?:happens|would happen|will happen|if)\b|^(?:should|shall|did|why did|have) "
    r"(?:i|we|you)\b|^(?:if|suppose|supposing) (?:i|we|you)\b[^.?!]{0,200}"
    r"\b(?:would|could|will|can)\b"
    r"(?! you)[^.?!]{0,200}\?|\bis it (?:safe|ok|okay|wise) to\b"
    r"|\b(?:i|we)(?:['’]ve| have)? already\b"
    r"|^(?:i|we) (?!want|need|would|was|forgot)\w+ [^.?!,]*\b(?:yesterday|ago|last night)\b",
    re.IGNORECASE,
)
_COMMAND = re.compile(
    r"(?:^|[.!?;\n] ?|, (?!and\b|or\b)|\b(?:so|but) )"
    r"(?:(?:please|just|now|so|but|can you|could you) ){0,3}"
    r"([a-z]+)\b(?! (?:me|us) (?:what|how|if|whether)\b)",
    re.IGNORECASE,
)
_ENQUIRY = re.compile(
    r"(?!what (?:i|we)\b|when (?:i|we|you|it|they|he|she|the|my)\b)"
    r"(?:who|whose|what|which|where|when|why|how (?:many|much|long|often)|is|are|was|were|has|does"
    r"|did|do (?:i|we|you)|(?:tell me|let me know|find out) (?:wh\w+|how|if))\b"
    r"(?! (?:about|if|don|not|it possible|there (?:a|any) way|mind|able))",
    re.IGNORECASE,
)
_ELLIPTICAL = re.compile(
    r"^(?:and|or|also|now|then|no|actually|make)\b|\b(?:what about|how about|same|again|too"
    r"|instead|as well|another|it|that|those|them|there)\b",
    re.IGNORECASE,
)
_YES = (
    r"y|yes|yeah|yep|yup|ok|okay|sure|go ahead|go on|do it|do|run it|please|thanks|thank you"
    r"|correct|right|confirm(?:ed)?|of course|that['’]s (?:right|it)|sounds good"
)
# Nothing else may follow: "ok, but not now" and "please don't" are no consent.
_ASSENT = re.compile(rf"\W*(?!thank)(?:{_YES})(?:\W+(?:{_YES})){{0,3}}[^\w?]*", re.IGNORECASE)
_NEW_THOUGHT = re.compile(r"[.!?;\n]|\b(?:but|then)\b", re.IGNORECASE)
_ASIDE = re.compile(
    r"\W*(?:hi|hello|hey|thanks|thank you|cheers|please|sorry|actually|ok|okay|ever"
    r"|under any circumstances|i repeat)\W*",
    re.IGNORECASE,
)
_RESULT = re.compile(r"\b(?:that|it|(?:the|this) (?:result|answer|total|sum|output))\b", re.I)
_RETRACTION = re.compile(r"\W*(?:no|no wait|wait no|actually no|sorry no|scratch that)\W*", re.I)
_WITHDRAWAL = re.compile(
    r"\W*(?:(?:actually|wait|no|please) )*(?:don['’]?t|do not|never ?mind|forget (?:it|that))\W*",
    re.IGNORECASE,
)
_JOINING = re.compile(
    r"\b(?:and|or|then|also|both|each|plus|too|versus|vs|as well)\b|[,;&\n]|[.?!]\s+\w", re.I
)
_REPEATING = re.compile(r"\b(?:twice|times|again|another|repeat|both|each|two|three)\b", re.I)

_UNDOING = stems(
    "cancel remove delete erase clear drop discard stop pause end halt kill disable deactivate "
    "disarm close shut revoke undo reset wipe dismiss silence off terminate abort void refund "
    "trash purge empty destroy archive complete finish resolve rm del"
)
_UNDOING_VERB = re.compile(
    r"^(?:(?:please|just|now|can you|could you|would you|i (?:want|need|['’]d like) to)\s+){0,3}"
    r"(?:(cancel|remove|delete|erase|stop|pause|disable|deactivate|disarm|revoke|undo|dismiss"
    r"|empty(?= (?:the|my|our|it|all|out)\b))\b"
    r"|((?:turn|switch|shut|take|cross)\b[^.?!]{0,40}?\b(?:off|out of))\b)|\b(off)\W*$",
    re.IGNORECASE,
)
_NOT_UNDOING = re.compile(
    r"(?:\w*days?|week|time|morning|afternoon|tomorrow|percent|%|\d) off\W*$|^stop by\b", re.I
)
_REVERSING_PREFIX = re.compile(
    r"^(?!display|discount|discover|design|detail|default|unread|unpaid|\w+ed$)"
    r"(?:un|de|dis)(?=[a-z]{4})"
)
# After these a word describes a thing, and asks for nothing: "the open ticket".
_DETERMINER = re.compile(r"\b(?:the|an?|my|our|all|any|every|that|this|these|those) $", re.I)
_OPPOSITES = [
    (stems(one), stems(other))
    for one, other in (
        ("open", "close shut"),
        ("increase raise", "decrease lower reduce"),
        ("buy purchase", "sell"),
        ("deposit", "withdraw"),
        ("upload", "download"),
        ("import", "export"),
        ("encrypt encode", "decrypt decode"),
        ("approve accept", "reject decline deny"),
        ("enable", "disable"),
        ("show", "hide"),
    )
]
_READING = stems(
    "get find search list show view read fetch retrieve lookup look query check count calculate "
    "compute convert estimate predict track describe info analyze simulate ask"
)
_ACTING = stems(
    "set add create send lock unlock play turn cancel close delete remove book schedule start stop "
    "buy pay post update move rename write save submit transfer restart install"
)
_TELLING = stems("tell text email message remind note log record say reply ask put make order")
# Deeds that cannot be read as nouns, as `book` can in `book_search`.
_ONLY_DEEDS = stems(
    "add create send cancel delete remove clear reset mark save rename write submit append edit "
    "insert drop erase wipe purge buy pay"
)
_ONLY_READS = stems("get find search show fetch retrieve lookup calculate compute estimate")
_ENGLISH_ONLY = frozenset({"not", "don", "never"})
_FOREIGN_WORDS = frozenset(
    """el los las una del que por para con qué cuál cómo está hace hoy mi pon en de la le les des
    une du est et pour dans avec quel quelle je mon ma il un der das und ist ein eine einen ich mit
    für wie bitte den dem auf von im nicht che di per gli della sono come um uma não os da em het
    een van voor wat hoe och är det att jest się na jak czy""".split()  # noqa: SIM905
)


def unquoted(text: str) -> str:
    """`text` with every quotation blanked, so that positions stay as they are."""
    pieces, position = [], 0
    for start, end in quoted_spans(text):
        pieces += [text[position:start], "_" * (end - start)]
        position = end
    return "".join([*pieces, text[position:]])


def split_parts(text: str) -> list[Span]:
    """The sentences and clauses of `text`. Quotations and brackets stay whole."""
    plain = _BRACKETED.sub(lambda match: "_" * len(match[0]), unquoted(text))
    cuts = list(_BREAK.finditer(plain))
    if len(cuts) >= _MAX_PARTS:
        cuts = [cut for cut in cuts if plain[cut.start() - 1] in ".!?" or "\n" in cut[0]]
    cuts = cuts[: _MAX_PARTS - 1]
    starts, ends = [0, *(cut.end() for cut in cuts)], [*(cut.start() for cut in cuts), len(text)]
    return [(start, end) for start, end in zip(starts, ends, strict=True) if start < end]


def is_english(text: str) -> bool:
    """False only on clear signs. Names and quotations in other scripts are no such sign."""
    written = WORD.findall(unquoted(text))
    words = [word.casefold() for word in written]
    english = sum((w in FUNCTION_WORDS and len(w) > 2) or w in _ENGLISH_ONLY for w in words)
    # Past the first word, a capital marks a name: "from Los Angeles to Las Vegas".
    foreign = sum(word in _FOREIGN_WORDS for word in (*words[:1], *written[1:]))
    latin = sum(fold(word).isascii() and not word.isdigit() for word in words)
    other_script = sum(not fold(word).isascii() for word in words)
    return not ((foreign >= 2 and foreign > english) or (other_script > latin and not english))


def negations(text: str, spans: Sequence[Span]) -> list[bool]:
    """For each part of `text`, whether it says what not to do."""
    parts = [text[slice(*span)] for span in spans]
    found: list[bool] = []
    reach: list[str] | None = None  # The words that the negation in force has covered so far.
    for index, part in enumerate(parts):
        joint = text[spans[index - 1][1] - 1 : spans[index][0]] if index else ""
        if match := _NEGATED.match(part):
            reach = WORD.findall(part[match.end() :].lower())
        elif reach is None or _NEW_THOUGHT.search(joint) or not _goes_on(part, reach):
            reach = None
        elif not is_aside(part):
            reach += WORD.findall(part.lower())
        # In "ten minutes, no, twenty", the part before the "no" is taken back.
        found.append(reach is not None or any(map(is_retraction, parts[index + 1 : index + 2])))
    return found


def _goes_on(part: str, reach: Sequence[str]) -> bool:
    """Whether `part` has no verb of its own, and so lists one more thing not to do."""
    words = WORD.findall(part)
    if not reach or not words:
        return True
    first = words[0].lower()
    if first == reach[0] or first in ("i", "just", "instead", "only") or is_enquiry(part):
        return False
    if stem(first) in _ACTING | _UNDOING | _TELLING | _READING and first not in reach:
        return False
    is_lead_in = first in ("the", "a", "an", "my", "any", "or", "nor", *reach)
    return is_lead_in or len(words) <= 2 or not words[0].islower()


def is_aside(part: str) -> bool:
    """Whether `part` is only a courtesy or an emphasis."""
    return bool(_ASIDE.fullmatch(part))


def is_about_tools(text: str) -> bool:
    return bool(_ABOUT_TOOLS.search(unquoted(text)))


def is_hypothetical(text: str) -> bool:
    """Whether `text` only speaks of a deed. "I already paid, so cancel it" also asks for one."""
    plain = unquoted(text)
    if not _HYPOTHETICAL.search(plain):
        return False
    verbs = _ACTING | _UNDOING | _TELLING
    return not any(stem(m[1]) in verbs and m[1][-2:] != "ed" for m in _COMMAND.finditer(plain))


def is_enquiry(part: str) -> bool:
    """Whether `part` asks for information. "Can you" and "could you" ask for action."""
    return bool(_ENQUIRY.match(part))


def is_elliptical(text: str) -> bool:
    """Whether `text` leans on the turn before it."""
    return len(stems(text)) <= 2 or bool(_ELLIPTICAL.search(unquoted(text)))


def is_assent(text: str) -> bool:
    return bool(_ASSENT.fullmatch(text))


def is_dissent(text: str) -> bool:
    return bool(DISSENT.fullmatch(text))


def refers_to_result(part: str) -> bool:
    return bool(_RESULT.search(unquoted(part)))


def is_retraction(part: str) -> bool:
    """Whether `part` does nothing but take back the part before it."""
    return bool(_RETRACTION.fullmatch(part))


def is_withdrawal(part: str, is_reply: bool) -> bool:
    """Whether a request that ends with `part` is off. "Stop" is so only as a reply."""
    return bool(_WITHDRAWAL.fullmatch(part)) or (is_reply and is_dissent(part))


def may_have_parts(text: str) -> bool:
    return bool(_JOINING.search(unquoted(text))) or asks_for_repeats(text)


def asks_for_repeats(text: str) -> bool:
    return bool(_REPEATING.search(unquoted(text)))


def only_reads(tool: Tool) -> bool:
    """Whether `tool` is declared, or named as if, it changes nothing."""
    if not tool.side_effects:
        return True
    words = [stem(word) for word in split_name(tool.name.rpartition(".")[2]).split()]
    if _ONLY_READS.intersection(words[:1]):
        return True
    # `add_to_list`, `play_track` and `check_out` all hold a word for reading.
    is_deed = not _ONLY_DEEDS.isdisjoint(words) or words[:2] in (["check", "in"], ["check", "out"])
    leads_with_deed = (_ACTING | _UNDOING).intersection(words[:1])
    if is_deed or (leads_with_deed and words[-1] not in _ONLY_READS | {"info"}):
        return False
    return not _READING.isdisjoint(stems(tool.name))


def topic_words(tool_name: str) -> frozenset[str]:
    """The stems of a tool's name, but for verbs that any request for information may use."""
    return stems(tool_name) - _ONLY_READS


def acts(tool: Tool) -> bool:
    """Whether `tool` is named for a deed, with no sign that it only reads."""
    verb = split_name(tool.name.rpartition(".")[2]).split()[:1]
    return not only_reads(tool) and any(stem(word) in _ACTING for word in verb)


def contrary_words(part: str, tool_name: str, tool_words: frozenset[str]) -> Iterator[Span]:
    """The words of `part` that ask for the opposite of what the tool does."""
    plain, name = unquoted(part), stems(tool_name)
    verb = _UNDOING_VERB.search(plain) if _UNDOING.isdisjoint(tool_words) else None
    if verb and not _NOT_UNDOING.search(plain[: verb.end() + len(" by")][-80:]):
        yield verb.span(verb.lastindex or 0)
    said = stems(plain)
    for match in WORD.finditer(plain):
        word = stem(match[0])
        base = _REVERSING_PREFIX.sub("", match[0].lower())
        if word in tool_words or _DETERMINER.search(
            plain, max(0, match.start() - 7), match.start()
        ):
            continue
        if stem(base) != word and stem(base) in name - said:
            yield match.span()
        for pair in _OPPOSITES:
            for asked, done in (pair, pair[::-1]):
                if word in asked and done & name and not done & said and not asked & tool_words:
                    yield match.span()
