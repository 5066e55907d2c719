"""Telephone numbers, as `phonenumbers` knows them.

Its own matcher is not used: it copies the rest of the text for each time stamp, gives up silently
after a number of tries, and misses a number that another one follows.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import phonenumbers
from phonenumbers import PhoneNumber, PhoneNumberFormat, ValidationResult

from tercel.errors import TercelConfigError
from tercel.guards._builtin._scanning import Span
from tercel.guards._builtin._shapes import START, Match, Shape, ShapeDetector, follows, regex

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
    outlines = {region: _outline(region) for region in regions}
    shapes = [Shape(_INTERNATIONAL, _international), Shape(_NATIONAL, partial(_national, outlines))]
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
