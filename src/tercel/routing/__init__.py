"""The router: shortlist, prompt, constrained decoding, parsing, coercion and the decision."""

from tercel.routing._decision import Decision
from tercel.routing._explanation import CallReport, Explanation, ValueReport
from tercel.routing._router import Router

__all__ = ["CallReport", "Decision", "Explanation", "Router", "ValueReport"]
