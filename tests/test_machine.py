import errno
import os

import pytest

from tercel._machine import (
    available_memory_bytes,
    can_allocate,
    cpu_allowance,
    is_out_of_memory,
    usable_cpus,
)
from tests.models import tiny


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


@pytest.mark.parametrize(
    ("files", "available"),
    [
        ({}, 2048),
        ({"sys/fs/cgroup/memory.max": b"max\n"}, 2048),
        ({"sys/fs/cgroup/memory.max": b"1000\n"}, 1000),
        ({"sys/fs/cgroup/memory/memory.limit_in_bytes": b"500\n"}, 500),
    ],
)
def test_a_containers_limit_bounds_the_memory(tmp_path, files, available):
    tiny.write(tmp_path, {"proc/meminfo": b"MemFree: 1 kB\nMemAvailable:    2 kB\n", **files})

    assert available_memory_bytes(tmp_path) == available


def test_a_system_with_none_of_the_posix_calls_still_answers(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.delattr(os, "sysconf", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 3)

    assert (len(usable_cpus()), cpu_allowance(tmp_path)) == (3, None)
    assert available_memory_bytes(tmp_path) is None


def test_only_what_the_system_grants_can_be_allocated():
    assert (can_allocate(1 << 20), can_allocate(1 << 60)) == (True, False)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (MemoryError(), True),
        (OSError(errno.ENOMEM, ""), True),
        (RuntimeError("can't start new thread"), True),
        (RuntimeError("Load model failed:std::bad_alloc"), True),
        (ImportError("x.so: failed to map segment from shared object"), True),
        (OSError(errno.ENOSPC, ""), False),
        (RuntimeError("Protobuf parsing failed."), False),
    ],
)
def test_a_lack_of_memory_is_known_in_each_of_its_forms(error, expected):
    assert is_out_of_memory(error) == expected
