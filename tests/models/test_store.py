import io
import json
import subprocess
import sys

import pytest

from tercel.errors import ModelLoadError, TercelConfigError
from tercel.models import StoredModel, fetch_model, list_models, remove_model
from tests.models import tiny

SPEC = "hf:acme/tiny"


def ggufs(*names):
    return {f"{name}.gguf": tiny.gguf_bytes(name) for name in names}


def put_in_user_cache(hub, repo):
    folder, commit = hub.user_cache / f"models--{repo.replace('/', '--')}", hub.commit(repo)
    tiny.write(folder / "snapshots" / commit, hub.repos[repo])
    tiny.write(folder, {"refs/main": commit.encode()})


@pytest.mark.parametrize(
    ("names", "quant", "chosen"),
    [
        (["m-Q8_0", "m-Q4_K_M", "m-Q4_0_4_4", "m-Q4_0"], "", "m-Q8_0"),
        (["m-Q4_0_4_4", "m-Q4_0", "m-IQ4_XS"], "", "m-Q4_0"),
        (["m-Q4_0", "m-Q8_0"], ":Q4_0", "m-Q4_0"),
        (["m-f16", "m-q4_k_s", "m-q4_k_m", "m-iq4_xs"], "", "m-q4_k_m"),
        (["m.Q2_K", "m.IQ4_NL", "m.Q5_K_M"], "", "m.Q5_K_M"),
        (["m-Q2_K", "m-BF16", "m-Q8_0"], "", "m-Q8_0"),
        (["mmproj-Q8_0", "m-Q4_0"], "", "m-Q4_0"),
        (["m-Q8_0-00002-of-00002", "m-Q4_0"], "", "m-Q4_0"),
        (["../m-Q8_0", "m-Q4_0"], "", "m-Q4_0"),
        (["my model #1"], "", "my model #1"),
        (["m-Q4_0", "m-Q8_0"], ":q8_0", "m-Q8_0"),
        (["m-BF16", "m-fp16", "mmproj-F16"], ":F16", "m-fp16"),
        (["m-Q4_K_M", "m-UD-Q4_K_XL"], ":UD-Q4_K_XL", "m-UD-Q4_K_XL"),
        (["a-Q4_0", "b-Q4_0"], ":b-Q4_0.gguf", "b-Q4_0"),
    ],
)
def test_only_the_right_gguf_is_downloaded(hub, names, quant, chosen):
    hub.repos["acme/tiny"] = ggufs(*names)

    assert fetch_model(SPEC + quant).read_bytes() == tiny.gguf_bytes(chosen)
    assert hub.downloads == [(f"{chosen}.gguf", 0)]


def test_a_split_model_arrives_whole_in_one_folder(hub):
    parts = ["m-Q4_0-00001-of-00002", "m-Q4_0-00002-of-00002"]
    hub.repos["acme/tiny"] = ggufs(*(f"Q4_0/{part}" for part in parts))

    path = fetch_model(SPEC)

    assert path.stem == parts[0]
    assert path.with_stem(parts[1]).read_bytes() == tiny.gguf_bytes(f"Q4_0/{parts[1]}")
    assert list_models() == [StoredModel(SPEC, path, size_bytes=4000, converted=False)]


@pytest.mark.parametrize("quant", ["", ":Q8_0"])
def test_at_eight_bits_converting_is_preferred_to_the_publishers_gguf(hub, quant):
    published = ggufs("tiny-q4_k_m", "tiny-q8_0")
    hub.repos = {"acme/tiny": tiny.checkpoint(), "acme/tiny-GGUF": published}

    assert fetch_model(SPEC + quant).name == "tiny-Q8_0.gguf"
    assert not published.keys() & dict(hub.downloads).keys()


def test_at_four_bits_the_publishers_gguf_is_preferred_to_converting(hub):
    hub.repos = {"acme/tiny": tiny.checkpoint(), "acme/tiny-GGUF": ggufs("tiny-q4_0")}

    assert fetch_model(f"{SPEC}:Q4_0").name == "tiny-q4_0.gguf"
    assert hub.downloads == [("tiny-q4_0.gguf", 0)]


def test_a_model_that_cannot_be_converted_comes_as_the_publishers_gguf(hub):
    other = tiny.checkpoint(config={"architectures": ["Other"]})
    hub.repos = {"acme/tiny": other, "acme/tiny-GGUF": ggufs("tiny-q4_k_m", "tiny-q8_0")}

    assert fetch_model(SPEC).name == "tiny-q8_0.gguf"
    assert "model.safetensors" not in dict(hub.downloads)


@pytest.mark.parametrize(("machine", "has_tuned"), [("x86_64", True), ("arm64", False)])
def test_the_tuned_engines_files_are_made_only_where_it_runs(hub, monkeypatch, machine, has_tuned):
    monkeypatch.setattr("platform.machine", lambda: machine)
    hub.repos["acme/tiny"] = tiny.checkpoint()

    path = fetch_model(SPEC)

    files = tiny.contents(path.parent)
    assert ("int8.v2.bin" in files) == has_tuned
    assert list_models()[0].size_bytes == sum(map(len, files.values())) - len(
        files["manifest.json"]
    )


