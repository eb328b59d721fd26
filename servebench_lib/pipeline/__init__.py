"""Where every second of TTFT goes: a pipeline of stages, fitted to a run. `docs/budget.md` has the method."""

from .budget import Budget
from .explanation import explain
from .plots import plot_budget, plot_over_time

__all__ = ["Budget", "explain", "plot_budget", "plot_over_time"]
