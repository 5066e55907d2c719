"""Addresses, specs and keys. A backend for an address that is not the stub's is never used."""

from contextlib import closing

import pytest

from tercel import TercelConfigError
from tercel.backends import LlamaCppBackend, OllamaBackend, OpenAIBackend, open_backend
from tests.backends.stub import KINDS, Stub, ollama_says, openai_says


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("", "http://127.0.0.1:11434"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        ("0.0.0.0:11500", "http://127.0.0.1:11500"),
        (":11500", "http://127.0.0.1:11500"),
        ("localhost", "http://localhost:11434"),
        (' "LocalHost:1" ', "http://localhost:1"),
        ("::", "http://[::1]:11434"),
        ("::1", "http://[::1]:11434"),
        ("[::]:11500", "http://[::1]:11500"),
        ("http://localhost", "http://localhost"),
        ("HTTPS://localhost:443/", "https://localhost"),
        ("localhost/ollama//", "http://localhost:11434/ollama"),
        ("https://localhost:8443/ollama/v1", "https://localhost:8443/ollama"),
    ],
)
def test_ollama_host_is_read_in_all_its_spellings(monkeypatch, caplog, host, url):
    monkeypatch.setenv("OLLAMA_HOST", host)

    assert OllamaBackend("m").base_url == url
    assert caplog.messages == []


@pytest.mark.parametrize("ending", ["/v1", "/v1/", "/", "/api"])
def test_native_requests_go_to_the_api_route(stub, ending):
    stub.on("/api/generate", ollama_says("a"))

    assert OllamaBackend("m", stub.url + ending).complete("x", max_tokens=1).text == "a"


@pytest.mark.parametrize(
    "host", ["ftp://h", "h:port", "h:70000", "[::1", "a b", "h?key=secret", "me:secret@h!", 5]
)
def test_unusable_address_is_refused_without_being_quoted(host):
    with pytest.raises(TercelConfigError) as raised:
        LlamaCppBackend(host)

    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize(
    "host", ["192.0.2.1", "https://models.example", "localhost.example", "127.0.0.1.example"]
)
def test_other_machine_gives_one_warning(caplog, kind, host):
    kind.make(host)

    (message,) = caplog.messages
    assert "prompts leave this machine" in message


@pytest.mark.parametrize("host", ["127.8.9.1", "[::1]:1", "::ffff:127.0.0.1", "localhost."])
def test_loopback_gives_no_warning(caplog, host):
    LlamaCppBackend(host)

    assert caplog.messages == []


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_loopback_bypasses_proxies(stub, monkeypatch, kind):
    stub.on(kind.route, kind.says("a"))
    with closing(Stub()) as proxy:
        for name in ("HTTP_PROXY", "ALL_PROXY", "http_proxy", "all_proxy"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)

        assert kind.make(stub.url).complete("x", max_tokens=8).text == "a"
        assert proxy.seen == []


@pytest.mark.parametrize(
    ("spec", "model", "url"),
    [
        ("ollama:qwen3:4b", "qwen3:4b", "http://127.0.0.1:11434"),
        ("ollama:qwen3:4b@localhost:1", "qwen3:4b", "http://localhost:1"),
        ("ollama:m@sha256:ab", "m@sha256:ab", "http://127.0.0.1:11434"),
        ("llamacpp:", None, "http://127.0.0.1:8080"),
        ("llamacpp:http://localhost:1/v1", None, "http://localhost:1"),
        ("openai:Org/m@localhost", "Org/m", "http://localhost:8000/v1"),
        ("openai:m@q4@http://me:pw@localhost:1/api", "m@q4", "http://localhost:1/api"),
        ("openai:m@localhost:1/v1/chat/completions", "m", "http://localhost:1/v1"),
        ("openai:m@q4@localhost:1", "m@q4", "http://localhost:1/v1"),
        ("openai:m@me:pw@localhost:1", "m", "http://localhost:1/v1"),
        ("openai:m@q4@me:p@w@127.0.0.1", "m@q4", "http://127.0.0.1:8000/v1"),
        ("ollama:m:4b@me:pw@localhost", "m:4b", "http://localhost:11434"),
        ("ollama:m@sha256:ab@localhost", "m@sha256:ab", "http://localhost:11434"),
        ("ollama:m@sha256:ab@me:pw@localhost", "m@sha256:ab", "http://localhost:11434"),
    ],
)
def test_spec_names_a_server(spec, model, url):
    backend = open_backend(spec)

    assert (getattr(backend, "model", None), backend.base_url) == (model, url)
    assert open_backend(spec) is backend


@pytest.mark.parametrize("spec", ["ollama:", "openai:m", "openai:@localhost", "openai:http://h"])
def test_incomplete_spec_is_refused(spec):
    with pytest.raises(TercelConfigError) as raised:
        open_backend(spec)

    assert "NAME@URL" in raised.value.hint


def test_spec_follows_the_environment(monkeypatch):
    assert open_backend("ollama:m").timeout == 300
    monkeypatch.setenv("OLLAMA_HOST", "localhost:1")
    monkeypatch.setenv("TERCEL_BACKEND_TIMEOUT", "2.5")

    backend = open_backend("ollama:m")

    assert (backend.base_url, backend.timeout) == ("http://localhost:1", 2.5)


def test_openai_key_goes_only_to_the_server_that_it_is_meant_for(stub, silent_url, monkeypatch):
    stub.on("/v1/completions", openai_says("a"))
    monkeypatch.setenv("OPENAI_API_KEY", "sk-1")

    def sent(**options):
        OpenAIBackend("m", stub.url, **options).complete("x", max_tokens=1)
        return stub.seen[-1].headers.get("Authorization")

    assert sent() is None
    monkeypatch.setenv("OPENAI_BASE_URL", silent_url)
    assert sent() is None
    monkeypatch.setenv("OPENAI_BASE_URL", f"{stub.url}/v1")
    assert sent() == "Bearer sk-1"
    assert sent(api_key="sk-2") == "Bearer sk-2"
    assert sent(api_key="") is None


@pytest.mark.parametrize("spec", ["opnai:m@me:hunter2@localhost", "llama:http://me:hunter2@host"])
def test_a_misspelt_spec_is_not_quoted_with_its_password(spec):
    with pytest.raises(TercelConfigError, match="no model at") as raised:
        open_backend(spec)

    assert "hunter2" not in str(raised.value)
