"""Search by words: BM25 over what the full-text index finds, at a cost that has a bound.

A database's own ranking reads every match, so one common word would cost as much as the scope is
large. Here rare words bring in all of their nodes, and common ones only the latest that have
several of them. Every word counts towards the score of a node that either brought in.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

from tercel.memory._terms import query_terms
from tercel.storage._memory import Scope

_MAX_WORDS = 32
_RARE_NODES = 600
_COMMON_NODES = 200
_MAX_TOGETHER = 4
_K1 = 1.2
_B = 0.5


def search_text(scope: Scope, query: str, labels: Sequence[str], wanted: int) -> dict[int, float]:
    """For nodes that have all `labels` and a word of `query`, how much of it they have: 0 to 1."""
    index = scope.text
    asked = [index.token(term) for term in query_terms(query)]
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
