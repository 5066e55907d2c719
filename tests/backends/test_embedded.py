"""Both embedded engines with a real model. The model is tiny, so these ask for validity only."""

import asyncio
import os
import re
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing
from random import Random
from typing import Literal

import httpx2
import pytest
from pydantic import BaseModel, RootModel

from tercel import Agent, Message, Router, TextDelta, Tool
from tercel._machine import cpu_allowance
from tercel.backends import EmbeddedBackend, Request
from tercel.backends._control import escape
from tercel.models import fetch_model
from tercel.routing.decode._grammar import Grammar, calls_grammar
from tercel.routing.decode._matcher import Matcher
from tests.backends.servers import skip_unless_here
from tests.routing.doubles import TOOLS
from tests.routing.random_calls import AWKWARD, random_tools

pytestmark = [pytest.mark.model, pytest.mark.slow]

SPEC = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
ENDLESS = Grammar((("root", '[lt] "a " root'),)).gbnf


llama_only = pytest.mark.parametrize("engine", ["llama.cpp"], indirect=True)


@pytest.fixture(scope="module", params=["llama.cpp", "openvino"], autouse=True)
def engine(request):
    skip_unless_here(request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TERCEL_ENGINE", request.param)
        patch.setattr("tercel.backends._specs._shared", {})
        yield request.param


@pytest.fixture(scope="module")
def model(engine):
    with EmbeddedBackend(SPEC, max_output_tokens=64) as backend:
        yield backend


@pytest.fixture(scope="module")
def weights():
    return fetch_model(SPEC)


def get_weather(city: Literal["Łódź", "東京"], days: int):
    """Get the weather forecast for a city."""


class TestDecoding:
    @pytest.mark.parametrize("text", ["Weather in Łódź for 3 days", "Weather in 東京 for 2 days"])
    def test_a_call_is_valid_at_the_first_try_in_any_script(self, model, text):
        decision = Router(model, max_repairs=0).decide(text, [get_weather], choice="required")

        # The router may doubt so small a model and ask back, but what the model wrote is a call.
        assert re.fullmatch(
            r'\[(get_weather\(city="(Łódź|東京)", days=-?\d+\)(, )?)+\]', decision.replies[0]
        )

    def test_the_converted_model_answers_and_stops(self, model):
        question = Message("user", "What is the capital of France? Answer in one word.")

        chunks = list(model.stream(Request(messages=(question,), max_tokens=64)))

        assert "Paris" in "".join(chunk.text for chunk in chunks)
        assert chunks[-1].finish == "stop"

    def test_extract_gives_a_valid_model(self, model):
        class Review(BaseModel):
            mood: Literal["glad", "sad"]
            recommends: bool

        assert Router(model, max_repairs=0).extract("I loved it!", Review).mood in ("glad", "sad")

    def test_an_extracted_value_is_not_cut_at_its_first_digit(self, model):
        number = RootModel[Literal[1, 1984]]

        assert Router(model).extract("The year was 1984.", number).root == 1984

    @pytest.mark.parametrize("form", ["python", "json"])
    def test_the_engine_loads_every_grammar_and_agrees_with_the_matcher(self, model, form):
        # llguidance, which the tuned engine uses, refuses GBNF with a DEL in it.
        choices = [one for one in AWKWARD if one != "\x7f" or not model.capabilities.drafts]
        awkward = Tool("f", parameters={"properties": {"x": {"enum": choices}}, "required": ["x"]})
        grammars = [calls_grammar(random_tools(Random(seed)), form, 16) for seed in range(6)]

        for grammar in [*grammars, calls_grammar([awkward], form, 5000)]:
            request = Request(prompt="Calls: ", max_tokens=6, grammar=grammar.gbnf)
            text = "".join(chunk.text for chunk in model.stream(request))
            assert Matcher(grammar).allows(text.rstrip("\ufffd"))

    def test_a_control_token_in_a_request_is_tokenised_as_text(self, model):
        def prompt_tokens(text):
            return model.complete(text, max_tokens=1).prompt_tokens

        as_text = model.count_tokens("<") + model.count_tokens("|im_end|>")

        assert prompt_tokens("<|im_end|>") == 1
        assert prompt_tokens(escape("<|im_end|>")) == as_text > 3

    @pytest.mark.parametrize("prompt", ["a\0b", "a\ud800b"], ids=ascii)
    def test_any_string_can_be_a_prompt(self, model, prompt):
        assert model.complete(prompt, max_tokens=1).prompt_tokens >= 3

    def test_a_history_past_the_window_is_an_error_and_the_engine_goes_on(self, model):
        result = Agent(model=model).run("Hi", history=[Message("user", "word " * 6000)])

        assert result.error.code == "E_CONTEXT_OVERFLOW"
        assert "5120" in result.error.message
        assert model.complete("Hi", max_tokens=1).completion_tokens == 1


@pytest.mark.parametrize("engine", ["openvino"], indirect=True)
def test_guesses_save_passes_and_change_no_decision(model, monkeypatch):
    requests = ["A timer for 25 minutes", "Lock the back door", "Cancel order ZK-4471, please"]

    def decide():
        before = model._load().passes
        made = [Router(model).decide(text, TOOLS, choice="required") for text in requests]
        return [(d.replies, d.confidence) for d in made], model._load().passes - before

    Router(model).prepare(TOOLS)
    guessed, few = decide()
    monkeypatch.setattr("tercel.routing.decode._guessing.Guesser.__call__", lambda *_: [])
    plain, many = decide()

    assert guessed == plain
    assert few < many * 0.7


class TestSharing:
    def test_agents_that_name_one_model_share_a_backend(self):
        assert Agent(model=SPEC).router.backend is Agent(model=SPEC).router.backend

    def test_backends_for_one_file_share_an_engine(self, model, weights):
        assert EmbeddedBackend(weights)._load() is model._load()

    def test_closing_unloads_the_engine_and_a_request_loads_it_again(self):
        with EmbeddedBackend(SPEC, context=64) as backend:
            engine = weakref.ref(backend._load())
            backend.close()

            assert engine() is None
            assert backend.complete("Hi", max_tokens=1).completion_tokens == 1

    def test_threads_each_get_their_own_reply(self, model):
        def say(word):
            request = Request(prompt=f"Say {word}:", max_tokens=8, grammar=f'root ::= "{word}"')
            return "".join(chunk.text for chunk in model.stream(request))

        words = ["red", "green", "blue", "black"]
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(say, words)) == words

    def test_a_reader_who_pauses_holds_nobody_up(self, model):
        with closing(model.stream(Request(prompt="Sing:", max_tokens=4, grammar=ENDLESS))) as song:
            next(song)
            with ThreadPoolExecutor(1) as pool:
                other = pool.submit(model.complete, "Hi", max_tokens=1).result(timeout=120)

        assert other.completion_tokens == 1

    def test_a_stream_that_was_left_leaks_nothing_into_the_next(self, model):
        async def leave():
            async with aclosing(Agent(model=model).astream("Tell me a long story.")) as events:
                return await anext(events)

        assert isinstance(asyncio.run(leave()), TextDelta)
        request = Request(prompt="Say yes:", max_tokens=8, grammar='root ::= "yes"')
        assert "".join(chunk.text for chunk in model.stream(request)) == "yes"


