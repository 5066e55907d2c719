"""Running the model: grammars, drafts and the decoder. Only this stage uses a backend."""

from tercel.routing.decode._asking import Answer, Asker, ask_yes_or_no
from tercel.routing.decode._calls import write_calls_for
from tercel.routing.decode._grammar import value_constraint
from tercel.routing.decode._passes import (
    CallOdds,
    Draft,
    Event,
    answer_stream,
    as_request,
    constrained_pass,
    form_for,
    free_pass,
    is_constrained,
    with_hidden,
    with_repairs,
)

__all__ = [
    "Answer",
    "Asker",
    "CallOdds",
    "Draft",
    "Event",
    "answer_stream",
    "as_request",
    "ask_yes_or_no",
    "constrained_pass",
    "form_for",
    "free_pass",
    "is_constrained",
    "value_constraint",
    "with_hidden",
    "with_repairs",
    "write_calls_for",
]
