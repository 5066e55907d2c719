"""Steps that use the SDK, against a real daemon on loopback."""

import asyncio
from contextlib import ExitStack

import pytest

from tercel import Agent, TercelConfigError, Verdict, orbital
from tercel.client import (
    AsyncHawkClient,
    AsyncRemoteAgent,
    BadRequestError,
    HawkClient,
    RateLimitError,
    RemoteAgent,
    RetryConfig,
    StreamError,
)
from tercel.daemon import create_app
from tercel.testing import ScriptedBackend
from tercel.workflow import Workflow, WorkflowError, WorkflowPaused
from tests.daemon.support import KEY, Mailbox, on_a_socket


@pytest.fixture
def daemon(tmp_path):
    with ExitStack() as stack:

        def start(replies, **options):
            agent = Agent(model=ScriptedBackend(replies), **options)
            app = create_app(agent, database=tmp_path / "daemon.db", api_key=KEY)
            url = str(stack.enter_context(on_a_socket(app)).base_url)
            return stack.enter_context(HawkClient(url, api_key=KEY)), url

        yield start


def test_each_item_has_a_conversation_of_its_own(daemon):
    def echo(prompt):
        return " ".join(word for word in ("cod", "eel") if word in prompt)

    client, url = daemon(echo)
    agent = RemoteAgent(client)

    async def main():
        async with AsyncHawkClient(url, api_key=KEY) as client:
            return await Workflow().map(AsyncRemoteAgent(client)).arun(["cod", "eel"])

    assert Workflow().map(agent, concurrency=1).run(["cod", "eel"]) == ["cod", "eel"]
    assert agent.session_id is None
    assert asyncio.run(main()) == ["cod", "eel"]


def test_a_remote_pause_pauses_the_workflow(daemon):
    mailbox = Mailbox()
    ask = orbital(lambda ctx: Verdict.ask("mail"), name="ask")
    replies = ['[send(text="a"), send(text="b")]', "One went."]
    client, _ = daemon(replies, tools=[mailbox.send], call_orbitals=[ask], max_steps=2)

    def define():
        return Workflow().step("mail", RemoteAgent(client)).step(str.upper)

    with pytest.raises(WorkflowPaused) as caught:
        define().run("Send a and b")
    _, second = caught.value.pending

    assert (second["reason"], second["call"]["arguments"]) == ("mail", {"text": "b"})
    assert define().resume(caught.value.state, approved=[second["id"]]) == "ONE WENT."
    assert mailbox.sent == ["b"]


def test_a_remote_failure_is_not_an_output_and_its_effect_is_not_repeated(daemon):
    sent = []

    def send(text: str) -> str:
        sent.append(text)
        raise OSError("down")

    client, _ = daemon(lambda _: '[send(text="a")]', tools=[send])
    workflow = Workflow().step("mail", RemoteAgent(client)).with_retry(backoff_seconds=0)

    with pytest.raises(WorkflowError, match="down"):
        workflow.run("Send a")
    assert sent == ["a"]


@pytest.mark.parametrize(
    ("error", "backoff", "calls"),
    [
        (OSError("down"), 0, 3),
        (RateLimitError("busy", retry_after=0), 1e6, 3),
        (BadRequestError("wrong"), 0, 1),
        (StreamError("cut", 500), 0, 1),
    ],
)
def test_a_retry_config_sets_the_count_the_waits_and_the_statuses(error, backoff, calls):
    made = []

    def fail(_):
        made.append(1)
        raise error

    config = RetryConfig(max_retries=2, initial_backoff=backoff, max_backoff=backoff)

    with pytest.raises(WorkflowError) as caught:
        Workflow().step(fail).with_retry(config).with_timeout(60).run()
    assert (caught.value.__cause__, len(made)) == (error, calls)


def test_a_retry_config_has_its_own_backoff():
    with pytest.raises(TercelConfigError, match="initial_backoff"):
        Workflow().step(str).with_retry(RetryConfig(), backoff_seconds=1)
