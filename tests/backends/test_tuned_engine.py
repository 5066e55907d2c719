"""The tuned engine on a tiny model of random weights, which takes no download."""

import json
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.divergence import divergence, exact_logits, read_checkpoint
from tercel import Agent, Message, Router, TercelConfigError, Tool
from tercel._machine import suits_tuned_engine
from tercel.backends import EmbeddedBackend, Request
from tercel.backends._embedded import choose_engine
from tercel.models import fetch_model
from tercel.models._cache import TunedFiles
from tercel.models._int8 import Int8Model
from tests.models import tiny
from tests.routing.doubles import Words, set_timer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not suits_tuned_engine(), reason="the tuned engine is for x86-64"),
]

STORY = "Once there was a miller who kept nine geese, and they all had names. "
LAYERS = 4


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TERCEL_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture(scope="module")
def folder(cache, tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("tiny"), tiny.runnable(LAYERS))


@pytest.fixture
def backend(folder):
    with EmbeddedBackend(folder, engine="openvino", threads=1) as made:
        yield made


def passes(backend):
    return backend._load().passes


def ask(backend, prompt, **fields):
    return list(backend.stream(Request(**{"prompt": prompt, "max_tokens": 1, "odds": 5} | fields)))


def tokens_read(backend, prompt, **fields):
    usage = ask(backend, prompt, **fields)[-1].usage
    return usage.prompt_tokens - usage.cached_tokens


class TestArithmetic:
    @pytest.mark.parametrize("family", ["LlamaForCausalLM", "SmolLM3ForCausalLM"])
    @pytest.mark.parametrize("tied", [True, False])
    def test_the_logits_are_those_of_the_unquantised_model(self, cache, tmp_path, family, tied):
        own = tiny.write(tmp_path, tiny.runnable(LAYERS, family=family, tied=tied))
        engine = EmbeddedBackend(own, engine="openvino", threads=1)._load()
        tokens = engine.tokenize([STORY])
        shape, tensors = read_checkpoint(own)
        other = replace(shape, family="smollm3" if shape.family == "llama" else "llama")

        ours = engine.logits(tokens)

        right, wrong = (exact_logits(one, tensors, [tokens])[0] for one in (shape, other))
        assert divergence(right, ours) < min(0.002, divergence(wrong, ours) / 5)

    def test_llama_cpp_computes_the_same_from_the_gguf_beside_it(self, backend, folder):
        with EmbeddedBackend(folder, engine="llama.cpp", threads=1, context=128) as llama:
            theirs = dict(map(vars_of, ask(llama, STORY, odds=40)[0].odds))

        for rival in ask(backend, STORY)[0].odds:
            assert rival.logprob == pytest.approx(theirs[rival.text], abs=0.3)

    def test_logits_do_not_depend_on_how_the_text_was_cut_into_passes(self, backend):
        engine = backend._load()
        tokens = engine.tokenize([STORY * 5])

        together = engine.logits(tokens)

        for end in (1, 63, 64, 65, 300):
            assert np.array_equal(engine.logits(tokens[:end], end - 1)[0], together[end - 1])

    def test_both_runtimes_products_give_the_same_logits(self, folder, monkeypatch):
        pytest.importorskip("onnxruntime")
        found = []
        for has_vnni in (True, False):
            monkeypatch.setattr("tercel.backends._products.has_vnni", lambda own=has_vnni: own)
            with EmbeddedBackend(folder, engine="openvino", context=256 + has_vnni) as backend:
                engine = backend._load()
                found.append(engine.logits(engine.tokenize([STORY])))
                assert len(engine._network._mix._stages) == (1 if has_vnni else 4)

        assert divergence(*found) < 1e-4

    def test_no_pair_of_weights_can_overflow_a_cpu_without_vnni(self, folder):
        files = TunedFiles.beside(fetch_model(folder))
        arrays = Int8Model.read(files.settings).arrays(files.weights).values()

        for matrix in (array.astype(int) for array in arrays if array.ndim == 2):
            assert np.abs(matrix[:, ::2] + matrix[:, 1::2]).max() * 255 <= 32767

    def test_a_runtime_that_computes_nonsense_is_refused(self, backend, monkeypatch):
        monkeypatch.setattr("tercel.backends._network._Graph.run", lambda *_: [np.zeros(1)] * 3)

        assert "TERCEL_ENGINE=llama.cpp" in Agent(model=backend).run("Hi").error.hint


