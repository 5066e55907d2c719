"""The rules that every connector keeps, as tests to inherit. See `ConnectorContract`."""

from tercel.testing.contract._calls import CallRules
from tercel.testing.contract._harness import Conversation, Harness, ModelFailure, Script
from tercel.testing.contract._input import InputRules
from tercel.testing.contract._lifecycle import LifecycleRules
from tercel.testing.contract._output import OutputRules
from tercel.testing.contract._own_tools import OwnToolRules

__all__ = ["ConnectorContract", "Conversation", "Harness", "ModelFailure", "Script"]


class ConnectorContract(InputRules, OutputRules, LifecycleRules, CallRules, OwnToolRules):
    """Subclass it under a name that starts with `Test`, and set `harness`."""
