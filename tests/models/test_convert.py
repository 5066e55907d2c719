import os
import tracemalloc

import gguf
import numpy as np
import pytest

from tercel.errors import ModelLoadError
from tercel.models import fetch_model, find_profile, list_models
from tests.models import tiny


@pytest.fixture
def convert(cache, tmp_path):
    return lambda files, name="tiny": fetch_model(tiny.write(tmp_path / name, files))


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def fields_of(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


def values_of(tensor):
    return gguf.quants.dequantize(tensor.data, tensor.tensor_type)


def test_matrices_get_four_bits_the_embedding_eight_and_norms_all(hub):
    source = tiny.weights()
    hub.repos["acme/tiny"] = tiny.checkpoint(source)

    tensors = tensors_of(fetch_model("hf:acme/tiny:Q4_0"))

    for name, origin, kind in [
        ("token_embd", "model.embed_tokens", "Q8_0"),
        ("blk.0.ffn_down", "model.layers.0.mlp.down_proj", "Q4_0"),
        ("output_norm", "model.norm", "F32"),
    ]:
        expected = gguf.quants.quantize(source[f"{origin}.weight"], gguf.GGMLQuantizationType[kind])
        assert tensors[f"{name}.weight"].tensor_type.name == kind
        assert tensors[f"{name}.weight"].data.tobytes() == expected.tobytes()


@pytest.mark.parametrize("values_at_once", [1, 1 << 18])
def test_every_tensor_arrives_with_rotary_pairs_side_by_side(hub, monkeypatch, values_at_once):
    monkeypatch.setattr("tercel.models._convert._VALUES_AT_ONCE", values_at_once)
    source = tiny.weights()
    source["lm_head.weight"] = -source["model.embed_tokens.weight"]
    hub.repos["acme/tiny"] = tiny.checkpoint(source, config={"tie_word_embeddings": False})
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)

    tensors = tensors_of(fetch_model("hf:acme/tiny:F32"))

    assert len(tensors) == len(source)
    for name, values in source.items():
        rows = range(len(values))
        if "q_proj" in name or "k_proj" in name:
            rows = [head + i + half for head in rows[::16] for i in range(8) for half in (0, 8)]
        stored = tensors[names.get_name(name, try_suffixes=(".weight",))]
        assert np.array_equal(stored.data, values[list(rows)]), name


@pytest.mark.parametrize("layout", [{"dtype": "F16"}, {"dtype": "F32"}, {"sharded": True}])
def test_the_result_does_not_depend_on_how_the_weights_were_stored(convert, layout):
    plain = convert(tiny.checkpoint(), "one/tiny")

    assert convert(tiny.checkpoint(**layout), "two/tiny").read_bytes() == plain.read_bytes()


@pytest.mark.parametrize("quant", ["Q4_1", "Q5_0", "Q5_1", "q8_0", "F16", "BF16"])
def test_other_quantisations_can_be_asked_for(hub, quant):
    hub.repos["acme/tiny"] = tiny.checkpoint()

    stored = tensors_of(fetch_model(f"hf:acme/tiny:{quant}"))["blk.0.ffn_up.weight"]

    assert stored.tensor_type.name == quant.upper()
    source = tiny.weights()["model.layers.0.mlp.up_proj.weight"]
    assert np.allclose(values_of(stored), source, atol=0.07)


def test_rows_that_do_not_fill_a_block_keep_sixteen_bits(convert):
    files = tiny.checkpoint(tiny.weights(inner=40), config={"intermediate_size": 40})

    assert tensors_of(convert(files))["blk.0.ffn_down.weight"].tensor_type.name == "F16"


def test_memory_holds_one_tensor_at_most_and_that_at_8_bits(convert, tmp_path, monkeypatch):
    convert(tiny.checkpoint())  # Imports are not what is measured.
    for module in ("_convert", "_int8"):
        monkeypatch.setattr(f"tercel.models.{module}._VALUES_AT_ONCE", 1 << 14)
    source = tiny.weights(inner=1 << 14)
    files = tiny.checkpoint(source, config={"intermediate_size": 1 << 14})
    folder = tiny.write(tmp_path / "large", files)

    tracemalloc.start()
    try:
        fetch_model(folder)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak_bytes < max(values.nbytes for values in source.values()) * 0.6


def test_the_tokenizer_and_the_template_are_carried_over(convert):
    fields = fields_of(convert(tiny.checkpoint()))

    assert {k.rpartition(".")[2]: v for k, v in fields.items() if k.startswith("tokenizer")} == {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": ["<s>", "</s>", "a", "b", "ab", "<turn>", "<think>", "[PAD7]"],
        "token_type": [3, 3, 1, 1, 1, 3, 4, 5],
        "merges": ["a b"],
        "bos_token_id": 0,
        "eos_token_id": 1,
        "eot_token_id": 5,
        "padding_token_id": 1,
        "add_bos_token": False,
        "add_eos_token": False,
        "chat_template": tiny.TEMPLATE,
    }


