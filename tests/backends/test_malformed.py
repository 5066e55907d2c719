"""Replies that no server should send, and streams cut in awkward places."""

import pytest

from tercel import BackendError
from tercel.backends import Request
from tests.backends.stub import KINDS, Raw, Reply, events, lines, whole

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n"
ANYWHERE = {
    "empty": whole(b""),
    "blank": whole(b" \n"),
    "html": whole(b"<html>Hello</html>", content_type="text/html"),
    "null": whole(b"null"),
    "number": whole(b"42"),
    "string": whole(b'"done"'),
    "array": whole(b"[]"),
    "empty object": whole({}),
    "cut object": whole(b'{"response": "a'),
    "deep": whole(b"[" * 100_000),
    "huge number": whole(b'{"eval_count": ' + b"9" * 5000 + b"}"),
    "latin-1": whole(b'{"response": "\xe9", "done": true}'),
    "utf-16": whole('{"response": "", "done": true}'.encode("utf-16")),
    "binary": whole(bytes(range(256)), content_type="application/octet-stream"),
    "only pings": Reply([b": ping\n\n"], content_type="text/event-stream"),
    "only the end": events(b"[DONE]"),
    "text event": events(b"hello"),
    "bad gzip": whole(b"plain", headers={"Content-Encoding": "gzip"}),
    "not http": Raw([b"SSH-2.0-Stub\r\n\r\n"]),
    "short body": Raw([HEAD + b"Content-Length: 99\r\n\r\n{}"]),
    "bad chunk": Raw([HEAD + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n"]),
    "bad length": Raw([HEAD + b"Content-Length: many\r\n\r\n"]),
    "no content": Raw([b"HTTP/1.1 204 No Content\r\n\r\n"]),
}
OLLAMA = [
    {"response": "a"},
    {"response": "a", "done": False},
    {"done": True},
    {"response": None, "done": True},
    {"response": 5, "done": True},
    {"response": ["a"], "done": True},
    {"response": "a", "done": "true"},
    {"response": "a", "done": 1},
    {"message": "a", "done": True},
    {"message": {"content": 5}, "done": True},
    *({"response": "", "done": True, "eval_count": n} for n in ("3", -1, 1.5, True, [])),
    {"response": "", "done": True, "prompt_eval_count": float("nan")},
    {"response": "", "done": True, "done_reason": 5},
    *(
        {"response": "a", "done": True, "logprobs": odds}
        for odds in (
            "high",
            [5],
            [{"token": 5}],
            [{"token": "a"}],
            [{"token": "a", "logprob": "low"}],
            [{"token": "a", "logprob": float("nan")}],
            [{"token": "a", "logprob": 10**400}],
            [{"token": "a", "logprob": -1, "top_logprobs": [None]}],
        )
    ),
]
LLAMA = [
    {"content": "a", "stop": False},
    {"stop": True},
    {"content": 5, "stop": True},
    {"content": "a", "stop": "yes"},
    {"content": "a", "stop": True, "stop_type": 1},
    {"content": "a", "stop": True, "timings": []},
    {"content": "a", "stop": True, "timings": {"prompt_n": "7"}},
    {"content": "a", "stop": True, "tokens_evaluated": -7},
    *(
        {"content": "a", "stop": True, "completion_probabilities": odds}
        for odds in (
            {},
            [[]],
            [{}],
            [{"token": "a"}],
            [{"bytes": [999], "logprob": -1}],
            [{"bytes": ["a"], "logprob": -1}],
            [{"bytes": 10**12, "logprob": -1}],
            [{"token": "a", "logprob": -1, "top_logprobs": 3}],
        )
    ),
]
OPENAI = [
    {"choices": []},
    {"choices": {}},
    {"choices": ["a"]},
    {"choices": [{"delta": {"content": "a"}}]},
    {"choices": [{"delta": {}, "finish_reason": 5}]},
    {"choices": [{"delta": {}, "finish_reason": "abort"}]},
    {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": "lots"},
    {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": {"prompt_tokens": "7"}},
    *(
        {"choices": [{**choice, "finish_reason": "stop"}]}
        for choice in (
            {"text": 5},
            {"message": None},
            {"delta": "a"},
            {"delta": {"content": {"text": "a"}}},
            {"delta": {"tool_calls": {}}},
            {"delta": {"tool_calls": ["f"]}},
            {"delta": {"tool_calls": [{"function": "f"}]}},
            {"delta": {"tool_calls": [{"function": {"name": 5}}]}},
            {"delta": {"tool_calls": [{"index": "0", "function": {"name": "f"}}]}},
        )
    ),
]
CASES = [
    *(pytest.param(k, r, id=f"{k}-{name}") for k in KINDS for name, r in ANYWHERE.items()),
    *(("ollama", lines(event)) for event in OLLAMA),
    *(("llamacpp", events(event)) for event in LLAMA),
    *(("openai", events(event, b"[DONE]")) for event in OPENAI),
]


@pytest.mark.parametrize(("name", "reply"), CASES)
def test_malformed_reply_is_a_protocol_error(stub, name, reply):
    kind = KINDS[name]
    stub.on(kind.route, reply)
    odds = 5 if b"probs" in b"".join(reply.chunks) or b"probab" in b"".join(reply.chunks) else 0

    with kind.make(stub.url) as backend, pytest.raises(BackendError) as raised:
        list(backend.stream(Request(prompt="x", max_tokens=8, odds=odds)))

    assert raised.value.code == "E_BACKEND_PROTOCOL"


RECUTS = {
    "whole": lambda data: [data],
    "byte by byte": lambda data: [bytes([byte]) for byte in data],
    "no last newline": lambda data: [data.rstrip()],
    "crlf, cut between": lambda data: (
        data.replace(b"data: ", b"data:").replace(b"\n", b"\r|\n").split(b"|")
    ),
}


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("recut", RECUTS.values(), ids=RECUTS)
def test_text_survives_however_the_stream_is_cut(stub, name, recut):
    kind, texts = KINDS[name], ["€5", "a\u2028b\u2029c\x85d", "\r\n"]
    reply = kind.says(*texts)
    reply.chunks = recut(b"".join(reply.chunks))
    stub.on(kind.route, reply)

    *chunks, last = kind.make(stub.url).stream(Request(prompt="x", max_tokens=8))

    assert [chunk.text for chunk in chunks] == texts
    assert last.usage.prompt_tokens == 7


def test_events_may_have_comments_several_lines_and_bare_carriage_returns(stub):
    data = (
        b'\xef\xbb\xbfdata: {"content":\rdata: "a"}\r\r: ping\r\rdata: {"content":"","stop":true}'
    )
    stub.on("/completion", Reply([data], content_type="text/event-stream"))

    assert KINDS["llamacpp"].make(stub.url).complete("x", max_tokens=8).text == "a"


@pytest.mark.parametrize("name", KINDS)
def test_stream_that_is_labelled_as_plain_json_is_still_read(stub, name):
    kind = KINDS[name]
    stub.on(kind.route, Reply(kind.says("a", "b").chunks))

    assert kind.make(stub.url).complete("x", max_tokens=8).text == "ab"
