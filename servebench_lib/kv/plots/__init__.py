"""Figures of a KV analysis. Each takes `ax` and returns it."""

from .evidence import plot_causes, plot_cost, plot_evidence
from .tables import plot_bins, plot_fit, plot_payoff, plot_tail, plot_what_if

__all__ = [
    "plot_bins",
    "plot_causes",
    "plot_cost",
    "plot_evidence",
    "plot_fit",
    "plot_payoff",
    "plot_tail",
    "plot_what_if",
]
