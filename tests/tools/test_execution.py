import asyncio
import contextvars
import functools
import itertools
import json
import sqlite3
import threading
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from pathlib import PurePosixPath

import numpy as np
import pytest
from pydantic import BaseModel, SecretStr

from tercel import _runtime
from tercel.errors import ErrorInfo
from tercel.messages import CallResult, ToolCall
from tercel.tools import Injected, Tool, as_tool, execute, jsonable, render_result, tool

PATIENCE_SECONDS = 30


def double(n: int):
    return 2 * n


async def double_later(n: int):
    await asyncio.sleep(0)
    return 2 * n


@functools.wraps(double_later)
def hidden_coroutine(**arguments):
    return double_later(**arguments)


@pytest.mark.parametrize("function", [double, double_later, hidden_coroutine])
def test_the_result_carries_the_calls_id_and_the_coerced_arguments(function):
    result = execute(as_tool(function), ToolCall("f", {"n": "2"}, "id-1"))

    assert (result.id, result.arguments, result.result, result.error) == ("id-1", {"n": 2}, 4, None)


def test_invalid_arguments_never_reach_the_function(run):
    calls = []

    def purge(force: bool):
        calls.append(force)

    assert run(purge, {"force": "perhaps"}).error.code == "E_TYPE_COERCION"
    assert calls == []


def test_positional_only_parameters_are_filled_in_order(run):
    def clamp(db: Injected[str], low: int = 0, high: int = 9, /, *, step: int = 1):
        return db, low, high, step

    assert run(clamp, {"high": 5}, context={"db": "d", "low": 7}).result == ("d", 0, 5, 1)


def test_injected_values_come_only_from_the_context(run):
    def whoami(user: Injected[object], role: Injected[str] = "guest"):
        return user, role

    user = object()

    assert run(whoami, context={"user": user}).result == (user, "guest")
    assert run(whoami, {"role": "root"}, context={"user": user}).error.code == "E_UNEXPECTED_ARG"
    assert '"user"' in run(whoami).error.message


def test_a_schema_alone_cannot_run(run):
    assert run({"name": "f"}).error.code == "E_TOOL_DEFINITION"
    with pytest.raises(TypeError, match="only a schema"):
        as_tool({"name": "f"})()


@pytest.mark.parametrize("from_schema", [False, True])
def test_a_tool_that_changes_its_arguments_does_not_change_the_record(run, from_schema):
    def drain(rows: list):
        rows[0].clear()

    source = Tool.from_schema(as_tool(drain).to_dict(), drain) if from_schema else drain
    arguments = {"rows": [[1]]}

    result = run(source, arguments)

    assert result.error is None
    assert result.arguments == arguments == {"rows": [[1]]}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    "raised", [ValueError, SystemExit, TimeoutError, asyncio.CancelledError, GeneratorExit]
)
def test_whatever_a_tool_raises_is_its_error_and_it_is_not_retried(run, raised, is_async):
    calls = []

    def fail():
        calls.append(1)
        raise raised("no luck")

    async def fail_later():
        fail()

    error = run(fail_later if is_async else fail).error

    assert error.code == "E_TOOL_EXCEPTION"
    assert f"{raised.__name__}: no luck" in error.message
    assert calls == [1]
    assert run(double_later, {"n": 1}).result == 2


def test_a_failure_in_a_task_group_is_told_by_its_cause(run):
    async def write():
        raise OSError("the disk is full")

    async def back_up():
        async with asyncio.TaskGroup() as group:
            group.create_task(write())

    assert run(back_up).error.message == 'tool "back_up" raised OSError: the disk is full'


def test_a_tool_that_cancels_its_own_task_has_failed(run):
    async def give_up():
        asyncio.current_task().cancel()

    assert run(give_up).error.code == "E_TOOL_EXCEPTION"


def test_keyboard_interrupt_propagates(run):
    async def interrupted():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(interrupted)


def test_a_hung_sync_tool_times_out(run):
    release = threading.Event()

    @tool(timeout=0.01)
    def hang():
        release.wait()

    try:
        assert run(hang).error.code == "E_TOOL_TIMEOUT"
    finally:
        release.set()


