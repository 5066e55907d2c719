"""The way in. It imports nothing slow, so that Ctrl-C never finds it unready."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

# What lasts as long as the process. Collecting a context manager would run its clean-up.
_for_good = ExitStack()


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

    with ExitStack() as cleanup:
        code = run_command(
            sys.argv[1:] if args is None else list(args),
            _for_good if args is None else cleanup,
            _raising_on_ctrl_c() if owns_ctrl_c else nullcontext(),
        )
    if not owns_ctrl_c:  # The process's exit waits for them too.
        return code
    with _raising_on_ctrl_c():
        return code if wait_for_effects() else INTERRUPTED


@contextmanager
def _raising_on_ctrl_c() -> Iterator[None]:
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
