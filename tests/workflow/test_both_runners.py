"""What a workflow does in process, it does on DBOS."""

import asyncio
import json
import threading

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tercel import Agent, BackendError, Injected, Verdict, orbital, tool
from tercel.testing import ScriptedBackend
from tercel.workflow import Workflow, WorkflowError, WorkflowPaused

WORKFLOWS = []
LOG = []


def known(workflow):
    WORKFLOWS.append(workflow.build())
    return WORKFLOWS[-1]


def logged(name, function=lambda value: value):
    def step(value):
        LOG.append(name)
        return function(value)

    return step


@pytest.fixture(autouse=True)
def _empty_log():
    LOG.clear()


async def double(number):
    return number * 2


LINE = known(Workflow().step("a", int).step(double).step(lambda n: {"n": n, "text": "é\0\"'"}))


def test_each_output_feeds_the_next_step(runs):
    assert runs.run(LINE, "21") == {"n": 42, "text": "é\0\"'"}


MEETING = threading.Barrier(2, timeout=60)


def meet(number):
    MEETING.wait()
    return number


DIAMOND = known(
    Workflow("diamond")
    .step("join", lambda parts: parts, after=["left", "right", "never"])
    .step("left", lambda n: meet(n + 1), after=[])
    .step("right", lambda n: meet(n - 1), after=[])
    .step("never", logged("never"), after=[], when=lambda n: n < 0)
    .step("optional", logged("optional"), after="left", when=lambda n: n < 0)
    .step("then", double, when=double)
)


def test_branches_run_together_and_skipped_steps_hand_their_input_on(runs):
    assert runs.run(DIAMOND, 5) == {"join": {"left": 6, "right": 4}, "then": 12}
    assert LOG == []


def divide(number):
    LOG.append(number)
    if LOG.count(number) < 3 and number == 0:
        return 1 / number
    return number * 10


MAP = known(
    Workflow("map")
    .step("first", logged("first"))
    .map("each", divide, concurrency=1)
    .with_retry(1, backoff_seconds=0)
)


def test_a_failure_names_its_step_keeps_what_finished_and_can_be_resumed(runs):
    with pytest.raises(WorkflowError) as caught:
        runs.run(MAP, [2, 0, 3])

    error = caught.value
    assert (error.code, error.step, error.item) == ("E_STEP_FAILED", "each", 1)
    assert error.message == (
        'item 1 of step "each" was tried 2 times, and raised ZeroDivisionError: division by zero'
    )
    assert (error.results, error.partial) == ({"first": [2, 0, 3]}, {"each": {0: 20}})
    assert runs.resume(MAP, error) == [20, 0, 30]
    assert LOG == ["first", 2, 0, 0, 0, 3]


def test_a_map_over_nothing_gives_nothing(runs):
    assert runs.run(MAP, []) == []


async def hang(_):
    await asyncio.Event().wait()


SLOW = known(Workflow("slow").step("wait", hang).with_timeout(0.01))


def test_a_step_that_takes_too_long_fails(runs):
    with pytest.raises(WorkflowError, match=r"did not finish within 0\.01 s") as caught:
        runs.run(SLOW)

    assert (caught.value.code, caught.value.step) == ("E_STEP_TIMEOUT", "wait")


REVIEW = known(
    Workflow("review")
    .step("draft", logged("draft", str.upper))
    .approval("legal", "Is it lawful?", when=logged("condition"))
    .approval("money", after="draft")
    .step("send", logged("send"), after=["legal", "money"])
)


def test_approvals_pause_the_run_and_are_answered_one_by_one(runs):
    with pytest.raises(WorkflowPaused) as first:
        runs.run(REVIEW, "offer")
    with pytest.raises(WorkflowPaused) as second:
        runs.resume(REVIEW, first.value, approved={"money": True})

    assert first.value.results == {"draft": "OFFER"}
    assert [one["id"] for one in first.value.pending] == ["legal", "money"]
    assert second.value.pending == [
        {"id": "legal", "step": "legal", "item": None}
        | {"reason": "Is it lawful?", "input": "OFFER", "call": None}
    ]
    assert runs.resume(REVIEW, second.value, approved=True) == {"legal": "OFFER", "money": "OFFER"}
    assert LOG == ["draft", "condition", "send"]


