import itertools
import json
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from tercel import Agent, BackendError, Message
from tercel.backends import Capabilities, OllamaBackend, Request
from tests.backends.stub import PATIENCE_SECONDS, Reply, lines, ollama_says, whole

CAPTURED = Path(__file__).with_name("data")
SHOWN = {
    "details": {"format": "gguf"},
    "parameters": 'num_thread    1\nstop          "<|end|>"',
    "model_info": {"general.architecture": "llama"},
}


@pytest.fixture(autouse=True)
def _recent_server(stub):
    stub.on("/api/version", whole({"version": "0.24.0"}))
    stub.on("/api/show", whole(SHOWN))
    stub.on("/api/generate", ollama_says("a"))


def captured(name):
    data = (CAPTURED / f"ollama-0.24-{name}.ndjson").read_bytes()
    return Reply([data], content_type="application/x-ndjson")


def with_odds(stub, reply, **fields):
    stub.on("/api/generate", reply)
    request = Request(prompt="x", max_tokens=8, odds=50, **fields)
    return list(OllamaBackend("smollm2", stub.url).stream(request))[:-1]


def entry(token, *rivals):
    top = [{"token": text, "logprob": -1 - rank} for rank, text in enumerate((token, *rivals))]
    return {**top[0], "top_logprobs": top}


def test_completion_is_raw_greedy_seeded_and_never_cut(stub):
    backend = OllamaBackend("m", stub.url, seed=7, num_ctx=8192, keep_alive="1h")

    backend.complete("x", max_tokens=9, stop=["\n"])

    assert [seen.body for seen in stub.posted] == [
        {
            "model": "m",
            "prompt": "x",
            "raw": True,
            "stream": True,
            "think": False,
            "truncate": False,
            "shift": False,
            "keep_alive": "1h",
            "options": {
                "temperature": 0,
                "top_k": 1,
                "top_p": 1,
                "repeat_penalty": 1.0,
                "presence_penalty": 0,
                "frequency_penalty": 0,
                "seed": 7,
                "num_predict": 9,
                "num_ctx": 8192,
                "stop": ["\n"],
            },
        }
    ]


def test_context_window_is_left_to_the_server_unless_it_is_set(stub, monkeypatch):
    OllamaBackend("m", stub.url).complete("x", max_tokens=1)
    monkeypatch.setenv("TERCEL_CONTEXT", "999")
    OllamaBackend("m", stub.url).complete("x", max_tokens=1)

    assert [seen.body["options"].get("num_ctx") for seen in stub.posted] == [None, 999]


def test_captured_reply_is_read(stub):
    stub.on("/api/generate", captured("generate"))

    done = OllamaBackend("m", stub.url).complete("x", max_tokens=4)

    assert (done.text, done.prompt_tokens, done.completion_tokens) == (" 5, ", 11, 4)


def test_missing_model_names_the_pull(stub):
    stub.on("/api/generate", whole({"error": "model 'qwen3:4b' not found"}, 404))

    with pytest.raises(BackendError) as raised:
        OllamaBackend("qwen3:4b", stub.url).complete("x", max_tokens=1)

    assert raised.value.code == "E_BACKEND_HTTP"
    assert "ollama pull qwen3:4b" in raised.value.hint


def test_prompt_that_an_old_server_cut_to_the_window_is_an_overflow(stub):
    stub.on("/api/generate", ollama_says("a", prompt_eval_count=64))

    with pytest.raises(BackendError, match="E_CONTEXT_OVERFLOW"):
        OllamaBackend("m", stub.url, num_ctx=64).complete("x", max_tokens=1)


def test_old_server_is_asked_for_the_window_that_it_cuts_to(stub):
    stub.on("/api/version", whole({"version": "0.11.0"}))
    stub.on("/api/ps", whole({"models": [{"name": "m:latest", "context_length": 7}]}))

    with pytest.raises(BackendError, match="E_CONTEXT_OVERFLOW"):
        OllamaBackend("m", stub.url).complete("x", max_tokens=1)


