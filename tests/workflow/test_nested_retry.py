import pytest

from tercel.workflow import Workflow, WorkflowError


def test_a_retry_does_not_repeat_the_finished_steps_of_a_nested_workflow():
    paid = []
    inner = Workflow("inner").step("pay", paid.append).step("mail", lambda _: 1 / 0)
    with pytest.raises(WorkflowError):
        Workflow().step("order", inner).with_retry(2).run(5)
    assert paid == [5]
