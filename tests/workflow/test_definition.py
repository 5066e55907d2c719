from functools import partial

import pytest

from tercel import Agent, Injected, TercelConfigError
from tercel.testing import ScriptedBackend
from tercel.workflow import Workflow


def same(value):
    return value


def secret(key: Injected[str]) -> str:
    return key


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda w: w.build(), "has no steps"),
        (lambda w: w.run(1), "has no steps"),
        (lambda w: w.step("fetch", same).step(same, after="fech").build(), 'mean "fetch"'),
        (lambda w: w.step("a", same, after="b").step("b", same).build(), '"a" -> "b" -> "a"'),
        (lambda w: w.step("a", same, after="a").build(), '"a" -> "a"'),
        (lambda w: w.step("a", same).step("a", same), 'two steps named "a"'),
        (lambda w: w.step("a"), "not NoneType"),
        (lambda w: w.step("a", 3), "not int"),
        (lambda w: w.step(same, "a"), "name must be one line of text"),
        (lambda w: w.step("a\nb", same), "name must be one line of text"),
        (lambda w: w.step("a", lambda x, y: x), r"one argument, not \(x, y\)"),
        (lambda w: w.step(same, after=[same]), "list of names"),
        (lambda w: w.step(same, when=False), "when must be a function"),
        (lambda w: w.step(same, context={}), "only for a step that is an Agent"),
        (lambda w: w.step(Agent([secret], model=ScriptedBackend([]))), 'value "key"'),
        (lambda w: w.map(same, concurrency=0), "concurrency"),
        (lambda w: w.with_retry(1), "there is none yet"),
        (lambda w: w.step(same).with_retry(-1), "retries must be"),
        (lambda w: w.step(same).with_retry(True), "retries must be"),
        (lambda w: w.step(same).with_retry(on=[KeyError]), "exception class"),
        (lambda w: w.step(same).with_timeout(0), "above 0"),
        (lambda w: w.step(same).with_timeout("5"), "number of seconds"),
        (lambda w: w.step(same).with_timeout(float("nan")), "number of seconds"),
        (lambda w: w.approval().with_timeout(5), "waits for an answer"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(define, message):
    with pytest.raises(TercelConfigError, match=message):
        define(Workflow())


def test_unnamed_steps_are_named_after_their_functions():
    workflow = Workflow().step(same).step(partial(same)).step(lambda x: x).step(fn=str).approval()

    assert list(workflow._plan().steps) == ["same", "same_2", "step", "str", "approval"]


def test_a_built_workflow_is_not_changed_by_its_builder():
    builder = Workflow()
    builder.step(abs)
    built = builder.build()
    builder.step(str)

    assert (built.run(-1), builder.run(-1)) == (1, "1")


def test_a_workflow_draws_itself_with_its_names_as_text():
    workflow = (
        Workflow()
        .step("end", same)
        .map('say "<b>" #1 _x_ a_b', Agent(model=ScriptedBackend([])))
        .approval("übergabe", after="end", when=bool)
    )

    assert workflow.to_mermaid().splitlines() == [
        "flowchart TD",
        '    s0["end"]',
        '    s1(["say #34;#60;b#62;#34; #35;1 #95;x#95; a_b (each item)"])',
        '    s2{{"übergabe (conditional)"}}',
        "    s0 --> s1",
        "    s0 -.-> s2",
    ]


def test_only_a_durable_run_needs_the_extra(python):
    program = """
        import sys
        sys.modules["dbos"] = None
        from tercel import MissingExtraError
        from tercel.workflow import *

        workflow = Workflow().step(abs).with_retry(2)
        print(workflow.run(-1), {"sqlalchemy", "pydantic", "httpx2"} & set(sys.modules))
        try:
            DurableRunner(workflow)
        except MissingExtraError as error:
            print(error.message)
    """

    assert python(program).stdout == '1 set()\na durable workflow needs the "durable" extra.\n'
