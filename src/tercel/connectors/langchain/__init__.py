"""tercel's guards round a LangChain agent, and tercel's router as a LangChain model."""

from tercel._settings import needs_extra

with needs_extra("the LangChain connector", "langchain"):
    from tercel.connectors.langchain._agent import LangChainConnector
    from tercel.connectors.langchain._model import TercelModel

__all__ = ["LangChainConnector", "TercelModel"]
