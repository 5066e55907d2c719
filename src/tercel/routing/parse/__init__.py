"""Read a model's reply as tool calls or as an answer, whichever format the model writes.

The parser is tolerant where the meaning is certain and never guesses where it is not. It knows
the names of the tools and nothing else about them, and it evaluates nothing.
"""

from tercel.routing.parse._calls import RawCall
from tercel.routing.parse._reply import AnswerStream, Reply, parse_reply

__all__ = ["AnswerStream", "RawCall", "Reply", "parse_reply"]
