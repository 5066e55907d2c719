"""An assistant that remembers what you tell it, across conversations and restarts.

It talks to the daemon that is running, which must have been started with --memory. If there is
none, it starts one for as long as it runs, and passes on its other options, such as --db FILE.

Say "Remember that ..." or "Forget ...", ask a question, or type a command:
  /facts      list what is remembered
  /erase N    remove fact N of that list from the database
  /new        start a new conversation
"""

import argparse
import getpass
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tercel import TercelError
from tercel.client import HawkClient, MemoryConfig, MemoryNode, RemoteAgent, discover

MAX_LISTED = 1000


@contextmanager
def daemon(options: list[str]) -> Iterator[str | None]:
    """The link to a daemon that ends with the block; `None` if the client will find one running."""
    if running := discover(ports=()):
        if options:
            raise TercelError(
                f"{' '.join(options)} cannot reach the daemon at {running.base_url}.",
                hint="stop that daemon, or leave the options out.",
            )
        yield None
        return
    command = [sys.executable, "-m", "tercel", "serve", "--memory", "--port", "0", *options]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        try:
            if not (link := process.stdout.readline().decode()):
                raise TercelError("the daemon did not start.")
            yield link
        finally:
            process.terminate()


class Assistant:
    def __init__(self, client: HawkClient, user: str) -> None:
        self.client = client
        self.user = user
        self.agent = RemoteAgent(client, memory=MemoryConfig(scope=user))
        self.listed: dict[str, MemoryNode] = {}

    def take(self, line: str) -> None:
        match line.split():
            case []:
                pass
            case ["/facts"]:
                self.list_facts()
            case ["/erase", number] if number in self.listed:
                fact = self.listed.pop(number)
                self.client.forget(fact.id, erase=True, scope=self.user)
                print(f"Erased: {fact.content}")
            case ["/new"]:
                self.agent.reset()
            case [word, *_] if word.startswith("/"):
                print("The commands are /facts, /erase with a number from that list, and /new.")
            case _:
                self.chat(line)

    def list_facts(self) -> None:
        latest = self.client.browse(limit=MAX_LISTED, scope=self.user).nodes
        facts = [fact for fact in reversed(latest) if not fact.superseded]
        self.listed = {str(number): fact for number, fact in enumerate(facts, 1)}
        lines = (f"{number}. {fact.content}" for number, fact in self.listed.items())
        print("\n".join(lines) or "Nothing is remembered.")

    def chat(self, message: str) -> None:
        with self.agent.chat_stream(message) as stream:
            for event in stream:
                # A small model may say that it will remember, and not do so. This is the proof.
                if event.event == "call_finished":
                    call = event.call
                    print(f"[{call.name}] {call.error.message if call.error else call.result}")
                print(event.text, end="", flush=True)
        print()
        reply = stream.response
        while reply.status == "approval":
            reply = self.agent.resume(input("Allow it? [y/N] ").strip().lower() in ("y", "yes"))
            print(reply.response)


def main(args: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--user", help="whose facts to use; by default your login name")
    known, options = parser.parse_known_args(args)
    try:
        with daemon(options) as link, HawkClient(link) as client, suppress(EOFError):
            assistant = Assistant(client, known.user or getpass.getuser())
            while True:
                try:
                    assistant.take(input("> "))
                except TercelError as error:  # The next request may well succeed.
                    print(error, file=sys.stderr)
    except TercelError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
