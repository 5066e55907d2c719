"""From a reply to a value of a known type. No error here quotes the reply, which may be private."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx2
from pydantic import ValidationError

from tercel.client._errors import HawkAPIError, parse_error
from tercel.client._flow import Flow, either
from tercel.wire import library_of, read_json
from tercel.wire.hawk import SESSION_HEADER, ChatResponse, PaginatedResponse, WireModel

M = TypeVar("M", bound=WireModel)

_SESSION_HEADERS = (SESSION_HEADER, "X-Rho-Session-ID")


@dataclass(frozen=True)
class Reply:
    """`body` is `None` while the `response` is an open stream."""

    response: httpx2.Response
    body: bytes | None = b""

    @property
    def session_id(self) -> str:
        return next(filter(None, map(self.response.headers.get, _SESSION_HEADERS)), "")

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


def receive(
    response: httpx2.Response, max_bytes: int, *, stream: bool, accepted: Collection[int] = ()
) -> Flow[Reply]:
    """Read a response, or raise the error that it stands for. A broken one raises its library's.

    Args:
        stream: leave it open if it holds events.
        accepted: error statuses whose JSON is an answer.
    """
    is_json = response.headers.get("Content-Type", "").lower().startswith("application/json")
    is_answer = response.is_success or (response.status_code in accepted and is_json)
    if is_answer and stream and not is_json:
        return Reply(response, None)
    body = bytearray()
    try:
        yield from either(
            lambda: _read_body(response, body, max_bytes),
            lambda: _aread_body(response, body, max_bytes),
        )
    except library_of(response).RequestError:
        if is_answer:  # Otherwise the status says enough.
            raise
    reply = Reply(response, bytes(body))
    if not is_answer:
        raise parse_error(reply.whole())
    if len(body) > max_bytes:
        hint = "ask for less, or raise the client's max_reply_bytes."
        raise malformed(f"is larger than {max_bytes} bytes", code="E_LIMIT", hint=hint)
    return reply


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


def malformed(
    what: str,
    *,
    code: str = "E_DAEMON_PROTOCOL",
    hint: str = "check that the address belongs to a daemon, and read its log.",
) -> HawkAPIError:
    error = HawkAPIError(f"the daemon's reply {what}.", code=code, hint=hint)
    error.safe_to_repeat = False
    return error


def _read_body(response: httpx2.Response, body: bytearray, max_bytes: int) -> None:
    try:
        for chunk in response.iter_bytes():
            body += chunk
            if len(body) > max_bytes:
                break
    finally:
        if not response.is_closed:
            response.close()


async def _aread_body(response: httpx2.Response, body: bytearray, max_bytes: int) -> None:
    try:
        async with aclosing(response.aiter_bytes()) as chunks:
            async for chunk in chunks:
                body += chunk
                if len(body) > max_bytes:
                    break
    finally:
        if not response.is_closed:
            await response.aclose()
