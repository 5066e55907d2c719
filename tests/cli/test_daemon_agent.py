"""`run` and `chat` take the `--agent` that `serve` does."""

import pytest

GUARDED = """
import pathlib

from tercel import Agent, Atom, Verdict, orbital
from tercel.connectors import NativeConnector
from tercel.testing import ScriptedBackend

def touch() -> str:
    pathlib.Path("mark").touch()
    return "touched"

@orbital
def polite(ctx):
    return Verdict.allow() if "please" in ctx.message else Verdict.respond("Say please.")

parts = dict(
    tools=[touch],
    input_orbitals=[polite],
    call_orbitals=[orbital(lambda ctx: Verdict.ask("it marks"), name="careful")],
)
model = ScriptedBackend(["[touch()]", "Marked."])
agent = Agent(model=model, max_steps=2, **parts)
atom = Atom(name="marker", instructions="Mark.", connector=NativeConnector(model), **parts)
"""


@pytest.fixture(autouse=True)
def _guarded(folder):
    (folder / "guarded.py").write_text(GUARDED)


@pytest.mark.parametrize("name", ["agent", "atom"])
def test_chat_has_the_agents_guards_and_steps(tercel, folder, name):
    outcome = tercel("chat", "--agent", f"guarded.py:{name}", stdin=b"Mark\nMark, please\ny\n")
    assert (outcome.code, outcome.out) == (0, "Say please.\nMarked.\n")
    assert ("Approve touch()? (it marks)" in outcome.err, (folder / "mark").exists()) == (
        True,
        True,
    )


@pytest.mark.parametrize(("text", "out"), [("Mark", "Say please.\n"), ("please", "touch()\n")])
def test_a_dry_run_passes_the_input_orbitals_and_runs_nothing(tercel, folder, text, out):
    outcome = tercel("run", text, "--agent", "guarded.py:agent", "--dry-run")
    assert (outcome.code, outcome.out, (folder / "mark").exists()) == (0, out, False)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("guarded.py:agent --tools tools.py", "brings its own"),
        ("guarded.py:agent --steps 1", "brings its own"),
        ("guarded.py:agent --ask", "brings its own"),
        ("guarded.py:agent --model ollama:x", "brings its own"),
        ("guarded.py:parts", "is a dict"),
        ("guarded.py:nothing", 'has no "nothing"'),
        ("guarded.py", "does not name an agent"),
    ],
)
def test_a_mistake_is_wrong_usage(tercel, words, cause):
    outcome = tercel("run", "Mark, please", "--agent", *words.split())
    assert (outcome.code, cause in outcome.err) == (2, True)
