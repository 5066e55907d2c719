"""tercel's router as a model of the SDK, and any model under the output orbitals."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from agents import (
    AgentOutputSchemaBase,
    FunctionTool,
    Handoff,
    Model,
    ModelBehaviorError,
    ModelResponse,
    ModelSettings,
    ModelTracing,
    Tool,
    TResponseInputItem,
    Usage,
)
from agents.items import TResponseOutputItem, TResponseStreamEvent
from agents.models.fake_id import FAKE_RESPONSES_ID
from agents.retry import ModelRetryAdvice, ModelRetryAdviceRequest
from openai.types import responses
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage

from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import AnyModel
from tercel.connectors._turn import Draft, distinct_ids, with_guidance
from tercel.connectors.openai_agents._approval import Invoker, Proposal, Turn
from tercel.connectors.openai_agents._internals import UntracedModel, WrappedModel, install_runner
from tercel.connectors.openai_agents._messages import (
    Events,
    as_items,
    read_messages,
    read_usage,
    signature_of,
    write_message,
)
from tercel.errors import TercelConfigError
from tercel.guards import as_json
from tercel.messages import Message, TextDelta
from tercel.routing import ChatRequest, Choice, Decision, achat, as_router, total_tokens
from tercel.tools import Signature

_CHOICES: dict[object, Choice] = {"auto": "auto", "required": "required", "none": "none"}
_FAILURES = ("response.incomplete", "response.failed", "response.error", "error")


@dataclass(frozen=True)
class ModelRequest:
    """The arguments of `Model.get_response`, under their names."""

    system_instructions: str | None
    input: str | list[TResponseInputItem]
    model_settings: ModelSettings
    tools: list[Tool]
    output_schema: AgentOutputSchemaBase | None
    handoffs: list[Handoff]
    tracing: ModelTracing
    previous_response_id: str | None = None
    conversation_id: str | None = None
    prompt: responses.ResponsePromptParam | None = None


class StreamingModel(Model):
    """A model that is written once, as a stream, and serves both of the SDK's calls."""

    @abstractmethod
    def _respond(
        self, request: ModelRequest, *, streamed: bool
    ) -> AsyncGenerator[str | ModelResponse, None]:
        """Yield the text as it is written, and last the response."""

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        pieces = self._respond(ModelRequest(*args, **kwargs), streamed=False)
        (response,) = [piece async for piece in pieces if isinstance(piece, ModelResponse)]
        return response

    async def stream_response(
        self, *args: Any, **kwargs: Any
    ) -> AsyncGenerator[TResponseStreamEvent, None]:
        events = Events()
        async with aclosing(self._respond(ModelRequest(*args, **kwargs), streamed=True)) as pieces:
            async for piece in pieces:
                for event in events.text(piece) if isinstance(piece, str) else events.end(piece):
                    yield event


class TercelModel(StreamingModel, UntracedModel):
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


