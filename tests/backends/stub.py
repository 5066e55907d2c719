"""A threaded HTTP server that plays a model server, well or badly."""

import json
import socket
import threading
from collections import defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tercel.backends import LlamaCppBackend, OllamaBackend, OpenAIBackend

PATIENCE_SECONDS = 30  # Only a failing test waits this long.
SETTINGS = (
    "OLLAMA_HOST",
    "OPENAI_API_KEY",
    "OPENAI_BASE_URL",
    "TERCEL_BACKEND_API_KEY",
    "TERCEL_BACKEND_TIMEOUT",
    "TERCEL_OPENAI_MODE",
)


@dataclass
class Seen:
    path: str
    headers: dict
    data: bytes
    port: int

    @property
    def body(self):
        return json.loads(self.data)


@dataclass
class Reply:
    """`chunks` are sent one by one. With `hang`, the reply then waits for the client to leave."""

    chunks: object
    status: int = 200
    content_type: str = "application/json"
    headers: dict = field(default_factory=dict)
    hang: bool = False


@dataclass
class Raw:
    """Bytes in place of an HTTP reply, after which the connection is closed."""

    chunks: object


def encode(value):
    return value if isinstance(value, bytes) else json.dumps(value, ensure_ascii=False).encode()


def whole(value, status=200, **options):
    return Reply([encode(value)], status, **options)


def lines(*events, **options):
    return Reply([encode(e) + b"\n" for e in events], 200, "application/x-ndjson", **options)


def events(*events, **options):
    chunks = [b"data: " + encode(e) + b"\n\n" for e in events]
    return Reply(chunks, 200, "text/event-stream", **options)


def ollama_says(*texts, **last):
    end = {"response": "", "done": True, "prompt_eval_count": 7, "eval_count": 3, **last}
    return lines(*({"response": text, "done": False} for text in texts), end)


def llama_says(*texts, **last):
    timings = {"cache_n": 5, "prompt_n": 2, "predicted_n": 3}
    end = {"content": "", "stop": True, "stop_type": "eos", "timings": timings, **last}
    return events(*({"content": text, "stop": False} for text in texts), end)


def openai_says(*deltas, finish="stop"):
    deltas = [{"content": delta} if isinstance(delta, str) else delta for delta in deltas]
    return events(
        *({"choices": [{"delta": delta}]} for delta in deltas),
        {"choices": [{"delta": {}, "finish_reason": finish}]},
        {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 3}},
        b"[DONE]",
    )


@dataclass(frozen=True)
class Kind:
    """One kind of server: how to make its backend, where `complete` goes, and a good reply."""

    make: object
    route: str
    says: object


KINDS = {
    "ollama": Kind(lambda url, **kw: OllamaBackend("m", url, **kw), "/api/generate", ollama_says),
    "llamacpp": Kind(LlamaCppBackend, "/completion", llama_says),
    "openai": Kind(lambda url, **kw: OpenAIBackend("m", url, **kw), "/v1/completions", openai_says),
}


class Stub(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seen = []
        self.replies = defaultdict(lambda: [whole(b"404 page not found", 404)])
        self.hanging = threading.Event()
        self.left = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.002,), daemon=True).start()

    def on(self, path, *replies):
        """Answer with each reply in turn, and the last from then on. One may be a function."""
        self.replies[path] = list(replies)

    @property
    def posted(self):
        return [seen for seen in self.seen if seen.data]

    def bodies(self, path):
        return [seen.body for seen in self.seen if seen.path == path]

    def close(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            super().handle()
        self.server.left.set()

    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        seen = Seen(self.path, dict(self.headers), data, self.client_address[1])
        self.server.seen.append(seen)
        replies = self.server.replies[self.path]
        reply = replies.pop(0) if len(replies) > 1 else replies[0]
        reply = reply(seen) if callable(reply) else reply
        if isinstance(reply, Raw):
            self.close_connection = True
            for chunk in reply.chunks:
                self.wfile.write(chunk)
            return
        self.send_response(reply.status)
        headers = {"Content-Type": reply.content_type, "Transfer-Encoding": "chunked"}
        for name, value in (headers | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in filter(None, reply.chunks):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        if reply.hang:
            self.server.hanging.set()
            self.rfile.read(1)
        self.wfile.write(b"0\r\n\r\n")

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def stub():
    with closing(Stub()) as server:
        yield server


@pytest.fixture
def silent_url():
    """An address that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture(autouse=True)
def no_server_settings(monkeypatch):
    """Keeps tests from the servers and the keys of whoever runs them."""
    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)
