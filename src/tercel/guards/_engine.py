"""Every decision about a turn, whichever framework runs it. All of its waiting is in `_waiting`.

A turn goes `start_turn`, `run_input`, then any number of steps and results, `run_output` until it
settles, and `finish_turn`; `abort_turn` ends it at any point.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypedDict, TypeVar, Unpack

from tercel._settings import Limits
from tercel.errors import DECLINED, CallError, ErrorInfo
from tercel.guards._chain import Chain, Outcome, OutputGate, as_json, with_result
from tercel.guards._orbital import SIDES, OrbitalContext, Side, Verdict, is_built_in
from tercel.guards._results import (
    CallDecision,
    FinalAction,
    InputDecision,
    OrbitalResult,
    OutputDecision,
    OutputKind,
    Recorder,
    ResultDecision,
    Step,
    TurnReport,
)
from tercel.guards._settings import AtomSettings
from tercel.guards._state import Approval, Ending, History, Transcript, TurnState, new_id
from tercel.guards._waiting import ask_approver, awaited, notify, run_blocking
from tercel.messages import CallResult, Message, ToolCall, as_messages
from tercel.routing import check_size
from tercel.tools import Registry, Tool, ToolLike, as_tool, jsonable, render_result
from tercel.tracing import Span, start_span

Ask = str | Callable[[ToolCall], Awaitable[str | None]] | None
DecisionT = TypeVar("DecisionT", InputDecision, OutputDecision, CallDecision, ResultDecision)

_WITHHELD = "The call was made, but its result is withheld."

_log = logging.getLogger("tercel.guards")


class StepOptions(TypedDict, total=False):
    """`answers` go by a call's id, and `tools` by name. `ask` is as for `Engine.run_call`.

    `unusable` are the ids of calls that the framework will refuse itself, as it does one to an
    unknown tool. They get no decision, and count as failed.
    """

    answers: Mapping[str, bool] | None
    tools: Mapping[str, ToolLike] | None
    ask: Ask
    unusable: Collection[str]


class Engine:
    """Runs an atom's orbitals. Steps taken out of order raise `RuntimeError`.

    Attributes:
        atom: the atom whose `create_engine` made it.
        tools: the atom's tools, with its marks.
    """

    def __init__(self, atom: AtomSettings) -> None:
        self.atom = atom
        self.tools = self._marked_tools()
        self._recorder = Recorder(atom.capture_content, atom.redactor)
        chain = partial(Chain, recorder=self._recorder, observe=atom.observe)
        self._chains = {side: chain(atom.orbitals(side)) for side in SIDES}
        self._after_judge = chain([one for one in atom.output_orbitals if not one.calls_model])
        again = [one for one in atom.call_orbitals if one._checks_again]
        self._before_start = chain(again)
        self._checked_again = {name for one in again for name in one._argument_names}

    def enforces(self, side: Side) -> bool:
        """Whether an orbital may stop or change what crosses `side`, and does not only observe."""
        return self._chains[side].enforces

    @property
    def needs_whole_history(self) -> bool:
        """Whether an orbital may judge differently if it is shown only the latest messages."""
        orbitals = [one for side in SIDES for one in self.atom.orbitals(side)]
        return any(one._counts_history or not is_built_in(one) for one in orbitals)

    def start_turn(self, *, conversation_id: str | None = None, tainted: bool = False) -> TurnState:
        """`tainted` is the last turn's `is_tainted`, for a history that may have lost the cause."""
        return self._traced(TurnState(new_id(), conversation_id or new_id(), is_tainted=tainted))

    def resume_turn(self, saved: Mapping[str, Any]) -> TurnState:
        """Go on, past its input, with the paused turn whose `save()` gave `saved`."""
        return self._traced(TurnState.load(saved))

    def reopen_output(self, turn: TurnState) -> None:
        """Permit more checks, when the framework calls the model after a settled reply."""
        turn.reopen()

    async def run_input(
        self, turn: TurnState, *, message: str, history: History = ()
    ) -> InputDecision:
        """Check the user's `message`. `history` is what came before it.

        A message past the connector's `limits` raises `E_LIMIT`, and no orbital reads it.
        """
        turn.expect("run_input", "started")
        check_size([Message("user", message)], self.atom.limits)
        history = as_messages(history)
        turn.distrust(tainted=self._is_tainted(turn, history))
        ctx = turn.context("input", message, history)
        decision = await self._check(turn, ctx, self._decide_input)
        if turn.span.wants_content:
            turn.span.set({"tercel.user_message": decision.message})
        return decision

    async def _decide_input(self, turn: TurnState, outcome: Outcome) -> InputDecision:
        verdict, placeholder = outcome.stop, self.atom.blocked_placeholder
        if verdict is None:
            turn.open(outcome.annotations, outcome.guidance)
            return InputDecision("proceed", outcome.ctx.message, guidance=turn.guidance)
        if verdict.guidance:
            guidance = (*outcome.guidance, self.atom.blocked_guidance, verdict.guidance)
            turn.open(outcome.annotations, guidance, refusing=True)
            return InputDecision(
                "guided_refusal", placeholder, guidance=guidance, redact_user_message=True
            )
        blocked, reply = verdict.action == "block", await self._reply(verdict, outcome)
        turn.open(outcome.annotations)
        turn.settle(reply, "blocked" if blocked else "orbital_response")
        message = placeholder if blocked else outcome.ctx.message
        return InputDecision("reply", message, reply=reply, redact_user_message=blocked)

    def open_gate(self, turn: TurnState, *, history: History = ()) -> OutputGate:
        """Announce a model call, and return a gate for its text, to be shown while it is written.

        This ends the step before it, whose approvals lapse.
        """
        turn.expect("open_gate", "open")
        turn.end_step()
        return OutputGate(self._chains["output"], turn.context("output", "", history))

    async def run_output(
        self, turn: TurnState, *, reply: str, history: History = ()
    ) -> OutputDecision:
        """Check a draft. `history` holds the user's message. A blank draft raises `E_EMPTY`."""
        turn.expect("run_output", "open")
        if not reply.strip():
            raise CallError("E_EMPTY", "the reply was empty.")
        return await self._check(turn, turn.context("output", reply, history), self._decide_output)

    async def _decide_output(self, turn: TurnState, outcome: Outcome) -> OutputDecision:
        verdict, text = outcome.stop, outcome.ctx.message
        action: FinalAction | None = None
        if verdict and not verdict.guidance:
            text = await self._reply(verdict, outcome)
            action = "blocked" if verdict.action == "block" else "orbital_response"
        elif verdict and verdict.guidance and turn.retries < self.atom.max_retries:
            turn.reject_draft(verdict.guidance)
            return OutputDecision("regenerate", guidance=turn.guidance)
        elif verdict:
            text, action = self.atom.refusal, "fallback_refusal"
        kind: OutputKind = "replace" if verdict or outcome.rewritten else "accept"
        turn.settle(text, action, kind)
        return OutputDecision(kind, text, guidance=turn.guidance)

    async def screen(self, turn: TurnState, *, text: str, history: History = ()) -> str:
        """What a person may be given of `text`, which no model wrote or can write again.

        The output orbitals check it, and the turn stays as open or as paused as it was.
        """
        if not (self._chains["output"] and text.strip()) or text == turn.reply:
            return text
        turn.expect("screen", "open", "settled")

        async def decide(turn: TurnState, outcome: Outcome) -> OutputDecision:
            verdict = outcome.stop
            passed = await self._reply(verdict, outcome) if verdict else outcome.ctx.message
            kind: OutputKind = "accept" if passed == text else "replace"
            turn.pass_text(passed, kind, vetoed=verdict is not None and verdict.action == "block")
            return OutputDecision(kind, passed)

        return (await self._check(turn, turn.context("output", text, history), decide)).text or ""

    async def run_step(
        self,
        turn: TurnState,
        *,
        calls: Sequence[ToolCall],
        history: History = (),
        **options: Unpack[StepOptions],
    ) -> Step:
        """`run_call` for each of a response's calls."""
        step, seen = Step(calls), Transcript(as_messages(history))
        answers, tools = options.get("answers") or {}, options.get("tools") or {}
        check = partial(self.run_call, turn, history=seen, ask=options.get("ask"))
        failed: ToolCall | None = None
        for call in calls:
            if call.id in options.get("unusable", ()):
                failed = failed or call
                continue
            decision = await check(
                call=call, approved=answers.get(call.id), tool=tools.get(call.name)
            )
            step.decisions[call.id] = decision
            if failed and decision.kind != "skip":
                turn.fail(failed, [call.id])
            if (error := decision.result and decision.result.error) and error.code != "E_BLOCKED":
                failed = failed or call
        return step

    async def run_call(
        self,
        turn: TurnState,
        *,
        call: ToolCall,
        history: History = (),
        approved: bool | None = None,
        tool: ToolLike | None = None,
        ask: Ask = None,
    ) -> CallDecision:
        """Check a call as the model made it. Several may be checked at once.

        After a pause, check it again with the person's answer as `approved`. An orbital may still
        block it then, but what runs is the very call that the person was shown. An answer is for
        that one call: another with the same id is asked about anew.

        Args:
            tool: describes the framework's own tool, so that its arguments are validated too.
            ask: why the framework itself wants a person's approval, or an async function that
                tells from the call as it would run. The atom's `approve` does not answer this.
        """
        turn.expect("run_call", "open")
        known = self._tool(turn, call.name, tool)
        try:
            if known:  # Orbitals must judge the values that it gets.
                call = replace(call, arguments=known.coerce(call.arguments))
        except CallError as invalid:
            turn.drop(call.id)
            turn.decide(decision := _skip(call, error=invalid.info))
            return replace(decision, tool=known)
        answered = turn.take_answer(call, approved)
        ctx = turn.context("call", as_json(call.arguments), history, call, known)
        turn.distrust(tainted=self._is_tainted(turn, ctx.history))
        decide = partial(self._decide_call, call, answered, ask)
        turn.decide(decision := await self._check(turn, ctx, decide))
        return replace(decision, tool=known)

    async def _decide_call(
        self, made: ToolCall, answered: Approval | None, ask: Ask, turn: TurnState, outcome: Outcome
    ) -> CallDecision:
        call, verdict = outcome.ctx.call, outcome.stop
        assert call is not None
        turn.annotate({call.id: outcome.annotations})
        if verdict and verdict.action == "respond":
            return _skip(call, result=verdict.reply)
        if verdict:
            return _skip(call, error=self._veto(verdict))
        if answered:
            shown = answered.shown
            return CallDecision("run", shown) if answered.answer else _skip(shown, error=DECLINED)
        reason = outcome.ask or self._own_question(turn, call, outcome.ctx)
        if reason and self.atom.approve:
            shown = ToolCall(call.name, jsonable(call.arguments), call.id)
            answer = await ask_approver(self.atom.approve, shown, reason)
            if isinstance(answer, BaseException):
                _log.warning("approve raised %s, so it denies", type(answer).__name__)
            turn.ask(made, call, answer is True)
            if answer is not True:
                return _skip(call, error=DECLINED)
            reason = None
        if reason := reason or (await awaited(ask(call)) if callable(ask) else ask):
            turn.ask(made, call)
            return CallDecision("ask", call, reason=reason)
        return CallDecision("run", call)

    def _own_question(self, turn: TurnState, call: ToolCall, ctx: OrbitalContext) -> str | None:
        """Why a rule of the engine's, which is no orbital, wants `call` approved.

        Once text from outside has reached the model, it may be acting for someone else.
        """
        if not self.has_effects(call, ctx.tool) or call.name in self.atom.preapproved:
            return None
        if not self._is_tainted(turn, (), ctx.earlier_calls):
            return None
        turn.checks.append(OrbitalResult("provenance", "call", "ask", "untrusted_result", call.id))
        return "the conversation holds an untrusted tool's result"

    def start_call(self, turn: TurnState, decision: CallDecision) -> CallDecision:
        """The last word on a call, just before it starts: `decision`, or a `skip` in its place.

        A call with side effects does not start after an earlier call of its step has failed. Nor
        does one whose path has come to lead out of its folder since the step was checked.
        """
        call = decision.call
        if decision.kind == "ask":
            raise RuntimeError("a call that waits for approval cannot be carried out.")
        if decision.kind == "skip":
            return decision
        if self.has_effects(call, decision.tool) and (failed := turn.failure_before(call)):
            why = f'The call was not made, because "{failed}" did not succeed before it.'
            return self.hold(turn, decision, ErrorInfo("E_NOT_RUN", why))
        if self._before_start.enforces:
            ctx = turn.context("call", as_json(call.arguments), (), call, decision.tool)
            ctx = replace(ctx, annotations=turn.call_annotations.get(call.id, {}))
            results: list[OrbitalResult] = []
            if verdict := run_blocking(self._before_start.run(ctx, results)).stop:
                turn.checks.append(results[-1])
                return self.hold(turn, decision, self._veto(verdict))
        return decision

    def checks_again(self, call: ToolCall) -> bool:
        """Whether a side effect could overturn the verdict on this call of one of `tools`."""
        declared = self.tools.get(call.name).parameters["properties"]
        return self._before_start.enforces and not self._checked_again.isdisjoint(declared)

    def hold(self, turn: TurnState, decision: CallDecision, why: ErrorInfo) -> CallDecision:
        """Skip a call that was let through. Those after it in its step count it as failed."""
        turn.fail(decision.call)
        turn.decide(held := replace(_skip(decision.call, error=why), tool=decision.tool))
        return held

    async def run_result(
        self,
        turn: TurnState,
        *,
        result: CallResult,
        history: History = (),
        tool: ToolLike | None = None,
    ) -> ResultDecision:
        """Check what a call returned, or its error. `tool` is as for `run_call`."""
        turn.expect("run_result", "open")
        if result.error:
            turn.fail(result)
        if turn.is_running(result) and not self.tools.find(result.name):
            # The framework ran it, so its span can only be told afterwards.
            with tool_span(turn, result, time.time_ns() - int(result.latency_ms * 1e6)) as own:
                if result.error:
                    own.fail(result.error.code)
        known = self._tool(turn, result.name, tool)
        ctx = turn.context("result", render_result(result, None), history, result, known)
        turn.distrust(tainted=self._is_tainted(turn, (), [result]))
        decision = await self._check(turn, ctx, _decide_result)
        return replace(decision, tool_error=result.error.code) if result.error else decision

    async def finish_turn(self, turn: TurnState, *, ending: Ending | None = None) -> TurnReport:
        """End a turn that has its reply, that ended on calls, or that waits for approval.

        `ending` is for what only the framework knows: that it has `paused` the run itself, or has
        `answered` with something other than text. A reply that is settled keeps its action.
        """
        turn.expect("finish_turn", "open" if ending or turn.can_finish else "settled", "settled")
        report = turn.close(self.atom.name, self._recorder, ending)
        await notify(self.atom.on_turn, report, None)
        return report

    async def abort_turn(self, turn: TurnState, error: BaseException) -> TurnReport:
        """End a turn that failed or was cancelled. The connector then raises `error`."""
        turn.expect("abort_turn", "started", "checking", "open", "settled")
        report = turn.close(self.atom.name, self._recorder, error)
        await notify(self.atom.on_turn, report, error)
        return report

    def has_effects(self, call: ToolCall, tool: Tool | None) -> bool:
        return tool.side_effects if tool else call.name not in self.atom.read_only

    async def _check(
        self,
        turn: TurnState,
        ctx: OrbitalContext,
        decide: Callable[[TurnState, Outcome], Awaitable[DecisionT]],
    ) -> DecisionT:
        """Run the orbitals of `ctx`'s side, and `decide` by their outcome, under one span."""
        chain = self._chains[ctx.side]
        parent = Span() if ctx.call and not chain else turn.span
        labels = {"tercel.attempt": ctx.attempt, "gen_ai.tool.name": ctx.call and ctx.call.name}
        turn.begin(ctx)
        with parent.child(f"tercel.{ctx.side}", self._labels(turn) | labels) as span:
            if ctx.side == "call" and turn.is_refusing:
                outcome = Outcome(ctx, Verdict.block(), annotations=dict(ctx.annotations))
            else:
                outcome = await chain.run(ctx, turn.checks, span)
            decision = await decide(turn, outcome)
            span.set({"tercel.decision.kind": decision.kind})
        return decision

    def _tool(self, turn: TurnState, name: str, described: ToolLike | None) -> Tool | None:
        if (own := self.tools.find(name)) or described is None:
            return own
        if (tool := self._marked(as_tool(described))).untrusted:
            turn.distrust([name])
        return tool

    def _marked_tools(self) -> Registry:
        given = self.atom.tools
        tools = [self._marked(as_tool(tool)) for tool in given]
        if isinstance(given, Registry) and tools == list(given):
            return given
        # They have met their own registry's limits, which may be wider than the default.
        depth = max([1, *(tool.depth for tool in tools)])
        return Registry(tools, limits=Limits(max_tools=len(tools) + 1, max_depth=depth))

    def _marked(self, tool: Tool) -> Tool:
        """`tool` with what the atom says of its name."""
        if tool.name in self.atom.untrusted:
            tool = replace(tool, untrusted=True)
        return replace(tool, side_effects=False) if tool.name in self.atom.read_only else tool

    def _is_tainted(
        self, turn: TurnState, history: Sequence[Message], calls: Iterable[ToolCall] = ()
    ) -> bool:
        is_marked = turn.is_tainted or any(message.untrusted for message in history)
        return is_marked or self._calls_untrusted(self.tools, turn, history, calls)

    def _calls_untrusted(
        self, tools: Registry, turn: TurnState, seen: Sequence[Message], calls: Iterable[ToolCall]
    ) -> bool:
        """Whether an untrusted tool has answered in the history `seen`, or is among `calls`.

        A framework's history has no marks, so names must tell. A call that is yet to run counts,
        as it will run first.
        """
        answered = {message.call_id for message in seen if message.role == "tool"}
        earlier = [call for message in seen for call in message.calls if call.id in answered]
        names = {call.name for call in [*earlier, *calls]}
        others = turn.untrusted.union(self.atom.untrusted)
        return any(name in others or ((t := tools.find(name)) and t.untrusted) for name in names)

    async def _reply(self, verdict: Verdict, outcome: Outcome) -> str:
        """What a person is told. A judge's own words may quote what it stopped."""
        words = verdict.reply or self.atom.refusal
        if not (outcome.is_models and verdict.reply):
            return words
        ctx = replace(outcome.ctx, side="output", message=words, annotations=outcome.annotations)
        checked = await self._after_judge.run(ctx, [])
        return (checked.stop.reply or self.atom.refusal) if checked.stop else checked.ctx.message

    def _veto(self, verdict: Verdict) -> ErrorInfo:
        return ErrorInfo("E_BLOCKED", verdict.guidance or verdict.reply or self.atom.refusal)

    def _labels(self, turn: TurnState) -> dict[str, Any]:
        return {
            "tercel.atom.name": self.atom.name,
            "tercel.turn.id": turn.turn_id,
            "tercel.conversation.id": turn.conversation_id,
        }

    def _traced(self, turn: TurnState) -> TurnState:
        labels = self._labels(turn) | {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.provider.name": "tercel",
            "gen_ai.agent.name": self.atom.name,
            "gen_ai.conversation.id": turn.conversation_id,
        }
        turn.trace(start_span("tercel.turn", labels, self.atom.tracer_provider))
        return turn


