"""Recall: match by words and by meaning, let outdated nodes give way, then walk along edges."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from itertools import accumulate

from tercel.memory._graph import Graph, as_graph
from tercel.memory._vectors import Nearness
from tercel.storage import SUPERSEDES, NodeRow, Scope, key_terms, labels, terms

Scores = dict[int, float]

# These two were chosen on the tuning half of `benchmarks/memory.py`, with the default encoder.
_WORDS_WEIGHT = 0.2
_MIN_COSINE = 0.15

_STEP = 0.6
_POOL = 50
_WIDE_POOL = 4000
_MAX_SEEDS = 20
_MAX_NEIGHBOURS = 50


@dataclass(frozen=True)
class Search:
    query: str
    limit: int
    depth: int
    type: str | None
    project: str | None

    def allows(self, row: NodeRow) -> bool:
        return self.type in (None, row.type) and self.project in (None, row.project)


def recall(scope: Scope, search: Search, nearness: Nearness | None) -> Graph:
    # The many versions of one fact can fill the first pool, and all give way to one node.
    for pool in (_POOL + search.limit, _WIDE_POOL):
        matched = _match(scope, search, nearness, pool)
        scores = _give_way(scope, matched)
        if len(scores) > search.limit or len(matched) < pool:
            break
    scores = _walk(scope, scores, search.depth, search.limit)
    rows: list[NodeRow] = []
    ranked = list(_best(scores, len(scores)))
    while ranked and len(rows) <= search.limit:
        keys, ranked = ranked[: search.limit + 1], ranked[search.limit + 1 :]
        live = scope.nodes.live(keys)
        rows += [live[key] for key in keys if key in live and search.allows(live[key])]
    return as_graph(scope, rows, search.limit, scores)


def surroundings(scope: Scope, start: NodeRow, depth: int, limit: int) -> Graph:
    """`start`, then the nodes within `depth` edges of it, the nearest first."""
    rows = {start.key: start}
    frontier = dict(rows)
    for _ in range(depth):
        if not frontier or len(rows) > limit:
            break
        pairs = scope.edges.neighbours(frontier, len(rows) + limit, history=True)
        frontier = scope.nodes.live({far for _, far in pairs} - rows.keys())
        rows |= sorted(frontier.items())
    return as_graph(scope, list(rows.values()), limit)


def _match(scope: Scope, search: Search, nearness: Nearness | None, pool: int) -> Scores:
    shares = search_text(scope, search.query, labels(search.type, search.project), pool)
    scores = {}
    for key in {*_best(shares, pool), *(nearness.top(pool) if nearness else ())}:
        share = shares.get(key, 0.0)
        cosine = nearness.of(key) if nearness else None
        meaning = share if cosine is None else min(max(cosine, 0.0), 1.0)
        if share or meaning >= _MIN_COSINE:
            scores[key] = _WORDS_WEIGHT * share + (1 - _WORDS_WEIGHT) * meaning
    return scores


def _give_way(scope: Scope, scores: Mapping[int, float]) -> Scores:
    """Hand each superseded node's score on to the newest of its successors."""
    predecessors = defaultdict(list)
    for newer, older in scope.edges.leading_to(scores, SUPERSEDES):
        predecessors[newer].append(older)
    passed = dict(scores)
    for key in TopologicalSorter(predecessors).static_order():
        passed[key] = max(passed.get(one, 0.0) for one in (key, *predecessors.get(key, ())))
    outdated = {key for keys in predecessors.values() for key in keys}
    return {key: score for key, score in passed.items() if key not in outdated}


def _walk(scope: Scope, matched: Scores, depth: int, limit: int) -> Scores:
    """Give the neighbours of the best nodes a part of their scores."""
    scores, gained = dict(matched), matched
    # A neighbour that scores less than this cannot get into the result.
    bar = min(_best(matched, limit).values()) if len(matched) > limit else 0.0
    for _ in range(depth):
        seeds = {key: s for key, s in _best(gained, _MAX_SEEDS).items() if s * _STEP > bar}
        if not seeds:
            break
        reached: Scores = {}
        for near, far in scope.edges.neighbours(seeds, _MAX_NEIGHBOURS, history=False):
            reached[far] = max(reached.get(far, 0.0), seeds[near] * _STEP)
        current = _give_way(scope, _best(reached, _POOL))
        gained = {key: score for key, score in current.items() if score > scores.get(key, 0.0)}
        scores |= gained
    return scores


def _best(scores: Mapping[int, float], count: int) -> Scores:
    """In order. Of two that are equal, the later node comes first."""
    return dict(heapq.nlargest(count, scores.items(), key=lambda item: (item[1], item[0])))


_MAX_WORDS = 32
_RARE_NODES = 600
_COMMON_NODES = 200
_MAX_TOGETHER = 4
_K1 = 1.2
_B = 0.5


def search_text(scope: Scope, query: str, labels: Sequence[str], wanted: int) -> dict[int, float]:
    """For nodes that have all `labels` and a word of `query`, how much of it they have: 0 to 1.

    This is BM25, at a cost that has a bound. A database's own ranking reads every match, so one
    common word would cost as much as the scope is large. Here rare words bring in all of their
    nodes, and common ones only the latest that have several of them. Every word counts towards the
    score of a node that either brought in.
    """
    index = scope.text
    asked = [index.token(term) for term in key_terms(query) or terms(query)]
    counts = index.counts(asked)
    known = sorted(counts, key=lambda token: (counts[token], asked.index(token)))[:_MAX_WORDS]
    budget = max(wanted, _RARE_NODES)
    split = sum(total <= budget for total in accumulate(counts[token] for token in known))
    rare, common = known[:split], known[split:]
    required = [[index.token(label)] for label in labels]

    found = index.search([rare, *required]) if rare else {}
    limit = max(wanted, _COMMON_NODES)
    for size in range(min(len(common), _MAX_TOGETHER), 0, -1):
        groups = [[token] for token in common[:size]] if size > 1 else [common]
        found |= (more := index.search([*groups, *required], limit))
        if len(more) >= wanted:
            break
    if not found:
        return {}

    weights = {token: _rarity(counts.get(token, 1), scope.size) for token in asked}
    whole = sum(weights.values())
    usual = sum(map(len, found.values())) / len(found)
    scores = {}
    for key, tokens in found.items():
        share = math.fsum(weights[token] for token in weights.keys() & tokens) / whole
        scores[key] = min(1.0, share * (_K1 + 1) / (1 + _K1 * (1 - _B + _B * len(tokens) / usual)))
    return scores


def _rarity(count: int, size: int) -> float:
    return math.log(1 + (max(size - count, 0) + 0.5) / (count + 0.5))
