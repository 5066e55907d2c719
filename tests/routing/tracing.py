"""Grounding one call on a fixed day, which `Router` cannot be given."""

from datetime import date

from tercel import Message
from tercel.routing.ground import passages, request_start, trace_call
from tercel.tools import Tool

TODAY = date(2027, 3, 10)  # A Wednesday.
TEXT, WHOLE, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
DATE, TIME = TEXT | {"format": "date"}, TEXT | {"format": "time"}
DATETIME = TEXT | {"format": "date-time"}
_TYPES = {str: TEXT, int: WHOLE, float: NUMBER, bool: {"type": "boolean"}}


def ground(*args, **schemas):
    """The arguments that `trace` keeps."""
    return trace(*args, **schemas).arguments


def trace(request, written, optional=(), odds=0.1, **schemas):
    """A parameter with no schema has its value's type."""
    properties = {name: _TYPES.get(type(value), {}) for name, value in written.items()} | schemas
    required = [name for name in properties if name not in optional]
    tool = Tool("act", parameters={"properties": properties, "required": required})
    conversation = [Message("user", request)] if isinstance(request, str) else request
    found = passages(conversation, request_start(conversation), TODAY)
    return trace_call(tool, written, dict.fromkeys(written, odds), found, (), is_implied)


def is_implied(parameter, value, odds):
    """Stands in for the model's check."""
    return odds >= 0.5


def with_result(request, result):
    return [Message("user", request), Message("assistant"), Message("tool", result)]


def after(earlier, request):
    return [Message("user", earlier), Message("assistant", "Done."), Message("user", request)]
