"""What is in a dump, as its timestamps alone show it: tables, sentences and figures."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from .core.columns import Where, groups_of, narrow
from .core.findings import Findings
from .core.percentiles import estimates, latencies, metric_name, percentile_table, percentiles_of
from .core.pieces import end_times
from .core.source import Source, accounting
from .core.stats import share_interval
from .core.table import (
    IDENTITY,
    PHASES,
    STAMPS,
    UNLABELLED,
    failed_share,
    identified,
    in_time_order,
    is_outlier,
    queue_share,
    start_times,
    succeeded,
    ttft_parts,
    used,
)
from .core.words import number, percent, seconds, with_interval
from .present import figures as f
from .readers.server_logs import Servers

if TYPE_CHECKING:
    from matplotlib.axes import Axes


TTFT_PARTS = ["queue_s", "prefill_s", "kv_s"]
_NEEDS = {
    "ttft_s": "TTFT needs t_proxy_recv and t_first_token",
    "e2e_s": "end-to-end time needs t_proxy_recv and t_done",
    "prefill_s": "measuring the phases of TTFT needs t_prefill_sent and t_prefill_done",
    "kv_s": "the KV diagnosis needs t_prefill_done and t_first_token",
}
__all__ = ["classes", "findings", "phases", "plot_phases", "plot_servers", "plot_timeline", "plot_ttft"]

_MAX_BARS = 120


def class_names(route_class: pd.Series[str]) -> pd.Series[str]:
    """For a figure. A file with no classes has only the names that reading gave it."""
    alone = (route_class == UNLABELLED).all()
    return route_class.replace({UNLABELLED: "all requests" if alone else "no route class"})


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
    """A row for each route class and phase, of the successful requests. A p99 from under 300 is left out."""
    rows = []
    for name, group in used(requests[["route_class", "skip_reason", "outcome", *STAMPS, *PHASES]]).groupby(
        "route_class"
    ):
        for phase in (column.removesuffix("_s") for column in PHASES):
            if len(values := (sample := latencies(group, phase))[0]):
                table = percentile_table([(phase, sample)], (0.5, 0.9, 0.99))
                p50, p90, p99 = estimates(table, phase).values()
                tail = np.nan if table["too_few"].iloc[-1] else p99.value
                rows.append((name, phase, len(values), values.mean(), *p50, p90.value, tail))
    names = ["route_class", "phase", "n", "mean_s", "p50_s", "p50_low_s", "p50_high_s", "p90_s", "p99_s"]
    return pd.DataFrame(rows, columns=names)


def _totals(requests: pd.DataFrame) -> dict[str, Any]:
    rows, start = in_time_order(requests, "outcome", "offloaded", *PHASES), pd.Series(start_times(used(requests)))
    usual, failed = in_time_order(requests[~is_outlier(requests)], "outcome", *PHASES), rows["outcome"] != "ok"
    split = usual.loc[usual["outcome"] == "ok", [*TTFT_PARTS, "ttft_s"]].dropna()
    largest_first = list(split[TTFT_PARTS].sum().sort_values(ascending=False).index) if split["ttft_s"].any() else []
    return {
        "requests": len(rows),
        "span_s": start.max() - start.min(),
        "offloaded": int(rows["offloaded"].sum()),
        "failed": int(failed.sum()),
        "failed_share": failed_share(requests),
        "percentiles": percentiles_of(requests, ("ttft", "e2e"), (0.5, 0.9)),
        "phase_shares": {
            p[:-2]: share_interval(split[p].to_numpy(), split["ttft_s"].to_numpy()) for p in largest_first
        },
        "queue_share": queue_share(requests),
        "own_summary": Source.of(requests).summary,
        "absent_phases": [phase for phase in PHASES if requests[phase].isna().all()],
    }


def findings(requests: pd.DataFrame) -> Findings:
    """The accounting, then what the run looks like, then what its timestamps cannot support."""
    run = _totals(requests)
    own = ", ".join(f"{key} {number(value)}" for key, value in run["own_summary"].items() if "mean" not in key)
    shares = ", ".join(
        f"{metric_name(p)} is {with_interval(share, percent)}" for p, share in run["phase_shares"].items()
    )
    lacks = "; ".join(needs for phase, needs in _NEEDS.items() if phase in run["absent_phases"])
    return accounting(requests) | Findings.of(
        run,
        summary=f"The benchmark's own summary, with times in seconds and no intervals: {own}." if own else "",
        traffic=_traffic(run),
        queue=f"Queueing is {with_interval(run['queue_share'], percent)} of end-to-end time."
        if run["queue_share"].value > 0
        else "",
        ttft=_times(run, "ttft", "TTFT"),
        e2e=_times(run, "e2e", "end-to-end time"),
        phases=f"Of the offloaded requests' TTFT, {shares}." if shares else "",
        needs=f"Not available from this file: {lacks}." if lacks else "",
    )


def _traffic(run: dict[str, Any]) -> str:
    if not run["requests"]:
        return ""
    span = "" if math.isnan(run["span_s"]) else f" over {seconds(run['span_s'])}"
    offloaded = f", {run['offloaded']:,} of them offloaded" if run["offloaded"] else ""
    failed = f"; {run['failed']:,} ({percent(run['failed_share'])}) failed or never finished"
    return f"There are {run['requests']:,} requests{span}{offloaded}{failed * (run['failed_share'] >= 0)}."


def _times(run: dict[str, Any], metric: str, name: str) -> str:
    if not (found := estimates(run["percentiles"], metric)):
        return ""
    median, p90 = (with_interval(found[stat], seconds) for stat in ("p50", "p90"))
    routes = " on both routes" if 0 < run["offloaded"] < run["requests"] else ""
    count = run["percentiles"].loc[run["percentiles"]["metric"] == metric, "n"].iloc[0]
    return f"Median {name} is {median} and p90 is {p90}, over {count:,} successful requests{routes}."


def _by_class(requests: pd.DataFrame, by: str | None, *columns: str) -> pd.DataFrame:
    """Successes with a TTFT, with their group as `route_class`."""
    groups = (
        groups_of(requests, by) if by else groups_of(requests.assign(name=class_names(requests["route_class"])), "name")
    )
    named = requests[["skip_reason", "outcome", "offloaded", *columns]].assign(
        route_class=(f"{by}=" if by else "") + groups.astype(str)
    )
    return succeeded(named).dropna(subset="ttft_s")


@f.figure("overview-phases")
def plot_phases(ax: Axes, requests: pd.DataFrame, *, where: Where = None, by: str | None = None) -> f.Chart:
    """Mean TTFT of each route class, or each value of `by`, in phases. Means add up; medians would not."""
    rows = _by_class(requests := narrow(requests, where=where), by, "ttft_s", *TTFT_PARTS)
    if rows.empty:
        raise f.NoFigure("it needs t_proxy_recv and t_first_token.")
    means = ttft_parts(rows).groupby(rows["route_class"]).mean()
    if len(means) == 1 and not means[["prefill", "kv"]].any(axis=None):
        raise f.NoFigure("it needs t_prefill_sent and t_prefill_done, or several route classes.")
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
        whose = f"In the slowest {'group' if by else 'class'}" if len(means) > 1 else "By the timestamps"
        title = f"{whose}, {metric_name(name)} is {percent(slowest.max() / left[0])} of TTFT"
    note = f"n = {len(rows):,}; {Source.of(requests).label}"
    return f.Chart(title, x="mean time (s)", y="", note=note, data=means.add_suffix("_s").reset_index())


@f.figure("overview-ttft")
def plot_ttft(ax: Axes, requests: pd.DataFrame, *, where: Where = None, by: str | None = None) -> f.Chart:
    """The tail of TTFT in each route class, or for each value of `by`."""
    rows = _by_class(identified(requests := narrow(requests, where=where)), by, "ttft_s", *IDENTITY)
    if rows.empty:
        raise f.NoFigure("it needs t_proxy_recv and t_first_token.")
    data = f.draw_tails(
        ax,
        {
            str(name): group[list(IDENTITY)].assign(time_s=group["ttft_s"])
            for name, group in rows.groupby("route_class")
        },
    )
    some = 0 < rows["offloaded"].sum() < len(rows)  # the budget is of those alone, and so is every slide's median
    median, p90 = rows["ttft_s"][rows["offloaded"] | (not some)].quantile([0.5, 0.9])
    whose = " of offloaded requests" if some else ""
    title = f"Median TTFT{whose} is {seconds(median)}, and one in ten waits over {seconds(p90)}"
    note, y = (f"n = {len(rows):,}; {Source.of(requests).label}", "share of requests at least this slow")
    return f.Chart(title, x="TTFT (s)", y=y, note=note, data=data)


@f.figure("overview-timeline")
def plot_timeline(ax: Axes, requests: pd.DataFrame) -> f.Chart:
    """A bar a request. Of a long run, the consecutive requests around the slowest stretch."""
    rows = in_time_order(identified(requests), *STAMPS, *IDENTITY)
    rows = rows[rows[list(STAMPS)].count(axis="columns") >= 2].reset_index(drop=True)
    if rows.empty:
        raise f.NoFigure("it needs at least two timestamps a request.")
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
    f.name_points(ax, data, data["t_first_token"].fillna(data["t_done"]), data.index)
    ax.invert_yaxis()
    ax.grid(False, axis="y")
    ax.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    ax.ticklabel_format(axis="x", style="plain", useOffset=False)
    peak = _most_in_flight(requests)
    shown = f"The slowest {len(data)} consecutive requests of {total:,}" if len(data) < total else f"n = {total:,}"
    others = ", counting unselected ones" if Source.of(requests).narrowed else ""
    return f.Chart(
        f"Up to {peak:,} requests were in progress at once{others}" if peak > 1 else "Requests ran one at a time",
        x="time since the first request (s)",
        y="request, in order of arrival",
        note=f"{shown}; {Source.of(requests).label}",
        data=data,
    )


def _most_in_flight(requests: pd.DataFrame) -> int:
    """Return the most requests, selected or not, that were in progress when a selected one arrived."""
    start = start_times(requests)
    moments = start[requests["skip_reason"].isna().to_numpy() & ~np.isnan(start)]
    arrived = np.sort(start).searchsorted(moments, "right")
    ended = np.sort(end_times(requests)).searchsorted(moments)
    return int((arrived - ended).max())


@f.figure("overview-servers")
def plot_servers(ax: Axes, requests: pd.DataFrame, servers: Servers) -> f.Chart:
    """The servers' queue depth and batch size on the client's time axis. `servers` is from `load_logs`."""
    lines, label = servers.lines, Source.of(requests).label
    if lines.empty:
        raise f.NoFigure("it needs a server's log with batch lines from the time of this run.")
    stamps = requests[list(STAMPS)] - requests[list(STAMPS)].min().min()
    width = max(math.ceil(stamps.max().max() / _MAX_BARS * 2), 1)
    lines = lines.assign(kind="engine") if servers.engine == "vllm" else lines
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
    return f.Chart(title, x="time since the first request (s)", y="requests", note=note, data=data)
