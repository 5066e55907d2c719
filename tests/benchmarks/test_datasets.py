"""These name no held-back request when they fail: they compare counts."""

import json
from collections import Counter

import pytest

from benchmarks import datasets


@pytest.fixture
def bfcl(tmp_path):
    """Each even number has a tool of its own, and a twin of it in another category."""
    (tmp_path / "possible_answer").mkdir()
    for category in (*datasets.CALL_CATEGORIES, "irrelevance"):
        questions, truths = [], []
        for number in range(0, 80, 2):
            name = f"get_thing_{number}" if category == "simple_python" else f"thing{number}.find"
            function = {"name": name, "parameters": {"type": "dict", "properties": {}}}
            question = [[{"role": "user", "content": f"Thing {number}"}]]
            questions.append(
                {"id": f"{category}_{number}", "question": question, "function": [function]}
            )
            truths.append({"id": f"{category}_{number}", "ground_truth": [{name: {}}]})
        for folder, rows in ((tmp_path, questions), (tmp_path / "possible_answer", truths)):
            (folder / f"BFCL_v4_{category}.json").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path


def test_the_everyday_halves_have_one_mix_and_a_third_need_no_call():
    tune, report = (
        Counter((case.tags, case.needs_call) for case in datasets.everyday(half))
        for half in ("tune", "report")
    )

    assert tune == report
    assert 2 * tune.total() >= 100
    assert 3 * sum(count for (_, needed), count in tune.items() if not needed) == tune.total()


def test_no_request_is_in_two_files():
    cases = [*datasets.everyday("tune"), *datasets.everyday("report"), *datasets.speed_cases()]

    repeats = len(cases) - len({case.query.casefold() for case in cases})

    assert repeats == 0


def test_the_speed_set_has_enough_tools_and_requests_that_need_one():
    cases = datasets.speed_cases()
    requests, calls, tools = len(cases), sum(c.needs_call for c in cases), len(cases[0].tools)

    assert requests == calls >= 20
    assert tools >= 8


def test_few_and_many_tools_are_offered_with_the_same_requests_and_no_twins(bfcl):
    few, many = (datasets.among_many(bfcl, "tune", 6, 0, tools=n, catalogue=60) for n in (5, 60))

    assert [case.id for case in few] == [case.id for case in many]
    for small, large in zip(few, many, strict=True):
        needed = small.label.calls[0]["name"]
        some, every = ({tool.name for tool in case.tools} for case in (small, large))
        assert (len(some), len(every)) == (5, 60)
        assert needed in some
        assert some <= every
        assert f"thing{needed.rpartition('_')[2]}.find" not in every


def test_requests_with_new_tools_share_none(bfcl):
    names = [
        tool.name for case in datasets.new_tool_cases(bfcl, "tune", 15, 0) for tool in case.tools
    ]

    assert len(set(names)) == len(names) == 15
