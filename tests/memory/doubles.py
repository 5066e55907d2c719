import re
import zlib

import numpy as np

from tercel import ModelLoadError

SYNONYMS = {"automobile": "car", "physician": "doctor"}


class WordEncoder:
    """Texts are near if they share long words, or their synonyms."""

    def __init__(self, name="words", width=512):
        self.name, self.width, self.is_down, self.calls = name, width, False, 0

    def encode(self, texts):
        self.calls += 1
        if self.is_down:
            raise ModelLoadError("the hub cannot be reached.")
        vectors = np.zeros((len(texts), self.width), np.float32)
        for vector, text in zip(vectors, texts, strict=True):
            for word in re.findall(r"car|\w{4,}", text.lower()) or [text]:
                vector[zlib.crc32(SYNONYMS.get(word, word).encode()) % self.width] += 1
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def contents(graph):
    return [node.content for node in graph.nodes]


def export_of(*texts, edges=(), **fields):
    """Its nodes are n0, n1 and so on, and an edge is (from, type, to) by number."""
    return {
        "format": "tercel-memory",
        "version": 1,
        "nodes": [{"id": f"n{n}", "content": text} for n, text in enumerate(texts)],
        "edges": [{"from_id": f"n{a}", "to_id": f"n{b}", "type": kind} for a, kind, b in edges],
        **fields,
    }
