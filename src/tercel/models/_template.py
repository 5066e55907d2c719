"""Chat templates, rendered as their publishers expect. A template is a download, so untrusted."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, lru_cache
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NoReturn

from tercel.errors import ModelLoadError
from tercel.messages import Message

if TYPE_CHECKING:
    from jinja2 import Environment, Template

_PROBE = "tercel0probe"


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
    variables = {
        "tools": None,
        "documents": None,
        **options,
        "bos_token": bos_token,
        "eos_token": eos_token,
        "add_generation_prompt": True,
    }

    def render(turns: Sequence[Message]) -> str:
        plain = [{"role": turn.role, "content": turn.content} for turn in turns]
        return _compile(template).render(variables, messages=plain)

    # A template is a program, and can raise anything.
    with suppress(Exception):
        if _shows_system(render, messages):
            return render(messages)
    try:
        return render(_alternate(messages))
    except Exception as error:
        raise ModelLoadError(
            f"the model's chat template failed: {type(error).__name__}: {error}",
            hint="use another build of this model, or one with a corrected template.",
        ) from error


def _shows_system(render: Callable[[Sequence[Message]], str], messages: Sequence[Message]) -> bool:
    # Looking for the real text would misjudge a template that edits it, or a user who quotes it.
    probe = [Message("system", _PROBE) if m.role == "system" else Message(m.role) for m in messages]
    count = sum(message.role == "system" for message in messages)
    return count == 0 or render(probe).count(_PROBE) >= count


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
    return _environment().from_string(template)


@cache
def _environment() -> Environment:
    from jinja2 import TemplateError, nodes
    from jinja2.ext import Extension, loopcontrols
    from jinja2.parser import Parser
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """`{% generation %}` marks the assistant's text for training; here it does nothing."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Parser) -> list[nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    # Jinja's own filter sorts keys and escapes for HTML, which no model was trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)
