"""Figures of the measured KV time, and of the what-if."""

from __future__ import annotations

from collections.abc import Callable
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..capacity.predictions import WhatIf
from ..capacity.questions import sweep_offload
from ..capacity.sweep_plots import draw_sweep
from ..core.stats import alike
from ..core.table import BYTES, IDENTITY, TOKENS, Unit
from ..core.words import capitalised, percent, seconds
from ..pipeline.budget import Budget, budget_from
from ..present import figures as f
from .regression import BinCounts, Points, cv_bins, regress, ungrouped
from .result import NO_TRANSFERS, PART_NAMES, Analysis
from .whatif import KvWhatIf

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SIZE_LABELS = {TOKENS: "input length (thousands of tokens)", BYTES: "KV size (GB)"}
_BIN_WIDTH = 0.7
_LOG_SCALE_FROM = 20  # times the median


def draw_points(ax: Axes, data: pd.DataFrame, x: pd.Series[float], y: pd.Series[float], *colours: str) -> None:
    """Draw the requests of each `group` as a labelled series, in these colours or else in the palette's."""
    for (name, rows), colour in zip(data.groupby("group"), cycle(colours or f.PALETTE)):
        f.scatter(ax, rows, x[rows.index], y[rows.index], s=16, color=colour, alpha=0.6, label=f" {name}")


@f.figure("kv-fit")
def plot_fit(ax: Axes, result: Analysis | pd.DataFrame) -> f.Chart:
    """Plot KV time against size, with the line that `regress` returned. An analysis adds the uncontended cost."""
    table = result.line if isinstance(result, Analysis) else _summarised(result, regress)
    data, unit, note = _points_of(table)
    size = data[unit.column] / unit.per
    ends = np.array([size.min(), size.max()])
    if isinstance(result, Analysis):
        diagnosis = result.diagnosis
        if diagnosis.worker and not Points.of(table).by:
            slow = (data[["prefill_worker", "decode_worker"]] == diagnosis.worker).any(axis="columns")
            data["group"] = np.where(slow, diagnosis.worker, "other workers")
        if diagnosis.setup_s.value >= 0 and diagnosis.travels is not False:
            cost_s = diagnosis.setup_s.value + diagnosis.slope.value * ends
            ax.plot(ends, cost_s, "--", color=f.PART_COLOURS["copy"], label="uncontended cost")
    draw_points(ax, data, size, data["kv_s"])
    intercept, slope, r2 = table["value"][:3]
    title = "Too few different transfers to fit a line"
    if r2 >= 0 and not alike(size.to_numpy()):
        ax.plot(ends, intercept + slope * ends, color=f.INK, label="least squares")
        title = f"{capitalised(unit.noun)} explains {percent(r2)} of the variance in KV time"
    ax.set_ylim(bottom=0)
    return f.Chart(title, SIZE_LABELS[unit], "KV time (s)", note, data)


@f.figure("kv-bins")
def plot_bins(ax: Axes, result: Analysis | pd.DataFrame) -> f.Chart:
    """Plot each transfer's cost per unit of size with its bin's mean, from an analysis or from `cv_bins`."""
    bins = ungrouped(result.bins if isinstance(result, Analysis) else _summarised(result, cv_bins))
    if bins["cv"].isna().all():
        raise f.NoFigure("no bin holds three transfers with a KV time above zero.")
    points, unit, note = _points_of(bins)
    placed = []
    for place, row in enumerate(bins.to_dict("records")):
        low, high = BinCounts.of(bins).edges[row["label"]]
        offset = (points[unit.column] - low) / (high - low)
        inside = offset.between(0, 1, inclusive="left")
        placed.append(points.assign(x=place + _BIN_WIDTH * (offset - 0.5), label=row["label"])[inside])
    data = pd.concat(placed).merge(bins, on="label")
    cost_ms = data[unit.per_key] * 1e3
    draw_points(ax, data, data.pop("x"), cost_ms)
    places = np.arange(len(bins))
    ax.hlines(bins[f"mean_{unit.per_key}"] * 1e3, places - 0.4, places + 0.4, color=f.INK, label="mean")
    ax.set_xticks(places, [f"{row.label}\nn = {row.n:,}\nCV {row.cv:.2f}" for row in bins.itertuples()])
    ax.grid(False, axis="x")
    scale = "ms"
    if cost_ms.max() > _LOG_SCALE_FROM * cost_ms.median() > 0:
        f.log_axis(ax, "y")
        scale = "ms, log scale"
    else:
        ax.set_ylim(bottom=0)
    title = f"At a similar size, cost varies by {percent(bins['cv'].min())} to {percent(bins['cv'].max())} of its mean"
    return f.Chart(title, f"{unit.noun} ({unit.name})", f"KV time per {unit.per_words} ({scale})", note, data)


