"""The llama.cpp engine, in this process.

A hybrid model, or one with a sliding window, cannot cut its KV cache back to any token. The engine
can only return to a checkpoint, which it makes four tokens before the end of every prompt. So a
prefix is always read by itself, and the engine is asked to thin out checkpoints that lie close
together, as those of a reply's steps do, before it drops the oldest. If the prefix is lost all the
same, the engine's first report shows that, and it is restored or read again.
"""

from __future__ import annotations

import logging
import os
import queue
import secrets
import threading
import weakref
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tercel._machine import check_not_exiting, cpu_allowance, exiting, must_stop, native_lock
from tercel._runtime import check_cancelled, holding, spawn
from tercel.backends._base import Chunk, Request, context_overflow
from tercel.backends._control import pieces
from tercel.backends._engine import Engine, EngineSettings, PrefixCache
from tercel.backends._llama import read_odds, sampling_fields
from tercel.backends._replies import Json
from tercel.errors import BackendError
from tercel.messages import Usage

logger = logging.getLogger("tercel")

# The engine reports progress, and can be stopped, only between batches.
_CPU_BATCH_TOKENS = 64
_POLL_SECONDS = 0.05
# One checkpoint can take 100 MB. Their gap is less than a batch, since the engine makes another
# one batch before a prompt's end, and would keep that in place of the last.
_MAX_CHECKPOINTS = 16
_CHECKPOINT_GAP_TOKENS = 48
_MAX_REREAD_TOKENS = _CHECKPOINT_GAP_TOKENS + 8


class LlamaEngine(Engine):
    """A model with one slot of context."""

    def __init__(self, path: Path, settings: EngineSettings) -> None:
        import httpx2
        import xllamacpp

        super().__init__(path, (xllamacpp.__version__, settings.gpu_layers), settings)
        self._running = native_lock()
        self._held = ""
        self._counted = ("", 0)  # The latest prefix, and its length in tokens.
        key = secrets.token_urlsafe(32)
        self._server = xllamacpp.Server(_parameters(path, settings, key, self._disk))
        self._http = httpx2.Client(
            base_url=self._server.listening_address,
            headers={"Authorization": f"Bearer {key}"},
            timeout=None,
            trust_env=False,
            verify=False,  # Plain HTTP on loopback; loading certificates only costs time.
        )
        weakref.finalize(self, self._http.close)
        # An engine that is freed before its loop has begun waits for that loop for ever. The loop
        # itself answers this.
        self._call("GET", "/slots")
        self.properties = self._call("GET", "/props")
        self.adds_bos = bool(self.tokenize([""]))

    def tokenize(self, pieces: Sequence[str]) -> list[int]:
        body = {"content": list(pieces), "add_special": True}
        tokens: list[int] = self._call("POST", "/tokenize", body)["tokens"]
        return tokens

    def generate(self, prompt: str, request: Request) -> Generator[Chunk, None, None]:
        tokens_read, prefix = 0, request.prefixes[-1] if request.prefixes else ""
        with holding(self.lock):
            for may_retry in (True, False):
                tokens_read += self._warm(request)
                if not self._holds(prefix):
                    tokens_read += self._read_prefix(prefix)
                events = self._complete(prompt, sampling_fields(request, seed=0))
                first = list(islice(events, 1))
                if not (may_retry and prefix and first and self._has_lost(prefix, first[0])):
                    break
                events.close()
                self._held = ""
        with closing(events):
            for event in chain(first, events):
                if "prompt_progress" not in event:
                    yield _read_event(event, tokens_read)

    def _complete(self, prompt: str, fields: Json) -> Generator[Json, None, None]:
        """Yield the events of a completion. Closing them stops the model.

        The work goes on in a thread of its own, so that Ctrl-C is heard at once, and a reader who
        pauses or walks away holds nobody else up.
        """
        parts = pieces(prompt)
        body = fields | {"stream": True, "return_progress": True}
        body["prompt"] = parts[0] if len(parts) == 1 else self.tokenize(parts)
        events: queue.SimpleQueue[Json | None] = queue.SimpleQueue()
        abandoned = threading.Event()
        # Work that the main thread left unread before the exit began must stop too.
        outlasts_exit = exiting.is_set() and not must_stop()

        def is_unwanted() -> bool:
            return abandoned.is_set() or (exiting.is_set() and not outlasts_exit)

        def receive(event: Json) -> bool:
            events.put(event)
            return is_unwanted()

        def work() -> None:
            try:
                with self._running:  # Here, so that no failure of the caller's can leave it held.
                    if not is_unwanted():
                        self._server.handle_completions(body, receive)
            except Exception as error:
                events.put({"error": {"type": type(error).__name__}})
            finally:
                events.put(None)

        try:
            run_aside(work)
            self._held = prompt
            while True:
                check_cancelled()
                with suppress(queue.Empty):
                    if (event := events.get(timeout=_POLL_SECONDS)) is None:
                        check_not_exiting()
                        return
                    if "error" in event:
                        raise _engine_error(event["error"])
                    yield event
        finally:
            abandoned.set()

    def _holds(self, prefix: str) -> bool:
        return self._held.startswith(prefix)

    def _has_lost(self, prefix: str, first_event: Json) -> bool:
        if self._counted[0] != prefix:
            self._counted = prefix, len(self.tokenize(pieces(prefix)))
        return int(first_event["prompt_progress"]["cache"]) < self._counted[1] - _MAX_REREAD_TOKENS

    def _read_prefix(self, prefix: str) -> int:
        *_, last = self._complete(prefix, {"n_predict": 1, "cache_prompt": True})
        return int(last["timings"]["prompt_n"])

    def _save(self, prefix: str, path: Path) -> bool:
        return self._slot("save", prefix, path)

    def _restore(self, prefix: str, path: Path) -> bool:
        with holding(self._running):  # The engine would queue us too, but past cancelling.
            return self._slot("restore", prefix, path)

    def _slot(self, action: str, prefix: str, path: Path) -> bool:
        self._held = ""
        with suppress(BackendError):
            self._call("POST", f"/slots/0?action={action}", {"filename": path.name})
            self._held = prefix
        return self._held == prefix

    def _call(self, method: str, route: str, body: object = None) -> Any:
        import httpx2

        try:
            return self._http.request(method, route, json=body).raise_for_status().json()
        except httpx2.HTTPError as error:
            detail = f"the embedded engine failed on {route}: {type(error).__name__}."
            raise BackendError("E_BACKEND_HTTP", detail) from error


