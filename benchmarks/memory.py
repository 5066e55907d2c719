"""How well and how fast memory recalls, beside full-text search alone and vectors alone."""

from __future__ import annotations

import argparse
import secrets
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from benchmarks import harness
from tercel.evals._statistics import share
from tercel.memory import Memory
from tercel.memory._recall import _best, search_text
from tercel.models import default_encoder
from tercel.routing.english._words import WORD

CASES = Path(__file__).parent / "memory_cases"
TOP = 5
FILLER = "Filler:"
VOCABULARY = 50_000
WORDS_A_NODE = 12
BATCH = 10_000

Ranker = Callable[[str], list[str]]


class FillerEncoder:
    """The default encoder, but for filler nodes, which get random vectors."""

    def __init__(self) -> None:
        self._real = default_encoder()
        self._random = np.random.default_rng(0)
        self._width = self._real.encode(["a"]).shape[1]
        self.name = self._real.name

    def encode(self, texts: Sequence[str]) -> np.ndarray:
        if not texts[0].startswith(FILLER):
            return self._real.encode(texts)
        vectors = self._random.standard_normal((len(texts), self._width), np.float32)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def read(name: str) -> list[dict[str, str]]:
    return harness.read_jsonl(CASES / f"{name}.jsonl")


def load(memory: Memory, nodes: list[dict[str, str]], edges: Sequence[dict[str, str]] = ()) -> None:
    memory.import_({"format": "tercel-memory", "version": 1, "nodes": nodes, "edges": [*edges]})


def rankers(memory: Memory) -> dict[str, Ranker]:
    """Recall, and each of its halves as recall itself runs it."""

    def by_text(query: str) -> list[str]:
        with memory._store.read(memory.scope) as scope:
            best = _best(search_text(scope, query, [], TOP), TOP)
            return [row.id for row in scope.nodes.live(best).values()]

    def by_vectors(query: str) -> list[str]:
        nearness, warning = memory._vectors.compare(memory.scope, query, None, None)
        if nearness is None or warning:
            raise SystemExit(warning)
        with memory._store.read(memory.scope) as scope:
            return [row.id for row in scope.nodes.live(nearness.top(TOP)).values()]

    return {
        "Recall": lambda query: [node.id for node in memory.recall(query, limit=TOP).nodes],
        "Full text alone": by_text,
        "Vectors alone": by_vectors,
    }


@contextmanager
def stock_search(nodes: Sequence[dict[str, str]]) -> Iterator[Ranker]:
    """FTS5 as it is commonly used: Porter stems, any of the words, and its own BM25."""
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE VIRTUAL TABLE t USING fts5(id UNINDEXED, text, tokenize = porter)")
        database.executemany("INSERT INTO t VALUES (:id, :content)", nodes)

        def search(query: str) -> list[str]:
            words = " OR ".join(f'"{word}"' for word in WORD.findall(query))
            select = "SELECT id FROM t WHERE t MATCH ? ORDER BY rank LIMIT ?"
            return [row[0] for row in database.execute(select, (words, TOP))]

        yield search


def measure_quality(memory: Memory, questions: list[dict[str, str]]) -> None:
    load(memory, facts := read("facts"))
    rows = []
    with stock_search(facts) as stock:
        for name, rank in (rankers(memory) | {"Stock FTS5": stock}).items():
            found = sum(case["answer"] in rank(case["question"]) for case in questions)
            rate = harness.percent(share(found, len(questions)))
            rows.append([name, f"{found}/{len(questions)}", rate])
    harness.print_table(("", f"Answer in the top {TOP}", "Rate"), rows)


def make_filler(count: int, queries: Sequence[str]) -> tuple[list[dict[str, str]], list[str]]:
    """Nodes whose words follow Zipf's law, and those words, the commonest first.

    The words of the queries are the commonest of all, which is the hard case for full text.
    """
    random = np.random.default_rng(0)
    words = sorted({word.lower() for query in queries for word in WORD.findall(query)})
    words = [*random.permutation(words).tolist(), *(f"w{n}" for n in range(VOCABULARY))]
    odds = 1 / np.arange(1, len(words) + 1)
    picks = random.choice(len(words), (count, WORDS_A_NODE), p=odds / odds.sum()).tolist()
    texts = (" ".join([FILLER, *(words[index] for index in row)]) for row in picks)
    return [{"id": f"n{n}", "content": text} for n, text in enumerate(texts)], words


def make_edges(ids: Sequence[str]) -> list[dict[str, str]]:
    """One from each node to an earlier one, so that the first nodes are hubs."""
    draws = np.random.default_rng(0).random(len(ids)) ** 3
    return [
        {"from_id": ids[n], "to_id": ids[int(draws[n] * n)], "type": "relates_to"}
        if n % 50
        else {"from_id": ids[n], "to_id": ids[n - 1], "type": "supersedes"}
        for n in range(1, len(ids))
    ]


def measure_speed(memory: Memory, questions: list[dict[str, str]], size: int) -> None:
    queries, facts = [case["question"] for case in questions], read("facts")
    filler, words = make_filler(max(size - len(facts), 0), queries)
    load(memory, facts)
    for start in range(0, len(filler), BATCH):
        harness.note(f"storing {start} of {len(filler)}")
        load(memory, filler[start : start + BATCH])
    load(memory, [], make_edges([node["id"] for node in (*facts, *filler)]))
    memory.close()
    started = time.perf_counter()
    memory.recall(queries[0])
    first = time.perf_counter() - started
    common = [" ".join(["filler", *words[start : start + 5]]) for start in range(20)]
    with stock_search([*facts, *filler]) as stock:
        rows = [
            [name, label, *time_queries(rank, asked)]
            for label, asked in (("Questions", queries), ("Commonest words", common))
            for name, rank in (rankers(memory) | {"Stock FTS5": stock}).items()
        ]
    harness.print_table(("", "Queries", "Median ms", "95th percentile", "Median CPU ms"), rows)
    nodes = memory.scopes()[memory.scope]
    print(f"{nodes} nodes. The first recall, which reads the vectors, took {first:.1f} s.")


def time_queries(rank: Callable[[str], object], queries: Sequence[str]) -> list[str]:
    rank(queries[-1])
    wall, cpu = [], []
    for query in queries:
        started, spent = time.perf_counter(), time.process_time()
        rank(query)
        wall.append((time.perf_counter() - started) * 1000)
        cpu.append((time.process_time() - spent) * 1000)
    figures = statistics.median(wall), np.percentile(wall, 95), statistics.median(cpu)
    return [f"{figure:.1f}" for figure in figures]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("quality", "speed"))
    harness.add_split(parser)
    parser.add_argument("--nodes", type=harness.positive, default=100_000, help="for speed")
    parser.add_argument("--database", help="the URL of a scratch database; it is left filled")
    options = parser.parse_args(argv)
    questions = read(f"questions.{options.split}")
    with tempfile.TemporaryDirectory() as folder:
        database = options.database or Path(folder, "memory.db")
        scope = f"benchmark-{secrets.token_hex(4)}"
        with Memory(database, scope=scope, encoder=FillerEncoder()) as memory:
            if options.what == "quality":
                measure_quality(memory, questions)
            else:
                measure_speed(memory, questions, options.nodes)


if __name__ == "__main__":
    harness.run(main)
