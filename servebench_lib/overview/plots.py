"""Figures of a run as its stamps show it. Each takes `ax` and returns it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..core.percentiles import metric_name
from ..core.source import Source
from ..core.table import IDENTITY, PHASES, STAMPS, identified, in_time_order, start_times, succeeded, ttft_parts
from ..core.words import percent, seconds
from ..present import figures as f
from ..readers.server_logs import Servers
from .tables import TTFT_PARTS, class_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_CLASSES, _MAX_BARS = 8, 120


def _by_class(requests: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """Successes with a TTFT. Rare classes are pooled, so that figures stay readable."""
    rows = succeeded(requests[["skip_reason", "outcome", "route_class", *columns]]).dropna(subset="ttft_s")
    rows["route_class"] = class_names(rows["route_class"])
    common = rows["route_class"].value_counts().index[:_MAX_CLASSES]
    return rows.assign(route_class=rows["route_class"].where(rows["route_class"].isin(common), "others"))


@f.styled
def plot_phases(requests: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Mean TTFT of each route class, split into phases. Means add up; medians would not."""
    ax, rows = f.axes(ax), _by_class(requests, "ttft_s", *TTFT_PARTS)
    if rows.empty:
        return f.blank(ax, "overview-phases", "it needs t_proxy_recv and t_first_token.")
    means = ttft_parts(rows).groupby(rows["route_class"]).mean()
    if len(means) == 1 and not means[["prefill", "kv"]].any(axis=None):
        return f.blank(ax, "overview-phases", "it needs t_prefill_sent and t_prefill_done, or several route classes.")
    f.set_height(ax, min(2.8 + 0.6 * len(means), 5.8))
    means = means.loc[means.sum(axis="columns").sort_values(ascending=False).index, means.any()]
    left = np.zeros(len(means))
    for name in means.columns:
        label = metric_name(name)
        ax.barh(range(len(means)), means[name], 0.6, left, color=f.PHASE_COLOURS[name], label=label)
        left += means[name].to_numpy()
    counts = rows["route_class"].value_counts()
    ax.set_xlim(0, 1.03 * left.max() or None)
    ax.locator_params(axis="x", nbins=6)
    f.label_rows(ax, [f"{name[:24]} (n = {counts[name]:,})" for name in means.index])
    title, slowest = (f"Mean TTFT is {seconds(rows['ttft_s'].mean())}", means.iloc[0].drop("unsplit", errors="ignore"))
    if slowest.sum() > 0:
        name = str(slowest.idxmax())
        whose = "In the slowest class" if len(means) > 1 else "By the stamps"
        title = f"{whose}, {metric_name(name)} is {percent(slowest.max() / left[0])} of TTFT"
    note = f"n = {len(rows):,}; {Source.of(requests).label}"
    return f.finish(
        ax, "overview-phases", title, x="mean time (s)", y="", note=note, data=means.add_suffix("_s").reset_index()
    )


