import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tercel.errors import CallError
from tercel.routing.parse import AnswerStream, RawCall, Reply, parse_reply
from tercel.routing.parse._values import Reader

NAMES = ["f", "wipe", "files.read", "crm:find", "get-rate", "3d", "天気"]
MARKERS = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<|im_end|>", "[TOOL_CALLS]"),
    *("<|tool_call>", "<tool_call|>", "<function="),
]
FRAGMENTS = [
    *MARKERS,
    *NAMES,
    *"[]{}()<>\"'`,:;=.\\ \n",
    *("Sure", "so", "Ok. ", ":\n", "x=", "1", "1e999", "true", "\\u", "\ud800", "```", "```json\n"),
    *("<tool", "<escape>", "call:", "functools", "[ARGS]", "<parameter=x>", "</parameter>"),
    *("</function>", '"name":', '"arguments":', '"calls":', '"f"', "[]", "f(x=1)", "[f(x=1)]"),
    *("wipe()", "[nope(", '{"name":"f","arguments":{}}', '{"a":1}', '{"name":"Ada"'),
]

seeded = settings(derandomize=True, database=None, deadline=None)

soups = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)
strings = st.text(max_size=8) | soups.filter(lambda text: "\ud800" not in text)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | strings,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(strings, inner, max_size=3),
    max_leaves=4,
)
keys = st.sampled_from(["x", "from", "a-b", "$top", "name", "arguments", "r", "null"])


def calls_of(keys, values):
    call = st.builds(RawCall, st.sampled_from(NAMES), st.dictionaries(keys, values, max_size=3))
    return st.lists(call, min_size=1, max_size=2).map(tuple)


def as_json(call, key="arguments"):
    return json.dumps({"name": call.name, key: call.arguments})


def as_python(call):
    def keyword(key):
        return key if re.fullmatch(r"[\w$.-]+", key) else json.dumps(key)

    pairs = (f"{keyword(k)}={json.dumps(v, ensure_ascii=False)}" for k, v in call.arguments.items())
    return f"{call.name}({', '.join(pairs)})"


def as_openai(call):
    function = {"name": call.name, "arguments": json.dumps(call.arguments)}
    return json.dumps({"type": "function", "function": function})


def as_gemma(call, quote):
    pairs = (f"{key}:{quote}{value}{quote}" for key, value in call.arguments.items())
    return f"call:{call.name}{{{','.join(pairs)}}}"


def as_xml(call):
    pairs = (f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in call.arguments.items())
    return f"<function={call.name}>\n{''.join(pairs)}</function>"


def listed(before, render, after=""):
    return lambda calls: f"{before}[{', '.join(map(render, calls))}]{after}"


def each(before, render, after=""):
    return lambda calls: "\n".join(before + render(call) + after for call in calls)


TYPED_FORMATS = [
    listed("", as_python),
    listed("", as_json),
    listed("Sure:\n```json\n", as_json, "\n```"),
    listed("<tool_call>", as_json, "</tool_call>"),
    listed("<|tool_call|>", as_json, "<|/tool_call|>"),
    listed("functools", as_json),
    listed("[TOOL_CALLS]", as_json),
    listed("<|tool_call_start|>", as_python, "<|tool_call_end|>"),
    listed('{"tool_calls": ', as_openai, "}"),
    each("", as_python),
    each("", as_json),
    each("<tool_call>\n", as_json, "\n</tool_call>"),
    each("<|python_tag|>", lambda call: as_json(call, "parameters")),
    each("[TOOL_CALLS]", lambda call: f"{call.name}[ARGS]{json.dumps(call.arguments)}"),
]
# These have no escapes, so a value cannot hold its own delimiter.
TEXT_FORMATS = [
    each("<tool_call>\n", as_xml, "\n</tool_call>"),
    each("<start_function_call>", lambda call: as_gemma(call, "<escape>"), "<end_function_call>"),
    each("<|tool_call>", lambda call: as_gemma(call, '<|"|>'), "<tool_call|>"),
]
undelimited = strings.filter(lambda text: "parameter" not in text and "<escape>" not in text)
cases = st.tuples(calls_of(keys | strings, values), st.just(TYPED_FORMATS)) | st.tuples(
    calls_of(keys, undelimited), st.just(TEXT_FORMATS)
)


def outcome(text, **options):
    try:
        return parse_reply(text, NAMES, **options)
    except CallError as error:
        return error


@settings(seeded, max_examples=300)
@given(soups | st.text(), st.booleans())
def test_any_text_gives_a_reply_or_a_short_call_error(text, thinking):
    result = outcome(text, thinking=thinking)
    if isinstance(result, Reply):
        assert result.text == ("" if result.calls else result.text.strip())
    else:
        assert result.code in {"E_TRUNCATED", "E_BAD_SYNTAX", "E_LIMIT"}
        assert len(result.message.encode()) < 400


@settings(seeded, max_examples=60)
@given(cases)
def test_calls_read_back_equal_in_every_format(case):
    calls, formats = case
    for render in formats:
        assert repr(outcome(render(calls))) == repr(Reply("", calls))


@settings(seeded, max_examples=60)
@given(cases, st.data())
def test_no_prefix_of_a_reply_gives_different_arguments(case, data):
    calls, formats = case
    text = data.draw(st.sampled_from(formats))(calls)
    for length in range(len(text)):
        result = outcome(text[:length])
        if isinstance(result, Reply):
            assert result.calls == calls[: len(result.calls)]


@pytest.mark.parametrize("render", TYPED_FORMATS + TEXT_FORMATS)
def test_a_call_cut_anywhere_after_its_name_is_truncated(render):
    text = render([RawCall("wipe", {"x": "a b", "y": "12"})])
    cuts = range(text.index("wipe") + len("wipe") + 1, text.index("12") + len("12") + 1)
    assert {getattr(outcome(text[:cut]), "code", cut) for cut in cuts} == {"E_TRUNCATED"}


@settings(seeded, max_examples=400)
@given(soups, st.booleans(), st.integers(1, 9))
def test_a_stream_shows_a_prefix_of_the_answer_however_it_is_chunked(text, thinking, size):
    text = f"Hm.</think>{text}" if thinking else text.replace("</think>", "<think></think>")
    stream = AnswerStream(NAMES, thinking=thinking)
    shown = "".join(stream.feed(text[at : at + size]) for at in range(0, len(text), size))
    result = outcome(text, thinking=thinking)
    if isinstance(result, Reply) and not result.calls:
        assert result.text.startswith(shown)
    if not any(quote in text for quote in "\"'`") and "<escape>" not in text:
        assert not any(marker in shown for marker in MARKERS)


@pytest.mark.parametrize(
    "unit",
    ["[", "{", '{"a":', '["', "[1]\n", "f(\n", "f()\n", "[f()]\nOk: ", "<tool_call>f()", "<think>"],
)
def test_the_work_grows_no_faster_than_the_text(unit, monkeypatch):
    steps = 0
    peek = Reader.peek

    def counted(reader, pattern):
        nonlocal steps
        found = peek(reader, pattern)
        steps += 1 + (len(found[0]) if found else 0)
        return found

    def work(repeats):
        before = steps
        outcome(unit * repeats)
        stream = AnswerStream(NAMES)
        for _ in range(repeats):
            stream.feed(unit)
        return steps - before

    monkeypatch.setattr(Reader, "peek", counted)
    assert work(1200) <= 6 * work(300)
