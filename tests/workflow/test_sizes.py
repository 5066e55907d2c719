"""The work grows no faster than the workflow."""

import asyncio

import pytest

from tercel.workflow import Workflow, WorkflowPaused
from tests.faults import assert_linear


async def same(value):
    return value


@pytest.mark.parametrize("after", [None, []], ids=["in a line", "side by side"])
def test_with_the_number_of_steps(after):
    def job(size):
        workflow = Workflow()
        for _ in range(size):
            workflow.step(same, after=after)
        asyncio.run(workflow.arun(1))

    assert_linear(job, 30)


def test_with_the_number_of_items_that_pause():
    workflow = Workflow().map(Workflow().approval())

    async def pause_and_resume(size):
        with pytest.raises(WorkflowPaused) as pause:
            await workflow.arun(list(range(size)))
        ids = [one["id"] for one in pause.value.pending]
        assert await workflow.aresume(pause.value.state, approved=ids) == list(range(size))

    assert_linear(lambda size: asyncio.run(pause_and_resume(size)), 4)
