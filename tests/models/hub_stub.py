"""A model hub on loopback, with the faults that real ones have."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

PAGE_SIZE = 3


class HubStub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # name -> {path: bytes}
        self.gated = set()
        self.statuses = {}  # name -> the status of every request for it
        self.requests = []
        self.downloads = []  # (path, first byte)
        self.tokens = set()
        self.honours_range = True
        self.sign_in_page = False
        self.stale_commit = None  # what the summary names, as a mirror's may, in place of main's
        self.hangs = False  # answer nothing until `resume` is set
        # Faults of large files:
        self.cut_at = None  # no byte from this offset on is ever sent
        self.bytes_per_connection = None
        self.corrupts = False
        self.stall_at = None  # wait here until `resume` is set
        self.stalled = threading.Event()
        self.resume = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.resume.set()
        self.shutdown()
        self.server_close()

    def commit(self, repo):
        return hashlib.sha1(b"".join(self.repos[repo].values())).hexdigest()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose in these tests."""


def is_large(path):
    return path.lower().endswith((".gguf", ".safetensors", ".onnx"))


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests.append(url.path)
        hub.tokens.add(self.headers["Authorization"])
        route = re.fullmatch(
            r"/(?:api/models/)?([^/]+/[^/]+)(?:/(tree|resolve|cdn)/(\w+)/?(.*))?", url.path
        )
        repo, action, revision, path = route.groups() if route else [None] * 4
        if hub.hangs:
            hub.resume.wait()
        if hub.sign_in_page:
            self.reply(200, b"<html>Sign in to use this network</html>")
        elif repo in hub.statuses:
            self.reply(hub.statuses[repo])
        elif repo not in hub.repos:
            self.reply(401)
        elif action is None:
            self.reply(200, json.dumps({"sha": hub.stale_commit or hub.commit(repo)}).encode())
        elif revision not in ("main", hub.commit(repo)):
            self.reply(404)
        elif action == "tree":
            self.send_tree(repo, int(parse_qs(url.query).get("cursor", [0])[0]))
        elif repo in hub.gated:
            self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        elif action == "resolve":
            commit = {"X-Repo-Commit": hub.commit(repo)} if self.command == "HEAD" else {}
            self.reply(302, headers={"Location": url.path.replace("/resolve/", "/cdn/"), **commit})
        elif self.command == "HEAD":
            self.reply(200)
        else:
            self.send_file(unquote(path), hub.repos[repo][unquote(path)])

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def send_tree(self, repo, cursor):
        items = [
            {"type": "file", "path": path, "size": len(data)}
            | ({"lfs": {"oid": hashlib.sha256(data).hexdigest()}} if is_large(path) else {})
            for path, data in self.server.repos[repo].items()
        ]
        end = cursor + PAGE_SIZE
        link = f'<{self.server.url}{urlsplit(self.path).path}?cursor={end}>; rel="next"'
        headers = {"Link": link} if end < len(items) else {}
        self.reply(200, json.dumps(items[cursor:end]).encode(), headers)

    def send_file(self, path, data):
        hub = self.server
        asked = re.fullmatch(r"bytes=(\d+)-", self.headers["Range"] or "")
        start = int(asked[1]) if asked and hub.honours_range else 0
        hub.downloads.append((path, start))
        self.reply(206 if start else 200, headers={"Content-Length": len(data) - start})
        if is_large(path):
            if hub.corrupts:
                data = data[:-1] + bytes([data[-1] ^ 1])
            data = data[: hub.cut_at]
            if hub.bytes_per_connection:
                data = data[: start + hub.bytes_per_connection]
            if hub.stall_at and start < hub.stall_at:
                self.wfile.write(data[start : hub.stall_at])
                hub.stalled.set()
                hub.resume.wait()
                start = hub.stall_at
        self.wfile.write(data[start:])
