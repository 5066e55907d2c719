"""tercel's router as a LangChain chat model."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from functools import partial
from typing import Any

from langchain_core.language_models import BaseChatModel, LanguageModelInput, ModelProfile
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool, StructuredTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import Field

from tercel._runtime import acall, aiterate, drain
from tercel._settings import require_count
from tercel.connectors._shared import AnyModel, read_response_format, refusals
from tercel.connectors.langchain._messages import (
    AtomTool,
    from_call,
    last_chunk,
    read_messages,
    require_text,
)
from tercel.errors import TercelConfigError
from tercel.messages import TextDelta
from tercel.routing import Decision, Router
from tercel.routing._chat import ChatRequest, as_router, chat, finish_reason, total_tokens
from tercel.routing._job import Choice

_CHOICES: dict[object, Choice] = {
    None: "auto",
    False: "auto",
    "auto": "auto",
    "none": "none",
    True: "required",
    "any": "required",
    "required": "required",
}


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
