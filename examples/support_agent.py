"""A shop's support agent in Pydantic AI, with tercel as its model and its guards.

It keeps to the shop's business, shows a customer only their own orders, takes personal data out of
what the model reads and writes, and asks before it cancels. Each line of input is a message.

    pip install ".[pydantic-ai]"
    python examples/support_agent.py --customer ada
"""

import argparse
import sys

from pydantic_ai import Agent, AgentRunError, DeferredToolRequests, DeferredToolResults

from tercel import Atom, Injected, TercelError, tool
from tercel.connectors import PydanticAIConnector
from tercel.guards import MessageLengthOrbital, PersonalDataOrbital, TopicOrbital, ask

# Your database goes here.
ORDERS = {
    "ada": {
        "A-1001": {"item": "kettle", "status": "shipped", "driver": "+44 20 7946 0958"},
        "A-1002": {"item": "teapot", "status": "being packed"},
    },
    "bob": {"B-2001": {"item": "toaster", "status": "being packed"}},
}
POLICY = "Delivery takes three days. Returns are free for 30 days. Refunds take five days."
TOPICS = [
    "Where is my order?",
    "What is the status of order A-1234?",
    "Cancel my order",
    "What have I bought?",
    "How long does delivery take?",
    "Can I return an item?",
    "When do I get my refund?",
    "My payment failed",
]


# `customer` comes from the program, so no message can talk the model into being someone else.
@tool(side_effects=False, examples=["What have I bought?"])
def list_orders(customer: Injected[str]) -> str:
    """List all of the customer's orders."""
    return ", ".join(f"{key} ({order['item']})" for key, order in ORDERS[customer].items())


@tool(side_effects=False, examples=["Where is my order?"])
def track_order(order_id: str, customer: Injected[str]) -> dict[str, str] | str:
    """Get the status of one order."""
    return ORDERS[customer].get(order_id.upper(), f"You have no order {order_id}.")


def cancel_order(order_id: str, customer: Injected[str]) -> str:
    """Cancel an order."""
    if (order := ORDERS[customer].get(order_id.upper())) is None:
        return f"You have no order {order_id}."
    if order["status"] == "shipped":
        return f"Order {order_id} has shipped, so it cannot be cancelled."
    order["status"] = "cancelled"
    return f"Order {order_id} is cancelled."


def build(model: str | None = None) -> Agent:
    private = PersonalDataOrbital()
    on_topic = TopicOrbital(allowed=TOPICS, reply="I can only help with orders and returns.")
    return Atom(
        name="support",
        instructions="You are the support agent of a kitchen shop. Answer in one sentence.",
        knowledge=POLICY,
        connector=PydanticAIConnector(model),
        tools=[list_orders, track_order, cancel_order],
        input_orbitals=[MessageLengthOrbital(max_words=200), private, on_topic],
        call_orbitals=[ask("cancel_order")],
        result_orbitals=[private],
        output_orbitals=[private],
    ).build()


def converse(agent: Agent, customer: str) -> None:
    history, deps = [], {"customer": customer}
    for line in filter(None, map(str.strip, sys.stdin)):
        result = agent.run_sync(line, message_history=history, deps=deps)
        while isinstance(result.output, DeferredToolRequests):
            answers = DeferredToolResults()
            for call in result.output.approvals:
                print(f"Cancel order {call.args_as_dict()['order_id']!r}? [y/n]", flush=True)
                answer = sys.stdin.readline().strip().lower()
                answers.approvals[call.tool_call_id] = answer in ("y", "yes")
            result = agent.run_sync(
                message_history=result.all_messages(), deferred_tool_results=answers, deps=deps
            )
        history = result.all_messages()
        print(result.output, flush=True)


def main(args: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--customer", choices=ORDERS, default="ada", help="who is signed in")
    parser.add_argument("--model", metavar="SPEC", help="another model than the default")
    options = parser.parse_args(args)
    try:
        agent = build(options.model)
        print("How can I help?", file=sys.stderr)
        converse(agent, options.customer)
    except (TercelError, AgentRunError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
