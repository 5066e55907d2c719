"""Measure how often a model makes the right calls, on your own cases or on BFCL."""

from tercel.evals._bfcl import BFCL_CATEGORIES, load_bfcl
from tercel.evals._calibrate import Calibration, CurvePoint, calibrate
from tercel.evals._case import Case, Label, sample
from tercel.evals._cases import CaseError, as_cases, load_cases
from tercel.evals._compare import Change, Comparison, compare
from tercel.evals._evaluate import evaluate
from tercel.evals._html import html_report
from tercel.evals._outcome import Outcome
from tercel.evals._run import Run, load_run
from tercel.evals._statistics import Bin, Estimate, Share
from tercel.evals._summary import Confusion, Summary, summarise

__all__ = [
    "BFCL_CATEGORIES",
    "Bin",
    "Calibration",
    "Case",
    "CaseError",
    "Change",
    "Comparison",
    "Confusion",
    "CurvePoint",
    "Estimate",
    "Label",
    "Outcome",
    "Run",
    "Share",
    "Summary",
    "as_cases",
    "calibrate",
    "compare",
    "evaluate",
    "html_report",
    "load_bfcl",
    "load_cases",
    "load_run",
    "sample",
    "summarise",
]
