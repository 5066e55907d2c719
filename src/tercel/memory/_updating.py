"""Whether what a user says takes the place of a stored fact. The run's own model judges."""

from __future__ import annotations

from dataclasses import dataclass

from tercel.backends import Backend, escape
from tercel.messages import Message
from tercel.routing import Prompt, ask_yes_or_no

TURN_KEY = "memory_turn"

# In log-odds. The model leans to no, and a superseded fact is kept in any case.
_REPLACES = -0.25
_SURELY = 1.5
_TASK = (
    "Does the new message give another value for the very same thing, so that the old fact is no "
    "longer true? Answer Yes or No."
)
_EXAMPLES = (
    ("My desk is on floor 2", "my desk is on floor 5 now", "Yes"),
    ("My office key is blue", "My shed key is red", "No"),
    ("I play the flute", "I play the drums", "No"),
    ("My aunt Vera is a nurse in Cork", "Vera has moved to Galway", "Yes"),
    ("The boat's code is 55", "I got rid of the boat, so drop its code", "No"),
    ("The choir meets at 7", "The choir meets at 8", "Yes"),
)


@dataclass(frozen=True)
class Turn:
    """What the memory's tools know of the run that calls them."""

    request: str
    backend: Backend

    def replaces(self, old: str, new: str, *, surely: bool = False) -> bool:
        messages = [Message("system", _TASK)]
        for *pair, answer in _EXAMPLES:
            messages += [_asking(*pair), Message("assistant", answer)]
        prompt = Prompt((*messages, _asking(old, new)), (messages[-2].content,), public=1)
        bar = _SURELY if surely else _REPLACES * self.backend.capabilities.odds
        return ask_yes_or_no(self.backend, prompt).log_odds > bar


def _asking(old: str, new: str) -> Message:
    old, new = (escape(" ".join(text.split())) for text in (old, new))
    return Message("user", f"Old: {old}\nNew: {new}")
