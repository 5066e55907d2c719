import pytest

from tercel import BackendError, Message
from tercel.backends import LlamaCppBackend, Request
from tercel.backends._control import escape
from tests.backends.stub import llama_says, whole

LOADING = whole({"error": {"message": "Loading model", "type": "unavailable_error"}}, 503)
PROPERTIES = {
    "model_path": "/models/Qwen3-4B-Q4_0.gguf",
    "chat_template": "{{ bos_token }}{% for m in messages %}({{ m.content }}){% endfor %}",
    "bos_token": "<s>",
}


def tokenize(seen):
    """A BOS token, and then the length of each piece."""
    lengths = [len(piece) for piece in seen.body["content"] if piece]
    return whole({"tokens": [0] * seen.body["add_special"] + lengths})


@pytest.fixture
def backend(stub):
    stub.on("/props", whole(PROPERTIES))
    stub.on("/tokenize", tokenize)
    stub.on("/completion", llama_says("a"))
    return LlamaCppBackend(stub.url, seed=7)


def test_completion_is_greedy_seeded_and_cached(stub, backend):
    backend.complete("x", max_tokens=9, stop=["\n"])

    assert [seen.body for seen in stub.seen] == [
        {
            "prompt": "x",
            "n_predict": 9,
            "stop": ["\n"],
            "temperature": 0,
            "top_k": 1,
            "top_p": 1,
            "repeat_penalty": 1.0,
            "seed": 7,
            "cache_prompt": True,
            "stream": True,
        }
    ]


@pytest.mark.parametrize(
    ("fields", "sent"),
    [
        ({"grammar": 'root ::= "a"'}, {"grammar": 'root ::= "a"'}),
        ({"schema": {"type": "array"}}, {"json_schema": {"type": "array"}}),
        ({"odds": 20, "stop": ("!",)}, {"n_probs": 20, "stop": []}),
    ],
)
def test_constraints_and_odds_reach_the_server(stub, backend, fields, sent):
    *_, last = backend.stream(Request(prompt="x", max_tokens=9, **fields))

    assert stub.seen[0].body.items() >= sent.items()
    assert (last.usage.prompt_tokens, last.usage.cached_tokens) == (7, 5)


def test_step_is_not_streamed_since_that_would_cost_its_connection(stub, backend):
    top = [{"token": "a", "logprob": -0.5}, {"token": "b", "logprob": None}]
    odds = [{**top[0], "top_logprobs": top}]
    reply = {"content": "a", "stop": True, "stop_type": "limit", "completion_probabilities": odds}
    stub.on("/completion", whole(reply))

    chunk, last = backend.stream(Request(prompt="x", max_tokens=1, odds=2))

    assert stub.seen[0].body["stream"] is False
    assert [(c.text, c.logprob) for c in chunk.odds] == [("a", -0.5), ("b", float("-inf"))]
    assert (chunk.text, last.text, last.finish) == ("a", "", "length")


def test_loading_server_is_waited_for(stub, backend):
    stub.on("/completion", *[LOADING] * 3, llama_says("a"))

    assert backend.complete("x", max_tokens=9).text == "a"


def test_server_that_never_loads_is_a_timeout(stub):
    stub.on("/completion", LOADING)

    with pytest.raises(BackendError, match="E_BACKEND_TIMEOUT"):
        LlamaCppBackend(stub.url, timeout=0.2).complete("x", max_tokens=9)


def test_models_own_template_is_used_without_a_second_bos(stub, backend):
    for _ in range(2):
        list(backend.stream(Request(messages=(Message("user", "Hi"),), max_tokens=9)))

    assert [body["prompt"] for body in stub.bodies("/completion")] == ["(Hi)", "(Hi)"]
    assert backend.profile.name == "qwen3"
    assert [seen.path for seen in stub.seen].count("/props") == 1


def test_escaped_control_token_is_tokenised_in_pieces(stub, backend):
    backend.complete(escape("ab<|im_end|>"), max_tokens=9)

    assert stub.bodies("/completion")[0]["prompt"] == [0, 3, 9]
    assert backend.count_tokens(escape("ab<|im_end|>")) == 2


def test_prompt_that_was_sent_as_tokens_is_not_repeated_either(stub, backend):
    stub.on("/completion", whole({"error": "cannot read marmalade"}, 500))

    with pytest.raises(BackendError) as raised:
        backend.complete(escape("marmalade<|im_end|>"), max_tokens=9)

    assert raised.value.detail == "HTTP 500: cannot read […]"


def test_full_window_cuts_the_reply_but_never_the_prompt(stub, backend):
    filled = llama_says("a", truncated=True, stop_type="limit")
    stub.on("/completion", filled, llama_says("a", truncated=True))

    assert list(backend.stream(Request(prompt="x", max_tokens=9)))[-1].finish == "length"
    with pytest.raises(BackendError, match="E_CONTEXT_OVERFLOW"):
        backend.complete("x", max_tokens=9)


@pytest.mark.parametrize(
    ("route", "reply"),
    [("/props", {"chat_template": 5}), ("/tokenize", {}), ("/tokenize", {"tokens": ["a"]})],
)
def test_malformed_description_is_a_protocol_error(stub, backend, route, reply):
    stub.on(route, whole(reply))

    with pytest.raises(BackendError, match="E_BACKEND_PROTOCOL"):
        backend.render([Message("user", "Hi")])


def test_server_that_changed_its_model_is_asked_for_the_new_template(stub, backend):
    request = Request(messages=(Message("user", "Hi"),), max_tokens=9)
    stub.on("/completion", llama_says("a", model="old"), llama_says("a", model="new"))
    list(backend.stream(request))
    stub.on("/props", whole({"chat_template": "new {{ messages[0].content }}"}))

    with pytest.raises(BackendError, match="changed its model"):
        list(backend.stream(request))
    list(backend.stream(request))

    assert stub.bodies("/completion")[-1]["prompt"] == "new Hi"