class GuardedModel(StreamingModel, WrappedModel):
    """The model of one guarded run. The SDK sees only the response that the engine has passed."""

    def __init__(self, model: Model, turn: Turn) -> None:
        self.inner, self._turn = model, turn

    def get_retry_advice(self, request: ModelRetryAdviceRequest) -> ModelRetryAdvice | None:
        return self.inner.get_retry_advice(request)

    async def _respond(
        self, request: ModelRequest, *, streamed: bool
    ) -> AsyncGenerator[str | ModelResponse, None]:
        turn, usage = self._turn, Usage()
        # No guard's words fit an output type, so there they are what the SDK calls a refusal.
        is_typed = request.output_schema is not None and not request.output_schema.is_plain_text()
        if turn.reply is not None:
            yield turn.reply
            yield ModelResponse([write_message(turn.reply, refusal=is_typed)], usage, None)
            return
        if turn.state.is_refusing:
            settings = replace(request.model_settings, tool_choice=None, parallel_tool_calls=None)
            request = replace(request, tools=[], output_schema=None, model_settings=settings)

        async def attempt(guidance: str) -> AsyncGenerator[str | Draft[ModelResponse], None]:
            system = with_guidance(request.system_instructions, guidance)
            guided = replace(request, system_instructions=system or None)
            async with aclosing(self._ask(guided, streamed)) as pieces:
                async for piece in pieces:
                    if isinstance(piece, str):
                        yield piece
                    else:
                        usage.add(piece.usage)
                        yield _draft(piece)

        steps = turn.respond(read_messages(as_items(request.input)), attempt)
        async with aclosing(steps) as pieces:
            async for piece in pieces:
                if isinstance(piece, str):
                    yield piece
                    continue
                response = replace(piece.response, usage=usage)
                is_refusal = is_typed and turn.state.is_refusing
                if is_refusal or turn.engine.enforces("output"):
                    response = _with_only(piece.text, response, is_refusal)
                yield await self._with_checked_calls(response, request)

    async def _ask(
        self, request: ModelRequest, streamed: bool
    ) -> AsyncGenerator[str | ModelResponse, None]:
        # By position and keyword as the SDK does, since a model may rename its parameters.
        *args, previous, conversation, prompt = vars(request).values()
        kwargs = {"previous_response_id": previous, "conversation_id": conversation}
        if not streamed:
            yield await self.inner.get_response(*args, **kwargs, prompt=prompt)
            return
        events: Any = self.inner.stream_response(*args, **kwargs, prompt=prompt)
        items, final = [], None
        try:
            async for event in events:
                if event.type == "response.output_text.delta":
                    yield event.delta
                elif event.type == "response.output_item.done":
                    items.append(event.item)
                elif event.type == "response.completed":
                    final = event.response
                elif event.type in _FAILURES:
                    raise ModelBehaviorError(_describe_failure(event))
        finally:
            if isinstance(events, AsyncGenerator):
                await events.aclose()
        if final is None:
            raise ModelBehaviorError("The model's stream ended without a response.")
        yield ModelResponse(final.output or items, read_usage(final.usage), final.id)

    async def _with_checked_calls(
        self, response: ModelResponse, request: ModelRequest
    ) -> ModelResponse:
        """The history, and a person who is asked, see each call as it will run."""
        output = [item.model_copy() for item in response.output]
        calls = [item for item in output if item.type == "function_call"]
        # The SDK keeps its approvals by id, for the whole run.
        ids = distinct_ids((call.call_id for call in calls), self._turn.history)
        for call, call_id in zip(calls, ids, strict=True):
            call.call_id = call_id
        proposals = [Proposal(call.call_id, call.name, call.arguments) for call in calls]
        await self._turn.check_step(proposals, request.tools, {})
        for call in calls:
            if decision := self._turn.step.decisions.get(call.call_id):
                call.arguments = as_json(decision.call.arguments)
        return replace(response, output=output)


def _describe_failure(event: Any) -> str:
    """The cause, without the event itself, which holds the unchecked draft."""
    response = getattr(event, "response", None)
    cause = (response.error or response.incomplete_details) if response else event.message
    return f"The model's stream ended with {event.type}: {cause}"


def _messages(response: ModelResponse) -> list[ResponseOutputMessage]:
    return [item for item in response.output if item.type == "message"]


def _draft(response: ModelResponse) -> Draft[ModelResponse]:
    kinds = {item.type for item in response.output}
    if others := kinds - {"message", "function_call", "reasoning"}:
        raise refusals.hosted_tool(min(others))
    parts = [part for message in _messages(response) for part in message.content]
    text = "".join(part.text if part.type == "output_text" else part.refusal for part in parts)
    return Draft(response, text, has_calls="function_call" in kinds)


def _with_only(text: str, response: ModelResponse, is_refusal: bool) -> ModelResponse:
    """`response` with `text` for all its words.

    Reasoning, citations and token odds would give the draft away. So would ids, by which a server
    finds its own copy.
    """
    messages = _messages(response)
    is_refusal |= any(part.type == "refusal" for one in messages for part in one.content)
    is_cut = any(one.status == "incomplete" for one in messages)
    output: list[TResponseOutputItem] = [
        item.model_copy(update={"id": FAKE_RESPONSES_ID})
        for item in response.output
        if item.type == "function_call"
    ]
    if text:
        said = write_message(
            text, status="incomplete" if is_cut else "completed", refusal=is_refusal
        )
        output.insert(0, said)
    return replace(response, output=output, response_id=None)
