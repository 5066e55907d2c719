"""What may go into the graph. The same rules hold for a call and for an imported file."""

from __future__ import annotations

import reprlib
import secrets
from collections.abc import Collection

from tercel._settings import require_count, require_names
from tercel.errors import TercelConfigError
from tercel.storage import SUPERSEDES, NewNode

DEFAULT_SCOPE = "project"
DEFAULT_TYPE = "decision"
NODE_TYPES = (
    *("fact", "preference", "decision", "convention", "spec", "task"),
    *("bug", "skill", "file", "entity", "session"),
)
ACYCLIC_TYPES = (SUPERSEDES, "caused_by", "led_to", "learned_in", "part_of")
EDGE_TYPES = (*ACYCLIC_TYPES, "relates_to", "depends_on", "touches")
MAX_NODES = 1000
MAX_DEPTH = 10

_MAX_CONTENT_CHARS = 20_000
_MAX_SUMMARY_CHARS = 1000
_MAX_NAME_CHARS = 200
_MAX_TAGS = 32


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(8)}"


def new_node(
    node_id: str,
    created_at: float,
    content: object,
    *,
    type: object = DEFAULT_TYPE,
    summary: object = None,
    tags: object = None,
    project: object = None,
    session: object = None,
    agent: object = None,
) -> NewNode:
    data = {
        "content": _text("the content", content, _MAX_CONTENT_CHARS),
        "summary": optional_text("the summary", summary, _MAX_SUMMARY_CHARS),
        "tags": _tags(tags),
        "session": optional_text("the session", session),
        "agent": optional_text("the agent", agent),
    }
    given = {name: value for name, value in data.items() if value}
    return NewNode(
        node_id, created_at, node_type(type), optional_text("the project", project), given
    )


def node_type(value: object) -> str:
    return _choice("node", value, NODE_TYPES)


def edge_type(value: object) -> str:
    return _choice("edge", value, EDGE_TYPES)


def scope_name(value: object) -> str:
    return _text("the scope", value, _MAX_NAME_CHARS)


def bounded(name: str, value: object, minimum: int, maximum: int) -> int:
    if (count := require_count(name, value, minimum)) > maximum:
        raise TercelConfigError(f"{name} must be at most {maximum}, not {count}.")
    return count


def optional_text(name: str, value: object, max_chars: int = _MAX_NAME_CHARS) -> str | None:
    return None if value is None or value == "" else _text(name, value, max_chars)


def _text(name: str, value: object, max_chars: int) -> str:
    if not isinstance(value, str):
        raise TercelConfigError(f"{name} must be text, not {type(value).__name__}.")
    if not value.strip():
        raise TercelConfigError(f"{name} is empty.")
    if len(value) > max_chars:
        raise TercelConfigError(
            f"{name} has {len(value)} characters, and the limit is {max_chars}.", code="E_LIMIT"
        )
    return value


def _choice(kind: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise TercelConfigError(
            f"there is no {kind} type {reprlib.repr(value)}.",
            hint=f"use one of {', '.join(choices)}.",
        )
    return value


def _tags(value: object) -> list[str]:
    if value is None:
        return []
    names = value.split(",") if isinstance(value, str) else require_names("tags", value)
    tags = list(dict.fromkeys(filter(None, map(str.strip, names))))
    if len(tags) > _MAX_TAGS:
        raise TercelConfigError(
            f"there are {len(tags)} tags, and the limit is {_MAX_TAGS}.", code="E_LIMIT"
        )
    return [_text("a tag", tag, _MAX_NAME_CHARS) for tag in tags]
