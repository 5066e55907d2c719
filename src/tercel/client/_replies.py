"""From an HTTP response to a value of a known type."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterable
from typing import Any, TypeVar

import httpx2
from pydantic import ValidationError

from tercel.client._errors import malformed, parse_error
from tercel.wire import DEFAULT_MAX_REPLY_BYTES, library_of, read_json
from tercel.wire.hawk import SESSION_HEADER, ChatResponse, PaginatedResponse, WireModel

M = TypeVar("M", bound=WireModel)


class Reply:
    """A response of a blocking client or an async one. `body` is `None` until it has been read."""

    def __init__(
        self, response: httpx2.Response, is_async: bool, max_bytes: int = DEFAULT_MAX_REPLY_BYTES
    ) -> None:
        self.response, self.is_async, self.max_bytes = response, is_async, max_bytes
        headers = response.headers
        self.session_id = headers.get(SESSION_HEADER) or headers.get("X-Rho-Session-ID") or ""
        self.chunks = response.aiter_bytes() if is_async else _as_async(response.iter_bytes())
        self.body: bytes | None = None

    async def receive(self, *, stream: bool, accepted: int | None = None) -> None:
        """Read the body, or raise the error that it stands for. A broken one raises its library's.

        Args:
            stream: leave it unread if it holds events.
            accepted: an error status whose JSON is an answer.
        """
        response = self.response
        is_json = response.headers.get("Content-Type", "").lower().startswith("application/json")
        is_answer = response.is_success or (response.status_code == accepted and is_json)
        if self.body is not None or (is_answer and stream and not is_json):
            return
        body = bytearray()
        try:
            async for chunk in self.chunks:
                body += chunk
                if len(body) > self.max_bytes:
                    break
        except library_of(response).RequestError:
            if is_answer:  # Otherwise the status says enough.
                raise
        finally:
            await self.close()
        self.body = bytes(body)
        if not is_answer:
            raise parse_error(self.whole())
        if len(body) > self.max_bytes:
            hint = "ask for less, or raise the client's max_reply_bytes."
            raise malformed(f"is larger than {self.max_bytes} bytes", "E_LIMIT", hint)

    async def close(self) -> None:
        # Left to the collector, the generator would be closed later, perhaps with no loop.
        if not getattr(self.chunks, "ag_running", False):
            await self.chunks.aclose()
        if not self.response.is_closed:
            await self.response.aclose() if self.is_async else self.response.close()

    def whole(self) -> httpx2.Response:
        """The response as if it had been read, which it was in pieces to bound its size."""
        headers = httpx2.Headers(self.response.headers.raw)
        headers.pop("Content-Encoding", None)
        return httpx2.Response(self.response.status_code, headers=headers, content=self.body)

    def json(self) -> Any:
        data = parse_json(self.body or b"")
        if isinstance(data, dict) and data.get("error") and "response" not in data:
            error = parse_error(self.whole())
            error.safe_to_repeat = not self.response.is_success
            raise error
        return data

    def chat(self) -> ChatResponse:
        reply = read(ChatResponse, self.json())
        if not reply.model_fields_set & {"response", "tool_calls", "session_id"}:
            raise malformed('has no "response"')
        reply.session_id = reply.session_id or self.session_id
        return reply


async def _as_async(chunks: Iterable[bytes]) -> AsyncGenerator[bytes, None]:
    for chunk in chunks:
        yield chunk


def parse_json(text: str | bytes) -> Any:
    try:
        return read_json(text if isinstance(text, str) else text.decode("utf-8-sig"))
    except ValueError:
        raise malformed("is not JSON") from None


def read(kind: type[M], data: Any) -> M:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        place = first_fault(error)[0]
        raise malformed(f'has no valid "{place}"' if place else "is not a JSON object") from None


def read_page(kind: type[M], data: Any) -> PaginatedResponse[M]:
    """Read the envelope, or a bare array as its only page. Go writes an empty array as null."""
    if data is None or isinstance(data, list):
        data = {"data": data, "total": len(data or ())}
    elif isinstance(data, dict) and "data" not in data:
        raise malformed("is not a list")
    return read(PaginatedResponse[kind], data)  # type: ignore[valid-type]


def first_fault(error: ValidationError) -> tuple[str, str]:
    """Where a value is wrong, and how."""
    fault = error.errors()[0]
    return ".".join(map(str, fault["loc"])), fault["msg"]
