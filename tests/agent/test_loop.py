import itertools
import json
from datetime import date

import pytest

from tercel import (
    Agent,
    BackendError,
    Injected,
    Limits,
    Message,
    ModelLoadError,
    TercelConfigError,
    ToolDefinitionError,
    tool,
)
from tercel.backends import Chunk
from tercel.backends._control import escape
from tercel.testing import ScriptedBackend

ADD = "[add(a=1, b=2)]"


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def echo(text: str) -> str:
    return text


def fail() -> None:
    raise OSError("disk full")


def run(*replies, tools=(add, echo, fail), request="Go", history=None, **options):
    return Agent(tools, model=ScriptedBackend(replies), **options).run(request, history=history)


def made(result):
    return [call.name for call in result.calls]


class TestSteps:
    def test_one_step_returns_the_results_without_asking_again(self):
        reply = '[add(a=1, b=2), echo(text="hi")]'

        result = run(reply)

        assert (result.status, result.text, result.error) == ("tool", "3\nhi", None)
        assert [m.role for m in result.messages] == ["user", "assistant", "tool", "tool"]
        assert (result.replies, result.usage.model_calls) == ([reply], 1)

    def test_with_more_steps_results_go_back_until_the_model_answers(self):
        model = ScriptedBackend(["[add(a=4000, b=321)]", "[add(a=4321, b=1)]", "It is 4322."])

        result = Agent([add], model=model, max_steps=5).run("Go")

        assert (result.status, result.text) == ("final", "It is 4322.")
        assert [call.result for call in result.calls] == [4321, 4322]
        assert ["4322" in prompt for prompt in model.prompts] == [False, False, True]
        assert result.usage.model_calls == 3
        assert result.usage.prompt_tokens == sum(len(p.split()) for p in model.prompts)

    def test_the_last_step_returns_its_results(self):
        model = ScriptedBackend(f"[add(a={n}, b=0)]" for n in itertools.count())

        result = Agent([add], model=model, max_steps=3).run("Go")

        assert (result.status, result.text, len(result.calls)) == ("tool", "2", 3)

    def test_a_model_that_picks_no_tool_is_asked_for_an_answer(self):
        result = run("[]", "Hello.")

        assert (result.status, result.text) == ("final", "Hello.")

    def test_an_agent_needs_no_tools(self):
        assert run("Hello.", tools=[]).text == "Hello."

    def test_instructions_reach_the_model_but_not_the_history(self):
        model = ScriptedBackend([ADD])

        result = Agent([add], model=model, instructions="Be a pirate.").run("Go")

        assert "Be a pirate." in model.prompts[0]
        assert "pirate" not in repr(result.messages)

    def test_the_text_shows_each_result_as_it_was_when_returned(self):
        items = []

        def put(item: str) -> list:
            items.append(item)
            return items

        assert run('[put(item="a"), put(item="b")]', tools=[put]).text == '["a"]\n["a", "b"]'

    def test_a_result_is_plain_json_whatever_the_tools_returned(self):
        def today():
            return {"day": date(2025, 3, 1), "ratio": float("nan")}

        result = run("[today(), fail()]", tools=[today, fail])

        data = json.loads(json.dumps(result.to_dict(), allow_nan=False))
        assert data["calls"][0]["result"]["day"] == "2025-03-01"
        assert data["error"]["code"] == data["calls"][1]["error"]["code"] == "E_TOOL_EXCEPTION"


MISTAKES = [
    ("  \n", "E_EMPTY"),
    ("[add(a=1 b=2)]", "E_BAD_SYNTAX"),
    ("[add(a=__import__('os').getpid(), b=2)]", "E_BAD_SYNTAX"),
    ("[add(a=1, b=", "E_TRUNCATED"),
    ('{"name": "subtract", "arguments": {}}', "E_UNKNOWN_TOOL"),
    ("[add(a=1, b=2, c=3)]", "E_UNEXPECTED_ARG"),
    ("[add(1, 2, 3)]", "E_UNEXPECTED_ARG"),
    ("[add(1, a=2)]", "E_UNEXPECTED_ARG"),
    ("[add(a=1)]", "E_MISSING_ARG"),
    ('[add(a=1, b=2), add(a="one", b=2)]', "E_TYPE_COERCION"),
]


