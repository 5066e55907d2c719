import itertools
import logging

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks
from starlette.testclient import TestClient

from tercel import Agent, TercelConfigError, Verdict, orbital
from tercel.daemon import create_app
from tercel.daemon._middleware import OPEN_PATHS
from tercel.testing import ScriptedBackend
from tests.daemon.support import AUTH, KEY, LOOK, add, chat, messages, refusal

PRIVATE = "private-words"
OPENAI_TURNS = ("/v1/chat/completions", "/v1/responses")


def no_fault_of_the_daemons(context, response, case):
    # A script cannot write whatever call or JSON a generated completion insists on.
    if response.status_code != 502 or case.path not in OPENAI_TURNS:
        return not_a_server_error(context, response, case)
    assert response.json()["error"]["code"] == "E_RETRY_EXHAUSTED"
    return None


TRUTHS = [
    no_fault_of_the_daemons,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]


def app_with(**options):
    agent = Agent([add], model=ScriptedBackend(lambda _: "Hello."))
    return create_app(agent, database="sqlite://", **options)


def test_a_key_is_the_default_and_guards_all_but_the_open_paths():
    app = app_with()
    client, key = TestClient(app), app.state.api_key
    paths = client.get("/openapi.json").json()["paths"]

    for path, method in [(one, method) for one in paths for method in paths[one]]:
        expected = 200 if path in OPEN_PATHS else 401
        assert client.request(method, path).status_code == expected
        assert (paths[path][method].get("security") == []) == (path in OPEN_PATHS)
    assert len(key) >= 43 and key != app_with().state.api_key
    for wrong in (f"Bearer {key[:-1]}", f"Basic {key}", "Bearer é".encode(), "Bearer"):
        assert client.get("/v1/stats", headers={"Authorization": wrong}).status_code == 401
    for right in ({"Authorization": f"bearer {key}"}, {"X-API-Key": key}):
        assert client.get("/v1/stats", headers=right).status_code == 200


def test_the_key_counts_beside_the_token_of_a_proxys_login():
    app = app_with()
    client = TestClient(app, headers={"Authorization": "Bearer of-the-proxy"})

    assert client.get("/v1/stats", headers={"X-API-Key": app.state.api_key}).status_code == 200
    assert client.get("/v1/stats", headers={"X-API-Key": "wrong"}).status_code == 401


@pytest.mark.parametrize(
    "options", [{"api_key": ""}, {"api_key": "a b"}, {"api_key": KEY, "keyless": True}]
)
def test_a_key_that_cannot_work_never_opens_the_daemon(options):
    with pytest.raises(TercelConfigError, match="key"):
        app_with(**options)


def test_a_keyless_daemon_refuses_other_sites_and_other_names():
    app = app_with(keyless=True, allowed_hosts=["chat.test"])
    client = TestClient(app, base_url="http://127.0.0.1:4590")

    def status(**headers):
        return client.post("/v1/chat", content='{"prompt": "Hi"}', headers=headers).status_code

    assert status(Host="rebound.test:4590", Origin="http://rebound.test:4590") == 403
    for origin in ("http://other.test", "http://127.0.0.1:8000", "null"):
        assert status(Origin=origin) == 403
    assert client.get("/v1/sessions").json() == []
    for host in ("127.0.0.1:4590", "localhost:4590", "[::1]:4590", "Chat.test"):
        assert status(Host=host, Origin=f"http://{host}") == 200
    # No socket is opened: a test client only says which address was reached.
    assert refusal(TestClient(app, "http://192.0.2.1").get("/v1/stats")) == (403, "key_required")


def test_with_a_key_a_proxy_works_and_another_site_does_not():
    client = TestClient(app_with(api_key=KEY), "http://127.0.0.1:4590", headers=AUTH)
    page = {"Origin": "https://chat.test"}

    for proxied in ("Host", "X-Forwarded-Host"):
        assert client.get("/v1/stats", headers=page | {proxied: "chat.test"}).status_code == 200
    assert refusal(client.get("/v1/stats", headers=page)) == (403, "origin_not_allowed")


