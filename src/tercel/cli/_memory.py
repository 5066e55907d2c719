"""`tercel memory`: the memory graph, straight from its database."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tercel._files import write_whole
from tercel.cli._command import JsonFlag, add_command, from_variable
from tercel.cli._streams import read_stdin
from tercel.cli._terminal import Terminal
from tercel.errors import TercelConfigError

if TYPE_CHECKING:
    from tercel.memory import Graph, Memory

NodeId = Annotated[str, typer.Argument(metavar="ID", help="A node's id.")]
Limit = Annotated[int, typer.Option(metavar="N", help="The most nodes to show.")]
Depth = Annotated[int, typer.Option(metavar="N", help="How many edges to follow.")]
OnlyType = Annotated[str | None, typer.Option("--type", metavar="TYPE", help="Only this type.")]
Project = Annotated[str | None, typer.Option(metavar="NAME", help="The project within the scope.")]
DatabaseUrl = Annotated[
    str | None, from_variable("--db", "URL", "TERCEL_DB", "A SQLite file or a PostgreSQL URL.")
]


@dataclass(frozen=True)
class Place:
    database: DatabaseUrl = None
    scope: Annotated[
        str | None, typer.Option(metavar="NAME", help='Whose memory. By default "project".')
    ] = None

    def open(self) -> Memory:
        from tercel.memory import Memory

        named: dict[str, Any] = {} if self.scope is None else {"scope": self.scope}
        return Memory(self.database, **named)


@dataclass(frozen=True)
class Common(Place):
    """The options of every command here."""

    as_json: JsonFlag = False


def remember(
    terminal: Terminal,
    content: Annotated[str, typer.Argument(metavar="TEXT", help='The fact, or "-" for stdin.')],
    place: Common,
    kind: Annotated[
        str, typer.Option("--type", metavar="TYPE", help="Such as fact, preference or bug.")
    ] = "decision",
    summary: Annotated[str | None, typer.Option(metavar="TEXT", help="Searched too.")] = None,
    tags: Annotated[str | None, typer.Option(metavar="A,B", help="Searched too.")] = None,
    project: Project = None,
    supersedes: Annotated[
        str | None, typer.Option(metavar="ID", help="The node that this one replaces.")
    ] = None,
) -> None:
    """Store a fact, and print its id."""
    text = read_stdin().strip() if content == "-" else content
    with place.open() as memory:
        node = memory.remember(
            text, kind, summary=summary, tags=tags, project=project, supersedes=supersedes
        )
    terminal.report(node, node.id)


def recall(
    terminal: Terminal,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="A question, or some words.")],
    place: Common,
    limit: Limit = 10,
    depth: Depth = 2,
    kind: OnlyType = None,
    project: Project = None,
) -> None:
    """Show the facts that fit a query, the best first."""
    with place.open() as memory:
        _show(terminal, memory.recall(query, limit=limit, depth=depth, type=kind, project=project))


def browse(
    terminal: Terminal,
    place: Common,
    limit: Limit = 50,
    offset: Annotated[int, typer.Option(metavar="N", help="How many nodes to pass over.")] = 0,
    kind: OnlyType = None,
    project: Project = None,
) -> None:
    """Show the latest facts."""
    with place.open() as memory:
        graph = memory.browse(limit=limit, offset=offset, type=kind, project=project)
    _show(terminal, graph)
    if graph.truncated and not terminal.json:
        terminal.note(f"There are more: add --offset {offset + limit}.")


def subgraph(
    terminal: Terminal, node: NodeId, place: Common, depth: Depth = 2, limit: Limit = 200
) -> None:
    """Show a fact and those linked to it."""
    with place.open() as memory:
        _show(terminal, memory.subgraph(node, depth=depth, limit=limit))


def link(
    terminal: Terminal,
    from_id: Annotated[str, typer.Argument(metavar="FROM", help="A node's id.")],
    to_id: Annotated[str, typer.Argument(metavar="TO", help="Another node's id.")],
    place: Common,
    kind: Annotated[
        str, typer.Option("--type", metavar="TYPE", help="Such as supersedes or part_of.")
    ] = "relates_to",
) -> None:
    """Add an edge, and print its id."""
    with place.open() as memory:
        edge = memory.link(from_id, to_id, kind)
    terminal.report(edge, edge.id)


def unlink(
    terminal: Terminal,
    edge: Annotated[str, typer.Argument(metavar="ID", help="An edge's id.")],
    place: Common,
) -> None:
    """Remove an edge."""
    with place.open() as memory:
        memory.unlink(edge)
    terminal.report({"unlinked": edge}, f"Unlinked {edge}.")


def forget(
    terminal: Terminal,
    place: Common,
    node: Annotated[str | None, typer.Argument(metavar="ID", help="A node's id.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every node of --scope.")] = False,
    erase: Annotated[
        bool, typer.Option("--erase", help="Remove the text from the database too.")
    ] = False,
    turns: Annotated[
        bool, typer.Option("--turns", help="With --erase, the text of the turns that told it too.")
    ] = False,
) -> None:
    """Forget a fact, for good."""
    if everything == (node is not None) or (everything and place.scope is None):
        raise TercelConfigError("give either a node's id, or --all with --scope NAME.")
    with place.open() as memory:
        if node is None:
            memory.forget_all(scope=memory.scope, erase=erase, turns=turns)
        else:
            memory.forget(node, erase=erase, turns=turns)
        left = memory.traces(node).turns if erase else []
    done = {"forgotten": node, "scope": memory.scope, "erased": erase}
    what = node or f"the scope {memory.scope!r}"
    done_text = f"{'Erased' if erase else 'Forgot'} {what}."
    terminal.report(done | {"turns": [turn._asdict() for turn in left]}, done_text)
    if left and not terminal.json:
        terminal.note("These turns still hold its text. To erase them too, add --turns.")
        prompts = [(turn.session_id, " ".join(turn.prompt.split())) for turn in left]
        terminal.print_table(("SESSION", "PROMPT"), prompts)


def scopes(terminal: Terminal, place: Common) -> None:
    """Count the facts in each scope."""
    with place.open() as memory:
        sizes = {name: n for name, n in memory.scopes().items() if place.scope in (None, name)}
    if terminal.json:
        terminal.print_json({"scopes": sizes})
    else:
        terminal.print_table(("SCOPE", "NODES"), [(name, str(n)) for name, n in sizes.items()])


def export(
    terminal: Terminal,
    place: Common,
    file: Annotated[Path | None, typer.Argument(metavar="FILE", help="By default stdout.")] = None,
) -> None:
    """Write one scope as JSON."""
    with place.open() as memory:
        data = memory.export()
    if file is None:
        terminal.print(json.dumps(data, indent=None if terminal.json else 2))
        return
    text = json.dumps(data, indent=2, ensure_ascii=False)
    # A lone surrogate becomes the same escape that JSON has for it.
    write_whole(file, f"{text}\n".encode(errors="backslashreplace"))
    counts = {"nodes": len(data["nodes"]), "edges": len(data["edges"])}
    terminal.report(counts, "Exported {nodes} nodes and {edges} edges.".format(**counts))


def import_file(
    terminal: Terminal,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="An export.")],
    place: Common,
) -> None:
    """Add an export: all of it, or after an error nothing."""
    with place.open() as memory:
        done = memory.import_(file, scope=place.scope)
    text = f"Imported {done.nodes} nodes and {done.edges} edges"
    terminal.report(done, f"{text}; skipped {done.skipped} nodes, and forgot {done.forgotten}.")


def reindex(terminal: Terminal, place: Common) -> None:
    """Make the vectors that are missing, as after a change of encoder."""
    with place.open() as memory:
        count = memory.reindex()
    terminal.report({"encoded": count}, f"Encoded {count} nodes.")


def _show(terminal: Terminal, graph: Graph) -> None:
    if terminal.json:
        terminal.print_json(graph)
        return
    if not graph.nodes:
        terminal.note("Nothing was found.")
        return
    nodes = [
        (node.id, node.type + " (superseded)" * node.superseded, " ".join(node.content.split()))
        for node in graph.nodes
    ]
    terminal.print_table(("NODE", "TYPE", "CONTENT"), nodes)
    if graph.edges:
        terminal.print()
        edges = [(edge.id, edge.from_id, edge.type, edge.to_id) for edge in graph.edges]
        terminal.print_table(("EDGE", "FROM", "TYPE", "TO"), edges)


app = typer.Typer(help="Remember, recall and forget facts.", rich_markup_mode=None)
for _command in (remember, recall, subgraph, link, unlink, forget, scopes, export, reindex):
    add_command(app, _command.__name__, _command)
add_command(app, "list", browse)
add_command(app, "import", import_file)
