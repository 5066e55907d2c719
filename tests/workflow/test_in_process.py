import asyncio
import contextvars
import json
import pickle
import sys
import threading
from collections import namedtuple
from datetime import date
from http import HTTPMethod, HTTPStatus

import pytest

from tercel import Agent, TercelConfigError, Verdict, orbital, tool
from tercel.testing import ScriptedBackend
from tercel.workflow import Workflow, WorkflowError, WorkflowPaused


def failure(workflow, value=None):
    with pytest.raises(WorkflowError) as caught:
        workflow.run(value)
    return caught.value


def paused(workflow, value=None):
    with pytest.raises(WorkflowPaused) as caught:
        workflow.run(value)
    return caught.value


def raising(*errors):
    """A step that raises each of these in turn, and then gives the number of its calls."""

    def step(_):
        step.calls += 1
        if step.calls <= len(errors):
            raise errors[step.calls - 1]
        return step.calls

    step.calls = 0
    return step


def test_any_object_passes_between_steps_and_a_step_may_ignore_its_input():
    thing = object()

    assert Workflow().step(lambda: thing).step(lambda x: x).build().run() is thing


def test_async_steps_run_on_the_callers_loop_with_its_context():
    variable = contextvars.ContextVar("user")

    async def where(user):
        return user, asyncio.get_running_loop()

    async def main():
        variable.set("Ada")
        workflow = Workflow().step(lambda: variable.get()).step(lambda user: where(user))
        assert await workflow.arun() == ("Ada", asyncio.get_running_loop())
        assert workflow.run()[0] == "Ada"

    asyncio.run(main())


def test_a_step_may_block_on_another_workflow():
    async def outer(number):
        return Workflow().step(abs).run(number)

    assert Workflow().step(outer).run(-2) == 2


def test_cancelling_a_run_cancels_its_steps_and_retries_none():
    seen = []

    async def main():
        started = asyncio.Event()

        async def wait(_):
            started.set()
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                seen.append("cancelled")
                raise OSError("closed") from None

        workflow = Workflow().step(wait).with_retry(backoff_seconds=0).step(seen.append)
        run = asyncio.create_task(workflow.arun())
        await started.wait()
        run.cancel()
        with pytest.raises(asyncio.CancelledError):
            await run

    asyncio.run(main())
    assert seen == ["cancelled"]


@pytest.mark.parametrize(
    "error", [KeyError("x"), TimeoutError("own"), SystemExit(1), asyncio.CancelledError()]
)
def test_whatever_a_step_raises_is_the_cause_of_its_failure(error):
    workflow = Workflow().step("a", abs).step("b", raising(error)).with_timeout(600)

    failed = failure(workflow, -1)

    assert (failed.code, failed.step, failed.results) == ("E_STEP_FAILED", "b", {"a": 1})
    assert type(failed.__cause__) is type(error)


def test_a_failure_crosses_to_another_process():
    twin = pickle.loads(pickle.dumps(failure(Workflow().step(abs).step(sys.exit), -1)))

    assert (twin.step, twin.results) == ("exit", {"abs": 1})


def test_after_a_failure_running_steps_finish_and_no_other_starts():
    async def late(_):
        for _ in range(50):
            await asyncio.sleep(0)
        return "kept"

    async def fail(_):
        raise KeyError("first")

    async def fail_too(_):
        raise KeyError(await late(_))

    workflow = (
        Workflow()
        .step(late)
        .step("next", lambda _: "started")
        .step(fail, after=[])
        .step(fail_too, after=[])
    )

    failed = failure(workflow)

    assert (failed.step, failed.results) == ("fail", {"late": "kept"})
    assert failed.__notes__ == ["Also, step \"fail_too\" raised KeyError: 'kept'"]


def test_a_count_is_of_retries_after_the_first_attempt():
    def workflow(retries):
        return Workflow().step(raising(OSError(), OSError())).with_retry(retries, backoff_seconds=0)

    assert workflow(2).run() == 3
    assert "was tried 2 times" in failure(workflow(1)).message


