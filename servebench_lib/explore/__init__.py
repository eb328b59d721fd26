"""Pick a dump, narrow it and export the figure on screen, with widgets in JupyterLab."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import pandas as pd

from .. import kv, overview, pipeline
from ..pipeline.budget import Budget
from ..pipeline.findings import with_findings
from .explorer import Explorer, Seen

__all__ = ["kv_explorer", "overview_explorer"]


def overview_explorer(requests: pd.DataFrame | Budget, *, reading: Mapping[str, Any] | None = None) -> Any:
    """Return the overview's figures under widgets. Other dumps are loaded with `reading`."""

    def view(budget: Budget) -> Seen:
        selected = budget.pipeline.requests
        plots = {
            "budget": partial(pipeline.plot_budget, budget),
            "budget over time": partial(pipeline.plot_over_time, budget),
            "TPOT": partial(pipeline.plot_time_per_token, budget),
            "phases": partial(overview.plot_phases, selected, by=budget.by),
            "TTFT": partial(overview.plot_ttft, selected, by=budget.by),
            "timeline": partial(overview.plot_timeline, selected),
        }
        return Seen(with_findings(budget).findings, plots)

    return Explorer(requests, view, dict(reading or {})).controls.box


def kv_explorer(
    requests: pd.DataFrame | Budget,
    *,
    reading: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Any:
    """Return the KV figures under widgets, analysed with the options `settings`."""

    def view(budget: Budget) -> Seen:
        options: dict[str, Any] = {**(settings or {}), "by": budget.by}
        analysis = kv.analyse(budget, **options)
        names = ("evidence", "causes", "cost", "fit", "tail", "bins", "payoff")
        return Seen(analysis.findings, {name: partial(getattr(kv, f"plot_{name}"), analysis) for name in names})

    return Explorer(requests, view, dict(reading or {})).controls.box
