"""Whether `tercel serve` stays the same size under a steady, mixed load on a scripted model."""

from __future__ import annotations

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
import numpy as np
import psutil

from benchmarks.daemon import add
from benchmarks.harness import ROOT, positive, print_table, run
from tercel import Agent, BackendError, TercelError
from tercel.testing import ScriptedBackend

_KEY = "benchmark"
_SAMPLES = 120
_ROWS = 6
_WARM_UP_SHARE = 0.3
_CLIENTS = 3
_KEPT_SESSIONS = 100
# The allocator takes memory in steps, so a short run needs some slack whatever its slope.
_SLACK_MIB = 1.0
_FLAT_MIB_A_MINUTE = 0.1
_SLACK_HANDLES = 4
_STREAM = {"Accept": "text/event-stream"}
_LOOK = {"name": "look", "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}}}


def _reply(prompt: str) -> str:
    """Each request is `soak:VERB:NUMBER`, so that no two texts are alike for a cache."""
    latest = prompt.rpartition("soak:")[2]
    verb, _, number = latest.split()[0].partition(":")
    if verb == "fail":
        raise BackendError("E_BACKEND_UNREACHABLE", "the script says so.")
    if verb == "dawdle":
        time.sleep(0.2)
    calls = {"add": f"[add(a={number}, b=1)]", "look": f"[look(n={number})]"}
    is_due = verb in calls and "Result of" not in latest
    return calls[verb] if is_due else f"This is the answer to request {number}."


class _WordEncoder:
    name = "words"

    def encode(self, texts: Sequence[str]) -> Any:
        vectors = np.ones((len(texts), 384), np.float32)
        for vector, text in zip(vectors, texts, strict=True):
            vector[[zlib.crc32(word.encode()) % len(vector) for word in text.split()]] = 100
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


_model = ScriptedBackend(_reply)
_model.prompts = deque(maxlen=0)  # It would keep every one.
agent = Agent([add], model=_model, max_steps=2, encoder=_WordEncoder())


class Load:
    """The errands, each of a few requests. Any reply but the expected one ends the run."""

    def __init__(self, client: httpx2.Client) -> None:
        self._client = client
        self._sessions: deque[str] = deque()
        self.errands = (
            self.converse,
            self.stream,
            self.drop_a_stream,
            self.approve,
            self.abandon_an_approval,
            self.run_a_clients_tool,
            self.complete,
            self.repeat,
            self.err,
            self.look_around,
            self.remember,
            self.tidy,
        )

    def converse(self, n: int) -> None:
        session_id = self._chat(f"soak:say:{n}")["session_id"]
        reply = self._send("POST /v1/chat", {"prompt": f"soak:add:{n}", "session_id": session_id})
        _expect(reply.json()["calls"][0]["result"], n + 1)

    def stream(self, n: int) -> None:
        reply = self._send("POST /v1/chat", {"prompt": f"soak:add:{n}"}, _STREAM)
        _expect("event: done" in reply.text, True)
        self._sessions.append(reply.headers["X-Hawk-Session-ID"])

    def drop_a_stream(self, n: int) -> None:
        body = {"prompt": f"soak:dawdle:{n}"}
        with self._client.stream("POST", "/v1/chat", json=body, headers=_STREAM) as reply:
            _expect(reply.status_code, 200)

    def approve(self, n: int) -> None:
        paused = self._chat(f"soak:add:{n}", autonomy="supervised")
        self._send(f"POST /v1/approvals/{paused['approval_id']}", {"approved": True})

    def abandon_an_approval(self, n: int) -> None:
        _expect(self._chat(f"soak:add:{n}", autonomy="supervised")["status"], "approval")

    def run_a_clients_tool(self, n: int) -> None:
        (call,) = self._chat(f"soak:look:{n}", tools=[_LOOK])["tool_calls"]
        self._send("POST /v1/chat", {"tool_results": [{"tool_use_id": call["id"], "content": "a"}]})

    def complete(self, n: int) -> None:
        for verb, streams in (("look", False), ("say", True)):
            said = [{"role": "user", "content": f"soak:{verb}:{n}"}]
            body = {"messages": said, "tools": [{"function": _LOOK}], "stream": streams}
            self._send("POST /v1/chat/completions", body)

    def repeat(self, n: int) -> None:
        request = "POST /v1/chat", {"prompt": f"soak:add:{n}"}, {"Idempotency-Key": str(n)}
        first = self._send(*request).json()
        _expect(self._send(*request).json(), first)
        self._sessions.append(first["session_id"])

    def err(self, n: int) -> None:
        self._send("POST /v1/chat", {"prompt": f"soak:fail:{n}"}, status=503)
        self._send("POST /v1/chat", {"prompt": [n]}, status=400)
        self._send(f"GET /v1/nowhere/{n}", status=404)
        self._send("GET /v1/sessions", headers={"X-API-Key": str(n)}, status=401)

    def look_around(self, _: int) -> None:
        for path in ("sessions?limit=20", "approvals", "stats", "metrics", "ready"):
            self._send(f"GET /v1/{path}")

    def remember(self, n: int) -> None:
        node = self._send("POST /v1/memory/remember", {"content": f"Shelf {n} is full."}).json()
        self._send("POST /v1/memory/recall", {"query": f"shelf {n}"})
        self._send(f"DELETE /v1/memory/forget/{node['id']}", status=204)

    def tidy(self, _: int) -> None:
        """The stored sessions stay as many, so whatever grows is the daemon's own."""
        while len(self._sessions) > _KEPT_SESSIONS:
            self._send(f"DELETE /v1/sessions/{self._sessions.popleft()}", status=204)

    def _chat(self, prompt: str, **fields: object) -> Any:
        reply = self._send("POST /v1/chat", {"prompt": prompt, **fields}).json()
        self._sessions.append(reply["session_id"])
        return reply

    def _send(
        self, route: str, body: object = None, headers: Any = None, status: int = 200
    ) -> httpx2.Response:
        reply = self._client.request(*route.split(), json=body, headers=headers)
        if reply.status_code != status:
            raise TercelError(f"{route} answered {reply.status_code}: {reply.text}")
        return reply


def _expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise TercelError(f"the daemon gave {found!r} in place of {wanted!r}.")


class Sample(NamedTuple):
    minutes: float
    mib: float
    threads: int
    files: int


@contextmanager
def _started() -> Iterator[tuple[psutil.Process, httpx2.Client]]:
    with tempfile.TemporaryDirectory(prefix="tercel-soak-") as folder:
        serve = ["serve", "--agent", "benchmarks.soak:agent", "--port", "0", "--api-key", _KEY]
        command = [sys.executable, "-m", "tercel", *serve, "--db", str(Path(folder, "tercel.db"))]
        own = os.environ | {"HAWK_STATE_DIR": folder}  # The user's own daemon keeps its run file.
        with (log := Path(folder, "log")).open("wb") as errors:
            pipes = {"stdout": subprocess.PIPE, "stderr": errors, "text": True}
            process = subprocess.Popen(command, cwd=ROOT, env=own, **pipes)
        with process:
            try:
                if not (url := process.stdout.readline().partition("/#")[0]):
                    raise TercelError(f"the daemon did not start:\n{log.read_text('utf-8')}")
                options = {"headers": {"X-API-Key": _KEY}, "timeout": 120, "trust_env": False}
                with httpx2.Client(base_url=url, **options) as client:
                    started = psutil.Process(process.pid)
                    # On Windows, a virtual environment's Python only launches the real one.
                    yield [started, *started.children()][-1], client
            finally:
                process.terminate()


def _soak(daemon: psutil.Process, load: Load, seconds: float, rate: int) -> list[Sample]:
    samples, running, started = [], deque[Future[None]](), time.monotonic()
    count_files = daemon.num_handles if sys.platform == "win32" else daemon.num_fds
    with ThreadPoolExecutor(_CLIENTS) as pool:
        for number, errand in zip(range(round(seconds * rate)), itertools.cycle(load.errands)):
            time.sleep(max(started + number / rate - time.monotonic(), 0))
            if number / rate >= len(samples) * seconds / _SAMPLES:
                minutes, mib = (time.monotonic() - started) / 60, daemon.memory_info().rss / 2**20
                samples.append(Sample(minutes, mib, daemon.num_threads(), count_files()))
            running.append(pool.submit(errand, number))
            while running and (running[0].done() or len(running) > _CLIENTS):
                running.popleft().result()
        for one in running:
            one.result()
    return samples


def judge(samples: Sequence[Sample]) -> tuple[float, list[str]]:
    """The slope of memory after the warm-up, in MiB a minute, and the names of what grew."""
    minutes, mib, threads, files = zip(
        *samples[round(len(samples) * _WARM_UP_SHARE) :], strict=True
    )
    slope, span = statistics.linear_regression(minutes, mib).slope, minutes[-1] - minutes[0]
    grown = ["memory"] if slope > _FLAT_MIB_A_MINUTE and slope * span > _SLACK_MIB else []
    for name, counts in (("threads", threads), ("open files", files)):
        if statistics.linear_regression(minutes, counts).slope * span > _SLACK_HANDLES:
            grown.append(name)
    return slope, grown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="how long the load lasts")
    parser.add_argument("--rate", type=positive, default=3, help="errands a second")
    options = parser.parse_args()
    with _started() as (daemon, client):
        load, seconds = Load(client), options.minutes * 60
        if not seconds * options.rate >= len(load.errands):
            parser.error(f"that is too short for all {len(load.errands)} kinds of errand")
        daemon.cpu_percent()
        samples = _soak(daemon, load, seconds, options.rate)
        cpu, metrics = daemon.cpu_percent(), client.get("/v1/metrics?format=json").json()
    requests = sum(
        n for name, n in metrics.items() if name.startswith("hawk_daemon_requests_total")
    )
    shown = [samples[round(row * (len(samples) - 1) / (_ROWS - 1))] for row in range(_ROWS)]
    print_table(
        ["Minute", "Resident MiB", "Threads", "Open files"],
        [[f"{s.minutes:.1f}", f"{s.mib:.1f}", str(s.threads), str(s.files)] for s in shown],
    )
    slope, grown = judge(samples)
    print(f"{requests:.0f} requests, at {cpu:.0f}% of a core.")
    print(f"After the first {_WARM_UP_SHARE:.0%} of the run: {slope:+.3f} MiB a minute.")
    if grown:
        sys.exit(f"Not flat: {', '.join(grown)}.")


if __name__ == "__main__":
    run(main)
