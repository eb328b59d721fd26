"""Pick a dump, narrow it and export the figure on screen, with widgets in JupyterLab."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import pandas as pd

from .. import kv, overview, pipeline
from .widget import Explorer, Seen

__all__ = ["kv_explorer", "overview_explorer"]


def overview_explorer(requests: pd.DataFrame, *, reading: Mapping[str, Any] | None = None) -> Any:
    """The overview's figures under widgets. Other dumps are loaded with the options `reading`."""

    def view(selected: pd.DataFrame) -> Seen:
        budget = pipeline.explain(selected)
        plots = {
            "budget": partial(pipeline.plot_budget, budget),
            "budget over time": partial(pipeline.plot_over_time, budget),
            "phases": partial(overview.plot_phases, selected),
            "TTFT": partial(overview.plot_ttft, selected),
            "timeline": partial(overview.plot_timeline, selected),
        }
        return Seen(budget.findings | overview.findings(selected), plots, lambda: budget)

    return Explorer(requests, view, dict(reading or {})).box


def kv_explorer(
    requests: pd.DataFrame, *, reading: Mapping[str, Any] | None = None, settings: Mapping[str, Any] | None = None
) -> Any:
    """The KV figures under widgets, analysed with the options `settings`."""

    def view(selected: pd.DataFrame) -> Seen:
        analysis = kv.analyse(selected, **(settings or {}))
        plots = {
            "evidence": partial(kv.plot_evidence, analysis.diagnosis),
            "causes": partial(kv.plot_causes, analysis.diagnosis),
            "cost": partial(kv.plot_cost, analysis.diagnosis),
            "fit": partial(kv.plot_fit, analysis),
            "tail": partial(kv.plot_tail, analysis),
            "bins": partial(kv.plot_bins, analysis),
            "payoff": partial(kv.plot_payoff, analysis),
        }
        return Seen(analysis.summary, plots, partial(pipeline.explain, selected))

    return Explorer(requests, view, dict(reading or {})).box
