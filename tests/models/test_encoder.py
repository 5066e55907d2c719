import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tercel.errors import ModelLoadError, TercelConfigError
from tercel.models import Encoder, SentenceEncoder, default_encoder, list_models, remove_model
from tests.models import tiny

BROKEN = {"onnx/model.onnx": b"not a graph", "tokenizer.json": b"{}"}


@pytest.fixture(scope="module")
def encoder():
    encoder = SentenceEncoder()
    encoder.encode([])
    return encoder


@pytest.fixture(scope="module")
def real_files(encoder):
    (stored,) = (model for model in list_models() if model.spec == f"encoder:{encoder.name}")
    return stored.path.parent


@pytest.mark.model
def test_a_request_is_nearest_to_the_tool_that_fits(encoder):
    tools = encoder.encode(["Start a countdown.", "Get the weather.", "Convert a currency."])
    requests = encoder.encode(["Ten minute timer", "Will it rain today?", "20 dollars in euros"])

    assert (requests @ tools.T).argmax(axis=1).tolist() == [0, 1, 2]


@pytest.mark.model
def test_any_text_gives_a_unit_vector(encoder):
    vectors = encoder.encode(["", " ", "\ud800", "a\udfffb", "\0", "你好 🦅", "word " * 20_000])

    assert (vectors.shape, vectors.dtype) == ((7, 384), np.float32)
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert encoder.encode([]).shape == (0, 384)


@pytest.mark.model
def test_a_vector_does_not_depend_on_its_batch_or_its_thread(encoder):
    texts = [f"{count} " + "tool " * count for count in (200, 1, 90, 7, 240, 30, 2)]

    with ThreadPoolExecutor(3) as pool:
        alone = np.vstack(list(pool.map(encoder.encode, ([text] for text in texts))))

    assert np.allclose(encoder.encode(texts), alone, atol=1e-5)


@pytest.mark.model
def test_a_folder_can_be_the_encoder(encoder, real_files):
    assert np.allclose(SentenceEncoder(real_files).encode(["Hi"]), encoder.encode(["Hi"]))


@pytest.mark.model
def test_an_encoder_is_downloaded_once_and_can_be_removed(real_files, hub):
    hub.repos["acme/vectors"] = {
        "onnx/model.onnx": (real_files / "model.onnx").read_bytes(),
        "onnx/model_quantized.onnx": b"not wanted",
        "tokenizer.json": (real_files / "tokenizer.json").read_bytes(),
    }
    first = SentenceEncoder("acme/vectors").encode(["Hi"])
    hub.requests.clear()

    assert np.allclose(SentenceEncoder("hf:acme/vectors").encode(["Hi"]), first)
    assert hub.requests == []
    assert len(hub.downloads) == 2
    (stored,) = list_models()
    assert remove_model("encoder:acme/vectors") == stored
    assert list_models() == []


def test_the_default_is_shared_lazy_and_replaceable(hub, monkeypatch):
    monkeypatch.delenv("TERCEL_ENCODER", raising=False)
    assert default_encoder() is default_encoder()
    assert default_encoder().name == "Xenova/all-MiniLM-L6-v2"
    assert isinstance(default_encoder(), Encoder)

    monkeypatch.setenv("TERCEL_ENCODER", "acme/vectors")

    assert default_encoder().name == "acme/vectors"
    assert hub.requests == []


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("nonsense", "neither a folder nor"),
        ("acme/unknown", "not found"),
        ("acme/bare", "no encoder in acme/bare"),
        ("acme/broken", "tercel models rm encoder:acme/broken"),
        ("bare", "no encoder in bare"),
        ("broken", "cannot load the encoder"),
    ],
)
def test_what_is_not_an_encoder_is_a_load_error(hub, tmp_path, monkeypatch, model, message):
    hub.repos = {"acme/bare": {"tokenizer.json": b"{}"}, "acme/broken": BROKEN}
    for name, files in hub.repos.items():
        tiny.write(tmp_path / name.removeprefix("acme/"), files)
    monkeypatch.chdir(tmp_path)

    with pytest.raises(ModelLoadError, match=message):
        SentenceEncoder(model).encode(["Hi"])


@pytest.mark.parametrize("texts", ["one string", [None]])
def test_anything_but_a_list_of_strings_is_the_callers_mistake(texts):
    with pytest.raises(TercelConfigError):
        SentenceEncoder().encode(texts)


@pytest.fixture
def failing(tmp_path, monkeypatch):
    """An encoder whose loading raises the given error."""

    def make(error):
        def load(*_):
            raise error

        monkeypatch.setattr("tercel.models._encoder._Network", load)
        return SentenceEncoder(tiny.write(tmp_path, BROKEN))

    return make


def test_a_lack_of_memory_is_not_blamed_on_the_files(failing):
    with pytest.raises(ModelLoadError, match="too little memory to run the encoder"):
        failing(RuntimeError("Load model failed:std::bad_alloc")).encode(["Hi"])


def test_ctrl_c_inside_a_compiled_import_is_not_blamed_on_the_files(failing):
    error = ImportError("initialization failed")
    error.__cause__ = KeyboardInterrupt()

    with pytest.raises(KeyboardInterrupt):
        failing(error).encode(["Hi"])


@pytest.mark.model
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_go_on_encoding(encoder, python):
    done = python(
        """
        import multiprocessing
        from tercel.models import default_encoder

        def first(text):
            return float(default_encoder().encode([text])[0, 0])

        print(first("Hi"))
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply_async(first, ["Hi"]).get(timeout=120))
        """
    )

    parent, child = done.stdout.split()
    assert parent == child
