"""Where every second of TTFT goes: a pipeline of stages, fitted to a run. `docs/budget.md` has the method."""

from .budget import Budget
from .explanation import explain
from .plots import plot_budget, plot_over_time, plot_request
from .request import Request, explain_request
from .trace import save_trace

__all__ = [
    "Budget",
    "Request",
    "explain",
    "explain_request",
    "plot_budget",
    "plot_over_time",
    "plot_request",
    "save_trace",
]
