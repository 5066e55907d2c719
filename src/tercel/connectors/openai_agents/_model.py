"""tercel's router as a model of the SDK."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from agents import FunctionTool, ModelResponse, Tool, Usage
from agents.items import TResponseOutputItem
from agents.models.fake_id import FAKE_RESPONSES_ID
from openai.types.responses import ResponseFunctionToolCall

from tercel.connectors._shared import AnyModel, as_json, refusals
from tercel.connectors.openai_agents._messages import as_items, read_messages
from tercel.connectors.openai_agents._runner import UntracedModel, install_runner
from tercel.connectors.openai_agents._schemas import signature_of
from tercel.connectors.openai_agents._streaming import ModelRequest, write_message
from tercel.connectors.openai_agents._tools import Invoker
from tercel.errors import TercelConfigError
from tercel.messages import Message, TextDelta
from tercel.routing import Decision
from tercel.routing._chat import ChatRequest, achat, as_router, total_tokens
from tercel.routing._job import Choice
from tercel.tools._strict import Signature

_CHOICES: dict[object, Choice] = {"auto": "auto", "required": "required", "none": "none"}


class TercelModel(UntracedModel):
    """A local model for any agent: `Agent(..., model=TercelModel())`.

    A run that starts on it has the SDK's tracing off, since that uploads by default.

    Args:
        model: a backend, a spec or a `Router`; `None` means tercel's default model.
        settings: any keywords of `Router`.
    """

    def __init__(self, model: AnyModel = None, **settings: Any) -> None:
        self.router = as_router(model, settings)
        install_runner()

    async def _respond(
        self, request: ModelRequest, *, streamed: bool
    ) -> AsyncGenerator[str | ModelResponse, None]:
        _refuse_hosted(request)
        offered = [*map(_signature, request.tools), *map(signature_of, request.handoffs)]
        signatures = {one.tool.name: one for one in offered}
        async with aclosing(achat(self.router, _chat_request(request, offered))) as events:
            async for event in events:
                yield event.text if isinstance(event, TextDelta) else _response(event, signatures)


def _chat_request(request: ModelRequest, offered: list[Signature]) -> ChatRequest:
    messages, settings = (
        read_messages(as_items(request.input), "TercelModel"),
        request.model_settings,
    )
    if request.system_instructions:
        messages.insert(0, Message("system", request.system_instructions))
    choice, output = settings.tool_choice or "auto", request.output_schema
    if not isinstance(choice, str):
        raise refusals.uncallable_tool(choice.name)
    return ChatRequest(
        messages,
        [one.tool for one in offered],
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
                f"{name} refers to something on OpenAI's servers, which TercelModel lacks.",
                hint="keep the history in a session, and the prompt in the instructions.",
            )


def _signature(tool: Tool) -> Signature:
    if not isinstance(tool, FunctionTool):
        raise refusals.uncallable_tool(tool.name)
    if tool.qualified_name != tool.name:
        raise TercelConfigError(f'TercelModel cannot call "{tool.name}", which has a namespace.')
    invoker = tool.on_invoke_tool
    return invoker.signature if isinstance(invoker, Invoker) else signature_of(tool)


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
        total_tokens=total_tokens(cost),
    )
    usage.input_tokens_details.cached_tokens = cost.cached_tokens
    return ModelResponse(output, usage, None)
