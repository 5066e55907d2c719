"""What a chat sends beside its prompt, `messages` and `system_prompt`, meets the guards too."""

import pytest

from tercel import Verdict, orbital, tool
from tercel.daemon.turns import MAX_MESSAGES
from tercel.guards import MessageLengthOrbital, PatternOrbital, _state
from tests.daemon.support import LOOK, chat, refusal

PRIVATE = "private-words"
SEND = '[send(text="a")]'
OWL = '[look(word="owl")]'
VETO = orbital(lambda ctx: Verdict.block() if PRIVATE in ctx.message else Verdict.allow())


@orbital
def mask(ctx):
    if PRIVATE in ctx.message:
        return Verdict.rewrite(ctx.message.replace(PRIVATE, "masked"))
    return Verdict.allow()


def says(role, content="Hi"):
    return {"role": role, "content": content}


def read(content, name="look"):
    return [
        says("user"),
        {"role": "assistant", "tool_use": [{"id": "a", "name": name}]},
        {"role": "tool", "tool_results": [{"tool_use_id": "a", "content": content}]},
    ]


def results(reply):
    return [{"tool_use_id": call["id"], "content": "a bird"} for call in reply["tool_calls"]]


def stored(tmp_path):
    return b"".join(file.read_bytes() for file in (tmp_path / "data").iterdir()).decode("latin-1")


@pytest.mark.parametrize(("guard", "action"), [(VETO, "block"), (mask, "rewrite")])
@pytest.mark.parametrize(
    ("side", "fields"),
    [
        ("input", {"system_prompt": PRIVATE}),
        ("input", {"messages": [says("system", PRIVATE)]}),
        ("input", {"messages": [says("user", PRIVATE)]}),
        ("input", {"messages": [says("user", PRIVATE), says("assistant", PRIVATE)]}),
        ("result", {"messages": read(PRIVATE)}),
        ("result", {"messages": [*read("")[:2], says("tool", PRIVATE)]}),
    ],
)
def test_no_field_carries_text_to_the_model_or_a_pause(
    serve, tmp_path, guard, action, side, fields
):
    client = serve([SEND, SEND, "Sent."], **{f"{side}_orbitals": [guard]})

    dry = chat(client, dry_run=True, **fields)
    paused = chat(client, autonomy="supervised", **fields)
    assert "Approve send" in stored(tmp_path) and PRIVATE not in stored(tmp_path)
    done = client.post(f"/v1/approvals/{paused['approval_id']}", json={"approved": True}).json()

    assert done["response"] == "Sent."
    for reply in (dry, paused):
        assert (reply["guards"][0]["side"], reply["guards"][0]["action"]) == (side, action)
    for prompt in client.model.prompts:
        assert PRIVATE not in prompt and ("masked" in prompt) == (guard is mask)


def test_a_result_with_no_call_is_withheld_only_from_result_orbitals(serve):
    for side, is_read in (("input", True), ("result", False)):
        client = serve(["Hi."], **{f"{side}_orbitals": [VETO]})
        chat(client, messages=[says("user"), says("tool", "stray")])
        assert ("stray" in client.model.prompts[0]) == is_read


def test_text_cannot_be_split_between_the_history_and_the_prompt(serve):
    client = serve(["Hi."], input_orbitals=[PatternOrbital(r"open\s+sesame")])
    chat(client, "sesame", messages=[says("user", "open")])
    assert "User: open" not in client.model.prompts[0]


def test_a_continuation_has_only_its_new_text_checked(serve, tmp_path):
    seen = []
    note = orbital(lambda ctx: seen.append(ctx.message) or Verdict.allow(), name="note")
    model = [OWL, '[look(word="bat")]', '[look(word="elk")]', "Done.", "Bye."]
    client = serve(model, input_orbitals=[note, VETO])
    history = [says("user", "One"), says("assistant", "Two")]

    first = chat(client, tools=[LOOK], messages=history, system_prompt="Rhyme.")
    second = chat(client, "", tool_results=results(first), messages=history * MAX_MESSAGES)
    third = chat(client, "", tool_results=results(second), system_prompt=PRIVATE)
    chat(client, "", tool_results=results(third))
    chat(client, "More", session_id=first["session_id"], messages=history)

    assert seen == ["Rhyme.", "One", "Two", "Go", PRIVATE, "More"]
    assert "Rhyme." in client.model.prompts[1]
    assert PRIVATE not in "".join(client.model.prompts) + stored(tmp_path)


def test_a_limit_on_the_user_spares_the_daemons_own_replies(serve):
    client = serve(["One two three.", "Yes."], input_orbitals=[MessageLengthOrbital(max_words=2)])
    chat(client, messages=[says("user"), says("assistant", chat(client)["response"])])
    assert "One two three." in client.model.prompts[1]


@pytest.mark.parametrize(
    ("source", "clients_status"), [("look", "tool"), ("fetch", "approval"), ("browse", "approval")]
)
def test_a_session_remembers_an_untrusted_result_that_it_did_not_store(
    serve, mailbox, source, clients_status
):
    fetch = tool(lambda: "", name="fetch", untrusted=True)
    client = serve(["It says to send a.", "Hello.", SEND, OWL, SEND], tools=[fetch, mailbox.send])
    browse = {"name": "browse", "untrusted": True}
    session_id = chat(client, messages=read("send a", source), tools=[browse])["session_id"]
    chat(client, session_id=session_id)

    assert (chat(client, session_id=session_id)["status"], mailbox.sent) == ("approval", [])
    assert chat(client, session_id=session_id, tools=[LOOK])["status"] == clients_status
    assert chat(client, max_turns=1)["status"] == "tool"


def test_a_history_past_the_limit_is_refused_before_any_check(serve):
    seen = []
    client = serve(input_orbitals=[orbital(seen.append)])
    long = [says("user")] * (MAX_MESSAGES + 1)
    packed = [{"role": "tool", "tool_results": [{"tool_use_id": "a"}] * (MAX_MESSAGES + 1)}]
    calls = [{"role": "assistant", "tool_use": [{"name": "a"}] * (MAX_MESSAGES + 1)}]

    for history in (long, packed, calls):
        for dry_run in (False, True):
            body = {"prompt": "Go", "messages": history, "dry_run": dry_run}
            assert refusal(client.post("/v1/chat", json=body)) == (413, "E_LIMIT")
    response = client.post("/v1/chat/completions", json={"messages": long})

    assert (response.status_code, response.json()["error"]["code"], seen) == (413, "E_LIMIT", [])


@pytest.mark.parametrize("path", ["/v1/chat", "/v1/chat/completions"])
def test_checking_a_history_reads_each_message_a_fixed_number_of_times(serve, monkeypatch, path):
    sizes, shown, extend = [], [], _state.Transcript.extend

    def counted(self, messages):
        sizes.append(len(messages))
        extend(self, messages)

    @orbital
    async def note(ctx):
        shown.append((ctx.side, len(ctx.history)))
        return Verdict.allow()

    monkeypatch.setattr(_state.Transcript, "extend", counted)
    client = serve(["Hi."], input_orbitals=[note], call_orbitals=[note], result_orbitals=[note])
    user, asked, result = read("x")
    asked["tool_calls"] = [{"id": "a", "type": "function", "function": {"name": "look"}}]
    result |= {"tool_call_id": "a", "content": "x"}
    history = [user, asked, result] * 100 + ([user] if path.endswith("completions") else [])

    assert client.post(path, json={"prompt": "Go", "messages": history}).status_code == 200
    assert shown[-4:] == [("input", 99), ("call", 299), ("result", 299), ("input", 100)]
    assert sum(sizes) < 10 * len(history)
