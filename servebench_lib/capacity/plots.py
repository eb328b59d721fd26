"""Figures of predictions, plans and cache curves."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import pandas as pd

from ..core.words import in_words, number, seconds, times, with_interval
from ..pipeline.causes import TIME_NAMES
from ..present import figures as f
from .cache import CacheCurve
from .cache_findings import cache_headline
from .disaggregation import Layouts
from .plan_findings import capacity_headline, layout_headline, options_headline, slo_of
from .plans import TODAY, Plan
from .predictions import WhatIf, moves_the_tail

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = {"better": f.BLUE, "worse": f.RED}
_OVER_LINES = {"facecolor": "white", "edgecolor": "none", "pad": 2}


@f.figure("levers")
def plot_levers(ax: Axes, result: WhatIf) -> f.Chart:
    """Median TTFT with each change, beside the simulation of no change."""
    made, name = result.made, f"{TIME_NAMES[result.baseline.covers]} p50"
    if not made:
        raise f.NoFigure(f"{result.baseline.declined or 'every change was declined'}.")
    f.set_height(ax, 2.6 + 0.55 * len(made))
    for row, p in enumerate(made):
        colour = _COLOURS.get(p.effect, f.GREY)
        ax.hlines(row, p.p50_low_s, p.p50_high_s, color=colour, lw=3)
        ax.plot(p.p50_s, row, "o", color=colour, ms=10)
        token = f"; TPOT {seconds(p.tpot_p50_s)}" if p.tpot_effect in ("better", "worse") else ""
        ax.annotate(
            seconds(p.p50_s) + (f"; p90 {seconds(p.p90_s)}" if moves_the_tail(p) else "") + token,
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
            label=f"measured: {seconds(run_s)}",
        )
    moves_tail = any(map(moves_the_tail, made))
    ax.set_xlim(
        0, (1.2 + 0.5 * moves_tokens + 0.4 * moves_tail) * max(best.baseline_p50_s, *(p.p50_high_s for p in made))
    )
    ax.locator_params(axis="x", nbins=6)
    f.label_rows(ax, [p.change for p in made])
    title = f"With {best.change}, {name} goes from {seconds(best.baseline_p50_s)} to {seconds(best.p50_s)}"
    if best.effect != "better" and not result.asked:
        title = f"No change that was tried clearly lowers {name}"
    note = "Simulated, with 95% intervals. "
    today = [f"p90 is {seconds(best.baseline_p90_s)}"] if moves_tail else []
    today += [f"TPOT is {seconds(best.baseline_tpot_p50_s)}"] if moves_tokens else []
    note += f"With no change, {in_words(today)}. " if today else ""
    note += f"n = {result.baseline.requests:,}; {result.label}"
    return f.Chart(title, x=f"{name} (s)", y="", note=note, data=result.table.head(len(made)))


@f.figure("plan")
def plot_plan(ax: Axes, plan: Plan) -> f.Chart:
    """TTFT, and TPOT if it has an SLO, against the rate: for today's system and for the first option."""
    if plan.curve.empty or plan.curve["traffic"].nunique() < 2:
        raise f.NoFigure(f"{plan.declined or 'the run gives no evidence on other traffic'}.")
    stat, below = f"p{plan.percentile:g}", f.panel_below(ax) if plan.slo_tpot_s else None
    today = plan.curve[plan.curve["system"] == TODAY].iloc[0]
    offered = (
        plan.curve["requests_per_s"]
        if plan.baseline.clients
        else plan.curve["traffic"] * today["requests_per_s"] / today["traffic"]
    )
    curve = plan.curve.assign(offered_per_s=offered)
    for panel, name, slo_s, unit in ((ax, "ttft_s", plan.slo_ttft_s, 1), (below, "tpot_s", plan.slo_tpot_s, 1e3)):
        if panel is None:
            continue
        for index, (system, points) in enumerate(curve.groupby("system", sort=False)):
            label = str(system) if panel is ax else ""
            panel.plot(points["offered_per_s"], points[name] * unit, "o-", color=f.colour(index), ms=5, label=label)
        if len(past := curve[curve["saturated"]]):
            label = "the backlog grows" if panel is ax else ""
            panel.plot(past["offered_per_s"], past[name] * unit, "x", color=f.INK, ms=9, label=label)
        if slo_s:
            panel.axhline(slo_s * unit, color=f.RED, ls="--", lw=1.5, label=f"SLO: {seconds(slo_s)}")
        if (most := plan.max_requests_per_s).value > 0:
            label = "today's limit (95%)" if panel is ax else ""
            panel.axvspan(most.low, most.high, color=f.BLUE, alpha=0.15, lw=0, label=label)
    ax.set_xlim(0, 1.05 * offered.max())
    f.log_axis(ax, "y")
    if below:
        f.set_height(ax, 6.5)
        below.set(ylabel=f"TPOT {stat} (ms)", ylim=(0, None))
    note = f"Simulated until the queue settles. SLO: {slo_of(plan)}. n = {plan.baseline.requests:,}; {plan.label}"
    return f.Chart(capacity_headline(plan), x="offered load (req/s)", y=f"TTFT {stat} (s, log)", note=note, data=curve)


@f.figure("plan-options")
def plot_options(ax: Axes, plan: Plan) -> f.Chart:
    """The GPUs of each way to meet the SLOs, with its times and its cost."""
    if (options := plan.options).empty:
        raise f.NoFigure("no option meets the SLOs.")
    column, x = ("gpus", "GPUs") if options["gpus"].notna().all() else ("size", "size of the change (× today's)")
    labels = [
        f"TTFT {seconds(row['ttft_s'])}"
        + (f", TPOT {seconds(row['tpot_s'])}" if row["tpot_s"] > 0 else "")
        + (f"\n{number(cost)} per 1M tokens" if (cost := row["cost_per_million_tokens"]) > 0 else "")
        for row in options.to_dict("records")
    ]
    _ranked_bars(ax, options["change"], options[column], labels, 0)
    ax.locator_params(axis="x", integer=column == "gpus")
    note = f"Simulated. The SLO is {slo_of(plan)}. n = {plan.baseline.requests:,}; {plan.label}"
    return f.Chart(options_headline(plan), x=x, note=note, data=options)


@f.figure("layouts")
def plot_layouts(ax: Axes, result: Layouts) -> f.Chart:
    """The rate that each layout of the same GPUs sustains within the SLOs."""
    if result.declined:
        raise f.NoFigure(f"{result.declined}.")
    rates = result.table["requests_per_s"]
    _ranked_bars(ax, result.table["layout"], rates, list(map(number, rates)), int(rates.argmax()))
    note = f"Simulated from one server, with {result.link_gbps:g} Gb/s links. "
    if 0 < result.gain.value < math.inf:
        note += f"The best split serves {with_interval(result.gain, times)} as much as the replicas. "
    note += f"The SLO is {slo_of(result.plan)}. {result.plan.label}"
    return f.Chart(layout_headline(result), x="sustained throughput (req/s)", note=note, data=result.table)


def _ranked_bars(ax: Axes, names: pd.Series[str], values: pd.Series[float], labels: list[str], best: int) -> None:
    f.set_height(ax, 2.6 + 0.6 * len(names))
    bars = ax.barh(range(len(names)), values, 0.6, color=[f.BLUE if at == best else f.GREY for at in range(len(names))])
    ax.bar_label(bars, labels, padding=6)
    ax.set_xlim(0, (values.max() or 1) * (1.9 if max(map(len, labels)) > 10 else 1.15))
    f.label_rows(ax, names.tolist())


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
