"""Approvals and a client's own tools: the two ways in which a turn waits."""

import pytest

from tercel import Verdict, orbital, tool
from tests.daemon.support import LOOK, STREAM, chat, events, messages, refusal, said

SEND = '[send(text="a")]'
OWL = '[look(word="owl")]'
careful = orbital(lambda ctx: Verdict.ask("it costs"), name="careful")


def answer(client, reply, approved=True, **more):
    return client.post(f"/v1/approvals/{reply['approval_id']}", json={"approved": approved}, **more)


def results(reply, content="a bird", **more):
    return [{"tool_use_id": call["id"], "content": content, **more} for call in reply["tool_calls"]]


def test_an_approval_is_listed_and_answered_in_part(serve, mailbox):
    client = serve(
        ['[send(text="a"), send(text="b")]', "One went.", "Bye."], call_orbitals=[careful]
    )

    paused = chat(client)

    assert (paused["status"], mailbox.sent) == ("approval", [])
    (approval,) = client.get("/v1/approvals", params={"session_id": paused["session_id"]}).json()
    assert (approval["id"], approval["calls"][0]["reason"]) == (paused["approval_id"], "it costs")
    assert client.get("/v1/approvals?session_id=other").json() == []
    note = messages(client, paused["session_id"])[-1]
    assert (note["approval_id"], note["guards"]) == (approval["id"], paused["guards"])
    assert [(one["orbital"], one["action"]) for one in note["guards"]] == [("careful", "ask")] * 2

    assert answer(client, paused, ["unknown"]).status_code == 400
    assert answer(client, paused, "yes").status_code == 400
    found = events(answer(client, paused, [approval["calls"][1]["id"]], headers=STREAM).text)

    assert (said(found), mailbox.sent) == ("One went.", ["b"])
    assert found[-1][1]["calls"][0]["error"]["code"] == "E_BLOCKED"
    assert refusal(answer(client, paused)) == (404, "approval_not_found")
    chat(client, session_id=paused["session_id"])
    assert "Approve" not in client.model.prompts[-1]
    assert client.get("/v1/sessions").json()[0]["turns"] == 2


def test_an_approval_works_once_however_many_daemons_are_asked(serve, database_url, mailbox, pool):
    settings = {"database": database_url, "call_orbitals": [careful], "max_steps": 1}
    clients = [serve([SEND], **settings), serve(**settings)]
    paused = chat(clients[0])

    statuses = pool.map(lambda client: answer(client, paused).status_code, clients * 3)

    assert (sorted(statuses), mailbox.sent) == ([200, *[404] * 5], ["a"])


def test_a_prompt_that_fails_leaves_either_kind_of_pause(serve, mailbox):
    client, broken = serve([SEND, OWL, "Sent.", "Seen."]), serve()
    paused, handed = chat(client, autonomy="supervised"), chat(client, tools=[LOOK])

    for reply in (paused, handed):
        body = {"prompt": "Hm", "session_id": reply["session_id"]}
        assert broken.post("/v1/chat", json=body).status_code == 502

    assert (answer(client, paused).json()["response"], mailbox.sent) == ("Sent.", ["a"])
    assert chat(client, "", tool_results=results(handed))["response"] == "Seen."


def test_a_new_prompt_withdraws_the_approval(serve, mailbox):
    client = serve([SEND, "Left."], call_orbitals=[careful])
    paused = chat(client)

    chat(client, "No, leave it", session_id=paused["session_id"])

    assert refusal(answer(client, paused)) == (404, "approval_not_found")
    assert (client.get("/v1/approvals").json(), mailbox.sent) == ([], [])


@pytest.mark.parametrize("autonomy", ["supervised", "0", 0, "unheard-of"])
def test_supervision_asks_before_each_effect_to_the_end_of_the_turn(serve, mailbox, autonomy):
    peek = tool(lambda: "empty", name="peek", side_effects=False)
    model = ["[peek()]", SEND, '[send(text="b")]']
    client = serve(model, tools=[peek, mailbox.send], observe=True, preapproved=["send"])

    first = chat(client, autonomy=autonomy)
    second = answer(client, first).json()

    assert (first["status"], first["calls"][0]["result"]) == ("approval", "empty")
    assert (second["status"], len(second["calls"]), mailbox.sent) == ("approval", 1, ["a"])


def test_no_autonomy_lifts_a_guard(serve, mailbox):
    assert chat(serve([SEND], call_orbitals=[careful]), autonomy="yolo")["status"] == "approval"
    assert mailbox.sent == []


def test_the_loop_of_the_go_sdk_works_without_a_session_id(serve, database_url):
    client = serve([OWL, '[look(word="bat")]', "Both fly."], database=database_url, max_steps=1)

    first = chat(client, "Do owls and bats fly?", tools=[LOOK])
    rounds = [{"role": "assistant", "tool_use": first["tool_calls"]}]
    rounds += [{"role": "tool", "tool_results": results(first)}]
    second = chat(client, "", tools=[LOOK], tool_results=results(first), messages=rounds)
    older = [
        {"tool_call_id": second["tool_calls"][0]["id"], "content": "error: no", "is_error": True}
    ]
    last = chat(
        client, "", tools=[LOOK], messages=[*rounds, {"role": "tool", "tool_result": older}]
    )

    assert [one["finish_reason"] for one in (first, second, last)] == ["tool_calls"] * 2 + ["stop"]
    assert (last["response"], last["session_id"]) == ("Both fly.", first["session_id"])
    stored = [one for one in messages(client, last["session_id"]) if one["role"] == "tool"]
    assert [(one["content"], one["tool_results"][0]["is_error"]) for one in stored] == [
        ("a bird", False),
        ("error: no", True),
    ]
    assert client.model.prompts[-1].count("a bird") == 1
    again = client.post("/v1/chat", json={"tool_results": results(first)})
    assert refusal(again) == (404, "tool_call_not_found")


