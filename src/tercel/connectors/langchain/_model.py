"""tercel's router as a LangChain chat model, and any model under the output orbitals."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import aclosing, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain_core.language_models import BaseChatModel, LanguageModelInput, ModelProfile
from langchain_core.language_models.chat_models import agenerate_from_stream
from langchain_core.messages import AIMessage, AIMessageChunk, AnyMessage, BaseMessage, ToolMessage
from langchain_core.messages.ai import UsageMetadata, add_usage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool, StructuredTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.config import get_config
from pydantic import Field

from tercel._runtime import acall, aiterate, drain, wait
from tercel._settings import require_count
from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import AnyModel, read_response_format
from tercel.connectors._turn import Draft, distinct_ids
from tercel.connectors.langchain._approval import Turn
from tercel.connectors.langchain._internals import Tap, muted
from tercel.connectors.langchain._messages import (
    AtomTool,
    from_call,
    last_chunk,
    last_step,
    read_messages,
    require_text,
)
from tercel.errors import TercelConfigError
from tercel.guards import as_json
from tercel.messages import TextDelta
from tercel.routing import (
    ChatRequest,
    Choice,
    Decision,
    Router,
    as_router,
    chat,
    finish_reason,
    total_tokens,
)

_CHOICES: dict[object, Choice] = {
    None: "auto",
    False: "auto",
    "auto": "auto",
    "none": "none",
    True: "required",
    "any": "required",
    "required": "required",
}
Handler = Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
Drafted = Draft[ModelResponse[Any]]
# Anything else may give a draft away: its tokens' odds, or the id of the provider's copy of it.
_KEPT_METADATA = ("model_name", "model_provider", "finish_reason", "stop_reason", "confidence")
_UNFINISHED = "error: the call was left unfinished."


class TercelModel(BaseChatModel):
    """A chat model whose tool calls are decided by tercel's router. Decoding is greedy.

    Args:
        model: a `Router`, a backend, a spec, or `None` for the default model.
        settings: `max_tokens`, the fields of any chat model (`tags`, `callbacks` and so on), and
            the keywords of `Router`.
    """

    router: Router = Field(exclude=True)
    max_tokens: int | None = None

    def __init__(self, model: AnyModel = None, **settings: Any) -> None:
        names = type(self).model_fields.keys() - {"router"}
        fields = {name: settings.pop(name) for name in names & settings.keys()}
        if fields.get("max_tokens") is not None:
            require_count("max_tokens", fields["max_tokens"])
        fields["router"] = as_router(model, settings)
        super().__init__(**fields)

    @property
    def _llm_type(self) -> str:
        return "tercel"

    @property
    def _identifying_params(self) -> Mapping[str, Any]:
        return {"model_name": self.router.backend.name, "max_tokens": self.max_tokens}

    def _resolve_model_profile(self) -> ModelProfile:
        return {"tool_calling": True, "tool_choice": True, "structured_output": True}

    def bind_tools(
        self,
        tools: Sequence[dict[str, Any] | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: str | bool | Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """Also takes `parallel_tool_calls`, `max_tokens` and `response_format`."""
        schemas = [convert_to_openai_tool(tool) for tool in tools]
        if hosted := [one.get("type") for one in schemas if "function" not in one]:
            raise refusals.uncallable_tool(hosted[0])
        # Grounding would refuse a call whose arguments are an answer, so a schema stands for it.
        is_structured = "ls_structured_output_format" in kwargs
        outputs = [
            schema["function"]["name"]
            for tool, schema in zip(tools, schemas, strict=True)
            if is_structured or _is_output_tool(tool)
        ]
        # A schema has no room for a tool's examples, nor for whether it has side effects.
        sources = {tool.name: tool.source for tool in tools if isinstance(tool, AtomTool)}
        return self.bind(
            tools=schemas, tool_choice=tool_choice, output_tools=outputs, sources=sources, **kwargs
        )

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: object = None,
        **kwargs: Any,
    ) -> ChatResult:
        message = drain(self._reply(messages, stop, kwargs))
        return ChatResult(generations=[ChatGeneration(message=message)])

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: object = None,
        **kwargs: Any,
    ) -> ChatResult:
        return await acall(partial(self._generate, messages, stop, **kwargs))

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: object = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        return self._reply(messages, stop, kwargs)

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: object = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        async with aclosing(aiterate(self._reply(messages, stop, kwargs))) as chunks:
            async for chunk in chunks:
                yield chunk

    def _reply(
        self, messages: list[BaseMessage], stop: list[str] | None, options: Mapping[str, Any]
    ) -> Generator[ChatGenerationChunk, None, AIMessage]:
        if stop:
            raise refusals.stop_sequences()
        has_streamed = False
        with closing(chat(self.router, self._request(messages, options))) as events:
            while isinstance(event := next(events), TextDelta):
                has_streamed |= bool(event.text)
                yield ChatGenerationChunk(message=AIMessageChunk(content=event.text))
        message = self._message(event)
        yield last_chunk(message, "" if has_streamed else str(message.text))
        return message

    def _request(self, messages: list[BaseMessage], options: Mapping[str, Any]) -> ChatRequest:
        require_text("TercelModel", [one for one in messages if not isinstance(one, AIMessage)])
        tools = {one["function"]["name"]: one["function"] for one in options.get("tools", ())}
        choice, only = _read_choice(options.get("tool_choice"))
        offered = options.get("output_tools", ()) if choice == "required" else ()
        outputs = {name: tools.pop(name)["parameters"] for name in offered if only in (None, name)}
        if outputs:
            choice, only = "none" if only else "auto", None
        return ChatRequest(
            read_messages(messages),
            [options.get("sources", {}).get(name, tool) for name, tool in tools.items()],
            choice,
            only,
            read_response_format(options.get("response_format")),
            options.get("max_tokens", self.max_tokens),
            options.get("parallel_tool_calls") is not False,
            outputs=outputs,
        )

    def _message(self, decision: Decision) -> AIMessage:
        usage = decision.usage
        return AIMessage(
            decision.text,
            tool_calls=[from_call(call) for call in decision.calls],
            usage_metadata={
                "input_tokens": usage.prompt_tokens,
                "output_tokens": usage.completion_tokens,
                "total_tokens": total_tokens(usage),
                "input_token_details": {"cache_read": usage.cached_tokens},
            },
            response_metadata={
                "model_name": self.router.backend.name,
                "finish_reason": finish_reason(decision),
                "confidence": decision.confidence,
            },
        )


def _is_output_tool(tool: object) -> bool:
    """`ToolStrategy` asks for its answer through a tool with nothing behind it."""
    return isinstance(tool, StructuredTool) and tool.func is None and tool.coroutine is None


def _read_choice(choice: object) -> tuple[Choice, str | None]:
    name = choice.get("function", choice).get("name") if isinstance(choice, Mapping) else None
    if isinstance(choice, str | bool | None) and choice in _CHOICES:
        return _CHOICES[choice], None
    if isinstance(only := name or choice, str):
        return "required", only
    raise TercelConfigError(
        f"tool_choice cannot be {choice!r}.",
        hint='use "auto", "none", "any" or the name of a tool.',
    )


@dataclass(eq=False, repr=False)
class ModelCall:
    """A model call under the output orbitals.

    Every stream, event and trace hears of a model through callbacks. So the real model runs muted,
    and a stand-in plays the passed text to them.

    `streams` says whether the model's tokens are the reply's: middleware may change that.
    """

    turn: Turn
    request: ModelRequest[Any]
    handler: Handler
    streams: bool
    _usage: UsageMetadata | None = None

    async def respond(self) -> ModelResponse[Any]:
        messages = _in_order([self._as_made(message) for message in self.request.messages])
        request = self.request.override(messages=messages)
        if self.turn.engine.enforces("output"):
            return await self._relay(request)
        # Nothing can be held back, so the model streams by itself, reasoning and all.
        *_, draft = [item async for item in self._passed(request)]
        assert isinstance(draft, Draft)
        return draft.response

    async def _relay(self, request: ModelRequest[Any]) -> ModelResponse[Any]:
        message_id, config = str(uuid.uuid4()), get_config()
        responses: list[ModelResponse[Any]] = []

        async def play(is_heard: bool) -> AsyncGenerator[ChatGenerationChunk, None]:
            async with aclosing(
                self._passed(request, is_tapped=is_heard and self.streams)
            ) as items:
                async for item in items:
                    if isinstance(item, str):
                        yield ChatGenerationChunk(
                            message=AIMessageChunk(content=item, id=message_id)
                        )
                        continue
                    message = self._stored(item, message_id)
                    responses.append(ModelResponse([message, *last_step(item.response.result)[1]]))
                    yield last_chunk(message)

        system = [request.system_message] if request.system_message else []
        relay = _Relay(play=play, name=request.model.get_name(), cache=False)
        with muted():  # An orbital's own model would be heard quoting the draft.
            await relay.ainvoke([*system, *self.request.messages], config)
        return responses[0]

    def _passed(
        self, request: ModelRequest[Any], *, is_tapped: bool = False
    ) -> AsyncGenerator[str | Drafted, None]:
        async def attempt(guidance: str) -> AsyncGenerator[str | Drafted, None]:
            self.turn.rendered_guidance = guidance
            if not is_tapped:
                yield self._draft(await self.handler(request))
                return
            with muted(tap := Tap()):
                task = asyncio.ensure_future(self.handler(request))
            task.add_done_callback(lambda _: tap.pieces.put_nowait(None))
            try:
                while (piece := await tap.pieces.get()) is not None:
                    yield piece
                yield self._draft(task.result())
            finally:
                task.cancel()

        history = read_messages(request.state["messages"])
        return self.turn.respond(history, attempt)

    def _draft(self, response: ModelResponse[Any]) -> Drafted:
        made, results = last_step(response.result)
        for block in made.content_blocks:
            if block["type"] == "server_tool_call":
                raise refusals.hosted_tool(block.get("name"))
        if made.usage_metadata:
            self._usage = add_usage(self._usage, made.usage_metadata)
        answered = {result.tool_call_id for result in results}
        waiting = [call for call in made.tool_calls if call["id"] not in answered]
        if response.structured_response is not None and not waiting:
            return Draft(response, as_json(response.structured_response))
        # Results are matched to calls by id, across the whole history.
        history = read_messages(self.request.state["messages"])
        ids = distinct_ids((call["id"] for call in waiting), history)
        for call, call_id in zip(waiting, ids, strict=True):
            call["id"] = call_id
        return Draft(response, str(made.text), has_calls=bool(made.tool_calls))

    def _stored(self, draft: Drafted, message_id: str) -> AIMessage:
        """A message with nothing unchecked in it: no reasoning, and no other copy of the text."""
        made, _ = last_step(draft.response.result)
        if draft.has_calls:
            self.turn.unchecked[message_id] = made
        metadata = made.response_metadata
        return AIMessage(
            draft.text,
            id=message_id,
            name=made.name,
            tool_calls=made.tool_calls,
            usage_metadata=self._usage,
            response_metadata={key: metadata[key] for key in _KEPT_METADATA if key in metadata},
        )

    def _as_made(self, message: AnyMessage) -> AnyMessage:
        """Some providers want their signed reasoning back beside the calls that it led to."""
        if isinstance(message, AIMessage) and (made := self.turn.unchecked.get(message.id)):
            return made.model_copy(update={"tool_calls": message.tool_calls})
        return message


def _in_order(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    """Follow each call with its result. Providers reject one that a dropped pause left open."""
    ordered: list[AnyMessage] = []
    places: dict[str | None, int] = {}
    for message in messages:
        if isinstance(message, ToolMessage) and message.tool_call_id in places:
            ordered[places.pop(message.tool_call_id)] = message
            continue
        ordered.append(message)
        for call in message.tool_calls if isinstance(message, AIMessage) else ():
            if call["id"]:
                places[call["id"]] = len(ordered)
                ordered.append(ToolMessage(_UNFINISHED, tool_call_id=call["id"], status="error"))
    return ordered


class _Relay(BaseChatModel):
    """Says what `play` yields. `play` is told whether anyone listens to the pieces."""

    play: Callable[[bool], AsyncIterator[ChatGenerationChunk]] = Field(exclude=True, repr=False)

    @property
    def _llm_type(self) -> str:
        return "tercel-guarded"

    def _astream(self, *args: Any, **kwargs: Any) -> AsyncIterator[ChatGenerationChunk]:
        return self.play(True)

    async def _agenerate(self, *args: Any, **kwargs: Any) -> ChatResult:
        return await agenerate_from_stream(self.play(False))

    def _generate(self, *args: Any, **kwargs: Any) -> ChatResult:
        return wait(self._agenerate())
