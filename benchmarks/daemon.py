"""What the daemon costs, on loopback with a scripted model, beside a bare FastAPI echo."""

from __future__ import annotations

import argparse
import asyncio
import json
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import h11
from fastapi import FastAPI

from benchmarks.harness import note, positive, print_table, run
from tercel import Agent, TercelError
from tercel.daemon import _server, create_app
from tercel.storage import Database, _tables
from tercel.testing import ScriptedBackend

_KEY = "benchmark"
_PROMPT = "What is 19 plus 23?"
_PLAIN = "Say that again."
_KINDS = {"an answer": _PLAIN, "a call, then an answer": _PROMPT}
_HOLD = "Hold the line."
_ANSWER = "The sum of those two numbers is 42."
_WARM_UP = 30
_READS = 15
_EARLY = 50
_AROUND = 32  # Turns on each side: enough for the window to fill and be halved.
_BATCH = 2000


def add(a: int, b: int) -> int:
    """Add two whole numbers."""
    return a + b


def _agent(streams: int) -> Agent:
    """A held chat waits until all streams are open."""
    all_open = threading.Barrier(streams)

    def model(prompt: str) -> str:
        if _HOLD in prompt:
            all_open.wait(120)
        turn = prompt[max(prompt.rfind(_PROMPT), prompt.rfind(_PLAIN)) :]
        must_call = _PROMPT in turn and "Result of add" not in turn
        return "[add(a=19, b=23)]" if must_call else _ANSWER

    return Agent([add], model=ScriptedBackend(model), max_steps=2)


def _echo_app() -> FastAPI:
    app = FastAPI()
    app.state.api_key = None

    @app.post("/v1/chat")
    async def echo(body: dict[str, Any]) -> dict[str, Any]:
        return body | {"response": _ANSWER, "session_id": ""}

    return app


def _serve(pipe: Connection, database: str | None, streams: int) -> None:
    def tell_cpu_seconds() -> None:
        while pipe.recv():
            pipe.send(time.process_time())

    app = _echo_app()
    if database:
        app = create_app(_agent(streams), database=database, api_key=_KEY, concurrency=streams)
    threading.Thread(target=tell_cpu_seconds, daemon=True).start()
    _server.run(app, _server.listen("127.0.0.1", 0), 1, pipe.send)


@dataclass(frozen=True)
class Server:
    port: int
    pipe: Connection

    def cpu_seconds(self) -> float:
        self.pipe.send(True)
        return float(self.pipe.recv())


@contextmanager
def _started(database: str | None, streams: int = 4) -> Iterator[Server]:
    """The daemon in a process of its own; with no database, the echo."""
    ours, theirs = multiprocessing.Pipe()
    spawning = multiprocessing.get_context("spawn")
    process = spawning.Process(target=_serve, args=(theirs, database, streams))
    process.start()
    theirs.close()
    try:
        yield Server(int(ours.recv().rpartition(":")[2]), ours)
    finally:
        process.terminate()
        process.join()


class Client:
    """One connection. A full HTTP client would cost more than the server that it measures."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer, self._http = reader, writer, h11.Connection(h11.CLIENT)

    async def request(self, path: str, body: object = None, accept: str = "*/*") -> bytes:
        data = b"" if body is None else json.dumps(body).encode()
        headers = {"Host": "127.0.0.1", "X-API-Key": _KEY, "Accept": accept}
        headers |= {"Content-Type": "application/json", "Content-Length": str(len(data))}
        head = h11.Request(
            method="POST" if data else "GET", target=path, headers=[*headers.items()]
        )
        events = head, h11.Data(data), h11.EndOfMessage()
        self._writer.write(b"".join(self._http.send(event) or b"" for event in events))
        reply = b""
        while not isinstance(event := self._http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                self._http.receive_data(await self._reader.read(1 << 16))
            elif isinstance(event, h11.Data):
                reply += event.data
            elif not isinstance(event, h11.Response) or event.status_code != 200:
                raise TercelError(f"{path} answered {event}.")
        self._http.start_next_cycle()
        return reply

    async def chat(self, prompt: str, session_id: str | None = None) -> str:
        """Return the session's id."""
        body = {"prompt": prompt, "session_id": session_id}
        reply = json.loads(await self.request("/v1/chat", body))
        if (reply["response"], len(reply.get("calls", ()))) != (_ANSWER, prompt == _PROMPT):
            raise TercelError("a chat gave the wrong answer.")
        return str(reply["session_id"])