class Marks(NamedTuple):
    """What a conversation must remember of untrusted results, as its history may lose the cause.

    Attributes:
        untrusted: the names of tools that only a client marked so.
        tainted: the atom's own tools ask.
        read_marked: a client's tools ask too.
    """

    untrusted: Sequence[str] = ()
    tainted: bool = False
    read_marked: bool = False


class ClientEngine(Engine):
    """`engine`, for a server's request, whose client brings its own `tools` and its own history.

    If it is `supervised`, each call with side effects asks. That is no orbital, because an atom may
    be set only to observe those.
    """

    def __init__(
        self, engine: Engine, tools: Registry | None = None, *, supervised: bool = False
    ) -> None:
        vars(self).update(vars(engine))
        self.tools = engine.tools if tools is None else tools
        self._own_tools = engine.tools
        self._is_supervised = supervised
        self._has_read_marked = False

    def restore_marks(self, turn: TurnState, marks: Marks) -> None:
        turn.distrust(marks.untrusted, tainted=marks.tainted)
        self._has_read_marked = marks.read_marked

    def marks_after(self, turn: TurnState, messages: Sequence[Message], before: Marks) -> Marks:
        called = {call.name for message in messages for call in message.calls}
        is_read = before.read_marked or self._calls_untrusted(self._own_tools, turn, messages, ())
        return Marks(sorted(called & turn.untrusted), turn.is_tainted, is_read)

    async def check_earlier(self, aside: TurnState, text: str, seen: Transcript) -> str | None:
        """An earlier message's `text` as the input orbitals leave it, or `None` if one stops it."""
        # `run_input` would search the whole history for untrusted results, for each message.
        ctx = aside.context("input", text, seen)
        outcome = await self._chains["input"].run(ctx, aside.checks)
        aside.open(outcome.annotations)
        return None if outcome.stop else outcome.ctx.message

    async def annotate(self, turn: TurnState, call: ToolCall, seen: Transcript) -> None:
        """Recover what the call orbitals said of `call`, which result orbitals may read.

        The call has been made, so their verdicts are void, and `run_call` would ask for approval.
        """
        ctx = turn.context("call", as_json(call.arguments), seen, call, self.tools.find(call.name))
        outcome = await self._chains["call"].run(ctx, [])
        turn.annotate({call.id: outcome.annotations})

    def _own_question(self, turn: TurnState, call: ToolCall, ctx: OrbitalContext) -> str | None:
        if self._is_supervised and self.has_effects(call, ctx.tool):
            turn.checks.append(OrbitalResult("autonomy", "call", "ask", "supervised", call.id))
            return "the turn is supervised"
        # Every result of a client's is untrusted, but its own tools ask only after a marked one.
        is_clients = ctx.tool is not None and ctx.tool.function is None
        reads_marked = partial(self._calls_untrusted, self._own_tools, turn, ctx.history)
        if is_clients and not (self._has_read_marked or reads_marked(ctx.earlier_calls)):
            return None
        return super()._own_question(turn, call, ctx)


