"""Idempotency keys: what became of a request that may be sent again."""

from __future__ import annotations

import hashlib
import hmac
import json
from typing import Literal, NamedTuple

import sqlalchemy as sa

from tercel.storage._database import Database
from tercel.storage._sessions import Data
from tercel.storage._tables import keys, sessions


class Key(NamedTuple):
    digest: str
    fingerprint: str

    @classmethod
    def of(cls, key: str, request: object) -> Key:
        """Neither is stored. With a plain hash of the request, a blocked text could be guessed."""
        secret, text = json.dumps(key).encode(), json.dumps(request, sort_keys=True).encode()
        return cls(hashlib.sha256(secret).hexdigest(), hmac.digest(secret, text, "sha256").hex())


class Earlier(NamedTuple):
    """The first request with a key: `done`, with its `reply`; `running`; `died`; or `other`, if
    it was a different request."""

    state: Literal["done", "running", "died", "other"]
    session_id: str
    reply: Data | None = None


class KeyTakenError(Exception):
    """Another request got to the key first."""


def recall(database: Database, key: Key) -> Earlier | None:
    is_held = sa.and_(
        sessions.c.id == keys.c.session_id,
        sessions.c.holder == keys.c.holder,
        sessions.c.held_until > database.now,
    )
    query = (
        sa.select(keys.c.fingerprint, keys.c.session_id, keys.c.reply, sessions.c.holder)
        .select_from(keys.outerjoin(sessions, is_held))
        .where(keys.c.digest == key.digest)
    )
    with database.read() as connection:
        row = connection.execute(query).first()
    if row is None:
        return None
    if row.fingerprint != key.fingerprint:
        return Earlier("other", row.session_id)
    if row.reply is not None:
        return Earlier("done", row.session_id, row.reply)
    return Earlier("running" if row.holder else "died", row.session_id)
