import io
from contextlib import contextmanager

import pytest

from examples import memory_assistant
from tercel import Agent, guards
from tercel.client import discover
from tercel.daemon import create_app
from tercel.memory import Memory
from tercel.testing import ScriptedBackend
from tests.daemon.support import KEY, down, on_a_socket
from tests.memory.doubles import WordEncoder

FACT = "My sister lives in Bergen"
REMEMBER = f'[remember(content="{FACT}")]'


@pytest.fixture(autouse=True)
def own_state(monkeypatch, tmp_path):
    for name in ("HAWK_BASE_URL", "HAWK_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HAWK_STATE_DIR", str(tmp_path / "state"))


@pytest.fixture
def database(tmp_path):
    return tmp_path / "facts.db"


@pytest.fixture
def serving(database, monkeypatch):
    @contextmanager
    def serving(replies, **options):
        model = ScriptedBackend(replies)
        with Memory(database, encoder=WordEncoder()) as memory:
            agent = Agent(memory.tools(), model=model, memory=memory, max_steps=2, **options)
            with on_a_socket(create_app(agent, database=database, api_key=KEY)) as http:
                monkeypatch.setenv("HAWK_BASE_URL", f"{http.base_url}#key={KEY}")
                yield model

    return serving


@pytest.fixture
def talk(monkeypatch, capfd):
    def talk(*lines, user="ada", options=(), status=0):
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        assert memory_assistant.main(["--user", user, *map(str, options)]) == status
        out, errors = capfd.readouterr()
        return [reply.strip() for reply in out.split("> ")[1:-1]], errors

    return talk


def test_a_fact_outlasts_the_daemon_and_stays_its_users_own(serving, talk):
    with serving([REMEMBER, "Noted."]):
        replies, _ = talk("/new", f"Remember that {FACT}")
    assert replies == ["", f'[remember] Remembered. You told me: "{FACT}"\nNoted.']

    with serving(["In Bergen.", "No idea."]) as model:
        assert talk("Where does my sister live?", "/facts")[0] == ["In Bergen.", f"1. {FACT}"]
        assert talk("My sister?", "/facts", user="bob")[0][1] == "Nothing is remembered."
    assert [FACT in prompt for prompt in model.prompts] == [True, False]


def test_a_fact_is_forgotten_by_asking_or_by_its_number(serving, talk):
    script = [REMEMBER, '[remember(content="The code is 12")]', '[forget(topic="sister")]']
    with serving([reply for call in script for reply in (call, "Done.")]):
        said = "Note it", "And this", "Forget my sister"
        replies, _ = talk(*said, "/erase 1", "/facts", "/erase 1", "/facts")

    assert replies[2] == f"[forget] Forgotten: {FACT}\nDone."
    assert replies[3].startswith("The commands are")
    assert replies[4:] == ["1. The code is 12", "Erased: The code is 12", "Nothing is remembered."]


@pytest.mark.parametrize(("answer", "facts"), [("y", f"1. {FACT}"), ("", "Nothing is remembered.")])
def test_a_daemon_that_asks_gets_an_answer(serving, talk, answer, facts):
    with serving([REMEMBER, "Done."], call_orbitals=[guards.ask()]):
        replies, _ = talk("Note it", answer, "/facts")

    assert "Allow it?" in replies[0]
    assert replies[1] == facts


def test_a_failed_turn_does_not_end_the_program(serving, talk):
    with serving(down):
        replies, errors = talk("Hello", "/facts")

    assert "E_BACKEND_UNREACHABLE" in errors
    assert replies[1] == "Nothing is remembered."


def test_options_are_not_dropped_for_a_daemon_that_is_running(serving, talk):
    with serving([]):
        assert "--db other.db cannot reach" in talk(options=["--db", "other.db"], status=1)[1]


def test_it_starts_a_daemon_if_there_is_none_and_stops_it(talk, database, tmp_path, monkeypatch):
    with Memory(database, encoder=WordEncoder()) as memory:
        memory.remember(FACT, scope="ada")
    (recording := tmp_path / "none.jsonl").touch()
    monkeypatch.setenv("TERCEL_ENCODER", str(tmp_path))

    replies, _ = talk("/facts", options=["--db", database, "--model", f"replay:{recording}"])

    assert replies == [f"1. {FACT}"]
    assert discover(ports=()) is None
