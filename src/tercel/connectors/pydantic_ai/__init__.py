"""Pydantic AI: atoms as its agents, and tercel's router as its model."""

from tercel._settings import needs_extra

with needs_extra("the Pydantic AI connector", "pydantic-ai"):
    from tercel.connectors.pydantic_ai._agent import PydanticAIConnector
    from tercel.connectors.pydantic_ai._model import TercelModel

__all__ = ["PydanticAIConnector", "TercelModel"]
