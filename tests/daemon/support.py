"""Doubles and small drivers for the daemon's tests."""

import json
import threading
import time
from contextlib import contextmanager

import httpx2

from tercel import BackendError, Usage, tool
from tercel.backends import Chunk
from tercel.daemon import Server
from tercel.testing import ScriptedBackend

KEY = "test-" + "key"
AUTH = {"Authorization": f"Bearer {KEY}"}
STREAM = {"Accept": "text/event-stream"}
EXTENDED = {"X-Tercel-Extensions": "1"}
ONCE = {"Idempotency-Key": "once"}
SEND = '[send(text="a")]'
PATIENCE = 60
LOOK = {
    "name": "look",
    "description": "Look a word up.",
    "parameters": {"type": "object", "properties": {"word": {"type": "string"}}},
}


def add(a: int, b: int) -> int:
    """Add two whole numbers."""
    return a + b


class Mailbox:
    """A tool with an effect, which can be made to wait part-way."""

    def __init__(self):
        self.sent = []
        self.may_finish = threading.Event()
        self.may_finish.set()

    @tool(timeout=PATIENCE)
    def send(self, text: str) -> str:
        """Send a message."""
        self.sent.append(text)
        self.may_finish.wait(PATIENCE)
        return "sent"


class Talker(ScriptedBackend):
    """Follows its script, but for the reply "...", which goes on until it is stopped or let go."""

    def __init__(self, replies):
        super().__init__(replies)
        self.talking = 0
        self.let_go = threading.Event()

    def generate(self, request):
        chunks = list(super().generate(request))
        if chunks[0].text != "...":
            yield from chunks
            return
        self.talking += 1
        try:
            yield Chunk("Well")
            while not self.let_go.wait(0.02):
                yield Chunk(" so")
            yield Chunk(finish="stop", usage=Usage())
        finally:
            self.talking -= 1


def down(_prompt):
    raise BackendError("E_BACKEND_UNREACHABLE", "nobody is there.", hint="start it.")


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def chat(client, prompt="Go", headers=None, **fields):
    response = client.post("/v1/chat", json={"prompt": prompt, **fields}, headers=headers)
    assert response.status_code == 200, response.text
    return response.json()


def post(client, headers=EXTENDED, **fields):
    return client.post("/v1/chat", json={"prompt": "Go", **fields}, headers=headers)


def new_session(client):
    return client.post("/v1/sessions").json()["id"]


def refusal(response):
    return response.status_code, response.json()["code"]


def messages(client, session_id):
    return client.get(f"/v1/sessions/{session_id}/messages?limit=10000").json()["data"]


def events(body):
    """Each frame's name and data, read as strictly as Go's client does."""
    found = []
    for frame in body.split("\n\n"):
        lines = frame.split("\n")
        name = next((line[7:] for line in lines if line.startswith("event: ")), None)
        if data := [line[6:].removesuffix("\r") for line in lines if line.startswith("data: ")]:
            text = "\n".join(data).lstrip("\n")
            found.append((name, text if name in (None, "error") else json.loads(text)))
    return found


def said(found):
    return "".join(data for name, data in found if name is None)


def connect(url, headers=AUTH):
    limits = httpx2.Limits(max_connections=None)
    return httpx2.Client(
        base_url=url,
        headers=headers,
        timeout=PATIENCE,
        trust_env=False,
        verify=False,
        limits=limits,
    )


@contextmanager
def on_a_socket(app):
    with Server(app, drain_seconds=0) as server, connect(server.url) as client:
        client.app = app
        yield client
