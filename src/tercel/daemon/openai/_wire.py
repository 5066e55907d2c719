"""The bodies of OpenAI's chat API, as far as the daemon reads and writes them."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from tercel.wire.hawk import GuardRecord, WireModel


class _Body(WireModel):
    model_config = ConfigDict(defer_build=False)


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
    n: int = Field(default=1, description="Only 1, since decoding is greedy.")
    modalities: list[Literal["text"]] | None = None
    logprobs: bool = Field(default=False, description="Refused.")
    functions: list[Any] | None = Field(default=None, description="Refused: send `tools`.")
    web_search_options: dict[str, Any] | None = Field(default=None, description="Refused.")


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


class CompletionNotes(BaseModel):
    """`altered` are the indexes of the messages that orbitals rewrote or kept from the model."""

    status: Literal["tool", "final", "clarify", "blocked"]
    confidence: float | None
    guards: list[GuardRecord]
    altered: list[int]


class Completion(BaseModel):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: CompletionUsage
    tercel: CompletionNotes


class ServedModel(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class ServedModels(BaseModel):
    object: Literal["list"]
    data: list[ServedModel]


class CompletionFault(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class CompletionError(BaseModel):
    error: CompletionFault
