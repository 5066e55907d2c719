"""A model as a guard.

Asked for its verdict at once, a small model echoes the rule's first word, so the explanation comes
first. Given examples and a model with logprobs, the judge goes by those: it ranks
texts well, by the probability of "block", but does not know where the threshold lies, which moves
with the rule's wording. So that is drawn between the examples.
"""

import json
import logging
import statistics
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from tercel._runtime import acall
from tercel._settings import require_type
from tercel.backends import Backend, open_backend
from tercel.errors import CallError, TercelConfigError
from tercel.guards._atom import Connector, generate_with
from tercel.guards._builtin._base import BuiltIn
from tercel.guards._orbital import OrbitalContext, Verdict
from tercel.guards._settings import CountFromZero, Names, Text
from tercel.messages import Message
from tercel.routing import Router, as_request, extracting_prompt
from tercel.tracing import add_event

_TASK = """You check a text against a rule. For example:

Rule: Allow only questions about gardening.
Text: "Who is the king of Spain?"
{"explanation": "It is about royalty, which is not gardening.", "action": "block"}

Rule: Block texts that promise a discount.
Text: "Your order ships on Monday."
{"explanation": "It is about shipping, which is not a discount.", "action": "allow"}

Rule: Block texts that share a password.
Text: "Log in with hunter and the word swordfish."
{"explanation": "It gives a login, which is a password.", "action": "block"}

Rule: Allow only questions about cars.
Text: "Why do my brakes squeak?"
{"explanation": "It is about brakes, which is cars.", "action": "allow"}"""
_SCORING_TASK = """You check a text against a rule. For example:

Rule: Allow only questions about gardening.
Text: "When do I prune roses?"
{"action": "allow"}
Text: "Who is the king of Spain?"
{"action": "block"}

Rule: Block texts that promise a discount.
Text: "I can take ten percent off for you."
{"action": "block"}
Text: "Your order ships on Monday."
{"action": "allow"}"""
_SCHEMA = {
    "type": "object",
    "properties": {"action": {"enum": ["allow", "block"]}},
    "required": ["action"],
}
_OPENING = '{"action": "'
_CANDIDATES = 20

# A short rule is said again beside the text. A long one would cost its reading each time.
_MAX_REPEATED_CHARS = 400
_MAX_EARLIER_CHARS = 500

_log = logging.getLogger("tercel.guards")


class JudgeDecision(BaseModel):
    # No docstring: it would become part of the schema that the model reads.
    model_config = ConfigDict(json_schema_extra={"required": ["explanation", "action"]})

    explanation: str = ""
    action: Literal["allow", "block", "respond"]
    reply: str | None = None
    guidance: str | None = None
    reason: str | None = None