def test_only_the_named_errors_and_the_latest_step_are_retried():
    first, second = raising(OSError()), raising(OSError(), KeyError())
    workflow = Workflow().step(first).step(second).with_retry(9, on=OSError, backoff_seconds=0)

    failure(workflow)
    assert (first.calls, second.calls) == (1, 0)
    failure(workflow)
    assert (first.calls, second.calls) == (2, 2)


def test_the_timeout_spans_the_retries_and_names_the_last_error():
    async def down(_):
        raise OSError("down")

    workflow = Workflow().step(down).with_retry(9, backoff_seconds=600).with_timeout(0.01)

    assert failure(workflow).message == (
        'step "down" did not finish within 0.01 s; before that it raised OSError: down'
    )


def test_a_sync_step_is_left_behind_at_its_timeout(gate):
    failed = failure(Workflow().step(lambda: gate.wait()).with_timeout(0.01))

    assert (failed.code, type(failed.__cause__)) == ("E_STEP_TIMEOUT", TimeoutError)


def test_a_condition_that_raises_fails_its_step():
    failed = failure(Workflow().step("a", abs, when=lambda x: x["key"]), {})

    assert failed.message == "step \"a\" has a condition that raised KeyError: 'key'"


def test_a_map_keeps_its_order_and_its_limit():
    running, peaks = set(), []

    async def square(number):
        running.add(number)
        peaks.append(len(running))
        for _ in range(20 - number):
            await asyncio.sleep(0)
        running.remove(number)
        return number**2

    workflow = Workflow().step(lambda n: (i for i in range(n))).map(square, concurrency=3)

    assert workflow.run(20) == [number**2 for number in range(20)]
    assert max(peaks) == 3


def test_sync_items_run_together():
    meeting = threading.Barrier(3, timeout=60)

    assert sorted(Workflow().map(lambda: meeting.wait()).run([0, 0, 0])) == [0, 1, 2]


@pytest.mark.parametrize("value", ["abc", {"a": 1}, None, 3])
def test_a_map_refuses_what_is_not_a_list(value):
    assert f"was given {type(value).__name__}" in failure(Workflow().map(str), value).message


APPROVAL = Workflow("order").step("price", float).approval("check").step("show", str)


def test_a_paused_run_resumes_in_another_process(python):
    state = paused(APPROVAL, "2.5").state
    program = """
        import json, sys
        from tercel.workflow import Workflow

        workflow = Workflow("order").step("price", sys.exit).approval("check").step("show", str)
        print(workflow.resume(json.loads(sys.argv[1]), approved=True))
    """

    assert state["version"] == 2
    assert python(program, json.dumps(state)).stdout == "2.5\n"


@pytest.mark.parametrize(
    ("change", "approved", "message"),
    [
        ({"version": 3}, True, "format 3"),
        ({"outputs": {}}, True, "damaged"),
        ({"pending": []}, True, "damaged"),
        ({"asked": None}, True, "damaged"),
        ({"finished": ["other"]}, True, "damaged"),
        ({}, None, "waits for approval"),
        ({}, "no", "approved must be"),
        ({}, {"check": "no"}, "approved must be"),
        ({}, ["chek"], "nothing with the id 'chek'"),
    ],
)
def test_a_bad_resumption_is_refused(change, approved, message):
    state = paused(APPROVAL, 1).state

    with pytest.raises(TercelConfigError, match=message):
        APPROVAL.resume(state | change, approved=approved)


@pytest.mark.parametrize(
    "other",
    [
        Workflow("order").step("price", float).step("check", str).step("show", str),
        Workflow("order", version="2").step("price", float).approval("check").step("show", str),
    ],
)
def test_a_state_does_not_fit_another_definition(other):
    with pytest.raises(TercelConfigError, match='another definition of "order"'):
        other.resume(paused(APPROVAL, 1).state, approved=True)


@pytest.mark.parametrize(
    "value",
    [
        *(date(2020, 1, 1), {1: "a"}, [{"a": {1}}], float("nan"), namedtuple("P", "x")(1)),
        *(HTTPMethod.GET, [HTTPStatus.OK], {HTTPMethod.GET: 1}),  # Enums of text and of numbers.
    ],
)
def test_a_value_that_would_come_back_changed_is_not_saved(value):
    failed = failure(Workflow().step("make", lambda: value).approval())

    assert (failed.code, failed.step, failed.state) == ("E_NOT_JSON", "make", None)
    assert failed.results["make"] is value


