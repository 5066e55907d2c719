"""Interrupt a turn of several calls, resume it, and check that no effect happened twice.

    python benchmarks/kills.py                  1,000 SIGKILLs, at seeded points
    python benchmarks/kills.py --every-fault    each fault at each point

A point is just before or after a record, a call or a pass of the model. Each life of the program is
a fork of this process, which has imported everything. It tells this one of its effects through a
pipe, so they are known even when its disk fails. Asked about a call that may have run, the person
looks at those effects, and approves it only if it has not. Needs a system with `fork`.
"""

import argparse
import gc
import importlib
import itertools
import json
import logging
import os
import random
import re
import resource
import select
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

from starlette.testclient import TestClient

from tercel import Agent, Limits, StorageError, tool
from tercel._effects import wait_for_effects
from tercel.daemon import create_app
from tercel.daemon.turns import _session_turn, from_wire
from tercel.guards import ask
from tercel.storage import Database, Journal, Turns
from tercel.storage._tables import sessions
from tercel.testing import ScriptedBackend
from tercel.wire import hawk as wire
from tercel.workflow import (
    DurableRunner,
    Workflow,
    WorkflowError,
    WorkflowPaused,
    _durable,
    _worker,
)

FAULTS = ("kill", "ctrl-c", "exception", "disk")
EFFECTS = ("pay", "send_receipt", "archive")
REQUEST = "Settle the order"
MAX_LIVES = 12
PATIENCE_SECONDS = 120


class World:
    """What one life of the program has of the outside. `kept` is its own, safe storage."""

    def __init__(self, folder, effects=(), kept=None, fault=None, at=None, pipe=None):
        self.folder, self.effects, self.kept = folder, list(effects), dict(kept or {})
        self._fault, self._at, self._pipe = fault, at, pipe
        self._points = itertools.count()

    def tell(self, kind, value):
        os.write(self._pipe, json.dumps([kind, value]).encode() + b"\n")

    def keep(self, **values):
        self.kept |= values
        self.tell("kept", values)

    def answer(self, pending):
        """The ids that the person approves, of (id, name) pairs."""
        return [key for key, name in pending if name not in self.effects]

    def point(self, name, *, can_raise=True):
        self.tell("point", name)
        if next(self._points) != self._at or (self._fault == "exception" and not can_raise):
            return
        self.tell("fault", name)
        if self._fault == "exception":
            raise RuntimeError("a planned fault")
        if self._fault == "disk":
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
            mend = threading.Timer(0.2, resource.setrlimit, (resource.RLIMIT_FSIZE, limits))
            mend.start()
        else:
            os.kill(os.getpid(), signal.SIGKILL if self._fault == "kill" else signal.SIGINT)
            time.sleep(0.05)  # So that Ctrl-C finds this thread here.

    def around(self, name, function):
        """`function`, with a point on each side."""

        def watched(*arguments, **options):
            self.point(f"before {name}")
            result = function(*arguments, **options)
            self.point(f"after {name}")
            return result

        return watched

    def tool(self, name, *, side_effects=True):
        def act(ref: str) -> str:
            self.point(f"before {name}")
            if side_effects:
                self.effects.append(name)
                self.tell("effect", name)
            self.point(f"after {name}", can_raise=False)  # A tool that raises says that it failed.
            return f"{name} went"

        return tool(act, name=name, side_effects=side_effects)

    def agent(self, **options):
        """It looks, pays (with approval) and sends a receipt; archives; and answers."""
        tools = [self.tool("look", side_effects=False), *map(self.tool, EFFECTS)]
        model = ScriptedBackend(self.around("the model", _reply))
        return Agent(tools, model=model, max_steps=4, call_orbitals=[ask("pay")], **options)


def _reply(prompt):
    """The answer names the calls that the model can read of as made, or as possibly made."""
    if "look_1" not in prompt:
        return '[look(ref="look_1"), pay(ref="pay_1"), send_receipt(ref="send_receipt_1")]'
    if "archive_1" not in prompt:
        return '[archive(ref="archive_1")]'
    told = (name for name in EFFECTS if re.search(f"{name} went|{name}_1.*may have", prompt, re.S))
    return " ".join(["Done:", *told])


