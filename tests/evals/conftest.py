import json
import sys
from pathlib import Path

import pytest

from tercel import Usage
from tercel.evals import Outcome, Run
from tercel.tools import load_tools

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
def samples():
    return SAMPLES


@pytest.fixture
def tools(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    return load_tools(SAMPLES / "tools.py")


@pytest.fixture
def make_run():
    """A run from one dict for each outcome, with whatever else its verdict implies."""

    def outcome(number, verdict="right", needs="f", called=None, ms=100.0, **fields):
        if called is None:
            called = {"right": needs, "wrong_call": "g"}.get(verdict, "")
        return Outcome(
            **{"id": f"c{number}", "key": f"k{number}", "query": f"request {number}", **fields},
            tools_key="t",
            expected=tuple({"name": name, "arguments": {}} for name in needs.split()),
            calls=tuple({"name": name, "arguments": {}} for name in called.split()),
            verdict=verdict,
            kind=None if verdict == "error" else "calls" if called else "answer",
            usage=Usage()
            if verdict == "error"
            else Usage(
                model_calls=1,
                prompt_tokens=50,
                cached_tokens=40,
                completion_tokens=8,
                latency_ms=ms,
            ),
        )

    def make(rows, model="m", **settings):
        outcomes = tuple(outcome(number, **row) for number, row in enumerate(rows))
        return Run(model, outcomes, settings=settings, cases=len(outcomes))

    return make


@pytest.fixture
def bfcl_folder(tmp_path):
    """Cases of our own in BFCL's layout: 16 in each of three categories."""
    function = {
        "name": "tea.brew",
        "description": "Brew tea.",
        "parameters": {
            "type": "dict",
            "properties": {"cups": {"type": "integer"}},
            "required": ["cups"],
        },
    }
    data = tmp_path / "unpacked" / "bfcl_eval" / "data"
    (data / "possible_answer").mkdir(parents=True)
    for category in ("live_simple", "irrelevance", "live_relevance"):
        ids = [f"{category}_{number}-7-1" for number in range(16)]
        questions = [
            {
                "id": id,
                "question": [[{"role": "user", "content": f"{n} cups"}]],
                "function": [function],
            }
            for n, id in enumerate(ids)
        ]
        name = f"BFCL_v4_{category}.json"
        (data / name).write_text("\n".join(map(json.dumps, questions)))
        if category == "live_simple":
            truths = [
                {"id": id, "ground_truth": [{"tea.brew": {"cups": [n]}}]}
                for n, id in enumerate(ids)
            ]
            (data / "possible_answer" / name).write_text("\n".join(map(json.dumps, truths)))
    return tmp_path / "unpacked"
