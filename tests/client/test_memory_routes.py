import pytest

from tercel import TercelConfigError
from tercel.client import MemoryConfig, NotFoundError
from tests.client.support import CHAT, DONE, refusal, sse

METHODS = {
    "remember": ("A fact",),
    "recall": ("A question",),
    "link": ("a", "b"),
    "unlink": ("a",),
    "subgraph": ("a",),
    "forget": ("a",),
    "browse": (),
}


@pytest.mark.parametrize(
    ("scope", "words"), [("\ud800", "surrogate"), (["a", "b"], "must be text")]
)
def test_a_scope_that_cannot_be_sent_as_it_is_is_refused(client, daemon, scope, words):
    for name, arguments in METHODS.items():
        with pytest.raises(TercelConfigError, match=f"scope .*{words}"):
            getattr(client, name)(*arguments, scope=scope)
    with pytest.raises(TercelConfigError, match="memory_scope"):
        client.create_session(metadata={"memory_scope": scope})
    with pytest.raises(TercelConfigError, match=words):
        MemoryConfig(scope=scope)

    assert daemon.seen == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"project": "\udc80"}, "project holds"),
        ({"type": "\udc80"}, "type holds"),
        ({"limit": "\ud800"}, "limit must be"),
        ({"scope": "a" * 70_000}, "too long"),
    ],
)
def test_any_other_bad_query_is_the_callers_mistake(client, options, words):
    with pytest.raises(TercelConfigError, match=words):
        client.browse(**options)


def test_a_query_carries_text_as_it_is(client, daemon):
    daemon.says({})

    client.browse(scope="Zoë & 😀?", offset=0)

    assert dict(daemon.seen[0].url.params) == {"scope": "Zoë & 😀?", "offset": "0"}


def test_an_agent_starts_each_of_its_sessions_in_its_scope(client, daemon):
    daemon.says({"id": "s1"}, CHAT, CHAT, {"id": "s2"}, sse(DONE))
    agent = client.agent(memory=MemoryConfig(scope="ada"))

    agent.chat("1")
    agent.chat("2")
    agent.reset()
    agent.chat_stream("3").collect()

    start = {"metadata": {"memory_scope": "ada"}}
    first, second, third = ({"prompt": p, "session_id": f"s{n}"} for p, n in ["11", "21", "32"])
    assert daemon.bodies == [start, first, second, start, third]


def test_a_turn_never_falls_back_to_the_shared_scope(client, daemon):
    daemon.says(refusal(404))

    with pytest.raises(NotFoundError):
        client.agent(memory=MemoryConfig(scope="ada")).chat("Remember this")

    assert daemon.routes == ["POST /v1/sessions"]
