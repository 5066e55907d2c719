"""Choosing the next step of a job, by working back from the change that the user wants.

Asked to plan, a small model loses its way. It does know which change is wanted, which of its values
nobody gave, and which words stand for each. So that call is written first, and whatever it lacks
becomes a small request of its own: "find the late ferry". A request with a condition is split
into that and its branches, and the results choose one. A simple request's first draft stands.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tercel.errors import CallError
from tercel.messages import ToolCall
from tercel.routing._syntax import write_calls
from tercel.routing.decide import CLEAR_NO, CLEAR_YES, Judge, in_words
from tercel.routing.decode import Draft, Event
from tercel.routing.english import stems
from tercel.routing.ground import TracedCall, overlaps, parameters_of
from tercel.routing.parse import RawCall
from tercel.routing.prompt import Prompt
from tercel.tools import Tool, is_same_call

Writing = Generator[Event, None, Draft]

_SURE_OF_TOOL = 0.9
_WORTH_PLANNING = 0.2
# These five are log-odds.
_ALL_DONE = -1.0
_HOLDS = -1.0
_SURELY_SO = 1.5
_SURELY_NOT = -1.9
_SURELY_NOT_IF_EMPTY = -4.5  # "Nothing was found" draws a no, whatever is asked.
_MAX_LOOKUPS = 2
_MAX_RIVALS = 4
_MIN_CONDITION_CHARS = 8
_BRANCHES = re.compile(r"Condition: (.+)\nTrue: (.+)\nFalse: (.+)")
_NOTHING = re.compile(r"(?:do )?nothing\b", re.IGNORECASE)
_NO_CALL = Draft("", declined=True)


@dataclass
class Planner:
    """`write` takes the tools to choose among and a prompt; its `must` rules out no call."""

    judge: Judge
    write: Callable[..., Writing]
    first: Callable[[Prompt], Writing]

    def next_step(self, prompt: Prompt) -> Writing:
        judge, record = self.judge, self.judge.record
        judge.is_lookup = False  # A repair comes here again.
        if again := self._by_key_word():
            return self._looking_up([again])
        if found := (yield from self._after_error()):
            return self._looking_up(found)
        is_due = record.made and not record.effects and record.asks_for_change
        if is_due and record.has_condition:
            if branches := self._branches():
                return (yield from self._branch(*branches))
            judge.is_unsettled = True
        if is_due and not any(one.items for one in record.made):
            return _NO_CALL
        if is_due:
            draft = yield from self._change(prompt)
            # Made to write a change that nobody wants, the model copies an earlier turn's.
            old = [call for message in judge.job.conversation for call in message.calls]
            new = (c for c in self._traced(draft) if not any(is_same_call(c.plain, o) for o in old))
            answers = (judge.is_wanted(call.tool).log_odds for call in new)
            if not judge.is_led or any(answer > 0 for answer in answers):
                return (yield from self._lookups(draft)) or draft
            judge.is_led = False  # No change is wanted after all, though another read may be.
        is_going_well = record.effects and not record.effects[-1].has_failed
        if is_going_well and (record.has_condition or judge.ask("unfinished") < _ALL_DONE):
            return _NO_CALL
        draft = goal = yield from self.first(prompt)
        odds, calls = draft.odds_of(0), self._traced(draft)
        if (odds.will or 1.0) < _WORTH_PLANNING:
            return draft
        if calls and not self._changes(calls):
            if record.made:
                return (yield from self._read_on(draft, prompt))
            if (odds.name or 1.0) < _SURE_OF_TOOL and record.asks_for_change:
                goal = yield from self._change(prompt)
        return (yield from self._lookups(goal, calls * (goal is not draft))) or draft

    def _branches(self) -> tuple[str, ...]:
        """The request's condition, and what to do if it is true and if it is false."""
        request = " ".join(self.judge.reading.passages[0].text.split())
        found = _BRANCHES.match(self.judge.record.asker.aside("branches", request))
        return found.groups() if found else ()

    def _branch(self, condition: str, yes: str, no: str) -> Writing:
        judge, asker = self.judge, self.judge.record.asker
        answer = asker.follows(judge.record.facts, f"Is it true that {condition}?")
        if _NOTHING.match(branch := yes if answer > _HOLDS else no):
            return _NO_CALL
        least = _SURELY_NOT_IF_EMPTY if judge.record.has_found_nothing else _SURELY_NOT
        judge.is_unsettled = least < answer < _SURELY_SO or not judge.record.has_whole_facts
        judge.branch = replace(asker, request=asker.request.saying(branch, instead=True))
        draft = yield from self._change(prompt := asker.prompt.saying(branch).calls)

        def check(tool: Tool) -> float:
            return judge.is_wanted(tool, judge.branch).log_odds

        if any(check(call.tool) < CLEAR_NO for call in self._traced(draft)[:1]):
            alike = judge.reading.similarity
            nearest = sorted(self._unused_changes(), key=lambda one: -alike.get(one.name, 0.0))
            rivals = (one for one in nearest[:_MAX_RIVALS] if check(one) > CLEAR_YES)
            if best := max(rivals, key=check, default=None):
                draft = yield from self.write((best,), prompt, must=True)
        return (yield from self._lookups(draft)) or draft

    def _by_key_word(self) -> ToolCall | None:
        """A search for several words that found nothing, again for the one that matters."""
        record = self.judge.record
        for made in record.made * record.has_found_nothing:
            tool = self.judge.job.registry.find(made.call.name)
            is_once = sum(one.call.name == made.call.name for one in record.made) == 1
            is_due = is_once and not made.items and tool and record.only_reads(tool)
            for name, value in made.call.arguments.items() if is_due else ():
                words = value.split() if isinstance(value, str) else []
                if len(words) > 1 and (word := record.asker.aside("key_word", value)) in words:
                    return ToolCall(made.call.name, {**made.call.arguments, name: word})
        return None

    def _after_error(self) -> Generator[Event, None, list[ToolCall]]:
        """A change may have failed since it was given the user's word for a thing, not its key."""
        judge, made = self.judge, self.judge.record.made
        if len(made) == 1 and made[0].has_failed and not made[0].is_declined and self._reads():
            for call in judge.trace([RawCall(made[0].call.name, made[0].call.arguments)]):
                for name in _described(call, judge.reading.tools):
                    text = f"Find the {call.arguments[name]} {in_words(name)}"
                    return (yield from self._finding(text, self._reads()))
        return []

    def _read_on(self, draft: Draft, prompt: Prompt) -> Writing:
        """A model that wants to know more tends to repeat its last read."""
        made = [one.call for one in self.judge.record.made]
        self.judge.is_led = True
        written = (one.plain for one in self._traced(draft))
        if not all(any(is_same_call(one, old) for old in made) for one in written):
            return (yield from self._lookups(draft)) or draft
        if (reads := self._reads()) and self.judge.ask("answered") < 0:
            draft = yield from self.write(reads, prompt, must=True)
            if all(_is_grounded(one) and "result" in one.sources for one in self._traced(draft)):
                return draft
        return _NO_CALL

    def _traced(self, draft: Draft) -> list[TracedCall]:
        """Nothing, if `draft` is invalid: it is repaired when the pipeline reads it."""
        judge, depth = self.judge, self.judge.settings.limits.max_depth
        with suppress(CallError):
            return judge.trace(draft.read(judge.job.registry.names, depth).calls)
        return []

    def _changes(self, calls: Sequence[TracedCall]) -> list[TracedCall]:
        return [call for call in calls if self.judge.record.changes_things(call.tool)]

    def _may_be_early(self, calls: Sequence[TracedCall]) -> bool:
        """Whether a change waits on a condition. A request that says little else has none."""
        said = stems(" ".join(f"{one.tool.name} {one.tool.description}" for one in calls))
        spans = [span for one in calls for span in one.spans]
        rest = (word for word in self.judge.reading.passages[0].words if word.stem not in said)
        size = sum(w.end - w.start for w in rest if not overlaps((w.start, w.end), spans))
        return size >= _MIN_CONDITION_CHARS and self.judge.record.has_condition

    def _change(self, prompt: Prompt) -> Writing:
        changes = self._unused_changes()
        self.judge.is_led = bool(changes)
        return self.write(changes or self.judge.reading.tools, prompt, must=bool(changes))

    def _unused_changes(self) -> tuple[Tool, ...]:
        tools, record = self.judge.reading.tools, self.judge.record
        used = {one.call.name for one in record.made}
        return tuple(one for one in tools if one.name not in used and record.changes_things(one))

    def _reads(self, but: str = "") -> tuple[Tool, ...]:
        """Those that have not been tried. A lookup is not weighed, so they must surely be reads."""
        record = self.judge.record
        tried = {but, *(one.call.name for one in record.made)}
        others = (one for one in self.judge.reading.tools if one.name not in tried)
        return tuple(one for one in others if record.only_reads(one))

    def _lookups(
        self, draft: Draft, own: Sequence[TracedCall] = ()
    ) -> Generator[Event, None, Draft | None]:
        """What has to be looked up before `draft`, if anything. `own` is the model's first try."""
        judge, record, calls = self.judge, self.judge.record, [*own, *self._traced(draft)]
        tools, changes = judge.reading.tools, self._changes(calls)
        is_early = not record.made and changes and self._may_be_early(calls)
        goals = [*(one for one in calls if _unknown(one, tools)), *(changes if is_early else ())]
        if not goals:
            return None
        if record.has_found_nothing and not judge.branch:
            return _NO_CALL if len(goals) == len(calls) else None
        goal, names = goals[0], _unknown(goals[0], tools)[:_MAX_LOOKUPS]
        reads = self._reads(but=goal.tool.name)
        is_under_way = record.made or (is_early and (own or judge.ask("change") > 0))
        if not reads or not (is_under_way or judge.is_wanted(goal.tool).log_odds > CLEAR_NO):
            return None
        # A file is read before its text is changed, but an order does not tell an agent's id.
        is_about = is_early or "id" not in stems(" ".join(names))
        same = _about_the_same(goal, names, reads) if is_about else {}
        if len(same) == 1:
            return self._looking_up(list(same.values()))
        found, drafted = [], [one for one in calls if one.tool in reads and _is_grounded(one)]
        if is_early and (branches := self._branches()):
            among = tuple(one for one in reads if one.name in same) or reads
            chosen = yield from self._finding(f"Check whether {branches[0]}", among)
            found += [same.get(one.name, one) for one in chosen]
        for name in names:
            among = _dealing_in(name, reads)
            if ready := [_broad(one) for one in drafted if among == (one.tool,)]:
                found += ready
            elif words := (among or not is_early) and (
                record.words_for(name) or goal.arguments.get(name)
            ):
                thing = "" if stems(name) - {"id"} <= stems(words) else f" ({in_words(name)})"
                found += yield from self._finding(f"Find {words}{thing}", among or reads)
        found = found or list(map(_broad, drafted)) or _listing(reads, judge.reading.similarity)
        return self._looking_up(found) if found else None

    def _finding(
        self, text: str, reads: tuple[Tool, ...]
    ) -> Generator[Event, None, list[ToolCall]]:
        """The lookup for a small request of our own. It cannot be one that needs a lookup too."""
        prompt = self.judge.record.asker.request.saying(text, instead=True).calls
        for _ in range(min(len(reads), _MAX_LOOKUPS)):
            calls = self._traced((yield from self.write(reads, prompt, most=1, must=True)))
            if all(map(_is_grounded, calls)):
                return list(map(_broad, calls))
            reads = tuple(one for one in reads if one.name != calls[0].tool.name)
        return []

    def _looking_up(self, calls: Sequence[ToolCall]) -> Draft:
        self.judge.is_lookup = True
        unique = {write_calls([call], "python"): call for call in calls}
        return Draft(write_calls(list(unique.values()), "python"))


