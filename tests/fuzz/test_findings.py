"""What the fuzzers found, each with its right value."""

import json

import pytest

from fuzz import calls, streams
from fuzz.cutting import one_by_one
from fuzz.readers import read_as_backend, read_as_client
from fuzz.streams import EVENTS, JSON
from tercel.errors import CallError
from tercel.routing.parse import AnswerStream, parse_reply


def read(reader, body):
    streams.check(streams.input_for(reader, body), one_by_one)
    if reader[0] == "client":
        return read_as_client(*reader[1:], [body.encode()])
    return read_as_backend(*reader, [body.encode()])


def native_call(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    choice = {"delta": {"tool_calls": [call]}, "finish_reason": "tool_calls"}
    return read(("openai", "text", EVENTS), f"data: {json.dumps({'choices': [choice]})}\n\n")


@pytest.mark.parametrize(
    "arguments", [{"a\udc00": "\ud800😀"}, '{"a\udc00": "\ud800😀"}', r'{"a\udc00": "\uD800😀"}']
)
def test_half_a_surrogate_pair_in_a_servers_call_is_replaced(arguments):
    assert native_call(arguments).items[-1].calls[0].arguments == {"a\ufffd": "\ufffd😀"}


def test_so_is_one_in_a_call_that_goes_back_for_repair():
    text = native_call("\ud800").items[-1].text

    assert text == '<tool_call>{"name": "f", "arguments": "\ufffd"}</tool_call>'


def test_an_escaped_backslash_begins_no_surrogate():
    assert native_call({"path": r"C:\ud800"}).items[-1].calls[0].arguments == {"path": r"C:\ud800"}


def test_a_daemons_error_can_be_printed():
    body = r'{"error": "\ud800", "code": "a\udfff", "details": {"\udc00": 1}}'

    error = read(("client", 429, JSON), body).error

    assert str(error) == 'error[a\ufffd]: \ufffd (HTTP 429)\ndetails: {"\ufffd": 1}'


@pytest.mark.parametrize(("kind", "body"), [(JSON, "%s"), (EVENTS, "event: done\ndata: %s\n\n")])
def test_a_daemons_reply_can_be_printed(kind, body):
    call = {"name": "f", "arguments": r'{"a": "\ud800"}'}

    outcome = read(
        ("client", 200, kind), body % json.dumps({"response": "\ud83d", "tool_calls": [call]})
    )

    assert outcome.items[0].text == outcome.response.response == "\ufffd"
    assert outcome.response.tool_calls[0].arguments == {"a": "\ufffd"}


@pytest.mark.parametrize(
    "reply",
    [
        "<start_function_call>call:{}\0```es_function_call>",
        "<|tool_call>call:{x:1}<tool_call|>",
        "<function= ></function>",
        '<function="">{"x": 1}</function>',
        '<tool_call>{"name": "", "arguments": {}}</tool_call>',
    ],
)
def test_a_call_with_no_name_is_refused_in_every_format(reply):
    calls.check(reply.encode(), one_by_one)

    with pytest.raises(CallError, match="names no tool"):
        parse_reply(reply, calls.NAMES)


@pytest.mark.parametrize(
    "reply",
    ["[add(a=1)],[add(a=2)]", "[add(a=1)],[]>x", '{"name": "add", "arguments": {}}, [add(a=2)]'],
)
def test_calls_are_not_shown_when_the_next_one_opens_as_a_marker_may(reply):
    calls.check(reply.encode(), one_by_one)

    stream = AnswerStream(calls.NAMES)
    assert parse_reply(reply, calls.NAMES).calls[0].name == "add"
    assert "".join(map(stream.feed, reply)) == ""
