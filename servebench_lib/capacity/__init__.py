"""What to change: what-ifs, a plan for an SLO, and the size of the prefix cache. See `docs/capacity.md`."""

from typing import TYPE_CHECKING

from ..core.lazy import exports

if TYPE_CHECKING:
    from .plots import (
        plot_cache as plot_cache,
        plot_layouts as plot_layouts,
        plot_levers as plot_levers,
        plot_options as plot_options,
        plot_plan as plot_plan,
    )
    from .questions import (
        cache_curve as cache_curve,
        layouts as layouts,
        plan as plan,
        sweep_offload as sweep_offload,
        what_if as what_if,
    )
    from .sweep_plots import plot_sweep as plot_sweep
else:
    __all__, __getattr__, __dir__ = exports(__name__)
