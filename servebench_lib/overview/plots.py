"""Figures of a run's timestamps, and of its servers' logs."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..core.columns import Where, groups_of, narrow
from ..core.pieces import end_times
from ..core.source import Source, label
from ..core.table import IDENTITY, PHASES, STAMPS, UNLABELLED, identified, start_times, succeeded, ttft_parts, used
from ..core.words import heading, percent, seconds
from ..present import figures as f
from ..readers.server_logs import Servers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_BARS = 120
_RUN_TIME = "time since the first request (s)"
# The first two are drawn only where no finer phase covers them.
_TIMELINE_BARS = {
    "e2e": "e2e_s",
    "unsplit": "ttft_s",
    "queue": "queue_s",
    "prefill": "prefill_s",
    "kv": "kv_s",
    "decode": "decode_s",
}


def _grouped(requests: pd.DataFrame, by: str | None) -> pd.DataFrame:
    """Return the successes that have a TTFT, with their group's name as `route_class`."""
    names = groups_of(requests, by or "route_class").astype(str)
    unlabelled = "all requests" if (names == UNLABELLED).all() else "no route class"
    names = f"{by}=" + names if by else names.replace(UNLABELLED, unlabelled)
    rows = succeeded(identified(requests).assign(route_class=names)).dropna(subset="ttft_s")
    if rows.empty:
        raise f.NoFigure("it needs t_proxy_recv and t_first_token.")
    return rows


@f.figure("overview-phases")
def plot_phases(ax: Axes, requests: pd.DataFrame, *, where: Where = None, by: str | None = None) -> f.Chart:
    """Draw the mean TTFT of each route class, or of each value of `by`, split into phases."""
    rows = _grouped(narrow(requests, where=where), by)
    means = ttft_parts(rows).groupby(rows["route_class"]).mean()
    if len(means) == 1 and not means[["prefill", "kv"]].any(axis=None):
        raise f.NoFigure("it needs t_prefill_sent and t_prefill_done, or several route classes.")
    means = means.loc[means.sum(axis="columns").nlargest(len(means)).index, means.any()]
    f.set_height(ax, min(2.8 + 0.6 * len(means), 5.8))
    lefts = means.cumsum(axis="columns") - means
    for name in means.columns:
        ax.barh(range(len(means)), means[name], 0.6, lefts[name], color=f.PHASE_COLOURS[name], label=heading(name))
    ax.locator_params(axis="x", nbins=6)
    counts = rows["route_class"].value_counts()
    f.label_rows(ax, [f"{name[:24]} (n = {counts[name]:,})" for name in means.index])
    shares = (means.iloc[0] / means.iloc[0].sum()).drop("unsplit", errors="ignore")
    title = f"Mean TTFT is {seconds(rows['ttft_s'].mean())}"
    if shares.sum() > 0:
        whose = "In the slowest group" if len(means) > 1 else "By the timestamps"
        title = f"{whose}, {heading(shares.idxmax())} is {percent(shares.max())} of TTFT"
    note = f"n = {len(rows):,}; {label(rows)}"
    return f.Chart(title, x="mean time (s)", note=note, data=means.add_suffix("_s").reset_index())


@f.figure("overview-ttft")
def plot_ttft(ax: Axes, requests: pd.DataFrame, *, where: Where = None, by: str | None = None) -> f.Chart:
    """Draw the tail of TTFT for each route class, or for each value of `by`."""
    rows = _grouped(narrow(requests, where=where), by)
    points = rows[list(IDENTITY)].assign(time_s=rows["ttft_s"])
    data = f.draw_tails(ax, {str(name): group for name, group in points.groupby(rows["route_class"])})
    covered = rows[rows["offloaded"]] if rows["offloaded"].any() else rows  # as in the budget
    p50, p90 = map(seconds, covered["ttft_s"].quantile([0.5, 0.9]))
    whose = " for offloaded requests" if len(covered) < len(rows) else ""
    note = f"n = {len(rows):,}; {label(rows)}"
    return f.Chart(f"TTFT p50 is {p50} and p90 is {p90}{whose}", "TTFT (s)", "share at least this slow", note, data)


