"""All that uses a private part of Pydantic AI, or a setting of its whole process."""

from __future__ import annotations

import threading
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import pydantic_ai as pai
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.function import FunctionStreamedResponse

Writing = AsyncGenerator[str | pai.ModelResponse, None]
"""A response as a generator: its text first, and then the whole."""

_lock = threading.Lock()
_banner_was: list[bool] = []


@contextmanager
def no_banner() -> Iterator[None]:
    """Turn off, while any run of ours lasts, the banner that asks a server for a new version."""
    with _lock:
        _banner_was.append(pai.BANNER_ENABLED)
        pai.BANNER_ENABLED = False
    try:
        yield
    finally:
        with _lock:
            pai.BANNER_ENABLED = _banner_was.pop()


class QuietModel(Model):
    @asynccontextmanager
    async def _run_scope(self) -> AsyncGenerator[None, None]:
        with no_banner():
            yield


def instructions_of(
    model: Model, messages: list[pai.ModelMessage], parameters: ModelRequestParameters
) -> list[str]:
    return [part.content for part in model._get_instruction_parts(messages, parameters) or ()]


@asynccontextmanager
async def stream(
    writing: Writing, model: Model, parameters: ModelRequestParameters
) -> AsyncGenerator[StreamedResponse, None]:
    async with aclosing(writing):
        yield _Stream(parameters, model.model_name, writing)


@dataclass
class _Stream(FunctionStreamedResponse):
    """What is stored is the closing response, which may differ from the text that was shown."""

    _iter: AsyncIterator[Any]
    _response: pai.ModelResponse | None = None

    def __post_init__(self) -> None:
        """The response has the usage, so none is estimated."""

    async def _get_event_iterator(self) -> AsyncIterator[pai.ModelResponseStreamEvent]:
        parts = self._parts_manager
        while not self.cancelled and (item := await anext(self._iter, None)) is not None:
            if isinstance(item, str):
                for event in parts.handle_text_delta(vendor_part_id="text", content=item):
                    yield event
                continue
            self._response, self._usage = item, item.usage
            for part in item.parts:
                if not isinstance(part, pai.TextPart):
                    yield parts.handle_part(vendor_part_id=None, part=part)

    def get(self) -> pai.ModelResponse:
        so_far = super().get()
        return so_far if self._response is None else replace(self._response, state=so_far.state)
