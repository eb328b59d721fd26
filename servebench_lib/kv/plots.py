"""Figures of a KV analysis. Each takes `ax` and returns it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from .. import figures as f
from ..findings import number, percent, seconds, times
from .causes import MAX_SCATTER, Diagnosis
from .readings import PART_NAMES
from .selection import TOKENS, Unit
from .verdict import HEADLINES, QUANTITIES

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from .analysis import Analysis
    from .whatif import WhatIf

_NO_TRANSFERS = "it needs finished, offloaded requests with t_prefill_done and t_first_token."


def _size_label(unit: Unit) -> str:
    return "input length (thousands of tokens)" if unit is TOKENS else "KV size (GB)"


def _note(diagnosis: Diagnosis, count: str = "") -> str:
    return f"{count or f'n = {diagnosis.n:,}'}; {diagnosis._label}"


@f.styled
def plot_causes(diagnosis: Diagnosis, *, ax: Axes | None = None) -> Axes:
    """Every candidate's scatter about its own line."""
    ax, scores = f.axes(ax), diagnosis.scores
    if scores.empty:
        return f.blank(ax, "kv-causes", f"{diagnosis._doubt}.")
    scores = scores.dropna(subset="scatter")  # a stall has no line
    colours = [f.RED if name == diagnosis.cause else f.GREY for name in scores["model"]]
    bars = ax.barh(range(len(scores)), scores["scatter"] * 100, color=colours, height=0.62)
    ax.bar_label(bars, [percent(s) for s in scores["scatter"]], padding=4, bbox={"color": "white", "pad": 1})
    ax.axvline(MAX_SCATTER * 100, color=f.INK, linestyle=":", label="limit for naming a cause", zorder=2)
    ax.margins(x=0.12)
    f.label_rows(ax, scores["model"].tolist())
    note = f"A model is named only if it clearly beats the simpler ones. {_note(diagnosis)}"
    x = "scatter about the model's line (%; lower is better)"
    return f.finish(ax, "kv-causes", HEADLINES[diagnosis.cause], x=x, y="", note=note, data=scores)


@f.styled
def plot_evidence(diagnosis: Diagnosis, *, ax: Axes | None = None) -> Axes:
    """Observed time beside the best model's quantity; for a stall, which ends bunch."""
    ax, model, unit = f.axes(ax), diagnosis._model, diagnosis._unit
    if model is None or diagnosis._bunching is None:
        return f.blank(ax, "kv-evidence", f"{diagnosis._doubt}.")
    scored = diagnosis._timeline[diagnosis._timeline["scored"]]
    size = scored[model.basis] / unit.per
    data = pd.DataFrame({"size": size, "observed_s": scored["end"] - scored["start"]})
    x = _size_label(unit).replace("input", "uncached input" if model.basis != "size" else "input")
    if diagnosis.cause == "worker_stall":
        bunching = diagnosis._bunching
        data = data.assign(end_s=scored["end"], bunched=bunching.members)
        for bunched, colour, label in ((False, f.GREY, "ends alone"), (True, f.RED, "ends with another")):
            rows = data[data["bunched"] == bunched]
            ax.scatter(rows["end_s"], rows["observed_s"], s=18, color=colour, alpha=0.7, label=label)
        title = f"{percent(bunching.ends)} of transfers end together, but {percent(bunching.starts)} start together"
        x = "time at which the transfer ends (s into the run)"
    else:
        data = data.assign(model_s=model.fit.time, line_s=model.fit.predicted)
        quantity = QUANTITIES[model.cause]
        if quantity != "KV time":
            ax.scatter(size, data["observed_s"], s=16, color=f.GREY, alpha=0.5, label="as observed")
        ax.scatter(size, data["model_s"], s=16, color=f.RED, alpha=0.7, label=quantity)
        for group, rows in data.groupby(model.fit.group):
            ordered = rows.sort_values("size")
            ax.plot(
                ordered["size"], ordered["line_s"], color=f.INK, linewidth=1.4, label=None if group else "fitted cost"
            )
        scatter = percent(model.fit.scatter)
        title = f"{quantity[0].upper()}{quantity[1:]} stays within about {scatter} of its line"
        if diagnosis.cause != model.cause:
            title = f"The best model, {model.cause}, scatters {scatter} and is not enough to name a cause"
    if (data["observed_s"] > 0).any():
        f.log_axis(ax, "y")
    searched = f"{len(data):,} of {diagnosis.n:,} transfers" if len(data) < diagnosis.n else ""
    y = "time (s, log scale)"
    return f.finish(ax, "kv-evidence", title, x=x, y=y, note=_note(diagnosis, searched), data=data)


