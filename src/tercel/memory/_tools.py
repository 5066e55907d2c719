"""A memory as tools.

A small model copies ids badly and fills in any argument that it is shown. So each everyday
tool takes one text, and the scope is injected, where the model cannot reach it. `update_fact` does
what `remember` does: without that name to choose, the model takes `forget` for a change.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from tercel.memory._graph import EDGE_TYPES, Graph, Node, scope_name
from tercel.storage import key_terms, terms
from tercel.tools import Injected, Tool

if TYPE_CHECKING:
    from tercel.memory._memory import Memory

    EdgeType = str
else:
    EdgeType = Literal[EDGE_TYPES]

_SHOWN = 5
_SHOWN_AROUND = 20
_CONSIDERED = 50
_COMPARED = 3
_MIN_RELATED = 0.25
_MAX_BARE_TERMS = 2
# A small model takes whatever it is shown for an answer, so the also-rans are left out.
_MIN_SHARE_OF_BEST = 0.6
_TIMEOUT_SECONDS = 60
_ABOUT_FORGETTING = frozenset(terms("forget told tell said say know remember memory fact"))
_CLAUSE_END = re.compile(r"[.,;:!?] |\n")
_LETTER = re.compile(r"(?<= )[A-HJ-Z]\b")
_OWNER = re.compile(r"(\w+)['’]s\b")
QUOTED = re.compile(
    r'^(?:Remembered\. )?(?:You told me: "(.*)"'
    r"|(?:Forgotten: )?\[node_\w+\] (.*)|Forgotten: (.*))$",
    re.MULTILINE,
)
"""A line of these tools' results that gives a fact, which is its last group."""

# The encoder weighs a request's topic above its verb, and a fact can be about anything. So the
# bare openings are here too, and `forget` has no topic that `remember` lacks, or it would draw the
# new facts on it.
_EXAMPLES = {
    "remember": (
        "Remember that my sister's name is Ana",
        "Remember that the spare key is under the mat",
        "Please remember I am allergic to peanuts",
        "Keep in mind that I prefer window seats",
        "Don't forget that our meeting room code is 4410",
        "Make a note that the team deploys on Tuesdays",
        "For future reference, my car is a blue Skoda",
        "Save this to your memory",
        "Remember that the server listens on port 8080",
        "Note that we chose PostgreSQL for the database",
        "Remember that the report is due on Friday",
        "Remember that I work at the library",
        "Remember that ...",
        "Keep in mind that ...",
        "Bear in mind that ...",
        "Don't forget that ...",
        "Make a note that ...",
        "Note that ...",
        "For future reference ...",
    ),
    "update_fact": (
        "The meeting room code is 5520 now",
        "Correction: my car is red, not blue",
        "We have moved the deploy to Thursdays",
        "That has changed, it is 9090 now",
        "Sorry, I meant 12",
        "Update that",
    ),
    "recall": (
        "What is my sister's name?",
        "What's my door code?",
        "Where did I put the spare key?",
        "What am I allergic to?",
        "Which seat do I prefer?",
        "When is my appointment?",
        "Who is my doctor?",
        "What did I tell you about the project?",
        "Do you remember what car I drive?",
        "What do you know about me?",
        "Where do I work?",
        "Where do I live?",
        "What do I like to eat?",
        "When is our deadline?",
        "Which database did we choose?",
        "Which port does our server use?",
    ),
    "forget": (
        "Forget our meeting room code",
        "Forget what I told you about the spare key",
        "Forget that",
        "Forget what I told you about it",
        "Delete that from your memory",
        "Remove what you know about it",
        "Forget that ...",
    ),
}


def memory_tools(memory: Memory, graph: bool) -> list[Tool]:
    tools = MemoryTools(memory, graph)
    chosen = [_tool(tools.remember), _tool(tools.update_fact)]
    chosen += [_tool(tools.recall, reads=True), _tool(tools.forget)]
    if graph:
        chosen += [_tool(tools.link), _tool(tools.unlink), _tool(tools.subgraph, reads=True)]
    return chosen


