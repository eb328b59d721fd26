"""Figures of predictions, plans and cache curves."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import pandas as pd

from ..core.words import number, percent, seconds, times, with_interval
from ..present import figures as f
from .advice import TPOT, TTFT, gains, losses, metrics_of, ratio
from .cache import CacheCurve
from .cache_findings import cache_headline, cache_kind
from .disaggregation import Layouts
from .plan_findings import capacity_headline, layout_headline, options_headline, slo_of
from .plans import TODAY, Plan
from .predictions import RATES, WhatIf, with_ends
from .what_if_findings import metric_name, objective_name, tail_leads, value_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TAIL_LEADS = 3  # how many times as far p90 must move as p50, for a label to give it too
_OVER_LINES = {"facecolor": "white", "edgecolor": "none", "pad": 2}


@f.figure("levers")
def plot_levers(ax: Axes, result: WhatIf) -> f.Chart:
    """Plot what is optimized after each change, beside the simulation of no change."""
    made = result.made
    if not made:
        raise f.NoFigure(f"{result.baseline.declined or 'no change can be predicted'}.")
    metric = metrics_of(result.optimize, made[0])[0]
    before = getattr(made[0], f"baseline_{metric}")
    if math.isnan(before):
        raise f.NoFigure(f"the run does not show what sets {objective_name(result)}.")
    f.set_height(ax, 2.6 + 0.85 * len(made))
    for row, prediction in enumerate(made):
        value, low, high = (getattr(prediction, column) for column in with_ends(metric))
        colour = _colour(result, prediction, metric)
        ax.hlines(row, low, high, color=colour, lw=3)
        ax.plot(value, row, "o", color=colour, ms=10)
        label = _label(result, prediction, metric)
        ax.annotate(label, (high, row), (9, 0), textcoords="offset points", va="center", bbox=_OVER_LINES)
    ax.axvline(before, color=f.INK, ls="--", lw=1.5, label=f"no change: {value_of(metric, before)}")
    measured = result.baseline.to_dict().get(f"run_{metric}")
    if measured and not made[0].both_routes:
        ax.axvline(measured, color=f.GREY, ls=":", lw=1.5, label=f"measured: {value_of(metric, measured)}")
    room = 2.4 if any("\n" in text.get_text() for text in ax.texts) else 1.7
    ax.set_xlim(0, room * max(before, result.rows[with_ends(metric)[2]].max()))
    ax.locator_params(axis="x", nbins=6)
    f.label_rows(ax, [prediction.change for prediction in made])
    x = metric_name(result, metric) if metric in RATES else f"{metric_name(result, metric)} (s)"
    note = f"Simulated, with 95% intervals. n = {result.baseline.requests:,}; {result.label}"
    return f.Chart(_title(result, metric), x=x, y="", note=note, data=result.table.query("declined == ''"))


def _from_to(prediction: Any, metric: str) -> str:
    before = getattr(prediction, f"baseline_{metric}")
    return f"{value_of(metric, before)} to {value_of(metric, getattr(prediction, metric))}"


def _colour(result: WhatIf, prediction: Any, metric: str) -> str:
    if gains(result, prediction):
        return f.BLUE
    return f.RED if metric in losses(prediction) else f.GREY


def _label(result: WhatIf, prediction: Any, metric: str) -> str:
    """Return a prediction's value and GPUs, and then other metrics that it makes worse or much better."""
    label = value_of(metric, getattr(prediction, metric))
    if prediction.gpus != 1 and not math.isnan(prediction.gpus):
        label += f", {times(prediction.gpus)} the GPUs"
    others = [tail for median, tail in (TTFT, TPOT) if tail_leads(prediction, median, tail, _TAIL_LEADS)]
    if metric not in gains(result, prediction):
        others += gains(result, prediction)
    names = [name for name in dict.fromkeys(others[:1] + losses(prediction)) if name != metric]
    lines = [f"{metric_name(result, name)}: {_from_to(prediction, name)}" for name in names[:2]]
    return "\n".join([label, *lines])


def _title(result: WhatIf, metric: str) -> str:
    leading = result.leading
    if result.healthy:
        return f"The run is healthy: no free change improves {objective_name(result)}"
    if leading is None:
        return f"No change that was tried clearly improves {objective_name(result)}"
    if metric not in gains(result, leading):
        metric = min(gains(result, leading) or [metric], key=lambda name: ratio(leading, name))
    return f"With {leading.change}, {metric_name(result, metric)} goes from {_from_to(leading, metric)}"


