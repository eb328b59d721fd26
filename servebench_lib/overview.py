"""What is in a dump, and where its time goes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from . import figures as f
from .findings import Findings, number, percent, seconds, with_interval
from .source import accounting, source_of
from .stats import quantile_interval, share_interval
from .table import PHASES, STAMPS, in_time_order, start_times, ttft_parts, used

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["classes", "findings", "phases", "plot_phases", "plot_timeline", "plot_ttft"]

_TTFT_PARTS = ["queue_s", "prefill_s", "kv_s"]
_MAX_CLASSES, _MAX_BARS = 8, 120
_NEEDS = {
    "TTFT": ("ttft_s", "t_proxy_recv and t_first_token"),
    "end-to-end time": ("e2e_s", "t_proxy_recv and t_done"),
    "the split of TTFT into phases": ("prefill_s", "t_prefill_sent and t_prefill_done"),
    "the KV diagnosis": ("kv_s", "t_prefill_done and t_first_token"),
}


def classes(requests: pd.DataFrame) -> pd.DataFrame:
    """A row a route class: how many requests, how many failed, and their median lengths."""
    rows = used(requests)
    table = (
        rows.assign(failed=rows["outcome"] != "ok")
        .groupby("route_class")
        .agg(
            requests=("failed", "size"),
            failed_or_unfinished=("failed", "sum"),
            median_input=("input_length", "median"),
            median_cached=("cache_hit", "median"),
            median_output=("output_length", "median"),
        )
    )
    return table.sort_values("requests", ascending=False).reset_index()


def phases(requests: pd.DataFrame) -> pd.DataFrame:
    """A row for each route class and phase. A p99 from under 300 requests is left out."""
    rows = []
    for name, group in in_time_order(requests, "route_class", *PHASES).groupby("route_class"):
        for phase in PHASES:
            if len(values := group[phase].dropna().to_numpy()):
                p90, p99 = np.quantile(values, [0.9, 0.99])
                median = quantile_interval(values, 0.5)
                rows.append(
                    (name, phase[:-2], len(values), values.mean(), *median, p90, p99 if len(values) >= 300 else np.nan)
                )
    names = ["route_class", "phase", "n", "mean_s", "p50_s", "p50_low_s", "p50_high_s", "p90_s", "p99_s"]
    return pd.DataFrame(rows, columns=names)


def findings(requests: pd.DataFrame) -> Findings:
    """The accounting, then what the run looks like, then what its stamps cannot support."""
    found, rows = accounting(requests), in_time_order(requests, "outcome", "offloaded", *PHASES)
    if summary := source_of(requests).summary:
        totals = ", ".join(f"{key} {number(value)}" for key, value in summary.items() if "mean" not in key)
        found["summary"] = f"The benchmark's own summary, with times in seconds and no intervals: {totals}."
    if len(rows):
        start = pd.Series(start_times(used(requests)))
        span = f" over {seconds(start.max() - start.min())}" if start.notna().any() else ""
        failed = int((rows["outcome"] != "ok").sum())
        offloaded = f", {rows['offloaded'].sum():,} of them offloaded" if rows["offloaded"].any() else ""
        found["traffic"] = (
            f"There are {len(rows):,} requests{span}{offloaded}; {failed:,} "
            f"({percent(failed / len(rows))}) failed or never finished."
        )
    for column, name in (("ttft_s", "TTFT"), ("e2e_s", "end-to-end time")):
        values = rows.loc[(rows["outcome"] == "ok") | (column == "ttft_s"), column].dropna().to_numpy()
        if len(values):
            median, p90 = (with_interval(quantile_interval(values, q), seconds) for q in (0.5, 0.9))
            found[column[:-2]] = f"Median {name} is {median} and p90 is {p90}, over {len(values):,} requests."
    split = rows[[*_TTFT_PARTS, "ttft_s"]].dropna()
    if split["ttft_s"].sum() > 0:
        shares = ", ".join(
            f"{f.metric_name(p[:-2])} is "
            + with_interval(share_interval(split[p].to_numpy(), split["ttft_s"].to_numpy()), percent)
            for p in split[_TTFT_PARTS].sum().sort_values(ascending=False).index
        )
        found["phases"] = f"Of the offloaded requests' TTFT, {shares}."
    if lacks := [f"{what} needs {stamps}" for what, (c, stamps) in _NEEDS.items() if requests[c].isna().all()]:
        found["needs"] = f"Not available from this file: {'; '.join(lacks)}."
    return found


def _by_class(requests: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """Used rows with a TTFT. Rare classes are pooled, so that figures stay readable."""
    rows = used(requests[["skip_reason", "route_class", *columns]]).dropna(subset="ttft_s")
    common = rows["route_class"].value_counts().index[:_MAX_CLASSES]
    return rows.assign(route_class=rows["route_class"].where(rows["route_class"].isin(common), "others"))


@f.styled
def plot_phases(requests: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Mean TTFT of each route class, split into phases. Means add up; medians would not."""
    ax, rows = f.axes(ax), _by_class(requests, "ttft_s", *_TTFT_PARTS)
    if rows.empty:
        return f.blank(ax, "overview-phases", "it needs t_proxy_recv and t_first_token.")
    means = ttft_parts(rows).groupby(rows["route_class"]).mean()
    means = means.loc[means.sum(axis="columns").sort_values(ascending=False).index, means.any()]
    left = np.zeros(len(means))
    for name in means.columns:
        label = f.metric_name(name)
        ax.barh(range(len(means)), means[name], 0.6, left, color=f.PHASE_COLOURS[name], label=label)
        left += means[name].to_numpy()
    counts = rows["route_class"].value_counts()
    f.label_rows(ax, [f"{name[:24]} (n = {counts[name]:,})" for name in means.index])
    title, slowest = (f"Mean TTFT is {seconds(rows['ttft_s'].mean())}", means.iloc[0].drop("unsplit", errors="ignore"))
    if slowest.sum() > 0:
        name = str(slowest.idxmax())
        title = f"In the slowest class, {f.metric_name(name)} is {percent(slowest.max() / left[0])} of TTFT"
    note = f"n = {len(rows):,}; {source_of(requests).label}"
    return f.finish(
        ax, "overview-phases", title, x="mean time (s)", y="", note=note, data=means.add_suffix("_s").reset_index()
    )


