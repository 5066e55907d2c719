import json
from dataclasses import astuple, replace
from datetime import date

import pytest

from tercel import Message, TercelConfigError, ToolCall, Usage
from tercel.messages import as_messages


def calling(*calls):
    return {"role": "assistant", "tool_calls": list(calls)}


def result(**fields):
    return {"role": "tool", "content": "ok", **fields}


@pytest.mark.parametrize(
    "message",
    [
        Message("user", "Łódź"),
        Message("assistant", "One moment.", calls=[ToolCall("f", {"path": "D:\\Work"})]),
        Message("tool", "3", call_id="a"),
    ],
)
def test_a_message_survives_openais_format(message):
    assert Message.from_dict(json.loads(json.dumps(message.to_dict()))) == message


def test_arguments_that_are_not_json_values_are_written_as_text():
    message = Message("assistant", calls=[ToolCall("f", {"day": date(2025, 3, 1)})])

    assert message.to_dict()["tool_calls"][0]["function"]["arguments"] == '{"day": "2025-03-01"}'


def test_a_developer_message_in_parts_is_a_system_message():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]

    assert Message.from_dict({"role": "developer", "content": parts}) == Message("system", "a\nb")


@pytest.mark.parametrize("missing", [None, ""])
def test_results_without_ids_answer_the_open_calls_in_order(missing):
    calls = [{"name": "f", "id": missing}, {"name": "g", "id": "g1"}, {"name": "h"}]
    results = [result(tool_call_id="g1"), result(tool_call_id=missing), result()]

    asked, *answers = as_messages([calling(*calls), *results])

    f, g, h = (call.id for call in asked.calls)
    assert len({f, g, h}) == 3
    assert [answer.call_id for answer in answers] == [g, f, h]


def test_numbers_serve_as_ids():
    calls = calling({"name": "f", "id": 0}, {"name": "g", "id": 1})

    asked, *answers = as_messages([calls, result(tool_call_id=1), result(tool_call_id=0)])

    assert [answer.call_id for answer in answers] == [call.id for call in reversed(asked.calls)]


@pytest.mark.parametrize(
    "item",
    [
        "Hi",
        {"content": "Hi"},
        {"role": "user", "content": 5},
        {"role": "user", "content": [{"type": "image_url"}]},
        {"role": "user", "tool_calls": [{"name": "f"}]},
        {"role": "assistant", "tool_calls": 1},
        calling({"function": {}}),
        calling({"name": "f", "arguments": "{"}),
        calling({"name": "f", "arguments": "[1]"}),
    ],
    ids=str,
)
def test_a_malformed_message_is_the_callers_mistake(item):
    with pytest.raises(TercelConfigError):
        as_messages([item])


@pytest.mark.parametrize("calls", [[{"name": "f"}], ToolCall("f"), [ToolCall("f", "{}")], None])
def test_calls_must_be_a_list_of_tool_calls(calls):
    with pytest.raises(TercelConfigError):
        Message("assistant", calls=calls)


def test_usage_adds_field_by_field():
    one = Usage(
        model_calls=1, prompt_tokens=2, cached_tokens=3, completion_tokens=4, latency_ms=0.5
    )

    assert astuple(one + replace(one, model_calls=2)) == (3, 4, 6, 8, 1.0)
