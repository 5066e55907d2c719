import pytest

from tercel.errors import CallError
from tercel.routing.parse import AnswerStream, RawCall, Reply, parse_reply

NAMES = {"f", "g", "uptime", "files.read", "crm:find", "get-rate", "3d", "天気"}
F = '{"name":"f","arguments":{"x":"a"}}'
G = '{"name":"g","arguments":{}}'
XML_F = "<function=f>\n<parameter=x>\na\n</parameter>\n</function>"
CALL_F = RawCall("f", {"x": "a"})
CALL_G = RawCall("g", {})

ONE_CALL = {
    "hermes": f"<tool_call>\n{F}\n</tool_call>",
    "hermes, closing tag eaten": f"<tool_call>{F}",
    "hermes, closing tag cut": f"<tool_call>{F}</tool_c",
    "hermes, opening tag in the prompt": f"{F}</tool_call>",
    "hermes, a brace too many": f"<tool_call>{F}}}</tool_call>",
    "hermes, fence inside": f"<tool_call>```json\n{F}\n```</tool_call>",
    "hermes, fence outside": f"```xml\n<tool_call>{F}</tool_call>\n```",
    "hermes, prose after": f"<tool_call>{F} done",
    "qwen2.5-coder": F,
    "qwen3-coder": f"<tool_call>\n{XML_F}\n</tool_call>",
    "qwen3-coder, no outer tag": XML_F,
    "qwen3-coder, one line": "<tool_call><function=f><parameter=x>a</parameter></function>",
    "llama 3.1": '<function=f>{"x": "a"}</function>',
    "llama 3.1, closing tag eaten": '<function=f>{"x": "a"}',
    "llama 3.2": '[f(x="a")]',
    "llama 3.2, tagged": '<|python_tag|>[f(x="a")]<|eot_id|>',
    "llama 3.2, json": '<|python_tag|>{"type":"function","name":"f","parameters":{"x":"a"}}',
    "gemma 3": '```tool_code\nf(x="a")\n```',
    "functiongemma": "<start_function_call>call:f{x:<escape>a<escape>}<end_function_call>",
    "functiongemma, no outer tag": "call:f{x:<escape>a<escape>}",
    "gemma 4": '<|tool_call>call:f{x:<|"|>a<|"|>}<tool_call|>',
    "phi-4-mini": f"<|tool_call|>[{F}]<|/tool_call|>",
    "phi-4-mini, object": f"<|tool_call|>{F}<|/tool_call|>",
    "phi-4-mini, functools": f"functools[{F}]",
    "mistral, older": f"[TOOL_CALLS] [{F}]</s>",
    "mistral, newer": '[TOOL_CALLS]f[ARGS]{"x":"a"}',
    "mistral, with an id": '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"x":"a"}',
    "mistral, control tokens dropped": 'f{"x":"a"}',
    "smollm2": f"<tool_call>[{F}]</tool_call>",
    "granite": f"<|tool_call|>[{F}]",
    "lfm2": '<|tool_call_start|>[f(x="a")]<|tool_call_end|>',
    "xlam": f"[{F}]",
    "hammer": f"```\n[{F}]\n```",
    "fence left open": f"```json\n{F}\n",
    "args": '{"name":"f","args":{"x":"a"}}',
    "arguments first": '{"arguments":{"x":"a"},"name":"f"}',
    "arguments as a string": r'{"name":"f","arguments":"{\"x\": \"a\"}"}',
    "openai": f'{{"id":"1","type":"function","function":{F}}}',
    "openai message": f'{{"role":"assistant","content":null,"tool_calls":[{{"function":{F}}}]}}',
    "calls": f'{{"calls":[{F}]}}',
    "bare python": 'f(x="a")',
    "fenced python": '```python\nf(x="a")\n```',
    "bare python after prose": 'Let me check.\nf(x="a")',
    "bracketed python after prose": 'Sure: [f(x="a")]',
    "json after prose": f"I will look that up. {F}",
    "fenced json between prose": f"Here goes:\n```json\n{F}\n```\nOne moment.",
    "tagged after long prose": f"{'Well. ' * 200}<tool_call>{F}</tool_call>",
    "prose after": '[f(x="a")]\nThat should do it.',
    "repeated in a narration": f"{F}\nI called it like that: {F}",
}