def shown(messages):
    """The calls that a history shows as made, or as possibly made."""
    names = {call.id: call.name for message in messages for call in message.calls}
    results = (message for message in messages if message.role == "tool")
    return [names[m.call_id] for m in results if "went" in m.content or "may have" in m.content]


class Driver:
    """One way into the loop.

    Attributes:
        share: of the benchmark's kills. A way that is slow to start has fewer.
    """

    share = 1.0

    def prepare(self, folder):
        """Fill the folder of which each trial gets a copy. It runs in a fork."""

    def play(self, world):
        """Start the turn or go on with it, to its end, and return what its history `shown`s."""
        raise NotImplementedError


class PausedRun(Driver):
    def play(self, world):
        Journal.write = world.around("a record", Journal.write)
        agent = world.agent(journal=world.folder / "journal.db")
        result = None if "paused" in world.kept else agent.run(REQUEST)
        while result is None or result.status == "approval":
            if result:
                pending = [(call["id"], call["name"]) for call in result.paused["pending"]]
                world.keep(paused=result.paused, approved=world.answer(pending))
            result = agent.resume(world.kept["paused"], approved=world.kept["approved"])
        if result.error:
            raise RuntimeError(result.error)
        return shown(result.messages)


class InProcess(Driver):
    """The agent is a nested workflow's step, and a function with side effects follows it."""

    def play(self, world):
        Journal.write = world.around("a record", Journal.write)
        agent = world.agent()
        workflow = Workflow("order", journal=world.folder / "journal.db")
        workflow.step("settle", Workflow().step(agent)).step("invoice", world.tool("invoice"))
        workflow.step("report", lambda parts: parts["settle"], after=["settle", "invoice"])
        try:
            return [*self.run(workflow, world).split(), "invoice"]
        except WorkflowError as error:
            if error.code != "E_STEP_DENIED":  # The person was shown that the invoice may be out.
                raise
            return [*error.results["settle"].split(), error.step]

    def run(self, workflow, world):
        while True:
            try:
                if "state" not in world.kept:
                    return workflow.run(REQUEST)
                return workflow.resume(world.kept["state"], approved=world.kept["approved"])
            except WorkflowPaused as pause:
                world.keep(state=pause.state, approved=self.answer(pause, world))
            except WorkflowError as error:
                world.keep(state=error.state, approved=None)
                raise

    def answer(self, pause, world):
        pending = pause.pending
        return world.answer(
            (q["id"], q["call"]["name"] if q["call"] else q["step"]) for q in pending
        )


class Durable(InProcess):
    share = 0.25

    def prepare(self, folder):
        DurableRunner(Workflow().step(str), database=folder / "runs.db", work=False).close()

    def run(self, workflow, world):
        _worker._RESULT_POLL_SECONDS = _durable._POLL_SECONDS = 0.05
        _worker._RUNS_POLL_SECONDS = _worker._TASKS_POLL_SECONDS = 0.1
        with DurableRunner(workflow, database=world.folder / "runs.db") as runner:
            runner.start(workflow, REQUEST, run_id="order")
            while True:
                try:
                    return runner.result("order")
                except WorkflowPaused as pause:
                    runner.resume("order", approved=self.answer(pause, world), wait=False)
                except WorkflowError as error:
                    if error.code == "E_STEP_DENIED":
                        raise
                    runner.resume("order", wait=False)