@f.styled
def plot_ttft(requests: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """The tail of TTFT in each route class."""
    ax, rows = f.axes(ax), _by_class(identified(requests), "ttft_s", *IDENTITY)
    if rows.empty:
        return f.blank(ax, "overview-ttft", "it needs t_proxy_recv and t_first_token.")
    data = f.draw_tails(
        ax,
        {
            str(name): group[list(IDENTITY)].assign(time_s=group["ttft_s"])
            for name, group in rows.groupby("route_class")
        },
    )
    median, p90 = rows["ttft_s"].quantile([0.5, 0.9])
    title = f"Median TTFT is {seconds(median)}, and one in ten waits over {seconds(p90)}"
    note, y = (f"n = {len(rows):,}; {Source.of(requests).label}", "share of requests at least this slow")
    return f.finish(ax, "overview-ttft", title, x="TTFT (s)", y=y, note=note, data=data)


@f.styled
def plot_timeline(requests: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """A bar a request. Of a long run, the consecutive requests around the slowest stretch."""
    ax, rows = f.axes(ax), in_time_order(identified(requests), *STAMPS, *IDENTITY)
    rows = rows[rows[list(STAMPS)].count(axis="columns") >= 2].reset_index(drop=True)
    if rows.empty:
        return f.blank(ax, "overview-timeline", "it needs at least two stamps a request.")
    who, total = rows[list(IDENTITY)], len(rows)
    rows = rows[list(STAMPS)] - np.nanmin(start_times(requests))  # a selection keeps the run's clock
    start = pd.Series(start_times(rows))
    waits = (rows["t_first_token"].fillna(rows["t_done"]).to_numpy() - start).fillna(0)
    last = int(waits.rolling(min(_MAX_BARS, total)).sum().argmax())
    data = rows.join(who).iloc[max(0, last + 1 - _MAX_BARS) : last + 1].reset_index(drop=True)
    spans = {name[:-2]: PHASES[name] for name in ("e2e_s", "ttft_s", *TTFT_PARTS, "decode_s")}
    for name, (begin, end) in spans.items():
        bars = data[[begin, end]].dropna()
        if name in ("e2e", "ttft"):  # only where no finer phase covers it
            bars = bars[data.loc[bars.index, "t_first_token" if name == "e2e" else "t_prefill_done"].isna()]
        if len(bars):
            kind = "unsplit" if name == "ttft" else name
            colour, label = f.PHASE_COLOURS[kind], metric_name(kind)
            ax.hlines(bars.index, bars[begin], bars[end], color=colour, lw=min(220 / len(data), 12), label=label)
    ax.invert_yaxis()
    ax.grid(False, axis="y")
    ax.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    ax.ticklabel_format(axis="x", style="plain", useOffset=False)
    ends, starts = np.sort(rows.max(axis="columns")), start.to_numpy()
    peak = (np.arange(1, total + 1) - ends.searchsorted(starts)).max()
    shown = f"The slowest {len(data)} consecutive requests of {total:,}" if len(data) < total else f"n = {total:,}"
    return f.finish(
        ax,
        "overview-timeline",
        f"Up to {peak:,} requests were in progress at once" if peak > 1 else "Requests ran one at a time",
        x="time since the first request (s)",
        y="request, in order of arrival",
        note=f"{shown}; {Source.of(requests).label}",
        data=data,
    )


@f.styled
def plot_servers(requests: pd.DataFrame, servers: Servers, *, ax: Axes | None = None) -> Axes:
    """The servers' queue depth and batch size on the client's time axis. `servers` is from `load_logs`."""
    ax, lines, label = f.axes(ax), servers.lines, Source.of(requests).label
    if lines.empty:
        return f.blank(ax, "overview-servers", "it needs a server's log with batch lines from the time of this run.")
    stamps = requests[list(STAMPS)] - requests[list(STAMPS)].min().min()
    width = max(math.ceil(stamps.max().max() / _MAX_BARS * 2), 1)
    ranks = lines.groupby(["kind", (lines["time_s"] // width + 0.5) * width, "log", "rank"])[["queued", "batch"]].mean()
    data = ranks.groupby(["kind", "time_s"]).sum(min_count=1).reset_index()
    moments = np.linspace(0, stamps.max().max(), 5 * _MAX_BARS)
    since, until = np.sort(stamps[["t_proxy_recv", "t_first_token"]].dropna().to_numpy(), axis=0).T
    waiting = since.searchsorted(moments) - until.searchsorted(moments)
    ax.fill_between(moments, waiting, color="#DDDDDD", lw=0, label="client: waiting for a first token")
    for kind, rows in data.groupby("kind"):
        rows = rows.set_index("time_s").reindex((np.arange(rows["time_s"].max() // width + 1) + 0.5) * width)
        colours = (f.SKY, f.BLUE) if kind == "prefill" else (f.ORANGE, f.GREEN)
        for column, name, colour in zip(("queued", "batch"), ("queue depth", "batch size"), colours, strict=True):
            ax.plot(rows[column], ".-", color=colour, lw=1.6, label=f"{kind}: {name}")
    ax.set_ylim(bottom=0)
    title = "The servers' batches during the run"
    if data["queued"].notna().any():
        peak = data.iloc[int(data["queued"].argmax())]
        title = f"The {peak['kind']} queue is longest {peak['time_s']:,.0f} s in, at {peak['queued']:.1f} on average"
        title = title if peak["queued"] else "No server logged a queue during the run"
    note = f"Means over {width} s, summed over the ranks that logged. n = {len(lines):,} lines; {label}"
    return f.finish(
        ax, "overview-servers", title, x="time since the first request (s)", y="requests", note=note, data=data
    )