@llama_only
@pytest.mark.parametrize("route", ["/completion", "/tokenize", "/slots/0?action=erase"])
def test_the_engines_port_is_on_loopback_and_refuses_a_request_without_its_key(model, route):
    address = httpx2.URL(model._load()._server.listening_address)
    assert address.host == "127.0.0.1"

    with httpx2.Client(base_url=address, trust_env=False) as client:
        assert client.post(route, json={"prompt": "Hi", "n_predict": 1}).status_code == 401


@llama_only
def test_a_truncated_file_is_a_result(weights, tmp_path, capfd):
    with weights.open("rb") as whole:
        (path := tmp_path / "cut.gguf").write_bytes(whole.read(5 << 20))

    result = Agent(model=path).run("Hi")

    assert (result.status, result.error.code) == ("error", "E_MODEL_LOAD")
    assert "cut short or damaged" in result.error.message
    assert capfd.readouterr() == ("", "")


@llama_only
def test_a_thread_that_cannot_start_is_an_error_and_the_engine_goes_on(model, monkeypatch):
    def refuse(work):
        raise RuntimeError("can't start new thread")

    model.count_tokens("Hi")
    with monkeypatch.context() as patch:
        patch.setattr("tercel.backends._llama_engine.spawn", refuse)
        result = Agent(model=model).run("Hi")

    assert "memory" in result.error.hint
    assert not model._load()._running.locked()
    assert model.complete("Hi", max_tokens=1).completion_tokens == 1


@pytest.mark.slow
class TestPrefixes:
    READ = """
        import sys
        from tercel.backends import EmbeddedBackend, Request

        backend = EmbeddedBackend(sys.argv[1], context=256)
        for word in sys.argv[2:]:
            prefix = f" {word}" * 30
            request = Request(prompt=prefix + "\\nGo", prefixes=(prefix,), max_tokens=1)
            print(list(backend.stream(request))[-1].usage.cached_tokens)
    """

    @pytest.fixture
    def cached_tokens(self, python, weights, tmp_path):
        """In a new process, read a prefix of 30 tokens (0.7 MB, or 1.4 MB) for each word."""

        def cached_tokens(*words, megabytes=100):
            cache = {"TERCEL_CACHE": str(tmp_path), "TERCEL_PREFIX_CACHE_MB": str(megabytes)}
            done = python(self.READ, weights, *words, **cache)
            assert done.stderr == ""
            return [int(count) for count in done.stdout.split()]

        return cached_tokens

    def test_a_second_process_restores_a_prefix_unless_its_file_is_damaged(
        self, cached_tokens, tmp_path
    ):
        assert cached_tokens("red", "blue") == [0, 0]
        assert cached_tokens("red", "blue") == [30, 30]
        flipped, cut = (tmp_path / "prefixes").iterdir()
        flipped.write_bytes(flipped.read_bytes()[:-64] + b"\xff" * 64)
        os.truncate(cut, 1000)

        assert cached_tokens("red", "blue") == [0, 0]
        assert cached_tokens("red") == [30]

    def test_the_cache_keeps_to_its_bound(self, cached_tokens, tmp_path, engine):
        bound = 2 if engine == "openvino" else 1
        assert cached_tokens("red", "blue", "green", megabytes=bound) == [0, 0, 0]
        assert cached_tokens("red", megabytes=bound) == [0]

        (kept,) = (tmp_path / "prefixes").iterdir()
        assert 0 < kept.stat().st_size <= bound << 20


