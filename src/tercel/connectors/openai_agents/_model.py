"""tercel's router as a model of the SDK."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from agents import FunctionTool, ModelResponse, Tool, Usage
from agents.items import TResponseOutputItem
from agents.models.fake_id import FAKE_RESPONSES_ID
from openai.types.responses import ResponseFunctionToolCall

from tercel._runtime import aiterate, relay
from tercel.agent._repeats import is_repeat
from tercel.backends import ModelLike
from tercel.connectors.openai_agents._items import as_items, read_messages
from tercel.connectors.openai_agents._runner import UntracedModel, install_runner
from tercel.connectors.openai_agents._schemas import Signature
from tercel.connectors.openai_agents._streaming import ModelRequest, write_message
from tercel.connectors.openai_agents._tools import Invoker
from tercel.errors import TercelConfigError
from tercel.guards._chain import as_json
from tercel.messages import Message, MessageLike, TextDelta, ToolCall, as_messages
from tercel.routing import Decision, Router
from tercel.routing._chat import ChatRequest, as_router, chat
from tercel.routing._job import Choice
from tercel.tools import Registry
from tercel.tools._render import cut

_CHOICES: dict[object, Choice] = {"auto": "auto", "required": "required", "none": "none"}


class TercelModel(UntracedModel):
    """A local model for any agent: `Agent(..., model=TercelModel())`.

    A run that starts on it has the SDK's tracing off, since that uploads by default.

    Args:
        model: a backend, a spec or a `Router`; `None` means tercel's default model.
        settings: any keywords of `Router`.
    """

    def __init__(self, model: Router | ModelLike = None, **settings: Any) -> None:
        self.router = as_router(model, settings)
        install_runner()

    async def _respond(
        self, request: ModelRequest, *, streamed: bool
    ) -> AsyncGenerator[str | ModelResponse, None]:
        async with aclosing(aiterate(self._pieces(request))) as pieces:
            async for piece in pieces:
                yield piece

    def _pieces(self, request: ModelRequest) -> Generator[str | ModelResponse, None, None]:
        _refuse_hosted(request)
        offered = [*map(_signature, request.tools), *map(Signature.of, request.handoffs)]
        registry = Registry([one.tool for one in offered], limits=self.router.limits)
        asked = self._chat_request(request, registry)
        decision = yield from relay(chat(self.router, asked), _text)
        made = _made_this_turn(asked.messages, registry)
        calls = tuple(call for call in decision.calls if not is_repeat(call, made, registry))
        if decision.calls and not calls and asked.choice == "auto" and not asked.only:
            # The SDK would repeat the effect until its step limit.
            answer = yield from relay(chat(self.router, replace(asked, choice="none")), _text)
            decision = replace(answer, usage=decision.usage + answer.usage)
        elif calls:
            decision = replace(decision, calls=calls)
        yield _response(decision, {one.tool.name: one for one in offered})

    def _chat_request(self, request: ModelRequest, tools: Registry) -> ChatRequest:
        limit, settings = self.router.limits.max_result_chars, request.model_settings
        messages = [
            replace(one, content=cut(one.content, limit)) if one.role == "tool" else one
            for one in read_messages(as_items(request.input), "tercel's model")
        ]
        if request.system_instructions:
            messages.insert(0, Message("system", request.system_instructions))
        choice, output = settings.tool_choice or "auto", request.output_schema
        if not isinstance(choice, str):
            raise TercelConfigError("tercel's model cannot choose a hosted MCP tool.")
        return ChatRequest(
            messages,
            tools,
            choice=_CHOICES.get(choice, "required"),
            only=None if choice in _CHOICES else choice,
            schema=None if output is None or output.is_plain_text() else output.json_schema(),
            max_tokens=settings.max_tokens,
            parallel=settings.parallel_tool_calls is not False,
        )


def _refuse_hosted(request: ModelRequest) -> None:
    for name in ("previous_response_id", "conversation_id", "prompt"):
        if getattr(request, name):
            raise TercelConfigError(
                f"{name} refers to something on OpenAI's servers, which tercel's model lacks.",
                hint="keep the history in a session, and the prompt in the instructions.",
            )


def _signature(tool: Tool) -> Signature:
    if not isinstance(tool, FunctionTool) or tool.qualified_name != tool.name:
        raise TercelConfigError(
            f'tercel\'s model cannot call "{tool.name}".',
            hint="it calls function tools that have no namespace, and handoffs.",
        )
    invoker = tool.on_invoke_tool
    return invoker.signature if isinstance(invoker, Invoker) else Signature.of(tool)


def _text(event: TextDelta | Decision) -> str | None:
    return event.text if isinstance(event, TextDelta) else None


def _made_this_turn(messages: Iterable[MessageLike], tools: Registry) -> list[ToolCall]:
    made: list[ToolCall] = []
    for message in as_messages(messages):
        if message.role == "user":
            made.clear()
        made += [call for call in message.calls if tools.find(call.name)]
    return made


def _response(decision: Decision, signatures: Mapping[str, Signature]) -> ModelResponse:
    output: list[TResponseOutputItem] = [
        ResponseFunctionToolCall(
            type="function_call",
            id=FAKE_RESPONSES_ID,
            call_id=call.id,
            name=call.name,
            arguments=as_json(signatures[call.name].complete(call.arguments)),
        )
        for call in decision.calls
    ]
    if not output:
        output.append(
            write_message(decision.text, status="incomplete" if decision.truncated else "completed")
        )
    cost = decision.usage
    usage = Usage(
        requests=1,
        input_tokens=cost.prompt_tokens,
        output_tokens=cost.completion_tokens,
        total_tokens=cost.prompt_tokens + cost.completion_tokens,
    )
    usage.input_tokens_details.cached_tokens = cost.cached_tokens
    return ModelResponse(output, usage, None)
