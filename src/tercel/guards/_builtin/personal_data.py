"""Personal data that has a form by which to know it. `_scanning` has the rules for a pattern."""

import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from itertools import accumulate
from typing import NamedTuple

import phonenumbers
from phonenumbers import PhoneNumber, PhoneNumberFormat, ValidationResult
from stdnum import iban, luhn, numdb

from tercel.errors import TercelConfigError
from tercel.guards._builtin._scanning import (
    START,
    Confirm,
    KindsOrbital,
    Match,
    ShapeDetector,
    Span,
    follows,
    regex,
    when,
)
from tercel.guards._settings import Names


@dataclass(kw_only=True, eq=False, repr=False)
class PersonalDataOrbital(KindsOrbital):
    """Redacts or blocks personal data. It does not find names or street addresses.

    Args:
        kinds: some of `email`, `card`, `iban`, `national_id`, `ip` and `phone`; by default, all.
        regions: the countries whose telephone numbers are found without their country's code.
    """

    _reason = "personal_data"
    _sought = "personal data"

    regions: Names = ("US", "GB")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.regions = tuple(region.upper() for region in self.regions)
        # Where two find the same text, the first names it; a phone number has no checksum.
        self._choose(EMAIL, CARD, IBAN, NATIONAL_ID, IP, phone_detector(self.regions))


# E-mail addresses and IP addresses.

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


EMAIL = ShapeDetector("email", regex(_AT), {_DOMAIN: _confirm_email})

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


IP = ShapeDetector("ip", regex(r"\d\.\d|[\dA-Fa-f]:"), dict.fromkeys((_V4, _V6), when(_is_address)))


# Cards, bank accounts and national ids, confirmed by `stdnum`.

_DIGIT = regex(r"\d")
_SEPARATOR = regex(r"[\s.-]")


def _alone(pattern: str, first: str = r"\d") -> re.Pattern[str]:
    """`pattern`, unless it is part of a longer code or a decimal. `first` speeds up the search."""
    return regex(rf"(?={first}){START}(?<!\d[.-])(?:{pattern})(?![A-Za-z0-9]|[.-]\d)")


# The networks' prefixes and lengths. The checksum alone would pass one number in ten.
_ISSUED = regex(
    r"4\d{15}(?:\d{3})?|(?:5[0-8]|2[2-7])\d{14}|3[47]\d{13}|3(?:0[0-5]|[689]\d)\d{11}(?:\d\d)?"
    r"|(?:35|6\d)\d{14,17}"
)
_GAP = r"(?:[.-]|\s{1,2})"
# Nineteen digits are a shape apart, since the last three may be the security code of sixteen.
_CARDS = (
    rf"\d{{14,19}}|\d{{4}}{_GAP}(?:\d{{6}}{_GAP}\d{{4,5}}|(?:\d{{4}}{_GAP}){{2}}\d{{2,4}})",
    rf"(?:\d{{4}}{_GAP}){{4}}\d{{3}}",
)


def _is_card(match: Match) -> bool:
    digits = _SEPARATOR.sub("", match[0])
    return bool(_ISSUED.fullmatch(digits)) and luhn.is_valid(digits)


CARD = ShapeDetector(
    "card", _DIGIT, {_alone(one, "[2-6]"): when(_is_card) for one in _CARDS}, reach=32
)


@cache
def _iban_pattern(country: str) -> re.Pattern[str] | None:
    """Each country's length is fixed, which tells an IBAN's end from the next word."""
    fields = numdb.get("iban").info(country)[0][1].get("bban", "")
    length = sum(map(int, re.findall(r"\d+", fields)))
    return regex(rf".{{4}}(?:[\s-]?[A-Za-z0-9]){{{length}}}(?![A-Za-z0-9])") if length else None


def _confirm_iban(match: Match) -> Span | None:
    pattern = _iban_pattern(match[0][:2].upper())
    whole = pattern.match(match.string, match.start()) if pattern else None
    is_valid = whole and iban.is_valid(_SEPARATOR.sub("", whole[0]), check_country=False)
    return whole.span() if whole and is_valid else None


_IBAN_START = regex(rf"(?=[A-Za-z]{{2}}\d\d)(?:{START}|(?<=IBAN))....")
IBAN = ShapeDetector("iban", _DIGIT, {_IBAN_START: _confirm_iban}, reach=66)


class _Id(NamedTuple):
    """`plain` is written as nothing else is. `cued` could be anything, unless a `cue` comes first.

    `check` names the module of `stdnum` that validates it.
    """

    check: str | None
    plain: str | None
    cued: str | None = None
    cue: str = ""


