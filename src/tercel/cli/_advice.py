"""What in a set of tools is likely to mislead or slow a small model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tercel.cli._options import why_not_runnable
from tercel.models import Encoder
from tercel.routing._reading import SHOW_ALL
from tercel.tools import Tool

_ALIKE_COSINE = 0.85
_LONG_TOOL_TOKENS = 200
_MANY_PARAMETERS = 8
_ANNOTATIONS = {"title", "description", "default", "examples"}


@dataclass(frozen=True)
class Advice:
    """A warning about `tools`, or about the whole set if that is empty."""

    code: str
    tools: tuple[str, ...]
    message: str
    hint: str

    def __str__(self) -> str:
        return f"warning[{self.code}]: {self.message}\nhint: {self.hint}"


def check_each(tools: Sequence[Tool]) -> Iterator[Advice]:
    for tool in tools:
        about, parameters = (tool.name,), tool.parameters.get("properties", {})
        if not tool.description.strip():
            yield Advice(
                "W_NO_DESCRIPTION",
                about,
                f'tool "{tool.name}" has no description, so only its name can match a request.',
                "say what it does in one literal sentence, in the words that a user would choose.",
            )
        if len(parameters) > _MANY_PARAMETERS:
            yield Advice(
                "W_MANY_PARAMETERS",
                about,
                f'tool "{tool.name}" has {len(parameters)} parameters.',
                "a small model fills in what nobody asked for; offer only those that users name.",
            )
        for name, schema in parameters.items():
            if schema is True or (isinstance(schema, dict) and schema.keys() <= _ANNOTATIONS):
                yield Advice(
                    "W_ANY_TYPE",
                    about,
                    f'tool "{tool.name}" takes any value for "{name}".',
                    "give it a type, and the model can write nothing else.",
                )
        if reason := why_not_runnable(tool):
            yield Advice(
                "W_NOT_RUNNABLE",
                about,
                reason,
                'from here, only "tercel run --dry-run" can use it.',
            )


def check_cost(tokens: Mapping[str, int], window_tokens: int) -> Iterator[Advice]:
    for name, count in tokens.items():
        if count > _LONG_TOOL_TOKENS:
            yield Advice(
                "W_LONG",
                (name,),
                f'tool "{name}" takes {count} tokens.',
                "shorten its description, or simplify its parameters.",
            )
    # The other half is for the worked examples, the conversation and the reply.
    shown = sorted(tokens.values())[-SHOW_ALL:]
    if (total := sum(shown)) > window_tokens // 2:
        yield Advice(
            "W_WINDOW",
            (),
            f"the tools shown can take {total} tokens, over half of a window of {window_tokens}.",
            "offer fewer or shorter tools, or widen the window (TERCEL_CONTEXT).",
        )


def check_likeness(tools: Sequence[Tool], encoder: Encoder) -> Iterator[Advice]:
    """Pair each tool with the likest one before it, so that n twins give n - 1 warnings."""
    described = [tool for tool in tools if tool.description.strip()]
    if len(described) < 2:
        return
    # Like names can make up for different words, and different names can hide a copied docstring.
    named = encoder.encode([f"{t.name.replace('_', ' ')}: {t.description}" for t in described])
    bare = encoder.encode([tool.description for tool in described])
    for index, tool in enumerate(described[1:], 1):
        cosines = (named[:index] @ named[index]).clip(min=bare[:index] @ bare[index])
        if (cosine := float(cosines.max())) >= _ALIKE_COSINE:
            other = described[int(cosines.argmax())]
            yield Advice(
                "W_ALIKE",
                (other.name, tool.name),
                f'tools "{other.name}" and "{tool.name}" are described alike ({cosine:.2f} of 1).',
                "say what sets each apart, give them @tool(examples=...), or make them one tool.",
            )