def _unknown(call: TracedCall, tools: Sequence[Tool]) -> list[str]:
    """Values that are missing, or that only describe a thing. One word may well be its name."""
    phrases = (name for name in _described(call, tools) if " " in call.arguments[name])
    return list(dict.fromkeys([*(one.name for one in call.missing), *call.names_for_ids, *phrases]))


def _described(call: TracedCall, tools: Sequence[Tool]) -> list[str]:
    """The parameters of a change that have the user's words for a thing which a read deals in."""
    things = [stems(tool.name) for tool in tools if not tool.side_effects]
    return [
        one.name
        for one in parameters_of(call.tool)
        if one.required and one.kind == "text" and not one.is_composed and call.tool.side_effects
        if isinstance(call.arguments.get(one.name), str)
        and call.traces[one.name].source == "request"
        if any(one.label and one.label <= own for own in things)
    ]


def _dealing_in(parameter: str, reads: Sequence[Tool]) -> tuple[Tool, ...]:
    """The reads that may give an `event_id`. Told to find one, the model takes any `find_`."""
    thing = stems(parameter) - stems("id name")
    by_name = tuple(one for one in reads if thing and thing <= stems(one.name))
    return by_name or tuple(one for one in reads if thing and thing <= stems(one.description))


def _is_grounded(lookup: TracedCall) -> bool:
    """Where the request gives nothing to search by, the model makes something up."""
    is_made_up = "derived" in lookup.sources or lookup.sources == {"instructions"}
    return not (lookup.missing or lookup.names_for_ids or is_made_up)


def _broad(lookup: TracedCall) -> ToolCall:
    """With one filter at most: the model also filters by what the change is to bring about."""
    required = lookup.tool.parameters.get("required") or list(lookup.arguments)[:1]
    return ToolCall(lookup.tool.name, {name: lookup.arguments[name] for name in required})


def _listing(reads: Sequence[Tool], similarity: Mapping[str, float]) -> list[ToolCall]:
    """The read most like the request, if it takes nothing. Asked, the model prefers to search."""
    nearest = sorted(reads, key=lambda tool: similarity.get(tool.name, 0.0))[-1:]
    return [ToolCall(tool.name) for tool in nearest if not parameters_of(tool)]


def _about_the_same(
    goal: TracedCall, unknown: list[str], reads: Sequence[Tool]
) -> dict[str, ToolCall]:
    """The reads that take only values of `goal`, as `get_order` does beside `cancel_order`."""
    found = {}
    for tool in reads:
        needed = [one.name for one in parameters_of(tool) if one.required]
        if needed and {*needed} <= goal.arguments.keys() - unknown:
            values = {name: goal.arguments[name] for name in needed}
            with suppress(CallError):
                tool.coerce(values)
                found[tool.name] = ToolCall(tool.name, values)
    return found
