import json
import os
import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform == "win32", reason="Windows passes arguments as Unicode")
def test_a_request_keeps_its_letters_under_an_ascii_locale(tmp_path):
    moment = {"task": "auto", "said": ["Greet Zoë"], "step": 0}
    line = {"version": 1, "moment": moment, "outcome": {"kind": "answer", "text": "Hello"}}
    (recording := tmp_path / "run.jsonl").write_text(json.dumps(line))
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}

    done = subprocess.run(
        [sys.executable, "-m", "tercel", "run", "Greet Zoë".encode(), "-m", f"replay:{recording}"],
        env=os.environ | ascii_only,
        capture_output=True,
    )

    assert (done.returncode, done.stdout.strip()) == (0, b"Hello")
