"""Figures of a diagnosis: each cause's share, and the evidence for the cause that was named."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..core.stats import Array, Estimate
from ..core.words import capitalised, number, percent, seconds, times
from ..pipeline.causes import CAUSE_NAMES, CAUSES
from ..pipeline.decode import Memory, Stall, Step, gaps_s
from ..pipeline.diagnosis import Diagnosis, link_of
from ..pipeline.link import Transfer
from ..pipeline.queues import fair_share, in_flight
from ..pipeline.selection import Regime
from ..pipeline.thresholds import POOR_SCATTER
from ..present import figures as f
from .diagnosis import verdict
from .plots import SIZE_LABELS, draw_points, footnote
from .result import Analysis

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SMALLEST_SHOWN = 0.0005
_WAIT_LABEL = "time beyond the uncontended cost (s)"


@f.figure("kv-causes")
def plot_causes(ax: Axes, result: Diagnosis | Analysis) -> f.Chart:
    """Plot the share of KV time that goes to each cause that was tested, with its interval."""
    diagnosis, _ = _fitted(result)
    absent = {cause: Estimate(0) for cause in diagnosis.scores["model"] if cause not in (*diagnosis.shares, "blocks")}
    rows = [(cause, *share) for cause, share in (diagnosis.shares | absent).items()]
    data = pd.DataFrame(rows, columns=["cause", "share", "low", "high"])
    colours = [f.PART_COLOURS[CAUSES[cause].part] for cause in data["cause"]]
    ax.barh(data.index, data["share"] * 100, color=colours, height=0.62)
    ax.hlines(data.index, data["low"] * 100, data["high"] * 100, color=f.INK)
    for row, (share, right) in enumerate(zip(data["share"], np.fmax(data["share"], data["high"]), strict=True)):
        ax.text(right * 100 + 1.5, row, percent(share) if share >= _SMALLEST_SHOWN else "none found", va="center")
    ax.set(xlim=(0, 115), xticks=range(0, 101, 20))
    f.label_rows(ax, [CAUSE_NAMES[cause] for cause in data["cause"]])
    note = f"Lines are 95% intervals. {diagnosis.findings.context}"
    return f.Chart(verdict(diagnosis), "share of KV time (%)", "", note, data)


@f.figure("kv-evidence")
def plot_evidence(ax: Axes, result: Diagnosis | Analysis) -> f.Chart:
    """Plot the pattern that the named cause leaves. For a cause that is a cost, this is `plot_cost`."""
    diagnosis, copy_regime = _fitted(result)
    effects = (effect for effect in diagnosis.effects if effect.stage.cause == diagnosis.cause)
    stage, _, regime = next(effects, (None, 0, copy_regime))
    match stage:
        case Stall():
            chart = _bunched_ends(ax, diagnosis, regime, stage)
        case Step():
            chart = _waits_in_steps(ax, diagnosis, regime, stage)
        case Memory():
            chart = _memory_demand(ax, diagnosis, regime, stage)
        case Transfer(computes=False, sharing="processor sharing"):
            chart = _shared_link(ax, diagnosis, regime, stage)
        case Transfer(computes=False):
            chart = _serial_link(ax, diagnosis, regime, stage)
        case _:
            chart = _cost(ax, diagnosis, regime if regime.interval.holds_copy else copy_regime)
    return _with_note(chart, diagnosis)


@f.figure("kv-cost")
def plot_cost(ax: Axes, result: Diagnosis | Analysis) -> f.Chart:
    """Plot the observed time beside the time without the waits, with any slow worker named."""
    diagnosis, regime = _fitted(result)
    return _with_note(_cost(ax, diagnosis, regime), diagnosis)


def _fitted(result: Diagnosis | Analysis) -> tuple[Diagnosis, Regime]:
    """Return the diagnosis and the fit that holds the transfer itself."""
    diagnosis = result.diagnosis if isinstance(result, Analysis) else result
    regime = diagnosis.pipeline.copy_regime
    if regime is None or not diagnosis.shares:
        raise f.NoFigure(diagnosis.headline)
    return diagnosis, regime


def _with_note(chart: f.Chart, diagnosis: Diagnosis) -> f.Chart:
    assert chart.data is not None
    return replace(chart, note=footnote(diagnosis.label, diagnosis.n, len(chart.data)))


def _points(diagnosis: Diagnosis, regime: Regime, **columns: Any) -> pd.DataFrame:
    """Return these columns for the transfers to draw, with each one's identity."""
    positions = regime.interval.rows.position
    selected = regime.covers & diagnosis.pipeline.succeeded[positions]
    if not selected.any():
        raise f.NoFigure("the fitted stage covers none of the selected transfers.")
    identities = diagnosis.pipeline.identities.take(positions).reset_index(drop=True)
    return f.thin(pd.DataFrame(columns).join(identities)[selected])[0]


