"""Why KV-cache transfer is slow in a run, and what would help."""

from .analysis import Analysis, analyse
from .causes import diagnose
from .diagnosis import Diagnosis
from .plots import plot_bins, plot_causes, plot_evidence, plot_fit, plot_payoff, plot_tail, plot_what_if
from .synthetic import synthetic_dump
from .whatif import WhatIf, what_if

__all__ = [
    "Analysis",
    "Diagnosis",
    "WhatIf",
    "analyse",
    "diagnose",
    "plot_bins",
    "plot_causes",
    "plot_evidence",
    "plot_fit",
    "plot_payoff",
    "plot_tail",
    "plot_what_if",
    "synthetic_dump",
    "what_if",
]
