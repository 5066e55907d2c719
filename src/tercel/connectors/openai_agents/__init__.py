"""The OpenAI Agents SDK: atoms as its agents, and tercel's router as its model."""

from tercel._settings import needs_extra

with needs_extra("the OpenAI Agents SDK connector", "openai-agents"):
    from tercel.connectors.openai_agents._agent import OpenAIAgentsConnector, approval_reasons
    from tercel.connectors.openai_agents._model import TercelModel

__all__ = ["OpenAIAgentsConnector", "TercelModel", "approval_reasons"]