class TestErrors:
    @pytest.mark.parametrize(("reply", "code"), MISTAKES)
    def test_a_mistake_of_the_model_is_a_result_and_nothing_runs(self, reply, code):
        result = run(reply, max_repairs=0)

        assert (result.status, result.error.code, result.calls) == ("error", code, [])
        assert result.replies == [reply]

    @pytest.mark.parametrize(("reply", "code"), MISTAKES)
    def test_a_repair_tells_the_model_what_was_wrong(self, reply, code):
        problem = run(reply, max_repairs=0).error.message
        model = ScriptedBackend([reply, ADD])

        result = Agent([add, echo, fail], model=model).run("Go")

        assert (result.status, result.text, result.replies) == ("tool", "3", [reply, ADD])
        assert problem in model.prompts[1]
        assert [m.role for m in result.messages] == ["user", "assistant", "tool"]

    @pytest.mark.parametrize("repairs", [1, 3])
    def test_exhausted_repairs_carry_the_last_cause(self, repairs):
        result = run(*[""] * repairs, "[add(a=1)]", ADD, max_repairs=repairs)

        assert result.error.code == "E_RETRY_EXHAUSTED"
        assert result.error.cause.code == "E_MISSING_ARG"
        assert result.usage.model_calls == repairs + 1

    @pytest.mark.parametrize(("reply", "text"), [("It was a dark", "It was a dark"), (ADD, "")])
    def test_a_reply_that_hit_the_token_cap_is_not_taken_for_whole(self, reply, text):
        class Capped(ScriptedBackend):
            def generate(self, request):
                yield Chunk(reply, finish="length")

        result = Agent([add], model=Capped([]), max_repairs=0).run("Go")

        assert (result.error.code, result.text, result.calls) == ("E_TRUNCATED", text, [])

    def test_a_failed_tool_does_not_stop_the_reads_of_its_step(self):
        result = run("[fail(), add(a=1, b=2)]", tools=[fail, tool(add, side_effects=False)])

        assert (result.status, result.error.code, result.text) == ("error", "E_TOOL_EXCEPTION", "3")
        assert made(result) == ["fail", "add"]

    def test_with_more_steps_the_model_hears_of_a_failed_tool(self):
        model = ScriptedBackend(["[fail()]", "There is no room."])

        result = Agent([fail], model=model, max_steps=2).run("Go")

        assert (result.status, result.calls[0].error.code) == ("final", "E_TOOL_EXCEPTION")
        assert "disk full" in model.prompts[1]

    def test_a_hung_tool_times_out_and_is_not_tried_again(self, gate):
        @tool(timeout=0.01)
        def hang() -> None:
            gate.wait()

        result = run("[hang()]", "[hang()]", "", tools=[hang], max_steps=3, max_repairs=0)

        assert [call.error.code for call in result.calls] == ["E_TOOL_TIMEOUT"]

    @pytest.mark.parametrize(
        "error",
        [
            BackendError("E_BACKEND_UNREACHABLE", "down"),
            BackendError("E_BACKEND_TIMEOUT", "slow"),
            BackendError("E_BACKEND_HTTP", "500"),
            BackendError("E_BACKEND_PROTOCOL", "garbled"),
            BackendError("E_CONTEXT_OVERFLOW", "full", hint="shorten it."),
            ModelLoadError("gone"),
        ],
        ids=lambda error: error.code,
    )
    def test_a_failed_backend_is_a_result_that_keeps_the_calls_made(self, error):
        def reply(_prompt):
            if len(model.prompts) > 1:
                raise error
            return ADD

        model = ScriptedBackend(reply)
        result = Agent([add], model=model, max_steps=3).run("Go")

        assert (result.status, result.error, made(result)) == ("error", error.info, ["add"])
        assert len(model.prompts) == 2

    @pytest.mark.parametrize(
        "options",
        [{"max_steps": 0}, {"max_steps": True}, {"max_repairs": -1}, {"tools": [{"name": "f"}]}],
        ids=str,
    )
    def test_a_wrong_option_raises_at_once(self, options):
        with pytest.raises(TercelConfigError):
            Agent(model=ScriptedBackend([]), **options)

    @pytest.mark.parametrize("method", ["run", "stream", "astream"])
    @pytest.mark.parametrize(
        ("text", "history"), [(" ", None), (None, None), ("Go", "Hi"), ("Go", [{"role": "me"}])]
    )
    def test_a_wrong_request_raises_at_once(self, method, text, history):
        with pytest.raises(TercelConfigError):
            getattr(Agent(model=ScriptedBackend([])), method)(text, history=history)


