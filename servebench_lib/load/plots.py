"""Figures of latency and throughput."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..core.percentiles import latency_rows
from ..core.source import Source
from ..core.stats import quantile_interval
from ..core.table import IDENTITY, identified, in_time_order
from ..core.words import number, seconds
from ..present import figures as f
from .analysis import METRICS, known_metric
from .sweeps import Slo, highest_rate
from .wording import slo_words

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
    """Latency against throughput, with the SLO."""
    about = Slo.of(table)
    rows = table[np.isfinite(table["p50_s"])]
    if rows.empty:
        reason = "most calls failed at every rate." if table["n"].sum() else "these runs hold no single calls."
        raise f.NoFigure(reason)
    ax.plot(rows["throughput"], rows["p50_s"], "o-", color=f.GREY, label="p50")
    rows = rows[np.isfinite(rows["tail_s"])]
    ax.plot(rows["throughput"], rows["tail_s"], color=f.INK, linewidth=1.2)
    for verdict, marker, colour in (("meets", "o", f.GREEN), ("unsure", "s", f.ORANGE), ("misses", "X", f.RED)):
        if len(part := rows[rows["verdict"] == verdict]):
            ax.vlines(
                part["throughput"],
                part["tail_low_s"],
                part["tail_high_s"].replace(np.inf, np.nan).fillna(part["tail_s"]),
                color=colour,
            )
            ax.plot(
                part["throughput"],
                part["tail_s"],
                marker,
                color=colour,
                markersize=10,
                label=f"p{about.quantile * 100:g}, {verdict}",
            )
    ax.axhline(about.slo_s, color=f.INK, linestyle=":", label="SLO")
    f.log_axis(ax, "y")
    best = highest_rate(table)
    title = f"No rate tried is shown to keep {slo_words(about)}"
    if not math.isnan(best):
        title = f"Offered up to {number(best)} calls a second, it keeps {slo_words(about)}"
    note = f"Bars are 95% intervals; failures count as infinitely slow. n = {table['n'].sum():,}; {about.label}"
    x, y = "throughput (successful calls a second)", f"{METRICS[about.metric]} (s, log scale)"
    return f.Chart(title, x=x, y=y, note=note, data=table)
