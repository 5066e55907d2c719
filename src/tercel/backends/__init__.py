"""Sources of model text, and the protocol for writing another."""

from typing import TYPE_CHECKING

from tercel._lazy import lazy_getattr
from tercel.backends._base import Backend, Candidate, Capabilities, Chunk, Completion, Request
from tercel.backends._base import context_overflow as context_overflow
from tercel.backends._control import escape as escape
from tercel.backends._control import restore as restore
from tercel.backends._control import unmarked as unmarked
from tercel.backends._embedded import EmbeddedBackend
from tercel.backends._embedded import choose_engine as choose_engine
from tercel.backends._replay import Moment as Moment
from tercel.backends._replay import Recorded as Recorded
from tercel.backends._replay import RecordedCall as RecordedCall
from tercel.backends._replay import Recorder as Recorder
from tercel.backends._replay import ReplayBackend
from tercel.backends._specs import ModelLike, open_backend
from tercel.errors import BackendError

# These need asyncio and httpx2, which are slow to import and of no use to a local model.
if TYPE_CHECKING:
    from tercel.backends._llama_server import LlamaCppBackend
    from tercel.backends._ollama import OllamaBackend
    from tercel.backends._openai import OpenAIBackend
    from tercel.backends._server import ServerBackend as ServerBackend
else:
    _SERVERS = {
        "LlamaCppBackend": "_llama_server",
        "OllamaBackend": "_ollama",
        "OpenAIBackend": "_openai",
        "ServerBackend": "_server",
    }
    __getattr__ = lazy_getattr(__name__, _SERVERS)

__all__ = [
    "Backend",
    "BackendError",
    "Candidate",
    "Capabilities",
    "Chunk",
    "Completion",
    "EmbeddedBackend",
    "LlamaCppBackend",
    "ModelLike",
    "OllamaBackend",
    "OpenAIBackend",
    "ReplayBackend",
    "Request",
    "open_backend",
]