class Daemon(Driver):
    """A client that repeats a request under its key, and whose person decides when that fails."""

    share = 0.5

    def database(self, folder):
        return folder / "tercel.db"

    def prepare(self, folder):
        Database(self.database(folder)).close()

    def play(self, world):
        _session_turn.STORE_SECONDS = 0  # Or it would simply outwait the disk's fault.
        Turns.save, Turns.commit = (world.around("a record", f) for f in (Turns.save, Turns.commit))
        app = create_app(world.agent(), database=self.database(world.folder), api_key="key")
        with TestClient(app, headers={"X-API-Key": "key", "X-Tercel-Extensions": "1"}) as client:
            if "session" not in world.kept:
                session = client.post("/v1/sessions").json()["id"]
                first = "/v1/chat", {"prompt": REQUEST, "session_id": session}
                world.keep(session=session, request=first, sent=0)
            with app.state.daemon.database.write() as connection:  # A dead daemon's hold lapses.
                its = sessions.update().where(sessions.c.id == world.kept["session"])
                connection.execute(its.values(held_until=1))
            while not self.send(client, world):
                pass
            said = client.get(f"/v1/sessions/{world.kept['session']}/messages?limit=999").json()
        return shown(from_wire(map(wire.Message.model_validate, said["data"]), Limits()))

    def send(self, client, world):
        """Send the request that is due, and choose the next. True once the turn is answered."""
        (path, body), session, sent = (world.kept[name] for name in ("request", "session", "sent"))
        response = client.post(path, json=body, headers={"Idempotency-Key": f"{session}.{sent}"})
        if response.json().get("status") == "final":
            return True
        if response.status_code >= 500 and world.kept.get("failed") != sent:
            world.keep(failed=sent)
            raise RuntimeError(response.text)
        request = "/v1/chat", {"prompt": "Go on", "session_id": session}
        for approval in client.get("/v1/approvals", params={"session_id": session}).json():
            approved = world.answer((call["id"], call["name"]) for call in approval["calls"])
            request = f"/v1/approvals/{approval['id']}", {"approved": approved}
        world.keep(request=request, sent=sent + 1)
        return False


class DaemonOnPostgres(Daemon):
    url = None

    def database(self, folder):
        return self.url

    def play(self, world):
        write = Database.write

        @contextmanager
        def failing_with_the_disk(*arguments, **options):  # The server's own is out of reach.
            with write(*arguments, **options) as connection:
                yield connection
                if resource.getrlimit(resource.RLIMIT_FSIZE)[0] == 1:
                    raise StorageError("the database's disk is full.")

        Database.write = failing_with_the_disk
        return super().play(world)


DRIVERS = {
    "paused-run": PausedRun(),
    "workflow": InProcess(),
    "durable": Durable(),
    "daemon-sqlite": Daemon(),
    "daemon-postgres": DaemonOnPostgres(),
}


def forked(work):
    """Start `work(pipe)` in a child, and return its id and the other end of the pipe."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        gc.disable()
        try:
            work(writing)
        except BaseException:
            os.write(writing, json.dumps(["raised", traceback.format_exc()]).encode() + b"\n")
        finally:
            wait_for_effects()  # As the exit would, which a fork skips.
            os._exit(0)
    os.close(writing)
    return child, reading


def collected(child, pipe, seconds=PATIENCE_SECONDS):
    """All that the child told before it ended. One that falls silent is ended."""
    data = b""
    while select.select([pipe], [], [], seconds)[0] and (piece := os.read(pipe, 1 << 16)):
        data += piece
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    os.close(pipe)
    return [json.loads(line) for line in data.split(b"\n")[:-1]]


def trial(driver, template, faults):
    """Play one turn, with one of `faults`, each a kind and a point's number, in each life."""
    report = {"effects": [], "faults": [], "points": [], "history": None, "raised": None}
    kept = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(template, Path(scratch, "trial")))
        for fault, at in [*faults, *[(None, None)] * MAX_LIVES][:MAX_LIVES]:

            def live(pipe, fault=fault, at=at, kept=kept):
                world = World(folder, report["effects"], kept, fault, at, pipe)
                world.tell("history", driver.play(world))
                world.tell("modules", [] if faults else list(sys.modules))

            for kind, value in collected(*forked(live)):
                if kind == "kept":
                    kept |= value
                elif kind in ("history", "raised", "modules"):
                    report[kind] = value
                else:
                    report[f"{kind}s"].append(value)
            if report["history"] is not None:
                break
    return report | {"plan": faults}


