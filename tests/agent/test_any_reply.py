"""Whatever a model writes, nothing raises and no tool gets arguments that fail its signature."""

import json
from typing import Annotated, Literal

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from tercel import Agent, CallError, Router
from tercel.testing import ScriptedBackend

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=list(HealthCheck),
)

MODEL_CODES = {
    *["E_EMPTY", "E_BAD_SYNTAX", "E_TRUNCATED", "E_UNKNOWN_TOOL", "E_UNEXPECTED_ARG"],
    *["E_MISSING_ARG", "E_TYPE_COERCION", "E_LOOP", "E_RETRY_EXHAUSTED", "E_LIMIT"],
}
FRAGMENTS = [
    *"[](){},:=\"'\\\n",
    *["order(", "n=", '"n"', '"name"', '"order"', '"arguments"', "1", "NaN", "1e999", "None"],
    *["<think>", "</think>", "<tool_call>", "</tool_call>", "```json", "<|im_end|>", "\ud800"],
    *["<function=order>", "<parameter=n>", "[TOOL_CALLS]", r"\ud800", "\x00", "Sure. "],
]
values = st.recursive(
    st.sampled_from([1, 2, 3, "2", 2.0, 0, -1, 2.5, "s", "xl", "", None, True, float("inf")]),
    lambda inner: st.lists(inner, max_size=2) | inner.map(json.dumps),
    max_leaves=3,
)
arguments = st.fixed_dictionaries(
    {"n": st.integers(1, 9) | values}, optional={"size": values, "tags": values}
)
calls = arguments.flatmap(
    lambda given: st.sampled_from(
        [
            json.dumps({"name": "order", "arguments": given}),
            f"<tool_call>{json.dumps({'name': 'order', 'arguments': json.dumps(given)})}",
            f"[order({', '.join(f'{key}={value!r}' for key, value in given.items())})]",
            f"[order({', '.join(map(repr, given.values()))})]",
            json.dumps(given),
        ]
    )
)
noise = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)
damaged = st.builds(
    lambda text, start, length, junk: text[:start] + junk + text[start + length :],
    calls,
    st.integers(0, 60),
    st.integers(0, 5),
    noise,
)
replies = calls | damaged | noise | st.text()


@seeded
@given(st.lists(replies, min_size=1, max_size=3))
def test_a_tool_only_ever_runs_with_arguments_that_fit(script):
    received = []

    def order(
        n: Annotated[int, Field(ge=1)], size: Literal["s", "l"] = "s", tags: tuple[str, ...] = ()
    ):
        received.append((n, size, tags))

    result = Agent([order], model=ScriptedBackend(script * 9), max_steps=3).run("Go")

    for n, size, tags in received:
        assert type(n) is int and n >= 1 and size in ("s", "l")
        assert type(tags) is tuple and all(type(tag) is str for tag in tags)
    assert len(received) == len(result.calls)
    assert result.error.code in MODEL_CODES if result.status == "error" else result.error is None
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["status"] == result.status


class Order(BaseModel):
    n: int = Field(ge=1)


@seeded
@given(replies)
def test_extract_gives_a_valid_value_or_an_error_of_the_model(reply):
    try:
        order = Router(ScriptedBackend([reply]), max_repairs=0).extract("Go", Order)
    except CallError as error:
        assert error.code in MODEL_CODES
    else:
        assert order.n >= 1
