"""What to change: levers, a plan for an SLO, and the size of the prefix cache. See `docs/capacity.md`."""

from .cache import CacheCurve
from .plans import Plan
from .plots import plot_cache, plot_levers, plot_plan
from .predictions import WhatIf
from .questions import cache_curve, plan, what_if

__all__ = ["CacheCurve", "Plan", "WhatIf", "cache_curve", "plan", "plot_cache", "plot_levers", "plot_plan", "what_if"]
