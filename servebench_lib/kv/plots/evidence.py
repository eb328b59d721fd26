"""Figures of a diagnosis: each cause's share, and the mark that the named one leaves."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ...core.stats import Estimate
from ...core.table import TOKENS, Unit
from ...core.words import capitalised, number, percent, seconds, times
from ...pipeline.diagnosis.evidence import link_of
from ...pipeline.diagnosis.result import CAUSE_NAMES, Diagnosis, copy_fit
from ...pipeline.effects import effects_of
from ...pipeline.fit import Fit
from ...pipeline.queues import fair_share, in_flight
from ...pipeline.reading import LOOSE
from ...pipeline.stages.link import Link
from ...pipeline.stages.memory import Memory
from ...pipeline.stages.stall import Stall, gaps_s
from ...pipeline.stages.worker import Step
from ...present import figures as f
from ..verdict import doubt, headline

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_Drawn = tuple[str, str, str, pd.DataFrame]  # the title, the x and y labels, and the data


def size_label(unit: Unit, *, uncached: bool = False) -> str:
    return f"{'uncached ' if uncached else ''}input length (thousands of tokens)" if unit is TOKENS else "KV size (GB)"


def note_of(diagnosis: Diagnosis, count: str = "") -> str:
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
    named = data["cause"] == ("size" if diagnosis.cause == "blocks" else diagnosis.cause)
    ax.barh(data.index, data["share"] * 100, color=np.where(named, f.RED, f.GREY), height=0.62)
    ax.hlines(data.index, data["low"] * 100, data["high"] * 100, color=f.INK, linewidth=1.5)
    for row, (share, right) in enumerate(zip(data["share"], np.fmax(data["share"], data["high"]), strict=True)):
        text = percent(share) if share >= 0.0005 else "none found"
        ax.annotate(text, (right * 100, row), xytext=(6, 0), textcoords="offset points", va="center")
    ax.set(xlim=(0, 115), xticks=range(0, 101, 20))
    f.label_rows(ax, [CAUSE_NAMES[cause] for cause in data["cause"]])
    note = f"Lines are 95% intervals. {note_of(diagnosis)}"
    return f.finish(ax, "kv-causes", headline(diagnosis), x="share of KV time (%)", y="", note=note, data=data)


@f.styled
def plot_evidence(diagnosis: Diagnosis, *, ax: Axes | None = None) -> Axes:
    """The mark of the cause that was named. For a cost, that is `plot_cost`."""
    ax, fit = f.axes(ax), copy_fit(diagnosis.pipeline)
    if fit is None or diagnosis.pipeline is None:
        return f.blank(ax, "kv-evidence", f"{doubt(diagnosis)}.")
    stage, _, source = next(
        (e for e in effects_of(diagnosis.pipeline) if e.stage.cause == diagnosis.cause), (None,) * 3
    )
    if source and isinstance(stage, Stall):
        title, x, y, data = _bunched_ends(ax, source, stage, diagnosis)
    elif source and isinstance(stage, Step):
        title, x, y, data = _waits_in_steps(ax, source, stage, diagnosis)
    elif source and isinstance(stage, Link) and stage.cause:
        title, x, y, data = _crowds(ax, source, stage, diagnosis)
    elif source and isinstance(stage, Memory):
        title, x, y, data = _memory_held(ax, source, stage, diagnosis)
    else:
        title, x, y, data = _own_times(ax, source if source and source.span.holds_copy else fit, diagnosis)
    return f.finish(ax, "kv-evidence", title, x=x, y=y, note=_drawn(diagnosis, data), data=data)


@f.styled
def plot_cost(diagnosis: Diagnosis, *, ax: Axes | None = None) -> Axes:
    """Observed time beside the time that is left without the waits, with any slow worker named."""
    ax, fit = f.axes(ax), copy_fit(diagnosis.pipeline)
    if fit is None:
        return f.blank(ax, "kv-cost", f"{doubt(diagnosis)}.")
    title, x, y, data = _own_times(ax, fit, diagnosis)
    return f.finish(ax, "kv-cost", title, x=x, y=y, note=_drawn(diagnosis, data), data=data)


def _drawn(diagnosis: Diagnosis, data: pd.DataFrame) -> str:
    return note_of(diagnosis, f"{len(data):,} of {diagnosis.n:,} transfers" if len(data) < diagnosis.n else "")


def _points(diagnosis: Diagnosis, fit: Fit, columns: dict[str, Any]) -> pd.DataFrame:
    """The transfers to draw, each with what finds it again."""
    assert diagnosis.pipeline
    drawn = f.thin(pd.DataFrame(columns)[fit.covers])[0]
    return drawn.join(diagnosis.pipeline.everyone.take(fit.span.rows.position[drawn.index]).set_axis(drawn.index))


def _own_times(ax: Axes, fit: Fit, diagnosis: Diagnosis) -> _Drawn:
    """Both axes are linear, so that a line looks like one, and long waits are left above the figure."""
    reading, link, rows = fit.reading, link_of(fit.reading), fit.span.rows
    columns = {
        "size": (rows.uncached if link.uncached else rows.size) / diagnosis.unit.per,
        "observed_s": rows.first - rows.prefill_done,
        "model_s": np.where(reading.held, np.nan, reading.alone.own_s + link.delay_s),
        "line_s": reading.predicted + link.delay_s,
        "cost_factor": link.slow.of(rows) if link.slow else 1.0,
    }
    data = _points(diagnosis, fit, columns)
    slow, waited = data["cost_factor"] != 1, not np.allclose(data["observed_s"], data["model_s"])
    own_s, quantity = data["model_s"].where(data["model_s"] > 0), "time without the waits" if waited else "KV time"
    if fit.span.known_as:
        quantity = "the copy alone"
    top = 1.05 * min(data["observed_s"].max(), 2.5 * np.fmax(data["line_s"].max(), own_s.quantile(0.98)))
    top = 1.05 * data["observed_s"].max() if diagnosis.doubt else top
    if waited:
        ax.scatter(data["size"], data["observed_s"], s=14, color=f.GREY, alpha=0.4, label="KV time as observed")
    ax.scatter(
        data["size"][~slow],
        own_s[~slow],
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
    shape = f"steps of {link.block:,.0f} {diagnosis.unit.name}" if link.block else "its line"
    title = f"{capitalised(quantity)} stays within about {percent(reading.scatter)} of {shape}"
    if reading.loose or reading.scatter > LOOSE:
        title = f"{capitalised(quantity)} scatters widely about its fitted cost"
    if link.slow and slow.any():
        name = link.slow.name(rows) + (f" and {len(link.slow.workers) - 1} more" if link.slow.workers[1:] else "")
        ax.scatter(data["size"][slow], own_s[slow], s=22, marker="D", color=f.RED, alpha=0.8, label=f" {name}")
        title = f"The {link.slow.role} {link.slow.name(rows)} costs {times(link.slow.factors[0])} the usual"
    if diagnosis.doubt:
        title = f"No cause is named: {doubt(diagnosis)}"
    ax.set_ylim(0, top or None)
    return title, size_label(diagnosis.unit, uncached=link.uncached), "time (s)", data


def _crowds(ax: Axes, fit: Fit, stage: Link, diagnosis: Diagnosis) -> _Drawn:
    """The mark of a link that transfers meet on: the more company, the slower."""
    span, lane = fit.span, fit.span.rows.lanes(stage.per)
    shared, own_s = stage.sharing == "shared", np.maximum(stage.costs(span.rows), 1e-9)
    if shared:
        crowd = span.duration / np.maximum(fair_share(span.start, span.end, lane)[0], 1e-12)
    else:
        crowd = in_flight(span.start, span.end, lane, span.start, lane)
    wait_s = span.duration - own_s - stage.delay_s
    data = _points(diagnosis, fit, {"transfers": crowd, "slowdown": wait_s / own_s + 1, "wait_s": wait_s})
    y = data["slowdown" if shared else "wait_s"]
    ax.scatter(data["transfers"], y, s=16, color=f.ORANGE, alpha=0.7, label="transfer")
    ends = np.array([data["transfers"].min(), data["transfers"].max()])
    if shared:
        ax.plot(ends, ends, color=f.INK, linewidth=1.4, label="an even split")
        title = "A transfer slows in step with the number on its link"
        return title, "transfers on its link, on average", "time taken over its own cost", data
    ax.plot(ends, ends * own_s.mean(), color=f.INK, linewidth=1.4, label="a mean copy for each")
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    title = f"Each transfer ahead on its link adds about {seconds(float(own_s.mean()))}"
    return title, "transfers on its link when it starts", "time beyond its own cost (s)", data


def _memory_held(ax: Axes, fit: Fit, memory: Memory, diagnosis: Diagnosis) -> _Drawn:
    """The mark of memory: waits begin where the demand on a worker passes one level."""
    span, unit = fit.span, diagnosis.unit
    own_s = fit.model.server.costs(span.rows) + fit.model.server.delay_s
    columns = {"demand": memory.demand(span) / unit.per, "wait_s": span.duration - own_s}
    data = _points(diagnosis, fit, columns)
    over = data["demand"] > memory.capacity / unit.per
    for rows, colour, label in ((data[~over], f.GREY, "it fits at once"), (data[over], f.PINK, "it does not")):
        ax.scatter(rows["demand"], rows["wait_s"], s=16, color=colour, alpha=0.8, label=label)
    ax.axvline(memory.capacity / unit.per, color=f.INK, linestyle="--", linewidth=1.4, label="fitted capacity")
    title = f"Waits begin once a decode worker is asked for {number(float(f'{memory.capacity:.3g}'))} {unit.name}"
    x = f"held or asked for on its worker, itself included ({'thousand tokens' if unit is TOKENS else 'GB'})"
    return title, x, "time beyond its own cost (s)", data


def _bunched_ends(ax: Axes, fit: Fit, stall: Stall, diagnosis: Diagnosis) -> _Drawn:
    span, found = fit.span, stall.bunching
    columns = {"end_s": span.end, "observed_s": span.duration, "bunched": gaps_s(span, span.end) <= found.window_s}
    data = _points(diagnosis, fit, columns)
    for bunched, colour, label in ((False, f.GREY, "ends alone"), (True, f.RED, "ends with another")):
        rows = data[data["bunched"] == bunched]
        ax.scatter(rows["end_s"], rows["observed_s"], s=18, color=colour, alpha=0.7, label=label)
    f.log_axis(ax, "y")
    title = f"{percent(found.ends)} of transfers end together, where {percent(found.expected)} should"
    return title, "time at which the transfer ends (s into the run)", "time (s, log scale)", data


def _waits_in_steps(ax: Axes, fit: Fit, step: Step, diagnosis: Diagnosis) -> _Drawn:
    span = fit.span
    wait_s = span.duration if span.is_wait else fit.seconds.waits[step]
    data = _points(diagnosis, fit, {"step_s": span.rows.step_s, "wait_s": wait_s, "busy": span.worker_busy})
    for busy, colour, label in ((True, f.RED, "its worker is decoding"), (False, f.GREY, "its worker is idle")):
        rows = data[data["busy"] == busy]
        ax.scatter(rows["step_s"] * 1e3, rows["wait_s"] * 1e3, s=18, color=colour, alpha=0.7, label=label)
    ends = np.array([0, data["step_s"].max() * 1e3])
    ax.plot(ends, ends, color=f.INK, linewidth=1.4, label="one whole step")
    steps = (data["wait_s"] / data["step_s"])[data["busy"]]
    title = f"On a busy worker, {percent((steps <= 1).mean())} of waits are shorter than one step"
    return title, "decode step (ms)", "wait for the worker (ms)", data
