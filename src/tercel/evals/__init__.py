"""Measure how often a model makes the right calls, on your own cases and jobs or on BFCL."""

from typing import TYPE_CHECKING

from tercel._lazy import lazy_getattr
from tercel.evals import _report as report  # noqa: F401
from tercel.evals._bfcl import BFCL_CATEGORIES, load_bfcl
from tercel.evals._case import Case, Label, sample
from tercel.evals._case import digest as digest
from tercel.evals._cases import CaseError, as_cases, load_cases
from tercel.evals._compare import Calibration, Change, Comparison, CurvePoint, calibrate, compare
from tercel.evals._compare import check_cost as check_cost
from tercel.evals._draft import draft_cases
from tercel.evals._evaluate import evaluate
from tercel.evals._jobs import App, Job, evaluate_jobs, load_jobs
from tercel.evals._learn import Learning, kept_cases, learn
from tercel.evals._report import html_report
from tercel.evals._run import Confusion, Outcome, Run, Summary, load_run, summarise
from tercel.evals._statistics import Bin, Estimate, Share

if TYPE_CHECKING:
    from tercel.evals._marks import PastTurn as PastTurn
    from tercel.evals._marks import mark_turn as mark_turn
    from tercel.evals._marks import marked_cases, marks_file
    from tercel.evals._remote import RemoteRouter as RemoteRouter
    from tercel.evals._remote import as_local as as_local
    from tercel.evals._remote import is_cut_answer as is_cut_answer
    from tercel.evals._remote import read_call as read_call
    from tercel.evals._remote import read_usage as read_usage
else:  # These need the daemon's client or the database's library, which are slow to import.
    _REMOTE = ("RemoteRouter", "as_local", "is_cut_answer", "read_call", "read_usage")
    _MARKS = dict.fromkeys(("PastTurn", "mark_turn", "marked_cases", "marks_file"), "_marks")
    __getattr__ = lazy_getattr(__name__, dict.fromkeys(_REMOTE, "_remote") | _MARKS)

__all__ = [
    "BFCL_CATEGORIES",
    "App",
    "Bin",
    "Calibration",
    "Case",
    "CaseError",
    "Change",
    "Comparison",
    "Confusion",
    "CurvePoint",
    "Estimate",
    "Job",
    "Label",
    "Learning",
    "Outcome",
    "Run",
    "Share",
    "Summary",
    "as_cases",
    "calibrate",
    "compare",
    "draft_cases",
    "evaluate",
    "evaluate_jobs",
    "html_report",
    "kept_cases",
    "learn",
    "load_bfcl",
    "load_cases",
    "load_jobs",
    "load_run",
    "marked_cases",
    "marks_file",
    "sample",
    "summarise",
]