@pytest.mark.parametrize("status", [401, 403, 404, 503, "gated"])
def test_safetensors_are_converted_when_the_hub_serves_no_gguf(hub, cache, status):
    hub.repos = {"acme/tiny": tiny.checkpoint(sharded=True), "acme/tiny-GGUF": ggufs("tiny-Q4_0")}
    if status == "gated":
        hub.gated.add("acme/tiny-GGUF")
    else:
        hub.statuses["acme/tiny-GGUF"] = status

    path = fetch_model(f"{SPEC}:Q4_0")

    assert list_models() == [
        StoredModel(f"{SPEC}:Q4_0", path, size_bytes=path.stat().st_size, converted=True)
    ]
    assert path.is_relative_to(cache)
    assert set(tiny.contents(path.parent)) == {"manifest.json", "tiny-Q4_0.gguf"}
    assert tiny.contents(hub.user_cache) == {}


def test_a_quantisation_that_the_publisher_lacks_is_converted(hub):
    hub.repos = {"acme/tiny": tiny.checkpoint(), "acme/tiny-GGUF": ggufs("tiny-q4_k_m")}

    assert fetch_model(f"{SPEC}:Q4_0").name == "tiny-Q4_0.gguf"


@pytest.mark.parametrize(
    ("repo", "quant", "message"),
    [
        ({}, "Q8_0", "has Q6_K, Q4_K_M.$"),
        (tiny.checkpoint(), "Q3_K", "has Q6_K, Q4_K_M. Conversion gives Q4_0, "),
        (tiny.checkpoint(config={"architectures": ["Other"]}), "Q8_0", "has Q6_K, Q4_K_M.$"),
    ],
)
def test_an_absent_quantisation_lists_those_there_are(hub, repo, quant, message):
    hub.repos = {"acme/tiny": repo, "acme/tiny-GGUF": ggufs("m-Q6_K", "m-q4_k_m")}

    with pytest.raises(ModelLoadError, match=f"(?m)no {quant} build.*{message}"):
        fetch_model(f"{SPEC}:{quant}")


def test_an_unconvertible_model_is_refused_before_its_weights_are_downloaded(hub):
    hub.repos["acme/tiny"] = tiny.checkpoint(tokenizer={"normalizer": {"type": "NFC"}})

    with pytest.raises(ModelLoadError, match="cannot convert"):
        fetch_model(SPEC)

    assert all(path.endswith(".json") for path, _ in hub.downloads)


def test_the_users_token_is_sent(hub):
    hub.repos["acme/tiny"] = ggufs("m")

    fetch_model(SPEC)

    assert hub.tokens == {"Bearer hf_stub"}


@pytest.mark.parametrize("files", [ggufs("m-Q4_0"), tiny.checkpoint()])
@pytest.mark.parametrize("online", [True, False])
def test_the_users_own_copy_is_used_and_left_alone(hub, cache, files, online):
    hub.repos["acme/tiny"] = files
    put_in_user_cache(hub, "acme/tiny")
    before = tiny.contents(hub.user_cache)
    if not online:
        hub.statuses["acme/tiny"] = 503

    assert fetch_model(SPEC).is_relative_to(cache)
    remove_model(SPEC)

    assert hub.downloads == []
    assert tiny.contents(hub.user_cache) == before


def test_a_partial_copy_of_the_users_does_not_hide_a_network_failure(hub):
    hub.repos["acme/tiny"] = tiny.checkpoint(sharded=True)
    del hub.repos["acme/tiny"]["model-00002-of-00002.safetensors"]
    put_in_user_cache(hub, "acme/tiny")
    hub.statuses["acme/tiny"] = 503

    with pytest.raises(ModelLoadError, match="HTTP 503"):
        fetch_model(SPEC)


def test_a_cached_model_needs_no_network_no_output_and_no_heavy_import(hub):
    hub.repos["acme/tiny"] = tiny.checkpoint()
    path = fetch_model(SPEC)
    hub.requests.clear()
    heavy = {"huggingface_hub", "httpx2", "numpy", "gguf", "jinja2", "filelock", "openvino"}
    script = (
        "import sys; from tercel.models import *; "
        f"print(fetch_model({SPEC!r}), sorted({heavy} & set(sys.modules)))"
    )

    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert (run.stdout, run.stderr, hub.requests) == (f"{path} []\n", "", [])


@pytest.mark.parametrize("specs", [(SPEC, "hf:ACME/Tiny:q8_0"), (f"{SPEC}:Q8_0", SPEC)])
def test_two_specs_for_one_build_share_it(hub, specs):
    hub.repos["acme/tiny"] = ggufs("m-Q4_0", "m-Q8_0")

    assert fetch_model(specs[0]) == fetch_model(specs[1]) != fetch_model(f"{SPEC}:Q4_0")


