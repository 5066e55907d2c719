"""What a user's message does to the stored facts. The run's own model judges."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tercel.backends import Backend, escape
from tercel.messages import Message
from tercel.routing import Prompt, ask_yes_or_no

TURN_KEY = "memory_turn"

# In log-odds. The model leans to no, and a wrong yes loses nothing: a superseded fact is kept.
_REPLACES = -0.25
_REPLACES_IN_UPDATE = -0.75
_SURELY = 1.5
_TELLS = -3.0
_REPLACING = (
    "Does the new message give another value for the very same thing, so that the old fact is no "
    "longer true? Answer Yes or No.",
    ("Old: My desk is on floor 2\nNew: my desk is on floor 5 now", "Yes"),
    ("Old: My office key is blue\nNew: My shed key is red", "No"),
    ("Old: I play the flute\nNew: I play the drums", "No"),
    ("Old: My aunt Vera is a nurse in Cork\nNew: Vera has moved to Galway", "Yes"),
    ("Old: The boat's code is 55\nNew: I got rid of the boat, so drop its code", "No"),
    ("Old: The choir meets at 7\nNew: The choir meets at 8", "Yes"),
)
_TELLING = (
    "Does the message tell the assistant a new fact to keep? Answer Yes or No.",
    ("Message: hold on to this, the shed key is red", "Yes"),
    ("Message: order my usual from the bakery", "No"),
    ("Message: The choir meets at 8 these days", "Yes"),
    ("Message: which floor is my desk on", "No"),
    ("Message: I'm bored, suggest something for tonight", "No"),
    ("Message: Vera's landlord is Mr Quill, don't lose that", "Yes"),
    ("Message: tell my aunt that the train is late", "No"),
)


@dataclass(frozen=True)
class Turn:
    """What the memory's tools know of the run that calls them."""

    request: str
    backend: Backend
    is_update: bool = False  # The user has said that some fact has changed.

    def replaces(self, old: str, new: str, *, surely: bool = False) -> bool:
        least = _REPLACES_IN_UPDATE if self.is_update else _REPLACES
        bar = _SURELY if surely else least * self.backend.capabilities.odds
        return self._log_odds(*_REPLACING, Old=old, New=new) > bar

    def tells_a_fact(self) -> bool:
        bar = _TELLS * self.backend.capabilities.odds
        return self._log_odds(*_TELLING, Message=self.request) > bar

    def _log_odds(self, task: str, *examples: Sequence[str], **lines: str) -> float:
        messages = [Message("system", task)]
        for asked, answer in examples:
            messages += [Message("user", asked), Message("assistant", answer)]
        asked = "\n".join(f"{name}: {' '.join(text.split())}" for name, text in lines.items())
        prompt = Prompt((*messages, Message("user", escape(asked))), (messages[-2].content,), 1)
        return ask_yes_or_no(self.backend, prompt).log_odds
