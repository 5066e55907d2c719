import pytest

from tercel.errors import CallError
from tercel.routing.parse import AnswerStream, RawCall, Reply, parse_reply

NAMES = {"wipe", "add", "ring_bell"}
WIPE = '{"name":"wipe","arguments":{}}'
RING = '{"name":"ring_bell","arguments":{}}'

PROSE = [
    "It is sunny in Łódź.",
    "add",
    "1 < 2 and a <",
    "You could call wipe() to erase it.",
    "You could call [wipe()] to erase it.",
    "wipe() erases the disk.",
    "wipe()\nThis erases the disk.",
    "[wipe()] is how you would write it.",
    "add(a, b) returns the sum (an int)",
    "To erase it, use: wipe()",
    "`wipe()`",
    "My tools are:\nwipe()\nring_bell()",
    "For example:\nadd(a=1, b=2)",
    f"If I sent:\n{WIPE}\nthen the disk would be erased.",
    "[the docs](https://example.com) explain it.",
    "[wipe()](https://example.com)",
    "[wipe() in depth](https://example.com)",
    "[1] Knuth, 1968",
    "[ ] milk\n[x] eggs",
    "[Figure (1)]",
    "[sin(1), cos(2)]",
    "[f(x) for x in xs]",
    "The list is empty:\n[]",
    "1. wipe()\n2. [ring_bell()]",
    "- Erase: [wipe()]",
    '{"name": "Ada"}',
    '{"name": "Ada", "age": 3',
    '[{"name": "Ada"}, {"name": "Al"}]',
    '{"name": "job", "args": ["-v"]}',
    '{"calls": [1, 2]}',
    '{"name": "wipe", "description": "Erase.", "parameters": {"type": "object"}}',
    f'{{"example": {WIPE}}}',
    '{"note": "<tool_call>wipe()</tool_call>"}',
    "{curly} braces",
    'print("hi")',
    "import disk\nwipe()",
    "def main():\n    wipe()",
    "Like that:\n```python\nadd(a=1, b=2)\n```",
    '```python\nwipe()\nprint("done")\n```',
    "```python\nadd(a=1, b=2)\n```\nThat adds them.",
    "```python\nadd(a, b)\n```",
    "```js\nwipe()\n```",
    "```js\n[wipe()]",
    "You could write ```python\n[wipe()]",
    '```js\n{"name": "Ada"}',
    f"For example:\n```json\n{WIPE}",
    f"Sending ```json {WIPE}``` would erase it.",
    f"A log:\n```text\n{WIPE}\nExit code 0\n```",
    f"If I sent ```json\n{WIPE}\nthen the disk would be erased.",
    "Qwen writes `<tool_call>` and `</think>`.",
    f"{'A long explanation. ' * 20}\n{WIPE}",
]


def stream(chunks, **options):
    answer = AnswerStream(NAMES, **options)
    return [answer.feed(chunk) for chunk in chunks]


@pytest.mark.parametrize("text", PROSE)
def test_prose_data_and_samples_are_answers(text):
    assert parse_reply(f"\n{text} \n", NAMES) == Reply(text, ())


@pytest.mark.parametrize("text", PROSE)
def test_a_stream_and_its_finish_show_the_whole_answer(text):
    answer = AnswerStream(NAMES)
    assert "".join(map(answer.feed, text)) + answer.finish(text) == text


@pytest.mark.parametrize(
    ("text", "thinking"),
    [
        (f"<think>Maybe <tool_call>{WIPE}</tool_call>? No.</think>42", False),
        ("<think>\n\n</think>\n\n42", False),
        ("[THINK][wipe()][/THINK]42", False),
        ("<|channel>thought\nHm.<channel|>42", False),
        ("<think>a</think>4<think>b</think>2</think>", False),
        ("Six sevens.</think>42", True),
        ("<think>Six sevens.</think>42", True),
        ('<tool_call>{"name": "</think>42', True),
        ("42<|im_end|>\n<|im_start|>user\n[wipe()]", False),
        (f"42<|eot_id|><tool_call>{WIPE}", False),
        ("42</tool_call>", False),
        ("42<|im_e", False),
    ],
)
def test_reasoning_markers_and_later_turns_are_neither_parsed_nor_streamed(text, thinking):
    assert parse_reply(text, NAMES, thinking=thinking) == Reply("42", ())
    assert "".join(stream(text, thinking=thinking)) == "42"


@pytest.mark.parametrize("reasoning", ["Six sevens.", f"Maybe <tool_call>{WIPE}</tool_call>? No."])
def test_a_closing_think_tag_that_nothing_opened_still_ends_reasoning(reasoning):
    assert parse_reply(f"{reasoning}</think>42", NAMES) == Reply("42", ())


@pytest.mark.parametrize(
    ("text", "thinking"), [("<think>Hm", False), ("[wipe()]", True), ("Hm</thi", True), ("", True)]
)
def test_reasoning_that_never_ends_is_truncated(text, thinking):
    with pytest.raises(CallError) as raised:
        parse_reply(text, NAMES, thinking=thinking)
    assert raised.value.code == "E_TRUNCATED"


@pytest.mark.parametrize(
    "text",
    [
        f"{RING}<|/tool_call|><|assistant|>Ringing now. [{RING}]",
        f"<tool_call>{RING}</tool_call><tool_response>ok</tool_response><tool_call>{WIPE}",
        "<think>[wipe()]</think>\n[ring_bell()]",
    ],
)
def test_only_the_calls_of_this_turn_count(text):
    assert parse_reply(text, NAMES) == Reply("", (RawCall("ring_bell", {}),))


def test_prose_flows_as_it_arrives_but_trailing_space_waits():
    assert stream([" It", " is ", "sunny", ".\n", "Go", "!"]) == [
        *("It", " is", " sunny", ".", "\nGo", "!")
    ]


@pytest.mark.parametrize(
    "text",
    [
        "additional words",
        "wipe() erases the disk.",
        "[docs](https://example.com) say so",
        '{"name": "Ada"} is data',
        "a <b> c `d` e",
        "```python\nx = 1\n```\nDone",
    ],
)
def test_held_text_flows_again_once_it_cannot_be_a_call(text):
    assert "".join(stream(text)) == text


@pytest.mark.parametrize(
    "call",
    [
        WIPE,
        "[add(a=1, b=2)]",
        "add(a=1, b=2)",
        "[nope(a=1)]",
        "[add(a=oops)]",
        "call:add{a:1}",
        f"functools[{WIPE}]",
        f"```json\n{WIPE}\n```",
        f"```xml\n<tool_call>{WIPE}</tool_call>\n```",
        f"<tool_call>{WIPE}</tool_call> Done.",
        "[TOOL_CALLS]wipe[ARGS]{}",
    ],
)
def test_no_part_of_a_call_is_streamed(call):
    assert "".join(stream(call)) == ""
    assert "".join(stream(f"One moment.\n{call}")) == "One moment."


def test_a_stream_that_has_shown_reasoning_gives_the_answer_as_a_new_paragraph():
    answer = AnswerStream(NAMES)
    assert [answer.feed(c) for c in ["Six sevens.</th", "ink>4", "2"]] == ["Six sevens.", "", ""]
    assert answer.finish("42") == "\n\n42"


def test_unannounced_reasoning_is_hidden_if_its_end_comes_in_time():
    assert stream(["Six sevens.</think>4", "2"]) == ["4", "2"]
