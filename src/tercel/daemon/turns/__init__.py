"""Running a turn, whichever API asked for it. Only the daemon's routes use this."""

from tercel.daemon.turns._history_checks import History, check_preface
from tercel.daemon.turns._options import (
    check_history,
    check_results,
    check_tools,
    client_tool,
    continued,
    marks_to_keep,
    options_for,
)
from tercel.daemon.turns._run_turn import call_record, guard_records, play
from tercel.daemon.turns._session_turn import SessionTurn, new_session_id
from tercel.daemon.turns._transcript import as_history, from_wire, to_wire, unanswered

__all__ = [
    "History",
    "SessionTurn",
    "as_history",
    "call_record",
    "check_history",
    "check_preface",
    "check_results",
    "check_tools",
    "client_tool",
    "continued",
    "from_wire",
    "guard_records",
    "marks_to_keep",
    "new_session_id",
    "options_for",
    "play",
    "to_wire",
    "unanswered",
]
