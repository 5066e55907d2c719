import pytest

from tercel.storage import terms


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ("The ferries stopped sailing", ["the", "ferri", "stop", "sail"]),
        ("Zoë's locations, weekly", ["zoe", "s", "locat", "week"]),
        ("INC-4821 glass", ["inc", "4821", "inc4821", "glass"]),
        ("東京 서울", ["東", "京", "東京", "서", "울", "서울"]),
    ],
)
def test_terms_stay_what_existing_databases_hold(text, stored):
    """If the stemmer changes them, a migration must index anew."""
    assert terms(text) == stored
