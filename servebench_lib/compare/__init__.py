"""Did the change help? Two runs, repeated runs, or a whole folder of them."""

from typing import TYPE_CHECKING

from ..core.lazy import exports

if TYPE_CHECKING:
    from .comparison import compare_all as compare_all, compare_runs as compare_runs
    from .paths import find_runs as find_runs
    from .plots import (
        plot_changes as plot_changes,
        plot_distributions as plot_distributions,
        plot_parts as plot_parts,
    )
    from .runs import analyse_runs as analyse_runs, summarise_runs as summarise_runs
    from .runs_plots import plot_sweep as plot_sweep, plot_trend as plot_trend
    from .runs_tables import runs_findings as runs_findings
else:
    __all__, __getattr__, __dir__ = exports(__name__)
