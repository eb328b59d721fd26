"""Agent sessions and RL steps: the prefix cache, its misses, and where a session's time goes."""

from typing import TYPE_CHECKING

from ..core.lazy import exports

if TYPE_CHECKING:
    from .analysis import analyse as analyse, sweep_cache as sweep_cache
    from .plots import plot_cache_size as plot_cache_size, plot_misses as plot_misses, plot_step as plot_step
else:
    __all__, __getattr__, __dir__ = exports(__name__)
