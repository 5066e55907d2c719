"""The way in. It imports nothing slow, so that Ctrl-C never finds it unready."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress

# What lasts as long as the process. Collecting a context manager would run its clean-up.
_until_exit = ExitStack()


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP. It stops a turn as Ctrl-C does, and ends a chat too."""


def main(args: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code.

    Without `args` it reads `sys.argv` and takes the process for its own. Stdout stays guarded
    afterwards, since a tool that timed out, or an exit handler, may still print. Before and after
    the command, where there is nothing to undo, Ctrl-C ends the process at once.
    """
    owns_ctrl_c = args is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if owns_ctrl_c:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from tercel._effects import wait_for_effects
    from tercel.cli._app import INTERRUPTED, run_command

    if args is not None:  # The process's exit waits for side effects.
        with ExitStack() as cleanup:
            return run_command(list(args), cleanup, nullcontext())
    interruptible = _raising_on_ctrl_c if owns_ctrl_c else nullcontext[None]
    received: list[int] = []
    code: int | None = None

    def terminate(number: int, _frame: object) -> None:
        received.append(number)
        if code is None and len(received) == 1:
            raise Terminated

    endings = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    # One that is ignored is meant to be, as under nohup.
    handled = [number for number in endings if signal.getsignal(number) is signal.SIG_DFL]
    with suppress(Terminated):
        for number in handled:
            signal.signal(number, terminate)
        code = run_command(sys.argv[1:], _until_exit, interruptible())
    with interruptible():
        has_settled = wait_for_effects()
    for number in handled:
        signal.signal(number, signal.SIG_DFL)
    if received:
        signal.raise_signal(received[0])
    return code if has_settled and code is not None else INTERRUPTED


@contextmanager
def _raising_on_ctrl_c() -> Iterator[None]:
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