def test_newer_layouts_and_a_tokenizer_that_adds_bos_are_read(convert):
    adds_bos = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"<s>": {"ids": [0]}},
    }
    files = tiny.checkpoint(
        config={"rope_parameters": {"rope_type": "default", "rope_theta": 777}},
        tokenizer={"pre_tokenizer": tiny.BYTE_LEVEL, "post_processor": adds_bos},
    )

    fields = fields_of(convert(files | {"chat_template.jinja": b"newer"}))

    assert fields["llama.rope.freq_base"] == 777
    assert fields["tokenizer.ggml.pre"] == "gpt-2"
    assert fields["tokenizer.ggml.add_bos_token"] is True
    assert fields["tokenizer.chat_template"] == "newer"


@pytest.mark.parametrize(
    "folder", ["SmolLM2-135M-Instruct", "models--acme--SmolLM2-135M-Instruct/snapshots/12fd25"]
)
def test_a_server_can_tell_the_family_from_the_file(convert, folder):
    path = convert(tiny.checkpoint(), folder)
    fields = fields_of(path)

    for hint in (path.name, fields["general.name"], fields["general.basename"]):
        assert find_profile(hint).name == "smollm2"


def test_a_folder_is_converted_again_only_when_it_changes(convert, tmp_path, capsys):
    before = convert(tiny.checkpoint()).read_bytes()
    folder = tmp_path / "tiny"
    capsys.readouterr()

    assert fetch_model(str(folder)).read_bytes() == before
    assert capsys.readouterr().err == ""

    tiny.write(folder, tiny.checkpoint(tiny.weights(seed=1)))
    os.utime(folder / "model.safetensors", (1, 1))
    assert fetch_model(folder).read_bytes() != before
    assert [(model.spec, model.converted) for model in list_models()] == [(str(folder), True)]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"config": {"architectures": ["Gemma3ForCausalLM"]}}, "Gemma3ForCausalLM"),
        ({"config": {"rope_scaling": {"rope_type": "llama3"}}}, "llama3 RoPE"),
        ({"config": {"quantization_config": {"bits": 4}}}, "quantization_config"),
        ({"config": {"architectures": ["SmolLM3ForCausalLM"], "no_rope_layers": [0]}}, "no_rope"),
        ({"tokenizer": {"model": tiny.TOKENIZER["model"] | {"ignore_merges": True}}}, "splits"),
        ({"config": {"hidden_act": "gelu"}}, "gelu"),
        ({"tokenizer": {"normalizer": {"type": "NFC"}}}, "normalises"),
        ({"tokenizer": {"pre_tokenizer": {"type": "Metaspace"}}}, "splits text"),
        ({"tokenizer": {"model": {"type": "Unigram"}}}, "byte-level BPE"),
        ({"tokenizer": {"added_tokens": [{"id": 5, "content": "<x>", "lstrip": True}]}}, "<x>"),
        ({"tokenizer": {"post_processor": {"type": "BertProcessing"}}}, "BertProcessing"),
        ({"dtype": "I8"}, "I8"),
        ({"tensors": tiny.weights() | {"vision.weight": np.ones(4, "f4")}}, "vision.weight"),
    ],
)
def test_what_cannot_be_converted_exactly_is_refused(convert, change, reason):
    with pytest.raises(ModelLoadError, match=reason) as caught:
        convert(tiny.checkpoint(**change))

    assert "GGUF" in caught.value.hint
    assert list_models() == []


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"model.safetensors": tiny.checkpoint()["model.safetensors"][:-1]}, "cut short"),
        ({"model.safetensors": b"version https://git-lfs"}, "not a safetensors file"),
        ({"model.safetensors": b""}, "model.safetensors"),
        ({"config.json": b"{"}, "config.json"),
        ({"config.json": b'{"model_type": "llama"}'}, "hidden_size"),
        ({"tokenizer.json": b"{}"}, "malformed"),
        (tiny.checkpoint(config={"num_hidden_layers": 2}), "model.layers.1"),
        (tiny.checkpoint(config={"intermediate_size": 32}), "shape"),
        (tiny.checkpoint(config={"tie_word_embeddings": False}), "lm_head"),
        (tiny.checkpoint(config={"vocab_size": 4}), "tokens"),
    ],
)
def test_a_damaged_checkpoint_says_what_is_wrong(convert, files, reason):
    with pytest.raises(ModelLoadError, match=f"damaged.*{reason}"):
        convert(tiny.checkpoint() | files)


def test_a_missing_shard_is_named(convert):
    files = tiny.checkpoint(sharded=True)
    del files["model-00002-of-00002.safetensors"]

    with pytest.raises(ModelLoadError, match=r"model-00002-of-00002\.safetensors is missing"):
        convert(files)
