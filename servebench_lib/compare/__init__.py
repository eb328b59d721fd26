"""Did the change help? Two runs, repeated runs, or a whole folder of them."""

from .comparison import compare_all, compare_runs
from .many import find_runs, summarise_runs
from .plots import plot_changes, plot_distributions, plot_parts, plot_trend, plot_ttft_change
from .result import Comparison
from .trend import runs_findings

__all__ = [
    "Comparison",
    "compare_all",
    "compare_runs",
    "find_runs",
    "plot_changes",
    "plot_distributions",
    "plot_parts",
    "plot_trend",
    "plot_ttft_change",
    "runs_findings",
    "summarise_runs",
]
