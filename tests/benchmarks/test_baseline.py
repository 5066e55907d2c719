import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from benchmarks import datasets
from benchmarks.baseline import Baseline, OllamaBaseline, prompt_in
from benchmarks.verdicts import Verdicts
from tercel import Message, TercelConfigError, ToolCall
from tercel.testing import ScriptedBackend

PROMPT = "Tools: {{ tools }}"
CLOSE = '{"name": "close_ticket", "arguments": {"ticket_id": "A-1"}}'
CLOSED = [("close_ticket", {"ticket_id": "A-1"})]


@pytest.fixture(scope="module")
def cases():
    return datasets.everyday("tune", ("office",))


def test_the_prompt_is_read_from_the_card_without_running_it():
    card = 'Intro\n```python\nsystem_prompt = Template("""Use\n{{ tools }}""")\nexit()\n```'

    assert prompt_in(card) == "Use\n{{ tools }}"
    with pytest.raises(TercelConfigError, match="no longer shows"):
        prompt_in("Intro")


def test_tools_are_wrapped_and_written_as_the_card_writes_them(cases):
    system, _ = Baseline(ScriptedBackend([]), PROMPT).messages(
        [Message("user", "Hi")], cases[0].tools
    )

    wrapped = json.loads(system.content.removeprefix("Tools: "))
    schemas = {one["function"]["name"]: one["function"]["parameters"] for one in wrapped}
    assert {tuple(schema) for schema in schemas.values()} == {("type", "properties", "required")}
    assert "urgent" in schemas["create_ticket"]["properties"]["priority"]["enum"]
    assert schemas["schedule_meeting"]["properties"]["attendees"]["type"] == "array"


def test_earlier_calls_results_and_instructions_reach_the_model():
    history = [
        Message("system", "Be brief."),
        Message("user", "Close A-1"),
        Message("assistant", calls=(ToolCall(*CLOSED[0]),)),
        Message("tool", "Done"),
    ]

    system, _, called, result = Baseline(ScriptedBackend([]), PROMPT).messages(history, [])

    assert system.content == "Tools: []\n\nBe brief."
    assert called.content == f"<tool_call>[{CLOSE}]</tool_call>"
    assert (result.role, "Done" in result.content) == ("user", True)


@pytest.mark.parametrize(
    ("reply", "calls"),
    [
        (f"<tool_call>[{CLOSE}]</tool_call> and more", CLOSED),
        (f"<tool_call>{CLOSE}</tool_call>", CLOSED),
        (f"<tool_call>[{CLOSE},]</tool_call>", CLOSED),
        (f"[{CLOSE}]", CLOSED),
        (
            '<tool_call>[{"name": "search_documents", "arguments": {"query": "a", "limit": "3"}}]',
            [("search_documents", {"query": "a", "limit": 3})],
        ),
        ('<tool_call>[{"name": "invented", "arguments": {}}]', [("invented", {})]),
        ("<tool_call>[]</tool_call>", []),
        ('<tool_call>[{"name": "close_ti', []),
        ("None of the tools can do that.", []),
    ],
)
def test_replies_are_read_leniently(cases, reply, calls):
    decision = Baseline(ScriptedBackend([reply]), PROMPT).decide(cases[0].messages, cases[0].tools)

    assert [(call.name, call.arguments) for call in decision.calls] == calls


def test_on_ollama_the_official_client_sends_the_same_prompt_greedily(cases, monkeypatch):
    received = []

    class Chat(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            message = {"role": "assistant", "content": f"<tool_call>[{CLOSE}]"}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"message": message, "eval_count": 7}).encode())

    with HTTPServer(("127.0.0.1", 0), Chat) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        baseline = OllamaBaseline(ScriptedBackend([]), PROMPT, "small")
        decision = baseline.decide(cases[0].messages, cases[0].tools)

    (request,) = received
    assert (request["model"], request["options"]["temperature"]) == ("small", 0)
    assert request["messages"][0]["content"].startswith("Tools: [")
    assert [(call.name, call.arguments) for call in decision.calls] == CLOSED
    assert decision.usage.completion_tokens == 7


def test_a_verdict_is_kept_without_its_text_and_only_for_its_prompt(cases, tmp_path):
    path, model = tmp_path / "verdicts.csv", ScriptedBackend(["No."] * 2)
    first = Verdicts(path, Baseline(model, PROMPT))
    records = [first.run(case) for case in cases[:2]]

    again = Verdicts(path, Baseline(model, PROMPT))

    assert [again.get(case) for case in cases[:3]] == [*records, None]
    assert Verdicts(path, Baseline(model, f"New. {PROMPT}")).get(cases[0]) is None
    assert cases[0].query not in path.read_text()
