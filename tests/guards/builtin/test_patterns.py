import re

import pytest

from tercel import TercelConfigError
from tercel.guards import PatternOrbital, check
from tercel.guards._builtin.pattern import longest_match


def redact(patterns, text, **settings):
    return check(text, PatternOrbital(patterns, action="redact", **settings)).text


def test_a_match_blocks_and_is_quoted_nowhere():
    result = check("See Project Heron.", PatternOrbital({"codename": "heron"}, ignore_case=True))

    assert (result.allowed, result.reason) == (False, "pattern")
    assert result.results[0].annotations == {"found": {"codename": 1}}
    assert "heron" not in repr(result).lower()
    assert check("See Project Heron.", PatternOrbital("heron"))


@pytest.mark.parametrize(
    ("patterns", "text", "redacted"),
    [
        ({"staff": r"E\d{3}"}, "é E123, E456", "é [STAFF], [STAFF]"),
        (["abc", "cde"], "xabcdex", "x[REDACTED]x"),
        (r"E\d{3}", "\u200ba E\u200b1\u00ad2\ufe0f3\u200b b", "\u200ba [REDACTED]\u200b b"),
        (r"E-\d{3}", "Ｅ‑１２٣ ｘ", "[REDACTED] ｘ"),
        ("abc", "\ud800 a\udc00bc", "\ud800 [REDACTED]"),
        ("\u200b|ｘ", "a\u200bbｘx", "a[REDACTED]b[REDACTED]x"),
        (r"\bx?", "a x", "a [REDACTED]"),
    ],
)
def test_only_the_matches_are_replaced_however_they_are_written(patterns, text, redacted):
    assert redact(patterns, text) == redacted


def test_the_replacement_is_plain_text():
    assert redact("(a)", "a", replacement=r"\1{0}") == r"\1{0}"


def test_a_pattern_that_would_backtrack_for_ever_gives_its_verdict():
    result = check("a" * 100_000, PatternOrbital("(a+)+b"))

    assert (result.allowed, result.results[0].error_type) == (True, None)


def test_only_an_unbounded_pattern_has_a_limit_on_its_matches():
    assert redact("a+", "a " * 1000, replacement="-") == "- " * 1000
    assert check("a " * 1001, PatternOrbital("a+", action="redact")).reason == "too_many_matches"
    assert redact("a{1,9}", "a " * 1001, replacement="-") == "- " * 1001


def test_a_broken_promise_of_length_does_not_fool_the_final_check():
    assert redact("a.*z", "a long way to z", max_match_chars=2) == "[REDACTED]"


@pytest.mark.parametrize(
    ("pattern", "length"),
    [
        ("ab|cde", 3),
        (r"(?i)(?P<n>a|bc){2,3}?d?", 7),
        (r"[]*+[:alpha:]\]]{4}\*", 5),
        (r"\p{Greek}\pL\x{200b}\x41{2}", 5),
        (r"\Q(*+\E{2}", 4),
        ("a{,3}", 5),
        ("(a|b*)c", None),
        ("a{2,}", None),
    ],
)
def test_a_reply_streams_if_the_longest_match_is_known(pattern, length):
    assert longest_match(pattern) == length
    assert (PatternOrbital(pattern).lookahead is None) == (length is None)
    assert PatternOrbital(pattern, max_match_chars=9).lookahead is not None


@pytest.mark.parametrize(
    ("patterns", "cause"),
    [
        (r"(a)\1", "backreference"),
        ("(?P<a>a)(?P=a)", "backreference"),
        ("a(?!b)", "look-around"),
        ("(?<=a)b", "look-around"),
        (r"\C", "part of a character"),
        ("(a", r"not valid: missing \)"),
        ("\ud800", "not valid"),
        ("a*", "empty text"),
        ([], "empty"),
        (re.compile("a"), "must be text"),
    ],
    ids=ascii,
)
def test_a_pattern_that_cannot_work_is_explained(patterns, cause, capfd):
    with pytest.raises(TercelConfigError, match=cause):
        PatternOrbital(patterns)
    assert capfd.readouterr().err == ""
