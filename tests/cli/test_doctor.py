import pytest

from tercel.models import DEFAULT_MODEL
from tercel.models._cache import Entry
from tests.backends.stub import Reply, no_server_settings, silent_url, stub, whole

__all__ = ["no_server_settings", "silent_url", "stub"]


@pytest.fixture
def doctor(tercel):
    """The exit code, and the findings by subject."""

    def run(*arguments):
        outcome = tercel("doctor", "--json", *arguments)
        assert outcome.json["status"] == ("error" if outcome.code else "ok")
        return outcome.code, {check["subject"]: check for check in outcome.json["checks"]}

    return run


def test_new_machine_is_told_what_to_download_and_nothing_is_changed(tercel, folder):
    outcome = tercel("doctor")

    assert outcome.code == 0
    assert "usable CPU" in outcome.out
    assert f"tercel models pull {DEFAULT_MODEL}" in outcome.out
    assert not (folder / "cache").exists()


def test_no_server_is_looked_for_unless_it_is_configured(doctor):
    assert list(doctor()[1]) == ["cpu", "cache", "encoder", "model"]


def test_cached_model_is_found(doctor, folder):
    (folder / "m.gguf").write_bytes(bytes(2000))
    Entry.at("hf:o/m").commit("hf:o/m", {"m.gguf": folder / "m.gguf"}, source="test")

    _, checks = doctor("--model", "hf:O/M")

    assert checks["model"]["status"] == "ok"
    assert checks["engine"]["message"].startswith("llama.cpp, since only a model that tercel conv")
    assert "1 model (2 kB)" in checks["cache"]["message"]


def test_damage_to_the_conversion_of_a_folder_is_found(doctor, folder):
    (source := folder / "checkpoint").mkdir()
    (folder / "m.gguf").write_bytes(b"GGUF good")
    entry = Entry.at(spec := str(source.resolve()))
    entry.commit(spec, {"m.gguf": folder / "m.gguf"}, source="test", converted=True)
    assert doctor("--model", "checkpoint")[0] == 0
    (entry.folder / "m.gguf").write_bytes(b"GGUF evil")

    code, checks = doctor("--model", "checkpoint")

    assert (code, checks["model"]["code"]) == (1, "E_MODEL_LOAD")


def test_encoder_in_the_home_folder_is_found(doctor, folder, monkeypatch):
    (folder / "encoder").mkdir()
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("TERCEL_ENCODER", "~/encoder")

    assert doctor()[1]["encoder"]["status"] == "ok"


def test_file_that_is_no_model_fails(doctor):
    code, checks = doctor("--model", "tools.py")

    assert (code, checks["model"]["code"]) == (1, "E_MODEL_LOAD")


def test_cache_that_cannot_be_made_fails(doctor, folder, monkeypatch):
    monkeypatch.setenv("TERCEL_CACHE", str(folder / "tools.py" / "cache"))

    code, checks = doctor()

    assert code == 1
    assert "TERCEL_CACHE" in checks["cache"]["hints"][0]


def test_slow_cpu_and_too_many_threads_are_warnings(doctor, folder, monkeypatch):
    (folder / "cpuinfo").write_text("model name\t: Old\nflags\t\t: fpu sse2\n")
    monkeypatch.setattr("tercel.cli._models._CPU_INFO", folder / "cpuinfo")
    monkeypatch.setenv("TERCEL_THREADS", "9999")

    code, checks = doctor()

    assert (code, checks["cpu"]["status"]) == (0, "warning")
    assert "AVX2" in checks["cpu"]["hints"][0]
    assert "TERCEL_THREADS" in checks["cpu"]["hints"][1]


def test_working_server_is_described_and_sent_no_prompt(doctor, stub, monkeypatch):
    stub.on("/api/version", whole({"version": "0.24.0"}))
    stub.on("/api/show", whole({}))
    stub.on("/api/tags", whole({"models": [{"name": "qwen3:4b"}]}))
    monkeypatch.setenv("OLLAMA_HOST", stub.url)
    monkeypatch.setenv("TERCEL_MODEL", "ollama:qwen3:4b")

    code, checks = doctor()

    assert code == 0
    assert checks["model"]["message"] == f"Ollama 0.24.0 at {stub.url} has qwen3:4b; profile qwen3"
    assert "qwen3:4b" in checks["OLLAMA_HOST"]["message"]
    assert {seen.path for seen in stub.seen} == {"/api/version", "/api/show", "/api/tags"}


@pytest.mark.parametrize("variable", ["OLLAMA_HOST", "OPENAI_BASE_URL"])
def test_key_of_the_model_goes_to_no_other_server(doctor, stub, silent_url, monkeypatch, variable):
    monkeypatch.setenv(variable, stub.url)
    monkeypatch.setenv("TERCEL_BACKEND_API_KEY", "sk-1")

    def keys_sent(*arguments):
        stub.seen.clear()
        doctor(*arguments)
        return {seen.headers.get("Authorization") for seen in stub.seen}

    assert keys_sent() == keys_sent("--model", f"openai:m@{silent_url}") == {None}
    assert keys_sent("--model", f"{variable.split('_')[0].lower()}:m") == {"Bearer sk-1"}
    monkeypatch.setenv("OPENAI_API_KEY", "sk-2")
    assert keys_sent() == {"Bearer sk-2" if variable == "OPENAI_BASE_URL" else None}


def test_model_that_ollama_lacks_names_the_pull(doctor, stub):
    stub.on("/api/show", whole({"error": "model 'm' not found"}, 404))

    code, checks = doctor("--model", f"ollama:m@{stub.url}")

    assert (code, checks["model"]["hints"]) == (1, ["run `ollama pull m`."])


def test_small_window_and_missing_template_are_warnings(doctor, stub):
    stub.on("/props", whole({"default_generation_settings": {"n_ctx": 512}}))
    stub.on("/tokenize", whole({"tokens": []}))

    code, checks = doctor("--model", f"llamacpp:{stub.url}")

    assert (code, len(checks["model"]["hints"])) == (0, 2)


def test_unlisted_model_shows_those_that_are_listed(doctor, stub):
    stub.on("/v1/models", whole({"data": [{"id": "other"}]}))

    assert "lists other" in doctor("--model", f"openai:m@{stub.url}")[1]["model"]["hints"][0]


def test_absent_server_fails_only_if_the_model_is_on_it(doctor, silent_url, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", silent_url)

    code, checks = doctor()

    assert (code, checks["OPENAI_BASE_URL"]["status"]) == (0, "warning")
    assert doctor("--model", "openai:m")[0] == 1


def test_silent_server_is_given_up_on(doctor, stub):
    stub.on("/props", Reply([], hang=True))

    _, checks = doctor("--model", f"llamacpp:{stub.url}", "--timeout", "0.1")

    assert checks["model"]["code"] == "E_BACKEND_TIMEOUT"
