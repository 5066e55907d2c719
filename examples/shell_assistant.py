"""Look after one folder in plain words. It cannot leave the folder, and asks before each change.

    python examples/shell_assistant.py ~/notes
    printf 'Delete old.txt\\nyes\\n' | python examples/shell_assistant.py ~/notes

Each line is a request, or the answer to a question. Ctrl-C stops a request, and Ctrl-D leaves.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

from tercel import Agent, AgentResult, TercelError, tool
from tercel.guards import PathOrbital, ask

ANSWERS = {"y": True, "yes": True, "n": False, "no": False}
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
MAX_MATCHES = 50


# The program works in the folder, and PathOrbital lets through only paths that stay inside it.
@tool(side_effects=False, examples=["What is in this folder?"])
def list_files(path: Path = Path()) -> str:
    """List the files in a folder."""
    return "\n".join(sorted(one.name + "/" * one.is_dir() for one in path.iterdir())) or "No files."


@tool(side_effects=False, untrusted=True, examples=["What does notes.txt say?"])
def read_file(path: Path) -> str:
    """Show the text of a file."""
    data = path.read_bytes()
    is_utf_16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    return "\n".join(data.decode("utf-16" if is_utf_16 else "utf-8-sig", "replace").splitlines())


@tool(side_effects=False, untrusted=True, examples=["Which file mentions the rent?"])
def search_files(text: str) -> str:
    """Find the files that contain a text."""
    found = []
    for path in sorted(Path().rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.parts)
        # The guard judges arguments, so a tool that walks the folder must pass over links itself.
        if path.is_file() and path.resolve() == path.absolute() and not is_hidden:
            lines = read_file(path).splitlines()
            found += [f"{path}: {line}" for line in lines if text.casefold() in line.casefold()]
    more = [f"and {len(found) - MAX_MATCHES} more"] if len(found) > MAX_MATCHES else []
    return "\n".join(found[:MAX_MATCHES] + more) or "Nothing found."


def write_file(path: Path, text: str) -> str:
    """Create a file with a text in it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:  # Never over a file that is there.
        print(text, file=file)
    return f"Wrote {path}."


def move_file(path: Path, destination: Path) -> str:
    """Move or rename a file."""
    target = destination / path.name if destination.is_dir() else destination
    if target.exists():
        raise FileExistsError(f"{target} is there already.")
    path.rename(target)
    return f"Moved {path} to {target}."


def delete_file(path: Path) -> str:
    """Delete a file."""
    path.unlink()
    return f"Deleted {path}."


def converse(agent: Agent) -> bool:
    """Take requests until the input ends, and say whether all of them were carried out."""
    last, went_well = AgentResult("final"), True
    for line in lines():
        paused, history = last.paused, last.messages
        last = AgentResult("final", messages=history)  # A question is answered once at most.
        try:
            if paused and line.lower() in ANSWERS:
                last = agent.resume(paused, approved=ANSWERS[line.lower()])
            else:
                last = agent.run(line, history=history)
                if last.error and last.error.code == "E_CONTEXT_OVERFLOW" and history:
                    print("The conversation is too long, so it starts anew.", file=sys.stderr)
                    last = agent.run(line)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            print("\nStopped.", file=sys.stderr)
        if last.text:  # A file's text must not steer the terminal.
            print(CONTROLS.sub("?", last.text) + " [y/n]" * bool(last.paused), flush=True)
        if last.error:
            print(CONTROLS.sub("?", str(last.error)), file=sys.stderr)
            went_well = False
    return went_well and not last.paused


def lines() -> Iterator[str]:
    try:
        while True:
            if line := input("> " if sys.stdin.isatty() else "").lstrip("\ufeff").strip():
                yield line
    except EOFError:
        return


def main(args: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", metavar="SPEC", help="another model than the default")
    options = parser.parse_args(args)
    try:
        inside = PathOrbital(options.folder, arguments=["path", "destination"], relative=True)
        tools = [list_files, read_file, search_files, write_file, move_file, delete_file]
        agent = Agent(tools, model=options.model, call_orbitals=[inside, ask()])
    except TercelError as error:
        print(error, file=sys.stderr)
        return 2
    with chdir(inside.folder):
        return 0 if converse(agent) else 1


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