def run_aside(work: Callable[[], None]) -> Future[None]:
    """Start `work` in a thread. Once the exit has begun, nobody would wait for one."""
    if exiting.is_set():
        work()
        done: Future[None] = Future()
        done.set_result(None)
        return done
    try:
        return spawn(work)
    except RuntimeError as error:
        detail = f"the embedded engine cannot run: {error}."
        hint = "free some memory, or raise this process's limit on memory or on threads."
        raise BackendError("E_BACKEND_UNREACHABLE", detail, hint=hint) from error


def _parameters(path: Path, settings: EngineSettings, key: str, cache: PrefixCache | None) -> Any:
    import xllamacpp

    params = xllamacpp.CommonParams()
    params.model.path = str(path)
    params.n_ctx = settings.context
    params.n_parallel = 1
    params.api_keys = [key]
    params.ui = False
    params.verbosity = 3 if logger.isEnabledFor(logging.DEBUG) else -1
    params.warmup = False
    params.cache_ram_mib = 0
    params.n_threads_http = 2
    params.n_ctx_checkpoints = _MAX_CHECKPOINTS
    params.checkpoint_min_step = _CHECKPOINT_GAP_TOKENS
    if cache is not None:
        params.slot_save_path = f"{cache.folder}{os.sep}"
    if threads := settings.threads or cpu_allowance():
        params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    if settings.gpu_layers is not None:
        params.n_gpu_layers = settings.gpu_layers
    if is_on_cpu(settings):
        params.fit_params = False
        params.n_batch = params.n_ubatch = _CPU_BATCH_TOKENS
        # The weights are repacked for the CPU, so a mapped file would sit in memory twice.
        params.load_mode = xllamacpp.llama_load_mode.LLAMA_LOAD_MODE_NONE
        # On a CPU, flash attention wins only on long batches, and warm requests have none.
        params.flash_attn_type = xllamacpp.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_DISABLED
    return params


def is_on_cpu(settings: EngineSettings) -> bool:
    import xllamacpp

    devices = () if settings.gpu_layers == 0 else xllamacpp.get_device_info()
    return not any("GPU" in device["type"].name for device in devices)


def _engine_error(error: Json) -> BackendError:
    if error.get("type") == "exceed_context_size_error":
        return context_overflow(error["n_prompt_tokens"], error["n_ctx"])
    reason = error.get("message") or error["type"]
    return BackendError("E_BACKEND_HTTP", f"the embedded engine failed: {reason}")


def _read_event(event: Json, tokens_read: int) -> Chunk:
    (choice,) = event["choices"]
    if choice["finish_reason"] is None:
        entries = (choice["logprobs"] or {}).get("content")
        return Chunk(choice["text"], odds=read_odds(entries[0]) if entries else ())
    timings = event["timings"]
    usage = Usage(
        prompt_tokens=timings["cache_n"] + timings["prompt_n"],
        cached_tokens=max(0, timings["cache_n"] - tokens_read),
        completion_tokens=timings["predicted_n"],
    )
    return Chunk(choice["text"], finish=choice["finish_reason"], usage=usage)