@pytest.mark.parametrize(
    ("version", "shift"), [("0.24.0", False), ("0.0.0", False), ("0.30.0", None), ("1.2.3", None)]
)
def test_shift_is_left_alone_where_it_would_reload_the_model(stub, version, shift):
    stub.on("/api/version", whole({"version": version}))

    OllamaBackend("m", stub.url).complete("x", max_tokens=1)

    (body,) = stub.bodies("/api/generate")
    assert (body.get("shift"), body["truncate"]) == (shift, False)


def test_reply_that_shifted_the_prompt_out_of_the_window_is_an_overflow(stub):
    loaded = [{"name": "other", "context_length": 9}, {"name": "m:latest", "context_length": 64}]
    stub.on("/api/version", whole({"version": "0.33.0"}))
    stub.on("/api/ps", whole({"models": loaded}))
    stub.on("/api/generate", *(ollama_says("a", prompt_eval_count=n) for n in (61, 62)))
    backend = OllamaBackend("m", stub.url)

    assert backend.complete("x", max_tokens=3).text == "a"
    with pytest.raises(BackendError, match=r"E_CONTEXT_OVERFLOW.*64 tokens"):
        backend.complete("x", max_tokens=3)
    stub.on("/api/generate", ollama_says("{}", prompt_eval_count=62))
    with pytest.raises(BackendError, match="E_CONTEXT_OVERFLOW"):
        list(backend.stream(Request(prompt="x", max_tokens=3, schema={})))


@pytest.mark.parametrize(
    ("tag", "size", "adds_bos", "bos", "thought"),
    [
        ("gemma4", "8.0B", False, "<bos>", ""),
        ("gemma4:e2b", "5.1B", None, "<bos>", ""),
        ("gemma4:26b", "", False, "<bos>", "<|channel>thought\n<channel|>"),
        ("mine", "11.9B", False, "<bos>", "<|channel>thought\n<channel|>"),
        ("hf.co/a/gemma-4-E4B-it-GGUF:Q8_0", "7.5B", True, "", ""),
    ],
)
def test_gemma4_gets_its_publishers_prompt(stub, tag, size, adds_bos, bos, thought):
    info = {"general.architecture": "gemma4", "tokenizer.ggml.add_bos_token": adds_bos}
    stub.on("/api/show", whole({"details": {"parameter_size": size}, "model_info": info}))

    prompt = OllamaBackend(tag, stub.url).render([Message("user", "Hi\n")])

    assert prompt == f"{bos}<|turn>user\nHi<turn|>\n<|turn>model\n{thought}"


def test_size_is_not_taken_for_a_version(stub):
    stub.on("/api/show", whole({**SHOWN, "details": {"parameter_size": "3.2B"}}))

    assert OllamaBackend("mine", stub.url).profile.name == "generic"


THINKS = {**SHOWN, "capabilities": ["completion", "thinking"]}


@pytest.mark.parametrize(
    "signs",
    [
        {"model_info": {"general.basename": "Qwen3", "general.finetune": "Thinking"}},
        {"template": "{{ .Thinking }}<|im_start|>assistant\n<think>\n"},
        {"thinking": {"values": [True], "default": True}},
    ],
)
def test_reasoning_of_a_model_that_always_thinks_is_never_the_answer(stub, signs):
    def reply(seen):
        field = "thinking" if seen.body["think"] else "response"
        thought = {"response": "", field: "Okay, the user greets me.", "done": False}
        return lines(thought, {"response": "Hello.", "done": True})

    stub.on("/api/show", whole(THINKS | signs))
    stub.on("/api/generate", reply)
    backend = OllamaBackend("qwen3:4b", stub.url)

    assert Agent(model=backend).run("Hi").text == "Hello."
    list(backend.stream(Request(messages=(Message("user", "Hi"),), max_tokens=9, schema={})))
    assert stub.posted[-1].body["think"] is False


@pytest.mark.parametrize(
    "signs",
    [
        {"template": "{{ if and $.IsThinkSet (not $.Think) }}<think></think>{{ end }}"},
        {"template": "<think>", "thinking": {"values": [False, True]}},
        {"template": "<think>", "capabilities": ["completion"]},
    ],
)
def test_thinking_stays_off_where_it_can_be(stub, signs):
    stub.on("/api/show", whole(THINKS | signs))
    backend = OllamaBackend("qwen3:8b", stub.url)

    list(backend.stream(Request(messages=(Message("user", "Hi"),), max_tokens=9)))

    assert (backend.capabilities.raw, stub.posted[-1].body["think"]) == (True, False)


