"""Model families, read from `profiles.toml`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cache
from typing import Any, Literal


@dataclass(frozen=True)
class Profile:
    """How to prompt one family of models.

    `form` is how the router shows tools and has calls written. `template` is a Jinja chat
    template without a BOS token, for servers that do not hand out the model's own.
    `template_options` go to whichever template is used, and switch thinking off.
    """

    name: str
    _: KW_ONLY
    form: Literal["python", "json"] = "json"
    template: str | None = None
    stop: tuple[str, ...] = ()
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
    names = [_normalise(hint) for hint in hints if hint]
    for pattern, profile in _profiles():
        if any(pattern.search(name) for name in names):
            return profile
    return GENERIC


def _normalise(hint: str) -> str:
    # Owners and folders are left out: "/home/hermes/" says nothing about a model.
    name = re.split(r"[/\\]", hint.strip().rstrip("/\\"))[-1]
    return re.sub(r"[\s_-]+", "-", name.lower())


@cache
def _profiles() -> list[tuple[re.Pattern[str], Profile]]:
    import tomllib
    from importlib.resources import files

    data = tomllib.loads(files("tercel.models").joinpath("profiles.toml").read_text("utf-8"))
    return [
        (re.compile(row["match"]), _read_profile(row, data["templates"]))
        for row in data["profiles"]
    ]


def _read_profile(row: Mapping[str, Any], templates: Mapping[str, str]) -> Profile:
    template = templates[row["template"]] if "template" in row else None
    if "empty_thought" in row:
        template = f"{template}{{{{ {row['empty_thought']!r} }}}}"
    return Profile(
        name=row["name"],
        form=row.get("form", GENERIC.form),
        template=template,
        stop=tuple(row.get("stop", ())),
        template_options={**GENERIC.template_options, **row.get("template_options", {})},
    )
