"""What must hold for the readers of a stream, whatever the server sent.

An input's first byte chooses one of `READERS`, and the rest is the body of the reply.
"""

import json
import math
import re
from functools import partial

from fuzz.cutting import Cut, at_random, whole
from fuzz.readers import REQUESTS, Outcome, read_as_async_client, read_as_backend, read_as_client
from tercel.backends._replies import ndjson, sse
from tercel.client import StreamError
from tercel.wire import event_source

EVENTS, LINES, JSON = "text/event-stream", "application/x-ndjson", "application/json"
MAX_BYTES = 1000
BACKEND_CODES = ("E_BACKEND_PROTOCOL", "E_BACKEND_HTTP", "E_CONTEXT_OVERFLOW")
_STREAMED_AS = {"llamacpp": EVENTS, "ollama": LINES, "openai": EVENTS}
_VARYING = re.compile(r"call_[0-9a-f]{24}|latency_ms=[\d.e-]+")

READERS = [
    ("framing",),
    *(("client", status, kind) for status, kind in [(200, EVENTS), (200, JSON), (429, JSON)]),
    *((name, request, kind) for name, kind in _STREAMED_AS.items() for request in REQUESTS),
    *((name, "text", JSON) for name in _STREAMED_AS),
]


def input_for(reader: tuple[object, ...], body: str | bytes) -> bytes:
    return bytes([READERS.index(reader)]) + (body.encode() if isinstance(body, str) else body)


def _frame(data: object, name: str = "") -> str:
    return f"event: {name}\n" * bool(name) + f"data: {json.dumps(data, ensure_ascii=False)}\n\n"


def _delta(finish: str | None = None, **delta: object) -> str:
    return _frame({"choices": [{"delta": delta, "finish_reason": finish}]})


_CALL = {"id": "c", "name": "add", "arguments": {"a": 1}}
_REPLY = {"session_id": "s", "response": "42", "status": "tool", "calls": [_CALL | {"result": 42}]}
_ODDS = {"token": "é", "logprob": -0.5, "bytes": [195, 169]}
_ODDS = _ODDS | {"top_logprobs": [_ODDS, {"token": "a", "logprob": None}]}
_FUNCTION = {"index": 0, "id": "c", "function": {"name": "add", "arguments": '{"a":'}}
_BODIES = {
    "framing": ["\ufeff: hi\r\nevent: a\r\nid: 1\nretry: 5\rdata:é\ndata\n\n", '{"a":1}\r\n\n{}'],
    "client": [
        "data: It is\ndata: \n\nevent: delta\ndata: é\n\nevent: complete\n\n",
        _frame(_CALL, "call_started") + _frame(_CALL, "call_finished") + _frame(_REPLY, "done"),
        _frame(_FUNCTION["function"], "tool_call")
        + _frame({"arguments": "1}"}, "tool_call_delta")
        + _frame({}, "done"),
        "data: a\n\nevent: error\ndata: error[E_LOOP]: again\ndata: hint: ask\n\n",
        json.dumps(_REPLY | {"tool_calls": [_CALL], "confidence": 0.5}),
        '{"error": "busy", "code": "overloaded", "details": {"a": 1}}',
    ],
    "llamacpp": [
        _frame({"content": "é", "stop": False, "completion_probabilities": [_ODDS]})
        + _frame({"content": "", "stop": True, "stop_type": "limit", "timings": {"cache_n": 1}}),
        '{"content": "{\\"a\\": 1}", "stop": true, "truncated": false, "tokens_evaluated": 7}',
        _frame({"error": {"message": "the request exceeds the context size", "code": 400}}),
    ],
    "ollama": [
        json.dumps({"response": "é", "done": False, "logprobs": [_ODDS | {"token": "\ufffd"}]})
        + '\n{"response": "", "done": true, "done_reason": "length", "eval_count": 1}\n',
        '{"message": {"content": "[\\"a\\"] "}, "done": true, "prompt_eval_count": 7}',
        '{"error": "{\\"error\\": \\"model m not found\\"}"}',
    ],
    "openai": [
        _delta(content='{"é": 1}')
        + _delta("stop")
        + _frame({"usage": {"prompt_tokens": 7, "prompt_tokens_details": {"cached_tokens": 1}}})
        + "data: [DONE]\n\n",
        _delta(tool_calls=[_FUNCTION])
        + _delta("tool_calls", tool_calls=[{"function": {"arguments": '"b"}'}}]),
        json.dumps({"choices": [{"message": {"tool_calls": [_FUNCTION]}, "finish_reason": "a"}]}),
        _frame({"error": [{"msg": "unknown field", "loc": ["body", "top_k"]}]}),
    ],
}
SEEDS = [input_for(reader, body) for reader in READERS for body in _BODIES[reader[0]]]
WORDS = [
    *("data: ", "data:", "event: ", "id: ", "retry: ", "\n\n", "\r\n", "\r", "\ufeff", "\u2028"),
    *(
        "[DONE]",
        "done",
        "error",
        "tool_call_delta",
        "error[E_X]: ",
        "\nhint: ",
        "\\ud800",
        "\ufffd",
    ),
    *sorted({key for seed in SEEDS for key in re.findall(r'"\w+": ', seed.decode())}),
    *('"refusal": ', '"text": ', '"guards": ', '"object": "error"', '"length"', '"final"'),
]


