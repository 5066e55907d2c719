"""The router as one of ADK's models."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from google.adk.models import BaseLlm, LlmCapabilities
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types
from pydantic import PrivateAttr, TypeAdapter

from tercel._runtime import aiterate
from tercel.backends import ModelLike
from tercel.connectors.adk._content import (
    attachment,
    call_part,
    parts_of,
    saying,
    system_text,
    to_messages,
)
from tercel.connectors.adk._refusals import hosted_tool
from tercel.connectors.adk._tools import AtomTool
from tercel.errors import TercelConfigError
from tercel.messages import Message
from tercel.routing import Decision, Router
from tercel.routing._chat import ChatRequest, as_router, chat
from tercel.routing._job import Choice
from tercel.tools import ToolLike
from tercel.tools._render import cut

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

    def __init__(self, model: Router | ModelLike = None, **settings: Any) -> None:
        # ADK turns on a provider's features by the model's name, so the backend's is not used.
        super().__init__(model="tercel")
        self._router = as_router(model, settings)

    @property
    def capabilities(self) -> LlmCapabilities:
        # Otherwise ADK asks for structure through a tool, whose call grounding would refuse.
        return LlmCapabilities(output_schema_and_tools=True)

    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        self._maybe_append_user_content(llm_request)
        async with aclosing(aiterate(chat(self._router, self._read(llm_request)))) as items:
            async for item in items:
                if isinstance(item, Decision):
                    decision = item
                elif stream:
                    yield LlmResponse(content=saying("model", item.text), partial=True)
        yield _response(decision, self._router.backend.name)

    def _read(self, request: LlmRequest) -> ChatRequest:
        if kind := attachment(part for one in request.contents for part in parts_of(one)):
            raise TercelConfigError(f"a message has a part with {kind}; only text is read.")
        if name := hosted_tool(request):
            raise TercelConfigError(f'tool "{name}" is run by a provider, and this model has none.')
        messages = [Message("system", text)] if (text := system_text(request)) else []
        limit = self._router.limits.max_result_chars
        for one in to_messages(request.contents):
            is_result = one.role == "tool"
            messages.append(replace(one, content=cut(one.content, limit)) if is_result else one)
        config = request.config
        calling = config.tool_config and config.tool_config.function_calling_config
        calling = calling or types.FunctionCallingConfig()
        return ChatRequest(
            messages,
            _tools(request, calling.allowed_function_names),
            _CHOICES.get(calling.mode, "auto"),
            schema=_answer_schema(config),
            max_tokens=config.max_output_tokens,
        )


def _tools(request: LlmRequest, allowed: list[str] | None) -> list[ToolLike]:
    tools: dict[str, ToolLike] = {}
    for group in request.config.tools or ():
        assert isinstance(group, types.Tool)
        for one in group.function_declarations or ():
            name, schema = one.name or "", one.parameters_json_schema or one.parameters
            if isinstance(known := request.tools_dict.get(name), AtomTool):
                tools[name] = known.tool  # It has its examples, and says if it has side effects.
            else:
                shape = schema and _json_schema(schema)
                tools[name] = {"name": name, "description": one.description, "parameters": shape}
    if unknown := [name for name in allowed or () if name not in tools]:
        raise TercelConfigError(f'the tool choice "{unknown[0]}" is not among the tools.')
    return [tool for name, tool in tools.items() if not allowed or name in allowed]


def _answer_schema(config: types.GenerateContentConfig) -> Mapping[str, Any] | None:
    if schema := config.response_json_schema or config.response_schema:
        return _json_schema(schema)
    is_json = config.response_mime_type == "application/json"
    return {"type": "object", "additionalProperties": True} if is_json else None


def _json_schema(schema: Any) -> Mapping[str, Any]:
    """ADK takes JSON Schema, genai's own dialect of it, and Python types."""
    if isinstance(schema, Mapping):
        if not str(schema.get("type")).isupper():
            return schema
        schema = types.Schema.model_validate(schema)
    if isinstance(schema, types.Schema):
        return schema.json_schema.model_dump(mode="json", by_alias=True, exclude_none=True)
    return TypeAdapter(schema).json_schema()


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
            total_token_count=usage.prompt_tokens + usage.completion_tokens,
        ),
    )
