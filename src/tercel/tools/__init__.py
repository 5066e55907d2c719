"""Tools: from a function or a JSON Schema to a validated, timed call."""

from tercel.tools._decorator import tiny_tool, tool
from tercel.tools._execute import execute
from tercel.tools._hints import Injected
from tercel.tools._load import load_tools
from tercel.tools._registry import Registry
from tercel.tools._render import cut as cut
from tercel.tools._render import describe_exception as describe_exception
from tercel.tools._render import jsonable as jsonable
from tercel.tools._render import render_result as render_result
from tercel.tools._tool import Tool, ToolLike, as_tool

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
