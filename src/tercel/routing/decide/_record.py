"""The record of a turn's calls, and what a reply may say beside it.

A small model reports deeds that it did not do, and no check of its prose can be relied on. So it
writes none about a change: where one was asked for or made, the reply is built from the record.
Its answer to a question may hold only the figures, ids and quotations of the conversation.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import combinations

from tercel.models import Encoder
from tercel.routing._checking import Made, made_this_turn
from tercel.routing._job import Job
from tercel.routing.decide._confidence import leans_to_reading
from tercel.routing.decide._questions import in_words, show, tell
from tercel.routing.decode import Asker
from tercel.routing.english import fold, stem, stems
from tercel.routing.ground import Passage, passages, request_start
from tercel.tools import Tool, cut

# In log-odds. A request that is taken for a change by mistake only gets a plainer reply.
_ASKS_FOR_CHANGE = -1.0
_HAS_CONDITION = -0.7
_UNFINISHED = -0.5
_SURELY_READS = 2.0  # A yes in words is not enough.
_NO_READ = -1.0
_MAX_NAMED_TOOLS = 12
_MAX_EFFECT_CHARS = 200
_MAX_RESULT_CHARS = 1500
_NUMBERING = re.compile(r"^\s*\d+[.)](?:\s|$)", re.MULTILINE)


@dataclass
class Record:
    """`has_refused` says that the model wrote a call which was not made."""

    job: Job
    asker: Asker
    encoder: Encoder
    has_refused: bool = False

    def changes_things(self, tool: Tool) -> bool:
        """A function has side effects unless it is marked, and most that only read are not."""
        return not self.only_reads(tool, 0.0)

    def only_reads(self, tool: Tool, bar: float = _SURELY_READS) -> bool:
        """By its mark, or else by what the encoder and the model make of it together."""
        if not tool.side_effects or tool.destructive:
            return not tool.destructive
        lean = leans_to_reading(tool, self.encoder)
        return lean > _NO_READ and lean + self.asker.only_reads(tool) > bar

    @cached_property
    def made(self) -> list[Made]:
        return made_this_turn(self.job.conversation)

    @cached_property
    def effects(self) -> list[Made]:
        """The side effects that ran, failed or were declined."""
        tools = ((one, self.job.registry.find(one.call.name)) for one in self.made)
        return [one for one, tool in tools if tool and self.changes_things(tool)]

    @cached_property
    def widened(self) -> list[Made]:
        """The searches that found nothing, and were made again with one of their words."""
        return [
            first
            for first, later in combinations(self.made, 2)
            if first.call.name == later.call.name and not first.items
            for name, value in first.call.arguments.items()
            if " " in str(value) and later.call.arguments.get(name) in str(value).split()
        ]

    @property
    def has_found_nothing(self) -> bool:
        return any(not (one.items or one in self.effects + self.widened) for one in self.made)

    @property
    def has_whole_facts(self) -> bool:
        return not any(one.has_failed or len(one.result) > _MAX_RESULT_CHARS for one in self.made)

    @property
    def facts(self) -> str:
        return "\n".join(map(self._line, self.made))

    def words_for(self, parameter: str) -> str:
        """The words of the request that say which thing `parameter` stands for, if any do."""
        thing = " ".join(word for word in in_words(parameter).split() if stem(word) != "id")
        request = " ".join(self._known[0].text.split())
        words = self.asker.aside("thing", f"{request}\nWhich {thing or 'one'}?")
        return words * bool(stems(words) & stems(request) - stems(thing))

    @property
    def asks_for_change(self) -> bool:
        return self.asker.check("change") > _ASKS_FOR_CHANGE

    @property
    def has_condition(self) -> bool:
        """After earlier turns, the model leans less to a no."""
        return self.asker.check("conditional") > (_HAS_CONDITION if self.is_first else 0)

    @property
    def is_first(self) -> bool:
        return sum(message.role == "user" for message in self.job.conversation) == 1

    @cached_property
    def allows_prose(self) -> bool:
        if not self.made and self.job.choice != "auto":
            return True
        is_failure = any(one.has_failed for one in self.made[-1:])
        # Shown a search that found nothing, the model says so, though the next one did.
        is_mixed = self.widened and not self.has_found_nothing
        if self.effects or is_failure or is_mixed or self.asks_for_change:
            return False
        # Stopped short of an answer, it promises to go on.
        return not (self.made and self.has_refused and self.asker.check("answered") < 0)

    @property
    def is_factual(self) -> bool:
        """Whether prose would be about what the tools know, and not what the model does."""
        return bool(self.made) or self.has_refused

    def backs(self, prose: str) -> bool:
        said = Passage("result", _NUMBERING.sub("", prose), date.today())
        quoted = (said.text[slice(*span)].strip(" .,") for span in (*said.quotes, *said.codes))
        if not all(" ".join(fold(one).split()) in self._text for one in quoted if _is_long(one)):
            return False
        figures = self._figures
        hours = {n % 12 or 12 for n in figures if n <= 24}
        claimed = (q for q in said.quantities if not q.loose)
        is_clock = [range(*moment.span) for moment in said.times]
        return all(
            q.value in figures or (any(q.start in r for r in is_clock) and q.value in hours)
            for q in claimed
        )

    @cached_property
    def _text(self) -> str:
        texts = (fold(passage.text).replace("\\n", " ") for passage in self._known)
        return " ".join(" ".join(texts).split())

    @cached_property
    def _figures(self) -> set[float]:
        stated = {n for one in self._known for q in one.quantities for n in (q.value, *q.others)}
        return stated | {len(one.items) for one in self.made}

    @cached_property
    def _known(self) -> list[Passage]:
        conversation = self.job.conversation
        found = passages(conversation, request_start(conversation), date.today())
        return [
            *found,
            Passage("history", " ".join(tell(one.call) for one in self.made), date.today()),
        ]

    def reply(self) -> str:
        """All that was done, but for the lookups that only served a later call."""
        if not self.made:
            names = [in_words(tool.name) for tool in self.job.registry]
            more = ", …" if len(names) > _MAX_NAMED_TOOLS else "."
            lead = self.asker.translated("I have not done anything. This is what I can do:")
            return f"{lead} {', '.join(names[:_MAX_NAMED_TOOLS])}{more}"
        shown = [
            one
            for index, one in enumerate(self.made)
            if one in self.effects or not self._has_served(one, self.made[index + 1 :])
        ]
        lines = list(map(self._line, shown))
        if not self.effects and self.asks_for_change:
            lines.append(self.asker.translated("I have not changed anything."))
        elif self.effects and (self.has_refused or self.asker.check("unfinished") > _UNFINISHED):
            lines.append(self.asker.translated("I have done nothing else."))
        return "\n".join(lines)

    def before(self, question: str) -> str:
        """Where a condition is at stake, the user needs to see what was read too."""
        shown = self.made if self.made and self.has_condition else self.effects
        return "\n".join([*map(self._line, shown), question])

    def _has_served(self, lookup: Made, later: Sequence[Made]) -> bool:
        request = self._known[0].text
        values = (str(value) for one in later for value in one.call.arguments.values())
        is_used = any(value in lookup.result and value not in request for value in values)
        is_used |= lookup in self.widened
        return is_used or (lookup.has_failed and not all(one.has_failed for one in later))

    def _line(self, made: Made) -> str:
        call = tell(made.call)
        call = call[:1].upper() + call[1:]
        if made.has_failed:
            if made.is_declined:
                return f"{call}: {self.asker.translated('Not done, since you declined it.')}"
            return f"{call}: error: {cut(made.error, _MAX_EFFECT_CHARS)}"
        values, is_prose = (
            made.call.arguments.values(),
            made.result[:1].isalpha() and " " in made.result,
        )
        if is_prose and made in self.effects and any(str(one) in made.result for one in values):
            return cut(made.result, _MAX_RESULT_CHARS)  # The tool has said it in its own words.
        if made in self.effects:
            result = cut(_readable(made), _MAX_EFFECT_CHARS) if made.items else "done."
        else:
            nothing = "" if made.items else self.asker.translated("Nothing was found.")
            result = nothing or cut(_readable(made), _MAX_RESULT_CHARS)
        return call + (":\n" if "\n" in result.strip() else ": ") + result.strip()


def _readable(made: Made) -> str:
    """Records are given one to a line, and not as JSON."""
    items = [made.items] if isinstance(made.items, dict) else made.items
    is_records = all(isinstance(item, dict) for item in items)
    return "\n".join(map(show, items)) if is_records else made.result


def _is_long(text: str) -> bool:
    """A short one, such as `3rd` or `7kg`, is checked as a figure."""
    return len(text) > 3 and not re.fullmatch(r"[\W\d]+[^\W\d]{,2}", text)
