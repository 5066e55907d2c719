"""The stored responses of OpenAI's API.

A row holds its own input and output, and only names the response that it continues. So no text is
kept twice, and deleting a response deletes all that it said.
"""

from __future__ import annotations

import math
import time
from contextlib import suppress
from typing import Any, NamedTuple

import sqlalchemy as sa

from tercel.errors import StorageError
from tercel.storage._database import Database
from tercel.storage._sessions import has_id
from tercel.storage._tables import responses

_KEEP_SECONDS = 30 * 86400
_SWEEP_SECONDS = 3600


class StoredResponse(NamedTuple):
    """`root_id` is the first response of its conversation, and `input` a list of items."""

    id: str
    previous_id: str | None
    root_id: str
    created_at: float
    input: list[dict[str, Any]]
    response: dict[str, Any]


class Responses:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._swept = -math.inf

    def add(self, response: StoredResponse) -> None:
        self._database.change(responses.insert().values(response._asdict()))
        self._sweep()

    def get(self, response_id: str) -> StoredResponse | None:
        self._sweep()
        query = sa.select(responses).where(has_id(responses.c.id, response_id))
        return next(map(StoredResponse._make, self._database.rows(query)), None)

    def conversation(self, response_id: str) -> list[StoredResponse]:
        """A response after those that it continues, as far back as none is missing."""
        links = sa.select(responses.c.id, responses.c.previous_id)
        chain = links.add_columns(sa.literal_column("0").label("age"))
        found = chain.where(has_id(responses.c.id, response_id)).cte(recursive=True)
        earlier = links.add_columns(found.c.age + 1).where(responses.c.id == found.c.previous_id)
        found = found.union_all(earlier)
        query = sa.select(responses).join(found, found.c.id == responses.c.id)
        rows = self._database.rows(query.order_by(found.c.age.desc()))
        return [StoredResponse(*row) for row in rows]

    def delete(self, response_id: str) -> bool:
        """Remove a response and all of its text, and say whether there was one."""
        return self._delete(has_id(responses.c.id, response_id))

    def _sweep(self) -> None:
        """At most hourly, delete the conversations that nobody has continued for 30 days.

        Clients store by default, and the API has no list, so nobody could find these to delete.
        """
        if time.monotonic() - self._swept < _SWEEP_SECONDS:
            return
        self._swept, old = time.monotonic(), time.time() - _KEEP_SECONDS
        other = responses.alias()
        is_live = sa.exists().where(
            other.c.root_id == responses.c.root_id, other.c.created_at >= old
        )
        with suppress(StorageError):  # It is no part of the request that came by.
            self._delete(sa.and_(responses.c.created_at < old, ~is_live))

    def _delete(self, condition: sa.ColumnElement[bool]) -> bool:
        if count := self._database.change(responses.delete().where(condition)):
            self._database.scrub_soon()
        return count > 0