def check(data: bytes, cut: Cut = at_random) -> None:
    (name, *options), body = _split(data)
    if name == "framing":
        _check_framing(body, cut(body))
    elif name == "client":
        outcome = read_as_client(*options, whole(body))
        _check_client(outcome, *options)
        _check_same(outcome, read_as_client(*options, cut(body)))
        _check_same(outcome, read_as_async_client(*options, cut(body)))
    else:
        outcome = read_as_backend(name, *options, whole(body))
        _check_backend(outcome)
        _check_same(outcome, read_as_backend(name, *options, cut(body)))


def read(data: bytes, cut: Cut) -> None:
    """Do a reader's work on `data`, for `growth` to time."""
    (name, *options), body = _split(data)
    if name == "framing":
        list(ndjson(cut(body)))
        list(sse(cut(body)))
    else:
        (read_as_client if name == "client" else partial(read_as_backend, name))(
            *options, cut(body)
        )


def _split(data: bytes) -> tuple[tuple[object, ...], bytes]:
    return READERS[int.from_bytes(data[:1]) % len(READERS)], data[1:]


def _check_framing(body: bytes, pieces: list[bytes]) -> None:
    lines = [line.strip() for line in body.split(b"\n") if line.strip()]
    assert list(ndjson(pieces)) == lines, pieces
    events = _events_in(body)
    assert [(one.event, one.data) for one in event_source(pieces) if one.data] == events, pieces
    assert list(sse(pieces)) == [data.strip() for _, data in events if data.strip()], pieces


def _events_in(body: bytes) -> list[tuple[str, str]]:
    """The name and data of each event that has data, read from the whole in the plainest way."""
    events = []
    for block in re.sub("\r\n?", "\n", body.decode("utf-8-sig", "replace")).split("\n\n"):
        fields = re.findall(r"^(event|data)(?:: ?(.*))?$", block, re.MULTILINE)
        if data := "\n".join(value for name, value in fields if name == "data"):
            events.append((dict(fields).get("event") or "message", data))
    return events


def _check_same(one: Outcome, other: Outcome) -> None:
    first, second = (
        _VARYING.sub("", repr((outcome, outcome.error and vars(outcome.error))))
        for outcome in (one, other)
    )
    assert first == second, (first, second)


def _check_client(outcome: Outcome, status: int, content_type: str) -> None:
    """There is a reply or an error, never both, and what is meant for a person can be printed."""
    error, reply = outcome.error, outcome.response
    text = "".join(event.text for event in outcome.items)
    ends = [index for index, event in enumerate(outcome.items) if event.event == "done"]
    assert (error is None) != (reply is None), outcome
    assert ends == ([] if error else [len(outcome.items) - 1]), outcome
    assert status == 200 or getattr(error, "status_code", None) == status, outcome
    assert not isinstance(error, StreamError) or error.text == text, outcome
    calls = [[call.name, call.arguments] for call in reply.tool_calls] if reply else []
    json.dumps([text, str(error or reply.response), calls], ensure_ascii=False).encode()


def _check_backend(outcome: Outcome) -> None:
    """One last chunk or an error ends the reply, and the router can use all that came before."""
    error, chunks = outcome.error, outcome.items
    ends = [index for index, chunk in enumerate(chunks) if chunk.finish or chunk.usage]
    assert ends == ([] if error else [len(chunks) - 1]), outcome
    assert error is None or error.code in BACKEND_CODES, error
    str(error).encode()
    for chunk in chunks:
        assert not chunk.odds or not any(math.isnan(one.logprob) for one in chunk.odds), chunk
        assert len({call.id for call in chunk.calls}) == len(chunk.calls), chunk
        calls = [[call.id, call.name, call.arguments] for call in chunk.calls]
        json.dumps(
            [chunk.text, [one.text for one in chunk.odds], calls], ensure_ascii=False
        ).encode()
