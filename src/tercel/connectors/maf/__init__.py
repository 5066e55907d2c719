"""Microsoft Agent Framework: atoms as its agents, and tercel's router as its chat client."""

from tercel._settings import needs_extra

with needs_extra("the Microsoft Agent Framework connector", "maf"):
    from tercel.connectors.maf._agent import MAFConnector
    from tercel.connectors.maf._model import TercelModel

__all__ = ["MAFConnector", "TercelModel"]
