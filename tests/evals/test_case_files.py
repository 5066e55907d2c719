import csv
import io
import json

import pytest

from tercel import TercelConfigError, ToolCall
from tercel.evals import CaseError, as_cases, load_cases, sample


def contents(cases):
    return [(case.id, case.query, case.label.calls, case.tags) for case in cases]


@pytest.fixture
def load(tmp_path, tools):
    def load(content, name="cases.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_cases(path, tools, **options)

    return load


@pytest.fixture
def expected(samples, tools):
    return contents(load_cases(samples / "cases.jsonl", tools))


@pytest.fixture
def sheet(samples):
    return (samples / "cases.csv").read_text(encoding="utf-8")


def test_json_lines_are_read_with_tools_from_a_file(samples, tools):
    first, _, greeting, _ = load_cases(samples / "cases.jsonl", samples / "tools.py")

    assert first.is_right([ToolCall("get_weather", {"city": "Zürich"})])
    assert [tool.name for tool in first.tools] == [tool.name for tool in tools]
    assert not greeting.needs_call


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("delimiter", "newline"), [(",", "\r\n"), (";", "\n"), ("\t", "\r")])
def test_a_sheet_gives_the_same_cases_however_it_was_saved(
    load, sheet, expected, encoding, delimiter, newline
):
    saved = io.StringIO()
    csv.writer(saved, delimiter=delimiter, lineterminator=newline).writerows(
        csv.reader(sheet.splitlines())
    )

    assert contents(load(saved.getvalue().encode(encoding))) == expected


def test_titles_blank_rows_and_other_columns_are_passed_over(load, sheet, expected):
    header, *rows = sheet.splitlines()
    lines = ["sep=,", "My cases,,,", "", f"{header.upper()},Notes,", *rows[:2], ",,,,", *rows[2:]]

    assert contents(load("\n".join(lines))) == expected


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16-le", "utf-32"])
def test_another_encoding_is_not_guessed_and_can_be_named(load, encoding):
    saved = "query,calls\nПривет,\n".encode(encoding)

    with pytest.raises(TercelConfigError, match=r"(?s)is not UTF-8.*--encoding"):
        load(saved)

    assert load(saved, encoding=encoding)[0].query == "Привет"


def test_a_call_may_stand_in_two_columns(load):
    timer, greeting = load('query,tool,arguments\nTea,set_timer,"{""minutes"": 3}"\nHi,none,\n')

    assert timer.is_right([ToolCall("set_timer", {"minutes": 3})])
    assert not greeting.needs_call


def test_a_line_separator_inside_a_json_string_does_not_end_the_line(load):
    assert load('{"query": "a\u2028b"}', "cases.jsonl")[0].query == "a\u2028b"


def test_history_comes_before_the_query(load):
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]

    (case,) = load(json.dumps({"query": "Bye", "history": history}), "cases.jsonl")

    assert [message.content for message in case.messages] == ["Hi", "Hello", "Bye"]


def test_a_row_may_bring_its_own_tools_and_a_call_in_openais_form():
    call = {"type": "function", "function": {"name": "ping", "arguments": "{}"}}

    (case,) = as_cases([{"query": "Ping", "tools": [{"name": "ping"}], "calls": [call]}])

    assert case.is_right([ToolCall("ping")])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"query": "Hi",}', "not valid JSON"),
        ("{“query”: “Hi”}", "straight quotes"),
        ("[" * 100_000, "nested too deeply"),
        ('"Hi"', "must be an object"),
        ('{"calls": []}', '"query" must hold'),
        ('{"query": "Hi", "call": []}', 'write "calls"'),
        ('{"query": "Hi", "calls": [], "histroy": []}', 'write "history"'),
        ('{"query": "Hi", "expected": []}', 'no "calls"'),
        ('{"query": "Hi", "calls": "set_timer"}', "must be a list"),
        ('{"query": "Hi", "calls": [{"name": "set_time"}]}', '"set_timer"'),
        ('{"query": "Hi", "calls": [{"name": "set_timer", "args": {}}]}', 'no "args"'),
        ('{"query": "Hi", "calls": [{"name": "set_timer", "arguments": [1]}]}', "an object"),
        ('{"query": "Hi", "history": [{"role": "robot"}]}', "robot"),
        ('{"query": "Hi", "id": "first"}', "used twice"),
    ],
    ids=lambda value: value[:50],
)
def test_a_bad_line_is_named_with_its_cause(load, line, cause):
    with pytest.raises(CaseError) as raised:
        load(f'{{"query": "Fine", "id": "first"}}\n\n{line}\n', "cases.jsonl")

    ((number, problem),) = raised.value.problems
    assert number == 3
    assert cause in problem
    assert "cases.jsonl, line 3: " in raised.value.message


def test_every_bad_row_of_a_sheet_is_named_by_the_line_it_starts_on(load):
    rows = [
        "query,calls",
        '"Two\nlines",set_timer(minutes=1)',
        "Code,set_timer(minutes=len('ab'))",
        "No names,set_timer(5)",
        "Oslo, Norway,get_weather(city='Oslo')",
        "Curly,get_weather(city=“Oslo”)",
        '"Never closed,',
    ]

    with pytest.raises(CaseError) as raised:
        load("\n".join(rows))

    problems = dict(raised.value.problems)
    assert list(problems) == [4, 5, 6, 7, 8]
    assert "needs quotes" in problems[6]
    assert "straight quotes" in problems[7]


def test_a_long_list_of_bad_rows_is_cut(load):
    with pytest.raises(CaseError, match="and 10 more") as raised:
        load("{\n" * 30, "cases.jsonl")

    assert len(raised.value.problems) == 30


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        ("", "cases.jsonl", "has no cases"),
        ("query,calls\n", "cases.csv", "has no cases"),
        ("question,answer\nHi,\n", "cases.csv", "no row that names the columns"),
        ("query,calls,calls\n", "cases.csv", 'two columns are "calls"'),
        ('[\n{"query": "Hi"}\n]', "cases.json", "one case a line"),
        (b"PK\x03\x04", "cases.xlsx", "workbook"),
        (b"query,calls\n\x81\x8d,", "cases.csv", "not UTF-8"),
    ],
)
def test_a_file_that_holds_no_cases_says_why(load, content, name, cause):
    with pytest.raises(TercelConfigError, match=cause):
        load(content, name)


def test_cases_need_tools(samples):
    with pytest.raises(TercelConfigError, match="have no tools"):
        load_cases(samples / "cases.jsonl")


def test_a_smaller_sample_is_the_start_of_a_larger_one_whatever_the_order(tools):
    cases = as_cases([{"query": f"Hi {number}"} for number in range(40)], tools)

    assert sample(cases, 5) == sample(reversed(cases), 20)[:5]
    assert sample(cases, 5) != sample(cases, 5, seed=1)
    assert len(sample(cases, 100)) == 40


@pytest.mark.parametrize("name", ["cases.csv", "cases.jsonl"])
def test_files_that_were_joined_with_their_boms_are_one(load, samples, expected, name):
    lines = (samples / name).read_text(encoding="utf-8").splitlines(keepends=True)
    header = [lines.pop(0)] if name.endswith(".csv") else []
    halves = ("".join(header + half).encode("utf-8-sig") for half in (lines[:2], lines[2:]))

    assert contents(load(b"".join(halves), name)) == expected
