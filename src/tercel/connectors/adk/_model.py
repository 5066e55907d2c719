"""ADK's contents, tools and responses in tercel's terms, and the router as one of its models."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from google.adk.events import Event
from google.adk.models import BaseLlm, LlmCapabilities
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_context import ToolContext
from google.genai import types
from pydantic import Field, TypeAdapter

from tercel.connectors import _refusals as refusals
from tercel.connectors._inputs import AnyModel, described
from tercel.connectors._turn import Draft, Drafting, with_guidance
from tercel.connectors.adk._internals import CONFIRMATION, end_on_user, get_active_events
from tercel.errors import CallError, ErrorInfo
from tercel.messages import CallResult, Message, ToolCall, new_call_id
from tercel.routing import ChatRequest, Choice, Decision, Router, achat, as_router, total_tokens
from tercel.tools import Tool, jsonable, render_result

Response = dict[str, Any]
Usage = types.GenerateContentResponseUsageMetadata

_CHOICES: dict[types.FunctionCallingConfigMode | None, Choice] = {
    types.FunctionCallingConfigMode.ANY: "required",
    types.FunctionCallingConfigMode.NONE: "none",
}
# The other fields of a response may quote its text: logprobs, citations, a provider's extras.
_TEXTLESS = ("model_version", "finish_reason", "usage_metadata", "cache_metadata")


def parts_of(content: types.Content | None) -> list[types.Part]:
    return list(content.parts or ()) if content else []


def is_words(part: types.Part) -> bool:
    """Whether it is text that is said, as against reasoning."""
    return part.text is not None and not part.thought


def reply_text(content: types.Content | None) -> str:
    return "".join(part.text or "" for part in parts_of(content) if is_words(part))


def user_text(content: types.Content) -> str:
    return "\n".join(part.text for part in parts_of(content) if part.text is not None)


def require_text(reader: refusals.Reader, parts: Iterable[types.Part]) -> None:
    """Refuse a part that holds more than text, a call or a result."""
    plain = {"text", "thought", "thought_signature", "function_call", "function_response"}
    for part in parts:
        if part.function_response and part.function_response.parts:
            raise refusals.unreadable(reader, "function_response.parts")
        for name, value in part:
            if value is not None and name not in plain:
                raise refusals.unreadable(reader, name)


def json_schema(schema: Any) -> Mapping[str, Any]:
    """ADK takes JSON Schema, genai's own dialect of it, and Python types."""
    if isinstance(schema, Mapping):
        if not str(schema.get("type")).isupper():
            return schema
        schema = types.Schema.model_validate(schema)
    if isinstance(schema, types.Schema):
        return schema.json_schema.model_dump(mode="json", by_alias=True, exclude_none=True)
    return TypeAdapter(schema).json_schema()


def saying(role: str, text: str) -> types.Content:
    return types.Content(role=role, parts=[types.Part(text=text)])


def system_text(request: LlmRequest) -> str:
    """The system prompt, which a callback may have set in any of the forms that genai takes."""

    def texts(value: object) -> list[str]:
        if isinstance(value, list):
            return [text for item in value for text in texts(item)]
        if isinstance(value, types.Content):
            return texts(value.parts)
        text = value.text if isinstance(value, types.Part) else value
        return [text] if text and isinstance(text, str) else []

    return "\n\n".join(texts(request.config.system_instruction))


def to_call(call: types.FunctionCall) -> ToolCall:
    return ToolCall(call.name or "", jsonable(call.args or {}), call.id or new_call_id())


def call_part(call: ToolCall) -> types.Part:
    written = types.FunctionCall(id=call.id, name=call.name, args=jsonable(call.arguments))
    return types.Part(function_call=written)


def read_result(response: object) -> tuple[Any, str | None]:
    """The value and the failure. By ADK's custom, a lone `error` or `result` holds them."""
    if isinstance(response, dict) and len(response) == 1:
        if isinstance(error := response.get("error"), str):
            return None, error
        response = response.get("result", response)
    return response, None


def write_result(result: CallResult) -> Response:
    return {"error": result.error.message} if result.error else {"result": jsonable(result.result)}


def read_messages(contents: Iterable[types.Content | None]) -> Iterable[Message]:
    """Reasoning and the exchange about approval are no part of the conversation."""
    for content in filter(None, contents):
        parts = parts_of(content)
        responses = [part.function_response for part in parts if part.function_response]
        for one in responses:
            if one.name != CONFIRMATION:
                value, failure = read_result(one.response)
                error = None if failure is None else ErrorInfo("E_TOOL_EXCEPTION", failure)
                text = render_result(CallResult(one.name or "", result=value, error=error), None)
                yield Message("tool", text, call_id=one.id)
        if content.role == "model":
            made = [part.function_call for part in parts if part.function_call]
            calls = tuple(to_call(call) for call in made if call.name != CONFIRMATION)
            if (text := reply_text(content)) or calls:
                yield Message("assistant", text, calls=calls)
        elif (text := user_text(content)) or not responses:
            yield Message("user", text)


def read_history(events: Sequence[Event]) -> list[Message]:
    """All that a session has said and done, less what was rewound and the step under way."""
    messages = list(read_messages(event.content for event in get_active_events(list(events))))
    return messages[:-1] if messages and messages[-1].calls else messages


