"""Why KV-cache transfer is slow in a run, and what would help."""

from typing import TYPE_CHECKING

from ..core.lazy import exports

if TYPE_CHECKING:
    from ..pipeline.causes import CAUSE_NAMES as CAUSE_NAMES
    from .analysis import analyse as analyse
    from .cause_plots import plot_causes as plot_causes, plot_cost as plot_cost, plot_evidence as plot_evidence
    from .diagnosis import diagnose as diagnose
    from .plots import (
        plot_bins as plot_bins,
        plot_fit as plot_fit,
        plot_payoff as plot_payoff,
        plot_tail as plot_tail,
        plot_what_if as plot_what_if,
    )
    from .regression import cv_bins as cv_bins, regress as regress
    from .synthetic import synthetic_dump as synthetic_dump
    from .whatif import what_if as what_if
else:
    __all__, __getattr__, __dir__ = exports(__name__)
