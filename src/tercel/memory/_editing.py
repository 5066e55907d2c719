"""Changes to one scope. The caller holds its lock, so what is checked here stays true."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence

from tercel.errors import NotFoundError, TercelConfigError
from tercel.memory._checks import ACYCLIC_TYPES, new_id
from tercel.memory._graph import Edge
from tercel.storage import EdgeRow, NewNode, NodeRow, Scope, batches, text_of
from tercel.wire.hawk import is_valid_id


class UnknownIdError(NotFoundError, TercelConfigError):
    """No such node or edge. One that is forgotten, or another scope's, is told no differently."""


class CycleError(TercelConfigError):
    """An edge would close a cycle, and its type allows none."""

    code = "E_CYCLE"


def find_node(scope: Scope, node_id: str, *, or_forgotten: bool = False) -> NodeRow:
    row = scope.nodes.named([node_id]).get(node_id) if _is_id("node", node_id) else None
    if row is None or not (row.is_live or or_forgotten):
        raise _not_found("node", node_id, scope)
    return row


def add_nodes(scope: Scope, new: Sequence[NewNode]) -> dict[int, str]:
    """Store and index `new`. Returns the text to encode for each key."""
    texts = {}
    for batch in batches(new):
        keys, indexed = scope.nodes.add(batch), {}
        for node in batch:
            if node.data:
                texts[keys[node.id]] = text_of(node.data)
                indexed[keys[node.id]] = node.type, node.project, node.data
        if indexed:
            scope.text.add(indexed)
    return texts


def add_edge(scope: Scope, source: NodeRow, target: NodeRow, kind: str) -> Edge:
    if source.key == target.key:
        raise CycleError(f"the node {source.id} cannot be linked to itself.")
    if (edge := scope.edges.find(source.key, target.key, kind)) is None:
        paths = scope.edges.leading_to([source.key], kind) if kind in ACYCLIC_TYPES else []
        if any(start == target.key for start, _ in paths):
            raise CycleError(
                f'"{kind}" edges already lead from {target.id} to {source.id}, '
                "and may not form a cycle.",
                hint='unlink one of them, or use "relates_to".',
            )
        edge = EdgeRow(new_id("edge"), source.key, target.key, kind)
        scope.edges.add([edge])
    return Edge(edge.id, source.id, target.id, kind)


def remove_edge(scope: Scope, edge_id: str) -> None:
    if not (_is_id("edge", edge_id) and scope.edges.remove(edge_id)):
        raise _not_found("edge", edge_id, scope)


def _is_id(kind: str, value: object) -> bool:
    if not isinstance(value, str):
        raise TercelConfigError(
            f"the {kind}'s id must be text, not {type(value).__name__}.", hint=f"pass {kind}.id."
        )
    return is_valid_id(value)


def _not_found(kind: str, given: str, scope: Scope) -> UnknownIdError:
    return UnknownIdError(f"there is no {kind} {reprlib.repr(given)} in the scope {scope.name!r}.")
