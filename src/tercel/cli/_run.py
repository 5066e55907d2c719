"""`tercel run`, which takes one request, and `tercel chat`, which takes one a line.

They are answered by an agent made from the options, by the user's own, or by a daemon.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import asdict
from typing import NoReturn

import typer

from tercel._runtime import drain
from tercel.agent import Agent, AgentResult, Progress, Refusal, Steering, open_run
from tercel.cli._app import BLOCKED, FAILED, argument, flag, option
from tercel.cli._conversation import Conversation, LocalConversation, explain, showing_trace
from tercel.cli._main import Terminated
from tercel.cli._options import TurnOptions
from tercel.cli._terminal import Terminal, read_requests, read_stdin
from tercel.errors import ErrorInfo, TercelConfigError, TercelError
from tercel.messages import Message
from tercel.routing import CUT_ANSWER, Decision, format_call

_APPROVAL_PROMPT = "[y/N] "
_ANSWERS = {"y": True, "yes": True, "n": False, "no": False, "": False}
_UNANSWERED = ErrorInfo(
    "E_APPROVAL",
    "a call needs approval, and there is no terminal to ask at.",
    'run it at a terminal, or pipe the request and then "y" into "tercel chat".',
)
_LEAVING = f"{'Ctrl-Z and Enter' if sys.platform == 'win32' else 'Ctrl-D'} or /exit leaves."
_WRONG = '/wrong name(city="Oslo") or /wrong none'
_HELP = (
    f"/right saves the last decision as a case, and {_WRONG} corrects it.\n"
    f"/clear forgets the conversation, Ctrl-C stops a turn, and {_LEAVING}"
)
_TOO_LONG = ("E_CONTEXT_OVERFLOW", "E_LIMIT")


def run(
    terminal: Terminal,
    turn: TurnOptions,
    text: str | None = argument("TEXT", 'The request. Without it, or as "-", stdin.', None),
    dry_run: bool = flag("--dry-run", "Print the calls, and run none."),
) -> None:
    """Turn one request into calls, and run them."""
    request = _read_request(text)
    if dry_run:
        with showing_trace(terminal, turn.trace):
            decision = _decide(request, turn)
        if turn.explain and not terminal.json:
            explain(terminal, [decision.explanation], decision.confidence)
        _show_decision(terminal, decision)
    conversation = _conversation(terminal, turn)
    result = conversation.say(request)
    while conversation.paused and sys.stdin.isatty() and not terminal.json:
        terminal.note(_APPROVAL_PROMPT, "yellow")  # `input` would put it among the results.
        result = conversation.answer(_ANSWERS.get(sys.stdin.readline().strip().lower(), False))
    if conversation.paused and not terminal.json:
        terminal.fail(_UNANSWERED)
    _exit(result.error or conversation.paused, conversation.was_blocked)


def chat(
    terminal: Terminal,
    turn: TurnOptions,
    session: str | None = option("ID", "Go on with a session that the daemon stores."),
) -> None:
    """Hold a conversation, one request a line.

    /right and /wrong mark a decision, /clear forgets the conversation, and /exit leaves.
    """
    if session is not None and not turn.remote.is_wanted:
        message = "--session needs a daemon, which is what stores sessions."
        raise TercelConfigError(message, code="E_USAGE", hint="add --daemon.")
    conversation = _conversation(terminal, turn, session)
    try:
        _converse(conversation)
    finally:
        if conversation.session_id:
            terminal.note(f"To go on from here, add --session {conversation.session_id}")


def _exit(failure: object, was_blocked: bool) -> NoReturn:
    raise typer.Exit(FAILED if failure else BLOCKED if was_blocked else 0)


def _conversation(
    terminal: Terminal, turn: TurnOptions, session: str | None = None
) -> Conversation:
    if not turn.remote.is_wanted:
        return LocalConversation(terminal, turn)
    from tercel.cli._remote import RemoteConversation

    return RemoteConversation(terminal, turn, session)


def _decide(request: str, turn: TurnOptions) -> Decision:
    chain = (turn.steps or 1) > 1
    if turn.agent is not None:
        return _decide_guarded(turn.open(), request)
    if not turn.remote.is_wanted:
        tools = turn.registry()
        return turn.router.open().decide(request, tools, chain=chain)
    from tercel.evals import RemoteRouter

    router = RemoteRouter(turn.remote.connect(), turn.router.instructions)
    return router.decide([Message("user", request)], turn.registry() or None, chain=chain)


def _decide_guarded(agent: Agent, request: str) -> Decision:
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


def _read_request(text: str | None) -> str:
    if text == "-" or (text is None and not sys.stdin.isatty()):
        text = read_stdin()
    if not text or not text.strip():
        hint = 'write tercel run "your request" --tools FILE.py, or pipe the request in.'
        raise TercelConfigError("the request is empty.", hint=hint)
    with suppress(UnicodeError):  # Under an ASCII locale, a UTF-8 argument arrives as escapes.
        text = text.encode(errors="surrogateescape").decode()
    return text.strip()


def _show_decision(terminal: Terminal, decision: Decision) -> NoReturn:
    error, is_blocked = CUT_ANSWER if decision.truncated else None, isinstance(decision, Refusal)
    status = "error" if error else "blocked" if is_blocked else "dry_run"
    text = "\n".join(map(format_call, decision.calls)) or decision.text
    terminal.report({"status": status, **asdict(decision), "error": error}, text)
    if error and not terminal.json:
        terminal.fail(error)
    _exit(error, is_blocked)


def _converse(conversation: Conversation) -> None:
    terminal = conversation.terminal
    typed, has_failed = sys.stdin.isatty(), False
    if typed:
        terminal.note(_HELP)
        conversation.prepare()
    with closing(_typed_lines(conversation) if typed else read_requests()) as lines:
        for line in map(str.strip, lines):
            if line in ("/exit", "/quit"):
                break
            if line.partition(" ")[0] in ("/right", "/wrong"):
                has_failed |= not _mark(conversation, line)
                continue
            try:
                result = _take_line(conversation, line)
            except KeyboardInterrupt as stop:
                # Whoever stops a script does not want the rest of it run.
                if not typed or isinstance(stop, Terminated) or _interrupted_an_import(stop):
                    raise
                terminal.note("Stopped.")
                continue
            if result and result.error:
                has_failed = True
                if result.error.code in _TOO_LONG and len(result.messages) > 1:
                    terminal.note("Type /clear to forget the conversation and go on.", "yellow")
    if not typed:
        _exit(has_failed or conversation.paused, conversation.was_blocked)


def _interrupted_an_import(stop: KeyboardInterrupt) -> bool:
    """A package such as numpy cannot be imported again after that, so no later turn would work."""
    frames = traceback.walk_tb(stop.__traceback__)
    return any(frame.f_code.co_name == "<module>" for frame, _ in frames)


def _mark(conversation: Conversation, line: str) -> bool:
    command, _, correction = line.partition(" ")
    try:
        if (command == "/wrong") != bool(correction):
            raise TercelConfigError(f"write /right alone, {_WRONG}.", code="E_USAGE")
        conversation.mark(correction or None)
    except TercelError as error:
        conversation.terminal.fail(error.info)
        return False
    return True


def _take_line(conversation: Conversation, line: str) -> AgentResult | None:
    terminal = conversation.terminal
    if conversation.paused and (approved := _ANSWERS.get(line.lower())) is not None:
        return conversation.answer(approved)
    if line == "/clear":
        conversation.forget()
        terminal.note("The conversation is forgotten.")
    elif line == "/help":
        terminal.note(_HELP)
    elif line:
        if conversation.paused:
            terminal.note("Not approved; taking that as a new request.", "yellow")
        return conversation.say(line)
    return None


def _typed_lines(conversation: Conversation) -> Generator[str, None, None]:
    terminal = conversation.terminal
    with suppress(ImportError):
        import readline  # noqa: F401 - importing it gives `input` editing and recall

    while True:
        try:
            with terminal.prompting():
                line = input(_APPROVAL_PROMPT if conversation.paused else ">>> ")
            yield line
        except Terminated:
            raise
        except KeyboardInterrupt:
            terminal.note(f"\n{_LEAVING}")
        except UnicodeError:
            terminal.note("That line is not in this terminal's encoding.", "yellow")
        except EOFError:
            terminal.note("")
            return
