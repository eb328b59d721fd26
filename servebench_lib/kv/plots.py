"""Figures of KV time: its tables, each cause's share, the mark that the named cause leaves, and the what-if."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..core.stats import Estimate
from ..core.table import IDENTITY, TOKENS, Unit
from ..core.words import capitalised, number, percent, seconds, times
from ..pipeline.causes import CAUSE_NAMES
from ..pipeline.decode import Memory, Stall, Step, gaps_s
from ..pipeline.diagnosis import Diagnosis, link_of
from ..pipeline.link import Transfer
from ..pipeline.queues import fair_share, in_flight
from ..pipeline.selection import Regime
from ..pipeline.thresholds import POOR_SCATTER
from ..present import figures as f
from .regression import BinCounts
from .wording import PART_NAMES, headline

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from .analysis import Analysis
    from .whatif import KvWhatIf


_NO_TRANSFERS = "it needs finished, offloaded requests with t_prefill_done and t_first_token."


@f.figure("kv-fit")
def plot_fit(ax: Axes, analysis: Analysis) -> f.Chart:
    """KV time against size, with the least-squares line and the uncontended cost."""
    diagnosis, unit = analysis.diagnosis, analysis.diagnosis.unit
    if analysis.transfers.empty:
        raise f.NoFigure(_NO_TRANSFERS)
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
    if not math.isnan(fit["r2"].value) and not analysis.facts["one_size"]:
        ax.plot(ends, fit["setup_s"].value + fit["slope"].value * ends, color=f.INK, label="least squares")
        title = f"{capitalised(unit.noun)} explains {percent(fit['r2'].value)} of the variance in KV time"
    if not math.isnan(diagnosis.setup_s.value) and diagnosis.travels is not False:
        alone = diagnosis.setup_s.value + diagnosis.slope.value * ends
        ax.plot(ends, alone, color=f.BLUE, linestyle="--", label="uncontended cost")
    ax.set_ylim(bottom=0)
    return f.Chart(title, x=size_label(unit), y="KV time (s)", note=note_of(diagnosis, count), data=data)


@f.figure("kv-tail")
def plot_tail(ax: Axes, analysis: Analysis) -> f.Chart:
    """The tail of KV time, and of its parts where the source times them."""
    transfers = analysis.transfers
    if transfers.empty:
        raise f.NoFigure(_NO_TRANSFERS)
    names = {"kv_s": "KV time"} | {k: v for k, v in PART_NAMES.items() if k in transfers}
    colours = dict(zip(names.values(), (f.RED, f.SKY, f.INK, f.ORANGE, f.PINK), strict=False))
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
def plot_bins(ax: Axes, analysis: Analysis) -> f.Chart:
    """Each transfer's cost per unit of size, in its bin, with the bin's mean."""
    bins, unit = analysis.bins, analysis.diagnosis.unit
    if bins["cv"].isna().all():
        raise f.NoFigure("no bin holds three transfers that take some time.")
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
                fontsize=11,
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


@f.figure("kv-causes")
def plot_causes(ax: Axes, diagnosis: Diagnosis) -> f.Chart:
    """The share of KV time that goes to each cause that was tested, with its interval."""
    if not diagnosis.shares:
        raise f.NoFigure(f"{diagnosis.doubt}.")
    absent = {cause: Estimate(0) for cause in diagnosis.scores["model"] if cause not in (*diagnosis.shares, "blocks")}
    rows = [(cause, *share) for cause, share in (diagnosis.shares | absent).items()]
    data = pd.DataFrame(rows, columns=["cause", "share", "low", "high"])
    named = data["cause"] == ("size" if diagnosis.cause == "blocks" else diagnosis.cause)
    ax.barh(data.index, data["share"] * 100, color=np.where(named, f.RED, f.GREY), height=0.62)
    ax.hlines(data.index, data["low"] * 100, data["high"] * 100, color=f.INK, linewidth=1.5)
    for row, (share, right) in enumerate(zip(data["share"], np.fmax(data["share"], data["high"]), strict=True)):
        text = percent(share) if share >= 0.0005 else "none found"
        ax.annotate(text, (right * 100, row), xytext=(6, 0), textcoords="offset points", va="center")
    ax.set(xlim=(0, 115), xticks=range(0, 101, 20))
    f.label_rows(ax, [CAUSE_NAMES[cause] for cause in data["cause"]])
    note = f"Lines are 95% intervals. {note_of(diagnosis)}"
    return f.Chart(headline(diagnosis), x="share of KV time (%)", y="", note=note, data=data)


@f.figure("kv-evidence")
def plot_evidence(ax: Axes, diagnosis: Diagnosis) -> f.Chart:
    """The mark of the cause that was named. For a cost, that is `plot_cost`."""
    regime = diagnosis.pipeline.copy_regime
    if regime is None or not diagnosis.shares:
        raise f.NoFigure(f"{diagnosis.doubt}.")
    stage, _, source = next((e for e in diagnosis.effects if e.stage.cause == diagnosis.cause), (None,) * 3)
    if source and isinstance(stage, Stall):
        chart = _bunched_ends(ax, source, stage, diagnosis)
    elif source and isinstance(stage, Step):
        chart = _waits_in_steps(ax, source, stage, diagnosis)
    elif source and isinstance(stage, Transfer) and stage.cause and not stage.computes:
        chart = _concurrency(ax, source, stage, diagnosis)
    elif source and isinstance(stage, Memory):
        chart = _memory_held(ax, source, stage, diagnosis)
    else:
        chart = _own_times(ax, source if source and source.interval.holds_copy else regime, diagnosis)
    return _noted(chart, diagnosis)


@f.figure("kv-cost")
def plot_cost(ax: Axes, diagnosis: Diagnosis) -> f.Chart:
    """Observed time beside the time that is left without the waits, with any slow worker named."""
    regime = diagnosis.pipeline.copy_regime
    if regime is None or not diagnosis.shares:
        raise f.NoFigure(f"{diagnosis.doubt}.")
    chart = _own_times(ax, regime, diagnosis)
    return _noted(chart, diagnosis)


def _noted(chart: f.Chart, diagnosis: Diagnosis) -> f.Chart:
    drawn = 0 if chart.data is None else len(chart.data)
    count = f"{drawn:,} of {diagnosis.n:,} transfers" if drawn < diagnosis.n else ""
    return replace(chart, note=note_of(diagnosis, count))


def _points(diagnosis: Diagnosis, regime: Regime, columns: dict[str, Any]) -> pd.DataFrame:
    """The transfers to draw, each with what finds it again."""
    drawn = f.thin(pd.DataFrame(columns)[regime.covers])[0]
    return drawn.join(
        diagnosis.pipeline.identities.take(regime.interval.rows.position[drawn.index]).set_axis(drawn.index)
    )


def _own_times(ax: Axes, regime: Regime, diagnosis: Diagnosis) -> f.Chart:
    """Both axes are linear, so that a line looks like one, and long waits are left above the figure."""
    fit, link, rows = regime.fit, link_of(regime.fit), regime.interval.rows
    columns = {
        "size": (rows.uncached if link.uncached else rows.size) / diagnosis.unit.per,
        "observed_s": rows.first - rows.prefill_done,
        "model_s": np.where(fit.censored, np.nan, fit.service.seconds + link.delay_s),
        "line_s": fit.predicted + link.delay_s,
        "cost_factor": link.slow.of(rows) if link.slow else 1.0,
    }
    data = _points(diagnosis, regime, columns)
    slow, waited = data["cost_factor"] != 1, not np.allclose(data["observed_s"], data["model_s"])
    service_s, quantity = data["model_s"].where(data["model_s"] > 0), "time without the waits" if waited else "KV time"
    if regime.interval.known_as:
        quantity = "the transfer alone"
    top = 1.05 * min(data["observed_s"].max(), 2.5 * np.fmax(data["line_s"].max(), service_s.quantile(0.98)))
    top = 1.05 * data["observed_s"].max() if diagnosis.doubt else top
    if waited:
        ax.scatter(data["size"], data["observed_s"], s=14, color=f.GREY, alpha=0.4, label="KV time as observed")
    ax.scatter(
        data["size"][~slow],
        service_s[~slow],
        s=16,
        color=f.BLUE if slow.any() else f.RED,
        alpha=0.7,
        label="the other workers" if slow.any() else quantity,
    )
    if (above := data["observed_s"] > top).any():
        label = f"{above.sum():,} above, up to {seconds(data['observed_s'].max())}"
        ax.scatter(
            data["size"][above], np.full(above.sum(), top), s=18, marker="^", color=f.GREY, label=label, clip_on=False
        )
    for index, (_, group) in enumerate(data.sort_values("size").groupby("cost_factor")):
        ax.plot(group["size"], group["line_s"], color=f.INK, linewidth=1.4, label=None if index else "fitted cost")
    shape = (
        f"steps of {link.block:,.0f} {diagnosis.unit.name}"
        if link.block
        else "its curve"
        if link.computes
        else "its line"
    )
    title = f"{capitalised(quantity)} stays within about {percent(fit.scatter)} of {shape}"
    if fit.poor or fit.scatter > POOR_SCATTER:
        title = f"{capitalised(quantity)} scatters widely about its fitted cost"
    if link.slow and slow.any():
        name = link.slow.name(rows) + (f" and {len(link.slow.workers) - 1} more" if link.slow.workers[1:] else "")
        ax.scatter(data["size"][slow], service_s[slow], s=22, marker="D", color=f.RED, alpha=0.8, label=f" {name}")
        title = f"The {link.slow.role} {link.slow.name(rows)} costs {times(link.slow.factors[0])} the usual"
    if diagnosis.doubt:
        title = f"No cause is named: {diagnosis.doubt}"
    ax.set_ylim(0, top or None)
    return f.Chart(title, size_label(diagnosis.unit, uncached=link.uncached), "time (s)", data=data)


def _concurrency(ax: Axes, regime: Regime, stage: Transfer, diagnosis: Diagnosis) -> f.Chart:
    """The mark of a link that transfers meet on: the more company, the slower."""
    interval, worker = regime.interval, regime.interval.rows.workers_of(stage.per)
    shared, service_s = stage.sharing == "processor sharing", np.maximum(stage.costs(interval.rows), 1e-9)
    if shared:
        concurrency = interval.duration / np.maximum(fair_share(interval.start, interval.end, worker)[0], 1e-12)
    else:
        concurrency = in_flight(interval.start, interval.end, worker, interval.start, worker)
    wait_s = interval.duration - service_s - stage.delay_s
    data = _points(diagnosis, regime, {"transfers": concurrency, "slowdown": wait_s / service_s + 1, "wait_s": wait_s})
    y = data["slowdown" if shared else "wait_s"]
    ax.scatter(data["transfers"], y, s=16, color=f.ORANGE, alpha=0.7, label="transfer")
    ends = np.array([data["transfers"].min(), data["transfers"].max()])
    if shared:
        ax.plot(ends, ends, color=f.INK, linewidth=1.4, label="an even split")
        title = "A transfer slows in step with the number on its link"
        return f.Chart(title, "transfers on its link, on average", "time taken over its own cost", data=data)
    ax.plot(ends, ends * service_s.mean(), color=f.INK, linewidth=1.4, label="a mean copy for each")
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    title = f"Each transfer ahead on its link adds about {seconds(float(service_s.mean()))}"
    return f.Chart(title, "transfers on its link when it starts", "time beyond its own cost (s)", data=data)


def _memory_held(ax: Axes, regime: Regime, memory: Memory, diagnosis: Diagnosis) -> f.Chart:
    """The mark of memory: waits begin where the demand on a worker passes one level."""
    interval, unit = (
        regime.interval,
        replace(diagnosis.unit, name="sequences", per=1) if memory.slots else diagnosis.unit,
    )
    service_s = regime.model.server.costs(interval.rows) + regime.model.server.delay_s
    columns = {"demand": memory.demand(interval) / unit.per, "wait_s": interval.duration - service_s}
    data = _points(diagnosis, regime, columns)
    over = data["demand"] > memory.capacity / unit.per
    for rows, colour, label in ((data[~over], f.GREY, "it fits at once"), (data[over], f.PINK, "it does not")):
        ax.scatter(rows["demand"], rows["wait_s"], s=16, color=colour, alpha=0.8, label=label)
    ax.axvline(memory.capacity / unit.per, color=f.INK, linestyle="--", linewidth=1.4, label="fitted capacity")
    title = f"Waits begin once a decode worker is asked for {number(float(f'{memory.capacity:.3g}'))} {unit.name}"
    counted_in = "sequences" if memory.slots else "thousand tokens" if unit is TOKENS else "GB"
    x = f"held or asked for on its worker, itself included ({counted_in})"
    return f.Chart(title, x, "time beyond its own cost (s)", data=data)


def _bunched_ends(ax: Axes, regime: Regime, stall: Stall, diagnosis: Diagnosis) -> f.Chart:
    interval, found = regime.interval, stall.bunching
    columns = {
        "end_s": interval.end,
        "observed_s": interval.duration,
        "bunched": gaps_s(interval, interval.end) <= found.window_s,
    }
    data = _points(diagnosis, regime, columns)
    for bunched, colour, label in ((False, f.GREY, "ends alone"), (True, f.RED, "ends with another")):
        rows = data[data["bunched"] == bunched]
        ax.scatter(rows["end_s"], rows["observed_s"], s=18, color=colour, alpha=0.7, label=label)
    f.log_axis(ax, "y")
    title = f"{percent(found.ends)} of transfers end together, where {percent(found.expected)} should"
    return f.Chart(title, "time at which the transfer ends (s into the run)", "time (s, log scale)", data=data)


def _waits_in_steps(ax: Axes, regime: Regime, step: Step, diagnosis: Diagnosis) -> f.Chart:
    interval = regime.interval
    wait_s = interval.duration if interval.is_wait else regime.seconds.waits[step]
    data = _points(diagnosis, regime, {"step_s": interval.rows.step_s, "wait_s": wait_s, "busy": interval.worker_busy})
    for busy, colour, label in ((True, f.RED, "its worker is decoding"), (False, f.GREY, "its worker is idle")):
        rows = data[data["busy"] == busy]
        ax.scatter(rows["step_s"] * 1e3, rows["wait_s"] * 1e3, s=18, color=colour, alpha=0.7, label=label)
    ends = np.array([0, data["step_s"].max() * 1e3])
    ax.plot(ends, ends, color=f.INK, linewidth=1.4, label="one whole step")
    steps = (data["wait_s"] / data["step_s"])[data["busy"]]
    title = f"On a busy worker, {percent((steps <= 1).mean())} of waits are shorter than one step"
    return f.Chart(title, "decode step (ms)", "wait for the worker (ms)", data=data)
