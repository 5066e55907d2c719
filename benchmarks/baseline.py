"""What tercel is measured against: the model used as its publisher shows.

The system prompt is read from the model's card, the tools go into it as JSON Schema in OpenAI's
wrapper, and the model decodes freely and greedily. Where there is a choice, the baseline gets the
better of it: its prompt stays cached, it stops at the end of its calls, a reply that the card's
parser cannot read goes to tercel's, and its arguments are coerced as tercel's are.
"""

from __future__ import annotations

import ast
import json
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from jinja2.sandbox import ImmutableSandboxedEnvironment

from tercel import CallError, Decision, Message, TercelConfigError, Tool, ToolCall, Usage
from tercel.backends import Backend, Request
from tercel.routing.parse import parse_reply

CARD = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
BASELINE_MODEL = f"hf:{CARD}:Q4_0"
MAX_TOKENS = 512

_END = "</tool_call>"
_CALLS = re.compile(rf"<tool_call>(.*?)(?:{_END}|\Z)", re.DOTALL)
_TEMPLATE = re.compile(r'system_prompt = Template\((""".*?""")\)', re.DOTALL)


@cache
def publishers_prompt() -> str:
    """The system prompt's Jinja template. It is the publisher's text, so it is not kept here."""
    from huggingface_hub import hf_hub_download

    try:
        card = hf_hub_download(CARD, "README.md", local_files_only=True)
    except FileNotFoundError:
        card = hf_hub_download(CARD, "README.md")
    return prompt_in(Path(card).read_text(encoding="utf-8"))


def prompt_in(card: str) -> str:
    if not (found := _TEMPLATE.search(card)):
        raise TercelConfigError(f"the card of {CARD} no longer shows its prompt for tools.")
    return str(ast.literal_eval(found[1]))


class Baseline:
    """Decides on a backend of its own, which keeps the start of the prompt between requests."""

    def __init__(self, backend: Backend, prompt: str) -> None:
        self._backend = backend
        self._template = ImmutableSandboxedEnvironment().from_string(prompt)

    def decide(self, conversation: Sequence[Message], tools: Sequence[Tool]) -> Decision:
        started = time.perf_counter()
        reply, usage = self._generate(self.messages(conversation, tools))
        calls = tuple(coerced(call, tools) for call in _read(reply, tools))
        usage = replace(usage, latency_ms=(time.perf_counter() - started) * 1000)
        return Decision("calls" if calls else "answer", calls, usage=usage, replies=(reply,))

    def messages(self, conversation: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
        system = [self._template.render(tools=json.dumps([wrapped(tool) for tool in tools]))]
        system += [message.content for message in conversation if message.role == "system"]
        turns = [_as_text(message) for message in conversation if message.role != "system"]
        return [Message("system", "\n\n".join(system)), *turns]

    def _generate(self, messages: list[Message]) -> tuple[str, Usage]:
        request = Request(messages=tuple(messages), max_tokens=MAX_TOKENS, stop=(_END,))
        if self._backend.capabilities.raw:
            prompt = self._backend.render(messages)
            request = replace(request, prompt=prompt, messages=())
        chunks = list(self._backend.stream(request))
        return "".join(chunk.text for chunk in chunks), chunks[-1].usage or Usage()


class OllamaBaseline(Baseline):
    """The same prompt through the official `ollama` client, which reads `OLLAMA_HOST` too."""

    def __init__(self, backend: Backend, prompt: str, model: str) -> None:
        import ollama

        super().__init__(backend, prompt)
        self._client = ollama.Client()
        self._model = model

    def _generate(self, messages: list[Message]) -> tuple[str, Usage]:
        reply = self._client.chat(
            self._model,
            [message.to_dict() for message in messages],
            options={"temperature": 0, "seed": 0, "num_predict": MAX_TOKENS, "stop": [_END]},
        )
        usage = Usage(
            model_calls=1,
            prompt_tokens=reply.prompt_eval_count or 0,
            completion_tokens=reply.eval_count or 0,
        )
        return reply.message.content or "", usage


class ServerPeer:
    """A model on llama-server, with its own template for tools, through the `openai` client."""

    def __init__(self, url: str, key: str) -> None:
        from openai import OpenAI

        self._client = OpenAI(base_url=f"{url}/v1", api_key=key, timeout=3600)

    def decide(self, conversation: Sequence[Message], tools: Sequence[Tool]) -> Decision:
        reply = self._client.chat.completions.create(
            model="any",
            messages=[message.to_dict() for message in conversation],
            tools=[wrapped(tool) for tool in tools],
            temperature=0,
            max_tokens=MAX_TOKENS,
            extra_body={"chat_template_kwargs": {"enable_thinking": False}},
        )
        message = Message.from_dict(reply.choices[0].message.to_dict(exclude_none=True))
        found = message.calls or _read(message.content, tools)
        calls = tuple(coerced(call, tools) for call in found)
        usage = Usage(
            model_calls=1,
            prompt_tokens=reply.usage.prompt_tokens,
            cached_tokens=reply.timings["cache_n"],
            completion_tokens=reply.usage.completion_tokens,
        )
        return Decision("calls" if calls else "answer", calls, text=message.content, usage=usage)


def baseline_for(spec: str, backend: Backend) -> Baseline:
    if spec.startswith("ollama:"):
        return OllamaBaseline(backend, publishers_prompt(), spec.removeprefix("ollama:"))
    return Baseline(backend, publishers_prompt())


def wrapped(tool: Tool) -> dict[str, Any]:
    schema = tool.to_dict()
    definitions = schema["parameters"].pop("$defs", {})
    schema["parameters"] = _plain(schema["parameters"], definitions)
    return {"type": "function", "function": schema}


def _plain(schema: Any, definitions: dict[str, Any]) -> Any:
    """`schema` as the card's `get_json_schema` writes it: no references, and `nullable`."""
    if isinstance(schema, list):
        return [_plain(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    rest = dict(schema)
    if (name := str(rest.get("$ref")).rpartition("/")[2]) in definitions:
        del rest["$ref"]
        inner = {key: value for key, value in definitions.items() if key != name}
        return _plain({**definitions[name], **rest}, inner)
    match rest.get("anyOf"):
        case [option, {"type": "null"}]:
            del rest["anyOf"]
            return _plain({**option, "nullable": True, **rest}, definitions)
    return {key: _plain(value, definitions) for key, value in rest.items()}


def _as_text(message: Message) -> Message:
    """The model's template knows neither calls nor results."""
    if message.role == "tool":
        return Message("user", f"<tool_response>{message.content}</tool_response>")
    if message.calls:
        calls = [{"name": call.name, "arguments": call.arguments} for call in message.calls]
        return Message("assistant", f"<tool_call>{json.dumps(calls, ensure_ascii=False)}{_END}")
    return message


def _read(reply: str, tools: Sequence[Tool]) -> list[ToolCall]:
    """The calls in `reply`. One that nobody can read has none, as BFCL counts it."""
    if found := _CALLS.search(reply):
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            return [ToolCall(call["name"], {**call["arguments"]}) for call in json.loads(found[1])]
    with suppress(CallError, TypeError):
        calls = parse_reply(reply, [tool.name for tool in tools]).calls
        return [ToolCall(call.name, {**(call.arguments or {})}) for call in calls]
    return []


def coerced(call: ToolCall, tools: Sequence[Tool]) -> ToolCall:
    for tool in tools:
        if tool.name == call.name:
            with suppress(CallError):
                return replace(call, arguments=tool.coerce(call.arguments))
    return replace(call, name=str(call.name))
