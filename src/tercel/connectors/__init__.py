"""Connectors build an atom into a framework's agent. Each framework loads on first use."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tercel._lazy import lazy_getattr
from tercel.agent import NativeConnector
from tercel.connectors._inputs import Arrival as Arrival
from tercel.connectors._inputs import read_response_format as read_response_format
from tercel.connectors._turn import Draft, GuardedTurn, aborting, guarded_response, perform
from tercel.guards import Connector, render_guidance
from tercel.tools import injected_values

if TYPE_CHECKING:
    from tercel.connectors.adk import ADKConnector as ADKConnector
    from tercel.connectors.langchain import LangChainConnector as LangChainConnector
    from tercel.connectors.maf import MAFConnector as MAFConnector
    from tercel.connectors.openai_agents import OpenAIAgentsConnector as OpenAIAgentsConnector
    from tercel.connectors.pydantic_ai import PydanticAIConnector as PydanticAIConnector

# The frameworks' connectors are left out, so that `import *` needs no extra.
__all__ = [
    "Connector",
    "Draft",
    "GuardedTurn",
    "NativeConnector",
    "aborting",
    "guarded_response",
    "injected_values",
    "perform",
    "render_guidance",
]

_HOMES = {
    "ADKConnector": "adk",
    "LangChainConnector": "langchain",
    "MAFConnector": "maf",
    "OpenAIAgentsConnector": "openai_agents",
    "PydanticAIConnector": "pydantic_ai",
}

if not TYPE_CHECKING:
    __getattr__ = lazy_getattr(__name__, _HOMES)
