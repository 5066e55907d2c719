"""LangChain's messages and tools in tercel's terms, the router as its model, and guarded calls."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import aclosing, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain_core import messages as lc
from langchain_core.language_models import BaseChatModel, LanguageModelInput, ModelProfile
from langchain_core.language_models.chat_models import agenerate_from_stream
from langchain_core.messages.ai import UsageMetadata, add_usage
from langchain_core.messages.tool import tool_call, tool_call_chunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool, StructuredTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.config import get_config
from pydantic import Field, SkipValidation

from tercel._runtime import acall, aiterate, drain, wait
from tercel._settings import require_count
from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import AnyModel, read_response_format, read_role
from tercel.connectors._turn import Draft, Drafting, GuardedTurn, distinct_ids, last_of
from tercel.connectors.langchain._internals import Tap, muted
from tercel.errors import TercelConfigError
from tercel.guards import as_json
from tercel.messages import Message, Role, TextDelta, ToolCall, new_call_id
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
from tercel.tools import Tool

Request = ModelRequest[Any]
Response = ModelResponse[Any]
Handler = Callable[[Request], Awaitable[Response]]

# Anything else may give a draft away: its tokens' odds, or the id of the provider's copy of it.
_KEPT_METADATA = ("model_name", "model_provider", "finish_reason", "stop_reason", "confidence")
_UNFINISHED = "error: the call was left unfinished."


class AtomTool(BaseTool):
    """Shows one of the atom's tools to the model. Only the guards' middleware can run it."""

    source: SkipValidation[Any]

    @classmethod
    def of(cls, tool: Tool) -> AtomTool:
        schema = tool.to_dict()["parameters"]
        return cls(name=tool.name, description=tool.description, args_schema=schema, source=tool)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        raise TercelConfigError(f'"{self.name}" was called round its guards.')


def role_of(message: lc.BaseMessage) -> Role:
    if isinstance(message, lc.AIMessage):
        return "assistant"
    if isinstance(message, lc.ToolMessage):
        return "tool"
    if isinstance(message, lc.SystemMessage):
        return "system"
    return read_role(message.role) if isinstance(message, lc.ChatMessage) else "user"


def text_of(message: lc.BaseMessage) -> str:
    """The words of a message. The model's come in pieces; anyone else's parts are paragraphs."""
    if isinstance(message, lc.AIMessage) or isinstance(message.content, str):
        return str(message.text)
    parts = [part for part in message.content if _kind_of(part) == "text"]
    return "\n".join(part if isinstance(part, str) else part["text"] for part in parts)


def require_text(reader: refusals.Reader, messages: Iterable[lc.BaseMessage]) -> None:
    for part in (part for one in messages if isinstance(one.content, list) for part in one.content):
        if (kind := _kind_of(part)) != "text":
            raise refusals.unreadable(reader, kind)


def _kind_of(part: str | Mapping[str, Any]) -> str:
    if isinstance(part, str):
        return "text"
    kind = str(part.get("type", "unknown"))
    return "unknown" if kind == "text" and not isinstance(part.get("text"), str) else kind


def read_messages(messages: Iterable[lc.BaseMessage]) -> list[Message]:
    return [
        Message(
            role_of(one),
            text_of(one),
            calls=tuple(map(to_call, one.tool_calls)) if isinstance(one, lc.AIMessage) else (),
            call_id=one.tool_call_id if isinstance(one, lc.ToolMessage) else None,
        )
        for one in messages
    ]


def to_call(call: lc.ToolCall) -> ToolCall:
    return ToolCall(call["name"], call["args"], call["id"] or new_call_id())


def from_call(call: ToolCall) -> lc.ToolCall:
    return tool_call(name=call.name, args=call.arguments, id=call.id)


def last_step(messages: Iterable[lc.BaseMessage]) -> tuple[lc.AIMessage, list[lc.ToolMessage]]:
    """The model's last message, empty if there is none, and the results that follow it."""
    made, results = lc.AIMessage(""), list[lc.ToolMessage]()
    for message in messages:
        if isinstance(message, lc.AIMessage):
            made, results = message, []
        elif isinstance(message, lc.ToolMessage):
            results.append(message)
    return made, results


def unanswered(messages: Iterable[lc.BaseMessage]) -> list[lc.ToolCall]:
    """The calls of the last step that have no result."""
    made, results = last_step(messages)
    answered = {result.tool_call_id for result in results}
    return [call for call in made.tool_calls if call["id"] not in answered]


