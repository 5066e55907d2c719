"""What the model is shown: worked examples, the tools' signatures and the conversation."""

from tercel.routing.prompt._prompts import (
    CallingPrompt,
    Prompt,
    answering_prompt,
    aside_prompt,
    calling_prompt,
    extracting_prompt,
    native_prompt,
)
from tercel.routing.prompt._signatures import describe

__all__ = [
    "CallingPrompt",
    "Prompt",
    "answering_prompt",
    "aside_prompt",
    "calling_prompt",
    "describe",
    "extracting_prompt",
    "native_prompt",
]
