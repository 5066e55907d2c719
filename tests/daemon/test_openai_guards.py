"""The served agent's guards hold on the OpenAI route, whatever history a client sends."""

# ruff: noqa: F811 (the imported fixtures are parameters too)

import json

import pytest

from tercel import Verdict, orbital, tool
from tercel.guards import (
    DEFAULT_BLOCKED_PLACEHOLDER,
    DEFAULT_REFUSAL,
    CallBudgetOrbital,
    MessageLengthOrbital,
    PatternOrbital,
    TurnLimitOrbital,
    ask,
    deny,
)
from tests.daemon.openai_support import (  # noqa: F401
    LOOK,
    TIDE,
    Capped,
    called,
    complete,
    connect,
    looked_up,
    user,
)

PRIVATE = "private-words"
JSON = {"type": "json_object"}
BOTH = '[look(word="a"), tide(port="Cork")]'


def on_private(verdict):
    return [orbital(lambda ctx: verdict(ctx) if PRIVATE in ctx.message else Verdict.allow())]


VETO = on_private(lambda _: Verdict.block())
MASK = on_private(lambda ctx: Verdict.rewrite(ctx.message.replace(PRIVATE, "masked")))


def assistant(content):
    return {"role": "assistant", "content": content}


@pytest.mark.parametrize(
    "history", [[user(PRIVATE)], [user(PRIVATE), user()], [user(PRIVATE), *looked_up("x")]]
)
def test_a_blocked_request_never_reaches_the_model(connect, complete, history):
    client = connect([], input_orbitals=VETO)

    reply = complete(client, history, tools=[LOOK], tool_choice="required", stop=",")

    assert (reply.message.content, reply.finish_reason) == (DEFAULT_REFUSAL, "content_filter")
    assert (reply.notes["status"], reply.notes["guards"][0]["action"]) == ("blocked", "block")
    assert client.model.prompts == []


@pytest.mark.parametrize(
    ("guard", "stand_in"),
    [
        (VETO, DEFAULT_BLOCKED_PLACEHOLDER),
        (on_private(lambda _: Verdict.respond("No.")), DEFAULT_BLOCKED_PLACEHOLDER),
        (MASK, "masked"),
    ],
)
def test_no_role_carries_text_past_the_input_orbitals(connect, complete, guard, stand_in):
    reports = []
    client = connect(["Hello."], input_orbitals=guard, on_turn=reports.append)
    history = [{"role": role, "content": PRIVATE} for role in ("system", "user", "assistant")]

    reply = complete(client, [*history, {"role": "developer", "content": "Be kind."}, user()])

    (prompt,) = client.model.prompts
    assert PRIVATE not in prompt and f"user: {stand_in}" in prompt and "Be kind." in prompt
    assert (reply.message.content, reply.notes["altered"]) == ("Hello.", [0, 1, 2])
    assert [report.final_action for report in reports] == ["answered"]


def test_limits_on_the_user_spare_the_daemons_own_replies_and_see_the_history(connect, complete):
    limits = [MessageLengthOrbital(max_words=2), TurnLimitOrbital(max_turns=2, reply="Enough.")]
    client, history = connect(lambda _: "One two three.", input_orbitals=limits), []

    for expected in ("One two three.", "One two three.", "Enough."):
        reply = complete(client, [*history, user()])
        assert (reply.message.content, reply.notes["altered"]) == (expected, [])
        history += [user(), assistant(expected)]
    assert complete(client, [user(), assistant("Four five six."), user()]).notes["altered"] == [1]


def test_a_guided_refusal_is_words_whatever_the_client_requires(connect, complete):
    guided = on_private(lambda _: Verdict.block(guidance="Mention the rules."))
    client = connect(['[look(word="a")]', "The rules forbid it."], input_orbitals=guided)

    reply = complete(client, [user(PRIVATE)], tools=[LOOK], tool_choice="required")

    assert (reply.message.content, reply.notes["status"]) == ("The rules forbid it.", "blocked")
    assert "Mention the rules." in client.model.prompts[0]
    assert not called(reply) and PRIVATE not in "".join(client.model.prompts)


@pytest.mark.parametrize(("guard", "stand_in"), [(VETO, "is withheld"), (MASK, "masked")])
def test_results_of_every_turn_pass_the_result_orbitals(connect, complete, guard, stand_in):
    client = connect(["Done."], input_orbitals=VETO, result_orbitals=guard)
    long = "x " * 5000 + PRIVATE  # Past what the model reads of a result.
    history = [user(PRIVATE), *looked_up(PRIVATE), user(), *looked_up(PRIVATE), *looked_up(long)]

    reply = complete(client, history)

    (prompt,) = client.model.prompts
    assert PRIVATE not in prompt and prompt.count(stand_in) >= 2
    assert reply.notes["altered"] == [0, 2, 5, 7]


def test_result_orbitals_read_the_calls_annotations_and_nobody_is_asked_again(connect, complete):
    @orbital
    def label(ctx):
        return Verdict.allow(annotations={"word": ctx.call.arguments["word"]})

    @orbital(reads=["label"])
    def stamp(ctx):
        return Verdict.rewrite(f"{ctx.message} for {ctx.annotations['label']['word']}")

    asked = []
    guards = {"call_orbitals": [label, ask("look")], "result_orbitals": [stamp]}
    client = connect(["Done."], approve=lambda *call: asked.append(call), **guards)

    complete(client, [user(), *looked_up("one", "a"), user(), *looked_up("two", "b")])

    assert "one for a" in client.model.prompts[0] and "two for b" in client.model.prompts[0]
    assert asked == []