def test_an_async_tool_without_side_effects_is_cancelled_at_its_timeout(run):
    started, cancelled = threading.Event(), threading.Event()

    @tool(timeout=0.1, side_effects=False)
    async def hang():
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    assert run(hang).error.code == "E_TOOL_TIMEOUT"
    assert not started.is_set() or cancelled.wait(PATIENCE_SECONDS)


@pytest.mark.parametrize("drive", ["work()", "asyncio.run(acall(work))"])
def test_an_async_side_effect_outlasts_its_timeout_its_loop_and_the_program(python, drive):
    program = f"""
        import asyncio, threading
        from tercel import Tool, ToolCall
        from tercel._runtime import acall
        from tercel.tools import execute

        timed_out = threading.Event()

        async def rewrite():
            while not timed_out.is_set():
                await asyncio.sleep(0.01)
            try:
                async with asyncio.timeout(0.5):
                    await asyncio.Event().wait()
            except TimeoutError:
                print("finished")

        def work():
            print(execute(Tool("rewrite", function=rewrite, timeout=1), ToolCall("a")).error.code)
            timed_out.set()

        {drive}
    """

    assert python(program).stdout.split() == ["E_TOOL_TIMEOUT", "finished"]


class TestWhenAsyncioRunEnds:
    """Each side effect times out, and ends only as the loop is shut down."""

    @pytest.fixture
    def outlast(self, run):
        def outlast(effect):
            begun, self.closing = asyncio.Event(), asyncio.Event()

            async def rewrite():
                begun.set()
                await effect()

            async def main():
                watch = asyncio.create_task(asyncio.Event().wait())
                watch.add_done_callback(lambda _: self.closing.set())
                work = functools.partial(run, tool(rewrite, timeout=0.3))
                while not begun.is_set():  # On a busy machine, the time can run out before that.
                    assert (await _runtime.acall(work)).error.code == "E_TOOL_TIMEOUT"
                return asyncio.get_running_loop(), watch

            return asyncio.run(main())[0]

        return outlast

    @staticmethod
    async def in_a_group(work):
        async with asyncio.TaskGroup() as group:
            group.create_task(work)

    @pytest.mark.parametrize(
        "start",
        [
            asyncio.create_task,
            asyncio.gather,
            in_a_group,
            lambda work: asyncio.wait_for(asyncio.gather(work), PATIENCE_SECONDS),
        ],
    )
    def test_a_side_effects_own_tasks_finish(self, outlast, start, capsys):
        done = []

        async def write():
            await self.closing.wait()
            done.append("written")

        async def rewrite():
            await start(write())

        loop = outlast(rewrite)

        assert done == ["written"]
        assert capsys.readouterr().err.count("Waiting for") == 1
        assert loop.get_task_factory() is None

    def test_a_task_that_it_leaves_behind_is_cancelled_after_it(self, outlast):
        left = []

        async def rewrite():
            left.append(asyncio.create_task(asyncio.sleep(PATIENCE_SECONDS)))
            await self.closing.wait()
            left.append(left[0].done())

        outlast(rewrite)

        assert left[0].cancelled()
        assert left[1] is False

    def test_a_programs_own_task_factory_stays(self, run):
        def factory(loop, work, **options):
            return asyncio.Task(work, loop=loop, **options)

        async def look():
            return asyncio.get_running_loop().get_task_factory()

        async def main():
            asyncio.get_running_loop().set_task_factory(factory)
            return (await _runtime.acall(lambda: run(look))).result, await look()

        assert asyncio.run(main()) == (factory, factory)


def test_a_tool_that_timed_out_behind_a_blocked_loop_never_starts(run):
    release, calls = threading.Event(), []

    async def block():
        release.wait()

    @tool(timeout=0.05)
    async def pay():
        calls.append(1)

    _runtime.submit(block())
    try:
        assert run(pay).error.code == "E_TOOL_TIMEOUT"
    finally:
        release.set()
    assert run(double_later, {"n": 1}).result == 2
    assert calls == []


