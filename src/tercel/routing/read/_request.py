"""A request placed among the tools, and the shortlists that keep its prompt small."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import lru_cache
from typing import Any

from tercel.messages import Message
from tercel.models import Encoder
from tercel.routing.english import split_name
from tercel.routing.ground import Passage, passages, request_start
from tercel.routing.read._excerpts import likeliest, with_shortlists
from tercel.routing.read._similarity import ToolIndex
from tercel.tools import Tool

SHOW_ALL = 16
"""Up to this many tools, the model is shown them all; past it, a shortlist."""

_SHORTLIST = 5
_SHORTLIST_MARGIN = 0.2
_MAX_SHOWN = 12
# A clause that is this similar to a tool is taken to be about it.
_ABOUT = 0.45
_MAX_CHOICES = 64
_SHORTLISTED_CHOICES = 12
_CLAUSE_END = re.compile(r"[.!?;,]\s|\n|\s(?:and|then)\s")
_MAX_CLAUSES = 12


@dataclass(frozen=True)
class Reading:
    """A request, as the later stages see it.

    Attributes:
        tools: those that the model is shown, with any huge enum cut to its likely choices.
        similarity: of each of them to the request, or to the clause that is most like it.
        passages: where values may come from, the request first.
        conversation: with any long list in the instructions cut to its likely entries.
    """

    tools: tuple[Tool, ...]
    similarity: dict[str, float]
    passages: list[Passage]
    conversation: list[Message]


def read_request(
    conversation: Sequence[Message], tools: tuple[Tool, ...], encoder: Encoder
) -> Reading:
    found = passages(conversation, request_start(conversation), date.today())
    said = [message.content for message in conversation if message.role == "user"]
    # Ids and quotations say nothing about the tool, and can drown out what does.
    plain = _without_values(found[0])
    clauses = [clause for clause in _CLAUSE_END.split(plain) if clause.strip()][:_MAX_CLAUSES]
    # A follow-up such as "and in Oslo?" is about the tools of the message before it.
    texts = list(dict.fromkeys([found[0].text, plain, *clauses, " ".join(said[-2:])]))
    rows = _index(_Named(encoder.name, encoder), tools).compare(texts)
    shown = _shortlist(rows.tolist()) if len(tools) > SHOW_ALL else range(len(tools))
    lately = " ".join(said[-3:])
    return Reading(
        tools=tuple(_narrowed(tools[index], lately, encoder) for index in shown),
        similarity={tools[index].name: float(rows[:, index].max()) for index in shown},
        passages=found,
        conversation=[
            replace(m, content=with_shortlists(m.content, lately, encoder))
            if m.role == "system"
            else m
            for m in conversation
        ],
    )


@dataclass(frozen=True)
class _Named:
    """An encoder as a cache key; the encoder itself need not be hashable."""

    name: str
    encoder: Encoder = field(hash=False)


@lru_cache(maxsize=8)
def _index(named: _Named, tools: tuple[Tool, ...]) -> ToolIndex:
    return ToolIndex(named.encoder, tools)


def _without_values(request: Passage) -> str:
    pieces, position = [], 0
    for start, end in sorted([*request.quotes, *request.codes]):
        if position <= start:
            pieces.append(request.text[position:start])
            position = end
    text = "".join([*pieces, request.text[position:]])
    return text if re.search(r"[^\W\d]", text) else request.text


def _shortlist(rows: list[list[float]]) -> list[int]:
    """The tools near the whole request and each clause's nearest, in the order they were given.

    That order gives like requests the same prompt, and so a cached prefix.
    """
    whole, *others = rows
    ranked = sorted(range(len(whole)), key=lambda index: -whole[index])[:_SHORTLIST]
    chosen = [i for i in ranked if whole[i] >= whole[ranked[0]] - _SHORTLIST_MARGIN]
    chosen += [scores.index(max(scores)) for scores in others if max(scores) >= _ABOUT]
    return sorted(list(dict.fromkeys(chosen))[:_MAX_SHOWN])


def _narrowed(tool: Tool, said: str, encoder: Encoder) -> Tool:
    """`tool`, with each huge enum cut to the choices that are most like what was said."""

    def narrow(node: Any) -> Any:
        if isinstance(node, list):
            return [narrow(item) for item in node]
        if not isinstance(node, Mapping):
            return node
        choices = node.get("enum")
        if not isinstance(choices, list) or len(choices) <= _MAX_CHOICES:
            return {key: narrow(value) for key, value in node.items()}
        kept = likeliest(
            [split_name(str(one)) for one in choices], said, encoder, _SHORTLISTED_CHOICES
        )
        is_kept = (i in kept or one in (None, node.get("default")) for i, one in enumerate(choices))
        return {**node, "enum": [one for one, keep in zip(choices, is_kept, strict=True) if keep]}

    parameters = narrow(tool.parameters)
    return tool if parameters == tool.parameters else replace(tool, parameters=parameters)
