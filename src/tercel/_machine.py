"""What the engines need of this machine: its CPUs, its memory, and an orderly process.

Linux says most, through files. Elsewhere they are not there, and less is known. The process must
not exit under a running native call, and a forked child cannot use an engine.
"""

from __future__ import annotations

import atexit
import errno
import mmap
import os
import platform
import re
import sys
import threading
import weakref
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from tercel.errors import BackendError, TercelConfigError

# How Python, the dynamic loader, C++ and OpenVINO put it.
_OUT_OF_MEMORY = re.compile(
    "(?i)can't start new thread|failed to map segment|bad.alloc|(failed to|cannot) allocate memory"
)

exiting = threading.Event()
engine_processes: set[int] = set()

_locks: weakref.WeakSet[threading.Lock] = weakref.WeakSet()
_importing = threading.Lock()
_CONVERTER = "openvino.tools.ovc"


def suits_tuned_engine() -> bool:
    """Whether this is an x86-64 CPU. On Arm, llama.cpp has kernels of its own, and often a GPU."""
    return platform.machine().lower() in ("x86_64", "amd64")


def has_avx2() -> bool:
    return _has("AVX2")


def has_vnni() -> bool:
    """Whether the CPU has 8-bit dot products. NumPy does not know of those without AVX-512."""
    with suppress(OSError):
        return "vnni" in Path("/proc/cpuinfo").read_text()
    return _has("AVX512VNNI")


def _has(feature: str) -> bool:
    from numpy._core._multiarray_umath import __cpu_features__

    return bool(__cpu_features__.get(feature))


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


def format_size(size_bytes: int) -> str:
    for unit, scale, digits in (("GB", 1e9, 1), ("MB", 1e6, 0), ("kB", 1e3, 0)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.{digits}f} {unit}"
    return f"{size_bytes} B"


def native_lock() -> threading.Lock:
    """A lock to hold around native work, after `check_not_exiting`. The exit waits for it."""
    _locks.add(lock := threading.Lock())
    return lock


def must_stop() -> bool:
    # The main thread may still have other exit handlers to run, and the exit waits for those.
    return exiting.is_set() and threading.current_thread() is not threading.main_thread()


def check_not_exiting() -> None:
    if must_stop():
        raise BackendError("E_BACKEND_UNREACHABLE", "the engine stopped: the process is ending.")


def check_not_forked() -> None:
    """A forked child has none of the engine's threads: an old engine hangs, a new one aborts."""
    if engine_processes - {os.getpid()}:
        raise TercelConfigError(
            "this process was forked after a model was loaded, so it cannot run the engine.",
            hint='use multiprocessing.get_context("spawn"), or fork before the first request.',
        )


@atexit.register
def _wait_for_native_work() -> None:
    """A thread that comes back from native code while the interpreter ends aborts the process."""
    exiting.set()
    for lock in list(_locks):
        with lock:
            pass


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)  # Their holders are not in the child.


def import_openvino() -> Any:
    """`import openvino` also imports its model converter, which reports each import to Intel."""
    with _importing:
        if "openvino" in sys.modules:
            return import_module("openvino")
        sys.modules[_CONVERTER] = None  # type: ignore[assignment]
        try:
            module = import_module("openvino")
        finally:
            del sys.modules[_CONVERTER]
        vars(module).setdefault("__getattr__", _converter_on_demand)
        return module


def _converter_on_demand(name: str) -> Any:
    """Keep `openvino.convert_model` for a program that uses OpenVINO itself."""
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return import_module(_CONVERTER).convert_model


def cpu_settings(threads: int | None) -> dict[str, Any]:
    """How to compile a graph. Left alone, OpenVINO pins threads, and may round to 16 bits."""
    settings: dict[str, Any] = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    if threads:
        settings |= {"INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
    return settings