@pytest.mark.parametrize("guard", [VETO, [PatternOrbital(PRIVATE, reply=DEFAULT_REFUSAL)]])
@pytest.mark.parametrize("stop", [None, "-words"])
def test_blocked_output_is_never_sent(connect, complete, guard, stop):
    client = connect(["Well, " * 30 + f"it is {PRIVATE} indeed."], output_orbitals=guard)

    reply = complete(client, stop=stop)

    assert "private" not in reply.message.content
    assert reply.message.content.endswith(DEFAULT_REFUSAL)
    assert reply.finish_reason == "content_filter"


def test_a_low_token_cap_cannot_cut_a_secret_short_of_its_pattern(connect, complete):
    card = PatternOrbital(r"\d{4} \d{4} \d{4}", reply=DEFAULT_REFUSAL)
    client = connect(
        Capped(["Use 1234 5678 9012 there.", "One two three."]), output_orbitals=[card]
    )

    secret, plain = complete(client, max_tokens=3), complete(client, max_tokens=2)

    assert "1234" not in secret.message.content and secret.finish_reason == "content_filter"
    assert (plain.message.content, plain.finish_reason) == ("One two ", "length")


def test_output_is_rewritten_or_written_again(connect, complete):
    again = on_private(lambda _: Verdict.block(guidance="Keep it secret."))
    client = connect([f"It is {PRIVATE}.", "It is secret."], output_orbitals=again)

    masked = complete(connect([f"It is {PRIVATE}."], output_orbitals=MASK))

    assert complete(client).message.content == "It is secret."
    assert "Keep it secret." in client.model.prompts[1]
    assert (masked.message.content, masked.finish_reason) == ("It is masked.", "stop")


def test_words_beside_a_call_do_not_escape_the_output_orbitals(connect, complete):
    text = f'I know {PRIVATE}. <tool_call>{{"name": "look", "arguments": {{}}}}</tool_call>'

    reply = complete(connect([text], output_orbitals=VETO), tools=[LOOK])

    assert (called(reply), reply.message.content) == ([("look", {})], None)


def test_json_is_guarded_and_content_always_fits_its_schema(connect, complete):
    def message(guard):
        client = connect([json.dumps({"a": PRIVATE})], output_orbitals=guard)
        found = complete(client, response_format=JSON).message
        return found.content, found.refusal

    assert message(MASK) == ('{"a": "masked"}', None)
    assert message(VETO) == (None, DEFAULT_REFUSAL)
    content, refusal = message(on_private(lambda _: Verdict.rewrite("Not JSON.")))
    assert content is None and "broke its schema" in refusal


@pytest.mark.parametrize(("guard", "words"), [(deny, "not made"), (ask, "a person's approval")])
def test_a_stopped_call_is_not_returned_and_the_reply_says_so(connect, complete, guard, words):
    reports = []
    script = [BOTH, '[look(word="a")]']
    client = connect(script, call_orbitals=[guard("look")], on_turn=reports.append)

    some, none = (complete(client, tools=[LOOK, TIDE]) for _ in script)

    assert (called(some), some.finish_reason) == ([("tide", {"port": "Cork"})], "tool_calls")
    assert (called(none), none.finish_reason) == ([], "content_filter")
    for reply in (some, none):
        assert '"look"' in reply.message.content and words in reply.message.content
    assert reports[1].final_action == "blocked"
    assert client.http.get("/v1/approvals").json() == []


def test_the_agents_approve_function_answers_an_ask(connect, complete):
    guards = {"call_orbitals": [ask("look", "tide")]}
    client = connect([BOTH], approve=lambda call, _: call.name == "look", **guards)

    assert called(complete(client, tools=[LOOK, TIDE])) == [("look", {"word": "a"})]


def test_a_rewritten_call_is_returned_once(connect, complete):
    upper = orbital(lambda ctx: Verdict.rewrite({"word": ctx.call.arguments["word"].upper()}))
    client = connect(['[look(word="a")]', '[look(word="a")]', "Done."], call_orbitals=[upper])

    first = complete(client, tools=[LOOK])
    second = complete(client, [user(), *looked_up("x", "A")], tools=[LOOK])

    assert (called(first), second.message.content) == ([("look", {"word": "A"})], "Done.")


def test_a_budget_counts_the_calls_of_earlier_requests(connect, complete):
    budget = CallBudgetOrbital(per_turn=1, per_conversation=2)
    client, turn = connect(lambda _: '[look(word="b")]', call_orbitals=[budget]), looked_up("x")

    def is_allowed(*history):
        return bool(called(complete(client, history, tools=[LOOK])))

    assert is_allowed(user(), *turn, user())
    assert not is_allowed(user(), *turn)
    assert not is_allowed(user(), *turn, user(), *turn, user())


def test_only_a_result_that_the_agent_distrusts_stops_a_later_call(connect, complete):
    @tool(untrusted=True)
    def look(word: str) -> str:
        """Look a word up."""

    def reply(own):
        client = connect(['[tide(port="Cork")]'], tools=own)
        return complete(client, [user(), *looked_up("x")], tools=[LOOK, TIDE])

    assert called(reply([])) == [("tide", {"port": "Cork"})]
    assert "untrusted" in reply([look]).message.content
