"""The rules that every connector keeps, as tests to inherit. See `ConnectorContract`."""

from tercel.testing.contract._harness import Conversation, Harness, ModelFailure, Script
from tercel.testing.contract._rules import ConnectorContract

__all__ = ["ConnectorContract", "Conversation", "Harness", "ModelFailure", "Script"]