def _cost(ax: Axes, diagnosis: Diagnosis, regime: Regime) -> f.Chart:
    """Draw time against size on linear axes, so that a line looks like one. Long waits lie above the figure."""
    fit = regime.fit
    link = link_of(fit)
    rows = regime.interval.rows
    data = _points(
        diagnosis,
        regime,
        size=(rows.uncached if link.uncached else rows.size) / diagnosis.unit.per,
        observed_s=rows.first - rows.prefill_done,
        model_s=np.where(fit.censored, np.nan, fit.service.seconds + link.delay_s),
        line_s=fit.predicted + link.delay_s,
        cost_factor=link.slow.of(rows) if link.slow else 1.0,
    )
    size = data["size"]
    observed_s = data["observed_s"]
    service_s = data["model_s"].where(data["model_s"] > 0)
    quantity = "KV time"
    if not np.allclose(observed_s, data["model_s"]):
        quantity = "transfer time" if regime.interval.known_as else "time without the waits"
        draw_points(ax, data.assign(group="KV time as observed"), size, observed_s, f.GREY)

    title = f"{capitalised(quantity)} stays within about {percent(fit.scatter)} of the fitted cost"
    if fit.poor or fit.scatter > POOR_SCATTER:
        title = f"{capitalised(quantity)} scatters widely around the fitted cost"
    elif link.block:
        title += f", in steps of {link.block:,.0f} {diagnosis.unit.name}"
    slow = data["cost_factor"] != 1
    data["group"] = quantity
    if link.slow and slow.any():
        name = link.slow.name(rows)
        title = f"The {link.slow.role} {name} takes {times(link.slow.factors[0])} as long as the others"
        if link.slow.workers[1:]:
            name += f" and {len(link.slow.workers) - 1} more"
        data["group"] = np.where(slow, name, "other workers")
    draw_points(ax, data, size, service_s)
    label = "fitted cost"
    for _, group in data.sort_values("size").groupby("cost_factor"):
        ax.plot(group["size"], group["line_s"], color=f.INK, label=label)
        label = ""

    top = 1.05 * observed_s.max()
    if diagnosis.doubt:
        title = verdict(diagnosis)
    else:
        top = min(top, 2.6 * np.fmax(data["line_s"].max(), service_s.quantile(0.98)))
    above = size[observed_s > top]
    if len(above):
        label = f"{len(above):,} above, up to {seconds(observed_s.max())}"
        ax.plot(above, np.full(len(above), top), "^", color=f.GREY, label=label, clip_on=False)
    ax.set_ylim(0, top or None)
    prefix = "uncached " if link.uncached else ""
    return f.Chart(title, prefix + SIZE_LABELS[diagnosis.unit], "time (s)", data=data)


def _draw(ax: Axes, diagnosis: Diagnosis, regime: Regime, group: Any = "transfer", **axes: Array) -> pd.DataFrame:
    """Draw the second of `axes` against the first, and return the points."""
    data = _points(diagnosis, regime, **axes, group=group)
    x, y = axes
    draw_points(ax, data, data[x], data[y], f.PART_COLOURS[CAUSES[diagnosis.cause].part], f.GREY)
    return data


