import asyncio
from contextlib import contextmanager

import pytest
from starlette.testclient import TestClient

from tercel import Agent, guards
from tercel.cli import main
from tercel.client import AsyncHawkClient, BadRequestError, HawkAPIError, HawkClient, NotFoundError
from tercel.daemon import create_app
from tercel.memory import Memory
from tercel.memory import NotFoundError as NotInMemory
from tercel.testing import ScriptedBackend
from tests.daemon.support import AUTH, KEY, on_a_socket
from tests.memory.doubles import contents


@pytest.fixture
def app(tmp_path, encoder):
    agent = Agent(model=ScriptedBackend([]), encoder=encoder)
    return create_app(agent, database=tmp_path / "t.db", api_key=KEY)


@contextmanager
def client_of(app):
    with on_a_socket(app) as http, HawkClient(str(http.base_url), KEY) as client:
        yield client


def test_the_clients_reach_the_memory_in_the_daemons_database(app, tmp_path, encoder):
    async def recall(url):
        async with AsyncHawkClient(url, KEY) as client:
            return await client.recall("automobile", scope="a&b")

    with client_of(app) as client:
        car = client.remember("The car is blue", tags=["x"], scope="a&b")
        bay = client.remember("Bay 7", "fact", scope="a&b")
        edge = client.link(car.id, bay.id, "part_of", scope="a&b")

        assert contents(asyncio.run(recall(client.base_url))) == ["The car is blue", "Bay 7"]
        assert client.subgraph(bay.id, scope="a&b").edges == [edge]
        assert client.browse(limit=1, scope="a&b").nodes == [bay]
        with pytest.raises(HawkAPIError, match="cycle") as caught:
            client.link(bay.id, car.id, "part_of", scope="a&b")
        assert caught.value.status_code == 409
        with pytest.raises(NotFoundError):
            client.forget(car.id)
        client.unlink(edge.id, scope="a&b")
        client.forget(car.id, erase=True, scope="a&b")
    with Memory(tmp_path / "t.db", encoder=encoder) as memory:
        assert contents(memory.browse(scope="a&b")) == ["Bay 7"]


def test_a_request_needs_the_key_and_sound_fields(app):
    with TestClient(app, headers=AUTH) as http:
        replies = [
            http.get("/v1/memory/graph", headers={"Authorization": "Bearer wrong"}),
            http.get("/v1/memory/graph?limit=1001"),
            http.get("/v1/memory/graph?scoep=ada"),
            http.get("/v1/memory/graph?scope="),
            http.post("/v1/memory/remember", json={"content": "x", "scoep": "ada"}),
            http.post("/v1/memory/remember", json={"content": "x" * 20_001}),
        ]

        assert [reply.status_code for reply in replies] == [401, 400, 400, 400, 400, 413]
        assert http.get("/v1/memory/scopes").json() == {}
        assert "/v1/memory/recall" in http.get("/openapi.json").json()["paths"]


def test_a_session_keeps_its_scope_through_a_pause(tmp_path, local):
    model = ScriptedBackend(['[remember(content="The car is blue")]', "Blue.", "No idea."])
    agent = Agent(local.tools(), model=model, memory=local, call_orbitals=[guards.ask()])

    with client_of(create_app(agent, database=tmp_path / "t.db", api_key=KEY)) as client:
        first, second = (client.create_session(metadata={"memory_scope": "ada"}) for _ in "12")
        client.answer_approval(client.chat("Note it", session_id=first.id).approval_id, True)
        client.chat("My automobile?", session_id=second.id)
        client.chat("My automobile?")

        assert contents(client.browse(scope="ada")) == ["The car is blue"]
    assert ["car is blue" in prompt for prompt in model.prompts] == [False, True, False]


def test_serve_gives_the_agent_the_tools_and_recall(tmp_path, monkeypatch):
    served = []
    monkeypatch.setattr("tercel.daemon.run", lambda app, *_: served.append(app))

    assert main(["serve", "--memory", "--port", "0", "--db", str(tmp_path / "t.db")]) == 0
    daemon = served[0].state.daemon
    names = [tool.name for tool in daemon.agent.tools]
    assert names == ["remember", "update_fact", "recall", "forget"]
    assert daemon.agent.memory is daemon.memory
    assert daemon.memory._database is daemon.database


def test_a_session_with_a_bad_scope_is_refused(tmp_path):
    app = create_app(Agent(model=ScriptedBackend([])), database=tmp_path / "t.db", api_key=KEY)
    with client_of(app) as client, pytest.raises(BadRequestError, match="scope"):
        client.create_session(metadata={"memory_scope": ""})


def test_one_except_serves_a_memory_here_and_a_daemons(app, tmp_path, encoder):
    with client_of(app) as client, Memory(tmp_path / "t.db", encoder=encoder) as memory:
        for place in (memory, client):
            with pytest.raises(NotInMemory) as caught:
                place.forget("nothing")
            assert caught.value.code == "E_NOT_FOUND"