class AtomTool(BaseTool):
    """`carry_out` runs the call that the engine decided on, whatever ADK holds as arguments."""

    def __init__(self, tool: Tool, carry_out: Callable[[ToolContext], Awaitable[Response]]) -> None:
        super().__init__(name=tool.name, description=tool.description)
        self.tool = tool
        self._carry_out = carry_out

    def _get_declaration(self) -> types.FunctionDeclaration:
        return types.FunctionDeclaration(
            name=self.name,
            description=self.description,
            parameters_json_schema=self.tool.to_dict()["parameters"],
        )

    async def run_async(self, *, args: dict[str, Any], tool_context: ToolContext) -> Response:
        return await self._carry_out(tool_context)


def describe(tool: BaseTool | None, declared: types.FunctionDeclaration) -> Tool:
    """A tool of the framework, as one that tercel can offer and validate."""
    if isinstance(tool, AtomTool):
        return tool.tool  # It has its examples, and says if it has side effects.
    schema = declared.parameters_json_schema or declared.parameters
    return described(declared.name, declared.description, schema and json_schema(schema))


class TercelModel(BaseLlm):
    """A local model for any ADK agent: `LlmAgent(model=TercelModel(), ...)`.

    It reads text only, and decodes greedily. A question for the user comes as plain text.

    Args:
        model: a backend, a spec or a `Router`; `None` is tercel's default model.
        settings: any other keywords of `Router`.
    """

    router: Router = Field(exclude=True, repr=False)

    def __init__(self, model: AnyModel = None, **settings: Any) -> None:
        # ADK turns on a provider's features by the model's name, so the backend's is not used.
        fields: Any = {"model": "tercel", "router": as_router(model, settings)}
        super().__init__(**fields)

    @property
    def capabilities(self) -> LlmCapabilities:
        # Otherwise ADK asks for structure through a tool, whose call grounding would refuse.
        return LlmCapabilities(output_schema_and_tools=True)

    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        end_on_user(self, llm_request)
        async with aclosing(achat(self.router, _read(llm_request))) as items:
            async for item in items:
                if isinstance(item, Decision):
                    yield self._response(item)
                elif stream:
                    yield LlmResponse(content=saying("model", item.text), partial=True)

    def _response(self, decision: Decision) -> LlmResponse:
        usage, reasons = decision.usage, types.FinishReason
        parts = [call_part(call) for call in decision.calls] or [types.Part(text=decision.text)]
        return LlmResponse(
            content=types.Content(role="model", parts=parts),
            model_version=self.router.backend.name,
            finish_reason=reasons.MAX_TOKENS if decision.truncated else reasons.STOP,
            usage_metadata=Usage(
                prompt_token_count=usage.prompt_tokens,
                cached_content_token_count=usage.cached_tokens,
                candidates_token_count=usage.completion_tokens,
                total_token_count=total_tokens(usage),
            ),
        )


def _read(request: LlmRequest) -> ChatRequest:
    config = request.config
    require_text("TercelModel", (part for one in request.contents for part in parts_of(one)))
    if name := hosted_tool_in(request):
        raise refusals.uncallable_tool(name)
    if config.stop_sequences:
        raise refusals.stop_sequences()
    system = [Message("system", text)] if (text := system_text(request)) else []
    calling = config.tool_config and config.tool_config.function_calling_config
    calling = calling or types.FunctionCallingConfig()
    groups: Any = config.tools or ()
    declared = {one.name: one for group in groups for one in group.function_declarations or ()}
    plain = {"type": "object"} if config.response_mime_type == "application/json" else None
    schema = config.response_json_schema or config.response_schema or plain
    return ChatRequest(
        [*system, *read_messages(request.contents)],
        [describe(request.tools_dict.get(name), one) for name, one in declared.items()],
        _CHOICES.get(calling.mode, "auto"),
        schema=json_schema(schema) if schema else None,
        max_tokens=config.max_output_tokens,
        allowed=calling.allowed_function_names or None,
    )


def hosted_tool_in(request: LlmRequest) -> str | None:
    """The name of the first tool in `request` that is not a declared function."""
    for tool in request.config.tools or ():
        if not isinstance(tool, types.Tool):
            return type(tool).__name__
        for name, value in tool:
            if value is not None and name != "function_declarations":
                return name
    return None


async def write_draft(
    model: BaseLlm, request: LlmRequest, stream: bool, spent: list[Usage], guidance: str
) -> Drafting[LlmResponse]:
    """One attempt. `spent` gathers the usage of all, since rejected drafts were paid for too."""
    # Models change the request that they are given, and the next attempt needs it whole.
    config = request.config.model_copy()
    request = request.model_copy(update={"config": config, "contents": list(request.contents)})
    if guidance:
        config.system_instruction = with_guidance(system_text(request), guidance)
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


def _total(spent: list[Usage]) -> Usage | None:
    names = {name for one in spent for name, value in one if value and name.endswith("_count")}
    counts = {name: sum(getattr(one, name) or 0 for one in spent) for name in names}
    return spent[-1].model_copy(update=counts) if spent else None


def only_passed(draft: Draft[LlmResponse]) -> LlmResponse:
    """The response with only what the orbitals passed. Reasoning and media, unseen, go."""
    response, parts = draft.response, parts_of(draft.response.content)
    if draft.text == reply_text(response.content):
        parts = [part for part in parts if is_words(part) or part.function_call]
    else:
        words = [types.Part(text=draft.text)] if draft.text else []
        parts = words + [part for part in parts if part.function_call]
        response = LlmResponse(**{name: getattr(response, name) for name in _TEXTLESS})
    content = types.Content(role="model", parts=parts)
    return response.model_copy(update={"content": content, "logprobs_result": None})
