"""The guards on each model call.

The framework's loop gets one message a step, made here from what the guards passed. A step that
pauses gives it no calls, so none runs and none is stored. On resumption the saved step stands in
for the model, and the loop goes on as if the calls had just been made.
"""

from __future__ import annotations

import uuid
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

import agent_framework as af

from tercel.connectors._shared import Draft, guarded_response, refusals
from tercel.connectors.maf._calls import CallGuard
from tercel.connectors.maf._messages import calls_in, contents_of, read_messages, text_of
from tercel.connectors.maf._refusals import check_draft, check_options
from tercel.connectors.maf._run import Next, Run, call_inside
from tercel.connectors.maf._session import Paused
from tercel.errors import CallError, TercelConfigError
from tercel.messages import Message, new_call_id


class StepGuard(af.ChatMiddleware):
    """The outermost chat middleware of one run."""

    def __init__(self, run: Run, calls: CallGuard) -> None:
        self._run = run
        self._calls = calls

    async def process(self, context: af.ChatContext, call_next: Next) -> None:
        check_options(context.client, {**context.kwargs, **(context.options or {})})
        response_format = (context.options or {}).get("response_format")
        collect = partial(af.ChatResponse.from_updates, output_format_type=response_format)
        updates = self._updates(context, call_next)
        if not context.stream:
            context.result = collect([update async for update in updates])
            return
        # The framework takes up what compaction did to the messages as soon as this returns.
        first = await anext(updates)
        context.result = af.ResponseStream(_after(first, updates), finalizer=collect)

    async def _updates(
        self, context: af.ChatContext, call_next: Next
    ) -> AsyncGenerator[af.ChatResponseUpdate, None]:
        run, message_id = self._run, uuid.uuid4().hex
        run.message_ids.add(message_id)
        update = partial(af.ChatResponseUpdate, role="assistant", message_id=message_id)
        history = read_messages(context.messages)
        if run.paused:  # Agent middleware has called again.
            yield update()
        elif run.reply is not None:
            run.released.append(run.reply)
            yield update(contents=[af.Content.from_text(run.reply)], finish_reason="stop")
        elif pause := run.resumed:
            _require_offered(pause, context)
            contents = await self._cleared(pause.step, context, history, pause.answers)
            run.spend(pause)
            yield update(contents=contents, finish_reason="tool_calls")
        else:
            responses: list[af.ChatResponse] = []
            attempt = partial(self._attempt, context, call_next, responses)
            async with aclosing(guarded_response(run.engine, run.turn, history, attempt)) as items:
                async for item in items:
                    text = item if isinstance(item, str) else item.text
                    run.released.append(text)
                    if isinstance(item, str):
                        yield update(contents=[af.Content.from_text(text)])
                        continue
                    contents = await self._cleared(self._passed(item), context, history, {})
                    # What was streamed may begin with a draft that was then rejected.
                    yield update(contents=contents, merge_mode="replace")
            yield self._closing(responses)

    async def _attempt(
        self,
        context: af.ChatContext,
        call_next: Next,
        responses: list[af.ChatResponse],
        guidance: str,
    ) -> AsyncGenerator[str | Draft[list[af.Content]], None]:
        given = context.options
        context.options = options = self._options(given or {}, guidance)
        may_call = bool(options.get("tools")) and not _forbids_calls(options.get("tool_choice"))
        try:
            response = await call_inside(context, call_next) or af.ChatResponse()
        finally:
            context.options = given
        if isinstance(response, af.ResponseStream):
            async with response as stream:
                async for update in stream:
                    if update.merge_mode != "replace" and (text := text_of(update.contents)):
                        yield text
                response = await stream.get_final_response()
        responses.append(response)
        check_draft(contents := contents_of(response.messages))
        text, calls = text_of(contents), calls_in(contents)
        if calls and not may_call:
            if not text.strip():
                raise CallError(
                    "E_LOOP",
                    f'the model called "{calls[0].name}" when it had to answer.',
                    hint="if the run needs more steps, raise the chat client's max_iterations.",
                )
            contents, calls = [one for one in contents if one.type != "function_call"], []
        for call in calls:
            call.id = new_call_id()
            call.call_id = call.call_id or call.id
        yield Draft(contents, text, has_calls=bool(calls))

    def _options(self, given: Mapping[str, Any], guidance: str) -> dict[str, Any]:
        options = dict(given)
        if guidance:
            options |= af.merge_chat_options(
                {"instructions": options.get("instructions")}, {"instructions": guidance}
            )
        if self._run.turn.is_refusing:
            options["tool_choice"] = "none"
        return options

    def _passed(self, draft: Draft[list[af.Content]]) -> list[af.Content]:
        """Under output orbitals: their text, the calls, and reasoning that nobody can read."""
        if not self._run.engine.enforces("output"):
            return draft.response
        sealed = [one for one in draft.response if one.type == "text_reasoning" and not one.text]
        words = [af.Content.from_text(draft.text)] if draft.text else []
        return [*sealed, *words, *calls_in(draft.response)]

    async def _cleared(
        self,
        contents: list[af.Content],
        context: af.ChatContext,
        history: Sequence[Message],
        answers: Mapping[str, bool],
    ) -> list[af.Content]:
        """The contents that the loop may act on: only the words, if a call has to wait."""
        run, tools = self._run, (context.options or {}).get("tools") or []
        requests = await self._calls.check(calls_in(contents), tools, history, answers)
        if not requests:
            return contents
        if run.session is None:
            name = next(one.function_call.name for one in requests if one.function_call)
            remedy = "pass session=agent.create_session()"
            raise refusals.cannot_pause(name or "", "it has no session", remedy)
        step = [one for one in contents if one.type != "text"]
        run.paused = Paused(run.engine.atom.name, run.turn.save(), step, requests)
        return [one for one in contents if one.type == "text"]

    def _closing(self, responses: Sequence[af.ChatResponse]) -> af.ChatResponseUpdate:
        """What all attempts cost, and how the last one ended. Its raw form holds the draft."""
        usage, last = af.UsageDetails(), responses[-1]
        for response in responses:
            usage = af.add_usage_details(usage, response.usage_details)
        return af.ChatResponseUpdate(
            contents=[af.Content.from_usage(usage)] if usage else [],
            response_id=last.response_id,
            model=last.model,
            created_at=last.created_at,
            finish_reason=last.finish_reason,
            additional_properties=None
            if self._run.engine.enforces("output")
            else last.additional_properties,
        )


def _require_offered(pause: Paused, context: af.ChatContext) -> None:
    offered = {tool.name for tool in (context.options or {}).get("tools") or ()}
    for call in (request.function_call for request in pause.requests):
        if call and call.name not in offered:
            raise TercelConfigError(
                f'the paused call is of "{call.name}", which this run does not have.',
                hint="resume with the tools of the run that paused.",
            )


def _forbids_calls(tool_choice: Any) -> bool:
    return (af.validate_tool_mode(tool_choice) or {}).get("mode") == "none"


async def _after(
    first: af.ChatResponseUpdate, rest: AsyncGenerator[af.ChatResponseUpdate, None]
) -> AsyncGenerator[af.ChatResponseUpdate, None]:
    async with aclosing(rest):
        yield first
        async for update in rest:
            yield update
