"""An assistant that remembers: it stores a fact, and a new conversation makes use of it.

The first run downloads the model. With --database the facts outlast the program.
"""

import argparse

from tercel import Agent, tool
from tercel.backends import ModelLike
from tercel.memory import Memory

REQUESTS = ("Remember that I live in Bergen", "What's the weather where I live?")


@tool(side_effects=False)
def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"{city}: 4 °C and rain (a made-up forecast)"


def main(database: str = "sqlite://", model: ModelLike = None) -> None:
    with Memory(database, scope="example") as memory:
        agent = Agent([get_weather, *memory.tools()], model=model, memory=memory)
        for request in REQUESTS:
            result = agent.run(request)  # No history is passed: only the memory joins the two.
            print(f"> {request}\n{result.error or result.text}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", default="sqlite://", help="a file or a PostgreSQL URL")
    parser.add_argument("--model", help="a model's spec")
    main(**vars(parser.parse_args()))
