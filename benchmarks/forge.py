"""forge-guardrails on the same weights, engine and cases. It resumes where it was stopped.

Its proxy runs in front of the embedded engine, with the tools in the prompt, since this model's
template has none, and with its `respond` tool, which is its way to make no call.
"""

from __future__ import annotations

import json
import socket
import subprocess
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import httpx2

from benchmarks import accuracy, harness
from benchmarks.baseline import BASELINE_MODEL, MAX_TOKENS, coerced, wrapped
from benchmarks.slots import serving
from tercel import Message, TercelConfigError
from tercel.evals import Case
from tercel.evals._case import digest

_START_SECONDS = 60


@contextmanager
def proxy(python: str, spec: str) -> Iterator[httpx2.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with serving(spec, 1) as (address, key):
        command = [python, "-m", "forge.proxy", "--backend", "llamaserver", "--port", str(port)]
        command += ["--backend-url", address, "--backend-api-key", key, "--backend-timeout", "3600"]
        command += ["--backend-capability", "prompt", "--inject-respond-tool"]
        client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False)
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process, client:
            try:
                _wait_for(client, process)
                yield client
            finally:
                process.terminate()


def _wait_for(client: httpx2.Client, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx2.TransportError):
            client.get("/forge/health")
            return
        time.sleep(0.2)
    raise TercelConfigError("forge's proxy did not start.", hint="is it installed for --python?")


def verdict_for(case: Case, client: httpx2.Client) -> str:
    """A request that forge gives up on counts as no call, as the baseline's does."""
    body = {
        "messages": [message.to_dict() for message in case.messages],
        "tools": [wrapped(tool) for tool in case.tools],
        "temperature": 0,
        "max_tokens": MAX_TOKENS,
    }
    reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
    calls = Message.from_dict(reply["choices"][0]["message"]).calls
    return case.verdict([coerced(call, case.tools) for call in calls])


def main(argv: Sequence[str] | None = None) -> None:
    parser = harness.parser_for(__doc__, BASELINE_MODEL)
    harness.add_bfcl(parser)
    harness.add_split(parser)
    parser.add_argument("row", nargs="?", default="everyday", choices=accuracy.SIZES)
    parser.add_argument("--python", required=True, help="an interpreter that has forge-guardrails")
    options = parser.parse_args(argv)
    cases = accuracy.cases_for(options.row, options)
    path = accuracy.RUNS / f"forge.model-{digest(options.model)[:6]}.json"
    path.parent.mkdir(exist_ok=True)
    known = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    keys = [digest([case.key, [wrapped(tool) for tool in case.tools]]) for case in cases]
    with proxy(options.python, options.model) as client:
        for number, (case, key) in enumerate(zip(cases, keys, strict=True), 1):
            if key not in known:
                known[key] = verdict_for(case, client)
                path.write_text(json.dumps(known), encoding="utf-8")
                harness.note(f"forge {options.row} {number}/{len(cases)}: {known[key]}")
    counts = Counter(known[key] for key in keys)
    rows = [[verdict, f"{count}/{len(cases)}"] for verdict, count in counts.most_common()]
    harness.print_table(("Verdict", "Cases"), rows)


if __name__ == "__main__":
    harness.run(main)
