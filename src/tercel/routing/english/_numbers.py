"""The numbers in a text, however they are written: `1,250.50`, `2k`, `an hour and a half`."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import takewhile

from tercel.routing.english._units import UNITS, Unit, units_like

_ONES = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
_TEENS = "fifteen sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
_SMALL = {word: value for value, word in enumerate((_ONES + _TEENS).split())} | {
    word: 20 + 10 * index for index, word in enumerate(_TENS.split())
}
_DIGITS = {"oh": 0} | {word: value for word, value in _SMALL.items() if value < 10}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "grand": 10**3, "million": 10**6}
_SCALES |= {"billion": 10**9, "trillion": 10**12}
_SHORT_SCALES = {"k": 10**3, "m": 10**6, "b": 10**9, "bn": 10**9}
# Words that can stand for a number, but are too common to demand a place in a call.
_LOOSE: dict[str, float] = {word: value for value, word in enumerate(_ORDINALS.split(), 1)}
_LOOSE |= {"one": 1, "once": 1, "single": 1, "twice": 2, "double": 2, "both": 2, "triple": 3}
_LOOSE |= {"noon": 12, "midnight": 0, "full": 100}
_LOOSE |= {"annually": 1, "annual": 1, "yearly": 1, "quarterly": 4, "monthly": 12, "weekly": 7}
_PARTS = {"half": 0.5, "quarter": 0.25, "quarters": 0.25, "couple": 2, "pair": 2}
_SI_PREFIX = re.compile(r"(?:pico|nano|micro|milli|centi|kilo|mega|giga)[a-z]+|[pnµμumkMG][A-ZΩ]")
_BOTH_MARKS = re.compile(r"[1-9]\d{0,2}(?:(?:\.\d{3})+,|(?:,\d{3})+\.)\d+")
_MAX_DIGITS = 40
_MAX_SCALED = 10**15
_MAX_OTHERS = 12
_CURRENCIES = ("$", "€", "£")
_FRACTION = re.compile(r"[¼-¾⅓⅔]|[1-7]/[2-8]")
_FEET_AND_INCHES = re.compile(r"\d['’′] ?\d\d?(?:[\"”″]|''|(?![\w'’]))")
_MINUS = re.compile(r"(?:\b(?:minus|negative) |(?<=[ (=:])[-−])$", re.IGNORECASE)
_BELOW_ZERO = re.compile(r"(?: ?°\w?| degrees?)? below zero\b", re.IGNORECASE)
_MAX_GAP_CHARS = 2
_LISTING = re.compile(r" ?[-–] ?|,? (?:and|or|to) |, ")

_GROUPED = r"\d{1,3}(?:[ '’\u00a0\u202f]\d{3})+(?:[.,]\d+)?(?!\d)"
_TOKEN = re.compile(
    rf"(?P<numeral>{_GROUPED}|(?<![\w.])\.\d+|\d+(?:[.,]\d+)*)"
    r"(?:(?:[eE]|\s?[x×*]\s?10\s?(?:\^|\*\*)\(?)(?P<exponent>[+-]?\d{1,2})(?!\d)"
    r"|/(?P<divisor>[1-9]\d?)(?![\d/]))?"
    r"|[¼-¾⅓⅔]|[^\W\d_]+|[^\s-]"
)


@dataclass(frozen=True)
class Quantity:
    """A number in a text. `value` has no sign, since words such as "loss" can supply one.

    Attributes:
        value: its likeliest reading, in `unit`.
        others: other readings, such as 1.25 for `1,250`, or 19 for `7 pm`.
        loose: it may not be meant as a number at all.
        rivals: those of `others` that are the whole of it, and in `unit` too.
        negative: the text itself gives it a minus.
    """

    start: int
    end: int
    value: float
    unit: Unit | None = None
    others: tuple[float, ...] = ()
    loose: bool = False
    rivals: tuple[float, ...] = ()
    negative: bool = False

    def to(self, unit: Unit) -> float | None:
        if self.unit is None or self.unit.dimension != unit.dimension:
            return None
        return self.value * self.unit.size / unit.size

    def reads_as(self, number: float) -> bool:
        return any(same(abs(number), reading) for reading in (self.value, *self.others))

    def converts_to(self, number: float) -> bool:
        return bool(self.unit and any(self.measures(number, u) for u in units_like(self.unit)))

    def measures(self, number: float, unit: Unit) -> bool:
        """Whether it comes to `number` in `unit`: exactly, unless that takes rounding."""
        if self.unit is None or self.unit.dimension != unit.dimension:
            return False
        ratio = self.unit.size / unit.size
        ratios = (
            [ratio, 1024 ** round(math.log(ratio, 1000))] if unit.dimension == "data" else [ratio]
        )
        factor = max(ratio, 1 / ratio)
        for amount in (one * ratio for one in (self.value, *self.rivals) for ratio in ratios):
            is_neat = same(factor, round(factor)) and same(amount, round(amount, 4))
            if math.isclose(abs(number), amount, rel_tol=1e-12 if is_neat else 5e-3):
                return True
        return False


def same(one: float, other: float) -> bool:
    if isinstance(one, int) and isinstance(other, int):
        return one == other
    return math.isclose(one, other, rel_tol=1e-14)


def find_quantities(text: str) -> list[Quantity]:
    reader = _Reader(text)
    found: list[Quantity] = []
    while reader.word():
        before = reader.index
        if quantity := reader.quantity():
            if found and (whole := _joined(found[-1], quantity, text)):
                found[-1] = whole
            else:
                found.append(quantity)
        else:
            reader.index = before + 1
    for index in reversed(range(1, len(found))):  # In "5 and 10 minutes" both are minutes.
        first, second = found[index - 1], found[index]
        is_bare = not first.unit and not first.loose and first.value < second.value
        if is_bare and second.unit and _LISTING.fullmatch(text, first.end, second.start):
            found[index - 1] = replace(first, unit=second.unit)
    ends = [-_MAX_GAP_CHARS, *(quantity.end for quantity in found)]
    return [
        replace(q, negative=_is_negative(q, end, text)) for q, end in zip(found, ends, strict=False)
    ]


def _is_negative(quantity: Quantity, last_end: int, text: str) -> bool:
    """After another number, a minus is a subtraction or a range."""
    sign = _MINUS.search(text, max(0, quantity.start - len(" negative ")), quantity.start)
    is_sign = sign is not None and sign.start() - last_end >= _MAX_GAP_CHARS
    return is_sign or bool(_BELOW_ZERO.match(text, quantity.end))


def _joined(first: Quantity, second: Quantity, text: str) -> Quantity | None:
    """`1 hour` and `30 minutes` as one quantity."""
    if _FEET_AND_INCHES.match(text, first.start) and second.start - first.end <= len("' "):
        first = replace(first, end=second.start, unit=UNITS["foot"])
        second = replace(second, unit=UNITS["inch"])
    if text[first.end : second.start].strip() not in ("", "and") or len(first.others) > _MAX_OTHERS:
        return None
    if first.unit == UNITS["h"] and second.unit == UNITS["m"]:
        second = replace(second, unit=UNITS["minute"])
    elif first.unit == UNITS["m"] and second.unit == UNITS["s"]:
        first = replace(first, unit=UNITS["minute"])
    if not first.unit or not second.unit or second.unit.size >= first.unit.size:
        return None
    rest = second.to(first.unit)
    if rest is None or rest >= 1:
        return None
    others = (first.value, second.value, *first.others)
    return Quantity(first.start, second.end, first.value + rest, first.unit, others)


class _Reader:
    def __init__(self, text: str) -> None:
        self._tokens = list(_TOKEN.finditer(text))
        self._lowered = [token[0].lower() for token in self._tokens]
        self.index = 0

    def word(self, ahead: int = 0) -> str:
        index = self.index + ahead
        return self._lowered[index] if 0 <= index < len(self._tokens) else ""

    def quantity(self) -> Quantity | None:
        first, currency = self._tokens[self.index], self.word(-1)
        article = self.word() in ("a", "an")
        loose = self.word() in _LOOSE
        readings = self._numeral() or self._dictated() or self._words()
        if not readings:
            return None
        loose = loose and self._tokens[self.index - 1] is first
        value, *others = readings
        rivals = tuple(others[:1]) if re.fullmatch(r"[1-9]\d*[.,]\d{3}", first[0]) else ()
        if fraction := self._and_a_half():
            others += [value, fraction]  # "2 1/2" may also be two numbers.
            value += fraction
        while value < _MAX_SCALED and (
            self.word() in _SCALES or (self.word() in _SHORT_SCALES and self._touches())
        ):
            scale = _SCALES.get(self.word()) or _SHORT_SCALES[self.word()]
            if self.word() == "m" and currency not in _CURRENCIES:
                others.append(value * scale)
                break
            others.append(value)
            value *= scale
            self.index += 1
        following = self._tokens[self.index][0] if self.word() else ""
        if following.lower() in ("pm", "p") and value < 12:
            others.append(value + 12)
        if _SI_PREFIX.match(following):
            others += [value * 10.0**power for power in (-12, -9, -6, -3, -2, 3, 6, 9)]
        unit = self._unit()
        if unit and self.word() == "and" and (half := self._and_a_half()):
            others.append(value)
            value += half
        if unit and unit.dimension == "calendar":
            others += [value * 30, value * 365]
        if not unit and currency in _CURRENCIES:
            unit = UNITS[currency]
        loose = (loose and not unit) or (article and value == 1)
        end = self._tokens[self.index - 1].end()
        return Quantity(first.start(), end, value, unit, tuple(others), loose, rivals)

    def _touches(self) -> bool:
        return self._tokens[self.index].start() == self._tokens[self.index - 1].end()

    def _take(self, *words: str) -> bool:
        if tuple(self._lowered[self.index : self.index + len(words)]) != words:
            return False
        self.index += len(words)
        return True

    def _and_a_half(self) -> float:
        if _FRACTION.fullmatch(self.word()) and self._tokens[self.index - 1][0].isdigit():
            return self._numeral()[0]
        if self._take("and", "a", "half"):
            return 0.5
        if self._take("and", "three", "quarters"):
            return 0.75
        return 0.25 if self._take("and", "a", "quarter") else 0

    def _unit(self) -> Unit | None:
        if self._take("per", "cent"):
            return UNITS["%"]
        unit = UNITS.get(self.word())
        is_rate = self.word(1) in ("/", "per", "^", "²", "³")
        if unit is None or is_rate or (unit.dimension == "money" and self.word(1).isdigit()):
            return None
        self.index += 1
        return unit

    def _numeral(self) -> list[float]:
        token = self._tokens[self.index]
        if not token["numeral"]:
            if len(token[0]) == 1 and token[0] in "¼½¾⅓⅔":
                self.index += 1
                return [unicodedata.numeric(token[0])]
            return []
        self.index += 1
        readings = list(_readings(token["numeral"]))
        if not readings:
            return []
        if token["exponent"]:
            return [readings[0] * 10.0 ** int(token["exponent"]), *readings]
        if token["divisor"]:
            return [readings[0] / int(token["divisor"]), *readings, int(token["divisor"])]
        return readings

    def _dictated(self) -> list[float]:
        """Digits that are read out one by one. Without an "oh", they may also be a list."""
        words = list(
            takewhile(_DIGITS.__contains__, self._lowered[self.index : self.index + _MAX_DIGITS])
        )
        if len(words) < 3 or words[0] == "oh":
            return []
        self.index += len(words)
        digits = [_DIGITS[word] for word in words]
        return [int("".join(map(str, digits))), *(() if "oh" in words else digits)]

    def _words(self) -> list[float]:
        """Read a number in words; "a" is 1, unless a part or a scale follows."""
        start = self.index
        value: float | None = self._cardinal()
        if value is None and (self._take("a") or self._take("an")):
            value = self._cardinal() or 1
        elif value is not None and self.word() == "point" and self.word(1) in _SMALL:
            digits = ""
            self.index += 1
            while _SMALL.get(self.word(), 10) < 10 and len(digits) < _MAX_DIGITS:
                digits += str(_SMALL[self.word()])
                self.index += 1
            value += float(f"0.{digits}0")
        if self.word() in _PARTS:
            count, part = value or 1, _PARTS[self.word()]
            self.index += 1
            self._take("of")
            _ = self._take("a") or self._take("an")
            # "Half" may be 50 per cent, and "one pair" may be counted in pairs.
            return [count * part, count * part * 100 if part < 1 else count]
        if self.index == start and self.word() in _LOOSE:
            self.index += 1
            return [_LOOSE[self.word(-1)]]
        return [] if value is None else [value]

    def _cardinal(self) -> int | None:
        total, group, start = 0, 0, self.index
        room = 1000  # What the next word must stay under, so that "two three" is two numbers.
        while True:
            skip = int(self.word() == "and" and self.word(-1) in _SCALES and self.index > start)
            word = self.word(skip)
            if _SMALL.get(word, room) < room:
                group += _SMALL[word]
                room = 10 if _SMALL[word] >= 20 else 0
            elif word in _SCALES and not skip and total + group < _MAX_SCALED:
                group = (group or 1) * _SCALES[word]
                if _SCALES[word] >= 1000:
                    total, group = total + group, 0
                room = 100
            else:
                return total + group if self.index > start else None
            self.index += 1 + skip


def _readings(numeral: str) -> Iterator[float]:
    """A numeral with a decimal point, with a decimal comma, and as a list; likeliest first."""
    if numeral.isdecimal():
        yield from [int(numeral)] if len(numeral) <= _MAX_DIGITS else []
        return
    compact = re.sub(r"[^\d.,]", "", numeral)
    marks = (".,", ",.") if compact.startswith("0,") else (",.", ".,")
    for thousands, decimal in map(tuple, marks) if len(compact) <= _MAX_DIGITS else ():
        whole, _, fraction = compact.partition(decimal)
        head, *groups = whole.split(thousands)
        if not groups or (len(groups[-1]) == 3 and all(len(group) in (2, 3) for group in groups)):
            with suppress(ValueError):
                yield _exact(f"{head}{''.join(groups)}.{fraction}0")
    if _BOTH_MARKS.fullmatch(numeral):
        return
    for part in re.split(r"[^\d.]", numeral):
        pieces = [part] if part.count(".") <= 1 else part.split(".")
        yield from (_exact(piece) for piece in pieces if 0 < len(piece) <= _MAX_DIGITS)


def _exact(decimal: str) -> float:
    """An int where the number is whole, since a float cannot hold a long id."""
    number = Fraction(decimal)
    return int(number) if number.denominator == 1 else float(number)
