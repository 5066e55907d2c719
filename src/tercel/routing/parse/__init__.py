"""Read a model's reply as tool calls or as an answer, whichever format the model writes.

The parser is tolerant where the meaning is certain and never guesses where it is not. It knows
the names of the tools and nothing else about them, and it evaluates nothing.

From the bottom up: `_strings` and `_reader` read values; `_envelopes` and `_formats` read calls;
`_untagged` tells a call with no tag from prose; `_scanner` walks a reply, whole or in part, for
both `parse_reply` and `AnswerStream`.
"""

from tercel.routing.parse._reply import parse_reply
from tercel.routing.parse._stream import AnswerStream
from tercel.routing.parse._types import RawCall, Reply

__all__ = ["AnswerStream", "RawCall", "Reply", "parse_reply"]