def tool_span(turn: TurnState, call: ToolCall, started_ns: int | None = None) -> Span:
    labels = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": call.name,
        "gen_ai.tool.call.id": call.id,
    }
    span = turn.span.child(f"execute_tool {call.name}", labels, start_ns=started_ns)
    if span.wants_content:
        span.set({"gen_ai.tool.call.arguments": as_json(call.arguments)})
    return span


async def _decide_result(turn: TurnState, outcome: Outcome) -> ResultDecision:
    result, verdict = outcome.ctx.call, outcome.stop
    assert isinstance(result, CallResult)
    if verdict and verdict.action == "respond":
        result = with_result(replace(result, error=None), verdict.reply)
    elif verdict:
        error = ErrorInfo("E_BLOCKED", verdict.guidance or verdict.reply or _WITHHELD)
        result = replace(result, result=None, error=error)
    turn.finish_call(result, vetoed=verdict is not None and verdict.action == "block")
    text = render_result(result, None) if verdict else outcome.ctx.message
    return ResultDecision("replace" if verdict or outcome.rewritten else "accept", result, text)


def _skip(call: ToolCall, **outcome: Any) -> CallDecision:
    result = CallResult(call.name, call.arguments, call.id, **outcome)
    return CallDecision("skip", call, result=result)
