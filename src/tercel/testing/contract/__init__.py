"""The rules that every connector keeps, as tests to inherit. See `ConnectorContract`."""

from tercel.testing.contract._calls import CallRules, OrderRules, OwnToolRules
from tercel.testing.contract._harness import Conversation, Harness, ModelFailure, Script
from tercel.testing.contract._text import InputRules, LifecycleRules, OutputRules

__all__ = ["ConnectorContract", "Conversation", "Harness", "ModelFailure", "Script"]


class ConnectorContract(
    InputRules, OutputRules, LifecycleRules, CallRules, OwnToolRules, OrderRules
):
    """Subclass it under a name that starts with `Test`, and set `harness`."""
