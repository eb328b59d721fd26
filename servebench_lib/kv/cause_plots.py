"""Figures of a diagnosis: each cause's share, and the mark that the named cause leaves."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..core.stats import Estimate
from ..core.table import TOKENS
from ..core.words import capitalised, number, percent, seconds, times
from ..pipeline.causes import CAUSE_NAMES, CAUSES
from ..pipeline.decode import Memory, Stall, Step, gaps_s
from ..pipeline.diagnosis import Diagnosis, link_of
from ..pipeline.link import Transfer
from ..pipeline.queues import fair_share, in_flight
from ..pipeline.selection import Regime
from ..pipeline.thresholds import POOR_SCATTER
from ..present import figures as f
from .plots import note_of, size_label
from .wording import headline

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from .analysis import Analysis


@f.figure("kv-causes")
def plot_causes(ax: Axes, result: Diagnosis | Analysis) -> f.Chart:
    """The share of KV time that goes to each cause that was tested, with its interval."""
    diagnosis = result if isinstance(result, Diagnosis) else result.diagnosis
    if not diagnosis.shares:
        raise f.NoFigure(f"{diagnosis.doubt}.")
    absent = {cause: Estimate(0) for cause in diagnosis.scores["model"] if cause not in (*diagnosis.shares, "blocks")}
    rows = [(cause, *share) for cause, share in (diagnosis.shares | absent).items()]
    data = pd.DataFrame(rows, columns=["cause", "share", "low", "high"])
    colours = [f.PART_COLOURS[CAUSES[cause].part] for cause in data["cause"]]
    ax.barh(data.index, data["share"] * 100, color=colours, height=0.62)
    ax.hlines(data.index, data["low"] * 100, data["high"] * 100, color=f.INK, linewidth=1.5)
    for row, (share, right) in enumerate(zip(data["share"], np.fmax(data["share"], data["high"]), strict=True)):
        text = percent(share) if share >= 0.0005 else "none found"
        ax.annotate(text, (right * 100, row), xytext=(6, 0), textcoords="offset points", va="center")
    ax.set(xlim=(0, 115), xticks=range(0, 101, 20))
    f.label_rows(ax, [CAUSE_NAMES[cause] for cause in data["cause"]])
    note = f"Lines are 95% intervals. {note_of(diagnosis)}"
    return f.Chart(headline(diagnosis), x="share of KV time (%)", y="", note=note, data=data)


@f.figure("kv-evidence")
def plot_evidence(ax: Axes, result: Diagnosis | Analysis) -> f.Chart:
    """The mark of the cause that was named. For a cost, that is `plot_cost`."""
    diagnosis = result if isinstance(result, Diagnosis) else result.diagnosis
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
def plot_cost(ax: Axes, result: Diagnosis | Analysis) -> f.Chart:
    """Observed time beside the time that is left without the waits, with any slow worker named."""
    diagnosis = result if isinstance(result, Diagnosis) else result.diagnosis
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
    selected = regime.covers & diagnosis.pipeline.succeeded[regime.interval.rows.position]
    if not selected.any():
        raise f.NoFigure("the fitted stage covers none of the selected transfers.")
    drawn = f.thin(pd.DataFrame(columns)[selected])[0]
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
        f.scatter(
            ax, data, data["size"], data["observed_s"], s=14, color=f.GREY, alpha=0.4, label="KV time as observed"
        )
    f.scatter(
        ax,
        data,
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
        f.scatter(
            ax, data, data["size"][slow], service_s[slow], s=22, marker="D", color=f.RED, alpha=0.8, label=f" {name}"
        )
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
    f.scatter(ax, data, data["transfers"], y, s=16, color=f.ORANGE, alpha=0.7, label="transfer")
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
        f.scatter(ax, rows, rows["demand"], rows["wait_s"], s=16, color=colour, alpha=0.8, label=label)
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
    for bunched, colour, label in ((False, f.GREY, "ends alone"), (True, f.GREEN, "ends with another")):
        rows = data[data["bunched"] == bunched]
        f.scatter(ax, rows, rows["end_s"], rows["observed_s"], s=18, color=colour, alpha=0.7, label=label)
    f.log_axis(ax, "y")
    title = f"{percent(found.ends)} of transfers end together, where {percent(found.expected)} should"
    return f.Chart(title, "time at which the transfer ends (s into the run)", "time (s, log scale)", data=data)


def _waits_in_steps(ax: Axes, regime: Regime, step: Step, diagnosis: Diagnosis) -> f.Chart:
    interval = regime.interval
    wait_s = interval.duration if interval.is_wait else regime.seconds.waits[step]
    data = _points(diagnosis, regime, {"step_s": interval.rows.step_s, "wait_s": wait_s, "busy": interval.worker_busy})
    for busy, colour, label in ((True, f.GREEN, "its worker is decoding"), (False, f.GREY, "its worker is idle")):
        rows = data[data["busy"] == busy]
        f.scatter(ax, rows, rows["step_s"] * 1e3, rows["wait_s"] * 1e3, s=18, color=colour, alpha=0.7, label=label)
    ends = np.array([0, data["step_s"].max() * 1e3])
    ax.plot(ends, ends, color=f.INK, linewidth=1.4, label="one whole step")
    steps = (data["wait_s"] / data["step_s"])[data["busy"]]
    title = f"On a busy worker, {percent((steps <= 1).mean())} of waits are shorter than one step"
    return f.Chart(title, "decode step (ms)", "wait for the worker (ms)", data=data)