def test_results_must_match_the_calls(serve):
    client = serve(['[look(word="owl"), look(word="bat")]', "Fine."])
    first = chat(client, tools=[LOOK])
    both = results(first)

    for wrong in (both[:1], [*both, {"tool_use_id": "stray"}]):
        assert client.post("/v1/chat", json={"tool_results": wrong}).status_code == 400
    assert (
        client.post("/v1/chat", json={"tool_results": both, "session_id": "x"}).status_code == 404
    )
    assert client.post("/v1/chat", json={"tool_results": both, "prompt": "x"}).status_code == 400
    assert chat(client, "", tool_results=both[::-1])["response"] == "Fine."


def test_orbitals_check_a_clients_calls_and_results(serve):
    @orbital
    def lower(ctx):
        if ctx.call.arguments["word"] == "bomb":
            return Verdict.block("Not that.")
        return Verdict.rewrite({"word": ctx.call.arguments["word"].lower()}, annotations={"n": 1})

    @orbital(reads=["lower"])
    def mask(ctx):
        return Verdict.rewrite(ctx.message.replace("bird", "*" * ctx.annotations["lower"]["n"]))

    model = ['[look(word="bomb"), look(word="OWL")]', "Fine."]
    client = serve(model, call_orbitals=[lower], result_orbitals=[mask])

    first = chat(client, tools=[LOOK])
    last = chat(client, "", tool_results=results(first))

    assert [call["arguments"] for call in first["tool_calls"]] == [{"word": "owl"}]
    assert first["calls"][0]["error"]["code"] == "E_BLOCKED"
    assert last["calls"][0]["result"] == "a *"
    assert "bird" not in client.model.prompts[-1] + str(messages(client, last["session_id"]))


def test_calls_keep_their_order_and_a_clients_result_is_untrusted(serve, mailbox):
    client = serve(['[send(text="a"), look(word="owl"), send(text="b")]', "Done."])

    first = chat(client, tools=[LOOK])
    assert mailbox.sent == ["a"]
    second = chat(client, "", tool_results=results(first))

    assert (second["status"], second["guards"][0]["orbital"]) == ("approval", "provenance")
    assert (answer(client, second).json()["response"], mailbox.sent) == ("Done.", ["a", "b"])


def test_what_the_daemon_read_cannot_drive_a_clients_tool_unasked(serve):
    fetch = tool(lambda: "look up owl", name="fetch", untrusted=True, side_effects=False)
    client = serve(["[fetch()]", OWL, "Done."], tools=[fetch])

    paused = chat(client, tools=[LOOK])
    handed = answer(client, paused).json()

    assert (paused["status"], paused["tool_calls"]) == ("approval", [])
    assert chat(client, "", tool_results=results(handed))["response"] == "Done."


BROWSE = {"name": "browse", "untrusted": True, "side_effects": False}
PEEK = {"name": "peek", "side_effects": False}


def test_a_result_that_the_client_marks_untrusted_makes_its_effects_ask(serve):
    client = serve(["[browse()]", "[peek()]", OWL, "Done."])

    first = chat(client, tools=[BROWSE, PEEK, LOOK])
    second = chat(client, "", tool_results=results(first))
    paused = chat(client, "", tool_results=results(second))

    assert (second["tool_calls"][0]["name"], paused["tool_calls"]) == ("peek", [])
    assert (paused["status"], paused["guards"][-1]["orbital"]) == ("approval", "provenance")
    assert answer(client, paused).json()["tool_calls"][0]["name"] == "look"


@pytest.mark.parametrize(
    ("browse", "status"),
    [(BROWSE, "approval"), (BROWSE | {"untrusted": False}, "tool"), ({"name": "browse"}, "tool")],
)
def test_an_untrusted_call_counts_within_its_own_step(serve, browse, status):
    client = serve([f"[browse(), {OWL[1:]}"])
    assert chat(client, tools=[browse, LOOK])["status"] == status


def test_the_session_remembers_a_mark_that_later_requests_lack(serve, database_url):
    client = serve(["[browse()]", "Read.", "Hello."], database=database_url)
    first = chat(client, tools=[BROWSE])
    chat(client, "", tool_results=results(first), tools=[{"name": "browse"}])
    chat(client, session_id=first["session_id"])
    other = serve([OWL, OWL], database=database_url)

    assert chat(other, session_id=first["session_id"], tools=[LOOK])["status"] == "approval"
    assert chat(other, tools=[BROWSE, LOOK])["status"] == "tool"


def test_supervision_spares_a_clients_tool_with_no_effects(serve):
    client = serve(["[peek()]", OWL])
    first = chat(client, tools=[PEEK, LOOK], autonomy="supervised")
    assert chat(client, "", tool_results=results(first))["response"].startswith("Approve look")


def test_a_new_prompt_closes_the_calls_that_a_client_left_open(serve):
    client = serve([OWL, "Hello."])
    first = chat(client, tools=[LOOK])

    chat(client, "Forget it", session_id=first["session_id"])

    roles = [one["role"] for one in messages(client, first["session_id"])]
    assert roles == ["user", "assistant", "tool", "user", "assistant"]
    assert client.post("/v1/chat", json={"tool_results": results(first)}).status_code == 404