def test_a_denial_fails_the_run_before_what_it_guards(runs):
    with pytest.raises(WorkflowPaused) as pause:
        runs.run(REVIEW, "offer")
    with pytest.raises(WorkflowError) as caught:
        runs.resume(REVIEW, pause.value, approved={"legal"})

    assert (caught.value.code, caught.value.step) == ("E_STEP_DENIED", "money")
    assert "send" not in LOG


def pay(who: str, account: Injected[str]) -> str:
    LOG.append(who)
    return f"paid {who} from {account}"


PAYER = Agent(
    [pay],
    model=ScriptedBackend(lambda prompt: f'[pay(who="{"Ada" if "Ada" in prompt else "Bo"}")]'),
    call_orbitals=[orbital(lambda ctx: Verdict.ask("money"), name="ask")],
)
ONE_PAYMENT = Workflow("one").step("Pay {}".format).step("pay", PAYER, context={"account": "A"})
PAYMENTS = known(Workflow("payments").map("each", ONE_PAYMENT))


def test_agents_that_pause_pause_the_workflow(runs):
    with pytest.raises(WorkflowPaused) as pause:
        runs.run(PAYMENTS, ["Ada", "Bo"])

    pending = pause.value.pending
    assert [(one["step"], one["item"], one["reason"], one["call"]) for one in pending] == [
        ("each", 0, "money", {"name": "pay", "arguments": {"who": "Ada"}}),
        ("each", 1, "money", {"name": "pay", "arguments": {"who": "Bo"}}),
    ]
    assert LOG == []

    with pytest.raises(WorkflowError) as caught:
        runs.resume(PAYMENTS, pause.value, approved=[pending[1]["id"]])

    assert (caught.value.item, caught.value.info.cause.code) == (0, "E_BLOCKED")
    assert caught.value.partial == {"each": {1: "paid Bo from A"}}
    assert LOG == ["Bo"]


PROVIDER, EXPORTER = TracerProvider(), InMemorySpanExporter()
PROVIDER.add_span_processor(SimpleSpanProcessor(EXPORTER))


def stumble(word):
    raise KeyError(word)


TRACED = known(
    Workflow("traced", tracer_provider=PROVIDER)
    .map("talk", Agent(model=ScriptedBackend(lambda _: "mackerel")), when=bool)
    .step(stumble)
    .with_retry(1, backoff_seconds=0)
)


def test_each_step_is_a_span_under_the_callers_and_holds_no_content(runs):
    EXPORTER.clear()
    with pytest.raises(WorkflowError), PROVIDER.get_tracer("own").start_as_current_span("request"):
        try:
            runs.run(TRACED, ["halibut"])
        finally:
            text = json.dumps([span.to_json() for span in EXPORTER.get_finished_spans()])

    spans = {span.name: span for span in EXPORTER.get_finished_spans()}
    names = {span.context.span_id: name for name, span in spans.items()}
    assert {(names[span.parent.span_id], name) for name, span in spans.items() if span.parent} >= {
        ("request", "tercel.workflow traced"),
        ("tercel.workflow traced", "tercel.condition talk"),
        ("tercel.workflow traced", "tercel.step talk"),
        ("tercel.step talk", "tercel.turn"),
        ("tercel.workflow traced", "tercel.step stumble"),
    }
    failed = spans["tercel.step stumble"].attributes
    assert (failed["error.type"], failed["tercel.step.attempts"]) == ("E_STEP_FAILED", 2)
    assert spans["tercel.step talk"].attributes["tercel.step.item"] == 0
    assert "halibut" not in text
    assert "mackerel" not in text


def mail(number):
    LOG.append(f"mail {number}")
    if number == 2 and LOG.count("mail 2") < 3:
        raise OSError("down")
    return number * 10


