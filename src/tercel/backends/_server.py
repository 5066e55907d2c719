"""What the backends for model servers have in common."""

from __future__ import annotations

import logging
import os
import threading
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from tercel._runtime import holding
from tercel._settings import require_count
from tercel.backends._base import Backend
from tercel.backends._refusals import Hints
from tercel.backends._transport import Transport
from tercel.errors import TercelConfigError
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

    def __init__(
        self,
        address: Address,
        hints: Hints,
        *,
        api_key: str | None,
        timeout: float | None,
        seed: int,
        profile: Profile | None,
        max_output_tokens: int,
        max_reply_bytes: int,
    ) -> None:
        if not isinstance(profile, Profile | None):
            raise TercelConfigError(
                f"profile must be a Profile, not {type(profile).__name__}.",
                hint="tercel.models.find_profile(name) gives one.",
            )
        self._profile = profile
        self._seed = require_count("seed", seed, 0)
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
