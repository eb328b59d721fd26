"""What is in a dump, as its stamps alone show it."""

from .plots import plot_phases, plot_servers, plot_timeline, plot_ttft
from .tables import classes, phases
from .wording import findings

__all__ = ["classes", "findings", "phases", "plot_phases", "plot_servers", "plot_timeline", "plot_ttft"]