def test_generators_are_run_to_their_end(run):
    def count():
        yield from range(2)

    async def count_later():
        yield 0
        yield 1

    def fail_midway():
        yield 0
        raise OSError("gone")

    assert run(count).result == run(count_later).result == [0, 1]
    assert run(fail_midway).error.code == "E_TOOL_EXCEPTION"


def test_an_endless_generator_is_stopped(run):
    @tool(timeout=None)
    def forever():
        return itertools.repeat(0)

    assert "more than" in run(forever).error.message


def test_an_async_tool_works_from_inside_a_running_loop_and_sees_context_variables(run):
    user = contextvars.ContextVar("user")

    async def whoami():
        return user.get()

    async def main():
        user.set("ada")
        return run(whoami).result

    assert asyncio.run(main()) == "ada"


def test_cancelling_the_caller_cancels_the_tool(run):
    async def main():
        started, cancelled = asyncio.Event(), asyncio.Event()

        async def hang():
            started.set()
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.set()

        task = asyncio.create_task(_runtime.acall(lambda: run(hang)))
        await started.wait()
        task.cancel()
        await asyncio.wait([task])
        await cancelled.wait()
        return task.cancelled()

    assert asyncio.run(asyncio.wait_for(main(), PATIENCE_SECONDS))


class Sky(Enum):
    GREY = "曇り"


@dataclass
class Report:
    day: date
    sky: Sky


class Login(BaseModel):
    password: SecretStr


class Unprintable:
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Report(date(2025, 1, 2), Sky.GREY), {"day": "2025-01-02", "sky": "曇り"}),
        (Login(password="a"), {"password": "**********"}),
        ({(1, 2): {3, 1}, None: (Decimal("0.10"),)}, {"[1, 2]": [1, 3], "null": ["0.10"]}),
        ([float("nan"), float("-inf")], ["NaN", "-Infinity"]),
        ([b"text", b"\xff\x00"], ["text", "<2 bytes>"]),
        ([np.arange(2), np.float32(0.5), np.bool_(True)], [[0, 1], 0.5, True]),
        (PurePosixPath("a/b"), "a/b"),
        ({"a": 1}.items(), [["a", 1]]),
        (Unprintable(), "<Unprintable>"),
        (KeyError("k"), "KeyError: 'k'"),
        ("a\udcff", "a\ufffd"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_result_becomes_json(value, expected):
    assert json.dumps(jsonable(value), allow_nan=False) == json.dumps(expected)


def test_database_rows_keep_their_column_names():
    db = sqlite3.connect(":memory:")
    db.row_factory = sqlite3.Row

    assert jsonable(db.execute("select 1 as n").fetchall()) == [{"n": 1}]
    db.close()


def test_cycles_depth_and_huge_numbers_still_become_json():
    cycle, deep = [], []
    cycle.append(cycle)
    for _ in range(5000):
        deep = [deep]

    assert jsonable(cycle) == ["…"]
    assert "…" in json.dumps(jsonable([deep, 10**5000]), ensure_ascii=False)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"result": 'say "hi"\n'}, 'say "hi"\n'),
        ({"result": {"sky": "曇り", "city": "Łódź"}}, '{"sky": "曇り", "city": "Łódź"}'),
        ({"result": date(2025, 1, 2)}, "2025-01-02"),
        ({"result": None}, "null"),
        ({"error": ErrorInfo("E_TOOL_TIMEOUT", "too slow.", "a hint")}, "error: too slow."),
    ],
)
def test_the_model_reads_text_as_it_is_and_the_rest_as_json(fields, text):
    assert render_result(CallResult("f", **fields), None) == text


@pytest.mark.parametrize("limit", [1, 5, 20, 100, 4999])
def test_a_long_result_is_cut_with_a_mark(limit):
    result = CallResult("f", result="a" * 5000)

    text = render_result(result, limit)

    assert len(text) == limit
    assert "…" in text
    assert render_result(result, 5000) == result.result