def vars_of(candidate):
    return candidate.text, candidate.logprob


class TestDrafts:
    DRAFTS = ("One day", "Only", "The end")

    def test_every_start_of_every_draft_is_answered_by_one_pass(self, backend):
        starts = [draft[:end] for draft in self.DRAFTS for end in range(len(draft) + 1)]
        one_by_one = [ask(backend, STORY + start)[0] for start in starts]
        ask(backend, "Something else")
        before = passes(backend)

        ask(backend, STORY, drafts=self.DRAFTS)

        assert [ask(backend, STORY + start)[0] for start in starts] == one_by_one
        assert passes(backend) == before + 1

    def test_what_follows_a_rejected_draft_is_as_it_would_have_been(self, backend):
        plain = ask(backend, f"{STORY}Once")[0]
        ask(backend, "Something else")

        ask(backend, STORY, drafts=self.DRAFTS)

        assert ask(backend, f"{STORY}Once")[0] == plain

    def test_a_reply_that_quotes_takes_fewer_passes_and_is_the_same(self, backend, monkeypatch):
        def reply():
            before = passes(backend)
            chunks = ask(backend, STORY, max_tokens=99, grammar=f'root ::= "{STORY}"')
            return chunks[:-1], passes(backend) - before

        drafted, few = reply()
        monkeypatch.setattr("tercel.backends._tuned_engine._with_quote", list)
        ask(backend, "Something else")
        plain, many = reply()

        assert (drafted, many) == (plain, len(STORY) + 1)
        assert few < many / 3

    def test_a_draft_never_runs_past_the_window(self, folder):
        with EmbeddedBackend(folder, engine="openvino", context=64) as small:
            endless = "root ::= [xy] root"
            chunks = ask(small, "x" * 60, max_tokens=9, drafts=("y" * 30,), grammar=endless)

        assert (chunks[-1].finish, chunks[-1].usage.completion_tokens) == ("length", 4)


class TestHiddenState:
    def test_it_belongs_to_the_prompts_last_token_and_the_layer(self, backend):
        def state(prompt, layer, **fields):
            return ask(backend, prompt, hidden_layer=layer, **fields)[-1].hidden

        assert state(STORY, 2).shape == (tiny.WIDTH,)
        assert np.array_equal(state(STORY, 2), state(STORY, 2, drafts=("The",)))
        assert not np.allclose(state(STORY, 2), state(STORY, 3))
        assert not np.allclose(state(STORY, 2), state(f"A{STORY}", 2))
        assert ask(backend, STORY)[-1].hidden is None

    @pytest.mark.parametrize("layer", [0, LAYERS + 1])
    def test_a_layer_that_the_model_lacks_is_the_callers_mistake(self, backend, layer):
        with pytest.raises(TercelConfigError, match=f"from 1 to {LAYERS}"):
            ask(backend, STORY, hidden_layer=layer)


class TestPrefixes:
    def read(self, backend, name, ending="?"):
        return tokens_read(backend, name + STORY + ending, prefixes=(name + STORY,))

    def test_several_stay_cached_and_each_is_cut_back(self, backend):
        for name in "ABC":
            self.read(backend, name)

        assert [self.read(backend, name, "Why") for name in "ABCA"] == [3, 3, 3, 1]

    def test_the_least_recently_used_makes_room(self, backend):
        for name in "ABCDE":
            self.read(backend, name)

        assert self.read(backend, "B", "!") == 1
        assert self.read(backend, "A", "!") > len(STORY)

    def test_an_interrupted_pass_leaves_the_cache_right(self, backend, monkeypatch):
        expected = ask(backend, f"{STORY}The end")[0]
        calls = iter(range(LAYERS - 1))

        def interrupt():
            if next(calls, None) is None:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("tercel.backends._tuned_engine._checkpoint", interrupt)
            ask(backend, f"{STORY}One day soon")
        ask(backend, STORY)

        assert ask(backend, f"{STORY}The end")[0] == expected


