"""A backend that plays the model from a script."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Generator, Iterable, Iterator

from tercel.backends import Backend, Capabilities, Chunk, Request
from tercel.errors import BackendError, TercelConfigError
from tercel.messages import Usage
from tercel.models import Profile

_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
_WORD = re.compile(r"\s*\S+|\s+")


class ScriptedBackend(Backend):
    """Gives fixed replies, and needs no download.

    It has no grammar and no odds, so each reply goes through the real parser and the real
    coercion, and the router does not second-guess it. A word counts as a token, and a reply is
    never cut for length.

    Args:
        replies: raw reply texts, given out in order, or a function from the prompt to one.

    Attributes:
        prompts: every prompt that it was given.
    """

    name = "scripted"
    capabilities = Capabilities(raw=True, scripted=True)
    profile = Profile(name="scripted", form="python", template=_TEMPLATE)

    def __init__(self, replies: Iterable[str] | Callable[[str], str]) -> None:
        if isinstance(replies, str) or not (callable(replies) or isinstance(replies, Iterable)):
            raise TercelConfigError(
                f"replies must be a list of texts or a function, not {type(replies).__name__}."
            )
        self.prompts: list[str] = []
        self._lock = threading.Lock()
        self._function = replies if callable(replies) else self._next_reply
        script = () if callable(replies) else replies
        # An iterator may be endless, as `itertools.repeat` is.
        self._script = script if isinstance(script, Iterator) else iter([*map(_as_reply, script)])

    def generate(self, request: Request) -> Generator[Chunk, None, None]:
        prompt = self.render(request.messages) if request.prompt is None else request.prompt
        self.prompts.append(prompt)
        reply = _as_reply(self._function(prompt))
        for stop in request.stop:
            reply = reply.partition(stop)[0]
        words = _WORD.findall(reply)
        yield from map(Chunk, words)
        usage = Usage(prompt_tokens=len(prompt.split()), completion_tokens=len(words))
        yield Chunk(finish="stop", usage=usage)

    def _next_reply(self, _prompt: str) -> str:
        with self._lock:
            for reply in self._script:
                return reply
        raise BackendError(
            "E_BACKEND_PROTOCOL",
            "the script has no reply left.",
            hint="add a reply for each repair and each step, or pass max_repairs=0.",
        )


def _as_reply(reply: object) -> str:
    if not isinstance(reply, str):
        raise TercelConfigError(
            f"a scripted reply must be text, not {type(reply).__name__}.",
            hint="write a call as the model would: '[add(a=1, b=2)]', or with json.dumps.",
        )
    return reply
