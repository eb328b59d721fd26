"""Figures of predictions, plans and cache curves."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import pandas as pd

from ..core.words import number, seconds
from ..pipeline.wording import TIME_NAMES
from ..present import figures as f
from .cache import CacheCurve
from .plans import Plan
from .predictions import WhatIf
from .wording import cache_headline, plan_headline

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = {"better": f.BLUE, "worse": f.RED}
_OVER_LINES = {"facecolor": "white", "edgecolor": "none", "pad": 2}


@f.figure("levers")
def plot_levers(ax: Axes, result: WhatIf) -> f.Chart:
    """Median TTFT with each change, beside the simulation of no change."""
    made, name = result.made, f"median {TIME_NAMES[result.baseline.covers]}"
    if not made:
        raise f.NoFigure(f"{result.baseline.declined or 'every change was declined'}.")
    f.set_height(ax, 2.6 + 0.55 * len(made))
    for row, p in enumerate(made):
        colour = _COLOURS.get(p.effect, f.GREY)
        ax.hlines(row, p.p50_low_s, p.p50_high_s, color=colour, lw=3)
        ax.plot(p.p50_s, row, "o", color=colour, ms=10)
        token = f"; a token {seconds(p.tpot_p50_s)}" if p.tpot_effect in ("better", "worse") else ""
        ax.annotate(
            seconds(p.p50_s) + token,
            (p.p50_high_s, row),
            (9, 0),
            textcoords="offset points",
            va="center",
            bbox=_OVER_LINES,
        )
    best, moves_tokens = made[0], any(p.tpot_effect in ("better", "worse") for p in made)
    ax.axvline(best.baseline_p50_s, color=f.INK, ls="--", lw=1.5, label=f"no change: {seconds(best.baseline_p50_s)}")
    if not best.both_routes:
        ax.axvline(
            run_s := result.baseline.to_dict()["run_p50_s"],
            color=f.GREY,
            ls=":",
            lw=1.5,
            label=f"the run: {seconds(run_s)}",
        )
    ax.set_xlim(0, (1.7 if moves_tokens else 1.2) * max(best.baseline_p50_s, *(p.p50_high_s for p in made)))
    ax.locator_params(axis="x", nbins=6)
    f.label_rows(ax, [p.change for p in made])
    title = f"With {best.change}, {name} goes from {seconds(best.baseline_p50_s)} to {seconds(best.p50_s)}"
    if best.effect != "better" and not result.asked:
        title = f"No change that was tried surely lowers {name}"
    note = "Simulated, with 95% intervals. "
    note += f"With no change, a token takes {seconds(best.baseline_tpot_p50_s)}. " if moves_tokens else ""
    note += f"n = {result.baseline.requests:,}; {result.label}"
    return f.Chart(title, x=f"{name} (s)", y="", note=note, data=result.table.head(len(made)))


@f.figure("plan")
def plot_plan(ax: Axes, plan: Plan) -> f.Chart:
    """TTFT against traffic for today's system and for the smallest change, with the SLO."""
    if plan.curve.empty or plan.curve["traffic"].nunique() < 2:
        raise f.NoFigure(f"{plan.declined or 'the run gives no evidence on other traffic'}.")
    for index, (system, points) in enumerate(plan.curve.groupby("system", sort=False)):
        ax.plot(points["traffic"], points["ttft_s"], "o-", color=f.colour(index), label=str(system))
    if len(past := plan.curve[plan.curve["saturated"]]):
        ax.plot(
            past["traffic"], past["ttft_s"], "x", color=f.INK, ms=10, label="saturated: a longer run would be slower"
        )
    ax.axhline(plan.slo_ttft_s, color=f.RED, ls="--", lw=1.5, label=f"SLO: {seconds(plan.slo_ttft_s)}")
    ax.set_xlim(0, 1.05 * plan.curve["traffic"].max())
    if (most := plan.max_traffic).value > 0:
        ax.axvspan(most.low, most.high, color=f.BLUE, alpha=0.15, lw=0, label="today's limit (95%)")
    f.log_axis(ax, "y")
    x, y = (
        f"{'clients' if plan.baseline.clients else 'traffic'} (× today's)",
        f"p{plan.percentile:g} TTFT (s, log scale)",
    )
    note = f"Simulated. n = {plan.baseline.requests:,}; {plan.label}"
    return f.Chart(plan_headline(plan), x=x, y=y, note=note, data=plan.curve)


@f.figure("cache")
def plot_cache(ax: Axes, result: CacheCurve) -> f.Chart:
    """Hit rate against capacity, with the ceiling and the point where the curve flattens."""
    curve = result.curve.query("capacity_tokens > 0").sort_values("capacity_tokens")
    if math.isnan(result.flat_tokens) or curve.empty:
        raise f.NoFigure("no capacity gives a hit.")
    millions = curve["capacity_tokens"] / 1e6
    rates = pd.Series([*curve["hit_rate"], result.flat_hit_rate], [*millions, result.flat_tokens / 1e6]).sort_index()
    ax.plot(rates * 100, "o-", color=f.BLUE, label="hit rate")
    ax.fill_between(
        millions, curve["low"] * 100, curve["high"] * 100, color=f.BLUE, alpha=0.15, lw=0, label="95% interval"
    )
    ax.axhline(result.ceiling.value * 100, color=f.INK, ls="--", lw=1.5, label="never evicting")
    ax.plot(result.flat_tokens / 1e6, result.flat_hit_rate * 100, "D", color=f.RED, ms=10, label="where it flattens")
    ax.set_ylim(bottom=0)
    f.log_axis(ax, "x")
    note = f"One cache, least recently used, starting empty. n = {result.requests:,}; {result.label}"
    if not math.isnan(result.kv_bytes_per_token):
        note = f"A million tokens take {number(result.kv_bytes_per_token / 1e3)} GB. {note}"
    x, y = "capacity (million tokens, log scale)", "prompt tokens found in the cache (%)"
    return f.Chart(cache_headline(result), x=x, y=y, note=note, data=curve)