def _wait_s(regime: Regime) -> Array:
    """Return each transfer's time beyond its uncontended cost."""
    server = regime.model.server
    return np.asarray(regime.interval.duration - server.costs(regime.interval.rows) - server.delay_s)


def _shared_link(ax: Axes, diagnosis: Diagnosis, regime: Regime, link: Transfer) -> f.Chart:
    interval = regime.interval
    fair_share_s, _ = fair_share(interval.start, interval.end, interval.rows.workers_of(link.per))
    sharing = interval.duration / fair_share_s.clip(1e-12)
    slowdown = 1 + _wait_s(regime) / link.costs(interval.rows).clip(1e-9)
    data = _draw(ax, diagnosis, regime, transfers=sharing, slowdown=slowdown)
    ax.axline((1, 1), slope=1, color=f.INK, label="an even split")
    title = "A transfer slows in proportion to the number on its link"
    return f.Chart(title, "mean transfers in flight on its link", "slowdown (× uncontended time)", data=data)


def _serial_link(ax: Axes, diagnosis: Diagnosis, regime: Regime, link: Transfer) -> f.Chart:
    interval = regime.interval
    worker = interval.rows.workers_of(link.per)
    ahead = in_flight(interval.start, interval.end, worker, interval.start, worker)
    data = _draw(ax, diagnosis, regime, transfers=ahead, wait_s=_wait_s(regime))
    mean_s = link.costs(interval.rows).mean()
    ax.axline((0, 0), slope=mean_s, color=f.INK, label="one mean transfer each")
    ax.locator_params(axis="x", integer=True)
    title = f"Each transfer ahead on the link adds about {seconds(mean_s)}"
    return f.Chart(title, "transfers on its link when it starts", _WAIT_LABEL, data=data)


def _memory_demand(ax: Axes, diagnosis: Diagnosis, regime: Regime, memory: Memory) -> f.Chart:
    from matplotlib.ticker import EngFormatter

    unit = "sequences" if memory.slots else diagnosis.unit.name
    data = _draw(ax, diagnosis, regime, demand=memory.demand(regime.interval), wait_s=_wait_s(regime))
    ax.axvline(memory.capacity, color=f.INK, linestyle="--", label="fitted capacity")
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    title = f"Waits begin when demand on a decode worker exceeds {number(float(f'{memory.capacity:.3g}'))} {unit}"
    return f.Chart(title, f"demand on its worker, itself included ({unit})", _WAIT_LABEL, data=data)


def _bunched_ends(ax: Axes, diagnosis: Diagnosis, regime: Regime, stall: Stall) -> f.Chart:
    interval = regime.interval
    bunching = stall.bunching
    group = np.where(gaps_s(interval, interval.end) <= bunching.window_s, "ends in a bunch", "ends on its own")
    data = _draw(ax, diagnosis, regime, group, end_s=interval.end, observed_s=interval.duration)
    f.log_axis(ax, "y")
    title = f"{percent(bunching.ends)} of transfers end together, against {percent(bunching.expected)} by chance"
    return f.Chart(title, "end of the transfer (s into the run)", "time (s, log scale)", data=data)


def _waits_in_steps(ax: Axes, diagnosis: Diagnosis, regime: Regime, step: Step) -> f.Chart:
    interval = regime.interval
    wait_s = interval.duration if interval.is_wait else regime.seconds.waits[step]
    group = np.where(interval.worker_busy, "busy worker", "idle worker")
    data = _draw(ax, diagnosis, regime, group, step_ms=interval.rows.step_s * 1e3, wait_ms=wait_s * 1e3)
    ax.axline((0, 0), slope=1, color=f.INK, label="one whole step")
    busy = data[data["group"] == "busy worker"]
    title = f"On a busy worker, {percent((busy['wait_ms'] <= busy['step_ms']).mean())} of waits are under one step"
    return f.Chart(title, "decode step (ms)", "wait for the worker (ms)", data=data)