class TestDisk:
    @pytest.fixture
    def saved(self, cache, monkeypatch):
        """The sizes of the saved prefixes, shortest first."""
        monkeypatch.setenv("TERCEL_PREFIX_CACHE_MB", "200")
        yield lambda: sorted(path.stat().st_size for path in cache.glob("prefixes/*"))
        for path in cache.glob("prefixes/*"):
            path.unlink()

    @pytest.fixture
    def backend(self, folder):
        """The tiny model has a token for each byte, so the worked examples need more room."""
        with EmbeddedBackend(folder, engine="openvino", threads=1, context=8192) as made:
            yield made

    @pytest.fixture
    def router(self, saved, backend):
        return Router(backend, instructions="Be brief.", encoder=Words(), max_repairs=0)

    def decide(self, router, request, tool):
        backend = router.backend
        backend.max_output_tokens = 1
        with pytest.raises(Exception, match="cut off"):
            router.decide(request, [tool], choice="required")

    def test_a_restored_prefix_gives_the_very_same_odds(self, saved, backend):
        fresh = ask(backend, f"{STORY}The", prefixes=(STORY,))
        backend.close()

        restored = ask(backend, f"{STORY}The", prefixes=(STORY,))

        assert (restored[0], restored[-1].usage.cached_tokens) == (fresh[0], len(STORY))

    def test_a_programs_own_tools_and_instructions_are_saved(self, router, saved):
        self.decide(router, "A timer", set_timer)

        assert len(saved()) == 2

    def test_instructions_that_came_with_a_request_are_never_saved(self, router, saved):
        request = [Message("system", "The code is 4471."), Message("user", "A timer")]

        self.decide(router, request, set_timer)
        router.decide(request, choice="none")

        assert len(saved()) == 1  # The worked examples.

    def test_tools_given_as_schemas_are_saved_only_when_they_are_prepared(self, router, saved):
        schema = Tool.from_function(set_timer).to_dict()
        self.decide(router, "A timer", schema)
        assert len(saved()) == 1
        router.backend.close()

        router.prepare([schema])

        assert len(saved()) == 2

    def test_after_preparing_a_request_reads_only_itself(self, router, backend):
        router.prepare([set_timer])
        before = backend._load().tokens_read

        self.decide(router, "A timer", set_timer)

        assert backend._load().tokens_read - before < before / 20


class TestChoice:
    def choice(self, path, **options):
        return choose_engine(path, EmbeddedBackend(path, **options)._settings)

    def test_a_converted_model_on_a_cpu_takes_the_tuned_engine(self, folder):
        assert self.choice(fetch_model(folder), gpu_layers=0)[0] == "openvino"

    def test_a_gpu_takes_llama_cpp(self, folder, monkeypatch):
        monkeypatch.setattr("tercel.backends._embedded.is_on_cpu", lambda _: False)

        assert self.choice(fetch_model(folder)) == ("llama.cpp", "it can use this machine's GPU")

    def test_a_cpu_without_avx2_takes_llama_cpp(self, folder, monkeypatch):
        monkeypatch.setattr("tercel._machine.has_avx2", lambda: False)

        assert self.choice(fetch_model(folder)) == ("llama.cpp", "this CPU has no AVX2")

    def test_any_other_file_takes_llama_cpp_and_cannot_be_forced(self, folder, tmp_path):
        (copy := tmp_path / "m.gguf").write_bytes(fetch_model(folder).read_bytes())

        result = Agent(model=EmbeddedBackend(copy, engine="openvino")).run("Hi")

        assert self.choice(copy)[0] == "llama.cpp"
        assert "cannot run on OpenVINO" in result.error.message


def test_nothing_that_sends_usage_data_is_loaded_and_no_socket_is_opened(folder, python, tmp_path):
    fetch_model(folder)
    (home := tmp_path / "home").mkdir()
    done = python(
        """
        import json, sys

        events = []
        WATCHED = ("socket.", "urllib.", "subprocess.", "os.fork", "os.posix_spawn")
        from tercel.backends import EmbeddedBackend

        backend = EmbeddedBackend(sys.argv[1], engine="openvino")
        sys.addaudithook(lambda name, _: name.startswith(WATCHED) and events.append(name))
        backend.complete("Hi", max_tokens=2)
        print(json.dumps([events, [name for name in sys.modules if "openvino" in name]]))
        """,
        folder,
        HOME=str(home),
        CI="",  # OpenVINO's reporting holds back where this is set.
    )

    events, modules = json.loads(done.stdout)
    assert events == []
    assert "openvino" in modules
    assert not [name for name in modules if "telemetry" in name or ".ovc" in name]
    assert list(home.iterdir()) == []
