"""Adding an export to a scope that may have moved on since. Forgetting wins, on either side."""

from __future__ import annotations

import graphlib
import time
from collections.abc import Mapping, Sequence

from tercel.errors import TercelConfigError
from tercel.memory._checks import ACYCLIC_TYPES, new_id
from tercel.memory._editing import add_nodes
from tercel.memory._errors import CycleError, UnknownIdError
from tercel.memory._export import Export
from tercel.memory._graph import Edge, Imported
from tercel.storage._memory import Scope
from tercel.storage._memory_edges import SUPERSEDES, EdgeRow
from tercel.storage._memory_nodes import NewNode, NodeRow


def merge(scope: Scope, export: Export) -> tuple[Imported, dict[int, str]]:
    """Also returns the text to encode for each new node. After an error, roll back."""
    gone = set(export.forgotten)
    stored = scope.nodes.named(gone.union(node.id for node in export.nodes))
    new = [n for n in export.nodes if n.id not in gone and _is_new(n, stored.get(n.id))]
    markers = [NewNode(one, time.time()) for one in sorted(gone - stored.keys())]
    texts = add_nodes(scope, [*new, *markers])
    dropped = [row.key for row in stored.values() if row.is_live and row.id in gone]
    scope.forget(dropped, erase=False)
    edges = _add_edges(scope, export.edges) if export.edges else 0
    return Imported(
        nodes=len(new), edges=edges, skipped=len(export.nodes) - len(new), forgotten=len(dropped)
    ), texts


def _is_new(node: NewNode, row: NodeRow | None) -> bool:
    if row is None:
        return True
    if row.is_live and (row.type, row.project, row.data) != (node.type, node.project, node.data):
        raise TercelConfigError(
            f"the node {node.id} in the export differs from the stored one.",
            hint='nodes never change: give it a new id, and a "supersedes" edge to the old one.',
        )
    return False


def _add_edges(scope: Scope, edges: Sequence[Edge]) -> int:
    ends = scope.nodes.named({end for edge in edges for end in (edge.from_id, edge.to_id)})
    stored = scope.edges.all()
    taken, links = {row.id for row in stored}, {row[1:] for row in stored}
    new = []
    for edge in edges:
        source, target = (_end(ends, one) for one in (edge.from_id, edge.to_id))
        if source is target:
            raise CycleError(f"the export links the node {source.id} to itself.")
        link = (source.key, target.key, edge.type)
        if link not in links and (edge.type == SUPERSEDES or (source.is_live and target.is_live)):
            new.append(EdgeRow(new_id("edge") if edge.id in taken else edge.id, *link))
            taken.add(new[-1].id)
            links.add(link)
    for kind in {row.type for row in new}.intersection(ACYCLIC_TYPES):
        _refuse_cycle([row for row in (*stored, *new) if row.type == kind], ends)
    scope.edges.add(new)
    return len(new)


def _end(ends: Mapping[str, NodeRow], node_id: str) -> NodeRow:
    if node_id not in ends:
        raise UnknownIdError(f"an edge names the node {node_id}, which the export does not have.")
    return ends[node_id]


def _refuse_cycle(edges: Sequence[EdgeRow], ends: Mapping[str, NodeRow]) -> None:
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for edge in edges:
        sorter.add(edge.source, edge.target)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        keys = set(error.args[1])
        named = min(row.id for row in ends.values() if row.key in keys)
        raise CycleError(
            f'the export\'s "{edges[0].type}" edges would form a cycle through the node {named}.'
        ) from None
