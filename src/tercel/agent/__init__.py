"""The agent: the loop that runs what the router decides.

The names outside `__all__` are for the packages that drive that loop themselves.
"""

from tercel.agent._agent import Agent
from tercel.agent._agent import NativeConnector as NativeConnector
from tercel.agent._agent import as_agent as as_agent
from tercel.agent._agent import open_run as open_run
from tercel.agent._loop import Run as Run
from tercel.agent._loop import Steering as Steering
from tercel.agent._loop import Steps as Steps
from tercel.agent._loop import Window as Window
from tercel.agent._paused import INTERRUPTED as INTERRUPTED
from tercel.agent._paused import Progress as Progress
from tercel.agent._paused import answers_for as answers_for
from tercel.agent._paused import read_paused as read_paused
from tercel.agent._results import AgentEvent, AgentResult, CallFinished, CallStarted, RunFinished
from tercel.agent._results import Refusal as Refusal
from tercel.agent._results import Status as Status
from tercel.agent._results import after_calls as after_calls
from tercel.agent._results import is_vetoed as is_vetoed
from tercel.agent._results import read_error as read_error
from tercel.agent._results import write_result as write_result

__all__ = ["Agent", "AgentEvent", "AgentResult", "CallFinished", "CallStarted", "RunFinished"]
