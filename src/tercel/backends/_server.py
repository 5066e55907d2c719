"""What the backends for model servers have in common."""

from __future__ import annotations

import logging
import os
import threading
from abc import abstractmethod
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Any, ClassVar, NamedTuple, TypedDict, TypeVar, cast

from tercel._runtime import holding
from tercel._settings import require_count
from tercel.backends._base import Backend, Chunk, Request, count_setting
from tercel.backends._replies import Hints
from tercel.backends._transport import Transport
from tercel.errors import BackendError, TercelConfigError
from tercel.models import Profile
from tercel.wire import DEFAULT_MAX_REPLY_BYTES, Address, require_header, require_seconds

T = TypeVar("T")
Server = TypeVar("Server", bound="ServerBackend")

logger = logging.getLogger("tercel")

# Loading a model, reading 4,000 tokens at 30 a second and writing 512 at 5 all fit in this.
_DEFAULT_TIMEOUT_SECONDS = 300.0


class ServerOptions(TypedDict, total=False):
    """The keywords that every server's backend takes.

    Attributes:
        timeout: seconds for one whole call; `TERCEL_BACKEND_TIMEOUT`, or else 300.
        api_key: a bearer token; `TERCEL_BACKEND_API_KEY`, or else none.
        profile: the model's profile, where neither its name nor its metadata gives it away.
        max_output_tokens: the longest reply; `TERCEL_MAX_OUTPUT_TOKENS`, or else 512.
        max_reply_bytes: the most that is read from the server for one request.
    """

    timeout: float | None
    seed: int
    api_key: str | None
    profile: Profile | None
    max_output_tokens: int | None
    max_reply_bytes: int


class ServerReport(NamedTuple):
    """What a working server said of itself, and what would make it work better."""

    summary: str
    advice: list[str]


class ServerBackend(Backend):
    """A backend that reaches its model over HTTP. Making one contacts nothing."""

    _PROVIDER: ClassVar[str]

    def __init__(self, address: Address, hints: Hints, options: ServerOptions) -> None:
        if unknown := options.keys() - ServerOptions.__optional_keys__:
            raise TypeError(f"{type(self).__name__} takes no keyword {min(unknown)!r}.")
        self._profile = options.get("profile")
        if not isinstance(self._profile, Profile | None):
            message = f"profile must be a Profile, not {type(self._profile).__name__}."
            raise TercelConfigError(message, hint="tercel.models.find_profile(name) gives one.")
        self._seed = require_count("seed", options.get("seed", 0), 0)
        longest = count_setting("max_output_tokens", options.get("max_output_tokens"))
        self.max_output_tokens = longest or self.max_output_tokens
        if (key := options.get("api_key")) is None:
            key = environment("TERCEL_BACKEND_API_KEY")
        key = require_header("the API key", key)
        most_bytes = options.get("max_reply_bytes", DEFAULT_MAX_REPLY_BYTES)
        self._transport = Transport(
            address,
            hints,
            authorization=f"Bearer {key}" if key else address.basic_auth,
            timeout_seconds=_read_timeout(options.get("timeout")),
            max_reply_bytes=require_count("max_reply_bytes", most_bytes),
        )
        self._facts: dict[str, Any] = {}  # What has been learned about the server.
        self._asking = threading.RLock()
        if not address.is_loopback:
            clear = ", unencrypted" if address.scheme == "http" else ""
            logger.warning("prompts leave this machine%s: the server is %s.", clear, address.origin)

    @property
    def base_url(self) -> str:
        """The server's address, less any credentials."""
        return str(self._transport.address)

    @property
    def timeout(self) -> float:
        """The seconds that one call may take, from connecting to its last byte."""
        return self._transport.timeout_seconds

    @property
    def span_attributes(self) -> dict[str, Any]:
        return {
            "gen_ai.provider.name": self._PROVIDER,
            "gen_ai.request.model": getattr(self, "model", self.name),
            "server.address": self._transport.address.host,
            "server.port": self._transport.address.port,
        }

    def stream(self, request: Request) -> Generator[Chunk, None, None]:
        # A server keeps reasoning out of the text, and may not even report it. Asking again would
        # only spend the same tokens, so this is no fault for the router to repair.
        is_blank = request.prompt is None and request.max_tokens == self.max_output_tokens
        call = self._transport.one_call()
        with closing(super().stream(request)) as chunks:
            while chunk := call.run(lambda: next(chunks, None)):
                is_blank = is_blank and not (chunk.text.strip() or chunk.calls)
                if is_blank and chunk.finish == "length":
                    raise BackendError(
                        "E_TRUNCATED",
                        f"the model was still thinking at the cap of {request.max_tokens} tokens.",
                        hint="raise TERCEL_MAX_OUTPUT_TOKENS (max_output_tokens= in Python), "
                        "or use a model that does not think first.",
                    )
                yield chunk

    def check(self, timeout: float | None = None) -> ServerReport:
        """Raise `BackendError` unless the server is there and has the model, which is not run."""
        self._facts.clear()
        return self._transport.one_call(timeout).run(self._report)

    @abstractmethod
    def _report(self) -> ServerReport: ...

    def close(self) -> None:
        self._facts.clear()
        self._transport.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @staticmethod
    def _require_name(model: object) -> str:
        if not isinstance(model, str) or not model.strip():
            raise TercelConfigError(f"model must be the name of a model, not {model!r}.")
        return model.strip()


def learned(ask: Callable[[Server], T]) -> Callable[[Server], T]:
    """A fact that one thread asks the server for when it is first needed. A failure is not kept."""

    def recall(backend: Server) -> T:
        if (value := backend._facts.get(ask.__name__)) is None:
            with holding(backend._asking):
                if (value := backend._facts.get(ask.__name__)) is None:
                    value = backend._facts[ask.__name__] = ask(backend)
        return cast(T, value)

    return recall


def environment(name: str) -> str:
    return os.environ.get(name, "").strip()


def _read_timeout(timeout: object) -> float:
    if timeout is not None:
        return require_seconds("timeout", timeout)
    seconds: str | float = environment("TERCEL_BACKEND_TIMEOUT") or _DEFAULT_TIMEOUT_SECONDS
    with suppress(ValueError):
        seconds = float(seconds)
    return require_seconds("TERCEL_BACKEND_TIMEOUT", seconds)
