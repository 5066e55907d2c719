"""What the embedded engine and llama-server have in common: they are the same program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tercel.backends._base import Candidate, Capabilities, Request
from tercel.backends._framing import logprob, malformed, objects, optional, required
from tercel.errors import ModelLoadError
from tercel.messages import Message
from tercel.models import Profile, find_profile, render_chat

CAPABILITIES = Capabilities(raw=True, odds=True, stepping=True, grammar=True, schema=True)


def own_template_profile(*hints: str) -> Profile:
    """The family's profile, less its template: here the model file supplies the publisher's."""
    profile = find_profile(*hints)
    if "dated" in (profile.template or ""):
        # The publisher's opens with today's date, which would spoil every cached prefix each day.
        return replace(profile, template_options={**profile.template_options, "dated": False})
    return replace(profile, template=None)


def render_prompt(
    messages: Sequence[Message], profile: Profile, properties: Mapping[str, Any], adds_bos: bool
) -> str:
    """Apply the profile's template, or else the model's own from the server's `/props`."""
    template = profile.template or properties.get("chat_template")
    if not template:
        raise ModelLoadError(
            "the model has no chat template.",
            hint="use an instruction-tuned model, or pass profile= with a template.",
        )
    bos = properties.get("bos_token") or ""
    prompt = render_chat(
        template,
        messages,
        options=profile.template_options,
        bos_token=bos,
        eos_token=properties.get("eos_token") or "",
    )
    return prompt.removeprefix(bos) if adds_bos else prompt


def sampling_fields(request: Request, seed: int) -> dict[str, Any]:
    """Every field of a greedy completion but its prompt. A model file may override defaults."""
    fields: dict[str, Any] = {
        "n_predict": request.max_tokens,
        "stop": [] if request.odds else list(request.stop),
        "temperature": 0,
        "top_k": 1,
        "top_p": 1,
        "repeat_penalty": 1.0,
        "seed": seed,
        "cache_prompt": True,
    }
    if request.grammar is not None:
        fields["grammar"] = request.grammar
    elif request.schema is not None:
        fields["json_schema"] = request.schema
    if request.odds:
        fields["n_probs"] = request.odds
    return fields


def read_odds(entry: Mapping[str, Any]) -> tuple[Candidate, ...]:
    """Read one entry of a `logprobs` list: the token that was written, then its rivals.

    A letter that takes several tokens arrives as one entry, whose rivals are those of its last
    byte. They are no alternatives to the letter, and neither is any rival that is half of one.
    """
    chosen = _candidate(entry)
    rivals = [_candidate(rival) for rival in objects(entry, "top_logprobs")]
    if chosen is None:
        return ()
    if not any(rival and rival.text == chosen.text for rival in rivals):
        return (chosen,)
    return (chosen, *(rival for rival in rivals if rival and rival.text != chosen.text))


def _candidate(entry: Mapping[str, Any]) -> Candidate | None:
    data = optional(entry, "bytes", list)
    try:
        text = bytes(data).decode() if data else required(entry, "token", str)
    except UnicodeDecodeError:
        return None
    except (TypeError, ValueError):
        raise malformed('has no valid "bytes"') from None
    return Candidate(text, logprob(entry))
