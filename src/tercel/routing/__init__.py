"""The router: shortlist, prompt, constrained decoding, parsing, coercion and the decision."""

from tercel.routing._decision import Decision
from tercel.routing._explanation import Explanation
from tercel.routing._router import Router

__all__ = ["Decision", "Explanation", "Router"]