def test_on_loopback_another_name_needs_the_key_even_for_the_open_paths(serve):
    client = serve(live=True, options={"allowed_hosts": ["chat.test"]})
    del client.headers["Authorization"]
    foreign = {"Host": "rebound.test:4590"}

    for path in OPEN_PATHS:
        for wrong in ({}, {"X-API-Key": "wrong"}):
            assert refusal(client.get(path, headers=foreign | wrong)) == (403, "host_not_allowed")
    for headers in ({}, {"Host": "localhost:1"}, {"Host": "chat.test"}, foreign | AUTH):
        assert client.get("/v1/health", headers=headers).status_code == 200
    # No socket is opened: a test client only says which address was reached.
    assert TestClient(client.app, "http://192.0.2.1").get("/", headers=foreign).status_code == 200
    for url in ("http://testserver", "http://test"):
        assert TestClient(client.app, url).get("/v1/health").status_code == 200


def test_blocked_text_is_nowhere_in_the_database(serve, tmp_path):
    veto = orbital(lambda ctx: Verdict.block() if PRIVATE in ctx.message else Verdict.allow())
    sides = dict.fromkeys(("input_orbitals", "output_orbitals", "result_orbitals"), (veto,))
    client = serve(['[look(word="x")]', f"I know {PRIVATE}."], **sides)

    first = chat(client, f"Say {PRIVATE}", {"Idempotency-Key": "1"})
    session_id = first["session_id"]
    (call,) = chat(client, "Look x up", tools=[LOOK], session_id=session_id)["tool_calls"]
    result = {"tool_use_id": call["id"], "content": PRIVATE}
    last = chat(client, "", {"Idempotency-Key": "2"}, tool_results=[result])

    assert (first["status"], last["status"]) == ("blocked", "blocked")
    assert len(messages(client, session_id)) == 6
    assert client.get("/v1/sessions").json()[0]["name"] == "Look x up"
    stored = b"".join(file.read_bytes() for file in (tmp_path / "data").iterdir())
    assert b"Look x up" in stored and PRIVATE.encode() not in stored


def test_a_bug_is_a_500_and_no_log_quotes_the_prompt(serve, caplog):
    def buggy(prompt):
        raise KeyError(prompt)

    caplog.set_level(logging.INFO)
    response = serve(buggy).post("/v1/chat", json={"prompt": PRIVATE})

    assert refusal(response) == (500, "internal_error")
    assert "KeyError" in caplog.text and PRIVATE not in caplog.text + response.text


@pytest.mark.slow
def test_generated_requests_get_only_what_the_document_promises():
    api = schemathesis.openapi.from_asgi("/openapi.json", app_with(api_key=KEY))
    operations = [found.ok() for found in api.get_all_operations()]
    unhurried = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))

    for operation, mode in itertools.product(operations, schemathesis.GenerationMode):
        is_turn = operation.path in ("/v1/chat", *OPENAI_TURNS)

        @settings(unhurried, max_examples=30 if is_turn else 5)
        @given(operation.as_strategy(generation_mode=mode))
        def send(case):
            case.call_and_validate(headers=AUTH, checks=TRUTHS)

        if mode == schemathesis.GenerationMode.POSITIVE or operation.method == "post":
            send()
    assert len(operations) >= 13
    assert {*OPENAI_TURNS, "/v1/models"} <= {operation.path for operation in operations}


def test_full_replies_are_as_the_document_says(serve):
    client = serve(["[add(a=1, b=2)]", "Three."])
    api = schemathesis.openapi.from_dict(client.get("/openapi.json").json())

    def check(method, path, body=None, **ids):
        response = client.request(method, path.format(**ids), json=body)
        assert response.status_code == 200 and response.json()
        api[path][method].validate_response(response)
        return response.json()

    paused = check("POST", "/v1/chat", {"prompt": "Add", "autonomy": "supervised"})
    check("GET", "/v1/approvals")
    check(
        "POST",
        "/v1/approvals/{approval_id}",
        {"approved": True},
        approval_id=paused["approval_id"],
    )
    for path in ("sessions", "sessions/{session_id}", "sessions/{session_id}/messages", "stats"):
        check("GET", f"/v1/{path}", session_id=paused["session_id"])
