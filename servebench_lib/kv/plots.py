"""Figures of a KV analysis. Each takes `ax` and returns it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..core.stats import Estimate
from ..core.table import TOKENS, Unit
from ..core.words import number, percent, seconds, times
from ..pipeline.diagnosis.evidence import link_of
from ..pipeline.diagnosis.result import CAUSE_NAMES, Diagnosis, copy_fit
from ..pipeline.effects import effects_of
from ..pipeline.fit import Fit
from ..pipeline.stages.stall import Stall, gaps_s
from ..pipeline.stages.worker import Step
from ..present import figures as f
from .verdict import doubt, headline
from .wording import PART_NAMES

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from .analysis import Analysis
    from .whatif import WhatIf

_Drawn = tuple[str, str, str, pd.DataFrame]  # the title, the x and y labels, and the data
_NO_TRANSFERS = "it needs finished, offloaded requests with t_prefill_done and t_first_token."


def _size_label(unit: Unit) -> str:
    return "input length (thousands of tokens)" if unit is TOKENS else "KV size (GB)"


def _note(diagnosis: Diagnosis, count: str = "") -> str:
    return f"{count or f'n = {diagnosis.n:,}'}; {diagnosis.label}"


@f.styled
def plot_causes(diagnosis: Diagnosis, *, ax: Axes | None = None) -> Axes:
    """The share of KV time that goes to each cause that was tested, with its interval."""
    ax = f.axes(ax)
    if not diagnosis.shares:
        return f.blank(ax, "kv-causes", f"{doubt(diagnosis)}.")
    absent = {cause: Estimate(0) for cause in diagnosis.scores["model"] if cause not in (*diagnosis.shares, "blocks")}
    rows = [(cause, *share) for cause, share in (diagnosis.shares | absent).items()]
    data = pd.DataFrame(rows, columns=["cause", "share", "low", "high"])
    named = data["cause"] == diagnosis.cause.replace("blocks", "size")
    ax.barh(data.index, data["share"] * 100, color=np.where(named, f.RED, f.GREY), height=0.62)
    ax.hlines(data.index, data["low"] * 100, data["high"] * 100, color=f.INK, linewidth=1.5)
    for row, (share, right) in enumerate(zip(data["share"], np.fmax(data["share"], data["high"]), strict=True)):
        text = percent(share) if share >= 0.0005 else "none found"
        ax.annotate(text, (right * 100, row), xytext=(6, 0), textcoords="offset points", va="center")
    ax.set(xlim=(0, 115), xticks=range(0, 101, 20))
    f.label_rows(ax, [CAUSE_NAMES[cause] for cause in data["cause"]])
    note = f"Lines are 95% intervals. {_note(diagnosis)}"
    return f.finish(ax, "kv-causes", headline(diagnosis), x="share of KV time (%)", y="", note=note, data=data)


@f.styled
def plot_evidence(diagnosis: Diagnosis, *, ax: Axes | None = None) -> Axes:
    """Observed time beside the time that is left without the waits; for the decode worker, its own mark."""
    ax, fit = f.axes(ax), copy_fit(diagnosis.pipeline)
    if fit is None or diagnosis.pipeline is None:
        return f.blank(ax, "kv-evidence", f"{doubt(diagnosis)}.")
    stage, _, source = next(
        (e for e in effects_of(diagnosis.pipeline) if e.stage.cause == diagnosis.cause), (None,) * 3
    )
    if source and isinstance(stage, Stall):
        title, x, y, data = _bunched_ends(ax, source, stage)
    elif source and isinstance(stage, Step):
        title, x, y, data = _waits_in_steps(ax, source, stage)
    else:
        title, x, y, data = _own_times(ax, source if source and source.span.holds_copy else fit, diagnosis)
    drawn = f"{len(data):,} of {diagnosis.n:,} transfers" if len(data) < diagnosis.n else ""
    return f.finish(ax, "kv-evidence", title, x=x, y=y, note=_note(diagnosis, drawn), data=data)


def _own_times(ax: Axes, fit: Fit, diagnosis: Diagnosis) -> _Drawn:
    reading, link, rows = fit.reading, link_of(fit.reading), fit.span.rows
    columns = {
        "size": (rows.uncached if link.uncached else rows.size) / diagnosis.unit.per,
        "observed_s": rows.first - rows.prefill_done,
        "model_s": np.where(reading.held, np.nan, reading.alone.own_s + link.delay_s),
        "line_s": reading.predicted + link.delay_s,
        "cost_factor": link.slow.of(rows) if link.slow else 1.0,
    }
    data = f.thin(pd.DataFrame(columns)[fit.covers])[0]
    waited = not np.allclose(data["observed_s"], data["model_s"])
    if waited:
        ax.scatter(data["size"], data["observed_s"], s=16, color=f.GREY, alpha=0.5, label="KV time as observed")
    quantity = "time without the waits" if waited else "KV time"
    ax.scatter(data["size"], data["model_s"].where(data["model_s"] > 0), s=16, color=f.RED, alpha=0.7, label=quantity)
    for index, (_, group) in enumerate(data.sort_values("size").groupby("cost_factor")):
        ax.plot(group["size"], group["line_s"], color=f.INK, linewidth=1.4, label=None if index else "fitted cost")
    title = f"{quantity[0].upper()}{quantity[1:]} stays within about {percent(reading.scatter)} of its line"
    if diagnosis.doubt:
        title = f"No cause is named: {doubt(diagnosis)}"
    f.log_axis(ax, "y")
    x = _size_label(diagnosis.unit).replace("input", "uncached input" if link.uncached else "input")
    return title, x, "time (s, log scale)", data


def _bunched_ends(ax: Axes, fit: Fit, stall: Stall) -> _Drawn:
    span, found = fit.span, stall.bunching
    columns = {"end_s": span.end, "observed_s": span.duration, "bunched": gaps_s(span, span.end) <= found.window_s}
    data = f.thin(pd.DataFrame(columns)[fit.covers])[0]
    for bunched, colour, label in ((False, f.GREY, "ends alone"), (True, f.RED, "ends with another")):
        rows = data[data["bunched"] == bunched]
        ax.scatter(rows["end_s"], rows["observed_s"], s=18, color=colour, alpha=0.7, label=label)
    f.log_axis(ax, "y")
    title = f"{percent(found.ends)} of transfers end together, where {percent(found.expected)} should"
    return title, "time at which the transfer ends (s into the run)", "time (s, log scale)", data


def _waits_in_steps(ax: Axes, fit: Fit, step: Step) -> _Drawn:
    span = fit.span
    wait_s = span.duration if span.is_wait else fit.seconds.waits[step]
    data = f.thin(pd.DataFrame({"step_s": span.rows.step_s, "wait_s": wait_s, "busy": span.worker_busy})[fit.covers])[0]
    for busy, colour, label in ((True, f.RED, "its worker is decoding"), (False, f.GREY, "its worker is idle")):
        rows = data[data["busy"] == busy]
        ax.scatter(rows["step_s"] * 1e3, rows["wait_s"] * 1e3, s=18, color=colour, alpha=0.7, label=label)
    ends = np.array([0, data["step_s"].max() * 1e3])
    ax.plot(ends, ends, color=f.INK, linewidth=1.4, label="one whole step")
    steps = (data["wait_s"] / data["step_s"])[data["busy"]]
    title = f"On a busy worker, {percent((steps <= 1).mean())} of waits are shorter than one step"
    return title, "decode step (ms)", "wait for the worker (ms)", data


@f.styled
def plot_fit(analysis: Analysis, *, ax: Axes | None = None) -> Axes:
    """KV time against size, with the least-squares line and the uncontended cost."""
    ax, diagnosis, unit = f.axes(ax), analysis.diagnosis, analysis.diagnosis.unit
    if analysis.transfers.empty:
        return f.blank(ax, "kv-fit", _NO_TRANSFERS)
    data, count = f.thin(analysis.transfers[[unit.column, "kv_s"]])
    size, fit = data[unit.column] / unit.per, analysis.fit
    ax.scatter(size, data["kv_s"], s=18, color=f.RED, alpha=0.55, label="transfer")
    ends = np.array([size.min(), size.max()])
    title = "Too few different transfers to fit a line"
    if not math.isnan(fit["r2"].value) and not analysis.facts.one_size:
        ax.plot(ends, fit["setup_s"].value + fit["slope"].value * ends, color=f.INK, label="least squares")
        title = f"{unit.noun[0].upper()}{unit.noun[1:]} explains {percent(fit['r2'].value)} of KV time"
    if not math.isnan(diagnosis.setup_s.value) and diagnosis.travels is not False:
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
    if kv_s.min() < analysis.facts.split_s < kv_s.max():
        ax.axvline(analysis.facts.split_s, color=f.GREY, linestyle=":", label=f"split at {analysis.facts.split_s:g} s")
    title = f"Median KV time is {seconds(kv_s.median())}, and the slowest took {seconds(kv_s.max())}"
    y = "share of transfers at least this slow"
    return f.finish(ax, "kv-tail", title, x="time (s)", y=y, note=_note(analysis.diagnosis), data=data)


@f.styled
def plot_bins(analysis: Analysis, *, ax: Axes | None = None) -> Axes:
    """The cost per unit of size in each bin, with one standard deviation."""
    ax, bins, unit = f.axes(ax), analysis.bins, analysis.diagnosis.unit
    if bins["cv"].isna().all():
        return f.blank(ax, "kv-bins", "no bin holds three transfers that take some time.")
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
    data, count = f.thin(analysis.ttft_points)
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
    if payoff["gap_is_extrapolated"]:
        title += ", by extrapolation"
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
    note = f"Only the first row is measured. n = {result.n:,}; {result.label}"
    return f.finish(ax, "kv-what-if", title, x="KV time (s, log scale)", y="", note=note, data=table)