def problem(report):
    effects, history = Counter(report["effects"]), report["history"]
    if twice := [name for name, count in effects.items() if count > 1]:
        return f"{twice} happened twice"
    if history is None:
        return f"it never ended: {report['raised']}"
    if hidden := effects.keys() - history:
        return f"the history hides {sorted(hidden)}"
    is_spared = any(fault == "exception" for fault, _ in report["plan"])  # A tool may have failed.
    if (missing := {*EFFECTS} - effects.keys()) and not is_spared:
        return f"{sorted(missing)} never happened"
    return None


def trials(driver, template, plans, jobs):
    """The reports of `plans`, some at a time, since a life is mostly spent waiting."""
    plans = iter(plans)
    while batch := list(itertools.islice(plans, jobs)):

        def play(pipe, faults):
            os.write(pipe, json.dumps(trial(driver, template, faults)).encode() + b"\n")

        children = [forked(lambda pipe, faults=faults: play(pipe, faults)) for faults in batch]
        for child in children:
            yield from collected(*child, MAX_LIVES * PATIENCE_SECONDS)


def plans_for(options, points, random_):
    if options.every_fault:
        yield from ([(fault, at)] for at in range(points) for fault in FAULTS)
    elif options.every_point:
        faults = itertools.cycle(random_.sample(FAULTS, len(FAULTS)))
        yield from ([(next(faults), at)] for at in range(points))
    else:
        while True:  # Later lives start further on, so they have fewer points left.
            yield [("kill", random_.randrange(points // life)) for life in (1, 2, 3, 4)]


def warm_up(modules):
    """Do here, once, what each life would otherwise do first."""
    for name in modules:
        with suppress(ImportError):
            importlib.import_module(name)
    Agent(
        [tool(lambda: None, name="other")], model=ScriptedBackend([_reply("")]), max_repairs=0
    ).run(REQUEST)
    gc.freeze()


def measure(name, options, kills):
    driver, started = DRIVERS[name], time.monotonic()
    turns, faults, problems = 0, 0, 0
    with tempfile.TemporaryDirectory() as template:
        collected(*forked(lambda _: driver.prepare(Path(template))))
        clean = trial(driver, template, [])
        warm_up(clean.get("modules", ()))
        plans = plans_for(options, len(clean["points"]), random.Random(f"{options.seed} {name}"))
        plans = itertools.takewhile(lambda _: faults < kills, plans)
        for report in itertools.chain([clean], trials(driver, template, plans, options.jobs)):
            turns, faults = turns + 1, faults + len(report["faults"])
            if found := problem(report):
                problems += 1
                print(f"{name}: {found}, with {report['plan']} at {report['faults']}")
            if report is clean and found:
                break
    print(
        f"{name}: {len(clean['points'])} points, {turns} turns, {faults} faults, "
        f"{problems} wrong, {time.monotonic() - started:.0f} s",
        flush=True,
    )
    return problems


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("ways", nargs="*", metavar="WAY", help=f"of {', '.join(DRIVERS)}")
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--every-fault", action="store_true", help="each fault at each point")
    parser.add_argument("--every-point", action="store_true", help="one fault at each point")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=4)
    parser.add_argument("--postgres", metavar="URL", help="a database to fill, for daemon-postgres")
    options = parser.parse_args(arguments)
    DaemonOnPostgres.url = options.postgres
    if "daemon-postgres" in options.ways and not options.postgres:
        parser.error("daemon-postgres needs --postgres URL")
    logging.disable()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    names = options.ways or [one for one in DRIVERS if options.postgres or one != "daemon-postgres"]
    is_counted = not (options.every_fault or options.every_point)
    whole = sum(DRIVERS[name].share for name in names)
    shares = {name: options.kills * DRIVERS[name].share / whole for name in names}
    return sum(measure(n, options, shares[n] if is_counted else float("inf")) for n in names)


if __name__ == "__main__":
    sys.exit(bool(main()))
