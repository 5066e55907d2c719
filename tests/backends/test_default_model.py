"""The default model through a server's own template: a call, then an answer from its result."""

import json

import pytest

from tercel import Message, Router, Tool
from tercel.backends import OllamaBackend, OpenAIBackend, Request
from tercel.models import DEFAULT_MODEL, GENERIC, fetch_model
from tests.backends import servers

pytestmark = [pytest.mark.model, pytest.mark.servers, pytest.mark.thorough]

KEY = "a-key-for-this-test"
QUESTION = Message("user", "How high is the tide in Brest?")
RESULT = "6.4 metres"
# Ollama runs Go templates, not the Jinja one in the file.
MODELFILE = '''TEMPLATE """{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
<think>

</think>
"""
PARAMETER stop <|im_end|>
'''


def tide(port: str) -> str:
    """Get the tide's height."""
    return RESULT


def reply(backend, *messages, **fields):
    chunks = list(backend.stream(Request(messages=messages, max_tokens=48, **fields)))
    return "".join(chunk.text for chunk in chunks), chunks[-1]


def test_ollamas_template_gives_a_call_under_a_schema_and_then_an_answer(tmp_path):
    program, weights = servers.find("ollama"), fetch_model(DEFAULT_MODEL)
    system = Message("system", "You can call tide(port), with a name and arguments in JSON.")
    members = {"name": {"enum": ["tide"]}, "arguments": Tool.from_function(tide).parameters}
    schema = {"type": "object", "properties": members, "required": list(members)}
    with (
        servers.ollama(program, weights, tmp_path, "default", MODELFILE) as url,
        OllamaBackend("default", url, profile=GENERIC, timeout=900) as backend,
    ):
        call, _ = reply(backend, system, QUESTION, schema=schema)
        result = Message("user", f"Result: {RESULT}. Reply in one sentence.")
        answer, last = reply(backend, system, QUESTION, Message("assistant", call), result)

    assert json.loads(call) == {"name": "tide", "arguments": {"port": "Brest"}}
    assert ("6.4" in answer, "<" in answer, last.finish) == (True, False, "stop"), answer


def test_llama_servers_tool_calling_gives_a_call_and_then_an_answer(tmp_path):
    program, weights = servers.find("llama-server"), fetch_model(DEFAULT_MODEL)
    options = {"api_key": KEY, "mode": "tools", "timeout": 900, "max_output_tokens": 48}
    with (
        servers.llama_server(program, weights, tmp_path, KEY) as url,
        OpenAIBackend("smollm3", url, **options) as backend,
    ):
        # Grounding would add the router's own, much longer prompt.
        router = Router(backend, grounding=False, max_repairs=0)
        (call,) = router.decide([QUESTION], [tide]).calls
        result = Message("tool", RESULT, call_id=call.id)
        answer = router.decide([QUESTION, Message("assistant", calls=(call,)), result], [tide])

    assert (call.name, call.arguments) == ("tide", {"port": "Brest"})
    assert (answer.kind, "6.4" in answer.text) == ("answer", True), answer
