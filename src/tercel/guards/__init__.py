"""Guards: an atom's orbitals check what goes to and from the model and its tools.

What is imported `as` itself is for tercel's other packages.
"""

from typing import TYPE_CHECKING

from tercel._lazy import lazy_getattr
from tercel.guards._atom import Atom
from tercel.guards._atom import Connector as Connector
from tercel.guards._atom import ModelT as ModelT
from tercel.guards._atom import generate_with as generate_with
from tercel.guards._atom import render_guidance as render_guidance
from tercel.guards._chain import OutputGate
from tercel.guards._chain import as_json as as_json
from tercel.guards._drivers import BlockingTurn, CheckResult, acheck, check
from tercel.guards._engine import ClientEngine as ClientEngine
from tercel.guards._engine import Engine
from tercel.guards._engine import Marks as Marks
from tercel.guards._engine import StepOptions as StepOptions
from tercel.guards._orbital import FunctionOrbital, Orbital, OrbitalContext, Verdict, orbital
from tercel.guards._orbital import is_built_in as is_built_in
from tercel.guards._results import (
    CallDecision,
    InputDecision,
    OrbitalResult,
    OutputAttempt,
    OutputDecision,
    ResultDecision,
    Step,
    TurnReport,
)
from tercel.guards._results import read_call as read_call
from tercel.guards._results import write_call as write_call
from tercel.guards._settings import (
    DEFAULT_BLOCKED_GUIDANCE,
    DEFAULT_BLOCKED_PLACEHOLDER,
    DEFAULT_REFUSAL,
    Knowledge,
)
from tercel.guards._settings import Approver as Approver
from tercel.guards._settings import Listener as Listener
from tercel.guards._state import Transcript as Transcript
from tercel.guards._state import TurnState
from tercel.guards._state import new_id as new_id
from tercel.guards._state import read_saved as read_saved
from tercel.guards._waiting import run_blocking as run_blocking

if TYPE_CHECKING:
    from tercel.guards._builtin.calls import (
        ArgumentOrbital,
        PathOrbital,
        ToolListOrbital,
        allow_only,
        ask,
        deny,
    )
    from tercel.guards._builtin.judge import JudgeDecision, JudgeOrbital
    from tercel.guards._builtin.limits import (
        CallBudgetOrbital,
        MessageLengthOrbital,
        TurnLimitOrbital,
    )
    from tercel.guards._builtin.pattern import PatternOrbital
    from tercel.guards._builtin.personal_data import PersonalDataOrbital
    from tercel.guards._builtin.secrets import SecretsOrbital
    from tercel.guards._builtin.topic import TopicOrbital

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
    "Step",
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
    "calls": ("ArgumentOrbital", "PathOrbital", "ToolListOrbital", "allow_only", "ask", "deny"),
    "judge": ("JudgeDecision", "JudgeOrbital"),
    "limits": ("CallBudgetOrbital", "MessageLengthOrbital", "TurnLimitOrbital"),
    "pattern": ("PatternOrbital",),
    "personal_data": ("PersonalDataOrbital",),
    "secrets": ("SecretsOrbital",),
    "topic": ("TopicOrbital",),
}

if not TYPE_CHECKING:
    __getattr__ = lazy_getattr(
        __name__, {name: f"_builtin.{home}" for home, names in _BUILT_IN.items() for name in names}
    )
