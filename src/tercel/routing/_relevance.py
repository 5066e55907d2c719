"""How near a text is to each tool, by the sentence encoder and by the words they share."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from tercel.models import Encoder
from tercel.routing._grounding import parameters_of
from tercel.routing._vectors import encode_once
from tercel.routing._words import WORD, fold, split_name, stems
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
_SEARCHING = stems("search look lookup ask answer query")
_THE_WORLD = stems("web internet online google wikipedia encyclopedia knowledge")
_SHELLS = stems("shell bash powershell zsh")
_RUNNING = stems("run execute")
_MACHINES = stems("terminal console system cmd")
# No description of a shell is near all that it does. These stand in, but never beat a close tool.
_SHELL_JOBS = (
    "list the files in a folder or a drive",
    "copy, move, rename or delete a file",
    "start or stop a program or a service",
    "which processes are running",
    "how much disk space or memory is free",
    "show the network address or ping a host",
    "install or update a package",
    "git status",
    "docker containers",
    "run this command in the terminal",
)
_MAX_SHELL_NEARNESS = 0.5
_SMALL_TALK = (
    "Hello!",
    "Hi, how are you?",
    "Good morning",
    "Good night",
    "Thank you very much",
    "Great, thanks",
    "Okay, got it",
    "Goodbye, see you later",
    "Never mind, forget it",
    "Sorry, my mistake",
    "Ha, that's funny",
    "You are the best",
    "Who are you?",
    "What can you do?",
)


class ToolIndex:
    """One set of tools, ready to be compared with requests."""

    def __init__(self, encoder: Encoder, tools: Sequence[Tool]) -> None:
        self._encoder = encoder
        views = [_views(tool) for tool in tools]
        self._starts = [0, *accumulate(map(len, views))]
        self._vectors = encode_once(encoder, [*(v for group in views for v in group), *_SMALL_TALK])
        self._openings = [
            (index, _plain(example))
            for index, tool in enumerate(tools)
            for example in tool.examples
            if example.endswith(("...", "…")) and WORD.search(example)
        ]
        self._shells = [i for i, tool in enumerate(tools) if _is_shell(tool)]
        self._jobs = encode_once(encoder, _SHELL_JOBS) if self._shells else None
        self.encyclopaedic = [i for i, tool in enumerate(tools) if _is_encyclopaedic(tool)]
        self._holders: dict[str, list[int]] = defaultdict(list)
        for index, group in enumerate(views):
            for word in frozenset().union(*map(stems, group)):
                self._holders[word].append(index)

    def compare(self, texts: Sequence[str]) -> tuple[NDArray[np.float32], list[float]]:
        """For each text, a row with its nearness to each tool; and its nearness to small talk."""
        import numpy as np

        vectors = np.asarray(self._encoder.encode(texts), np.float32)
        best = np.maximum.reduceat(vectors @ self._vectors.T, self._starts, axis=1)
        rows = best[:, :-1]
        for row, text in zip(rows, texts, strict=True):
            holders = [self._holders.get(word, ()) for word in stems(text)]
            rarity = [math.log(1 + rows.shape[1] / (len(found) or 1)) for found in holders]
            for found, weight in zip(holders, rarity, strict=True):
                row[list(found)] += _WORDS_WEIGHT * weight / sum(rarity)
        if self._jobs is not None:
            jobs = (vectors @ self._jobs.T).max(axis=1, keepdims=True).clip(max=_MAX_SHELL_NEARNESS)
            rows[:, self._shells] = np.maximum(rows[:, self._shells], jobs)
        for row, plain in zip(rows, map(_plain, texts), strict=True):
            if opened := [(len(s), i) for i, s in self._openings if plain.startswith(s)]:
                row[max(opened)[1]] = max(_OPENED, row.max() + _OPENED_LEAD)
        return rows, best[:, -1].tolist()


def _plain(text: str) -> str:
    """The first words of `text`, each with a space after it, and without a "please"."""
    words = WORD.findall(fold(text[:_MAX_OPENING_CHARS]))
    return "".join(f"{word} " for word in words).removeprefix("please ")


def _is_encyclopaedic(tool: Tool) -> bool:
    required = [parameter for parameter in parameters_of(tool) if parameter.required]
    takes_a_query = len(required) == 1 and required[0].kind == "text" and not required[0].identifies
    words = stems(f"{tool.name} {tool.description}")
    return takes_a_query and not _SEARCHING.isdisjoint(words) and not _THE_WORLD.isdisjoint(words)


def _is_shell(tool: Tool) -> bool:
    takes_one = any(p.is_program and p.label & {"command", "cmd"} for p in parameters_of(tool))
    words = stems(f"{tool.name} {tool.description}")
    return takes_one and bool(words & _SHELLS or (words & _RUNNING and words & _MACHINES))


def _views(tool: Tool) -> list[str]:
    """A tool is as near as the nearest of these: what it does, what it takes, and its examples."""
    name = split_name(tool.name)
    takes = [
        " ".join([split_name(parameter.name), *map(str, parameter.choices[:_MAX_CHOICES])])
        for parameter in parameters_of(tool)
    ]
    return [f"{name}: {tool.description}", ", ".join([name, *takes]), *tool.examples]