_NINE = r"\d{3}[ .-]?\d{3}[ .-]?\d{3}"
_IDS = (
    _Id("us.ssn", r"\d{3}-\d\d-\d{4}", r"\d{3}[ .]?\d\d[ .]?\d{4}", "ssn|social.security"),
    _Id("us.itin", r"9\d\d-\d\d-\d{4}", r"9\d\d ?\d\d ?\d{4}", "itin|taxpayer"),
    _Id("ca.sin", None, _NINE, "sin|nas|social.insurance"),
    _Id("br.cpf", r"\d{3}\.\d{3}\.\d{3}-\d\d", r"\d{9}-?\d\d", "cpf"),
    _Id("gb.nhs", None, r"\d{3}[ -]?\d{3}[ -]?\d{4}", "nhs"),
    # Britain's National Insurance number has no checksum.
    _Id(None, r"[A-CEGHJ-PR-TW-Z][A-CEGHJ-NPR-TW-Z](?: ?\d\d){3} ?[A-D]"),
    _Id("es.dni", r"\d\d\.?\d{3}\.?\d{3}-?[A-Z]", r"\d{8}[ -]?[A-Za-z]", "dni|nif"),
    _Id("es.nie", r"[XYZ]-?\d{7}-?[A-Z]"),
    _Id("it.codicefiscale", r"[A-Za-z]{6}\d[\dL-V][A-Za-z][\dL-V]{2}[A-Za-z][\dL-V]{3}[A-Za-z]"),
    _Id(
        "fr.nir",
        r"[12] \d\d \d\d \d[\dAB] \d{3} \d{3} \d\d",
        r"[12]\d{5}[\dAB]\d{6} ?\d\d",
        "nir|insee|s[eé]cu(?:rit[eé])?",
    ),
    _Id("de.idnr", None, r"\d\d ?\d{3} ?\d{3} ?\d{3}", r"idnr|steuer\S{0,24}|tax.id"),
    _Id("nl.bsn", None, _NINE, "bsn|burgerservicenummer"),
    _Id("be.nn", r"\d\d\.\d\d\.\d\d-\d{3}\.\d\d", r"\d{11}", "rijksregisternummer|niss|insz"),
    _Id("ch.ssn", r"756\.\d{4}\.\d{4}\.\d\d", r"756\d{10}", "ahv|avs"),
    _Id("pl.pesel", None, r"\d{11}", "pesel"),
    _Id("se.personnummer", None, r"(?:\d\d)?\d{6}[-+]?\d{4}", "personnummer|personnr"),
    _Id("fi.hetu", r"\d{6}[-+A-FU-Y]\d{3}[\dA-Y]"),
    _Id("in_.aadhaar", None, r"\d{4}[ -]?\d{4}[ -]?\d{4}", "aadhaa?r|uid"),
    _Id("cn.ric", r"\d{6}(?:19|20)\d{9}[\dXx]"),
)
_ANY_ID = "national.id|id.number|identity"


def _cue(rows: Sequence[_Id]) -> re.Pattern[str]:
    words = "|".join([*(row.cue for row in rows), _ANY_ID])
    return regex(rf"(?i)(?=[a-z])(?<![a-z])(?:{words})(?![a-z])")


def _id_shape(first: str, *, is_cued: bool) -> dict[re.Pattern[str], Confirm]:
    """One search for all of the cued or the plain forms, and then each that fits is checked."""
    forms = {row: form for row in _IDS if (form := row.cued if is_cued else row.plain)}
    any_cue = _cue(list(forms)) if is_cued else None
    rules = [
        (
            _alone(form, first),
            _cue([row]) if is_cued else None,
            import_module(f"stdnum.{row.check}").is_valid if row.check else bool,
        )
        for row, form in forms.items()
    ]

    def confirm(start: Match) -> Span | None:
        if any_cue and not follows(any_cue, start):
            return None
        for pattern, cue, is_valid in rules:
            match = pattern.match(start.string, start.start())
            if not match or (cue and not follows(cue, start)):
                continue
            if is_valid(match[0]) or is_valid(_SEPARATOR.sub("", match[0])):
                return match.span()
        return None

    return {_alone("|".join(forms.values()), first): confirm}


NATIONAL_ID = ShapeDetector(
    "national_id",
    regex(r"\d|\b[A-Z]{2}\b"),
    _id_shape(r"[A-Za-z]{0,6}+[ -]?\d", is_cued=False) | _id_shape(r"\d", is_cued=True),
    reach=32,
)


# Telephone numbers, as `phonenumbers` knows them.
#
# Its own matcher is not used: it copies the rest of the text for each time stamp, gives up silently
# after a number of tries, and misses a number that another one follows.

