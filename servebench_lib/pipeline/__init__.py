"""Where every second of TTFT and of decoding goes, by a fit to the run. See `docs/methods.md`."""

from typing import TYPE_CHECKING

from ..core.lazy import exports

if TYPE_CHECKING:
    from .budget import Budget as Budget
    from .plots import (
        plot_budget as plot_budget,
        plot_engine as plot_engine,
        plot_over_time as plot_over_time,
        plot_request as plot_request,
        plot_time_per_token as plot_time_per_token,
    )
    from .questions import explain as explain
    from .request import explain_request as explain_request
    from .trace import save_trace as save_trace
else:
    __all__, __getattr__, __dir__ = exports(__name__)
