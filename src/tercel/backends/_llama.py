"""What the embedded engine and llama-server have in common: they are the same program."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tercel.backends._base import Candidate, Capabilities, Request
from tercel.backends._replies import Json, logprob, malformed, objects, optional, required
from tercel.errors import ModelLoadError
from tercel.messages import Message
from tercel.models import Profile, find_profile, render_chat

CAPABILITIES = Capabilities(raw=True, odds=True, stepping=True, grammar=True, schema=True)
# In words that Ollama and most other servers share. A model's files may override any default.
GREEDY = {"temperature": 0, "top_k": 1, "top_p": 1, "repeat_penalty": 1.0}


def own_template_profile(*hints: str) -> Profile:
    """The family's profile, less its template: here the model file supplies the publisher's."""
    profile = find_profile(*hints)
    if "dated" in (profile.template or ""):
        # The publisher's opens with today's date, which would spoil every cached prefix each day.
        return replace(profile, template_options={**profile.template_options, "dated": False})
    return replace(profile, template=None)


def render_prompt(
    messages: Sequence[Message], profile: Profile, model: Json, adds_bos: bool
) -> str:
    """Apply the profile's template, or else the model's own. `model` is as `/props` gives it."""
    if not (template := profile.template or model.get("chat_template")):
        hint = "use an instruction-tuned model, or pass profile= with a template."
        raise ModelLoadError("the model has no chat template.", hint=hint)
    tokens = {name: model.get(name) or "" for name in ("bos_token", "eos_token")}
    prompt = render_chat(template, messages, options=profile.template_options, **tokens)
    return prompt.removeprefix(tokens["bos_token"]) if adds_bos else prompt


def sampling_fields(request: Request, seed: int) -> Json:
    """Every field of a greedy completion but its prompt."""
    fields: Json = {
        "n_predict": request.max_tokens,
        "stop": [] if request.odds else list(request.stop),
        **GREEDY,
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


def read_odds(entry: Json) -> tuple[Candidate, ...]:
    """Read one entry of a `logprobs` list: the token that was written, then its rivals.

    A letter that takes several tokens arrives as one entry, whose rivals are those of its last
    byte. They are no alternatives to the letter, and neither is any rival that is half of one.
    """
    if (chosen := _candidate(entry)) is None:
        return ()
    top = list(filter(None, map(_candidate, objects(entry, "top_logprobs"))))
    rivals = [rival for rival in top if rival.text != chosen.text]
    return (chosen, *rivals) if len(rivals) < len(top) else (chosen,)


def _candidate(entry: Json) -> Candidate | None:
    data = optional(entry, "bytes", list)
    try:
        text = bytes(data).decode() if data else required(entry, "token", str)
    except UnicodeDecodeError:
        return None
    except (TypeError, ValueError):
        raise malformed('has no valid "bytes"') from None
    return Candidate(text, logprob(entry))