def last_chunk(message: lc.AIMessage) -> ChatGenerationChunk:
    """The end of a stream: all that `message` holds but its text."""
    calls = [
        tool_call_chunk(name=call["name"], args=as_json(call["args"]), id=call["id"], index=index)
        for index, call in enumerate(message.tool_calls)
    ]
    chunk = lc.AIMessageChunk(
        content="",
        id=message.id,
        tool_call_chunks=calls,
        usage_metadata=message.usage_metadata,
        response_metadata=message.response_metadata,
        chunk_position="last",
    )
    return ChatGenerationChunk(message=chunk)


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
    ) -> Runnable[LanguageModelInput, lc.AIMessage]:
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

    def _generate(self, *args: Any, **options: Any) -> ChatResult:
        message = drain(self._stream(*args, **options))
        return ChatResult(generations=[ChatGeneration(message=message)])

    async def _agenerate(self, *args: Any, **options: Any) -> ChatResult:
        return await acall(partial(self._generate, *args, **options))

    def _astream(self, *args: Any, **options: Any) -> AsyncIterator[ChatGenerationChunk]:
        return aiterate(self._stream(*args, **options))

    def _stream(
        self, messages: list[lc.BaseMessage], stop: Any = None, *_: Any, **options: Any
    ) -> Generator[ChatGenerationChunk, None, lc.AIMessage]:
        if stop:
            raise refusals.stop_sequences()
        with closing(chat(self.router, self._request(messages, options))) as events:
            while isinstance(event := next(events), TextDelta):
                yield ChatGenerationChunk(message=lc.AIMessageChunk(content=event.text))
        yield last_chunk(message := self._message(event))
        return message

    def _request(self, messages: list[lc.BaseMessage], options: Mapping[str, Any]) -> ChatRequest:
        require_text("TercelModel", [one for one in messages if not isinstance(one, lc.AIMessage)])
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

    def _message(self, decision: Decision) -> lc.AIMessage:
        usage = decision.usage
        return lc.AIMessage(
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
    match choice:
        case None | False | "auto":
            return "auto", None
        case "none":
            return "none", None
        case True | "any" | "required":
            return "required", None
        case str(only) | {"function": {"name": str(only)}} | {"name": str(only)}:
            return "required", only
    hint = 'use "auto", "none", "any" or the name of a tool.'
    raise TercelConfigError(f"tool_choice cannot be {choice!r}.", hint=hint)


@dataclass(eq=False, repr=False)
class ModelCall:
    """A model call under the output orbitals.

    Every stream, event and trace hears of a model through callbacks. So the real model runs muted,
    and a stand-in plays the passed text to them.

    Attributes:
        unchecked: the turn's messages with calls as the model made them, by the id of what was
            stored for them. Some providers want their signed reasoning back beside the calls.
        streams: the model's tokens are the reply's, since no middleware can change that.
    """

    turn: GuardedTurn
    unchecked: dict[str | None, lc.AIMessage]
    request: Request
    handler: Handler
    streams: bool
    _usage: UsageMetadata | None = None

    async def respond(self) -> Response:
        messages = _in_order([self._as_made(message) for message in self.request.messages])
        request = self.request.override(messages=messages)
        if not self.turn.engine.enforces("output"):
            # Nothing can be held back, so the model streams by itself, reasoning and all.
            draft: Draft[Response] = await last_of(self._passed(request), Draft)
            return draft.response
        message_id, config = str(uuid.uuid4()), get_config()
        responses: list[Response] = []

        async def play(is_heard: bool) -> AsyncGenerator[ChatGenerationChunk, None]:
            async with aclosing(self._passed(request, is_heard and self.streams)) as items:
                async for item in items:
                    if isinstance(item, str):
                        yield ChatGenerationChunk(
                            message=lc.AIMessageChunk(content=item, id=message_id)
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

    def _passed(self, request: Request, is_tapped: bool = False) -> Drafting[Any]:
        async def attempt(_guidance: str) -> Drafting[Response]:  # `Core` adds the guidance.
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

        return self.turn.respond(read_messages(request.state["messages"]), attempt)

    def _draft(self, response: Response) -> Draft[Response]:
        made, _ = last_step(response.result)
        for block in made.content_blocks:
            if block["type"] == "server_tool_call":
                raise refusals.hosted_tool(block.get("name"))
        if made.usage_metadata:
            self._usage = add_usage(self._usage, made.usage_metadata)
        waiting = unanswered(response.result)
        if response.structured_response is not None and not waiting:
            return Draft(response, as_json(response.structured_response))
        # Results are matched to calls by id, across the whole history.
        ids = distinct_ids((call["id"] for call in waiting), self.turn.history)
        for call, call_id in zip(waiting, ids, strict=True):
            call["id"] = call_id
        return Draft(response, str(made.text), has_calls=bool(made.tool_calls))

    def _stored(self, draft: Draft[Response], message_id: str) -> lc.AIMessage:
        """A message with nothing unchecked in it: no reasoning, and no other copy of the text."""
        made, _ = last_step(draft.response.result)
        if draft.has_calls:
            self.unchecked[message_id] = made
        metadata = made.response_metadata
        return lc.AIMessage(
            draft.text,
            id=message_id,
            name=made.name,
            tool_calls=made.tool_calls,
            usage_metadata=self._usage,
            response_metadata={key: metadata[key] for key in _KEPT_METADATA if key in metadata},
        )

    def _as_made(self, message: lc.AnyMessage) -> lc.AnyMessage:
        if isinstance(message, lc.AIMessage) and (made := self.unchecked.get(message.id)):
            return made.model_copy(update={"tool_calls": message.tool_calls})
        return message


def _in_order(messages: Sequence[lc.AnyMessage]) -> list[lc.AnyMessage]:
    """Follow each call with its result. Providers reject one that a dropped pause left open."""
    ordered: list[lc.AnyMessage] = []
    places: dict[str | None, int] = {}
    for message in messages:
        if isinstance(message, lc.ToolMessage) and message.tool_call_id in places:
            ordered[places.pop(message.tool_call_id)] = message
            continue
        ordered.append(message)
        for call in message.tool_calls if isinstance(message, lc.AIMessage) else ():
            if call["id"]:
                places[call["id"]] = len(ordered)
                ordered.append(lc.ToolMessage(_UNFINISHED, tool_call_id=call["id"], status="error"))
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
