"""The four ways in, from threads and from event loops."""

import asyncio
import contextvars
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tercel import Agent, CallFinished, CallStarted, RunFinished, TextDelta, tool
from tercel.backends import Chunk
from tercel.testing import ScriptedBackend

# Only a deadlock waits this long.
PATIENCE_SECONDS = 60
USER = contextvars.ContextVar("user")


def double(n: int) -> int:
    return 2 * n


async def adouble(n: int) -> int:
    await asyncio.sleep(0)
    return 2 * n


def calling(function, arguments=""):
    reply = f"[{function.__name__}({arguments})]"
    return Agent([tool(function, timeout=PATIENCE_SECONDS)], model=ScriptedBackend(lambda _: reply))


async def collect(events):
    return [event async for event in events]


DRIVERS = {
    "run": lambda agent: agent.run("Go"),
    "arun": lambda agent: asyncio.run(agent.arun("Go")),
    "stream": lambda agent: list(agent.stream("Go"))[-1].result,
    "astream": lambda agent: asyncio.run(collect(agent.astream("Go")))[-1].result,
}


@pytest.fixture(params=DRIVERS)
def drive(request):
    return DRIVERS[request.param]


@pytest.mark.parametrize(
    ("replies", "outcome"),
    [
        (["Just words."], ("final", "Just words.", [], None)),
        (["[double(n=1), adouble(n=2)]", "Two, four."], ("final", "Two, four.", [2, 4], None)),
        (["[double()]", "[double(n=1)]", "[adouble(n=3)]"], ("tool", "6", [2, 6], None)),
        (["[double()]", "[double()]"], ("error", "", [], "E_RETRY_EXHAUSTED")),
        (["[double(n=1)]"], ("error", "", [2], "E_BACKEND_PROTOCOL")),
    ],
)
def test_every_driver_gives_the_same_result(drive, replies, outcome):
    result = drive(Agent([double, adouble], model=ScriptedBackend(replies), max_steps=2))

    results = [call.result for call in result.calls]
    assert (result.status, result.text, results, result.error and result.error.code) == outcome
    assert result.replies == replies


@pytest.mark.parametrize("asynchronous", [False, True])
def test_events_come_in_order_and_the_deltas_make_up_the_answer(asynchronous):
    model = ScriptedBackend(["[double(n=1), double(n=2)]", "Two and four."])
    agent = Agent([double], model=model, max_steps=2)

    events = asyncio.run(collect(agent.astream("Go"))) if asynchronous else list(agent.stream("Go"))

    kinds = [CallStarted, CallFinished] * 2 + [TextDelta] * 3 + [RunFinished]
    assert [type(event) for event in events] == kinds
    assert events[0].call.id == events[1].call.id
    assert "".join(event.text for event in events[4:7]) == events[-1].result.text


def test_tools_see_the_callers_context_variables(drive):
    def who():
        return USER.get()

    async def awho():
        return USER.get()

    context = contextvars.copy_context()
    context.run(USER.set, "ada")

    assert [context.run(drive, calling(f)).text for f in (who, awho)] == ["ada", "ada"]


def test_a_bug_in_a_backend_is_raised_not_hidden(drive):
    with pytest.raises(ZeroDivisionError):
        drive(Agent(model=ScriptedBackend(lambda _: 1 / 0)))


def test_one_agent_serves_many_threads_at_once():
    together = threading.Barrier(8, timeout=PATIENCE_SECONDS)

    def reply(prompt):
        together.wait()
        return f"[adouble(n={prompt.rpartition('#')[2].split()[0]})]"

    agent = Agent([adouble], model=ScriptedBackend(reply))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda n: agent.run(f"#{n} please"), range(8)))

    assert [[call.result for call in r.calls] for r in results] == [[2 * n] for n in range(8)]


def test_async_runs_overlap_beyond_the_size_of_any_pool():
    together = threading.Barrier(40, timeout=PATIENCE_SECONDS)

    def meet():
        return together.wait()

    async def main():
        agent = calling(meet)
        return await asyncio.gather(*(agent.arun("Go") for _ in range(40)))

    assert {result.calls[0].result for result in asyncio.run(main())} == set(range(40))