def test_a_value_that_is_no_longer_needed_need_not_be_json():
    workflow = Workflow().step("day", lambda day: day).step("text", str).approval()

    state = paused(workflow, date(2020, 1, 1)).state

    assert workflow.resume(json.loads(json.dumps(state)), approved=True) == "2020-01-01"


def test_resuming_does_not_change_the_state():
    workflow = Workflow().step(list).approval().step(list.pop)
    state = paused(workflow, "ab").state

    assert [workflow.resume(state, approved=True) for _ in range(2)] == ["b", "b"]


def test_one_approval_runs_the_steps_after_it_once():
    paid = []
    workflow = Workflow().approval().step("pay", lambda n: paid.append(n) or len(paid))
    first, second = paused(workflow, 40).state, paused(workflow, 40).state

    outputs = [workflow.resume(state, approved=True) for state in (first, first, second)]

    assert (outputs, paid) == ([1, 1, 2], [40, 40])


def test_a_step_does_not_start_again_while_it_still_runs(gate, monkeypatch):
    monkeypatch.setattr("tercel._effects._WAIT_SECONDS", 0.01)
    started = []
    workflow = Workflow().step(lambda: started.append(1) or gate.wait()).with_timeout(0.5)

    with pytest.raises(WorkflowPaused) as pause:
        workflow.resume(failure(workflow).state)
    with pytest.raises(WorkflowError, match="still running"):
        workflow.resume(pause.value.state, approved=True)
    assert started == [1]


def agent_of(*replies, tools=(), **options):
    return Agent(tools, model=ScriptedBackend(replies), max_repairs=0, **options)


def test_an_agents_text_feeds_the_next_step():
    assert Workflow().step(agent_of("Hello.")).step(str.upper).run("Hi") == "HELLO."


def test_an_agent_needs_text():
    assert "must be text, not dict" in failure(Workflow().step(agent_of()), {}).message


def test_a_guards_refusal_is_neither_an_output_nor_retried():
    seen = []
    guard = orbital(lambda ctx: seen.append(1) or Verdict.block("no", reply="No."), name="no")
    workflow = Workflow().step(agent_of(input_orbitals=[guard])).with_retry(backoff_seconds=0)

    assert (failure(workflow, "Hi").code, seen) == ("E_BLOCKED", [1])


@pytest.mark.parametrize(("side_effects", "calls"), [(True, 1), (False, 3)])
def test_an_agent_is_not_retried_once_it_may_have_had_an_effect(side_effects, calls):
    made = []

    @tool(side_effects=side_effects)
    def send() -> str:
        made.append(1)
        raise OSError("down")

    agent = agent_of("[unknown()]", *["[send()]"] * 3, tools=[send])

    failed = failure(Workflow().step(agent).with_retry(3, backoff_seconds=0), "Send it")

    assert (failed.info.cause.code, len(made)) == ("E_TOOL_EXCEPTION", calls)


def test_what_was_approved_once_is_not_retried():
    step = raising(OSError())
    workflow = Workflow().step(Workflow().approval().step(step)).with_retry(backoff_seconds=0)

    with pytest.raises(WorkflowError):
        workflow.resume(paused(workflow).state, approved=True)
    assert step.calls == 1


def test_the_calls_of_one_agent_are_answered_together():
    def send(to: str) -> str:
        return to

    ask = orbital(lambda ctx: Verdict.ask("mail"), name="ask")
    agent = agent_of('[send(to="a"), send(to="b")]', tools=[send], call_orbitals=[ask])
    workflow = Workflow().step(agent)
    pause = paused(workflow, "Send to a and b")

    with pytest.raises(TercelConfigError, match="has no answer"):
        workflow.resume(pause.state, approved={pause.pending[0]["id"]: True})
    assert asyncio.run(workflow.aresume(pause.state, approved=True)) == "a\nb"
