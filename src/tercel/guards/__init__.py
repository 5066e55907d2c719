"""Guards: an atom's orbitals check what goes to and from the model and its tools."""

from typing import TYPE_CHECKING

from tercel._lazy import lazy_getattr
from tercel.guards._atom import (
    DEFAULT_BLOCKED_GUIDANCE,
    DEFAULT_BLOCKED_PLACEHOLDER,
    DEFAULT_REFUSAL,
    Atom,
)
from tercel.guards._blocking import BlockingTurn
from tercel.guards._check import CheckResult, acheck, check
from tercel.guards._decisions import CallDecision, InputDecision, OutputDecision, ResultDecision
from tercel.guards._engine import Engine
from tercel.guards._gate import OutputGate
from tercel.guards._knowledge import Knowledge
from tercel.guards._orbital import FunctionOrbital, Orbital, OrbitalContext, orbital
from tercel.guards._reports import OrbitalResult, OutputAttempt, TurnReport
from tercel.guards._turn import TurnState
from tercel.guards._verdict import Verdict

if TYPE_CHECKING:
    from tercel.guards._builtin.argument import ArgumentOrbital
    from tercel.guards._builtin.call_budget import CallBudgetOrbital
    from tercel.guards._builtin.judge import JudgeDecision, JudgeOrbital
    from tercel.guards._builtin.message_length import MessageLengthOrbital
    from tercel.guards._builtin.path import PathOrbital
    from tercel.guards._builtin.pattern import PatternOrbital
    from tercel.guards._builtin.personal_data import PersonalDataOrbital
    from tercel.guards._builtin.secrets import SecretsOrbital
    from tercel.guards._builtin.tool_list import ToolListOrbital, allow_only, ask, deny
    from tercel.guards._builtin.topic import TopicOrbital
    from tercel.guards._builtin.turn_limit import TurnLimitOrbital

__all__ = [
    "DEFAULT_BLOCKED_GUIDANCE",
    "DEFAULT_BLOCKED_PLACEHOLDER",
    "DEFAULT_REFUSAL",
    "ArgumentOrbital",
    "Atom",
    "BlockingTurn",
    "CallBudgetOrbital",
    "CallDecision",
    "CheckResult",
    "Engine",
    "FunctionOrbital",
    "InputDecision",
    "JudgeDecision",
    "JudgeOrbital",
    "Knowledge",
    "MessageLengthOrbital",
    "Orbital",
    "OrbitalContext",
    "OrbitalResult",
    "OutputAttempt",
    "OutputDecision",
    "OutputGate",
    "PathOrbital",
    "PatternOrbital",
    "PersonalDataOrbital",
    "ResultDecision",
    "SecretsOrbital",
    "ToolListOrbital",
    "TopicOrbital",
    "TurnLimitOrbital",
    "TurnReport",
    "TurnState",
    "Verdict",
    "acheck",
    "allow_only",
    "ask",
    "check",
    "deny",
    "orbital",
]

# A built-in brings its own libraries, so each loads on first use.
_BUILT_IN = {
    "ArgumentOrbital": "argument",
    "CallBudgetOrbital": "call_budget",
    "JudgeDecision": "judge",
    "JudgeOrbital": "judge",
    "MessageLengthOrbital": "message_length",
    "PathOrbital": "path",
    "PatternOrbital": "pattern",
    "PersonalDataOrbital": "personal_data",
    "SecretsOrbital": "secrets",
    "ToolListOrbital": "tool_list",
    "TopicOrbital": "topic",
    "TurnLimitOrbital": "turn_limit",
    "allow_only": "tool_list",
    "ask": "tool_list",
    "deny": "tool_list",
}

if not TYPE_CHECKING:
    __getattr__ = lazy_getattr(__name__, {k: f"_builtin.{home}" for k, home in _BUILT_IN.items()})
