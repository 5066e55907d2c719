"""Google's Agent Development Kit: atoms as its apps, and the router as its model."""

from tercel._settings import needs_extra

with needs_extra("the Google ADK connector", "adk"):
    from tercel.connectors.adk._agent import ADKConnector
    from tercel.connectors.adk._model import TercelModel

__all__ = ["ADKConnector", "TercelModel"]
