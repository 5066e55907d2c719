"""Tools: from a function or a JSON Schema to a validated, timed call.

The names outside `__all__` are for tercel's other packages.
"""

from tercel.tools._callables import Injected
from tercel.tools._callables import peel as peel
from tercel.tools._execute import CANCEL_AT_TIMEOUT as CANCEL_AT_TIMEOUT
from tercel.tools._execute import UNKNOWN_EFFECT as UNKNOWN_EFFECT
from tercel.tools._execute import execute
from tercel.tools._execute import held_back as held_back
from tercel.tools._json import SURROGATE as SURROGATE
from tercel.tools._json import NotPlainError as NotPlainError
from tercel.tools._json import cut as cut
from tercel.tools._json import describe_exception as describe_exception
from tercel.tools._json import equal as equal
from tercel.tools._json import jsonable as jsonable
from tercel.tools._json import plain as plain
from tercel.tools._json import render_result as render_result
from tercel.tools._json import show as show
from tercel.tools._json import show_all as show_all
from tercel.tools._load import load_tools
from tercel.tools._load import run_module as run_module
from tercel.tools._registry import Registry
from tercel.tools._registry import defaults_of as defaults_of
from tercel.tools._registry import injected_values as injected_values
from tercel.tools._registry import is_same_call as is_same_call
from tercel.tools._registry import read_context as read_context
from tercel.tools._registry import with_defaults as with_defaults
from tercel.tools._registry import without_repeats as without_repeats
from tercel.tools._tool import Signature as Signature
from tercel.tools._tool import Tool, ToolLike, as_tool, tiny_tool, tool
from tercel.tools._tool import aliased as aliased
from tercel.tools._tool import declared as declared
from tercel.tools._tool import no_function as no_function
from tercel.tools._tool import read_signature as read_signature

__all__ = [
    "Injected",
    "Registry",
    "Tool",
    "ToolLike",
    "as_tool",
    "execute",
    "load_tools",
    "tiny_tool",
    "tool",
]
