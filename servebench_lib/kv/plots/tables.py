"""Figures of a KV analysis's tables and of its what-if. Each takes `ax` and returns it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ...core.table import IDENTITY
from ...core.words import capitalised, number, percent, seconds
from ...present import figures as f
from ..tables import BinCounts
from ..wording import PART_NAMES
from .evidence import note_of, size_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from ..analysis import Analysis
    from ..whatif import WhatIf

_NO_TRANSFERS = "it needs finished, offloaded requests with t_prefill_done and t_first_token."


@f.styled
def plot_fit(analysis: Analysis, *, ax: Axes | None = None) -> Axes:
    """KV time against size, with the least-squares line and the uncontended cost."""
    ax, diagnosis, unit = f.axes(ax), analysis.diagnosis, analysis.diagnosis.unit
    if analysis.transfers.empty:
        return f.blank(ax, "kv-fit", _NO_TRANSFERS)
    data, count = f.thin(analysis.transfers[[unit.column, "kv_s", *IDENTITY]])
    size, fit = data[unit.column] / unit.per, analysis.fit
    slow = (data[["prefill_worker", "decode_worker"]] == diagnosis.worker).any(axis="columns") & bool(diagnosis.worker)
    colour, label = (f.GREY, "the other workers") if slow.any() else (f.RED, "transfer")
    ax.scatter(size[~slow], data["kv_s"][~slow], s=18, color=colour, alpha=0.55, label=label)
    if slow.any():
        ax.scatter(
            size[slow], data["kv_s"][slow], s=22, marker="D", color=f.RED, alpha=0.8, label=f" {diagnosis.worker}"
        )
    ends = np.array([size.min(), size.max()])
    title = "Too few different transfers to fit a line"
    if not math.isnan(fit["r2"].value) and not analysis.facts.one_size:
        ax.plot(ends, fit["setup_s"].value + fit["slope"].value * ends, color=f.INK, label="least squares")
        title = f"{capitalised(unit.noun)} explains {percent(fit['r2'].value)} of the variance in KV time"
    if not math.isnan(diagnosis.setup_s.value) and diagnosis.travels is not False:
        alone = diagnosis.setup_s.value + diagnosis.slope.value * ends
        ax.plot(ends, alone, color=f.BLUE, linestyle="--", label="uncontended cost")
    ax.set_ylim(bottom=0)
    return f.finish(ax, "kv-fit", title, x=size_label(unit), y="KV time (s)", note=note_of(diagnosis, count), data=data)


@f.styled
def plot_tail(analysis: Analysis, *, ax: Axes | None = None) -> Axes:
    """The tail of KV time, and of its parts where the source times them."""
    ax, transfers = f.axes(ax), analysis.transfers
    if transfers.empty:
        return f.blank(ax, "kv-tail", _NO_TRANSFERS)
    names = {"kv_s": "KV time"} | {k: v for k, v in PART_NAMES.items() if k in transfers}
    colours = dict(zip(names.values(), (f.RED, f.SKY, f.INK, f.ORANGE, f.PINK), strict=False))
    data = f.draw_tails(
        ax, {v: transfers[list(IDENTITY)].assign(time_s=transfers[k]) for k, v in names.items()}, colours
    )
    kv_s = transfers["kv_s"]
    if kv_s.min() < analysis.facts.split_s < kv_s.max():
        ax.axvline(analysis.facts.split_s, color=f.GREY, linestyle=":", label=f"split at {analysis.facts.split_s:g} s")
    title = f"Median KV time is {seconds(kv_s.median())}, and the slowest took {seconds(kv_s.max())}"
    y = "share of transfers at least this slow"
    return f.finish(ax, "kv-tail", title, x="time (s)", y=y, note=note_of(analysis.diagnosis), data=data)


@f.styled
def plot_bins(analysis: Analysis, *, ax: Axes | None = None) -> Axes:
    """Each transfer's cost per unit of size, in its bin, with the bin's mean."""
    ax, bins, unit = f.axes(ax), analysis.bins, analysis.diagnosis.unit
    if bins["cv"].isna().all():
        return f.blank(ax, "kv-bins", "no bin holds three transfers that take some time.")
    (drawn, count), edges = f.thin(analysis.transfers[[unit.column, unit.per_key, *IDENTITY]]), BinCounts.of(bins).edges
    points = []
    for place, row in enumerate(bins.to_dict("records")):
        low, high = edges[row["label"]]
        inside = drawn[drawn[unit.column].between(low, high, inclusive="left")]
        across = place + 0.7 * ((inside[unit.column] - low) / (high - low) - 0.5)
        ax.scatter(
            across, inside[unit.per_key] * 1e3, s=14, color=f.RED, alpha=0.5, label=None if place else "transfer"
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
    note = note_of(analysis.diagnosis, count)
    x, y = f"{unit.noun} ({unit.name})", f"KV time per {unit.per_words} ({'ms, log scale' if wide else 'ms'})"
    return f.finish(ax, "kv-bins", title, x=x, y=y, note=note, data=data)


@f.styled
def plot_payoff(analysis: Analysis, *, ax: Axes | None = None) -> Axes:
    """TTFT against uncached tokens, offloaded beside served in place."""
    ax, payoff = f.axes(ax), analysis.payoff
    if payoff is None:
        return f.blank(ax, "kv-payoff", "it needs requests both offloaded and served in place.")
    data, count = f.thin(analysis.ttft_points)
    everywhere = np.array([0, data["uncached_tokens"].max()])
    for offloaded, label, colour in ((True, "offloaded", f.RED), (False, "in place", f.BLUE)):
        rows = data[data["offloaded"] == offloaded]
        size = rows["uncached_tokens"]
        intercept, slope = payoff["offloaded_line" if offloaded else "in_place_line"]
        ax.scatter(size / 1e3, rows["ttft_s"], s=16, color=colour, alpha=0.45, label=label)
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
    return f.finish(ax, "kv-payoff", title, x="uncached tokens (thousands)", y="TTFT (s)", note=note, data=data)


@f.styled
def plot_what_if(result: WhatIf, *, ax: Axes | None = None) -> Axes:
    """KV time in the dump, in the unchanged replay, and in each scenario."""
    ax, table = f.axes(ax), result.table[result.table["declined"] == ""]
    if table.empty:
        return f.blank(ax, "kv-what-if", "there is no prediction to draw.")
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
                fontsize=11,
            )
    ax.set_xscale("log")
    ax.margins(x=0.12)
    f.log_axis(ax, "x")
    f.label_rows(ax, table["scenario"].tolist())
    title = "The unchanged replay beside the dump"
    if len(table) > 2:
        best = table.iloc[2:].sort_values("kv_p99_s").iloc[0]
        before, after = (seconds(row["kv_p99_s"]) for row in (table.iloc[1], best))
        title = f"Modelled: with {best['scenario']}, p99 KV time goes from {before} to {after}"
        if best["kv_p99_s"] > 0.98 * table["kv_p99_s"].iloc[1]:
            title = "Modelled: none of these changes shortens p99 KV time"
    note = f"Only the first row is measured. n = {result.n:,}; {result.label}"
    return f.finish(ax, "kv-what-if", title, x="KV time (s, log scale)", y="", note=note, data=table)