@asynccontextmanager
async def _connected(server: Server) -> AsyncIterator[Client]:
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    try:
        yield Client(reader, writer)
    finally:
        writer.close()


async def _chats(
    server: Server, prompt: str, count: int, clients: int
) -> tuple[float, float, float]:
    """The median milliseconds alone; under load, chats a second and CPU milliseconds for each."""
    times = []
    async with _connected(server) as client:
        for _ in range(_WARM_UP + count):
            started = time.perf_counter()
            await client.chat(prompt)
            times.append(time.perf_counter() - started)
    left = iter(range(count))

    async def work() -> None:
        async with _connected(server) as client:
            for _ in left:
                await client.chat(prompt)

    cpu, started = server.cpu_seconds(), time.perf_counter()
    await asyncio.gather(*(work() for _ in range(clients)))
    rate, cpu = count / (time.perf_counter() - started), server.cpu_seconds() - cpu
    return statistics.median(times[_WARM_UP:]) * 1000, rate, cpu / count * 1000


async def _turn_costs(server: Server, prompt: str, late: int) -> list[tuple[float, float]]:
    """Median milliseconds and mean CPU milliseconds, around the turns `_EARLY` and `late`.

    The two sessions take turns, so that the machine's other work falls on both alike.
    """
    async with _connected(server) as client:
        sessions = []
        for middle in (_EARLY, late):
            sessions.append(name := await client.chat(prompt))
            for _ in range(middle - _AROUND - 1):
                await client.chat(prompt, name)
        costs: dict[str, list[tuple[float, float]]] = {name: [] for name in sessions}
        for name in sessions * 2 * _AROUND:
            cpu, started = server.cpu_seconds(), time.perf_counter()
            await client.chat(prompt, name)
            costs[name].append((time.perf_counter() - started, server.cpu_seconds() - cpu))
    columns = (zip(*each, strict=True) for each in costs.values())
    return [(statistics.median(wall) * 1000, statistics.mean(cpu) * 1000) for wall, cpu in columns]


def _measure_growth(late: int, database: str) -> None:
    note("long sessions")
    rows = []
    with _started(database) as server:
        for kind, prompt in _KINDS.items():
            early, later = asyncio.run(_turn_costs(server, prompt, late))
            for name, first, second in zip(("median ms", "CPU ms"), early, later, strict=True):
                figures = f"{first:.1f}", f"{second:.1f}", f"{second / first:.2f}"
                rows.append([f"{kind}, {name}", *figures])
    print_table(["A turn with", f"Turn {_EARLY}", f"Turn {late}", "Ratio"], rows)


async def _failed_streams(server: Server, count: int) -> int:
    async def stream() -> bool:
        async with _connected(server) as client:
            body = await client.request("/v1/chat", {"prompt": _HOLD}, "text/event-stream")
            return b"event: done\n" in body

    ends = await asyncio.gather(*(stream() for _ in range(count)), return_exceptions=True)
    return sum(end is not True for end in ends)


async def _read(server: Server, path: str) -> tuple[float, float, Any]:
    """The median milliseconds, the CPU milliseconds for each request, and the reply."""
    times = []
    async with _connected(server) as client:
        reply = json.loads(await client.request(path))
        cpu = server.cpu_seconds()
        for _ in range(_READS):
            started = time.perf_counter()
            await client.request(path)
            times.append(time.perf_counter() - started)
    return statistics.median(times) * 1000, (server.cpu_seconds() - cpu) / _READS * 1000, reply


def _bare_run_ms(prompt: str, count: int) -> float:
    agent = _agent(1)
    runs = [agent.run(prompt).usage.latency_ms for _ in range(_WARM_UP + count)]
    return statistics.median(runs[_WARM_UP:])


