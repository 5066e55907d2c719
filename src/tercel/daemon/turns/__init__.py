"""Running a turn, whichever API asked for it. Only the daemon's routes use this."""

from tercel.daemon.turns._options import MAX_MESSAGES as MAX_MESSAGES
from tercel.daemon.turns._options import TurnOptions as TurnOptions
from tercel.daemon.turns._options import check_count as check_count
from tercel.daemon.turns._options import check_history as check_history
from tercel.daemon.turns._options import client_tool as client_tool
from tercel.daemon.turns._options import options_for as options_for
from tercel.daemon.turns._session_turn import SessionRequest as SessionRequest
from tercel.daemon.turns._transcript import from_stored as from_stored
from tercel.daemon.turns._transcript import from_wire as from_wire
from tercel.daemon.turns._transcript import to_wire as to_wire
from tercel.daemon.turns._turn import Turn as Turn
from tercel.daemon.turns._turn import call_record as call_record

__all__: list[str] = []
