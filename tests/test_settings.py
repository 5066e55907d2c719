import pytest

from tercel import Limits, TercelConfigError
from tercel._settings import cache_dir, env_count


@pytest.mark.parametrize("value", [0, -1, 1.5, "3", True, None])
def test_a_limit_is_a_positive_whole_number(value):
    with pytest.raises(TercelConfigError, match="max_calls"):
        Limits(max_calls=value)


@pytest.mark.parametrize(("text", "count"), [(" 4 ", 4), ("", None), (" ", None)])
def test_a_blank_variable_is_unset(monkeypatch, text, count):
    monkeypatch.setenv("TERCEL_THREADS", text)

    assert env_count("TERCEL_THREADS") == count


@pytest.mark.parametrize("text", ["many", "0", "2.5"])
def test_a_wrong_variable_is_named_with_its_value(monkeypatch, text):
    monkeypatch.setenv("TERCEL_THREADS", text)

    with pytest.raises(TercelConfigError, match=f"TERCEL_THREADS.*{text}"):
        env_count("TERCEL_THREADS")


def test_the_cache_may_be_given_as_a_relative_path(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TERCEL_CACHE", "here")

    assert cache_dir() == tmp_path / "here"


def test_a_tilde_that_names_no_user_is_part_of_the_name(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TERCEL_CACHE", "~no-such-user")
    assert cache_dir() == tmp_path / "~no-such-user"