def scope_for(memory: Memory, given: object) -> str:
    """A run's scope. `None` is refused: a user's id that is lacking must not open a shared one."""
    return memory.scope if given is ... else scope_name(given)


def best_of(graph: Graph, floor: float = 0.0) -> list[Node]:
    scores = [node.score or 0.0 for node in graph.nodes]
    bar = max(floor, _MIN_SHARE_OF_BEST * max(scores, default=0.0))
    return [node for node, score in zip(graph.nodes, scores, strict=True) if score >= bar]


def one_line(node: Node) -> str:
    return " ".join(node.content.split())


def as_told(fact: str) -> str:
    """Shown a bare fact in the user's words, a model repeats its "I" and "my" as its own."""
    return f'You told me: "{fact}"'


def _tool(method: Callable[..., str], *, reads: bool = False) -> Tool:
    examples = _EXAMPLES.get(method.__name__, ())
    return Tool.from_function(
        method,
        examples=examples,
        side_effects=not reads,
        destructive=method.__name__ == "forget",
        timeout=_TIMEOUT_SECONDS,
    )


class MemoryTools:
    def __init__(self, memory: Memory, shows_ids: bool) -> None:
        self.memory = memory
        self._shows_ids = shows_ids

    def remember(
        self, content: str, memory_scope: Injected[Any] = ..., memory_turn: Injected[Any] = None
    ) -> str:
        """Save a fact that the user tells you to remember.

        Args:
            content: The whole fact as a sentence, in the user's own words.
        """
        scope, outdated = self._scope(memory_scope), []
        if memory_turn:
            content = _whole(content, memory_turn.request)
            found = self.memory.recall(content, limit=_COMPARED, depth=0, scope=scope)
            others = (n for n in best_of(found, _MIN_RELATED) if terms(n.content) != terms(content))
            # The request may say that something has changed, and only `content` what about.
            told = dict.fromkeys([content, memory_turn.request])
            outdated = [n for n in others if any(memory_turn.replaces(n.content, t) for t in told)]
        return self._store(content, outdated, scope)

    def update_fact(
        self, content: str, memory_scope: Injected[Any] = ..., memory_turn: Injected[Any] = None
    ) -> str:
        """Update a fact that has changed or was wrong.

        Args:
            content: The whole fact as a sentence, in the user's own words.
        """
        turn = memory_turn and replace(memory_turn, is_update=True)
        return self.remember(content, memory_scope, turn)

    def _store(self, content: str, outdated: list[Node], scope: str) -> str:
        """An old fact is superseded in the same write that stores the new one, and never erased."""
        ids: list[str | None] = [node.id for node in outdated]
        for old in ids or [None]:
            node = self.memory.remember(content, "fact", supersedes=old, scope=scope)
        replaced = "".join(f"\nIt replaces: {self._line(one)}" for one in outdated)
        return f"Remembered. {self._told(node)}{replaced}"

    def recall(self, query: str, memory_scope: Injected[Any] = ...) -> str:
        """Answer a question about the user, their life or their work, from memory."""
        found = self.memory.recall(query, limit=_SHOWN, scope=self._scope(memory_scope))
        return "\n".join(map(self._told, best_of(found))) or "Nothing is remembered about that."

    def forget(
        self, topic: str, memory_scope: Injected[Any] = ..., memory_turn: Injected[Any] = None
    ) -> str:
        """Forget or delete a saved fact."""
        scope, said = self._scope(memory_scope), memory_turn.request if memory_turn else ""
        if self._shows_ids and topic.startswith("node_") and len(topic.split()) == 1:
            meant = self.memory.subgraph(topic, depth=0, scope=scope).nodes
        else:
            found = self.memory.recall(topic, limit=_CONSIDERED, depth=0, scope=scope)
            # This cannot be undone, so being the nearest is not enough.
            meant = _described(topic, found.nodes) or _repeated(said, topic, found)
            if len({tuple(terms(node.content)) for node in meant}) != 1:  # Copies are one fact.
                near = "".join(f"\n{self._line(n)}" for n in (meant or best_of(found))[:_SHOWN])
                return "Nothing was forgotten. " + (
                    f"Say which of these to forget:{near}" if near else "No fact is like that."
                )
        fact = meant[0].content
        has_news = set(key_terms(said)) - set(terms(fact)) - _ABOUT_FORGETTING
        if has_news and memory_turn.replaces(fact, said, surely=True):
            return self._store(said, meant, scope)  # The user asked for an update.
        for node in meant:
            self.memory.forget(node.id, scope=scope)
        return f"Forgotten: {self._line(meant[0])}"

    def link(
        self, from_id: str, to_id: str, type: EdgeType, memory_scope: Injected[Any] = ...
    ) -> str:
        """Link two saved facts by their ids. For supersedes, from_id is the newer one."""
        edge = self.memory.link(from_id, to_id, type, scope=self._scope(memory_scope))
        return f"Linked: [{edge.id}]"

    def unlink(self, edge_id: str, memory_scope: Injected[Any] = ...) -> str:
        """Remove a link between saved facts."""
        self.memory.unlink(edge_id, scope=self._scope(memory_scope))
        return "Unlinked."

    def subgraph(self, node_id: str, memory_scope: Injected[Any] = ...) -> str:
        """Show a saved fact with the facts linked to it."""
        found = self.memory.subgraph(node_id, limit=_SHOWN_AROUND, scope=self._scope(memory_scope))
        links = (f"[{edge.id}] {edge.from_id} {edge.type} {edge.to_id}" for edge in found.edges)
        return "\n".join([*map(self._line, found.nodes), *links])

    def _scope(self, given: object) -> str:
        return scope_for(self.memory, given)

    def _told(self, node: Node) -> str:
        return self._line(node) if self._shows_ids else as_told(one_line(node))

    def _line(self, node: Node) -> str:
        return f"[{node.id}] {one_line(node)}" if self._shows_ids else one_line(node)