@f.styled
def plot_ttft(requests: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """The tail of TTFT in each route class."""
    ax, rows = f.axes(ax), _by_class(requests, "ttft_s")
    if rows.empty:
        return f.blank(ax, "overview-ttft", "it needs t_proxy_recv and t_first_token.")
    data = f.draw_tails(ax, {str(k): v.to_numpy() for k, v in rows.groupby("route_class")["ttft_s"]})
    median, p90 = rows["ttft_s"].quantile([0.5, 0.9])
    title = f"Median TTFT is {seconds(median)}, and one request in ten waits {seconds(p90)} or more"
    note, y = (f"n = {len(rows):,}; {source_of(requests).label}", "share of requests at least this slow")
    return f.finish(ax, "overview-ttft", title, x="TTFT (s)", y=y, note=note, data=data)


@f.styled
def plot_timeline(requests: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """A bar a request. Of a long run, the consecutive requests around the slowest stretch."""
    ax, rows = f.axes(ax), in_time_order(requests, *STAMPS)
    rows = rows[rows.count(axis="columns") >= 2]
    if rows.empty:
        return f.blank(ax, "overview-timeline", "it needs at least two stamps a request.")
    rows, total = rows - rows.min().min(), len(rows)
    start = pd.Series(start_times(rows))
    waits = (rows["t_first_token"].fillna(rows["t_done"]).to_numpy() - start).fillna(0)
    last = int(waits.rolling(min(_MAX_BARS, total)).sum().argmax())
    data = rows.iloc[max(0, last + 1 - _MAX_BARS) : last + 1].reset_index(drop=True)
    spans = {name[:-2]: PHASES[name] for name in ("e2e_s", "ttft_s", *_TTFT_PARTS, "decode_s")}
    for name, (begin, end) in spans.items():
        bars = data[[begin, end]].dropna()
        if name in ("e2e", "ttft"):  # only where no finer phase covers it
            bars = bars[data.loc[bars.index, "t_first_token" if name == "e2e" else "t_prefill_done"].isna()]
        if len(bars):
            kind = "unsplit" if name == "ttft" else name
            colour, label = f.PHASE_COLOURS[kind], f.metric_name(kind)
            ax.barh(bars.index, bars[end] - bars[begin], 0.85, bars[begin], color=colour, linewidth=0, label=label)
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
        f"Up to {peak:,} requests were in progress at once in this run",
        x="time since the first request (s)",
        y="request, in order of arrival",
        note=f"{shown}; {source_of(requests).label}",
        data=data,
    )
