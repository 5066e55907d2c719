"""What can go wrong during a fetch: the network, the disk, Ctrl-C and a second process."""

import errno
import hashlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import constants

from tercel import Agent
from tercel.backends import EmbeddedBackend
from tercel.errors import ModelLoadError
from tercel.models import fetch_model, list_models, remove_model
from tercel.models._cache import verify_model
from tests.models import tiny

SPEC = "hf:acme/tiny"
MODEL = tiny.gguf_bytes(size=300_000)


@pytest.fixture(autouse=True)
def _published(hub):
    hub.repos["acme/tiny"] = {"m.gguf": MODEL}


@pytest.fixture
def start_fetch():
    script = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        f"from tercel.models import fetch_model; print(fetch_model({SPEC!r}))"
    )
    started = []

    def start():
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen([sys.executable, "-c", script], text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def failure():
    with pytest.raises(ModelLoadError) as caught:
        fetch_model(SPEC)
    assert list_models() == []
    return caught.value


def test_a_mirror_whose_summary_names_a_commit_that_it_lacks_still_serves_main(hub):
    hub.repos["acme/tiny"]["README.md"] = b"A tiny model."
    hub.stale_commit = "0" * 40

    path = fetch_model(SPEC)

    assert path.read_bytes() == MODEL
    manifest = json.loads(path.with_name("manifest.json").read_text("utf-8"))
    assert manifest["source"] == f"acme/tiny@{hub.commit('acme/tiny')}"


@pytest.mark.parametrize(
    ("status", "cause", "cure"),
    [
        (401, "not found", "spelling"),
        (404, "not found", "HF_TOKEN"),
        (403, "refused", "token"),
        (429, "HTTP 429", "later"),
        (500, "HTTP 500", "later"),
    ],
)
def test_a_refusal_names_its_cause_and_its_cure(hub, status, cause, cure):
    hub.statuses["acme/tiny"] = status

    error = failure()

    assert cause in error.message
    assert cure in error.hint


def test_a_gated_model_says_where_to_ask(hub):
    hub.gated.add("acme/tiny")

    assert f"accept the terms at {hub.url}/acme/tiny" in failure().hint


def test_a_gated_gguf_is_reported_when_converting_is_no_way_round_it(hub):
    hub.repos["acme/tiny-GGUF"] = hub.repos["acme/tiny"]
    hub.repos["acme/tiny"] = tiny.checkpoint(config={"architectures": ["Other"]})
    hub.gated.add("acme/tiny-GGUF")

    assert "acme/tiny-GGUF is gated" in failure().message


def test_no_network_is_named(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")

        assert "cannot reach http://127.0.0.1" in failure().message


def test_a_hub_that_hangs_is_given_up_on_and_the_wait_is_explained(hub, monkeypatch, capsys):
    hub.hangs = True
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0)
    monkeypatch.setattr("tercel.models._hub._READ_SECONDS", 0.05)

    result = Agent(model=EmbeddedBackend(SPEC)).run("Hi")

    assert f"cannot reach {hub.url}" in result.error.message
    assert f"No answer from {hub.url}; trying again" in capsys.readouterr().err


def test_offline_mode_is_obeyed(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    assert "HF_HUB_OFFLINE" in failure().message
    assert hub.requests == []


def test_a_sign_in_page_is_not_taken_for_the_hub(hub):
    hub.sign_in_page = True

    assert "did not answer as a model hub" in failure().message


@pytest.mark.parametrize(
    ("files", "cause"),
    [({"README.md": b"Hi"}, "neither a GGUF file nor"), ({"m.gguf": b"<html>"}, "not a GGUF")],
)
def test_a_repository_with_no_model_says_so(hub, files, cause):
    hub.repos["acme/tiny"] = files

    assert cause in failure().message


def test_a_connection_that_keeps_dropping_still_finishes(hub):
    hub.bytes_per_connection = 50_000

    assert fetch_model(SPEC).read_bytes() == MODEL
    assert [start for _, start in hub.downloads] == list(range(0, 300_000, 50_000))


@pytest.mark.parametrize("honours_range", [True, False])
def test_a_cut_download_resumes_on_the_next_run(hub, honours_range):
    hub.cut_at, hub.honours_range = 100_000, honours_range
    assert "cut after 100,000 of 300,000 bytes" in failure().message
    hub.cut_at = None

    assert fetch_model(SPEC).read_bytes() == MODEL
    assert hub.downloads[-1] == ("m.gguf", 100_000 if honours_range else 0)


def test_a_download_never_resumes_onto_a_newer_file(hub):
    hub.cut_at = 100_000
    failure()
    hub.cut_at = None
    hub.repos["acme/tiny"]["m.gguf"] = newer = tiny.gguf_bytes("newer", size=300_000)

    assert fetch_model(SPEC).read_bytes() == newer


def test_an_abandoned_download_can_be_removed(hub, cache):
    hub.cut_at = 100_000
    failure()

    assert remove_model(SPEC).size_bytes == 100_000
    assert not list(cache.rglob("*.part"))


def test_a_corrupted_download_is_discarded(hub):
    hub.corrupts = True
    assert "damaged" in failure().message
    hub.corrupts = False

    assert fetch_model(SPEC).read_bytes() == MODEL


def test_a_corrupted_copy_of_the_users_is_passed_over_and_left_alone(hub):
    theirs = {f"blobs/{hashlib.sha256(MODEL).hexdigest()}": MODEL[:-1] + b"?"}
    folder = tiny.write(hub.user_cache / "models--acme--tiny", theirs)

    assert fetch_model(SPEC).read_bytes() == MODEL
    assert tiny.contents(folder) == theirs


def test_a_cached_model_that_was_cut_says_why_it_is_fetched_again(capsys):
    os.truncate(fetch_model(SPEC), 1000)

    assert fetch_model(SPEC).read_bytes() == MODEL
    assert capsys.readouterr().err.count(f"The cached copy of {SPEC} is damaged") == 1


def test_damage_that_keeps_the_size_is_found_by_the_hash():
    path = fetch_model(SPEC)
    verify_model(path)
    path.write_bytes(MODEL[:-1] + b"?")

    with pytest.raises(ModelLoadError, match=f"is damaged.*\n.*tercel models rm {SPEC}"):
        verify_model(path)


def test_a_manifest_without_hashes_still_serves(hub):
    manifest = fetch_model(SPEC).with_name("manifest.json")
    fields = json.loads(manifest.read_text())
    del fields["sha256"]
    manifest.write_text(json.dumps(fields))

    verify_model(fetch_model(SPEC))

    assert len(hub.downloads) == 1


def test_a_model_that_windows_has_open_is_named(monkeypatch):
    def in_use(_):
        error = PermissionError(errno.EACCES, "in use")
        error.winerror = 32
        raise error

    fetch_model(SPEC)

    with monkeypatch.context() as patch, pytest.raises(ModelLoadError, match="another program"):
        patch.setattr(shutil, "rmtree", in_use)
        remove_model(SPEC)


def test_a_disk_that_fills_during_conversion_gets_its_space_back(hub, cache, monkeypatch):
    def fill(*_):
        raise OSError(errno.ENOSPC, "No space left")

    hub.repos["acme/tiny"] = tiny.checkpoint()
    with monkeypatch.context() as patch:
        patch.setattr("tercel.models._convert._q8_0", fill)
        assert "filled up" in failure().message
    assert not list(cache.rglob("*.gguf"))
    hub.downloads.clear()

    assert fetch_model(SPEC).is_file()
    assert hub.downloads == []


def test_a_disk_without_room_fails_before_the_download(hub, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    assert "300 kB is needed and 1 kB is free" in failure().message
    assert hub.downloads == []


def test_room_for_the_download_and_the_conversion_is_asked_for_at_once(hub, tmp_path, monkeypatch):
    hub.repos["acme/tiny"] = files = tiny.checkpoint()
    usage = shutil.disk_usage(tmp_path)._replace(free=len(files["model.safetensors"]) + 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    assert "SmolLM2-1.7B" in failure().hint
    assert "model.safetensors" not in dict(hub.downloads)


@pytest.mark.parametrize("files", [{"m.gguf": MODEL}, tiny.checkpoint()], ids=["gguf", "converted"])
def test_a_machine_with_too_little_memory_is_told_before_the_download(hub, monkeypatch, files):
    hub.repos["acme/tiny"] = files
    monkeypatch.setattr("tercel._machine.total_memory_bytes", lambda *_: 500_000_000)

    error = failure()

    assert "of memory, and this machine has 500 MB" in error.message
    assert "SmolLM2-1.7B" in error.hint
    assert all(path.endswith(".json") for path, _ in hub.downloads)


def test_memory_that_is_only_in_use_gets_a_warning_before_the_download(monkeypatch, capsys):
    monkeypatch.setattr("tercel._machine.available_memory_bytes", lambda: 500_000_000)

    assert fetch_model(SPEC).is_file()
    assert "only 500 MB is free" in capsys.readouterr().err.splitlines()[0]


@pytest.mark.parametrize(
    ("number", "cause"), [(errno.ENOSPC, "filled up"), (errno.EROFS, "cannot write")]
)
def test_a_disk_that_fails_part_way_is_named(monkeypatch, number, cause):
    def fail(_):
        raise OSError(number, os.strerror(number))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        error = failure()

    assert cause in error.message
    assert "TERCEL_CACHE" in error.hint
    assert fetch_model(SPEC).read_bytes() == MODEL


def test_a_cache_that_cannot_be_created_is_named(cache):
    cache.write_text("a file is in the way")

    assert f"cannot write to the cache at {cache}" in failure().message


def test_using_a_cached_model_writes_nothing(cache):
    path = fetch_model(SPEC)
    shutil.rmtree(cache / "models" / ".locks")
    before = {item: item.stat().st_mtime_ns for item in cache.rglob("*")}

    assert fetch_model(SPEC) == path
    assert {item: item.stat().st_mtime_ns for item in cache.rglob("*")} == before


def test_an_interrupted_conversion_keeps_the_download_but_no_model(hub, cache, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    hub.repos["acme/tiny"] = tiny.checkpoint()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tercel.models._convert._q8_0", interrupt)
        fetch_model(SPEC)
    assert not any(data.startswith(b"GGUF") for data in tiny.contents(cache).values())
    hub.downloads.clear()

    assert fetch_model(SPEC).is_file()
    assert hub.downloads == []


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_stopped_process_leaves_a_download_that_resumes(hub, cache, start_fetch, name):
    hub.stall_at = 200_000
    process = start_fetch()
    while not any(part.stat().st_size for part in cache.rglob("*.part")):
        assert process.poll() is None
        time.sleep(0.01)

    process.send_signal(signal.Signals[name])

    assert process.wait() != 0
    assert list_models() == []
    hub.resume.set()
    assert fetch_model(SPEC).read_bytes() == MODEL
    assert hub.downloads[-1][1] > 0


def test_two_processes_download_and_convert_once(hub, start_fetch):
    hub.repos["acme/tiny"] = tiny.checkpoint()
    hub.stall_at = 1000
    first = start_fetch()
    assert hub.stalled.wait(120)
    second = start_fetch()
    assert "Waiting for another process" in second.stderr.readline()

    hub.resume.set()

    (path, _), (same_path, log) = first.communicate(), second.communicate()
    assert (same_path, log) == (path, "")
    assert [model.path for model in list_models()] == [Path(path.strip())]
    assert hub.downloads.count(("model.safetensors", 0)) == 1


def test_many_threads_download_once(hub):
    with ThreadPoolExecutor(4) as pool:
        paths = set(pool.map(fetch_model, [SPEC] * 4))

    assert len(paths) == len(hub.downloads) == 1
