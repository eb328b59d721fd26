"""Figures of a budget."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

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

_NOTHING = "it needs t_first_token, and t_proxy_recv or t_prefill_done."
_MOST_BINS, _MOST_OTHERS, _MOST_MOMENTS = 60, 12, 1500


def _shown(budget: Budget) -> list[str]:
    largest = np.fmax(budget.parts["share"], budget.slowest_parts["share"])
    return [str(part) for part in budget.parts.index[largest >= 0.001]]


def _counted(budget: Budget) -> str:
    return f"n = {len(budget.requests):,}{' offloaded requests' * budget.offloaded_only}; {budget.label}"


@f.figure("budget")
def plot_budget(ax: Axes, budget: Budget) -> f.Chart:
    """TTFT as a bar of its parts, and the same for the slowest tenth and without any episodes, or for each group."""
    if budget.largest is None:
        raise f.NoFigure(_NOTHING)
    whose = "selected" if budget.source.narrowed else "offloaded" if budget.offloaded_only else "all"
    groups = {f"{whose} requests": budget.parts}
    groups |= {f"{budget.by}={label}"[:30]: group.parts for label, group in budget.groups.items()}
    if len(budget.requests) >= MIN_REQUESTS and not budget.by:
        groups["slowest 10%"] = budget.slowest_parts
    if budget.without_episodes and budget.without_episodes.largest and not budget.by:
        groups["without bursts"] = budget.without_episodes.parts
    left = np.zeros(len(groups))
    f.set_height(ax, 2.3 + 0.75 * max(len(groups), len(_shown(budget)) / 2))
    for part in _shown(budget):
        shares, colour = np.array([parts["share"][part] for parts in groups.values()]), f.PART_COLOURS[part]
        label = budget.part_names[part]
        if part != "unexplained":
            label += f" ({budget.parts['basis'][part]})"
        bars = ax.barh(range(len(groups)), shares * 100, 0.6, left * 100, color=colour, label=label)
        labels = [percent(share) if share >= 0.08 else "" for share in shares]
        ax.bar_label(bars, labels, label_type="center", color=f.text_on(colour), fontweight="bold")
        left += shares
    ax.set_yticks(range(len(groups)), [f"{name}\nmean {seconds(p['mean_s'].sum())}" for name, p in groups.items()])
    ax.set(xlim=(0, 100), ylim=(len(groups) - 0.5, -0.5))
    ax.grid(False, axis="y")
    low, high = (percent(budget.parts[end][budget.largest]) for end in ("low", "high"))
    interval = f"The largest part's 95% interval is {low} to {high}. " if low != high else ""
    note = f"{interval}{_counted(budget)}"
    data = pd.concat(groups, names=["requests"]).reset_index()
    return f.Chart(bottleneck(budget), x=f"share of {time_name(budget)} (%)", y="", note=note, data=data)


@f.figure("budget-over-time")
def plot_over_time(ax: Axes, budget: Budget) -> f.Chart:
    """The mean of each part among the requests that start in each stretch of the run."""
    rows = budget.requests.dropna(subset="start_s")
    if budget.largest is None or rows["start_s"].nunique() < 2:
        raise f.NoFigure("it needs requests with a start time and a first token.")
    edges = np.histogram_bin_edges(rows["start_s"], int(np.clip(len(rows) // 8, 4, _MOST_BINS)))
    stretches = rows.groupby(edges[edges[1:-1].searchsorted(rows["start_s"], "right")])
    data = stretches[["total_s", *(f"{part}_s" for part in budget.parts.index)]].mean()
    data = data.assign(requests=stretches.size()).rename_axis("from_s").reset_index()
    width, bottom = edges[1] - edges[0], np.zeros(len(edges) - 1)
    for part in _shown(budget):
        height = data.set_index("from_s")[f"{part}_s"].reindex(edges[:-1], fill_value=0).to_numpy()
        ax.stairs(
            bottom + height,
            edges,
            baseline=bottom.copy(),
            fill=True,
            color=f.PART_COLOURS[part],
            label=budget.part_names[part],
        )
        bottom += height
    for index, (start_s, end_s) in enumerate(zip(budget.episodes["start_s"], budget.episodes["end_s"], strict=True)):
        label = "" if index else "burst"
        ax.plot([start_s, end_s], [bottom.max() * 1.05] * 2, "v-", color=f.INK, label=label)
    ax.set_ylim(0, bottom.max() * 1.1)
    ax.grid(False, axis="x")
    worst = data.iloc[int(data["total_s"].argmax())]
    leading = max(budget.parts.index, key=lambda part: worst[f"{part}_s"])
    title = (
        f"Mean {time_name(budget)} peaks at {seconds(worst['total_s'])}, "
        f"{percent(worst[f'{leading}_s'] / worst['total_s'])} of it {budget.part_names[leading]}"
    )
    note = f"Each bar is the requests that start within {seconds(width)}. {_counted(budget)}"
    x, y = "time since the first request (s)", f"mean {time_name(budget)} (s)"
    return f.Chart(title, x=x, y=y, note=note, data=data)


@f.figure("request")
def plot_request(ax: Axes, request: RequestBudget) -> f.Chart:
    """A request's parts on the run's clock, above the requests that it waited for longest."""
    budget = request.budget
    others = request.waited_for.nlargest(_MOST_OTHERS, "overlap_s").sort_values("from_s")
    left = start_s = float(np.nan_to_num(request.start_s))
    for part, length_s in request.parts.loc[request.parts["share"] >= 0.001, "seconds"].items():
        ax.barh(0, length_s, 0.7, left, color=f.PART_COLOURS[str(part)], label=budget.part_names[str(part)])
        left += length_s
    colours = [f.PART_COLOURS[part] for part in others["part"]]
    if len(others):
        ax.barh(
            range(1, len(others) + 1),
            others["to_s"] - others["from_s"],
            0.5,
            others["from_s"],
            color=colours,
            alpha=0.5,
        )
    names = [request.request_id, *others["request_id"]]
    f.label_rows(ax, [f" {name}" if len(name) <= 20 else f" {name[:10]}…{name[-8:]}" for name in names])
    ax.get_yticklabels()[0].set_fontweight("bold")
    f.set_height(ax, 3 + 0.25 * max(len(others), 2))
    ax.set_ylim(max(len(others), 1) + 0.5, -0.5)
    ax.locator_params(axis="x", nbins=5)
    ax.ticklabel_format(axis="x", style="plain", useOffset=False)
    largest = str(request.parts["seconds"].idxmax())
    share = percent(request.parts["share"][largest])
    title = f"Of this request's {seconds(request.total_s)}, {share} was {budget.part_names[largest]}"
    drawn = f" ({len(others)} of {len(request.waited_for):,})" if len(others) < len(request.waited_for) else ""
    note = f"Pale bars are the requests that it met{drawn}, while at the same stage. " if len(others) else ""
    x = "time since the first request (s)" if request.start_s >= 0 else "time (s)"
    own = request.parts.reset_index().assign(request_id=request.request_id, start_s=start_s)
    data = pd.concat([own, request.waited_for] if len(others) else [own], ignore_index=True)
    return f.Chart(title, x=x, y="", note=note + budget.label, data=data)


@f.figure("time-per-token")
def plot_time_per_token(ax: Axes, budget: Budget) -> f.Chart:
    """Each request's TPOT against the sequences that ran beside it, over the fit and its parts."""
    if not (steps := budget.pipeline.steps):
        raise f.NoFigure(f"it needs {MIN_REQUESTS} requests with arrival, first token, end and output length.")
    batches, parts = steps.batches, steps.per_step_s()
    data = budget.pipeline.identities.take(batches.rows.position).assign(
        running=steps.design[:, 1], tpot_s=batches.tpot_s, **{f"{part}_s": each for part, each in parts.items()}
    )[batches.timed & budget.pipeline.succeeded[batches.rows.position]]
    if data.empty:
        raise f.NoFigure("none of the selected requests has a second token.")
    groups = pd.cut(data["running"], int(np.clip(len(data) // 15, 2, 12)))
    means = data.groupby(groups, observed=True)[["running", *(f"{part}_s" for part in parts)]].mean()
    x = np.r_[data["running"].min() - 0.2, means["running"], data["running"].max() + 0.2]
    shown = [part for part in parts if budget.tpot_parts["share"][part] >= 0.001]
    heights = [1e3 * np.pad(means[f"{part}_s"], 1, mode="edge") for part in shown]
    labels, colours = [f"fit: {TPOT_PARTS[part]}" for part in shown], [f.TPOT_COLOURS[part] for part in shown]
    ax.stackplot(x, heights, labels=labels, colors=colours, alpha=0.6, lw=0)
    drawn, count = f.thin(data)
    f.scatter(ax, drawn, drawn["running"], 1e3 * drawn["tpot_s"], s=10, color=f.INK, alpha=0.5, lw=0, label="a request")
    ax.set_ylim(0, 1e3 * min(1.08 * data["tpot_s"].max(), 2 * data["tpot_s"].quantile(0.95)))
    above = int((1e3 * data["tpot_s"] > ax.get_ylim()[1]).sum())
    note = (f"{above:,} slower requests lie above the frame. " if above else "") + f"{count}; {budget.label}"
    shares = budget.tpot_parts["share"]
    title = f"TPOT p50 is {seconds(budget.tpot['p50_s'])}; {percent(shares.max())} of the mean is "
    title += TPOT_PARTS[str(shares.idxmax())]
    return f.Chart(title, x="mean batch size while the request decoded", y="TPOT (ms)", note=note, data=data)


@f.figure("engine-over-time")
def plot_engine(ax: Axes, budget: Budget) -> f.Chart:
    """Sequences running and waiting, and KV tokens held, on the busiest engine, with the limits that are known."""
    if not (fit := budget.pipeline.engine):
        raise f.NoFigure("it needs a run in which one engine served each request from prompt to end.")
    data, name = fit.over_time(_MOST_MOMENTS)
    below = f.panel_below(ax)
    f.set_height(ax, 6.5)
    ax.plot(data["time_s"], data["running"], color=f.BLUE, lw=1.6, label="running")
    ax.plot(data["time_s"], data["waiting"], color=f.ORANGE, lw=1.6, label="waiting")
    below.plot(data["time_s"], data["kv_tokens"] / 1e3, color=f.PINK, lw=1.6, label="held")
    if len(logged := budget.logged) and not name:  # the log is of all engines
        dots: dict[str, Any] = {"ls": "", "marker": "o", "ms": 5, "mfc": "white"}
        ax.plot(logged["time_s"], logged["running"], color=f.BLUE, label="running, logged", **dots)
        ax.plot(logged["time_s"], logged["waiting"], color=f.ORANGE, label="waiting, logged", **dots)
        if "kv_cache_tokens" in fit.known and logged["kv_usage"].notna().any():
            held = logged["kv_usage"] * fit.engine.kv_cache_tokens / 1e3
            below.plot(logged["time_s"], held, color=f.PINK, label="held, logged", **dots)
    for panel, setting, unit, words in (
        (ax, "max_num_seqs", 1, "limit"),
        (below, "kv_cache_tokens", 1e3, "KV cache"),
    ):
        if basis := fit.known.get(setting):
            value, top = getattr(fit.engine, setting), panel.get_ylim()[1]
            panel.axhline(value / unit, color=f.RED, ls="--", lw=1.5, label=f"{words}: {value:,} ({basis})")
            panel.set_ylim(top=top if value / unit > 3 * top else max(top, 1.05 * value / unit))
        panel.set_ylim(bottom=0)
    below.set_ylabel("KV tokens (thousands)")
    title = capitalised(limit_reached(fit)) if fit.limit else "The run did not reach an engine limit"
    whole_run = Source.of(widened(budget.pipeline.requests)).label
    note = "Lines are from the requests' timestamps, so a preempted request or a shared prefix counts in full. "
    note += f"{f'The engine is {name}. ' if name else ''}n = {len(fit.steps.batches.rows):,}; {whole_run}"
    return f.Chart(title, x="time since the first request (s)", y="requests", note=note, data=data)
