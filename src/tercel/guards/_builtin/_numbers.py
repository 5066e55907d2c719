"""Cards, bank accounts and national ids, confirmed by `stdnum`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import NamedTuple

from stdnum import iban, luhn, numdb

from tercel.guards._builtin._scanning import Span
from tercel.guards._builtin._shapes import (
    START,
    Match,
    Shape,
    ShapeDetector,
    follows,
    regex,
    when,
)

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


def _is_card(match: Match) -> bool:
    digits = _SEPARATOR.sub("", match[0])
    return bool(_ISSUED.fullmatch(digits)) and luhn.is_valid(digits)


# Nineteen digits are a shape apart, since the last three may be the security code of sixteen.
CARD = ShapeDetector(
    "card",
    _DIGIT,
    [
        Shape(_alone(pattern, "[2-6]"), when(_is_card))
        for pattern in (
            rf"\d{{14,19}}|\d{{4}}{_GAP}(?:\d{{6}}{_GAP}\d{{4,5}}|(?:\d{{4}}{_GAP}){{2}}\d{{2,4}})",
            rf"(?:\d{{4}}{_GAP}){{4}}\d{{3}}",
        )
    ],
    reach=32,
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


IBAN = ShapeDetector(
    "iban",
    _DIGIT,
    [Shape(regex(rf"(?=[A-Za-z]{{2}}\d\d)(?:{START}|(?<=IBAN))...."), _confirm_iban)],
    reach=66,
)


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


def _id_shape(forms: dict[_Id, str], first: str, *, is_cued: bool) -> Shape:
    """One search for all of `forms`, and then each that fits is checked."""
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

    return Shape(_alone("|".join(forms.values()), first), confirm)


NATIONAL_ID = ShapeDetector(
    "national_id",
    regex(r"\d|\b[A-Z]{2}\b"),
    [
        _id_shape(
            {row: row.plain for row in _IDS if row.plain}, r"[A-Za-z]{0,6}+[ -]?\d", is_cued=False
        ),
        _id_shape({row: row.cued for row in _IDS if row.cued}, r"\d", is_cued=True),
    ],
    reach=32,
)
