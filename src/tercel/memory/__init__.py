"""A graph of things to remember, searched by words, by meaning and along its edges."""

from tercel.errors import NotFoundError
from tercel.memory._editing import CycleError
from tercel.memory._graph import Edge, Graph, Imported, Node, Traces
from tercel.memory._memory import Memory

__all__ = ["CycleError", "Edge", "Graph", "Imported", "Memory", "Node", "NotFoundError", "Traces"]
