"""Real servers, each on a free loopback port and with a home of its own."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import pytest

from tercel._machine import suits_tuned_engine
from tercel.backends import EmbeddedBackend

MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT_TOKENS = 2048
THREADS = os.environ.get("TERCEL_THREADS") or "1"
INSTALLED = Path(__file__).parents[2] / ".servers"
START_SECONDS = 600


def embedded(engine, **options):
    skip_unless_here(engine)
    return EmbeddedBackend(MODEL, engine=engine, **options)


def skip_unless_here(engine):
    if engine == "openvino" and not suits_tuned_engine():
        pytest.skip("the tuned engine is for x86-64")


def find(program):
    folders = [*map(str, sorted(INSTALLED.glob("*/bin"))), os.environ.get("PATH", "")]
    if path := shutil.which(program, path=os.pathsep.join(folders)):
        return path
    reason = f"{program} is neither in .servers nor on PATH; CONTRIBUTING.md says how to get it"
    if os.environ.get("TERCEL_REQUIRE_SERVERS"):
        pytest.fail(reason)
    pytest.skip(reason)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def running(command, environment, ready_url, log):
    with log.open("wb") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not answers(ready_url):
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"{command[0]} did not start:\n{log.read_text(errors='replace')}")
            time.sleep(0.05)
        yield
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def answers(url):
    with suppress(httpx2.TransportError):
        return httpx2.get(url, trust_env=False, verify=False).is_success
    return False


def private_environment(home, threads=THREADS):
    kept = {name: os.environ[name] for name in ("PATH", "SYSTEMROOT") if name in os.environ}
    limits = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
    return {**kept, **limits, "HOME": str(home), "USERPROFILE": str(home)}


@contextmanager
def llama_server(program, model, home, key, threads=THREADS, context=CONTEXT_TOKENS):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [program, "--model", model, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--threads", str(threads), "--ctx-size", str(context), "--parallel", "1"]
    command += ["--api-key", key]
    with running(command, private_environment(home, threads), f"{url}/health", home / "log"):
        yield url


@contextmanager
def ollama(program, model, home, name, settings=""):
    url = f"http://127.0.0.1:{free_port()}"
    environment = private_environment(home) | {
        "OLLAMA_HOST": url,
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_CONTEXT_LENGTH": str(CONTEXT_TOKENS),
    }
    (home / "Modelfile").write_text(f'FROM "{model}"\nPARAMETER num_thread {THREADS}\n{settings}')
    with running([program, "serve"], environment, f"{url}/api/version", home / "log"):
        create = [program, "create", name, "--file", home / "Modelfile"]
        made = subprocess.run(create, env=environment, capture_output=True, timeout=START_SECONDS)
        assert made.returncode == 0, made.stderr
        yield url
