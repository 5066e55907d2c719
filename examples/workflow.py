"""A workflow that files expense notes: a model reads each, and a person approves a large total.

The first run downloads the model. With --database the run is durable: stop it at any point, start
it again, and it goes on from there. That needs the "durable" extra.
"""

import argparse
import sys
from typing import Any

from tercel import Agent, TercelError, tool
from tercel.backends import ModelLike
from tercel.workflow import DurableRunner, Workflow, WorkflowPaused

NOTES = [
    "Record an expense of 42 euros for a taxi.",
    "Record an expense of 180 euros for a hotel.",
    "Record an expense of 15 euros for lunch.",
]
LIMIT_EUROS = 100


@tool(side_effects=False)
def record_expense(euros: float, purpose: str) -> dict[str, Any]:
    """Record an expense in euros."""
    return {"euros": euros, "purpose": purpose}


def define(model: ModelLike = None) -> Workflow:
    agent = Agent([record_expense], model=model)

    def read(note: str) -> Any:
        result = agent.run(note)
        if result.status != "tool":
            raise ValueError(f"no expense was found: {result.error or result.text}")
        return result.calls[0].result

    return (
        Workflow("expenses")
        .map("read", read)
        .with_retry(1)
        .step("total", lambda expenses: sum(one["euros"] for one in expenses))
        .approval("manager", "The total is over the limit.", when=lambda euros: euros > LIMIT_EUROS)
        .step("purposes", lambda expenses: [one["purpose"] for one in expenses], after="read")
        .step("file", file_claim, after=["total", "manager", "purposes"])
        .build()
    )


def file_claim(parts: dict[str, Any]) -> str:
    return f"Filed {parts['total']:g} euros for {', '.join(parts['purposes'])}."


def is_approved(pause: WorkflowPaused) -> bool:
    (question,) = pause.pending
    answer = input(f"{question['reason']} Approve {question['input']:g} euros? [y/N] ")
    return answer.strip().lower() in ("y", "yes")


def run_in_process(workflow: Workflow) -> Any:
    try:
        return workflow.run(NOTES)
    except WorkflowPaused as pause:
        return workflow.resume(pause.state, approved=is_approved(pause))


def run_durably(workflow: Workflow, database: str) -> Any:
    with DurableRunner(workflow, database=database) as runner:
        try:
            return runner.run(workflow, NOTES, run_id="trip")
        except WorkflowPaused as pause:
            return runner.resume("trip", approved=is_approved(pause))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a model's spec; the default model if left out")
    parser.add_argument("--database", help="a SQLite file or a PostgreSQL URL")
    parser.add_argument("--draw", action="store_true", help="print the workflow as Mermaid")
    options = parser.parse_args()
    try:
        workflow = define(options.model)
        if options.draw:
            print(workflow.to_mermaid())
        elif options.database:
            print(run_durably(workflow, options.database))
        else:
            print(run_in_process(workflow))
    except TercelError as error:
        sys.exit(str(error))
    except (EOFError, KeyboardInterrupt):
        sys.exit("\nStopped.")
