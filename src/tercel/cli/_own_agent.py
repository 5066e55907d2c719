"""`--agent`: an agent that the user's own code makes."""

from __future__ import annotations

import sys
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

from tercel._runtime import drain
from tercel.agent import Agent, Progress, Refusal, Steering, as_agent, open_run
from tercel.errors import TercelConfigError, TercelError
from tercel.routing import CUT_ANSWER, Decision
from tercel.tools import describe_exception, run_module

_FORM = "write --agent MODULE:NAME or --agent FILE.py:NAME."


def load_named(spec: str) -> Any:
    """Whatever `spec` names."""
    source, _, name = spec.rpartition(":")
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise TercelConfigError(f'"{spec}" does not name an agent.', hint=_FORM)
    try:
        if source.endswith(".py"):
            file = Path(source).expanduser()
            module = run_module(file, file.read_bytes())
        else:
            sys.path.insert(0, str(Path.cwd()))
            module = import_module(source)
    except TercelError:
        raise
    except (Exception, SystemExit) as error:
        message = f'cannot import "{source}": {describe_exception(error)}.'
        raise TercelConfigError(message, hint=_FORM) from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError as error:
        raise TercelConfigError(f'"{source}" has no "{name}".', hint=_FORM) from error


def load_agent(spec: str) -> Agent:
    return as_agent(load_named(spec), f'"{spec}" is')


def refuse_settings(*given: object) -> None:
    """Raise if any of the options that would build an agent is `given` beside `--agent`."""
    if any(given):
        raise TercelConfigError(
            "--agent brings its own tools, model and settings.",
            hint="set them where the agent is made, or leave --agent out.",
        )


def decide_guarded(agent: Agent, request: str) -> Decision:
    """The first step's decision. As in a daemon's dry run, input and output orbitals apply."""
    progress = Progress([])
    run = open_run(agent, progress, {})
    run.steering = Steering(dry=True)
    result = drain(run.begin(request))
    if (error := result.error) and error != CUT_ANSWER:
        raise TercelError(error.message, code=error.code, hint=error.hint)
    kind = Refusal if result.status == "blocked" else Decision
    return kind(
        "calls" if progress.handed else "clarify" if result.status == "clarify" else "answer",
        tuple(progress.handed),
        text=result.text,
        confidence=result.confidence,
        usage=result.usage,
        truncated=error is not None,
        explanation=next(iter(result.explanations), None),
        replies=tuple(result.replies),
    )
