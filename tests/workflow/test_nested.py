import pytest

from tercel.workflow import Workflow, WorkflowError, WorkflowPaused


def test_a_retry_does_not_repeat_the_finished_steps_of_a_nested_workflow():
    paid = []
    inner = Workflow("inner").step("pay", paid.append).step("mail", lambda _: 1 / 0)
    with pytest.raises(WorkflowError):
        Workflow().step("order", inner).with_retry(2).run(5)
    assert paid == [5]


def test_one_that_failed_after_an_approval_does_not_ask_again():
    prices = {}
    workflow = Workflow().step(Workflow().approval().step(lambda item: prices[item]))
    with pytest.raises(WorkflowPaused) as pause:
        workflow.run("tea")
    with pytest.raises(WorkflowError) as failure:
        workflow.resume(pause.value.state, approved=True)
    prices["tea"] = 3

    assert workflow.resume(failure.value.state) == 3


def test_one_whose_values_cannot_be_saved_starts_over_if_that_is_approved():
    made = []
    inner = Workflow().step(lambda: made.append(1) or object()).step(lambda: 1 / (len(made) - 1))
    workflow = Workflow().step(inner)
    with pytest.raises(WorkflowError) as failure:
        workflow.run()

    with pytest.raises(WorkflowPaused) as pause:
        workflow.resume(failure.value.state)

    assert made == [1]
    assert (workflow.resume(pause.value.state, approved=True), made) == (1, [1, 1])
