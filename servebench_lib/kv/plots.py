"""Figures of KV time: its tables and the what-if."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..core.stats import alike
from ..core.table import IDENTITY, TOKENS, Unit
from ..core.words import capitalised, number, percent, seconds
from ..pipeline.diagnosis import Diagnosis
from ..present import figures as f
from .regression import BinCounts, Points, cv_bins, of_all, regress
from .wording import PART_NAMES

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from .analysis import Analysis
    from .whatif import KvWhatIf


_NO_TRANSFERS = "it needs finished, offloaded requests with t_prefill_done and t_first_token."


@f.figure("kv-fit")
def plot_fit(ax: Axes, result: Analysis | pd.DataFrame) -> f.Chart:
    """KV time against size with the line that `regress` gave. An analysis adds the uncontended cost."""
    diagnosis, table = (None, result) if isinstance(result, pd.DataFrame) else (result.diagnosis, result.line)
    data, count, about = _points_of(table if Points.of(table).columns else (table := regress(table)))
    unit, size = about.unit, data[about.unit.column] / about.unit.per
    if diagnosis and diagnosis.worker and not about.by:
        slow = (data[["prefill_worker", "decode_worker"]] == diagnosis.worker).any(axis="columns")
        data["group"] = np.where(slow, diagnosis.worker, "the other workers")
    for index, (name, rows) in enumerate(data.groupby("group", sort=bool(about.by))):
        colour = f.colour(index) if about.by else f.GREY if name == "the other workers" else f.WINE
        f.scatter(
            ax, rows, size[rows.index], rows["kv_s"], s=18, color=colour, alpha=0.6, label=f" {str(name) or 'transfer'}"
        )
    ends, (setup_s, slope, r2) = np.array([size.min(), size.max()]), table["value"][:3]
    title = "Too few different transfers to fit a line"
    if not math.isnan(r2) and not alike(size.to_numpy()):
        ax.plot(ends, setup_s + slope * ends, color=f.INK, label="least squares")
        title = f"{capitalised(unit.noun)} explains {percent(r2)} of the variance in KV time"
    if diagnosis and not math.isnan(diagnosis.setup_s.value) and diagnosis.travels is not False:
        alone = diagnosis.setup_s.value + diagnosis.slope.value * ends
        ax.plot(ends, alone, color=f.PART_COLOURS["copy"], linestyle="--", label="uncontended cost")
    ax.set_ylim(bottom=0)
    data = data if about.by else data.drop(columns="group")
    return f.Chart(title, x=size_label(unit), y="KV time (s)", note=f"{count}; {about.label}", data=data)


def _points_of(table: pd.DataFrame) -> tuple[pd.DataFrame, str, Points]:
    about = Points.of(table)
    if (data := pd.DataFrame(about.columns)).empty:
        raise f.NoFigure(_NO_TRANSFERS)
    data[about.unit.per_key] = data["kv_s"] / data[about.unit.column] * about.unit.per
    drawn = f", of which {len(data):,} are drawn" if len(data) < about.count else ""
    return data, f"n = {about.count:,} transfers{drawn}", about


@f.figure("kv-tail")
def plot_tail(ax: Axes, analysis: Analysis) -> f.Chart:
    """The tail of KV time, and of its parts where the source times them."""
    transfers = analysis.transfers
    if transfers.empty:
        raise f.NoFigure(_NO_TRANSFERS)
    names = {"kv_s": "KV time"} | {k: v for k, v in PART_NAMES.items() if k in transfers}
    colours = dict(zip(names.values(), (f.WINE, f.GREY, f.ORANGE, f.RED, f.GREEN), strict=False))
    data = f.draw_tails(
        ax, {v: transfers[list(IDENTITY)].assign(time_s=transfers[k]) for k, v in names.items()}, colours
    )
    kv_s = transfers["kv_s"]
    if kv_s.min() < analysis.facts["split_s"] < kv_s.max():
        ax.axvline(
            analysis.facts["split_s"], color=f.GREY, linestyle=":", label=f"split at {analysis.facts['split_s']:g} s"
        )
    title = f"Median KV time is {seconds(kv_s.median())}, and the slowest took {seconds(kv_s.max())}"
    y = "share of transfers at least this slow"
    return f.Chart(title, x="time (s)", y=y, note=note_of(analysis.diagnosis), data=data)


@f.figure("kv-bins")
def plot_bins(ax: Axes, result: Analysis | pd.DataFrame) -> f.Chart:
    """Each transfer's cost per unit of size with its bin's mean, of an analysis or of what `cv_bins` gave."""
    bins = result if isinstance(result, pd.DataFrame) else result.bins
    bins = of_all(bins if Points.of(bins).columns else cv_bins(bins))
    if bins["cv"].isna().all():
        raise f.NoFigure("no bin holds three transfers that take some time.")
    (drawn, count, about), edges = _points_of(bins), BinCounts.of(bins).edges
    unit, points = about.unit, []
    for place, row in enumerate(bins.to_dict("records")):
        low, high = edges[row["label"]]
        inside = drawn[drawn[unit.column].between(low, high, inclusive="left")]
        across = place + 0.7 * ((inside[unit.column] - low) / (high - low) - 0.5)
        for index, name in enumerate(sorted(drawn["group"].unique())):
            own, label = inside["group"] == name, None if place else f" {name or 'transfer'}"
            colour = f.colour(index) if about.by else f.WINE
            f.scatter(
                ax, inside, across[own], inside[unit.per_key][own] * 1e3, s=14, color=colour, alpha=0.5, label=label
            )
        ax.hlines(
            row[f"mean_{unit.per_key}"] * 1e3, place - 0.4, place + 0.4, color=f.INK, label="" if place else "mean"
        )
        points.append(inside.assign(**{str(name): value for name, value in row.items()}))
    data = pd.concat(points)
    ax.set_xticks(
        range(len(bins)), [f"{b['label']}\nn = {b['n']:,}\nCV {b['cv']:.2f}" for b in bins.to_dict("records")]
    )
    if wide := data[unit.per_key].max() > 20 * data[unit.per_key].median() > 0:
        f.log_axis(ax, "y")
    else:
        ax.set_ylim(bottom=0)
    ax.grid(False, axis="x")
    title = f"At a like size, cost varies by {percent(bins['cv'].min())} to {percent(bins['cv'].max())} of its mean"
    note = f"{count}; {about.label}"
    x, y = f"{unit.noun} ({unit.name})", f"KV time per {unit.per_words} ({'ms, log scale' if wide else 'ms'})"
    return f.Chart(title, x=x, y=y, note=note, data=data)


@f.figure("kv-payoff")
def plot_payoff(ax: Axes, analysis: Analysis) -> f.Chart:
    """TTFT against uncached tokens, offloaded beside served in place."""
    payoff = analysis.payoff
    if payoff is None:
        raise f.NoFigure("it needs requests both offloaded and served in place.")
    data, count = f.thin(analysis.ttft_points)
    everywhere = np.array([0, data["uncached_tokens"].max()])
    for offloaded, label, colour in ((True, "offloaded", f.RED), (False, "in place", f.BLUE)):
        rows = data[data["offloaded"] == offloaded]
        size = rows["uncached_tokens"]
        intercept, slope = payoff["offloaded_line" if offloaded else "in_place_line"]
        f.scatter(ax, rows, size / 1e3, rows["ttft_s"], s=16, color=colour, alpha=0.45, label=label)
        for span, style in ((everywhere, ":"), (np.array([size.min(), size.max()]), "-")):
            ax.plot(span / 1e3, intercept + slope * span, color=colour, linestyle=style)
    gap, at = payoff["gap_s"], f"At {number(payoff['typical_tokens'])} tokens, offload"
    title = f"{at} makes no clear difference to TTFT"
    if gap.low > 0 or gap.high < 0:
        title = f"{at} {'adds' if gap.value > 0 else 'saves'} about {seconds(abs(gap.value))} of TTFT"
    if payoff["gap_is_extrapolated"]:
        title += ", by extrapolation"
    ax.set_ylim(bottom=0)
    note = f"Dotted lines are extrapolations. {note_of(analysis.diagnosis, count)}"
    return f.Chart(title, x="uncached tokens (thousands)", y="TTFT (s)", note=note, data=data)


@f.figure("kv-what-if")
def plot_what_if(ax: Axes, result: KvWhatIf) -> f.Chart:
    """KV time in the dump, simulated with no change, and in each scenario."""
    table = result.table[result.table["declined"] == ""]
    if table.empty:
        raise f.NoFigure("there is no prediction to draw.")
    rows = np.arange(len(table))
    ax.hlines(rows, table["kv_p50_s"], table["kv_p99_s"], color=f.GREY, linewidth=1.5)
    for key, marker, colour in (("p50", "o", f.RED), ("p99", "D", f.INK)):
        ax.plot(table[f"kv_{key}_s"], rows, marker, color=colour, markersize=10, label=key)
        for row, value in enumerate(table[f"kv_{key}_s"]):
            ax.annotate(
                seconds(value),
                (value, row),
                xytext=(0, 9 if key == "p50" else -20),
                textcoords="offset points",
                ha="center",
                fontsize="small",
            )
    ax.set_xscale("log")
    ax.margins(x=0.12)
    f.log_axis(ax, "x")
    f.label_rows(ax, table["scenario"].tolist())
    title = "The simulation of no change beside the dump"
    if len(table) > 2:
        best = table.iloc[2:].sort_values("kv_p99_s").iloc[0]
        before, after = (seconds(row["kv_p99_s"]) for row in (table.iloc[1], best))
        title = f"Simulated: with {best['scenario']}, p99 KV time goes from {before} to {after}"
        if best["kv_p99_s"] > 0.98 * table["kv_p99_s"].iloc[1]:
            title = "Simulated: none of these changes shortens p99 KV time"
    note = f"Only the first row is measured. n = {result.n:,}; {result.label}"
    return f.Chart(title, x="KV time (s, log scale)", y="", note=note, data=table)


def size_label(unit: Unit, *, uncached: bool = False) -> str:
    return f"{'uncached ' if uncached else ''}input length (thousands of tokens)" if unit is TOKENS else "KV size (GB)"


def note_of(diagnosis: Diagnosis, count: str = "") -> str:
    return f"{count or f'n = {diagnosis.n:,}'}; {diagnosis.label}"
