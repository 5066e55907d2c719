import pytest

from benchmarks import personal_data as benchmark
from tercel import TercelConfigError
from tercel.guards import PersonalDataOrbital, check

GUARD = PersonalDataOrbital()
FOUND = {
    "EMAIL": ["a.b+c@mail.example.com", "o'neill@example.org", "zoë@example.net", "a＠example.com"],
    "PHONE": ["(202) 555-0143", "1-202-555-0143", "020 7946 0958", "+44 (0)20 7946 0958"],
    "CARD": ["4111111111111111", "4111 1111\n1111 1111", "3782-822463-10005", "4\u200b" + "1" * 15],
    "IBAN": ["GB82 WEST 1234 5698 7654 32", "de89370400440532013000", "BE68 5390 0754 7034"],
    "NATIONAL_ID": [
        *["123-45-6789", "912-90-3456", "123.456.789-09", "AB 12 34 56 C", "12345678Z"],
        *["X1234567L", "RSSMRA85T10A562S", "2 95 10 99 126 111 93", "85.07.30-033.28"],
        *["756.1234.5678.97", "131052-308T", "11010519491231002X"],
    ],
    "IP": ["203.0.113.42", "2001:db8::8a2e:370:7334"],
}


@pytest.mark.parametrize(("kind", "value"), [(k, v) for k, some in FOUND.items() for v in some])
def test_a_value_is_replaced_and_the_text_around_it_is_kept(kind, value):
    for around in ("It is {}.", "'{}' 12 more", "是{}吗", "({})"):
        assert check(around.format(value), GUARD).text == around.format(f"[{kind}]")


@pytest.mark.parametrize(
    ("cue", "value"),
    [
        ("call", "2025550143"),
        ("SSN", "123456789"),
        ("SIN", "123-456-782"),
        ("NHS number", "9434765919"),
        ("Steuer-ID", "36 574 261 809"),
        ("BSN", "111222333"),
        ("PESEL", "44051401359"),
        ("personnummer", "880320-0016"),
        ("Aadhaar", "2341 2341 2346"),
    ],
)
def test_plain_digits_count_only_after_a_word_that_names_them(cue, value):
    assert value not in check(f"{cue} {value}", GUARD).text
    assert value in check(f"item {value}", GUARD).text


@pytest.mark.parametrize(
    "text",
    [
        *["4111 1111 1111 1112", "0.4111111111111111", "GB82 WEST 1234 5698 7654 33", "12345678A"],
        *["666-45-6789", "127.0.0.1", "255.255.255.0", "version 1.2.3.4", "1.2.3.4.5", "a[1::2]"],
        *["logo@2x.png", "pkg@1.2.3", "2025-03-14 10:30", "+51.5073509", "978-0-306-40615-7"],
    ],
)
def test_what_only_looks_like_personal_data_passes(text):
    assert check(text, GUARD).text == text


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("2 4111 1111 1111 1111 123", "2 [CARD] 123"),
        ("202 555 0143 202 555 0144", "[PHONE] [PHONE]"),
        ("a@example.com,b@example.com", "[EMAIL],[EMAIL]"),
        (r'"x\n4111111111111111"', r'"x\n[CARD]"'),
    ],
)
def test_a_neighbour_hides_nothing(text, redacted):
    assert check(text, GUARD).text == redacted


def test_kinds_and_regions_choose_what_is_found():
    text, guard = (
        "a@example.com 01 99 00 43 21",
        PersonalDataOrbital(kinds=["phone"], regions=["fr"]),
    )

    assert check(f"tel {text}", guard).text == "tel a@example.com [PHONE]"
    assert check(f"tel {text}", GUARD).text == "tel [EMAIL] 01 99 00 43 21"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kinds": ["name"]}, "cannot be 'name'"),
        ({"kinds": "email"}, "list of names"),
        ({"kinds": []}, "empty"),
        ({"regions": ["UK"]}, "no telephone region"),
        ({"action": "ask"}, "action"),
        ({"replacement": ""}, "replacement"),
        ({"reply": "a", "guidance": "b"}, "not both"),
    ],
)
def test_a_bad_setting_is_named(settings, cause):
    with pytest.raises(TercelConfigError, match=cause):
        PersonalDataOrbital(**settings)


def test_the_benchmark_counts_the_wrong_kind_as_a_miss():
    texts = [("email", "a@example.com"), ("card", "a@example.com"), (None, "192.0.2.1")]
    cases = [benchmark.Case(kind, "", text) for kind, text in texts]

    rows = benchmark.rates(cases, benchmark.errors(cases, GUARD))

    assert [row[1] for row in rows] == ["1 of 2", "0 of 1", "1 of 1", "1 of 1"]


def test_the_benchmark_prints_rates_and_times(capsys):
    benchmark.main(["--split", "tune", "--mib", "0.001"])

    printed = capsys.readouterr().out
    assert "False alarms" in printed
    assert all(name in printed for texts in benchmark.HOSTILE.values() for name in texts)
