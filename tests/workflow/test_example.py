import re
import runpy
from pathlib import Path

import pytest

from tercel.testing import ScriptedBackend
from tercel.workflow import WorkflowError

EXAMPLE = Path(__file__).parents[2] / "examples" / "workflow.py"


def reply(prompt):
    euros, purpose = re.search(r"of (\d+) euros for (?:a )?(\w+)", prompt).groups()
    return f'[record_expense(euros={euros}, purpose="{purpose}")]'


def test_the_example_files_its_notes_only_once_they_are_approved(monkeypatch, tmp_path):
    example, answers = runpy.run_path(str(EXAMPLE)), iter(["", "y"])
    monkeypatch.setattr("builtins.input", lambda _: next(answers))
    workflow = example["define"](ScriptedBackend(reply))

    with pytest.raises(WorkflowError, match='"manager" was not approved'):
        example["run_in_process"](workflow)
    filed = example["run_durably"](workflow, str(tmp_path / "runs.db"))

    assert filed == "Filed 237 euros for taxi, hotel, lunch."