def _summarised(table: pd.DataFrame, summarise: Callable[[pd.DataFrame], pd.DataFrame]) -> pd.DataFrame:
    """Return the table if it is a summary already, or else the summary of its requests."""
    return table if Points.of(table).columns else summarise(table)


def _points_of(table: pd.DataFrame) -> tuple[pd.DataFrame, Unit, str]:
    """Return the transfers that a summary stores, the unit of their size, and the footnote."""
    points = Points.of(table)
    data = pd.DataFrame(points.columns)
    if data.empty:
        raise f.NoFigure(NO_TRANSFERS)
    unit = BYTES if BYTES.column in data else TOKENS
    data[unit.per_key] = data["kv_s"] / data[unit.column] * unit.per
    return data, unit, footnote(points.label, points.count, len(data))


def footnote(label: str, count: int, drawn: int) -> str:
    """Return the number of transfers and their source."""
    sampled = f", of which {drawn:,} are drawn" if drawn < count else ""
    return f"n = {count:,} transfers{sampled}; {label}"


@f.figure("kv-tail")
def plot_tail(ax: Axes, analysis: Analysis) -> f.Chart:
    """Plot the tail of KV time, and of its parts where the source times them."""
    transfers = analysis.transfers
    if transfers.empty:
        raise f.NoFigure(NO_TRANSFERS)
    samples = {
        name: transfers[list(IDENTITY)].assign(time_s=transfers[column])
        for column, name in ({"kv_s": "KV time"} | PART_NAMES).items()
        if column in transfers
    }
    data = f.draw_tails(ax, samples, {"KV time": f.WINE})
    kv_s = transfers["kv_s"]
    split_s = analysis.facts["split_s"]
    if kv_s.min() < split_s < kv_s.max():
        ax.axvline(split_s, color=f.GREY, linestyle=":", label=f"split at {split_s:g} s")
    title = f"KV time p50 is {seconds(kv_s.median())}, and the slowest transfer took {seconds(kv_s.max())}"
    return f.Chart(
        title, "time (s)", "share of transfers at least this slow", analysis.diagnosis.findings.context, data
    )


@f.figure("kv-payoff")
def plot_payoff(ax: Axes, result: WhatIf | Analysis | Budget) -> f.Chart:
    """Plot p90 TTFT and p90 TPOT against the offload threshold, from `sweep_offload` or from a run to sweep."""
    if isinstance(result, Analysis):
        result = budget_from(result.diagnosis.pipeline)
    return draw_sweep(ax, sweep_offload(result) if isinstance(result, Budget) else result)


@f.figure("kv-what-if")
def plot_what_if(ax: Axes, result: KvWhatIf) -> f.Chart:
    """Plot KV time as measured, simulated with no change, and simulated in each scenario."""
    data = result.table[result.table["declined"] == ""]
    if data.empty:
        raise f.NoFigure("there is no prediction to draw.")
    for shift, stat, colour in ((-0.2, "p50", f.WINE), (0.2, "p99", f.GREY)):
        bars = ax.barh(np.arange(len(data)) + shift, data[f"kv_{stat}_s"], height=0.4, color=colour, label=stat)
        ax.bar_label(bars, fmt=seconds, padding=4, fontsize="small")
    ax.margins(x=0.12)
    f.label_rows(ax, data["scenario"].tolist())
    note = f"Only the first row is measured. {result.diagnosis.findings.context}"
    return f.Chart(result.headline.removesuffix("."), "KV time (s)", "", note, data)