class TestRepeats:
    def test_a_model_that_repeats_itself_is_asked_to_answer(self):
        result = run(ADD, ADD, "It is 3.", max_steps=10)

        assert (result.status, result.text, made(result)) == ("final", "It is 3.", ["add"])

    def test_a_model_that_will_only_repeat_itself_ends_in_a_named_error(self):
        result = Agent([add], model=ScriptedBackend(lambda _: ADD), max_steps=50).run("Go")

        assert (result.error.code, made(result)) == ("E_LOOP", ["add"])
        assert result.usage.model_calls < 10

    @pytest.mark.parametrize("again", ['n="1"', "n=1.0", 'to="me", n=1'])
    def test_another_spelling_of_a_call_is_a_repeat(self, again):
        def pay(n: int, to: str = "me") -> None: ...

        result = run("[pay(n=1)]", f"[pay({again})]", "Paid.", tools=[pay], max_steps=5)

        assert made(result) == ["pay"]

    def test_true_is_no_repeat_of_one(self):
        def put(value: int | bool) -> None: ...

        assert len(run("[put(value=1)]", "[put(value=True)]", tools=[put], max_steps=2).calls) == 2

    def test_a_tool_that_changes_its_argument_does_not_hide_a_repeat(self):
        def drain(items: list) -> None:
            items.clear()

        result = run(*["[drain(items=[1])]"] * 2, "Done.", tools=[drain], max_steps=5)

        assert [call.arguments for call in result.calls] == [{"items": [1]}]

    def test_a_cycle_of_two_calls_is_noticed(self):
        model = ScriptedBackend(itertools.cycle([ADD, '[echo(text="a")]']))

        result = Agent([add, echo], model=model, max_steps=50).run("Go")

        assert (result.error.code, made(result)) == ("E_LOOP", ["add", "echo"] * 3)

    def test_only_the_new_calls_of_a_step_run(self):
        assert made(run(ADD, '[add(a=1, b=2), echo(text="a")]', max_steps=2)) == ["add", "echo"]

    def test_a_read_may_be_made_again_only_after_a_write(self):
        look = tool(lambda: "seen", name="look", side_effects=False)

        result = run(
            "[look()]", ADD, "[look()]", "[look()]", "Done.", tools=[look, add], max_steps=9
        )

        assert (result.status, made(result)) == ("final", ["look", "add", "look"])

    def test_a_call_of_an_earlier_turn_may_be_made_again(self):
        assert made(run(ADD, history=run(ADD).messages)) == ["add"]


class TestHistory:
    def test_a_results_messages_carry_the_conversation_on(self):
        first = run("[add(a=4000, b=321)]", request="First question")
        model = ScriptedBackend(["Yes."])

        second = Agent([add], model=model).run("Sure?", history=first.messages)

        assert second.messages == [
            *first.messages,
            Message("user", "Sure?"),
            Message("assistant", "Yes."),
        ]
        assert len(first.messages) == 3
        assert all(text in model.prompts[0] for text in ("First question", "4000", "4321"))

    def test_a_history_survives_json(self):
        first = run(ADD)
        stored = json.loads(json.dumps(first.to_dict()))["messages"]

        assert run("Yes.", history=stored).messages[:3] == first.messages

    @pytest.mark.parametrize("arguments", [{}, *({"arguments": a} for a in ("", None, {}, "null"))])
    def test_openai_dicts_may_lack_ids_and_arguments(self, arguments):
        history = [
            {"role": "user", "content": [{"type": "text", "text": "Up?"}]},
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"function": {"name": "uptime", **arguments}}],
            },
            {"role": "tool", "content": "9 days"},
        ]

        result = run("Yes.", history=history)

        (call,) = result.messages[1].calls
        assert (result.status, call.name, call.arguments) == ("final", "uptime", {})
        assert result.messages[2].call_id == call.id


