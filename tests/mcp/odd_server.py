"""A server that does what the SDK's will not. It is written by hand, and so starts at once.

Arguments are moods. Each start and each call is noted in the file that LOG names.
"""

import json
import os
import signal
import subprocess
import sys
import threading

MOODS = sys.argv[1:]
NAMES = ("reply", "die", "ignore", "freeze", "pid", "where", "spawn", "refuse")
ANY = {"type": "object", "additionalProperties": True}
PAGES = json.loads(os.environ.get("PAGES", "null")) or {
    "": {"tools": [{"name": name, "inputSchema": ANY} for name in NAMES]}
}


def note(text):
    with open(os.environ["LOG"], "a", encoding="utf-8") as log:  # noqa: PTH123
        print(text, file=log)


def call(name, arguments):
    note(f"call {name}")
    if name == "die":
        os._exit(3)
    if name == "freeze":
        threading.Event().wait()
    if name == "ignore":
        return None
    if name == "refuse":
        return {"error": {"code": -32000, "message": f"bad key {os.environ.get('API_KEY')}"}}
    if name == "reply":
        return {"result": arguments}
    value = {"pid": os.getpid(), "name": name}
    if name == "where":
        value = {"cwd": os.getcwd(), "env": dict(os.environ), "args": MOODS}  # noqa: PTH109
    if name == "spawn":
        value["child"] = subprocess.Popen(
            [sys.executable, "-c", "import time; time.sleep(300)"]
        ).pid
    return {"result": {"content": [], "structuredContent": value}}


def answer(method, params):
    if method == "initialize":
        about = {"name": "odd", "version": "1"}
        return {
            "result": {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": about}
        }
    if method == "tools/list" and "toolless" not in MOODS:
        return {"result": PAGES[params.get("cursor", "")]}
    if method == "tools/call":
        return call(params["name"], params["arguments"])
    if "touchy" in MOODS:
        sys.exit(1)
    return {"error": {"code": -32601, "message": "no such method"}}


if "stubborn" in MOODS:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
note(f"start {os.getpid()}")
if "exit" in MOODS or os.path.exists(os.environ["LOG"] + ".broken"):  # noqa: PTH110
    sys.exit(1)
if "banner" in MOODS:
    print("Listening!", flush=True)
for line in () if "silent" in MOODS else sys.stdin.buffer:
    request = json.loads(line)
    if "id" in request and (reply := answer(request["method"], request.get("params") or {})):
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
if {"stubborn", "silent"} & {*MOODS}:
    threading.Event().wait()
