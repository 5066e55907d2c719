"""What every framework refuses, in the same words."""

from __future__ import annotations

from typing import Literal

from tercel.errors import TercelConfigError

Reader = Literal["input orbitals", "result orbitals", "TercelModel"]

TOOL_ASKS = "the tool asks for approval"


def unguardable(feature: str, why: str, hint: str | None = None) -> TercelConfigError:
    return TercelConfigError(f"{feature} cannot be guarded: {why}.", hint=hint)


def unreadable(reader: Reader, kind: object) -> TercelConfigError:
    """`kind` is the framework's word for a part that is not text."""
    return TercelConfigError(
        f'{reader} can read only text, not a part of type "{kind}".',
        hint="put its text in its place.",
    )


def hosted_tool(name: object) -> TercelConfigError:
    return unguardable(
        f'the hosted tool "{name}"',
        "the model's provider runs it",
        "give the agent a function that does the same.",
    )


def other_agent(feature: str) -> TercelConfigError:
    return unguardable(
        feature,
        "another agent's words and calls would pass by the orbitals",
        "call that agent from a function, whose result is checked.",
    )


def uncallable_tool(name: object) -> TercelConfigError:
    return TercelConfigError(f'TercelModel calls only functions, not the hosted tool "{name}".')


def stop_sequences() -> TercelConfigError:
    return TercelConfigError(
        "TercelModel has no stop sequences.", hint="bound the reply by its number of tokens."
    )


def server_history(feature: str) -> TercelConfigError:
    return unguardable(
        feature,
        "it keeps the conversation on a server, rejected drafts included",
        "keep the history in a session of your own.",
    )


def changed_call(name: str) -> TercelConfigError:
    return unguardable(
        f'the call to "{name}"',
        "it is not the call that the orbitals checked",
        "change arguments in a call orbital, with Verdict.rewrite.",
    )


def used_approval() -> TercelConfigError:
    return TercelConfigError(
        "this request for approval has been answered before, and its calls may have run.",
        code="E_RESUMED",
        hint="go on from the run that answered it, or send a new message.",
    )


def no_message(hint: str) -> TercelConfigError:
    return TercelConfigError("the run has no new message from the user.", hint=hint)


def cannot_pause(name: str, why: str, remedy: str) -> TercelConfigError:
    return TercelConfigError(
        f'the call to "{name}" needs approval, and the run cannot pause: {why}.',
        hint=f"{remedy}, or give the atom an approve function.",
    )
