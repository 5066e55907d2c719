"""A turn's words. Drafts stay inside the model call, so ADK never holds one."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from google.adk.events import Event
from google.adk.models import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.sessions import Session
from google.genai import types

from tercel.connectors._shared import Attempt, Draft, guarded_response, with_guidance
from tercel.connectors.adk._messages import (
    is_words,
    parts_of,
    read_history,
    reply_text,
    saying,
    system_text,
)
from tercel.connectors.adk._refusals import check_request
from tercel.errors import CallError
from tercel.guards import Engine, TurnState

_Usage = types.GenerateContentResponseUsageMetadata
_Items = AsyncGenerator[str | Draft[LlmResponse], None]

# The other fields of a response may quote its text: log-odds, citations, a provider's extras.
_TEXTLESS = ("model_version", "finish_reason", "usage_metadata", "cache_metadata")


class Replies:
    """Puts all that the agent would say through the output orbitals."""

    def __init__(self, engine: Engine, turn: TurnState, session: Session) -> None:
        self._engine, self._turn, self._session = engine, turn, session
        self._is_enforced = engine.enforces("output")
        self._passed: tuple[bool, str] | None = None

    async def generate(
        self, model: BaseLlm, request: LlmRequest, stream: bool
    ) -> AsyncGenerator[LlmResponse, None]:
        check_request(self._engine, request)
        attempt = partial(self._attempt, model, request, stream, [])
        async with aclosing(self._guarded(attempt)) as items:
            async for item in items:
                if isinstance(item, Draft):
                    self._passed = (False, item.text)
                    yield self._as_passed(item)
                elif stream:
                    self._passed = (True, item)
                    yield LlmResponse(content=saying("model", item), partial=True)

    async def screen(self, event: Event) -> bool:
        """Check text that a callback or a plugin wrote, and say whether `event` may go out.

        There is no model to ask again for such text, so guidance ends in the refusal.
        """
        text, has_calls = reply_text(event.content), bool(event.get_function_calls())
        if not (text.strip() or has_calls) or (bool(event.partial), text) == self._passed:
            return True
        if event.partial:
            return not self._is_enforced
        if event.long_running_tool_ids and not text:
            return True

        async def same(_guidance: str) -> _Items:
            yield Draft(LlmResponse(content=event.content), text, has_calls=has_calls)

        async for item in self._guarded(same):
            if isinstance(item, Draft):
                self._passed = (False, item.text)
                event.content = self._as_passed(item).content
        return True

    def _guarded(self, attempt: Attempt[LlmResponse]) -> _Items:
        history = read_history(self._session.events)
        return guarded_response(self._engine, self._turn, history, attempt)

    async def _attempt(
        self, model: BaseLlm, request: LlmRequest, stream: bool, spent: list[_Usage], guidance: str
    ) -> _Items:
        """`spent` gathers the usage of every draft, since rejected ones were paid for too."""
        # Models change the request that they are given, and the next attempt needs it whole.
        config = request.config.model_copy()
        request = request.model_copy(update={"config": config, "contents": list(request.contents)})
        if guidance:
            config.system_instruction = with_guidance(system_text(request), guidance)
        if self._turn.is_refusing and config.tools:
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


def _total(spent: list[_Usage]) -> _Usage | None:
    if not spent:
        return None
    counts = {
        name: sum(getattr(one, name) or 0 for one in spent)
        for name, value in spent[-1]
        if name.endswith("_count") and value is not None
    }
    return spent[-1].model_copy(update=counts)