@f.figure("plan")
def plot_plan(ax: Axes, plan: Plan) -> f.Chart:
    """Plot TTFT, and TPOT if it has an SLO, against the rate, for today's system and for the first option."""
    if plan.curve.empty or plan.curve["traffic"].nunique() < 2:
        raise f.NoFigure(f"{plan.declined or 'the run gives no evidence on other traffic'}.")
    stat = f"p{plan.percentile:g}"
    curve = plan.curve_with_intervals.assign(offered_per_s=plan.curve["requests_per_s"])
    if not plan.baseline.clients:
        lightest = curve[curve["system"] == TODAY].iloc[0]
        curve["offered_per_s"] = curve["traffic"] * lightest["requests_per_s"] / lightest["traffic"]
    _draw_curves(ax, plan, curve, "ttft_s", 1)
    if plan.slo_ttft_s:
        _draw_slo(ax, plan.slo_ttft_s, plan.slo_ttft_s)
    if plan.slo_tpot_s:
        below = f.panel_below(ax)
        _draw_curves(below, plan, curve, "tpot_s", 1e3, prefix="_")
        _draw_slo(below, plan.slo_tpot_s * 1e3, plan.slo_tpot_s)
        below.set(ylabel=f"TPOT {stat} (ms)", ylim=(0, None))
        f.set_height(ax, 6.5)
    ax.set_xlim(0, 1.05 * curve["offered_per_s"].max())
    f.log_axis(ax, "y")
    note = "Simulated until the queue settles; bands are 95% intervals. "
    note += f"SLO: {slo_of(plan)}. n = {plan.baseline.requests:,}; {plan.label}"
    return f.Chart(capacity_headline(plan), x="offered load (req/s)", y=f"TTFT {stat} (s, log)", note=note, data=curve)


def _draw_curves(ax: Axes, plan: Plan, curve: pd.DataFrame, metric: str, scale: float, prefix: str = "") -> None:
    """Draw each system's latency and its interval, and today's limit. The `prefix` "_" hides their legend."""
    rate = curve["offered_per_s"]
    latency, low, high = (curve[column] * scale for column in with_ends(metric))
    for index, system in enumerate(curve["system"].unique()):
        own = curve["system"] == system
        ax.plot(rate[own], latency[own], "o-", color=f.colour(index), ms=5, label=f"{prefix}{system}")
        ax.fill_between(rate[own], low[own], high[own], color=f.colour(index), alpha=0.2, lw=0)
    saturated = curve["saturated"]
    if saturated.any():
        ax.plot(rate[saturated], latency[saturated], "x", color=f.INK, ms=9, label=f"{prefix}the backlog grows")
    limit = plan.max_requests_per_s
    if limit.value > 0:
        ax.axvspan(limit.low, limit.high, color=f.GREY, alpha=0.25, lw=0, label=f"{prefix}today's limit (95%)")
    if plan.thrash_sessions_per_s.value > 0 and limit.value > 0:
        onset = plan.thrash_sessions_per_s.value * limit.value / plan.max_sessions_per_s.value
        ax.axvline(onset, color=f.PINK, ls=":", label=f"{prefix}the cache thrashes")


def _draw_slo(ax: Axes, height: float, slo_s: float) -> None:
    ax.axhline(height, color=f.RED, ls="--", lw=1.5, label=f"SLO: {seconds(slo_s)}")


@f.figure("plan-options")
def plot_options(ax: Axes, plan: Plan) -> f.Chart:
    """Plot the GPUs of each way to meet the SLOs, with its latencies and its cost."""
    options = plan.options
    if options.empty:
        raise f.NoFigure("no option meets the SLOs.")
    has_gpus = bool(options["gpus"].notna().all())
    labels = [_option_label(option) for option in options.itertuples()]
    _ranked_bars(ax, options["change"], options["gpus" if has_gpus else "size"], labels, 0)
    ax.locator_params(axis="x", integer=has_gpus)
    x = "GPUs" if has_gpus else "size of the change (× today's)"
    note = f"Simulated. The SLO is {slo_of(plan)}. n = {plan.baseline.requests:,}; {plan.label}"
    return f.Chart(options_headline(plan), x=x, note=note, data=options)


def _option_label(option: Any) -> str:
    label = f"TTFT {seconds(option.ttft_s)}"
    if option.tpot_s > 0:
        label += f", TPOT {seconds(option.tpot_s)}"
    if option.cost_per_million_tokens > 0:
        label += f"\n{number(option.cost_per_million_tokens)} per 1M tokens"
    return label


@f.figure("layouts")
def plot_layouts(ax: Axes, result: Layouts) -> f.Chart:
    """Plot the rate that each layout of the same GPUs sustains within the SLOs."""
    if result.declined:
        raise f.NoFigure(f"{result.declined}.")
    rates = result.table["requests_per_s"]
    _ranked_bars(ax, result.table["layout"], rates, list(map(number, rates)), int(rates.argmax()))
    note = f"Simulated from one server, with {result.link_gbps:g} Gb/s links and each layout tuned. "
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
    """Plot the hit rate against capacity, with the ceiling and the point where the curve flattens."""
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
    if result.observed.value >= 0:
        ax.axhline(
            result.observed.value * 100, color=f.ORANGE, ls=":", label=f"observed: {percent(result.observed.value)}"
        )
        ax.plot(result.fitted_tokens / 1e6, result.observed.value * 100, "*", color=f.ORANGE, ms=16)
    ax.set_ylim(bottom=0)
    f.log_axis(ax, "x")
    note = f"{cache_kind(result)}, starting empty. n = {result.requests:,}; {result.label}"
    if not math.isnan(result.kv_bytes_per_token):
        note = f"A million tokens take {number(result.kv_bytes_per_token / 1e3)} GB. {note}"
    x = "capacity (million tokens, log scale)"
    y = "prompt tokens found in the cache (%)"
    return f.Chart(cache_headline(result), x=x, y=y, note=note, data=curve)
