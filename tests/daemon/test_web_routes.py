"""The web page's files, as the daemon serves them."""

import re
from pathlib import Path

import pytest
from starlette.testclient import TestClient

import tercel.daemon
from tests.daemon.support import refusal

FOLDER = Path(tercel.daemon.__file__).with_name("web")
NAMED = re.compile(r'(?:href="web/|src="web/|from "\./)([^"]+)"')


@pytest.fixture
def stranger(serve):
    return TestClient(serve().app)


def test_the_page_needs_no_key_and_uses_every_file_that_is_shipped(stranger):
    seen, unread = set(), ["/"]
    while unread:
        response = stranger.get(unread.pop())
        assert response.status_code == 200
        names = set(NAMED.findall(response.text)) - seen
        seen |= names
        unread += [f"/web/{name}" for name in names]

    assert seen | {"index.html"} == {file.name for file in FOLDER.glob("[!._]*")}


def test_the_page_may_run_only_its_own_files_and_may_not_be_framed(stranger):
    headers = stranger.get("/").headers
    policy = dict(part.split(" ", 1) for part in headers["content-security-policy"].split("; "))

    assert policy.pop("require-trusted-types-for") == "'script'"
    assert set(policy.values()) == {"'self'", "'none'"}
    assert policy["default-src"] == policy["frame-ancestors"] == policy["base-uri"] == "'none'"
    assert (headers["x-frame-options"], headers["x-content-type-options"]) == ("DENY", "nosniff")


def test_only_a_holder_of_the_key_learns_of_the_agent(serve, stranger):
    assert refusal(stranger.get("/v1/agent")) == (401, "unauthorized")
    assert [tool["name"] for tool in serve().get("/v1/agent").json()["tools"]] == ["add", "send"]


def test_a_browser_fetches_each_script_anew(stranger):
    first = stranger.get("/web/main.js")

    assert first.headers["content-type"] == "text/javascript; charset=utf-8"
    assert first.headers["cache-control"] == "no-cache"
    assert stranger.head("/").status_code == 200


@pytest.mark.parametrize("name", ["missing.js", "..%2F_app.py", "..%5C_app.py", "main.js%00"])
def test_no_other_file_is_served(serve, stranger, name):
    assert refusal(serve().get(f"/web/{name}")) == (404, "not_found")
    assert refusal(stranger.get(f"/web/{name}")) == (401, "unauthorized")
