"""Questions to the model about a conversation. Each follows the transcript in its KV cache."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tercel.backends import Backend, Chunk, unmarked
from tercel.messages import Usage
from tercel.routing._decision import ModelReplied
from tercel.routing.decode._passes import as_request, with_hidden, without_thought
from tercel.routing.prompt import CallingPrompt, Prompt, aside_prompt
from tercel.tools import Tool

_OF_THE_REQUEST = {"again", "change", "conditional", "english", "order", "several", "wanted"}
_MAX_ANSWERS = 256
_CANDIDATES = 20
_MAX_LOG_ODDS = 8.0
_MAX_LINE_TOKENS = 48
_MAX_LINE_CHARS = 200
_MAX_ASIDE_TOKENS = 128


class Answer(NamedTuple):
    """`log_odds` are those of a yes. In words, a yes is 2, a no -2, and anything else 0."""

    log_odds: float
    usage: Usage
    hidden: Any = None
    text: str = ""


@dataclass
class Asker:
    """Asks the questions of `examples.toml` by name, and none twice in a job.

    `request` is `prompt` without this turn's results, which only distract from some questions.
    """

    backend: Backend
    prompt: CallingPrompt
    request: CallingPrompt
    answers: dict[int, Answer]
    _passes: list[ModelReplied] = field(default_factory=list)

    def check(self, question: str, about: str = "") -> float:
        """The model's log-odds of a yes."""
        return self.answer(question, about).log_odds

    def answer(self, question: str, about: str) -> Answer:
        return self._once(with_hidden(self._asking(question, about), self.backend), ask_yes_or_no)

    def only_reads(self, tool: Tool) -> float:
        """The answer serves every conversation, so none is in sight."""
        prompt = self.prompt.of_the_tools.asking("reads", tool.name)
        return self._once(prompt, ask_yes_or_no, str(tool.to_dict())).log_odds

    def follows(self, facts: str, question: str) -> float:
        """The log-odds of a yes from `facts` alone. Beside a transcript, it says yes to all."""
        prompt = aside_prompt("facts", f"{facts}\nQuestion: {question}")
        return self._once(prompt, ask_yes_or_no).log_odds

    def consents(self, reply: str) -> float:
        """The log-odds that `reply` is a yes, by its own words alone."""
        text = f'Does "{" ".join(reply.split())}" contain words of consent?'
        return self._once(aside_prompt("consent", text), ask_yes_or_no).log_odds

    def aside(self, name: str, text: str) -> str:
        prompt = replace(aside_prompt(name, text), max_tokens=_MAX_ASIDE_TOKENS)
        return self._once(prompt, _ask_in_words).text

    def line(self, question: str, about: str = "") -> str:
        """The model's answer in words, or nothing if that is not one plain line."""
        prompt = replace(self._asking(question, about), max_tokens=_MAX_LINE_TOKENS)
        text = self._once(prompt, _ask_in_words).text
        return text if len(text) <= _MAX_LINE_CHARS and not re.match(r"[\[{]|.*\n", text) else ""

    def translated(self, text: str) -> str:
        """One of our own sentences, in the user's language."""
        return text if self.check("english") >= 0 else self.line("translate", text) or text

    def passes(self) -> Iterator[ModelReplied]:
        """Those made since this was last called."""
        while self._passes:
            yield self._passes.pop(0)

    def _once(
        self, prompt: Prompt, ask: Callable[[Backend, Prompt], Answer], key: str = ""
    ) -> Answer:
        said = key or (prompt.messages[0].content, prompt.messages[-1].content)
        if (answer := self.answers.get(hashed := hash((id(self.backend), said)))) is None:
            answer = ask(self.backend, prompt)
            self._passes.append(ModelReplied(None, answer.usage))
            if len(self.answers) >= _MAX_ANSWERS:
                self.answers.clear()
            self.answers[hashed] = answer
        return answer

    def _asking(self, question: str, about: str) -> Prompt:
        return (self.request if question in _OF_THE_REQUEST else self.prompt).asking(
            question, about
        )


def ask_yes_or_no(backend: Backend, prompt: Prompt) -> Answer:
    size, odds = (1, _CANDIDATES) if backend.capabilities.odds else (None, 0)
    request = as_request(replace(prompt, max_tokens=size), backend, odds=odds)
    chunks = list(backend.stream(without_thought(request)))
    usage = chunks[-1].usage or Usage()
    if not chunks[0].odds:
        word = re.match(r"\W*(yes|no)\b", _said(chunks), re.IGNORECASE)
        return Answer(0.0 if word is None else 2.0 if word[1].lower() == "yes" else -2.0, usage)
    yes, no = (
        sum(math.exp(one.logprob) for one in chunks[0].odds if one.text.strip().lower() == word)
        for word in ("yes", "no")
    )
    floor = math.exp(-_MAX_LOG_ODDS)
    return Answer(math.log((yes + floor) / (no + floor)), usage, chunks[-1].hidden)


def _ask_in_words(backend: Backend, prompt: Prompt) -> Answer:
    chunks = list(backend.stream(without_thought(as_request(prompt, backend))))
    return Answer(0.0, chunks[-1].usage or Usage(), text=unmarked(_said(chunks)).strip())


def _said(chunks: list[Chunk]) -> str:
    return "".join(chunk.text for chunk in chunks).rpartition("</think>")[2]
