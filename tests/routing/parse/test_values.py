import pytest

from tercel.errors import CallError
from tercel.routing.parse import parse_reply

FORMS = ["[f(x=VALUE)]", '{"name":"f","arguments":{"x":VALUE}}']


def read(form, source, **options):
    return parse_reply(form.replace("VALUE", source), {"f"}, **options).calls[0].arguments["x"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("7300000000000000011", 7300000000000000011),
        ('"20"', "20"),
        ('"[4, 9]"', "[4, 9]"),
        ("[-0, 1.0, -2.5e3, .5, +1, 1_000]", [0, 1.0, -2500.0, 0.5, 1, 1000]),
        ("[true, True, false, False, null, None]", [True, True, False, False, None, None]),
        ("[1, 2,]", [1, 2]),
        ("[(), (1), (1,), (1, 2)]", [[], 1, [1], [1, 2]]),
        ("{k: 1, 'j': 2,}", {"k": 1, "j": 2}),
        ('{"k": 1, "k": 1}', {"k": 1}),
        ('"Łódź 曇り"', "Łódź 曇り"),
        (r'"\u0141\/\ud83d\ude00"', "Ł/😀"),
        (r"'it\'s \"so\"'", 'it\'s "so"'),
        ('"two\nlines"', "two\nlines"),
        ('"""a "b"\nc"""', 'a "b"\nc'),
        ('"close with } then {"', "close with } then {"),
        (r'"D:\Work\data.csv"', r"D:\Work\data.csv"),
        (r'"D:\Work\new\table.csv"', r"D:\Work\new\table.csv"),
        (r'"C:\users\x64"', r"C:\users\x64"),
        (r'"\\server\share"', r"\\server\share"),
        (r'"D:\Work\"', "D:\\Work\\"),
        (r'["D:\Work", "a\nb"]', [r"D:\Work", "a\nb"]),
        (r'"D:\\Work\\"', "D:\\Work\\"),
        (r'"C:\new"', "C:\new"),
        (r'r"C:\new"', r"C:\new"),
        ('"<think></tool_call><|im_end|></think>"', "<think></tool_call><|im_end|></think>"),
        ('"<tool_call>[f()]<tool_c"', "<tool_call>[f()]<tool_c"),
    ],
)
def test_values_arrive_as_written(form, source, value):
    assert repr(read(form, source)) == repr(value)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "source",
    ["NaN", "-Infinity", "1e999", "007", "2024-01-01", "{1, 2}", "...", r'"\ud800"', '"\udc00"'],
    ids=ascii,
)
def test_a_value_of_uncertain_meaning_is_refused(form, source):
    with pytest.raises(CallError) as raised:
        read(form, source)
    assert raised.value.code == "E_BAD_SYNTAX"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "source", ["9" * 5000, "[" * 32 + "]" * 32, "[" * 100_000, "(" * 100_000], ids=len
)
def test_a_value_too_large_or_too_deep_meets_a_limit(form, source):
    with pytest.raises(CallError) as raised:
        read(form, source)
    assert raised.value.code == "E_LIMIT"


@pytest.mark.parametrize("form", [*FORMS, f'{{"tool_calls":[{{"function":{FORMS[1]}}}]}}'])
def test_depth_counts_the_arguments_and_not_what_wraps_them(form):
    assert read(form, "[[1]]", max_depth=3) == [[1]]
    with pytest.raises(CallError, match="more than 2 levels"):
        read(form, "[[1]]", max_depth=2)
