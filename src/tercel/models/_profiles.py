"""How to prompt a model: each family's profile, from `profiles.toml`, and chat templates.

A template is rendered as its publisher expects. It is a download, so it is not trusted.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from functools import cache, lru_cache, partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from tercel.errors import ModelLoadError
from tercel.messages import Message

if TYPE_CHECKING:
    from jinja2 import Template

_PROBE = "tercel0probe"
# `{% generation %}` marks the assistant's text for training; here it does nothing.
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation\b")


@dataclass(frozen=True)
class Profile:
    """How to prompt one family of models.

    `form` is how the router shows tools and has calls written. `template` is a Jinja chat
    template without a BOS token, for servers that do not hand out the model's own.
    `template_options` go to whichever template is used, and switch thinking off. Without
    `template_shows_calls`, a server is also given each earlier call as text, or it would be lost.
    """

    name: str
    _: KW_ONLY
    form: Literal["python", "json"] = "json"
    template: str | None = None
    stop: tuple[str, ...] = ()
    template_shows_calls: bool = True
    template_options: Mapping[str, Any] = field(
        default_factory=lambda: {"enable_thinking": False}, hash=False
    )


GENERIC = Profile("generic")


def find_profile(*hints: str) -> Profile:
    """Recognise a model by any of its names, in any order. An unknown model gets `GENERIC`.

    A hint is a name, a path, a repository, an Ollama tag, or a GGUF file's `general.name`,
    `general.basename` or `general.architecture`. Pass all that are known: a fine-tune's name in
    one of them overrules its base's in the others.
    """
    # Owners and folders are left out: "/home/hermes/" says nothing about a model.
    ends = (re.split(r"[/\\]", hint.strip().rstrip("/\\"))[-1] for hint in hints if hint)
    names = [re.sub(r"[\s_-]+", "-", end.lower()) for end in ends]
    return next((found for match, found in _profiles() if any(map(match.search, names))), GENERIC)


@cache
def _profiles() -> list[tuple[re.Pattern[str], Profile]]:
    import tomllib
    from importlib.resources import files

    data = tomllib.loads(files("tercel.models").joinpath("profiles.toml").read_text("utf-8"))
    profiles = []
    for row in data["profiles"]:
        match, thought = re.compile(row.pop("match")), row.pop("empty_thought", "")
        if "template" in row:
            ending = f"{{{{ {thought!r} }}}}" if thought else ""
            row["template"] = data["templates"][row["template"]] + ending
        profiles.append((match, Profile(**row | {"stop": tuple(row.get("stop", ()))})))
    return profiles


def render_chat(
    template: str,
    messages: Sequence[Message],
    *,
    options: Mapping[str, Any] = MappingProxyType({}),
    bos_token: str = "",
    eos_token: str = "",
) -> str:
    """Write the prompt for the assistant's next turn, from each message's role and content.

    When the template refuses the conversation or drops a system message, system text moves into
    the first user message and neighbours of one role are joined.
    """
    variables = {"tools": None, "documents": None, **options, "add_generation_prompt": True}
    variables |= {"bos_token": bos_token, "eos_token": eos_token}

    def render(turns: Sequence[Message]) -> str:
        plain = [{"role": turn.role, "content": turn.content} for turn in turns]
        return _compile(template).render(variables, messages=plain)

    # A template is a program, and can raise anything.
    with suppress(Exception):
        # Looking for the real text would misjudge a template that edits it, or a user's quote.
        probe = [Message(m.role, _PROBE if m.role == "system" else "") for m in messages]
        count = sum(message.role == "system" for message in messages)
        if not count or render(probe).count(_PROBE) >= count:
            return render(messages)
    try:
        return render(_alternate(messages))
    except Exception as error:
        raise ModelLoadError(
            f"the model's chat template failed: {type(error).__name__}: {error}",
            hint="use another build of this model, or one with a corrected template.",
        ) from error


def _alternate(messages: Sequence[Message]) -> list[Message]:
    system = [Message("user", m.content) for m in messages if m.role == "system" and m.content]
    turns: list[Message] = []
    for message in (*system, *(m for m in messages if m.role != "system")):
        if turns and turns[-1].role == message.role:
            turns[-1] = Message(message.role, f"{turns[-1].content}\n\n{message.content}")
        else:
            turns.append(message)
    return turns


@lru_cache(maxsize=32)
def _compile(template: str) -> Template:
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # Jinja's own filter sorts keys and escapes for HTML, which no model was trained on.
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    source = _GENERATION.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), template)
    return environment.from_string(source)