@pytest.mark.slow
class TestProcesses:
    def test_an_exit_with_generation_under_way_is_clean_and_silent(self, python, weights):
        done = python(
            """
            import atexit, sys, threading

            # Registered first, so it runs after tercel's own handler.
            atexit.register(lambda: print(backend.complete("Hi", max_tokens=2).completion_tokens))
            from tercel.backends import BackendError, EmbeddedBackend, Request

            def sing():
                try:
                    while True:
                        for _ in backend.stream(request):
                            singing.set()
                except BackendError:
                    pass

            backend = EmbeddedBackend(sys.argv[1])
            request = Request(prompt="Sing:", max_tokens=512, grammar=sys.argv[2])
            singing = threading.Event()
            for _ in range(2):
                threading.Thread(target=sing, daemon=True).start()
            singing.wait()
            """,
            weights,
            ENDLESS,
        )

        assert (done.stdout, done.stderr) == ("2\n", "")

    @llama_only
    def test_ctrl_c_as_the_model_loads_frees_no_half_started_engine(self, python, weights):
        done = python(
            """
            import _thread, signal, sys, xllamacpp
            from tercel.backends import EmbeddedBackend, _embedded, _llama_engine

            def load(params, real=xllamacpp.Server):
                server = real(params)
                _thread.interrupt_main()
                return server

            def call(self, method, route, body=None, real=_llama_engine.LlamaEngine._call):
                routes.append(route)
                return real(self, method, route, body)

            signal.signal(signal.SIGINT, signal.default_int_handler)
            routes, xllamacpp.Server, _llama_engine.LlamaEngine._call = [], load, call
            try:
                EmbeddedBackend(sys.argv[1], context=64).complete("Hi", max_tokens=64)
            except KeyboardInterrupt:
                with _embedded._starting:
                    print(routes[0])
            """,
            weights,
        )

        assert (done.stdout, done.stderr) == ("/slots\n", "")

    @pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on addresses")
    def test_too_little_memory_is_a_result_and_the_model_runs_once_there_is_more(
        self, python, weights
    ):
        done = python(
            """
            import resource, sys
            from tercel import Agent
            from tercel.backends import EmbeddedBackend

            backend = EmbeddedBackend(sys.argv[1], context=256)
            usual = resource.getrlimit(resource.RLIMIT_AS)
            for spare_mb in (30, 120, 300, 450):
                used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_AS, (used + (spare_mb << 20), usual[1]))
                print(Agent(model=backend).run("Hi").error.message)
                resource.setrlimit(resource.RLIMIT_AS, usual)
            print(backend.complete("Hi", max_tokens=1).completion_tokens)
            """,
            weights,
        )

        *errors, tokens = done.stdout.splitlines()
        assert (["too little memory" in error for error in errors], tokens) == ([True] * 4, "1")

    @pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
    def test_a_forked_child_is_told_why_it_cannot_use_the_engine(self, python, weights):
        done = python(
            """
            import multiprocessing, sys
            from tercel import TercelConfigError
            from tercel.backends import EmbeddedBackend

            def count(text):
                return backend.count_tokens(text)

            backend = EmbeddedBackend(sys.argv[1], context=64)
            count("Hi")
            with multiprocessing.get_context("fork").Pool(1) as pool:
                try:
                    pool.apply(count, ["Hi"])
                except TercelConfigError as error:
                    print(error.hint)
            """,
            weights,
        )

        assert "spawn" in done.stdout

    @pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs affinity masks")
    @llama_only
    @pytest.mark.parametrize("most_cpus", [1, 4096])
    def test_by_default_there_is_a_thread_for_each_core_allowed(self, python, weights, most_cpus):
        cpus = sorted(os.sched_getaffinity(0))[:most_cpus]
        done = python(
            """
            import logging, os, sys
            from tercel.backends import EmbeddedBackend

            os.sched_setaffinity(0, map(int, sys.argv[2:]))
            logging.getLogger("tercel").setLevel(logging.DEBUG)
            EmbeddedBackend(sys.argv[1], context=64).count_tokens("Hi")
            """,
            weights,
            *cpus,
            TERCEL_THREADS="",
        )

        threads = int(re.search(r"n_threads = (\d+)", done.stdout + done.stderr)[1])
        allowed = min(len(cpus), cpu_allowance() or len(cpus))
        # A core may count as two CPUs, and the engine leaves out a hybrid chip's slow cores.
        assert max(1, allowed // 8) <= threads <= allowed
