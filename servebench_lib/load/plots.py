"""Figures of latency and throughput."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..core.percentiles import latency_rows
from ..core.source import Source
from ..core.stats import quantile_interval
from ..core.table import IDENTITY, identified, in_time_order
from ..core.words import percent, seconds
from ..present import figures as f
from .analysis import METRICS, known_metric
from .sweeps import Slo
from .wording import sweep_headline

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_VERDICTS = {"meets": ("o", f.GREEN), "unsure": ("s", f.ORANGE), "misses": ("X", f.RED), "": ("o", f.INK)}


@f.figure("load")
def plot_latency(ax: Axes, runs: Mapping[str, pd.DataFrame] | pd.DataFrame, *, metric: str = "e2e") -> f.Chart:
    """The tails of named runs. A curve that stops short of the bottom has that share of failures."""
    metric, runs = known_metric(metric), {"the run": runs} if isinstance(runs, pd.DataFrame) else runs
    tables = {name: latency_rows(identified(calls), metric, *IDENTITY) for name, calls in runs.items()}
    samples = {name: rows["time_s"].to_numpy() for name, rows in tables.items() if rows["ok"].any()}
    if not samples:
        raise f.NoFigure(f"no call has a {METRICS[metric]} on record.")
    data = f.draw_tails(ax, {name: tables[name] for name in samples})
    title = f"p90 {METRICS[metric]}: " + ", ".join(
        f"{seconds(quantile_interval(v, 0.9).value)} ({k})" for k, v in samples.items()
    )
    title += ", counting failures" if any(np.isinf(values).any() for values in samples.values()) else ""
    labels = ", ".join(dict.fromkeys(Source.of(runs[name]).label for name in samples))
    note = f"n = {', '.join(f'{len(v):,}' for v in samples.values())}; {labels}"
    return f.Chart(
        title, x=f"{METRICS[metric]} (s)", y="share of calls at least this slow", note=note, data=data, name=metric
    )


@f.figure("load-calls")
def plot_calls(ax: Axes, calls: pd.DataFrame) -> f.Chart:
    """Each call's latency against when it was due, which shows stalls and growing backlogs."""
    rows = in_time_order(identified(calls), "t_proxy_recv", "e2e_s", "outcome", *IDENTITY)
    rows = rows.dropna(subset=["t_proxy_recv", "e2e_s"])
    if rows.empty:
        raise f.NoFigure("it needs each call's start and end.")
    rows = rows.assign(due_s=rows["t_proxy_recv"] - rows["t_proxy_recv"].min()).drop(columns="t_proxy_recv")
    ok = rows["outcome"] == "ok"
    drawn = [f.thin(rows[ok])[0], f.thin(rows[~ok])[0]]
    for part, marker, colour, label in zip(drawn, "ox", (f.BLUE, f.RED), ("succeeded", "failed"), strict=True):
        if len(part):
            style: dict[str, Any] = {"marker": marker, "color": colour, "label": "" if ok.all() else label}
            f.scatter(ax, part, part["due_s"], part["e2e_s"], s=18, alpha=0.7, clip_on=False, **style)
    ax.set_ylim(bottom=0)
    worst, data = rows.iloc[int(rows["e2e_s"].argmax())], pd.concat(drawn)
    title = f"The slowest call took {seconds(worst['e2e_s'])}, and was due {seconds(worst['due_s'])} into the run"
    count = f"n = {len(rows):,}" + (f", of which {len(data):,} are drawn" if len(data) < len(rows) else "")
    note = f"{count}; {Source.of(calls).label}"
    return f.Chart(title, x="time at which the call was due (s)", y="latency (s)", note=note, data=data)


@f.figure("load-sweep")
def plot_sweep(ax: Axes, table: pd.DataFrame) -> f.Chart:
    """Latency against the rate or the number of clients, with the SLO. Below are throughput and failures."""
    slo = Slo.of(table)
    if not table["n"].sum():
        raise f.NoFigure("these runs hold no single calls.")
    if (table["failed_share"] == 1).all():
        raise f.NoFigure("every call failed at every load.")
    _draw_sweep_latency(ax, table, slo)
    below = f.panel_below(ax, share=0.42)
    f.set_height(ax, 7)
    _draw_sweep_throughput(below, table, slo)
    if slo.load == "clients":
        ax.set_xscale("log")
        below.set_xticks(table["clients"], table["clients"].astype(str))
        below.set_xticks([], minor=True)
    note = f"Bars are 95% intervals; failures count as infinitely slow. n = {table['n'].sum():,}; {slo.label}"
    return f.Chart(
        sweep_headline(table),
        x="clients (log scale)" if slo.load == "clients" else "offered load (req/s)",
        y=f"{METRICS[slo.metric]}\n(s, log scale)",
        note=note,
        data=table,
        name="clients" if slo.load == "clients" else "",
    )


def _draw_sweep_latency(ax: Axes, table: pd.DataFrame, slo: Slo) -> None:
    stat = f"p{slo.quantile * 100:g}"
    medians = table[np.isfinite(table["p50_s"])]
    ax.plot(medians[slo.load], medians["p50_s"], "o-", color=f.GREY, label="p50")
    tails = table[np.isfinite(table["tail_s"])]
    ax.plot(tails[slo.load], tails["tail_s"], color=f.INK, linewidth=1.2)
    for verdict, rows in tails.groupby("verdict"):
        marker, colour = _VERDICTS[str(verdict)]
        high = rows["tail_high_s"].where(np.isfinite(rows["tail_high_s"]), rows["tail_s"])
        ax.vlines(rows[slo.load], rows["tail_low_s"], high, color=colour)
        label = f"{stat}, {verdict}" if verdict else stat
        ax.plot(rows[slo.load], rows["tail_s"], marker, color=colour, markersize=10, label=label)
    if len(unbounded := table.loc[np.isinf(table["tail_s"]), slo.load]):
        style: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "color": f.RED, "markersize": 10}
        ax.plot(unbounded, np.full(len(unbounded), 0.95), "^", label=f"{stat} is a failure", **style)
    if slo.slo_s:
        ax.axhline(slo.slo_s, color=f.INK, linestyle=":", label="SLO")
    if len(medians) or slo.slo_s:
        ax.margins(y=0.2)
        f.log_axis(ax, "y")


def _draw_sweep_throughput(ax: Axes, table: pd.DataFrame, slo: Slo) -> None:
    ax.plot(table[slo.load], table["throughput"], "o-", color=f.BLUE)
    ax.set(ylabel="throughput\n(req/s)", ylim=(0, 1.5 * table["throughput"].fillna(0).max() or 1))
    for row in table[table["failed"] > 0].to_dict("records"):
        ax.annotate(
            f"{percent(row['failed_share'])}\nfailed",
            (row[slo.load], row["throughput"]),
            xytext=(0, 12),
            textcoords="offset points",
            ha="center",
            color=f.RED,
            size="small",
        )
