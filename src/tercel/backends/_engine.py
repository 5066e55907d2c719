"""One loaded llama.cpp engine, in this process."""

from __future__ import annotations

import atexit
import logging
import os
import queue
import secrets
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tercel._runtime import check_cancelled, holding, settle, spawn
from tercel._settings import cache_dir
from tercel.backends._control import pieces
from tercel.backends._loading import loading, require_room
from tercel.backends._prefix_cache import PrefixCache
from tercel.errors import BackendError, TercelConfigError
from tercel.models._machine import cpu_allowance

logger = logging.getLogger("tercel")

# The engine reports progress, and can be stopped, only between batches.
_CPU_BATCH_TOKENS = 64
_POLL_SECONDS = 0.05
# A caller with new tools for every request would otherwise write 100 MB each time.
_EAGER_SAVES = 6
_MAX_REMEMBERED_MISSES = 10_000

_exiting = threading.Event()
_loading_processes: set[int] = set()


@dataclass(frozen=True)
class EngineSettings:
    threads: int | None
    context: int
    gpu_layers: int | None
    prefix_cache_bytes: int


class Engine:
    """A model with one slot of context. Hold `lock` while using the slot."""

    def __init__(self, path: Path, settings: EngineSettings) -> None:
        import httpx2
        import xllamacpp

        self.lock = threading.RLock()
        self._running = threading.Lock()
        self._held = ""
        self._misses: Counter[str] = Counter()
        stat = path.stat()
        identity = (path, stat.st_size, stat.st_mtime_ns, xllamacpp.__version__)
        cache = PrefixCache(
            cache_dir() / "prefixes",
            repr((identity, settings.gpu_layers)),
            settings.prefix_cache_bytes,
        )
        self._cache = cache if cache.prepare() else None
        key = secrets.token_urlsafe(32)
        self._server = xllamacpp.Server(_parameters(path, settings, key, self._cache))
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
        self.properties: dict[str, Any] = self._call("GET", "/props")
        self.adds_bos = bool(self.tokenize([""]))

    def tokenize(self, texts: Sequence[str]) -> list[int]:
        body = {"content": list(texts), "add_special": True}
        tokens: list[int] = self._call("POST", "/tokenize", body)["tokens"]
        return tokens

    def start(self, prompt: str, fields: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
        """Begin a completion and return its events. Closing them stops the model.

        The work goes on in a thread of its own, so that Ctrl-C is heard at once, and a reader who
        pauses or walks away holds nobody else up.
        """
        parts = pieces(prompt)
        body = {
            **fields,
            "prompt": parts[0] if len(parts) == 1 else self.tokenize(parts),
            "stream": True,
            "return_progress": True,
        }
        events: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        begun, abandoned = threading.Event(), threading.Event()
        # Work that the main thread left unread before the exit began must stop too.
        outlasts_exit = _exiting.is_set() and not _must_stop()

        def is_unwanted() -> bool:
            return abandoned.is_set() or (_exiting.is_set() and not outlasts_exit)

        def receive(event: dict[str, Any]) -> bool:
            events.put(event)
            return is_unwanted()

        def work() -> None:
            try:
                # Taken here, so that no failure of the caller's can leave it held.
                with self._running:
                    begun.set()
                    if not is_unwanted():
                        self._server.handle_completions(body, receive)
            except Exception as error:
                events.put({"error": {"type": type(error).__name__}})
            finally:
                events.put(None)

        def read() -> Generator[dict[str, Any], None, None]:
            try:
                while True:
                    check_cancelled()
                    with suppress(queue.Empty):
                        if (event := events.get(timeout=_POLL_SECONDS)) is None:
                            _check_not_exiting()
                            return
                        if "error" in event:
                            raise _engine_error(event["error"])
                        yield event
            finally:
                abandoned.set()

        try:
            _run_aside(work)
            while not begun.wait(_POLL_SECONDS):
                check_cancelled()
        except BaseException:
            abandoned.set()
            raise
        self._held = prompt
        return read()

    def warm(self, prefixes: Sequence[str]) -> int:
        """Put the last of `prefixes` in the slot, and return how many tokens had to be read."""
        missing = [prefix for prefix in prefixes if not self._held.startswith(prefix)]
        if not missing or (cache := self._cache) is None:
            return 0
        self.wait_until_idle()  # The engine would queue us too, but there we cannot be cancelled.
        for index in reversed(range(len(missing))):
            if cache.restore(missing[index], partial(self._slot, "restore")):
                self._held = missing[index]
                del missing[: index + 1]
                break
        tokens_read = 0
        for prefix in missing:
            if self._worth_saving(cache.key(prefix)):
                if not tokens_read:
                    logger.info("Reading the start of the prompt, to cache it for later runs")
                tokens_read += self._read(prefix)
                cache.save(prefix, partial(self._slot, "save"))
        return tokens_read

    def wait_until_idle(self) -> None:
        with holding(self._running):
            pass

    def _worth_saving(self, key: str) -> bool:
        if len(self._misses) >= _MAX_REMEMBERED_MISSES:
            self._misses = Counter(dict(self._misses.most_common(_EAGER_SAVES)))
        self._misses[key] += 1
        return len(self._misses) <= _EAGER_SAVES or self._misses[key] > 1

    def _read(self, prefix: str) -> int:
        try:
            last = list(self.start(prefix, {"n_predict": 1, "cache_prompt": True}))[-1]
        except BaseException:
            self._held = ""
            raise
        return int(last["timings"]["prompt_n"])

    def _slot(self, action: str, filename: str) -> bool:
        try:
            self._call("POST", f"/slots/0?action={action}", {"filename": filename})
        except BackendError:
            self._held = ""
            return False
        return True

    def _call(self, method: str, route: str, body: object = None) -> Any:
        import httpx2

        try:
            return self._http.request(method, route, json=body).raise_for_status().json()
        except httpx2.HTTPError as error:
            detail = f"the embedded engine failed on {route}: {type(error).__name__}."
            raise BackendError("E_BACKEND_HTTP", detail) from error


_engines: weakref.WeakValueDictionary[tuple[Path, EngineSettings], Engine] = (
    weakref.WeakValueDictionary()
)
_engines_lock = threading.Lock()


def shared_engine(path: Path, settings: EngineSettings) -> Engine:
    """The engine for this file and these settings. It unloads when its last user lets go."""
    key = (path.resolve(), settings)
    if (known := _engines.get(key)) is not None:
        return known
    require_room(path)
    loaded: list[Engine] = []  # Not the future's result, which the thread would keep a while.

    def load() -> None:
        with holding(_engines_lock):
            if (engine := _engines.get(key)) is None:
                _check_not_exiting()
                _loading_processes.add(os.getpid())
                logger.info("Loading the model")
                with loading(path, settings.context, on_cpu=partial(_is_on_cpu, settings)):
                    engine = Engine(*key)
                _engines[key] = engine
            loaded.append(engine)

    # Ctrl-C goes to the main thread, where it would free an engine that is half started.
    work = _run_aside(load)
    settle(work)
    work.result()
    return loaded.pop()


def _run_aside(work: Callable[[], None]) -> Future[None]:
    """Start `work` in a thread. Once the exit has begun, nobody would wait for one."""
    if _exiting.is_set():
        work()
        done: Future[None] = Future()
        done.set_result(None)
        return done
    try:
        return spawn(work)
    except RuntimeError as error:
        raise BackendError(
            "E_BACKEND_UNREACHABLE",
            f"the embedded engine cannot run: {error}.",
            hint="free some memory, or raise this process's limit on memory or on threads.",
        ) from error


def check_not_forked() -> None:
    """A forked child has none of the engine's threads: an old engine hangs, a new one aborts."""
    if _is_forked():
        raise TercelConfigError(
            "this process was forked after a model was loaded, so it cannot run the engine.",
            hint='use multiprocessing.get_context("spawn"), or fork before the first request.',
        )


def _is_forked() -> bool:
    return bool(_loading_processes - {os.getpid()})


def _must_stop() -> bool:
    # The main thread may still have other exit handlers to run, and the exit waits for those.
    return _exiting.is_set() and threading.current_thread() is not threading.main_thread()


def _check_not_exiting() -> None:
    if _must_stop():
        raise BackendError(
            "E_BACKEND_UNREACHABLE", "the engine has stopped: the process is ending."
        )


@atexit.register
def _stop_engines() -> None:
    """Wait for loading and generation to stop. The interpreter must not exit under either."""
    if not _is_forked():
        _exiting.set()
        with _engines_lock:
            for engine in list(_engines.values()):
                engine.wait_until_idle()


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
    if cache is not None:
        params.slot_save_path = f"{cache.folder}{os.sep}"
    if threads := settings.threads or cpu_allowance():
        params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    if settings.gpu_layers is not None:
        params.n_gpu_layers = settings.gpu_layers
    if _is_on_cpu(settings):
        params.fit_params = False
        params.n_batch = params.n_ubatch = _CPU_BATCH_TOKENS
        # The weights are repacked for the CPU, so a mapped file would sit in memory twice.
        params.load_mode = xllamacpp.llama_load_mode.LLAMA_LOAD_MODE_NONE
        # On a CPU, flash attention wins only on long batches, and warm requests have none.
        params.flash_attn_type = xllamacpp.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_DISABLED
    return params


def _is_on_cpu(settings: EngineSettings) -> bool:
    import xllamacpp

    devices = () if settings.gpu_layers == 0 else xllamacpp.get_device_info()
    return not any("GPU" in device["type"].name for device in devices)


def _engine_error(error: dict[str, Any]) -> BackendError:
    if error.get("type") == "exceed_context_size_error":
        return BackendError(
            "E_CONTEXT_OVERFLOW",
            f"the prompt has {error['n_prompt_tokens']} tokens and the context window holds "
            f"{error['n_ctx']}.",
            hint="shorten the history or the tools, or raise TERCEL_CONTEXT (context= in Python).",
        )
    return BackendError(
        "E_BACKEND_HTTP", f"the embedded engine failed: {error.get('message') or error['type']}"
    )