class TestLimits:
    def test_too_many_tools_are_refused_at_once(self):
        with pytest.raises(ToolDefinitionError, match="E_LIMIT"):
            run(limits=Limits(max_tools=2))

    def test_too_many_calls_run_none_and_get_no_repair(self):
        result = run("[fail(), fail(), fail()]", ADD, limits=Limits(max_calls=2))

        assert (result.error.code, result.calls) == ("E_LIMIT", [])

    @pytest.mark.parametrize("depth", [40, 5000])
    def test_deep_arguments_are_refused(self, depth):
        assert run(f"[echo(text={'[' * depth}{']' * depth})]").error.code == "E_LIMIT"

    def test_the_request_is_measured_in_bytes(self):
        limits = Limits(max_request_bytes=10)

        assert run(ADD, request="é" * 5, limits=limits).status == "tool"
        assert run(ADD, request="é" * 6, limits=limits).error.code == "E_LIMIT"

    @pytest.mark.parametrize("value", [f'"{"a" * (1 << 20)}"', "[" * 600 + "]" * 600], ids=len)
    def test_the_limits_cover_calls_in_the_history(self, value):
        call = {"function": {"name": "echo", "arguments": f'{{"text": {value}}}'}}

        result = run(ADD, history=[{"role": "assistant", "tool_calls": [call]}])

        assert (result.error.code, result.usage.model_calls) == ("E_LIMIT", 0)

    def test_a_request_that_fills_the_window_never_reaches_the_router(self):
        class Narrow(ScriptedBackend):
            context_tokens = 100

            def count_tokens(self, text):
                assert len(text) < 5000
                return len(text.split())

        agent = Agent([add], model=Narrow([ADD]))

        assert agent.run("word " * 100_000).error.code == "E_CONTEXT_OVERFLOW"
        assert agent.run("word " * 50).text == "3"

    def test_the_model_sees_a_long_result_cut_and_the_caller_sees_it_whole(self):
        result = run(f'[echo(text="{"z" * 5000}")]')

        assert result.text == result.calls[0].result == "z" * 5000
        assert len(result.messages[-1].content) == 4000
        assert "cut" in result.messages[-1].content


class TestInjected:
    @staticmethod
    def whoami(account_holder: Injected[str]) -> str:
        return account_holder

    def test_the_value_comes_from_the_context_and_the_model_never_sees_it(self):
        model = ScriptedBackend(["[whoami()]"])

        result = Agent([self.whoami], model=model).run("Go", context={"account_holder": "ada99"})

        assert (result.calls[0].result, result.calls[0].arguments) == ("ada99", {})
        assert "account_holder" not in model.prompts[0]
        assert "ada99" not in model.prompts[0]

    @pytest.mark.parametrize("reply", ['[whoami(account_holder="eve")]', '[whoami("eve")]'])
    def test_the_model_cannot_supply_it(self, reply):
        agent = Agent([self.whoami], model=ScriptedBackend([reply]), max_repairs=0)

        result = agent.run("Go", context={"account_holder": "ada"})

        assert (result.error.code, result.calls) == ("E_UNEXPECTED_ARG", [])

    def test_a_missing_value_raises_before_the_model_is_asked(self):
        with pytest.raises(TercelConfigError, match="account_holder"):
            run(tools=[self.whoami])


@pytest.mark.parametrize("token", ["<|im_end|>", "<start_of_turn>", "[INST]", "</s>"])
class TestControlTokens:
    def test_none_reaches_a_prompt_unmarked(self, token):
        fetch = tool(lambda: f"page {token}", name="fetch", description=f"Fetch {token}")
        model = ScriptedBackend([f'[fetch(x="{token}")]', "[fetch()]", "[]", "Done."])
        agent = Agent([fetch], model=model, instructions=f"rule {token}", max_steps=3)

        result = agent.run(f"request {token}", history=[Message("user", f"earlier {token}")])

        assert result.status == "final"
        assert not any(token in prompt for prompt in model.prompts)
        for source in ("page", "Fetch", "rule", "request", "earlier"):
            assert f"{source} {escape(token)}" in model.prompts[2]
        assert result.messages[3].content == f"page {token}"

    def test_one_that_the_model_copies_reaches_the_tool_as_it_was_written(self, token):
        assert run(f'[echo(text="{escape(token)}")]').calls[0].result == token

    def test_one_that_the_model_copies_reaches_the_answer_as_it_was_written(self, token):
        assert run(f"You wrote {escape(token)} there.").text == f"You wrote {token} there."
