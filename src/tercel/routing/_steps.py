"""Choosing the next step of a job, by working back from the change that the user wants.

Asked to plan, a small model loses its way. It does know which change is wanted, and can say which
of its values nobody gave. So that call is written first, and whatever it lacks is looked up, one
narrow question at a time. A simple request shows no such need, and its first draft stands.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tercel.errors import CallError
from tercel.messages import ToolCall
from tercel.routing._syntax import write_calls
from tercel.routing.decide import CLEAR_NO, Judge, in_words
from tercel.routing.decode import Draft, Event
from tercel.routing.ground import TracedCall, parameters_of
from tercel.routing.prompt import Prompt
from tercel.tools import Tool

Writing = Generator[Event, None, Draft]

_SURE_OF_TOOL = 0.9
_WORTH_PLANNING = 0.2
_ALL_DONE = -1.0  # In log-odds.
_MAX_LOOKUPS = 2


@dataclass
class Planner:
    """`write` takes the tools to choose among and a prompt; its `must` rules out no call."""

    judge: Judge
    write: Callable[..., Writing]
    first: Callable[[Prompt], Writing]

    def next_step(self, prompt: Prompt) -> Writing:
        judge, record, asker = self.judge, self.judge.record, self.judge.record.asker
        judge.is_lookup = False  # A repair comes here again.
        if record.made and not record.effects and record.asks_for_change:
            if judge.ask("conditional") > 0 and (question := asker.line("condition")):
                answer = "yes" if judge.ask("holds", question) > 0 else "no"
                judge.case = f'the answer to "{question}" is {answer}'
                prompt = asker.prompt.asking("in_that_case", judge.case)
            draft = yield from self._change(prompt)
            answers = (judge.is_wanted(call.tool).log_odds for call in self._traced(draft))
            if judge.case or not judge.is_led or any(answer > 0 for answer in answers):
                return (yield from self._lookups(draft)) or draft
            judge.is_led = False  # No change is wanted after all, though another read may be.
        if (
            record.effects
            and not record.made[-1].has_failed
            and judge.ask("unfinished") < _ALL_DONE
        ):
            return Draft("", declined=True)
        draft = goal = yield from self.first(prompt)
        odds, calls = draft.odds_of(0), self._traced(draft)
        if (odds.will or 1.0) < _WORTH_PLANNING:
            return draft
        is_unsure = calls and (odds.name or 1.0) < _SURE_OF_TOOL and not record.made
        if is_unsure and not _changes(calls) and record.asks_for_change:
            goal = yield from self._change(prompt)
        return (yield from self._lookups(goal, calls * (goal is not draft))) or draft

    def _traced(self, draft: Draft) -> list[TracedCall]:
        judge = self.judge
        return judge.trace(
            draft.read(judge.job.registry.names, judge.settings.limits.max_depth).calls
        )

    def _may_be_early(self, draft: Draft, calls: Sequence[TracedCall]) -> bool:
        """Whether a change waits on a condition. One that is sure and harmless is not checked."""
        odds, tools = draft.odds_of(0), {call.tool for call in calls}
        is_sure = min(odds.name or 0.0, odds.will or 0.0) > _SURE_OF_TOOL and not self.judge.is_led
        is_plain = is_sure and len(tools) == 1 and not calls[0].tool.destructive
        return not is_plain and self.judge.ask("conditional") > 0

    def _change(self, prompt: Prompt) -> Writing:
        tools, used = self.judge.reading.tools, {one.call.name for one in self.judge.record.made}
        changes = tuple(tool for tool in tools if tool.side_effects and tool.name not in used)
        self.judge.is_led = bool(changes)
        return self.write(changes or tools, prompt, must=bool(changes))

    def _lookups(
        self, draft: Draft, own: Sequence[TracedCall] = ()
    ) -> Generator[Event, None, Draft | None]:
        """What has to be looked up before `draft`, if anything. `own` is the model's first try."""
        judge, asker, calls = self.judge, self.judge.record.asker, [*own, *self._traced(draft)]
        tried = {one.call.name for one in judge.record.made}
        if judge.record.has_found_nothing:
            return None
        if goal := next((one for one in calls if one.missing or one.names_for_ids), None):
            names = [*(one.name for one in goal.missing), *goal.names_for_ids][:_MAX_LOOKUPS]
            needs = [f"the {in_words(name)}" for name in names]
        elif _changes(calls) and not tried and self._may_be_early(draft, calls):
            goal, needs = _changes(calls)[-1], ["whether the user's condition holds"]
            names = []
        else:
            return None
        others = [one for one in judge.reading.tools if one.name not in {goal.tool.name, *tried}]
        reads = tuple(one for one in others if not one.side_effects)
        unmarked = tuple(one for one in others if one.side_effects and not one.destructive)
        is_about = not names or judge.ask("conditional") > 0
        found = _about_the_same(goal, reads or unmarked) if is_about else []
        drafted = (one for one in calls if one.tool in (reads or unmarked) and _is_grounded(one))
        found = found or list(map(_broad, drafted)) or _listing(reads, judge.reading.similarity)
        if tried:
            needs = [need for need in needs if judge.ask("among", need) <= 0]
        for need in needs if len(found) < len(needs) and (names or not found) else ():
            asking = asker.prompt.asking("lookup", need)
            for tools in filter(None, (reads, unmarked)):
                with suppress(CallError):
                    lookup = yield from self.write(tools, asking, most=1, must=True)
                    if grounded := list(filter(_is_grounded, self._traced(lookup))):
                        found += map(_broad, grounded)
                        break
        unique = {write_calls([call], "python"): call for call in found}.values()
        safe = [one for one in unique if not asker.changes_things(judge.job.registry.get(one.name))]
        if not safe or not (tried or judge.is_wanted(goal.tool).log_odds > CLEAR_NO):
            return None
        judge.is_lookup = True
        return Draft(write_calls(safe, "python"))


def _changes(calls: Sequence[TracedCall]) -> list[TracedCall]:
    return [call for call in calls if call.tool.side_effects]


def _is_grounded(lookup: TracedCall) -> bool:
    """Where the request gives nothing to search by, the model makes something up."""
    return not lookup.missing and "derived" not in lookup.sources


def _broad(lookup: TracedCall) -> ToolCall:
    """With one filter at most: the model also filters by what the change is to bring about."""
    required = lookup.tool.parameters.get("required") or list(lookup.arguments)[:1]
    return ToolCall(lookup.tool.name, {name: lookup.arguments[name] for name in required})


def _listing(reads: Sequence[Tool], similarity: Mapping[str, float]) -> list[ToolCall]:
    """The read most like the request, if it takes nothing. Asked, the model prefers to search."""
    nearest = sorted(reads, key=lambda tool: similarity.get(tool.name, 0.0))[-1:]
    return [ToolCall(tool.name) for tool in nearest if not parameters_of(tool)]


def _about_the_same(goal: TracedCall, reads: Sequence[Tool]) -> list[ToolCall]:
    """The one read that takes only values of `goal`, as `get_order` does beside `cancel_order`."""
    needed = {tool.name: [p.name for p in parameters_of(tool) if p.required] for tool in reads}
    fits = [name for name, own in needed.items() if own and {*own} <= goal.arguments.keys()]
    calls = [ToolCall(name, {key: goal.arguments[key] for key in needed[name]}) for name in fits]
    return calls if len(calls) == 1 else []
