"""The router as one of ADK's models."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from google.adk.models import BaseLlm, LlmCapabilities
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types
from pydantic import PrivateAttr

from tercel.connectors._shared import AnyModel, refusals
from tercel.connectors.adk._messages import (
    call_part,
    json_schema,
    parts_of,
    read_messages,
    require_text,
    saying,
    system_text,
)
from tercel.connectors.adk._refusals import hosted_tool
from tercel.connectors.adk._tools import describe
from tercel.messages import Message
from tercel.routing import Decision, Router
from tercel.routing._chat import ChatRequest, achat, as_router, total_tokens
from tercel.routing._job import Choice
from tercel.tools import Tool

_CHOICES: dict[types.FunctionCallingConfigMode | None, Choice] = {
    types.FunctionCallingConfigMode.ANY: "required",
    types.FunctionCallingConfigMode.NONE: "none",
}


class TercelModel(BaseLlm):
    """A local model for any ADK agent: `LlmAgent(model=TercelModel(), ...)`.

    It reads text only, and decodes greedily. A question for the user comes as plain text.

    Args:
        model: a backend, a spec or a `Router`; `None` is tercel's default model.
        settings: any other keywords of `Router`.
    """

    _router: Router = PrivateAttr()

    def __init__(self, model: AnyModel = None, **settings: Any) -> None:
        # ADK turns on a provider's features by the model's name, so the backend's is not used.
        super().__init__(model="tercel")
        self._router = as_router(model, settings)

    @property
    def router(self) -> Router:
        return self._router

    @property
    def capabilities(self) -> LlmCapabilities:
        # Otherwise ADK asks for structure through a tool, whose call grounding would refuse.
        return LlmCapabilities(output_schema_and_tools=True)

    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        self._maybe_append_user_content(llm_request)
        async with aclosing(achat(self._router, _read(llm_request))) as items:
            async for item in items:
                if isinstance(item, Decision):
                    decision = item
                elif stream:
                    yield LlmResponse(content=saying("model", item.text), partial=True)
        yield _response(decision, self._router.backend.name)


def _read(request: LlmRequest) -> ChatRequest:
    config = request.config
    require_text("TercelModel", (part for one in request.contents for part in parts_of(one)))
    if name := hosted_tool(request):
        raise refusals.uncallable_tool(name)
    if config.stop_sequences:
        raise refusals.stop_sequences()
    system = [Message("system", text)] if (text := system_text(request)) else []
    calling = config.tool_config and config.tool_config.function_calling_config
    calling = calling or types.FunctionCallingConfig()
    return ChatRequest(
        [*system, *read_messages(request.contents)],
        _tools(request),
        _CHOICES.get(calling.mode, "auto"),
        schema=_answer_schema(config),
        max_tokens=config.max_output_tokens,
        allowed=calling.allowed_function_names or None,
    )


def _tools(request: LlmRequest) -> list[Tool]:
    tools: dict[str | None, Tool] = {}
    for group in request.config.tools or ():
        assert isinstance(group, types.Tool)
        for one in group.function_declarations or ():
            tools[one.name] = describe(request.tools_dict.get(one.name or ""), one)
    return list(tools.values())


def _answer_schema(config: types.GenerateContentConfig) -> Mapping[str, Any] | None:
    if schema := config.response_json_schema or config.response_schema:
        return json_schema(schema)
    return {"type": "object"} if config.response_mime_type == "application/json" else None


def _response(decision: Decision, model_version: str) -> LlmResponse:
    usage, reasons = decision.usage, types.FinishReason
    parts = [call_part(call) for call in decision.calls] or [types.Part(text=decision.text)]
    return LlmResponse(
        content=types.Content(role="model", parts=parts),
        model_version=model_version,
        finish_reason=reasons.MAX_TOKENS if decision.truncated else reasons.STOP,
        usage_metadata=types.GenerateContentResponseUsageMetadata(
            prompt_token_count=usage.prompt_tokens,
            cached_content_token_count=usage.cached_tokens,
            candidates_token_count=usage.completion_tokens,
            total_token_count=total_tokens(usage),
        ),
    )
