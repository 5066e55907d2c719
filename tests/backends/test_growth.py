"""Ten times the reply takes ten times the work, counted in lines run and characters parsed."""

import sys

import pytest

from tercel.backends import Request, _openai
from tercel.backends._openai import read_reply
from tercel.backends._replies import ndjson, parse, sse

REQUEST = Request(max_tokens=512)
END = {"choices": [{"delta": {}, "finish_reason": "stop"}]}


def piece(index, arguments):
    call = {"index": index, "function": {"name": "f", "arguments": arguments}}
    return {"choices": [{"delta": {"tool_calls": [call]}}]}


def one_long_call(size):
    texts = ['{"a": [', *['{"b": 1},'] * size, "1]}"]
    (last,) = read_reply([*(piece(0, text) for text in texts), END], REQUEST, print)
    assert len(last.calls[0].arguments["a"]) == size + 1


def many_calls(size):
    (last,) = read_reply([*(piece(index, "{}") for index in range(size)), END], REQUEST, print)
    assert len(last.calls) == size


def many_lines(size):
    assert len(list(ndjson([b"{", b"}\n"] * size))) == size


def many_events(size):
    assert len(list(sse([b"data: {", b"}\n\n"] * size))) == size


@pytest.mark.parametrize("job", [one_long_call, many_calls, many_lines, many_events])
def test_work_grows_no_faster_than_the_reply(job, monkeypatch):
    counts = []

    def count_line(*_):
        counts[-1] += 1
        return count_line

    def count_characters(text):
        counts[-1] += len(text)
        return parse(text)

    job(1)  # Imports are not part of the work.
    monkeypatch.setattr(_openai, "parse", count_characters)
    tracer = sys.gettrace()
    for size in (50, 500):
        counts.append(0)
        sys.settrace(count_line)
        try:
            job(size)
        finally:
            sys.settrace(tracer)

    assert counts[0] < counts[1] < 11 * counts[0]
