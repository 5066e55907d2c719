"""tercel's router as a Pydantic AI model."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import replace
from typing import Any

from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.exceptions import ModelAPIError, UnexpectedModelBehavior
from pydantic_ai.messages import (
    FinishReason,
    ModelMessage,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
)
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.settings import ModelSettings, ToolOrOutput
from pydantic_ai.usage import RequestUsage

from tercel._runtime import aiterate
from tercel.backends import ModelLike
from tercel.connectors.pydantic_ai._messages import has_files, read_history, user_prompts
from tercel.connectors.pydantic_ai._stream import Writing, collect, stream
from tercel.errors import BackendError, CallError, TercelConfigError
from tercel.messages import Message, TextDelta, ToolCall
from tercel.routing import Decision, Router
from tercel.routing._chat import ChatRequest, as_router, chat
from tercel.routing._job import Choice
from tercel.tools._render import cut

# Structure is decoded under its grammar: as a call, grounding would refuse the values it infers.
_PROFILE = ModelProfile(
    supports_json_schema_output=True,
    supports_json_object_output=True,
    default_structured_output_mode="native",
)


class TercelModel(Model):
    """A local model for any Pydantic AI agent: `Agent(TercelModel(), tools=[...])`.

    A fault of the engine or the server raises `ModelAPIError`, and one of the model
    `UnexpectedModelBehavior`. Either has tercel's error as its `__cause__`.

    Args:
        model: a router, a backend or a spec; `None` means tercel's default model.
        router_settings: keywords of `Router`.
    """

    def __init__(self, model: Router | ModelLike = None, **router_settings: Any) -> None:
        self.router = as_router(model, router_settings)
        super().__init__(profile=_PROFILE)

    @property
    def model_name(self) -> str:
        return self.router.backend.name

    @property
    def system(self) -> str:
        return "tercel"

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        settings, parameters = self.prepare_request(model_settings, model_request_parameters)
        return await collect(self._write(messages, settings or {}, parameters))

    def request_stream(  # type: ignore[override]
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AbstractAsyncContextManager[StreamedResponse]:
        settings, parameters = self.prepare_request(model_settings, model_request_parameters)
        return stream(self._write(messages, settings or {}, parameters), self, parameters)

    async def _write(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings,
        parameters: ModelRequestParameters,
    ) -> Writing:
        tools, choice = _offer(parameters.declared_function_tools, settings)
        schema = parameters.output_object.json_schema if parameters.output_object else None
        forced = [] if parameters.allow_text_output else parameters.output_tools
        if forced:
            schema = _schema_of(forced)
        elif choice == "auto":
            tools += parameters.output_tools
        request = ChatRequest(
            self._conversation(messages, parameters),
            [_describe(tool) for tool in tools],
            choice,
            schema=schema,
            max_tokens=settings.get("max_tokens"),
            parallel=settings.get("parallel_tool_calls", True),
        )
        try:
            async with aclosing(aiterate(chat(self.router, request))) as events:
                async for event in events:
                    if not isinstance(event, TextDelta):
                        yield self._respond(_as_output_call(event, forced))
                    elif not forced:
                        yield event.text
        except BackendError as error:
            raise ModelAPIError(self.model_name, str(error)) from error
        except CallError as error:
            raise UnexpectedModelBehavior(str(error)) from error

    def _conversation(
        self, messages: list[ModelMessage], parameters: ModelRequestParameters
    ) -> list[Message]:
        results = (p for one in messages for p in one.parts if isinstance(p, ToolReturnPart))
        if any(map(has_files, user_prompts(messages))) or any(part.files for part in results):
            raise TercelConfigError(
                "the conversation holds a file, and TercelModel reads only text.",
                hint="send the file's text instead.",
            )
        instructions = self._get_instruction_parts(messages, parameters) or []
        limit = self.router.limits.max_result_chars
        return [Message("system", part.content) for part in instructions] + [
            replace(one, content=cut(one.content, limit)) if one.role == "tool" else one
            for one in read_history(messages)
        ]

    def _respond(self, decision: Decision) -> ModelResponse:
        calls = [ToolCallPart(call.name, call.arguments, call.id) for call in decision.calls]
        reason: FinishReason = "tool_call" if calls else "length" if decision.truncated else "stop"
        return ModelResponse(
            [*calls] if calls else [TextPart(decision.text)],
            usage=RequestUsage(
                input_tokens=decision.usage.prompt_tokens,
                cache_read_tokens=decision.usage.cached_tokens,
                output_tokens=decision.usage.completion_tokens,
            ),
            model_name=self.model_name,
            provider_name=self.system,
            provider_details={"kind": decision.kind, "confidence": decision.confidence},
            finish_reason=reason,
        )


def _offer(
    tools: Sequence[ToolDefinition], settings: ModelSettings
) -> tuple[list[ToolDefinition], Choice]:
    choice = settings.get("tool_choice")
    if choice is None or isinstance(choice, str):
        return list(tools), choice or "auto"
    names = choice.function_tools if isinstance(choice, ToolOrOutput) else choice
    chosen = [tool for tool in tools if tool.name in names]
    if names and not chosen:
        raise TercelConfigError(f'the tool choice "{names[0]}" is not among the tools.')
    return chosen, "required" if chosen and isinstance(choice, list) else "auto"


def _describe(tool: ToolDefinition) -> dict[str, Any]:
    return {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters_json_schema,
    }


def _schema_of(outputs: Sequence[ToolDefinition]) -> dict[str, Any]:
    """The arguments of the only output tool, or `{"output": {NAME: arguments}}` for several."""
    if len(outputs) == 1:
        return outputs[0].parameters_json_schema
    definitions: dict[str, Any] = {}
    options = []
    for tool in outputs:
        arguments = dict(tool.parameters_json_schema)
        own = arguments.pop("$defs", {})
        if clash := [name for name in own if definitions.get(name, own[name]) != own[name]]:
            raise TercelConfigError(
                f'two output types use different types named "{clash[0]}".', hint="rename one."
            )
        definitions |= own
        options.append(_only(tool.name, arguments))
    return _only("output", {"anyOf": options}) | {"$defs": definitions}


def _only(key: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {key: schema},
        "required": [key],
        "additionalProperties": False,
    }


def _as_output_call(decision: Decision, outputs: Sequence[ToolDefinition]) -> Decision:
    if decision.calls or not outputs:
        return decision
    name, arguments = outputs[0].name, json.loads(decision.text)
    if len(outputs) > 1:
        ((name, arguments),) = arguments["output"].items()
    return replace(decision, calls=(ToolCall(name, arguments),))
