"""Why KV-cache transfer is slow in a run, and what would help."""

from ..pipeline.diagnosis.result import CAUSE_NAMES, Diagnosis
from .analysis import Analysis, analyse
from .plots import plot_bins, plot_causes, plot_cost, plot_evidence, plot_fit, plot_payoff, plot_tail, plot_what_if
from .regression import cv_bins, regress
from .synthetic import synthetic_dump
from .verdict import diagnose
from .whatif import WhatIf, what_if

__all__ = [
    "CAUSE_NAMES",
    "Analysis",
    "Diagnosis",
    "WhatIf",
    "analyse",
    "cv_bins",
    "diagnose",
    "plot_bins",
    "plot_causes",
    "plot_cost",
    "plot_evidence",
    "plot_fit",
    "plot_payoff",
    "plot_tail",
    "plot_what_if",
    "regress",
    "synthetic_dump",
    "what_if",
]
