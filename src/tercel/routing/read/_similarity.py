"""How similar a text is to each tool, by the sentence encoder and by the words they share."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from tercel.models import Encoder
from tercel.routing.english import WORD, fold, split_name, stems
from tercel.routing.ground import parameters_of
from tercel.routing.read._vectors import encode_once
from tercel.tools import Tool

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_WORDS_WEIGHT = 0.15
_MAX_CHOICES = 12
# The encoder weighs a text's topic over its verb, so an example's opening words overrule it.
_OPENED = 0.8
_OPENED_LEAD = 0.1
_MAX_OPENING_CHARS = 200


class ToolIndex:
    """One set of tools, ready to be compared with requests."""

    def __init__(self, encoder: Encoder, tools: Sequence[Tool]) -> None:
        self._encoder = encoder
        views = [_views(tool) for tool in tools]
        self._starts = [0, *accumulate(map(len, views[:-1]))]
        self._vectors = encode_once(encoder, [view for group in views for view in group])
        self._openings = [
            (index, _plain(example))
            for index, tool in enumerate(tools)
            for example in tool.examples
            if example.endswith(("...", "…")) and WORD.search(example)
        ]
        self._holders: dict[str, list[int]] = defaultdict(list)
        for index, group in enumerate(views):
            for word in frozenset().union(*map(stems, group)):
                self._holders[word].append(index)

    def compare(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """For each text, a row with its similarity to each tool."""
        import numpy as np

        vectors = np.asarray(self._encoder.encode(texts), np.float32)
        rows: NDArray[np.float32] = np.maximum.reduceat(vectors @ self._vectors.T, self._starts, 1)
        for row, text in zip(rows, texts, strict=True):
            holders = [self._holders.get(word, ()) for word in stems(text)]
            rarity = [math.log(1 + len(row) / (len(found) or 1)) for found in holders]
            for found, weight in zip(holders, rarity, strict=True):
                row[list(found)] += _WORDS_WEIGHT * weight / sum(rarity)
            plain = _plain(text)
            if opened := [(len(s), i) for i, s in self._openings if plain.startswith(s)]:
                row[max(opened)[1]] = max(_OPENED, row.max() + _OPENED_LEAD)
        return rows


def _plain(text: str) -> str:
    """The first words of `text`, each with a space after it, and without a "please"."""
    words = WORD.findall(fold(text[:_MAX_OPENING_CHARS]))
    return "".join(f"{word} " for word in words).removeprefix("please ")


def _views(tool: Tool) -> list[str]:
    """A tool is as similar as the closest of: what it does, what it takes, and its examples."""
    name = split_name(tool.name)
    takes = [
        " ".join([split_name(parameter.name), *map(str, parameter.choices[:_MAX_CHOICES])])
        for parameter in parameters_of(tool)
    ]
    return [f"{name}: {tool.description}", ", ".join([name, *takes]), *tool.examples]
