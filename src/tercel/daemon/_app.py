"""Putting the daemon together."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tercel import __version__
from tercel.agent import Agent, as_agent
from tercel.daemon import _web, hawk, openai
from tercel.daemon._daemon import Daemon
from tercel.daemon._http import ERRORS, Data, JsonReply, as_api_error
from tercel.daemon._jobs import Jobs
from tercel.daemon._middleware import OPEN_PATHS, Access, Middleware
from tercel.errors import StorageError
from tercel.guards import Atom
from tercel.storage import NOT_WRITABLE, Database, DatabaseLike
from tercel.tools import read_context

# A router that is listed here gets the key, the body's checks, the errors and the metrics.
_ROUTERS = (*hawk.ROUTERS, *openai.ROUTERS, _web.router)


def create_app(
    agent: Agent | Atom[Any],
    *,
    database: Database | DatabaseLike = None,
    api_key: str | None = None,
    keyless: bool = False,
    allowed_hosts: Iterable[str] = (),
    concurrency: int = 4,
    max_queue: int = 256,
    context: Mapping[str, Any] | None = None,
) -> FastAPI:
    """Serve `agent`, or an atom with the native connector. The key is `app.state.api_key`.

    Args:
        database: a SQLAlchemy URL or a path; `None` is a SQLite file in the user's data folder.
        api_key: what clients must send; `None` generates one.
        keyless: need no key, and serve only loopback.
        allowed_hosts: names that a proxy serves the daemon under, for `Host` and `Origin`.
        concurrency: how many turns run at once.
        max_queue: how many more may wait. Further ones get a 429.
        context: the values of the tools' `Injected` parameters, by name.
    """
    agent = as_agent(agent, "the daemon cannot serve")
    access = Access(api_key, keyless=keyless, hosts=allowed_hosts)
    jobs, values = Jobs(concurrency, max_queue), read_context(agent.tools, context)
    store = database if isinstance(database, Database) else Database(database)
    daemon = Daemon(agent, store, jobs, values)

    def close() -> None:
        jobs.stop_all()
        daemon.turns.close()
        if store is not database:
            store.close()

    try:
        daemon.turns.check()
    except StorageError as error:
        if error.hint == NOT_WRITABLE:  # A lock or a full disk may pass, and `ready` tells of them.
            close()
            raise

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        daemon.warm_up()
        yield
        await asyncio.to_thread(close)

    app = _App(
        title="tercel",
        summary="A small local model that calls functions, behind Hawk's and OpenAI's APIs.",
        version=__version__,
        lifespan=lifespan,
        docs_url=None,  # Both of these pages load their scripts from a CDN.
        redoc_url=None,
        responses=ERRORS,
        default_response_class=JsonReply,
        exception_handlers=dict.fromkeys((HTTPException, RequestValidationError), _refuse),
        generate_unique_id_function=lambda route: route.name,
        # FastAPI's own records quote exceptions, which may quote prompts.
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.state.daemon, app.state.access, app.state.api_key = daemon, access, access.key
    app.add_middleware(Middleware, daemon=daemon, access=access)
    for router in _ROUTERS:
        app.include_router(router)
    return app


class _App(FastAPI):
    def openapi(self) -> Data:
        """Adds the key, which `Middleware` checks where FastAPI cannot see it."""
        document = super().openapi()
        if self.state.api_key:
            document["components"]["securitySchemes"] = {
                "bearer": {"type": "http", "scheme": "bearer"},
                "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
            }
            document["security"] = [{"bearer": []}, {"header": []}]
            for path in OPEN_PATHS & document["paths"].keys():
                for operation in document["paths"][path].values():
                    operation["security"] = []
        return document


async def _refuse(request: Request, error: Exception) -> Response:
    return as_api_error(error).response(request.scope)
