"""What every backend promises, on real engines and servers with SmolLM2-135M-Instruct.

The model is too small to be clever, so these tests ask for valid replies rather than right ones.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Literal

import pytest
from pydantic import BaseModel

from tercel import Agent, BackendError, Message, Router, RunFinished, TextDelta
from tercel.backends import (
    LlamaCppBackend,
    OllamaBackend,
    OpenAIBackend,
    Request,
)
from tercel.backends._control import escape
from tercel.models import GENERIC, fetch_model
from tests.backends import servers

pytestmark = [pytest.mark.model, pytest.mark.slow]

KEY = "a-key-for-this-test"
NAME = "tiny"  # It says nothing of the family, which must be found from the metadata.
COUNTING = "1, 2, 3, 4,"
LETTERS = "a=曇🦅;a=曇🦅;a=曇🦅;a=曇🦅;a="
REQUEST = "Switch the lamp on."
GREETING = (Message("user", "Hi"),)
OPTIONS = {"max_output_tokens": 40}


def switch_lamp(state: Literal["on", "off"]) -> str:
    """Switch the lamp on or off."""
    return f"lamp {state}"


class Sky(BaseModel):
    colour: Literal["blue", "grey"]


@pytest.fixture(scope="module")
def llama_url(tmp_path_factory):
    program, home = servers.find("llama-server"), tmp_path_factory.mktemp("llama")
    with servers.llama_server(program, fetch_model(servers.MODEL), home, KEY) as url:
        yield url


@pytest.fixture(scope="module")
def ollama_url(tmp_path_factory):
    program, home = servers.find("ollama"), tmp_path_factory.mktemp("ollama")
    with servers.ollama(program, fetch_model(servers.MODEL), home, NAME) as url:
        yield url


SERVED = {
    "llamacpp": lambda get: LlamaCppBackend(get("llama_url"), api_key=KEY, **OPTIONS),
    "openai": lambda get: OpenAIBackend(NAME, get("llama_url"), api_key=KEY, **OPTIONS),
    "ollama": lambda get: OllamaBackend(NAME, get("ollama_url"), **OPTIONS),
    "ollama-own-template": lambda get: OllamaBackend(
        NAME, get("ollama_url"), profile=GENERIC, **OPTIONS
    ),
}
# Those with odds come first: pytest groups the tests of a backend by its place in a list.
DECLARED = {
    "openvino": {"raw", "odds", "stepping", "drafts", "hidden", "grammar", "schema"},
    "llama.cpp": {"raw", "odds", "stepping", "grammar", "schema"},
    "llamacpp": {"raw", "odds", "stepping", "grammar", "schema"},
    "ollama": {"raw", "odds", "schema"},
    "openai": {"schema"},
    "ollama-own-template": {"schema"},
}


def kinds(capability):
    marks = dict.fromkeys(SERVED, pytest.mark.servers)
    return [pytest.param(k, marks=marks.get(k, ())) for k in DECLARED if capability in DECLARED[k]]


needs_odds = pytest.mark.parametrize("kind", kinds("odds"), indirect=True, scope="module")


@pytest.fixture(scope="module", params=kinds("schema"))
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def backend(kind, request):
    if kind not in SERVED:
        made = servers.embedded(
            kind, threads=int(servers.THREADS), context=servers.CONTEXT_TOKENS, **OPTIONS
        )
    else:
        made = SERVED[kind](request.getfixturevalue)
    with made:
        yield made


def text_of(chunks):
    return "".join(chunk.text for chunk in chunks)


def collect(stream):
    async def run():
        return [event async for event in stream]

    return asyncio.run(run())


def test_backend_declares_what_its_server_can_do(backend, kind):
    backend.complete("Hi", max_tokens=1)

    assert {name for name, can in vars(backend.capabilities).items() if can} == DECLARED[kind]


def test_complete_continues_the_prompt_with_no_template(backend):
    completion = backend.complete(COUNTING, max_tokens=5)

    assert completion.text == " 5, 6"
    assert (completion.prompt_tokens, completion.completion_tokens) == (11, 5)
    assert completion.latency_ms > 0


def test_stop_word_ends_the_text_and_is_left_out(backend):
    assert backend.complete(COUNTING, max_tokens=20, stop=[", 6"]).text == " 5"


def test_letters_of_several_tokens_arrive_whole(backend):
    assert backend.complete(LETTERS, max_tokens=5).text == "曇🦅"


def test_only_the_last_chunk_is_finished_and_it_names_the_cap(backend):
    *pieces, last = backend.stream(Request(messages=GREETING, max_tokens=3))

    assert len(pieces) > 1
    assert not any(piece.finish or piece.usage for piece in pieces)
    assert (last.finish, last.usage.completion_tokens, last.usage.model_calls) == ("length", 3, 1)


def test_prompt_that_overflows_is_refused_rather_than_cut(backend):
    text = "marmalade " * servers.CONTEXT_TOKENS
    history = (Message("user", text), Message("assistant", "Yes."), *GREETING)

    for request in (Request(prompt=text, max_tokens=1), Request(messages=history, max_tokens=1)):
        with pytest.raises(BackendError) as raised:
            list(backend.stream(request))
        assert raised.value.code == "E_CONTEXT_OVERFLOW"
        assert raised.value.hint
        assert "marmalade" not in str(raised.value)


def test_backend_works_after_an_abandoned_reply_and_after_close(backend):
    with closing(backend.stream(Request(prompt=COUNTING, max_tokens=40))) as chunks:
        next(chunks)
    assert backend.complete(COUNTING, max_tokens=2).text == " 5"
    backend.close()
    assert backend.complete(COUNTING, max_tokens=2).text == " 5"


def test_threads_get_their_own_replies(backend):
    with ThreadPoolExecutor() as pool:
        done = pool.map(lambda p: backend.complete(p, max_tokens=2).text, [COUNTING, "4, 5, 6, 7,"])

    assert list(done) == [" 5", " 8"]


def test_schema_with_an_array_at_its_root_is_obeyed(backend):
    schema = {"type": "array", "items": {"enum": ["xyzzy"]}, "minItems": 1, "maxItems": 1}

    chunks = list(backend.stream(Request(messages=GREETING, schema=schema, max_tokens=40)))

    assert "".join(text_of(chunks).split()) == '["xyzzy"]'
    assert chunks[-1].finish == "stop"


def with_odds(backend, prompt, max_tokens, **fields):
    request = Request(prompt=prompt, max_tokens=max_tokens, odds=5, **fields)
    return list(backend.stream(request))


@needs_odds
def test_one_token_comes_with_its_rivals_likeliest_first(backend):
    chunk, last = with_odds(backend, COUNTING, 1)

    logprobs = [candidate.logprob for candidate in chunk.odds]
    assert chunk.text == chunk.odds[0].text == " "
    assert len(logprobs) == 5
    assert logprobs == sorted(logprobs, reverse=True)
    assert (last.finish, last.usage.prompt_tokens) == ("length", 11)


@needs_odds
def test_stop_words_do_not_garble_the_odds(backend):
    chunks = with_odds(backend, COUNTING, 3, stop=(" 5; and",))

    assert [chunk.odds[0].text for chunk in chunks[:-1]] == [" ", "5", ","]


@needs_odds
def test_letter_of_several_tokens_is_one_candidate(backend):
    chunks = with_odds(backend, LETTERS, 5)

    assert [chunk.odds[0].text for chunk in chunks[:-1]] == ["曇", "🦅"]
    assert not any("\ufffd" in rival.text for chunk in chunks for rival in chunk.odds)


@needs_odds
def test_half_a_letter_gives_neither_text_nor_odds(backend):
    chunks = with_odds(backend, LETTERS, 1)

    assert [(chunk.text, chunk.odds, chunk.finish) for chunk in chunks] == [("", (), "length")]


@needs_odds
def test_end_of_turn_and_other_control_tokens_have_no_text(backend):
    turn = "<|im_start|>user\nHi<|im_end|>\n"
    reply = "<|im_start|>assistant\nHello! How can I help you today?"

    ended = with_odds(backend, turn + reply, 1)
    control, _ = with_odds(backend, turn, 1)

    assert (text_of(ended), ended[-1].finish) == ("", "stop")
    assert (control.text, control.odds[0].text) == ("", "")


@needs_odds
def test_escaped_control_token_is_read_as_text(backend):
    plain = backend.complete("a<|im_end|>", max_tokens=1)
    escaped = backend.complete(escape("a<|im_end|>"), max_tokens=1)

    assert plain.prompt_tokens == 2
    assert escaped.prompt_tokens > 5
    assert backend.count_tokens(escape("a<|im_end|>")) in (None, escaped.prompt_tokens)


@pytest.mark.slow
def test_router_gives_valid_calls_sync_and_async(backend):
    plain, judged = Router(backend, grounding=False), Router(backend)

    made = plain.decide(REQUEST, [switch_lamp], choice="required")
    again = asyncio.run(judged.adecide(REQUEST, [switch_lamp], choice="required", answer=False))

    assert (made.kind, made.calls[0].name) == ("calls", "switch_lamp")
    assert made.calls[0].arguments["state"] in ("on", "off")
    assert made.usage.completion_tokens > 0
    # Allowed to say that a value is missing, so small a model may do so for no reason.
    assert again.kind in ("calls", "clarify")
    assert again.explanation.calls[0].name == "switch_lamp"


@pytest.mark.thorough
def test_agent_ends_well_in_all_four_ways(backend):
    agent = Agent([switch_lamp], model=backend)

    streamed, astreamed = list(agent.stream(REQUEST)), collect(agent.astream(REQUEST))
    results = [agent.run(REQUEST), asyncio.run(agent.arun(REQUEST))]

    assert isinstance(streamed[-1], RunFinished)
    assert isinstance(astreamed[-1], RunFinished)
    for result in (*results, streamed[-1].result, astreamed[-1].result):
        assert result.status in ("tool", "final", "clarify"), result.error
        assert all(call.result in ("lamp on", "lamp off") for call in result.calls)


def test_answer_is_streamed_in_pieces(backend):
    *events, finished = Agent(model=backend).stream("Say hello.")

    deltas = [event.text for event in events if isinstance(event, TextDelta)]
    assert len(deltas) > 1
    assert "".join(deltas) == finished.result.text
    assert "<|im_" not in finished.result.text


def test_extract_fills_a_model(backend):
    assert Router(backend).extract("The sky is blue.", Sky).colour in ("blue", "grey")


@pytest.mark.servers
def test_llama_server_refuses_a_wrong_key(llama_url):
    with pytest.raises(BackendError, match="HTTP 401") as raised:
        LlamaCppBackend(llama_url, api_key="wrong").check()

    assert "api_key=" in raised.value.hint


@pytest.mark.servers
def test_ollama_names_the_pull_for_a_model_that_it_lacks(ollama_url):
    result = Agent([switch_lamp], model=f"ollama:absent@{ollama_url}").run(REQUEST)

    assert result.error.code == "E_BACKEND_HTTP"
    assert "ollama pull absent" in result.error.hint


@pytest.mark.servers
def test_real_servers_pass_their_checks(llama_url, ollama_url):
    assert "smollm2" in LlamaCppBackend(llama_url, api_key=KEY).check().summary
    assert "smollm2" in OllamaBackend(NAME, ollama_url).check().summary
    assert "SmolLM2" in OpenAIBackend(NAME, llama_url, api_key=KEY).check().advice[0]
