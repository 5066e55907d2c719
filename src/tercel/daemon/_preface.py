"""What a chat sets before its prompt, `messages` and `system_prompt`, put to the orbitals."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tercel._runtime import wait
from tercel.daemon._history import History, OwnWords
from tercel.daemon._terms import Terms
from tercel.guards import TurnState
from tercel.guards._turn import new_id
from tercel.messages import Message
from tercel.wire._hawk import ChatRequest


def check_preface(
    terms: Terms,
    request: ChatRequest,
    given: Sequence[Message],
    own_words: OwnWords,
    session_id: str | None = None,
) -> tuple[Terms, list[Message]]:
    """`terms` and the history `given`, as the model may read them and a pause may keep them.

    Only the `system_prompt` that `request` itself has is checked: one from a pause has been.
    """
    atom, instructions = terms.engine.atom, request.system_prompt
    if not (given or instructions) or not (atom.input_orbitals or atom.result_orbitals):
        return terms, list(given)
    history = History(terms.engine, TurnState(new_id(), session_id or new_id()), own_words)
    if instructions:
        terms = terms.with_instructions(wait(history.passed(instructions)))
    if given:
        wait(history.admit_before(given, request.prompt))
    objections = tuple(one for one in history.verdicts if one.action != "allow")
    return replace(terms, objections=objections), history.messages
