"""What must hold for the call parser, whatever the model wrote. An input is a reply in UTF-8."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from fuzz.cutting import Cut, at_random
from tercel.errors import CallError
from tercel.routing.parse import AnswerStream, RawCall, Reply, parse_reply
from tercel.routing.parse._calls import MARKERS, THINK_TAGS
from tercel.routing.parse._reply import Scanner

NAMES = ("f", "add", "files.read", "crm:find", "天気")
MAX_BYTES = 200
CODES = ("E_TRUNCATED", "E_BAD_SYNTAX", "E_LIMIT")
MAX_MESSAGE_CHARS = 400

_CALL = '{"name": "add", "arguments": {"a": 1, "b": [2.5, null, "\\u00e9"]}}'
SEEDS = [
    text.encode()
    for text in (
        "It is 42.",
        "Use `<tool_call>` or [a link](here), e.g. add(a, b).\n```python\nadd(a=1)\n```",
        "[]",
        "[add(a=1, b=-2e3), files.read(r'C:\\a\\', lines=(1, 2))]",
        'f(x="""a\nb""", y={\'k\': True})\n天気(city="東京")',
        _CALL,
        f"Sure:\n```json\n[{_CALL}]\n```\nDone.",
        "```tool_code\nf(x=1)\n```",
        f"<tool_call>\n{_CALL}\n</tool_call><|im_end|>",
        f"functools[{_CALL}]",
        '<|python_tag|>{"name": "f", "parameters": {}}; {"name": "add"}<|eom_id|>',
        '{"tool_calls": [{"type": "function", "function": {"name": "f", "arguments": "{}"}}]}',
        '[TOOL_CALLS]crm:find[CALL_ID]a1[ARGS]{"x": "a"}',
        "<|tool_call_start|>[f(x=None)]<|tool_call_end|>",
        "<start_function_call>call:f{x:<escape>a<escape>}<end_function_call>",
        '<|tool_call>call:f{x:<|"|>a<|"|>,y:[1]}<tool_call|>',
        "<tool_call><function=f>\n<parameter=x>\na\n</parameter>\n</function></tool_call>",
        '<function=f>{"x": 1}</function>',
        "<think>Perhaps f(x=1).</think>\nNo need.",
        "Hm, [f()]</think>Ok. [add(a=1)]",
    )
]
WORDS = [
    *MARKERS,
    *NAMES,
    *("[ARGS]", "[CALL_ID]", "<parameter=x>", "</parameter>", "</function>", "<escape>", '<|"|>'),
    *("call:", "functools", "```", "```json\n", "```python\n", '"""', "\\u", "\\ud83d", "C:\\"),
    *('"name":', '"arguments":', '"parameters":', '"function":', '"tool_calls":', '"description":'),
    *("f(x=1)", "[f()]", '{"name":"f"}', "x=", "true", "None", "1e999", "1_000", "Ok. ", ":\n"),
    *("for example:", "- ", "。", "\r\n", "\u2028", "\x85"),
]


def check(data: bytes, cut: Cut = at_random) -> None:
    text = _decode(data)
    # With no end to its reasoning, a reply that began in it is only ever cut off.
    for thinking in {False, any(end in text for end in THINK_TAGS.values())}:
        reply = _parse(text, thinking)
        if isinstance(reply, CallError):
            _check_error(reply)
        else:
            _check_reply(reply, choice=len(text))
        _check_stream(text, cut(text), thinking, reply)


def read(data: bytes, cut: Cut) -> None:
    """Do the parser's work on `data`, for `growth` to time."""
    text = _decode(data)
    _parse(text)
    stream = AnswerStream(NAMES)
    for piece in cut(text):
        stream.feed(piece)


def _decode(data: bytes) -> str:
    return data.decode(errors="surrogateescape")  # A backend of a user's own may give any text.


def _parse(text: str, thinking: bool = False) -> Reply | CallError:
    try:
        return parse_reply(text, NAMES, thinking=thinking)
    except CallError as error:
        return error


def _check_error(error: CallError) -> None:
    """A repair turn puts the message into a prompt."""
    assert error.code in CODES, error
    assert error.message.isprintable() and len(error.message) < MAX_MESSAGE_CHARS, error


def _check_reply(reply: Reply, choice: int) -> None:
    assert reply.text == ("" if reply.calls else reply.text.strip()), reply
    values = [[call.name, call.arguments, call.positional] for call in reply.calls]
    json.dumps(values, ensure_ascii=False, allow_nan=False).encode()  # Or no tool could take them.
    calls = tuple(c for c in reply.calls if isinstance(c.arguments, dict) and not c.positional)
    if calls:
        texts = list(_rewritten(calls))
        text = texts[choice % len(texts)]  # To parse them all would halve the fuzzer's speed.
        # Compared as text, since `==` takes 1, 1.0 and True for one value.
        assert repr(again := _parse(text)) == repr(Reply("", calls)), (text, again)


def _rewritten(calls: Sequence[RawCall]) -> Iterator[str]:
    """The same calls, in each format that can hold any value."""
    objects = [{"name": call.name, "arguments": call.arguments} for call in calls]
    yield json.dumps(objects, ensure_ascii=False)
    yield "".join(f"<tool_call>{json.dumps(one)}</tool_call>" for one in objects)
    nested = [{"function": {**one, "arguments": json.dumps(one["arguments"])}} for one in objects]
    yield json.dumps({"tool_calls": nested})
    if all(call.name in NAMES for call in calls):
        yield "".join(f"[TOOL_CALLS]{c.name}[ARGS]{json.dumps(c.arguments)}" for c in calls)
        yield "".join(f"<function={c.name}>{json.dumps(c.arguments)}</function>" for c in calls)
        yield f"[{', '.join(map(_as_python, calls))}]"


def _as_python(call: RawCall) -> str:
    pairs = (
        f"{key if re.fullmatch('[a-z]+', key) else json.dumps(key)}={json.dumps(value)}"
        for key, value in call.arguments.items()
    )
    return f"{call.name}({', '.join(pairs)})"


def _check_stream(text: str, pieces: list[str], thinking: bool, reply: Reply | CallError) -> None:
    """A stream shows only what the whole reply has as prose, and in the end all of an answer."""
    stream = AnswerStream(NAMES, thinking=thinking)
    shown = "".join(map(stream.feed, pieces))
    scanner = Scanner(NAMES, thinking=thinking)
    with suppress(CallError):
        scanner.scan(text)
    if scanner.retracted:  # No stream can foresee a `</think>` that nothing opened.
        if isinstance(reply, Reply):
            assert (shown + stream.finish(reply.text)).endswith(reply.text), (pieces, shown)
        return
    assert "".join(scanner.prose).lstrip().startswith(shown), (pieces, shown, scanner.prose)
    if isinstance(reply, Reply) and not reply.calls:
        assert shown + stream.finish(reply.text) == reply.text, (pieces, shown, reply)