@f.styled
def plot_fit(analysis: Analysis, *, ax: Axes | None = None) -> Axes:
    """KV time against size, with the least-squares line and the uncontended cost."""
    ax, diagnosis, unit = f.axes(ax), analysis.diagnosis, analysis.diagnosis._unit
    if analysis.transfers.empty:
        return f.blank(ax, "kv-fit", _NO_TRANSFERS)
    data, count = f.thin(analysis.transfers[[unit.column, "kv_s"]])
    size, fit = data[unit.column] / unit.per, analysis.fit
    ax.scatter(size, data["kv_s"], s=18, color=f.RED, alpha=0.55, label="transfer")
    ends = np.array([size.min(), size.max()])
    title = "Too few different transfers to fit a line"
    if not math.isnan(fit["r2"].value):
        ax.plot(ends, fit["setup_s"].value + fit["slope"].value * ends, color=f.INK, label="least squares")
        title = f"{unit.noun[0].upper()}{unit.noun[1:]} explains {percent(fit['r2'].value)} of KV time"
    if not math.isnan(diagnosis.setup_s.value) and diagnosis._travels != "uncached":
        alone = diagnosis.setup_s.value + diagnosis.slope.value * ends
        ax.plot(ends, alone, color=f.BLUE, linestyle="--", label="uncontended cost")
    ax.set_ylim(bottom=0)
    return f.finish(ax, "kv-fit", title, x=_size_label(unit), y="KV time (s)", note=_note(diagnosis, count), data=data)


@f.styled
def plot_tail(analysis: Analysis, *, ax: Axes | None = None) -> Axes:
    """The tail of KV time, and of its parts where the source times them."""
    ax, transfers = f.axes(ax), analysis.transfers
    if transfers.empty:
        return f.blank(ax, "kv-tail", _NO_TRANSFERS)
    names = {"kv_s": "KV time"} | {k: v for k, v in PART_NAMES.items() if k in transfers}
    colours = dict(zip(names.values(), (f.RED, f.SKY, f.INK, f.ORANGE, f.PINK), strict=False))
    data = f.draw_tails(ax, {v: transfers[k].to_numpy() for k, v in names.items()}, colours)
    kv_s = transfers["kv_s"]
    if kv_s.min() < analysis._split_s < kv_s.max():
        ax.axvline(analysis._split_s, color=f.GREY, linestyle=":", label=f"split at {analysis._split_s:g} s")
    title = f"Median KV time is {seconds(kv_s.median())}, and the slowest took {seconds(kv_s.max())}"
    y = "share of transfers at least this slow"
    return f.finish(ax, "kv-tail", title, x="time (s)", y=y, note=_note(analysis.diagnosis), data=data)


@f.styled
def plot_bins(analysis: Analysis, *, ax: Axes | None = None) -> Axes:
    """The cost per unit of size in each bin, with one standard deviation."""
    ax, bins, unit = f.axes(ax), analysis.bins, analysis.diagnosis._unit
    if bins.empty:
        return f.blank(ax, "kv-bins", "no bin holds three transfers.")
    mean_ms = bins[f"mean_{unit.per_key}"] * 1e3
    labels = [f"{b['label']}\nn = {b['n']:,}\nCV {b['cv']:.2f}" for b in bins.to_dict("records")]
    ax.bar(labels, mean_ms, yerr=mean_ms * bins["cv"], color=f.RED, width=0.55, capsize=6)
    ax.set_ylim(bottom=0)
    ax.grid(False, axis="x")
    title = f"At a like size, cost varies by {percent(bins['cv'].min())} to {percent(bins['cv'].max())} of its mean"
    note = f"Whiskers are one standard deviation. {_note(analysis.diagnosis)}"
    x, y = f"{unit.noun} ({unit.name})", f"KV time per {unit.per_words} (ms)"
    return f.finish(ax, "kv-bins", title, x=x, y=y, note=note, data=bins)


@f.styled
def plot_payoff(analysis: Analysis, *, ax: Axes | None = None) -> Axes:
    """TTFT against uncached tokens, offloaded beside served in place."""
    ax, payoff = f.axes(ax), analysis.payoff
    if payoff is None:
        return f.blank(ax, "kv-payoff", "it needs requests both offloaded and served in place.")
    data, count = f.thin(analysis._ttft_points)
    everywhere = np.array([0, data["uncached_tokens"].max()])
    for offloaded, label, colour in ((True, "offloaded", f.RED), (False, "in place", f.BLUE)):
        rows = data[data["offloaded"] == offloaded]
        size = rows["uncached_tokens"]
        intercept, slope = payoff[f"{label.replace(' ', '_')}_line"]
        ax.scatter(size / 1e3, rows["ttft_s"], s=16, color=colour, alpha=0.45, label=label)
        for span, style in ((everywhere, ":"), (np.array([size.min(), size.max()]), "-")):
            ax.plot(span / 1e3, intercept + slope * span, color=colour, linestyle=style)
    gap, at = payoff["gap_s"], f"At {number(payoff['typical_tokens'])} tokens, offload"
    title = f"{at} makes no clear difference to TTFT"
    if gap.low > 0 or gap.high < 0:
        title = f"{at} {'adds' if gap.value > 0 else 'saves'} about {seconds(abs(gap.value))} of TTFT"
    title += ", by extrapolation" * payoff["gap_is_extrapolated"]
    ax.set_ylim(bottom=0)
    note = f"Dotted lines are extrapolations. {_note(analysis.diagnosis, count)}"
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
        p50, p99 = (times(best[key] / table[key].iloc[1]) for key in ("kv_p50_s", "kv_p99_s"))
        title = f"Modelled: with {best['scenario']}, KV time is {p50} at p50 and {p99} at p99"
    note = f"Only the first row is measured. n = {result._n:,}; {result._label}"
    return f.finish(ax, "kv-what-if", title, x="KV time (s, log scale)", y="", note=note, data=table)
