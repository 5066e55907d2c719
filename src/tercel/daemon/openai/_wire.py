"""The bodies of OpenAI's APIs, as far as the daemon reads and writes them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from tercel.daemon._http import ERRORS, Data
from tercel.wire.hawk import GuardRecord, WireModel

MAY_STREAM: dict[int | str, Data] = {
    200: {
        "description": "The reply; with `stream`, its events.",
        "content": {"text/event-stream": {}},
    }
}


def new_router() -> APIRouter:
    errors = {key: about | {"model": OpenAIError} for key, about in ERRORS.items()}
    return APIRouter(prefix="/v1", tags=["openai"], responses=errors)


def frame(data: Data) -> str:
    # In ASCII, since some clients also end a line at U+0085, U+2028 and U+2029.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def _refused(hint: str, default: object = None) -> Any:
    """A field that cannot be honoured. `refusals` finds those that a request sets."""
    return Field(default=default, description=f"Refused: {hint}")


class _Body(WireModel):
    model_config = ConfigDict(defer_build=False)

    def refusals(self) -> Iterator[tuple[str, str]]:
        """The name and the hint of each refused field that is set."""
        for name, about in type(self).model_fields.items():
            _, is_refused, hint = (about.description or "").partition("Refused: ")
            if is_refused and getattr(self, name) not in (None, about.default, [], ""):
                yield name, hint


class CompletionMessage(_Body):
    """`content` is text, or a list of text parts."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] = ""
    refusal: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None


class FunctionSchema(_Body):
    name: str
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    strict: bool = False


class FunctionTool(_Body):
    type: Literal["function"] = "function"
    function: FunctionSchema


class StreamOptions(_Body):
    include_usage: bool = False


class CompletionRequest(_Body):
    """Null means absent. Other fields, such as `temperature`, are ignored."""

    messages: list[CompletionMessage] = Field(min_length=1)
    model: str = Field(default="", description="Any name: the daemon serves one model.")
    tools: list[FunctionTool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] | None = None
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    stop: str | list[str] = Field(default_factory=list)
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    modalities: list[Literal["text"]] | None = None
    n: int = _refused("it must be 1, since greedy decoding gives the same choice each time.", 1)
    logprobs: bool = _refused('the reply has "tercel.confidence".', False)
    functions: list[Any] | None = _refused('send them as "tools".')
    web_search_options: dict[str, Any] | None = _refused("offer a tool that searches.")


class CalledFunction(BaseModel):
    name: str
    arguments: str


class FunctionCall(BaseModel):
    id: str
    type: Literal["function"]
    function: CalledFunction


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    refusal: str | None
    tool_calls: list[FunctionCall] = Field(default_factory=list)


class CompletionChoice(BaseModel):
    index: int
    message: AssistantMessage
    finish_reason: Literal["stop", "length", "tool_calls", "content_filter"]
    logprobs: None


class PromptDetails(BaseModel):
    cached_tokens: int


class CompletionUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class Notes(BaseModel):
    status: Literal["tool", "final", "clarify", "blocked"]
    confidence: float | None
    guards: list[GuardRecord]


class CompletionNotes(Notes):
    """`altered` are the indexes of the messages that orbitals rewrote or kept from the model."""

    altered: list[int]


class Completion(BaseModel):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: CompletionUsage
    tercel: CompletionNotes


class ResponseTool(FunctionSchema):
    """Only a function. As at OpenAI, it is strict unless it says otherwise."""

    type: str = "function"
    name: str = ""
    strict: bool = True


class TextOptions(_Body):
    format: dict[str, Any] = Field(default_factory=lambda: {"type": "text"})


class ResponseSettings(_Body):
    """The part of a request that its response repeats."""

    instructions: str | None = None
    tools: list[ResponseTool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    max_output_tokens: int | None = Field(default=None, ge=1)
    truncation: Literal["auto", "disabled"] = "disabled"
    previous_response_id: str | None = None
    store: bool = True
    metadata: dict[str, str] = Field(default_factory=dict)


class ResponseRequest(ResponseSettings):
    """Null means absent. Other fields, such as `temperature` and `reasoning`, are ignored."""

    input: str | list[dict[str, Any]] = Field(default_factory=list)
    model: str = Field(default="", description="Any name: the daemon serves one model.")
    stream: bool = False
    include: list[str] = Field(default_factory=list, description="Logprobs are refused.")
    top_logprobs: int = _refused('the response has "tercel.confidence".', 0)
    background: bool = _refused("stream the response instead.", False)
    conversation: Any = _refused('send "previous_response_id" instead.')
    prompt: Any = _refused('send its text as "instructions".')
    context_management: Any = _refused('set "truncation" to auto instead.')
    moderation: Any = _refused("give the agent guards instead.")
    image: Any = _refused("the model writes only text.")


class Item(BaseModel):
    """A message has `role` and `content`. A call and its `output` share a `call_id`."""

    id: str
    type: Literal["message", "function_call", "function_call_output"]
    status: Literal["completed", "incomplete"]
    role: str | None = None
    content: list[dict[str, Any]] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | None = None


class ResponseUsage(BaseModel):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ResponseObject(ResponseSettings):
    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    model: str
    status: Literal["completed", "incomplete"]
    incomplete_details: dict[str, str] | None
    error: None
    output: list[Item]
    usage: ResponseUsage
    tercel: Notes


class ItemList(BaseModel):
    object: Literal["list"]
    data: list[Item]
    first_id: str | None
    last_id: str | None
    has_more: bool


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response"]
    deleted: Literal[True]


class ServedModel(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class ServedModels(BaseModel):
    object: Literal["list"]
    data: list[ServedModel]


class OpenAIFault(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class OpenAIError(BaseModel):
    error: OpenAIFault
