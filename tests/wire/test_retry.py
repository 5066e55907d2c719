from datetime import UTC, datetime

import pytest

from tercel.wire._http import parse_retry_after, retry_delay

NOW = datetime(2030, 1, 1, 12, 0, 0, tzinfo=UTC)


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("2", 2),
        (" 0.5 ", 0.5),
        ("Tue, 01 Jan 2030 12:00:03 GMT", 3),
        ("Tue Jan  1 12:00:03 2030", 3),
        ("Mon, 01 Jan 2001 00:00:00 GMT", 0),
    ],
)
def test_retry_after_is_seconds_or_a_date(header, seconds):
    assert parse_retry_after(header, now=NOW) == seconds


@pytest.mark.parametrize("header", [None, "", "soon", "-1", "nan", "inf", "1 Jan 99999999999 0:0"])
def test_unreadable_retry_after_gives_the_usual_backoff(header):
    assert 0.75 <= retry_delay(header, 0, first_seconds=1) <= 1
    assert 3 <= retry_delay(header, 2, first_seconds=1) <= 4


@pytest.mark.parametrize("header", [None, "86400", "9" * 400, "Fri, 01 Jan 9999 00:00:00 GMT"])
def test_every_wait_is_capped(header):
    assert 3 <= retry_delay(header, 5000, max_seconds=4) <= 4
