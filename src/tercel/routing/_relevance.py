"""How near a request is to each tool, by the sentence encoder."""

from __future__ import annotations

import re
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tercel.models import Encoder
from tercel.tools import Tool

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_MAX_VECTORS = 50_000
_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")

_vectors: dict[tuple[str, str], NDArray[np.float32]] = {}
_vectors_lock = threading.Lock()


def similarities(encoder: Encoder, texts: Sequence[str], tools: Sequence[Tool]) -> list[float]:
    """For each tool, the best cosine between any of `texts` and its description or examples."""
    views = [_views(tool) for tool in tools]
    flat = [view for group in views for view in group]
    best = iter((_encode_once(encoder, flat) @ encoder.encode(texts).T).max(axis=1).tolist())
    return [max(next(best) for _ in group) for group in views]


def _views(tool: Tool) -> list[str]:
    return [f"{_WORD_BREAK.sub(' ', tool.name)}: {tool.description}", *tool.examples]


def _encode_once(encoder: Encoder, texts: Sequence[str]) -> NDArray[np.float32]:
    import numpy as np

    with _vectors_lock:
        if len(_vectors) > _MAX_VECTORS:
            _vectors.clear()
        name = encoder.name
        if new := [text for text in dict.fromkeys(texts) if (name, text) not in _vectors]:
            _vectors.update(zip(((name, text) for text in new), encoder.encode(new), strict=True))
        return np.stack([_vectors[name, text] for text in texts])
