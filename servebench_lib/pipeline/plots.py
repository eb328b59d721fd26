"""Figures of a budget."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..core.columns import widened
from ..core.source import Source
from ..core.words import capitalised, percent, seconds
from ..present import figures as f
from .budget import Budget
from .causes import TPOT_PARTS
from .findings import bottleneck, limit_reached, time_name
from .request import RequestBudget
from .thresholds import MIN_REQUESTS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_BINS = 60
_MOST_OTHERS = 12
_MOST_MOMENTS = 1500
_LEAST_DRAWN = 0.001  # the share from which a part is drawn
_RUN_CLOCK = "time since the first request (s)"


def _drawn_parts(budget: Budget) -> list[str]:
    largest = np.fmax(budget.parts["share"], budget.slowest_parts["share"])
    return [str(part) for part in budget.parts.index[largest >= _LEAST_DRAWN]]


def _sample_note(budget: Budget) -> str:
    whose = " offloaded requests" if budget.offloaded_only else ""
    return f"n = {len(budget.rows):,}{whose}; {budget.label}"


@f.figure("budget")
def plot_budget(ax: Axes, budget: Budget) -> f.Chart:
    """Draw TTFT as a bar of its parts, with bars for the slowest tenth and without any bursts, or for each group."""
    if budget.largest is None:
        raise f.NoFigure("it needs t_first_token, and t_proxy_recv or t_prefill_done.")
    groups = _budget_bars(budget)
    drawn = _drawn_parts(budget)
    f.set_height(ax, 2.3 + 0.75 * max(len(groups), len(drawn) / 2))
    left = np.zeros(len(groups))
    for part in drawn:
        shares = np.array([parts["share"][part] for parts in groups.values()])
        colour = f.PART_COLOURS[part]
        label = budget.part_names[part]
        if part != "unexplained":
            label += f" ({budget.parts['basis'][part]})"
        bars = ax.barh(range(len(groups)), shares * 100, height=0.6, left=left * 100, color=colour, label=label)
        f.label_inside(ax, bars, list(map(percent, shares)), colour)
        left += shares
    ticks = [f"{name}\nmean {seconds(parts['mean_s'].sum())}" for name, parts in groups.items()]
    ax.set_yticks(range(len(groups)), ticks)
    ax.set(xlim=(0, 100), ylim=(len(groups) - 0.5, -0.5))
    ax.grid(False, axis="y")
    note = _sample_note(budget)
    low, high = (percent(budget.parts[end][budget.largest]) for end in ("low", "high"))
    if low != high:
        note = f"The largest part's 95% interval is {low} to {high}. {note}"
    data = pd.concat(groups, names=["requests"]).reset_index()
    return f.Chart(bottleneck(budget), x=f"share of {time_name(budget)} (%)", y="", note=note, data=data)


def _budget_bars(budget: Budget) -> dict[str, pd.DataFrame]:
    """Return the parts of each bar, by its label."""
    whose = "offloaded" if budget.offloaded_only else "all"
    if budget.source.narrowed:
        whose = "selected"
    bars = {f"{whose} requests": budget.parts}
    if budget.by:
        return bars | {f"{budget.by}={label}"[:30]: group.parts for label, group in budget.groups.items()}
    if len(budget.rows) >= MIN_REQUESTS:
        bars["slowest 10%"] = budget.slowest_parts
    if budget.without_episodes and budget.without_episodes.largest:
        bars["without bursts"] = budget.without_episodes.parts
    return bars


@f.figure("budget-over-time")
def plot_over_time(ax: Axes, budget: Budget) -> f.Chart:
    """Draw the mean of each part among the requests that start in each stretch of the run."""
    rows = budget.requests.dropna(subset="start_s")
    if budget.largest is None or rows["start_s"].nunique() < 2:
        raise f.NoFigure("it needs requests with a start time and a first token.")
    edges = np.histogram_bin_edges(rows["start_s"], int(np.clip(len(rows) // 8, 4, _MOST_BINS)))
    stretches = rows.groupby(edges[edges[1:-1].searchsorted(rows["start_s"], "right")])
    means = stretches[["total_s", *(f"{part}_s" for part in budget.parts.index)]].mean()
    bottom = np.zeros(len(edges) - 1)
    for part in _drawn_parts(budget):
        top = bottom + means[f"{part}_s"].reindex(edges[:-1], fill_value=0).to_numpy()
        ax.stairs(top, edges, baseline=bottom, fill=True, color=f.PART_COLOURS[part], label=budget.part_names[part])
        bottom = top
    peak_s = bottom.max()
    for index, span in enumerate(budget.episodes[["start_s", "end_s"]].to_numpy()):
        ax.plot(span, [1.05 * peak_s] * 2, "v-", color=f.INK, label="" if index else "burst")
    ax.set_ylim(0, 1.1 * peak_s)
    ax.grid(False, axis="x")
    worst = means.iloc[int(means["total_s"].argmax())]
    largest = max(budget.parts.index, key=lambda part: worst[f"{part}_s"])
    share = percent(worst[f"{largest}_s"] / worst["total_s"])
    return f.Chart(
        f"Mean {time_name(budget)} peaks at {seconds(worst['total_s'])}, {share} of it {budget.part_names[largest]}",
        x=_RUN_CLOCK,
        y=f"mean {time_name(budget)} (s)",
        note=f"Each bar is the requests that start within {seconds(edges[1] - edges[0])}. {_sample_note(budget)}",
        data=means.assign(requests=stretches.size()).rename_axis("from_s").reset_index(),
    )


@f.figure("request")
def plot_request(ax: Axes, request: RequestBudget) -> f.Chart:
    """Draw a request's parts on the run's clock, above the requests that it waited for longest."""
    budget = request.budget
    start_s = float(np.nan_to_num(request.start_s))
    left = start_s
    for part, length_s in request.parts.loc[request.parts["share"] >= _LEAST_DRAWN, "seconds"].items():
        ax.barh(0, length_s, height=0.7, left=left, color=f.PART_COLOURS[str(part)], label=budget.part_names[str(part)])
        left += length_s
    data = request.parts.reset_index().assign(request_id=request.request_id, start_s=start_s)
    note = budget.label
    others = request.waited_for.nlargest(_MOST_OTHERS, "overlap_s").sort_values("from_s")
    if len(others):
        colours = [f.PART_COLOURS[part] for part in others["part"]]
        lengths_s = others["to_s"] - others["from_s"]
        ax.barh(range(1, len(others) + 1), lengths_s, height=0.5, left=others["from_s"], color=colours, alpha=0.5)
        drawn = f" ({len(others)} of {len(request.waited_for):,})" if len(others) < len(request.waited_for) else ""
        note = f"Pale bars are the requests that it met{drawn}, while at the same stage. {note}"
        data = pd.concat([data, request.waited_for], ignore_index=True)
    f.label_rows(ax, [f" {_shortened(name)}" for name in [request.request_id, *others["request_id"]]])
    ax.get_yticklabels()[0].set_fontweight("bold")
    f.set_height(ax, 3 + 0.25 * max(len(others), 2))
    ax.set_ylim(max(len(others), 1) + 0.5, -0.5)
    ax.locator_params(axis="x", nbins=5)
    ax.ticklabel_format(axis="x", style="plain", useOffset=False)
    largest = str(request.parts["seconds"].idxmax())
    share = percent(request.parts["share"][largest])
    title = f"Of this request's {seconds(request.total_s)}, {share} was {budget.part_names[largest]}"
    return f.Chart(title, x=_RUN_CLOCK if request.start_s >= 0 else "time (s)", y="", note=note, data=data)


def _shortened(request_id: str) -> str:
    return request_id if len(request_id) <= 20 else f"{request_id[:10]}…{request_id[-8:]}"


@f.figure("time-per-token")
def plot_time_per_token(ax: Axes, budget: Budget) -> f.Chart:
    """Draw each request's TPOT against the sequences that ran beside it, over the fit and its parts."""
    pipeline = budget.pipeline
    steps = pipeline.steps
    if not steps:
        raise f.NoFigure(f"it needs {MIN_REQUESTS} requests with arrival, first token, end and output length.")
    rows = steps.batches.rows.position
    parts = steps.per_step_s()
    columns = {f"{part}_s": each for part, each in parts.items()}
    data = pipeline.identities.take(rows).assign(running=steps.mean_running, tpot_s=steps.batches.tpot_s, **columns)
    data = data[steps.batches.timed & pipeline.succeeded[rows]]
    if data.empty:
        raise f.NoFigure("none of the selected requests has a second token.")
    shares = budget.tpot_parts["share"]
    _stack_fit(ax, data, [part for part in parts if shares[part] >= _LEAST_DRAWN])
    drawn, count = f.thin(data)
    f.scatter(ax, drawn, drawn["running"], 1e3 * drawn["tpot_s"], s=10, color=f.INK, alpha=0.5, lw=0, label="a request")
    top_s = min(1.08 * data["tpot_s"].max(), 2 * data["tpot_s"].quantile(0.95))
    ax.set_ylim(0, 1e3 * top_s)
    note = f"{count}; {budget.label}"
    above = int((data["tpot_s"] > top_s).sum())
    if above:
        note = f"{above:,} slower requests lie above the frame. {note}"
    largest = TPOT_PARTS[str(shares.idxmax())]
    title = f"TPOT p50 is {seconds(budget.tpot['p50_s'])}; {percent(shares.max())} of the mean is {largest}"
    return f.Chart(title, x="mean batch size while the request decoded", y="TPOT (ms)", note=note, data=data)


