"""What the embedded backend does before it has a model."""

import os

import pytest

from tercel import Agent, TercelConfigError
from tercel.backends import EmbeddedBackend
from tercel.backends._engine import cpu_allowance


@pytest.mark.parametrize(
    "options",
    [{"threads": 0}, {"context": 8}, {"gpu_layers": -1}, {"max_output_tokens": 0}, {"model": None}],
    ids=str,
)
def test_a_wrong_setting_raises_at_once(options):
    with pytest.raises(TercelConfigError, match=next(iter(options))):
        EmbeddedBackend(**options)


def test_a_file_that_is_no_model_is_a_result(tmp_path):
    (path := tmp_path / "notes.gguf").write_text("not a model")

    assert Agent(model=path).run("Hi").error.code == "E_MODEL_LOAD"


@pytest.mark.parametrize(
    ("cpus", "files", "threads"),
    [
        (range(16), {}, None),
        (range(16), {"cpu.max": "max 100000"}, None),
        (range(16), {"cpu.max": "250000 100000"}, 2),
        (range(16), {"cpu.max": "50000 100000"}, 1),
        (range(16), {"cpu.max": "1200000 100000"}, 8),
        (range(16), {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        (range(16), {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ([0, 1, 2, 3], {}, 4),
        ([0, 1, 8, 9], {}, 2),
    ],
)
def test_threads_never_outnumber_the_cores_allowed(tmp_path, monkeypatch, cpus, files, threads):
    """On eight cores of two hardware threads each. `None` leaves it to the engine."""
    files = {f"fs/cgroup/{name}": text for name, text in files.items()}
    for cpu in range(16):
        siblings = f"{cpu % 8},{cpu % 8 + 8}"
        files[f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpus), raising=False)

    assert cpu_allowance(tmp_path) == threads
