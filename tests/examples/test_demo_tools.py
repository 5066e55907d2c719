import re
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from typing import get_args

import pytest

from examples import demo_tools as tools


def test_current_time_has_a_weekday_a_date_and_a_time():
    assert re.match(r"\w+ \d{4}-\d\d-\d\d \d\d:\d\d", tools.current_time())


def test_day_of_week_is_named():
    assert tools.day_of_week(date(1969, 7, 20)) == "Sunday"


def test_days_between_counts_a_leap_day_in_either_order():
    early, late = date(2024, 2, 28), date(2024, 3, 1)
    assert tools.days_between(early, late) == tools.days_between(late, early) == 2


@pytest.mark.parametrize(
    ("value", "unit", "expected"),
    [
        (26.2, "miles", "42.1648 kilometers"),
        (1, "feet", "12 inches"),
        (2, "meters", "200 centimeters"),
        (1, "kilograms", "2.20462 pounds"),
        (1, "gallons", "3.78541 liters"),
        (100, "celsius", "212 fahrenheit"),
        (-40, "fahrenheit", "-40 celsius"),
        (-160 / 9, "celsius", "0 fahrenheit"),
    ],
)
def test_units_convert(value, unit, expected):
    assert tools.convert_units(value, unit, expected.split()[1]) == expected


@pytest.mark.parametrize("unit", get_args(tools.Unit))
def test_every_offered_unit_is_known(unit):
    assert tools.convert_units(7, unit, unit) == f"7 {unit}"


def test_unlike_units_are_refused():
    with pytest.raises(ValueError, match=r"length.*mass"):
        tools.convert_units(1, "miles", "pounds")


def test_search_finds_lines_in_subfolders_whatever_their_case(folder):
    (folder / "notes").mkdir()
    (folder / "notes" / "trip.txt").write_text("first\n  My Passport\n")
    assert tools.search_files("passPORT") == ["notes/trip.txt:2: My Passport"]


def test_search_skips_hidden_binary_large_and_linked_files(folder):
    (folder / ".git").mkdir()
    for name in (".env", ".git/config", "../outside.txt"):
        (folder / name).write_text("needle")
    (folder / "binary").write_bytes(b"needle\0")
    (folder / "image").write_bytes(b"needle\xff")
    (folder / "large").write_text("needle\n" * 200_000)
    (folder / "link").symlink_to(folder.parent / "outside.txt")
    assert tools.search_files("needle") == []


def test_search_returns_few_and_short_lines(folder):
    (folder / "a").write_text(f"needle {'x' * 500}\n" * 50)
    found = tools.search_files("needle")
    assert len(found) == 10
    assert max(map(len, found)) < 130


@pytest.mark.parametrize("function", [tools.search_files, tools.add_todo, tools.mark_done])
def test_blank_text_is_refused(function):
    tools.add_todo("buy milk")
    with pytest.raises(ValueError, match=r"empty|0 tasks"):
        function(" ")


def test_todos_are_kept_in_the_data_folder_until_they_are_done(folder):
    assert tools.list_todos() == []
    tools.add_todo("buy milk")
    tools.add_todo("call Zoë")
    assert tools.mark_done("MILK") == "Done: buy milk"
    assert tools.list_todos() == ["call Zoë"]
    assert (folder.parent / "data" / "demo-todo.json").is_file()
    assert not any(folder.iterdir())


def test_only_an_exact_or_a_single_match_is_marked_done():
    tools.add_todo("call Ann back")
    tools.add_todo("call Ann")
    with pytest.raises(ValueError, match="2 tasks match"):
        tools.mark_done("call")
    tools.mark_done("call ann")
    assert tools.list_todos() == ["call Ann back"]


def test_tasks_added_at_once_are_all_kept():
    tasks = [f"task {number}" for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(tools.add_todo, tasks))
    assert sorted(tools.list_todos()) == tasks