def _whole(content: str, request: str) -> str:
    """The clause that `content` is only the end of: a bare value tells nothing later."""
    wanted = set(key_terms(content))
    clause = max(_CLAUSE_END.split(request), key=lambda one: len(wanted & set(terms(one))))
    own = set(key_terms(clause)) - _ABOUT_FORGETTING
    is_bare = wanted & own and len(wanted) <= _MAX_BARE_TERMS and len(own - wanted) >= 2
    return clause.strip(" .") if is_bare else content


def _described(description: str, nodes: list[Node]) -> list[Node]:
    """The nodes that say just what `description` does, or else those that have all of its words."""
    said = terms(description)
    wanted = set(key_terms(description)) - _ABOUT_FORGETTING
    exact = [node for node in nodes if said and terms(node.content) == said]
    near = [n for n in nodes if wanted and wanted.issubset(terms(n.content))]
    return exact or [node for node in near if _is_about_the_same(description, node.content)]


def _repeated(request: str, topic: str, found: Graph) -> list[Node]:
    """The nearest fact, if the user said all of it and the model only reworded it as `topic`."""
    said = set(terms(request))
    own = said.intersection(key_terms(topic)) - _ABOUT_FORGETTING
    return [
        node
        for node in best_of(found, _MIN_RELATED)[:1]
        if (told := set(key_terms(node.content))) and own <= told <= said
        if _is_about_the_same(request, node.content)
    ]


def _is_about_the_same(description: str, fact: str) -> bool:
    """Vitamin A is not vitamin D, and "my number" is not "my sister's number"."""
    has_letters = set(_LETTER.findall(description)) <= set(re.findall(r"\w+", fact))
    return has_letters and set(terms(" ".join(_OWNER.findall(fact)))) <= set(terms(description))