TWO_CALLS = [
    f"<tool_call>{F}</tool_call>\n<tool_call>{G}</tool_call>",
    f"<tool_call>{F}<tool_call>{G}",
    f"<tool_call>{F}\n{G}</tool_call>",
    f"<tool_call>{F}</tool_call> and then <tool_call>{G}</tool_call>",
    f"<tool_call>{XML_F}<function=g></function></tool_call>",
    f"[{F}, {G}]",
    f"{F}\n{G}",
    f"{F}, {G}",
    f"{F}; {G}",
    f"{F}\nand then:\n{G}",
    f"```json\n{F}\n```\n```json\n{G}\n```",
    f'{{"tool_calls": [{F}, {G}]}}',
    '[f(x="a"), g()]',
    '[f(x="a")][g()]',
    'f(x="a")\ng()',
    '[TOOL_CALLS]f[ARGS]{"x":"a"}[TOOL_CALLS]g[ARGS]{}',
]


@pytest.mark.parametrize("text", ONE_CALL.values(), ids=ONE_CALL)
def test_every_format_gives_the_same_call(text):
    assert parse_reply(text, NAMES) == Reply("", (CALL_F,))


@pytest.mark.parametrize("text", TWO_CALLS)
def test_several_calls_keep_their_order(text):
    assert parse_reply(text, NAMES).calls == (CALL_F, CALL_G)


@pytest.mark.parametrize("text", ["[g(), g()]", f"{G}\n{G}", f"<tool_call>{G}</tool_call>" * 2])
def test_a_call_asked_for_twice_is_returned_twice(text):
    assert parse_reply(text, NAMES).calls == (CALL_G, CALL_G)


@pytest.mark.parametrize(
    "text", ["[]", " [ ]\n", "<tool_call>[]</tool_call>", '{"calls": []}', "```json\n[]\n```"]
)
def test_an_empty_list_declines(text):
    assert parse_reply(text, NAMES) == Reply("", ())


def test_prose_after_a_tagged_empty_list_is_the_answer():
    assert parse_reply("<tool_call>[]</tool_call>No tool fits.", NAMES).text == "No tool fits."


@pytest.mark.parametrize("tail", [',"arguments":""', ',"arguments":null', ',"arguments":{}', ""])
@pytest.mark.parametrize("tag", ["", "<tool_call>"])
def test_every_way_to_write_no_arguments_gives_an_empty_dict(tag, tail):
    assert parse_reply(f'{tag}{{"name":"uptime"{tail}}}', NAMES).calls == (RawCall("uptime", {}),)


@pytest.mark.parametrize("name", ["files.read", "crm:find", "get-rate", "3d", "天気"])
@pytest.mark.parametrize(
    "form",
    [
        "[NAME()]",
        "NAME()",
        '{"name":"NAME"}',
        "<|tool_call>call:NAME{}",
        "[TOOL_CALLS]NAME[ARGS]{}",
        "<function=NAME></function>",
    ],
)
def test_names_need_not_be_identifiers(form, name):
    assert parse_reply(form.replace("NAME", name), NAMES).calls == (RawCall(name, {}),)


def test_keywords_need_not_be_identifiers():
    (call,) = parse_reply('[f(from=1, x-id=2, a.b=3, $top=4, "first name"=5, true=6)]', NAMES).calls
    assert call.arguments == {"from": 1, "x-id": 2, "a.b": 3, "$top": 4, "first name": 5, "true": 6}


def test_arguments_may_be_named_like_the_parts_of_a_call():
    text = '{"name":"f","arguments":{"name":"g","type":"t","properties":{},"arguments":{"a":1}}}'
    arguments = {"name": "g", "type": "t", "properties": {}, "arguments": {"a": 1}}
    assert parse_reply(text, NAMES).calls == (RawCall("f", arguments),)


def test_positional_values_are_kept_apart():
    assert parse_reply('[f("a", 2, x=3)]', NAMES).calls == (RawCall("f", {"x": 3}, ("a", 2)),)


def test_arguments_that_are_no_object_are_passed_on_as_written():
    assert parse_reply('{"name":"f","arguments":[1]}', NAMES).calls == (RawCall("f", [1]),)


def test_xml_values_stay_text_and_lose_only_the_framing_newlines():
    text = (
        "<function=f><parameter=n>\n7\n</parameter>"
        "<parameter=code>\n  a</parameter>b\n\n</parameter></function>"
    )
    assert parse_reply(text, NAMES).calls[0].arguments == {"n": "7", "code": "  a</parameter>b\n"}