def test_family_is_found_from_the_tag_or_from_the_metadata(stub):
    assert OllamaBackend("qwen3:4b", stub.url).profile.name == "qwen3"
    assert OllamaBackend("mine", stub.url).capabilities == Capabilities(schema=True)
    stub.on("/api/show", whole({**SHOWN, "model_info": {"general.basename": "SmolLM2"}}))

    backend = OllamaBackend("mine", stub.url)

    assert backend.capabilities == Capabilities(raw=True, odds=True, schema=True)
    assert backend.render([Message("user", "Hi")]).endswith("<|im_start|>assistant\n")
    assert stub.bodies("/api/generate") == []


def test_server_is_asked_once_but_a_failure_is_not_remembered(stub):
    stub.on("/api/show", whole({"error": "model 'smollm2' not found"}, 404), whole(SHOWN))
    backend = OllamaBackend("smollm2", stub.url)

    with pytest.raises(BackendError):
        _ = backend.capabilities

    assert all(backend.capabilities.odds for _ in range(3))
    assert [seen.path for seen in stub.seen] == ["/api/show", "/api/show", "/api/version"]


def test_requests_of_one_call_share_its_timeout(stub, monkeypatch):
    def slow_version(_):
        clock.monotonic = lambda: time.monotonic() + 2 * PATIENCE_SECONDS
        return whole({"version": "0.24.0"})

    clock = SimpleNamespace(monotonic=time.monotonic)
    monkeypatch.setattr("tercel.backends._transport.time", clock)
    stub.on("/api/version", slow_version)
    backend = OllamaBackend("m", stub.url, timeout=PATIENCE_SECONDS)

    with pytest.raises(BackendError, match="E_BACKEND_TIMEOUT"):
        backend.complete("x", max_tokens=1)
    assert backend.complete("x", max_tokens=1).text == "a"


def test_old_server_declares_no_odds(stub):
    stub.on("/api/version", whole({"version": "0.12.10"}))
    backend = OllamaBackend("smollm2", stub.url)

    assert backend.capabilities == Capabilities(raw=True, schema=True)
    assert "upgrade" in backend.check().advice[0]


@pytest.mark.parametrize(
    ("reply", "odds"),
    [
        (captured("odds"), True),
        (captured("generate"), False),
        (whole({"error": "logprobs are not supported"}, 400), False),
    ],
)
def test_server_that_hides_its_version_is_tried(stub, reply, odds):
    del stub.replies["/api/version"], stub.replies["/api/show"]
    stub.on("/api/generate", reply)

    assert OllamaBackend("smollm2", stub.url).capabilities.odds is odds


def test_server_that_leaves_out_its_odds_is_not_asked_for_them_again(stub):
    backend = OllamaBackend("smollm2", stub.url)

    with pytest.raises(BackendError, match="E_BACKEND_PROTOCOL"):
        list(backend.stream(Request(prompt="x", max_tokens=1, odds=5)))

    assert backend.capabilities == Capabilities(raw=True, schema=True)


def test_model_that_runs_elsewhere_gives_a_warning_and_no_raw_prompts(stub, caplog):
    stub.on("/api/show", whole({"remote_host": "https://models.example"}))

    assert not OllamaBackend("qwen3:cloud", stub.url).capabilities.raw
    assert caplog.messages == ["prompts leave this machine: Ollama runs qwen3:cloud elsewhere."]


def test_one_turn_goes_through_ollamas_template_with_its_stop_words(stub):
    messages = (Message("system", "Be brief."), Message("user", "Hi"))
    request = Request(messages=messages, max_tokens=1, stop=("!",))

    list(OllamaBackend("m", stub.url).stream(request))

    (body,) = stub.bodies("/api/generate")
    assert (body["system"], body["prompt"], "raw" in body) == ("Be brief.", "Hi", False)
    assert body["options"]["stop"] == ["!", "<|end|>"]


