"""Workflows: functions and agents as steps, run in this process or durably on DBOS."""

from tercel.workflow._durable import DurableRunner
from tercel.workflow._state import WorkflowError, WorkflowPaused
from tercel.workflow._workflow import Workflow

__all__ = ["DurableRunner", "Workflow", "WorkflowError", "WorkflowPaused"]