@pytest.mark.parametrize(
    "text",
    [
        "[nope(x=1)]",
        "<tool_call>nope(x=1)</tool_call>",
        '{"name":"nope","arguments":{"x":1}}',
        '{"name":"nope","parameters":{"x":1}}',
        "g()\nnope(x=1)",
    ],
)
def test_a_clear_call_to_an_unknown_tool_is_returned(text):
    assert parse_reply(text, NAMES).calls[-1] == RawCall("nope", {"x": 1})


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("[f(x=Brest)]", "'Brest' is not a value; put text in double quotes"),
        ("f(Brest)", "double quotes"),
        ("[nope(x=oops)]", "double quotes"),
        ("[f(x=1 y=2)]", "expected ',' or ')' at 'y=2)]'"),
        ("[f(x=1, 2)]", "name=value"),
        ("[f(x=1+1)]", "not a value"),
        ('[f(x=__import__("os").getcwd())]', "not a value"),
        ("[f(x=1, x=2)]", "given twice"),
        ("[f(x=1, x=True)]", "given twice"),
        ('[f(x="say "hi"")]', "expected ','"),
        ('{"name":"f","arguments":{"x":1,"x":2}}', "given twice"),
        ('{"name":"f","arguments":{"x":1},"args":{"x":2}}', "given twice"),
        ('{"name":"f" "arguments":{}}', "expected ',' or '}'"),
        ('{"name":"nope","arguments":{"x":oops}}', "not a value"),
        ('{"arguments":{"x":oops},"name":"f"}', "not a value"),
        ('{\n  "arguments": {"x": oops},\n  "name": "f"\n}', "not a value"),
        ('{"name":"f","x":"a"}', "'x' is outside the arguments"),
        ('{"name":"f","arguments":{"x":1}}, "y":2}', "closed too early"),
        ('{"name":"f","arguments":"{\\"x\\": 1"}', "not a complete JSON object"),
        ('{"name":"f","arguments":"{} {}"}', "the end of the arguments"),
        (f"[{F}, 3]", "names no tool"),
        ('<tool_call>{"name":"f","arguments":{"x":1}</tool_call>', "expected ',' or '}'"),
        ('<tool_call>{"x":"a"}</tool_call>', "names no tool"),
        ("<tool_call></tool_call>", "the name of a tool"),
        ("<tool_call>I cannot do that.</tool_call>", "the arguments of 'I'"),
        ("<function=f><parameter=x>a</function>", "no </parameter>"),
        ("<function=f><parameter=x>a\n<parameter=y>b</parameter></function>", "no </parameter>"),
    ],
)
def test_an_unreadable_attempt_says_what_was_wrong(text, advice):
    with pytest.raises(CallError) as raised:
        parse_reply(text, NAMES)
    assert raised.value.code == "E_BAD_SYNTAX"
    assert advice in raised.value.message


@pytest.mark.parametrize(
    "text",
    [
        '{"name":"f","arguments":{"teams":["red","blue"',
        '{"name":"f","arguments":{"n":12}',
        '{"name":"nope","arguments":{"n":1',
        '{"name":"upt',
        "[upt",
        "[f(x=12",
        "[f(x=12)",
        '[f(x="a"), g(',
        'f(x="a',
        'f(x="a")\nupt',
        f"[{F},",
        f"{F},",
        f'{F}\n{{"na',
        f"<tool_call>{F}\nupt",
        f"<tool_call>{F}</tool_call><tool_call>",
        f"<tool_call>{F}</tool_call><to",
        "Let me see. <tool_c",
        'Sure:\n```json\n{"name":"f","arguments":{',
        "<function=f><parameter=x>a</parameter>",
        "<start_function_call>call:f{x:<escape>a",
        "[TOOL_CALLS]f[ARGS]",
    ],
)
def test_a_reply_that_ends_inside_a_call_is_never_closed_for_it(text):
    with pytest.raises(CallError) as raised:
        parse_reply(text, NAMES)
    assert raised.value.code == "E_TRUNCATED"


@pytest.mark.parametrize("chatter", ["", "Sure:\n", "On it. ", "Let me look that up ", "Okay,"])
@pytest.mark.parametrize("name", ["json", "JSON", " json", "tool-call", "function_call", "js", "f"])
@pytest.mark.parametrize("ending", ["", "\n", "\n``", "\n```", "<|im_end|>", "\nOne moment."])
def test_a_json_call_is_read_in_a_fence_of_any_name_closed_or_not(chatter, name, ending):
    for call in (F, f"[\n  {F}\n]"):
        text = f"{chatter}```{name}\n{call}{ending}"

        assert parse_reply(text, NAMES) == Reply("", (CALL_F,))
        assert "".join(map(AnswerStream(NAMES).feed, text)) == chatter.strip()