_MIN_DIGITS, _MAX_DIGITS = 7, 17
_MAX_CHARS = 40
_MORE_GROUPS = r"(?:(?:\)[ .-]?| ?\(| - |[ ./-])\d{1,12}+){0,7}"
_INTERNATIONAL = regex(
    rf"(?=[+0]){START}(?:\+ ?\(?|(?<!\d[ .,-])00 ?)[1-9]\d{{0,14}}+{_MORE_GROUPS}"
)
# Inside a row of numbers, only a group of three or more can start one.
_NATIONAL = regex(
    rf"(?=[\d(])(?:\(|{START}(?<![+#$€£])(?<!\d[./:-])(?:(?<!\d )|(?=\d{{3}})))"
    rf"(?=(?:[ ()./-]{{0,3}}\d){{7}})\d{{1,13}}+{_MORE_GROUPS}"
)
_GROUP = regex(r"\d+")
_GOES_ON = regex(r"\d|[.:/-]\d|%|-?(?!x\d|ext)[A-Za-z]")
_DECIMAL = regex(r"\+?\d+\.\d+")
_DATE = regex(r"(?:\d\d?([./-])\d\d?\1(?:19|20)\d\d|(?:19|20)\d\d([./-])\d\d?\2\d\d?)\b")
_CUE = regex(
    r"(?i)(?:phone|mobil|whatsapp|tel[eé]fon|(?<![a-z])(?:tel|cell|fax|sms|call|dial|ring|text"
    r"|reach|contact|(?:my|his|her|our) number)(?![a-z]))"
    r"(?!.*(?:order|invoice|ticket|account|serial|model|ref))"
)


def phone_detector(regions: Sequence[str]) -> ShapeDetector:
    national: Confirm = partial(_national, {region: _outline(region) for region in regions})
    shapes = {_NATIONAL: national, _INTERNATIONAL: _international}
    return ShapeDetector("phone", regex(r"[\d+]"), shapes, reach=_MAX_CHARS + 8)


def _outline(region: str) -> re.Pattern[str]:
    """What the digits of any number of `region` match: far cheaper to try than parsing them."""
    metadata = phonenumbers.PhoneMetadata.metadata_for_region(region)
    if metadata is None or metadata.general_desc is None:
        raise TercelConfigError(
            f"there is no telephone region {region!r}.", hint='use codes such as "US" and "GB".'
        )
    if metadata.national_prefix_transform_rule:
        return regex(r"\d+")
    prefix, number = metadata.national_prefix_for_parsing, metadata.general_desc
    return regex(f"(?:{prefix or ''})?(?:{number.national_number_pattern})")


def _readings(match: Match) -> list[tuple[int, list[str]]]:
    """Each place where the number could end, the last first, with its groups of digits."""
    readings = []
    groups: list[str] = []
    digits = 0
    for group in _GROUP.finditer(match.string, *match.span()):
        groups = [*groups, group[0]]
        digits += len(group[0])
        if digits > _MAX_DIGITS or group.end() - match.start() > _MAX_CHARS:
            break
        if digits >= _MIN_DIGITS and not _GOES_ON.match(match.string, group.end()):
            readings.append((group.end(), groups))
    return readings[::-1]


def _international(match: Match) -> Span | None:
    for end, groups in _readings(match):
        written = match.string[match.start() : end]
        has_plus = written.startswith("+")
        if number := _parse(written if has_plus else f"+{written[2:]}", None):
            # A plus is sign enough, even for a range that is newer than the library's tables.
            if has_plus and not _DECIMAL.fullmatch(written):
                return match.start(), end
            is_marked = (len(groups) > 1 and not has_plus) or follows(_CUE, match)
            if is_marked and phonenumbers.is_valid_number(number):
                return match.start(), end
    return None


def _national(outlines: dict[str, re.Pattern[str]], match: Match) -> Span | None:
    """Any two signs will do: a word such as "call", the usual grouping, and a range in use."""
    if _DATE.match(match[0]):
        return None
    for end, groups in _readings(match):
        digits = "".join(groups)
        for region, outline in outlines.items():
            if not outline.fullmatch(digits):
                continue
            is_cued = follows(_CUE, match)
            if not (is_cued or len(groups) > 1) or not (number := _parse(digits, region)):
                continue
            signs = is_cued + _is_grouped_as_usual(number, groups)
            if signs == 2 or (signs and phonenumbers.is_valid_number(number)):
                is_aside = match[0].startswith("(") and ")" not in match[0][: end - match.start()]
                return match.start() + is_aside, end
    return None


def _parse(text: str, region: str | None) -> PhoneNumber | None:
    try:
        number = phonenumbers.parse(text, region)
    except phonenumbers.NumberParseException:
        return None
    fit = phonenumbers.is_possible_number_with_reason(number)
    return number if fit == ValidationResult.IS_POSSIBLE else None


def _is_grouped_as_usual(number: PhoneNumber, groups: list[str]) -> bool:
    """Whether it is split, and only where its country splits it."""
    usual = _GROUP.findall(phonenumbers.format_number(number, PhoneNumberFormat.NATIONAL))
    if groups[0] == "1" != usual[0]:  # North America's prefix, which its format leaves out.
        groups = groups[1:]
    is_same = len(groups) > 1 and "".join(groups) == "".join(usual)
    return is_same and {*accumulate(map(len, groups))} <= {*accumulate(map(len, usual))}