def test_progress_is_plain_lines_in_a_log(hub, capsys):
    hub.repos["acme/tiny"] = tiny.checkpoint()

    fetch_model(SPEC)

    out, err = capsys.readouterr()
    assert out == ""
    assert "Downloading acme/tiny/model.safetensors: 100%" in err
    assert "Converting tiny to Q8_0: 100%" in err
    assert "\r" not in err


def test_progress_is_one_line_on_a_terminal(hub, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    hub.repos["acme/tiny"] = ggufs("m")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())

    fetch_model(SPEC)

    assert terminal.getvalue().count("\n") == 1
    assert terminal.getvalue().endswith("\rDownloading acme/tiny/m.gguf: 100% of 2 kB\n")


def test_a_program_with_no_stderr_can_fetch(hub, monkeypatch):
    hub.repos["acme/tiny"] = ggufs("m")
    monkeypatch.setattr(sys, "stderr", None)

    assert fetch_model(SPEC).is_file()


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:100]),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
        lambda path: path.unlink(),
        lambda path: path.with_name("manifest.json").write_text("{"),
        lambda path: path.with_name("manifest.json").write_text("[]"),
        lambda path: path.with_name("manifest.json").write_text(
            json.dumps(json.loads(path.with_name("manifest.json").read_text()) | {"version": 0})
        ),
    ],
)
def test_a_damaged_cache_is_repaired(hub, damage):
    hub.repos["acme/tiny"] = ggufs("m")
    damage(fetch_model(SPEC))

    assert fetch_model(SPEC).read_bytes() == tiny.gguf_bytes("m")
    assert len(hub.downloads) == 2


def test_removing_a_model_leaves_the_others(hub):
    hub.repos["acme/tiny"] = ggufs("m-Q4_0", "m-Q8_0")
    path, _ = fetch_model(SPEC), fetch_model(f"{SPEC}:Q4_0")

    assert remove_model(SPEC) == StoredModel(SPEC, path, size_bytes=2000, converted=False)
    assert not path.parent.exists()
    with pytest.raises(ModelLoadError, match=f"not in tercel's cache.*\n.*holds {SPEC}:Q4_0"):
        remove_model(SPEC)


def test_removing_never_touches_the_users_files(cache, tmp_path):
    folder = tiny.write(tmp_path / "mine", tiny.checkpoint())
    own = tiny.write(tmp_path / "own", ggufs("m")) / "m.gguf"
    converted = fetch_model(folder)

    assert remove_model(folder).path == converted
    for spec in (folder, own, own.parent, cache):
        with pytest.raises(ModelLoadError, match="not in tercel's cache"):
            remove_model(spec)

    assert not converted.exists()
    assert own.exists()
    assert tiny.contents(folder) == tiny.checkpoint()


def test_a_local_gguf_is_used_where_it_is(cache, tmp_path, monkeypatch):
    folder = tiny.write(tmp_path / "mine", ggufs("m-Q8_0", "m-Q4_0", "mmproj-Q8_0"))
    monkeypatch.chdir(folder)

    assert fetch_model("m-Q4_0.gguf") == folder / "m-Q4_0.gguf"
    assert fetch_model(folder) == folder / "m-Q8_0.gguf"
    assert not cache.exists()


def test_any_part_of_a_local_split_model_leads_to_the_first(tmp_path):
    tiny.write(tmp_path, ggufs("m-00001-of-00002", "m-00002-of-00002"))

    assert fetch_model(tmp_path / "m-00002-of-00002.gguf").name == "m-00001-of-00002.gguf"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("missing.gguf", "no model at missing.gguf"),
        ("acme/tiny", '"hf:acme/tiny"'),
        ("page.gguf", "not a GGUF file"),
        ("m-00001-of-00002.gguf", "m-00002-of-00002.gguf is missing"),
        ("empty", "neither"),
        ("x" * 5000, "model at"),
        ("a\0b", "model at"),
        ("hf:tiny", "hf:OWNER/REPO"),
        ("hf:../tiny", "hf:OWNER/REPO"),
        ("hf:acme/tiny:", "hf:OWNER/REPO"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_spec_that_leads_nowhere_says_why(hub, tmp_path, monkeypatch, spec, message):
    tiny.write(tmp_path, {"page.gguf": b"<html>", "empty/a": b""} | ggufs("m-00001-of-00002"))
    monkeypatch.chdir(tmp_path)

    with pytest.raises(ModelLoadError, match=message):
        fetch_model(spec)


@pytest.mark.parametrize("spec", ["", " ", None, 7, b"m.gguf"])
def test_a_spec_that_is_not_a_name_is_the_callers_mistake(spec):
    with pytest.raises(TercelConfigError):
        fetch_model(spec)
