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
from .analysis import metric_name
from .slo import Slo, with_every_column
from .sweep_results import sweep_headline

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_VERDICT_STYLES = {"meets": ("o", f.GREEN), "unsure": ("s", f.ORANGE), "misses": ("X", f.RED), "": ("o", f.INK)}


@f.figure("load")
def plot_latency(ax: Axes, runs: Mapping[str, pd.DataFrame] | pd.DataFrame, *, metric: str = "e2e") -> f.Chart:
    """Draw the latency tails of named runs. A curve that stops short of the bottom has that share of failures."""
    name = metric_name(metric)
    if isinstance(runs, pd.DataFrame):
        runs = {"the run": runs}
    tails = {run: latency_rows(identified(calls), metric, *IDENTITY) for run, calls in runs.items()}
    tails = {run: rows for run, rows in tails.items() if rows["ok"].any()}
    if not tails:
        raise f.NoFigure(f"no call has its {name} on record.")
    p90s = {run: quantile_interval(rows["time_s"].to_numpy(), 0.9).value for run, rows in tails.items()}
    title = f"p90 {name}: " + ", ".join(f"{seconds(p90)} ({run})" for run, p90 in p90s.items())
    if not all(rows["ok"].all() for rows in tails.values()):
        title += ", counting failures"
    labels = dict.fromkeys(Source.of(runs[run]).label for run in tails)
    note = f"n = {', '.join(f'{len(rows):,}' for rows in tails.values())}; {', '.join(labels)}"
    data = f.draw_tails(ax, tails)
    return f.Chart(title, x=f"{name} (s)", y="share of calls at least this slow", note=note, data=data, name=metric)


@f.figure("load-calls")
def plot_calls(ax: Axes, calls: pd.DataFrame) -> f.Chart:
    """Draw each call's latency against when it was due, which shows stalls and growing backlogs."""
    rows = in_time_order(identified(calls), "t_proxy_recv", "e2e_s", "outcome", *IDENTITY)
    rows = rows.dropna(subset=["t_proxy_recv", "e2e_s"])
    if rows.empty:
        raise f.NoFigure("it needs each call's start and end.")
    due = rows.pop("t_proxy_recv")
    rows["due_s"] = due - due.min()
    ok = rows["outcome"] == "ok"
    successes, _ = f.thin(rows[ok])
    failures, _ = f.thin(rows[~ok])
    f.scatter(ax, successes, successes["due_s"], successes["e2e_s"], color=f.BLUE, s=18, alpha=0.7, clip_on=False)
    if len(failures):
        style = {"color": f.RED, "marker": "x", "label": "failed"}
        f.scatter(ax, failures, failures["due_s"], failures["e2e_s"], s=18, clip_on=False, **style)
    ax.set_ylim(bottom=0)
    data = pd.concat([successes, failures])
    slowest = rows.nlargest(1, "e2e_s").iloc[0]
    title = f"The slowest call took {seconds(slowest['e2e_s'])}, and was due {seconds(slowest['due_s'])} into the run"
    thinned = f", of which {len(data):,} are drawn" if len(data) < len(rows) else ""
    note = f"n = {len(rows):,}{thinned}; {Source.of(calls).label}"
    return f.Chart(title, x="time at which the call was due (s)", y="E2E latency (s)", note=note, data=data)


@f.figure("load-sweep")
def plot_sweep(ax: Axes, table: pd.DataFrame) -> f.Chart:
    """Draw latency against the rate or the number of clients, with the SLO. Below are throughput and failures."""
    slo = Slo.of(table)
    table = with_every_column(table)
    if not table["n"].sum():
        raise f.NoFigure("these runs hold no single calls.")
    if (table["failed_share"] == 1).all():
        raise f.NoFigure("every call failed at every load.")
    by_load = table.set_index(slo.load)
    _draw_latency(ax, by_load, slo)
    below = f.panel_below(ax, share=0.42)
    _draw_throughput(below, by_load)
    f.set_height(ax, 7)
    by_clients = slo.load == "clients"
    if by_clients:
        ax.set_xscale("log")
        below.set_xticks(by_load.index, by_load.index)
        below.set_xticks([], minor=True)
    return f.Chart(
        sweep_headline(table)[0],
        x="clients (log scale)" if by_clients else "offered load (req/s)",
        y=f"{metric_name(slo.metric)}\n(s, log scale)",
        note=f"Bars are 95% intervals; failures count as infinitely slow. n = {table['n'].sum():,}; {slo.label}",
        data=table,
        name="clients" if by_clients else "",
    )


def _draw_latency(ax: Axes, table: pd.DataFrame, slo: Slo) -> None:
    finite = table.replace(np.inf, np.nan)
    ax.plot(finite["p50_s"].dropna(), "o-", color=f.GREY, label="p50")
    tails = finite.dropna(subset="tail_s")
    ax.plot(tails["tail_s"], color=f.INK, linewidth=1.2)
    for verdict, rows in tails.groupby("verdict"):
        marker, colour = _VERDICT_STYLES[str(verdict)]
        ax.vlines(rows.index, rows["tail_low_s"], rows["tail_high_s"].fillna(rows["tail_s"]), color=colour)
        ax.plot(rows["tail_s"], marker, color=colour, markersize=10, label=f"{slo.stat} {verdict}")
    unbounded = table.index[table["tail_s"] == np.inf]
    if len(unbounded):
        top = np.full(len(unbounded), 0.95)
        label = f"{slo.stat} is a failure"
        ax.plot(unbounded, top, "^", color=f.RED, markersize=10, label=label, transform=ax.get_xaxis_transform())
    if slo.slo_s:
        ax.axhline(slo.slo_s, color=f.INK, linestyle=":", label="SLO")
    if slo.slo_s or finite["p50_s"].any():
        ax.margins(y=0.2)
        f.log_axis(ax, "y")


def _draw_throughput(ax: Axes, table: pd.DataFrame) -> None:
    ax.plot(table["throughput"], "o-", color=f.BLUE)
    collapsed = table.loc[table["collapsed"].eq(True), "whole_run_throughput"]
    if len(collapsed):
        ax.plot(collapsed, "D", color=f.ORANGE, label="whole run, if it never settled")
    highest = table[["throughput", "whole_run_throughput"]].max(axis="columns").fillna(0)
    ax.set(ylabel="throughput\n(req/s)", ylim=(0, 1.6 * highest.max() or 1))
    failing = table.assign(height=highest).query("failed_share > 0")
    for place, (load, row) in enumerate(failing.iterrows()):
        offset = (0, 10 + 14 * (place % 2))  # neighbours alternate, since bisected loads lie close together
        spot: Any = (load, row["height"])
        ax.annotate(percent(row["failed_share"]), spot, offset, textcoords="offset points", ha="center", color=f.RED)
    if len(failing):
        ax.plot([], [], linestyle="", label="%: failed calls")