def _stack_fit(ax: Axes, data: pd.DataFrame, parts: list[str]) -> None:
    """Stack the mean of each fitted part of TPOT, in bins of the batch size."""
    bins = pd.cut(data["running"], int(np.clip(len(data) // 15, 2, 12)))
    means = data.groupby(bins, observed=True)[["running", *(f"{part}_s" for part in parts)]].mean()
    ax.stackplot(
        np.r_[data["running"].min() - 0.2, means["running"], data["running"].max() + 0.2],
        [1e3 * np.pad(means[f"{part}_s"], 1, mode="edge") for part in parts],
        labels=[f"fit: {TPOT_PARTS[part]}" for part in parts],
        colors=[f.TPOT_COLOURS[part] for part in parts],
        alpha=0.6,
        lw=0,
    )


@f.figure("engine-over-time")
def plot_engine(ax: Axes, budget: Budget) -> f.Chart:
    """Draw the sequences running and waiting, and the KV tokens held, on the busiest engine, with any known limits."""
    fit = budget.pipeline.engine
    if not fit:
        raise f.NoFigure("it needs a run in which one engine served each request from prompt to end.")
    data, name = fit.over_time(_MOST_MOMENTS)
    below = f.panel_below(ax)
    f.set_height(ax, 6.5)
    ax.plot(data["time_s"], data["running"], color=f.BLUE, lw=1.6, label="running")
    ax.plot(data["time_s"], data["waiting"], color=f.ORANGE, lw=1.6, label="waiting")
    below.plot(data["time_s"], data["kv_tokens"] / 1e3, color=f.PINK, lw=1.6, label="held")
    logged = budget.logged
    if len(logged) and not name:  # the log is of all engines
        _dots(ax, logged["time_s"], logged["running"], f.BLUE, "running, logged")
        _dots(ax, logged["time_s"], logged["waiting"], f.ORANGE, "waiting, logged")
        if "kv_cache_tokens" in fit.known and logged["kv_usage"].notna().any():
            held = logged["kv_usage"] * fit.engine.kv_cache_tokens / 1e3
            _dots(below, logged["time_s"], held, f.PINK, "held, logged")
    for panel, setting, unit, words in ((ax, "max_num_seqs", 1, "limit"), (below, "kv_cache_tokens", 1e3, "KV cache")):
        if setting in fit.known:
            value = getattr(fit.engine, setting)
            _limit_line(panel, value / unit, f"{words}: {value:,} ({fit.known[setting]})")
        panel.set_ylim(bottom=0)
    below.set_ylabel("KV tokens (thousands)")
    title = capitalised(limit_reached(fit)) if fit.limit else "The run did not reach an engine limit"
    note = "Lines are from the requests' timestamps, so a preempted request or a shared prefix counts in full. "
    if name:
        note += f"The engine is {name}. "
    note += f"n = {len(fit.steps.batches.rows):,}; {Source.of(widened(budget.pipeline.requests)).label}"
    return f.Chart(title, x=_RUN_CLOCK, y="requests", note=note, data=data)


def _dots(ax: Axes, x: pd.Series[float], y: pd.Series[float], colour: str, label: str) -> None:
    ax.plot(x, y, color=colour, label=label, ls="", marker="o", ms=5, mfc="white")


def _limit_line(ax: Axes, limit: float, label: str) -> None:
    """Draw a limit, and extend the axis to it unless that would flatten the data."""
    _, top = ax.get_ylim()
    ax.axhline(limit, color=f.RED, ls="--", lw=1.5, label=label)
    if limit <= 3 * top:
        top = max(top, 1.05 * limit)
    ax.set_ylim(top=top)
