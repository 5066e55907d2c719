"""What a user's message does to the stored facts. The run's own model judges."""

from __future__ import annotations

from dataclasses import dataclass

from tercel.backends import Backend
from tercel.routing import aside_prompt, ask_yes_or_no

TURN_KEY = "memory_turn"

# In log-odds. The model leans to no, and a wrong yes loses nothing: a superseded fact is kept.
_REPLACES = -0.25
_REPLACES_IN_UPDATE = -0.75
_SURELY = 1.5
_TELLS = -3.0


@dataclass(frozen=True)
class Turn:
    """What the memory's tools know of the run that calls them."""

    request: str
    backend: Backend
    is_update: bool = False  # The user has said that some fact has changed.

    def replaces(self, old: str, new: str, *, surely: bool = False) -> bool:
        least = _REPLACES_IN_UPDATE if self.is_update else _REPLACES
        bar = _SURELY if surely else least * self.backend.capabilities.odds
        return self._log_odds("replaces", Old=old, New=new) > bar

    def tells_a_fact(self) -> bool:
        bar = _TELLS * self.backend.capabilities.odds
        return self._log_odds("tells", Message=self.request) > bar

    def _log_odds(self, aside: str, **lines: str) -> float:
        asked = "\n".join(f"{name}: {' '.join(text.split())}" for name, text in lines.items())
        return ask_yes_or_no(self.backend, aside_prompt(aside, asked)).log_odds
