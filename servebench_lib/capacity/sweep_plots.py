"""The figure of a sweep: p90 TTFT and p90 TPOT against one change, with a line for each value of another."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..present import figures as f
from .levers import NEVER, Levers, counts
from .predictions import WhatIf, with_ends
from .sweep_findings import heading_of, sweep_headline, value_text
from .what_if_findings import metric_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LINE_LABELS = {"link_speed": "link {}×", "link_gbps": "link {} Gb/s"}
_DODGE = 0.05  # between two lines, so that their intervals do not overlap
_PANELS = {"p90_s": 1.0, "tpot_p90_s": 1e3}  # each with its unit's factor


@f.figure("what-if-sweep")
def plot_sweep(ax: Axes, result: WhatIf) -> f.Chart:
    """Plot p90 TTFT and p90 TPOT against the first change that is swept, with today's setting and the best marked."""
    return draw_sweep(ax, result)


def draw_sweep(ax: Axes, result: WhatIf) -> f.Chart:
    """Draw a sweep. Changes beyond its first two are held at today's value, or else at the best setting's."""
    if not result.swept:
        raise f.NoFigure("it needs a list of values for a change.")
    if not result.made:
        raise f.NoFigure(f"{result.baseline.declined or result.predictions[0].declined}.")
    across, *others = result.swept
    made = result.rows[result.rows["declined"] == ""]
    held = {name: _held_at(result, made, name) for name in others[1:]}
    drawn = made[(made[list(held)] == pd.Series(held, dtype=object)).all(axis="columns")]
    today = _today(result)
    values = sorted({*made[across], *([today[across]] if pd.notna(today[across]) else [])})
    panels = {"p90_s": ax}
    if made["tpot_p90_s"].notna().any():
        panels["tpot_p90_s"] = f.panel_below(ax)
        panels["tpot_p90_s"].set_ylabel("TPOT p90 (ms)")
        f.set_height(ax, 6.8)
    for metric, panel in panels.items():
        hidden = "" if panel is ax else "_"
        _draw_lines(panel, drawn.assign(x=drawn[across].map(values.index)), metric, others[:1], hidden)
        _mark(panel, result, metric, {value: place for place, value in enumerate(values)}, across, hidden)
        panel.set_xticks(range(len(values)), list(map(value_text, values)))
        panel.grid(False, axis="x")
    f.log_axis(ax, "y")
    fixed = "".join(f"Lines are for {heading_of(name)} = {value_text(value)}. " for name, value in held.items())
    whose = " for all requests" if made["both_routes"].any() else ""
    note = f"Simulated{whose}, with 95% intervals. {fixed}{result.label}"
    x = "offload above (uncached tokens)" if across == "offload_above" else heading_of(across)
    y = f"{metric_name(result, 'p90_s')} (s, log)"
    return f.Chart(sweep_headline(result).partition(":")[0], x=x, y=y, note=note, data=result.table)


def _today(result: WhatIf) -> dict[str, Any]:
    """Return today's value of each change. It is None or NaN where that is not known."""
    model = result.baseline.model
    assert model
    return Levers()._asdict() | counts(model) | {"offload_above": model.offload_above}


def _held_at(result: WhatIf, made: pd.DataFrame, name: str) -> Any:
    today = _today(result)[name]
    return today if today in set(made[name]) else getattr(result.leading or result.made[0], name)


def _draw_lines(ax: Axes, rows: pd.DataFrame, metric: str, by: list[str], hidden: str) -> None:
    lines = rows.sort_values("x").groupby(by or np.zeros(len(rows)).tolist())
    for index, (_, line) in enumerate(lines):
        value, low, high = (line[column] * _PANELS[metric] for column in with_ends(metric))
        label = "simulated"
        for name in by:
            label = _LINE_LABELS.get(name, f"{heading_of(name)} {{}}").format(value_text(line[name].iloc[0]))
        x = line["x"] + _DODGE * (index - (lines.ngroups - 1) / 2)
        ax.plot(x, value, "o-", color=f.colour(index), ms=6, label=hidden + label)
        ax.vlines(x, low, high, color=f.colour(index), lw=1.2)


def _mark(ax: Axes, result: WhatIf, metric: str, places: dict[Any, int], across: str, hidden: str) -> None:
    """Mark today's setting, the best one and the SLO."""
    factor = _PANELS[metric]
    today = _today(result)[across]
    if today in places:
        level = getattr(result.made[0], f"baseline_{metric}") * factor
        ax.plot(places[today], level, "o", ms=17, mfc="none", mew=2, color=f.INK, label=f"{hidden}today")
    best = result.leading
    if best:
        split = (
            f" ({best.prefill_workers} prefill)"
            if "prefill_workers" in result.swept and best.offload_above != NEVER
            else ""
        )
        ax.plot(
            places[getattr(best, across)],
            getattr(best, metric) * factor,
            "*",
            ms=18,
            color=f.RED,
            label=f"{hidden}best{split}",
        )
    limit_s = result.slo and result.slo.q == 0.9 and (result.slo.tpot_s if "tpot" in metric else result.slo.ttft_s)
    if limit_s:
        ax.axhline(limit_s * factor, color=f.RED, ls="--", lw=1.5, label="SLO")
