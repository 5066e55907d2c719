"""Running a turn, whichever API asked for it. Only the daemon's routes use this."""

from tercel.daemon.turns._options import TurnOptions as TurnOptions
from tercel.daemon.turns._options import check_history as check_history
from tercel.daemon.turns._options import check_items as check_items
from tercel.daemon.turns._options import check_prompt as check_prompt
from tercel.daemon.turns._options import check_results as check_results
from tercel.daemon.turns._options import check_tools as check_tools
from tercel.daemon.turns._options import client_tool as client_tool
from tercel.daemon.turns._options import options_for as options_for
from tercel.daemon.turns._run_turn import NewTurn as NewTurn
from tercel.daemon.turns._run_turn import TurnResult as TurnResult
from tercel.daemon.turns._run_turn import call_record as call_record
from tercel.daemon.turns._run_turn import run_turn as run_turn
from tercel.daemon.turns._session_turn import SessionTurn as SessionTurn
from tercel.daemon.turns._session_turn import new_session_id as new_session_id
from tercel.daemon.turns._session_turn import no_session as no_session
from tercel.daemon.turns._transcript import from_stored as from_stored
from tercel.daemon.turns._transcript import from_wire as from_wire
from tercel.daemon.turns._transcript import to_wire as to_wire

__all__: list[str] = []