def test_history_goes_to_the_chat_route(stub):
    stub.on("/api/chat", lines({"message": {"content": "c", "thinking": "hm"}, "done": True}))
    messages = (Message("user", "a"), Message("assistant", "b"), Message("user", "c"))

    chunks = list(OllamaBackend("m", stub.url).stream(Request(messages=messages, max_tokens=1)))

    assert "".join(chunk.text for chunk in chunks) == "c"
    (body,) = stub.bodies("/api/chat")
    assert (body["messages"], body["truncate"]) == ([m.to_dict() for m in messages], False)


def test_reading_stops_when_the_json_value_closes(stub):
    texts = itertools.chain([' [{"a": "}]\\', '""', "}]\n"], itertools.repeat("\n", 50))
    stub.on("/api/generate", lines(*({"response": t, "done": False} for t in texts), hang=True))
    backend = OllamaBackend("m", stub.url, timeout=PATIENCE_SECONDS)

    chunks = list(backend.stream(Request(prompt="x", max_tokens=99, schema={"type": "array"})))

    assert "".join(chunk.text for chunk in chunks) == ' [{"a": "}]\\""}]'
    assert (chunks[-1].finish, chunks[-1].usage.completion_tokens) == ("stop", 3)
    assert stub.posted[0].body["format"] == {"type": "array"}
    assert stub.left.wait(PATIENCE_SECONDS)


@pytest.mark.parametrize(
    ("texts", "finish"), [(["{}", "\n"], "stop"), (['{"a"'], "length"), (["4", "2"], "length")]
)
def test_value_is_cut_only_if_the_cap_falls_inside_it(stub, texts, finish):
    stub.on("/api/generate", ollama_says(*texts, done_reason="length"))

    chunks = list(OllamaBackend("m", stub.url).stream(Request(prompt="x", max_tokens=3, schema={})))

    assert "".join(chunk.text for chunk in chunks) == "".join(texts).strip()
    assert (chunks[-1].finish, chunks[-1].usage.prompt_tokens) == (finish, 7)


def test_odds_are_asked_for_within_the_limit_and_without_stop_words(stub):
    with_odds(stub, captured("odds"), stop=("!",))

    (body,) = stub.bodies("/api/generate")
    assert (body["logprobs"], body["top_logprobs"], body["options"]["stop"]) == (True, 20, [])


def test_captured_letter_has_the_odds_of_all_its_tokens(stub):
    reply = captured("odds")
    parts = json.loads(reply.chunks[0].split(b"\n")[0])["logprobs"]

    chunks = with_odds(stub, reply)

    assert [[c.text for c in chunk.odds] for chunk in chunks] == [["曇"], ["🦅"], [";"], ["a", "b"]]
    assert chunks[0].odds[0].logprob == sum(part["logprob"] for part in parts)


def test_captured_event_of_several_tokens_becomes_a_chunk_for_each(stub):
    chunks = with_odds(stub, captured("held-tokens"))

    assert [(c.text, c.odds[0].text) for c in chunks] == [(" ", " "), ("5", "5"), (",", ",")]


def test_letter_among_other_tokens_keeps_the_rivals_of_its_first(stub):
    entries = [entry("a"), entry(" \ufffd", " L"), entry("\ufffd", "x"), entry("b")]

    chunks = with_odds(stub, lines({"response": "a Łb", "done": True, "logprobs": entries}))

    assert [[c.text for c in chunk.odds] for chunk in chunks] == [["a"], [" Ł", " L"], ["b"]]


def test_token_that_ends_in_half_a_letter_has_no_odds(stub):
    (chunk,) = with_odds(stub, lines({"response": " ", "done": True, "logprobs": [entry(" �")]}))

    assert chunk.odds == ()


def test_control_tokens_have_no_text(stub):
    entries = [entry("<|im_start|>", "<|im_end|>", "<", "<br>")]
    event = {"response": "<|im_start|>", "done": True, "logprobs": entries}

    (chunk,) = with_odds(stub, lines(event))

    assert (chunk.text, [c.text for c in chunk.odds]) == ("", ["", "", "<", "<br>"])
