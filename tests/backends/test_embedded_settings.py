"""What the embedded backend does before it has a model."""

import sys

import pytest

from tercel import Agent, TercelConfigError
from tercel.backends import EmbeddedBackend
from tercel.models._cache import Entry


@pytest.mark.parametrize(
    "options",
    [
        *({"threads": 0}, {"context": 8}, {"gpu_layers": -1}),
        *({"max_output_tokens": 0}, {"model": None}, {"engine": "fast"}),
    ],
    ids=str,
)
def test_a_wrong_setting_raises_at_once(options):
    with pytest.raises(TercelConfigError, match=next(iter(options))):
        EmbeddedBackend(**options)


def test_a_file_that_is_no_model_is_a_result(tmp_path):
    (path := tmp_path / "notes.gguf").write_text("not a model")

    assert Agent(model=path).run("Hi").error.code == "E_MODEL_LOAD"


@pytest.fixture
def garbage(tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(b"GGUF" + b"\xff" * 2000)
    return path


def test_a_file_that_only_starts_like_a_model_is_called_damaged(garbage, capfd):
    assert "cut short or damaged" in Agent(model=garbage).run("Hi").error.message
    assert capfd.readouterr() == ("", "")


def test_damage_in_the_cache_names_the_command_that_mends_it(garbage, tmp_path, monkeypatch):
    monkeypatch.setenv("TERCEL_CACHE", str(tmp_path / "cache"))
    entry = Entry.at("hf:o/m")
    entry.commit("hf:o/m", {"m.gguf": garbage}, source="test")
    (entry.folder / "m.gguf").write_bytes(b"GGUF" + b"\xfe" * 2000)

    assert "tercel models rm hf:o/m" in Agent(model=EmbeddedBackend("hf:o/m")).run("Hi").error.hint


def test_a_model_that_may_not_fit_is_warned_of_before_it_loads(garbage, monkeypatch, caplog):
    monkeypatch.setattr("tercel._machine.available_memory_bytes", lambda: 1000)
    monkeypatch.setenv("GGML_NO_BACKTRACE", "1")

    error = Agent(model=garbage).run("Hi").error

    assert "memory is short for m.gguf" in caplog.text
    assert "too little memory" in error.message


def test_an_engine_that_cannot_be_imported_is_a_result(garbage, monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)

    assert "reinstall xllamacpp" in Agent(model=garbage).run("Hi").error.hint


def test_a_reply_that_is_too_long_is_refused_before_the_model_is_looked_for(tmp_path):
    with pytest.raises(ValueError, match="from 1 to 512"):
        EmbeddedBackend(tmp_path / "absent.gguf").complete("Hi", max_tokens=513)
