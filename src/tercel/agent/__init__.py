"""The agent: the loop that runs what the router decides."""

from tercel.agent._agent import Agent
from tercel.agent._results import AgentEvent, AgentResult, CallFinished, CallStarted, RunFinished

__all__ = ["Agent", "AgentEvent", "AgentResult", "CallFinished", "CallStarted", "RunFinished"]