def _fill(url: str, messages: int) -> None:
    """Add sessions of one prompt and one answer: the most sessions that the messages can make."""
    now, about = time.time(), {"name": _PROMPT, "model": "scripted"}
    said = [{"role": "user", "content": _PROMPT}, {"role": "assistant", "content": _ANSWER}]
    session = {"about": about, "created_at": now, "turns": 1, "message_count": 2}
    with Database(url) as database, database.write() as connection:
        for start in range(0, messages // 2, _BATCH):
            numbers = range(start, min(start + _BATCH, messages // 2))
            rows = [
                session | {"id": os.urandom(16).hex(), "updated_at": now - n / 1e3} for n in numbers
            ]
            connection.execute(_tables.sessions.insert(), rows)
            connection.execute(
                _tables.messages.insert(),
                [
                    {"session_id": row["id"], "position": position, "data": data}
                    for row in rows
                    for position, data in enumerate(said)
                ],
            )


def _measure(options: argparse.Namespace, database: str) -> None:
    count, clients = options.chats, options.clients
    note("the echo")
    with _started(None) as server:
        median, echo_rate, cpu = asyncio.run(_chats(server, _PLAIN, count, clients))
    rows = [["FastAPI echo", f"{median:.2f}", "", "", f"{echo_rate:.0f}", "1", f"{cpu:.2f}"]]
    note("chats and reads")
    with _started(database) as server:
        before = asyncio.run(_read(server, "/v1/stats"))[2]["total_messages"]
        for kind, prompt in _KINDS.items():
            alone = _bare_run_ms(prompt, count)
            median, rate, cpu = asyncio.run(_chats(server, prompt, count, clients))
            times = (f"{ms:.2f}" for ms in (median, alone, median - alone))
            load = f"{rate:.0f}", f"{rate / echo_rate:.2f}", f"{cpu:.2f}"
            rows.append([f"tercel: {kind}", *times, *load])
        stored = asyncio.run(_read(server, "/v1/stats"))[2]["total_messages"] - before
        if stored != (expected := (2 + 4) * (_WARM_UP + 2 * count)):
            raise TercelError(f"{stored} messages were stored, of {expected}.")
        _fill(database, options.messages - stored)
        paths = ("/v1/sessions", "/v1/sessions?limit=50", "/v1/stats")
        reads = {path: asyncio.run(_read(server, path)) for path in paths}
    note("streams")
    with _started(database, options.streams) as server:
        failed = asyncio.run(_failed_streams(server, options.streams))

    alone_columns = ["Median ms, one client", "Of that, the agent", "Added"]
    load_columns = [f"A second, {clients} clients", "Ratio to the echo", "CPU ms each"]
    print_table(["Chat", *alone_columns, *load_columns], rows)
    print(f"Of {options.streams} streams open at once, {failed} failed.\n")
    totals = reads["/v1/stats"][2]
    size = f"{totals['total_messages']} messages in {totals['total_sessions']} sessions"
    print_table(
        [f"With {size}", "Median ms", "CPU ms"],
        [[f"GET {path}", f"{ms:.1f}", f"{cpu:.1f}"] for path, (ms, cpu, _) in reads.items()],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=positive, default=2000, help="chats in each measurement")
    parser.add_argument("--clients", type=positive, default=8, help="clients that chat at once")
    parser.add_argument("--streams", type=positive, default=200, help="streams open at once")
    parser.add_argument("--messages", type=positive, default=100_000, help="stored, for the reads")
    parser.add_argument(
        "--db", help="an empty database to fill; by default a temporary SQLite file"
    )
    parser.add_argument("--turns", type=positive, default=500, help="in the long session")
    parser.add_argument("--only-sessions", action="store_true", help="measure only long sessions")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tercel-benchmark-") as folder:
        os.environ["HAWK_STATE_DIR"] = folder  # The user's own daemon keeps its run file.
        database = options.db or str(Path(folder, "tercel.db"))
        if not options.only_sessions:
            _measure(options, database)
        _measure_growth(options.turns, database)


if __name__ == "__main__":
    run(main)
