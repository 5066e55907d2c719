"""A server's lists and results, read leniently.

The SDK refuses a whole reply for one odd tool or one unknown kind of content. So `set_aside` gives
it a plain stand-in, and the reply itself comes through in `_meta`, for this module to read.
"""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from mcp.types import Result

Json = dict[str, Any]

_ORIGINAL = "tercel/original"


class Content(str):
    """A result that is more than text, in words.

    Attributes:
        blocks: its `content`, as the server sent it.
        structured: its `structuredContent`, or `None`.
    """

    blocks: list[Any]
    structured: Any


async def set_aside(message: Any, send: Callable[[Any], Awaitable[Json]]) -> Json:
    """Middleware for the SDK's client."""
    reply = await send(message)
    if message.method == "tools/list":
        plain = {"tools": [_plain_tool(one) for one in as_list(reply.get("tools")) if name_of(one)]}
    elif message.method == "tools/call":
        plain = {"content": []}
    else:
        return reply
    kept: Json = {key: reply[key] for key in ("resultType", "ttlMs", "cacheScope") if key in reply}
    if kept.get("resultType", "complete") != "complete":
        return reply
    return {**kept, **plain, "_meta": {_ORIGINAL: reply}}


def original(result: Result) -> Json:
    reply: Json = (result.meta or {})[_ORIGINAL]
    return reply


def name_of(entry: object) -> str:
    name = entry.get("name") if isinstance(entry, Mapping) else None
    return name if isinstance(name, str) else ""


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def read_result(reply: Json) -> Any:
    """A result's text or its structured value, or `Content` where neither is the whole of it."""
    blocks, structured = as_list(reply.get("content")), reply.get("structuredContent")
    text = "\n".join(map(_in_words, blocks))
    is_text = all(as_object(block).get("type", "text") == "text" for block in blocks)
    if is_text and structured is not None and (not text.strip() or _loaded(text) == structured):
        return structured
    if structured is not None and not _repeats(structured, blocks):
        text += f"\n{json.dumps(structured, ensure_ascii=False)}"
    elif is_text:
        return text
    content = Content(text)
    content.blocks, content.structured = blocks, structured
    return content


def _repeats(structured: object, blocks: list[Any]) -> bool:
    """Whether the blocks say it all. Servers put a plain result under one key."""
    texts = list(map(_in_words, blocks))
    values = list(map(_loaded, texts))
    wrapped = list(as_object(structured).values())
    forms = [blocks, texts, values, *texts, *values]
    return structured in values or (len(wrapped) == 1 and wrapped[0] in forms)


def _loaded(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _plain_tool(entry: Json) -> Json:
    # The SDK reads the properties, for those that must be repeated in HTTP headers.
    properties = as_object(as_object(entry.get("inputSchema")).get("properties"))
    properties = {name: as_object(schema) for name, schema in properties.items()}
    return {"name": entry["name"], "inputSchema": {"type": "object", "properties": properties}}


def _in_words(block: object) -> str:
    if not isinstance(block, dict):
        return str(block)
    body = as_object(block.get("resource")) or block
    if isinstance(text := body.get("text"), str):
        return text
    facts = [str(body[key]) for key in ("name", "uri", "mimeType") if body.get(key)]
    if isinstance(data := body.get("data", body.get("blob")), str):
        facts.append(f"{len(data.rstrip('=')) * 3 // 4} bytes")
    kind = str(block.get("type", "content")).replace("_", " ")
    return f"[{kind}: {', '.join(facts)}]" if facts else f"[{kind}]"