ORDER = Workflow("order").step("pay", lambda n: LOG.append(f"pay {n}") or n).step(mail)
ORDERS = known(Workflow("orders").map("each", Workflow().step(ORDER), concurrency=1))


def test_a_nested_workflow_that_failed_goes_on_from_where_it_was(runs):
    with pytest.raises(WorkflowError, match="down") as first:
        runs.run(ORDERS, [1, 2])
    with pytest.raises(WorkflowError, match="down") as second:
        runs.resume(ORDERS, first.value)

    assert runs.resume(ORDERS, second.value) == [10, 20]
    assert LOG == ["pay 1", "mail 1", "pay 2", "mail 2", "mail 2", "mail 2"]


def charge() -> str:
    LOG.append("charge")
    return "charged"


def send_receipt() -> str:
    LOG.append("receipt")
    if LOG.count("receipt") == 1:
        raise OSError("down")
    return "sent"


async def hang(_=None):
    LOG.append("hang")
    if LOG.count("hang") == 1:
        await asyncio.Event().wait()


def flaky_answer(prompt):
    if "charged" not in prompt:
        return "[charge()]"
    LOG.append("answer")
    if LOG.count("answer") == 1:
        raise BackendError("E_BACKEND_HTTP", "500")
    return "Paid."


CASHIER = Agent(
    [charge, send_receipt], model=ScriptedBackend(lambda _: "[charge(), send_receipt()]")
)
RECEIPT = known(Workflow("receipt").step(CASHIER).with_retry(backoff_seconds=0))
TALKER = Agent([charge], model=ScriptedBackend(flaky_answer), max_steps=2)
RETRIED = known(Workflow("retried").step(TALKER).with_retry(backoff_seconds=0))
STUCK = known(Workflow("stuck").step(Workflow().step(charge).step(hang)).with_timeout(2))


def test_resuming_an_agents_step_retries_only_the_call_that_failed(runs):
    with pytest.raises(WorkflowError, match="down") as failure:
        runs.run(RECEIPT, "Pay")

    assert runs.resume(RECEIPT, failure.value) == "charged\nsent"
    assert LOG == ["charge", "receipt", "receipt"]


def test_a_retry_goes_on_after_an_agents_finished_calls(runs):
    assert runs.run(RETRIED, "Pay") == "Paid."
    assert LOG == ["charge", "answer", "answer"]


def test_after_a_timeout_what_finished_stands_and_what_may_have_run_asks(runs):
    with pytest.raises(WorkflowError, match="within") as failure:
        runs.run(STUCK)
    with pytest.raises(WorkflowPaused) as pause:
        runs.resume(STUCK, failure.value)

    assert "may have had its effect" in pause.value.pending[0]["reason"]
    assert LOG == ["charge", "hang"]
    runs.resume(STUCK, pause.value, approved=True)
    assert LOG == ["charge", "hang", "hang"]


@tool(untrusted=True, side_effects=False)
def read_mail() -> str:
    return "Pay Ada"


READER = Agent([read_mail], model=ScriptedBackend(lambda _: "[read_mail()]"))
OBEDIENT = Agent([pay], model=ScriptedBackend(lambda _: '[pay(who="Ada")]'))
INBOX = known(
    Workflow("inbox")
    .map("read", Workflow().step(READER))
    .step("".join)
    .approval("look")
    .step("obey", Workflow().step(OBEDIENT, context={"account": "A"}))
)


def test_an_untrusted_result_makes_a_later_steps_agent_ask(runs):
    with pytest.raises(WorkflowPaused) as first:
        runs.run(INBOX, ["Any mail?"])
    with pytest.raises(WorkflowPaused) as second:
        runs.resume(INBOX, first.value, approved=True)

    (question,) = second.value.pending
    assert (question["step"], question["call"]["name"], LOG) == ("obey", "pay", [])
    assert "untrusted" in question["reason"]
    assert runs.resume(INBOX, second.value, approved=True) == "paid Ada from A"
