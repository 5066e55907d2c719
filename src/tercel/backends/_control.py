"""Keeping text that looks like a control token from acting as one.

`escape` puts an invisible mark after the opening bracket of anything shaped like a control token
(`<|im_end|>`, `<start_of_turn>`, `[INST]`). A backend that can tokenise cuts the prompt at the
marks with `pieces`, so the model sees the plain characters. Any other sends the marks along, and
`restore` takes them out of what the model copies. Going by shape needs no list of a model's
tokens, which most servers do not give.
"""

from __future__ import annotations

import re

from tercel.messages import well_formed

_MARK = "\u2060"
# The tags of an atom's system prompt are ours, and no model's tokens.
_ANGLE = r"[|｜]|(?!/?(?:guidance|knowledge)>)/?[A-Za-z_][\w.:▁-]{0,63}\|?>"
_SQUARE = r"/?(?:[A-Z_]{3,40}\d{0,6}|[gs]MASK|(?:control_|unused)\d{1,6})\]"


def _after_bracket(mark: str) -> re.Pattern[str]:
    return re.compile(
        rf"(?<=<){mark}(?={_MARK}*(?:{_ANGLE}))|(?<=\[){mark}(?={_MARK}*(?:{_SQUARE}))"
    )


_UNMARKED = _after_bracket("")
_MARKED = _after_bracket(_MARK)


def escape(text: str) -> str:
    """Mark the control tokens in `text`, and replace what UTF-8 cannot carry."""
    return _UNMARKED.sub(_MARK, well_formed(text))


def restore(text: str) -> str:
    return _MARKED.sub("", text)


def unmarked(prose: str) -> str:
    """`restore` for an answer, which comes in pieces and has no use for the invisible mark."""
    return prose.replace(_MARK, "")


def pieces(prompt: str) -> list[str]:
    """Cut `prompt` at its marks. Tokenised one by one, the pieces hold no marked token."""
    return _MARKED.split(well_formed(prompt))