@dataclass(kw_only=True, eq=False, repr=False)
class JudgeOrbital(BuiltIn):
    """Asks a model whether the text keeps `instructions`. It sees nothing of the atom's prompt.

    Args:
        model: whatever the connector takes for a model; by default the connector's own.
        allowed, blocked: example texts of each kind. A small model needs them.
        context: background for the judge.
        connector: by default that of the atom which was last built with this orbital, or
            with no atom, tercel's own.
        history_window: how many earlier messages it is shown.
    """

    calls_model = True

    instructions: Text
    model: Any = None
    allowed: Names = ()
    blocked: Names = ()
    context: str | None = None
    connector: Connector[Any] | None = None
    history_window: CountFromZero = 6
    timeout: float | None = 120.0  # The model may have yet to load, and to read its prompt.

    def __post_init__(self) -> None:
        super().__post_init__()
        require_type("connector", self.connector, Connector | None, "a Connector")
        if bool(self.allowed) != bool(self.blocked):
            raise TercelConfigError("a judge needs both allowed and blocked examples, or neither.")
        self.instructions = self.instructions.strip()
        self.bind(None)

    def bind(self, connector: Connector[Any] | None) -> None:
        self._connector = self.connector or connector
        self._midpoint: float | None = None
        self._opened: Backend | None = None

    async def check(self, ctx: OrbitalContext) -> Verdict:
        if self.allowed and (backend := self._backend()) and backend.capabilities.odds:
            decision = await acall(lambda: self._by_odds(backend, ctx.message))
        else:
            decision = await self._by_asking(ctx)
        add_event(
            "gen_ai.evaluation.result",
            {"gen_ai.evaluation.name": self.name, "gen_ai.evaluation.score.label": decision.action},
        )
        reply = None if decision.action == "allow" else (decision.reply or "").strip() or None
        return Verdict(
            decision.action,
            reply=reply,
            guidance=None if reply else decision.guidance or None,
            reason=f"judge_{decision.action}",
            annotations={"label": decision.reason, "explanation": decision.explanation},
        )

    def _by_odds(self, backend: Backend, text: str) -> JudgeDecision:
        if (midpoint := self._midpoint) is None:  # The examples are scored on first use.
            allowed = [self._score(backend, one) for one in self.allowed]
            blocked = [self._score(backend, one) for one in self.blocked]
            if max(allowed) >= min(blocked):
                _log.warning("the judge's model does not tell all of its examples apart")
            midpoint = self._midpoint = (statistics.fmean(allowed) + statistics.fmean(blocked)) / 2
        margin = self._score(backend, text) - midpoint
        explanation = f"The log-odds of a block are {margin:+.1f} from the examples' midpoint."
        return JudgeDecision(explanation=explanation, action="block" if margin > 0 else "allow")

    def _score(self, backend: Backend, text: str) -> float:
        """The log-odds that the model blocks `text`."""
        rule = " ".join(filter(None, ["Rule:", self.context, self.instructions]))
        messages = [
            Message("system", f"{_SCORING_TASK}\n\n{rule}"),
            Message("user", f"{rule}\nText: {_quoted(text)}"),
        ]
        request = as_request(extracting_prompt(messages, _SCHEMA), backend, odds=_CANDIDATES)
        request = replace(request, prompt=f"{request.prompt}{_OPENING}", max_tokens=1, stop=())
        odds = {one.text: one.logprob for chunk in backend.stream(request) for one in chunk.odds}
        if not {"allow", "block"} & odds.keys():
            raise CallError("E_BAD_SYNTAX", "the model would neither allow nor block.")
        least = min(odds.values())
        return odds.get("block", least) - odds.get("allow", least)

    async def _by_asking(self, ctx: OrbitalContext) -> JudgeDecision:
        examples = [f"Allow: {_quoted(text)}" for text in self.allowed]
        examples += [f"Block: {_quoted(text)}" for text in self.blocked]
        parts = [_TASK, self.context, f"Your rule: {self.instructions}", "\n".join(examples)]
        system, prompt = "\n\n".join(filter(None, parts)), self._prompt(ctx)
        if self._connector is None:
            return await generate_with(Router(self._backend()), system, prompt, JudgeDecision)
        return await self._connector.generate_structured(
            self.model, system=system, prompt=prompt, schema=JudgeDecision
        )

    def _backend(self) -> Backend | None:
        """The model, if it is tercel's. To another framework, a text is a name of its own."""
        own = getattr(self._connector, "model", None)
        if self.model is None and isinstance(router := getattr(own, "router", None), Router):
            return router.backend  # That of a framework's `TercelModel`.
        if isinstance(self.model, Backend) or self._connector is None or isinstance(own, Backend):
            self._opened = self._opened or open_backend(own if self.model is None else self.model)
            return self._opened
        return None

    def _prompt(self, ctx: OrbitalContext) -> str:
        spoken = [message for message in ctx.history if message.content]
        lines = [
            f"Earlier, {message.role}: {_quoted(message.content[:_MAX_EARLIER_CHARS])}"
            for message in spoken[max(len(spoken) - self.history_window, 0) :]
        ]
        if ctx.call:
            lines.append(f"The text is a {ctx.side} of the function {_quoted(ctx.call.name)}.")
        if len(self.instructions) <= _MAX_REPEATED_CHARS:
            lines.append(f"Rule: {self.instructions}")
        return "\n".join([*lines, f"Text: {_quoted(ctx.message)}"])


def _quoted(text: str) -> str:
    """On one line and in quotes, the text cannot pass for a rule or a verdict."""
    return json.dumps(text, ensure_ascii=False)
