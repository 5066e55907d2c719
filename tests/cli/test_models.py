import pytest

from tercel.models import DEFAULT_MODEL, SentenceEncoder
from tercel.models._cache import Entry

ENCODER = "encoder:Xenova/all-MiniLM-L6-v2"


@pytest.fixture
def stored(folder):
    (folder / "model.onnx").write_bytes(bytes(2000))
    spec = "encoder:owner/small"
    Entry.at(spec).commit(spec, {"model.onnx": folder / "model.onnx"}, source="test")
    return spec


@pytest.fixture
def fetched(monkeypatch):
    fetched = []
    monkeypatch.setattr("tercel.models.fetch_model", fetched.append)
    monkeypatch.setattr(SentenceEncoder, "encode", lambda e, _: fetched.append(f"encoder:{e.name}"))
    return fetched


def test_pull_gets_the_default_model_and_the_encoder(tercel, fetched):
    assert tercel("models", "pull", "--json").json["pulled"] == fetched == [DEFAULT_MODEL, ENCODER]


def test_pull_follows_the_environment(tercel, fetched, monkeypatch):
    monkeypatch.setenv("TERCEL_MODEL", "hf:owner/chosen")
    tercel("models", "pull")
    assert fetched == ["hf:owner/chosen", ENCODER]


def test_pull_gets_only_the_encoder_for_a_model_that_is_elsewhere(
    tercel, fetched, folder, monkeypatch
):
    (folder / "run.jsonl").touch()
    monkeypatch.setenv("TERCEL_MODEL", "replay:run.jsonl")
    tercel("models", "pull")
    assert fetched == [ENCODER]


def test_pull_gets_only_what_is_named(tercel, fetched):
    outcome = tercel("models", "pull", "hf:owner/one", "encoder:owner/two")
    assert fetched == ["hf:owner/one", "encoder:owner/two"]
    assert outcome.out == "hf:owner/one is ready.\nencoder:owner/two is ready.\n"


def test_pull_of_a_bare_repository_suggests_the_prefix(tercel):
    outcome = tercel("models", "pull", "owner/model")
    assert (outcome.code, "hf:owner/model" in outcome.err) == (1, True)


def test_list_shows_each_model_and_its_size(tercel, stored):
    assert tercel("models", "list").out.splitlines()[1].split() == [stored, "2", "kB"]
    (model,) = tercel("models", "list", "--json").json["models"]
    assert (model["spec"], model["size_bytes"]) == (stored, 2000)


def test_empty_list_says_how_to_fill_it(tercel):
    outcome = tercel("models", "list")
    assert (outcome.code, outcome.out, "tercel models pull" in outcome.err) == (0, "", True)


def test_rm_deletes_from_the_cache_only(tercel, stored, folder):
    assert tercel("models", "rm", stored).out == f"Removed {stored} (2 kB).\n"
    assert tercel("models", "list", "--json").json["models"] == []
    assert (folder / "model.onnx").exists()


def test_rm_of_an_absent_model_fails_and_names_the_others(tercel, stored):
    outcome = tercel("models", "rm", "hf:owner/absent")
    assert (outcome.code, stored in outcome.err) == (1, True)


def test_pull_and_doctor_find_damage_that_keeps_the_size(tercel, folder):
    (folder / "m.gguf").write_bytes(b"GGUF good")
    entry = Entry.at("hf:o/m")
    entry.commit("hf:o/m", {"m.gguf": folder / "m.gguf"}, source="test")
    assert tercel("models", "pull", "hf:o/m").code == 0
    (entry.folder / "m.gguf").write_bytes(b"GGUF evil")

    for outcome in (tercel("models", "pull", "hf:o/m"), tercel("doctor", "-m", "hf:o/m")):
        assert outcome.code == 1
        assert "tercel models rm hf:o/m" in outcome.out + outcome.err
