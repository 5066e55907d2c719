"""A forgotten fact is kept from the model, and an erased one leaves the files."""

import subprocess
import sys

import pytest
from starlette.testclient import TestClient

from tercel import Agent, Message, TercelConfigError, ToolCall, guards
from tercel.cli import main
from tercel.daemon import create_app
from tercel.memory import Memory
from tercel.testing import ScriptedBackend
from tests.daemon.support import AUTH, KEY, LOOK, chat, messages, new_session, refusal
from tests.storage.test_scrubbing import READ

FACT = "My locker code is 4471"
REMEMBER, FORGET = f'[remember(content="{FACT}")]', '[forget(topic="locker code")]'
OPEN = '[unlock(pin="4471")]'


def unlock(pin: str) -> str:
    """Open a lock."""
    return f"Opened with {pin}"


def talk(agent, *requests, history=()):
    for request in requests:
        history = agent.run(request, history=history).messages
    return history


def turn(request, reply="Done.", **arguments):
    call = Message("assistant", calls=(ToolCall("use", arguments, "c"),))
    step = [call, Message("tool", "ok", call_id="c")] if arguments else []
    return [Message("user", request), *step, Message("assistant", reply)]


@pytest.mark.parametrize("recalls", [True, False], ids=["memory=", "only its tools"])
def test_a_forgotten_fact_leaves_the_prompt_and_other_turns_stay(local, recalls):
    model = ScriptedBackend([REMEMBER, "Sunny.", OPEN, FORGET, "Which code?"])
    agent = Agent([unlock, *local.tools()], model=model, memory=local if recalls else None)

    history = talk(
        agent, f"Remember {FACT}", "Weather in Oslo?", "Open it", "Forget my locker code", "Open it"
    )

    assert "4471" in model.prompts[3] and "4471" not in model.prompts[4]
    assert "Weather in Oslo?" in model.prompts[4]
    assert "4471" in str(history)


def test_the_next_step_of_the_turn_that_forgets_does_not_read_it(local):
    local.remember(FACT)
    model = ScriptedBackend([FORGET, "It is gone."])

    Agent(local.tools(), model=model, memory=local, max_steps=2).run("Forget my locker code")

    assert ["4471" in prompt for prompt in model.prompts] == [True, False]


@pytest.mark.parametrize("erase", [False, True])
def test_a_fact_that_the_program_forgets_leaves_the_prompt(local, erase):
    model = ScriptedBackend([REMEMBER, "Which code?"])
    agent = Agent(local.tools(), model=model)
    history = talk(agent, f"Remember {FACT}")

    local.forget(local.browse().nodes[0].id, erase=erase)
    talk(agent, "Open my locker", history=history)

    assert "4471" not in model.prompts[1]


def test_a_value_that_was_recalled_into_a_call_goes_with_its_fact(local):
    node, model = local.remember(FACT), ScriptedBackend([OPEN, "Which code?"])
    agent = Agent([unlock], model=model, memory=local)
    history = talk(agent, "Open my locker")

    local.forget(node.id)
    talk(agent, "Again", history=history)

    assert ["4471" in prompt for prompt in model.prompts] == [True, False]


@pytest.mark.parametrize(
    ("fact", "earlier", "is_shown"),
    [
        (FACT, turn("4471 opens the locker"), False),
        ("Rent is 1,420", turn("Pay what I owe", amount=1420), False),
        ("Zoë lives in Malmö", turn("Where is she?", "In Malmo."), False),
        ("My wifi password is sunflower", turn("Get online", key="sunflower"), False),
        ("Zoë lives in Tromsø", turn("Weather in Tromsø", city="Tromsø"), True),
        ("My passport ends in 2027", turn("Book 5 January", day="2027-01-05"), True),
        ("I like jazz", turn("Play some jazz", genre="jazz"), True),
    ],
)
def test_only_turns_that_tell_the_fact_are_left_out(local, fact, earlier, is_shown):
    model = ScriptedBackend([f"[remember(content={fact!r})]", f"[forget(topic={fact!r})]", "Hi."])
    agent = Agent(local.tools(), model=model)

    talk(agent, "Forget that", "Hello", history=[*talk(agent, "Note it"), *earlier])

    assert (earlier[0].content in model.prompts[-1]) == is_shown


def test_the_user_may_tell_a_forgotten_fact_anew(local):
    model = ScriptedBackend([REMEMBER, FORGET, "I see.", OPEN])

    talk(Agent([unlock, *local.tools()], model=model), "Note it", "Forget it", FACT, "Open it")

    assert model.prompts[-1].count("4471") == 1


@pytest.fixture
def served(database_url, encoder):
    """A daemon whose agent has a memory in the same database."""
    with Memory(database_url, encoder=encoder) as memory:
        model = ScriptedBackend(lambda prompt: client.replies.pop(0))
        tools, asking = [unlock, *memory.tools()], [guards.ask("unlock")]
        agent = Agent(tools, model=model, memory=memory, call_orbitals=asking)
        with TestClient(
            create_app(agent, database=database_url, api_key=KEY), headers=AUTH
        ) as client:
            client.memory, client.model, client.replies = memory, model, []
            yield client


