"""A small local model turns everyday requests into calls of the functions in demo_tools.py.

The first run downloads the model. The files that it searches and the to-do list that it keeps
are in a temporary folder.
"""

import argparse
import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tercel import Agent, AgentResult, TercelError
from tercel.tools import load_tools

REQUESTS = [
    "What time is it?",
    "Convert 26.2 miles to kilometers.",
    "What day of the week was July 20, 1969?",
    "How many days are there between 2026-03-14 and 2026-12-25?",
    "Search my files for passport.",
    "Add buy milk to my to-do list. Also add call the dentist.",  # Two calls.
    "What is on my to-do list?",
    "Who wrote Pride and Prejudice?",  # No tool fits, so the model answers.
]
NOTES = {
    "travel.txt": "Train to Lisbon on the 14th.\nThe passport is in the blue drawer.\n",
    "recipes.txt": "Pancakes: two eggs, a cup of flour and a cup of milk.\n",
}


def main(args: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", metavar="SPEC", help="another model than the default")
    model = parser.parse_args(args).model
    try:
        agent = Agent(load_tools(Path(__file__).with_name("demo_tools.py")), model=model)
    except TercelError as error:
        print(error, file=sys.stderr)
        return 2

    print(f"Model: {agent.router.backend.name}")
    print(f"Tools: {', '.join(agent.tools.names)}")
    print("The first request also loads the model and reads the tools.")
    failures = 0
    with sample_folder():
        for request in REQUESTS:
            print(f"\n> {request}", flush=True)
            result = agent.run(request)
            print(*report(result), sep="\n", flush=True)
            failures += result.status == "error"
            if result.error and result.error.code == "E_MODEL_LOAD":
                return 1  # Every other request would fail in the same way.
    print(f"\n{len(REQUESTS)} requests, {failures} failed.")
    return 1 if failures else 0


def report(result: AgentResult) -> Iterator[str]:
    for call in result.calls:
        arguments = ", ".join(f"{key}={json.dumps(value)}" for key, value in call.arguments.items())
        yield f"  call    {call.name}({arguments})"
        if not call.error:
            yield f"  result  {call.result!r}"
    if result.text and not result.calls:
        words = "".join(letter if letter.isprintable() else " " for letter in result.text)
        yield f"  answer  {words}"
    if result.error:
        yield f"  {result.error}".replace("\n", "\n  ")
    yield f"  time    {result.usage.latency_ms / 1000:.1f} s"


@contextmanager
def sample_folder() -> Iterator[None]:
    """Point the tools at a temporary folder that holds a few notes."""
    with TemporaryDirectory(prefix="tercel-demo-") as folder:
        for name, text in NOTES.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        os.environ["TERCEL_DEMO_DATA"] = os.environ["TERCEL_DEMO_FILES"] = folder
        yield


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("tercel").addHandler(logging.StreamHandler())
    logging.getLogger("tercel").setLevel(logging.INFO)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