class TestEventLoops:
    def test_the_sync_api_runs_an_async_tool_inside_a_running_loop(self):
        async def cell():
            return calling(adouble, "n=2").run("Go")

        assert asyncio.run(cell()).text == "4"

    def test_under_arun_an_async_tool_runs_on_the_callers_loop(self):
        async def where():
            return id(asyncio.get_running_loop())

        async def main():
            return (await calling(where).arun("Go")).calls[0].result, await where()

        inside, outside = asyncio.run(main())
        assert inside == outside

    def test_under_run_an_async_tool_keeps_its_loop_from_run_to_run(self):
        async def where():
            return asyncio.get_running_loop()

        first, second = (calling(where).run("Go").calls[0].result for _ in range(2))

        assert first is second

    @pytest.mark.parametrize("harm", [lambda: asyncio.get_running_loop().stop(), sys.exit])
    def test_a_tool_that_stops_the_loop_does_not_strand_later_ones(self, harm):
        async def careless():
            asyncio.get_running_loop().call_soon(harm)

        calling(careless).run("Go")

        assert calling(adouble, "n=2").run("Go").text == "4"

    @pytest.mark.parametrize("inner_kind", range(3))
    @pytest.mark.parametrize("outer_kind", range(3))
    def test_agents_nest_inside_tools_of_every_kind(self, drive, outer_kind, inner_kind):
        def wrap(agent, kind):
            def blocking():
                return agent.run("Go").text

            async def blocking_its_loop():
                return agent.run("Go").text

            async def awaiting():
                return (await agent.arun("Go")).text

            return calling([blocking, blocking_its_loop, awaiting][kind])

        assert drive(wrap(wrap(calling(adouble, "n=2"), inner_kind), outer_kind)).text == "4"


class Endless(ScriptedBackend):
    def __init__(self):
        super().__init__([])
        self.started, self.stopped = threading.Event(), threading.Event()

    def generate(self, request):
        self.started.set()
        try:
            while not self.stopped.wait(0.001):
                yield Chunk("word ")
        finally:
            self.stopped.set()


async def cancel_when(event, work):
    task = asyncio.ensure_future(work)
    assert await asyncio.to_thread(event.wait, PATIENCE_SECONDS)
    task.cancel()
    await asyncio.wait([task], timeout=PATIENCE_SECONDS)
    return task.cancelled()


class TestLeaving:
    @pytest.mark.parametrize("asynchronous", [False, True])
    @pytest.mark.parametrize(("events", "expected"), [(0, []), (1, []), (2, [1]), (3, [1])])
    def test_leaving_a_stream_keeps_the_remaining_calls_from_running(
        self, asynchronous, events, expected
    ):
        ran = []

        def note(n: int):
            ran.append(n)

        async def leave(stream):
            for _ in range(events):
                await anext(stream)
            await stream.aclose()

        agent = calling(note, "n=1), note(n=2")
        if asynchronous:
            asyncio.run(leave(agent.astream("Go")))
        else:
            stream = agent.stream("Go")
            for _ in range(events):
                next(stream)
            stream.close()

        assert ran == expected

    def test_closing_a_stream_stops_the_model(self):
        stream = Agent(model=(model := Endless())).stream("Go")
        next(stream)

        stream.close()

        assert model.stopped.is_set()

    def test_breaking_out_of_an_async_stream_stops_the_model(self):
        async def main():
            async for _ in Agent(model=model).astream("Go"):
                break
            return await asyncio.to_thread(model.stopped.wait, PATIENCE_SECONDS)

        model = Endless()
        assert asyncio.run(main())

    def test_cancelling_stops_the_model(self):
        model = Endless()

        assert asyncio.run(cancel_when(model.started, Agent(model=model).arun("Go")))
        assert model.stopped.wait(PATIENCE_SECONDS)

    def test_cancelling_cancels_an_async_tool_and_skips_the_next(self):
        started, seen = threading.Event(), []

        async def main():
            ended = asyncio.Event()

            async def sleep():
                seen.append("started")
                started.set()
                try:
                    await asyncio.Event().wait()
                finally:
                    ended.set()

            cancelled = await cancel_when(started, calling(sleep, "), sleep(").arun("Go"))
            await asyncio.wait_for(ended.wait(), PATIENCE_SECONDS)
            return cancelled

        assert asyncio.run(main())
        assert seen == ["started"]

    def test_cancelling_does_not_wait_for_a_hung_sync_tool(self, gate):
        started = threading.Event()

        def hang():
            started.set()
            gate.wait()

        assert asyncio.run(cancel_when(started, calling(hang).arun("Go")))

    def test_a_reply_that_arrives_after_cancellation_runs_nothing(self, gate):
        started, threads, ran = threading.Event(), [], []

        def late(_prompt):
            threads.append(threading.current_thread())
            started.set()
            gate.wait()
            return "[note()]"

        agent = Agent([tool(lambda: ran.append(1), name="note")], model=ScriptedBackend(late))
        assert asyncio.run(cancel_when(started, agent.arun("Go")))
        gate.set()
        threads[0].join(PATIENCE_SECONDS)

        assert not threads[0].is_alive()
        assert ran == []
