"""Running a turn, whichever API asked for it. Only the daemon's routes use this."""

from tercel.daemon.turns._session_turn import SessionRequest as SessionRequest
from tercel.daemon.turns._transcript import MAX_MESSAGES as MAX_MESSAGES
from tercel.daemon.turns._transcript import check_history as check_history
from tercel.daemon.turns._transcript import from_stored as from_stored
from tercel.daemon.turns._transcript import from_wire as from_wire
from tercel.daemon.turns._transcript import to_wire as to_wire
from tercel.daemon.turns._turn import Turn as Turn
from tercel.daemon.turns._turn import TurnOptions as TurnOptions
from tercel.daemon.turns._turn import call_record as call_record
from tercel.daemon.turns._turn import client_tool as client_tool
from tercel.daemon.turns._turn import options_for as options_for

__all__: list[str] = []
