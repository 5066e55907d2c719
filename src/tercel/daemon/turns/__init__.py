"""Running a turn, whichever API asked for it. Only the daemon's routes use this."""

from tercel.daemon.turns._options import (
    TurnOptions,
    check_history,
    check_items,
    check_results,
    check_tools,
    client_tool,
    continued,
    options_for,
)
from tercel.daemon.turns._run_turn import NewTurn, ResumedTurn, TurnResult, call_record, run_turn
from tercel.daemon.turns._session_turn import SessionTurn, new_session_id
from tercel.daemon.turns._transcript import as_history, from_wire, to_wire, unanswered

__all__ = [
    "NewTurn",
    "ResumedTurn",
    "SessionTurn",
    "TurnOptions",
    "TurnResult",
    "as_history",
    "call_record",
    "check_history",
    "check_items",
    "check_results",
    "check_tools",
    "client_tool",
    "continued",
    "from_wire",
    "new_session_id",
    "options_for",
    "run_turn",
    "to_wire",
    "unanswered",
]
