"""What a client is told of a run."""

from __future__ import annotations

from tercel.agent._results import write_result
from tercel.daemon._http import Data
from tercel.errors import ErrorInfo
from tercel.guards import OrbitalResult, TurnReport
from tercel.messages import CallResult


def call_record(call: CallResult) -> Data:
    return write_result(call) | {"error": error_record(call.error)}


def error_record(error: ErrorInfo | None) -> Data | None:
    return {"code": error.code, "message": error.message, "hint": error.hint} if error else None


def guard_records(report: TurnReport | None) -> list[Data]:
    if report is None:
        return []
    drafts = [result for attempt in report.output for result in attempt.results]
    return [guard_record(result) for result in [*report.input, *report.calls, *drafts]]


def guard_record(result: OrbitalResult) -> Data:
    return {
        "orbital": result.name,
        "side": result.side,
        "action": result.action,
        "reason": result.reason,
        "call_id": result.call_id,
        "observed": result.observed,
    }


def outcome_of(reply: Data) -> Data:
    """The part of a reply that is stored with the last message of its turn."""
    names = ("status", "calls", "confidence", "guards", "approval_id")
    return {name: reply[name] for name in names if name in reply}
