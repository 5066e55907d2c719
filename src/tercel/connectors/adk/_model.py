"""tercel's router as one of ADK's models, and any model under the output orbitals."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any

from google.adk.events import Event
from google.adk.models import BaseLlm, LlmCapabilities
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types
from pydantic import PrivateAttr

from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import AnyModel
from tercel.connectors._turn import Attempt, Draft, with_guidance
from tercel.connectors.adk._approval import Turn, check_tools
from tercel.connectors.adk._internals import (
    end_on_user,
)
from tercel.connectors.adk._messages import (
    call_part,
    describe,
    is_words,
    json_schema,
    parts_of,
    read_history,
    read_messages,
    reply_text,
    require_text,
    saying,
    system_text,
)
from tercel.errors import CallError
from tercel.messages import Message
from tercel.routing import ChatRequest, Choice, Decision, Router, achat, as_router, total_tokens
from tercel.tools import Tool

_CHOICES: dict[types.FunctionCallingConfigMode | None, Choice] = {
    types.FunctionCallingConfigMode.ANY: "required",
    types.FunctionCallingConfigMode.NONE: "none",
}
_Usage = types.GenerateContentResponseUsageMetadata
_Items = AsyncGenerator[str | Draft[LlmResponse], None]
# The other fields of a response may quote its text: log-odds, citations, a provider's extras.
_TEXTLESS = ("model_version", "finish_reason", "usage_metadata", "cache_metadata")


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
        end_on_user(self, llm_request)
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
    if name := _hosted_tool(request):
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


class Replies:
    """Puts all that the agent would say through the output orbitals. ADK never holds a draft."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._is_enforced = turn.engine.enforces("output")

    async def generate(
        self, model: BaseLlm, request: LlmRequest, stream: bool
    ) -> AsyncGenerator[LlmResponse, None]:
        if name := _hosted_tool(request):
            raise refusals.hosted_tool(name)
        check_tools(self._turn.engine, request.tools_dict.values())
        attempt = partial(self._attempt, model, request, stream, [])
        async with aclosing(self._guarded(attempt)) as items:
            async for item in items:
                if isinstance(item, Draft):
                    self._turn.passed_text = (False, item.text)
                    yield self._as_passed(item)
                elif stream:
                    self._turn.passed_text = (True, item)
                    yield LlmResponse(content=saying("model", item), partial=True)

    async def screen(self, event: Event) -> bool:
        """Check text that a callback or a plugin wrote, and say whether `event` may go out.

        There is no model to ask again for such text, so guidance ends in the refusal.
        """
        text, has_calls = reply_text(event.content), bool(event.get_function_calls())
        if not (text.strip() or has_calls) or (bool(event.partial), text) == self._turn.passed_text:
            return True
        if event.partial:
            return not self._is_enforced
        if event.long_running_tool_ids and not text:
            return True

        async def same(_guidance: str) -> _Items:
            yield Draft(LlmResponse(content=event.content), text, has_calls=has_calls)

        async for item in self._guarded(same):
            if isinstance(item, Draft):
                self._turn.passed_text = (False, item.text)
                event.content = self._as_passed(item).content
        return True

    def _guarded(self, attempt: Attempt[LlmResponse]) -> _Items:
        return self._turn.respond(read_history(self._turn.session.events), attempt)

    async def _attempt(
        self, model: BaseLlm, request: LlmRequest, stream: bool, spent: list[_Usage], guidance: str
    ) -> _Items:
        """`spent` gathers the usage of every draft, since rejected ones were paid for too."""
        # Models change the request that they are given, and the next attempt needs it whole.
        config = request.config.model_copy()
        request = request.model_copy(update={"config": config, "contents": list(request.contents)})
        if guidance:
            config.system_instruction = with_guidance(system_text(request), guidance)
        if self._turn.state.is_refusing and config.tools:
            none = types.FunctionCallingConfig(mode=types.FunctionCallingConfigMode.NONE)
            config.tool_config = types.ToolConfig(function_calling_config=none)
        last, pieces, parts = LlmResponse(), [], []
        async with aclosing(model.generate_content_async(request, stream=stream)) as responses:
            async for response in responses:
                if not response.partial:  # Some streams close their text and their calls apart.
                    last = response
                    parts += parts_of(response.content)
                elif text := reply_text(response.content):
                    pieces.append(text)
                    yield text
        if last.error_code and not parts:
            raise CallError("E_EMPTY", f"the model gave no reply: {last.error_code}.")
        content = types.Content(role="model", parts=parts or [types.Part(text="".join(pieces))])
        spent += filter(None, [last.usage_metadata])
        whole = last.model_copy(update={"content": content, "usage_metadata": _total(spent)})
        yield Draft(whole, reply_text(content), has_calls=bool(whole.get_function_calls()))

    def _as_passed(self, draft: Draft[LlmResponse]) -> LlmResponse:
        """The response with only what the orbitals passed. Reasoning and media, unseen, go."""
        response = draft.response
        if not self._is_enforced:
            return response
        parts = parts_of(response.content)
        if draft.text == reply_text(response.content):
            parts = [part for part in parts if is_words(part) or part.function_call]
        else:
            words = [types.Part(text=draft.text)] if draft.text else []
            parts = words + [part for part in parts if part.function_call]
            response = LlmResponse(**{name: getattr(response, name) for name in _TEXTLESS})
        content = types.Content(role="model", parts=parts)
        return response.model_copy(update={"content": content, "logprobs_result": None})


class GuardedModel(BaseLlm):
    """`inner`, for one model call of one turn."""

    inner: BaseLlm
    replies: Replies

    def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        return self.replies.generate(self.inner, llm_request, stream)


def _hosted_tool(request: LlmRequest) -> str | None:
    """The name of the first tool in `request` that is not a declared function."""
    for tool in request.config.tools or ():
        if not isinstance(tool, types.Tool):
            return type(tool).__name__
        for name, value in tool:
            if value is not None and name != "function_declarations":
                return name
    return None


def _total(spent: list[_Usage]) -> _Usage | None:
    if not spent:
        return None
    counts = {
        name: sum(getattr(one, name) or 0 for one in spent)
        for name, value in spent[-1]
        if name.endswith("_count") and value is not None
    }
    return spent[-1].model_copy(update=counts)
