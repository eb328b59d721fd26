"""What a dump's timestamps show without any model."""

from .plots import plot_phases, plot_servers, plot_timeline, plot_ttft
from .tables import classes, findings, phases

__all__ = ["classes", "findings", "phases", "plot_phases", "plot_servers", "plot_timeline", "plot_ttft"]
