"""Models that the router second-guesses, as it does not a `ScriptedBackend`, and their tools."""

import math
import re
import zlib
from collections import Counter
from typing import Literal

import numpy as np

from tercel.backends import Backend, Candidate, Capabilities, Chunk
from tercel.messages import Usage
from tercel.models import Profile
from tercel.testing import ScriptedBackend

PROSE = "Happy to help."
_TURN = "<reply>"
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}" + _TURN
_TOKEN = re.compile(r" ?[A-Za-z]+| ?[!-/:-@\[-`{-~]+|.", re.DOTALL)
_TOKENS_A_LETTER = 3


QUESTIONS = {
    "again": "more than once?",
    "agreed": "say yes to that?",
    "implied": "in any words",
    "conditional": "an if-clause?",
    "change": "change or do something",
    "order": "an order or a request",
    "unfinished": "still not done?",
    "reads": "only look something up?",
    "english": "in English?",
    "several": "in the plural?",
    "singled_out": "the only result",
    "answered": "the very thing",
    "latest": "last message ask",
    "negative": "be negative?",
    "role": "the name of a",
    "wanted": "Question: ",
    "missing": "Ask the user",
    "translate": "Say in the user's language",
}
ASIDES = {
    "consent": "words of consent?",
    "branches": "Copy the request's condition",
    "thing": "Copy the words of the request",
    "key_word": "Copy the one word",
    "facts": "going by the facts",
}
USUALLY_NO = ("implied", "again", "conditional", "change", "several", "singled_out")


def question_in(prompt):
    """Which of the router's questions ends `prompt`, if one does."""
    last = prompt.rpartition("User: ")[2].partition("\n\n")[2]
    asides = (name for name, words in ASIDES.items() if words in prompt)
    return next(asides, None) or next((n for n, words in QUESTIONS.items() if words in last), None)


class Fixed(ScriptedBackend):
    """Gives `replies` in order, and then prose.

    It says no to the checks in `no`, and to those in `USUALLY_NO` that are not in `yes`. It says
    `asks` when it has to word a question, and has `asides` for its answers to those, by name.
    """

    def __init__(self, *replies, no=(), yes=(), asks="", **asides):
        left, self.checks, no = list(replies), [], {*no, *USUALLY_NO} - {*yes}

        def reply(prompt):
            if (question := question_in(prompt)) is None:
                return left.pop(0) if left else PROSE
            self.checks.append(question)
            if question == "unfinished" and question not in yes:  # While a call is to come.
                return "Yes." if left and left[0].startswith("[") and left[0] != "[]" else "No."
            if question in ("missing", "translate"):
                return asks
            said = asides.get(question, "No." if question in no else "Yes.")
            return said(prompt.rpartition("Question: ")[0]) if callable(said) else said

        super().__init__(reply)

    @property
    def name(self):
        return "fixed"

    @property
    def capabilities(self):
        return Capabilities(raw=True)


class Planning(Fixed):
    """A `Fixed` that takes a grammar, so that the router plans its jobs for it."""

    capabilities = Capabilities(raw=True, grammar=True)


class Wishful(Backend):
    """Reports the odds of a model that wants to write one reply, or one of several by weight.

    It has a real model's habits: punctuation runs together into one token, a prompt that ends
    within a token makes it skip the rest of that token, and a rare letter takes several tokens.
    Off the track of every reply, it wants only to stop. `leans` has its log-odds of a yes to the
    router's checks, by name.
    """

    def __init__(self, wishes, *, stepping=True, form="python", **leans):
        self.leans, self.checks = dict.fromkeys((*USUALLY_NO, "reads"), -4) | leans, []
        self.wishes = {wishes: 1.0} if isinstance(wishes, str) else wishes
        self.requests = []
        self._stepping, self._form = stepping, form

    @property
    def capabilities(self):
        return Capabilities(raw=True, odds=True, stepping=self._stepping)

    @property
    def profile(self):
        return Profile("wishful", form=self._form, template=_TEMPLATE)

    @property
    def starts(self):
        """How much of the reply each request already held."""
        return [request.prompt.rpartition(_TURN)[2] for request in self.requests]

    def count_tokens(self, text):
        return len(_TOKEN.findall(text))

    def generate(self, request):
        if request.odds and (question := question_in(request.prompt)):
            self.checks.append(question)
            yes = 1 / (1 + math.exp(-self.leans.get(question, 4)))
            odds = (Candidate("Yes", math.log(yes)), Candidate("No", math.log(1 - yes)))
            yield Chunk("Yes", odds=odds)
            yield Chunk(finish="length", usage=Usage(completion_tokens=1))
            return
        self.requests.append(request)
        text, used, finish = request.prompt.rpartition(_TURN)[2], 0, "stop"
        if not request.odds:
            yield Chunk(PROSE)
        while request.odds and (odds := self._odds(text)[: request.odds]):
            cost = 1 if odds[0].text.isascii() else _TOKENS_A_LETTER
            if used + cost > request.max_tokens:
                finish = "length"
                break
            yield Chunk(odds[0].text, odds=odds)
            text, used = text + odds[0].text, used + cost
        usage = Usage(prompt_tokens=self.count_tokens(request.prompt), completion_tokens=used)
        yield Chunk(finish=finish, usage=usage)

    def _odds(self, text):
        weights = Counter()
        for wish, weight in self.wishes.items():
            following = (t[0] for t in _TOKEN.finditer(wish) if t.start() >= len(text))
            if wish.startswith(text) and (token := next(following, None)):
                weights[token] += weight
        total = weights.total()
        return tuple(Candidate(token, math.log(w / total)) for token, w in weights.most_common())


class Words:
    """An encoder that knows only which words two texts share."""

    def __init__(self, name="words"):
        self.name = name
        self.encoded = []

    def encode(self, texts):
        self.encoded += texts
        vectors = np.zeros((len(texts), 512), np.float32)
        for vector, text in zip(vectors, texts, strict=True):
            for word in re.findall(r"[^\W_]{4,}", text.lower()) or [""]:
                vector[zlib.crc32(word.encode()) % len(vector)] += 1
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def calls(outcome):
    return [(call.name, call.arguments) for call in outcome.calls]


def set_timer(minutes: int, label: str = "timer") -> str:
    """Start a countdown timer."""
    return f"{label}: {minutes} min"


def get_weather(city: str, unit: Literal["celsius", "fahrenheit"] = "celsius") -> str:
    """Get the weather in a city."""
    return f"Sunny in {city}"


def lock_door(door: Literal["front", "back"]) -> str:
    """Lock a door."""
    return "locked"


def cancel_order(order_id: str) -> str:
    """Cancel an order."""
    return f"{order_id} is cancelled"


TOOLS = [set_timer, get_weather, lock_door, cancel_order]
