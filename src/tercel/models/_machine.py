"""What this machine has to run a model on: its CPUs and its memory.

Linux says most, through files. Elsewhere they are not there, and less is known.
"""

from __future__ import annotations

import errno
import mmap
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

from tercel.errors import ModelLoadError
from tercel.models._progress import announce, format_size
from tercel.models._specs import SMALLER

# Beside the weights: the interpreter, the encoder and the KV cache.
_WORKING_BYTES = 700_000_000

# How Python, the dynamic loader, C++ and OpenVINO put it.
_OUT_OF_MEMORY = re.compile(
    "can't start new thread|failed to map segment|bad.alloc|(failed to|cannot) allocate memory",
    re.IGNORECASE,
)


def suits_tuned_engine() -> bool:
    """Whether this is an x86-64 CPU. On Arm, llama.cpp has kernels of its own, and often a GPU."""
    return platform.machine().lower() in ("x86_64", "amd64")


def has_avx2() -> bool:
    from numpy._core._multiarray_umath import __cpu_features__

    return bool(__cpu_features__.get("AVX2"))


def usable_cpus() -> set[int]:
    """The numbers of the CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def cpu_allowance(system: Path = Path("/sys")) -> int | None:
    """The physical cores that a container or an affinity mask leaves us, if that is not all.

    The engine counts the machine's own, and crawls when it has more threads than cores to run on.
    """
    total, cpus = os.cpu_count() or 1, usable_cpus()
    allowed = min(len(cpus), _cpu_quota(system / "fs/cgroup") or total)
    if allowed >= total:
        return None
    with suppress(OSError):
        files = (f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list" for cpu in cpus)
        allowed = min(allowed, len({(system / file).read_text() for file in files}))
    return allowed


def _cpu_quota(cgroup: Path) -> int | None:
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / f).read_text() for f in files).split())
            if quota > 0:
                return max(1, quota // period)
    return None


def total_memory_bytes(root: Path = Path("/")) -> int | None:
    """The machine's memory, or the container's share of it, as far as the system says."""
    bounds = []
    with suppress(AttributeError, ValueError, OSError):
        bounds.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            bounds.append(int((root / "sys/fs/cgroup" / file).read_text()))
    return min(bounds, default=None)


def available_memory_bytes(root: Path = Path("/")) -> int | None:
    """The most that can be filled now, without swapping or being killed."""
    bounds = [total_memory_bytes(root)]
    with suppress(OSError):
        if free := re.search(r"MemAvailable: *(\d+) kB", (root / "proc/meminfo").read_text()):
            bounds.append(int(free[1]) << 10)
    return min(filter(None, bounds), default=None)


def require_memory(model: str, weights_bytes: int) -> None:
    """Before a download: refuse a model that can never fit, and warn of one that does not now."""
    needed = weights_bytes + _WORKING_BYTES
    need = f"{model} needs about {format_size(needed)} of memory"
    if (total := total_memory_bytes() or needed) < needed:
        raise ModelLoadError(
            f"{need}, and this machine has {format_size(total)}.",
            hint=f"use a smaller model or a server. {SMALLER}",
        )
    if (free := available_memory_bytes() or needed) < needed:
        announce(f"{need}, and only {format_size(free)} is free. {SMALLER}")


def can_allocate(size_bytes: int) -> bool:
    """Whether the system grants this much more. No page is touched, so asking costs nothing."""
    try:
        mmap.mmap(-1, size_bytes, access=mmap.ACCESS_COPY).close()
    except (OSError, MemoryError, OverflowError):
        return False
    return True


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))