@f.figure("overview-timeline")
def plot_timeline(ax: Axes, requests: pd.DataFrame) -> f.Chart:
    """Draw a bar for each request. Of a long run, draw the slowest stretch of consecutive requests."""
    start = start_times(requests)
    origin = pd.Series(start).min()
    rows = used(identified(requests)).dropna(subset=STAMPS, thresh=2).sort_values("start_s", kind="stable")
    if rows.empty:
        raise f.NoFigure("it needs at least two timestamps for each request.")
    rows = rows.reset_index(drop=True)
    rows = (rows[list(STAMPS)] - origin).join(rows[list(IDENTITY)])
    answered = rows["t_first_token"].fillna(rows["t_done"])
    last = int((answered - rows["start_s"]).fillna(0).rolling(min(_MAX_BARS, len(rows))).sum().argmax())
    data = rows[: last + 1].tail(_MAX_BARS)
    for name, phase in _TIMELINE_BARS.items():
        bars = data[list(PHASES[phase])].dropna()
        if name in ("e2e", "unsplit"):
            bars = bars[data.loc[bars.index, "t_first_token" if name == "e2e" else "t_prefill_done"].isna()]
        if len(bars):
            width = min(220 / len(data), 12)
            ax.hlines(bars.index, *bars.to_numpy().T, color=f.PHASE_COLOURS[name], lw=width, label=heading(name))
    f.name_points(ax, data, answered[data.index], data.index)
    ax.invert_yaxis()
    ax.grid(False, axis="y")
    ax.locator_params(axis="y", integer=True)
    ax.ticklabel_format(axis="x", style="plain", useOffset=False)

    arrived = np.sort(start - origin).searchsorted(rows["start_s"], "right")
    ended = np.sort(end_times(requests) - origin).searchsorted(rows["start_s"])
    peak = (arrived - ended).max()
    others = ", counting unselected ones" if Source.of(requests).narrowed else ""
    title = f"Up to {peak:,} requests were in flight{others}" if peak > 1 else "Requests ran one at a time"
    stretch = f", of which the slowest {len(data)} in a row are drawn" if len(data) < len(rows) else ""
    note = f"n = {len(rows):,}{stretch}; {label(requests)}"
    return f.Chart(title, _RUN_TIME, "request, in order of arrival", note, data)


@f.figure("overview-servers")
def plot_servers(ax: Axes, requests: pd.DataFrame, servers: Servers) -> f.Chart:
    """Draw the servers' queue depth and batch size on the client's clock. `servers` comes from `load_logs`."""
    lines = servers.lines.assign(kind="engine") if servers.engine == "vllm" else servers.lines
    if lines.empty:
        raise f.NoFigure("it needs a server's log with batch lines from the time of this run.")
    stamps = requests[list(STAMPS)] - requests[list(STAMPS)].min().min()
    duration_s = stamps.max().max()
    moments = np.linspace(0, duration_s, 5 * _MAX_BARS)
    arrived, answered = np.sort(stamps[["t_proxy_recv", "t_first_token"]].dropna(), axis=0).T
    waiting = arrived.searchsorted(moments) - answered.searchsorted(moments)
    ax.fill_between(moments, waiting, color="#DDDDDD", lw=0, label="client: waiting for a first token")

    width_s = max(math.ceil(2 * duration_s / _MAX_BARS), 1)
    middles = (np.arange(duration_s // width_s + 1) + 0.5) * width_s
    lines = lines.assign(time_s=(lines["time_s"] // width_s + 0.5) * width_s)
    by_rank = lines.groupby(["kind", "time_s", "log", "rank"])[["queued", "batch"]].mean()
    data = by_rank.groupby(["kind", "time_s"]).sum(min_count=1).reset_index()
    for kind, rows in data.groupby("kind"):
        rows = rows.set_index("time_s").reindex(middles)
        queue_colour, batch_colour = (f.SKY, f.BLUE) if kind == "prefill" else (f.ORANGE, f.GREEN)
        ax.plot(rows["queued"], ".-", color=queue_colour, lw=1.6, label=f"{kind}: queue depth")
        ax.plot(rows["batch"], ".-", color=batch_colour, lw=1.6, label=f"{kind}: batch size")
    ax.set_ylim(bottom=0)
    title = "No server logged a queue during the run"
    if data["queued"].max() > 0:
        peak = data.iloc[int(data["queued"].argmax())]
        title = f"The {peak['kind']} queue peaks at {peak['queued']:.1f} requests, {peak['time_s']:,.0f} s in"
    note = f"Means over {width_s} s, summed over the ranks that logged. n = {len(lines):,} lines; {label(requests)}"
    return f.Chart(title, _RUN_TIME, "requests", note, data)
