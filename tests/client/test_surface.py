import inspect
from unittest.mock import create_autospec

import pytest

import tercel.client as sdk
from tercel.client._requests import ChatOptions
from tests.backends.stub import whole
from tests.client.support import CHAT, HEALTH


def surface(kind):
    members = {name: getattr(kind, name) for name in dir(kind) if not name.startswith("_")}
    members.pop("aclose", None)
    return {
        name: (inspect.signature(member).parameters if callable(member) else None, member.__doc__)
        for name, member in members.items()
    }


@pytest.mark.parametrize("name", ["HawkClient", "StreamReader", "RemoteAgent"])
def test_twins_have_the_same_methods(name):
    blocking, twin = getattr(sdk, name), getattr(sdk, f"Async{name}")

    assert surface(blocking) == surface(twin)
    assert inspect.signature(blocking) == inspect.signature(twin)
    assert not any(inspect.iscoroutinefunction(member) for member in vars(blocking).values())


def test_every_method_of_the_async_client_can_be_awaited():
    plain = {
        name
        for name, member in vars(sdk.AsyncHawkClient).items()
        if inspect.isfunction(member) and not inspect.iscoroutinefunction(member)
    }

    assert plain == {"chat_stream", "answer_approval_stream"}  # These serve `async with` too.


def test_methods_describe_themselves_to_help_and_to_mocks():
    assert inspect.signature(sdk.HawkClient.chat).return_annotation == "ChatResponse"
    with pytest.raises(TypeError, match="session_id"):
        create_autospec(sdk.HawkClient, instance=True).messages()


def test_every_field_of_a_request_is_an_option():
    assert {"prompt", *ChatOptions.__annotations__} == set(sdk.ChatRequest.model_fields)


def test_the_client_needs_only_httpx2_and_pydantic(python, stub):
    stub.on("/v1/chat", whole(CHAT))
    stub.on("/v1/health", whole(HEALTH))
    program = """
        import sys

        ALLOWED = {"tercel", *sys.stdlib_module_names}
        ALLOWED |= {"httpx2", "httpcore2", "h11", "anyio", "idna", "truststore"}
        ALLOWED |= {"pydantic", "pydantic_core", "annotated_types"}
        ALLOWED |= {"typing_extensions", "typing_inspection"}

        class NothingElse:
            def find_spec(self, name, *_):
                if name.partition(".")[0] not in ALLOWED and not name.startswith("_sysconfig"):
                    raise ModuleNotFoundError(name, name=name)

        sys.meta_path.insert(0, NothingElse())
        import asyncio
        from tercel.client import *

        async def main():
            async with AsyncHawkClient(sys.argv[1]) as client:
                print((await client.chat("Tide?", tools=[{"name": "tide"}])).response)

        asyncio.run(main())
        with HawkClient(discover(sys.argv[1], ports=()).base_url) as client:
            print(RemoteAgent(client).chat_stream("Tide?").collect_text())
        print(*{name.split(".")[1] for name in sys.modules if name.startswith("tercel.")})
    """

    *replies, parts = python(program, stub.url).stdout.splitlines()

    assert replies == [CHAT["response"]] * 2
    public = {part for part in parts.split() if not part.startswith("_")}
    assert public == {"client", "errors", "messages", "tools", "wire"}
