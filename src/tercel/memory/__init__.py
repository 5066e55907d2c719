"""A graph of things to remember, searched by words, by meaning and along its edges."""

from tercel.errors import NotFoundError
from tercel.memory._graph import CycleError, Edge, Graph, Imported, Node, Traces
from tercel.memory._graph import scope_name as scope_name
from tercel.memory._memory import Memory
from tercel.memory._memory import cover_sessions as cover_sessions
from tercel.memory._reminder import Reminder as Reminder
from tercel.storage import Trace

__all__ = [
    "CycleError",
    "Edge",
    "Graph",
    "Imported",
    "Memory",
    "Node",
    "NotFoundError",
    "Trace",
    "Traces",
]
