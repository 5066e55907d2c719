"""`tercel memory`: the memory graph, straight from its database."""

from __future__ import annotations

import json
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tercel._files import json_lines, write_whole
from tercel.cli._app import argument, flag, from_variable, group, option
from tercel.cli._terminal import Terminal, read_stdin
from tercel.errors import TercelConfigError

if TYPE_CHECKING:
    from tercel.memory import Graph, Memory

DATABASE = from_variable("TERCEL_DB", "URL", "A SQLite file or a PostgreSQL URL.", "--db")
_DEPTH = option("N", "How many edges to follow.", default=2)
_ONLY_TYPE = option("TYPE", "Only this type.", "--type")
_PROJECT = option("NAME", "The project within the scope.")
_LIMIT = "The most nodes to show."


@dataclass(frozen=True)
class Place:
    resources: ExitStack
    database: str | None = DATABASE
    scope: str | None = option("NAME", 'Whose memory. By default "project".')

    @cached_property
    def memory(self) -> Memory:
        from tercel.memory import Memory

        named: dict[str, Any] = {} if self.scope is None else {"scope": self.scope}
        return self.resources.enter_context(Memory(self.database, **named))


def remember(
    terminal: Terminal,
    place: Place,
    content: str = argument("TEXT", 'The fact, or "-" for stdin.'),
    kind: str = option("TYPE", "Such as fact, preference or bug.", "--type", default="decision"),
    summary: str | None = option("TEXT", "Searched too."),
    tags: str | None = option("A,B", "Searched too."),
    project: str | None = _PROJECT,
    supersedes: str | None = option("ID", "The node that this one replaces."),
) -> None:
    """Store a fact, and print its id."""
    text = read_stdin().strip() if content == "-" else content
    node = place.memory.remember(
        text, kind, summary=summary, tags=tags, project=project, supersedes=supersedes
    )
    terminal.report(node, node.id)


def recall(
    terminal: Terminal,
    place: Place,
    query: str = argument("QUERY", "A question, or some words."),
    limit: int = option("N", _LIMIT, default=10),
    depth: int = _DEPTH,
    kind: str | None = _ONLY_TYPE,
    project: str | None = _PROJECT,
) -> None:
    """Show the facts that fit a query, the best first."""
    graph = place.memory.recall(query, limit=limit, depth=depth, type=kind, project=project)
    _show(terminal, graph)


def browse(
    terminal: Terminal,
    place: Place,
    limit: int = option("N", _LIMIT, default=50),
    offset: int = option("N", "How many nodes to pass over.", default=0),
    kind: str | None = _ONLY_TYPE,
    project: str | None = _PROJECT,
) -> None:
    """Show the latest facts."""
    graph = place.memory.browse(limit=limit, offset=offset, type=kind, project=project)
    _show(terminal, graph)
    if graph.truncated and not terminal.json:
        terminal.note(f"There are more: add --offset {offset + limit}.")


def subgraph(
    terminal: Terminal,
    place: Place,
    node: str = argument("ID", "A node's id."),
    depth: int = _DEPTH,
    limit: int = option("N", _LIMIT, default=200),
) -> None:
    """Show a fact and those linked to it."""
    _show(terminal, place.memory.subgraph(node, depth=depth, limit=limit))


def link(
    terminal: Terminal,
    place: Place,
    from_id: str = argument("FROM", "A node's id."),
    to_id: str = argument("TO", "Another node's id."),
    kind: str = option("TYPE", "Such as supersedes or part_of.", "--type", default="relates_to"),
) -> None:
    """Add an edge, and print its id."""
    edge = place.memory.link(from_id, to_id, kind)
    terminal.report(edge, edge.id)


def unlink(terminal: Terminal, place: Place, edge: str = argument("ID", "An edge's id.")) -> None:
    """Remove an edge."""
    place.memory.unlink(edge)
    terminal.report({"unlinked": edge}, f"Unlinked {edge}.")


def forget(
    terminal: Terminal,
    place: Place,
    node: str | None = argument("ID", "A node's id.", None),
    everything: bool = flag("--all", "Every node of --scope."),
    erase: bool = flag("--erase", "Remove the text from the database too."),
    turns: bool = flag("--turns", "With --erase, the text of the turns that told it too."),
) -> None:
    """Forget a fact, for good."""
    if everything == (node is not None) or (everything and place.scope is None):
        raise TercelConfigError("give either a node's id, or --all with --scope NAME.")
    memory = place.memory
    if node is None:
        memory.forget_all(scope=memory.scope, erase=erase, turns=turns)
    else:
        memory.forget(node, erase=erase, turns=turns)
    left = memory.traces(node).turns if erase else []
    done = {"forgotten": node, "scope": memory.scope, "erased": erase, "turns": left}
    what = node or f"the scope {memory.scope!r}"
    terminal.report(done, f"{'Erased' if erase else 'Forgot'} {what}.")
    if left and not terminal.json:
        terminal.note("These turns still hold its text. To erase them too, add --turns.")
        terminal.print_table(("SESSION", "PROMPT"), [(one.session_id, one.prompt) for one in left])


def scopes(terminal: Terminal, place: Place) -> None:
    """Count the facts in each scope."""
    sizes = {name: n for name, n in place.memory.scopes().items() if place.scope in (None, name)}
    if terminal.json:
        terminal.print_json({"scopes": sizes})
    else:
        terminal.print_table(("SCOPE", "NODES"), [(name, str(n)) for name, n in sizes.items()])


def export(
    terminal: Terminal,
    place: Place,
    file: Path | None = argument("FILE", "By default stdout.", None),
) -> None:
    """Write one scope as JSON."""
    data = place.memory.export()
    if file is None:
        terminal.print(json.dumps(data, indent=None if terminal.json else 2))
        return
    write_whole(file, json_lines([data], indent=2))
    counts = {"nodes": len(data["nodes"]), "edges": len(data["edges"])}
    terminal.report(counts, "Exported {nodes} nodes and {edges} edges.".format(**counts))


def import_(terminal: Terminal, place: Place, file: Path = argument("FILE", "An export.")) -> None:
    """Add an export: all of it, or after an error nothing."""
    done = place.memory.import_(file, scope=place.scope)
    text = f"Imported {done.nodes} nodes and {done.edges} edges"
    terminal.report(done, f"{text}; skipped {done.skipped} nodes, and forgot {done.forgotten}.")


def reindex(terminal: Terminal, place: Place) -> None:
    """Make the vectors that are missing, as after a change of encoder."""
    count = place.memory.reindex()
    terminal.report({"encoded": count}, f"Encoded {count} nodes.")


def _show(terminal: Terminal, graph: Graph) -> None:
    if terminal.json:
        terminal.print_json(graph)
    elif not graph.nodes:
        terminal.note("Nothing was found.")
    else:
        nodes = [(n.id, n.type + " (superseded)" * n.superseded, n.content) for n in graph.nodes]
        terminal.print_table(("NODE", "TYPE", "CONTENT"), nodes)
        if edges := [(edge.id, edge.from_id, edge.type, edge.to_id) for edge in graph.edges]:
            terminal.print()
            terminal.print_table(("EDGE", "FROM", "TYPE", "TO"), edges)


_NAMED: list[Any] = [remember, recall, subgraph, link, unlink, forget, scopes, export, reindex]
_COMMANDS = {one.__name__: one for one in _NAMED}
app = group("Remember, recall and forget facts.", {**_COMMANDS, "list": browse, "import": import_})
