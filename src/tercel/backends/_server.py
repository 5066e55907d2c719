"""What the backends for model servers have in common."""

from __future__ import annotations

import logging
import os
import threading
from abc import abstractmethod
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from tercel._runtime import holding
from tercel._settings import env_count, require_count
from tercel.backends._base import DEFAULT_MAX_OUTPUT_TOKENS, Backend, Chunk, Request
from tercel.backends._refusals import Hints
from tercel.backends._transport import Transport
from tercel.errors import BackendError, TercelConfigError
from tercel.models import Profile
from tercel.wire import Address, require_header, require_seconds

T = TypeVar("T")

logger = logging.getLogger("tercel")

# Loading a model, reading 4,000 tokens at 30 a second and writing 512 at 5 all fit in this.
DEFAULT_TIMEOUT_SECONDS = 300.0


@dataclass(frozen=True)
class ServerReport:
    """What a working server said of itself, and what would make it work better."""

    summary: str
    advice: tuple[str, ...] = ()


class Learned(Generic[T]):
    """A fact about a server, asked for by one thread when first needed. Failures are not kept."""

    def __init__(self) -> None:
        self._value: T | None = None
        self._lock = threading.Lock()

    def get(self, ask: Callable[[], T]) -> T:
        if (value := self._value) is None:
            with holding(self._lock):
                if (value := self._value) is None:
                    value = self._value = ask()
        return value

    def set(self, value: T | None) -> None:
        self._value = value


class ServerBackend(Backend):
    """A backend that reaches its model over HTTP. Making one contacts nothing."""

    _PROVIDER: ClassVar[str]

    def __init__(
        self,
        address: Address,
        hints: Hints,
        *,
        api_key: str | None,
        timeout: float | None,
        seed: int,
        profile: Profile | None,
        max_output_tokens: int | None,
        max_reply_bytes: int,
    ) -> None:
        if not isinstance(profile, Profile | None):
            raise TercelConfigError(
                f"profile must be a Profile, not {type(profile).__name__}.",
                hint="tercel.models.find_profile(name) gives one.",
            )
        self._profile = profile
        self._seed = require_count("seed", seed, 0)
        if max_output_tokens is None:
            max_output_tokens = env_count("TERCEL_MAX_OUTPUT_TOKENS") or DEFAULT_MAX_OUTPUT_TOKENS
        self.max_output_tokens = require_count("max_output_tokens", max_output_tokens)
        self._transport = Transport(
            address,
            hints,
            api_key=_read_key(api_key),
            timeout_seconds=_read_timeout(timeout),
            max_reply_bytes=require_count("max_reply_bytes", max_reply_bytes),
        )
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
        address = self._transport.address
        return {
            "gen_ai.provider.name": self._PROVIDER,
            "gen_ai.request.model": getattr(self, "model", self.name),
            "server.address": address.host,
            "server.port": address.port,
        }

    def stream(self, request: Request) -> Generator[Chunk, None, None]:
        # A server keeps reasoning out of the text, and may not even report it. Asking again would
        # only spend the same tokens, so this is no fault for the router to repair.
        is_blank = request.prompt is None and request.max_tokens == self.max_output_tokens
        with closing(super().stream(request)) as chunks:
            for chunk in chunks:
                is_blank = is_blank and not (chunk.text.strip() or chunk.calls)
                if is_blank and chunk.finish == "length":
                    raise BackendError(
                        "E_TRUNCATED",
                        f"the model was still thinking at the cap of {request.max_tokens} tokens.",
                        hint="raise TERCEL_MAX_OUTPUT_TOKENS (max_output_tokens= in Python), "
                        "or use a model that does not think first.",
                    )
                yield chunk

    @abstractmethod
    def check(self, timeout: float | None = None) -> ServerReport:
        """Make sure that the server is there and has the model, or raise `BackendError`.

        No text is generated, and no model is loaded.
        """

    def close(self) -> None:
        self._transport.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


def environment(name: str) -> str:
    return os.environ.get(name, "").strip()


def require_name(model: object) -> str:
    if not isinstance(model, str) or not model.strip():
        raise TercelConfigError(f"model must be the name of a model, not {model!r}.")
    return model.strip()


def _read_key(key: object) -> str | None:
    if key is None:
        key = environment("TERCEL_BACKEND_API_KEY")
    return require_header("the API key", key) or None


def _read_timeout(timeout: object) -> float:
    name = "timeout"
    if timeout is None:
        name = "TERCEL_BACKEND_TIMEOUT"
        try:
            timeout = float(environment(name) or DEFAULT_TIMEOUT_SECONDS)
        except ValueError:
            timeout = environment(name)
    return require_seconds(name, timeout)