def say(client, prompt, reply, session=None, **options):
    client.replies.append(reply)
    return chat(client, prompt, session_id=session, **options)["session_id"]


def test_forgetting_reaches_every_session_of_its_scope_and_no_other(served):
    adas = served.post("/v1/sessions", json={"metadata": {"memory_scope": "ada"}}).json()["id"]
    own = say(served, "Weather in Oslo?", "Sunny.")
    for session in (own, adas):
        say(served, f"{FACT}, by the way", "I see.", session)
    say(served, "Note it", REMEMBER)

    say(served, "Forget my locker code", FORGET)
    for session in (own, adas):
        say(served, "Open my locker", "Which code?", session)

    assert ["4471" in prompt for prompt in served.model.prompts[-2:]] == [False, True]
    assert "Weather in Oslo?" in served.model.prompts[-2]
    assert "4471" in str(messages(served, own))


def test_a_clients_open_call_is_left_out_with_its_turn(served):
    session = say(served, FACT, '[look(word="4471")]', tools=[LOOK])
    served.memory.forget(served.memory.remember(FACT).id)

    say(served, "Hello", "Hi.", session)

    assert not any(text in served.model.prompts[-1] for text in ("4471", "sent no result"))


def test_a_dry_run_recalls_from_its_sessions_scope(served):
    served.memory.remember(FACT)
    served.memory.remember("My locker code is 9000", scope="ada")
    adas = served.post("/v1/sessions", json={"metadata": {"memory_scope": "ada"}}).json()["id"]

    say(served, "My locker code?", "Hm.", adas, dry_run=True)

    assert "9000" in served.model.prompts[0] and "4471" not in served.model.prompts[0]
    assert messages(served, adas) == []
    unknown = {"prompt": "Hi", "dry_run": True, "session_id": "gone"}
    assert refusal(served.post("/v1/chat", json=unknown)) == (404, "session_not_found")


@pytest.mark.parametrize("at_once", [True, False], ids=["with its turns", "its turns later"])
def test_erasing_takes_earlier_versions_and_offers_the_turns(served, tmp_path, at_once):
    def on_disk():
        return subprocess.check_output([sys.executable, "-IS", "-c", READ, tmp_path])

    old = served.memory.remember("My locker code is quokka")
    node = served.memory.remember(FACT, "fact", supersedes=old.id)
    session = say(served, f"Remember {FACT}", REMEMBER, headers={"Idempotency-Key": "k"})
    say(served, "Weather in Oslo?", "Sunny.", session)
    say(served, "Open it", OPEN, session)
    path = f"/v1/memory/forget/{node.id}?erase=true"

    offer = served.get(f"/v1/memory/traces/{node.id}").json()
    if not at_once:
        assert served.delete(path).status_code == 204
        assert served.get(f"/v1/memory/traces/{node.id}").json() == offer | {"versions": []}
    assert served.delete(f"{path}&turns=true").status_code == 204

    assert [one["id"] for one in offer["versions"]] == [old.id]
    assert [one["prompt"] for one in offer["turns"]] == [f"Remember {FACT}", "Open it"]
    kept = messages(served, session)
    assert [call["name"] for one in kept for call in one.get("calls", ())] == ["remember"]
    assert "Weather in Oslo?" in str(kept) and "is 4471" not in str(kept)
    assert served.get(f"/v1/sessions/{session}").json()["name"] == ""
    assert served.get("/v1/approvals").json() == served.memory.browse().nodes == []
    assert served.get(f"/v1/memory/traces/{node.id}").json() == {"versions": [], "turns": []}
    again = served.post(
        "/v1/chat",
        json={"prompt": f"Remember {FACT}", "session_id": None},
        headers={"Idempotency-Key": "k"},
    )
    assert refusal(again) == (409, "idempotency_incomplete")
    assert not any(text in on_disk() for text in (b"is 4471", b'"4471', b"quokka"))


def test_forgetting_reaches_the_sessions_of_a_daemon_with_another_database(local, tmp_path):
    model = ScriptedBackend(["I see.", "Which code?"])
    app = create_app(Agent(model=model, memory=local), database=tmp_path / "t.db", api_key=KEY)
    with TestClient(app, headers=AUTH) as client:
        session = chat(client, FACT, session_id=new_session(client))["session_id"]
        local.forget(local.remember(FACT).id)
        chat(client, "Open my locker", session_id=session)

    assert "4471" not in model.prompts[1]


def test_the_command_lists_the_turns_that_an_erased_fact_leaves(served, database_url, capsys):
    session = say(served, f"Remember {FACT}", REMEMBER)
    words = [
        "memory",
        "forget",
        served.memory.browse().nodes[0].id,
        "--erase",
        "--db",
        database_url,
    ]

    assert main(words) == 0
    out, err = capsys.readouterr()
    assert session in out and "--turns" in err
    assert main([*words, "--turns"]) == 0
    assert "locker" not in str(messages(served, session))


def test_turns_are_not_erased_without_their_fact(local):
    with pytest.raises(TercelConfigError, match="only with their fact"):
        local.forget(local.remember(FACT).id, turns=True)
