"""What can be known about a request before the model sees it."""

from tercel.routing.read._excerpts import excerpt, shared_words, with_excerpts
from tercel.routing.read._request import SHOW_ALL, Reading, read_request
from tercel.routing.read._vectors import encode_once

__all__ = [
    "SHOW_ALL",
    "Reading",
    "encode_once",
    "excerpt",
    "read_request",
    "shared_words",
    "with_excerpts",
]
