import json
import shutil

import pytest

from tercel import TercelConfigError, ToolCall
from tercel.evals import load_bfcl
from tercel.evals._bfcl import BfclLabel

FLOATS = {"type": "array", "items": {"type": "float"}}
WORDS = {"type": "array", "items": {"type": "string"}}
DICTS = {"type": "array", "items": {"type": "dict"}}


def label_for(schema, *allowed, required=()):
    parameters = {"type": "dict", "properties": {"x": schema}, "required": list(required)}
    truth = [{"f": {"x": values}} for values in allowed]
    return BfclLabel(truth, [{"name": "f", "parameters": parameters}])


def numbers(cases):
    return sorted(int(case.query.split()[0]) for case in cases)


@pytest.mark.parametrize(
    ("schema", "allowed", "value", "right"),
    [
        ({"type": "string"}, ["April 1, 2024"], "april_1 2024.", True),
        ({"type": "string"}, ["it's"], 'IT"S', True),
        ({"type": "string"}, ["Oslo"], "Oslo!", False),
        ({"type": "string"}, ["5"], 5, False),
        ({"type": "integer"}, [5], 5.0, False),
        ({"type": "integer"}, [1], True, False),
        ({"type": "float"}, [5.0], 5, True),
        (FLOATS, [[1.0, 2.0]], [1.0, 2.0], True),
        (FLOATS, [[1.0, 2.0]], [1, 2], False),
        (FLOATS, ["rows['a']"], "rows['a']", True),
        (FLOATS, ["rows['a']"], "ROWS['a']", False),
        (WORDS, [["New York", "Rome"]], ["new-york", "rome"], True),
        (WORDS, [["New York", "Rome"]], ["Rome", "New York"], False),
        (WORDS, [["a"], ""], [], True),
        ({"type": "dict"}, [{"a": ["Red"], "b": [1, ""]}], {"a": "red"}, True),
        ({"type": "dict"}, [{"a": ["Red"], "b": [1]}], {"a": "red"}, False),
        ({"type": "dict"}, [{"a": ["Red"]}], {"a": "red", "c": 1}, False),
        (DICTS, [[{"a": [1]}, {"a": [2]}]], [{"a": 1}, {"a": 2}], True),
        (DICTS, [[{"a": [1]}, {"a": [2]}]], [{"a": 1}], False),
        (DICTS, [[{"a": [1]}], ""], ["a"], False),
    ],
)
def test_values_are_compared_by_the_leaderboards_rules(schema, allowed, value, right):
    assert (label_for(schema, allowed).fault([ToolCall("f", {"x": value})]) is None) is right


def test_a_parameter_may_be_left_out_only_if_truth_and_schema_both_allow_it():
    integer, bare = {"type": "integer"}, [ToolCall("f")]

    assert label_for(integer, [1, ""]).fault(bare) is None
    assert label_for(integer, [1]).fault(bare) == "f: x is left out"
    assert label_for(integer, [1, ""], required=["x"]).fault(bare) == "f: x is left out"
    assert "y is 1" in label_for(integer, [""]).fault([ToolCall("f", {"y": 1})])


def test_parallel_calls_count_once_each_in_any_order():
    label = label_for({"type": "integer"}, [1], [2])
    one, two = ToolCall("f", {"x": 1}), ToolCall("f", {"x": 2})

    assert label.fault([two, one]) is None
    assert label.fault([one, one])
    assert label.fault([one, two, two])


def test_the_truth_is_shown_as_users_write_labels():
    (call,) = label_for({"type": "dict"}, [{"a": [1, 2], "b": [3, ""], "c": [""]}]).calls

    assert call["arguments"] == {
        "x": {"a": {"$any": [1, 2]}, "b": {"$any": [3], "$optional": True}}
    }


def test_no_tool_is_in_two_splits(bfcl_folder):
    rows = [
        {"id": f"irrelevance_{n}", "question": [[{"role": "user", "content": "Hi"}]]}
        | {"function": [{"name": f"tool{n % 20}", "parameters": {"type": "dict"}}]}
        for n in range(60)
    ]
    file = bfcl_folder / "bfcl_eval/data/BFCL_v4_irrelevance.json"
    file.write_text("\n".join(map(json.dumps, rows)))

    splits = [load_bfcl(bfcl_folder, "irrelevance", split=s) for s in ("tune", "report", "reserve")]

    tools = [{case.tools[0].name for case in cases} for cases in splits]
    assert all(tools)
    assert (sum(map(len, tools)), sum(map(len, splits))) == (20, 60)


def test_a_wheel_and_each_kind_of_folder_give_the_same_sample(bfcl_folder, tmp_path):
    archive = shutil.make_archive(tmp_path / "archive", "zip", bfcl_folder)
    wheel = shutil.move(archive, tmp_path / "bfcl_eval-1-py3-none-any.whl")
    package = bfcl_folder / "bfcl_eval"

    samples = {
        tuple(case.id for case in load_bfcl(place, "live_simple", split="all", size=5, seed=3))
        for place in (wheel, tmp_path, bfcl_folder, package, package / "data")
    }

    assert [len(ids) for ids in samples] == [5]


def test_each_category_has_its_own_kind_of_label(bfcl_folder):
    simple, irrelevant, relevant = (
        load_bfcl(bfcl_folder, name, split="all", size=1)[0]
        for name in ("live_simple", "irrelevance", "live_relevance")
    )
    right = ToolCall("tea.brew", {"cups": numbers([simple])[0]})
    other = ToolCall("tea.brew", {"cups": 99})

    assert simple.tools[0].parameters["type"] == "object"
    assert (simple.is_right([right]), simple.is_right([other])) == (True, False)
    assert (irrelevant.is_right([]), irrelevant.is_right([other])) == (True, False)
    assert (relevant.is_right([other]), relevant.is_right([])) == (True, False)


@pytest.mark.parametrize(
    ("place", "category", "cause"),
    [
        ("missing.whl", "parallel", "cannot read BFCL"),
        ("unpacked", "parallel", "has no BFCL_v4_parallel.json"),
        ("unpacked", "multi_turn_base", "use one of simple_python"),
        ("unpacked/bfcl_eval/data/BFCL_v4_irrelevance.json", "irrelevance", "does not hold BFCL"),
    ],
)
def test_wrong_data_says_what_is_wrong(bfcl_folder, place, category, cause):
    with pytest.raises(TercelConfigError, match=cause):
        load_bfcl(bfcl_folder.parent / place, category)
