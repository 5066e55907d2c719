"""What tercel costs a fresh process: the time to import it, and its peak memory."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys

from benchmarks import harness
from tercel import TercelError

_IMPORT = "import time; t = time.perf_counter(); import tercel; print(time.perf_counter() - t)"
_FIRST_RUN = """
import resource, sys
from benchmarks.datasets import everyday
from tercel import Agent

case = next(case for case in everyday("tune") if "plain" in case.tags)
result = Agent(tools=case.tools, model=sys.argv[1]).run(case.query)
if not result.usage.model_calls:
    sys.exit(f"the model never ran. {result.error or ''}")
whose = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
peak = sum(resource.getrusage(who).ru_maxrss for who in whose)
print(peak if sys.platform == "darwin" else peak * 1024)
"""


def import_seconds(repeats: int = 7) -> float:
    """The median over fresh processes."""
    return statistics.median(float(_python(_IMPORT)) for _ in range(repeats))


def peak_memory_bytes(model: str) -> int:
    """The peak resident size of a process that starts with an empty cache and runs one request."""
    with harness.empty_cache() as empty:
        return int(_python(_FIRST_RUN, model, TERCEL_CACHE=empty))


def _python(code: str, *arguments: str, **environment: str) -> str:
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments],
        cwd=harness.ROOT,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    if done.returncode:
        raise TercelError(f"the measured process failed with status {done.returncode}.")
    return done.stdout
