import asyncio

import pytest

from tercel import BackendError, CallError, Router, TercelConfigError
from tercel.testing import ScriptedBackend
from tests.routing.doubles import TOOLS, Wishful, Words

SCHEMA = {"name": "wipe", "parameters": {"properties": {"disk": {"type": "integer"}}}}
WIPE = '[wipe(disk="2")]'


def wipe(disk: int):
    pytest.fail("a router runs nothing")


def router(*replies):
    return Router(ScriptedBackend(replies), max_repairs=0)


@pytest.mark.parametrize("tool", [wipe, SCHEMA, {"type": "function", "function": SCHEMA}])
def test_a_decision_holds_coerced_calls_for_any_kind_of_tool(tool):
    decision = router(WIPE).decide("Go", tools=[tool])

    assert decision.kind == "calls"
    assert [(call.name, call.arguments) for call in decision.calls] == [("wipe", {"disk": 2})]
    assert (decision.replies, decision.usage.model_calls) == ((WIPE,), 1)


def test_adecide_takes_a_conversation():
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]

    decision = asyncio.run(router("Hello.").adecide(messages, [wipe]))

    assert (decision.kind, decision.text) == ("answer", "Hello.")


@pytest.mark.parametrize("reply", ["[]", "Hello."])
def test_without_answers_no_prose_is_asked_for_or_given(reply):
    decision = router(reply).decide("Hi", [wipe], answer=False)

    assert (decision.kind, decision.text, decision.usage.model_calls) == ("answer", "", 1)


@pytest.mark.parametrize(("choice", "reply"), [("required", "No."), ("none", WIPE)])
def test_a_reply_against_the_choice_is_refused(choice, reply):
    with pytest.raises(CallError, match="E_BAD_SYNTAX"):
        router(reply).decide("Go", [wipe], choice=choice)


def test_a_failed_backend_raises():
    with pytest.raises(BackendError):
        router().decide("Go", [wipe])


@pytest.mark.parametrize(
    ("text", "options"),
    [("", {}), ([], {}), (None, {}), ("Go", {"choice": "any"}), ("Go", {"choice": "required"})],
)
def test_a_wrong_request_is_the_callers_mistake(text, options):
    with pytest.raises(TercelConfigError):
        router("Hello.").decide(text, **options)


def test_a_request_that_alone_overflows_the_window_is_refused_before_it_is_read():
    class Narrow(Wishful):
        context_tokens = 100

    model, encoder = Narrow("[]"), Words()

    with pytest.raises(BackendError, match="E_CONTEXT_OVERFLOW"):
        Router(model, encoder=encoder).decide("word " * 101, TOOLS)

    assert (model.requests, encoder.encoded) == ([], [])
